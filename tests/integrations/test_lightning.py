import pickle
import sys

import lightning
import pytest
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.utils.data import DataLoader

import opcost
from examples import training_lightning

ROW_FLOPS = 2 * (2 * 32 + 3 * 16)


class Model(lightning.LightningModule):
    def __init__(self, trouble=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        self.trouble = trouble

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.trouble == "skip" and self.current_epoch == 0 else None

    def training_step(self, batch):
        if self.trouble == "error":
            raise MemoryError
        return self.layers(batch).square().mean()

    def validation_step(self, batch):
        self.layers(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Logger(DummyLogger):
    def __init__(self):
        super().__init__()
        self.logs = {}

    def log_metrics(self, metrics, step):
        self.logs.setdefault(step, {}).update(metrics)


def fit(model, callbacks, **options):
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", logger=Logger(), callbacks=callbacks, max_epochs=2, **quiet, **options
    )
    data = DataLoader(torch.arange(44.0).view(11, 4), batch_size=3)
    trainer.fit(model, data, data)
    return trainer.logger.logs


def test_loggers_get_each_steps_figures_and_training_is_unchanged():
    plain, metered = Model(), Model()
    fit(plain, [])
    logs = fit(metered, [opcost.lightning_callback(peak_flops=1e9)], log_every_n_steps=1)
    assert torch.equal(plain.layers[0].weight, metered.layers[0].weight)
    assert [logs[step]["model_flops"] / ROW_FLOPS for step in range(8)] == [3, 3, 3, 2] * 2
    assert [logs[step]["counted_share"] for step in range(8)] == [1, 0, 0, 1, 0, 0, 0, 0]
    assert logs[1]["mfu"] == pytest.approx(3 * ROW_FLOPS / logs[1]["step_seconds"] / 1e9)


def test_with_accumulation_the_figures_are_means_over_batches():
    callback = pickle.loads(pickle.dumps(opcost.lightning_callback(peak_flops=1e9)))  # As ddp_spawn does.
    logs = fit(Model(), [callback], log_every_n_steps=2, accumulate_grad_batches=2)
    assert sorted(logs) == [1, 3]
    assert logs[3]["model_flops"] == 11 / 4 * ROW_FLOPS


def test_a_batch_that_never_ends_leaves_no_counter_running():
    callback = opcost.lightning_callback(peak_flops=1e9)
    with pytest.raises(MemoryError):
        fit(Model("error"), [callback])
    assert torch._C._len_torch_dispatch_stack() == 0
    logs = fit(Model("skip"), [callback], log_every_n_steps=1)
    assert [log["model_flops"] / ROW_FLOPS for log in logs.values()] == [3, 3, 3, 2]
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_missing_library_is_named(monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name="lightning")

    monkeypatch.setattr(sys.modules[opcost.lightning_callback.__module__], "import_module", missing)
    with pytest.raises(opcost.OpcostError, match="pip install lightning"):
        opcost.lightning_callback()


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("opcost.training.meter.matrix_ceiling", lambda *_, convolutions: 1e9)
    training_lightning.main(steps=5)
    assert "mfu" in capsys.readouterr().out
