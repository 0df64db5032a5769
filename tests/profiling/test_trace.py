"""Timelines, held to the Trace Event Format's rules for complete events on one thread."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import opcost
from tests.profiling.test_training_step import Net, step_of
from tests.reports.helpers import AWKWARD_NAMES

approx = pytest.approx


def slices_of(report, folder):
    """Each complete event under the names of those around it, found from the times, as a viewer does."""
    report.save_trace(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text("utf-8"))["traceEvents"]
    assert {event["name"] for event in events if event["ph"] != "X"} == {"process_name", "thread_name"}
    assert len({(event["pid"], event["tid"]) for event in events}) == 1
    slices = [event for event in events if event["ph"] == "X"]
    assert slices == sorted(slices, key=lambda event: (event["ts"], -event["dur"]))
    found, stack = [], []
    for event in slices:
        assert event["dur"] > 0 and event["ts"] >= 0 and isinstance(event["name"], str)
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        assert not stack or event["ts"] + event["dur"] <= stack[-1]["ts"] + stack[-1]["dur"]
        stack.append(event)
        found.append((tuple(outer["name"] for outer in stack), event))
    return found


def test_operators_nest_in_modules_and_phases_with_their_figures(machine, tmp_path):
    model = Net(reentrant=False)
    report = machine.profile(step_of(model, torch.optim.AdamW(model.parameters())), torch.randn(4, 8))
    slices = slices_of(report, tmp_path)
    paths = dict(slices)
    assert [path[1] for path, _ in slices if len(path) == 2][:3] == ["forward", "backward", "optimizer"]
    assert ("train", "backward", "recompute", "block", "block.1", "aten.gelu") in paths
    assert ("train", "backward", "stem", "aten.mm") in paths

    product = paths["train", "forward", "block", "block.0", "aten.addmm"]
    assert (product["dur"], product["cat"]) == (approx(100, abs=0.2), "operator")
    assert product["args"] == {
        "inputs": "8:float32, 4x8:float32, 8x8:float32",
        "bound": "overhead",
        "flops": 2 * 4 * 8 * 8 + 4 * 8,
        "macs": 4 * 8 * 8,
        "bytes": 4 * (8 + 32 + 64 + 32),
        "floor_us": approx(1e6 * report.by_module()["block.0"].forward.floor_seconds),
    }
    for path, row in (
        (("train",), report),
        (("train", "forward", "block"), report.by_module()["block"].forward),
    ):
        figures = paths[path]["args"]
        assert (figures["flops"], figures["bytes"]) == (row.flops, row.bytes)
        assert figures["floor_us"] == approx(1e6 * row.floor_seconds)
    assert paths["train",]["dur"] == approx(1e6 * report.operator_seconds, abs=1)


def test_each_call_of_a_module_is_a_slice_of_its_own(machine, tmp_path):
    layer = nn.Sequential(nn.Linear(4, 4))
    slices = slices_of(machine.profile(nn.Sequential(layer, layer, layer), torch.ones(2, 4)), tmp_path)
    assert [event["name"] for _, event in slices if event["cat"] == "module"] == ["0", "0.0"] * 3


def test_a_loaded_profile_gives_the_same_trace_under_any_convention(machine, tmp_path):
    report = machine.profile(nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.ones(2, 4))
    report.save(tmp_path / "r.json")
    loaded = opcost.load(tmp_path / "r.json")
    assert loaded == report and slices_of(loaded, tmp_path) == slices_of(report, tmp_path)
    assert slices_of(loaded.using("matmul"), tmp_path)[0][1]["args"]["flops"] == 2 * 2 * 4 * 4


def test_names_stay_text(machine, tmp_path):
    model = nn.Sequential()
    for name in AWKWARD_NAMES:
        model.add_module(name, nn.ReLU())
    slices = slices_of(machine.profile(model, torch.ones(2)), tmp_path)
    assert tuple(event["name"] for _, event in slices if event["cat"] == "module") == AWKWARD_NAMES


def test_a_profile_of_no_operators_has_an_empty_trace(machine, tmp_path):
    assert slices_of(machine.profile(lambda: None), tmp_path) == []


def test_a_report_with_no_timeline_says_so_and_keeps_the_old_file(tmp_path):
    target = tmp_path / "trace.json"
    target.write_text("old")
    with pytest.raises(opcost.OpcostError, match="a count has no timeline"):
        opcost.count(torch.relu, torch.ones(2)).save_trace(target)
    with pytest.raises(opcost.OpcostError, match="no timeline; profile again"):
        opcost.load(Path(__file__).parents[1] / "reports" / "format-1.json").save_trace(target)
    assert target.read_text() == "old"


@pytest.mark.parametrize(
    "name", ["x" * 300, "traces/", "~no such user/trace.json"], ids=["long", "slash", "tilde"]
)
def test_a_bad_path_is_a_report_error_and_leaves_no_file(machine, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(opcost.OpcostError, match="can't write"):
        machine.profile(torch.relu, torch.ones(2), remedies=False).save_trace(name)
    assert not list(tmp_path.iterdir())
