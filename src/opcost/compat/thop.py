"""thop's interface: ``from opcost.compat.thop import profile``. Its operations are MACs.

Norms, pooling and softmax have no MACs, so they count 0. All the model's parameters count, and tied ones
once. As in thop, a hook in ``custom_ops`` for the model itself or for a ``Sequential`` adds to its children's
counts.

To have ultralytics print this figure, set ``sys.modules["thop"] = opcost.compat.thop`` before its first
count.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from opcost.compat.common import checked_module, eval_mode, module_hooks
from opcost.counting import count
from opcost.errors import CountError
from opcost.reports.report import lineage
from opcost.torch_private.dispatch import unobserved

__all__ = ["clever_format", "default_dtype", "profile", "profile_origin"]

default_dtype = torch.float64

ThopHook = Callable[[Any, Any, Any], object]
_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "K"))


def profile(
    model: nn.Module,
    inputs: Iterable[Any],
    custom_ops: Mapping[type, ThopHook | None] | None = None,
    verbose: bool = True,
    ret_layer_info: bool = False,
    report_missing: bool = False,
    stride: int | tuple[int, int] | None = None,
    min_cells: int = 1,
) -> Any:
    """Count ``model(*inputs)`` in eval mode, as thop's function does, and leave the model as it was.

    Args:
        model: The module to count.
        inputs: Its positional arguments.
        custom_ops: A mapping from a module's exact class to ``hook(module, inputs, output)``, which adds to
            ``module.total_ops``. That total replaces our count of the module.
        verbose: Ignored. An operator that has no cost rule always warns.
        ret_layer_info: Whether to return the figures of each child too.
        report_missing: Ignored, like ``verbose``.
        stride: Ignored. ultralytics' thop uses it to extrapolate from small images; we count the image given.
        min_cells: Ignored, like ``stride``.

    Returns:
        The MACs and the parameters, as floats. With ``ret_layer_info``, a third item maps each child's name
            to ``(macs, params, its children)``.

    Raises:
        CountError: ``model`` isn't a module, or ``custom_ops`` doesn't map classes to functions.
    """
    custom = _CustomOps(custom_ops or {})
    with eval_mode(checked_module(model)), module_hooks(model, custom.enter, custom.leave), torch.no_grad():
        report = count(model, tuple(inputs))
    own: dict[str, float] = defaultdict(int)
    for entry in report.entries:
        own[entry.module] += entry.cost.macs
    for name, total in custom.totals.items():
        own[name] = float(total)
    macs = dict.fromkeys(report.modules, 0.0)
    for name, amount in own.items():
        for ancestor in lineage(name):
            macs[ancestor] += amount
    rows = report.by_module()

    def figures(module: nn.Module, name: str) -> tuple[float, float, dict[str, Any]]:
        if name not in rows:  # A shared module's second name.
            return 0.0, 0.0, {}
        children = {
            key: figures(child, f"{name}.{key}".lstrip(".")) for key, child in module.named_children()
        }
        return macs[name], float(rows[name].params), children

    total_macs, params, children = figures(model, "")
    return (total_macs, params, children) if ret_layer_info else (total_macs, params)


def profile_origin(
    model: nn.Module,
    inputs: Iterable[Any],
    custom_ops: Mapping[type, ThopHook | None] | None = None,
    verbose: bool = True,
    report_missing: bool = False,
) -> Any:
    """Call `profile` under thop's older name, with the same arguments, and return the MACs and parameters."""
    return profile(model, inputs, custom_ops)


def clever_format(nums: float | Iterable[float], format: str = "%.2f") -> str | tuple[str, ...]:
    """Format numbers with a suffix, as in "4.09G". Up to 1,000 the suffix is "B", as in thop.

    Args:
        nums: One number or several.
        format: The %-style format of each scaled number.

    Returns:
        A string for one number, and a tuple of strings for several.
    """

    def text(number: float) -> str:
        size, suffix = next((pair for pair in _PREFIXES if number > pair[0]), (1, "B"))
        return format % (number / size) + suffix

    texts = tuple(map(text, nums if isinstance(nums, Iterable) else [nums]))
    return texts[0] if len(texts) == 1 else texts


class _CustomOps:
    """A listener that runs the user's thop hooks, and hides the modules that have one from the counter."""

    def __init__(self, hooks: Mapping[type, ThopHook | None]) -> None:
        for kind, hook in hooks.items():
            if not (isinstance(kind, type) and (hook is None or callable(hook))):
                raise CountError(f"custom_ops maps a module's class to a function, not {kind!r} to {hook!r}")
        self.totals: dict[str, Any] = {}
        self._hooks = hooks
        self._hiding: list[ExitStack] = []  # The hidden module's call, then those inside it.

    def enter(self, name: str, module: nn.Module) -> None:
        # In thop, the children of the model itself and of a Sequential count whatever hook their parent has.
        has_children = any(True for _ in module.children())
        is_container = has_children and (not name or isinstance(module, nn.Sequential))
        if self._hiding or (self._hooks.get(type(module)) and not is_container):
            self._hiding.append(ExitStack())
            self._hiding[-1].enter_context(unobserved())

    def leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._hiding:
            self._hiding.pop().close()
        has_raised = output is None and sys.exc_info()[1] is not None
        if type(module) in self._hooks and not self._hiding and not has_raised:
            with unobserved():
                total = self.totals.get(name, torch.zeros(1, dtype=torch.float64, device="cpu"))
                self.totals[name] = self._run_hook(module, total, inputs, output)

    def _run_hook(self, module: nn.Module, total: Tensor, inputs: Any, output: Any) -> Any:
        """Run a module's hook with a temporary ``total_ops`` set to ``total``, and return its new value."""
        with ExitStack() as undo:
            for name, value in (("total_ops", total), ("total_params", torch.zeros(1, dtype=torch.float64))):
                if hasattr(module, name):  # thop itself leaves them on some modules.
                    undo.callback(setattr, module, name, getattr(module, name))
                else:
                    undo.callback(delattr, module, name)
                setattr(module, name, value)
            if hook := self._hooks[type(module)]:
                hook(module, inputs, output)
            return module.total_ops
