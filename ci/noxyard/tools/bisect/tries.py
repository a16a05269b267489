"""What a run says about the one failure that a bisection follows: good, bad, or nothing."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from noxyard.core.files import read_own_json
from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.text import tail_of
from noxyard.ort.diagnose.compare import RESULT_FILE

Side = Literal["good", "bad", "skipped"]

_WHEEL_STEPS = ("wheel", "base:wheel")
_MEDIAN_STEP = "speed"
_LOG_LINES = 200


class Breakage(msgspec.Struct, frozen=True):
    """A step or a test case that failed, and how."""

    step: str
    case: str
    """Empty when the step failed as a whole."""
    kind: str
    """The verdict's symptom, or else how the step failed."""
    reason: str = ""
    fits: bool = False
    """Whether its text fits `bisect.match`."""

    @property
    def name(self) -> str:
        return f"{self.step}: {self.case}" if self.case else self.step

    def is_like(self, other: Breakage) -> bool:
        return (self.step, self.case, self.kind) == (other.step, other.case, other.kind)


class Timing(msgspec.Struct, frozen=True):
    """A case of compare.json."""

    name: str
    verdict: str
    interval: list[float] = []


class Try(msgspec.Struct, frozen=True):
    """One run of the deciding session, on a release or a revision."""

    ref: str
    run: str
    """The id of its run."""
    tested: bool
    """False if the run could not start, or got no wheel."""
    reason: str
    """Why the run failed; empty if it passed."""
    failures: list[Breakage]
    passes: dict[str, list[str]]
    """Each step's cases that passed, and "" for the step itself."""
    timings: list[Timing]

    @classmethod
    def of(cls, ref: str, record: RunRecord, pattern: str = "") -> Try:
        failures = list(faults(record, pattern))
        undone = {step.name for step in record.steps if step.status in ("failed", "blocked")}
        tested = record.status == "passed" or (bool(failures) and undone.isdisjoint(_WHEEL_STEPS))
        reason = failures[0].reason if failures else " ".join(record.error.split())
        passes = {step.name: _passes(step) for step in record.steps}
        folder = record.artifacts.get("compare")
        compared = read_own_json(Path(folder, RESULT_FILE)) if folder else {}
        timings = msgspec.convert(compared.get("cases", []), list[Timing])
        return cls(ref, record.id, tested, reason, failures, passes, timings)


def faults(record: RunRecord, pattern: str = "") -> Iterator[Breakage]:
    """Yield what failed, in the plan's order: a step's failed cases, or else the step."""
    for step in (each for each in record.steps if each.status == "failed"):
        verdict = step.verdict
        cases = [each for each in (verdict.cases if verdict else ()) if each.status == "failed"]
        for case in cases:
            text = f"{step.name}: {case.name} failed. {case.detail}"
            yield Breakage(step.name, case.name, case.symptom, _line(text), _fits(pattern, text))
        if not cases:
            kind = (verdict.symptom if verdict else "") or step.failure or ""
            reason = f"{step.name}: {step.problem}"
            fits = bool(pattern) and _fits(pattern, "\n".join([reason, *_details(step)]))
            yield Breakage(step.name, "", kind, _line(reason), fits)


def _details(step: StepRecord) -> Iterator[str]:
    yield step.error
    yield step.first_error
    if step.verdict and step.verdict.table:
        yield from map(" ".join, step.verdict.table.rows)
    if step.log:
        yield from tail_of(Path(step.log), _LOG_LINES)


def _fits(pattern: str, text: str) -> bool:
    return bool(pattern and re.search(pattern, text, re.MULTILINE))


def _line(text: str) -> str:
    return " ".join(text.split())[:1000]


def _passes(step: StepRecord) -> list[str]:
    if step.left_out:
        return []
    cases = step.verdict.cases if step.verdict else ()
    itself = [""] if step.status in ("ran", "skipped") else []
    return itself + [each.name for each in cases if each.status == "passed"]


class Question:
    """The failure that a search follows, and the side on which that puts each try."""

    def __init__(
        self, pattern: str = "", reported: Sequence[Breakage] = (), fetching: Collection[str] = ()
    ) -> None:
        self.pattern = pattern
        self.reported = reported
        """What failed in the red job whose reports were given."""
        self.fetching = fetching
        """The steps that download or install. Their failure is no result."""
        self.followed: Breakage | None = None
        self.others: list[Breakage] = []
        """What else failed at the bad end."""
        self._slower: dict[str, float] = {}
        """The cases that regressed at the bad end, with the lower ends of their intervals."""

    def choose(self, bad: Try, good: Try | None) -> None:
        """Follow the bad end's first failure that the good end does not have."""
        self._slower = {t.name: t.interval[0] for t in bad.timings if t.verdict == "regressed"}
        # A gate that could not tell has seen no fault to follow.
        found = [each for each in bad.failures if bad.tested and each.kind != "inconclusive"]
        if self.pattern:
            found = [each for each in found if each.fits]
        elif self.reported:
            places = {(each.step, each.case) for each in self.reported}
            found = [each for each in found if (each.step, each.case) in places]
        if any(each.verdict == "inconclusive" and each.interval for each in bad.timings):
            found = [each for each in found if each.kind != "verdict"]  # It names no symptom.
        new = (each for each in found if good and self._side(good, each) == "good")
        self.followed = next(new, found[0] if found else None)
        self.others = [each for each in bad.failures if each is not self.followed]

    def side(self, tried: Try) -> Side:
        if self.followed:
            return self._side(tried, self.followed)
        return "good" if tried.tested and not tried.failures else "skipped"

    def _side(self, tried: Try, followed: Breakage) -> Side:
        if not tried.tested:
            return "skipped"
        if self.pattern and any(each.fits for each in tried.failures):
            return "bad"
        if followed.step == _MEDIAN_STEP and self._slower and tried.timings:
            side = self._slowdown(tried)
            return "good" if self.pattern and side == "bad" else side
        if self.pattern:
            unfetched = any(each.step in self.fetching for each in tried.failures)
            return "skipped" if unfetched else "good"
        if any(map(followed.is_like, tried.failures)):
            return "bad"
        return "good" if followed.case in tried.passes.get(followed.step, ()) else "skipped"

    def _slowdown(self, tried: Try) -> Side:
        """An inconclusive case is good only when its whole interval lies below the bad end's."""
        asked = [each for each in tried.timings if each.name in self._slower]
        if any(each.verdict == "regressed" for each in asked):
            return "bad"
        cleared = [
            each
            for each in asked
            if each.verdict in ("unchanged", "improved")
            or (each.interval and each.interval[-1] < self._slower[each.name])
        ]
        return "good" if len(cleared) == len(self._slower) else "skipped"

    def reason(self, tried: Try) -> str:
        """Say what put a try on its side, or what else failed there."""
        side, followed = self.side(tried), self.followed
        if side == "bad" and followed:
            own = (e for e in tried.failures if (e.fits if self.pattern else e.is_like(followed)))
            return next((each.reason for each in own), tried.reason)
        if side == "good":
            return tried.reason and f"Another failure, {tried.reason}"
        return tried.reason or f"{followed.name if followed else 'The test'} did not run."
