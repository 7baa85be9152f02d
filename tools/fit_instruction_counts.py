"""Fits the instructions of each kernel on each core to the emulator, and writes micro/resources/timing.toml.

    python tools/fit_instruction_counts.py      about ten minutes of CPU time

The models are generated, so those of `bench_chip.py`, which prints the estimate's error, are independent of the fit.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from unicorn import UC_HOOK_BLOCK

import micro
from micro import LossInfo, OptimizerInfo, Schedule, TrainingInfo
from micro.base.files import write_file
from micro.export.bundle import ExportBundle
from micro.export.emulator import EmulatedTrainer
from micro.graph.model import Model
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.resources import timing

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.model_builder import RELU, SAME, VALID, ModelBuilder
from support.quantizer import quantize_model

type Observation = tuple[str, dict[str, float], int]  # a kernel's key, the features of a call, and its instructions

SGD, ADAM = TrainingInfo(1, optimizer=OptimizerInfo("sgd", 1e-3)), TrainingInfo(4)
MOMENTUM = TrainingInfo(2, optimizer=OptimizerInfo("sgd", 1e-3, 0.9, schedule=Schedule(100)))
KINDS = ("dense", "pooled", "separable", "residual", "recurrent")
SWEEP_COUNT = 2000  # of coordinate descent


def build_model(kind: str, seed: int) -> Any:
    builder = ModelBuilder(seed)

    def choose(*options: Any) -> Any:
        return builder.random.choice(options).item()

    if kind == "dense":
        x = builder.add_input(choose(40, 150, 300))
        for _ in range(3):
            x = builder.add_dense(x, choose(16, 32, 64, 72), RELU)
    elif kind == "wide":
        x = builder.add_dense(builder.add_input(choose(260, 320)), choose(24, 40), RELU)
        for outputs in (48, 160, 96):
            x = builder.add_dense(x, outputs, RELU)
    elif kind == "recurrent":
        x = builder.add_unrolled_rnn(choose("lstm", "gru"), builder.add_input(6, choose(4, 20)), choose(8, 20))[-1]
    elif kind == "pooled":
        x = builder.add_input(14, 14, choose(1, 3))
        for filters in (choose(4, 8), choose(8, 16)):
            x = builder.add_pool("MAX_POOL_2D", builder.add_conv(x, filters, (3, 3), RELU), (2, 2), strides=(2, 2))
    elif kind == "separable":
        x = builder.add_conv(builder.add_input(12, 8, choose(1, 3)), choose(16, 32), (3, 2), RELU, strides=(2, 2))
        x = builder.add_conv(builder.add_depthwise(x, 1, (3, 3), RELU, padding=SAME), choose(24, 48), (1, 1), RELU)
        x = builder.add_op("MEAN", x, builder.add_ints([1, 2]), keep_dims=False)
    else:
        x = builder.add_conv(builder.add_input(6, 6, 3), choose(8, 12), (3, 3), RELU, padding=choose(SAME, VALID))
        x = builder.add_op(
            "ADD", x, builder.add_conv(x, x.shape[3], (3, 3), padding=SAME), fused_activation_function=RELU
        )
        x = builder.add_pool("AVERAGE_POOL_2D", builder.add_pool("MAX_POOL_2D", x, (2, 2)), (2, 2))
    x = builder.add_dense(builder.add_reshape(x, 1, -1), choose(4, 10, 12))
    return builder.build_model(builder.add_op("SOFTMAX", x, beta=1.0) if seed % 3 else x)


def list_cases() -> Iterator[tuple[Model, TrainingInfo]]:
    """Each case has sizes of its own."""
    seeds, mixed = itertools.count(), {"precision": "mixed_float16"}
    float_infos = [SGD, ADAM, MOMENTUM, replace(ADAM, batch_size=1), replace(ADAM, batch_size=2, **mixed)]
    quantized_infos = [replace(SGD, train_last=1), replace(SGD, train_last=2), replace(SGD, biases_only=True)]
    for kind in KINDS:
        infos = [(info, False) for info in float_infos] + [(info, True) for info in quantized_infos]
        extra = [(SGD, False), (replace(ADAM, batch_size=8), False), (replace(ADAM, train_last=2), True)]
        for info, is_quantized in infos[:2] if kind == "recurrent" else infos + extra * (kind == "dense"):
            builder = build_model(kind, seed := next(seeds))
            loss = LossInfo("sparse_categorical_crossentropy" if seed % 3 else "mse")
            yield quantize_model(builder) if is_quantized else builder.model, replace(info, loss=loss)
    narrow = replace(SGD, precision="int8", master_weight_bits=8)
    integer_infos = [SGD, narrow, replace(SGD, train_last=2), replace(ADAM, batch_size=2), MOMENTUM]
    for kind, info in itertools.product(KINDS[:-1], [*integer_infos, replace(SGD, biases_only=True)]):
        builder = build_model(kind, seed := next(seeds))
        loss = LossInfo("sparse_categorical_crossentropy" if seed % 3 else "mse")
        yield quantize_model(builder), replace(info, loss=loss, precision="int8")
    for is_quantized in (False, True):
        builder = build_model("wide", next(seeds))
        yield quantize_model(builder) if is_quantized else builder.model, SGD


def measure_case(arch: str, model: Model, info: TrainingInfo) -> list[Observation]:
    """Counts the instructions from the entry of each kernel to that of the next, in the second step."""
    session = micro.Session(model)
    session.set_train_info(info)
    session.prepare()
    program, bundle, random = session.program, ExportBundle(session), np.random.default_rng(0)
    chip = EmulatedTrainer(bundle, ARCHITECTURES[arch])
    addresses = chip.image.addresses
    entries = {addresses[f"row_{name}"] & -2: name for name in program.kernels if f"row_{name}" in addresses}
    loop_start = addresses.get("k_run_loop", 0) & -2
    loop_code = range(loop_start, loop_start + chip.image.sizes.get("k_run_loop", 0))
    blocks: list[defaultdict[tuple[int, int], int]] = []
    names: list[str] = []

    def enter_block(engine: object, address: int, size: int, data: None) -> None:
        if address in entries:
            blocks.append(defaultdict(int))
            names.append(entries[address])
        if blocks:
            blocks[-1][address, size] += 1

    for index in range(2 * info.batch_size):
        if index == info.batch_size:
            chip.cpu.engine.hook_add(UC_HOOK_BLOCK, enter_block)
            chip.cpu.engine.ctl_flush_tb()
        sample = 1 - random.random(bundle.sizes["INPUT_SIZE"], np.float32)
        chip.feed(sample, random.integers(2, size=bundle.sizes["TARGET_SIZE"]).astype(np.float32))
    calls = timing.list_feed_calls(program, False) * (info.batch_size - 1) + timing.list_feed_calls(program, True)
    assert names == [call.contract.name for call in calls]
    lengths = {block: chip.cpu.count_block_instructions(chip.cpu.read_memory(*block)) for block in set().union(*blocks)}
    observations, loop_instructions = [], 0
    for call, counts in zip(calls, blocks):
        in_loop = sum(count * lengths[block] for block, count in counts.items() if block[0] in loop_code)
        total = sum(count * lengths[block] for block, count in counts.items())
        features = timing.compute_features(*timing.get_signature(call))
        observations.append((timing.get_kernel_key(call.contract, program.half), features, total - in_loop))
        loop_instructions += in_loop
    return [*observations, (timing.LOOP_KEY, {"words": timing.count_loop_words(program, calls)}, loop_instructions)]


def fit_coefficients(observations: list[Observation]) -> dict[str, float]:
    """Non-negative least squares, with the variance of a count proportional to the count."""
    counts = np.array([count for *_, count in observations], np.float64)
    weights = 1 / np.sqrt(counts + 1)
    matrix = np.array([list(features.values()) for _, features, _ in observations]) * weights[:, None]
    gram, moments, solution = matrix.T @ matrix, matrix.T @ (counts * weights), np.zeros(matrix.shape[1])
    # Where the sizes never varied, the solution is ambiguous. It then attributes the count to a size, not to the call.
    order = [*np.flatnonzero(gram.diagonal())[1:], 0]
    for _, k in itertools.product(range(SWEEP_COUNT), order):
        solution[k] = max(0.0, solution[k] + (moments[k] - gram[k] @ solution) / gram[k, k])
    return {name: float(f"{value:.4g}") for name, value in zip(observations[0][1], solution) if value > 1e-3}


def format_core(arch: str, observations: list[Observation]) -> Iterator[str]:
    by_key = defaultdict[str, list[Observation]](list)
    for observation in observations:
        by_key[observation[0]].append(observation)
    yield f"\n[{arch}]\n{timing.LOOP_KEY} = {fit_coefficients(by_key.pop(timing.LOOP_KEY))['words']}"
    by_key["default"] = [observation for group in by_key.values() for observation in group]
    for key, group in sorted(by_key.items()):
        yield f"{key} = {{ {', '.join(f'{name} = {value}' for name, value in fit_coefficients(group).items())} }}"


def main() -> None:
    lines = ["# Written by tools/fit_instruction_counts.py. Instructions for each unit of `timing.compute_features`."]
    models, infos = zip(*list_cases())
    with ProcessPoolExecutor() as pool:
        for arch in sorted(EMULATED_ARCHITECTURES):
            results = pool.map(measure_case, itertools.repeat(arch), models, infos)
            lines += format_core(arch, list(itertools.chain.from_iterable(results)))
    write_file(timing.COEFFICIENTS_PATH, "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
