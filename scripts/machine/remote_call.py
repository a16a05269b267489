"""Runs one call for `--on`, and stops it when told to, or when the caller is no longer heard.

It starts in the project's folder, and talks in lines of JSON. Its argument is how many seconds of
silence mean that the connection is lost.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

GRACE_S = 20
SENT = Path("sent.json")

inbox: queue.Queue[dict[str, Any]] = queue.Queue()
outbox: queue.Queue[dict[str, Any]] = queue.Queue(maxsize=256)
stop, lost = threading.Event(), threading.Event()
last_heard = time.monotonic()


def listen() -> None:
    global last_heard
    with contextlib.suppress(OSError, ValueError):
        for line in sys.stdin.buffer:
            last_heard, message = time.monotonic(), json.loads(line)
            if "stop" in message:
                stop.set()
            elif message:
                inbox.put(message)
    lost.set()


def speak() -> None:
    with contextlib.suppress(OSError):
        while True:
            sys.stdout.buffer.write(json.dumps(outbox.get()).encode() + b"\n")
            sys.stdout.buffer.flush()
    lost.set()


def connected() -> bool:
    if time.monotonic() - last_heard > float(sys.argv[1]):
        lost.set()
    return not lost.is_set()


def say(**message: Any) -> None:
    """Send a message. If the caller is gone, drop it, so that the run never blocks."""
    while connected():
        with contextlib.suppress(queue.Full):
            return outbox.put(message, timeout=0.2)
    return None


def hear() -> dict[str, Any]:
    while connected():
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=0.2)
    os._exit(0)  # Python would wait for the thread that reads.


def take(lock: int) -> None:
    """Wait for the project's lock, since another call would change this one's files."""
    waiting = False
    while connected():
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not waiting:
            say(output="Waiting for an earlier call of this project to end there.\n")
        waiting = True
        time.sleep(0.2)
    return None


def remove(names: list[str]) -> None:
    for file in (Path("files" + name) for name in names):
        if any(map(os.path.islink, file.parents)):
            continue  # What a link leads to is another file.
        with contextlib.suppress(OSError):
            file.rmdir() if file.is_dir() and not file.is_symlink() else file.unlink()
            os.removedirs(file.parent)


def make_way(folders: list[str]) -> None:
    """Remove each file or link that stands where a folder must be, from the top down."""
    for path in sorted(Path("files" + name) for name in folders):
        if path.is_symlink() or path.is_file():
            path.unlink()


def run(call: dict[str, Any]) -> dict[str, Any]:
    before = set(Path().glob("work/runs/*"))

    def new_runs() -> list[str]:
        return sorted(each.name for each in set(Path().glob("work/runs/*")) - before)

    Path(call["cwd"]).mkdir(parents=True, exist_ok=True)
    env = {**os.environ, **call["env"]}
    try:
        child = subprocess.Popen(
            call["argv"],
            cwd=call["cwd"],
            env=env,
            stdin=subprocess.PIPE if call["stoppable"] else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        say(output=f"Cannot start {call['argv'][0]!a}: {error.strerror}.\n")
        return {"status": 127, "runs": []}

    def relay() -> None:
        assert child.stdout
        while chunk := os.read(child.stdout.fileno(), 65536):
            say(output=chunk.decode("latin-1"))

    # A launcher may end before the run that it started has, so the end of the output counts.
    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    while reader.is_alive() and connected() and not stop.is_set():
        reader.join(0.1)
    if child.stdin and reader.is_alive():
        with contextlib.suppress(OSError):
            os.write(child.stdin.fileno(), b"stop\n")
        reader.join(2)
        if new_runs():  # A job that is still in the queue has no record to finish.
            reader.join(GRACE_S)
    for number in (signal.SIGTERM, signal.SIGKILL):
        if reader.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, number)
            reader.join(GRACE_S)
    if child.stdin:
        child.stdin.close()
    return {"status": child.wait(), "runs": new_runs()}


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: lost.set())
    for work in (listen, speak):
        threading.Thread(target=work, daemon=True).start()
    take(os.open("lock", os.O_CREAT | os.O_RDWR, 0o600))
    say(
        ready={
            "folder": str(Path.cwd()),
            "sent": json.loads(SENT.read_text()) if SENT.exists() else [],
        }
    )
    while True:
        message = hear()
        if "files" in message:
            remove(message["gone"])
            make_way(message["parents"])
            SENT.with_suffix(".new").write_text(json.dumps(message["files"]))
            SENT.with_suffix(".new").replace(SENT)
            for folder in message["folders"]:
                Path(folder).mkdir(parents=True, exist_ok=True)
            Path("empty.toml").touch()
            say(cleared=True)
        else:
            say(ended=run(message))


main()
