"""The interface for training on the host: load, set the training info, prepare, train, save."""

import copy
import logging
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from micro.base.errors import MicroError, OMStatus, require
from micro.base.files import PathLike, read_file, write_file
from micro.base.validation import require_integer, require_positive, require_type
from micro.compiler.driver import Compiler
from micro.compiler.io_lowering import build_fields
from micro.compiler.layers import index_update_scheme
from micro.compiler.unit import ALL_OPTIMIZATIONS, Options, resolve_bias_mode
from micro.data.inputs import check_quantization_error
from micro.data.targets import OutputSpec, validate_class_names
from micro.formats.checkpoint import decode_checkpoint, encode_checkpoint
from micro.formats.data_metadata import drop_class_metadata, embed_data_metadata, read_data_metadata
from micro.formats.model_reader import read_model
from micro.formats.model_writer import write_model
from micro.formats.onert_checkpoint import is_onert_checkpoint
from micro.formats.train_info import embed_train_info, read_train_info
from micro.formats.update_scheme import apply_embedded_scheme, embed_update_scheme
from micro.graph.conversion import is_float_model
from micro.graph.head import drop_head_metadata, replace_head
from micro.graph.model import Array, Model, Shape, Tensor
from micro.graph.quantization import QuantizationParams
from micro.graph.requantization import store_trained_weights
from micro.graph.signatures import Ports, select_signature, update_other_signatures
from micro.graph.training import TrainingInfo
from micro.graph.update_scheme import UpdateScheme
from micro.hardware.boards import Board
from micro.ir.calls import MemoryOptimizations
from micro.ir.integer_state import ACTIVATION_EXPONENTS
from micro.ir.program import Plan, Program
from micro.kernels.interpreter import Routine
from micro.kernels.state import StateIndex
from micro.ops import import_model
from micro.ops.losses import get_final_activation
from micro.planner.budget import Budget, BudgetError
from micro.report.summary import Report, build_report
from micro.resources.constraints import MemoryConstraints
from micro.resources.scheme_search import SchemeSearch
from micro.resources.suggestions import compile_with_suggestions
from micro.runtime import checkpoints, migrations, onert
from micro.runtime.context import CustomOptimizer
from micro.runtime.epochs import Metrics, ProgressCallback, evaluate_samples, predict_samples, replay_samples
from micro.runtime.evaluator import Evaluator, select_probe_indices
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.integer_model import calibrate_on_samples, check_default_calibration, store_integer_state
from micro.runtime.metrics import OMMetrics, compute_mean_metric, find_metric
from micro.runtime.result_check import ResultCheck
from micro.runtime.run_checkpoints import RunCheckpoints
from micro.runtime.samples import SampleArrays, SampleData, Samples, check_inputs, order_arrays
from micro.runtime.step_executor import StepExecutor
from micro.runtime.storage import OMTrainingStorage
from micro.runtime.training_loop import EpochCallback, History, TrainingRun, fit_schedule_to_run, require_step_count

logger = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        model: PathLike | Model,
        biases: str | None = None,
        *,
        classes: int | None = None,
        seed: int = 0,
        signature: str | None = None,
        class_names: Sequence[str] = (),
    ) -> None:
        """`classes` replaces the model's classifier with a new one, whose initial weights follow from `seed`."""
        require(isinstance(model, str | os.PathLike | Model), "a Session takes a model file's path, or a built model")
        if not isinstance(model, Model):
            model = select_signature(drop_head_metadata(read_model(model)), signature)
        self.model = select_signature(model, signature) if signature else model
        if classes is not None:
            import_model(self.model)  # Validates the model before replace_head edits it.
            self.model = embed_train_info(drop_class_metadata(replace_head(self.model, classes, seed)), None)
            self.model = embed_update_scheme(self.model, None)
        self.biases = resolve_bias_mode(self.model, biases)
        network = import_model(self.model)
        producers = network.find_producers()
        self.input_shapes: list[Shape] = [port.shape for port in network.inputs]
        self.output_shapes: list[Shape] = [port.shape for port in network.outputs]
        self.final_activations = [get_final_activation(producers.get(port.value)) for port in network.outputs]
        self.input_ports = Ports.describe(self.model, self.model.main.inputs)
        self.output_ports = Ports.describe(self.model, self.model.main.outputs)
        if class_names:
            names = validate_class_names(class_names, OutputSpec(self.output_shapes[0], self.final_activations[0]))
            self.model = embed_data_metadata(self.model, replace(read_data_metadata(self.model), class_names=names))
        self._network = network.replace(model=replace(network.model, metadata=dict(self.model.metadata)))
        self._result_check: ResultCheck | None = None
        self._output_cache: tuple[object, list[Tensor]] = {}, self.model.main.outputs
        self._info: TrainingInfo | None = None
        self._program: Program | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code and its addresses cannot be copied, so a copy gets the arena and rebuilds them."""
        transient = ("storage", "handler", "_step_executor", "_predictor")
        state = {name: value for name, value in vars(self).items() if name not in transient}
        return state | {"arena": self.storage.arena if "storage" in vars(self) else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arena = state.pop("arena")
        vars(self).update(state)
        if arena is not None:
            self.storage.arena[:] = arena

    def set_train_info(self, info: TrainingInfo) -> None:
        message = "the session is prepared: call set_train_info before prepare, or start a new Session"
        require(self._program is None, message, OMStatus.INVALID_STATE)
        require_type("set_train_info", info, TrainingInfo)
        self._info = info

    def get_train_info(self) -> TrainingInfo:
        """Returns the info from `set_train_info`, or else the one embedded in the model."""
        if info := self._info or read_train_info(self.model):
            return apply_embedded_scheme(info, self.model)
        raise MicroError("the model has no training info: call set_train_info first", OMStatus.INVALID_STATE)

    def select_update_scheme(
        self, x: SampleData, y: SampleData, ram: Budget = None, *, board: Board | str | None = None, runtime: str = "c",
        input_rows: int | None = None,
        store_features: bool | None = None,
    ) -> UpdateScheme:  # fmt: skip
        """Puts the best scheme for this data that fits into the training info, and returns it. `prepare` follows."""
        require(self._program is None, "call select_update_scheme before prepare", OMStatus.INVALID_STATE)
        require(y is not None, "y is missing", OMStatus.INVALID_DATA)
        info, constraints = self._info or self.get_train_info(), MemoryConstraints.from_options(ram, board, runtime)
        options = Options(self.biases, input_rows=input_rows, store_features=bool(store_features))
        search = SchemeSearch(self._network, info, options, constraints)
        scheme = search.select_scheme(order_arrays(x, self.input_ports, "x"), order_arrays(y, self.output_ports, "y"))
        self._info = replace(info, update_scheme=scheme)
        return scheme

    def calibrate(self, x: SampleData) -> tuple[float, ...] | None:
        """Measures a float model's activation ranges on samples, for `precision="int8"`. An int8 model has its own.

        Puts them into the training info as `activation_ranges`, and returns them. `prepare` follows.
        """
        info = self._info or self.get_train_info()
        require(info.precision == "int8", f"calibrate needs `precision=int8`, and precision is {info.precision!r}")
        if is_float_model(self.model):
            samples = SampleArrays("x", order_arrays(x, self.input_ports, "x"), build_fields(self._network.inputs))
            info = replace(info, activation_ranges=calibrate_on_samples(self._network, samples))
        self.set_train_info(info)
        return info.activation_ranges

    def prepare(
        self,
        ram: Budget = None,
        *,
        board: Board | str | None = None,
        runtime: str = "c",
        input_rows: int | None = None,
        store_features: bool | None = None,
        store_gradients: bool = False,
        optimizations: MemoryOptimizations = ALL_OPTIMIZATIONS,
    ) -> None:
        """Plans the arena. `ram` is bytes, text such as "64K", or "min". With `input_rows`, the device takes each
        sample that many rows at a time. No argument changes the result."""
        require(self._program is None, "the session is already prepared", OMStatus.INVALID_STATE)
        options = Options(self.biases, optimizations, store_gradients, input_rows=input_rows)
        self._constraints = MemoryConstraints.from_options(ram, board, runtime)
        compiler = self._create_compiler(options, store_features, self._constraints)
        self._options, self._program = compiler.options, compile_with_suggestions(compiler, self._constraints)

    def _create_compiler(self, options: Options, store_features: bool | None, limits: MemoryConstraints) -> Compiler:
        """Firmware that release 0.1.0 could export keeps storing features, so that its checkpoints load whole."""
        info = self.get_train_info()
        is_released_mode = info.precision != "int8" and not (info.update_scheme or options.input_rows)
        if store_features or (store_features is None and info.store and is_released_mode):
            compiler = Compiler(self._network, info, replace(options, store_features=True))
            with suppress(BudgetError):
                if store_features or limits.compile_program(compiler):
                    return compiler
        return Compiler(self._network, info, options)

    def report(
        self,
        ram: Budget = None,
        *,
        board: Board | str | None = None,
        runtime: str = "c",
        input_rows: int | None = None,
        store_features: bool | None = None,
    ) -> Report:
        """Describes the plan that `prepare` makes of these arguments. If `prepare` would raise, `error` is set."""
        constraints = MemoryConstraints.from_options(ram, board, runtime)
        compiler = self._create_compiler(Options(self.biases, input_rows=input_rows), store_features, constraints)
        return build_report(compiler, constraints)

    @property
    def program(self) -> Program:
        if self._program is None:
            raise MicroError("the session is not prepared: call prepare first", OMStatus.INVALID_STATE)
        return self._program

    @property
    def plan(self) -> Plan:
        return self.program.plan

    @cached_property
    def storage(self) -> OMTrainingStorage:
        return OMTrainingStorage(self.program)

    @cached_property
    def handler(self) -> OMTrainingHandler:
        return OMTrainingHandler(self.storage)

    @cached_property
    def _step_executor(self) -> StepExecutor:
        require_step_count(self.program.info)
        return StepExecutor(self.handler)

    @cached_property
    def _predictor(self) -> OMTrainingHandler:
        """Runs the model as stored, before `prepare`."""
        return Evaluator(self._network).handler

    @property
    def learning_rate(self) -> float:
        return float(self.storage.state[StateIndex.LEARNING_RATE])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        require_positive("the learning rate", rate)
        self.storage.set_learning_rate(rate)

    def _validate_samples(self, x: SampleData, y: SampleData) -> Samples:
        samples = Samples(self.program, order_arrays(x, self.input_ports, "x"), order_arrays(y, self.output_ports, "y"))
        samples.check_values()
        for part, tensor in zip(samples.x.parts, self.model.main.inputs):
            if tensor.quantization and part.dtype != tensor.dtype:
                check_quantization_error(part[select_probe_indices(samples.count)], tensor, max_error=0.9)
        check_default_calibration(self.program, self._network, samples.x)
        return samples

    def train_step(self, x: SampleData, y: SampleData, optimizer: CustomOptimizer | None = None) -> float:
        """Applies one update from a batch, which may be partial. Returns the loss before the update."""
        x, y = order_arrays(x, self.input_ports, "x"), order_arrays(y, self.output_ports, "y")
        if "_step_executor" not in vars(self):  # Only the first step, since the check takes longer than a small step.
            check_default_calibration(self.program, self._network, SampleArrays("x", x, self.program.inputs))
        return self._step_executor.run_step(x, y, optimizer)

    def fit(
        self,
        x: SampleData,
        y: SampleData,
        epochs: int | None = None,
        shuffle: bool = True,
        on_progress: ProgressCallback | None = None,
        validation: tuple[SampleData, SampleData] | None = None,
        patience: int | None = None,
        *,
        checkpoint: PathLike | RunCheckpoints | None = None,
        resume: bool = False,
        on_epoch_end: EpochCallback | None = None,
    ) -> History:
        """`epochs` defaults to the training info's. The rest of an interrupted epoch counts as the first.

        With `patience`, it stops after that many epochs with no lower `validation` loss, and restores the best.
        `checkpoint` is written after each epoch. With `resume`, the run continues from it, and `epochs` is the total.
        """
        epochs = self.program.info.epochs if epochs is None else epochs
        require_integer("epochs", epochs, 1)
        is_pair = isinstance(validation, tuple | list) and len(validation) == 2
        require(validation is None or is_pair, "validation takes a pair (x, y)", OMStatus.INVALID_DATA)
        require(checkpoint or not resume, "`resume` needs `checkpoint`")
        samples, holdout = self._validate_samples(x, y), self._validate_samples(*validation) if validation else None
        self._fit_schedule(epochs * math.ceil(samples.count / self.program.info.batch_size))
        run = TrainingRun(self.handler, samples, shuffle, holdout, patience)
        checkpoint_files = checkpoint if isinstance(checkpoint, RunCheckpoints | None) else RunCheckpoints(checkpoint)
        if checkpoint_files:
            checkpoint_files.attach(run, self.biases)
        if checkpoint_files and resume:
            checkpoint_files.resume(self.load_checkpoint, epochs)
            epochs -= run.epoch

        def end_epoch(index: int, entry: dict[str, Any]) -> None:
            if checkpoint_files and checkpoint_files.is_periodic:
                checkpoint_files.save(self.storage.arena)
            if on_epoch_end:
                on_epoch_end(index, entry)

        try:
            with checkpoint_files.preserve_progress() if checkpoint_files else nullcontext():
                run.train_epochs(epochs, on_progress or (lambda _: None), end_epoch)
                if run.best:
                    logger.info(f"Keeping epoch {run.best.epoch}, which had the lowest validation loss")
                    run.restore_snapshot(run.best)
                    # Resuming from there repeats the later epochs, to the same bits.
                    if checkpoint_files and checkpoint_files.owns_file:
                        checkpoint_files.save(run.best.arena)
        except MicroError:
            run.restore_snapshot(run.best or run.last_good)
            raise
        finally:
            self._result_check = ResultCheck(self.handler, samples, holdout)
        return run.history

    def _fit_schedule(self, step_count: int) -> None:
        """A schedule's length is a constant of the program, so one that spans the run needs a new table."""
        if info := fit_schedule_to_run(self.program.info, self.storage, step_count):
            compiler = Compiler(self._network, info, self._options)
            self._program = self.storage.program = compile_with_suggestions(compiler, self._constraints)
            vars(self).pop("handler", None)

    def evaluate(self, x: SampleData, y: SampleData) -> Metrics:
        return evaluate_samples(self.handler, self._validate_samples(x, y))

    def evaluate_metric(self, metric: OMMetrics | str, x: SampleData, y: Any) -> float:
        """Computes accuracy, mse, mae or cross_entropy, independently of the loss. It also works before `prepare`."""
        metric, (outputs, _) = find_metric(metric), self._predict_floats(x)
        return compute_mean_metric(metric, outputs, order_arrays(y, self.output_ports, "y"), self.final_activations)

    def predict(self, x: SampleData) -> Any:
        """Returns an array with a row for each sample, or a list of them if the model has several outputs.

        Samples in a quantized model's own type give outputs in its own types, on the scales that `save` would write.
        """
        outputs, is_quantized = self._predict_floats(x)
        for index, tensor in enumerate(self._get_output_tensors() if is_quantized else ()):
            if quantization := QuantizationParams.from_tensor(tensor):
                outputs[index] = quantization.quantize_to_dtype(outputs[index], tensor.dtype)
        return outputs[0] if len(outputs) == 1 else outputs

    def _predict_floats(self, x: SampleData) -> tuple[list[Array], bool]:
        """Also returns whether `x` holds quantized values."""
        handler = self._predictor if self._program is None else self.handler
        inputs = SampleArrays("x", order_arrays(x, self.input_ports, "x"), handler.program.inputs)
        check_inputs(handler.program, inputs)
        return predict_samples(handler, inputs), inputs.is_quantized

    def _get_output_tensors(self) -> list[Tensor]:
        """Returns the output tensors as `save` would write them. They are cached until the ranges change."""
        ranges: object = self.storage.get_ranges() if self._program else {}
        if self._program and self._program.integer_state:
            ranges = self.storage.view_region(ACTIVATION_EXPONENTS, np.uint8).tobytes()
        if ranges != self._output_cache[0]:
            self._output_cache = ranges, self.trained_model().main.outputs
        return self._output_cache[1]

    def remember(self, x: SampleData, y: SampleData) -> None:
        """Adds samples to the store, as a device would record them."""
        samples = self._validate_samples(x, y)
        self.handler.run_routine(Routine.STORE_SAMPLE, samples.x.get_rows(), samples.y.get_rows())

    def replay(self, samples: int) -> None:
        """Feeds this many samples from the store, in the same shuffled order as a device."""
        require_integer("samples", samples, 0)
        require_step_count(self.program.info)
        replay_samples(self.handler, samples)

    def trained_model(self) -> Model:
        """Returns a copy of the model with the current weights."""
        if self._program is None:
            return drop_head_metadata(copy.deepcopy(self.model))
        copies: dict[int, Any] = {}
        model = copy.deepcopy(self.program.model, copies)
        trained = {}
        for parameter in self.program.parameters:
            weights = parameter.from_storage(self.storage.view_floats(parameter.offset, parameter.size))
            message = f"training diverged: {parameter.name} is not finite"
            require(np.isfinite(weights).all(), message, OMStatus.NOT_FINITE)
            trained[copies[id(parameter.tensor)]] = weights
        ranges = {copies[id(tensor)]: extent for tensor, extent in self.storage.get_ranges().items()}
        partial = [copies[id(parameter.tensor)] for parameter in self.program.parameters if parameter.is_partial]
        if self.program.integer_state:
            store_integer_state(self.storage, model, copies)
        else:
            store_trained_weights(model, trained, ranges, partial)
        metadata = read_data_metadata(model)
        is_scaled = metadata.is_scaled or metadata.scaled_outputs
        return drop_head_metadata(update_other_signatures(model, self.model, is_scaled))

    def check_outcome(self, path: PathLike | None = None, is_strict: bool = True) -> None:
        """Refuses the result of the last `fit` if that failed, or if it would replace a better file at `path`."""
        if self._result_check and self._result_check.step == self.storage.step:
            self._result_check.check_model(self.handler, self.trained_model(), Path(path) if path else None, is_strict)

    def save(self, path: PathLike, train_info: bool = True, *, force: bool = False) -> None:
        """Writes .tflite or .circle, by the suffix. The training info is embedded if Circle's schema can hold it.

        `force` skips `check_outcome`.
        """
        model = self.trained_model()
        if not force:
            self.check_outcome(path, is_strict=False)
        for name, old, new in zip(self.output_ports.names, self.model.main.outputs, model.main.outputs):
            before, after = QuantizationParams.from_tensor(old), QuantizationParams.from_tensor(new)
            if before and after and before != after:
                zero_point = after.zero_point + np.iinfo(new.dtype).min
                logger.warning(
                    f"the output {name!r} now has the scale {after.scale:.6g} (it was {before.scale:.6g}) and the"
                    f" zero point {zero_point}: update any firmware that has these as constants"
                )
        if not train_info:
            model = embed_update_scheme(embed_train_info(model, None), None)
        elif self._info:
            info = self.get_train_info()
            model = embed_train_info(model, onert.convert_train_info(self._network, info, self.final_activations))
            model = embed_update_scheme(model, index_update_scheme(self._network, info))
        write_model(model, path)

    def save_onert_checkpoint(self, path: PathLike) -> None:
        """Writes an onert-micro checkpoint for the model that `save` writes."""
        write_file(path, onert.export_checkpoint(self.storage))

    def save_checkpoint(self, path: PathLike) -> None:
        """Writes all state that a run needs to continue bit for bit, on the host or on a device."""
        checkpoint = checkpoints.capture_checkpoint(self.program, self.biases, self.storage.arena)
        write_file(path, encode_checkpoint(checkpoint))

    def load_checkpoint(self, path: PathLike) -> None:
        """Loads a microtrain or onert-micro checkpoint, after validating all of it. Pending samples are discarded."""
        handler, stored = self.handler, read_file(path)  # An unprepared session is refused first.
        self._result_check = None
        if is_onert_checkpoint(stored):
            onert.import_checkpoint(handler, stored, self.model)
            return
        checkpoint = decode_checkpoint(stored)
        if compiler := migrations.find_compiler(self._network, self.program, self._options, checkpoint):
            self._program, self._options = compile_with_suggestions(compiler, self._constraints), compiler.options
            migrations.replace_program(handler, self._program)
            vars(self).pop("_step_executor", None)
        for section, content in checkpoints.resolve_sections(self.program, self.biases, checkpoint):
            section.get_view(self.storage.arena)[:] = content
        if self.storage.pending:
            self.handler.reset()
