"""What the plans say, and whether the real tools would understand it."""

import dataclasses
import json
from argparse import ArgumentParser

import pytest

from noxyard.core.facts import Facts, Machine
from noxyard.errors import NoxyardError
from noxyard.pipelines.llama2 import llama2
from noxyard.pipelines.stable_diffusion import stable_diffusion
from noxyard.pipelines.whisper import whisper
from tests.ort.models.standins import DEMO, checkout
from tests.ort.planning import inputs_in, plan_of
from tests.ort.standins import TOOLS, parsed_by, wheel


def plans(yard, sessions, *options):
    lines = yard.passes(sessions, "--dry-run", "--json", *options).stdout.splitlines()
    return [{step["name"]: step for step in json.loads(line)["steps"]} for line in lines]


def full(yard):
    gpu_wheel = wheel(yard.folder / "dist", "onnxruntime_gpu")
    return "--profile", "full", "--source", checkout(yard.folder / "ort"), "--wheel", gpu_wheel


def after(program, step):
    argv = step["argv"]
    return argv[next(n for n, each in enumerate(argv) if each.endswith(program)) + 1 :]


@pytest.mark.needs("ort-source")
@pytest.mark.parametrize("profile", ["full", "lite"])
def test_the_real_converter_parses_each_precision(yard, ort_source, profile):
    is_full = profile == "full"
    found = plans(yard, "llama2", *(full(yard) if is_full else ("--profile", "lite")))
    for precision, steps in zip(("fp16", "fp32", "int4"), found, strict=True):
        convert = steps[f"{precision}:convert"]
        given = after("models.llama.convert_to_onnx", convert)
        args = parsed_by(ort_source, "models/llama/convert_to_onnx.py", "get_args", given)
        assert args.precision.value == precision
        assert args.execution_provider == ("cuda" if is_full else "cpu")
        assert (args.model_name == "meta-llama/Llama-2-7b-hf") == is_full
        assert args.small_gpu == (is_full and precision == "fp16")
        assert args.use_gqa == (is_full and precision == "int4")
        assert args.block_size == 32  # What scripts/llama/rounding.py assumes.
        assert convert["timeout_s"] == 120 * 60
        assert bool(steps[f"{precision}:compare"]["gpus"]) == is_full
    assert after("--int4", found[2]["int4:reference"])[0] == ("fp16" if is_full else "fp32")


@pytest.mark.needs("ort-source")
def test_the_real_demo_and_checker_parse_their_arguments(yard, ort_source):
    (steps,) = plans(yard, "stable_diffusion", *full(yard))
    given = after("demo_txt2img.py", steps["demo"])
    args = parsed_by(
        ort_source, f"{DEMO}/demo_utils.py", "parse_arguments", given, False, ArgumentParser()
    )
    assert args.prompt == ["astronaut riding a horse on mars"]
    assert (args.seed, args.deterministic, args.engine) == (1, True, "ORT_CUDA")
    assert args.denoising_steps == 50
    assert steps["demo"]["gpus"]

    for name, picture in (("known-bad", "error"), ("expected", "txt2image-DDIM-50")):
        given = after("check_image.py", steps[name])
        args = parsed_by(ort_source, f"{DEMO}/test/check_image.py", "arg_parser", given)
        assert args.image1.endswith(f"astronaut_riding_{picture}.png")
        assert args.negative == (name == "known-bad")


@pytest.mark.parametrize("profile", ["lite", "full"])
def test_the_three_sessions_share_their_steps(tmp_path, profile):
    """Equal steps are attempted once in a nox call."""
    first = plan_of(whisper, tmp_path, profile=profile, source=checkout(tmp_path / "ort"))
    shared = [name for name in first.steps if name.startswith("build:")]
    assert shared
    shared += ["wheel", "environment", "install-wheel"] if profile == "lite" else ["wheel"]
    others = [llama2.plan(profile, None, each, first.inputs) for each in llama2.variants]
    for plan in (*others, stable_diffusion.plan(profile, None, None, first.inputs)):
        assert [plan[name] for name in shared] == [first[name] for name in shared]


def test_a_small_llama_on_a_gpu_needs_no_cuda_build_of_torch(tmp_path):
    inputs = plan_of(whisper, tmp_path, "llama2.provider=cuda", profile="lite").inputs
    plan = llama2.plan("lite", None, "fp16", inputs)
    assert plan["fp16:convert"].action.argv[-2:] == ("--execution_provider", "cpu")
    assert not plan["fp16:convert"].needs.gpu
    assert plan["fp16:compare"].needs.gpu


def test_the_demo_names_all_that_it_cannot_work_with(tmp_path):
    source = checkout(tmp_path / "ort")
    (source / TOOLS / DEMO / "test/astronaut_riding_error.png").unlink()
    settings = ("stable_diffusion.provider=cpu", "stable_diffusion.model=a/b")
    plan = plan_of(stable_diffusion, tmp_path, *settings, profile="full", source=source)
    said = " ".join(map(str, plan.problems))
    assert "runs only on CUDA" in said
    assert "loads its own weights" in said
    assert "Set stable_diffusion.known_bad" in said


def test_real_weights_replace_the_seeded_ones(tmp_path):
    plan = plan_of(stable_diffusion, tmp_path, "stable_diffusion.model=a/b@c", profile="lite")
    assert plan["model"].action.args[:2] == ("a/b", "c")
    assert "model" in plan["export"].uses
    assert not any("random" in note for note in plan.notes)


@pytest.mark.parametrize("setting", ["denoising_steps=0", "seed=-1"])
def test_an_impossible_drawing_is_refused(tmp_path, setting):
    with pytest.raises(NoxyardError, match="Cannot draw"):
        plan_of(stable_diffusion, tmp_path, f"stable_diffusion.{setting}", profile="lite")


def test_flags_reach_the_converter_the_optimiser_and_the_demo(tmp_path):
    flags = ("whisper.flags=--optimize_onnx,--use_temperature", "stable_diffusion.flags=--float16")
    source = checkout(tmp_path / "ort")
    plan = plan_of(whisper, tmp_path, *flags, profile="lite", source=source)
    assert plan["convert"].action.argv[-2:] == ("--optimize_onnx", "--use_temperature")
    assert "runs no fusion" not in " ".join(plan.notes)
    plain = plan_of(whisper, tmp_path, profile="lite", source=source)
    assert "runs no fusion" in " ".join(plain.notes)
    for profile, step in (("lite", "optimize"), ("full", "demo")):
        plan = plan_of(stable_diffusion, tmp_path, *flags, profile=profile, source=source)
        assert plan[step].action.argv[-1] == "--float16"


@pytest.mark.parametrize(
    ("reference", "note"),
    [
        ("pypi:1.21.0", ""),
        ("pypi:1.22.0", "The wheel lacks"),
        ("pypi:latest", "If the wheel lacks"),
    ],
)
def test_the_summary_says_what_noxyard_makes_up_for(tmp_path, reference, note):
    inputs = plan_of(whisper, tmp_path, profile="lite", wheel=reference).inputs
    plan = llama2.plan("lite", None, "fp32", inputs)
    said = [each for each in plan.notes if "torch_export_patches" in each]
    assert [each[: len(note)] for each in said] == ([note] if note else [])
    assert ("own-pins" in plan["reference"].uses) == bool(note)


def test_a_users_override_wins_over_llamas_own_pins(tmp_path):
    override = "packages.overrides=Transformers==4.43.0"
    inputs = plan_of(whisper, tmp_path, override, profile="lite").inputs
    assert "own-pins" not in llama2.plan("lite", None, "fp32", inputs).steps


@pytest.mark.parametrize(
    ("typed", "file", "from_the_hub"),
    [
        ("team/model", "notes.txt", True),
        ("team/model", "config.json", False),
        ("openai/whisper-tiny", "config.json", True),
        ("./openai/whisper-tiny", "config.json", False),
    ],
)
def test_a_folder_with_the_name_of_a_hub_model(tmp_path, typed, file, from_the_hub):
    (tmp_path / typed).mkdir(parents=True)
    (tmp_path / typed / file).touch()
    plan = plan_of(whisper, tmp_path, f"whisper.model={typed}", profile="lite")
    assert ("model" in plan.steps) == from_the_hub
    said = "not the one on the hub" in " ".join(plan.notes)
    assert said == (not from_the_hub and not typed.startswith("."))


@pytest.mark.parametrize(
    ("packages", "target"),
    [
        ({"torch": "2.11.0+cu130"}, "cuda"),
        ({"torch": "2.11.0", "nvidia-cuda-runtime": "13.0.96"}, "cuda"),
        ({"torch": "2.11.0+cpu"}, "cpu"),
        ({"nvidia-cuda-runtime": "13.0.96"}, "cpu"),
    ],
)
def test_llama_is_converted_for_cuda_when_the_machines_torch_has_it(tmp_path, packages, target):
    inputs = inputs_in(tmp_path, ["llama2.provider=cuda"], Facts(), None)
    inputs = dataclasses.replace(inputs, python=Machine("3.12.3", packages=packages))
    argv = llama2.plan("lite", "host", "fp16", inputs)["fp16:convert"].action.argv
    assert argv[argv.index("--execution_provider") + 1] == target
