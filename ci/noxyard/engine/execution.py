"""One attempt at a step: its folders, its log, and the processes and functions that it runs."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noxyard.cache.leases import Lease
from noxyard.engine import logs
from noxyard.engine.inputs import InputFiles
from noxyard.engine.logs import StepLog
from noxyard.engine.options import RunOptions
from noxyard.engine.paths import StepPaths
from noxyard.engine.results import Results
from noxyard.engine.selection import Selection
from noxyard.errors import Cancelled, NoxyardError, ProgramFailed
from noxyard.model.events import Unit
from noxyard.model.facts import Facts
from noxyard.model.record import RunRecord
from noxyard.model.verdict import Verdict
from noxyard.plan import places
from noxyard.plan.refs import EXIT_CODE, stand_ins
from noxyard.plan.steps import Call, Step
from noxyard.util.cancel import GRACE_S, CancelToken, Task
from noxyard.util.files import MIB, write_json
from noxyard.util.masking import StreamMask
from noxyard.util.typed import wrong_field

if TYPE_CHECKING:
    from noxyard.runners.protocol import Exit, ProcessSpec, Runner, Sink


def runner_for(spec: ProcessSpec, facts: Facts, run_id: str = "") -> Runner:
    from noxyard.runners.containers import DockerRunner
    from noxyard.runners.host import HostRunner

    return DockerRunner(facts, run_id) if spec.image else HostRunner(run_id)


def prepare(paths: StepPaths, inputs: InputFiles) -> None:
    """Make the folders and files that the step's references lead to."""
    for folder in (paths.out, paths.tmp):
        folder.mkdir(parents=True, exist_ok=True)
        if paths.step.image and paths.step.needs.image_user:
            folder.chmod(0o777)
    for root in {ref.root for ref in paths.step.refs}:
        if root.writable and root.path:
            root.path.mkdir(parents=True, exist_ok=True)
        elif root.kind == "listing" and (tree := root.path):
            names = inputs.in_checkout(root)
            write_json(paths.root(root), inputs.hasher.listing(tree, names.copy))


@dataclass(frozen=True)
class ActiveRun:
    """What an action may know of the run that it is part of."""

    record: RunRecord
    options: RunOptions
    selection: Selection
    results: Results
    inputs: InputFiles
    work_lease: Lease
    cache_lease: Lease
    origin: Callable[[], dict[str, Any]]
    """The checkout's commit, and whether it is dirty by now."""
    commit: Callable[[], str | None]
    """The commit alone, which costs nothing to ask again."""

    @property
    def folder(self) -> Path:
        return self.work_lease.store.base / "runs" / self.record.id

    def lease(self, step: Step) -> Lease:
        """The run's lease on the folder that keeps the step's output."""
        return self.cache_lease if step.shared else self.work_lease

    def warn(self, text: str) -> None:
        text = self.options.call.secrets.mask(text)
        if text not in self.record.warnings:
            self.record.warnings.append(text)
            self.options.listener.warning(text)


@dataclass
class Execution:
    """An action runs in one of these. It is also the `Context` of a function step."""

    active: ActiveRun
    paths: StepPaths
    cancel: CancelToken
    output: StepLog
    warnings: list[str] = field(default_factory=list)
    exit_code: int = 0
    private: str = ""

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
        from noxyard.engine.process import process_spec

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
        try:
            return Task(lambda: call.function(*arguments)).result(self.cancel, GRACE_S + 0.3)
        except (NoxyardError, Cancelled, OSError):
            raise
        except BaseException as error:
            frames = places.from_the_call(error)
            self.log("".join(traceback.format_exception(type(error), error, frames)))
            place = places.raised_in(error, call.function)
            raise NoxyardError(
                f"{place}It raised {error!r}.", "The log has the traceback."
            ) from None

    def _start(self, spec: ProcessSpec, output: Sink, stdout: Sink | None) -> Exit:
        self.cancel.check()
        active = self.active
        with contextlib.ExitStack() as noted:
            # The next run may share only one of the two folders with this one.
            for lease in (active.work_lease, active.cache_lease) if spec.image else ():
                noted.enter_context(lease.container())
            runner = runner_for(spec, self.paths.plan.facts, active.record.id)
            return runner.run(spec, self.cancel, output, stdout)


def as_verdict(result: object) -> Verdict:
    if not isinstance(result, Verdict):
        raise NoxyardError(f"It gave no verdict, but {result!r}.", "Return a Verdict.")
    if wrong := wrong_field(result):
        raise NoxyardError(f"Its verdict is not sound: {wrong}.", "Correct the function.")
    return dataclasses.replace(result, passed=bool(result.passed))  # NumPy has a bool of its own.


def _check_exit(ended: Exit, spec: ProcessSpec) -> None:
    program = Path(spec.argv[0].replace("\\", "/")).name
    if ended.out_of_memory:
        raise NoxyardError(
            f"{program} ran out of memory.",
            "Give it more, or choose a smaller model or fewer jobs.",
        )
    number = -ended.code if ended.code < 0 else ended.code - 128 if spec.image else 0
    if number > 0 and number in set(signal.Signals):  # On Windows, 0 is CTRL_C_EVENT.
        name = signal.Signals(number).name
        remedy = logs.SHARED_MEMORY if spec.image and name == "SIGBUS" else ""
        raise NoxyardError(f"{program} was killed by {name}.", remedy)
    if ended.code:
        raise ProgramFailed(f"{program} exited with status {ended.code}.")
