"""One process that stands for many."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import opcost
from examples.llama_70b_on_1024_ranks import count_step
from opcost.reports.ranks import Collective
from tests.versions import needs_torch


@pytest.fixture
def eight_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    yield init_device_mesh("cpu", (8,))
    dist.destroy_process_group()


@needs_torch("2.13", "an all-gather of fake tensors")
@pytest.mark.parametrize("layers", [2, pytest.param(80, marks=pytest.mark.sweep)])
def test_the_example_matches_the_closed_formulas(layers, tmp_path):
    report = count_step(layers=layers)
    tokens, width, vocabulary = 8192, 8192, 128256
    weights = (2 * width * (width + 1024) + 3 * width * 28672) // 8  # Of one layer, on one rank.
    attention = 2 * tokens * width // 8
    assert report.forward.macs == tokens * (layers * (weights + attention) + width * vocabulary)
    assert report.backward.macs == 2 * report.forward.macs
    assert report.recompute.macs == tokens * layers * (weights + attention - width * 28672 // 8)
    root, layer = 2 * width * vocabulary + width, weights + 2 * width
    traffic = report.by_collective()
    assert traffic["all_gather"].bytes == 2 * (root + 2 * layers * layer)
    assert traffic["reduce_scatter"].sent_bytes == 4 * (root + layers * layer) * 127 // 128
    assert traffic["all_reduce"].bytes == 8 * layers * 2 * tokens * width
    # Three float32 copies of the logits, the root's gathered weights, and a checkpoint for each layer.
    assert 1 < report.peak_bytes / (12 * tokens * vocabulary + 2 * root + layers * 2 * tokens * width) < 1.1
    assert "all_gather over 128 ranks" in str(report)
    report.save(tmp_path / "rank.json")
    assert opcost.load(tmp_path / "rank.json") == report


def test_the_peak_drops_the_weights_that_fsdp_frees(eight_ranks):
    model, layer_bytes = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(32))), 4 * 128 * 128
    for module in (*model, model):
        fully_shard(module, mesh=eight_ranks)
    report = opcost.count(model, torch.ones(1, 128), backward=True)
    shards = 2 * 32 * layer_bytes // 8  # Of the weights and of their gradients.
    assert shards + layer_bytes < report.peak_bytes < shards + 5 * layer_bytes
    assert report.saved_bytes == 32 * 4 * 128


def test_an_optimizers_state_is_alive_from_the_start_of_a_step():
    model, x = nn.Linear(64, 64, bias=False), torch.ones(4096, 64)
    peaks = []
    for optimizer in (torch.optim.SGD(model.parameters(), momentum=m) for m in (0.0, 0.9)):
        for _ in range(2):
            with opcost.Counter(model) as counter:
                model(x).sum().backward()
                optimizer.step()
            optimizer.zero_grad()
        peaks.append(counter.report.peak_bytes)
    assert peaks[1] - peaks[0] == 4 * 64 * 64


def test_a_fake_group_has_nothing_to_gather(eight_ranks):
    with pytest.raises(opcost.OpcostError, match="fake process group"):
        opcost.gather(opcost.Report())


def test_profile_refuses_a_model_that_would_wait_for_other_ranks(eight_ranks):
    with pytest.raises(opcost.OpcostError, match="other ranks"):
        opcost.profile(fully_shard(nn.Linear(8, 8), mesh=eight_ranks), torch.ones(8))


def test_a_total_of_the_first_release_still_opens():
    """Never write this file again. Two ranks ran Linear(4, 8) on 1 and 3 rows, and all-reduced 10 values."""
    total = opcost.load(Path(__file__).with_name("format-1-total.json"))
    assert [(share.rank, share.cost.macs, share.sent_bytes) for share in total.ranks] == [
        (0, 32, 40),
        (1, 96, 40),
    ]
    assert total.ranks[1].peak_bytes == total.peak_bytes
    assert total.collectives == (Collective("forward", "", "all_reduce", 2, 2, 80, 80),)


def test_one_process_is_one_rank():
    report = opcost.count(nn.Linear(4, 8), torch.ones(4))
    total = opcost.gather(report)
    assert (total.cost, total.imbalance, report.imbalance) == (report.cost, 1.0, None)
    with pytest.raises(opcost.OpcostError, match="already a total"):
        opcost.gather(total)
