"""Shows a run's steps live in a terminal, and then replaces them with the summary."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from rich.console import Console, Group, RenderableType
from rich.text import Text

from noxyard.core.records import Listener, RunRecord, StepRecord
from noxyard.core.report import summary, wording
from noxyard.core.report.streams import Stream, TextStream, still_masking
from noxyard.core.report.summary import Line
from noxyard.core.text import last_lines, printable
from noxyard.core.verdict import Unit

_TAIL_BYTES = 8 << 10
_TAIL_LINES = 8
_RATE_WINDOW_S = 60
_BAR_WIDTH = 20
_TIME_WIDTH = len("59m 59s")


@dataclass
class Running:
    reason: str
    waiting: bool = False
    since: float = field(default_factory=time.monotonic)
    tail: bytes = b""
    progress: tuple[int, int | None, Unit] | None = None
    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_RATE_WINDOW_S))

    def advance(self, done: int, total: int | None, unit: Unit, now: float) -> None:
        if self.progress and (done < self.progress[0] or unit != self.progress[2]):
            self.samples.clear()  # Another file or phase has begun.
        if not self.samples or now - self.samples[-1][0] >= 1:
            self.samples.append((now, done))
        self.progress = (done, total, unit)

    def seconds_left(self, now: float) -> float | None:
        """Estimate from the recent pace only, since a build slows down after what is cached."""
        if not self.progress or not self.progress[1]:
            return None
        (then, before), done, total = self.samples[0], self.progress[0], self.progress[1]
        if now - then < 2 or not before < done < total:
            return None
        return (total - done) * (now - then) / (done - before)


class LiveConsole(Listener):
    """Keeps the run's state, and draws it a few times a second however fast events arrive."""

    def __init__(self, stream: Stream, show_commands: bool = False) -> None:
        self._console = rich_console(stream)
        self._show_commands = show_commands
        self._live: ExitStack | None = None
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._since = time.monotonic()
        self._remarks: list[Line] = []
        self._names: Sequence[str] = ()
        self._running: dict[str, Running] = {}
        self._finished: list[StepRecord] = []

    def run_started(self, run: RunRecord, steps: Sequence[str]) -> None:
        self._names, self._remarks = steps, list(summary.opening(run))

    def step_waiting(self, name: str, what: str) -> None:
        self._begin(name, Running(f"another run is using {what}", waiting=True))

    def step_started(self, name: str, reason: str, command: str) -> None:
        if command and self._show_commands:  # It stays on the screen, above the live display.
            print_lines(self._console, [Line([(f"{name}: ", "bold"), (f"$ {command}", "")])])
        self._begin(name, Running(reason))

    def step_output(self, name: str, chunk: bytes) -> None:
        if step := self._running.get(name):
            step.tail = (step.tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def step_progress(self, name: str, done: int, total: int | None, unit: Unit) -> None:
        with self._lock:
            if step := self._running.get(name):
                step.advance(done, total, unit, time.monotonic())

    def step_finished(self, step: StepRecord) -> None:
        with self._lock:
            self._running.pop(step.name, None)
            self._finished = [*(s for s in self._finished if s.name != step.name), step]

    def warning(self, text: str) -> None:
        with self._lock:
            self._remarks.append(summary.labelled("warning", text, "yellow"))

    def run_finished(self, run: RunRecord, folder: Path) -> None:
        if self._live:
            self._live.close()
            atexit.unregister(self._live.close)
        # nox has moved to the noxfile's folder. The shell's variable says where the user is.
        here = Path(os.environ.get("PWD", ""))
        at_home = here.is_absolute() and here == Path.cwd()
        print_lines(self._console, summary.closing(run, folder, here if at_home else None))

    def _begin(self, name: str, step: Running) -> None:
        with self._lock:
            self._running[name] = step
        with self._starting:  # No step may begin to print until the display has its mask.
            if self._live is None:  # A run that skips every step has nothing to animate.
                self._live = self._start_display()

    def _start_display(self) -> ExitStack:
        from rich.live import Live

        display = Live(
            console=self._console,
            get_renderable=self._frame,
            refresh_per_second=5,
            transient=True,
            vertical_overflow="crop",
        )
        shown = ExitStack()
        atexit.register(shown.close)  # Gives the cursor back, whatever happens.
        shown.enter_context(still_masking(display))
        return shown

    def _frame(self) -> RenderableType:
        """Draw the display. In a short window, running steps and their output get room first."""
        with self._lock:
            now, (width, height) = time.monotonic(), self._console.size
            name_width = max(map(len, self._names), default=0)
            head = [text for line in self._remarks for text in _wrapped(self._console, line)]
            head = head[: height // 3]
            room = max(0, height - len(head) - len(self._running) - 2)
            share = min(_TAIL_LINES, room * 3 // 4 // max(1, len(self._running)))
            active = [
                text
                for name, step in self._running.items()
                for text in self._active(name.ljust(name_width), step, now, share)
            ]
            room -= len(active) - len(self._running)
            # Failures stay in sight when the older rows have to go.
            newest = sorted(enumerate(self._finished), key=lambda row: row[1].status == "failed")
            kept = sorted(newest[max(0, len(newest) - room) :], key=lambda row: row[0])
            rows = [_text(summary.step_row(step, name_width, _TIME_WIDTH)) for _, step in kept]
            count = f"{len(self._finished)} of {len(self._names)} steps done"
            foot = Text(f"  {count}, {wording.duration(now - self._since)}", "dim")
            texts = [*head, *rows, *active, foot]
        for text in texts:
            text.expand_tabs()
            text.truncate(
                width, overflow="crop" if self._console.options.ascii_only else "ellipsis"
            )
        return Group(*texts)

    def _active(self, name: str, step: Running, now: float, lines: int) -> Iterator[Text]:
        plain = self._console.options.ascii_only or self._console.legacy_windows
        frames = "-\\|/" if plain else "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
        state = f"{'waiting' if step.waiting else 'running'} {frames[int(now * 5) % len(frames)]}"
        elapsed = f"{wording.duration(now - step.since):>{_TIME_WIDTH}}  "
        lead = [(f"  {state:<10} ", "bold blue"), (f"{name}  ", "bold"), (elapsed, "")]
        yield _text(Line(lead, [(step.reason, "dim")]))
        if step.progress and lines:
            yield _bar(step.progress, step.seconds_left(now), "#-" if plain else "━─")
            lines -= 1
        for line in last_lines(step.tail, lines) if lines else ():
            yield Text(f"{summary.UNDER_STEP}{line}", "dim")


def _bar(progress: tuple[int, int | None, Unit], left: float | None, marks: str) -> Text:
    done, total, _ = progress
    bar = Text(summary.UNDER_STEP)
    if total:
        filled = max(0, min(_BAR_WIDTH, _BAR_WIDTH * done // total))
        bar.append(marks[0] * filled, "blue").append(f"{marks[1] * (_BAR_WIDTH - filled)} ", "dim")
    estimate = "" if left is None else f", about {wording.roughly(left)} left"
    return bar.append(wording.amount(*progress) + estimate)


def rich_console(stream: Stream) -> Console:
    return Console(
        file=cast("IO[str]", TextStream(stream)), markup=False, emoji=False, highlight=False
    )


def print_lines(console: Console, lines: Iterable[Line]) -> None:
    """Print the lines. Prose is wrapped, but not paths and commands, which people copy."""
    texts = [text for line in lines for text in _wrapped(console, line)]
    console.print(Text("\n").join(texts), soft_wrap=True)


def _text(line: Line) -> Text:
    """Return the line on one row, as the live display needs it."""
    spans = (*line.lead, *line.text)
    return Text.assemble(*((printable(w).replace("\n", " "), style) for w, style in spans))


def _wrapped(console: Console, line: Line) -> list[Text]:
    lead, text = (Text.assemble(*((printable(w), s) for w, s in spans)) for spans in line)
    if not text:
        lead.rstrip()
        return [lead]
    if console.width - lead.cell_len < 24:
        return [lead + text]
    first, *rest = text.wrap(console, console.width - lead.cell_len, overflow="fold")
    rows = [lead + first, *(Text(" " * lead.cell_len) + row for row in rest)]
    for row in rows:
        row.rstrip()
    return rows
