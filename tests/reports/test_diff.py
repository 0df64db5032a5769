from dataclasses import replace

import pytest

from opcost.costs import Cost
from opcost.reports.interface import Report
from opcost.reports.render.diff import Diff
from opcost.reports.report import Entry
from tests.reports.helpers import counted, profiled


def rows(before, after, depth=None):
    return {cells[0]: cells[1:] for _, cells in Diff(before, after).table(depth).rows}


def test_only_changed_modules_show_and_like_ones_share_a_row():
    table = rows(counted(), counted(width=1500))
    assert list(table) == ["(model)", "blocks", "blocks.* x12", "blocks.*.fc x12"]
    assert table["blocks.*.fc x12"] == ("24.0 M", "36.0 M", "+50.0%", "same", "+50.0%")
    assert list(rows(counted(), counted(width=1500), depth=1)) == ["(model)", "blocks"]


def test_a_row_for_some_of_the_blocks_says_which():
    before, changed = counted(), {f"blocks.{index}.fc" for index in (1, 2, 3, 7)}
    after = replace(before, entries=tuple(e for e in before.entries if e.module not in changed))
    assert list(rows(before, after))[2:] == ["blocks.1-3,7 x4", "blocks.1-3,7.fc x4"]


def test_added_and_removed_modules_show():
    assert rows(counted(2), counted(3))["blocks.2.fc"][:3] == ("0", "2.00 M", "added")
    assert rows(counted(3), counted(2))["blocks.2.fc"][:3] == ("2.00 M", "0", "removed")


def test_two_profiles_compare_times():
    before = profiled()
    after = replace(
        before, entries=tuple(replace(entry, seconds=entry.seconds / 2) for entry in before.entries)
    )
    assert rows(before, after)["head"][-1] == "-50.0%"


def test_another_convention_is_no_change():
    assert rows(counted(), counted().using({"rsqrt": 1000})) == {}


def test_it_says_when_the_two_are_hard_to_compare():
    other = replace(
        counted(), uncounted={"mylib.op": 1}, setup=replace(counted().setup, inputs=("8x10:float32",))
    )
    text = str(Diff(counted(), other).headline())
    assert "8x10" in text and "second report leaves out mylib.op" in text


@pytest.mark.parametrize(
    ("before", "after", "limit", "fails"),
    [
        (1000, 1050, 5, False),
        (1000, 1051, 5, True),
        (1000, 1003, 0.3, False),
        (10**20, 10**20 + 1, 0, True),
        (0, 1, 5, True),
        (1000, 10, 0, False),
    ],
)
def test_the_gate_is_exact(before, after, limit, fails):
    reports = (Report((Entry("forward", "", "aten.add", 1, Cost(ops=ops)),)) for ops in (before, after))
    assert Diff(*reports).flops_rose_by_more_than(limit) is fails
