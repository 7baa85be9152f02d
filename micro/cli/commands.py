"""One function for each command. Each calls its workflow function and prints the result."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from micro import examples
from micro.base.errors import require
from micro.base.validation import require_choice
from micro.cli import options as flags
from micro.cli.options import DataFlags, DataPath, JsonFlag, ModelPath, TrainingFlags, collect_options, option
from micro.cli.terminal import print_diagnostic, print_json, print_result, show_progress_bar
from micro.hardware.boards import RUNTIMES
from micro.report.text import render_text
from micro.resources.footprint import estimate_footprint
from micro.workflows.checkpoints import apply_checkpoint
from micro.workflows.deployment import emulate_training, export_c, export_micropython, plan_training
from micro.workflows.evaluation import evaluate_model
from micro.workflows.training import TrainingResult, format_metrics, train_model

EMULATION_SUMMARY = """\
instructions  {instructions_per_sample:,} a sample
time          about {estimated_milliseconds_per_sample:,.2f} ms a sample: an estimate, at {mhz} MHz and \
{cycles_per_instruction} cycles each
arena         {arena_bytes:,} bytes
stack         {stack_bytes:,} bytes
code          {code_bytes:,} bytes, beside {flash_bytes:,} of weights and program
result        {comparison} the host's after {steps:,} steps"""


def run_demo(as_json: JsonFlag = False) -> None:
    """Train a bundled network on bundled handwritten digits."""
    print_diagnostic("Digits: E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, CC BY 4.0")
    print_training_result(train_model(examples.MLP_DIGITS, examples.DIGITS, epochs=20, shuffle=False), as_json)


def run_fit(
    model: ModelPath,
    data: DataPath,
    run: flags.RunFlags,
    training: TrainingFlags,
    data_flags: DataFlags,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on a data set."""
    with show_progress_bar() as update_progress:
        result = train_model(model, data, on_progress=update_progress, **collect_options(run, training, data_flags))
    print_training_result(result, as_json)
    if not run.output:
        print_diagnostic("The trained model was not saved: pass -o FILE to save it")


def print_training_result(result: TrainingResult, as_json: bool) -> None:
    if as_json:
        return print_json(result.as_json())
    for name, metrics in result.metrics.items():
        print_result(f"{name:<11}{format_metrics(metrics._asdict())}")
    print_result(f"{'arena':<11}{result.session.plan.arena_bytes:,} bytes")


def run_eval(
    model: ModelPath, data: DataPath, evaluation: flags.EvalFlags, data_flags: DataFlags, as_json: JsonFlag = False
) -> None:
    """Compute a model's loss and metrics on a data set."""
    result = evaluate_model(model, data, **collect_options(evaluation, data_flags))
    if as_json:
        return print_json(result)
    print_result(f"{result.pop('samples'):,} samples  {format_metrics(result)}")


def run_plan(
    model: ModelPath,
    training: TrainingFlags,
    to: Annotated[str, option("c|micropython", "Runtime to check --board against. Default: c.")] = "c",
    as_json: JsonFlag = False,
    html: Annotated[Path | None, option("FILE", "Also write the report as an HTML page with plots.")] = None,
    trade_offs: Annotated[bool, option("", "Also list arena size against recomputation.", "--trade-offs")] = False,
    dump_ir: Annotated[bool, option("", "Print the IR after each compiler pass instead.", "--dump-ir")] = False,
) -> None:
    """Report the memory that training requires. Exits with status 1 if it exceeds --ram or --board."""
    report = plan_training(model, to=to, html=html, **collect_options(training))
    if dump_ir:
        for line in report.dump_ir().splitlines():
            print_result(line)
    elif as_json:
        print_json(report.as_json(trade_offs))
    elif not report.error:
        typer.echo(render_text(report, trade_offs))
    if report.error:
        raise report.error


def run_export(
    model: ModelPath,
    runtime: Annotated[str, option("c|micropython", "Language of the generated trainer.", "--to")],
    output_directory: Annotated[Path, option("DIRECTORY", "Directory to write the trainer to.", "-o", "--output")],
    training: TrainingFlags,
    arch: Annotated[str | None, option("NAME", flags.NATIVE_ARCH_HELP)] = None,
    name: Annotated[str | None, option("NAME", "C prefix or package name. Default: the model file's name.")] = None,
    class_names: flags.ClassNames = None,
) -> None:
    """Generate a trainer in C or MicroPython. Its results are bit-identical to those of `fit`."""
    require_choice("--to", runtime, tuple(RUNTIMES))
    require(runtime == "micropython" or not arch, "--arch requires --to micropython: the C code is portable")
    options = collect_options(training) | {"class_names": class_names}
    if runtime == "c":
        result = export_c(model, output_directory, name, **options)
        plan, flash = result.program.plan, estimate_footprint(result.program, None, runtime).flash
        self_test = f"{flash['self-test sample']:,} for the self-test"
        print_result(f"Wrote {result.name}.h, {result.name}.c and an example to {output_directory}")
        print_result(f"RAM    {plan.arena_bytes:,} bytes of arena")
        print_result(f"Flash  {plan.flash_bytes:,} bytes of weights and program, {self_test}, and the code")
        return
    result = export_micropython(model, output_directory, name, arch, **options)
    package, plan = output_directory / result.name, result.program.plan
    native_path = next((path for path in result.paths if path.name == "native.mpy"), None)
    kernels = native_path or package / "plain.py"
    heap_bytes = {"arena": plan.arena_bytes, f"code ({kernels.name})": kernels.stat().st_size}
    heap_bytes |= {"frozen weights": plan.constant_bytes, "program table": plan.table_bytes}
    heap_bytes["total heap, excluding the package's Python modules"] = sum(heap_bytes.values())
    print_result(f"Wrote the package {result.name} and an example to {output_directory}")
    for label, size in heap_bytes.items():
        print_result(f"{size:>11,}  {label}")
    if not native_path:
        hint = f"run make in {package}_native" if result.arch else "pass --arch or --board"
        print_diagnostic(f"The kernels are plain Python, which is slow and allocates memory. For native ones, {hint}")
    print_result(f"Copy it with: mpremote cp -r {shlex.quote(str(package))} :")


def run_apply(
    model: ModelPath,
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="Checkpoint file, or dump of a flash slot.")],
    output: Annotated[Path, option("FILE", "Path of the .tflite or .circle file to write.", "-o", "--output")],
    class_names: flags.ClassNames = None,
) -> None:
    """Save a checkpoint's weights as a model file. MODEL is the model that the run started from."""
    step_count = apply_checkpoint(model, checkpoint, output, class_names=class_names or ())
    print_result(f"Saved {output}, with the weights after {step_count:,} steps")


def run_emulate(
    model: ModelPath,
    data: DataPath,
    emulation: flags.EmulationFlags,
    training: TrainingFlags,
    data_flags: DataFlags,
    as_json: JsonFlag = False,
) -> None:
    """Measure training on an emulated CPU. Exits with status 1 if the result differs from the host's."""
    result = emulate_training(model, data, **collect_options(emulation, training, data_flags))
    if as_json:
        print_json(result)
    else:
        print(EMULATION_SUMMARY.format(**result, comparison="equals" if result["matches_host"] else "DIFFERS FROM"))
    raise typer.Exit(0 if result["matches_host"] else 1)
