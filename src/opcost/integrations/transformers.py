"""The meter in transformers' Trainer."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from opcost.errors import OpcostError
from opcost.training import Meter


class MeterCallback(TrainerCallback):  # type: ignore[misc]
    """Times each optimizer step, and counts each of its micro-batches by shape.

    The Trainer shows its callbacks no batch, so this wraps its ``training_step`` while it trains.
    """

    def __init__(self, trainer: Trainer, **options: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise OpcostError(
                f"the callback takes the Trainer, not {type(trainer).__name__}: "
                "trainer.add_callback(opcost.transformers_callback(trainer))"
            )
        self.meter = Meter(trainer.model, **options)
        self._trainer = trainer
        self._options = options
        self._training, self._step = ExitStack(), ExitStack()
        self._has_news = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Start a new meter, and wrap the Trainer's `training_step` in it until training ends."""
        self._training.close()  # An error ends a run with no event.
        self._step.close()
        self._has_news = False
        trainer = self._trainer
        self.meter = Meter(trainer.model, **self._options)  # model_init makes a new model for each run.
        training_step = trainer.training_step

        def metered_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            model.train()  # The Trainer's own call comes too late to keep an evaluation from forcing a count.
            with self.meter.step(inputs):
                return training_step(model, inputs, *args, **kwargs)

        if "training_step" in vars(trainer):
            self._training.callback(setattr, trainer, "training_step", training_step)
        else:
            self._training.callback(delattr, trainer, "training_step")
        trainer.training_step = metered_step

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step.close()
        self._step.enter_context(self.meter._timing())
        # Loggers read the logs in the order of the callbacks, and come before those that a user adds.
        handler = self._trainer.callback_handler
        if handler.callbacks[0] is not self:
            handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._step.close()
        self._has_news = True

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: dict[str, Any], **_: Any
    ) -> None:
        if self._has_news and not any(name.startswith(("eval_", "test_")) for name in logs):
            self._has_news = False
            metrics = self.meter.metrics()
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._training.close()
