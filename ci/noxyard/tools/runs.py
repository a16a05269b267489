"""The `runs` session: recent runs, and one run's summary, logs or report."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

from noxyard.core.files import MIB
from noxyard.core.records import RunRecord
from noxyard.core.report import console, summary, wording
from noxyard.core.report.summary import Line
from noxyard.core.request import Request
from noxyard.core.run import Invocation, tool, workdir_of
from noxyard.core.settings import Runs
from noxyard.core.text import printable, shorten
from noxyard.errors import NoxyardError, did_you_mean

_LISTED = 30

Found = dict[Path, RunRecord]


@tool(Runs)
def runs(call: Invocation) -> None:
    """List recent runs, or show one's summary, logs or report."""
    cfg = call.settings(Runs)
    found, unreadable = _read(call.inputs.workdir / "runs")
    if not (cfg.show or cfg.step or cfg.open):
        console.show(_listing(found, unreadable, call.request))
        return
    for name, error in sorted(unreadable.items())[-_LISTED:]:
        if name != cfg.show:  # Standard output may be a log that the user pipes on.
            print(f"warning: {printable(error.message)} It is passed over.", file=sys.stderr)
    folder = _choose(found, unreadable, cfg.show, call.request)
    if _unfinished(found[folder], folder):
        raise NoxyardError(
            f"Run {folder.name} is still going, or it was killed.",
            f"What it has written is in {folder / 'logs'}.",
        )
    if cfg.step:
        _print_logs(found[folder], folder, cfg.step)
    elif not cfg.open:
        console.show(summary.closing(found[folder], folder, earlier=True))
    if cfg.open:
        _open(folder / "report.html")


def _read(root: Path) -> tuple[Found, dict[str, NoxyardError]]:
    """Return the runs, oldest first, and the error of each record that cannot be read."""
    found, unreadable = {}, {}
    for record in root.glob("*/run.json"):
        try:
            found[record.parent] = RunRecord.read(record)
        except NoxyardError as error:
            unreadable[record.parent.name] = error
    return dict(sorted(found.items(), key=lambda each: (each[1].started, each[0]))), unreadable


def _unfinished(run: RunRecord, folder: Path) -> bool:
    """Whether the run is still going or was killed, and so has only its first record."""
    return run.status == "cancelled" and not (folder / "report.html").exists()


def _listing(found: Found, unreadable: dict[str, NoxyardError], request: Request) -> Iterator[Line]:
    if not found and not unreadable:
        yield Line(text=[(f"There are no runs in {workdir_of(request)} yet.", "")])
    recent = list(found.items())[-_LISTED:]
    rows = [("run", "status", "profile", "started", "took")]
    for folder, run in recent:
        ended = not _unfinished(run, folder)
        status, took = (run.status, wording.duration(run.seconds)) if ended else ("unfinished", "")
        rows.append((folder.name, status, run.profile or "", _local_time(run.started), took))
    head, *body = summary.columns(rows)
    if len(found) > _LISTED:
        yield Line([(f"The newest {_LISTED} of {len(found)} runs:", "dim")])
    if body:
        yield Line([("".join(head), "bold")])
    for (_, run), (name, status, *rest) in zip(recent, body, strict=True):
        failed = ", ".join(step.name for step in wording.failures(run))
        stopped = run.error.partition("\n")[0].rstrip(":") if run.status == "failed" else ""
        stopped = stopped or ("partial run" if run.partial else "")
        cells = [(name, ""), (status, summary.STYLES[run.status]), ("".join(rest), "")]
        yield Line(cells, [(f"at {failed}" if failed else shorten(stopped, 60), "dim")])
    for _, error in sorted(unreadable.items())[-_LISTED:]:
        yield Line(text=[(error.message, "yellow")])
    if found:
        yield Line()
        yield summary.labelled("summary", _command(request, "RUN_OR_SESSION"))
        yield summary.labelled("log", "add --set runs.step=STEP")
        yield summary.labelled("report", "add --set runs.open=true")


def _command(request: Request, argument: str | None = None) -> str:
    return summary.command_line(request.for_session("runs", argument).argv())


def _local_time(started: str) -> str:
    try:
        return f"{datetime.fromisoformat(started.replace('Z', '+00:00')).astimezone():%b %d %H:%M}"
    except ValueError:
        return started


def _choose(
    found: Found, unreadable: dict[str, NoxyardError], wanted: str, request: Request
) -> Path:
    """Find a run by its id, by its session's name (the newest), or by the start of its id."""
    if wanted in unreadable:
        raise unreadable[wanted]
    if not found:
        raise NoxyardError(
            "There are no runs here that can be read." if unreadable else "There are no runs here.",
            "Run a session, or pass --workdir.",
        )
    named = [at for at, run in found.items() if wanted in ("", at.name, run.session, run.title)]
    if named:
        return named[-1]
    begun = [folder for folder in found if folder.name.startswith(wanted)]
    if len(begun) == 1:
        return begun[0]
    if begun:
        newest = ", ".join(folder.name for folder in begun[-3:])
        raise NoxyardError(
            f"{len(begun)} runs start with {wanted}.", f"Name one, such as {newest}."
        )
    known = [name for folder, run in found.items() for name in (folder.name, run.session)]
    nearest = did_you_mean(wanted, known)
    raise NoxyardError(f"There is no run {wanted}.", nearest or f"{_command(request)} lists them.")


def _print_logs(run: RunRecord, folder: Path, pattern: str) -> None:
    names = [step.name for step in run.steps]
    steps = [step for step in run.steps if fnmatchcase(step.name, pattern)]
    if not steps:
        nearest = did_you_mean(pattern, names) or f"Its steps: {', '.join(names) or 'none'}."
        raise NoxyardError(f"Run {folder.name} has no step {pattern}.", nearest)
    logs = {step.name: path for step in steps if (path := wording.log_path(step, folder))}
    if not logs:
        why = "; ".join(f"{step.name}: {wording.status(step)}" for step in steps[:3])
        raise NoxyardError(
            f"Run {folder.name} has no log of {pattern} ({why}).",
            "Choose an earlier run with runs.show, or run the session again with --force.",
        )
    output = console.plain_output()
    for name, path in logs.items():
        if len(steps) > 1:
            output.begin_group(name)
        try:
            with path.open("rb") as file:
                while chunk := file.read(MIB):
                    output.relay(chunk)
        except OSError as error:
            raise NoxyardError(
                f"Cannot read {path}: {error.strerror}.", "Run the session again."
            ) from None
        if len(steps) > 1:
            output.end_group()


def _open(page: Path) -> None:
    import webbrowser

    if not page.is_file():
        raise NoxyardError(f"{page} is missing.", "Run the session again.")
    if not webbrowser.open(page.as_uri()):
        raise NoxyardError("No browser could be started.", f"Open {page} yourself, or set BROWSER.")
    console.show([summary.labelled("opened", str(page), wrap=False)])
