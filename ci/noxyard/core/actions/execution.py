"""Runs one attempt at a step: its processes and functions, its log, and the failure's diagnosis."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import itertools
import os
import re
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from noxyard import catalog
from noxyard.core import frozen
from noxyard.core.actions.paths import InputFiles, Origin, Results, StepPaths
from noxyard.core.actions.variables import held_back, is_teams_call
from noxyard.core.cancel import GRACE_S, CancelToken, Task
from noxyard.core.config import add_secrets
from noxyard.core.environ import as_teams_code, asked_variable
from noxyard.core.facts import Facts
from noxyard.core.files import MIB
from noxyard.core.plan import Plan
from noxyard.core.records import Listener, RunRecord
from noxyard.core.references import EXIT_CODE, Ref, members, stand_ins
from noxyard.core.secrets import Secrets, StreamMask
from noxyard.core.settings import SHARED_MEMORY
from noxyard.core.steps import Call, Hint, Step
from noxyard.core.store.local import Lease
from noxyard.core.text import as_data, decode, printable, shorten, strip_ansi, tail_of, wrong_field
from noxyard.core.verdict import Unit, Verdict
from noxyard.errors import Cancelled, NoxyardError, OutOfMemory, ProgramFailed, ProgramKilled
from noxyard.mistakes import from_the_call, raised_in

if TYPE_CHECKING:
    from noxyard.core.engine.decision import Selection
    from noxyard.core.runners.protocol import Exit, ProcessSpec, Runner, Sink
    from noxyard.core.runners.watching import Accesses


@dataclass
class CallState:
    """What the runs of one nox call share."""

    secrets: Secrets = field(default_factory=lambda: Secrets(os.environ))
    records: list[RunRecord] = field(default_factory=list)
    passed: set[tuple[str, str]] = field(default_factory=set)
    """The steps that have passed, with their keys: `--force` does not run them twice."""
    failed: dict[tuple[str, str], str] = field(default_factory=dict)
    """Maps each failed step and key to its session. No other session tries it again."""

    def add_secrets_of(self, plan: Plan) -> None:
        """From now on, mask the secrets that the plan's settings, notes and steps hold."""
        secrets, steps = self.secrets, plan.steps.values()
        for name in {secret.variable for step in steps for secret in step.secrets}:
            secrets.add(asked_variable(name) or "")
        for name, defaults in plan.tables.items():
            add_secrets(secrets, name, plan.inputs.config.apply(defaults))
        for step in steps:
            secrets.add_named("", step.env)
        written = [(step.arguments, step.announce) for step in steps]
        for text in _texts([written, plan.notes, list(map(str, plan.problems))], set()):
            secrets.add_from_urls(text)

    def add_secrets_of_process(self, spec: ProcessSpec) -> None:
        """Mask the secrets of a process too, since a URL may be complete only in its arguments."""
        self.secrets.add_named("", [spec.argv, spec.env, spec.hidden_env])


@frozen
class RunOptions:
    """What a run is given besides its plan."""

    force: bool = False
    only: tuple[str, ...] = ()
    listener: Listener = field(default_factory=Listener)
    """By default, nothing is shown."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Setting it stops the run, as Ctrl-C does."""
    call: CallState = field(default_factory=CallState)
    record: RunRecord | None = None
    """The record to fill in, when the caller began one before it made the plan."""
    again: tuple[str, ...] = ()
    """The steps that run even if nothing changed, because a recorded failure may lie in them."""


def _texts(value: Any, above: set[int]) -> Iterator[str]:
    """Yield every string in `value`. `above` has the ids of its containers, to stop cycles."""
    if isinstance(value, str):
        yield value
    elif id(value) not in above and not isinstance(value, Ref | Path):
        with contextlib.suppress(Exception):  # The key refuses such a value, and says why.
            for each in members(value):
                yield from _texts(each, above | {id(value)})


# A step's log: writing it as it comes, and reading a failure's cause from it.

_CAUSE_LINES = 40
_COMMON_HINTS = (
    Hint(
        r"Bus error|(out of|insufficient) shared memory|unable to (write|allocate).*shm",
        SHARED_MEMORY,
    ),
    Hint(
        "No interpreter found for|Failed to download `?https://github.com/astral-sh/python",
        "uv found no such Python and could not download one. Put one on the PATH; "
        "for a container, use an image that has it, or --runner host.",
    ),
)


class StepLog:
    def __init__(self, step: Step, path: Path, secrets: Secrets, listener: Listener) -> None:
        self._name = step.name
        self._listener = listener
        self._mask = StreamMask(secrets)
        self._progress = re.compile(step.progress.encode(), re.M) if step.progress else None
        self._lock = threading.Lock()
        self._file = path.open("wb")

    def write(self, chunk: bytes) -> None:
        with self._lock:
            self._emit(self._mask.feed(chunk))

    def line(self, text: str) -> None:
        self.write(f"{text}\n".encode(errors="replace"))

    def flush(self) -> None:
        with self._lock:
            self._emit(self._mask.flush())

    def close(self) -> None:
        with self._lock, self._file:
            self._emit(self._mask.flush())

    def _emit(self, data: bytes) -> None:
        if not data or self._file.closed:  # An abandoned function may still write.
            return
        self._file.write(data)
        self._file.flush()
        self._listener.step_output(self._name, data)
        if self._progress and (found := self._progress.findall(data[-16384:])):
            done, total = found[-1]
            self._listener.step_progress(self._name, int(done[:18]), int(total[:18]), "items")


def _full_disk() -> Hint:
    clean = catalog.nox_call("clean")
    text = f"The disk is full. Free some space; {clean} shows what noxyard keeps."
    return Hint("No space left on device", text)


def error_text(error: NoxyardError | OSError) -> str:
    if isinstance(error, NoxyardError):
        return str(error)
    return _full_disk().remedy if error.errno == errno.ENOSPC else f"{error}."


def diagnose_log(step: Step, log: Path) -> tuple[list[str], str]:
    """Return the remedies that match the log, and its first error with the following lines."""
    common = (*_COMMON_HINTS, _full_disk(), *catalog.framework().HINTS)
    hints = dict.fromkeys((*step.hints, *common), False)
    first_error = ""
    for block in _blocks(log):
        for hint in [hint for hint, seen in hints.items() if not seen]:
            hints[hint] = re.search(hint.pattern, block, re.M) is not None
        if (
            step.first_error
            and not first_error
            and (found := re.search(step.first_error, block, re.M))
        ):
            start = block.rfind("\n", 0, found.start()) + 1
            first_error = "\n".join(block[start : start + 4000].splitlines()[:8])
    return list(dict.fromkeys(hint.remedy for hint, seen in hints.items() if seen)), first_error


def held_back_hints(plan: Plan, step: Step, log: Path, error: str) -> list[str]:
    """Return a hint if the log names variables that the user has set but the step did not get."""
    names = held_back(plan, step)
    if not names or (step.image and not step.declared):
        return []
    # A short name, such as CI, could be any word.
    words = (re.escape(n) if len(n) > 2 else rf"(?<=[$'{{]){re.escape(n)}" for n in names)
    pattern = re.compile(rf"(?<![\w/.-])(?:{'|'.join(words)})(?![\w/])")
    texts = itertools.chain([error], _blocks(log))
    found = sorted({name for text in texts for name in pattern.findall(text)})[:5]
    if not found:
        return []
    remedies = [f"give the step pass_env={found}"] if step.declared else []
    remedies += [] if step.image else [f"set host.pass_env={','.join(found)}"]
    return [
        f"The step did not get your {', '.join(found)}, which its output names. "
        f"If it needs that, {', or '.join(remedies)}."
    ]


def cause_of_failure(log: Path, first_error: str) -> str:
    """Return the line of the log that says why its program failed, or ""."""
    return cause_in(tail_of(log, _CAUSE_LINES), printable(first_error))


def _blocks(log: Path) -> Iterator[str]:
    """Yield the log in blocks of whole lines, without colour codes."""
    with log.open("rb") as file:
        while block := file.read(4 * MIB) + file.readline(MIB):
            yield strip_ansi(block.decode(errors="replace")).replace("\r\n", "\n")


# Finds, in a failed program's log, the line that says why it failed.

_LONGEST = 300
_TRACEBACK = "Traceback (most recent call last):"
_COMPLAINT = re.compile(
    r"(^|: )(fatal|(fatal )?error( [A-Z]+\d+)?)\b ?:|\[error\]|^E: |^\s*\u00d7 "
    r"|: (command )?not found$|: No such file or directory$|: Permission denied$",
    re.IGNORECASE,
)


def cause_in(tail: Sequence[str], first_error: str = "") -> str:
    """Return `first_error`'s message, or else the last error in `tail`, or "" if there is none."""
    lines = [line for line in tail if line.strip()]
    found = _whole_message(first_error.splitlines()) if first_error else _last_error(lines)
    if not found and len(lines) == 1:  # As `sys.exit("...")` leaves it.
        found = lines[-1]
    return shorten(" ".join(found.split()), _LONGEST)


def _last_error(lines: Sequence[str]) -> str:
    exceptions = set(_exception_lines(lines))
    for number in reversed(range(len(lines))):
        if number in exceptions or _COMPLAINT.search(lines[number]):
            return _whole_message(lines[number:])
    return ""


def _exception_lines(lines: Sequence[str]) -> list[int]:
    """Return the index of each Python traceback's exception line, which follows its frames."""
    ends, inside = [], False
    for number, line in enumerate(lines):
        if line.endswith(_TRACEBACK) or line.startswith('  File "'):
            inside = True
        elif inside and not line[0].isspace():
            ends.append(number)
            inside = False
    return ends


def _whole_message(lines: Sequence[str]) -> str:
    """Return the first line, and also the next if it ends in a colon, as CMake's errors do."""
    return " ".join(lines[:2]) if lines[0].rstrip().endswith(":") else lines[0]


def runner_for(spec: ProcessSpec, facts: Facts, run_id: str = "") -> Runner:
    from noxyard.core.runners.containers import DockerRunner
    from noxyard.core.runners.host import HostRunner

    return DockerRunner(facts, run_id) if spec.image else HostRunner(run_id)


def prepare(paths: StepPaths, inputs: InputFiles) -> None:
    """Make the folders and files that the step's references lead to."""
    for folder in (paths.out, paths.tmp):
        folder.mkdir(parents=True, exist_ok=True)
        if paths.step.image and paths.step.needs.image_user:
            folder.chmod(0o777)
    for root in {ref.root for ref in paths.step.refs}:
        root.prepare(paths, inputs)


class ActiveRun(msgspec.Struct, frozen=True):
    """The parts of the current run that an action may use."""

    record: RunRecord
    options: RunOptions
    selection: Selection
    results: Results
    inputs: InputFiles
    work_lease: Lease
    cache_lease: Lease
    origin: Origin

    @property
    def folder(self) -> Path:
        return self.work_lease.store.base / "runs" / self.record.id

    def lease(self, step: Step) -> Lease:
        """Return the run's lease on the store that keeps the step's output."""
        return self.cache_lease if step.shared else self.work_lease

    def note(self, text: str) -> None:
        if text not in self.record.notes:
            self.record.notes.append(text)

    def warn(self, text: str) -> None:
        text = self.options.call.secrets.mask(text)
        if text not in self.record.warnings:
            self.record.warnings.append(text)
            self.options.listener.warning(text)


T = TypeVar("T")


class Execution(msgspec.Struct):
    """One attempt at a step. It is also the `Context` that a function step receives."""

    active: ActiveRun
    paths: StepPaths
    cancel: CancelToken
    output: StepLog
    warnings: list[str] = msgspec.field(default_factory=list)
    exit_code: int = 0
    private: str = ""
    accesses: Accesses | None = None
    """The file accesses of the step's programs and functions; None if they are not traced."""
    is_watching: bool = False

    @property
    def out(self) -> Path:
        return self.paths.out

    @property
    def tmp(self) -> Path:
        return self.paths.tmp

    def log(self, line: str) -> None:
        self.output.line(line)

    def warn(self, text: str) -> None:
        self.warnings.append(self.active.options.call.secrets.mask(text))
        self.active.options.listener.warning(self.warnings[-1])

    def keep_private(self, reason: str) -> None:
        self.private = self.active.options.call.secrets.mask(reason) or self.paths.step.name

    def progress(self, done: int, total: int | None, unit: Unit = "items") -> None:
        self.cancel.check()
        self.active.options.listener.step_progress(self.paths.step.name, done, total, unit)

    def sleep(self, seconds: float) -> None:
        self.cancel.sleep(seconds)

    def run(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> tuple[int, str]:
        from noxyard.core.actions.process import process_spec

        words = tuple(map(str, argv))
        on_host = dataclasses.replace(self.paths.step, image=None)
        base = process_spec(dataclasses.replace(self.paths, step=on_host), words)
        spec = dataclasses.replace(
            base,
            argv=words,
            cwd=str(cwd or base.cwd),
            hidden_env={**base.hidden_env, **(env or {})},
        )
        return self.capture(spec, check=check)

    def capture(self, spec: ProcessSpec, *, check: bool, log: bool = True) -> tuple[int, str]:
        """Run a process, and return its status and the end of its output."""
        tail = bytearray()

        def keep(chunk: bytes) -> None:
            if log:
                self.output.write(chunk)
            tail.extend(chunk)
            del tail[:-MIB]

        ended = self._start(spec, keep, None)
        if check:
            _check_exit(ended, spec)
        return ended.code, tail.decode(errors="replace")

    def run_process(self, spec: ProcessSpec) -> None:
        """Run one of the step's own commands. Its failure is an error, unless a check judges it."""
        step = self.paths.step
        if step.stdout is None:
            ended = self._start(spec, self.output.write, None)
        else:
            mask = StreamMask(self.active.options.call.secrets)
            with (self.out / step.stdout).open("wb") as file:
                ended = self._start(spec, self.output.write, lambda b: file.write(mask.feed(b)))
                file.write(mask.flush())
            if mask.changed:
                self.warn(
                    f"{step.name} printed what looks secret, so {step.stdout} has *** there. "
                    "For the exact text, have the program write the file itself."
                )
        self.exit_code = ended.code
        if ended.out_of_memory or EXIT_CODE not in stand_ins(step.check):
            _check_exit(ended, spec)

    def call(self, call: Call, *first: object) -> object:
        """Call a function on a thread of its own, so that the step can still be stopped."""
        arguments = (*first, *self.paths.values(call.args, self.exit_code))
        work: Callable[[], object] = functools.partial(call.function, *arguments)
        if is_teams_call(call):
            work = functools.partial(as_teams_code, work)
        if self.paths.step.watch or is_teams_call(call):
            work = self._watched(work, only_children=False)
        try:
            return Task(work).result(self.cancel, GRACE_S + 0.3)
        except (NoxyardError, Cancelled, OSError):
            raise
        except BaseException as error:
            frames = from_the_call(error)
            self.log("".join(traceback.format_exception(type(error), error, frames)))
            place = raised_in(error, call.function)
            raise NoxyardError(
                f"{place}It raised {error!r}.", "The log has the traceback."
            ) from None

    def _start(self, spec: ProcessSpec, output: Sink, stdout: Sink | None) -> Exit:
        self.cancel.check()
        active = self.active
        with contextlib.ExitStack() as noted:
            # Both leases list the container, since the next run may share only one store with this.
            for lease in (active.work_lease, active.cache_lease) if spec.image else ():
                noted.enter_context(lease.container())
            runner = runner_for(spec, self.paths.plan.facts, active.record.id)
            work = functools.partial(runner.run, spec, self.cancel, output, stdout)
            if spec.image or self.accesses is None or self.is_watching:
                return work()
            return Task(self._watched(work, only_children=True)).result(CancelToken())

    def _watched(self, work: Callable[[], T], *, only_children: bool) -> Callable[[], T]:
        def watch() -> T:
            if self.accesses is None:
                return work()
            self.is_watching = True
            try:
                return self.accesses.watch(work, only_children=only_children)
            finally:
                self.is_watching = False

        return watch


def as_verdict(result: object) -> Verdict:
    if not isinstance(result, Verdict):
        raise NoxyardError(f"It gave no verdict, but {result!r}.", "Return a Verdict.")
    if wrong := wrong_field(result):
        raise NoxyardError(f"Its verdict is not valid: {wrong}.", "Correct the function.")
    return decode(as_data(result), Verdict)


def _check_exit(ended: Exit, spec: ProcessSpec) -> None:
    program = Path(spec.argv[0].replace("\\", "/")).name
    if ended.out_of_memory:
        raise OutOfMemory(
            f"{program} ran out of memory.",
            "Give it more, or choose a smaller model or fewer jobs.",
        )
    number = -ended.code if ended.code < 0 else ended.code - 128 if spec.image else 0
    if number > 0 and number in set(signal.Signals):  # On Windows, 0 is CTRL_C_EVENT.
        name = signal.Signals(number).name
        remedy = SHARED_MEMORY if spec.image and name == "SIGBUS" else ""
        raise ProgramKilled(f"{program} was killed by {name}.", remedy)
    if ended.code:
        raise ProgramFailed(f"{program} exited with status {ended.code}.")
