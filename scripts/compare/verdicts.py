"""Turns the rounds of a case into verdicts. docs/how-to/compare.md has the method."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

CONFIDENCE = 0.95
FEWEST_ROUNDS = 6
"""With fewer rounds, even their whole range is not an interval at CONFIDENCE."""

COST_CONFIDENCE, FEWEST_COST_ROUNDS = 0.99, 8
"""Costs are judged more strictly, so that their three verdicts add almost no false alarms."""
COSTS = {"load_ms": (1.5, 20.0), "peak_mib": (1.25, 32.0), "mean_ms": (1.15, 0.01)}
"""For each cost, the factor and the amount by which it has to grow before that counts."""


class Round(NamedTuple):
    ratio: float
    """The tested wheel's median time over the base's."""
    base: Mapping[str, float]
    """What the base's process measured: `median_ms`, `runs`, and each of COSTS."""
    tested: Mapping[str, float]


class Estimate(NamedTuple):
    verdict: str
    ratio: float
    low: float
    high: float


@functools.cache
def _left_out(count: int, confidence: float) -> int:
    left_out, tail = 0, 1
    while 2 * (tail := tail + math.comb(count, left_out + 1)) / 2**count <= 1 - confidence:
        left_out += 1
    return left_out


def median_interval(values: Sequence[float], confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Return the sign test's confidence interval, which is robust to outliers."""
    ordered, left_out = sorted(values), _left_out(len(values), confidence)
    return ordered[left_out], ordered[-1 - left_out]


def estimate(ratios: Sequence[float], min_change: float) -> Estimate:
    """Judge the median time from each round's ratio of the tested wheel's time to the base's."""
    ratio, (low, high) = statistics.median(ratios), median_interval(ratios)
    limit = 1 + min_change
    # The interval is looked at after every round, so sooner or later it would leave out 1 by
    # chance. A change therefore counts only when the interval excludes half of it.
    if len(ratios) < FEWEST_ROUNDS:
        verdict = "inconclusive"
    elif ratio >= limit and low >= math.sqrt(ratio):
        verdict = "regressed"
    elif ratio <= 1 / limit and high <= math.sqrt(ratio):
        verdict = "improved"
    elif 1 / limit < low and high < limit:
        verdict = "unchanged"
    else:
        verdict = "inconclusive"
    return Estimate(verdict, ratio, low, high)


def cost_verdict(name: str, rounds: Sequence[Round], min_change: float) -> str:
    """Judge one of COSTS. It is `regressed` only if its whole interval is beyond both limits."""
    factor, floor = COSTS[name]
    factor = max(factor, 1 + min_change)
    excess = [new[name] - max(old[name] * factor, old[name] + floor) for _, old, new in rounds]
    if statistics.median(excess) < 0:
        return "within limits"
    sure = len(rounds) >= FEWEST_COST_ROUNDS and median_interval(excess, COST_CONFIDENCE)[0] >= 0
    return "regressed" if sure else "inconclusive"


def decide(
    source: Iterable[Round], min_change: float, time_is_up: Callable[[], bool]
) -> dict[str, Any]:
    """Take rounds until nothing is inconclusive or the time is up, and return the verdicts."""
    rounds: list[Round] = []
    case: dict[str, Any] = {"verdict": "inconclusive"}
    for latest in source:
        rounds.append(latest)
        if len(rounds) < FEWEST_ROUNDS:
            continue
        # The median's verdict stands once it is given: each further look could only add errors.
        if case["verdict"] == "inconclusive":
            ratios = [each.ratio for each in rounds]
            found = estimate(ratios, min_change)
            case = {"verdict": found.verdict, "ratio": found.ratio, "rounds": ratios}
            case["interval"] = [found.low, found.high]
        costs = {name: cost_verdict(name, rounds, min_change) for name in COSTS}
        suspected = "inconclusive" in costs.values()
        if suspected and len(rounds) < FEWEST_COST_ROUNDS:
            continue
        if time_is_up() or not (suspected or case["verdict"] == "inconclusive"):
            break
    times = _numbers("median_ms", rounds)
    return {
        **case,
        "base_ms": times["base"],
        "tested_ms": times["tested"],
        "costs": {name: {"verdict": costs[name], **_numbers(name, rounds)} for name in COSTS},
        "runs": statistics.median_low(each.tested["runs"] for each in rounds),
    }


def _numbers(name: str, rounds: Sequence[Round]) -> dict[str, Any]:
    ratios = [each.tested[name] / each.base[name] for each in rounds]
    return {
        "ratio": statistics.median(ratios),
        "interval": list(median_interval(ratios)),
        "base": statistics.median(each.base[name] for each in rounds),
        "tested": statistics.median(each.tested[name] for each in rounds),
    }
