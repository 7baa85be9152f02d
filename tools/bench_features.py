"""Times every feature and some irregular shapes through every host interface, to find slow paths.

    python tools/bench_features.py [CASE ...] [--batches 1 8 32]

Times are microseconds per sample, the best of several short runs. A slow path shows as a low rate in the last column,
which counts the multiply-adds that the plan reports. tools/bench_chip.py covers C and MicroPython.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from shapes import SHAPES

import micro
from micro.graph.model import Model

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
RUN_MULTIPLY_ADDS = 10**8


@dataclass
class Case:
    model: Model | Path
    settings: dict[str, Any] = field(default_factory=dict)
    ram: str | None = None


def create_corpus_case(name: str, ram: str | None = None, **settings: Any) -> Case:
    return Case(CORPUS / name, settings, ram)


CASES = {
    "float": create_corpus_case("models/dscnn.tflite"),
    "mixed precision": create_corpus_case("models/dscnn.tflite", precision="mixed_float16"),
    "recomputation": create_corpus_case("models/dscnn.tflite", "min"),
    "frozen prefix": create_corpus_case("models/dscnn.tflite", train_last=1),
    "int8 prefix": create_corpus_case("public/mlperf_kws_int8.tflite", train_last=1),
    "int8 MobileNet": create_corpus_case("public/mlperf_vww_int8.tflite", train_last=1),
    "LSTM": create_corpus_case("public/tflm_mnist_lstm_float.tflite"),
    "GRU": create_corpus_case("models/gru_seq.tflite"),
    **{name: Case(model) for name, model in SHAPES.items()},
}


def measure_microseconds(function: Callable[[], object], repeat_count: int = 15) -> float:
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


def measure_case(case: Case, batch: int) -> list[float]:
    session = micro.Session(case.model)
    optimizer = micro.OptimizerInfo("sgd" if batch == 1 else "adam")
    loss = micro.LossInfo("sparse_categorical_crossentropy")
    session.set_train_info(micro.TrainingInfo(batch, loss, optimizer, **case.settings))
    session.prepare(case.ram)
    multiply_adds = session.plan.multiply_adds
    count = batch * int(np.clip(RUN_MULTIPLY_ADDS // multiply_adds // batch, 1, 1024 // batch))
    random = np.random.default_rng(0)
    x, y = random.random((count, *session.input_shapes[0]), np.float32), random.integers(0, 2, count)
    fit = measure_microseconds(lambda: session.fit(x, y)) / count
    return [
        fit,
        measure_microseconds(lambda: session.train_step(x[:batch], y[:batch])) / batch,
        measure_microseconds(lambda: session.evaluate(x, y)) / count,
        measure_microseconds(lambda: session.predict(x)) / count,
        multiply_adds / fit / 1e3,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32], help="SGD at 1, and Adam at the others")
    arguments = parser.parse_args()
    print("| Case | Batch | fit | train_step | evaluate | predict | fit, GMAC/s |\n|---|" + "--:|" * 6)
    for name in arguments.cases:
        for batch in arguments.batches:
            cells = (f"{figure:,.1f}" for figure in measure_case(CASES[name], batch))
            print("|", " | ".join([name, str(batch), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
