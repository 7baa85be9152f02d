"""Measures the exports: instructions, stack and code on emulated cores, and native against plain MicroPython.

    python tools/bench_chip.py                          Cortex-M4F: the six benchmark models, with SGD 1 and Adam 8
    python tools/bench_chip.py mlp_digits --arch armv6m rv32imc
    python tools/bench_chip.py --gcc                    with arm-none-eabi-gcc -O2 in place of zig
    python tools/bench_chip.py mlp_digits --micropython

Samples are random and have no zeros. The count is of the second batch, its update included.
"""

import argparse
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from fetch_micropython import fetch_micropython

import micro
from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.export.folder import export_micropython
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.resources.timing import estimate_instructions
from micro.workflows.options import TrainingOptions
from micro.workflows.task import open_session

MODELS = ["mlp_digits", "mlp_fashion", "cnn_fashion", "autoencoder", "dscnn", "resnet8"]
CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "models"
GCC_CORES = {"armv6m": "-mcpu=cortex-m0plus", "armv7emsp": "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard"}
TIMING_SCRIPT = """
import model, time
from array import array

trainer = model.Trainer()
sample = array("f", ((i % 97 + 1) / 97 for i in range(model.INPUT_SIZE)))
target = array("f", range(model.TARGET_SIZE))
start, samples = time.ticks_us(), 0
while time.ticks_diff(time.ticks_us(), start) < 1_000_000:
    for _ in range(8):
        trainer.feed(sample, target)
    samples += 8
print(time.ticks_diff(time.ticks_us(), start) / samples)
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="paths, or names in the corpus")
    parser.add_argument("--corpus", type=Path, default=CORPUS, help="the directory of the named models")
    parser.add_argument("--settings", nargs="+", default=["sgd:1", "adam:8"], metavar="OPTIMIZER:BATCH")
    parser.add_argument("--arch", nargs="+", default=["armv7emsp"], choices=sorted(EMULATED_ARCHITECTURES))
    parser.add_argument("--train-last", type=int)
    parser.add_argument("--ram", metavar="SIZE|min")
    parser.add_argument("--mixed-precision", action="store_true")
    parser.add_argument("--gcc", action="store_true", help=f"for {' and '.join(GCC_CORES)}")
    parser.add_argument("--micropython", action="store_true", help="time the unix port, and emulate nothing")
    return parser.parse_args()


def measure_on_core(session: micro.Session, arch: str, with_gcc: bool) -> list[str]:
    bundle, random = ExportBundle(session), np.random.default_rng(0)
    samples = 1 - random.random((8, bundle.sizes["INPUT_SIZE"]), np.float32)
    targets = random.integers(bundle.sizes["CLASSES"] or 2, size=(8, bundle.sizes["TARGET_SIZE"])).astype(np.float32)
    gcc = f"arm-none-eabi-gcc -O2 -mthumb -nostartfiles {GCC_CORES[arch]}".split() if with_gcc else ()
    result = run_emulation(EmulatedTrainer(bundle, ARCHITECTURES[arch], gcc), samples, targets, steps=2)
    per_multiply_add = result.instructions_per_sample / session.plan.multiply_adds
    figures = f"{result.instructions_per_sample:,} {per_multiply_add:.2f} {result.stack_bytes} {result.code_bytes:,}"
    estimate = estimate_instructions(session.program, arch) / session.program.info.batch_size
    error = f"{estimate / result.instructions_per_sample - 1:+.1%}"
    return [ARCHITECTURES[arch].core, *figures.split(), "yes" if result.matches_host else "NO", error]


def measure_on_micropython(session: micro.Session) -> list[str]:
    times = []
    for arch in ("x64", None):
        with tempfile.TemporaryDirectory() as directory:
            export_micropython(session, directory, arch=arch)
            command = [fetch_micropython(), "-X", "heapsize=8M", "-c", TIMING_SCRIPT]
            times.append(float(subprocess.check_output(command, cwd=directory)))
    return [*(f"{time:,.1f}" for time in times), f"{times[1] / times[0]:,.0f}"]


def main() -> None:
    arguments = parse_arguments()
    emulated = ["Core", "Instructions", "Per multiply-add", "Stack", "Code", "Host's bits", "Estimate's error"]
    columns = ["Model", "Setting", *(["Native µs", "Plain µs", "Ratio"] if arguments.micropython else emulated)]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for arch, name, setting in itertools.product(arguments.arch, arguments.models, arguments.settings):
        optimizer, batch = setting.split(":")
        flags = {"train_last": arguments.train_last, "mixed_precision": arguments.mixed_precision}
        path = Path(name) if Path(name).is_file() else arguments.corpus / f"{name}.tflite"
        session = open_session(path, TrainingOptions(optimizer=optimizer, batch_size=int(batch), **flags))
        session.prepare(arguments.ram)
        cells = (
            measure_on_micropython(session) if arguments.micropython else measure_on_core(session, arch, arguments.gcc)
        )
        print(f"| {path.stem} | {optimizer} {batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
