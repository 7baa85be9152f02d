"""`evaluate_model`: scores a model exactly as its file stores it."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from micro.base.errors import require
from micro.base.files import PathLike
from micro.runtime.evaluator import Evaluator
from micro.runtime.metrics import OMMetrics, compute_output_metrics
from micro.workflows.options import parse_options
from micro.workflows.task import ModelSource, get_losses, load_model, load_task

logger = logging.getLogger(__name__)

BLOCK_SAMPLES = 4096


def evaluate_model(model: ModelSource, data: PathLike, *, split: str | None = None, **options: Any) -> dict[str, Any]:
    """The `eval` command. Returns what it prints as JSON. `split` defaults to the data's last."""
    training, data_options = parse_options(options)
    require(not data_options.standardize, "`standardize` applies to training, which saves the scaling in the model")
    training = replace(training, ignore_train_info=bool(training.loss))
    task = load_task(load_model(model, training), data, training, data_options, is_training=False)
    split = split or list(task.splits)[-1]
    require(split in task.splits, f"the data has no {split!r} samples, only {', '.join(task.splits)}")
    if len(task.splits) > 1:
        logger.info(f"Scoring the {split} samples (`split` selects others)")
    session, samples = task.session, task.splits[split]
    losses = get_losses(session.get_train_info(), len(samples.y))
    evaluator = Evaluator(session.model, losses)
    by_output = [list(OMMetrics) if loss.is_classification else [OMMetrics.MSE, OMMetrics.MAE] for loss in losses]
    totals = {metric: 0.0 for metric in reversed(OMMetrics) if any(metric in metrics for metrics in by_output)}
    for start in range(0, len(samples), BLOCK_SAMPLES):
        block = samples.select_rows(np.arange(start, min(start + BLOCK_SAMPLES, len(samples))))
        outputs = zip(by_output, evaluator.predict(block.x), (y[:] for y in block.y), session.final_activations)
        results = [compute_output_metrics(*output) for output in outputs]
        for metric in totals:
            totals[metric] += float(np.mean([result[metric] for result in results if metric in result])) * len(block)
    metrics = {metric.name.lower(): total / len(samples) for metric, total in totals.items()}
    return {"loss": evaluator.evaluate(samples.x, samples.y).loss, "accuracy": None, **metrics, "samples": len(samples)}
