"""Reads GoogleTest's results from its output, since a program that crashes writes no XML report."""

from __future__ import annotations

import re
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from noxyard.core.text import plural, strip_ansi
from noxyard.core.verdict import Case, Verdict

DETAIL_LINES = 40
LINE_LIMIT = 4096
IN_SUITE = "::"

_START = re.compile(r"\[ RUN      \] (\S.*)")
# A case may leave its last line unfinished, so the mark can stand anywhere in a line.
_END = re.compile(r"\[ +(OK|FAILED|SKIPPED) +\] (.*)")
_SUITE = re.compile(r"\[ SUITE    \] (.+)")
_FIRST_LINE = "[ SUITES   ]"
_REPORT = re.compile(
    r"(?:ERROR|WARNING|FATAL): (\w+Sanitizer: .*)|==(LeakSanitizer has encountered a fatal error)"
    r"|(?:^|[ /\\])((?:[^ /\\]+:\d+|<unknown>): runtime error: .*)"
)
_REPORT_SUMMARY = re.compile(r"SUMMARY: (\w+Sanitizer: .*)")
_EXIT = re.compile(r"\[ EXIT     \] (-?\d{1,12})")
_MILLISECONDS = re.compile(r"\((\d{1,12}) ms\)$")
_TOTAL = re.compile(r"\[=+\] \d+ tests? from \d+ test (suite|case)s? ran\.")
_STATUS: dict[str, Literal["passed", "failed", "skipped"]] = {
    "OK": "passed",
    "FAILED": "failed",
    "SKIPPED": "skipped",
}
# Windows prints nothing when it ends a program for one of these.
_WINDOWS_STATUS = {
    0xC0000005: "an access violation",
    0xC0000135: "a DLL that it needs is missing",
    0xC0000139: "a DLL that it loaded is of another version",
}


def lines_of(log: Path) -> Iterator[str]:
    """Yield the lines of a log of any size, without colours. A very long line comes in pieces."""
    with log.open(encoding="utf-8", errors="replace") as file:
        while line := file.readline(LINE_LIMIT):
            yield strip_ansi(line).rstrip()


def cases_in(lines: Iterable[str]) -> Iterator[Case]:
    """Yield each case that started. One that never ended has failed."""
    running = ""
    said: deque[str] = deque(maxlen=DETAIL_LINES)
    for line in lines:
        if not running:
            running = start[1] if (start := _START.search(line)) else ""
            said.clear()
        elif (end := _END.search(line)) and f"{end[2]} ".startswith((f"{running} ", f"{running},")):
            took = _MILLISECONDS.search(line)
            detail = "" if end[1] == "OK" else "\n".join([*said, line[: end.start()]]).strip()
            yield Case(running, _STATUS[end[1]], int(took[1]) / 1000 if took else 0.0, detail)
            running = ""
        else:
            said.append(line)
    if running:
        yield Case(running, "failed", detail="\n".join(["The program ended in this case.", *said]))


def judge(log: Path, status: int = 0) -> Verdict:
    """Pass if the program got to its end, no case failed and at least one passed."""
    cases = tuple(cases_in(lines_of(log)))
    if not cases:
        return Verdict(False, f"The program ran no GoogleTest case{_exit_text(status)}.")
    if not any(_TOTAL.search(line) for line in lines_of(log)):
        return Verdict(
            False,
            f"The program stopped early{_exit_text(status)}.",
            cases=cases,
        )
    if all(case.status == "skipped" for case in cases):
        return Verdict(False, "Nothing was tested: every case was skipped.", cases=cases)
    if failed := sum(case.status == "failed" for case in cases):
        return Verdict(False, f"{failed} of {len(cases)} cases failed.", cases=cases)
    if status:
        return Verdict(
            False, f"The program failed after its cases{_exit_text(status)}.", cases=cases
        )
    return Verdict(True, "No case failed.", cases=cases)


def judge_suites(log: Path) -> Verdict:
    """Judge the programs that scripts/ort_tests ran. Their cases are named `SUITE::CASE`."""
    lines, cases, headlines = lines_of(log), list[Case](), list[str]()
    for line in lines:
        if line == _FIRST_LINE:  # A leak checker fails under tracing, so the step may restart.
            cases, headlines = [], []
        elif suite := _SUITE.fullmatch(line):
            reports = _Reports(suite[1])
            cases += reports.fail(_cases_of_suite(suite[1], reports.among(lines)))
            headlines += [f"{said[0]} (in {name})" for name, said in reports.by_case.items()]
    if headlines:
        more = f", and {plural(len(headlines) - 1, 'more report')}" if headlines[1:] else ""
        return Verdict(False, f"{headlines[0]}{more}.", cases=tuple(cases))
    if not cases:
        return Verdict(False, "No case ran. Check ort_tests.filter and ort_tests.suites.")
    if failed := sum(case.status == "failed" for case in cases):
        summary = f"{failed} of {plural(len(cases), 'case')} failed."
        again = "To run only what failed, pass --set ort_tests.failed=true."
        return Verdict(False, f"{summary} {again}", cases=tuple(cases))
    if all(case.status == "skipped" for case in cases):
        return Verdict(False, "Nothing was tested: every case was skipped.", cases=tuple(cases))
    return Verdict(True, "No case failed.", cases=tuple(cases))


class _Reports:
    """Collects the first sanitizer report in each case of a suite, and the first outside them."""

    def __init__(self, suite: str) -> None:
        self.suite = suite
        self.by_case: dict[str, list[str]] = {}
        """Each report's headline, and then its first lines."""

    def among(self, lines: Iterator[str]) -> Iterator[str]:
        """Yield the lines unchanged, and collect the reports in them."""
        name, said = self.suite, list[str]()
        for line in lines:
            if start := _START.search(line):
                name, said = f"{self.suite}{IN_SUITE}{start[1]}", []
            elif _END.search(line) or _EXIT.fullmatch(line):
                name, said = self.suite, []
            elif name not in self.by_case and (found := _report_in(line)):
                said = self.by_case[name] = [found, line]
            elif said and (summary := _REPORT_SUMMARY.search(line)):
                said[0] = said[0] if "runtime error" in said[0] else summary[1].rstrip(".")
                said = []
            elif 0 < len(said) < DETAIL_LINES:
                said.append(line)
            yield line

    def fail(self, cases: list[Case]) -> list[Case]:
        """Mark each case that has a report as failed, even if its program said that it passed."""
        details = {name: "\n".join(said) for name, said in self.by_case.items()}
        unknown = details.keys() - {each.name for each in cases}
        return [
            replace(each, status="failed", detail=details[each.name])
            if each.name in details
            else each
            for each in (*cases, *(Case(name, "failed") for name in sorted(unknown)))
        ]


def _report_in(line: str) -> str:
    """Return the headline of the sanitizer's report that starts in this line, or ""."""
    found = ("Sanitizer" in line or "runtime error" in line) and _REPORT.search(line)
    return (found[1] or found[2] or f"UndefinedBehaviorSanitizer: {found[3]}") if found else ""


def _cases_of_suite(suite: str, lines: Iterator[str]) -> list[Case]:
    """Read one program's cases. A failure outside them becomes a case named after the suite."""
    said: deque[str] = deque(maxlen=DETAIL_LINES)
    ended, status = False, None

    def own_lines() -> Iterator[str]:
        nonlocal ended, status
        for line in lines:
            if last := _EXIT.fullmatch(line):
                status = int(last[1])
                return
            ended = bool(_TOTAL.search(line)) or (ended and not _START.search(line))
            said.append(line)
            yield line

    cases = [replace(each, name=f"{suite}{IN_SUITE}{each.name}") for each in cases_in(own_lines())]
    if not ended or status is None:
        trouble = "It stopped early"
    elif status and all(case.status != "failed" for case in cases):
        trouble = "It failed outside its cases"
    else:
        return cases
    detail = "\n".join([f"{trouble}{_exit_text(status or 0)}.", *said]).strip()
    return [*cases, Case(suite, "failed", detail=detail)]


def _exit_text(status: int) -> str:
    if status < 0 and -status in set(signal.Signals):
        return f" (killed by {signal.Signals(-status).name})"
    if status in _WINDOWS_STATUS:
        return f" (exit status 0x{status:X}: {_WINDOWS_STATUS[status]})"
    return f" (exit status {status})" if status else ""
