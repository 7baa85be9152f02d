"""Measures what exports need beside their arena, and writes micro/resources/footprint.toml for the board checks."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from micro import Session, examples
from micro.backends.sources import read_template
from micro.base.files import write_file
from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer, run_emulation
from micro.export.folder import export_micropython
from micro.export.micropython_trainer import generate_micropython_files
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.resources.footprint import MEASUREMENTS_PATH, SECTION_ROW_BYTES
from micro.workflows.options import TrainingOptions
from micro.workflows.task import open_session

MODELS = Path(__file__).resolve().parents[1] / "tests" / "models"
CASES = (
    (examples.MLP_DIGITS, TrainingOptions(optimizer="sgd", batch_size=1)),
    (examples.MLP_DIGITS, TrainingOptions()),
    (examples.CNN_FASHION, TrainingOptions(batch_size=2, mixed_precision=True)),
    (MODELS / "fresh_zero_bias.tflite", TrainingOptions(batch_size=2)),
    (MODELS / "cnn_fashion_int8.tflite", TrainingOptions(batch_size=1, train_last=1)),
    (MODELS / "lstm_seq.tflite", TrainingOptions(batch_size=2)),
)
HEAP_PROBE = """
import gc
gc.collect()
before = gc.mem_alloc()
import model, model.checkpoint
trainer = model.Trainer()
gc.collect()
print(gc.mem_alloc() - before)
"""


def measure_on_core(session: Session, arch: str) -> dict[str, int]:
    """Bytes of C code, of native .mpy and of stack."""
    bundle = ExportBundle(session)
    samples, targets = (np.ones((1, bundle.sizes[size]), np.float32) for size in ("INPUT_SIZE", "TARGET_SIZE"))
    result = run_emulation(EmulatedTrainer(bundle, ARCHITECTURES[arch]), samples, targets, steps=1)
    with tempfile.TemporaryDirectory() as directory:
        export_micropython(session, directory, arch=arch)
        native = Path(directory, "model", "native.mpy").stat().st_size
    return {"c": result.code_bytes, "micropython": native, "stack": result.stack_bytes}


def measure_python_heap(session: Session, micropython: Path) -> int:
    """The heap that the package's own Python takes. The unix port keeps native code outside its heap."""
    with tempfile.TemporaryDirectory() as directory:
        export_micropython(session, directory, arch="x64")
        total = int(subprocess.check_output([micropython, "-c", HEAP_PROBE], cwd=directory))
    return total - session.plan.arena_bytes - session.plan.table_bytes - session.plan.constant_bytes


def measure_modules(session: Session) -> dict[str, int]:
    """Bytes of plain.py for each kernel, and of model.py without its rows of sections."""
    files, program = generate_micropython_files(bundle := ExportBundle(session)), session.program
    return {
        "plain_kernel": -(-(len(files["model/plain.py"]) - len(read_template("plain.py"))) // len(program.kernels)),
        "model_module": len(files["model/model.py"]) - SECTION_ROW_BYTES * len(bundle.sections),
    }


def main() -> None:
    from fetch_micropython import fetch_micropython

    sessions = [open_session(*case) for case in CASES]
    for session in sessions:
        session.prepare()
    lines = [
        "# Written by tools/measure_footprint.py. Bytes: the most that any measured export took.",
        "# `c` and `micropython` are machine code, for each kernel that the program uses.",
        f"python = {max(measure_python_heap(session, fetch_micropython()) for session in sessions)}",
    ]
    modules = [measure_modules(session) for session in sessions]
    lines += [f"{key} = {max(sizes[key] for sizes in modules)}" for key in modules[0]]
    for arch in sorted(EMULATED_ARCHITECTURES):
        results = [(measure_on_core(session, arch), len(session.program.kernels)) for session in sessions]
        lines += ["", f"[cores.{arch}]", f"stack = {max(sizes['stack'] for sizes, _ in results)}"]
        for runtime in ("c", "micropython"):
            lines.append(f"{runtime} = {max(-(-sizes[runtime] // kernels) for sizes, kernels in results)}")
    write_file(MEASUREMENTS_PATH, "\n".join(lines) + "\n")
    print(f"Wrote {MEASUREMENTS_PATH}. Now run tools/rebuild_plans.py")


if __name__ == "__main__":
    main()
