"""The benchmarks' runner keeps finished rows, and never mixes the figures of two settings."""

import re
from pathlib import Path

import pytest

from benchmarks import runner

PAGE = "Before.\n\n<!-- squares -->\n\nOld figures.\n\n<!-- squares -->\n\nAfter.\n"
SIDES = {"two": 2, "three": 3, "four": 4, "ten": 10}


def square(case, rounds):
    return {"area": SIDES[case] ** 2}


def tables(results):
    return [runner.table(["Side", "Area"], [[case, str(each["area"])] for case, each in results.items()])]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that runs a benchmark of squares, on a page of its own."""
    monkeypatch.setattr(runner, "PAGE", tmp_path / "speed.md")
    monkeypatch.setattr(runner, "RESULTS", tmp_path / "results")
    runner.PAGE.write_text(PAGE)

    def run(*arguments, measure=square, setting="a machine"):
        monkeypatch.setattr(runner, "describe_setting", lambda peers: setting)
        monkeypatch.setattr("sys.argv", ["squares", *arguments])
        runner.run("squares", "", ["two", "three", "four"], measure, tables, slow_cases=["ten"])

    return run


def rows():
    return re.findall(r"\| (\w+) \| (\d+) \|", runner.PAGE.read_text())


def test_a_run_replaces_only_the_text_between_its_markers(run):
    run("two")
    table = "| Side | Area |\n| --- | --: |\n| two | 4 |\n\n`python -m benchmarks.squares` on a machine."
    assert runner.PAGE.read_text() == PAGE.replace("Old figures.", table)


def test_a_case_that_fails_loses_no_other_and_can_be_added_later(run):
    def failing(case, rounds):
        if case == "three":
            raise RuntimeError("the peer crashed")
        return square(case, rounds)

    with pytest.raises(SystemExit, match="failed: three"):
        run(measure=failing)
    assert rows() == [("two", "4"), ("four", "16")]
    run("three")
    assert rows() == [("two", "4"), ("three", "9"), ("four", "16")]


def test_figures_from_another_setting_are_dropped(run):
    run()
    run("four", setting="another machine")
    assert rows() == [("four", "16")]


def test_a_slow_case_runs_only_when_asked_for(run):
    with pytest.raises(SystemExit):
        run("ten")
    assert runner.PAGE.read_text() == PAGE
    run("ten", "--all")
    assert rows() == [("ten", "100")]


def test_make_bench_rewrites_every_table_of_the_page():
    root = Path(__file__).parents[1]
    names = re.search(r"^BENCHMARKS \?= (.*)", (root / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert re.findall(r"<!-- (\w+) -->", runner.PAGE.read_text("utf-8"))[::2] == names
    for name in names:
        assert re.search(rf'runner\.run\(\s*"{name}"', (root / "benchmarks" / f"{name}.py").read_text())
