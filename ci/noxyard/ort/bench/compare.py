"""Judges each case of a run against its own history on the same hardware."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, Literal, get_args

from noxyard.core.text import plural
from noxyard.ort.bench.detail import BenchCase
from noxyard.ort.bench.history import History, ResultName, StoredRun
from noxyard.ort.bench.settings import Bench

# A case's "level" is the latency at which it has stayed for some runs, and the "band" is the range
# around a level that counts as noise. Values are natural logarithms of milliseconds, so that a
# difference is a ratio.

WINDOW = 20
"""How many of a level's newest runs its band is computed from."""
MIN_RUNS = 5
"""How many runs are needed to estimate the noise."""
SHIFT_RUNS = 3
"""How many runs outside the band make a change of level. Fewer are outliers."""
ADOPT_AFTER = {-1: MIN_RUNS, 1: WINDOW}
"""How many faster (-1) or slower (1) runs make a new baseline without `bench.accept`."""

_SIGMAS = 3.5
_OUTLIER_SIGMAS = 4.0
_MAD_TO_SIGMA = 1.4826
_RESOLUTION_MS = 0.0101  # The benchmark prints two decimals.


@dataclass(frozen=True)
class Band:
    """A level's centre, from `runs` runs, and its standard deviation, from `noise_runs` runs."""

    centre: float
    runs: int
    noise: float
    noise_runs: int

    def width(self, floor: float) -> float:
        """Return how far a run may lie from the centre and still be noise."""
        # Both estimates are uncertain, the more so the fewer runs they rest on.
        uncertainty = (1 + 2.5 / self.noise_runs) * math.sqrt(1 + 1 / self.runs)
        rounding = -math.log(max(0.5, 1 - _RESOLUTION_MS / math.exp(self.centre)))
        return max(floor, rounding, _SIGMAS * uncertainty * self.noise)

    def side(self, value: float, floor: float) -> int:
        """Return 1 if the value is slower than the band, -1 if faster, and 0 if inside it."""
        offset = value - self.centre
        return 0 if abs(offset) <= self.width(floor) else 1 if offset > 0 else -1


@dataclass(frozen=True)
class Shift:
    """A change of the latency by `ratio`, starting at the value with index `at`."""

    at: int
    ratio: float
    accepted: bool = False


@dataclass
class LevelTracker:
    """Reads a case's values from the oldest on, and tracks the level that is the baseline.

    Values outside the band are held back as an "excursion" until they become a level or return.
    Otherwise a slowdown would widen the band that has to catch it again tomorrow.
    """

    values: Sequence[float]
    floor: float
    accepted: Container[int] = ()
    shifts: list[Shift] = field(default_factory=list)

    _level: list[int] = field(default_factory=list)
    _earlier: Band | None = None  # A level with too few runs borrows this band's noise.
    _band: Band | None = None
    _runs_in_band: int = 0
    _excursion: list[int] = field(default_factory=list)
    _between: list[int] = field(default_factory=list)
    _side: int = 0

    def band(self) -> Band | None:
        """Return the band of the present level, or None before the first value."""
        indexes = sorted(self._level[-2 * WINDOW :] + self._between)
        if not indexes:
            return None
        band = _band([self.values[index] for index in indexes], self.floor)
        if self._earlier and band.noise_runs < min(self._earlier.noise_runs, 2 * MIN_RUNS):
            return Band(band.centre, band.runs, self._earlier.noise, self._earlier.noise_runs)
        return band

    def excursion(self, side: int) -> list[int]:
        """Return the latest values that lie beyond the band on `side`, and are not yet a level."""
        return self._excursion if side == self._side else []

    def add(self, index: int) -> None:
        if index in self.accepted:
            self._end_excursion(returned_at=None)
            self._start_level([index], accepted=True)
            return
        # Computing the band is most of the work, so a full one is updated only every five runs.
        interval = 1 if self._runs_in_band < WINDOW else 5
        if not self._band or len(self._level) >= self._runs_in_band + interval:
            self._band, self._runs_in_band = self.band(), len(self._level)
        settled = self._band is not None and self._band.noise_runs >= MIN_RUNS - 1
        side = self._band.side(self.values[index], self.floor) if self._band and settled else 0
        if self._excursion and side != self._side:
            if index == self._excursion[-1] + 1 and len(self._excursion) > 1:
                self._between.append(index)  # One odd run does not end an excursion.
                return
            self._end_excursion(returned_at=self._excursion[-1] + 1)
        if not side:
            self._level.append(index)
            return
        self._side = side
        self._excursion.append(index)
        if len(self._excursion) >= ADOPT_AFTER[side]:
            self._start_level(self._excursion, accepted=False)

    def _centre(self, indexes: Sequence[int]) -> float:
        return median(self.values[index] for index in indexes)

    def _start_level(self, indexes: list[int], *, accepted: bool) -> None:
        if old := self.band():
            ratio = math.exp(self._centre(indexes) - old.centre)
            self.shifts.append(Shift(indexes[0], ratio, accepted))
        self._level, self._earlier, self._band = indexes, old, None
        self._excursion, self._between = [], []

    def _end_excursion(self, returned_at: int | None) -> None:
        if len(self._excursion) < SHIFT_RUNS:
            self._between += self._excursion
        elif self._band and returned_at is not None:
            ratio = math.exp(self._centre(self._excursion) - self._band.centre)
            self.shifts += [Shift(self._excursion[0], ratio), Shift(returned_at, 1 / ratio)]
        self._level += sorted(self._between)
        self._excursion, self._between = [], []


def _band(values: list[float], floor: float) -> Band:
    """Return the band of the newest values, after dropping the worst outliers.

    At most one value in five is dropped. If more lie far out, they are the noise itself.
    """
    for _ in range(max(1, min(len(values), WINDOW) // 5)):
        middle = median(values[-WINDOW:])
        distances = [abs(value - middle) for value in values[-WINDOW:]]
        if max(distances) <= max(floor, _OUTLIER_SIGMAS * _MAD_TO_SIGMA * median(distances)):
            break
        del values[distances.index(max(distances)) - len(distances)]
    recent = values[-WINDOW:]
    mean = fmean(recent)
    noise = math.sqrt(sum((value - mean) ** 2 for value in recent) / max(1, len(recent) - 1))
    return Band(median(recent), len(recent), noise, len(recent))


Outcome = Literal["regressed", "missing", "improved", "inconclusive", "new", "unchanged"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
"""The possible verdicts on a case, from the worst to the best."""

SHOWN_RUNS = 100
"""How many of the newest runs the page and the workbook show."""

_TOO_NOISY = 0.05
_TOO_FAR_FOR_UNCHANGED = math.log(1.10)
_RECENT_RUNS = 5
# Threads that wait for each other lose more than the share of the machine that was taken.
_BUSY_MARGIN = 2


@dataclass(frozen=True)
class LevelChange:
    run: ResultName
    ratio: float
    accepted: bool = False


@dataclass(frozen=True)
class Finding:
    """One case's verdict. Times are milliseconds, and a ratio above 1 is slower."""

    case: BenchCase
    verdict: Outcome
    reason: str
    latency: float | None = None
    baseline: float | None = None
    band: tuple[float, float] | None = None
    noise: float | None = None
    baseline_runs: int = 0
    since: ResultName | None = None
    changes: list[LevelChange] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        return self.latency / self.baseline if self.latency and self.baseline else None

    def to_json(self) -> dict[str, Any]:
        low, high = self.band or (None, None)
        return {
            **self.case._asdict(),
            "verdict": self.verdict,
            "ratio": _rounded(self.ratio),
            "reason": self.reason,
            "latency_ms": self.latency,
            "baseline_ms": _rounded(self.baseline),
            "band_low_ms": _rounded(low),
            "band_high_ms": _rounded(high),
            "noise": _rounded(self.noise),
            "baseline_runs": self.baseline_runs,
            "since": self.since and str(self.since),
            "level_changes": [
                {"run": str(each.run), "ratio": _rounded(each.ratio), "accepted": each.accepted}
                for each in self.changes
            ],
        }


@dataclass(frozen=True)
class Comparison:
    """The verdicts on one run, and the earlier runs that it was judged against."""

    runs: list[StoredRun]
    """The runs on the judged run's hardware, oldest first and ending with it."""
    other_runs: int
    """How many earlier runs were made on other hardware."""
    findings: list[Finding]
    """Each case's finding, worst first."""
    labels: dict[BenchCase, str]
    busy_runs: int = 0
    """How many earlier runs on this hardware are left out, because they are marked busy."""

    @property
    def run(self) -> StoredRun:
        return self.runs[-1]

    @property
    def counts(self) -> dict[Outcome, int]:
        counted = Counter(finding.verdict for finding in self.findings)
        return {outcome: counted[outcome] for outcome in OUTCOMES}

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.items() if count)
        earlier = len(self.runs) - 1
        text = f"{counts}; run {self.run.name} against {plural(earlier, 'earlier run')}"
        left_out = {"on other hardware": self.other_runs, "on a busy machine": self.busy_runs}
        if more := [f"{count} more {where}" for where, count in left_out.items() if count]:
            text += f" ({', '.join(more)})"
        return f"{text}; during this run {self.run.busy}" if self.run.busy else text

    def side_by_side(self) -> tuple[list[str], list[list[Finding | None]]]:
        """Return the runtimes, and a row of their findings for each model and shape."""
        runtimes = sorted({finding.case.runtime for finding in self.findings})
        rows: dict[tuple[object, ...], list[Finding | None]] = {}
        taken: Counter[tuple[object, ...]] = Counter()
        for finding in sorted(self.findings, key=lambda finding: _order(finding.case)):
            case = finding.case
            work = (case.model_name, case.shape, case.precision)
            taken[work, case.runtime] += 1  # The same work with other threads gets another row.
            row = rows.setdefault((work, taken[work, case.runtime]), [None] * len(runtimes))
            row[runtimes.index(case.runtime)] = finding
        return runtimes, list(rows.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "run": str(self.run.name),
            "hardware": self.run.hardware,
            "earlier_runs": len(self.runs) - 1,
            "runs_on_other_hardware": self.other_runs,
            "busy_runs": self.busy_runs,
            "busy": self.run.busy or None,
            "summary": self.summary,
            "counts": self.counts,
            "cases": [
                {**each.to_json(), "label": self.labels[each.case]} for each in self.findings
            ],
        }


def compare(
    history: History, name: ResultName | None = None, floor: float = Bench.min_change
) -> Comparison:
    """Judge the run `name`, or the newest. A change below the fraction `floor` is no change."""
    so_far = [run for run in history.runs if name is None or run.name <= name]
    alike = [run for run in so_far if run.hardware == so_far[-1].hardware]
    runs = [*(run for run in alike[:-1] if not run.busy), alike[-1]]
    accepted: dict[BenchCase, set[str]] = {}
    for case, start in history.accepted:
        accepted.setdefault(case, set()).add(start)
    series = [
        _Series(case, runs, accepted.get(case.folded, set()), math.log1p(floor))
        for case in (*runs[-1].latencies, *_missing(runs))
    ]
    noises = [each.band.noise for each in series if each.band and each.band.noise_runs >= MIN_RUNS]
    usual_noise = median(noises) if noises else 0.0
    findings = sorted((each.judge(usual_noise) for each in series), key=_badness)
    other, busy = len(so_far) - len(alike), len(alike) - len(runs)
    return Comparison(runs, other, findings, _labels(findings), busy)


def percent(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:+.1%}"


def _missing(runs: list[StoredRun]) -> list[BenchCase]:
    """Return the cases that the newest run lacks, but that the previous or most recent runs had."""
    recent = runs[-1 - _RECENT_RUNS : -1]
    seen = Counter(case for run in recent for case in run.latencies)
    return [
        case
        for case, times in seen.items()
        if case not in runs[-1].latencies
        and (case in recent[-1].latencies or 2 * times > len(recent))
    ]


class _Series:
    """The history of one case, which judges that case in the newest run."""

    def __init__(
        self, case: BenchCase, runs: list[StoredRun], accepted: set[str], floor: float
    ) -> None:
        self.case, self.floor = case, floor
        self.latency = runs[-1].latencies.get(case)
        self.busy, self.load = runs[-1].busy, runs[-1].load
        having = [run for run in runs if case in run.latencies]
        self.names = [run.name for run in having]
        self.values = [math.log(run.latencies[case]) for run in having]
        self.accepted = {
            i for i, name in enumerate(self.names) if accepted and str(name) in accepted
        }
        self.tracker = LevelTracker(self.values, floor, self.accepted)
        last = len(self.values) - 1
        for index in range(last + 1 if self.latency is None or last in self.accepted else last):
            self.tracker.add(index)
        self.band = self.tracker.band()

    def judge(self, usual_noise: float) -> Finding:
        if self.band is None:
            return Finding(self.case, "new", "no earlier run has this case", self.latency)
        # Twenty runs can look quiet by luck. The other cases tell how quiet the machine is.
        band = replace(self.band, noise=max(self.band.noise, min(usual_noise, 2 * self.band.noise)))
        verdict, reason = self._verdict(band)
        changes = [
            LevelChange(self.names[shift.at], shift.ratio, shift.accepted)
            for shift in self.tracker.shifts
        ]
        since = None
        if verdict in ("regressed", "improved") and not self.busy:  # A busy run starts no level.
            away = [
                *self.tracker.excursion(1 if verdict == "regressed" else -1),
                len(self.values) - 1,
            ]
            since = self.names[away[0]]
            reason += f" since {since}" if len(away) > 1 else ""
            if len(away) >= SHIFT_RUNS:
                level = median(self.values[index] for index in away)
                changes.append(LevelChange(since, math.exp(level - band.centre)))
        width, known = band.width(self.floor), band.noise_runs >= MIN_RUNS
        return Finding(
            self.case,
            verdict,
            reason,
            self.latency,
            baseline=math.exp(band.centre),
            band=(math.exp(band.centre - width), math.exp(band.centre + width)) if known else None,
            noise=band.noise if known else None,
            baseline_runs=band.runs,
            since=since,
            changes=changes,
        )

    def _verdict(self, band: Band) -> tuple[Outcome, str]:
        if self.latency is None:
            return "missing", f"last timed in run {self.names[-1]}"
        if len(self.values) - 1 in self.accepted:
            return "unchanged", "accepted as the new level"
        if band.noise_runs < MIN_RUNS:
            return "inconclusive", f"only {band.noise_runs} of the {MIN_RUNS} earlier runs needed"
        side = band.side(self.values[-1], self.floor)
        if side and self.busy:
            beyond = math.exp(self.values[-1] - band.centre - band.width(self.floor))
            if beyond * (1 - self.load) > _BUSY_MARGIN:
                return "regressed", f"too far above the band, even though {self.busy}"
            return "inconclusive", f"{'above' if side > 0 else 'below'} the band, but {self.busy}"
        if side:
            return ("regressed", "above the band") if side > 0 else ("improved", "below the band")
        far = abs(self.values[-1] - band.centre) > max(self.floor, _TOO_FAR_FOR_UNCHANGED)
        if far or band.noise > _TOO_NOISY:
            return "inconclusive", f"too noisy to tell: runs differ by {band.noise:.1%}"
        return "unchanged", "inside the band"


def _order(case: BenchCase) -> tuple[object, ...]:
    return (case.model_name, case.batch_size, case.sequence_length or 0, *map(str, case[3:]))


def _badness(finding: Finding) -> tuple[object, ...]:
    moved = finding.verdict in ("regressed", "improved")
    size = abs(math.log(finding.ratio)) if moved and finding.ratio else 0
    return (OUTCOMES.index(finding.verdict), -size, _order(finding.case))


def _labels(findings: list[Finding]) -> dict[BenchCase, str]:
    """Return a short name for each case, made longer only where two cases would share one."""
    alike: dict[str, list[BenchCase]] = {}
    for finding in findings:
        alike.setdefault(finding.case.label, []).append(finding.case)
    labels = {}
    for label, cases in alike.items():
        differing = [
            name for name in BenchCase._fields if len({getattr(c, name) for c in cases}) > 1
        ]
        for case in cases:
            labels[case] = " ".join([label, *(f"{n}={getattr(case, n)}" for n in differing)])
    return labels


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
