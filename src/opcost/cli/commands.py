"""The commands. Each imports torch only when it needs it, so that ``--help`` doesn't wait for that."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from opcost import disk_cache
from opcost.cli import options as o
from opcost.cli.groups import with_groups
from opcost.cli.messages import FAILED, SHAPE_WITH_SPACES, say
from opcost.cli.model_command import ModelCommand
from opcost.cli.output import Output, print_diff
from opcost.cli.sweep import compare
from opcost.errors import OpcostError
from opcost.loaders.inputs import parse_convention, parse_percent
from opcost.reports.comparison import table
from opcost.reports.comparison.data import distinct_failures
from opcost.reports.interface import Report, load
from opcost.reports.render.diff import Diff
from opcost.reports.units import size
from opcost.version import __version__

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _run(
    verb: Callable[[ModelCommand], Report],
    commands: list[ModelCommand],
    sweep: str | None,
    output: Output,
    debug: bool,
) -> None:
    """Count or profile a command's models, and write the report, or the table of several."""
    for command in commands[1:]:
        if re.fullmatch(r"[\d\sxX,()\[\]]+(:\w+)?", command.model):
            raise OpcostError(f"{command.model} is no model. {SHAPE_WITH_SPACES}")
    if len(commands) == 1 and sweep is None:
        output.write(verb(commands[0]))
        return
    comparison = compare(commands, sweep, verb, output.check_table, debug)
    output.write_table(comparison)
    for names, problem in distinct_failures(comparison.failures):
        say(f"error: {names}: {problem}")
    if comparison.failures:
        raise typer.Exit(FAILED)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opcost {__version__}")
        raise typer.Exit


@app.callback()
def opcost(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
    debug: o.Debug = False,
) -> None:
    """Count, profile and accelerate the operators of PyTorch models."""


@app.command()
@with_groups
def demo(
    *,
    backward: o.BackwardOption = False,
    device: o.Device = None,
    threads: o.Threads = None,
    view: o.ViewFlags,
    files: o.FileFlags,
    trace: o.Trace = None,
    debug: o.Debug = False,
) -> None:
    """Profile and accelerate a small built-in model. No download."""
    output = Output(view, files, trace, o.TargetFlags(), o.LayoutFlags())
    command = ModelCommand(model="demo", device=device, backward=backward)
    output.write(command.profile(threads, accelerate=True))


@app.command()
@with_groups
def count(
    *,
    models: o.Models,
    model: o.ModelFlags,
    plan: o.PlanFlags,
    sweep: o.Sweep = None,
    targets: o.TargetFlags,
    view: o.ViewFlags,
    layout: o.LayoutFlags,
    files: o.FileFlags,
    debug: o.Debug = False,
) -> None:
    """Count MACs, FLOPs and bytes by module and by operator."""
    if view.sort in (o.Sort.time, o.Sort.lost):
        raise OpcostError(f"a count has no times to sort by {view.sort.value}; use `opcost profile`")
    output = Output(view, files, None, targets, layout)
    commands = [ModelCommand(model=name, **vars(model), **vars(plan)) for name in models]
    _run(ModelCommand.count, commands, sweep, output, debug)


@app.command()
@with_groups
def profile(
    *,
    models: o.Models,
    model: o.ModelFlags,
    sweep: o.Sweep = None,
    targets: o.TargetFlags,
    threads: o.Threads = None,
    repeats: o.Repeats = None,
    accelerate: o.Accelerate = False,
    weights: o.WeightFlags,
    no_remedies: o.NoRemedies = False,
    view: o.ViewFlags,
    layout: o.LayoutFlags,
    files: o.FileFlags,
    trace: o.Trace = None,
    debug: o.Debug = False,
) -> None:
    """Time each operator, and find those that waste time. Several models give a table of latencies."""
    output = Output(view, files, trace, targets, layout)
    commands = [ModelCommand(model=name, **vars(model), **vars(weights)) for name in models]
    # A table has no room for remedies, which take most of the time.
    is_table = len(models) > 1 or sweep is not None or output.asks_for_table
    remedies = not (no_remedies or is_table)
    verb = partial(
        ModelCommand.profile, threads=threads, repeats=repeats, accelerate=accelerate, remedies=remedies
    )
    _run(verb, commands, sweep, output, debug)


@app.command()
def explain(
    operator: Annotated[str, typer.Argument(metavar="OPERATOR", help="Such as sigmoid, gelu or addmm.")],
    emit: Annotated[
        o.Emit | None, typer.Option(help="Print the code of opcost's kernel instead.", case_sensitive=False)
    ] = None,
    debug: o.Debug = False,
) -> None:
    """Show an operator's formula and count, or its kernel's code."""
    if emit:
        from opcost.functional.listing import kernel_code

        print(kernel_code(operator, emit.value))
    else:
        from opcost.counting import explain

        print(explain(operator))


@app.command()
def bench(
    kernels: Annotated[
        list[str] | None, typer.Argument(metavar="[KERNEL]...", help="Such as gelu; all if not given.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="SHAPE", help="128x768 and 512x3072 if not given. Repeat it for more."
        ),
    ] = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time forward with backward.")] = False,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Time opcost's kernels against torch's on this machine."""
    from opcost.cli.bench import bench

    bench(kernels or (), shape or (), dtype or "float32", device or "cpu", backward, threads)


@app.command()
@with_groups
def show(
    *,
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="A report saved as JSON. Several give a row each.")
    ],
    convention: o.ConventionOption = None,
    targets: o.TargetFlags,
    view: o.ViewFlags,
    layout: o.LayoutFlags,
    files: o.FileFlags,
    trace: o.Trace = None,
    debug: o.Debug = False,
) -> None:
    """Show a saved report, or save it in another format."""
    output = Output(view, files, trace, targets, layout)
    reports = [load(path) for path in paths]
    if convention:
        reports = [report.using(parse_convention(convention)) for report in reports]
    if len(reports) == 1:
        output.write(reports[0])
    else:
        output.write_table(table(reports))


@app.command()
def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier report, saved as JSON.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later one.")],
    max_flops_increase: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit with status 1 if FLOPs rose by more, such as 5%."),
    ] = None,
    depth: o.Depth = None,
    debug: o.Debug = False,
) -> None:
    """Compare two saved reports by module."""
    limit = None if max_flops_increase is None else parse_percent(max_flops_increase)
    difference = Diff(load(before), load(after))
    print_diff(difference, f"{before} -> {after}", depth)
    if limit is not None and difference.flops_rose_by_more_than(limit):
        say(f"FLOPs changed by {difference.flops_change}, over the limit of {limit:g}%")
        raise typer.Exit(1)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty it first.")] = False, debug: o.Debug = False
) -> None:
    """Show the place and the size of the cache of compiled code."""
    if (folder := disk_cache.folder()) is None:
        print("The cache is off. To turn it on, set OPCOST_CACHE to a folder.")
        return
    if clear:
        for path in disk_cache.entries(folder):
            path.unlink(missing_ok=True)
    sizes = [status.st_size for status in disk_cache.entries(folder).values()]
    print(folder)
    print(f"Entries: {len(sizes):,}. Size: {size(sum(sizes))} of at most {size(disk_cache.MAX_BYTES)}.")
