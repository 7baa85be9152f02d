"""Measures what row streaming saves and costs, while the last layer trains with plain SGD at batch 1.

python tools/bench_streaming.py                     the corpus's models, on a Cortex-M4F
python tools/bench_streaming.py MODEL --arch armv6m --precision int8
"""

import argparse
from pathlib import Path

import numpy as np

from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.workflows.options import TrainingOptions
from micro.workflows.task import open_session

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
MODELS = ["public/mlperf_kws_int8", "public/mlperf_vww_int8", "int8/mbv2_w035_128_int8", "public/mlperf_resnet_float"]
COLUMNS = ["Model", "Flags", "Arena", "Table", "Instructions", "Against the default", "Stack", "Same bits"]


def measure_model(path: Path, arch: str, options: TrainingOptions) -> None:
    (default := open_session(path, options)).prepare()
    bundle = ExportBundle(default)
    samples = np.random.default_rng(0).random((1, bundle.sizes["INPUT_SIZE"]), np.float32)
    targets = np.zeros((1, bundle.sizes["TARGET_SIZE"]), np.float32)
    smallest_bytes, results = default.report("min").program.arena_bytes, []
    for ram, input_rows in (
        (None, None),
        ((default.plan.arena_bytes + smallest_bytes) // 2, None),
        ("min", None),
        ("min", 1),
    ):
        (session := open_session(path, options)).prepare(ram, input_rows=input_rows)
        device = EmulatedTrainer(ExportBundle(session), ARCHITECTURES[arch])
        result = run_emulation(device, samples, targets, steps=1)
        results.append((result.instructions_per_sample, device.bundle.get_persistent_state(device.arena)))
        flags = (f"`--ram {ram}`" if ram else "") + (f" `--input-rows {input_rows}`" if input_rows else "")
        figures = (session.plan.arena_bytes, session.plan.table_bytes, result.instructions_per_sample)
        is_same = result.matches_host and results[-1][1] == results[0][1]
        cells = [path.stem, flags, *(f"{figure:,}" for figure in figures), f"{results[-1][0] / results[0][0]:.2f}"]
        print(f"| {' | '.join(cells)} | {result.stack_bytes} | {'yes' if is_same else 'NO'} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, default=[CORPUS / f"{name}.tflite" for name in MODELS])
    parser.add_argument("--arch", choices=EMULATED_ARCHITECTURES, default="armv7emsp")
    parser.add_argument("--precision")
    arguments = parser.parse_args()
    options = TrainingOptions(optimizer="sgd", batch_size=1, train_last=1, precision=arguments.precision)
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for path in arguments.models:
        measure_model(path, arguments.arch, options)


if __name__ == "__main__":
    main()
