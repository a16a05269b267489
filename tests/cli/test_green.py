"""A run that tested less than it seems to: lite in place of full, or a gate that was left out."""

import pytest

from noxyard import Settings, Verdict, pipeline
from noxyard.core.run import CI_VARIABLES, ProfileNotNamed
from tests.support.desk import PYTHON, call_in


class Size(Settings, table="model_size"):
    large: bool = False


@pipeline(lite=Size(), full=Size(large=True), runner="host")
def sized(plan, cfg):
    if cfg.large:
        plan.lack("The large model is missing.", "Fetch it.")
    plan.run("test", *PYTHON, "pass")


@pytest.mark.parametrize("variable", CI_VARIABLES)
def test_a_ci_job_has_to_name_lite(desk, monkeypatch, variable):
    monkeypatch.setenv(variable, "false")
    assert desk.run(sized).status == "passed"
    monkeypatch.setenv(variable, "true")
    refused = desk.run(sized)
    assert (refused.status, refused.ran) == ("failed", [])
    assert all(each in refused.record.error for each in ("model is missing", "--profile lite"))
    assert desk.run(sized, "--profile", "lite").status == "passed"
    assert desk.run(sized, "--set", "model_size.large=false").record.profile == "full"


def test_a_tool_learns_of_the_unnamed_profile_before_its_first_run(desk, monkeypatch):
    monkeypatch.setenv("CI", "true")
    call = call_in(desk.folder)
    with pytest.raises(ProfileNotNamed):
        call.sample_plan(call.request, sized)


class Word(Settings, table="word"):
    text: str = "good"


def is_good(file):
    return Verdict(file.read_text().strip() == "good", "It was read.")


@pipeline(Word())
def judged(plan, cfg):
    made = plan.run("make", *PYTHON, f"print({cfg.text!r})", stdout="word")
    gate = plan.gate("check", is_good, made.out / "word")
    tests = plan.run("tests", *PYTHON, "pass", made.out)
    plan.artifact("result", made.out, after=[gate, tests])
    plan.artifact("logs", made.out, after=[gate], always=True)


@pytest.mark.parametrize("only", ["!check", "!check,!tests", "make,artifact:*"])
def test_an_artifact_waits_for_a_gate_that_was_left_out(desk, only):
    artifacts = desk.workdir / "artifacts"
    desk.run(judged)
    manifest = {each: each.read_bytes() for each in (artifacts / "result").iterdir()}
    record = desk.run(judged, "--set", "word.text=bad", "--only", only).record
    assert {each: each.read_bytes() for each in (artifacts / "result").iterdir()} == manifest
    assert list(record.artifacts) == ["logs"]
    assert any("result is held back: --only left out check" in e for e in record.warnings)


@pytest.mark.parametrize(("only", "delivered"), [("!make", True), ("!tests", False)])
def test_a_last_output_that_passes_every_check_is_delivered(desk, only, delivered):
    desk.run(judged)
    stale = ("--set", "word.text=bad") if delivered else ()
    assert ("result" in desk.run(judged, *stale, "--only", only).record.artifacts) == delivered
