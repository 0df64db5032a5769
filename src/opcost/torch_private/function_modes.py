"""Leaving a function mode that isn't on top of the stack.

torch takes a mode off the stack while its handler runs, and puts it back on top afterwards. So a mode that is
entered from inside another's handler, such as that of a default device, ends up beneath it.
"""

from __future__ import annotations

from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Take this mode off the stack, and leave the others in their order."""
    stack = _get_current_function_mode_stack()
    for _ in stack:
        _pop_mode()
    for other in stack:
        if other is not mode:
            _push_mode(other)
