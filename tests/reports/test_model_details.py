"""Memory by kind, parameters and shapes in each output, and models of extreme size."""

import csv
import io
import json
import re
import sys

import pytest
import torch
from torch import nn

import opcost
from opcost.costs import Cost
from opcost.reports.report import Entry, ModuleInfo


@pytest.fixture(scope="module")
def report():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(40000, 50000, bias=False), nn.Linear(50000, 10000, bias=False))
    model[0].requires_grad_(False)
    return opcost.count(model, torch.empty(2, 40000, device="meta"), backward=True)


def test_the_terminal(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    text = str(report)
    assert "2.50 B (2,500,000,000), 500 M trainable" in text
    assert "weights 10.0 GB, gradients 2.00 GB" in text
    assert re.search(r"1 Linear .* 2x50000 +2x10000", text)
    monkeypatch.setenv("COLUMNS", "66")
    assert max(map(len, str(report).splitlines())) <= 66


def test_the_files(report, tmp_path):
    for suffix in ("json", "csv", "html", "md"):
        report.save(tmp_path / f"r.{suffix}")
    assert opcost.load(tmp_path / "r.json") == report
    assert json.loads((tmp_path / "r.json").read_text())["totals"]["memory"]["weights"] == 10**10
    whole, _, last = list(csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text())))[:3]
    assert (whole["gradients_bytes"], whole["trainable_params"]) == ("2000000000", "500000000")
    assert last["outputs"] == "2x10000"
    data = re.search(r'type="application/json">(.*?)</script>', (tmp_path / "r.html").read_text("utf-8"))[1]
    stacks = zip(*(trace["y"] for trace in json.loads(data)["memory"]), strict=True)
    assert max(map(sum, stacks)) == report.peak_bytes
    assert "| 2x50000 | 2x10000 |" in (tmp_path / "r.md").read_text()


def test_a_peak_that_disagrees_with_its_samples_is_refused(report, tmp_path):
    report.save(tmp_path / "r.json")
    document = json.loads((tmp_path / "r.json").read_text())
    (tmp_path / "r.json").write_text(json.dumps({**document, "peak_bytes": 1}))
    with pytest.raises(opcost.OpcostError, match="peak_bytes is 1"):
        opcost.load(tmp_path / "r.json")


def test_a_model_nested_200_deep(tmp_path):
    model = nn.Linear(2, 2)
    for _ in range(200):
        model = nn.Sequential(model, nn.ReLU())
    report = opcost.count(model, torch.ones(1, 2), backward=True)
    assert report.forward.macs == 4 and "Sequential" in str(report)
    for suffix in ("json", "csv", "html", "md"):
        report.save(tmp_path / f"r.{suffix}")


def test_a_model_too_deep_for_python_is_refused():
    model = nn.ReLU()
    for _ in range(sys.getrecursionlimit()):
        model = nn.Sequential(model)
    with pytest.raises(opcost.OpcostError, match="setrecursionlimit"):
        opcost.count(model, torch.ones(1))


def test_printing_takes_calls_in_proportion_to_the_modules():
    def calls(siblings):
        modules = {"": ModuleInfo("Wide")} | {str(n): ModuleInfo("Linear", n + 1, 1) for n in range(siblings)}
        entries = tuple(Entry("forward", str(n), "aten.mm", 1, Cost(macs=n + 1)) for n in range(siblings))
        events, previous = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            str(opcost.Report(entries, modules))
        finally:
            sys.setprofile(previous)
        return len(events)

    calls(400)  # rich caches the widths of texts, which would spare only the second run below.
    assert calls(400) < 4.2 * calls(100)
