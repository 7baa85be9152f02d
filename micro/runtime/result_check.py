"""Decides whether the model that a run is about to save is a usable result."""

import logging
from pathlib import Path

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.formats.model_reader import read_model
from micro.graph.model import Model
from micro.graph.signatures import select_signature
from micro.graph.training import LossInfo
from micro.ir.calls import BufferKind
from micro.runtime.epochs import Metrics, evaluate_samples, find_outliers
from micro.runtime.evaluator import Baseline, Evaluator, compute_baseline, select_probe_indices
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.samples import Samples

logger = logging.getLogger(__name__)

BASELINE_RATIO = 0.98  # of the baseline's loss, below which a model has learned something
MIN_STEPS_TO_COLLAPSE = 100  # before this, a new model may still predict one class
MIN_STEPS_TO_LEARN = 1000  # before this, a low learning rate may not have reached the baseline yet


def may_be_better(old: Metrics, new: Metrics, baseline: Baseline) -> bool:
    """A classifier that is confidently wrong on these labels has learned others, which may be the correct ones."""
    is_confident = old.accuracy is not None and old.loss > 1.5 * max(new.loss, baseline.loss)
    return is_confident or (old.loss < new.loss and baseline.is_beaten_by(old, BASELINE_RATIO))


class ResultCheck:
    """Keeps a few training samples. Evaluation is deferred to `check_model`, so it does not slow `fit`."""

    def __init__(self, handler: OMTrainingHandler, samples: Samples, validation: Samples | None = None) -> None:
        indices = select_probe_indices(samples.count)
        self.x, self.y = (
            [part[indices].reshape(-1, *field.shape) for part, field in zip(side.parts, side.fields)]
            for side in (samples.x, samples.y)
        )
        if handler.outlier_count:  # One skipped outlier would dominate every loss.
            is_trained = ~find_outliers(handler, Samples(handler.program, self.x, self.y))
            if is_trained.any():
                self.x, self.y = ([part[is_trained] for part in side] for side in (self.x, self.y))
        self.step = handler.storage.step
        self.validation = ResultCheck(handler, validation) if validation else None

    def check_model(self, handler: OMTrainingHandler, model: Model, path: Path | None, is_strict: bool) -> None:
        """Refuses `model` if the run failed, or if it is a poor result that would replace a better file at `path`.

        Unless `is_strict`, a failed run only gets a warning if `path` is new and the loss moved by less than ten times.
        """
        program = handler.program
        losses = program.info.get_losses(len(program.outputs))
        baseline = compute_baseline(self.y, losses, [output.shape for output in program.outputs])
        initial, final = Evaluator(program.model, losses), Evaluator(model, losses)
        before, after = initial.evaluate(self.x, self.y), final.evaluate(self.x, self.y)
        has_learned = baseline.is_beaten_by(after, BASELINE_RATIO) or (not baseline.loss and after.loss <= before.loss)
        summary = f"the loss went from {before.loss:.4g} to {after.loss:.4g}, and a guess has {baseline.loss:.4g}"
        if cause := not has_learned and self.diagnose_failure(handler, final, before, after):
            is_moderate = before.loss != after.loss <= 10 * max(before.loss, baseline.loss)
            is_harmless = is_moderate and not is_strict and path and not path.exists()
            require(is_harmless, f"{cause}; {summary}. No model was written", OMStatus.TRAINING_FAILED)
            logger.warning(f"{cause}; {summary}")
            return
        in_memory = evaluate_samples(handler, Samples(program, self.x, self.y)).loss
        if after.loss > 1.2 * in_memory + 0.01 * baseline.loss:
            logger.warning(f"rounding to the file's types raised the loss from {in_memory:.4g} to {after.loss:.4g}")
        if path and path.exists() and after.accuracy is not None and all((y == y[0]).all() for y in self.y):
            message = f"the samples are all of one class. {path} was kept: `force` replaces it"
            raise MicroError(message, OMStatus.TRAINING_FAILED)
        if has_learned and after.loss <= max(2 * before.loss, baseline.loss / 2):
            if self.validation and path and path.exists():
                self.validation.require_generalization(final, path)
            return
        problem = f"{'training made the model worse' if has_learned else 'the model has not learned yet'}: {summary}"
        if path and path.exists():
            old = self.evaluate_file(path, losses)
            is_replaceable = old and not may_be_better(old, after, baseline)
            require(is_replaceable, f"{problem}. {path} was kept: `force` replaces it", OMStatus.TRAINING_FAILED)
        logger.warning(problem)

    def require_generalization(self, final: Evaluator, path: Path) -> None:
        """For validation samples: a model that only memorized must not replace one that generalizes."""
        losses = final.program.info.get_losses(len(final.program.outputs))
        baseline = compute_baseline(self.y, losses, [output.shape for output in final.program.outputs])
        new, old = final.evaluate(self.x, self.y), self.evaluate_file(path, losses)
        if old and not baseline.is_beaten_by(new, BASELINE_RATIO):
            summary = f"the validation loss is {new.loss:.4g}, and a guess has {baseline.loss:.4g}"
            message = f"{summary}. {path} has {old.loss:.4g} and was kept: `force` replaces it"
            require(not may_be_better(old, new, baseline), message, OMStatus.TRAINING_FAILED)

    def diagnose_failure(self, handler: OMTrainingHandler, final: Evaluator, before: Metrics, after: Metrics) -> str:
        """For a model that is no better than the baseline. Returns "" if the run was only too short."""
        program, outputs = handler.program, final.predict(self.x)[0].reshape(len(self.x[0]), -1)
        inputs_vary = any((x != x[0]).any() for x in self.x)
        initial, arena = program.initial_arena(), handler.storage.arena
        spans = [slice(parameter.offset, parameter.offset + 4 * parameter.size) for parameter in program.parameters]
        changes = [np.abs(arena[span].view(np.float32) - initial[span].view(np.float32)).max() for span in spans]
        if program.integer_state:
            weights = (slice(p.offset, p.offset + p.size) for p in program.plan.buffers if p.kind == BufferKind.WEIGHTS)
            changes = [float((arena[span] != initial[span]).any()) for span in weights]
        if not outputs.any():
            return (
                "the output ReLU is inactive for every sample, so every gradient is zero:"
                " remove that activation from the model, or initialize it differently"
            )
        if self.step > 1 and max(changes) < 1e-12 and inputs_vary:
            return "no weight changed, since every gradient or update is zero: check `lr` and the model's activations"
        suggestion = "lower `lr`, or scale the data with `standardize`"
        if not after.loss <= 1.1 * before.loss:
            return f"training diverged: {suggestion}"
        predictions = outputs
        if after.accuracy is not None:
            predictions = outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs > 0.5
        is_constant = np.unique(outputs, axis=0, return_counts=True)[1].max() > 0.9 * len(outputs)
        is_one_class = self.step >= MIN_STEPS_TO_COLLAPSE and (predictions == predictions[0]).all()
        if inputs_vary and is_constant:
            return f"training collapsed, and the model gives the same prediction for different samples: {suggestion}"
        if inputs_vary and is_one_class:  # A rare class takes many steps to be predicted at all.
            return f"the model gives the same prediction for different samples: raise `epochs`, {suggestion}"
        if self.step >= MIN_STEPS_TO_LEARN:
            return f"the model learned nothing in {self.step:,} steps: check the labels and `lr`, or try `standardize`"
        return ""

    def evaluate_file(self, path: Path, losses: list[LossInfo]) -> Metrics | None:
        """Returns None if the file is not a model for these samples."""
        try:
            return Evaluator(select_signature(read_model(path)), losses).evaluate(self.x, self.y)
        except MicroError:
            return None
