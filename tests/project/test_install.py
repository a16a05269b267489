"""noxyard as users get it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

ROOT = Path(__file__).parents[2]


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the project's files as they are now."""
    folder = tmp_path / "a clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for args in (["init"], ["add", "-A"], ["commit", "-m", "All"]):
        run("git", *who, *args, cwd=folder)
    return folder


def test_listing_imports_nothing_slow_and_bare_nox_runs_only_doctor():
    program = "import nox, sys, noxfile; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", program, cwd=ROOT).split())
    assert not loaded & {"docker", "requests", "rich", "noxyard.plan", "noxyard.engine"}
    listed = json.loads(run(sys.executable, "-m", "nox", "-l", "--json", cwd=ROOT))
    assert [each["session"] for each in listed] == ["doctor"]


def test_install_only_does_not_pass(yard):
    argv = [sys.executable, "-m", "nox", "--install-only", "-s", "whisper"]
    assert subprocess.run(argv, cwd=yard.folder, capture_output=True).returncode == 1


@pytest.mark.slow
@pytest.mark.needs("network", "git", "posix")
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installed_elsewhere_it_runs_the_main_job(how, clone, tmp_path, warm_yard):
    program, venv, project = uv.find_uv_bin(), tmp_path / "venv", tmp_path / "team"
    source = f"noxyard @ git+{clone.as_uri()}"
    if how == "wheel":
        run(program, "build", "--wheel", "-o", tmp_path / "dist", clone)
        source = next((tmp_path / "dist").glob("*.whl"))
    run(program, "venv", "--python", sys.executable, venv)
    run(program, "pip", "install", "--python", venv, source)
    shutil.rmtree(clone)
    run(venv / "bin/noxyard", "init", project)
    options = ("--profile", "lite", "--cache-dir", warm_yard.cache)
    run(venv / "bin/nox", "-s", "smoke", "whisper", "--", *options, cwd=project)
    assert "along the river" in (project / ".noxyard/artifacts/whisper/transcript.txt").read_text()


@pytest.mark.slow
@pytest.mark.needs("network", "git")
def test_bootstrap_installs_once_and_leaves_the_clone_clean(clone, tmp_path):
    clone = clone.rename(tmp_path / "clone #2")
    argv = (
        sys.executable,
        clone / "scripts/bootstrap.py",
        "-s",
        "whisper",
        "--",
        "--dry-run",
        "--json",
    )
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    assert json.loads(run(*argv, cwd=tmp_path, env=env))["session"] == "whisper"
    compiled = {each.parent.parent.name for each in clone.glob(".nox/_bootstrap/**/*.pyc")}
    assert "nox" in compiled
    assert "xlsxwriter" not in compiled
    assert "Installing" not in subprocess.run(argv, capture_output=True, text=True).stderr
    assert run("git", "status", "--porcelain", cwd=clone) == ""
