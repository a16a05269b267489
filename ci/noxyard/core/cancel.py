"""Stops blocking work when the run is cancelled or a step times out."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from noxyard.errors import Cancelled

GRACE_S = 1.5
"""How long a stopped step may take to end by itself. Under `-j`, nox allows two seconds."""

T = TypeVar("T")


class CancelToken:
    """Tells a step to stop, because the run was cancelled or the step has timed out."""

    def __init__(
        self, cancelled: threading.Event | None = None, timeout_s: float = float("inf")
    ) -> None:
        self.cancelled = cancelled or threading.Event()
        self._deadline = time.monotonic() + timeout_s

    @property
    def due(self) -> bool:
        return self.cancelled.is_set() or time.monotonic() > self._deadline

    def check(self) -> None:
        if self.due:
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        self.cancelled.wait(max(0.0, min(seconds, self._deadline - time.monotonic())))
        self.check()


class Task(threading.Thread, Generic[T]):
    """Runs blocking work on its own thread, so that the caller can still be cancelled."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._work = work
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self.value = self._work()
        except BaseException as error:  # Even a step's sys.exit(0) must reach the engine.
            self.error = error

    def result(self, cancel: CancelToken, grace_s: float = 0.0) -> T:
        """Return the work's result. After a cancellation, wait `grace_s` and abandon the thread."""
        while self.is_alive():
            self.join(0.05)
            if cancel.due and self.is_alive():
                self.join(grace_s)
                raise Cancelled
        if self.error:
            raise self.error
        return self.value


@contextlib.contextmanager
def on_signals(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Call `handle` on a termination signal. By default, SIGTERM would skip all clean-up."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    # Under nohup, a hang-up is meant to be ignored.
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    before = {
        n: signal.signal(n, lambda number, _: handle(signal.Signals(number))) for n in numbers
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def signals_interrupt() -> contextlib.AbstractContextManager[None]:
    """Make every termination signal in the block raise `KeyboardInterrupt`, as Ctrl-C does."""

    def interrupt(_: object) -> None:
        raise KeyboardInterrupt

    return on_signals(interrupt)
