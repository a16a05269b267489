"""The steps that store a result, push it, and judge it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from noxyard.core.files import write_json
from noxyard.core.verdict import Context, Measure, Table, Verdict, read_findings
from noxyard.errors import NoxyardError
from noxyard.ort.bench import history
from noxyard.ort.bench.compare import Comparison, compare, percent
from noxyard.ort.bench.detail import BenchCase, Reader, to_csv
from noxyard.ort.bench.history import (
    ACCEPTED,
    RESULT,
    Clone,
    Outbox,
    Provenance,
    Remote,
    ResultName,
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
    from noxyard.ort.bench.reports import write_page, write_workbook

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
