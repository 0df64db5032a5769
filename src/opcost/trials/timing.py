"""Timing the two sides of a trial in turns, for as many rounds as it takes to tell a gain from noise."""

from __future__ import annotations

from collections.abc import Callable

from opcost.measure.timers import Clock, Timing, TimingPair, take_turns

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
# A result that is in doubt gets more rounds, in up to so many times the usual seconds. Five rounds are the
# fewest that can rule out chance.
_FEWEST_IN_DOUBT, _MOST_IN_DOUBT, _TIME_IN_DOUBT = 5, 11, 11
# A change that is so many times slower gets no further round, once timing has taken so many seconds. Before
# then, one interruption would be enough to dismiss a change that is ten times as fast.
_HOPELESS, _HOPELESS_SECONDS = 1.5, 4.0
_PROMISING = 1.25  # While the best runs show such a gain and noise hides it, rounds go on for that time.
_STEADY = 1.1  # The slowest run over the fastest, on a machine that does nothing else.
_LEAST_SPEEDUP = 1.02  # A machine's speed drifts by this much within seconds.


def time_in_turns(
    original: Callable[[], float], changed: Callable[[], float], now: Clock, seconds: float, saved: float
) -> TimingPair:
    """Call two functions that each return a time, for about ``seconds``, and longer while in doubt.

    ``saved`` is the most that the change is known to save. A far larger gain is in doubt.
    """
    start = now()

    def is_enough(taken: list[list[float]]) -> bool:
        timings = _pair(taken)
        rounds = len(taken[0])
        elapsed = now() - start
        is_hopeless = timings.after.best > _HOPELESS * timings.before.best
        if rounds >= _MOST_ROUNDS or (is_hopeless and elapsed > _HOPELESS_SECONDS):
            return True
        if rounds < _FEWEST_ROUNDS or elapsed < seconds:
            return False
        may_hide_gain = timings.before.best > _PROMISING * timings.after.best and not timings.wins
        if (rounds >= _MOST_IN_DOUBT and not may_hide_gain) or _is_beyond_doubt(timings, saved):
            return True
        return rounds >= _FEWEST_IN_DOUBT and (is_hopeless or elapsed > _TIME_IN_DOUBT * seconds)

    return _pair(take_turns([original, changed], is_enough))


def is_clear_gain(timings: TimingPair) -> bool:
    """Whether a gain is beyond the noise. Other work only adds time, so the best runs must show it too."""
    before, after = timings.seconds
    best_runs_agree = timings.before.best - timings.after.best >= (before - after) / 2
    return timings.wins and timings.speedup >= _LEAST_SPEEDUP and best_runs_agree


def _is_beyond_doubt(timings: TimingPair, saved: float) -> bool:
    """Whether a few rounds will do. On a busy machine, other work often falls on one side three times."""
    before, after = timings.seconds
    is_steady = all(max(side.samples) <= _STEADY * side.best for side in (timings.before, timings.after))
    ours = timings.after.samples
    wins_all = len(ours) >= _FEWEST_IN_DOUBT and _PROMISING * max(ours) < timings.before.best
    return (is_steady or wins_all) and is_clear_gain(timings) and saved >= (before - after) / 2


def _pair(taken: list[list[float]]) -> TimingPair:
    return TimingPair(Timing(tuple(taken[0])), Timing(tuple(taken[1])))
