"""The meter in Lightning's Trainer."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from opcost.training import Meter


def _package() -> str:
    """Choose between Lightning's two packages, as a Trainer from one refuses the other's callbacks."""
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" in sys.modules:
        return "pytorch_lightning"
    if find_spec("pytorch_lightning") and not find_spec("lightning"):
        return "pytorch_lightning"
    return "lightning.pytorch"


_Callback: Any = import_module(_package()).Callback


class MeterCallback(_Callback):  # type: ignore[misc]
    """Meters each training batch, and logs as often as the Trainer's ``log_every_n_steps`` says."""

    def __init__(self, **options: Any) -> None:
        self.meter = Meter(**options)
        self._options = options
        self._step: AbstractContextManager[None] | None = None
        self._logged_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.meter = Meter(pl_module, **self._options)
        self._logged_step = trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        steps_optimizer = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        self._step = self.meter.step(batch, key=steps_optimizer)
        self._step.__enter__()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._leave_step(None)
        every = trainer.log_every_n_steps
        if trainer.loggers and every and trainer.global_step // every > self._logged_step // every:
            self._logged_step = trainer.global_step
            metrics = self.meter.metrics()
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave_step(InterruptedError())

    def on_validation_start(self, *_: Any) -> None:
        self._leave_step(InterruptedError())  # A module can end an epoch between a batch's start and its end.

    on_train_epoch_end = on_validation_start

    def _leave_step(self, error: Exception | None) -> None:
        """End the meter's current step. A step that ended in an error is left out of the figures."""
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None if error is None else type(error), error, None)
