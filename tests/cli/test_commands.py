import io
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opcost
from opcost.cli import main
from opcost.cli.messages import Progress
from opcost.cli.options import Sort
from opcost.reports.render.tables import SORT_KEYS
from tests.reports.helpers import AWKWARD_NAMES, counted, named, profiled

NETS = """
from collections import UserDict, namedtuple
from dataclasses import make_dataclass
import torch
from torch import nn
from widths import WIDTH

class Two(nn.Linear):
    def __init__(self):
        super().__init__(4, WIDTH)
    def forward(self, x, scale=None, *, shift=None):
        y = super().forward(x)
        return y if scale is None else y * scale + shift

def linear():
    return nn.Linear(4, WIDTH)

def with_args():
    return linear(), torch.ones(5, 4)

def with_kwargs():
    return Two(), (torch.ones(5, 4), torch.ones(8)), {"shift": torch.ones(8)}

class Unpacking(Two):
    def forward(self, batch):
        return super().forward(batch.x.y["z"])

def with_containers():
    inner = make_dataclass("Inner", "y", frozen=True)(UserDict(z=torch.ones(5, 4)))
    return Unpacking(), namedtuple("Batch", "x")(inner)

def needs_width(width): ...

def broken():
    return 1 / 0

def lookup():
    return nn.Embedding(10, 4)

def branching():
    return lambda x: x * 2 if x.float().sum() > 0 else x

def by_weight():
    layer = linear()
    return lambda x: x * 2 if layer(x).sum() > 0 else x

def unknown():
    @torch.library.custom_op("clitest::odd", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x + 1
    return lambda x: op(x)

instance = linear()
"""


@pytest.fixture(autouse=True)
def nets(cli):
    Path("mine").mkdir()
    for folder in (Path(), Path("mine")):
        (folder / "nets.py").write_text(NETS)
        (folder / "widths.py").write_text("WIDTH = 8")


@pytest.mark.parametrize(
    "model",
    [
        "nets.py:linear --input 5x4",
        "mine/nets.py:Two --input 1,5,4",
        "mine.nets:linear --input 5x4",
        "nets.py:instance --input 5X4 --device meta",
        "nets.py:with_args",
        "nets.py:with_kwargs --dtype bf16",
        "nets.py:with_containers --dtype float64",
        "nets.py:Two --input 5x4 --input 8 --input shift=8",
    ],
)
def test_every_kind_of_factory(cli, model):
    report = cli.report("count", *model.split())
    assert (report.macs, report.params, report.setup.mode) == (5 * 4 * 8, 40, "eval")


@pytest.mark.parametrize(
    ("model", "macs"),
    [
        ("torchvision:efficientnet_b0 --input 1x3x224x224", 385_814_752),
        ("timm:resnet50 --batch 2 --device meta", 2 * 4_089_184_256),
    ],
)
def test_model_zoos(cli, model, macs):
    report = cli.report("count", *model.split())
    assert (report.macs, report.uncounted) == (macs, {})


def test_set_gives_a_factory_its_arguments(cli):
    settings = ("--set", "in_features=4", "--set", "out_features = 8", "--set", "bias=False")
    assert cli.report("count", "torch.nn:Linear", *settings, "--input", "5x4").params == 32


def test_options_reach_the_count(cli):
    report = cli.report(
        "count", "nets.py:with_args", "--backward", "--convention", "matmul", "--dtype", "float64"
    )
    assert (report.setup.mode, report.backward.macs, report.flops) == ("train", 160, 4 * 160)
    assert report.forward.bytes == 8 * (20 + 40 + 40)
    assert cli.report("count", "nets.py:lookup", "--input", "2x3:int64").setup.inputs == ("2x3:int64",)


def test_a_module_with_no_parameters_has_the_backward_of_its_input(cli):
    report = cli.report("count", "torch.nn:Sigmoid", "--input", "100", "--backward")
    assert report.backward.flops == 300  # gradient * y * (1 - y)


def test_a_branch_on_an_input_counts_on_meta(cli):
    assert (
        cli.report("count", "nets.py:branching", "--input", "5:bool", "--device", "meta")
        .by_op()["aten.mul"]
        .calls
        == 1
    )


@pytest.mark.filterwarnings("default")
def test_an_uncounted_operator_warns_or_fails(cli):
    arguments = ("count", "nets.py:unknown", "--input", "4")
    status, out, err = cli(*arguments)
    assert status == 0 and "Uncounted clitest.odd" in out and "warning: no cost rule for clitest.odd" in err
    assert "no cost rule for clitest.odd" in cli.error(*arguments, "--strict")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("count torchvision:resnet5", "did you mean resnet50"),
        ("count timm:resnett18", "did you mean resnet18"),
        ("count timm:resnet18.a1_1k", "did you mean resnet18.a1_in1k"),
        ("profile net.pt2 --accelerate", "can't be changed"),
        ("profile nets.py:linear --freeze", "give both"),
        ("profile nets.py:linear --accelerate --freeze --backward", "can't be trained"),
        ("profile nets.py:linear --quantize int8", "--quantize is an option of --accelerate"),
        ("profile nets.py:linear --accelerate --quantize int2", "takes int8 or int4"),
        ("profile nets.py:linear --accelerate --tolerance 0.1", "an option of --quantize"),
        ("profile nets.py:linear --accelerate --quantize int8 --tolerance nan", "above 0"),
        ("count torchvison:resnet50", "did you mean torchvision:"),
        ("count torchvision:squeezenet1_1 --input 1x224x224x3", "its usual --input is 1x3x224x224"),
        ("count resnet50", "torchvision:resnet50"),
        ("count net.py:linear", "did you mean nets.py"),
        ("count nets.py:liner", "did you mean linear"),
        ("count nets.py", "nets.py:build"),
        ("count nets.py:linear", "add --input"),
        ("count nets.py:needs_width", "from no arguments"),
        ("count nets.py:broken", "ZeroDivisionError: division by zero (nets.py:"),
        ("count nets.py:linear --input 5x3", "5x3:float32: RuntimeError: mat1 and mat2 shapes"),
        ("profile nets.py:lookup --input 5x3", "--input 1x128:int64"),
        ("count nets.py:linear --input 5 4", "put it in quotes"),
        ("count nets.py:linear --input 1000000000x1000000x4", "--device meta"),
        ("count nets.py:linear --sort time", "no times to sort by"),
        ("count nets.py:by_weight --input 5x4 --device meta", "add --device cpu"),
        ("count nets.py:linear --input 5x4 --batch 2", "disagrees"),
        ("count nets.py:linear --seq 8", "--seq is for hf: models"),
        ("count weights.pt", "is a pickle"),
        ("count model.onnx", "is an ONNX model"),
        ("count mine/model.tflite", "no PyTorch model"),
        ("count ./missing", "no file or folder ./missing"),
        ("count nets.py:linear --set widht=3", "no setting 'widht'"),
        ("count nets.py:instance --set width=3", "already built"),
        ("count nets.py:linear --set width", "write key=value"),
        ("count nets.py:linear --image 32", "--image is for hf:, timm:"),
        ("count timm:resnet18 --audio 3s", "--audio is for hf:"),
        ("count timm:resnet18 --image 3x224x224", "height x width"),
        ("count timm:resnet18 --image 64 --input 1x3x64x64", "doesn't go with --input"),
        ("count demo --input 99999999999x99999999999 --device meta", "past torch's limit"),
        ("count timm:resnet18 --image 100000", "the limit is 16,384"),
        ("count hf:a/b --audio 11h", "the limit is 36,000 s"),
        ("count hf:a/b --decode 1000000", "the limit is 100,000"),
        ("count missing.pt2", "no file missing.pt2"),
        ("count demo --dtype int8", "bfloat16"),
        ("count demo --convention ex=17", "did you mean 'exp'"),
        ("count demo --device cuda:99", "sees no device cuda:99"),
        ("profile demo --device meta", "for a count, meta"),
        ("count demo --json no/r.json", "no folder no"),
        ("count demo --json r --csv r", "one file"),
        ("count demo --batch 0", "--batch"),
        ("count demo --bach 1", "--batch"),
        ("count", "MODEL"),
        ("show missing.json", "can't read missing.json"),
        ("explain sigmod", "sigmoid"),
        ("explain addmm --emit asm", "addmm"),
    ],
)
def test_a_mistake_gets_one_line(cli, command, message):
    assert message in cli.error(*command.split())


@pytest.mark.parametrize(
    ("model", "package"), [("hf:a/b", "transformers"), ("timm:a", "timm"), ("torchvision:a", "torchvision")]
)
def test_a_missing_package_says_how_to_get_it(cli, monkeypatch, model, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert cli.error("count", model).endswith(f"pip install {package}")


@pytest.mark.parametrize("arguments", ["--debug count nets.py:broken", "count nets.py:broken --debug"])
def test_debug_shows_the_traceback(arguments):
    with pytest.raises(ZeroDivisionError):
        main(arguments.split())


def test_the_demo_profiles_and_accelerates(cli, machine, graphs):
    files = "--json", "r.json", "--html", "r.html", "--csv", "r.csv", "--md", "r.md", "--trace", "t.json"
    with machine.pushed():
        text = cli.output("demo", "--threads", "1", *files)
    report = opcost.load("r.json")
    (norm,) = (finding for finding in report.findings if "aten.var_mean" in finding.ops)
    assert (norm.calls, report.uncounted) == (9, {})
    assert {name for swap in report.accelerated.swaps for name in swap.modules} >= set(norm.modules)
    assert f"Swapped in {len(report.accelerated.swaps)} kernels: the model went from" in text
    assert norm == report.findings[0]
    assert norm.advice.startswith("Decorate Norm.forward with @opcost.fuse")
    assert "Or call opcost.accelerate(model, args)" in norm.advice
    assert report.remedies[0].speedup == report.accelerated.speedup == pytest.approx(1.25)
    assert "Block x4" in text and "GFLOP/s" in text
    code = {f"     {line}" for finding in report.findings for line in finding.replacement.splitlines()}
    assert max(len(line) for line in text.splitlines() if line not in code) <= 80
    assert all("var" in Path(name).read_text(encoding="utf-8") for name in ("r.html", "r.csv", "r.md"))
    assert cli.output("show", "r.json", "--trace", "again.json") == text
    assert Path("again.json").read_bytes() == Path("t.json").read_bytes()


def test_an_unknown_setting_in_a_sweep_is_told_once(cli):
    linear = "torch.nn:Linear", "--input", "5x4", "--set", "in_features=4", "--set", "biass=false"
    assert "no setting 'biass'" in cli.error("count", *linear, "--sweep", "out_features=2,4,8")
    status, out, err = cli("count", "torch.nn:Conv1d", *linear, "--sweep", "out_features=2,4,8")
    assert (status, " ".join(out.split()).count("no setting"), err.count("no setting")) == (2, 2, 2)


def test_a_profile_with_no_remedies_tries_none(cli, machine):
    with machine.pushed():
        report = cli.report("profile", "demo", "--batch", 1, "--repeats", 1, "--no-remedies")
    assert report.findings[0].op == "aten.var_mean" and report.measurement.saved_seconds is None
    assert all(finding.advice.startswith("Bound by") for finding in report.findings)


def test_a_report_with_no_timeline_gives_no_trace_and_no_other_file(cli):
    counted().save("count.json")
    profiled().save("old.json")
    assert "a count has no timeline" in cli.error("show", "count.json", "--csv", "r.csv", "--trace", "t.json")
    assert "profile again" in cli.error("show", "old.json", "--trace", "t.json")
    assert not Path("r.csv").exists() and not Path("t.json").exists()


def test_a_terminal_is_told_which_files_were_saved(cli, monkeypatch):
    counted().save("count.json")
    assert cli("show", "count.json", "--csv", "r.csv")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, _, err = cli("show", "count.json", "--csv", "r.csv", "--markdown", "r.md")
    assert "opcost: saved r.csv, r.md\n" in err


def test_a_script_sees_no_arguments_and_prints_beside_the_report(cli):
    Path("train.py").write_text(
        "import argparse, torch\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--width', default=3)\nprint('starting')\n"
        "model = torch.nn.Linear(4, parser.parse_args().width)"
    )
    status, out, err = cli("count", "train.py:model", "--input", "1x4", "--json", "-")
    assert (status, json.loads(out)["totals"]["macs"], err) == (0, 12, "starting\n")
    Path("train.py").write_text("raise SystemExit(0)")
    assert "train.py exited" in cli.error("count", "train.py:model")


def test_explain(cli):
    assert all(word in cli.output("explain", "sigmoid") for word in ("exp", "standard", "matmul", "executed"))
    assert "x float>" in cli.output("explain", "silu", "--emit", "llvm")


@pytest.mark.parametrize(("emit", "mark"), [("triton", "@triton.jit"), ("ptx", ".entry")])
def test_explain_prints_gpu_code_with_no_gpu(cli, emit, mark):
    pytest.importorskip("triton")
    assert mark in cli.output("explain", "silu", "--emit", emit)


def test_show_steers_reprices_and_converts(cli):
    profiled().save("r.json")
    assert "Block" not in cli.output("show", "r.json", "--depth", "1")
    assert "Module" not in cli.output("show", "r.json", "--by", "op", "--sort", "lost")
    piped = json.loads(cli.output("show", "r.json", "--convention", "matmul", "--json", "-"))
    assert piped["totals"]["flops"] == 2 * 62_000_000
    assert {key.value for key in Sort} == set(SORT_KEYS)


def test_markdown_and_csv_on_standard_output_are_steered_too(cli):
    counted().save("r.json")
    whole, steered = (
        cli.output("show", "r.json", "--md", "-", *more) for more in ([], ["--depth", 1, "--by", "module"])
    )
    assert "Block" in whole and "## Operators" in whole
    assert "Block" not in steered and "## Operators" not in steered and "## Modules" in steered
    rows = [
        line.split(",")[:2]
        for line in cli.output("show", "r.json", "--csv", "-", "--depth", 1, "--by", "module").splitlines()
    ]
    assert rows[1:] == [["module", name] for name in counted().modules if "." not in name]


def test_html_without_plotly_says_so_before_the_work(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert cli.error("count", "nets.py:broken", "--html", "r.html").endswith("pip install plotly")


@pytest.mark.parametrize("buffered", ["", "1"])
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("diff a.json b.json --max-flops-increase 5%", 1),
        ("diff b.json a.json --max-flops-increase 5%", 0),
        ("show a.json --json -", 0),
        ("show missing.json", 2),
        ("--help", 0),
    ],
)
def test_a_closed_pipe_leaves_the_exit_status_as_it_is(arguments, status, buffered):
    counted().save("a.json")
    counted(width=1500).save("b.json")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "opcost", *arguments.split()]
    done = subprocess.run(
        command, stdout=writer, stderr=writer, env=os.environ | {"PYTHONUNBUFFERED": buffered}
    )
    os.close(writer)
    assert done.returncode == status


def test_a_terminal_gets_colour_and_names_as_text(cli, monkeypatch):
    named(*AWKWARD_NAMES).save("r.json")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "160")
    text = cli.output("show", "r.json")
    assert "\x1b[1m" in text and "[bold red]styled[/]" in text and "\x1b[31mred" not in text


def test_diff_is_a_gate(cli):
    counted().save("a.json")
    counted(width=1500).save("b.json")  # 12 M more FLOPs on 124.07 M.
    assert "blocks.*.fc x12" in cli.output("diff", "a.json", "b.json", "--max-flops-increase", "10%")
    status, _, err = cli("diff", "a.json", "b.json", "--max-flops-increase", "5%")
    assert status == 1 and "+9.67%, over the limit of 5%" in err
    assert "No module's counts changed" in cli.output("diff", "a.json", "a.json", "--max-flops-increase", "0")


@pytest.mark.parametrize(
    "arguments", [["--help"], [], ["count", "--help"], ["show", "r.json"], ["diff", "r.json", "r.json"]]
)
def test_light_commands_load_no_torch_and_suit_an_ascii_pipe(arguments):
    named(*AWKWARD_NAMES).save("r.json")
    script = (
        "import sys; sys.stdout.reconfigure(encoding='ascii'); from opcost.cli import main; "
        "sys.exit(main() or 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and done.stdout


def test_progress_goes_to_stderr_only_for_long_work(capsys, monkeypatch):
    log, now = logging.getLogger("opcost"), [0.0]
    with Progress(lambda: now[0]):
        for now[0] in (1.0, 2.5, 3.0, 5.0):
            log.debug("loading")
            log.info("at %s", now[0])
    assert capsys.readouterr() == ("", "opcost: at 2.5\nopcost: at 5.0\n")

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with Progress():
        log.debug("loading")
    assert terminal.getvalue() == "\rloading...\r\r          \r"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_demo_on_cuda(cli):
    report = cli.report("demo", "--device", "cuda")
    assert report.measurement.ceilings.device == torch.cuda.get_device_name(0)
    assert report.operator_seconds > report.floor_seconds > 0
