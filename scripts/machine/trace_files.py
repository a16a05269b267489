"""Records which files a thread, and all that it starts, opens, looks for and lists. Linux only.

    python trace_files.py THREAD_ID IGNORED_PROCESS_ID

It attaches when a line comes on standard input, and answers with an empty one. The thread then
installs a seccomp filter, which stops it for this tracer at the system calls that take a path, and
at no others. When the thread looks for `END`, the findings go to standard output as JSON. The
tracer stays until the last process has gone, because those calls fail when there is no tracer.
"""

from __future__ import annotations

import ctypes
import json
import os
import resource
import stat
import struct
import sys

END = b"/noxyard: the step has ended"

# The filter gives each call one of these numbers, as noxyard/core/runners/watching.py has them.
LOOK, OPEN, OPEN_HOW, EXECUTE, CREATE, CHANGE, RENAME, LIST, CONNECT, OBSTACLE = range(1, 11)
AT, AFTER_ONE = 16, 32

_SEIZE, _CONTINUE, _LISTEN, _SYSCALL_INFO = 0x4206, 7, 0x4208, 0x420E
_FOLLOW_CHILDREN_AND_SECCOMP = 0x2 | 0x4 | 0x8 | 0x80
_EVENT_SECCOMP, _EVENT_STOP, _SIGTRAP, _ANY_CHILD = 7, 128, 5, 0x40000000
_RLIMIT_LOCKS = 10
_CURRENT_FOLDER = 2**32 - 100
_INFO = struct.Struct("32x6QI4x")

_LIBC = ctypes.CDLL(None)
_BUFFER = ctypes.create_string_buffer(4096)
_VIEW = memoryview(_BUFFER)
_IOVEC = ctypes.c_size_t * 2
_HERE, _THERE = _IOVEC(ctypes.addressof(_BUFFER), len(_BUFFER)), _IOVEC()
_read_memory = _LIBC.process_vm_readv
_read_memory.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


class Findings:
    def __init__(self, ignored_process: int) -> None:
        self.seen: dict[bytes, bool] = {}
        """The paths that were read or looked for, and whether each was there at first."""
        self.listed: dict[bytes, list[str]] = {}
        """The folders that were listed, and the names that each had at first."""
        self.written: set[bytes] = set()
        self.made: set[bytes] = set()
        """The paths whose whole content is the step's own work."""
        self.sockets: set[bytes] = set()
        self.obstacle = ""
        """What the step did that does not work while it is traced."""
        self.ended = False
        self._ignored_process = ignored_process
        self._is_ignored: dict[int, bool] = {}
        self._starting: set[int] = set()

    def note(self, thread: int, call: int, arguments: list[int]) -> None:
        kind, arguments = call & 15, arguments[call // AFTER_ONE :]
        path = b"" if kind in (LIST, CONNECT, OBSTACLE) else _path(thread, call, arguments)
        if thread not in self._is_ignored:
            self._is_ignored[thread] = os.path.exists(
                f"/proc/{self._ignored_process}/task/{thread}"
            )
        if path == END:
            self.ended = True
        elif not self._is_ignored[thread]:
            self._note(thread, call, arguments, path)

    def forget(self, thread: int) -> None:
        self._is_ignored.pop(thread, None)

    def _note(self, thread: int, call: int, arguments: list[int], path: bytes) -> None:
        kind, rest = call & 15, arguments[2 if call & AT else 1 :]
        if thread in self._starting:  # The kernel opens a script's interpreter by itself.
            self._starting.remove(thread)
            self._look(os.readlink(b"/proc/%d/exe" % thread))
        if kind == OBSTACLE:
            self.obstacle = "it uses a debugger, a leak checker or another processor's program"
        elif kind == LIST:
            self._list(os.readlink(b"/proc/%d/fd/%d" % (thread, arguments[0] & 0xFFFFFFFF)))
        elif kind == CONNECT:
            if (address := _memory(thread, arguments[1], 110))[:3] == b"\1\0/":
                self.sockets.add(address[2:].partition(b"\0")[0])
        elif not path:
            return
        elif kind == OPEN:
            self._open(path, rest[0])
        elif kind == OPEN_HOW:
            self._open(path, int.from_bytes(_memory(thread, rest[0], 8), sys.byteorder))
        elif kind == CREATE and not os.path.lexists(path):
            self._write(path, replaced=True)
        else:
            self._look(path)
        if kind in (CHANGE, RENAME):
            self._write(path, replaced=False)
        if kind == RENAME:
            self._write(_path(thread, call, rest), replaced=True)
        if kind == EXECUTE:
            self._starting.add(thread)
            if os.geteuid() and os.stat(path).st_mode & stat.S_ISUID:
                self.obstacle = f"it runs {os.fsdecode(path)}, which changes its user"

    def _open(self, path: bytes, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._write(path, replaced=bool(flags & os.O_TRUNC) or not os.path.lexists(path))
        if not flags & os.O_WRONLY:
            self._look(path)

    def _look(self, path: bytes) -> None:
        if path not in self.seen and path not in self.made:
            self.seen[path] = os.access(path, os.F_OK)

    def _list(self, folder: bytes) -> None:
        if folder not in self.listed:
            self.listed[folder] = []
            self.listed[folder] = os.listdir(os.fsdecode(folder))

    def _write(self, path: bytes, *, replaced: bool) -> None:
        self.written.add(path)
        if replaced and path not in self.seen:
            self.made.add(path)

    def report(self) -> None:
        found: dict[str, object] = {"obstacle": self.obstacle}
        found["seen"] = {os.fsdecode(path): there for path, there in self.seen.items()}
        found["listed"] = {os.fsdecode(path): names for path, names in self.listed.items()}
        for name in ("written", "made", "sockets"):
            found[name] = list(map(os.fsdecode, getattr(self, name)))
        self.ended = False
        print(json.dumps(found), flush=True)


def _memory(thread: int, address: int, size: int) -> bytes:
    """Return up to `size` bytes of a thread's memory, which may be at most a page."""
    _THERE[0], _THERE[1] = address, size
    if (count := _read_memory(thread, _HERE, 1, _THERE, 1, 0)) > 0:
        return _VIEW[:count].tobytes()
    file = os.open(b"/proc/%d/mem" % thread, os.O_RDONLY)  # A kernel may lack that quicker call.
    try:
        return os.pread(file, size, address)
    finally:
        os.close(file)


def _path(thread: int, call: int, arguments: list[int]) -> bytes:
    """Return the absolute path that a call names. It is empty for a bare descriptor."""
    folder, address = arguments[:2] if call & AT else (_CURRENT_FOLDER, arguments[0])
    path = _memory(thread, address, 4096).partition(b"\0")[0] if address else b""
    if path[:1] in (b"", b"/"):
        return path
    folder &= 0xFFFFFFFF
    link = b"cwd" if folder == _CURRENT_FOLDER else b"fd/%d" % folder
    return os.readlink(b"/proc/%d/%s" % (thread, link)) + b"/" + path


def main(first: int, ignored_process: int) -> None:
    # noxyard finds a run's leftovers by this limit, and must not end the tracer before them.
    most = resource.getrlimit(_RLIMIT_LOCKS)[1]
    resource.setrlimit(_RLIMIT_LOCKS, (most, most))
    ptrace = _LIBC.ptrace
    ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
    if not sys.stdin.readline() or ptrace(_SEIZE, first, 0, _FOLLOW_CHILDREN_AND_SECCOMP):
        return
    print(flush=True)
    findings, info = Findings(ignored_process), ctypes.create_string_buffer(_INFO.size)
    while True:
        try:
            thread, status = os.waitpid(-1, _ANY_CHILD)
        except ChildProcessError:
            return
        if not os.WIFSTOPPED(status):
            findings.forget(thread)
            continue
        event, signal = status >> 16, os.WSTOPSIG(status)
        if event == _EVENT_SECCOMP:
            ptrace(_SYSCALL_INFO, thread, _INFO.size, info)
            *arguments, call = _INFO.unpack(info)
            try:  # noqa: SIM105 (contextlib takes long to import)
                findings.note(thread, call, arguments)
            except (OSError, OverflowError):
                pass  # The call is about to fail too, or its process has been killed.
        stopped = event == _EVENT_STOP and signal != _SIGTRAP  # As by SIGSTOP; it stays so.
        ptrace(_LISTEN if stopped else _CONTINUE, thread, 0, 0 if event else signal)
        if findings.ended:
            findings.report()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
