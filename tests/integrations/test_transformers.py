import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import opcost
from examples import training_transformers

TOKEN_FLOPS = 2 * 3 * 8 * 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.failures = 0

    def forward(self, input_ids, labels):
        if self.failures:
            self.failures -= 1
            raise MemoryError
        return {"loss": nn.functional.cross_entropy(self.head(self.embed(input_ids)).mT, labels)}


class Logger(TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


def trainer_of(folder, lengths, **options):
    data = [{"input_ids": torch.arange(n), "labels": torch.arange(n)} for n in lengths]
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    arguments = TrainingArguments(
        folder, logging_steps=1, save_strategy="no", disable_tqdm=True, use_cpu=True, **sizes, **options
    )
    return Trainer(Model(), arguments, train_dataset=data, eval_dataset=data, callbacks=[Logger()])


def test_every_logger_gets_each_steps_figures_and_training_is_unchanged(tmp_path):
    options = {"gradient_accumulation_steps": 3, "eval_strategy": "epoch", "num_train_epochs": 3}
    plain, metered = (trainer_of(tmp_path, (3, 5, 3), **options) for _ in range(2))
    metered.add_callback(opcost.transformers_callback(metered, peak_flops=1e9))
    plain.train()
    metered.train()
    assert torch.equal(plain.model.head.weight, metered.model.head.weight)
    assert "training_step" not in vars(metered)
    for logs in (metered.pop_callback(Logger).logs, metered.state.log_history):
        steps = [log for log in logs if "mfu" in log]
        assert [("loss" in log, log["counted_share"]) for log in steps] == [(True, 1), (True, 0), (True, 0)]
        for log in steps:
            assert log["model_flops"] == log["hardware_flops"] == 11 * TOKEN_FLOPS
            assert log["mfu"] == pytest.approx(11 * TOKEN_FLOPS / log["step_seconds"] / 1e9)


def test_a_run_after_a_failed_one_is_right(tmp_path):
    trainer = trainer_of(tmp_path, (4, 4), num_train_epochs=1)
    trainer.add_callback(callback := opcost.transformers_callback(trainer, peak_flops=1e9))
    trainer.model.failures = 1
    with pytest.raises(MemoryError):
        trainer.train()
    assert torch._C._len_torch_dispatch_stack() == 0
    trainer.train()
    assert callback.meter.metrics()["model_flops"] == 4 * TOKEN_FLOPS
    assert "training_step" not in vars(trainer)


def test_a_compiled_model_still_compiles(tmp_path):
    trainer = trainer_of(tmp_path, (4, 4), num_train_epochs=1, torch_compile_backend="eager")
    trainer.add_callback(callback := opcost.transformers_callback(trainer, peak_flops=1e9))
    frames = torch._dynamo.utils.counters["frames"]
    before = frames["ok"]
    trainer.train()
    assert callback.meter.metrics()["model_flops"] == 4 * TOKEN_FLOPS
    assert frames["ok"] > before


def test_it_takes_the_trainer():
    with pytest.raises(opcost.OpcostError, match="takes the Trainer, not Model"):
        opcost.transformers_callback(Model())


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("opcost.training.meter.matrix_ceiling", lambda *_, convolutions: 1e9)
    training_transformers.main(steps=5)
    assert "'mfu'" in capsys.readouterr().out
