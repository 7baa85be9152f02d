"""Times training on one core, in microseconds per sample, beside PyTorch and JAX (pip install torch jax).

    python tools/bench_host.py                           the six benchmark models, with SGD 1 and Adam 8
    python tools/bench_host.py cnn_fashion my.tflite --settings adam:32 --peers jax
    python tools/bench_host.py --shapes                  the irregular shapes of tools/shapes.py
    python tools/bench_host.py --avx2

All frameworks train the same weights on the same random samples, and their first losses must agree. A warm-up epoch
absorbs compilation. Timed epochs are then interleaved, and each framework's minimum is reported.
"""

import argparse
import importlib
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
from peers.network import Network, UnsupportedError, count_multiply_adds, select_loss
from shapes import SHAPES

import micro
from micro.formats.model_reader import read_model
from micro.graph.model import Array, Model

MODELS = ["mlp_digits", "mlp_fashion", "cnn_fashion", "autoencoder", "dscnn", "resnet8"]
CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "models"
PEERS = ["pytorch", "jax"]
LEARNING_RATES = {"sgd": 0.01, "adam": 0.001}
CHECKED_STEPS = 6
LOSS_TOLERANCE = 1e-3
EPOCH_MULTIPLY_ADDS = 10**9

ONE_THREAD = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # This limits the code that XLA generates. The libraries it calls may still choose wider vectors.
    "XLA_FLAGS": f"--xla_cpu_max_isa=AVX2 {ONE_THREAD}",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="paths, or names in the corpus")
    parser.add_argument("--shapes", action="store_true", help="benchmark tools/shapes.py instead of the models")
    parser.add_argument("--corpus", type=Path, default=CORPUS, help="the directory of the named models")
    parser.add_argument("--settings", nargs="+", default=["sgd:1", "adam:8"], metavar="OPTIMIZER:BATCH")
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--samples", type=int, help="in an epoch; by default, fewer for larger models")
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs for each trainer")
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    parser.add_argument("--avx2", action="store_true", help="disable AVX-512 in all frameworks")
    return parser.parse_args()


def generate_data(model: Model, info: micro.TrainingInfo, samples: int | None) -> tuple[list[Array], Array]:
    samples = samples or int(np.clip(EPOCH_MULTIPLY_ADDS // max(1, count_multiply_adds(model)), 128, 8192))
    samples = max(CHECKED_STEPS, samples // info.batch_size) * info.batch_size
    random, output = np.random.default_rng(0), model.main.outputs[0].shape[1:]
    inputs = [random.random((samples, *tensor.shape[1:]), np.float32) for tensor in model.main.inputs]
    if info.loss.is_sparse:
        return inputs, random.integers(0, output[-1], (samples, *output[:-1]))
    return inputs, random.random((samples, *output), np.float32)


def create_trainer(
    model: Model, info: micro.TrainingInfo, inputs: list[Array], target: Array
) -> tuple[Callable[[], object], list[float]]:
    """Returns a function that trains one epoch, and the first losses."""
    session = micro.Session(model, biases="stored")
    session.set_train_info(info)
    session.prepare()

    def get_rows(rows: slice) -> tuple[Array | list[Array], Array]:
        return [x[rows] for x in inputs] if len(inputs) > 1 else inputs[0][rows], target[rows]

    size = info.batch_size
    losses = [session.train_step(*get_rows(slice(i * size, (i + 1) * size))) for i in range(CHECKED_STEPS)]
    return lambda: session.fit(*get_rows(slice(None)), epochs=1, shuffle=False), losses


def measure_model(
    model: Model, setting: str, peers: dict[str, ModuleType], arguments: argparse.Namespace
) -> dict[str, float]:
    """Returns the microseconds per sample of microtrain and of each peer's fastest variant."""
    name, batch = setting.split(":")
    info = micro.TrainingInfo(int(batch), select_loss(model), micro.OptimizerInfo(name, LEARNING_RATES[name]))
    inputs, target = generate_data(model, info, arguments.samples)
    train_epoch, losses = create_trainer(model, info, inputs, target)
    train_epoch()
    trainers = [("microtrain", train_epoch)]
    for peer, module in peers.items():
        try:
            variants = module.create_trainers(Network.from_model(model), info, inputs, target)
        except UnsupportedError as error:
            print(f"{peer} is skipped: {error}", file=sys.stderr)
            continue
        for variant, epoch in variants.items():
            peer_losses = np.array(epoch()[:CHECKED_STEPS])
            np.testing.assert_allclose(
                peer_losses, losses, LOSS_TOLERANCE, err_msg=f"{peer} ({variant}) has other losses"
            )
            trainers.append((peer, epoch))
    fastest: dict[str, float] = {}
    for framework, epoch in trainers * arguments.rounds:
        start = time.perf_counter()
        epoch()
        fastest[framework] = min(fastest.get(framework, np.inf), (time.perf_counter() - start) * 1e6 / len(target))
    return fastest


def main() -> None:
    arguments = parse_arguments()
    # The peers and numba read these as they are imported.
    os.sched_setaffinity(0, {arguments.core})
    os.environ.update({"OMP_NUM_THREADS": "1", "XLA_FLAGS": ONE_THREAD} | (AVX2 if arguments.avx2 else {}))
    peers = {name: importlib.import_module(f"peers.with_{name}") for name in arguments.peers}
    versions = [f"{name} {module.VERSION}" for name, module in peers.items()]
    print(", ".join([platform.machine() + " limited to AVX2" * arguments.avx2, *versions]), end="\n\n")
    print("| Model | Setting |", " | ".join(["microtrain", *peers]), "| Lead |")
    print("|---|---|" + "--:|" * (len(peers) + 2))
    paths = [Path(name) if Path(name).suffix else arguments.corpus / f"{name}.tflite" for name in arguments.models]
    for name, model in SHAPES.items() if arguments.shapes else ((path.stem, read_model(path)) for path in paths):
        for setting in arguments.settings:
            times = measure_model(model, setting, peers, arguments)
            cells = [f"{times[key]:,.2f}" if key in times else "" for key in ("microtrain", *peers)]
            microtrain_time = times.pop("microtrain")
            lead = f"{min(times.values()) / microtrain_time:.1f}x" if times else ""
            print("|", " | ".join([name, setting, *cells, lead]), "|", flush=True)


if __name__ == "__main__":
    main()
