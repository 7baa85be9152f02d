"""Measures command latency, and checks that speed holds over a long run, on more data and in two threads.

    python tools/bench_waiting.py

Commands run as new processes, and each figure is the best of three unless it is a first run.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import micro
from micro import examples

MODELS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "models"
# Runs a command and prints its peak anonymous RSS, which excludes the pages of mapped files.
PEAK_MEMORY_SCRIPT = """
import re, sys, threading, time
from micro.cli import main
peak = 0
def poll_memory():
    global peak
    while True:
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.01)
threading.Thread(target=poll_memory, daemon=True).start()
try:
    main()
finally:
    print(peak, file=sys.stderr)
"""


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def run_command(*arguments: object, start: tuple[str, ...] = ("-m", "micro"), **settings: str) -> str:
    line = [sys.executable, *start, *map(str, arguments)]
    return subprocess.run(line, env=os.environ | settings, capture_output=True, text=True, check=True).stderr


def print_row(label: str, figure: str) -> None:
    print(f"| {label} | {figure} |", flush=True)


def prepare_session(model: Path, optimizer: str = "adam", batch: int = 8) -> micro.Session:
    session, loss = micro.Session(model), micro.LossInfo("sparse_categorical_crossentropy")
    session.set_train_info(micro.TrainingInfo(batch, loss, micro.OptimizerInfo(optimizer)))
    session.prepare()
    return session


def generate_data(count: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.random((count, *shape), np.float32), random.integers(0, 10, count)


def benchmark_commands(directory: Path) -> None:
    first = measure_seconds(lambda: run_command("demo", NUMBA_CACHE_DIR=str(directory)), repeat_count=1)
    print_row("The first `demo`, with the kernels compiling", f"{first:.1f} s")
    x, y = generate_data(8, 32, 32, 3)
    np.savez(directory / "few.npz", x=x, y=y)
    later = measure_seconds(lambda: run_command("fit", MODELS / "resnet8.tflite", directory / "few.npz"))
    print_row("A later `fit` of resnet8 on 8 samples, from start to exit", f"{later:.2f} s")
    models = sorted([*MODELS.glob("*.tflite"), *MODELS.glob("*.circle")])
    for flags in ((), ("--ram", "min")):
        slowest, model = max((measure_seconds(partial(run_command, "plan", model, *flags)), model) for model in models)
        print_row(f"`{' '.join(['plan', *flags])}` on the slowest corpus model ({model.stem})", f"{slowest:.2f} s")


def benchmark_train_step() -> None:
    (x, y), session = generate_data(4096, 64), prepare_session(examples.MLP_DIGITS, "sgd", 1)
    batches = [(x[i : i + 1], y[i : i + 1]) for i in range(len(x))]
    fit_seconds = measure_seconds(lambda: session.fit(x, y), 9)
    step_seconds = measure_seconds(lambda: [session.train_step(*batch) for batch in batches], 9)
    print_row("`train_step`, above the same step inside `fit`", f"{(step_seconds - fit_seconds) / len(x) * 1e6:.1f} µs")


def benchmark_long_run() -> None:
    digits, session = np.load(examples.DIGITS), prepare_session(examples.MLP_DIGITS)
    x, y = digits["x_train"], digits["y_train"]
    early = measure_seconds(lambda: session.fit(x, y), 9)
    session.fit(x, y, epochs=2000)
    late = measure_seconds(lambda: session.fit(x, y), 9)
    print_row("An epoch on the digits after 2,000 others, against an early one", f"{late / early:.2f} times the time")


def benchmark_threads() -> None:
    data, sessions = generate_data(20_000, 28, 28, 1), [prepare_session(examples.CNN_FASHION) for _ in range(2)]

    def train_in_threads(count: int) -> None:
        workers = [threading.Thread(target=session.fit, args=data) for session in sessions[:count]]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    speedup = 2 * measure_seconds(lambda: train_in_threads(1)) / measure_seconds(lambda: train_in_threads(2))
    print_row("Two trainers in two threads, against one", f"{speedup:.2f} times the rate")


def benchmark_large_data(directory: Path) -> None:
    for count in (30_000, 300_000):
        for name, array in zip("xy", generate_data(count, 28, 28, 1)):
            np.save(directory / f"{name}.npy", array)
        arguments = ("fit", examples.CNN_FASHION, directory / "x.npy", "--force", "--labels-file", directory / "y.npy")
        start = time.perf_counter()
        kilobytes = int(run_command(*arguments, start=("-c", PEAK_MEMORY_SCRIPT)).split()[-1])
        figure = f"{time.perf_counter() - start:.1f} s, {kilobytes >> 10} MB"
        print_row(f"`fit` of cnn_fashion on {count:,} samples in a `.npy` of {count * 3136 >> 20} MB", figure)


def main() -> None:
    print("| What | Measured |\n|---|--:|")
    with tempfile.TemporaryDirectory() as directory:
        benchmark_commands(Path(directory))
        benchmark_train_step()
        benchmark_long_run()
        benchmark_threads()
        benchmark_large_data(Path(directory))


if __name__ == "__main__":
    main()
