"""The build sessions in their real images, and with their real build tools."""

import os
import re
import shutil

import pytest

from tests.ort.build.support import answer_of, built_wheel, set_answer, standin
from tests.transfer.gitserver import git

pytestmark = [pytest.mark.slow, pytest.mark.needs("docker", "network")]

IN_THE_IMAGE = ("--runner", "docker", "--set", "build.deps=system")


@pytest.mark.needs("ort-source")
def test_the_real_source_is_configured_and_compiles_with_no_network(yard, ort_source):
    yard.write(
        "noxfile.py",
        """
        from dataclasses import replace

        import noxyard
        from noxyard.ort.builds.settings import Build
        from noxyard.ort.builds.settings import CPU
        from noxyard.ort.builds.steps import add_build
        from noxyard import pipeline

        @pipeline(Build(args=("--target", "/onnxruntime_src/onnxruntime/core/common/status.cc^")))
        def one_object(plan, cfg):
            add_build(plan, replace(CPU, wheel=False), cfg)

        noxyard.register(one_object)
        """,
    )

    output = yard.passes("one_object", "--source", ort_source, *IN_THE_IMAGE).output

    assert "0 of 1 objects came from ccache" in output
    [ninja] = yard.workdir.glob("state/*/Release/build.ninja")
    rules = ninja.read_text()
    assert "onnxruntime_pybind11_state.so" in rules
    # Each of these would fail the build only after hundreds of objects.
    assert "EIGEN_ARRAYBASE_PLUGIN" in rules
    assert "libprotobuf.a" not in rules
    assert not re.search(r"-E copy +\S+ +&&", rules)


@pytest.mark.needs("git")
def test_a_submodule_and_its_worktree_share_objects_and_an_old_change_is_compiled(yard, tmp_path):
    origin, outer = standin(tmp_path / "origin"), tmp_path / "outer"
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"], ["init", outer]):
        git(origin, *command)
    git(outer, "-c", "protocol.file.allow=always", "submodule", "add", origin, "one source")
    first, second = outer / "one source", tmp_path / "other" / "source"
    git(first, "worktree", "add", second)
    (second / "NOTES").touch()  # With the same files, the whole build would be skipped.
    yard.passes("build_wheel_cpu", "--source", first, *IN_THE_IMAGE)

    output = yard.passes("build_wheel_cpu", "--source", second, *IN_THE_IMAGE).output
    assert "2 of 2 objects came from ccache" in output

    os.utime(set_answer(second, 7), (1e9, 1e9))
    yard.passes("build_wheel_cpu", "--source", second, *IN_THE_IMAGE)
    assert answer_of(built_wheel(yard), tmp_path) == 7


def test_the_cuda_session_needs_no_gpu_and_only_gradle_may_write_sources(yard, tmp_path):
    source = standin(tmp_path / "source")
    (source / "java").mkdir()
    options = ("build_wheel_cuda", "--source", source, *IN_THE_IMAGE, "--set", "build.java=true")
    yard.passes(*options)
    assert built_wheel(yard, "drop-ort-linux-gpu")
    assert (source / "java" / "built.jar").exists()

    with (source / "tools/ci_build/build.py").open("a") as script:
        script.write("(source / 'VERSION_NUMBER').write_text('9.9')\n")
    assert "Read-only file system" in yard.fails(*options).output


def test_the_default_image_has_the_chosen_compiler_and_the_pinned_cmake(yard, tmp_path):
    source = standin(tmp_path / "source")
    options = ("--source", source, "--runner", "docker", "--set", "build.python=3.11")

    assert "0 of 2 objects came from ccache" in yard.passes("build_wheel_cpu", *options).output

    assert answer_of(built_wheel(yard), tmp_path) == 42
    [compiler] = yard.workdir.glob("state/*/Release/CMakeFiles/3.31.*/CMakeCCompiler.cmake")
    assert 'CMAKE_C_COMPILER_VERSION "11.' in compiler.read_text()


@pytest.mark.needs("cc")
def test_a_tree_on_the_host_outlives_its_build_tools(yard, tmp_path):
    source = standin(tmp_path / "source")
    options = ("--source", source, "--runner", "host", "--set", "build.python=3.11")
    yard.passes("build_wheel_cpu", *options)

    shutil.rmtree(yard.cache / "steps")
    set_answer(source, 8)
    yard.passes("build_wheel_cpu", *options)
    assert answer_of(built_wheel(yard), tmp_path) == 8
