"""Feeds damaged training info and checkpoints to a session. Each must load, or raise MicroError.

python tools/fuzz_training_files.py --count 100000 --seed 7
"""

import argparse
import random
import resource
import struct
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from fuzz import MEMORY_BYTES, damage_bytes

import micro
from micro import layers
from micro.formats.train_info import METADATA_NAME

MODEL = micro.sequential((4,), [layers.Dense(3, "relu"), layers.Dense(2, "softmax")])
INFO = micro.TrainingInfo(2, micro.LossInfo("categorical_crossentropy"), trainable_ops=(0, 1, 2))


def prepare_session(info: bytes) -> micro.Session:
    MODEL.metadata[METADATA_NAME] = info
    session = micro.Session(MODEL)
    session.prepare()
    return session


def fix_checksum(checkpoint: bytes) -> bytes:
    """Recomputes the checksum, so that the mutation reaches the later checks."""
    return checkpoint[:-4] + struct.pack("<I", zlib.crc32(checkpoint[:-4]))


def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("error", RuntimeWarning)

    originals = {"training info": micro.TrainInfoBuilder(INFO).build()}
    session, path = prepare_session(originals["training info"]), directory / "mutant.ckpt"
    session.train_step(np.ones((2, 4)), np.eye(2))
    for kind, save in {"checkpoint": session.save_checkpoint, "onert-micro": session.save_onert_checkpoint}.items():
        save(path)
        originals[kind] = path.read_bytes()

    counts = Counter[str]()
    for index in range(arguments.count):
        rng = random.Random(f"{arguments.seed}/{index}")
        kind = rng.choice(list(originals))
        mutant = damage_bytes(originals[kind], rng)
        try:
            if kind == "training info":
                prepare_session(mutant)
            else:
                path.write_bytes(fix_checksum(mutant) if kind == "checkpoint" else mutant)
                session.load_checkpoint(path)
            counts[f"{kind}, accepted"] += 1
        except micro.MicroError:
            counts[f"{kind}, rejected"] += 1
        except Exception as error:
            error.add_note(f"Mutant {index} ({kind}): {mutant.hex()}")
            raise
    print("\n".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
