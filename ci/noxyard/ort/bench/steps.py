"""The steps that store a result, push it, judge it, and write its reports."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from noxyard.core.files import write_atomically, write_json
from noxyard.core.report.files import document, render
from noxyard.core.verdict import Context, Measure, Table, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ort.bench import history
from noxyard.ort.bench.compare import SHOWN_RUNS, Comparison, Finding, LevelChange, compare, percent
from noxyard.ort.bench.detail import BenchCase, Reader, to_csv
from noxyard.ort.bench.history import (
    ACCEPTED,
    RESULT,
    Clone,
    Outbox,
    Provenance,
    Remote,
    ResultName,
    StoredRun,
    copy_entries,
    describe_load,
    describe_run,
)
from noxyard.ort.bench.measuring import (
    DETAIL_FILE,
    LOAD_FILE,
    NO_ROWS,
    VERSIONS_FILE,
    TeamReports,
    compare_team_reports,
)

_ROWS_SHOWN = 40


@dataclass(frozen=True)
class ResultStore:
    """Where the history is. `folder` and `token` are references until the step runs."""

    folder: Any
    remote: Remote | None = None
    token: Any = None
    read_only: bool = False
    """Whether this is a replay, whose result is judged against the history but not stored."""


def store(
    ctx: Context,
    folder: Path | None,
    outputs: Sequence[Path],
    origin: Provenance,
    busy_above: float,
) -> Verdict:
    """Merge the measuring steps' rows into one result, and add it to the history, if any."""
    tables = [out / DETAIL_FILE for out in outputs if (out / DETAIL_FILE).is_file()]
    rows = [row.by_name() for table in tables for row in Reader().rows(table)]
    if not rows:
        return NO_ROWS
    versions = {row["engine"]: row["version"] for row in rows if row.get("version")}
    described = describe_run(origin, [out / VERSIONS_FILE for out in outputs], versions)
    described |= describe_load([out / LOAD_FILE for out in outputs], busy_above)
    if described["busy"]:
        ctx.warn(f"This run is marked busy, and joins no baseline: {described['busy']}.")
    files = (json.dumps(described, indent=2) + "\n", to_csv(rows).encode())
    name = ResultName.at(datetime.fromisoformat(origin.time))
    if folder:
        name = history.add(folder, name, *files)
    history.add(ctx.out, name, *files)
    return Verdict(True, f"{len(rows)} rows in {(folder or ctx.out) / name.file('.csv')}")


def push(ctx: Context, where: ResultStore, reports: TeamReports | None, retry: str) -> Verdict:
    """Push the results of this run, and of earlier runs, that are not in the repository yet."""
    assert where.remote is not None
    outbox = Outbox(where.folder, where.remote)
    waiting = sorted(reports.waiting.glob(f"{RESULT}*.csv")) if reports else []
    if not outbox.entries and not waiting:
        return Verdict(True, "Everything has been pushed already.")

    def change() -> None:
        if reports and waiting:
            compare_team_reports(ctx, reports, waiting, clone.root, clone.history)
        copy_entries(outbox.entries, clone.history)

    newest = max((name.minute for name in outbox.entries), default="")
    try:
        clone = Clone(where.remote, ctx.tmp / "clone", where.token)
        pushed = clone.publish(ctx, f"Add benchmark results {newest}".rstrip(), change)
    except NoxyardError as error:
        kept = f"The results are kept in {where.folder}; push them alone with: {retry}"
        raise NoxyardError(error.message, f"{error.remedy} {kept}".lstrip()) from None
    outbox.mark_pushed()
    for report in waiting:
        report.unlink(missing_ok=True)
    return Verdict(True, f"{'Pushed to' if pushed else 'Already in'} {where.remote.url}")


def accept(ctx: Context, where: ResultStore, floor: float, patterns: Sequence[str]) -> Verdict:
    """Accept the new level of each changed case of the newest run that fits a pattern."""
    comparison = _compare(ctx, where, floor, None)
    if comparison.run.busy:
        raise NoxyardError(
            f"Run {comparison.run.name} cannot be a new level: {comparison.run.busy}.",
            "Run the benchmark again on an idle machine, and accept that run.",
        )
    changed = {each.case: each.since for each in comparison.findings if each.since}
    levels: dict[BenchCase, ResultName] = {}
    for pattern in patterns:
        fitting = {
            case: since
            for case, since in changed.items()
            if fnmatchcase(f"{comparison.labels[case]} ".lower(), f"{pattern} *".lower())
        }
        if not fitting:
            labels = ", ".join(comparison.labels[case] for case in list(changed)[:10])
            raise NoxyardError(
                f"No changed case of run {comparison.run.name} fits {pattern!r}.",
                f"These changed: {labels}." if changed else "Nothing changed; unset bench.accept.",
            )
        levels |= fitting
    wanted = ResultName(comparison.run.name.minute, prefix=ACCEPTED)
    name = history.add(where.folder, wanted, history.acceptance(levels.items()))
    return Verdict(True, f"{len(levels)} new levels in {where.folder / name.file('.json')}")


def report(ctx: Context, where: ResultStore, floor: float, stored: Path | None) -> None:
    """Judge the run in the folder `stored`, or else the newest, and write the three reports."""
    comparison = _compare(ctx, where, floor, stored)
    write_json(ctx.out / "comparison.json", comparison.to_json())
    write_workbook(ctx.out / "comparison.xlsx", comparison)
    write_page(ctx.out / "comparison.html", comparison)
    ctx.log(comparison.summary)


def _compare(ctx: Context, where: ResultStore, floor: float, stored: Path | None) -> Comparison:
    own = history.entries(stored) if stored else {}
    folder, judged = where.folder, next(iter(own), None)
    if where.remote:
        # The outbox is read first, so that an entry pushed meanwhile is in it or in the clone.
        unpushed = Outbox(folder, where.remote).entries
        folder = Clone(where.remote, ctx.tmp / "repository", where.token).history
        copy_entries(unpushed, folder)
    elif where.read_only and own:
        copy_entries(history.entries(where.folder), folder := ctx.tmp / "history")
    if judged and folder != where.folder:
        judged = copy_entries(own, folder)[judged]
    for misnamed in history.misnamed_files(folder):
        ctx.warn(f"{misnamed.name} is not read: a result is named {RESULT}YYYY-MM-DD-HH-MM.csv.")
    try:
        found = history.read(history.entries(folder))
    except NoxyardError as error:
        if not where.remote:
            raise
        shown = f"{where.remote.url}: {where.remote.folder}"
        raise NoxyardError(error.message.replace(str(folder), shown), error.remedy) from None
    if not found.runs:
        raise NoxyardError(
            f"There is no {RESULT}*.csv in {where.remote.url if where.remote else folder}.",
            "Run migraphx_bench first, or set bench.results to a folder of results.",
        )
    return compare(found, judged, floor)


def verdicts(file: Path, fail_on: Sequence[str]) -> Verdict:
    """List the changed cases, worst first. Fail if any has one of the verdicts `fail_on`."""
    found = read_findings(file, "summary", "counts", "cases")
    shown = {"regressed", "missing", "improved", *fail_on}
    rows = [
        (
            case["label"],
            case["verdict"],
            percent(case["ratio"]),
            *(f"{case[key]:.2f}" if case[key] else "" for key in ("latency_ms", "baseline_ms")),
            case["since"] or "",
        )
        for case in found["cases"]
        if case["verdict"] in shown
    ]
    if len(rows) > _ROWS_SHOWN:
        rows[_ROWS_SHOWN:] = [
            (f"{len(rows) - _ROWS_SHOWN} more, in the report", "", "", "", "", "")
        ]
    measures = tuple(Measure(name, found["counts"][name], at_most=0) for name in fail_on)
    summary = f"{found['summary']}."
    if "regressed" in fail_on and found["counts"]["regressed"]:
        summary += (
            " That load does not explain the slowdown. Run the benchmark again on an idle machine."
            if found.get("busy")
            else " To accept it, run bench_report with --set 'bench.accept=*' added."
        )
    columns = ("case", "verdict", "change", "now (ms)", "baseline (ms)", "since")
    table = Table(columns, tuple(rows)) if rows else None
    return Verdict(all(each.holds for each in measures), summary, measures, table=table)


# The comparison as a self-contained HTML page.

_PAGE = Path(__file__).with_name("comparison.html")
_TONES = {"regressed": "bad", "improved": "good", "missing": "warn", "inconclusive": "warn"}


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    title: str
    off_scale: bool


class Chart:
    """The coordinates of one case's runs, band and changes of level in its chart."""

    left, right, top, bottom = 46, 332, 8, 104  # The plot's edges, in the chart's own units.

    def __init__(self, finding: Finding, runs: list[StoredRun]) -> None:
        points = [
            (index, run.latencies[finding.case])
            for index, run in enumerate(runs)
            if finding.case in run.latencies
        ]
        self._steps = len(runs) - 1
        values = sorted(value for _, value in points)
        # One wild run would flatten the rest, so the two ends may fall off the scale.
        seen = [
            *(values[1:-1] if len(values) > 4 else values),
            points[-1][1],
            *(finding.band or ()),
        ]
        margin = max(0.12 * (max(seen) - min(seen)), 0.01 * max(seen))
        seen += [
            value for value in values if min(seen) - 5 * margin < value < max(seen) + 5 * margin
        ]
        self._low, self._high = min(seen) - margin, max(seen) + margin

        self.dots = [
            Dot(
                self.x(index),
                self.y(value),
                f"{runs[index].name}: {value:.2f} ms",
                not self._low <= value <= self._high,
            )
            for index, value in points
        ]
        self.line = " ".join(f"{dot.x:g},{dot.y:g}" for dot in self.dots)
        names = [run.name for run in runs]
        self.changes: list[tuple[float, LevelChange]] = [
            (self.x(bisect_left(names, change.run)), change)
            for change in finding.changes
            if change.run >= names[0]
        ]
        self.ticks = [(self.y(value), _short(value)) for value in {min(seen), max(seen)}]
        if finding.baseline and all(abs(self.y(finding.baseline) - y) > 11 for y, _ in self.ticks):
            self.ticks.append((self.y(finding.baseline), _short(finding.baseline)))

    def x(self, index: int) -> float:
        share = index / self._steps if self._steps else 1
        return round(self.left + (self.right - self.left) * share, 1)

    def y(self, value: float) -> float:
        share = min(1.0, max(0.0, (value - self._low) / (self._high - self._low)))
        return round(self.bottom - (self.bottom - self.top) * share, 1)


def _short(milliseconds: float) -> str:
    return f"{milliseconds:.{2 if milliseconds < 100 else 1 if milliseconds < 1000 else 0}f}"


def write_page(path: Path, comparison: Comparison) -> None:
    runs = comparison.runs[-SHOWN_RUNS:]
    runtimes, rows = comparison.side_by_side()
    body = render(
        _PAGE,
        comparison=comparison,
        facts=_facts(comparison.run),
        runs=runs,
        runtimes=runtimes,
        rows=rows,
        anchors={finding.case: f"case-{n}" for n, finding in enumerate(comparison.findings)},
        chart=lambda finding: Chart(finding, runs),
        percent=percent,
        tone=lambda verdict: _TONES.get(verdict, "muted"),
    )
    title = f"Benchmark {comparison.run.name}"
    write_atomically(path, document(title, body, _PAGE.with_suffix(".css")))


def _facts(run: StoredRun) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, dict):
            return "; ".join(f"{key}: {text(each)}" for key, each in value.items() if each)
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    keys = ("host", "hardware", "versions", "image", "commit", "script_commit", "busy")
    return {key.replace("_", " "): text(run.note[key]) for key in keys if run.note.get(key)}


# The comparison as an Excel workbook.

_MILLISECONDS = "0.00"
_COLOURS = {
    "regressed": ("#9C0006", "#FFC7CE"),
    "improved": ("#006100", "#C6EFCE"),
    "missing": ("#7F4F00", "#FFEB9C"),
    "inconclusive": ("#444444", "#E7E6E6"),
    "new": ("#1F4E78", "#DDEBF7"),
}
# The columns after the case's name: each one's key in comparison.json, and its number format.
_FIELDS = {
    "verdict": "",
    "ratio": "0.000",
    "latency_ms": _MILLISECONDS,
    "baseline_ms": _MILLISECONDS,
    "band_low_ms": _MILLISECONDS,
    "band_high_ms": _MILLISECONDS,
    "noise": "0.0%",
    "baseline_runs": "",
    "reason": "",
}


def write_workbook(path: Path, comparison: Comparison) -> None:
    """Write three sheets: the verdicts, the providers side by side, and the newest runs."""
    import xlsxwriter

    labels, findings = comparison.labels, comparison.findings
    with xlsxwriter.Workbook(path, {"in_memory": True}) as book:
        fields = {**_FIELDS, **dict.fromkeys(findings[0].case._fields, "")}
        rows: list[list[object]] = [
            [labels[finding.case], *map(finding.to_json().get, fields)] for finding in findings
        ]
        sheet = _sheet(book, "Comparison", {"case": "", **fields}, rows)
        marks = {
            verdict: book.add_format({"font_color": ink, "bg_color": paper, "bold": True})
            for verdict, (ink, paper) in _COLOURS.items()
        }
        for row, finding in enumerate(findings, 1):
            sheet.write_string(row, 1, finding.verdict, marks.get(finding.verdict))

        runtimes, table = comparison.side_by_side()
        columns = dict.fromkeys(("model_name", "batch_size", "sequence_length", "precision"), "")
        rows = []
        for cells in table:
            case = next(finding.case for finding in cells if finding)
            latencies = [finding and finding.latency for finding in cells]
            rows.append([*(getattr(case, name) for name in columns), *latencies])
        columns |= {f"{runtime} (ms)": _MILLISECONDS for runtime in runtimes}
        _sheet(book, "Providers", columns, rows)

        runs = comparison.runs[: -SHOWN_RUNS - 1 : -1]
        columns = {"case (ms, newest run first)": ""}
        columns |= {str(run.name): _MILLISECONDS for run in runs}
        rows = [
            [labels[finding.case], *(run.latencies.get(finding.case) for run in runs)]
            for finding in findings
        ]
        _sheet(book, "History", columns, rows)


def _sheet(book: Any, name: str, columns: dict[str, str], rows: Sequence[Sequence[object]]) -> Any:
    """Add a sheet with a frozen header. `columns` maps each heading to its number format."""
    sheet = book.add_worksheet(name)
    for column, (title, pattern) in enumerate(columns.items()):
        text = any(isinstance(cells[column], str) for cells in rows)
        # The indent keeps a heading clear of the filter's button.
        place = {"align": "left"} if text else {"align": "right", "indent": 2}
        style = book.add_format({**place, "num_format": pattern or "General"})
        heading = book.add_format({**place, "bold": True, "bottom": 1, "bg_color": "#F2F2F2"})
        sheet.write_string(0, column, title, heading)
        width = len(title) + 3
        for row, cells in enumerate(rows, 1):
            value = cells[column]
            if isinstance(value, str):
                _write_text(sheet, row, column, value)
                width = max(width, len(value))
            elif isinstance(value, bool):
                sheet.write_boolean(row, column, value, style)
            elif value is not None:
                sheet.write_number(row, column, value, style)
        sheet.set_column(column, column, min(width, 60) + 2)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(rows), len(columns) - 1)
    return sheet


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    """Write plain text: `write` would make formulas, and `write_string` reads `<r>` as XML."""
    if text.startswith("<r>"):
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)
