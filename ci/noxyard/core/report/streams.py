"""Writes to standard output and error, and masks the secrets that others print there."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast

from noxyard.core.cancel import GRACE_S
from noxyard.core.files import shipped_folder
from noxyard.core.secrets import Secrets

_END = "\0noxyard: the steps have ended\n"
_copies: dict[int, TextIO] = {}
"""Where standard output and error really lead, by their descriptors."""


class Stream:
    """Unbuffered output that cannot fail a run: if the reader has gone, the run goes on."""

    def __init__(self, file: TextIO | None) -> None:
        self._printed = file
        self._file: TextIO | None = getattr(file, "direct", file)
        self.encoding = getattr(file, "encoding", None) or "utf-8"

    @property
    def is_terminal(self) -> bool:
        return self._file is not None and not self._file.closed and self._file.isatty()

    def fileno(self) -> int:
        return self._printed.fileno() if self._printed else -1

    def write(self, data: bytes) -> None:
        if self._file is None:
            return
        try:
            if isinstance(self._printed, _MaskedOutput):
                self._printed.flush()
            if hasattr(self._file, "buffer"):
                _write_all(self._file, data)
            else:
                self._file.write(data.decode(self.encoding, errors="replace"))
        except (OSError, ValueError):
            # Python flushes once more as it exits, and would turn the failure into status 120.
            with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123
                for descriptor in (self._file.fileno(), self.fileno()):
                    os.dup2(null.fileno(), descriptor)
            self._file = None


class TextStream:
    """A `Stream` as the text file that rich wants. What the terminal cannot show becomes `?`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.encoding = stream.encoding
        self.fileno = stream.fileno

    def isatty(self) -> bool:
        return self._stream.is_terminal

    def write(self, text: str) -> int:
        self._stream.write(text.encode(self.encoding, errors="replace"))
        return len(text)

    def flush(self) -> None:
        pass


def _write_all(file: TextIO, data: bytes) -> None:
    """Write every byte, also to a pipe that a process such as Node.js has made non-blocking."""
    rest = memoryview(data)
    while True:
        try:
            file.flush()
            if not rest:
                return
            written = file.buffer.write(rest)
        except BlockingIOError as error:
            written = getattr(error, "characters_written", 0)
        rest = rest[written or 0 :]
        if not written:
            time.sleep(0.01)


class _MaskedOutput:
    """Stands in for standard output or error, and masks the text that is printed there.

    What has been masked already, such as the console's output, goes to `direct`.
    """

    def __init__(self, file: TextIO, direct: TextIO, secrets: Secrets, as_text: bool) -> None:
        self._file, self.direct, self.secrets, self._as_text = file, direct, secrets, as_text
        self._stream = Stream(direct)  # It does not fail if the reader, such as `head`, has gone.
        self._held = ""
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        # A plan may declare a secret after printing it, so a pipeline's text waits for a flush.
        ours = str(sys._getframe(1).f_globals.get("__name__")).startswith("noxyard.")
        planning = not ours and threading.current_thread() is threading.main_thread()
        with self._lock:
            self._held += text
            if "\n" in text and not planning:
                self._release(self._held.rindex("\n") + 1)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        with self._lock:
            self._held += "".join(lines)

    def flush(self) -> None:
        with self._lock:
            self._release(len(self._held))
            if not self._as_text:
                Stream(self._file).write(b"")  # Flush what was written to `buffer`.

    def _release(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if not self._as_text:
            self._stream.write(
                self.secrets.mask(text).encode(self._stream.encoding, "backslashreplace")
            )
        elif text:
            self._file.write(self.secrets.mask(text))
            self._file.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@contextlib.contextmanager
def masked_prints(secrets: Secrets, *, as_text: bool = False) -> Iterator[None]:
    """Mask what Python code prints. With `as_text`, it goes through the present files' `write`."""
    with contextlib.ExitStack() as held:
        for file, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            direct = getattr(file, "direct", None) or _own_copy(file)
            masked = _MaskedOutput(file, direct, secrets, as_text)
            held.callback(masked.flush)
            held.enter_context(redirect(cast("TextIO", masked)))
        yield


def _own_copy(file: TextIO) -> TextIO:
    """Open the process's own output again, on a descriptor that `masked_descriptors` leaves."""
    if file is None or file not in (sys.__stdout__, sys.__stderr__):
        return file
    Stream(file).write(b"")  # What it holds comes first.
    if (number := file.fileno()) not in _copies:
        _copies[number] = os.fdopen(os.dup(number), "w", encoding=file.encoding, closefd=False)
    return _copies[number]


@contextlib.contextmanager
def still_masking(display: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    """Show one of rich's live displays, and go on masking what is printed meanwhile.

    rich replaces standard output and error with files of its own, which print above the display.
    """
    secrets = sys.stdout.secrets if isinstance(sys.stdout, _MaskedOutput) else None
    with display, masked_prints(secrets, as_text=True) if secrets else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def masked_descriptors(secrets: Secrets) -> Iterator[None]:
    """Also mask what child processes and native code write to standard output and error."""
    # Two descriptors that lead to one place share a mask, which keeps their lines in order.
    places: dict[object, list[int]] = {}
    for descriptor in _copies if secrets.masks else ():
        found = os.fstat(descriptor)
        place = (found.st_dev, found.st_ino) if found.st_ino else descriptor
        places.setdefault(place, []).append(descriptor)
    with contextlib.ExitStack() as held:
        for descriptors in places.values():
            held.enter_context(_through_mask(descriptors, secrets))
        if places:
            held.callback(_flush_buffers)
        yield


def _flush_buffers() -> None:
    """Write what Python's and C's buffers hold, which would otherwise leave unmasked at exit."""
    import ctypes

    for file in (sys.__stdout__, sys.__stderr__):
        Stream(file).write(b"")
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)


@contextlib.contextmanager
def _through_mask(descriptors: list[int], secrets: Secrets) -> Iterator[None]:
    """Lead descriptors through a process that masks them.

    A thread would not do. Native code that holds the GIL would fill the pipe and wait for ever, and
    the last words of a crash would be lost.
    """
    program = shipped_folder("scripts") / "machine" / "mask_output.py"
    masks = {os.fsencode(text).decode("latin-1"): shown for text, shown in secrets.masks.items()}
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", program],
        stdin=subprocess.PIPE,
        stdout=_copies[descriptors[0]],
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not end it before the writers.
    )
    assert process.stdin
    process.stdin.write(json.dumps([_END, masks]).encode() + b"\n")
    process.stdin.flush()
    for descriptor in descriptors:
        os.dup2(process.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor in descriptors:
            os.dup2(_copies[descriptor].fileno(), descriptor)
        # A daemon may still hold the pipe, so closing it would not end the input.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(_END.encode(), GRACE_S)
