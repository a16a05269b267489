"""Runs pipelines in the test's own process: the real engine, without nox's start-up."""

import sys
import time
from pathlib import Path

import psutil

from noxyard import pipeline
from noxyard.cli import sessions
from noxyard.core.records import RunRecord
from noxyard.core.run import Invocation
from tests.support.yard import Yard

PYTHON = (sys.executable, "-S", "-c")


def call_in(folder, *args):
    """The call that these options make, when they are typed beside a noxfile in `folder`."""
    sessions._parsed.cache_clear()
    return Invocation(*sessions._parsed(tuple(map(str, args)), folder / "noxfile.py", folder))


class Desk(Yard):
    def __init__(self, folder: Path):
        super().__init__(folder / "project", folder / "cache")
        self.noxfile = self.folder / "noxfile.py"

    def launch(self, *bodies, options=(), variants=(None,)):
        sessions._parsed.cache_clear()
        args = ("--cache-dir", str(self.cache), *map(str, options))
        for body in bodies:
            made = body if hasattr(body, "forms") else pipeline()(body)
            for variant in variants:
                sessions.launch(made.name, made, variant, args, self.noxfile, self.folder)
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
