import random
from dataclasses import replace

import pytest

from noxyard.ort.bench.compare import compare
from tests.bench.histories import case, grid, in_memory, name, noisy
from tests.bench.simulation import simulate

BERT = case()


def series(*stretches, noise=0.02, seed=1):
    """Runs of one case: so many at each level, as (count, milliseconds)."""
    chance = random.Random(seed)
    return [run for count, ms in stretches for run in noisy(chance, {BERT: ms}, count, noise)]


def judged(runs, accepted=(), **options):
    (finding,) = compare(in_memory(runs, accepted), **options).findings
    return finding


def test_few_false_alarms_most_slowdowns_caught_and_no_sway_by_a_wild_run():
    shares = simulate(trials=100)
    assert shares["alarms"] <= 0.02
    assert shares["caught"] >= 0.95
    assert shares["changed"] == 0


@pytest.mark.parametrize(
    ("stretches", "verdict"),
    [
        ([(21, 10)], "unchanged"),
        ([(20, 10), (1, 12)], "regressed"),
        ([(20, 10), (1, 8)], "improved"),
        ([(1, 10)], "new"),
        ([(4, 10), (1, 20)], "inconclusive"),
        ([(5, 10), (1, 20)], "regressed"),
        # A slowdown is reported again each day, whatever one run in between says.
        *(([(20, 10), (days, 12)], "regressed") for days in (2, 3, 10, 20)),
        ([(20, 10), (6, 12), (1, 3), (6, 12)], "regressed"),
        ([(20, 10), (21, 12)], "unchanged"),
        # One that was put right leaves the band as it was.
        ([(20, 10), (10, 12), (3, 10)], "unchanged"),
        ([(20, 10), (10, 12), (3, 10), (1, 11.7)], "regressed"),
        # A gain that has lasted is one that can be lost.
        ([(20, 10), (6, 8)], "unchanged"),
        ([(20, 10), (6, 8), (1, 10)], "regressed"),
        ([(20, 10), (2, 8), (1, 10)], "unchanged"),
    ],
    ids=str,
)
def test_verdicts(stretches, verdict):
    assert judged(series(*stretches)).verdict == verdict


@pytest.mark.parametrize("factor", [0.01, 0.8, 1.15, 1.3, 50])
@pytest.mark.parametrize(("newest", "verdict"), [(10, "unchanged"), (11.5, "regressed")])
def test_a_wild_run_changes_no_verdict_wherever_it_falls(factor, newest, verdict):
    for day in range(20):
        runs = [*series((20, 10)), {BERT: newest}]
        runs[day] = {BERT: 10 * factor}
        assert judged(runs).verdict == verdict, day


def test_a_noisy_history_is_inconclusive_unless_the_change_is_beyond_doubt():
    runs = series((20, 10), noise=0.15)
    assert judged([*runs, {BERT: 11.5}]).verdict == "inconclusive"
    assert judged([*runs, {BERT: 40}]).verdict == "regressed"


def test_a_still_history_reports_neither_a_trifle_nor_the_last_printed_digit():
    still = series((20, 10), noise=0)
    assert judged([*still, {BERT: 10.2}]).verdict == "unchanged"
    assert judged([*still, {BERT: 10.2}], floor=0.01).verdict == "regressed"
    assert judged([*still, {BERT: 10.5}]).ratio == pytest.approx(1.05)
    assert judged([{BERT: 0.2}] * 20 + [{BERT: 0.21}]).verdict == "unchanged"


def test_the_run_at_which_a_level_changed_is_named():
    finding = judged(series((20, 10), (10, 8), (4, 12)))
    assert finding.since == name(30)
    assert [(change.run, round(change.ratio, 1)) for change in finding.changes] == [
        (name(20), 0.8),
        (name(30), 1.5),
    ]


def test_an_accepted_level_is_the_baseline_at_once():
    runs, accepted = series((20, 10), (1, 12)), [(BERT, str(name(20)))]
    assert judged(runs, accepted).verdict == "unchanged"
    assert judged([*runs, {BERT: 12.1}], accepted).verdict == "unchanged"
    worse = judged([*runs, {BERT: 15}], accepted)
    assert worse.verdict == "regressed"
    assert [(change.run, change.accepted) for change in worse.changes] == [(name(20), True)]


def test_only_runs_on_the_same_hardware_are_compared():
    history = in_memory(series((10, 10), (10, 30), (1, 10)))
    for day in range(10, 20):
        history.runs[day] = replace(history.runs[day], note={"hardware": {"cpu": "slow"}})
    comparison = compare(history)
    assert (comparison.findings[0].verdict, comparison.other_runs) == ("unchanged", 10)
    assert compare(history, name(10)).findings[0].verdict == "new"


def test_findings_come_worst_first_and_a_dropped_case_fades():
    cases = grid(5)
    a, b, c, d, e = cases
    runs = noisy(random.Random(2), cases, 20)
    newest = {a: cases[a], b: cases[b] * 0.5, c: cases[c] * 1.3, d: cases[d] * 2}
    found = compare(in_memory([*runs, newest])).findings
    assert [(each.case, each.verdict) for each in found] == [
        (d, "regressed"),
        (c, "regressed"),
        (e, "missing"),
        (b, "improved"),
        (a, "unchanged"),
    ]
    assert e not in compare(in_memory([*runs, *[newest] * 4])).labels


def test_cases_that_differ_only_in_threads_get_names_and_rows_of_their_own():
    comparison = compare(in_memory([{BERT: 1, BERT._replace(threads=1): 2}]))
    assert sorted(label.split()[-1] for label in comparison.labels.values()) == [
        "threads=1",
        "threads=8",
    ]
    assert len(comparison.side_by_side()[1]) == 2
