import hashlib
import json
import os
import re
import sys
from pathlib import Path

import pytest

from noxyard import (
    EXIT_CODE,
    OUT,
    Hint,
    Needs,
    NoxyardError,
    Secret,
    Settings,
    call,
    join,
    pipeline,
)
from noxyard.core.records import MANIFEST_NAME, Manifest
from tests.support import steps
from tests.support.desk import PYTHON


def alone(desk, add, *options):
    def job(plan):
        add(plan)

    return desk.run(job, *options)


@pytest.mark.parametrize("nothing", [None, True, "passed"])
def test_a_gate_with_no_verdict_fails(desk, nothing):
    outcome = alone(desk, lambda plan: plan.gate("gate", steps.gives, nothing))
    assert outcome.status == "failed"
    assert "no verdict" in outcome["gate"].error


def test_a_step_that_exits_with_zero_does_not_pass(desk):
    outcome = alone(desk, lambda plan: plan.call("quits", steps.exits))
    assert outcome.status == "failed"
    assert "Traceback" in outcome.log("quits")


def test_an_empty_plan_fails(desk):
    assert "has no step" in alone(desk, lambda plan: None).record.error


def test_a_lambda_is_refused_since_its_changes_cannot_be_seen(desk):
    outcome = alone(desk, lambda plan: plan.call("step", lambda ctx: None))
    assert "module-level function" in outcome["step"].error


def test_arguments_stay_text(desk):
    words = ["a b", "$(echo x)", "'\"", "[red]", "*", "é"]
    program = "import sys, json; print(json.dumps(sys.argv[1:]))"
    outcome = alone(desk, lambda plan: plan.run("echo", *PYTHON, program, *words, join("n=", 1)))
    assert json.loads(outcome.log("echo")) == [*words, "n=1"]


def test_a_check_that_takes_the_exit_code_judges_a_failed_command(desk):
    def job(plan):
        for name, wanted in (("expected", 3), ("other", 4)):
            plan.run(
                name, *PYTHON, "raise SystemExit(3)", check=call(steps.exit_is, EXIT_CODE, wanted)
            )

    assert desk.run(job).statuses == {"expected": "ran", "other": "failed"}


@pytest.mark.parametrize(("files", "error"), [("", "No file in"), ("ab", "2 files in")])
def test_one_match_means_exactly_one(desk, files, error):
    def job(plan):
        program = "import sys; [open(f'{sys.argv[1]}/{n}.whl', 'w') for n in sys.argv[2]]"
        made = plan.run("make", *PYTHON, program, OUT, files)
        plan.call("use", steps.length, made.out.one("*.whl"))

    assert error in desk.run(job)["use"].error


def test_a_failure_gets_its_hint_and_first_error(desk):
    program = "print('ok\\na.c:1: error: first\\n' + 'x\\n' * 50 + 'b.c: error: Killed')"
    program += "; raise SystemExit(2)"
    hints = [Hint("Killed$", "Use fewer jobs."), Hint("absent", "Never shown.")]
    outcome = alone(
        desk, lambda plan: plan.run("cc", *PYTHON, program, hints=hints, first_error="error:")
    )
    assert outcome["cc"].hints == ["Use fewer jobs."]
    assert outcome["cc"].first_error.startswith("a.c:1: error: first")
    assert "exited with status 2" in outcome["cc"].error


def test_a_step_may_not_write_into_anothers_output(desk):
    def job(plan):
        plan.call("vandal", steps.scribbles, plan.call("first", steps.write, "a").out)

    assert "output of first changed" in desk.run(job)["vandal"].error


def test_background_steps_run_side_by_side(desk):
    def job(plan):
        place = plan.folder(desk.folder, writable=True)
        plan.call("a", steps.meets, place, "a", "b", background=True, timeout_s=60)
        plan.call("b", steps.meets, place, "b", "a", background=True, timeout_s=60)

    assert desk.run(job).status == "passed"


def test_what_always_runs_gets_a_failed_steps_leavings_and_hides_nothing(desk):
    def job(plan):
        flaky = plan.call("flaky", steps.fail_if, plan.folder(desk.write("flag", "")))
        never = plan.call("never", steps.names, flaky.out)
        plan.artifact("left", flaky.out, never.out / "names.txt", always=True)
        plan.artifact("nothing", never.out, always=True)

    outcome = desk.run(job)
    assert outcome.status == "failed"
    assert (desk.artifact("left") / "left.txt").read_text() == "half"
    assert Manifest.read(desk.artifact("left")).passed == ()
    assert Manifest.read(desk.artifact("nothing")).files == ()


@pytest.mark.needs("posix", "bash")
def test_a_sourced_scripts_exports_reach_a_resumed_step_and_nothing_else_is_saved(
    desk, monkeypatch
):
    monkeypatch.setenv("PRIVATE", "not-for-the-disk")
    script = desk.write("deps.sh", "set -eu; export DAWN='a b\nc'; LOCAL=1; exit 0")

    def job(plan):
        deps = plan.source("deps", script)
        program = "import os; print(repr(os.environ['DAWN']), os.environ.get('LOCAL'))"
        plan.run("test", *PYTHON, program, exports=[deps], remember=False)

    desk.run(job)
    resumed = desk.run(job)
    assert (resumed.ran, resumed.log("test")) == (["test"], "'a b\\nc' None\n")
    assert next(desk.workdir.glob("steps/deps/*/exports")).read_text() == "DAWN=a b\nc\0"


def test_an_artifact_has_sums_modes_and_its_gates_and_is_mended_when_damaged(desk):
    tool = desk.write("tool.sh", "echo")
    tool.chmod(0o755)

    def job(plan):
        text = plan.call("text", steps.write, "words")
        gate = plan.gate("gate", steps.says, text.out / "text.txt", "words")
        plan.artifact("pack", text.out, files={"bin/tool": plan.folder(tool)}, after=[gate])

    desk.run(job)
    folder = desk.artifact("pack")
    manifest = Manifest.read(folder)
    assert manifest.passed == ("text", "gate")
    files = {each.path: each for each in manifest.files}
    assert files["text.txt"].sha256 == hashlib.sha256(b"words").hexdigest()
    assert os.name == "nt" or files["bin/tool"].mode == "755"
    (folder / "text.txt").write_text("WORDS")
    assert desk.run(job).ran == []
    assert (folder / "text.txt").read_text() == "words"
    assert json.loads((folder / MANIFEST_NAME).read_text())["format"] == 1


def test_a_failed_run_says_that_the_artifact_is_an_earlier_one(desk):
    def pack(status):
        def job(plan):
            made = plan.run("make", sys.executable, "-c", f"exit({status})", stdout="out.txt")
            plan.artifact("pack", made.out)

        return "artifacts/pack is from an earlier run." in desk.run(job).record.notes

    assert [pack(1), pack(0), pack(1)] == [False, False, True]


def test_a_users_folder_in_an_artifacts_place_is_left_alone(desk):
    mine = desk.write(".noxyard/artifacts/pack/mine.txt", "keep")
    outcome = alone(desk, lambda plan: plan.artifact("pack", plan.call("a", steps.write, "x").out))
    assert "noxyard did not make it" in outcome["artifact:pack"].error
    assert mine.read_text() == "keep"


def test_a_skipped_gates_pictures_are_in_the_new_run_too(desk):
    picture = desk.write("a.png", "pixels")
    for _ in range(2):
        outcome = alone(desk, lambda plan: plan.gate("look", steps.shows, picture))
        run = desk.workdir / "runs" / outcome.record.id
        assert (run / outcome["look"].verdict.pictures[0].path).read_text() == "pixels"
    assert outcome.ran == []


def test_preflight_reports_everything_at_once_and_starts_nothing(desk):
    def job(plan):
        plan.call("first", steps.write, "a")
        needs = Needs(gpu_memory_gib=9999, memory_gib=9999, disk_gib=1e6, devices=("/dev/no-such",))
        plan.run(
            "tool",
            "no-such-tool",
            desk.folder / "no.txt",
            needs=needs,
            env={"T": Secret("NO_SUCH")},
        )

    outcome = desk.run(job)
    assert (outcome.status, outcome.ran) == ("failed", [])
    for word in (
        "GPU",
        "of memory",
        "of disk",
        "/dev/no-such",
        "no-such-tool",
        "no.txt",
        "NO_SUCH",
    ):
        assert word in outcome.record.error


class Size(Settings, table="size"):
    gpu_gib: float = 0


@pipeline(lite=Size(), full=Size(gpu_gib=9999), runner="host")
def sized(plan, cfg):
    plan.call("work", steps.write, "a", needs=Needs(gpu_memory_gib=cfg.gpu_gib))


def test_auto_says_why_it_chose_and_an_asked_profile_never_downgrades(desk):
    auto = desk.run(sized).record
    assert (auto.profile, auto.status) == ("lite", "passed")
    assert "GPU" in auto.profile_reason
    asked = desk.run(sized, "--profile", "full").record
    assert (asked.profile, asked.status) == ("full", "failed")
    assert desk.run(sized, "--set", "size.gpu_gib=0").record.profile == "full"


def test_variants_are_merged_under_the_worst_status(desk):
    @pipeline(variants=("bad", "good"))
    def job(plan):
        plan.gate("gate", steps.exit_is, plan.variant, "good")

    desk.launch(job, variants=job.variants)
    record = desk.record("job")
    assert record["status"] == "failed"
    assert [(step["variant"], step["status"]) for step in record["steps"]] == [
        ("bad", "failed"),
        ("good", "ran"),
    ]


def test_a_mistake_in_the_settings_replaces_the_last_green_record(desk):
    desk.run(sized)
    assert desk.run(sized, "--set", "size.gpu_gb=1").status == "failed"


def test_a_pipeline_can_be_extended_by_inserting_replacing_and_dropping(desk):
    @pipeline()
    def base(plan):
        text = plan.call("text", steps.write, "old")
        strict = plan.gate("strict", steps.says, text.out / "text.txt", "absent")
        plan.artifact("pack", text.out, after=[strict])

    @base.extend
    def ours(plan):
        plan.drop("strict")
        plan.call("text", steps.write, "new", replace=True)
        plan.call("login", steps.write, "x", before=[plan["text"]])

    @base.extend
    def broken(plan):
        plan.drop("text")

    assert desk.run(ours).ran == ["login", "text", "artifact:pack"]
    assert (desk.artifact("pack") / "text.txt").read_text() == "new"
    assert "strict, artifact:pack read its output" in desk.run(broken).record.error


def test_old_runs_and_outputs_are_pruned_but_not_a_kept_runs_artifact(desk):
    ids = []
    for number in range(5):
        outcome = alone(
            desk,
            lambda plan, n=number: plan.artifact("pack", plan.call("a", steps.write, str(n)).out),
            "--set",
            "runs.keep=3",
            "--set",
            "cache.max_gib=0",
        )
        ids.append(outcome.record)
    assert sorted(each.name for each in (desk.workdir / "runs").iterdir()) == [
        each.id for each in ids[2:]
    ]
    assert sorted(each.read_text() for each in desk.workdir.glob("steps/a/*/text.txt")) == ["4"]
    assert [Path(each.artifacts["pack"]).exists() for each in ids] == [
        False,
        False,
        True,
        True,
        True,
    ]
    assert re.fullmatch(r"\d{8}-\d{6}-\d{6}-job", ids[0].id)


def test_an_exit_while_planning_is_a_failure(desk):
    with pytest.raises(NoxyardError, match=r"sys.exit\(0\)"):
        alone(desk, lambda plan: sys.exit(0))
    assert desk.record("job")["status"] == "failed"


@pytest.mark.needs("posix")
def test_an_artifact_copies_through_links_and_names_a_broken_one(desk):
    def linking(target):
        script = f'cd "$0"; mkdir lib64; echo x >lib64/a; ln -s {target} lib'
        return alone(
            desk, lambda plan: plan.artifact("pack", plan.run("make", "sh", "-c", script, OUT).out)
        )

    linking("lib64")
    assert (desk.artifact("pack") / "lib/a").read_text() == "x\n"
    assert "neither a file nor a link to one" in linking("nowhere")["artifact:pack"].error


def test_a_slip_in_a_teams_pipeline_names_its_own_line(desk):
    error = alone(desk, lambda plan: plan.run("a", "cat", f"{OUT}/x")).record.error
    assert re.search(r"test_steps.py:\d+: TypeError: .*use join", error)
