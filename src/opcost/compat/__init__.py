"""Other counters' interfaces over opcost's counter: `thop`, `fvcore` and `deepspeed`."""

from opcost.compat import deepspeed, fvcore, thop

__all__ = ["deepspeed", "fvcore", "thop"]
