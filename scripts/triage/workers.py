"""Runs models on one wheel in a separate process, so that a crash or a hang ends only that."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import pairs
import values
import watch
from values import Arrays

CPU = "CPUExecutionProvider"
# Idle threads would take the cores from the next load. The user's options come later, and win.
_NO_SPINNING = "--session-option=session.intra_op.allow_spinning=0"


class Worker:
    """Passes requests to probe.py, and starts it again when it has died."""

    def __init__(self, side: pairs.Side, folder: Path, options: list[str]) -> None:
        self.side, self.folder, self.options = side, folder, options
        self.timeout_s = side.timeout_s
        self.process: subprocess.Popen[str] | None = None
        folder.mkdir()

    def start(self) -> subprocess.Popen[str]:
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.process = self.side.start(Path(__file__).with_name("probe.py"), **pipes)
        return self.process

    def stop(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None

    def ask(self, request: str, *arguments: object) -> dict[str, Any]:
        """Return the answer. Its `error` is empty if all went well."""
        process = self.start()
        assert process.stdin
        assert process.stdout
        words = [request, _NO_SPINNING, *self.options, f"--out={self.folder}", *map(str, arguments)]
        with contextlib.suppress(OSError):  # It has died, which is reported below.
            line = json.dumps(words).encode() + b"\n"
            while line:
                line = line[os.write(process.stdin.fileno(), line) :]
        stage = None
        while True:
            end = time.monotonic() + self.timeout_s
            watchdog = threading.Timer(self.timeout_s, process.kill)
            if stage:  # Only the runtime's own work is held to the limit.
                watchdog.start()
            try:
                text = process.stdout.readline()
            finally:
                watchdog.cancel()
            if not text:
                status = None if stage and time.monotonic() >= end else process.wait()
                self.stop()
                symptom, error = watch.ending(status, stage, self.timeout_s)
                return {"error": error, "symptom": symptom if stage or status != 1 else ""}
            if isinstance(stage := json.loads(text), dict):
                return stage

    def with_data(self, request: str, model: Path, data: Arrays, *options: str) -> dict[str, Any]:
        values.save(file := self.folder / "given.npz", data)
        return self.ask(request, model, *options, "--data", file)

    def outputs(self, model: Path, inputs: Arrays, *options: str) -> Arrays | None:
        """Return the model's outputs, or None if it fails."""
        failed = self.with_data("outputs", model, inputs, *options)["error"]
        return None if failed else values.load(self.folder / "data.npz")
