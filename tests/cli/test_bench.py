import pytest
import torch

from opcost.benchmark import timing
from opcost.benchmark.cases import CASES
from opcost.cli import bench
from opcost.measure.timers import Timing


def test_the_table_gives_ratios_of_medians(cli, monkeypatch):
    results = iter([(1e-5, 2e-5), (1e-5, 8e-5)])

    def fake_race(contenders):
        assert all(contender(1) >= 0 for contender in contenders.values())
        ours, eager = next(results)
        return {
            "opcost": Timing((ours,)),
            "eager": Timing((eager / 2, eager, eager * 3)),
            "floor": Timing((1e-6,)),
        }

    monkeypatch.setattr(bench, "time_in_turns", fake_race)
    lines = cli.output(
        "bench", "silu", "var_mean", "--shape", "4x24", "--backward", "--threads", 1
    ).splitlines()
    assert "1 thread" in lines[0]
    assert [line.split()[:2] + line.split()[6:7] for line in lines[4:6]] == [
        ["silu", "4x24", "2.00x"],
        ["var_mean", "4x24", "8.00x"],
    ]
    assert "Geometric mean: 4.00x" in lines[7]
    assert max(map(len, lines[1:])) <= 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gleu"], "try gelu"), (["--shape", "0x5"], "above 0"), (["--dtype", "int8"], "float")],
)
def test_a_slip_is_named(cli, arguments, message):
    assert message in cli.error("bench", *arguments)


def test_contenders_take_turns_of_one_length():
    turns = []

    def contender(name, seconds):
        return lambda calls: turns.append((name, calls)) or calls * seconds

    timings = timing.time_in_turns(
        {"a": contender("a", timing.TURN / 10), "b": contender("b", timing.LEAD_IN * 3)}, rounds=2
    )
    assert turns[4:] == [("a", 30), ("a", 10), ("b", 1), ("b", 1), ("a", 30), ("a", 10)]
    assert timings["b"].median / timings["a"].median == pytest.approx(90)


@pytest.mark.parametrize("name", CASES)
def test_ours_and_torchs_do_the_same_job(name):
    operands = timing.KernelBenchmark(name, (3, 4, 10)).operands()
    torch.testing.assert_close(
        CASES[name].ours(*operands), CASES[name].torchs(*operands), rtol=2e-5, atol=2e-5
    )
