"""Watches which files a piece of work opens, looks for and lists, in any language and with no root.

The work runs on a thread of its own, which `scripts/machine/trace_files.py` traces, with all
that it starts. A seccomp filter keeps that cheap: only the calls that take a path stop for the
tracer. seccomp's own notifications would be cheaper still, but a signal makes them fail with EINTR,
and then `[ -f FILE ]` is false in dash.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import platform
import re
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from noxyard.core.cancel import Task
from noxyard.core.files import shipped_folder

T = TypeVar("T")

# What a call does, as the tracer has them. A folder's descriptor, or a text, may precede the path.
_LOOK, _OPEN, _OPEN_HOW, _EXECUTE, _CREATE, _CHANGE, _RENAME, _LIST, _CONNECT, _OBSTACLE = range(
    1, 11
)
_AT, _AFTER_ONE = 16, 32
_END = "/noxyard: the step has ended"

_CALLS: dict[str, tuple[int, int | None, int | None]] = {
    # What it does, and its numbers on x86_64 and aarch64.
    "openat": (_OPEN + _AT, 257, 56),
    "open": (_OPEN, 2, None),
    "openat2": (_OPEN_HOW + _AT, 437, 437),
    "stat": (_LOOK, 4, None),
    "lstat": (_LOOK, 6, None),
    "statx": (_LOOK + _AT, 332, 291),
    "access": (_LOOK, 21, None),
    "faccessat": (_LOOK + _AT, 269, 48),
    "faccessat2": (_LOOK + _AT, 439, 439),
    "readlink": (_LOOK, 89, None),
    "readlinkat": (_LOOK + _AT, 267, 78),
    "chdir": (_LOOK, 80, 49),
    "execve": (_EXECUTE, 59, 221),
    "execveat": (_EXECUTE + _AT, 322, 281),
    "mkdir": (_CREATE, 83, None),
    "mkdirat": (_CREATE + _AT, 258, 34),
    "symlink": (_CREATE + _AFTER_ONE, 88, None),
    "symlinkat": (_CREATE + _AT + _AFTER_ONE, 266, 36),
    "link": (_CHANGE, 86, None),
    "linkat": (_CHANGE + _AT, 265, 37),
    "chmod": (_CHANGE, 90, None),
    "fchmodat": (_CHANGE + _AT, 268, 53),
    "utimensat": (_CHANGE + _AT, 280, 88),
    "unlink": (_CHANGE, 87, None),
    "unlinkat": (_CHANGE + _AT, 263, 35),
    "rmdir": (_CHANGE, 84, None),
    "rename": (_RENAME, 82, None),
    "renameat": (_RENAME + _AT, 264, 38),
    "renameat2": (_RENAME + _AT, 316, 276),
    "getdents": (_LIST, 78, None),
    "getdents64": (_LIST, 217, 61),
    "connect": (_CONNECT, 42, 203),
    "ptrace": (_OBSTACLE, 101, 117),
}
_PROCESSORS = {
    # Its column above, its name in seccomp, and the numbers of seccomp, newfstatat and clone.
    "x86_64": (1, 0xC000003E, 317, 262, 56),
    "aarch64": (2, 0xC00000B7, 277, 79, 220),
}
_IO_URING_SETUP = 425
_LOAD, _IF_EQUAL, _IF_BITS, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _FAIL_AS_UNKNOWN = 0x7FFF0000, 0x7FF00000, 0x00050026
_AT_EMPTY_PATH, _CLONE_UNTRACED = 0x1000, 0x800000
_SET_NO_NEW_PRIVS, _SET_PTRACER = 38, 0x59616D61
_ATTACHING = threading.Lock()


class Accesses:
    """What a step did with files. The paths are absolute, and spelt as the step spelt them."""

    def __init__(self) -> None:
        self.seen: dict[str, bool] = {}
        """The paths that it read or looked for, and whether each was there at first."""
        self.listed: dict[str, list[str]] = {}
        """The folders that it listed, and the names that each had at first."""
        self.written: set[str] = set()
        self.made: set[str] = set()
        """The paths whose whole content is its own work."""
        self.sockets: set[str] = set()
        """The local servers that it spoke to, which may have read files for it."""
        self.obstacle = ""
        """What it did that fails under a tracer, such as debugging. It then has to run again."""
        self.unwatched = ""
        """Why some of its work was not watched."""

    def watch(self, work: Callable[[], T], *, only_children: bool) -> T:
        """Do the work, and add its accesses. The calling thread must end afterwards."""
        tracer = None if self.unwatched else _attach(only_children)
        if tracer is None:
            self.unwatched = self.unwatched or "the system does not allow ptrace"
            return work()
        if not only_children and any(map(_was_left_behind, threading.enumerate())):
            self.unwatched = "an earlier function has left a thread that may work for it"
        try:
            return work()
        finally:
            self._collect(tracer)

    def _collect(self, tracer: subprocess.Popen[bytes]) -> None:
        assert tracer.stdout
        os.access(_END, os.F_OK)
        with tracer.stdout:
            line = tracer.stdout.readline()
        if not line.endswith(b"\n"):
            self.obstacle = "its watcher was killed"
            return
        found = json.loads(line)
        self.seen = found["seen"] | self.seen
        self.listed = found["listed"] | self.listed
        for name in ("written", "made", "sockets"):
            getattr(self, name).update(found[name])
        self.obstacle = self.obstacle or found["obstacle"]


def unsupported() -> str:
    """Say why nothing can be watched on this system, or return ""."""
    kernel = [int(each) for each in re.findall(r"\d+", platform.release())[:2]]
    known = platform.machine() in _PROCESSORS and sys.maxsize > 2**32
    works = platform.system() == "Linux" and kernel >= [5, 3] and known
    return "" if works else "the system is not Linux 5.3 or later on x86_64 or aarch64"


def _was_left_behind(thread: threading.Thread) -> bool:
    """Whether a watched function started the thread, whose tracer no longer reports."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_bytes()
        return not isinstance(thread, Task) and b"TracerPid:\t0\n" not in status
    return False


def _attach(only_children: bool) -> subprocess.Popen[bytes] | None:
    """Have the calling thread traced from now on. Return the tracer, or None if that is refused."""
    program = shipped_folder("scripts") / "machine" / "trace_files.py"
    ids = (threading.get_native_id(), os.getpid() if only_children else 0)
    tracer = subprocess.Popen(
        [sys.executable, "-I", "-S", program, *map(str, ids)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        start_new_session=True,  # Ctrl-C must not end it before what it traces.
    )
    assert tracer.stdin
    assert tracer.stdout
    libc = ctypes.CDLL(None)
    with _ATTACHING, tracer.stdin:  # Yama lets a process name only one tracer at a time.
        libc.prctl(_SET_PTRACER, *map(ctypes.c_ulong, (tracer.pid, 0, 0, 0)))
        tracer.stdin.write(b"\n")
        tracer.stdin.flush()
        attached = tracer.stdout.readline()
    if attached and _install_filter(libc):
        _reap_later(tracer)
        return tracer
    tracer.kill()
    tracer.wait()
    tracer.stdout.close()
    return None


def _reap_later(tracer: subprocess.Popen[bytes]) -> None:
    _TRACERS[:] = [each for each in (*_TRACERS, tracer) if each.poll() is None]


_TRACERS: list[subprocess.Popen[bytes]] = []
"""A tracer ends after its thread does, so the next one's start collects its exit status."""


def _install_filter(libc: ctypes.CDLL) -> bool:
    code = b"".join(struct.pack("HBBI", *each) for each in _filter())
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    seccomp, set_filter, keep_speculation = _PROCESSORS[platform.machine()][2], 1, 4
    arguments = (*map(ctypes.c_long, (seccomp, set_filter, keep_speculation)), program)
    if libc.syscall(*arguments) == 0:
        return True
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # Only root can do without.
    return bool(libc.syscall(*arguments) == 0)


def _filter() -> Iterator[tuple[int, int, int, int]]:
    """Yield BPF instructions: an operation, where to jump if true and if false, and a value."""
    column, processor, _, newfstatat, clone = _PROCESSORS[platform.machine()]
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, processor), (_RETURN, 0, 0, _TRACE | _OBSTACLE)]
    yield _LOAD, 0, 0, 0
    for row in _CALLS.values():
        if (number := row[column]) is not None:
            yield from [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _TRACE | row[0])]
    # io_uring would open files unseen, and programs fall back on the plain calls.
    yield from [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL_AS_UNKNOWN)]
    # glibc makes fstat of newfstatat, and LeakSanitizer starts its own tracer with clone.
    for number, argument, flag, if_set, if_clear in (
        (newfstatat, 3, _AT_EMPTY_PATH, _ALLOW, _TRACE | _LOOK + _AT),
        (clone, 0, _CLONE_UNTRACED, _TRACE | _OBSTACLE, _ALLOW),
    ):
        yield from [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * argument)]
        yield from [(_IF_BITS, 0, 1, flag), (_RETURN, 0, 0, if_set), (_RETURN, 0, 0, if_clear)]
    yield _RETURN, 0, 0, _ALLOW
