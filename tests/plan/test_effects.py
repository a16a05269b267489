"""A step's one effect, and what follows from it."""

import dataclasses

import pytest

from noxyard import Image, NoxyardError, Secret, pipeline
from noxyard.core.facts import Facts
from noxyard.pipelines.migraphx_bench import bench_report, migraphx_bench
from noxyard.pipelines.release import package
from tests.ort.planning import inputs_in, plan_of
from tests.support.desk import PYTHON

TOKEN = {"env": {"TOKEN": Secret("TOKEN", optional=True)}}


def effects(plan):
    return {name: step.effect for name, step in plan.steps.items()}


def publishing(plan):
    return [name for name, effect in effects(plan).items() if effect == "publishes"]


def replayed(made, folder, *settings, profile=None):
    inputs = dataclasses.replace(inputs_in(folder, settings, Facts(), None), replay="bisect")
    return made.plan(profile, None, None, inputs)


@pytest.mark.parametrize(
    ("options", "effect"),
    [
        ({}, "computes"),
        (TOKEN, "computes"),
        ({"remember": False}, "measures"),
        ({"publishes": True}, "publishes"),
        ({"publishes": True, "remember": True}, "publishes"),
        ({"remember": False, **TOKEN}, "publishes"),
        ({"remember": False, "publishes": False, **TOKEN}, "measures"),
        ({"fetches": "a list", "remember": False, **TOKEN}, "fetches"),
    ],
)
def test_the_options_set_the_effect(tmp_path, options, effect):
    def job(plan):
        plan.call("step", print, **options)

    assert effects(plan_of(pipeline()(job), tmp_path)) == {"step": effect}


def test_a_step_has_only_one_effect(tmp_path):
    def job(plan):
        plan.call("mirror", print, fetches="a list", publishes=True)

    with pytest.raises(NoxyardError, match="both fetches and publishes"):
        plan_of(pipeline()(job), tmp_path)


def test_only_a_function_step_can_be_a_fetch(tmp_path):
    def job(plan):
        plan.run("get", "curl", fetches="a list")

    with pytest.raises(NoxyardError, match="only a function step"):
        plan_of(pipeline()(job), tmp_path)


def test_the_words_for_a_fetch_are_not_in_its_key(desk):
    for what, ran in (("a list", ["get"]), ("the same list", [])):

        def job(plan, what=what):
            plan.call("get", print, fetches=what)

        assert desk.run(job).ran == ran


def test_a_step_that_publishes_is_never_skipped_or_shared(desk):
    def job(plan):
        plan.run("send", *PYTHON, "", publishes=True)

    sharing = ("--set", f"cache.remote={desk.folder / 'shared'}", "--set", "cache.push=true")
    for _ in range(2):
        outcome = desk.run(job, *sharing)
        assert (outcome.ran, outcome.record.cache["pushes"]) == (["send"], 0)


def test_only_takes_no_earlier_output_of_a_step_that_publishes(desk):
    def job(plan):
        plan.run("pack", *PYTHON, "", plan.run("sign", *PYTHON, "", publishes=True).out)

    desk.run(job)
    assert desk.run(job, "--only", "!sign").statuses == {"sign": "failed", "pack": "blocked"}


def test_offline_refuses_a_function_that_publishes(desk):
    def job(plan):
        plan.call("send", print, publishes=True)

    assert "send may upload" in desk.run(job, "--offline").record.error


def test_a_replay_leaves_out_what_publishes_and_what_follows_it(tmp_path):
    @pipeline()
    def job(plan):
        sent = plan.run("send", "true", after=plan.run("test", "true"), publishes=True)
        plan.run("announce", "true", sent.out)
        plan.run("lint", "true")

    plan = replayed(job, tmp_path)
    assert list(plan.steps) == ["test", "lint"]
    assert plan.notes == ["bisect never publishes, so it left out send, announce."]


def test_a_replay_of_nothing_but_an_upload_fails(tmp_path):
    @pipeline()
    def job(plan):
        plan.run("send", "true", publishes=True)

    assert "job does nothing else" in replayed(job, tmp_path).problems[0].message


def test_an_images_push_is_a_step_that_publishes(tmp_path):
    @pipeline(runner="docker")
    def job(plan):
        plan.run("test", "true", image=plan.image("image", Image(dockerfile=tmp_path / "D")))

    settings = ("images.registry=registry.invalid/team", "images.push=true")
    assert publishing(plan_of(job, tmp_path, *settings)) == ["image:push"]
    assert list(replayed(job, tmp_path, *settings).steps) == ["image", "test"]


@pytest.mark.parametrize(("made", "profile"), [(migraphx_bench, "full"), (bench_report, None)])
def test_of_a_benchmarks_steps_only_the_push_publishes(tmp_path, made, profile):
    settings = [f"bench.{each}_repo=https://git.invalid/{each}" for each in ("result", "script")]
    settings.append("bench.accept=*")
    assert publishing(plan_of(made, tmp_path, *settings, profile=profile)) == ["push"]
    steps = replayed(made, tmp_path, *settings, profile=profile).steps
    assert "verdicts" in steps
    assert not {"push", "accept", "team-report"} & steps.keys()


def test_a_replayed_release_leg_is_packed_without_being_signed(tmp_path):
    settings = ("package.legs=linux_cpu_cp311", "package.sign=sign-all")
    assert publishing(plan_of(package, tmp_path, *settings)) == ["linux_cpu_cp311:sign"]
    plan = replayed(package, tmp_path, *settings)
    assert plan.unpublished == ["linux_cpu_cp311:sign"]
    assert plan["artifact:wheel-linux_cpu_cp311"].action.about["signed"] is False


def test_a_leg_cannot_be_packed_without_the_output_of_its_signing(tmp_path):
    plan = plan_of(package, tmp_path, "package.legs=linux_cpu_cp311", "package.sign=sign-all")
    assert any("linux_cpu_cp311:sign" in step.uses for step in plan.steps.values())
