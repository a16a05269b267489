"""Run Python with these arguments, and send it SIGTERM when anything comes on standard input.

A launcher passes its input on, but not always a signal: srun answers SIGTERM by killing its tasks.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys


def watch(task: int) -> None:
    with contextlib.suppress(OSError):
        while not select.select([0], [], [], 0.5)[0]:
            os.kill(task, 0)  # It raises once the task has ended.
        if os.read(0, 1):
            os.kill(task, signal.SIGTERM)


def main() -> None:
    task, nothing = os.getpid(), os.open(os.devnull, os.O_RDWR)
    if not (child := os.fork()):
        if not os.fork():  # The watcher is no child of the task, and holds none of its output.
            os.dup2(nothing, 1)
            os.dup2(nothing, 2)
            watch(task)
        os._exit(0)
    os.waitpid(child, 0)
    os.dup2(nothing, 0)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


main()
