"""`explain`, which gives an operator's formula in words and its count under each convention."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterable
from difflib import get_close_matches

from opcost.costs import CONVENTIONS, Convention, Cost
from opcost.counting.counter import count
from opcost.counting.examples import ExampleTensor, OperatorExample, guessed_examples, written_examples
from opcost.counting.pricing import Pricer
from opcost.counting.registry import BUILTIN, CostRule, forms_of, qualified
from opcost.counting.rules.movement import VIEW
from opcost.errors import CountError
from opcost.reports.report import Entry
from opcost.torch_private.dispatch import all_operator_names, overloads_of, schema_of

# Names that people use, where torch's operator has another.
_ALIASES = {
    "swish": "silu",
    "attention": "scaled_dot_product_attention",
    "sdpa": "scaled_dot_product_attention",
    "multiheadattention": "_native_multi_head_attention",
    "transformerencoderlayer": "_transformer_encoder_layer_fwd",
    "conv": "conv2d",
    "crossentropy": "cross_entropy_loss",
    "interpolate": "upsample_bilinear2d",
    "gridsample": "grid_sampler",
    "rnn": "rnn_tanh",
    "fft": "fft_fft",
    "rfft": "fft_rfft",
    "adam": "_fused_adam",
    "adamw": "_fused_adamw",
    "sgd": "_fused_sgd",
    **{f"{kind}norm{dims}d": f"{kind}_norm" for kind in ("batch", "instance") for dims in (1, 2, 3)},
}
_MEANINGS = {
    "standard": "2 x MACs + plain operations + special function calls",
    "matmul": "2 x MACs",
    "executed": "special functions at the operations our kernels run",
}
_WIDTH = 80


def explain(operator: str) -> str:
    """Describe how an operator is counted.

    Args:
        operator: The name of an operator, function or layer, such as "sigmoid", "aten.addmm" or "nn.Conv2d".

    Returns:
        Text with the operator's formula, and the count of a small example under each convention.

    Raises:
        CountError: No operator has that name. The message suggests close ones.
    """
    name = _resolve(operator)
    rule = _rule_for(name)
    example, entries = _counted_example(name, rule)
    parts = {entry.op: _rule_for(entry.op) for entry in entries if entry.cost.bytes}
    if rule is not None:
        lines = _wrapped(f"{name}: {rule.formula}.")
    elif any(schema_of(op).is_composite for op in overloads_of(name)):
        lines = _wrapped(f"{name}: torch runs it as other operators, and it costs what they do.")
        for part, found in parts.items():
            lines += _wrapped(f"{part}: {found.formula}." if found else part, indent="  ")
    else:
        lines = _wrapped(
            f"{name} has no rule, so a count lists it as uncounted. Give it one with @opcost.rule."
        )
        return "\n".join(lines)
    if example is None:
        return "\n".join([*lines, "", "FLOPs:", *(f"  {kind:9} {_MEANINGS[kind]}" for kind in CONVENTIONS)])
    return "\n".join([*lines, "", *_figures(example, entries)])


def _figures(example: OperatorExample, entries: list[Entry]) -> list[str]:
    """Format an example's counts, and its FLOPs under each convention."""
    cost = Cost.total(entry.cost for entry in entries)
    shapes = {argument.shape for argument in example.args if isinstance(argument, ExampleTensor)}
    if entries and entries[0].phase == "backward":
        heading = f"In the backward pass of {example}"
    else:
        heading = "For one element" if shapes == {(1,)} else f"For {example}"
    counts = {"MACs": cost.macs, "plain operations": cost.ops, **cost.special, "bytes": cost.bytes or 0}
    flops = {kind: f"{Convention.of(kind).flops(cost):,}" for kind in CONVENTIONS}
    width = max(map(len, flops.values()))
    return [
        *_wrapped(f"{heading}, in float32:"),
        *_wrapped(", ".join(f"{what} {number:,}" for what, number in counts.items()), indent="  "),
        "",
        "FLOPs:",
        *(f"  {kind:9} {flops[kind]:>{width}}  {_MEANINGS[kind]}" for kind in CONVENTIONS),
    ]


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  ")


def _resolve(operator: str) -> str:
    """Return the full name of the operator that a user means, ignoring case, underscores and prefixes."""
    known = all_operator_names() | BUILTIN.keys() | Pricer().users_rules.keys()
    typed = operator.strip()
    for prefix in ("torch.ops.", "torch.", "opcost.", "nn.", "functional.", "F.", "Tensor."):
        typed = typed.removeprefix(prefix)
    exact = ".".join(qualified(typed).split(".")[:2])  # Without an overload's name.
    loose = _loosely(typed.removeprefix("aten."))
    if loose in _ALIASES:
        return qualified(_ALIASES[loose])
    if exact in known:
        return exact
    # The shortest name wins, so "Softmax" is softmax and not _softmax; "linalg.svd" is linalg_svd.
    by_spelling = {
        _loosely(name.partition(".")[2]): name for name in sorted(known, key=_preference, reverse=True)
    }
    if loose in by_spelling:
        return by_spelling[loose]
    close = [by_spelling[match].removeprefix("aten.") for match in get_close_matches(loose, by_spelling)]
    hint = "use torch's name for it, such as sigmoid or conv2d"
    if close:
        hint = f"did you mean {' or '.join(close)}?"
    raise CountError(f"no operator is named {operator!r}; {hint}")


def _loosely(name: str) -> str:
    """Normalise a name for matching, by dropping its case, underscores and dots."""
    return name.lower().replace("_", "").replace(".", "")


def _preference(name: str) -> tuple[bool, int, str]:
    """Return a sort key that puts ATen's operators first, and then the shortest names."""
    return not name.startswith("aten."), len(name), name


def _rule_for(name: str) -> CostRule | None:
    pricer = Pricer()
    named = [
        table[form] for table in (pricer.users_rules, BUILTIN) for form in forms_of(name) if form in table
    ]
    views = [VIEW for op in overloads_of(name) if pricer.rule_for(op) is VIEW]
    return next(iter(named + views), None)


def _counted_example(name: str, rule: CostRule | None) -> tuple[OperatorExample | None, list[Entry]]:
    """Find and count an example of an operator.

    The written example comes first, then the first guess that runs, then a written example of another
    operator that calls this one.
    """
    written = written_examples()
    elementwise = rule is not None and "each element" in rule.formula.replace("real ", "")
    candidates: Iterable[OperatorExample]
    if name in written:
        candidates = [written[name]]
    elif "backward" in name and not elementwise:  # Its forward pass has to make the shapes.
        candidates = []
    else:
        candidates = guessed_examples(name, elementwise=elementwise)
    for example in candidates:
        if (entries := _entries(example)) is not None:
            return example, entries
    for example in written.values():
        if own := [entry for entry in _entries(example, backward=True) or () if entry.op == name]:
            return example, own
    return None, []


def _entries(example: OperatorExample, *, backward: bool = False) -> list[Entry] | None:
    """Count an example. Return None if it doesn't run, or if part of it has no rule."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = count(example.op, example.inputs(backward=backward), backward=backward, strict=True)
            return list(report.entries)
    except Exception:  # A guess can break any rule of torch's, and each is a different error.
        return None
