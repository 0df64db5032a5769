"""The ``opcost`` command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from opcost.cli.commands import app
from opcost.cli.messages import complain, quiet_warnings, say

_FAILED = 2  # Exit status 1 is for a gate of `opcost diff` that didn't pass.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Any failure is one line, unless ``--debug`` is given."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe's encoding may lack a name's letters.
    try:
        with quiet_warnings():
            status = app(arguments or ["--help"], prog_name="opcost", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `opcost ... | head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if "--debug" in arguments:
            raise
        say(f"error: {complain(error)}")
        return _FAILED
    return int(status or 0)
