"""`webgpu_native` on a stand-in ExecuTorch checkout."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from noxyard.core import files
from noxyard.errors import NoxyardError
from noxyard.executorch import webgpu
from noxyard.pipelines.webgpu_native import webgpu_native
from tests.executorch import standin as executorch
from tests.ort.planning import plan_of
from tests.transfer.gitserver import git

pytestmark = pytest.mark.needs("posix", "git", "webgpu_standin")

ON_THE_HOST = ("--runner", "host")


@pytest.fixture
def source(tmp_path):
    return executorch.checkout(tmp_path / "caf\u00e9 $a [1]" / "executorch", "late")


def log_of(yard, step):
    with open(yard.steps("webgpu_native")[step]["log"], encoding="utf-8") as log:  # noqa: PTH123
        return log.read()


def junit_cases(yard):
    run = yard.workdir / "runs" / yard.record("webgpu_native")["id"]
    (report,) = run.glob("*.xml")
    return {case.get("name"): case for case in ElementTree.parse(report).iter("testcase")}


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def caches(tmp_path, source, *settings, **more):
    plan = plan_of(webgpu_native, tmp_path, *settings, profile="full", source=source, **more)
    return {ref.root.name for ref in plan["deps"].refs if ref.root.label == "cache"}


def test_a_cache_follows_what_the_dockerfile_holds_and_not_where_it_lies(tmp_path, source):
    def named(file, text):
        (tmp_path / file).write_text(text)
        setting = f"webgpu.image.dockerfile={tmp_path / file}"
        return caches(tmp_path, source, setting, runner="docker")

    assert named("here", "FROM debian") == named("there", "FROM debian")
    assert named("here", "FROM debian") != named("here", "FROM ubuntu")


def test_a_cache_changes_only_with_its_own_pins(tmp_path, source, monkeypatch):
    first = caches(tmp_path, source)
    edit(source / executorch.DEPS_SCRIPT, "set -ex", "set -e  # Less noise.")
    assert caches(tmp_path, source) == first
    edit(source / executorch.DEPS_SCRIPT, "shader-one", "shader-two")
    second = caches(tmp_path, source)
    assert [name.partition("-")[0] for name in second - first] == ["swiftshader"]
    monkeypatch.setenv("DAWN_REV", "mine")
    assert [name.partition("-")[0] for name in caches(tmp_path, source) - second] == ["dawn"]


def test_the_plan_follows_the_checkout(tmp_path, source):
    (source / "torch_pin.py").write_text('TORCH_VERSION = "2.10.0"\nNIGHTLY_VERSION = "dev1"\n')
    (source / "third-party/flatbuffers/CMakeLists.txt").unlink()
    (source / executorch.TEST_SCRIPT).unlink()
    plan = plan_of(webgpu_native, tmp_path, profile="full", source=source)
    assert list(plan.steps) == ["image", "python", "setup", "deps", "test"]
    assert plan["test"].timeout_s == 150 * 60
    assert plan["python"].action.argv[-2:] == (">=3.10,<3.15", "torch==2.10.0")
    script, submodules = map(str, plan.problems)
    assert executorch.TEST_SCRIPT in script
    assert "third-party/flatbuffers" in submodules
    assert "git submodule update --init --recursive" in submodules


def test_folder_names_that_cannot_work_on_the_host_are_refused(tmp_path, source):
    def plan(runner, source):
        return plan_of(webgpu_native, tmp_path, profile="full", runner=runner, source=source)

    renamed = source.rename(source.with_name("mine"))
    assert "only in a folder named executorch" in plan("host", renamed).problems[0].message
    assert plan("docker", renamed).problems == []
    with pytest.raises(NoxyardError, match="a;b has ';' in it"):
        plan("host", renamed.rename(tmp_path / "a;b"))


@pytest.mark.needs("c++")
def test_the_host_is_checked_for_what_dawn_needs(tmp_path, source, monkeypatch):
    def lacking(runner="host"):
        plan = plan_of(webgpu_native, tmp_path, profile="full", runner=runner, source=source)
        return [each.message.partition(",")[0] for each in plan.problems]

    edit(source / executorch.DEPS_SCRIPT, "set -ex", "set -ex  # libvulkan1, GLIBCXX_3.4.99")
    monkeypatch.setattr(webgpu, "VULKAN_LOADER", "libabsent.so")
    assert lacking() == ["Dawn needs libabsent.so", "Dawn needs GLIBCXX_3.4.99"]
    assert lacking("docker") == []
    edit(source / executorch.DEPS_SCRIPT, "3.4.99", "3.4.21")
    monkeypatch.setattr(webgpu, "VULKAN_LOADER", "libc.so.6")
    assert lacking() == []


@pytest.mark.parametrize(
    ("line", "variable", "passes"),
    [
        ("", "SYMINT_BLOB", True),
        ("env WEBGPU_TEST_SYMINT_BLOB=/tmp/a", "SYMINT_BLOB", False),
        ("SYMINT_BLOB=/tmp/a", "SYMINT_BLOB", False),
        ("", "PREPACK_MODEL/GOLDEN", False),
    ],
)
def test_a_variable_may_be_missing_only_as_in_upstreams_good_run(tmp_path, line, variable, passes):
    checkout = SimpleNamespace(read_text={webgpu.TESTS: line}.get)
    (log := tmp_path / "log").write_text(
        f"built webgpu_a_test\nSKIP: WEBGPU_TEST_{variable} not set\nall run targets passed\n"
    )
    allowed = webgpu.upstream_skips(checkout, webgpu.UPSTREAM_SKIPS)
    assert webgpu.judge_native_tests(log, allowed).passed == passes


def test_the_broken_export_of_v1_4_gets_its_remedy(tmp_path):
    (log := tmp_path / "log").write_text(
        "WARN: dynamic_shape export failed; skipping dynamic_shape native test\n"
        "built webgpu_a_test\nall run targets passed\n"
    )
    assert "webgpu.allow_skips=dynamic_shape" in webgpu.judge_native_tests(log, ()).summary
    assert webgpu.judge_native_tests(log, ["dynamic_shape"]).passed


@pytest.mark.slow
@pytest.mark.needs("network", "curl", "flock", "make")
def test_full_on_the_users_own_driver(yard, source):
    driver = yard.write("my icd.json", '{"ICD": {"library_path": "libmine.so"}}')
    edit(source / executorch.TEST_SCRIPT, "exported all", 'echo "on $VK_ICD_FILENAMES."')
    chosen = f"--set=webgpu.vulkan_driver={driver}"
    yard.passes("webgpu_native", "--source", source, *ON_THE_HOST, chosen)
    assert f"on {driver}." in log_of(yard, "test")
    assert "Compiled SwiftShader" not in log_of(yard, "deps")
    assert not list(yard.cache.glob("folders/swiftshader-*"))


def test_a_clone_is_named_executorch(yard, source):
    git(source, "add", ".")
    git(source, "commit", "-m", "Start")
    url = f"--set=sources.executorch.git={source.as_uri()}"
    yard.nox("webgpu_native", url, *ON_THE_HOST, "--set=webgpu.python=./absent")
    assert [each.parent.name for each in yard.cache.rglob("version.txt")] == ["executorch"]


def test_the_set_up_cannot_replace_torch(tmp_path):
    def describe(name, version, requires=""):
        return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"

    for name, version in (("torch", 2), ("torchvision", 1), ("torchvision", 2)):
        requires = f"Requires-Dist: torch=={version}\n" if name != "torch" else ""
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", describe(name, version, requires))
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
    installed = tmp_path / "site/torch-1+cpu.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text(describe("torch", "1+cpu"))
    (tmp_path / "a b").mkdir()
    argv = ["bash", files.shipped_folder("scripts") / "webgpu/kept_apart.sh", tmp_path / "a b"]
    argv += ["python", "-m", "pip", "install", "--dry-run", "--no-index", "-f", ".", "torchvision"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PYTHONPATH": "site", "PATH": path, "PIP_FIND_LINKS": ""}
    said = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "Would install torchvision-1\n" in said.stdout, said


def test_auto_means_full_with_a_checkout_even_where_it_cannot_run(yard, source):
    no_engine = {"DOCKER_HOST": f"unix://{yard.folder}/absent.sock"}
    assert yard.plan("webgpu_native", "--source", source, env=no_engine)["profile"] == "full"
    assert yard.plan("webgpu_native", env=no_engine)["profile"] == "lite"


@pytest.mark.slow
@pytest.mark.needs("network", "curl", "flock", "make", "ccache")
def test_full_on_the_host(yard, source, tmp_path):
    for name in ("sudo", "apt-get", "conda"):
        yard.write(f"bin/{name}", f"#!/bin/sh\ntouch '{tmp_path}/installed'\n").chmod(0o755)
    env = {"PATH": f"{yard.folder}/bin:{os.environ['PATH']}", "GITHUB_BASE_REF": "main"}
    env |= {"HOME": str(tmp_path / "home"), "CCACHE_DIR": str(tmp_path / "home/ccache")}
    theirs = [tmp_path / "home/.buck/buckd/state", tmp_path / "home/ccache/a/b/c0ffeeR"]
    for file in theirs:
        yard.write(file, "the user's")
    git(source, "config", "core.hooksPath", "my-hooks")
    call = ("webgpu_native", "--source", source, *ON_THE_HOST)

    # A build of SwiftShader that breaks off must not be taken for a finished one.
    broken = executorch.fault(source, "shader-build")
    yard.fails(*call, env=env)
    assert yard.statuses("webgpu_native")["test"] == "blocked"
    broken.unlink()
    said = yard.passes(*call, env=env).output
    assert "Compiled SwiftShader shader-one" in log_of(yard, "deps")
    for name in executorch.LATE:
        assert re.search(rf"webgpu_{name}_test +passed", said)
        assert any(f"webgpu_{name}_test" in case for case in junit_cases(yard))
    assert not (tmp_path / "installed").exists()
    assert importlib.util.find_spec("executorch") is None
    assert all(file.exists() for file in theirs)
    assert git(source, "config", "core.hooksPath") == "my-hooks"
    assert "shader-f16 unavailable" in said

    assert "ran a case" in yard.fails(*call, env={**env, "GTEST_FILTER": "Nothing.*"}).output
    some = {**env, "GTEST_FILTER": "Ops.*"}
    assert "Only the cases that fit GTEST_FILTER=Ops.*" in yard.passes(*call, env=some).output
    yard.passes(*call, env=env)
    assert yard.statuses("webgpu_native")["deps"] == "skipped"
    assert "Always.Half" in str(yard.steps("webgpu_native")["test"]["verdict"])

    # Resumed: the test runs on the exports of an earlier run.
    yard.passes(*call, "--set", "webgpu.allow_skips=rms_norm", env=env)
    statuses = yard.statuses("webgpu_native")
    assert statuses == {"python": "skipped", "setup": "skipped", "deps": "skipped", "test": "ran"}

    executorch.fault(source, "case-skipped-webgpu_index_test")
    assert "webgpu.allow_skips" in yard.fails(*call, env=env).output
    assert yard.statuses("webgpu_native")["deps"] == "ran"
    assert "Compiled SwiftShader" not in log_of(yard, "deps")
    assert "Downloaded Dawn" not in log_of(yard, "deps")

    (dawn,) = yard.cache.glob("folders/dawn-*")
    shutil.rmtree(dawn)
    yard.passes(*call, "--set", "webgpu.allow_skips=index", env=env)
    assert "Downloaded Dawn" in log_of(yard, "deps")
    assert "Compiled SwiftShader" not in log_of(yard, "deps")

    yard.write("my dawn/lib64/cmake/Dawn/DawnConfig.cmake", "")
    yard.passes(
        *call, "--set=webgpu.allow_skips=index", env={**env, "DAWN_PREBUILT_DIR": "my dawn"}
    )
    assert f"Dawn_DIR={yard.folder}/my dawn/lib64" in log_of(yard, "deps")
    assert "Downloaded Dawn" not in log_of(yard, "deps")


# As in ExecuTorch's CI image: a real conda, with torch in an environment that is not the base.
CONDA_IMAGE = """
    FROM debian:bookworm-slim
    COPY micromamba /usr/local/bin/
    RUN export MAMBA_SSL_VERIFY=/etc/ssl/certs/ca-certificates.crt \\
        && micromamba create -qy -r /tmp/root -p /opt/conda -c conda-forge --no-pyc \\
            conda python=3.11 \\
        && micromamba create -qy -r /tmp/root -p /opt/conda/envs/py_3.11 -c conda-forge --no-pyc \\
            python=3.11 \\
        && touch /opt/conda/envs/py_3.11/lib/python3.11/site-packages/torch.py \\
        && rm -rf /tmp/root
    ENV PATH=/opt/conda/bin:$PATH
"""


@pytest.mark.slow
@pytest.mark.needs("docker", "network", "micromamba")
def test_full_in_an_image_with_conda(yard, source):
    dockerfile = yard.write("image/Dockerfile", CONDA_IMAGE)
    shutil.copy(shutil.which("micromamba"), dockerfile.parent)
    (source / "torch_pin.py").write_text('TORCH_VERSION = "0.0.0"\n')
    executorch.fault(source, "needs-torch")
    yard.write("dawn/lib64/cmake/Dawn/DawnConfig.cmake", "")
    options = ("--source", source.rename(source.with_name("any name")))
    options += (f"--set=webgpu.image.dockerfile={dockerfile}",)
    yard.passes("webgpu_native", *options, env={"DAWN_PREBUILT_DIR": "dawn"})
    assert "Downloaded Dawn" not in log_of(yard, "deps")
    assert "torch is in /opt/conda/envs/py_3.11/" in log_of(yard, "setup")
    assert "Not run: conda" in log_of(yard, "deps")
    assert yard.steps("webgpu_native")["test"]["verdict"]["passed"]
    assert list(yard.cache.glob("folders/swiftshader-*/files/build/Linux/*.json"))
