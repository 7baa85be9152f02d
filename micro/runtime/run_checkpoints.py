"""The checkpoint files of one `fit`. The arena holds the position in the shuffle, so resuming needs little else."""

import logging
import signal
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.base.files import PathLike, read_file, write_files
from micro.formats.checkpoint import decode_checkpoint, encode_checkpoint
from micro.formats.onert_checkpoint import is_onert_checkpoint
from micro.graph.model import Array
from micro.runtime.checkpoints import capture_checkpoint, read_settings
from micro.runtime.samples import Samples
from micro.runtime.training_loop import TrainingRun

logger = logging.getLogger(__name__)

RELEASED_CHECKSUM_SAMPLES = 1024  # release 0.1.0 compared this many, under the manifest key "data"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def handle_stop_signals(handler: Any = signal.default_int_handler) -> Iterator[None]:
    """By default, raises KeyboardInterrupt. SIGHUP stays ignored under nohup. Only the main thread can set handlers."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    numbers = [n for n in numbers if (n.name, signal.getsignal(n)) != ("SIGHUP", signal.SIG_IGN)]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    received = []
    with handle_stop_signals(lambda number, frame: received.append(number)):
        yield
    if received:
        raise KeyboardInterrupt


def get_best_path(path: Path) -> Path:
    return Path(f"{path}.best")


def compute_checksum(samples: Samples, max_count: int | None = None) -> list[int]:
    """The sample count, and a CRC-32 of all samples or of `max_count` evenly spaced ones."""
    indices = np.unique(np.linspace(0, samples.count - 1, max_count).astype(int)) if max_count else None
    checksum = 0
    for arrays in (samples.x, samples.y):
        for index, part in enumerate(arrays.parts):
            for chunk in arrays.iterate_chunks(index) if indices is None else [part[indices]]:
                checksum = zlib.crc32(np.ascontiguousarray(chunk, np.float32).data, checksum)
    return [samples.count, checksum]


class RunCheckpoints:
    """Early stopping needs the best epoch too. That is a second, ordinary checkpoint beside the first."""

    run: TrainingRun

    def __init__(self, path: PathLike, is_periodic: bool = True, record: dict[str, Any] | None = None) -> None:
        """Unless `is_periodic`, only a run that stops or fails writes. `record` goes into the manifest."""
        self.path, self.is_periodic, self.record = Path(path), is_periodic, record or {}
        self.owns_file = False  # whether this run wrote the file, or resumed from it

    def attach(self, run: TrainingRun, biases: str) -> None:
        self.run, self.biases = run, biases
        self.record |= {"checksums": self.compute_checksums(), "shuffle": run.shuffle}

    def compute_checksums(self, max_count: int | None = None) -> dict[str, list[int]]:
        splits = {"train": self.run.samples, "validation": self.run.validation}
        return {name: compute_checksum(samples, max_count) for name, samples in splits.items() if samples}

    def encode_arena(self, arena: Array) -> bytes:
        checkpoint = capture_checkpoint(self.run.handler.program, self.biases, arena)
        return encode_checkpoint(replace(checkpoint, manifest={**checkpoint.manifest, **self.record}))

    def save(self, arena: Array) -> None:
        with defer_stop_signals():
            best = self.run.best and self.encode_arena(self.run.best.arena)
            files = {self.path: self.encode_arena(arena), get_best_path(self.path): best}
            backups = {} if self.owns_file else self.plan_backups()
            write_files(backups | files)
            self.owns_file = True
            if backups:
                logger.info(f"{self.path} was from another run, and is now {next(iter(backups))}")

    def plan_backups(self) -> dict[Path, bytes | None]:
        """A run that starts without `resume` by mistake must not overwrite an earlier checkpoint or backup."""
        if not self.path.is_file():
            return {}
        candidates = (Path(f"{self.path}.old{number if number > 1 else ''}") for number in count(1))
        backup = next(path for path in candidates if not path.exists())
        copies = {backup: self.path, get_best_path(backup): get_best_path(self.path)}
        return {copy: read_file(source) if source.is_file() else None for copy, source in copies.items()}

    def save_for_recovery(self, arena: Array) -> None:
        """The failure may be that the directory is gone or full, so the temporary directory is the fallback."""
        try:
            self.save(arena)
        except MicroError:
            self.path, self.owns_file = Path(tempfile.mkdtemp(prefix="microtrain-"), self.path.name), False
            self.save(arena)

    @contextmanager
    def preserve_progress(self) -> Iterator[None]:
        """Writes the current state after a stop signal, and the last good one after any failure."""
        try:
            with handle_stop_signals():
                yield
        except KeyboardInterrupt:
            self.save_for_recovery(self.run.storage.arena)
            logger.info(f"Stopped, and wrote {self.path}. The same command with `resume` continues from there")
            raise
        except Exception as error:
            if isinstance(error, MicroError) and error.status == OMStatus.TRAINING_FAILED:
                self.record["has_failed"] = True
            if snapshot := self.run.best or self.run.last_good:
                self.save_for_recovery(snapshot.arena)
                logger.info(f"Wrote epoch {snapshot.epoch} to {self.path}, for the apply command or `resume`")
            raise

    def resume(self, load_checkpoint: Callable[[Path], None], epoch_count: int) -> None:
        self.require_same_run()
        run = self.run
        self.owns_file = True
        if run.patience and get_best_path(self.path).exists():
            load_checkpoint(get_best_path(self.path))
            run.validate()
        load_checkpoint(self.path)
        require(run.epoch_position < run.samples.count, f"{self.path} is from a run on more samples than these")
        is_within_run = (run.epoch, run.epoch_position) <= (epoch_count, 0)
        require(is_within_run, f"{self.path} is past epoch {epoch_count} already: raise `epochs`")
        if run.epoch and not run.epoch_position:
            run.validate()  # The stop may have come between an epoch and its validation.
        logger.info(f"Resuming after {run.epoch} epochs and {run.epoch_position:,} samples")

    def require_same_run(self) -> None:
        """Loading restores the learning rate, seed and position, which would silently override a changed setting."""
        content = read_file(self.path)
        if is_onert_checkpoint(content):
            return
        checkpoint = decode_checkpoint(content)
        stored, current = asdict(read_settings(checkpoint)[1]), asdict(self.run.handler.program.info)
        changed = [name for name in current if name != "epochs" and stored[name] != current[name]]
        manifest = checkpoint.manifest
        if manifest.get("checksums") not in (None, self.record["checksums"]) or (
            "data" in manifest and manifest["data"] != self.compute_checksums(RELEASED_CHECKSUM_SAMPLES)
        ):
            changed.append("data")
        changed += ["shuffle"] * (manifest.get("shuffle") not in (None, self.run.shuffle))
        require(not changed, f"the checkpoint's run had other settings ({', '.join(changed)}): repeat its command")
