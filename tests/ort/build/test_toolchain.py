"""On the host, a build is skipped only while its compilers and all that they read are the same."""

import os
import platform
import shutil
import subprocess
import time

import pytest

from noxyard.core.facts import Facts, identify
from noxyard.pipelines.ort_build import build_wheel_cpu
from tests.ort.build.support import answer_of, built_wheel, standin
from tests.support.desk import Desk
from tests.transfer.gitserver import git

pytestmark = pytest.mark.needs("posix", "cc", "cmake", "ninja", "ccache")


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Host:
    """A checkout whose answer is the macro ANSWER, and a compiler behind a shim that defines it."""

    def __init__(self, desk, folder):
        self.desk, self.folder, self.cc = desk, folder, shutil.which("cc")
        self.source = standin(folder / "source")
        self.write_answer("ANSWER")
        self.shim = program(folder / "shims" / "cc", f'exec "{folder}/real/cc" "$@"')
        self.install(1)

    def write_answer(self, expression, before=""):
        text = f"{before}\nint answer(void) {{ return {expression}; }}\n"
        (self.source / "onnxruntime/answer.c").write_text(text)

    def install(self, version):
        program(self.folder / "real" / "cc", f'exec "{self.cc}" -DANSWER={version} "$@"')

    def build(self, *settings):
        chosen = [word for each in ("build.deps=system", *settings) for word in ("--set", each)]
        self.outcome = self.desk.run(
            build_wheel_cpu, "--source", self.source, "--runner", "host", *chosen
        )
        assert self.outcome.status == "passed"
        return answer_of(built_wheel(self.desk), self.folder)


@pytest.fixture
def host(desk, tmp_path):
    return Host(desk, tmp_path)


@pytest.mark.parametrize(
    "way",
    [
        "CC=ccache",
        "toolchain file",
        pytest.param("PATH", marks=pytest.mark.slow),
        pytest.param("define", marks=pytest.mark.slow),
    ],
)
def test_a_new_compiler_behind_a_shim_makes_a_new_binary(host, monkeypatch, way):
    settings = []
    if way == "CC=ccache":
        monkeypatch.setenv("PATH", f"{host.shim.parent}:{os.environ['PATH']}")
        monkeypatch.setenv("CC", "ccache cc")
    elif way == "PATH":
        monkeypatch.setenv("PATH", f"{host.shim.parent}:{os.environ['PATH']}")
    elif way == "define":
        settings = [f"build.defines.CMAKE_C_COMPILER={host.shim}"]
    else:
        file = host.folder / "toolchain.cmake"
        file.write_text('set(CMAKE_C_COMPILER "${CMAKE_CURRENT_LIST_DIR}/shims/cc")')
        settings = [f"build.defines.CMAKE_TOOLCHAIN_FILE={file}"]

    assert host.build(*settings) == 1
    host.build(*settings)
    assert host.outcome.statuses["build:compile"] == "skipped"
    host.install(2)
    assert host.build(*settings) == 2


def test_an_edited_toolchain_file_is_read_again(host):
    file = host.source / "cmake" / "mine.cmake"
    for answer in (3, 4):
        file.write_text(f"set(CMAKE_C_FLAGS_INIT -DANSWER={answer})")
        assert host.build("build.defines.CMAKE_TOOLCHAIN_FILE=mine.cmake") == answer


def test_headers_outside_the_checkout_count(host, monkeypatch):
    first, second = host.folder / "first", host.folder / "second one"
    for folder in (first, second):
        folder.mkdir()
    monkeypatch.setenv("CPATH", f"{first}:{second}")
    host.write_answer("ANSWER", before="#include <theirs.h>")
    (second / "theirs.h").write_text("#define ANSWER 5")
    assert host.build() == 5

    (second / "theirs.h").write_text("#define ANSWER 6")
    os.utime(second / "theirs.h", (1e9, 1e9))  # As a package manager leaves it.
    assert host.build() == 6

    (first / "theirs.h").write_text("#define ANSWER 7")
    assert host.build() == 7


@pytest.mark.slow
def test_a_library_outside_the_checkout_counts(host):
    host.write_answer("theirs()", before="int theirs(void);")
    library = host.folder / "their library.o"
    with (host.source / "cmake/CMakeLists.txt").open("a") as file:
        file.write(f'target_link_libraries(extension "{library}")\n')
    for answer in (8, 9):
        code = f"int theirs(void) {{ return {answer}; }}"
        subprocess.run(["cc", "-c", "-xc", "-", "-o", library], input=code, text=True, check=True)
        os.utime(library, (1e9, 1e9))
        assert host.build() == answer


def test_a_library_that_a_flag_names_counts_after_an_incremental_build(host):
    def install(answer):
        code = f"int theirs(void) {{ return {answer}; }}"
        argv = ["cc", "-c", "-xc", "-", "-o", host.folder / "libtheirs.a"]
        subprocess.run(argv, input=code, text=True, check=True)

    host.write_answer("theirs()", before="int theirs(void);")
    with (host.source / "cmake/CMakeLists.txt").open("a") as file:
        file.write(f"target_link_libraries(extension -L{host.folder} -ltheirs)\n")
    install(8)
    assert host.build() == 8
    (host.source / "onnxruntime/greeting.py").write_text("# Nothing is linked for this.")
    assert host.build() == 8
    assert "Linking C" not in host.outcome.log("build:compile")
    install(9)
    assert host.build() == 9


@pytest.mark.needs("git")
def test_a_file_that_git_ignores_counts(host):
    git(host.source, "init")
    (host.source / ".gitignore").write_text("local.h")
    host.write_answer("MINE", before="#include <local.h>")
    for answer in (3, 4):
        (host.source / "onnxruntime/local.h").write_text(f"#define MINE {answer}")
        assert host.build() == answer


def test_a_renamed_project_folder_builds(host, tmp_path):
    host.write_answer(10)
    host.build()
    moved = Desk(tmp_path / "elsewhere")
    shutil.rmtree(moved.folder)
    host.desk.folder.rename(moved.folder)
    moved.cache, host.desk = host.desk.cache, moved

    host.write_answer(11)
    assert host.build() == 11
    assert len(list(moved.workdir.glob("state/*/Release"))) == 1


def test_another_machine_takes_the_build_only_with_the_same_toolchain(host, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(host.shim))
    header = tmp_path / "theirs.h"
    header.write_text("#define MORE 10")
    host.write_answer("ANSWER + MORE", before=f'#include "{header}"')
    shared = f"cache.remote={tmp_path / 'team'}"
    assert host.build(shared, "cache.push=true") == 11

    def on_a_new_machine(name):
        host.desk = Desk(tmp_path / name / "home")
        host.source = shutil.copytree(host.source, tmp_path / name / "src" / "checkout")
        answer = host.build(shared, "build.jobs=1", "build.ccache_gib=1")
        return answer, host.outcome.statuses["build:compile"]

    assert on_a_new_machine("same") == (11, "skipped")
    assert not list(host.desk.workdir.glob("state/*/Release"))
    host.install(2)
    assert on_a_new_machine("compiler") == (12, "ran")
    host.install(1)
    header.write_text("#define MORE 20")
    assert on_a_new_machine("header") == (21, "ran")


def test_a_compiler_is_the_same_wherever_it_is_installed(tmp_path):
    text = 'echo "clang version 19"; echo "InstalledDir: $0"'
    here, there = (program(tmp_path / name / "clang", text) for name in ("here", "there"))
    assert identify([str(here)]) == identify([str(there)]) != ""
    assert identify([str(tmp_path / "none")]) == ""


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Identifies a compiler as a new run would, and says whether a program had to start."""
    started, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: started.append(a) or run(*a, **k))

    def ask(compiler):
        time.sleep(0.05)  # A file that was only just written is not remembered.
        started.clear()
        facts = Facts()
        facts.memo.folder = tmp_path / "answers"
        identity = facts.compiler(str(compiler))
        facts.memo.save()
        return identity, bool(started)

    return ask


with_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's loader")


@with_glibc
def test_a_compiler_is_asked_again_only_after_a_change(ask, monkeypatch):
    identity, _ = ask("cc")
    assert ask("cc") == (identity, False)
    monkeypatch.setenv("ANY_VARIABLE", "1")
    assert ask("cc") == (identity, True)


@with_glibc
def test_a_changed_library_of_a_linker_counts(ask, tmp_path):
    (folder := tmp_path / "bin").mkdir()

    def compile_to(name, text, *flags):
        argv = ["cc", "-o", folder / name, "-xc", "-", "-xnone", *flags]
        subprocess.run(argv, input=f"#include <stdio.h>\n{text}", text=True, check=True)

    compile_to("libv.so", 'void v(void) { puts("1"); }', "-shared", "-fPIC")
    compile_to("ld", "void v(void); int main(void) { v(); }", folder / "libv.so")
    identity, _ = ask(folder / "ld")
    assert ask(folder / "ld") == (identity, False)
    compile_to("libv.so", 'void v(void) { puts("2"); }', "-shared", "-fPIC")
    assert ask(folder / "ld")[0] != identity


@pytest.mark.parametrize("kind", ["script", "link to ccache", "copy of ccache"])
def test_a_wrapper_is_asked_every_time(ask, tmp_path, kind):
    wrapper = program(tmp_path / "bin" / "cc", 'exec cc "$@"')
    if kind != "script":
        wrapper.unlink()
        (os.symlink if "link" in kind else shutil.copy)(shutil.which("ccache"), wrapper)
    identity, _ = ask(wrapper)
    assert ask(wrapper) == (identity, True)
