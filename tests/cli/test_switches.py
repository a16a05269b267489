"""A plain argument, `--provider`, and the options that nothing read."""

from pathlib import Path
from typing import Literal

import pytest

from noxyard import CheckoutKind, NoxyardError, Settings, Verdict, catalog, pipeline
from noxyard.cli import sessions
from noxyard.core.facts import Facts
from noxyard.core.gpus import Gpu
from noxyard.core.request import Siblings
from tests.support.desk import call_in


class Shown(Settings, table="shown", shorthand="file"):
    file: Path | None = None
    provider: Literal["cpu", "cuda"] = "cpu"


def say(text):
    return Verdict(True, text)


@pipeline(Shown())
def shown(plan, cfg):
    plan.gate("say", say, f"{cfg.file} on {cfg.provider}")


@pipeline()
def plain(plan):
    plan.gate("say", say, "nothing")


@pipeline()
def reader(plan):
    plan.checkout(CheckoutKind("mine", "Mine", ("marker",)))
    plan.gate("say", say, str(plan.inputs.wheel))


def in_one_call(desk, monkeypatch, pipelines, *args, parallel=False):
    """The warnings of each session."""
    monkeypatch.setattr(catalog, "OWN", {each.name: each for each in pipelines})
    sessions._parsed.cache_clear()
    names, args = tuple(catalog.OWN), ("--cache-dir", str(desk.cache), *args)
    for at, each in enumerate(pipelines):
        others = Siblings(parallel="1") if parallel else Siblings(names[:at], names[at + 1 :])
        assert sessions.launch(each.name, each, None, args, desk.noxfile, desk.folder, others)
    return [desk.record(name)["warnings"] for name in names]


def test_a_plain_argument_is_the_main_setting(desk):
    run = desk.run(shown, "my model.onnx", "--set", "shown.file=other")
    assert run["say"].verdict.summary == f"{desk.folder / 'my model.onnx'} on cpu"
    assert run.record.reproduce[-1] == "shown.file=my model.onnx"


@pytest.mark.parametrize(
    ("session", "args", "message"),
    [
        (plain, ["a.onnx"], "plain takes no plain argument"),
        (shown, ["my", "model.onnx"], "model.onnx is a second plain argument"),
        (shown, ["shown.provider=cuda"], "A setting is --set KEY=VALUE"),
        (shown, ["--whel", "a.whl"], "Did you mean --wheel"),
        (shown, [""], "An argument is empty"),
    ],
)
def test_an_argument_that_fits_nothing_is_refused(desk, session, args, message):
    with pytest.raises(NoxyardError, match=message):
        desk.run(session, *args)


def test_runs_takes_a_session_s_name(desk):
    desk.run(plain)
    desk.run(shown)
    assert "plain passed in" in desk.passes("runs", "plain").stdout


def test_provider_outranks_the_file_but_not_set(desk):
    desk.write("noxyard.toml", '[shown]\nprovider = "cpu"')
    assert desk.run(shown, "--provider", "CUDA")["say"].verdict.summary == "None on cuda"
    run = desk.run(shown, "--set", "shown.provider=cpu", "--provider", "cuda")
    assert run["say"].verdict.summary == "None on cpu"
    refused = desk.run(shown, "--provider", "rocm").record.error
    assert "--provider: shown.provider must be one of cpu, cuda" in refused


@pytest.mark.parametrize("name", ["smoke", "whisper", "stable_diffusion", "migraphx_bench"])
def test_provider_puts_each_built_in_session_on_the_gpu(desk, name):
    call = call_in(desk.folder, "--provider", "cuda", "--profile", "lite")
    plan, _ = call.choose(catalog.load(name))
    assert any(step.needs.gpu for step in plan.steps.values())


def test_an_idle_gpu_is_named_with_the_command(desk, monkeypatch):
    monkeypatch.setattr(Facts, "gpus", (Gpu("NVIDIA H100", 80 << 30, "580.65.06", "9.0"),))
    (note,) = desk.run(shown).record.notes
    assert "NVIDIA H100: nox -s shown -- --provider cuda" in note
    assert desk.run(shown, "--provider", "cpu").record.notes == []
    assert desk.run(plain).record.notes == []


def test_options_that_no_session_read_are_in_the_summary(desk, monkeypatch, capsys):
    desk.write("tree/marker", "")
    given = ("--wheel", "a.whl", "--source", "tree", "--provider", "cuda")
    (warnings,) = in_one_call(desk, monkeypatch, [plain], *given)
    assert [each.split()[0] for each in warnings] == ["--wheel", "--source", "--provider"]
    assert "--wheel a.whl was not used: no selected session reads it" in capsys.readouterr().out
    for order in ([plain, reader, shown], [shown, reader, plain]):
        assert in_one_call(desk, monkeypatch, order, *given, "a.onnx") == [[], [], []]
    assert in_one_call(desk, monkeypatch, [plain], "a.onnx", parallel=True) == [
        ["The argument a.onnx was not used: plain does not read it."]
    ]
