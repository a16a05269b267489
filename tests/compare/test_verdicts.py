"""The statistics, on seeded simulations of the rounds' ratios."""

import math
import random
from collections import Counter

import pytest

from scripts.compare import verdicts

USUAL = {"median_ms": 10, "mean_ms": 10, "load_ms": 500, "peak_mib": 500, "runs": 50}


def rounds(truth, noise, seed, usual=USUAL, **factors):
    """Thirty rounds, of which one in ten is five times as noisy. Each cost has noise of its own."""

    def noisy(draw):
        spread = noise * (5 if draw.random() < 0.1 else 1)
        return math.exp(draw.gauss(0, spread))

    for_median, for_costs = random.Random(seed), random.Random(f"costs {seed}")
    factors = {"mean_ms": truth, **factors}
    for _ in range(30):
        costs = {n: usual[n] * factors.get(n, 1) * noisy(for_costs) for n in verdicts.COSTS}
        yield verdicts.Round(truth * noisy(for_median), usual, {**usual, **costs})


def decided(source, min_change=0.05):
    return verdicts.decide(source, min_change, time_is_up=lambda: False)


def worse(case):
    return [name for name, cost in case["costs"].items() if cost["verdict"] == "regressed"]


def compared(truth, noise, seed, **factors):
    """A cost that regressed counts as a regression, whatever the median says."""
    case = decided(rounds(truth, noise, seed, **factors))
    return "regressed" if worse(case) else case["verdict"], len(case["rounds"])


def tally(truth, noise, times=500, **factors):
    return Counter(compared(truth, noise, seed, **factors)[0] for seed in range(times))


@pytest.mark.parametrize(
    ("count", "places"), [(6, (1, 6)), (8, (1, 8)), (9, (2, 8)), (20, (6, 15))]
)
def test_the_interval_is_that_of_the_sign_tests_tables(count, places):
    assert verdicts.median_interval(range(count, 0, -1)) == places


def test_on_a_quiet_machine_each_kind_of_case_gets_its_verdict():
    assert tally(1.0, 0.02)["unchanged"] >= 495
    assert tally(1.1, 0.02)["regressed"] >= 495
    assert tally(1 / 1.1, 0.02)["improved"] >= 495


@pytest.mark.parametrize("noise", [0.05, 0.15, 0.5])
def test_noise_makes_it_inconclusive_before_it_makes_it_wrong(noise):
    same, slower = tally(1.0, noise), tally(1.1, noise)
    assert same["regressed"] + same["improved"] <= 10
    assert slower["unchanged"] + slower["improved"] <= 5


def test_more_noise_takes_more_rounds_and_five_are_never_enough():
    counts = [sum(compared(1, noise, seed)[1] for seed in range(50)) for noise in (0.01, 0.06)]
    assert counts[1] > 2 * counts[0]
    assert verdicts.estimate([3.0] * 5, 0.05).verdict == "inconclusive"


@pytest.mark.parametrize("name", verdicts.COSTS)
def test_a_cost_that_doubles_regresses_alone_unless_it_stays_below_its_floor(name):
    for seed in range(50):
        assert worse(decided(rounds(1, 0.15, seed, **{name: 2}))) == [name]
    small = {**USUAL, name: verdicts.COSTS[name][1] / 10}
    assert not worse(decided(rounds(1, 0.02, 0, small, **{name: 8})))


def test_a_cost_is_allowed_the_change_that_the_user_allows():
    assert not worse(decided(rounds(1.3, 0.02, 0), 0.5))


def test_a_suspected_cost_gets_its_verdict_even_when_the_time_is_up():
    case = verdicts.decide(rounds(1, 0.02, 0, load_ms=8), 0.05, time_is_up=lambda: True)
    assert worse(case) == ["load_ms"]


if __name__ == "__main__":  # The table in docs/performance.md.
    for level in (0.02, 0.05, 0.15, 0.5):
        print(f"{level:.0%}", dict(tally(1.0, level)), dict(tally(1.1, level)))
        print("  doubled:", {n: tally(1.0, level, **{n: 2})["regressed"] for n in verdicts.COSTS})
