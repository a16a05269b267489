"""The `whisper` plans, and the session's own checks."""

import json
from types import SimpleNamespace

import pytest

from noxyard.core.references import OUT
from noxyard.errors import NoxyardError
from noxyard.ort import model_gates as gates
from noxyard.pipelines.whisper import whisper
from tests.ort import standins
from tests.ort.planning import plan_of


def tool_call(step):
    """The tool that a step runs, and its arguments, with `REF` for each reference."""
    argv = [each if isinstance(each, str) else "REF" for each in step.action.argv]
    start = next(at for at, each in enumerate(argv) if each.startswith("models."))
    return argv[start], argv[start + 1 :]


def test_full_is_the_original_stage(tmp_path):
    plan = plan_of(whisper, tmp_path, profile="full", wheel="pypi")
    assert plan.runner == "docker"
    assert plan["model"].action.args[0] == "openai/whisper-large-v3"
    assert tool_call(plan["convert"]) == (
        "models.whisper.convert_to_onnx",
        ["-m", "REF", "--output", "REF", "--use_external_data_format"],
    )
    tool, arguments = tool_call(plan["transcribe"])
    assert tool == "models.whisper.benchmark"
    assert dict(zip(arguments[::2], arguments[1::2], strict=True)) == {
        "--benchmark-type": "ort",
        "--audio-path": "REF",
        "--model-name": "REF",
        "--ort-model-path": "REF",
        "--precision": "fp32",
        "--device": "cuda",
    }
    assert plan["transcribe"].needs.gpu
    assert plan["image"].action.build_args["PACKAGES"] == "ffmpeg"
    read = {"/".join(ref.parts[-3:]) for ref in (*plan["audio"].refs, *plan["inputs"].refs)}
    assert {"whisper/test/1272-141231-0002.mp3", "whisper/test/whisper_ort_output.txt"} <= read
    assert plan["environment"].action.requirements[0].parts[-2:] == ("whisper", "requirements.txt")
    assert "There is no ONNX Runtime checkout." in [each.message for each in plan.problems]


@pytest.mark.needs("ort-source")
@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("profile", ["lite", "full"])
def test_the_real_parsers_accept_every_command_line(tmp_path, ort_source, profile, provider):
    settings = f"whisper.provider={provider}", "whisper.benchmark=true"
    plan = plan_of(whisper, tmp_path, *settings, profile=profile, wheel="pypi", source=ort_source)
    parsed = {}
    for step, parser in (("convert", "parse_arguments"), ("transcribe", "parse_args")):
        tool, arguments = tool_call(plan[step])
        file = tool.replace(".", "/") + ".py"
        parsed[step] = standins.parsed_by(ort_source, file, parser, arguments)
    assert parsed["convert"].use_external_data_format
    assert str(parsed["convert"].precision) == parsed["transcribe"].precision == "fp32"
    assert parsed["transcribe"].device == provider


@pytest.mark.needs("ort-source")
def test_the_real_parser_refuses_a_wrong_flag(ort_source):
    with pytest.raises(AssertionError, match="does not know"):
        standins.parsed_by(
            ort_source, "models/whisper/convert_to_onnx.py", "parse_arguments", ["--use_external"]
        )


def test_a_checkout_without_the_recording_fails_preflight(tmp_path):
    source = standins.checkout(tmp_path / "ort")
    plan = plan_of(whisper, tmp_path, profile="full", wheel="pypi", source=source)
    assert any("1272-141231-0002.mp3" in each.message for each in plan.problems)


def test_the_artifact_waits_for_every_gate(tmp_path):
    plan = plan_of(whisper, tmp_path, profile="lite")
    gates = [step.name for step in plan.ordered() if step.kind == "gate"]
    assert gates == list(plan["artifact:whisper"].after) == ["provider", "transcript", "parity"]


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (
            "openai/whisper-tiny",
            ("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"),
        ),
        ("openai/whisper-tiny@v2", ("openai/whisper-tiny", "v2")),
        ("https://huggingface.co/openai/whisper-base/", ("openai/whisper-base", "")),
    ],
)
def test_a_hub_model_is_named_by_id_and_revision(tmp_path, model, arguments):
    plan = plan_of(whisper, tmp_path, f"whisper.model={model}", profile="lite")
    assert plan["model"].action.args[:2] == arguments


def test_a_folder_is_used_where_it_is(tmp_path):
    (tmp_path / "mine").mkdir()
    plan = plan_of(whisper, tmp_path, "whisper.model=mine", profile="lite")
    assert "model" not in plan.steps
    assert tmp_path / "mine" in [ref.root.path for ref in plan["convert"].refs]


def test_a_model_that_is_nowhere_is_refused(tmp_path):
    plan = plan_of(whisper, tmp_path, "whisper.model=./gone", profile="lite")
    assert "is not a folder" in plan.problems[0].message
    with pytest.raises(NoxyardError, match="neither a model's id on the hub nor a folder"):
        plan_of(whisper, tmp_path, "whisper.model=a/b/c", profile="lite")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": "[]"}, "is not a JSON object"),
        ({"config.json": '{"model_type": "bert"}'}, "is 'bert', not 'whisper'"),
        ({"model.safetensors": "version https://git-lfs"}, "git lfs pull"),
        ({"said.txt": "\n"}, "holds no words"),
    ],
)
def test_bad_inputs_are_refused_before_the_conversion(tmp_path, change, message):
    files = {
        "config.json": '{"model_type": "whisper"}',
        "preprocessor_config.json": "{}",
        "model.safetensors": "0" * 2000,
        "said.txt": "Hello.",
    }
    for name, text in {**files, **change}.items():
        if text is not None:
            (tmp_path / name).write_text(text)
    with pytest.raises(NoxyardError, match=message):
        gates.whisper_inputs(SimpleNamespace(log=print), tmp_path, tmp_path / "said.txt", False)
    assert "inputs" in plan_of(whisper, tmp_path, profile="lite")["convert"].after


def test_a_converter_that_leaves_no_model_fails_its_own_step(tmp_path):
    check = plan_of(whisper, tmp_path, profile="lite")["convert"].check
    assert check.args == (OUT,)
    assert not check.function(tmp_path).passed


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, True),
        ({"largest_difference": 0.02}, False),
        ({"largest_difference": float("nan")}, False),
        ({"largest_regret": 0.5}, False),
        ({"tokens": 0}, False),
    ],
)
def test_parity(tmp_path, change, passes):
    found = {"tokens": 23, "largest_difference": 5e-5, "largest_regret": 0.0, **change}
    (tmp_path / "parity.json").write_text(json.dumps(found))
    assert gates.whisper_parity(tmp_path / "parity.json", 0.01).passed == passes
