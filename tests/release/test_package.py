"""The plans of `package`, and the matrix that CI reads."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from noxyard.core.run import problems
from noxyard.ort.release.matrix import TARGETS
from noxyard.pipelines.release import package
from tests.ort.build.support import standin
from tests.ort.planning import plan_of
from tests.support.yard import Yard

SETTINGS = """
[package]
python = ["3.11"]
build_py_parameters = "--use_azure --cmake_extra_defines 'NOTE=two words'"
cmake_build_type = "Debug"
sign = ["signer", "--key", "release"]
nightly = true
build_number = "20250306.7"
qnn_sdk = "sdk/qnn"
"""

# Prints what the real build.py makes of each command line on stdin, as if on that leg's system.
PARSE = """
import argparse, json, sys
sys.path.insert(0, sys.argv[1])
import build

parse = argparse.ArgumentParser.parse_args
def without_abbreviations(parser):
    parser.allow_abbrev = False
    return parse(parser)
argparse.ArgumentParser.parse_args = without_abbreviations

found = {}
for leg, arguments in json.load(sys.stdin).items():
    build.is_windows = lambda: leg.startswith("windows")
    build.is_macOS = lambda: leg.startswith("mac")
    sys.argv = ["build.py", *arguments]
    found[leg] = vars(build.parse_arguments())
print(json.dumps(found, default=str))
"""


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    yard = Yard(folder / "project", folder / "cache")
    yard.write("noxyard.toml", SETTINGS)
    return yard.plan("package")["steps"]


def line(step):
    return " ".join(step["argv"])


def own_steps(steps, leg):
    return [name.removeprefix(f"{leg}:") for name in steps if name.startswith(f"{leg}:")]


@pytest.mark.parametrize(
    "target", [each for each in TARGETS if each.is_in((1, 21))], ids=lambda target: target.name
)
def test_every_leg_has_a_whole_plan_on_any_machine(steps, target):
    leg = f"{target.name}_cp311"
    repair = [] if target.os == "windows" else ["repair"]
    order = ["build:compile", "sign", "pack", *repair, "check", "smoke:run", "smoke:numpy"]
    assert [name for name in own_steps(steps, leg) if name in order] == order
    assert f"artifact:wheel-{leg}" in steps

    compiled, packed = steps[f"{leg}:build:compile"], steps[f"{leg}:pack"]
    assert bool(compiled["image"]) == (target.os == "linux")
    config = {"linux": "Debug"}.get(target.os, target.config or "Release")
    assert f"--config {config} " in line(compiled)
    assert compiled["argv"][-3:] == ["--use_azure", "--cmake_extra_defines", "NOTE=two words"]
    assert ("--use_vcpkg" in compiled["argv"]) == (target.name != "windows_cpu")
    assert "--nightly_build" in packed["argv"]
    assert packed["env"]["BUILD_BUILDNUMBER"] == "20250306.7"
    *signer, binaries = steps[f"{leg}:sign"]["argv"]
    assert signer == ["signer", "--key", "release"]
    depth = 2 if target.os == "windows" else 1
    assert binaries.replace("\\", "/").endswith(f"/{config}" * depth + "/onnxruntime/capi")


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("linux_arm_cp311:repair", "auditwheel repair --plat manylinux_2_28_aarch64"),
        ("linux_gpu_cp311:repair", "--exclude=libcudnn.so*"),
        ("linux_gpu_cp311:build:compile", "--cudnn_home=/usr/local/cuda-12.2 --nvcc_threads 1"),
        ("linux_gpu_cp311:build:compile", "=60-real;70-real;75-real;80-real;86-real;90 "),
        ("linux_gpu_cp311:pack", "--wheel_name_suffix=gpu --cuda_version=12.2"),
        ("mac_cpu_cp311:repair", "--require-archs=x86_64,arm64"),
        ("mac_cpu_cp311:build:compile", "CMAKE_OSX_ARCHITECTURES=arm64;x86_64"),
        ("windows_cpu_cp311:build:compile", "--cmake_generator Visual Studio 17 2022"),
        ("windows_cpu_cp311:build:compile", "--enable_lto"),
        ("windows_dml_cp311:build:compile", "--use_dml --enable_wcos"),
        ("windows_dml_cp311:pack", "--wheel_name_suffix=directml"),
        ("windows_x64_qnn_cp311:pack", "--wheel_name_suffix=qnn"),
    ],
)
def test_what_a_target_has_of_its_own(steps, step, words):
    assert words in line(steps[step])


def test_debug_builds_have_no_lto(steps):
    assert "--enable_lto" not in steps["linux_cpu_cp311:build:compile"]["argv"]


@pytest.mark.needs("ort-source")
def test_the_real_parser_accepts_every_leg(yard, ort_source):
    yard.write("noxyard.toml", "package.qnn_sdk = 'qnn'")
    lines = {}
    for name, step in yard.plan("package")["steps"].items():
        if name.endswith(":build:compile"):
            start = next(i for i, word in enumerate(step["argv"]) if word.endswith("build.py"))
            lines[name.split(":")[0]] = step["argv"][start + 1 :]
    argv = [sys.executable, "-B", "-c", PARSE, ort_source / "tools" / "ci_build"]
    result = subprocess.run(argv, input=json.dumps(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    parsed = json.loads(result.stdout)
    assert len(parsed) == 38
    assert all(each["use_azure"] and each["enable_pybind"] for each in parsed.values())
    assert parsed["linux_cpu_cp313t"]["enable_lto"]
    assert parsed["windows_cuda_cp310"]["use_tensorrt"]
    assert parsed["windows_arm64_qnn_cp311"]["qnn_home"] == str(yard.folder / "qnn")


@pytest.mark.parametrize("asked", [False, True])
def test_the_remote_cache_and_a_desks_choices_stay_out(yard, asked):
    yard.write(
        "noxyard.toml",
        f"""
        build = {{ccache_remote = "redis://localhost", config = "Debug", architectures = ["86"]}}
        package = {{legs = ["linux_gpu_cp312"], remote_cache = {str(asked).lower()}}}
        """,
    )
    steps = yard.plan("package")["steps"]
    assert {name.split(":")[0] for name in steps} == {"linux_gpu_cp312", "artifact"}
    compiled = steps["linux_gpu_cp312:build:compile"]
    assert ("redis://localhost" in compiled["env"].values()) == asked
    assert "--config Release" in line(compiled)
    assert "ARCHITECTURES=60-real" in line(compiled)


def test_a_leg_that_cannot_run_here_fails_the_session(yard):
    result = yard.fails("package", "--runner", "host", "--set", "package.legs=*qnn_cp311")
    assert "cannot build the enabled legs of windows_" in result.output
    assert "package.this_machine_only=true" in result.output
    assert "ran" not in yard.statuses("package").values()


def test_the_plan_says_that_the_build_type_is_for_linux(yard):
    result = yard.passes("package", "--dry-run", "--set", "package.legs=mac_cpu_cp311")
    assert "applies to Linux legs only" in " ".join(result.output.split())


def test_the_matrix_as_json(yard):
    env = {"NOXYARD_PACKAGE_ENABLE_WINDOWS_GPU": "False", "NIGHTLY_BUILD": "1"}
    result = yard.passes("package_matrix", "--json", "--set", "package.python=3.12", env=env)
    matrix = json.loads(result.stdout)
    [number] = {leg["build_number"] for leg in matrix["legs"]}
    assert number
    assert (matrix["format"], len(matrix["legs"])) == (1, 7)
    assert matrix["legs"][1] == {
        "id": "linux_arm_cp312",
        "target": "linux_arm",
        "python": "3.12",
        "project": "onnxruntime",
        "provider": "cpu",
        "machine": "linux-arm64",
        "artifact": "wheel-linux_arm_cp312",
        "build_number": number,
    }


def test_the_matrix_as_a_table(yard):
    lines = yard.passes("package_matrix", "--set", "package.legs=*qnn_cp310").stdout.splitlines()
    assert lines[1].split()[:4] == [
        "windows_x64_qnn_cp310",
        "3.10",
        "onnxruntime-qnn",
        "RelWithDebInfo",
    ]
    assert lines[-1] == "package.legs leaves out 37 of the enabled legs."


def test_the_distributions_libraries_come_with_one_python(yard):
    plan = yard.plan("package", "--set", "build.deps=system", "--set", "package.legs=linux_cpu")
    assert "Set package.python=3.13" in str(plan["missing"])
    assert plan["steps"]["linux_cpu_cp313:pack"]["argv"][0] == "python3.13"
    assert "These settings change what the matrix builds: build.deps." in plan["notes"]


def test_a_leg_checks_its_disk_before_it_starts(tmp_path, monkeypatch):
    plan = plan_of(
        package, tmp_path, "package.legs=linux_cpu_cp311", source=standin(tmp_path / "s")
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 2**30))
    assert any("5 GiB of disk are needed" in each.message for each in problems(plan))

    build = plan.steps["linux_cpu_cp311:pack"].cwd
    build.root.path.joinpath(*build.parts).mkdir(parents=True)
    again = plan_of(package, tmp_path, "package.legs=linux_cpu_cp311", source=tmp_path / "s")
    assert not any("of disk" in each.message for each in problems(again))
