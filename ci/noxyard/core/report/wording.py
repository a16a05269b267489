"""Puts numbers, logs and results into words, so that every report says the same."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from noxyard.core.files import size_text
from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.text import plural, tail_of
from noxyard.core.verdict import Case, Measure, Unit, Verdict


def log_path(step: StepRecord, folder: Path) -> Path | None:
    """Return the step's log, even if the run's folder was moved or came from another machine."""
    return folder / "logs" / PureWindowsPath(step.log).name if step.log else None


def log_tail(step: StepRecord, folder: Path, count: int = 30) -> str:
    return "\n".join(tail_of(path, count)) if (path := log_path(step, folder)) else ""


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {rest:02}s"
    return f"{minutes // 60}h {minutes % 60:02}m"


def roughly(seconds: float) -> str:
    """Format an estimated time, with no more digits than it deserves."""
    if seconds < 55:
        return f"{max(1, round(seconds / 5)) * 5}s"
    return f"{round(seconds / 60)}m" if seconds < 3570 else duration(seconds)


def amount(done: int, total: int | None, unit: Unit) -> str:
    text = size_text if unit == "bytes" else "{:,}".format
    return f"{text(done)} of {text(total)}" if total else text(done)


def number(value: float, digits: int = 4) -> str:
    whole = math.isfinite(value) and 10 ** (digits - 1) <= abs(value) < 1e15
    return f"{value:,.0f}" if whole else f"{value:.{digits}g}"


def measure_cells(measure: Measure) -> tuple[str, str]:
    """Format the value and its limits, with enough digits that a near miss is not a tie."""
    limits = {"at least": measure.at_least, "at most": measure.at_most}
    bounds = {word: limit for word, limit in limits.items() if limit is not None}
    others = [limit for limit in bounds.values() if limit != measure.value]
    digits = 4
    while digits < 17 and number(measure.value, digits) in (number(n, digits) for n in others):
        digits += 1

    def text(value: float) -> str:
        return f"{number(value, digits)} {measure.unit}".rstrip()

    return text(measure.value), ", ".join(f"{word} {text(n)}" for word, n in bounds.items())


def numbers(verdict: Verdict) -> list[str]:
    """Return a verdict's measures and diff as lines, for places that have no tables."""
    cells = ((each.name, *measure_cells(each)) for each in verdict.measures)
    lines = [f"{name}: {value}" + (limits and f" ({limits})") for name, value, limits in cells]
    return [*lines, verdict.diff] if verdict.diff else lines


def diff_parts(diff: str) -> list[tuple[str, str]]:
    """Split a word diff into pairs of `same`, `removed` or `added`, and the unmarked words."""
    parts = re.split(r"\[-([^\n]{0,4000}?)-\]|\{\+([^\n]{0,4000}?)\+\}", diff)
    return [(("same", "removed", "added")[i % 3], part) for i, part in enumerate(parts) if part]


def tally(statuses: Iterable[str]) -> str:
    """Count the statuses, the worst first, as in `1 failed, 3 ran`."""
    counts = Counter(statuses)
    order = ("failed", "cancelled", "blocked", "passed", "ran", "skipped")
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])


def status(step: StepRecord) -> str:
    """Return the status that people read. A gate that ran on current inputs has `passed`."""
    is_pass = step.kind == "gate" and step.status == "ran" and not step.left_out
    return "passed" if is_pass else step.status


def failed_cases(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.status == "failed"]


def outcome(run: RunRecord) -> str:
    """Say how the run ended, as in `whisper passed in 3.1s`."""
    verb = {"passed": "passed in", "failed": "failed after", "cancelled": "was cancelled after"}
    partial = " (partial run)" if run.partial else ""
    return f"{run.title} {verb[run.status]} {duration(run.seconds)}{partial}"


def setup(run: RunRecord) -> str:
    """Name the profile, why it was chosen, and the runner."""
    why = f" ({run.profile_reason.rstrip('.')})" if run.profile_reason else ""
    profile = f"profile {run.profile}{why}, " if run.profile else ""
    return f"{profile}runner {run.runner}"


def commit(run: RunRecord) -> str:
    dirty = " with uncommitted changes" if run.origin.get("dirty") else ""
    return f"{run.origin['commit']}{dirty}" if run.origin.get("commit") else ""


def notes(run: RunRecord) -> list[str]:
    """Return the notes to show. They describe the steps, so a run that started none shows none."""
    return run.notes if run.began or not run.error else []


def subjects(run: RunRecord) -> list[str]:
    """Describe the files under test: those that the run was given, or else those it built."""
    verdicts = [step.verdict for step in run.steps if step.verdict]
    said = [(each.summary, each.subject.origin) for each in verdicts if each.subject]
    return [text for text, origin in said if origin != "build"] or [text for text, _ in said]


def machine(run: RunRecord) -> str:
    """Describe the machine, as in `box: linux x86_64, 16 cores, 128.0 GiB, NVIDIA H100`."""
    facts = run.facts
    parts = (
        " ".join(str(facts[name]) for name in ("system", "machine") if name in facts),
        facts.get("cpus") and plural(facts["cpus"], "core"),
        facts.get("memory") and size_text(facts["memory"]),
        *(gpu["name"] for gpu in facts.get("gpus", ())),
    )
    return ": ".join(filter(None, (facts.get("host"), ", ".join(filter(None, parts)))))


def failures(run: RunRecord) -> list[StepRecord]:
    return [step for step in run.steps if step.status == "failed"]


def step_time(step: StepRecord) -> str:
    idle = step.status in ("skipped", "blocked") or not step.seconds
    return "" if idle else duration(step.seconds)


def reason(step: StepRecord) -> str:
    """Say why a step ran or did not, and where a skipped one's result came from."""
    if step.status == "cancelled":
        return step.problem
    if not (run := step.made_by.get("run")):
        return step.reason
    commit = step.made_by.get("commit")
    at = f", commit {commit[:10]}" if commit else ""
    return f"{step.reason} (run {run}{at})"


def cache_use(run: RunRecord) -> str:
    """Say how much time skipping saved, and what the shared cache did."""
    saved = sum(step.made_by.get("seconds", 0) for step in run.steps if step.status == "skipped")
    parts = [f"Skipping saved {duration(saved)}."] if saved >= 1 else []
    if run.cache:
        counts = ", ".join(
            f"{name}: {run.cache.get(name, 0)}" for name in ("hits", "misses", "pushes")
        )
        parts.append(f"Shared cache {run.cache.get('remote')}, {counts}.")
    return " ".join(parts)


def verdict_summary(step: StepRecord, verdict: Verdict) -> str:
    """Return the summary, marked as an earlier run's if the step was left out."""
    return (
        f"Not checked in this run. Earlier: {verdict.summary}" if step.left_out else verdict.summary
    )
