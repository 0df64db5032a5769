import pytest
import torch
import transformers as hf
from torch import nn

import opcost
from tests.counting import transformer_models
from tests.counting.helpers import count
from tests.versions import needs_transformers_5


@pytest.mark.parametrize(("device", "is_noted"), [("cpu", False), ("meta", True)])
def test_only_the_experts_that_get_a_token_are_read(device, is_noted):
    ends = torch.tensor([0] * 5 + [1] * 30 + [2] * 29, dtype=torch.int32).to(device)
    x, weights = torch.ones(2, 64, device=device), torch.ones(64, 64, 256, device=device)
    report = count(lambda: nn.functional.grouped_mm(x, weights, offs=ends))
    assert report.bytes == 4 * (2 * 64 * 256 + 2 * 64 + 2 * 256 + 64)
    assert any("evenly" in note for note in report.setup.notes) == is_noted


@needs_transformers_5("in 4, experts are linear layers")
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_a_mixture_counts_alike_on_meta_with_a_note(implementation):
    reports = {}
    for device in ("cpu", "meta"):
        model, inputs = transformer_models.build("mixtral", device)
        model.set_experts_implementation(implementation)
        reports[device] = opcost.count(model.eval(), inputs, strict=True)
    real, planned = reports.values()
    assert real.macs == planned.macs
    assert real.active_params == planned.active_params == real.params - 2 * 2 * 3 * 32 * 64
    assert not real.setup.notes
    assert sum("spread evenly" in note for note in planned.setup.notes) == 1


class ListOfExperts(nn.Module):
    def __init__(self, runs_all):
        super().__init__()
        self.router = nn.Linear(8, 3, bias=False)
        self.experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
        self.runs_all = runs_all

    def forward(self, x):
        chosen = self.router(x).topk(1).indices[:, 0]
        return [expert(x if self.runs_all else x[chosen == at]) for at, expert in enumerate(self.experts)]


@pytest.mark.parametrize("runs_all", [False, True])
def test_a_list_of_experts(runs_all):
    report = count(ListOfExperts(runs_all), torch.randn(5, 8))
    assert (report.params, report.active_params) == (24 + 3 * 64, 24 + 64)
    assert [note[:13] for note in report.setup.notes] == ["All 3 experts"] * runs_all


def test_one_expert_chosen_by_name_on_meta():
    config = hf.SwitchTransformersConfig(
        vocab_size=32,
        d_model=16,
        d_ff=8,
        d_kv=4,
        num_heads=2,
        num_layers=2,
        num_sparse_encoder_layers=1,
        num_experts=4,
    )
    with torch.device("meta"):
        model, ids = hf.SwitchTransformersEncoderModel(config), torch.ones(1, 8, dtype=torch.long)
    report = opcost.count(model.eval(), ids)
    assert report.params - report.active_params == 3 * 2 * 16 * 8


def test_layers_as_many_as_the_classes_are_not_experts():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

        def forward(self, x):
            return sum(layer(x) for layer in self.layers).argmax(-1)

    assert count(Classifier(), torch.randn(2, 3)).active_params == 36


def test_llama_4_says_that_all_its_experts_run():
    sizes = {"hidden_size": 32, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 8}
    config = hf.Llama4TextConfig(
        **sizes, vocab_size=64, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2
    )
    with torch.device("meta"):
        model, ids = hf.Llama4ForCausalLM(config), torch.ones(1, 8, dtype=torch.long)
    report = opcost.count(model, ids)
    assert report.params - report.active_params == 15 * 3 * 32 * 16
    assert any("All 16 experts" in note for note in report.setup.notes)


def test_a_tower_that_does_not_run_is_named():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.audio = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
            self.text = nn.MultiheadAttention(8, 2)  # It uses out_proj's weights without calling it.

        def forward(self, x):
            return self.text(x, x, x, need_weights=False)

    (note,) = count(Towers(), torch.randn(3, 8)).setup.notes
    assert note.startswith("audio didn't run on this input. The 144 parameters")
