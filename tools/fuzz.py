"""Feeds damaged models to the trainer. Each must train or raise MicroError: no crash, hang or other exception.

    python tools/fuzz.py --count 100000 --seed 7 [MODEL ...]

Half the mutants have damaged bytes, which tests the reader. The others are well-formed files with an invalid
graph, which tests the compiler. Those that fail are kept, and `--replay` runs files unmodified.
"""

import argparse
import faulthandler
import random
import resource
import struct
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import micro
from micro.base.errors import OMStatus
from micro.formats import schema
from micro.formats.model_reader import parse_model
from micro.formats.model_writer import serialize_model
from micro.graph.model import Graph, Operator, Quantization, Tensor
from micro.ops import IMPORTERS

MODELS = Path(__file__).resolve().parents[1] / "tests" / "models"
MEMORY_BYTES = 4 << 30
TIMEOUT_SECONDS = 120  # for one mutant; the first may have to compile the kernels
INTEGERS = [0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 100, 127, 255, 4096, 65536, 2**31 - 1, -1, -1, -2, -5, -(2**31)]
FLOATS = [0.0, -1.0, 1e-40, 3e38, np.inf, np.nan]
TYPES = ["float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"]


def damage_bytes(content: bytes, rng: random.Random) -> bytes:
    mutant = bytearray(content)
    # Offsets, lengths and indices are small numbers, and weights are not.
    structure = np.flatnonzero(np.frombuffer(content, "<u4", len(content) // 4) < 1 << 21)
    for _ in range(rng.choice([1, 1, 2, 8])):
        index = 4 * int(rng.choice(structure))
        match rng.randrange(4):
            case 0:
                mutant[index + rng.randrange(4)] ^= 1 << rng.randrange(8)
            case 1:
                mutant[rng.randrange(len(mutant))] = rng.randrange(256)
            case 2:
                struct.pack_into("<i", mutant, index, rng.choice(INTEGERS))
            case 3:
                struct.pack_into(
                    "<I",
                    mutant,
                    index,
                    (struct.unpack_from("<I", mutant, index)[0] + rng.choice([-4, -1, 1, 4])) % 2**32,
                )
    return bytes(mutant[: rng.randrange(len(mutant))] if rng.random() < 0.03 else mutant)


def mutate_list(items: list, replacement: object, rng: random.Random) -> list:
    """Replaces, inserts or drops one item."""
    index = rng.randrange(len(items) + 1)
    items[index : index + rng.choice([1, 1, 1, 0])] = rng.choice([[replacement]] * 3 + [[]])
    return items


def damage_tensor(tensor: Tensor, rng: random.Random) -> None:
    match rng.randrange(5):
        case 0:
            tensor.shape = tuple(mutate_list(list(tensor.shape), rng.choice(INTEGERS), rng))
            if tensor.data is not None and 0 <= min(tensor.shape, default=0) <= max(tensor.shape, default=0) <= 255:
                tensor.data = np.resize(tensor.data, tensor.shape)
        case 1:
            tensor.dtype = rng.choice(TYPES)
        case 2:
            tensor.data = None if tensor.data is not None else np.ones(min(max(tensor.size, 0), 1 << 16))
        case 3:
            tensor.dtype, tensor.is_variable = rng.choice([(tensor.dtype, True), ("int8", False)])
            tensor.quantization = Quantization(np.array([rng.choice([0.1, *FLOATS])]), np.array([rng.choice(INTEGERS)]))
        case 4 if tensor.data is not None and tensor.data.size:
            tensor.data = tensor.data.astype(np.float64)
            tensor.data.flat[rng.randrange(tensor.data.size)] = rng.choice(
                INTEGERS if "int" in tensor.dtype else FLOATS
            )


def damage_operator(operator: Operator, graph: Graph, rng: random.Random) -> None:
    match rng.randrange(4):
        case 0:
            mutate_list(operator.inputs, rng.choice([None, *graph.tensors]), rng)
        case 1:
            mutate_list(operator.outputs, rng.choice(graph.tensors), rng)
        case 2:
            operator.code, operator.options = rng.choice(sorted(IMPORTERS)), {}
        case 3 if options := schema.get_default_options(operator.code) | operator.options:
            name = rng.choice(list(options))
            choices = {bool: [True, False], int: INTEGERS, float: FLOATS}.get(type(options[name]), [[], [-1], [0, 9]])
            operator.options = options | {name: rng.choice(choices)}


def damage_graph(content: bytes, rng: random.Random) -> bytes:
    model = parse_model(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        graph, draw = rng.choice(model.graphs), rng.random()
        if draw < 0.45 or not graph.operators:
            damage_tensor(rng.choice(graph.tensors), rng)
        elif draw < 0.9:
            damage_operator(rng.choice(graph.operators), graph, rng)
        elif draw < 0.95:
            mutate_list(graph.operators, rng.choice(graph.operators), rng)
        else:
            mutate_list(rng.choice([graph.inputs, graph.outputs]), rng.choice(graph.tensors), rng)
    with np.errstate(all="ignore"):
        return serialize_model(model, as_circle=True)


def mutate_model(content: bytes, rng: random.Random) -> bytes:
    try:
        return rng.choice([damage_bytes, damage_graph])(content, rng)
    except TypeError, KeyError:  # the change does not fit its field, or the operator cannot be written
        return damage_bytes(content, rng)


def train_and_save(path: Path, rng: random.Random) -> None:
    session = micro.Session(path, biases=rng.choice(["auto", "stored"]))
    graph, batch = session.model.main, rng.choice([1, 2])
    session.set_train_info(micro.TrainingInfo(batch, micro.LossInfo("mse"), micro.OptimizerInfo("sgd", 1e-3)))
    session.prepare()
    x, y = (
        [np.zeros((batch, *tensor.shape[1:]), np.float32) for tensor in side] for side in (graph.inputs, graph.outputs)
    )
    session.train_step(x if len(x) > 1 else x[0], y if len(y) > 1 else y[0])
    session.save(path.with_name("trained.circle"))


def run_mutant(path: Path, rng: random.Random) -> str:
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        train_and_save(path, rng)
    except micro.MicroError as error:
        if error.status == OMStatus.UNKNOWN_ERROR:  # the verifier rejected the compiler's output
            print(error, file=sys.stderr)
            return "failed"
        return "over-limit" if error.status == OMStatus.LIMIT_EXCEEDED else "refused"
    except Exception:
        traceback.print_exc(limit=-3)
        return "failed"
    return "trained"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", type=Path, default=sorted([*MODELS.glob("*.tflite"), *MODELS.glob("*.circle")])
    )
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", action="store_true", help="run each model once, unchanged")
    parser.add_argument(
        "--keep", type=Path, help="the directory for mutants; after a crash, current.circle is the cause"
    )
    arguments = parser.parse_args()
    directory = arguments.keep or Path(tempfile.mkdtemp(prefix="microtrain-fuzz-"))
    print(f"Mutants are kept in {directory}", flush=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    originals, counts = [path.read_bytes() for path in arguments.models], Counter[str]()
    for index in range(len(originals) if arguments.replay else arguments.count):
        rng, path = random.Random(f"{arguments.seed}/{index}"), directory / "current.circle"
        path.write_bytes(originals[index] if arguments.replay else mutate_model(rng.choice(originals), rng))
        result = run_mutant(path, rng)
        counts[result] += 1
        if result == "failed":
            print(f"Kept as {path.replace(directory / f'{arguments.seed}-{index}.circle')}\n", file=sys.stderr)
    print(", ".join(f"{counts[result]} {result}" for result in ("trained", "refused", "over-limit", "failed")))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
