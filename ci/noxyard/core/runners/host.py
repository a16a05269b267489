"""Runs a command on this machine, and ends everything that it started."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from noxyard.core.cancel import GRACE_S, CancelToken, Task
from noxyard.core.environ import changed_variables
from noxyard.core.runners.protocol import Exit, ProcessSpec, Sink, WholeCharacters
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    import psutil


def environment(spec: ProcessSpec) -> dict[str, str]:
    inherited = os.environ if spec.inherited is None else spec.inherited
    env = {name: value for name, value in inherited.items() if name not in spec.unset}
    own = {**spec.env, **spec.hidden_env}
    # Windows ignores the case of names, so Path would be a second PATH.
    env |= {name.upper(): value for name, value in own.items()} if os.name == "nt" else own
    env["PATH"] = os.pathsep.join((*spec.path, env.get("PATH", os.defpath)))
    return env


class HostRunner:
    def __init__(self, run_id: str = "") -> None:
        self.run_id = run_id

    def run(
        self, spec: ProcessSpec, cancel: CancelToken, output: Sink, stdout: Sink | None = None
    ) -> Exit:
        mark = f"{self.run_id}/{os.urandom(4).hex()}"
        env = environment(spec) | marked_environment(mark)
        kills = _oom_kills()
        process = _start(spec, env, separate=stdout is not None)
        assert process.stdout
        streams = [(process.stdout, [output, *filter(None, [stdout])])]
        streams += [(process.stderr, [output])] if process.stderr else []
        readers = [_reader(stream, sinks, process) for stream, sinks in streams]
        try:
            with contained_process(process, mark):
                Task(process.wait).result(cancel)
        finally:
            process.kill()
            process.wait()
            for reader in readers:
                # All that can be left is a pipe's worth, unless a stray daemon holds the other end.
                reader.join(GRACE_S if cancel.due else 30)
        for reader in readers:
            if reader.error:
                raise reader.error
        return Exit(process.returncode, process.returncode in (-9, 137) and _oom_kills() > kills)

    def open_shell(self, spec: ProcessSpec) -> None:
        shell = os.environ.get("COMSPEC" if os.name == "nt" else "SHELL") or "sh"
        subprocess.call([shell], cwd=spec.cwd, env=environment(spec))


def _start(spec: ProcessSpec, env: dict[str, str], *, separate: bool) -> subprocess.Popen[bytes]:
    name, *args = spec.argv
    # Windows would search the caller's PATH, and not the step's.
    program = name if Path(name).name != name else shutil.which(name, path=env["PATH"])
    if program is None:
        raise NoxyardError(f"There is no program {name} on the PATH.", "Install it.")
    try:
        return subprocess.Popen(
            [program, *args],
            cwd=spec.cwd,
            env=env,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if separate else subprocess.STDOUT,
            start_new_session=True,
            creationflags=CREATION_FLAGS,
        )
    except OSError as error:
        raise NoxyardError(
            f"Cannot start {name} in {spec.cwd}: {error.strerror}.",
            "Check that both exist, and that the program may be run.",
        ) from None


def _reader(stream: IO[bytes], sinks: list[Sink], process: subprocess.Popen[bytes]) -> Task[None]:
    def send(data: bytes) -> None:
        for sink in sinks if data else ():
            sink(data)

    def relay() -> None:
        with stream:
            try:
                whole = WholeCharacters()
                while chunk := stream.read(1 << 18):
                    send(whole(chunk))
                send(whole.held)
            except OSError:  # The log cannot be written, so the step must not go on.
                process.kill()
                raise

    return Task(relay)


def _oom_kills() -> int:
    """Return how many processes Linux has killed for memory since it started."""
    with contextlib.suppress(OSError, ValueError):
        words = Path("/proc/vmstat").read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return 0


# Finds and ends everything that a step or a run started, even what left its process group.
#
# Descendants inherit two marks. One is a variable, which `env -i` drops and redis overwrites. The
# other, on Linux, is a number in the limit on file locks, which the kernel has long ignored.

MARK = "_NOXYARD_STEPS"
"""Lists a mark, `RUN/STEP`, for each noxyard run that a process is under."""
_RLIMIT_LOCKS = 10
_STEP_BITS = 20

if sys.platform == "win32":
    from noxyard.core import windows

    CREATION_FLAGS = subprocess.CREATE_NEW_PROCESS_GROUP | windows.CREATE_SUSPENDED
else:
    CREATION_FLAGS = 0


def marked_environment(mark: str) -> dict[str, str]:
    return {MARK: f"{os.environ.get(MARK, '')} {mark}".strip()}


@contextlib.contextmanager
def contained_process(process: subprocess.Popen[bytes], mark: str) -> Iterator[None]:
    """On leaving, end a process that was started with `CREATION_FLAGS`, and its descendants."""
    if sys.platform == "win32":
        job = windows.JobObject(process.pid)
        try:
            yield
        finally:
            if process.returncode is None:
                job.interrupt(GRACE_S)
            job.end()
    else:
        try:
            _limit(process.pid, _numbers(mark)[0])
            yield
        finally:
            end_marked(mark, process.pid)


@contextlib.contextmanager
def contained_run(run_id: str, hidden: Collection[str]) -> Iterator[None]:
    """Mark all that this process starts, as a function step may, and end it on leaving.

    Meanwhile, the variables in `hidden` are unset.
    """
    mark = f"{run_id}/"
    limit = _limit(0, _numbers(mark)[0])
    try:
        with changed_variables({**marked_environment(mark), **dict.fromkeys(hidden)}):
            yield
    finally:
        if limit is not None:
            _limit(0, limit)
        # Reading each process's variables is slow, and the limit has found them all.
        if limit is None or _by_limit(mark):
            end_marked(mark)


def end_marked(mark: str, group: int | None = None) -> None:
    """End the processes whose mark starts with `mark`, and the process group that `group` leads."""
    deadline = time.monotonic() + GRACE_S
    asked: set[int] = set()
    _signal_group(group, kill=False)
    # Looked for again each time, since a process may start another while it ends.
    while (found := list(_marked(mark))) and time.monotonic() < deadline + 10:
        for process in found:
            with _unless_gone():
                if time.monotonic() > deadline:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.terminate()
        time.sleep(0.02)
    _signal_group(group, kill=True)


def _signal_group(group: int | None, *, kill: bool) -> None:
    if group is not None and sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL if kill else signal.SIGTERM)


def _marked(mark: str) -> Iterator[psutil.Process]:
    import psutil

    limited = _by_limit(mark)
    for pid in set(psutil.pids()) - {os.getpid()}:
        with _unless_gone():
            process = psutil.Process(pid)
            if pid in limited:
                yield from [] if process.status() == psutil.STATUS_ZOMBIE else [process]
            elif any(each.startswith(mark) for each in process.environ().get(MARK, "").split()):
                yield process


def _numbers(mark: str) -> range:
    """Return the limits that stand for a mark: one for a step, and a whole range for a run."""

    def bits(text: str, count: int) -> int:
        return int(hashlib.sha256(text.encode()).hexdigest(), 16) % (1 << count)

    run, _, step = mark.partition("/")
    first = 1 << 62 | bits(run, 62 - _STEP_BITS) << _STEP_BITS
    own = first | bits(step, _STEP_BITS) | 1
    return range(own, own + 1) if step else range(first, first + (1 << _STEP_BITS))


def _limit(pid: int, new: int | None = None) -> int | None:
    """Return a process's RLIMIT_LOCKS, or None if unsupported. Set it to `new` if given."""
    if sys.platform != "linux":
        return None
    import resource

    try:
        soft, hard = resource.prlimit(pid, _RLIMIT_LOCKS)
        if new is not None:
            resource.prlimit(pid, _RLIMIT_LOCKS, (new, hard))
    except (OSError, ValueError):
        return None
    return soft


def _by_limit(mark: str) -> set[int]:
    names = os.listdir("/proc") if os.path.isdir("/proc/self") else []  # noqa: PTH112, PTH208
    numbers, pids = _numbers(mark), {int(name) for name in names if name.isdigit()}
    return {pid for pid in pids - {os.getpid()} if (_limit(pid) or 0) in numbers}


def _unless_gone() -> contextlib.suppress:
    import psutil

    return contextlib.suppress(psutil.Error, OSError)
