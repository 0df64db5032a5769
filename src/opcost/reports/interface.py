"""`Report` and `Estimate`: the data, with methods that hand it to the renderers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from opcost.reports import files, roofline, saved
from opcost.reports.estimate import EstimateData, estimate
from opcost.reports.hardware import Hardware, HardwareLike, is_here
from opcost.reports.render import markdown, page, records, spreadsheet, terminal, trace
from opcost.reports.report import ReportData

_FORMATS: dict[str, Callable[[ReportData], str]] = {
    ".json": saved.to_json,
    ".html": page.to_html,
    ".csv": spreadsheet.to_csv,
    ".md": markdown.to_markdown,
}


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """What a model costs. Totals are exact integers, over all phases."""

    def on(
        self,
        hardware: HardwareLike,
        *,
        batch: int | None = None,
        tokens: int | None = None,
        mfu: float | None = None,
        total_tokens: float | None = None,
    ) -> Estimate:
        """The least time that this work could take on a device, and whether it fits there.

        The samples and tokens are read from ``input_ids``, or else from the first input. Its first axis is
        the batch, and in a matrix of integers each element is a token. Give the numbers yourself for a
        sequence-first model, or for one that ran more than once on longer inputs.

        ``"here"`` measures the current GPU, or else the CPU with torch's thread count. That takes a few
        seconds, and a busy machine gives rates that are too low.

        Args:
            hardware: A name such as ``"h100"``, a JSON file, a `Hardware`, or ``"here"`` for this machine.
            batch, tokens: The samples and tokens in the counted run, where the first input doesn't show them.
            mfu: The model FLOPs utilisation that you expect, such as 0.4.
            total_tokens: The tokens of a whole run, for its ``days`` and ``gpu_hours``.
        """
        device = _measure_here(self) if is_here(hardware) else Hardware.of(hardware)
        return estimate(Estimate, self, device, batch, tokens, mfu, total_tokens)

    def records(self, by: str = "module") -> list[dict[str, Any]]:
        """Plain rows of raw numbers, which ``pandas.DataFrame`` and ``polars.DataFrame`` take as they are.

        Args:
            by: ``"module"`` for a row for each module, children included, or ``"op"`` for each operator.
        """
        return records.of_report(self, by)

    def save(self, path: str | PathLike[str]) -> None:
        """Write ``.json``, ``.html``, ``.csv`` or ``.md``, by the suffix. A failure keeps the old file.

        CSV has raw numbers, with a row for each module, operator, kind of collective and rank, which its
        ``kind`` column tells apart. A name that a spreadsheet would read as a formula, number or date gets an
        apostrophe.
        """
        files.write(path, files.format_of(path, _FORMATS)(self))

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Write a profile's timeline in Chrome's trace format, for Perfetto or chrome://tracing.

        Operators nest in their modules, and those in their phases. Each slice has ``flops``, ``macs``,
        ``bytes`` and ``floor_us``. The calls lie end to end at their median times, with no gaps for the
        framework's overhead. A profile that was saved without a timeline raises an error.
        """
        files.write(path, trace.to_trace(self))

    def __str__(self) -> str:
        return terminal.plain_text(terminal.report_lines(self, terminal.terminal_width()))

    def _repr_html_(self) -> str:
        return page.notebook_html(self)


@dataclass(frozen=True, repr=False)
class Estimate(EstimateData):
    """Lower bounds on a report's time on one device, and what fits there.

    ``seconds`` allows perfect fusion, so activations cost nothing. It is the longer of two times:

    - The products, at the device's fastest rate for their dtype or that of their quantised weights. Float32
      may run as TF32, and float16 or float8 with sums in float16. Attention counts only the pairs that a
      mask, a window or a top-k selection leaves. Latent attention is never expanded for a decoding step, an
      expert works only on its own tokens, and recomputed products count.
    - The bytes of the inputs, and of each weight and cache entry that a step uses, read once. An optimizer
      also reads and writes its state, and writes the weights. Each token chooses its experts independently.

    Only other work can beat it: speculative decoding, shared prefixes, sparse weights, fewer checkpoints or
    Winograd's convolution. So can tokens that favour the same experts, weights that stay in an on-chip cache,
    and a card above its rated clock.

    In ``eager_seconds``, each operator takes the longest of three times: its unmasked MACs at the rate for
    their dtype, its other arithmetic at the float32 rate, and its bytes. As in torch's defaults, float32
    convolutions may run as TF32, and float32 matrix products may not.

    ``mfu`` is the share of the peak rate at which the forward and backward products run. Recomputation
    doesn't count towards it, and causal attention counts in full. ``largest_batch`` scales all memory but the
    weights, gradients and optimizer state, so it is most accurate when the counted batch is a realistic one.
    """

    report: Report = field(default_factory=Report, hash=False)  # The count that the bounds are for.

    def __str__(self) -> str:
        return terminal.plain_text(terminal.estimate_lines(self, terminal.terminal_width()))

    def _repr_html_(self) -> str:
        return page.notebook_estimate(self)


def load(path: str | PathLike[str]) -> Report:
    """Read a report that was saved as JSON."""
    return saved.from_json(Report, files.read(path), str(path))


def _measure_here(report: Report) -> Hardware:
    from opcost.training.local_hardware import measure_here  # This needs torch, and nothing else here does.

    return measure_here(roofline.product_dtypes(report))
