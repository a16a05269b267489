"""`--help` is short and true, and `--help-all` has the rest."""

import re
import shlex

import pytest

from noxyard import Image, Settings, catalog, pipeline
from noxyard.cli.help import session_help
from noxyard.cli.options import OPTIONS
from noxyard.core.pipelines import Pipeline
from noxyard.core.request import Siblings
from noxyard.core.run import Invocation, with_argument_set
from tests.support.desk import call_in


def call_of(name, folder, *args):
    call = call_in(folder, "--cache-dir", folder / "cache", *args)
    return Invocation(call.request.replace(session=name), call.shared)


def flags_in(text):
    return set(re.findall(r"(?m)^  (--[\w-]+)", text))


@pytest.mark.parametrize("name", catalog.SESSIONS)
def test_help_is_short_and_its_examples_parse(name, tmp_path):
    (tmp_path / "noxyard.toml").write_text("[builds.minimal]\n")
    target = catalog.load(name)
    text = session_help(call_of(name, tmp_path, "--help"), target)
    assert len(text.splitlines()) <= 47
    examples = re.findall(rf"(?m)^  nox -s {name}(?: -- (.*))?$", text)
    assert len(examples) == 2
    for example in examples:
        words = shlex.split(example)
        assert {word for word in words if word in OPTIONS} <= {"--set", *flags_in(text)}
        request = with_argument_set(call_of(name, tmp_path, *words).request, target, Siblings())
        assert len(Invocation(request).config.layers) > len(request.set)
    assert flags_in(text) < flags_in(session_help(call_of(name, tmp_path, "--help-all"), target))


@pytest.mark.parametrize("name", catalog.SESSIONS)
def test_help_lists_the_options_that_the_plan_reads(name, tmp_path):
    target, call = catalog.load(name), call_of(name, tmp_path, "--help", "--dry-run")
    listed = flags_in(session_help(call, target))
    if not isinstance(target, Pipeline):
        assert "--only" not in listed
        assert ("--on" in listed) == (name in ("doctor", "runs", "clean"))
        return
    assert ("--profile" in listed) == (None not in target.forms)
    variant = next(iter(target.variants), None)
    request = call.request.replace(profile="lite", variant=variant)
    if plan := call.sample_plan(request, target):
        # --provider counts as read wherever a table has that setting, used or not.
        assert {f"--{each}" for each in plan.inputs.options_read - {"provider"}} <= listed
        assert ("--wheel" in listed) == ("wheel" in plan.inputs.options_read) or not plan.steps


def test_a_teams_pipeline_lists_what_it_reads_and_as_many_settings_as_fit(tmp_path):
    names = [f"number_{n}" for n in range(60)]
    fields = {"__annotations__": dict.fromkeys(names, int), **dict.fromkeys(names, 1)}
    table = type("Many", (Settings,), fields, table="many", shorthand="number_59")

    @pipeline(table())
    def job(plan, cfg):
        plan.run("a", "ls", image=plan.image("image", Image(name="debian")))

    short = session_help(call_of("job", tmp_path, "--help"), job)
    assert short.startswith("nox -s job -- [NUMBER_59] [options]")
    assert len(short.splitlines()) == 47
    assert "  many.number_59 " in short
    assert flags_in(short) == {"--runner", "--dry-run", "--force", "--only", "--shell", "--on"}
    whole = session_help(call_of("job", tmp_path, "--help-all"), job)
    assert all(f"  many.{name} " in whole for name in names)


def test_a_session_with_variants_explains_itself_once(yard):
    assert yard.passes("llama2", "--help").stdout.count("Examples:") == 1


def test_a_reader_that_has_gone_is_no_error(yard):
    with yard.start("publish", "--help-all") as process:
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0
