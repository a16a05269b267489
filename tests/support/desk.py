"""Runs pipelines in the test's own process: the real engine, without nox's start-up."""

import sys
import time
from pathlib import Path

import psutil

from noxyard import pipeline
from noxyard.cli import launcher
from noxyard.core.records import RunRecord
from tests.support.yard import Yard

PYTHON = (sys.executable, "-S", "-c")


class Desk(Yard):
    def __init__(self, folder: Path):
        super().__init__(folder / "project", folder / "cache")

    def launch(self, *bodies, options=(), variants=(None,)):
        launcher._shared_call.cache_clear()
        args = ("--cache-dir", str(self.cache), *map(str, options))
        for body in bodies:
            made = body if hasattr(body, "forms") else pipeline()(body)
            for variant in variants:
                launcher.launch(made.name, made, variant, args, self.folder, self.folder)
        return made.name

    def run(self, body, *options):
        name = self.launch(body, options=options)
        return Outcome(RunRecord.read(self.workdir / "latest" / f"{name}.json"))


class Outcome:
    def __init__(self, record):
        self.record = record
        self.status = record.status
        self.ran = [step.name for step in record.steps if step.status == "ran"]
        self.statuses = {step.name: step.status for step in record.steps}

    def __getitem__(self, name):
        return next(step for step in self.record.steps if step.name == name)

    def log(self, name):
        return Path(self[name].log).read_text("utf-8")


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
