import os
import shutil

import pytest

from noxyard import OUT, Unkeyed, call
from noxyard.core.runners.watching import unsupported
from tests.support import steps
from tests.support.desk import PYTHON, Desk


def chain(plan):
    copied = plan.call("copy", steps.copy, plan.inputs.root / "in.txt")
    measured = plan.call("length", steps.length, copied.out / "copy.txt")
    plan.gate("short", steps.at_most, measured.out / "length.txt", 5)


@pytest.fixture
def source(desk):
    source = desk.write("in.txt", "one")
    first = desk.run(chain)
    assert first.ran == ["copy", "length", "short"]
    assert first["copy"].reason == "it has not run before"
    return source


def test_a_second_run_skips_all_and_shows_the_numbers_again(desk, source):
    source.touch()
    again = desk.run(chain)
    assert (again.status, again.ran) == ("passed", [])
    assert again["short"].verdict.measures[0].value == 3


def test_an_edit_that_keeps_size_and_time_is_seen_and_stops_where_outputs_are_equal(desk, source):
    before = source.stat()
    desk.run(chain)
    source.write_text("two")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    again = desk.run(chain)
    assert again.ran == ["copy", "length"]
    assert again["copy"].reason == "in.txt changed"
    assert again["length"].reason == "the output of copy changed"


def test_going_back_to_the_input_before_costs_nothing(desk, source):
    source.write_text("four")
    desk.run(chain)
    source.write_text("one")
    assert desk.run(chain).ran == []


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda file: file.write_text("9"), "its output was changed"),
        (lambda file: file.with_name("extra").touch(), "its output was changed"),
        (lambda file: shutil.rmtree(file.parent), "its output is gone"),
    ],
)
def test_a_damaged_output_is_made_again(desk, source, damage, reason):
    damage(next(desk.workdir.glob("steps/length/*/length.txt")))
    again = desk.run(chain)
    assert (again.ran, again["length"].reason) == (["length"], reason)


def test_a_moved_project_keeps_its_results(desk, source, tmp_path):
    moved = Desk(tmp_path / "else where")
    shutil.copytree(desk.folder, moved.folder, dirs_exist_ok=True)
    assert moved.run(chain).ran == []


def test_force_runs_everything(desk, source):
    again = desk.run(chain, "--force")
    assert again.ran == ["copy", "length", "short"]
    assert again["short"].reason == "--force"


def test_only_runs_one_step_and_names_the_stale_ones(desk, source):
    source.write_text("far too long")
    again = desk.run(chain, "--only", "short")
    assert (again.status, again.ran) == ("passed", ["short"])
    assert "stale" in again["copy"].reason
    assert any("copy is stale" in warning for warning in again.record.warnings)
    assert desk.run(chain).status == "failed"


def test_only_can_hold_one_step_back_while_the_rest_go_as_usual(desk, source):
    source.write_text("four")
    again = desk.run(chain, "--only", "!length")
    # Where nothing can be watched, any file of the project reruns the gate.
    assert again.ran == (["copy", "short"] if unsupported() else ["copy"])
    assert "stale" in again["length"].reason


def test_only_is_no_way_round_a_failed_step(desk):
    def job(plan):
        made = plan.call("make", steps.write, "a")
        check = plan.call("check", steps.fail_if, plan.folder(desk.folder / "flag"), remember=False)
        plan.call("upload", steps.names, check.out)
        plan.artifact("pack", made.out, after=[check])

    desk.run(job)
    desk.write("flag", "")
    desk.run(job)
    for only in ("upload", "artifact:pack", "!check"):
        assert "check, which failed last time" in desk.run(job, "--only", only).record.error
    assert desk.run(job, "--only", "make").status == "passed"


def test_only_needs_earlier_outputs_and_a_real_name(desk):
    desk.write("in.txt", "one")
    assert "no last output" in desk.run(chain, "--only", "short")["copy"].error
    assert "Did you mean length?" in desk.run(chain, "--only", "lenght").record.error


def test_a_run_after_a_failure_starts_at_the_failed_step(desk):
    flag = desk.write("../flag", "").resolve()

    def job(plan):
        first = plan.call("first", steps.write, "a")
        flaky = plan.call("flaky", steps.fail_if, plan.folder(flag), after=[first])
        plan.call("later", steps.names, flaky.out)
        plan.call("other", steps.write, "b")

    failed = desk.run(job)
    assert failed.statuses == {
        "first": "ran",
        "flaky": "failed",
        "later": "blocked",
        "other": "ran",
    }
    assert (failed["later"].reason, failed.status) == ("flaky failed", "failed")
    flag.unlink()
    resumed = desk.run(job)
    assert resumed.ran == ["flaky", "later"]
    assert resumed["flaky"].reason == "it did not pass last time"


def test_a_failure_under_force_is_not_hidden_by_the_pass_before_it(desk):
    def job(plan):
        plan.call("flaky", steps.fail_if, plan.folder(desk.folder / "flag"))

    desk.run(job)
    desk.write("flag", "")
    assert desk.run(job, "--force").status == "failed"
    assert desk.run(job).status == "failed"


def test_a_false_success_is_never_remembered(desk):
    def job(plan):
        check = call(steps.says, OUT / "said.txt", "close")
        plan.run("tool", *PYTHON, "print('far')", stdout="said.txt", check=check)

    assert [desk.run(job)["tool"].status for _ in range(2)] == ["failed", "failed"]


def test_a_step_whose_input_changed_while_it_ran_is_not_remembered(desk):
    file = desk.write("in.txt", "one")

    def job(plan):
        plan.call("racy", steps.edits_and_restores, file)

    assert "changed while it ran" in desk.run(job).record.warnings[0]
    assert desk.run(job).ran == ["racy"]


def test_declared_variables_count_and_unkeyed_values_do_not(desk, monkeypatch):
    jobs = iter(range(9))

    def job(plan):
        plan.run("tool", *PYTHON, "pass", Unkeyed(next(jobs)), pass_env=["FLAVOUR"])
        plan.call("measure", steps.write, "x", remember=False)

    desk.run(job)
    monkeypatch.setenv("UNRELATED", "1")
    assert desk.run(job).ran == ["measure"]
    monkeypatch.setenv("FLAVOUR", "1")
    assert desk.run(job)["tool"].reason == "the variable FLAVOUR changed"


def test_steps_on_one_state_folder_follow_each_other(desk):
    words = {"configure": "A"}

    def job(plan):
        tree = plan.state("tree", "release")
        configure = plan.call("configure", steps.appends, tree, words["configure"])
        plan.call("build", steps.appends, tree, "b", after=[configure])

    for word in "AABA":
        words["configure"] = word
        desk.run(job)
    trail = next(desk.workdir.glob("state/*/trail"))
    assert trail.read_text() == "AbBb"
    shutil.rmtree(trail.parent)
    assert desk.run(job).ran == []
    assert desk.run(job, "--force").ran == ["configure", "build"]


def test_a_step_runs_again_when_its_code_or_a_helper_of_it_changes(yard):
    yard.write("helper.py", "def word():\n    from words import WORD\n    return WORD")
    yard.write("words.py", "WORD = 'a'")
    yard.write(
        "noxfile.py",
        """
        import noxyard, helper
        def say(ctx): ctx.log(helper.word())
        @noxyard.pipeline()
        def job(plan): plan.call("say", say)
        noxyard.register(job)
        """,
    )
    yard.passes("job")
    yard.write("words.py", "WORD = 'other'")
    yard.passes("job")
    assert yard.steps("job")["say"]["reason"] == "its code changed"


def test_a_shared_step_is_attempted_once_in_a_nox_call(desk):
    def one(plan):
        plan.call("shared", steps.appends, plan.folder(desk.folder, writable=True), "x")
        plan.call("flaky", steps.fail_if, plan.folder(desk.write("flag", "")))

    def two(plan):
        one(plan)

    desk.launch(one, two, options=["--force"])
    assert (desk.folder / "trail").read_text() == "x"
    assert desk.statuses("two") == {"shared": "skipped", "flaky": "failed"}
    assert "just failed in one" in desk.steps("two")["flaky"]["error"]
