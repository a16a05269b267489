"""The `Verdict` that a gate returns, and the `Context` that a function step is given."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol
from xml.etree import ElementTree

from noxyard.core import frozen
from noxyard.core.files import MIB, size_text
from noxyard.core.text import decode, plural
from noxyard.errors import NoxyardError


@frozen
class Measure:
    """A number, with the limits that it must be within. NaN is outside every limit."""

    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    unit: str = ""

    @property
    def holds(self) -> bool:
        below = self.at_most is None or self.value <= self.at_most
        above = self.at_least is None or self.value >= self.at_least
        return below and above


@frozen
class Case:
    """One test inside a step, such as a GoogleTest case."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    seconds: float = 0.0
    detail: str = ""
    symptom: str = dataclasses.field(default="", metadata={"fixed": True})
    """The kind of fault, as in a `Verdict`: `error` for a JUnit `<error>`, otherwise empty."""


@frozen
class Picture:
    """A PNG, JPEG or SVG for the report. In a run record, `path` is relative to the run."""

    label: str
    path: str


@frozen
class Table:
    """Rows of plain text to show under the summary."""

    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


@frozen
class BarChart:
    """Horizontal bars for the report. Each row is a label, and a value for each of `series`."""

    title: str
    series: tuple[str, ...]
    rows: tuple[tuple[str, tuple[float, ...]], ...]
    unit: str = ""


SubjectOrigin = Literal["build", "index", "file"]


@frozen
class Subject:
    """The file that a step made or took for later steps to test, such as a wheel."""

    name: str
    sha256: str
    """Empty only for a build in a record from before this field."""
    origin: SubjectOrigin = dataclasses.field(metadata={"fixed": True})
    """Whether this step built it, downloaded it from a package index, or copied it from a file."""


@frozen
class Verdict:
    """A step's findings. They are kept with its output, and shown again when it is skipped.

    `diff` is a word diff, with `[-removed-]` and `{+added+}` marks.
    """

    passed: bool
    summary: str
    measures: tuple[Measure, ...] = ()
    cases: tuple[Case, ...] = ()
    pictures: tuple[Picture, ...] = ()
    table: Table | None = None
    diff: str = ""
    charts: tuple[BarChart, ...] = ()
    subject: Subject | None = None
    symptom: str = dataclasses.field(default="", metadata={"fixed": True})
    """The kind of fault, if known: wrong, load, error, crash, hang, slow or memory."""

    @classmethod
    def of(cls, summary: str, *measures: Measure) -> Verdict:
        """Return a verdict that passes if there are measures and each is within its limits."""
        return cls(bool(measures) and all(each.holds for each in measures), summary, measures)

    @classmethod
    def from_json(cls, data: object) -> Verdict:
        """Decode a stored verdict of any release. Raise ValueError if it is damaged."""
        return decode(prepare_verdict(data), cls)

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        for measure in data["measures"]:  # JSON has no NaN or infinity, so they are stored as text.
            value = float(measure["value"])
            measure["value"] = value if math.isfinite(value) else str(value)
        return data


def prepare_verdict(stored: Any) -> Any:
    """Return a stored verdict in the form that `decode` takes. Damage is left for it to report."""
    if not isinstance(stored, dict):
        return stored
    data = dict(stored)
    if "subject" not in data:
        data["subject"] = _subject_in_old_summary(str(data.get("summary")))
    if isinstance(data.get("measures"), list | tuple):
        data["measures"] = list(map(_with_number, data["measures"]))
    return data


def _with_number(measure: Any) -> Any:
    is_text = isinstance(measure, dict) and measure.get("value") in ("nan", "inf", "-inf")
    return {**measure, "value": float(measure["value"])} if is_text else measure


def _subject_in_old_summary(summary: str) -> Subject | None:
    """Work out `subject` for an older verdict, which names its wheel only in its summary."""
    found = re.match(r"(\S+\.whl), (?:SHA-256 ([0-9a-f]{64})(, from the package index)?)?", summary)
    if not found:
        return None
    name, sha256, from_index = found.groups("")
    return Subject(name, sha256, "index" if from_index else "file" if sha256 else "build")


# Verdicts from the files that a step's program wrote.

_LARGEST = 256 * MIB
_DETAIL = 4000


def read_findings(file: Path, *keys: str) -> dict[str, Any]:
    """Return the JSON object that a step's program wrote. Raise if it lacks one of `keys`."""
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError):
        found = None
    if not isinstance(found, dict) or any(found.get(key) is None for key in keys):
        raise NoxyardError(
            f"No verdict: {file.name} is missing or incomplete.",
            "See the log of the step that should have written it.",
        )
    return found


def judge_junit(place: Path, pattern: str, status: int) -> Verdict:
    """Judge JUnit files: pass if the command did, no case failed and at least one passed."""
    ended = f" (exit status {status})" if status else ""
    files = [
        each for each in (sorted(place.glob(pattern)) if pattern else [place]) if each.is_file()
    ]
    if not files:
        return Verdict(False, f"The step wrote no JUnit file {pattern or place.name}{ended}.")
    found: list[Case] = []
    for file in files:
        if file.stat().st_size > _LARGEST:
            return Verdict(False, f"{file.name} is larger than the limit of {size_text(_LARGEST)}.")
        try:
            found += _cases(ElementTree.parse(file).getroot(), status)
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            return Verdict(False, f"{file.name} is not a JUnit file: {error}{ended}.")
    cases, total = tuple(found), plural(len(found), "case")
    if failed := sum(case.status == "failed" for case in cases):
        return Verdict(False, f"{failed} of {total} failed.", cases=cases)
    if all(case.status == "skipped" for case in cases):
        why = "every case was skipped" if cases else "no case ran"
        return Verdict(False, f"Nothing was tested: {why}{ended}.", cases=cases)
    if status:
        return Verdict(False, f"The command failed outside its cases{ended}.", cases=cases)
    skipped = sum(case.status == "skipped" for case in cases)
    left_out = f", {skipped} skipped" if skipped else ""
    return Verdict(True, f"{plural(len(cases) - skipped, 'case')} passed{left_out}.", cases=cases)


def _cases(root: ElementTree.Element, status: int) -> list[Case]:
    """Read every case.

    A case marked both skipped and failed may be an allowed failure, or a skipped case whose
    clean-up failed. The suite's own count of failures decides, or else the exit status.
    """
    allowed: set[ElementTree.Element] = set()
    for suite in root.iterfind(".//{*}testcase/.."):
        cases = suite.findall(".//{*}testcase")
        skipped = {each for each in cases if each.find("{*}skipped") is not None}
        plain = sum(len(_failures(each)) for each in cases if each not in skipped)
        counts = [int(n) for key in ("failures", "errors") if (n := suite.get(key, "")).isdecimal()]
        if sum(counts) <= plain if counts else status == 0:
            allowed |= skipped.intersection(suite)
    return [_case(each, each in allowed) for each in root.iterfind(".//{*}testcase")]


def _failures(case: ElementTree.Element) -> list[ElementTree.Element]:
    return [*case.findall("{*}failure"), *case.findall("{*}error")]


def _case(element: ElementTree.Element, may_fail: bool) -> Case:
    name = ".".join(filter(None, (element.get("classname"), element.get("name")))) or "(no name)"
    seconds = _seconds(element.get("time", ""))
    failures = [] if may_fail else _failures(element)
    marks = failures or [*element.findall("{*}skipped"), *_failures(element)]
    # The end of a traceback says the most.
    texts = (t for each in marks for t in (each.get("message"), (each.text or "")[-_DETAIL:]) if t)
    detail = "\n".join(texts).strip()[: 2 * _DETAIL]
    if failures:
        symptom = "error" if element.find("{*}failure") is None else ""
        return Case(name, "failed", seconds, detail, symptom)
    # GoogleTest and CTest mark a disabled case by an attribute.
    idle = marks or element.get("status") in ("notrun", "disabled")
    return Case(name, "skipped" if idle else "passed", seconds, detail)


def _seconds(text: str) -> float:
    try:
        return value if math.isfinite(value := float(text)) else 0.0
    except ValueError:  # Some tools write it in the machine's locale.
        return 0.0


Unit = Literal["bytes", "items"]


class Context(Protocol):
    """The first argument of a function step. It runs on the host, in noxyard's own Python."""

    @property
    def out(self) -> Path:
        """The step's output folder, which starts empty."""

    @property
    def tmp(self) -> Path:
        """A scratch folder, removed when the step ends."""

    def log(self, line: str) -> None:
        """Add a line to the step's log."""

    def warn(self, text: str) -> None:
        """Show a warning, now and in the summary. It does not fail the step."""

    def keep_private(self, reason: str) -> None:
        """Keep the output, and all that later steps make from it, out of the shared cache."""

    def progress(self, done: int, total: int | None, unit: Unit = "items") -> None:
        """Move the progress bar. Raises `Cancelled` once the step should stop."""

    def sleep(self, seconds: float) -> None:
        """Wait. Raises `Cancelled` as soon as the step should stop."""

    def run(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> tuple[int, str]:
        """Run a program on the host, under the step's timeout, with its output in the log.

        `env` is added to the user's variables. Returns the exit status and the last MiB of the
        output, both streams together. With `check`, a status other than 0 fails the step.
        """
