"""`package`, `release_check` and `publish`, through nox."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from noxyard.core.files import sha256_file
from tests.release.index import LOGIN, PASSWORD, USER, running
from tests.release.published import published
from tests.release.wheels import make_wheel, unpack
from tests.transfer.gitserver import git

TWO_LEGS = "package.legs = ['linux_cpu_cp311', 'windows_cpu_cp311']\nrelease.dist = 'dist'\n"
PARTIAL = ("--set", "release.partial=true")
AZURE_TEST = "onnxruntime_test_python_azure.py"
INSTALLED_TEST = """
import os, onnxruntime
def test_the_wheel_is_imported_and_not_the_tree():
    assert os.path.relpath(onnxruntime.__file__).startswith("..")
    assert onnxruntime.__version__ == "1.21.0.dev20250306007"
"""


def two_wheels(yard):
    yard.write("noxyard.toml", TWO_LEGS)
    return [make_wheel(yard.folder / "dist/a"), make_wheel(yard.folder / "dist/b/c", "win_amd64")]


def test_a_check_is_never_skipped(yard):
    wheels = two_wheels(yard)
    yard.passes("release_check")
    assert wheels[1].name in (yard.artifact("release") / "SHA256SUMS").read_text()
    wheels[1].unlink()
    assert "windows_cpu_cp311" in yard.fails("release_check").output


def test_a_dry_run_lists_what_would_go_up(yard):
    wheels = two_wheels(yard)
    result = yard.passes("publish", "--dry-run")
    assert all(wheel.name in result.output for wheel in wheels)
    assert not yard.workdir.exists()


def test_there_is_no_default_index(yard):
    result = yard.fails("publish", env={"TWINE_REPOSITORY_URL": "http://localhost/"})
    assert "Set release.repository_url" in result.output
    assert "Run nox -s package" in result.output


def test_old_wheels_do_not_stand_in_for_a_failed_build(yard):
    make_wheel(yard.artifact("wheel-linux_cpu_cp311"))
    yard.fails("package release_check", "--runner", "host", "--set", "package.legs=linux_cpu_cp311")
    assert "last package run did not pass" in yard.record("release_check")["error"]


@pytest.mark.slow
@pytest.mark.needs("network")
def test_publishing_on_a_bad_day(warm_yard, tmp_path):
    wheels = two_wheels(warm_yard)
    with running(tmp_path / "index") as index:
        where = ("--set", f"release.repository_url={index.url}", *PARTIAL)
        results = [warm_yard.fails("publish", *where, env=LOGIN)]
        warm_yard.passes("release_check")
        stray = make_wheel(warm_yard.folder / "dist", abi="cp312")
        results.append(warm_yard.fails("publish", *where, env=LOGIN))
        assert (warm_yard.statuses("publish")["upload"], index.posts) == ("blocked", 0)

        stray.unlink()
        index.accepts = 1
        results.append(warm_yard.fails("publish", *where, env=LOGIN))
        assert "run publish again" in " ".join(results[-1].output.split())
        assert index.names == [wheels[0].name]

        index.accepts, index.posts = None, 0
        results.append(warm_yard.passes("publish", *where, env=LOGIN))
        assert (index.posts, index.names) == (1, [wheel.name for wheel in wheels])

        make_wheel(wheels[0].parent, files={"onnxruntime/rebuilt.py": b""})
        results.append(warm_yard.fails("release_check publish", *where, env=LOGIN))
        assert "holds a different file" in " ".join(results[-1].output.split())
        assert index.posts == 1

    kept = [path.read_bytes() for path in warm_yard.workdir.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in data for data in kept)
    assert not any(PASSWORD in result.output for result in results)


@pytest.fixture
def checkout(tmp_path, ort_source):
    """The real setup.py in git, with a build.py that compiles nothing."""
    folder = tmp_path / "onnxruntime"
    real = ["setup.py", "VERSION_NUMBER", "requirements.txt", "docs/python/README.rst"]
    real += ["cmake/deps.txt", f"onnxruntime/test/python/{AZURE_TEST}"]
    files = {
        n: ort_source / n for n in (*real, "onnxruntime/python/onnxruntime_collect_build_info.py")
    }
    files["tools/ci_build/build.py"] = Path(__file__).with_name("staging_build.py")
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    (folder / "onnxruntime/test/python/test_installed.py").write_text(INSTALLED_TEST)
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        git(folder, *command)
    return folder


@pytest.mark.slow
@pytest.mark.needs("network", "ort-source", "ldd", "git")
def test_from_a_compiled_tree_to_pip_install(warm_yard, checkout, tmp_path):
    machine = platform.machine()
    [staged] = published(warm_yard, ["onnxruntime"], lambda name: f"2_28_{machine}" in name)
    leg = "linux_cpu_cp311" if machine == "x86_64" else "linux_arm_cp311"
    sign = "import sys; open(sys.argv[1] + '/signed.py', 'w').close()"
    with running(tmp_path / "index") as index:
        warm_yard.write(
            "noxyard.toml",
            f"""
            build = {{ccache = false, tools = ["packaging", "setuptools==78.1.1", "wheel==0.45.1"]}}
            release = {{require_origin = true, partial = true, repository_url = "{index.url}"}}
            ort_tests.suites = ["{AZURE_TEST}", "test_installed.py"]
            [package]
            tests = true
            legs = ["{leg}"]
            nightly = true
            build_number = "20250306.7"
            sign = {json.dumps([sys.executable, "-c", sign])}
            """,
        )
        env = {**LOGIN, "TESTBED_STAGED_WHEEL": str(staged)}
        env["NOXYARD_HOST_PASS_ENV"] = "TESTBED_STAGED_WHEEL"
        options = ("--source", checkout, "--runner", "host")
        warm_yard.passes("package release_check publish", *options, env=env)

        [wheel] = warm_yard.artifact(f"wheel-{leg}").glob("*.whl")
        assert wheel.name.startswith("onnxruntime-1.21.0.dev20250306007-cp311-cp311-manylinux_2_2")
        assert "onnxruntime/capi/signed.py" in unpack(wheel)
        release = json.loads((warm_yard.artifact("release") / "release-manifest.json").read_bytes())
        assert release["commit"] == git(checkout, "rev-parse", "HEAD")
        assert release["wheels"][0]["sha256"] == sha256_file(index.packages / wheel.name)
        cases = warm_yard.steps("package")[f"{leg}:tests"]["verdict"]["cases"]
        assert [case["status"] for case in cases] == ["passed", "passed"]
        assert "abseil_cpp" in (warm_yard.artifact("release") / "sbom.cdx.json").read_text()
        assert git(checkout, "status", "--porcelain", "--ignored") == ""

        pip = [sys.executable, "-m", "pip", "--isolated", "install", "--no-cache-dir", "--no-deps"]
        pip += ["--python-version", "3.11", "--target", tmp_path / "site", "--no-compile", "--pre"]
        url = index.url.replace("//", f"//{USER}:{PASSWORD}@")
        pip += ["--disable-pip-version-check", "--index-url", f"{url}simple/", "onnxruntime"]
        subprocess.run(pip, env={**os.environ, "PIP_CONFIG_FILE": os.devnull}, check=True)
    assert (tmp_path / "site/onnxruntime/capi/signed.py").exists()

    # Nothing changed, yet it compiles again, in an empty tree; and an unsigned leg goes no further.
    warm_yard.fails("package", *options, "--set", "package.sign=false", env=env)
    statuses = [
        warm_yard.statuses("package")[f"{leg}:{s}"] for s in ("build:compile", "sign", "pack")
    ]
    assert statuses == ["ran", "failed", "blocked"]
