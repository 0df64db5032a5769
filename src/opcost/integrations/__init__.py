"""The meter as a callback of other libraries, each of which is imported only when its callback is made."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from opcost.errors import OpcostError

__all__ = ["lightning_callback", "transformers_callback"]


def transformers_callback(trainer: Any, **options: Any) -> Any:
    """A callback that adds a `Meter`'s figures to the logs of a transformers ``Trainer``::

        trainer.add_callback(opcost.transformers_callback(trainer))

    ``options`` are the meter's, such as ``peak_flops``. The meter itself is the callback's ``meter``.
    """
    return _callback_class("transformers")(trainer, **options)


def lightning_callback(**options: Any) -> Any:
    """A callback that sends a `Meter`'s figures to the loggers of a Lightning ``Trainer``::

        lightning.Trainer(callbacks=[opcost.lightning_callback()])

    ``options`` are the meter's, such as ``peak_flops``. The meter itself is the callback's ``meter``.
    """
    return _callback_class("lightning")(**options)


def _callback_class(library: str) -> Any:
    try:
        return import_module(f"{__name__}.{library}").MeterCallback
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise OpcostError(f"this callback needs {library}: pip install {library}") from error
