"""The closing summary, as styled lines for either console, and the commands that repeat a run."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from noxyard.core.records import FETCHED, FETCHED_FROM, REPORTS_ARTIFACT, RunRecord, StepRecord
from noxyard.core.report import wording
from noxyard.core.report.dialect import CiSystem, detect
from noxyard.core.request import Request
from noxyard.core.text import printable, shorten
from noxyard.core.verdict import Verdict

Span = tuple[str, str]
"""Text, and the name of its style in rich's terms."""

STYLES = {
    "passed": "green",
    "ran": "green",
    "skipped": "cyan",
    "failed": "bold red",
    "cancelled": "yellow",
    "blocked": "yellow",
}
_DIFF = {"same": ("{}", ""), "removed": ("[-{}-]", "red"), "added": ("{{+{}+}}", "green")}
UNDER_STEP = " " * 15
_CASES_SHOWN = 20
_FILES_SHOWN = 10


class Line(NamedTuple):
    lead: Sequence[Span] = ()
    text: Sequence[Span] = ()
    """A terminal wraps this beside `lead`. Text that people copy belongs in `lead`."""

    def __str__(self) -> str:
        lead, text = ("".join(words for words, _ in spans) for spans in self)
        return printable(lead + text.replace("\n", "\n" + " " * len(lead))).rstrip()


def labelled(label: str, text: str, style: str = "dim", *, wrap: bool = True) -> Line:
    lead = (f"  {label:<10} ", style)
    return Line([lead], [(text, "")]) if wrap else Line([lead, (text, "")])


def opening(run: RunRecord) -> Iterator[Line]:
    yield _heading(run)
    yield from _warnings(run)


def closing(
    run: RunRecord, folder: Path, here: Path | None = None, *, earlier: bool = False
) -> Iterator[Line]:
    """Yield the summary, with the failures last so that they stay on the screen.

    Paths are relative to `here`. For an `earlier` run, whose artifacts may since have been
    replaced, the run's own copies are named.
    """
    yield _heading(run)
    listed = run.steps if run.began else []
    name_width = max((len(step.name) for step in listed), default=0)
    time_width = max((len(wording.step_time(step)) for step in listed), default=0)
    for step in listed:
        yield step_row(step, name_width, time_width)
        if step.verdict and step.status != "failed":
            yield Line([(UNDER_STEP, "")], [(wording.verdict_summary(step, step.verdict), "")])
            yield from _findings(step.verdict, UNDER_STEP)
    if listed:
        yield Line()
    yield from (labelled("note", note) for note in wording.notes(run))
    yield from _warnings(run)
    if use := wording.cache_use(run):
        yield labelled("cache", use)
    for name, copy in run.artifacts.items():
        path = Path(copy) if earlier else folder.parent.parent / "artifacts" / name
        yield labelled("artifact", _short(path, here), wrap=False)
    yield from copied_inputs(run)
    yield labelled("report", _short(folder / "report.html", here), wrap=False)
    for step in wording.failures(run):
        yield from _failure(run, step, folder, here)
    yield Line()
    for line in run.error.splitlines():
        bullet = "- " if line.startswith("- ") else ""
        yield Line([(bullet, "red")], [(line.removeprefix(bullet), "red")])
    steps = wording.tally(map(wording.status, listed)) or "no step was started"
    yield Line([(wording.outcome(run), f"bold {STYLES[run.status]}"), (f": {steps}", "")])
    if run.status != "passed":
        for label, text, is_command in reproduce_instructions(run):
            yield labelled(label, text, wrap=not is_command)


def copied_inputs(run: RunRecord) -> Iterator[Line]:
    """List the user's files that were copied into the reports, and so are shared with them."""
    if isinstance(names := run.inputs.get("copied"), list) and names:
        shown, rest = ", ".join(map(str, names[:_FILES_SHOWN])), len(names) - _FILES_SHOWN
        more = f", and {rest} more that run.json lists" if rest > 0 else ""
        yield labelled("copied", f"into the reports: {shown}{more}")


def step_row(step: StepRecord, name_width: int, time_width: int) -> Line:
    status = (f"  {wording.status(step):<10} ", STYLES[step.status])
    name = (f"{step.name:<{name_width}}  ", "bold")
    time = (f"{wording.step_time(step):>{time_width}}  " if time_width else "", "")
    return Line([status, name, time], [(wording.reason(step), "dim")])


def _heading(run: RunRecord) -> Line:
    return Line([(f"{run.title}: ", "bold")], [(wording.setup(run), "")])


def _warnings(run: RunRecord) -> Iterator[Line]:
    return (labelled("warning", warning, "yellow") for warning in run.warnings)


def _findings(verdict: Verdict, margin: str) -> Iterator[Line]:
    indent = [(margin, "")]
    rows = columns([(each.name, *wording.measure_cells(each)) for each in verdict.measures])
    for measure, (name, value, limits) in zip(verdict.measures, rows, strict=True):
        style = ("green" if limits.strip() else "") if measure.holds else "bold red"
        missed = "" if measure.holds else "MISSED"
        yield Line([*indent, (name, ""), (value, style), (limits, "dim"), (missed, style)])
    if verdict.diff:
        parts = ((words, *_DIFF[kind]) for kind, words in wording.diff_parts(verdict.diff))
        yield Line(indent, [(marks.format(words), style) for words, marks, style in parts])
    if verdict.cases:
        yield Line(indent, [(f"cases: {wording.tally(each.status for each in verdict.cases)}", "")])
    failed = wording.failed_cases(verdict.cases)
    for case in failed[:_CASES_SHOWN]:
        detail = shorten(" ".join(case.detail.split()), 200)
        yield Line(indent, [(case.name, "red"), (detail and f": {detail}", "")])
    if len(failed) > _CASES_SHOWN:
        yield Line(indent, [(f"and {len(failed) - _CASES_SHOWN:,} more, in the report", "dim")])
    if verdict.table:
        for index, row in enumerate(columns([verdict.table.columns, *verdict.table.rows])):
            yield Line([*indent, ("".join(row), "" if index else "bold")])


def columns(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return the rows with each cell padded to its column's width."""
    widths: dict[int, int] = {}
    for row in rows:
        for index, cell in enumerate(row):
            widths[index] = max(widths.get(index, 0), len(cell) + 2)
    return [[cell.ljust(widths[index]) for index, cell in enumerate(row)] for row in rows]


def _failure(run: RunRecord, step: StepRecord, folder: Path, here: Path | None) -> Iterator[Line]:
    yield Line()
    yield Line([(f"{step.name} failed: ", "bold red")], [(step.problem, "")])
    if step.verdict:
        if step.verdict.summary not in step.problem:
            yield Line([("  ", "")], [(step.verdict.summary, "")])
        yield from _findings(step.verdict, "  ")
    tail = wording.log_tail(step, folder, 20)
    first_error = printable(step.first_error).strip()
    if first_error and first_error not in tail:
        yield from _quoted("The first error in its log:", first_error)
    if tail and tail.strip() != step.problem.strip():
        yield from _quoted(f"{step.exit_status} The end of its log:".lstrip(), tail)
    elif step.exit_status:
        yield Line([(f"  {step.exit_status}", "dim")])
    yield from (labelled("hint", hint, "yellow") for hint in step.hints)
    if step.declared:
        yield labelled("declared", step.declared, wrap=False)
    if step.command:
        yield labelled("command", step.command, wrap=False)
    if path := wording.log_path(step, folder):
        yield labelled("log", _short(path, here), wrap=False)
    if shell := shell_command(run, step):
        yield labelled("shell", shell, wrap=False)


def _short(path: Path, here: Path | None) -> str:
    return str(path.relative_to(here) if here and path.is_relative_to(here) else path)


def _quoted(title: str, text: str) -> Iterator[Line]:
    yield Line([(f"  {title}", "dim")])
    for line in text.split("\n"):
        yield Line([("  | ", "dim"), (shorten(line, 1000), "")])


# The commands that repeat a failed run on a developer's machine.


class Instruction(NamedTuple):
    label: str
    text: str
    is_command: bool = True


def reproduce_instructions(run: RunRecord) -> list[Instruction]:
    if not run.reproduce:
        return []
    if (system := detect()) is None or run.request is None:
        return [Instruction("reproduce", command_line(run.reproduce))]
    return list(_from_ci(run, _portable_command(run.request), system))


def shell_command(run: RunRecord, step: StepRecord) -> str:
    """Return the call that opens a shell where `step` ran, or "" if it is not a command."""
    if step.kind != "command" or run.request is None:
        return ""
    return command_line(_portable_command(run.request).replace(shell=step.name).argv())


def command_line(argv: Sequence[str]) -> str:
    """Return `argv`, ready to paste into this platform's shell."""
    if os.name != "nt":
        return shlex.join(argv)
    # list2cmdline leaves the brackets of `llama2(fp32)` bare, which PowerShell would evaluate.
    quoted = (subprocess.list2cmdline([word]) for word in argv)
    return " ".join(f'"{w}"' if re.fullmatch(r'[^"]*[()&|<>^;,][^"]*', w) else w for w in quoted)


def _from_ci(run: RunRecord, request: Request, system: CiSystem) -> Iterator[Instruction]:
    if commit := wording.commit(run) or os.environ.get(system.commit_variable):
        yield Instruction("commit", commit, is_command=False)
    yield from (Instruction("fetch", command_line(argv)) for argv in _downloads(system))
    yield Instruction("reproduce", command_line(request.argv()))
    if run.profile == "full" and run.laptop_leaves_out:
        # The job's settings name its own models and devices, and would outrank the profile.
        small = request.replace(profile="lite", runner=None, set=())
        yield Instruction("laptop", command_line(small.argv()))
        also = " It also drops the job's --set options." if request.set else ""
        yield Instruction("leaves out", f"{run.laptop_leaves_out.rstrip('.')}.{also}", False)
    if run.inputs.get("settings") is not None:
        if name := os.environ.get(REPORTS_ARTIFACT):
            yield Instruction("reports", command_line(system.download_command(name, name, "")))
        # Unlike the command above, this one has the job's settings file and input files too.
        in_full = request.for_session("reproduce", name or "REPORTS.zip")
        yield Instruction("in full", command_line(in_full.argv()))


def describe_ci_job() -> dict[str, Any]:
    """Return the CI job's commit, and the commands that download the artifacts it was given."""
    if (system := detect()) is None:
        return {}
    return {"commit": os.environ.get(system.commit_variable, ""), "fetch": _downloads(system)}


def _downloads(system: CiSystem) -> list[list[str]]:
    run_id = os.environ.get(FETCHED_FROM, "").strip().lstrip("0")
    pairs = (e.strip().partition("=") for e in os.environ.get(FETCHED, "").split(";"))
    return [system.download_command(name, folder, run_id) for name, _, folder in pairs if folder]


def _portable_command(request: Request) -> Request:
    """Return the run's command. In CI, drop the folders that mean nothing on another machine."""
    return request.replace(workdir=None, cache_dir=None) if detect() else request
