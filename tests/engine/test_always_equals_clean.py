"""Whatever happened before, a run gives what a run in an empty work folder would."""

import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from noxyard import NoxyardError, Unkeyed
from tests.support.desk import Desk
from tests.support.neighbours import EDITS, Neighbours, add_prying_steps

NAMES = st.sampled_from(["a", "b", "c", "deep/d"])
STEPS = st.sampled_from(["gather", "shout", "count", "both"])
FAULTS = Unkeyed({})


def fault(ctx, step):
    """Leaves half an output, as a tool that dies would."""
    if step in FAULTS.value:
        (ctx.out / "text").write_text("half")
        if FAULTS.value[step] == "fail":
            raise NoxyardError("Failed on purpose.")
        signal.raise_signal(signal.SIGINT)
        ctx.sleep(600)


def listing(folder):
    files = sorted(each for each in folder.rglob("*") if each.is_file())
    return "".join(f"{each.relative_to(folder).as_posix()}={each.read_text()};" for each in files)


def gather(ctx, folder):
    fault(ctx, "gather")
    (ctx.out / "text").write_text(listing(folder))


def shout(ctx, file, tree):
    (tree / "loud").write_text("half")
    fault(ctx, "shout")
    (tree / "loud").write_text(file.read_text().upper())


def count(ctx, file):
    fault(ctx, "count")
    (ctx.out / "text").write_text(str(len(file.read_text())))


def both(ctx, tree, number):
    fault(ctx, "both")
    (ctx.out / "text").write_text((tree / "loud").read_text() + number.read_text())


def diamond(plan):
    gathered = plan.call("gather", gather, plan.inputs.root / "sources").out / "text"
    tree = plan.state("tree")
    loud = plan.call("shout", shout, gathered, tree)
    number = plan.call("count", count, gathered, shared=True).out / "text"
    plan.artifact("result", plan.call("both", both, tree, number, after=[loud]).out)


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = Path(tempfile.mkdtemp())
        self.desk = Desk(self.scratch)
        self.sources = self.desk.write("sources/a", "x").parent
        self.desk.run(diamond)

    def teardown(self):
        try:
            self.run_equals_a_clean_run()
        finally:
            shutil.rmtree(self.scratch)

    @rule(name=NAMES, text=st.sampled_from(["x", "y", "zz"]), keep_time=st.booleans())
    def edit(self, name, text, keep_time):
        file = self.sources / name
        before = file.stat() if file.exists() else None
        self.desk.write(f"sources/{name}", text)
        if before and keep_time and os.name == "posix":
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    @rule(old=NAMES, new=NAMES)
    def rename(self, old, new):
        if (self.sources / old).exists():
            (self.sources / new).parent.mkdir(exist_ok=True)
            (self.sources / old).replace(self.sources / new)

    @rule(name=NAMES)
    def delete(self, name):
        (self.sources / name).unlink(missing_ok=True)

    @rule(name=NAMES)
    def touch(self, name):
        if (self.sources / name).exists():
            (self.sources / name).touch()

    @rule(step=STEPS, how=st.sampled_from(["fail", "interrupt"]), force=st.booleans())
    def run_with_a_fault(self, step, how, force):
        FAULTS.value[step] = how
        try:
            outcome = self.desk.run(diamond, *["--force"] * force)
            assert (outcome.status == "passed") == (outcome[step].status == "skipped")
        except KeyboardInterrupt:
            assert self.desk.record("diamond")["status"] == "cancelled"
        finally:
            FAULTS.value.clear()

    @precondition(lambda self: self.stored())
    @rule(number=st.integers(0, 200), remove=st.booleans())
    def damage(self, number, remove):
        file = self.stored()[number % len(self.stored())]
        if remove:
            file.unlink()
        else:
            file.write_bytes(b"?" * file.stat().st_size)

    def stored(self):
        patterns = ("steps/*/*/text", "steps/*/*.json", "last/*", "hashes/*", "artifacts/*/*")
        bases = (self.desk.workdir, self.desk.cache)
        found = [each for base in bases for pattern in patterns for each in base.glob(pattern)]
        return sorted(found, key=lambda each: (len(each.parts), each.stat().st_mtime_ns))

    @rule()
    def run_equals_a_clean_run(self):
        assert self.desk.run(diamond).status == "passed"
        text = listing(self.sources)
        assert (self.desk.artifact("result") / "text").read_text() == f"{text.upper()}{len(text)}"
        assert self.desk.run(diamond).ran == []


class Prying(RuleBasedStateMachine):
    """Steps that declare nothing, with edits that pile up or are undone between the runs."""

    def __init__(self):
        super().__init__()
        self.scratch = Path(tempfile.mkdtemp())
        self.desk = Desk(self.scratch)
        self.near = Neighbours(self.desk.folder)

    def teardown(self):
        shutil.rmtree(self.scratch)

    @rule(edits=st.lists(st.sampled_from(EDITS), min_size=1, max_size=2), force=st.booleans())
    def run_equals_a_clean_run(self, edits, force):
        for each in edits:
            self.near.edit(each)
        with mock.patch.dict(os.environ, self.near.variables):
            assert self.desk.run(add_prying_steps, *["--force"] * force).status == "passed"
            self.near.check(self.desk.artifact("near"))
            assert self.desk.run(add_prying_steps).ran == []


@pytest.mark.needs("posix", "make")
class TestPrying(Prying.TestCase):
    settings = settings(max_examples=2, stateful_step_count=6)


@pytest.mark.needs("posix", "make")
@pytest.mark.parametrize("edit", EDITS)
def test_each_undeclared_change_and_its_undoing_give_a_clean_runs_result(desk, edit):
    near = Neighbours(desk.folder)
    for _ in range(3):
        near.edit(edit)
        with mock.patch.dict(os.environ, near.variables):
            assert desk.run(add_prying_steps).status == "passed"
        near.check(desk.artifact("near"))


TestProject = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")(
    Project.TestCase
)
TestProject.settings = settings(max_examples=10, stateful_step_count=14)
