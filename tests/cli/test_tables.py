"""Several models and sweeps, from the command and from `opcost.table`."""

import csv
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest
import torch

import opcost
from tests.cli.test_huggingface import folder
from tests.reports.helpers import AWKWARD_NAMES, counted

LINEAR = ("torch.nn:Linear", "--input", "5x4", "--set", "in_features=4")
NAMES = [*AWKWARD_NAMES, "[a]_b & 50% #1 ~x^2 {$}", r"\input{x}", "*a--b", "=2+2", "</script><b>"]


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_one_model_that_fails_keeps_the_other_rows(cli):
    status, out, err = cli("count", "demo", "missing.py:build", "demo", "--batch", 1, "--csv", "t.csv")
    first, failed, again = rows_of("t.csv")
    assert (status, first["macs"]) == (2, str(cli.report("count", "demo", "--batch", 1).macs))
    assert (again["name"], again["macs"], failed["macs"]) == ("demo (2)", first["macs"], "")
    assert "no file missing.py" in failed["error"] and "no file missing.py" in err
    assert re.search(r"^missing.py:build +failed", out, re.MULTILINE)


def test_a_sweep_has_a_row_for_each_value_and_a_curve(cli):
    cli.output("count", *LINEAR, "--sweep", "out_features=2, 8,32", "--csv", "t.csv", "--html", "t.html")
    assert [(row["sweep_out_features"], row["macs"]) for row in rows_of("t.csv")] == [
        (str(width), str(20 * width)) for width in (2, 8, 32)
    ]
    data = re.search('type="application/json">(.*?)</script>', Path("t.html").read_text("utf-8"))[1]
    (curve,) = next(plot["traces"] for plot in json.loads(data) if plot["y"] == "MACs")
    assert (curve["x"], curve["y"]) == ([2, 8, 32], [40, 160, 640])


@pytest.mark.parametrize(
    ("kind", "sweep", "inputs"),
    [
        ("llama", "seq=4,8", ["1x4", "1x8"]),
        ("llama", "batch=2 3", ["2x32", "3x32"]),
        ("vit", "resolution=16,24x32", ["1x3x16x16", "1x3x24x32"]),
    ],
)
def test_a_sweep_of_an_option_sizes_the_input(cli, kind, sweep, inputs):
    rows = json.loads(cli.output("count", folder(kind), "--sweep", sweep, "--json", "-"))["rows"]
    assert [re.search(r"=(.*):", row["input"])[1] for row in rows] == inputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sweep seq", "write it like seq=512"),
        ("--sweep batch=1,0", "whole numbers above 0"),
        ("--sweep batch=1,2 --batch 2", "set the same thing"),
        ("--sweep batch=1,2 --dtype int3", "--dtype can't be"),
        ("demo --depth 1", "one model's tables"),
    ],
)
def test_a_mistake_in_the_options_stops_the_whole_table(cli, options, message):
    assert message in cli.error("count", "demo", *options.split())


def test_a_table_has_one_convention_and_marks_totals_that_are_too_low(tmp_path):
    partial = replace(counted(), uncounted={"mine.op": 2})
    table = opcost.table({"a": counted().using("matmul"), "b": partial})
    table.save(tmp_path / "t.csv")
    assert [(row["flops"], row["uncounted"]) for row in rows_of(tmp_path / "t.csv")] == [
        (str(2 * counted().macs), calls) for calls in "02"
    ]
    text = " ".join(str(table).split())
    assert " b * " in text and "matmul convention" in text and "b: No cost rule for mine.op" in text


def test_names_stay_text_in_every_format(tmp_path):
    table = opcost.table(dict.fromkeys(NAMES, counted()))
    for suffix in (".md", ".csv", ".tex", ".html"):
        table.save(tmp_path / f"t{suffix}")
    assert not any(row["name"].startswith(tuple("=+-@")) for row in rows_of(tmp_path / "t.csv"))
    cells = re.findall("<tr><td[^>]*>([^<]*)</td>", (tmp_path / "t.html").read_text("utf-8"))
    assert list(map(unescape, cells[-5:])) == NAMES[-5:]
    lines = [line for line in (tmp_path / "t.md").read_text("utf-8").splitlines() if line.startswith("|")]
    assert len(lines) == 2 + len(NAMES) and len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    latex = (tmp_path / "t.tex").read_text("utf-8")
    assert r"{[}a{]}\_b \& 50\% \#1 \textasciitilde{}x\textasciicircum{}2 \{\$\} & " in latex
    assert r"\textbackslash{}input\{x\} & " in latex and "{*}a-{}-b & " in latex


def test_latex_has_booktabs_rules_and_the_convention_in_its_caption(cli):
    latex = cli.output("count", *LINEAR, "--set", "out_features=8", "--convention", "matmul", "--latex", "-")
    assert re.search(r"\\caption\{.*matmul convention.*\\toprule.*\\midrule.*\\bottomrule", latex, re.DOTALL)
    assert "torch.nn:Linear & 5x4 & 40 & 160 & 320 & " in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(tmp_path):
    opcost.table({name: counted() for name in NAMES if name.isascii()}).save(tmp_path / "t.tex")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("reports", [{}, {"a": 3}, "a.json", None])
def test_table_takes_reports_alone(reports):
    with pytest.raises(opcost.OpcostError, match=r"table (takes|needs)"):
        opcost.table(reports)


def test_a_caption_says_how_many_passes_ran_and_latex_keeps_the_notes(cli):
    latex = cli.output("count", folder("llama"), "--seq", 8, "--decode", 3, "--latex", "-")
    assert r"\caption{Cost of 3 forward passes." in latex
    assert "\n% Tokens generated one at a time: 3, after 8" in latex


def test_a_caption_says_that_sharded_costs_are_one_ranks(cli):
    options = ("count", folder("llama"), "--backward", "--latex", "-")
    assert "one rank's.}" in cli.output(*options, "--fsdp", 2) and "rank" not in cli.output(*options)


def test_decoding_from_python_has_the_commands_calls_and_tokens(cli, machine):
    model, args, kwargs = opcost.build(folder("llama"), seq=8, decode=3, batch=2)
    with machine.pushed():
        profiled = cli.report(
            "profile",
            folder("llama"),
            "--seq",
            8,
            "--decode",
            3,
            "--batch",
            2,
            "--repeats",
            1,
            "--no-remedies",
        )
    for report in (opcost.count(model, args, kwargs), profiled):
        bound = report.on("h100")
        assert (report.modules[""].calls, bound.batch, bound.tokens) == (3, 2, 6)


@pytest.mark.parametrize("options", ["--md -", "--latex -", "--sweep seq=2,4", "--sweep seq=2,4 --json -"])
def test_what_a_bound_assumes_is_said_wherever_the_bound_is(cli, options):
    out = cli.output("count", folder("llama"), "--dtype", "bf16", "--on", "t4", *options.split())
    text = " ".join(out.split())
    assert re.search("On NVIDIA T4: .*No bfloat16 rate is known", text)


def test_models_of_text_and_of_images_each_have_a_rate(cli):
    out = cli.output("count", folder("llama"), folder("vit"), "--on", "NVIDIA H100 80GB HBM3", "--json", "-")
    rates = [
        {key.split("_")[-3] for key, value in row.items() if key.endswith("_per_second") and value}
        for row in json.loads(out)["rows"]
    ]
    assert rates == [{"tokens", "samples"}, {"samples"}]


def test_a_sweep_takes_the_options_of_a_plan_and_shows_dtypes_that_differ(cli):
    def rows(sweep):
        return json.loads(cli.output("count", folder("llama"), "--sweep", sweep, "--json", "-"))["rows"]

    assert [row["dtype"] for row in rows("dtype=fp32,bf16")] == ["float32", "bfloat16"]
    for sweep in ("weight-bits=4,8", "optimizer=sgd,adamw"):
        less, more = rows(sweep)
        assert less["bytes"] < more["bytes"] and "dtype" not in less


def test_greek_letters_are_math_in_latex_and_shapes_are_plain_in_csv(cli):
    opcost.table({"\u03b2-VAE \u039b": counted()}).save("t.tex")
    assert r"$\beta$-VAE $\Lambda$ & " in Path("t.tex").read_text("utf-8")
    cli.output("count", *LINEAR, "--sweep", "out_features=2,8", "--csv", "t.csv")
    assert rows_of("t.csv")[0]["input"] == "5x4:float32"


def test_profiles_make_a_table_whose_caption_says_how_they_were_timed(cli, machine):
    options = ("--sweep", "out_features=2,8", "--repeats", 3, "--json", "t.json")
    with machine.pushed():
        text = " ".join(cli.output("profile", *LINEAR, *options).split())
        two = json.loads(cli.output("profile", "demo", "demo", "--batch", 1, "--repeats", 1, "--json", "-"))
    rows = json.loads(Path("t.json").read_text())["rows"]
    assert all(row["seconds"] > 0 <= row["spread_seconds"] for row in rows)
    assert re.search(
        r"median of 3 runs on \S.*, with 2 threads, in float32. The spread.* at most \S+% ", text
    )
    assert [row["name"] for row in two["rows"]] == ["demo", "demo (2)"]
    assert "spread_seconds" not in two["rows"][0]  # One run has none.


def test_a_table_has_the_users_columns_units_names_and_label(cli):
    layout = ("--columns", "macs:k, Top-1 (%),params", "--names", 'Small,"Big, _wide_"', "--label", "tab:a_b")
    own = ("--add-column", "Top-1 (%)=76.10,-", "--add-column", "Notes=a&b,@c", "--caption", "Ours: 50%.")
    options = ("count", *LINEAR, "--sweep", "out_features=20,800", *layout, *own)
    latex = cli.output(*options, "--latex", "-", "--csv", "t.csv")
    assert r"out\_features & MACs (k) & Top-1 (\%) & Params & Notes \\" in latex
    assert r"Small & 0.400 & 76.10 & 100 & a\&b \\" in latex
    assert r"Big, \_wide\_ & 16.000 & - & 4.00 k & @c \\" in latex
    assert "\\caption{Ours: 50\\%.}\n  \\label{tab:a_b}\n  \\begin{tabular}{lrrrr}" in latex
    assert [(row["macs"], row["Top-1 (%)"], row["Notes"]) for row in rows_of("t.csv")] == [
        ("400", "76.1", "a&b"),
        ("16000", "", "'@c"),
    ]


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        ([76.0, torch.tensor(82.15), float("nan")], ["76.00", "82.15", "-"]),
        (["76.1", "76.10", None], ["76.1", "76.10", "-"]),
        ([1_234_567, 2, 3], ["1234567", "2", "3"]),
    ],
)
def test_an_added_columns_numbers_line_up_and_its_texts_stay_as_typed(values, cells):
    table = opcost.table([opcost.count(torch.neg, torch.ones(1))] * 3, columns="own", add={"own": values})
    assert [row[1] for _, row in table.grid().rows] == cells
    assert table.records()[0]["own"] == float(values[0])


def test_a_note_on_all_of_a_models_rows_names_it_once(cli):
    options = ("count", folder("llama"), folder("gpt2"), "--sweep", "seq=4,8", "--json", "-")
    notes = json.loads(cli.output(*options))["notes"]
    assert any(note.startswith("hf:llama: LlamaForCausalLM built") for note in notes)


def test_a_sweeps_models_can_be_named(cli):
    rows = json.loads(
        cli.output(
            "count", folder("llama"), folder("gpt2"), "--sweep", "seq=4,0.5k", "--names", "A,B", "--json", "-"
        )
    )["rows"]
    assert [(row["name"], row["model"], row["sweep_seq"]) for row in rows[1:3]] == [
        ("A seq=0.5k", "A", 512),
        ("B seq=4", "B", 4),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--columns flop", "no column 'flop'; use input"),
        ("--columns macs:ms", "can't be in 'ms'; use 1, k, M, G"),
        ("--names a,b,c", "names needs a value for each of the 2 rows, and has 3"),
        ("--add-column 76.1", "write it like Top-1=76.1,82.1"),
        ("--add-column Top=76,1,82,1", "Top needs a value for each of the 2 rows, and has 4"),
        ("--label a}b", "a LaTeX label takes"),
    ],
)
def test_a_mistake_in_the_layout_comes_before_the_work(cli, options, message):
    assert message in cli.error("count", "missing.py:a", "missing.py:b", *options.split())


def test_saved_reports_make_a_table(cli):
    counted().save("a.json")
    assert re.search(
        r"^Theirs +\d",
        cli.output("show", "a.json", "a.json", "--names", "Ours,Theirs", "--columns", "macs"),
        re.M,
    )
    assert "have no time" in cli.error("show", "a.json", "--columns", "time")


def test_records_are_plain_rows_of_one_type_for_each_key():
    report = counted()
    table = opcost.table({"a": report, "b": report}, names={"a": "c"}, add={"Top-1": {"c": 76, "b": 82.5}})
    for records in (report.records(), report.records("op"), table.records()):
        types = {tuple((key, type(value)) for key, value in record.items()) for record in records}
        assert len(types) == 1 and {kind for _, kind in types.pop()} <= {str, int, float}
    assert {row["name"]: row["macs"] for row in report.records()} == {
        n: r.macs for n, r in report.by_module().items()
    }
    assert [(row["name"], row["Top-1"]) for row in table.records()] == [("c", 76.0), ("b", 82.5)]
    huge = opcost.count(torch.mm, (torch.empty(2**21, 2**21, device="meta"),) * 2).records("op")
    assert [(type(row["macs"]), row["macs"]) for row in huge] == [(float, 2.0**63)]
