"""These tests cover the expression graph, its serialised form, its schedules and its operation counts."""

import math

import pytest

from opcost import OpcostError
from opcost.compiler import statistics, work
from opcost.compiler.activations import gelu
from opcost.compiler.function import FUNCTIONS
from opcost.compiler.graph import cast, const, tensor
from opcost.compiler.program import Program, dense_spec, parse
from opcost.compiler.schedule import bind

ROW = frozenset([1])
MATRIX = dense_spec("float32", (0, 1))
X = MATRIX.leaf(0)


def program(result, row=ROW):
    return Program((MATRIX,), (MATRIX,), (result,), row)


def test_equal_expressions_are_one_node():
    assert gelu(X) * 2 is gelu(tensor(0, "f32", [1, 0])) * 2
    assert const(math.nan, "f32") is const(math.nan, "f32")
    assert const(0.0, "f32") is not const(-0.0, "f32")


def test_a_program_survives_as_text():
    original = program(statistics.softmax(gelu(X), ROW) - statistics.mean(X, ROW))
    assert parse(original.text) == original
    with pytest.raises(OpcostError, match="newer opcost"):
        parse(original.text.replace("[1,", "[2,", 1))


def test_derivatives_keep_the_names_that_exported_graphs_know_them_by():
    for name in ("sigmoid", "tanh", "silu", "swish", "swish_beta", "mish", "gelu", "gelu_tanh"):
        assert FUNCTIONS[f"{name}_slope"].algorithm.__name__ == f"{name}_derivative"


def test_mean_and_variance_take_one_pass_and_softmax_two():
    norm = (X - statistics.mean(X, ROW)) / statistics.variance(X, ROW, 0)
    assert len(bind(program(norm)).schedule.passes) == 1
    softmax = bind(program(statistics.softmax(X, ROW))).schedule
    assert (len(softmax.passes), len(softmax.stashes)) == (2, 1)


def test_programs_that_differ_only_in_their_axes_share_a_schedule():
    cube = dense_spec("float32", (0, 1, 2))
    first = frozenset([0])
    other = Program((cube,), (cube,), (statistics.softmax(cube.leaf(0), first),), first)
    assert bind(other).schedule == bind(program(statistics.softmax(X, ROW))).schedule


def test_work_is_tallied_by_the_textbook_over_each_nodes_own_axes():
    assert work.textbook("sigmoid") == {"exp": 1, "ops": 2}
    assert work.textbook("silu") == {"exp": 1, "ops": 3}
    scaled = X * cast(tensor(1, "f64", [1]) + 1, "f32")
    assert work.tally([scaled], lambda axes: math.prod((5, 7)[axis] for axis in axes)) == {"ops": 35 + 7}
