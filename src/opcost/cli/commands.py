"""The commands and their options. Each imports what does its work, so that ``--help`` waits for nothing."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from opcost.cli import options as o
from opcost.cli.messages import FAILED, SHAPE_WITH_SPACES, say
from opcost.cli.model_command import ModelCommand
from opcost.cli.output import OutputOptions, print_diff
from opcost.cli.sweep import compare
from opcost.errors import OpcostError
from opcost.loaders.inputs import parse_convention, parse_percent
from opcost.version import __version__

if TYPE_CHECKING:
    from opcost.reports import Report

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


_Group = TypeVar("_Group", ModelCommand, OutputOptions)


def _made(group: type[_Group], arguments: dict[str, Any]) -> _Group:
    """A group of options, from those of a command's arguments that have its fields' names."""
    return group(**{field.name: arguments[field.name] for field in fields(group) if field.name in arguments})


def _run(arguments: dict[str, Any], verb: Callable[[ModelCommand], "Report"]) -> None:
    """Count or profile a command's models, and write the report, or the table of several."""
    output, models, sweep = _made(OutputOptions, arguments), arguments["models"], arguments["sweep"]
    command = _made(ModelCommand, arguments | {"model": models[0]})
    for name in models[1:]:
        if re.fullmatch(r"[\d\sxX,()\[\]]+(:\w+)?", name):
            raise OpcostError(f"{name} is no model. {SHAPE_WITH_SPACES}")
    if len(models) == 1 and sweep is None:
        output.write(verb(command))
        return
    commands = [replace(command, model=name) for name in models]
    table = compare(commands, sweep, verb, output.check_table, arguments["debug"])
    output.write_table(table)
    from opcost.reports.comparison import distinct_failures

    for names, problem in distinct_failures(table.failures):
        say(f"error: {names}: {problem}")
    if table.failures:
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
def demo(
    backward: o.BackwardOption = False,
    device: o.Device = None,
    threads: o.Threads = None,
    by: o.ByOption = None,
    depth: o.Depth = None,
    sort: o.SortOption = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    latex: o.Latex = None,
    trace: o.Trace = None,
    debug: o.Debug = False,
) -> None:
    """Profile and accelerate a small built-in model. No download."""
    output = _made(OutputOptions, locals())
    output.write(
        ModelCommand(model="demo", device=device, backward=backward).profile(threads, accelerate=True)
    )


@app.command()
def count(
    models: o.Models,
    inputs: o.Inputs = None,
    batch: o.Batch = None,
    seq: o.Seq = None,
    decode: o.Decode = None,
    image: o.Image = None,
    audio: o.Audio = None,
    settings: o.Settings = None,
    sweep: o.Sweep = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    backward: o.BackwardOption = False,
    checkpointing: o.Checkpointing = False,
    autocast: o.Autocast = None,
    lora: o.Lora = None,
    lora_targets: o.LoraTargets = None,
    chunked_loss: o.ChunkedLoss = False,
    optimizer: o.Optimizer = None,
    fsdp: o.Fsdp = None,
    tp: o.Tp = None,
    ep: o.Ep = None,
    cache_dtype: o.CacheDtype = None,
    weight_bits: o.WeightBits = None,
    last_logits: o.LastLogits = False,
    pretrained: o.Pretrained = False,
    trust_remote_code: o.TrustRemoteCode = False,
    convention: o.ConventionOption = None,
    strict: o.Strict = False,
    on: o.On = None,
    tokens: o.Tokens = None,
    mfu: o.Mfu = None,
    by: o.ByOption = None,
    depth: o.Depth = None,
    sort: o.SortOption = None,
    columns: o.Columns = None,
    names: o.Names = None,
    add_column: o.AddColumn = None,
    label: o.Label = None,
    caption: o.Caption = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    latex: o.Latex = None,
    debug: o.Debug = False,
) -> None:
    """Count MACs, FLOPs and bytes by module and by operator."""
    if sort in (o.Sort.time, o.Sort.lost):
        raise OpcostError(f"a count has no times to sort by {sort.value}; use `opcost profile`")
    _run(locals(), ModelCommand.count)


@app.command()
def profile(
    models: o.Models,
    inputs: o.Inputs = None,
    batch: o.Batch = None,
    seq: o.Seq = None,
    decode: o.Decode = None,
    image: o.Image = None,
    audio: o.Audio = None,
    settings: o.Settings = None,
    sweep: o.Sweep = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    backward: o.BackwardOption = False,
    checkpointing: o.Checkpointing = False,
    autocast: o.Autocast = None,
    lora: o.Lora = None,
    lora_targets: o.LoraTargets = None,
    chunked_loss: o.ChunkedLoss = False,
    last_logits: o.LastLogits = False,
    pretrained: o.Pretrained = False,
    trust_remote_code: o.TrustRemoteCode = False,
    convention: o.ConventionOption = None,
    strict: o.Strict = False,
    on: o.On = None,
    tokens: o.Tokens = None,
    mfu: o.Mfu = None,
    threads: o.Threads = None,
    repeats: o.Repeats = None,
    accelerate: o.Accelerate = False,
    freeze: o.Freeze = False,
    quantize: o.QuantizeOption = None,
    tolerance: o.Tolerance = None,
    no_remedies: o.NoRemedies = False,
    by: o.ByOption = None,
    depth: o.Depth = None,
    sort: o.SortOption = None,
    columns: o.Columns = None,
    names: o.Names = None,
    add_column: o.AddColumn = None,
    label: o.Label = None,
    caption: o.Caption = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    latex: o.Latex = None,
    trace: o.Trace = None,
    debug: o.Debug = False,
) -> None:
    """Time each operator, and find those that waste time. Several models give a table of latencies."""
    # A table has no room for remedies, which take most of the time.
    is_table = len(models) > 1 or sweep is not None or any((columns, names, add_column))
    remedies = not (no_remedies or is_table)
    _run(
        locals(),
        partial(
            ModelCommand.profile, threads=threads, repeats=repeats, accelerate=accelerate, remedies=remedies
        ),
    )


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
def show(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="A report saved as JSON. Several give a row each.")
    ],
    convention: o.ConventionOption = None,
    on: o.On = None,
    tokens: o.Tokens = None,
    mfu: o.Mfu = None,
    by: o.ByOption = None,
    depth: o.Depth = None,
    sort: o.SortOption = None,
    columns: o.Columns = None,
    names: o.Names = None,
    add_column: o.AddColumn = None,
    label: o.Label = None,
    caption: o.Caption = None,
    json: o.Json = None,
    html: o.Html = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    latex: o.Latex = None,
    trace: o.Trace = None,
    debug: o.Debug = False,
) -> None:
    """Show a saved report, or save it in another format."""
    from opcost.reports import load
    from opcost.reports.comparison import table

    output, reports = _made(OutputOptions, locals()), [load(file) for file in files]
    if convention:
        reports = [report.using(parse_convention(convention)) for report in reports]
    if len(reports) == 1:
        output.write(reports[0])
    else:
        output.check_table(table(reports))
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
    from opcost.reports import load
    from opcost.reports.diff import Diff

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
    from opcost import disk_cache
    from opcost.reports.units import size

    if (folder := disk_cache.folder()) is None:
        print("The cache is off, as OPCOST_CACHE says.")
        return
    if clear:
        for path in disk_cache.entries(folder):
            path.unlink(missing_ok=True)
    sizes = [status.st_size for status in disk_cache.entries(folder).values()]
    print(folder)
    print(f"Entries: {len(sizes):,}. Size: {size(sum(sizes))} of at most {size(disk_cache.MAX_BYTES)}.")
