"""Command-line options. Typer requires one parameter for each option, so a dataclass declares a reusable group."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from micro.graph.training import LOSSES
from micro.hardware.architectures import ARCHITECTURES, EMULATED_ARCHITECTURES
from micro.workflows.deployment import DEFAULT_MHZ


def option(metavar: str, help_text: str, *names: str, section: str = "Options", **settings: Any) -> Any:
    """Declares an option that --help lists under `section`. Without `names`, it is named after its parameter."""
    settings |= {"metavar": metavar or None, "help": help_text, "rich_help_panel": section, "show_default": False}
    return typer.Option(*names, **settings)


run, training, tuning, layers, data, memory = (
    partial(option, section=name) for name in ("Run", "Training", "Optimizer", "Trainable layers", "Data", "Memory")
)
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="Model file: .tflite or .circle.")]
DataPath = Annotated[Path, typer.Argument(metavar="DATA", help="Data file: .npz, .npy or CSV.")]
JsonFlag = Annotated[bool, option("", "Print only the result on stdout, as JSON.", "--json")]
LossName = Annotated[str | None, training("NAME", f"Loss, or one per output as A,B: {', '.join(LOSSES)}.")]
FromLogits = Annotated[bool | None, training("", "Treat the outputs as logits. Default: inferred from the last layer.")]
SignatureKey = Annotated[str | None, training("KEY", "Model signature to use. Default: serving_default.")]
ClassNames = Annotated[str | None, data("A,B,C", "Class names, in the order of the model's outputs.")]
NATIVE_ARCH_HELP = f"Architecture of MicroPython's native kernels: {', '.join(ARCHITECTURES)}. Default: --board's."
EMULATED_ARCH_HELP = f"Architecture to emulate: {', '.join(EMULATED_ARCHITECTURES)}. Default: --board's, or armv7emsp."


@dataclass(frozen=True)
class RunFlags:
    output: Annotated[Path | None, run("FILE", "Save the result as .tflite or .circle.", "-o", "--output")] = None
    epochs: Annotated[int | None, run("N", "Number of passes over the data. Default: 1.")] = None
    shuffle: Annotated[bool, run("", "Shuffle the samples in each epoch. Default: on.")] = True
    validation_split: Annotated[float, run("FRACTION", "Validate on this final fraction of each class.")] = 0
    patience: Annotated[int | None, run("N", "Stop N epochs after the best validation loss, and restore it.")] = None
    checkpoint: Annotated[Path | None, run("FILE", "Save a checkpoint after each epoch. Default: on Ctrl-C.")] = None
    resume: Annotated[bool, run("", "Resume from the checkpoint of the same command.", "--resume")] = False
    plot: Annotated[Path | None, run("FILE", "Plot the learning curves as .png, .svg or .pdf.")] = None
    embed_train_info: Annotated[bool, run("", "Store the training settings in the model. Default: on.")] = True
    force: Annotated[bool, run("", "Save the model even if training did not improve it.", "--force")] = False


@dataclass(frozen=True)
class EvalFlags:
    loss: LossName = None
    from_logits: FromLogits = None
    signature: SignatureKey = None
    split: Annotated[str | None, data("train|validation|test", "Split of an .npz to use. Default: the last.")] = None


@dataclass(frozen=True)
class EmulationFlags:
    steps: Annotated[int, run("N", "Number of batches to train on, in file order. Default: 10.", min=1)] = 10
    arch: Annotated[str | None, run("NAME", EMULATED_ARCH_HELP)] = None
    mhz: Annotated[int | None, run("N", f"CPU clock in MHz. Default: that of --board, or {DEFAULT_MHZ}.", min=1)] = None


@dataclass(frozen=True)
class TrainingFlags:
    signature: SignatureKey = None
    loss: LossName = None
    from_logits: FromLogits = None
    reduction: Annotated[str | None, training("mean|sum", "Reduction of the loss over a batch. Default: mean.")] = None
    batch_size: Annotated[int | None, training("N", "Number of samples in each step. Default: 8.")] = None
    seed: Annotated[int | None, training("N", "Random seed for shuffling and for --classes. Default: 0.")] = None
    ignore_train_info: Annotated[bool, training("", "Ignore the model's own settings.", "--ignore-train-info")] = False

    optimizer: Annotated[str | None, tuning("sgd|adam|adamw", "Optimization algorithm. Default: adam.")] = None
    lr: Annotated[float | None, tuning("RATE", "Learning rate. Default: 0.001.", "--lr", "--learning-rate")] = None
    momentum: Annotated[float | None, tuning("X", "Momentum of sgd. Default: 0.")] = None
    beta_1: Annotated[float | None, tuning("X", "First-moment decay rate of adam and adamw. Default: 0.9.")] = None
    beta_2: Annotated[float | None, tuning("X", "Second-moment decay rate of adam and adamw. Default: 0.999.")] = None
    epsilon: Annotated[float | None, tuning("X", "Denominator offset of adam and adamw. Default: 1e-7.")] = None
    weight_decay: Annotated[float | None, tuning("X", "Weight decay of adamw. Default: 0.004.")] = None
    decay_steps: Annotated[int | None, tuning("N", "Decay the learning rate over N steps. Default: the run.")] = None
    schedule: Annotated[str | None, tuning("cosine|linear", "Learning-rate decay curve. Default: cosine.")] = None
    decay_to: Annotated[float | None, tuning("X", "Final learning rate, as a fraction of --lr. Default: 0.")] = None
    warmup_steps: Annotated[int | None, tuning("N", "Raise the learning rate from 0 over the first N steps.")] = None

    classes: Annotated[int | None, layers("N", "Replace the classifier with a new one for N classes.")] = None
    train_last: Annotated[int | None, layers("N", "Train only the last N layers that have weights.")] = None
    train_all: Annotated[bool, layers("", "Train all layers, even if the model freezes some.", "--train-all")] = False
    freeze: Annotated[list[str] | None, layers("LAYERS", "Freeze layers by name or index, as `plan` lists.")] = None
    biases_only: Annotated[bool, layers("", "Freeze all parameters except the biases.", "--biases-only")] = False
    update_scheme: Annotated[
        str | None, layers("FILE|auto", 'JSON from each trained layer to "bias" or a fraction of its input channels.')
    ] = None
    biases: Annotated[str | None, layers("auto|stored", "Restore dropped biases if auto, the .tflite default.")] = None

    ram: Annotated[str | None, memory("SIZE|min", "Maximum arena size, such as 48k, or min for the smallest.")] = None
    board: Annotated[str | None, memory("NAME", "Target board from `plan`, a .toml file, or ram=96k,flash=1M.")] = None
    precision: Annotated[str | None, memory("NAME", "Train in float32, the default, mixed_float16 or int8.")] = None
    master_weight_bits: Annotated[int | None, memory("16|8", "Bits per trained weight in int8. Default: 16.")] = None
    mixed_precision: Annotated[bool, memory("", "Same as --precision mixed_float16.", "--mixed-precision")] = False
    store: Annotated[int | None, memory("N", "Capacity of the device's replay buffer, in samples. Default: 0.")] = None
    store_features: Annotated[
        bool | None, memory("", "Store frozen features, or samples if smaller.", "--store-features/--store-smaller")
    ] = None
    input_rows: Annotated[int | None, memory("N", "Pass each sample to the device N rows at a time.")] = None


@dataclass(frozen=True)
class DataFlags:
    label: Annotated[str | None, data("COLUMNS", "Label columns: names, positions from 1, or ranges like 2:7.")] = None
    features: Annotated[str | None, data("COLUMNS", "Feature columns. Default: other numbers, except clocks.")] = None
    labels_file: Annotated[Path | None, data("Y.npy", "File with the labels for an .npy data file.")] = None
    class_names: ClassNames = None
    window: Annotated[int | None, data("ROWS", "Split a recording into samples of this length.", min=1)] = None
    stride: Annotated[int | None, data("ROWS", "Distance between window starts. Default: --window.", min=1)] = None
    scale: Annotated[str | None, data("X", "Multiply the inputs by X, such as 1/4000. For uint8: 1/255.")] = None
    standardize: Annotated[bool, data("", "Scale each feature to mean 0 and variance 1.", "--standardize")] = False
    delimiter: Annotated[str | None, data("CHAR|tab", "Cell delimiter of a CSV file. Default: detected.")] = None
    decimal: Annotated[str | None, data(".|,", "Decimal mark of a CSV file. Default: detected.")] = None
    encoding: Annotated[str, data("NAME", "Text encoding of a CSV file. Default: UTF-8.")] = "utf-8-sig"


def collect_options(*groups: Any) -> dict[str, Any]:
    """Returns the fields of `groups` as keyword arguments for a workflow function."""
    options = {name: value for group in groups for name, value in vars(group).items()}
    return options | ({"freeze": ",".join(options["freeze"])} if options.get("freeze") else {})


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Exposes the fields of each dataclass parameter as options, and passes the instances to `command`."""
    declared = inspect.signature(command, eval_str=True).parameters.values()
    groups: dict[str, Any] = {item.name: item.annotation for item in declared if is_dataclass(item.annotation)}
    parameters = [item for item in declared if item.name not in groups]
    for group in groups.values():
        parameters += inspect.signature(group, eval_str=True).parameters.values()

    @wraps(command)
    def run_command(**values: Any) -> None:
        filled = {name: group(**{f.name: values.pop(f.name) for f in fields(group)}) for name, group in groups.items()}
        command(**values, **filled)

    signature = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in parameters])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {item.name: item.annotation for item in parameters}
    return run_command
