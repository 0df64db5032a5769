"""Importing the optional packages that some models and options need."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from opcost.errors import OpcostError


def require(package: str, who_needs: str) -> ModuleType:
    """Import a package, or raise an error that starts with ``who_needs``, such as "--lora needs"."""
    if find_spec(package) is None:
        raise OpcostError(f"{who_needs} the {package} package; run: pip install {package}")
    return import_module(package)
