"""The matrix follows the release, and a team's own targets."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

from noxyard import builtin
from noxyard.core.facts import Facts
from noxyard.errors import NoxyardError
from noxyard.ort import releases
from noxyard.ort.release import leg, matrix
from noxyard.ort.release.matrix import machines
from noxyard.ort.release.settings import Package
from noxyard.ort.wheels import WheelName
from tests.release.wheels import make_wheel
from tests.support.desk import call_in
from tests.support.yard import write_files

PUBLISHED = defaultdict(list)
for line in Path(__file__).with_name("pypi.txt").read_text().splitlines():
    if not line.startswith("#"):
        PUBLISHED[releases.minor_of(WheelName.of(line).version)].append(WheelName.of(line))


def legs(version, **settings):
    return matrix.Matrix.of(Package(**settings), Facts(), version).legs


def test_the_lists_cover_the_table_of_releases():
    assert sorted(PUBLISHED) == [row.minor for row in releases.RELEASES]


@pytest.mark.parametrize("minor", PUBLISHED, ids=lambda minor: f"1.{minor[1]}")
def test_the_default_matrix_is_what_pypi_has(minor):
    planned = legs(f"1.{minor[1]}.0")
    assert {matrix.leg_of(name, planned) for name in PUBLISHED[minor]} == set(planned)
    for name in PUBLISHED[minor]:
        target, tags = matrix.leg_of(name, planned).target, {tag.platform for tag in name.tags}
        if target.os == "linux":
            assert max(tags).startswith(f"manylinux_{target.manylinux or Package().manylinux}_")
        elif target.os == "macos":
            major = leg.toolchain_variables(target, minor)["MACOSX_DEPLOYMENT_TARGET"].partition(
                "."
            )[0]
            assert tags == {f"macosx_{major}_0_{target.arch}"}


@pytest.mark.parametrize(
    ("toggle", "targets"),
    [
        ("enable_windows_cpu", {"windows_cpu", "windows_arm64_cpu"}),
        ("enable_linux_gpu", {"linux_gpu", "linux_arm_gpu"}),
        ("enable_mac_cpu", {"mac_cpu"}),
    ],
)
def test_a_new_target_obeys_its_family(toggle, targets):
    gone = set(legs("1.32.0")) - set(legs("1.32.0", **{toggle: False}))
    assert {leg.target.name for leg in gone} == targets


@pytest.fixture
def project(tmp_path):
    """Makes the plan of `package` in process, for a checkout of `version` if one is given."""

    def plan(settings="", version="", parser="", facts=()):
        write_files(tmp_path, {"noxyard.toml": settings})
        options = ["--cache-dir", str(tmp_path / "cache")]
        if version:
            files = {"VERSION_NUMBER": version, "tools/ci_build/build.py": parser}
            write_files(tmp_path / "ort", files)
            options += ["--source", str(tmp_path / "ort")]
        call = call_in(tmp_path, *options)
        vars(call.facts).update(facts, docker=None)
        return call.plan(builtin("package"), None)

    return plan


def words(step):
    return " ".join(word for word in step.action.argv if isinstance(word, str))


def test_the_version_is_the_checkouts_then_the_wheels_then_the_settings(project, tmp_path):
    def chosen(*arguments):
        return project(*arguments).notes[0].removeprefix("The matrix is that of ")

    make_wheel(tmp_path / "dist", version="1.23.2")
    one_leg = 'package.legs = ["linux_cpu_cp311"]\n'
    stated = f'{one_leg}release.version = "v1.24.4"\n'
    assert chosen(one_leg).startswith("1.21.0, as no checkout")
    assert chosen(stated) == "1.24.4, release.version."
    assert chosen(f'{stated}release.dist = "dist"') == "1.23.2, the wheels' version."
    assert chosen(f'{stated}release.dist = "dist"', "1.32.0") == "1.32.0, the checkout's version."
    assert "newer than noxyard's table" in chosen(one_leg, "1.99.0")


def test_the_newest_releases_legs(project):
    plan = project('package.python = ["3.14", "3.13t"]', "1.32.0")
    arm = plan["linux_arm_gpu_cp314:build:image"].action.build_args
    digest = leg.IMAGE_DIGESTS["2_34_aarch64"]
    assert arm["BASE_IMAGE"] == f"quay.io/pypa/manylinux_2_34_aarch64@sha256:{digest}"
    assert (arm["CUDA"], arm["TENSORRT"]) == ("13.0", "")
    assert (
        plan["linux_cpu_cp313t:build:image"]
        .action.build_args["BASE_IMAGE"]
        .endswith("manylinux_2_28_x86_64:2026.03.20-1")
    )
    assert "--plat manylinux_2_34_aarch64" in words(plan["linux_arm_gpu_cp314:repair"])
    assert "ARCHITECTURES=75-real" in words(plan["linux_gpu_cp314:build:compile"])
    assert "CMAKE_OSX_ARCHITECTURES=arm64 " in words(plan["mac_cpu_cp314:build:compile"])
    assert "--require-archs=arm64 " in words(plan["mac_cpu_cp314:repair"])
    assert plan["mac_cpu_cp314:pack"].env["_PYTHON_HOST_PLATFORM"] == "macosx-14.0-arm64"
    assert plan["windows_arm64_cpu_cp314:pack"].needs.machine == "aarch64"


def test_a_leg_can_run_the_checkouts_tests_before_its_wheel_is_kept(project):
    leg = 'package.legs = ["linux_cpu_cp311"]\n'
    assert "linux_cpu_cp311:tests" not in project(leg).steps
    plan = project(f"{leg}package.tests = true")
    assert "linux_cpu_cp311:tests" in plan["artifact:wheel-linux_cpu_cp311"].after
    installs = plan["linux_cpu_cp311:tests"].python
    assert "linux_cpu_cp311:repair" in plan[installs[-1]].uses


def test_a_leg_takes_no_earlier_result_unless_told_to(project):
    leg = 'package.legs = ["linux_cpu_cp311"]\n'
    plan = project(leg)
    assert not plan.use_shared_cache
    assert not any(plan[f"linux_cpu_cp311:{step}"].remember for step in ("build:compile", "pack"))
    assert project(f"{leg}package.remote_cache = true").use_shared_cache


TEAM = """
[package]
python = ["3.12", "3.13"]
legs = ["linux_openvino", "windows_*"]
[package.targets.linux_openvino]
like = "linux_cpu"
suffix = "openvino"
pythons = ["3.11", "3.12"]
more_flags = ["--use_openvino", "CPU"]
defines = {ONE = "1"}
image = "registry.example.com/openvino:1"
builder = "intel-pool"
[package.targets.windows_dml]
releases = ">=1.21"
flags = ["--use_dml"]
[package.targets.windows_cuda]
enabled = false
"""


def test_a_team_adds_changes_and_removes_targets(project):
    plan = project(TEAM, "1.32.0")
    made = {name.removeprefix("artifact:wheel-") for name in plan.steps if "artifact:" in name}
    windows = {f"windows_{t}_cp31{n}" for t in ("cpu", "arm64_cpu", "dml") for n in (2, 3)}
    assert made == {"linux_openvino_cp312", *windows}
    compiled = words(plan["linux_openvino_cp312:build:compile"])
    assert "--enable_onnx_tests --use_openvino CPU" in compiled
    assert "ONE=1" in compiled
    assert "--wheel_name_suffix=openvino" in words(plan["linux_openvino_cp312:pack"])
    assert plan["linux_openvino_cp312:build:image"].action.name.endswith("openvino:1")
    assert "--enable_wcos" not in words(plan["windows_dml_cp312:build:compile"])
    assert machines(plan.settings(Package))[-2:] == ["macos-x86_64", "intel-pool"]
    with pytest.raises(NoxyardError, match="enable_linux_cpu=true"):
        project(TEAM.replace("[package]", "[package]\nenable_linux_cpu = false"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("linux_cpuu = {vcpkg = false}", "Did you mean linux_cpu"),
        ("ours = {like = 'linux'}", "is like linux, which is no target"),
        ("ours = {like = 'linux_cpu'}", "would make the same wheel"),
        ("'Our Own' = {like = 'linux_cpu'}", "linux_openvino"),
        ("linux_cpu = {family = 'linux-gpu'}", "Did you mean linux_gpu"),
        ("linux_cpu = {releases = '1.24'}", "releases cannot be"),
        ("linux_cpu = {arch = 'universal2'}", "only macOS has"),
        ("linux_cpu = {pythons = ['311']}", "pythons cannot be"),
        ("linux_cpu = {more_flags = ['--config=Debug']}", "cannot hold --config"),
        ("linux_cpu = {flag = []}", "no setting package.targets.linux_cpu.flag"),
    ],
)
def test_a_mistake_in_a_target_is_named(project, table, message):
    with pytest.raises(NoxyardError, match=message):
        project(f"[package.targets]\n{table}")


OLD_PARSER = '"Visual Studio 17 2022"'
NEW_PARSER = f'{OLD_PARSER}, "Visual Studio 18 2026"'


@pytest.mark.parametrize(
    ("majors", "parser", "setting", "year"),
    [
        ({17, 18}, NEW_PARSER, "auto", "2022"),
        ({18}, NEW_PARSER, "auto", "2026"),
        ({17, 18}, NEW_PARSER, "2026", "2026"),
        ({18}, OLD_PARSER, "auto", None),
        ({16}, NEW_PARSER, "auto", None),
    ],
)
def test_visual_studio_is_what_the_builder_has(project, majors, parser, setting, year):
    settings = f'package = {{legs = ["windows_cpu_cp311"], visual_studio = "{setting}"}}'
    facts = {"system": "windows", "machine": "x86_64", "visual_studios": majors}
    plan = project(settings, "1.32.0", parser, facts)
    assert any("needs Visual Studio" in each.message for each in plan.problems) == (year is None)
    if year:
        assert f" {year} --config" in words(plan["windows_cpu_cp311:build:compile"])
        tools = " ".join(plan["windows_cpu_cp311:build:tools"].action.packages)
        assert ("cmake==4." in tools) == (year == "2026")


@pytest.mark.needs("posix")
def test_vswhere_says_which_visual_studios_there_are(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "ProgramFiles(x86)", str(tmp_path))
    assert Facts().visual_studios == set()
    name = "Microsoft Visual Studio/Installer/vswhere.exe"
    write_files(
        tmp_path,
        {
            name: r"""#!/bin/sh
printf '18.1.11312.151\r\n17.14.36811.4\r\n'"""
        },
    )
    (tmp_path / name).chmod(0o755)
    assert Facts().visual_studios == {17, 18}


def test_the_matrix_command_reads_the_checkout(yard):
    write_files(yard.folder, {"VERSION_NUMBER": "1.32.0\n", "tools/ci_build/build.py": ""})
    printed = json.loads(yard.passes("package_matrix", "--json").stdout)
    assert (printed["version"], len(printed["legs"])) == ("1.32.0", len(PUBLISHED[1, 32]))
