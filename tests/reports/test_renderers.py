import csv
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

import opcost
from opcost.costs import Cost
from opcost.reports import units
from opcost.reports.ranks import Collective, Rank
from opcost.reports.render.tables import TableOptions
from opcost.reports.render.terminal import plain_text, report_lines
from opcost.reports.report import Entry, ModuleInfo
from tests.reports.helpers import AWKWARD_NAMES, accelerated, counted, named, profiled


def shown(report, width=80, **view):
    return plain_text(report_lines(report, width, TableOptions(**view)))


def row(text, start):
    (line,) = (line.strip() for line in text.splitlines() if line.strip().startswith(start))
    return " ".join(line.split())


def test_a_profile_derives_its_figures():
    report = profiled()
    assert report.operator_seconds == pytest.approx(12 * 0.004 + 0.001)
    assert report.overhead_seconds == pytest.approx(0.004)
    block = report.by_module()["blocks.3"]
    assert (block.seconds, block.floor_seconds, block.lost_seconds) == pytest.approx((0.004, 0.0015, 0.0025))
    assert (block.bound, report.by_module()["head"].bound) == ("memory", "compute")
    assert report.by_op()["aten.var_mean"].speedup == pytest.approx(20)
    assert (counted().seconds, counted().findings, counted().bound) == (None, [], None)


def test_the_headline_comes_first_then_findings_then_the_tree():
    text = shown(profiled())
    marks = [
        "62,000,000",
        "standard convention",
        "framework overhead 4.00 ms",
        "Findings",
        "net.py:12",
        "@opcost.fuse",
        "Module",
        "Operator",
    ]
    assert sorted(marks, key=text.index) == marks


def test_noisy_times_are_called_so():
    report = profiled()
    noisy = replace(report, measurement=replace(report.measurement, spread_seconds=0.02))
    assert "vary a lot" in shown(noisy) and "vary a lot" not in shown(report)


def test_repeated_blocks_fold_and_add_up():
    text = shown(counted())
    assert row(text, "0-11") == "0-11 Block x12 12.2 k 12.0 M 24.1 M 720 kB 19%"
    assert row(text, "fc") == "fc Linear 12.0 k 12.0 M 24.0 M 96.0 kB 19%"
    assert row(text, "(own") == "(own operators) 0 0 12.0 k 144 kB <0.1%"


def test_a_block_that_differs_stays_apart():
    report = counted()
    entries = tuple(replace(e, cost=e.cost * 2) if e.module == "blocks.4.fc" else e for e in report.entries)
    text = shown(replace(report, entries=entries), depth=2)
    assert re.findall(r"\S+ Block(?: x\d+)?", text) == ["0-3 Block x4", "4 Block", "5-11 Block x7"]


def test_blocks_with_the_same_products_fold_though_one_adds_a_little():
    report = counted()
    entries = tuple(replace(e, cost=e.cost * 2) if e.module == "blocks.4" else e for e in report.entries)
    assert row(shown(replace(report, entries=entries)), "(own").split()[4:6] == ["13.0", "k"]


def test_the_heaviest_modules_open_first_and_idle_ones_stay_shut():
    modules, entries = {"": ModuleInfo("Net")}, []
    for stage, macs in (("idle", 0), ("light", 1), ("heavy", 100)):
        modules[stage] = ModuleInfo("Stage")
        for index in range(20):
            modules[f"{stage}.{index}"] = ModuleInfo(f"In_{stage}", params=1 + index)
            entries += [Entry("forward", f"{stage}.{index}", "aten.mm", 1, Cost(macs))] * bool(macs)
    report = opcost.Report(tuple(entries), modules)
    assert re.findall(r"In_\w+", shown(report)) == ["In_heavy"] * 20
    assert "In_idle" not in shown(replace(report, entries=report.entries[:1]), sort="macs")
    assert shown(report, depth=2).count("In_") == 60


def test_later_findings_take_a_line_each_unless_they_bring_a_new_measured_remedy():
    report = profiled()
    findings = tuple(
        replace(report.findings[0], advice=f"Fuse: Advice {rank}.", speedup=2.0 if rank >= 4 else None)
        for rank in range(1, 6)
    )
    report = replace(report, measurement=replace(report.measurement, findings=findings))
    assert re.findall(r"Advice (\d)", shown(report)) == ["1", "2", "4"]
    assert row(shown(report), "5.") == "5. var_mean in a chain of 2 loses 18.0 ms (37%) in blocks.0.norm"


@pytest.mark.parametrize("suffix", ["md", "html"])
def test_before_and_after_show_in_every_readable_format(tmp_path, suffix):
    report = accelerated()
    report.save(tmp_path / f"r.{suffix}")
    for text in (str(report), report._repr_html_(), (tmp_path / f"r.{suffix}").read_text(encoding="utf-8")):
        assert "from 53.0 ms to 26.5 ms (2.00x)" in text and "24.0x" in text and "Linear (addmm)" in text


def test_operators_show_their_rates_and_our_ratio():
    # 12 calls of 5,010 FLOPs and 40,000 bytes, in 2 ms each.
    assert (
        row(shown(profiled(), by="op"), "var_mean") == "var_mean 12 24.0 ms 5% 6.00 ms memory 0.00 0.02 20.0x"
    )


def test_the_view_steers_the_tables():
    shallow = shown(counted(), depth=1, by="module")
    assert "Block" not in shallow and "Operator" not in shallow and "4 deeper rows" in shallow
    assert "Module" not in shown(counted(), by="op")
    for sort, order in (("flops", ["head", "blocks"]), ("bytes", ["blocks", "head"])):
        assert re.findall("head|blocks", shown(counted(), sort=sort)) == order
    assert re.findall("addmm|var_mean", shown(counted(), by="op", sort="bytes")) == ["var_mean", "addmm"]
    with pytest.raises(opcost.OpcostError, match="no times"):
        shown(counted(), sort="time")


@pytest.mark.parametrize(
    "report", [counted(), profiled(), named("very_" * 40, *AWKWARD_NAMES), opcost.Report()]
)
def test_print_fits_80_columns(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert max(map(cell_len, str(report).splitlines())) <= 80
    assert "\x1b" not in str(report)


def test_a_long_type_gives_way_to_the_name_and_the_repeats():
    report = counted()
    modules = {name: replace(info, type=info.type * 20) for name, info in report.modules.items()}
    assert re.search(r" 0-11 Block\w+\.\. x12 ", shown(replace(report, modules=modules)))


def test_our_own_text_is_ascii():
    assert str(profiled()).isascii()


def test_an_incomplete_count_says_so_in_every_format(tmp_path):
    report = replace(counted(), uncounted={"mylib.op": 3})
    assert "mylib.op (3 calls)" in str(report)
    for name in ("r.md", "r.html"):
        report.save(tmp_path / name)
        assert "mylib.op (3 calls)" in (tmp_path / name).read_text(encoding="utf-8")
    assert read_csv(report, tmp_path)[0]["uncounted"] == "3"


def read_csv(report, folder):
    report.save(folder / "r.csv")
    with (folder / "r.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_csv_has_raw_numbers(tmp_path):
    rows = {(row["kind"], row["name"]): row for row in read_csv(profiled(), tmp_path)}
    assert rows["module", ""]["macs"] == "62000000"
    assert (rows["module", "blocks.3.norm"]["flops"], rows["op", "aten.add"]["calls"]) == ("5010", "12")
    assert float(rows["module", "blocks.3"]["seconds"]) == pytest.approx(0.004)


def test_csv_has_traffic_and_ranks(tmp_path):
    collectives = tuple(Collective("forward", f"blocks.{i}.fc", "all_reduce", 2, 3, 800, 400) for i in (0, 1))
    ranks = (Rank(0, Cost(macs=5, bytes=1), 500, 70), Rank(1, Cost(macs=7, bytes=1), 300, 90))
    report = replace(counted(), collectives=collectives, ranks=ranks)
    rows = {(row["kind"], row["name"]): row for row in read_csv(report, tmp_path)}
    assert [rows["module", name]["sent_bytes"] for name in ("", "blocks.1", "head")] == ["800", "400", "0"]
    assert [rows["collective", "all_reduce"][key] for key in ("calls", "bytes")] == ["6", "1600"]
    assert [rows["rank", "rank 1"][key] for key in ("flops", "sent_bytes", "peak_bytes")] == [
        "14",
        "300",
        "90",
    ]


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "1.10", "007", "1e5", "true", "dec1"]
)
def test_names_stay_text_in_a_spreadsheet(name, tmp_path):
    cell = read_csv(named(name), tmp_path)[1]["name"]
    assert cell.startswith("'") and cell.replace("'", "") == name


def test_names_stay_text_in_markdown(tmp_path):
    named(*AWKWARD_NAMES).save(tmp_path / "r.md")
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "r.md").read_text(encoding="utf-8"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "strong_open", "strong_close"}
    for name in map(units.printable, AWKWARD_NAMES):
        assert any(child.content.strip() == f"{name} {name}" for child in inline)


def test_a_notebook_gets_tables_and_no_script():
    html = named(*AWKWARD_NAMES)._repr_html_()
    assert "Findings" in html and "&lt;/script&gt;&lt;b&gt;bold" in html
    assert not re.search("<(script|img|style)", html)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.quantity(999), "999"),
        (units.quantity(999_600), "1.00 M"),
        (units.quantity(4_089_184_256), "4.09 G"),
        (units.size(99_960), "100 kB"),
        (units.duration(0.0009999), "1.00 ms"),
        (units.duration(-1.234e-5), "-12.3 us"),
        (units.duration(4000), "4000 s"),
        (units.percent(1, 0), ""),
    ],
)
def test_numbers_round_across_units(text, expected):
    assert text == expected
