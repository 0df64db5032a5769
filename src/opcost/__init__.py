"""Count, profile and accelerate the operators of PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opcost.errors import FuseError, OpcostError
from opcost.version import __version__

if TYPE_CHECKING:
    from opcost import compat, functional, nn
    from opcost.acceleration import Acceleration, accelerate
    from opcost.backends.cpu.buffers import release_memory
    from opcost.counting import Cost, Counter, count, rule
    from opcost.distributed import gather
    from opcost.fusion.fuse import fuse
    from opcost.integrations import lightning_callback, transformers_callback
    from opcost.loaders.building import build
    from opcost.profiling import profile
    from opcost.reports.comparison import table
    from opcost.reports.hardware import Hardware
    from opcost.reports.interface import Report, load
    from opcost.training import Meter

__all__ = [
    "Acceleration",
    "Cost",
    "Counter",
    "FuseError",
    "Hardware",
    "Meter",
    "OpcostError",
    "Report",
    "__version__",
    "accelerate",
    "build",
    "compat",
    "count",
    "functional",
    "fuse",
    "gather",
    "lightning_callback",
    "load",
    "nn",
    "profile",
    "release_memory",
    "rule",
    "table",
    "transformers_callback",
]

# Names load on first use, so that `opcost --help` doesn't wait for torch.
_DEFINED_IN = {
    "Acceleration": "acceleration",
    "Cost": "counting",
    "Counter": "counting",
    "Hardware": "reports.hardware",
    "Meter": "training",
    "Report": "reports.interface",
    "accelerate": "acceleration",
    "build": "loaders.building",
    "count": "counting",
    "fuse": "fusion",
    "gather": "distributed",
    "lightning_callback": "integrations",
    "load": "reports.interface",
    "profile": "profiling",
    "release_memory": "backends.cpu.buffers",
    "rule": "counting",
    "table": "reports.comparison",
    "transformers_callback": "integrations",
}


def __getattr__(name: str) -> Any:
    """Import a public name from its package on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'opcost' has no attribute {name!r}")
    module = import_module(f"opcost.{_DEFINED_IN.get(name, name)}")
    value = getattr(module, name) if name in _DEFINED_IN else module
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
