"""noxyard on a real Windows Python, under Wine."""

import json
import shutil

import pytest

from tests.genai import standin as genai
from tests.windows import wine

pytestmark = [pytest.mark.slow, pytest.mark.needs("posix", "wine", "network")]


def directml_on(tmp_path, layout):
    yard = wine.WineYard(tmp_path / "project", tmp_path / "cache")
    program = (wine.home() / "unit_tests.exe").read_bytes()
    source = genai.checkout(tmp_path / "g\u00e9n ai", layout, program)
    settings = ""
    for name, members in genai.ARCHIVES.items():
        archive = genai.archive(tmp_path / f"{name}.zip", members)
        settings += f"[directml.{name}]\nurl = '{wine.windows_path(archive)}'\n"
    yard.write("noxyard.toml", settings)
    return yard, source


def all_but_generation_passes(yard, source):
    """Wine has no DirectML, and the stand-in's wheel runs no model."""
    said = yard.fails("directml", "--source", source).output
    statuses = yard.statuses("directml")
    assert [name for name in statuses if statuses[name] not in ("ran", "skipped")] == ["generate"]
    return said


def cases(yard):
    return {each["name"]: each for each in yard.steps("directml")["test"]["verdict"]["cases"]}


def test_the_engines_own_tests_pass():
    """A short form: those that need no git, Docker or package index, and no property test."""
    files = [f"tests/engine/test_{name}.py" for name in ("steps", "skipping", "stopping")]
    files.append("tests/cli/test_clean.py")
    options = ("-q", "--tb=short", "-p", "no:cacheprovider", "--without=all")
    result = wine.python("-m", "pytest", *options, *files, "tests/windows/test_portable.py")
    assert result.code == 0, result.output[-8000:]


def test_directml_builds_and_runs_its_tests(tmp_path):
    yard, source = directml_on(tmp_path, "early")
    said = all_but_generation_passes(yard, source)
    assert "cases: 2 passed, 1 skipped" in said
    assert "site-packages\\onnxruntime_genai\\__init__.py" in yard.log("directml", "import")
    assert "cp311-win_amd64.whl" in yard.log("directml", "files")

    all_but_generation_passes(yard, source)
    ran = [name for name, status in yard.statuses("directml").items() if status == "ran"]
    assert sorted(ran) == ["files", "test"]

    (source / "fail").touch()
    said = yard.fails("directml", "--source", source).output
    assert "ModelTests.Generates" in said
    assert "the wrong token" in cases(yard)["ModelTests.Generates"]["detail"]
    run = yard.workdir / "runs" / yard.record("directml")["id"]
    assert "ModelTests.Generates" in (run / "junit.xml").read_text("utf-8")


def test_the_newer_layout_with_no_cases_and_then_a_broken_build(tmp_path):
    yard, source = directml_on(tmp_path, "late")
    (source / "empty").touch()
    assert "ran no GoogleTest case" in yard.fails("directml", "--source", source).output
    assert yard.statuses("directml")["import"] == "ran"

    (source / "make_wheel.py").write_text("raise SystemExit(1)")
    yard.fails("directml", "--source", source)
    statuses = yard.statuses("directml")
    assert [statuses[name] for name in ("build-wheel", "test", "files")] == [
        "failed",
        "blocked",
        "ran",
    ]
    assert "Release\\unit_tests.exe" in yard.log("directml", "files")


def test_todays_layout_builds_through_build_py_and_only_for_directml(tmp_path):
    yard, source = directml_on(tmp_path, "head")
    off = "--set=directml.cmake_args=-DUSE_DML=OFF"
    assert "USE_DML is OFF" in yard.fails("directml", "--source", source, off).output
    all_but_generation_passes(yard, source)
    assert "win-x64\\Release\\Release\\unit_tests.exe" in yard.log("directml", "collect")
    assert cases(yard)["ModelTests.FindsTheRuntime"]["status"] == "passed"


def test_bootstrap_installs_once_and_hands_on_output_and_status(tmp_path):
    clone = tmp_path / "my cl\u00f6ne"
    for folder in ("ci", "docker", "scripts"):
        shutil.copytree(wine.ROOT / folder, clone / folder)
    for file in ("LICENSE", "README.md", "noxfile.py", "pyproject.toml"):
        shutil.copy(wine.ROOT / file, clone)

    env = {"PYTHONPATH": ""}

    def bootstrap(*args):
        return wine.python(clone / "scripts/bootstrap.py", *args, env=env)

    first = bootstrap("-s", "directml_deps", "--", "--dry-run", "--json")
    assert first.code == 0, first.output
    assert json.loads(first.stdout)["session"] == "directml_deps"
    second = bootstrap("-s", "directml")
    assert second.code == 1
    assert "There is no onnxruntime-genai checkout" in second.output
    assert ["Installing noxyard" in each.stderr for each in (first, second)] == [True, False]
