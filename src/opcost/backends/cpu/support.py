"""This module checks whether generated code can run on this machine's CPU."""

from __future__ import annotations

from functools import cache

from opcost.backends.fallback import LoadError


@cache
def obstacle() -> str | None:
    """Return the reason why this system can't load any generated code, or None if it can."""
    try:
        import llvmlite.binding as llvm

        from opcost.backends.cpu.entry import job_runner
    except (ImportError, OSError) as error:
        return f"llvmlite can't be imported ({error})"
    try:
        llvm.check_jit_execution()  # Where this is forbidden, loading succeeds and the first call crashes.
        job_runner()
    except (LoadError, OSError, RuntimeError) as error:
        return str(error)
    return None
