"""Times a model in two fresh processes, one on each wheel, which take turns."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import verdicts
import watch

TURN_S = 0.004
ROUND_S = 0.16
"""The shortest duration of the first rounds. Later ones grow, up to LONGEST_ROUND_S."""
LONGEST_ROUND_S = 2.0
FEWEST_RUNS = 50
"""A round makes this many runs if there is time, so that the mean includes a rare stall."""


class CaseError(Exception):
    """A case cannot be measured. The message says on which wheel, and why."""

    def __init__(self, message: str, symptom: str) -> None:
        super().__init__(message)
        self.symptom = symptom


@dataclass(frozen=True)
class Side:
    """One of the two wheels."""

    title: str
    folder: Path
    """The folder in which the wheel is installed."""
    launcher: Sequence[str] = ()
    """A program and its options that start a script, where the provider needs one."""
    timeout_s: float = 600
    """How long it may take to load a model, and to run it once."""

    def start(self, program: Path, *arguments: object, **options: Any) -> subprocess.Popen[str]:
        path = os.pathsep.join([str(self.folder), os.environ["PYTHONPATH"]])
        # NumPy would start a thread for each core, and those spin for a while.
        env = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
        argv = [sys.executable, *self.launcher, str(program), *map(str, arguments)]
        return subprocess.Popen(argv, env=env, text=True, **options)

    def ended(self, status: int | None, doing: str) -> CaseError:
        """Return the error for a process's exit `status`. None means that it hung."""
        symptom, message = watch.ending(status, [f"On {self.title}, it", doing], self.timeout_s)
        return CaseError(message, symptom)


class Turn(NamedTuple):
    median_ms: float
    total_ms: float
    runs: int


@dataclass
class Worker:
    side: Side
    process: subprocess.Popen[str]
    doing: str = "starting"
    load_ms: float = 0
    peak_mib: float = 0

    def answer(self, request: str = "") -> dict[str, Any]:
        """Send `request`, if there is one, and wait for the next answer."""
        assert self.process.stdin
        assert self.process.stdout
        # Python's own start is not held against the model.
        limit = self.side.timeout_s + (600 if self.doing == "starting" else TURN_S)
        end = time.monotonic() + limit
        watchdog = threading.Timer(limit, self.process.kill)
        watchdog.start()
        try:
            if request:
                with contextlib.suppress(OSError):  # It has died, which is reported below.
                    os.write(self.process.stdin.fileno(), f"{request}\n".encode())
            line = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if not line:
            status = None if time.monotonic() >= end else self.process.wait()
            raise self.side.ended(status, self.doing)
        found: dict[str, Any] = json.loads(line)
        if "error" in found:
            symptom = "load" if self.doing == "loading the model" else "error"
            raise CaseError(f"On {self.side.title}, while {self.doing}: {found['error']}", symptom)
        return found

    def load(self) -> None:
        self.doing = "loading the model"
        self.load_ms = self.answer("load")["load_ms"]
        self.doing = "running the model"
        for _ in range(2):  # The first run plans the memory, and the second allocates it.
            self.peak_mib = self.answer("0")["peak_mib"]

    def turn(self, seconds: float) -> Turn:
        return Turn(*self.answer(str(seconds))["turn"])

    def measured(self, turns: Sequence[Turn]) -> dict[str, float]:
        runs = sum(each.runs for each in turns)
        return {
            "median_ms": statistics.median(each.median_ms for each in turns),
            "mean_ms": sum(each.total_ms for each in turns) / runs,
            "runs": runs,
            "load_ms": self.load_ms,
            "peak_mib": self.peak_mib,
        }


@contextlib.contextmanager
def workers(sides: Sequence[Side], arguments: Sequence[object]) -> Iterator[list[Worker]]:
    """Start a process for each side, and yield them once all are loaded and warmed up."""
    with contextlib.ExitStack() as stack:
        started = []
        for side in sides:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = side.start(Path(__file__).with_name("worker.py"), *arguments, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append(Worker(side, process))
        for worker in started:
            worker.answer()
        for worker in started:  # One at a time, since loading is timed too.
            worker.load()
        yield started


def take_turns(pair: Sequence[Worker], least_s: float, most_s: float) -> list[list[Turn]]:
    """Return each worker's turns. They run in the order A B B A, which cancels a steady drift."""
    turns: list[list[Turn]] = [[], []]
    began = time.monotonic()
    while True:
        for index in (0, 1, 1, 0):
            turns[index].append(pair[index].turn(TURN_S))
        runs = min(sum(turn.runs for turn in each) for each in turns)
        taken = time.monotonic() - began
        if taken >= least_s and (runs >= FEWEST_RUNS or taken >= most_s):
            return turns


def rounds(
    base: Side, tested: Side, arguments: Sequence[object], longest_s: float
) -> Iterator[verdicts.Round]:
    """Measure round after round. One goes on for up to `longest_s` to get its FEWEST_RUNS."""
    seconds = ROUND_S
    for done in itertools.count():
        if done >= verdicts.FEWEST_ROUNDS:
            seconds = min(seconds * 1.3, LONGEST_ROUND_S)
        step = -1 if done % 2 else 1  # Each wheel goes first in every other round.
        began = time.monotonic()
        with workers([base, tested][::step], [*arguments, "--core", done // 2]) as pair:
            # A large model or a busy machine starts slowly, and needs more turns too.
            least_s = max(seconds, (time.monotonic() - began) / 2)
            old, new = take_turns(pair, least_s, longest_s)[::step]
        ratio = statistics.median(new[n].median_ms / old[n].median_ms for n in range(len(old)))
        on_base, on_tested = pair[::step]
        yield verdicts.Round(ratio, on_base.measured(old), on_tested.measured(new))


def time_case(
    base: Side,
    tested: Side,
    arguments: Sequence[object],
    min_change: float,
    max_seconds: float,
    say: Callable[[str], object] = print,
) -> dict[str, Any]:
    """Return the verdicts on a case's median time and on its costs, with their numbers."""
    end = time.monotonic() + max_seconds
    source = rounds(base, tested, arguments, max_seconds / verdicts.FEWEST_ROUNDS)

    def announced() -> Iterator[verdicts.Round]:
        for number, each in enumerate(source, 1):
            say(f"  round {number}: {each.ratio:.3f} times the base's time")
            yield each

    case: dict[str, Any] = verdicts.decide(announced(), min_change, lambda: time.monotonic() > end)
    return case
