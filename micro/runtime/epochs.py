"""Passes over a data set, in chunks short enough for KeyboardInterrupt and progress callbacks to be handled."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.graph.model import Array
from micro.kernels.interpreter import Routine
from micro.kernels.state import CounterIndex
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.samples import SampleArrays, Samples
from micro.runtime.storage import OMTrainingStorage

MAX_CHUNK_WORK = 1 << 30  # multiply-adds: some tens of milliseconds
CALL_WORK = 1000  # the overhead of a kernel call, in multiply-adds
MAX_CHUNK_ELEMENTS = 1 << 21  # bounds the copy of samples that need converting

ProgressCallback = Callable[[int], None]  # takes the number of samples processed since the last call


class Metrics(NamedTuple):
    loss: float
    accuracy: float | None  # None unless the loss is a cross-entropy


def compute_metrics(handler: OMTrainingHandler, totals: Array) -> Metrics:
    losses = handler.program.info.get_losses(len(handler.program.outputs))
    loss, correct_count, count = totals.tolist()
    count = count or np.nan  # The rest of an interrupted epoch may be a single outlier.
    return Metrics(loss / count, correct_count / count if any(info.is_classification for info in losses) else None)


def iterate_chunks(handler: OMTrainingHandler, start: int, stop: int) -> Iterator[slice]:
    """Yields slices of whole batches, unless one batch exceeds the chunk limits."""
    program, batch = handler.program, handler.program.info.batch_size
    work = program.plan.multiply_adds + CALL_WORK * len(program.calls)
    length = max(1, min(MAX_CHUNK_WORK // work, MAX_CHUNK_ELEMENTS // sum(handler.widths)))
    length = length // batch * batch or length
    return (slice(first, min(first + length, stop)) for first in range(start, stop, length))


@contextmanager
def discard_batch_on_interrupt(handler: OMTrainingHandler) -> Iterator[None]:
    """Discards a partial batch on KeyboardInterrupt, so that a checkpoint can be saved."""
    try:
        yield
    except KeyboardInterrupt:
        counters, index = handler.storage.counters, CounterIndex.EPOCH_POSITION
        counters[index] = max(0, counters[index] - handler.storage.pending)
        handler.reset()
        raise


@contextmanager
def report_outliers(handler: OMTrainingHandler) -> Iterator[None]:
    """Logs one warning for all the samples that are skipped within the context."""
    before = handler.outlier_count
    try:
        yield
    finally:
        if count := handler.outlier_count - before:
            message = "samples skipped as outliers, far larger than the rest of the data: %d (counted in every pass)"
            logging.getLogger(__name__).warning(message, count)


def find_outliers(handler: OMTrainingHandler, samples: Samples) -> Array:
    """A mask of the samples that training would now skip. They are fed to a copy of the arena."""
    scratch, mask = OMTrainingHandler(OMTrainingStorage(handler.program)), np.zeros(samples.count, bool)
    scratch.storage.arena[:] = handler.storage.arena
    for index in range(samples.count):
        rows, before = slice(index, index + 1), scratch.outlier_count
        with suppress(MicroError):  # Only the guard's decision matters, and that comes first.
            scratch.run_routine(Routine.FEED, samples.x.get_rows(rows), samples.y.get_rows(rows), epoch_size=1)
        mask[index] = scratch.outlier_count > before
    return mask


def train_epoch(handler: OMTrainingHandler, samples: Samples, shuffle: bool, callback: ProgressCallback) -> Metrics:
    """Continues from the epoch position in the arena, so an interrupted epoch resumes."""
    x, y, counters, totals = samples.x, samples.y, handler.storage.counters, np.zeros(3)
    if counters[CounterIndex.EPOCH_POSITION] >= samples.count:  # left by a longer data set
        counters[CounterIndex.EPOCH_POSITION] = 0
    outliers_before = handler.outlier_count
    with discard_batch_on_interrupt(handler):
        for chunk in iterate_chunks(handler, int(counters[CounterIndex.EPOCH_POSITION]), samples.count):
            chunk_size = chunk.stop - chunk.start
            order = handler.get_shuffled_indices(chunk.start, chunk_size, samples.count) if shuffle else None
            gathers_in_kernel = shuffle and x.is_zero_copy  # The compiled loop then indexes x, which avoids a copy.
            indices = chunk if order is None else order
            y_rows = y.get_rows(indices)
            rows = (x.get_rows(), y_rows, order) if gathers_in_kernel else (x.get_rows(indices), y_rows)
            handler.run_routine(Routine.FEED, *rows, flush=chunk.stop == samples.count, epoch_size=samples.count)
            totals += handler.totals
            callback(chunk.stop - chunk.start)
    outlier_count = handler.outlier_count - outliers_before
    message = f"{outlier_count} of {samples.count} samples were rejected as too large to train on: scale the data"
    require(2 * outlier_count <= samples.count, message, OMStatus.INVALID_DATA)
    return compute_metrics(handler, totals)


def evaluate_samples(handler: OMTrainingHandler, samples: Samples) -> Metrics:
    totals = np.zeros(3)
    for chunk in iterate_chunks(handler, 0, samples.count):
        handler.run_routine(Routine.EVALUATE, samples.x.get_rows(chunk), samples.y.get_rows(chunk))
        totals += handler.totals
    return compute_metrics(handler, totals)


def replay_samples(handler: OMTrainingHandler, sample_count: int) -> None:
    with report_outliers(handler):
        for chunk in iterate_chunks(handler, 0, sample_count):
            handler.run_routine(Routine.REPLAY, count=chunk.stop - chunk.start)


def predict_samples(handler: OMTrainingHandler, x: SampleArrays) -> list[Array]:
    results = np.empty((x.count, handler.output_width), np.float32)
    for chunk in iterate_chunks(handler, 0, x.count):
        handler.run_routine(Routine.PREDICT, x.get_rows(chunk), results[chunk])
    fields = handler.program.outputs
    return [results[:, field.start : field.start + field.size].reshape(-1, *field.shape) for field in fields]
