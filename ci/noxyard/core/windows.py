"""Wraps the few Windows API calls that Python lacks. Import this only on Windows."""

from __future__ import annotations

import ctypes
import sys
import time
from ctypes import wintypes
from pathlib import Path

assert sys.platform == "win32"

CREATE_SUSPENDED = 0x4

_KILL_ON_JOB_CLOSE = 0x2000
_JOB_ACCOUNTING, _JOB_EXTENDED_LIMITS = 1, 9
_PROCESS_TERMINATE_SET_QUOTA_RESUME = 0x1 | 0x100 | 0x800
_CTRL_BREAK = 1
_READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING = 0x80, 0x7, 3
_FOLDERS_TOO, _THE_LINK_ITSELF = 0x02000000, 0x00200000
_FILE_BASIC_INFO = 0
_UNIX_EPOCH = 116_444_736_000_000_000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_ntdll = ctypes.WinDLL("ntdll")
for _function in (_kernel.CreateJobObjectW, _kernel.OpenProcess, _kernel.CreateFileW):
    _function.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("scheduling", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("page_faults", wintypes.DWORD),
        ("started", wintypes.DWORD),
        ("active", wintypes.DWORD),
        ("terminated", wintypes.DWORD),
    )


def _checked(result: int | None) -> int:
    if not result or result == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class JobObject:
    """Holds a process and its descendants. Windows ends them all when noxyard exits or dies."""

    def __init__(self, suspended_pid: int) -> None:
        """Add a suspended process and resume it, so that no child starts outside the job."""
        self._pid = suspended_pid
        self._job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
        _checked(
            _kernel.SetInformationJobObject(
                self._job, _JOB_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
            )
        )
        opened = _kernel.OpenProcess(_PROCESS_TERMINATE_SET_QUOTA_RESUME, False, suspended_pid)
        process = wintypes.HANDLE(_checked(opened))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._job, process))
            if _ntdll.NtResumeProcess(process) < 0:
                raise OSError(f"Process {suspended_pid} cannot be resumed")
        finally:
            _kernel.CloseHandle(process)

    def interrupt(self, grace_s: float) -> None:
        """Send Ctrl-Break to the process group, if there is a console, and wait for it to end."""
        if _kernel.GenerateConsoleCtrlEvent(_CTRL_BREAK, self._pid):
            self._wait(grace_s)

    def end(self) -> None:
        _kernel.TerminateJobObject(self._job, 1)
        self._wait(10)  # Until they are gone, the files that they have open cannot be removed.
        _kernel.CloseHandle(self._job)

    def _wait(self, seconds: float) -> None:
        deadline, counts = time.monotonic() + seconds, _Accounting()
        asked = (self._job, _JOB_ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts), None)
        while _kernel.QueryInformationJobObject(*asked) and counts.active:
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)


def change_time_ns(path: str | Path, *, follow: bool) -> int:
    """Return a file's change time. On Windows, `st_ctime_ns` is its creation time instead."""
    flags = _FOLDERS_TOO | (0 if follow else _THE_LINK_ITSELF)
    how = (_READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, flags, None)
    file = wintypes.HANDLE(_checked(_kernel.CreateFileW(str(path), *how)))
    try:
        info = (ctypes.c_int64 * 5)()  # Created, read, written and changed, then the attributes.
        size = ctypes.sizeof(info)
        _checked(_kernel.GetFileInformationByHandleEx(file, _FILE_BASIC_INFO, info, size))
        return max(0, int(info[3]) - _UNIX_EPOCH) * 100
    finally:
        _kernel.CloseHandle(file)
