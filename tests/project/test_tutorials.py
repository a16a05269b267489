"""The tutorials' commands, as they stand on their pages.

That for a change to ONNX Runtime builds the real source, so it is run by hand:

    python -m tests.project.test_tutorials CHECKOUT FOLDER
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAILS = "# This fails."


def script_of(page, checkout=""):
    """noxyard is installed already, so that one line is left out."""
    text = (ROOT / "docs/tutorials" / page).read_text("utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.S))
    assert script.startswith("pip install ~/noxyard\n")
    script = re.sub(rf"(?m)^(.*?) *{FAILS}$", r"if \1; then exit 1; fi", script.partition("\n")[2])
    script = script.replace("~/noxyard", shlex.quote(str(ROOT)))
    return script.replace("~/onnxruntime", shlex.quote(str(checkout)))


def follow(script, folder, **options):
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    env = {**os.environ, "PATH": path, **options.pop("env", {})}
    return subprocess.run(["bash", "-exc", script], cwd=folder, env=env, text=True, **options)


@pytest.fixture
def followed(tmp_path):
    def run(page):
        env = {"NOXYARD_CACHE_DIR": os.environ.get("TESTBED_CACHE", str(tmp_path / "cache"))}
        # Which of two releases is faster here, and how surely, is not this test's to judge.
        env |= {"NOXYARD_COMPARE_FAIL_ON": "outputs", "NOXYARD_COMPARE_MAX_SECONDS": "5"}
        (folder := tmp_path / "repository").mkdir()
        subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = follow(script_of(page), folder, env=env, **streams)
        assert done.returncode == 0, done.stdout[-6000:]
        return folder, done.stdout

    return run


@pytest.mark.slow
@pytest.mark.needs("network", "posix", "cmake", "cc")
def test_a_cmake_project_is_tested_and_gets_its_workflow(followed):
    folder, said = followed("own-project.md")
    assert re.search(r"cmake_test passed in .*: 3 skipped", said)
    assert "1 of 1 case failed" in said
    assert "cmake_test" in (folder / ".github/workflows/tests.yml").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.needs("network", "posix")
def test_a_red_job_is_taken_to_its_cause(followed):
    folder, said = followed("red-job.md")
    assert "It failed here too, at outputs." in said
    artifacts = folder / "red-job/.noxyard/artifacts"
    found = json.loads((artifacts / "bisect/bisect.json").read_bytes())
    assert (found["bad"], found["good"]) == ("pypi:1.20.1", "pypi:1.21.0")
    page = (ROOT / "docs/tutorials/red-job.md").read_text("utf-8")
    for text in (page, (ROOT / "README.md").read_text("utf-8")):
        shown = re.findall(r"(?m)^(?:Wrong result|  (?:optimizer|nodes|releases) ).*", text)
        assert len(shown) == 4
        assert set(shown) <= set(said.splitlines())
    total, last_try = (
        json.loads((artifacts.parent / f"latest/{name}.json").read_bytes())["seconds"]
        for name in ("bisect", "run_model")
    )
    assert total > last_try, "the summary's time is that of all the tries"
    assert (artifacts / "compare/compare.json").exists()


@pytest.mark.slow
@pytest.mark.needs("network", "posix")
def test_a_pipeline_is_wrapped_and_a_release_is_checked(followed):
    folder, said = followed("release.md")
    assert "nox" in (folder / ".github/workflows/py-packaging.yml").read_text("utf-8")
    wheel = next(folder.glob("dist/*.whl")).name
    assert wheel in (folder / ".noxyard/artifacts/release/SHA256SUMS").read_text("utf-8")
    assert wheel in said.rpartition("nox -s publish")[2]


if __name__ == "__main__":
    sys.exit(follow(script_of("change.md", Path(sys.argv[1]).absolute()), sys.argv[2]).returncode)
