"""Writes a benchmark's comparison as a self-contained HTML page and as an Excel workbook."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noxyard.core.files import write_atomically
from noxyard.core.report.files import document, render
from noxyard.ort.bench.compare import SHOWN_RUNS, Comparison, Finding, LevelChange, percent
from noxyard.ort.bench.history import StoredRun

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
        Path(__file__).with_suffix(".html"),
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
    write_atomically(path, document(title, body, Path(__file__).with_suffix(".css")))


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
