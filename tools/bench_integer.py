"""Measures `precision="int8"` with SGD at batch 1: the smallest arena, test accuracy, and Cortex-M0+ instructions.

python tools/bench_integer.py memory
python tools/bench_integer.py accuracy                 the mean of three seeds, from the saved model in LiteRT
python tools/bench_integer.py accuracy --tasks digits --master-weight-bits 8
python tools/bench_integer.py instructions             needs arm-none-eabi-gcc
"""

import argparse
import json
from dataclasses import replace
from functools import cache

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from bench_chip import CORPUS, measure_on_core

import micro
from micro.formats.model_writer import serialize_model
from micro.graph.layers import Dense
from micro.graph.model import Array, Model
from micro.graph.update_scheme import UpdateScheme

ROOT = CORPUS.parent
MOBILENET = "int8/mbv2_w035_128_int8"
TASKS = {  # the data set, the model or a new one's hidden layers, the learning rate, and the epochs
    "digits": ("digits", (32, 16), 0.02, 10),
    "fashion": ("fashion_small", (32,), 0.01, 3),
    "cnn": ("fashion_small", "int8/cnn_fashion_int8", 0.01, 3),
    "mobilenet": ("fashion_small", MOBILENET, 0.002, 1),
    "mobilenet_auto": ("fashion_small", MOBILENET, 0.002, 1),
}
MOBILENET_SAMPLE_COUNT, AUTO_BUDGET = 2000, 72_000
INFO = micro.TrainingInfo(
    1, micro.LossInfo("sparse_categorical_crossentropy"), micro.OptimizerInfo("sgd", 0.01), precision="int8"
)


def read_tte_scheme() -> UpdateScheme:
    return {int(layer): share for layer, share in json.loads((ROOT / "int8/tte_scheme.json").read_text()).items()}


def create_session(model: str | Model, info: micro.TrainingInfo) -> micro.Session:
    session = micro.Session(ROOT / f"{model}.tflite" if isinstance(model, str) else model)
    session.set_train_info(info)
    return session


def print_memory() -> None:
    tte = {"update_scheme": read_tte_scheme(), "master_weight_bits": 8}
    for model, settings, input_rows in [
        *(("public/mlperf_kws_int8", {"train_last": count}, None) for count in (1, 3, None)),
        *(("public/mlperf_vww_int8", {"train_last": count}, 1) for count in (1, 3)),
        ("zoo/activity_int8", {"train_last": 1}, None),
        (MOBILENET, {"train_last": 1}, 1),
        (MOBILENET, tte, None),
        (MOBILENET, tte, 1),
    ]:
        session = create_session(model, replace(INFO, **settings))
        session.prepare("min", input_rows=input_rows)
        layers = "TTE's scheme" if settings is tte else f"train_last={settings['train_last']}"
        print(f"{model:26}{layers:17}{input_rows=!s:6}{session.plan.arena_bytes:9,}", flush=True)


def prepare_images(images: Array, model: object) -> Array:
    if isinstance(model, tuple):
        return images.reshape(len(images), -1).astype(np.float32) / (255 if images.dtype == np.uint8 else 1)
    pixels = np.arange(128) * 28 // 128
    images = images[:, pixels][:, :, pixels].repeat(3, axis=3) if model == MOBILENET else np.rot90(images, axes=(1, 2))
    return np.ascontiguousarray(images ^ 128).view(np.int8)


def predict_classes(model: Model, x: Array) -> Array:
    interpreter, classes = Interpreter(model_content=serialize_model(model), num_threads=1), []
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    for sample in x:
        interpreter.set_tensor(source["index"], sample[None])
        interpreter.invoke()
        classes.append(interpreter.get_tensor(result["index"]).argmax())
    return np.array(classes)


@cache
def select_scheme(master_weight_bits: int) -> UpdateScheme:
    data, info = np.load(ROOT / "data/fashion_small.npz"), replace(INFO, master_weight_bits=master_weight_bits)
    x, y = (data[key][:MOBILENET_SAMPLE_COUNT] for key in ("x_train", "y_train"))
    session = create_session(MOBILENET, info)
    return session.select_update_scheme(prepare_images(x, MOBILENET), y, AUTO_BUDGET, input_rows=1)


def measure_accuracy(task: str, seed: int, master_weight_bits: int) -> float:
    data_name, model, rate, epochs = TASKS[task]
    data = np.load(ROOT / f"data/{data_name}.npz")
    count = MOBILENET_SAMPLE_COUNT if model == MOBILENET else None
    x, y = prepare_images(data["x_train"][:count], model), data["y_train"][:count]
    optimizer = micro.OptimizerInfo("sgd", rate, schedule=micro.Schedule(epochs * len(x), shape="linear"))
    is_auto = task == "mobilenet_auto"
    scheme = select_scheme(master_weight_bits) if is_auto else read_tte_scheme() if model == MOBILENET else None
    info = replace(INFO, optimizer=optimizer, update_scheme=scheme, master_weight_bits=master_weight_bits)
    source = model
    if isinstance(model, tuple):
        source = micro.sequential(x.shape[1:], [*(Dense(size, "relu") for size in model), Dense(10, "softmax")], seed)
    session = create_session(source, info)
    session.calibrate(x)
    session.prepare(**({"ram": AUTO_BUDGET, "input_rows": 1} if is_auto else {}))
    order = np.random.default_rng(seed).permutation(len(x))
    session.fit(x[order], y[order], epochs, shuffle=False)
    classes = predict_classes(session.trained_model(), prepare_images(data["x_test"], model))
    return 100 * float(np.mean(classes == data["y_test"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["memory", "accuracy", "instructions"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--master-weight-bits", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.measure == "memory":
        print_memory()
    for task in arguments.tasks if arguments.measure == "accuracy" else ():
        scores = [measure_accuracy(task, seed, arguments.master_weight_bits) for seed in range(3)]
        print(f"{task:16}{np.mean(scores):.1f}  seeds {np.round(scores, 1)}", flush=True)
    for model in ("int8/cnn_fashion_int8", "models/mlp_digits") if arguments.measure == "instructions" else ():
        optimizer = micro.OptimizerInfo("sgd")
        session = create_session(
            model, replace(INFO, optimizer=optimizer, master_weight_bits=arguments.master_weight_bits)
        )
        session.prepare()
        core, instructions, *_, matches_host, _ = measure_on_core(session, "armv6m", with_gcc=True)
        print(f"{model:24}{core}: {instructions} instructions, {matches_host=!s}")


if __name__ == "__main__":
    main()
