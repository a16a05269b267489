"""`run_plan` on its own: no nox, no options parser and no console."""

import pytest

from noxyard import Plan
from noxyard.core.actions.execution import RunOptions
from noxyard.core.config import Config
from noxyard.core.engine.run import run_plan
from noxyard.core.facts import Facts
from noxyard.core.plan import Inputs
from tests.support import steps


@pytest.fixture
def plan(tmp_path):
    folders = (tmp_path, tmp_path, tmp_path / "work", tmp_path / "cache")
    return Plan(
        "job", None, "host", None, Inputs(Config(), Facts(), *folders, None, lambda _: None)
    )


def statuses(record):
    return [step.status for step in record.steps]


def test_it_takes_a_plan_and_gives_a_record(plan, capfd):
    text = plan.call("write", steps.write, "words").out / "text.txt"
    plan.gate("read", steps.says, text, "absent")
    assert statuses(run_plan(plan)) == ["ran", "failed"]
    assert statuses(run_plan(plan)) == ["skipped", "failed"]
    forced = run_plan(plan, RunOptions(force=True))
    assert (forced.status, statuses(forced)) == ("failed", ["ran", "failed"])
    assert (plan.inputs.workdir / "runs" / forced.id / "report.html").is_file()
    assert capfd.readouterr().out == ""


def test_steps_with_alike_names_share_no_log_and_no_folder(plan):
    for name in ("a:b", "a_b", "A b"):
        plan.call(name, steps.write, name)
    logs = {step.log.lower() for step in run_plan(plan).steps}
    folders = {file.parts[-3].lower() for file in plan.inputs.workdir.glob("steps/*/*/text.txt")}
    assert (len(logs), len(folders)) == (3, 3)


def takes_its_turn(ctx, tree):
    (tree / "busy").touch(exist_ok=False)
    ctx.sleep(0.2)
    (tree / "busy").unlink()


def test_background_steps_take_turns_in_a_kept_folder(plan):
    for name in "ab":
        plan.call(name, takes_its_turn, plan.state("tree"), background=True)
    assert statuses(run_plan(plan)) == ["ran", "ran"]
