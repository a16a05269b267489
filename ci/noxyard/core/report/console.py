"""Chooses how things are shown: with rich in a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from noxyard.core.records import Listener, RunRecord, StepRecord
from noxyard.core.report import summary, wording
from noxyard.core.report.dialect import Dialect, detect, place_of
from noxyard.core.report.streams import Stream, still_masking
from noxyard.core.report.summary import Line
from noxyard.core.text import TAIL_BYTES, printable, shorten
from noxyard.core.verdict import Unit

_HOLD_BYTES = 256 << 10
_HOLD_SECONDS = 5.0
_PROGRESS_SECONDS = 15.0
_ANNOTATIONS = 10  # GitHub shows no more of one kind for a job step.


def open_console() -> Listener:
    """Return a console for one run."""
    if terminal := _terminal():
        from noxyard.core.report.live import LiveConsole

        return LiveConsole(terminal, is_verbose())
    return PlainConsole(plain_output(), is_verbose())


def is_verbose() -> bool:
    """Return whether the user asked to see commands. `nox -v` sets a log level below DEBUG."""
    return logging.getLogger().isEnabledFor(logging.DEBUG - 1)


def show(lines: Iterable[Line]) -> None:
    """Print a tool's output, in colour on a terminal."""
    if terminal := _terminal():
        from noxyard.core.report.live import print_lines, rich_console

        print_lines(rich_console(terminal), lines)
    else:
        plain_output().say("\n".join(map(str, lines)))


@contextlib.contextmanager
def progress_line(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows what a tool is doing now, on one line that is redrawn.

    Without a terminal, it prints a new line at most every 15 seconds.
    """
    if terminal := _terminal():
        from rich.text import Text

        from noxyard.core.report.live import rich_console

        status = rich_console(terminal).status(Text(title), spinner="line")
        with still_masking(status):
            yield lambda text: status.update(Text(printable(f"{title}: {text}"), no_wrap=True))
        return
    due = 0.0

    def print_if_due(text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_SECONDS
            plain_output().say(printable(f"{title}: {text}"))

    yield print_if_due


def plain_output() -> Dialect:
    """Return standard output, where no text can act as a command to a CI system."""
    return detect() or Dialect(Stream(sys.stdout))


def _terminal() -> Stream | None:
    stream = Stream(sys.stdout)
    capable = stream.is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
    return stream if capable and detect() is None else None


class PlainConsole(Listener):
    """Shows a run as plain lines, for files, pipes and CI logs.

    One step prints at a time, under a heading with its name. What the others write meanwhile
    is held for a few seconds, so that it comes in blocks.
    """

    def __init__(self, dialect: Dialect, show_commands: bool = False) -> None:
        self._dialect = dialect
        self._show_commands = show_commands
        self._opening: list[Line] = []
        """The heading waits for a first event, or the summary would repeat it at once."""
        self._printing: str | None = None
        self._headings: dict[str, str] = {}
        self._held: dict[str, bytearray] = {}
        self._last_output: dict[str, float] = {}
        self._total = 0
        self._finished: set[str] = set()
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def secret(self, value: str) -> None:
        with self._lock:
            self._dialect.mask(value)

    def run_started(self, run: RunRecord, steps: Sequence[str]) -> None:
        self._total = len(steps)
        self._opening = list(summary.opening(run))

    def step_waiting(self, name: str, what: str) -> None:
        self._say([f"{name} is waiting: another run is using {what}"])

    def step_started(self, name: str, reason: str, command: str) -> None:
        with self._lock:
            self._headings[name] = f"{name}: {reason}"
            self._last_output[name] = time.monotonic()
            echo = f"$ {printable(command)}\n" if command and self._show_commands else ""
            self._hold(name, echo.encode())

    def step_output(self, name: str, chunk: bytes) -> None:
        with self._lock:
            self._last_output[name] = time.monotonic()
            if name == self._printing:
                self._dialect.relay(chunk)
            else:
                self._hold(name, chunk)

    def step_progress(self, name: str, done: int, total: int | None, unit: Unit) -> None:
        """Print the progress, but only of a step that has been silent for a while."""
        if time.monotonic() - self._last_output.get(name, 0) >= _PROGRESS_SECONDS:
            self.step_output(name, f"... {wording.amount(done, total, unit)}\n".encode())

    def step_finished(self, step: StepRecord) -> None:
        with self._lock:
            self._finished.add(step.name)
            if step.status in ("skipped", "blocked") and step.name not in self._last_output:
                return  # The summary has them, and nothing happened that needs a line now.
            if self._held.get(step.name):
                self._switch_to(step.name)
            self._held.pop(step.name, None)
            how = f"{wording.status(step)} {'in' if step.status == 'ran' else 'after'}"
            count = f"[{len(self._finished)}/{self._total}]"
            self._say([f"{count} {step.name} {how} {wording.duration(step.seconds)}"])
            if self._held:
                self._switch_to(next(iter(self._held)))

    def warning(self, text: str) -> None:
        self._say([f"warning: {text}"])

    def run_finished(self, run: RunRecord, folder: Path) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._release()
            self._end_group()
            gap, self._opening = [] if self._opening else [""], []
            if self._dialect.in_ci:
                self._annotate(run, folder)
                self._dialect.publish(run.title, folder)
            self._say([*gap, *summary.closing(run, folder)])

    def _say(self, lines: Iterable[object]) -> None:
        with self._lock:
            self._end_group()
            self._open()
            self._dialect.say("\n".join(map(str, lines)))

    def _open(self) -> None:
        if self._opening:
            self._dialect.say("\n".join(map(str, self._opening)))
            self._opening = []

    def _hold(self, name: str, chunk: bytes) -> None:
        held = self._held.setdefault(name, bytearray())
        held += chunk
        if self._printing is None or len(held) > _HOLD_BYTES:
            self._switch_to(name)
        elif self._timer is None:
            self._timer = threading.Timer(_HOLD_SECONDS, self._release)
            self._timer.daemon = True
            self._timer.start()

    def _release(self) -> None:
        with self._lock:
            self._timer = None
            for name in list(self._held):
                self._switch_to(name)

    def _switch_to(self, name: str) -> None:
        self._end_group()
        self._open()
        self._printing = name
        self._dialect.begin_group(self._headings.pop(name, f"{name}, continued"))
        self._dialect.relay(bytes(self._held.pop(name)))

    def _end_group(self) -> None:
        if self._printing is not None:
            self._dialect.end_group()
            self._printing = None

    def _annotate(self, run: RunRecord, folder: Path) -> None:
        checkout = Path(run.origin.get("path") or Path.cwd())
        errors = [(run.title, run.error, "")] if run.error else []
        for step in wording.failures(run):
            findings = wording.numbers(step.verdict) if step.verdict else []
            parts = (step.problem, *findings, step.first_error, *step.hints)
            clues = f"{step.first_error}\n{step.error}\n{wording.log_tail(step, folder, 60)}"
            errors.append((f"{run.title}: {step.name}", "\n".join(filter(None, parts)), clues))
        for step in run.steps:
            for case in wording.failed_cases(step.verdict.cases if step.verdict else ()):
                errors.append((f"{run.title}: {case.name}", case.detail or "failed", case.detail))
        for title, text, clues in errors[:_ANNOTATIONS]:
            place = place_of(printable(clues[: TAIL_BYTES * 2]), checkout)
            self._dialect.annotate("error", title, shorten(text, 4000), place)
        for warning in run.warnings[:_ANNOTATIONS]:
            self._dialect.annotate("warning", run.title, shorten(warning, 4000))
