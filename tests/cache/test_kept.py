"""A kept folder gives what an empty one would, with real make, CMake and Ninja."""

import os
import re
import subprocess

import pytest

from noxyard import CheckoutKind, join
from noxyard.core.files import shipped_dockerfile
from tests.project.test_docs import examples
from tests.support.desk import eventually
from tests.transfer.gitserver import git

pytestmark = pytest.mark.needs("posix", "cc", "make", "git")

RULES = """
app: a.o b.o
\tcc -o app a.o b.o $(LIBS)
%.o: $(SRC)/%.c
\tcc -c -MD $< -o $@
-include *.d
"""


def commit(folder, message):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", message)


class Project:
    """Two C files whose program prints the sum of their numbers."""

    def __init__(self, desk, folder):
        self.desk, self.source, self.libraries = desk, folder / "source", ""
        self.source.mkdir()
        (self.source / "Makefile").write_text(RULES)
        self.main(0)
        self.other(1)
        git(self.source, "init")
        commit(self.source, "Start")

    def main(self, number):
        body = f'int main(void) {{ printf("%d", b() + {number}); }}'
        (self.source / "a.c").write_text(f"#include <stdio.h>\nint b(void);\n{body}\n")

    def other(self, number, before="", *, old=False):
        (self.source / "b.c").write_text(f"{before}\nint b(void) {{ return {number}; }}\n")
        if old:
            os.utime(self.source / "b.c", (1e9, 1e9))

    def run(self, *options):
        def job(plan):
            source = plan.checkout(CheckoutKind("demo", "Demo", ("a.c",)))
            tree = plan.state("tree")
            first = plan.run("configure", "cp", (source / "Makefile").only(), tree)
            variables = (join("SRC=", source), f"LIBS={self.libraries}")
            built = plan.run("build", "make", *variables, cwd=tree, after=[first])
            plan.run("test", tree / "app", after=[built], watch=False)

        self.outcome = self.desk.run(job, "--source", self.source, *options)
        return self.outcome.log("test") if self.outcome.status == "passed" else "failed"

    @property
    def compiled(self):
        return re.findall(r"-o (\w)\.o", self.outcome.log("build"))


@pytest.fixture
def project(desk, tmp_path):
    return Project(desk, tmp_path)


def test_other_flags_start_a_make_tree_again(project):
    project.run()
    project.libraries = "-lno-such-library"
    assert project.run() == "failed"


def test_an_edit_and_a_checkout_compile_only_their_file(project):
    project.run()
    project.other(2)
    assert (project.run(), project.compiled) == ("2", ["b"])
    git(project.source, "checkout", "b.c")
    assert (project.run("--force"), project.compiled) == ("1", ["b"])


@pytest.mark.parametrize("options", [(), ("--force",)])
def test_an_older_file_is_compiled_and_keeps_its_time(project, options):
    project.run()
    project.other(2, old=True)
    assert project.run(*options) == "2"
    assert "b.c changed without a time newer" in "".join(project.outcome.record.notes)
    assert (project.source / "b.c").stat().st_mtime == 1e9


@pytest.mark.parametrize("declared", [True, False])
def test_a_deleted_source_is_not_left_in_the_program(desk, project, declared):
    rules = "app: $(wildcard $(SRC)/*.c)\n\tcc -o app $^\n"
    source = project.source if declared else desk.folder / "c"
    if not declared:
        project.source.rename(source)
    (source / "Makefile").write_text(rules)

    def job(plan):
        folder = source if declared else str(source)
        argv = ("make", "-f", source / "Makefile", join("SRC=", folder))
        plan.run("build", *argv, cwd=plan.state("tree"))

    assert desk.run(job).status == "passed"
    (source / "b.c").unlink()
    outcome = desk.run(job)
    assert outcome.status == "failed"
    assert "b.c is gone" in "".join(outcome.record.notes)


def test_what_a_failed_attempt_made_is_guarded(project, tmp_path):
    (header := tmp_path / "theirs.h").write_text("#define N 5")
    project.other("N", f'#include "{header}"\nint gone(void); int c(void) {{ return gone(); }}')
    assert project.run() == "failed"
    header.write_text("#define N 6")
    os.utime(header, (1e9, 1e9))
    with (project.source / "a.c").open("a") as file:
        file.write("int gone(void) { return 0; }")
    assert project.run() == "6"


def test_a_library_counts_after_a_run_that_did_not_open_it(project, tmp_path):
    def install(number):
        code = f"int theirs(void) {{ return {number}; }}"
        argv = ["cc", "-c", "-xc", "-", "-o", tmp_path / "libtheirs.a"]
        subprocess.run(argv, input=code, text=True, check=True)

    project.libraries = f"-L{tmp_path} -ltheirs"
    project.other("theirs()", "int theirs(void);")
    install(3)
    assert project.run() == "3"
    (project.source / "README").touch()
    project.run()
    assert "cc " not in project.outcome.log("build")
    install(4)
    assert project.run() == "4"


def copying_project(yard, makefile):
    yard.write("number", "1")
    yard.write("Makefile", makefile)
    yard.write(
        "noxfile.py",
        """
        import os
        import noxyard
        from noxyard import Unkeyed

        @noxyard.pipeline()
        def go(plan):
            "Make a copy."
            here, nox = plan.inputs.root, Unkeyed(f"NOX={os.getpid()}")
            argv = ("make", "-f", here / "Makefile", f"SRC={here}", nox)
            plan.run("build", *argv, cwd=plan.state("tree"))

        noxyard.register(go)
        """,
    )


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_stopped_build_goes_on_where_it_was_and_is_still_guarded(yard, name):
    stop = f"test -f stopped || (touch stopped; kill -{name} $(NOX); sleep 60)"
    copying_project(yard, f"all: copy\n\t@{stop}\ncopy: $(SRC)/number\n\tcp $< $@")
    assert "cancelled" in yard.fails("go").output
    assert "cp " not in yard.passes("go").output
    yard.write("number", "2")
    os.utime(yard.folder / "number", (1e9, 1e9))
    yard.nox("go")
    assert [each.read_text() for each in yard.workdir.glob("state/*/copy")] == ["2"]


def test_what_a_killed_run_made_is_guarded(yard):
    copying_project(yard, "copy: $(SRC)/number\n\tcp $< $@\n\ttest `cat $@` = 2 || kill -9 $(NOX)")
    yard.nox("go")
    [copy] = eventually(lambda: list(yard.workdir.glob("state/*/copy")))
    yard.write("number", "2")
    os.utime(yard.folder / "number", (1e9, 1e9))
    assert "was killed" in yard.passes("go").output
    assert copy.read_text() == "2"


def cmake_project(yard):
    yard.write("noxfile.py", examples()[1])
    yard.write(".gitignore", ".noxyard\n.nox\n__pycache__\n")
    rules = "project(demo C)\nenable_testing()\nadd_executable(app main.c)\nadd_test(runs app)"
    yard.write("CMakeLists.txt", f"cmake_minimum_required(VERSION 3.20)\n{rules}\n")
    yard.write("main.c", "int main(void) { return 0; }")
    git(yard.folder, "init")
    commit(yard.folder, "Start")


def break_with_an_old_time(yard):
    yard.write("main.c", "int main(void) { return 1; }")
    os.utime(yard.folder / "main.c", (1e9, 1e9))


@pytest.mark.needs("cmake", "ninja")
def test_the_example_that_compiles_finds_a_fault_and_its_commit(yard):
    cmake_project(yard)
    yard.passes("unit_tests")
    break_with_an_old_time(yard)
    yard.fails("unit_tests")
    commit(yard.folder, "Break it")
    yard.write("README", "")
    commit(yard.folder, "Describe it")
    ends = ("--set", "bisect.good=git:HEAD~2", "--set", "bisect.bad=git:HEAD")
    found = yard.passes("bisect", "unit_tests", "--source", yard.folder, *ends).output
    assert "(Break it) on." in found
    assert "starts again" not in found
    assert len(list(yard.workdir.glob("state/tree-*/build.ninja"))) == 2


@pytest.mark.slow
@pytest.mark.needs("cmake", "ninja", "docker", "network")
def test_the_example_that_compiles_has_another_tree_in_a_container(yard):
    cmake_project(yard)
    file = shipped_dockerfile("build-system")
    yard.write("noxyard.toml", f'[compile.image]\nname = ""\ndockerfile = "{file}"\n')
    for runner in ("host", "docker"):
        yard.passes("unit_tests", "--runner", runner)
    break_with_an_old_time(yard)
    assert "starts again" in yard.fails("unit_tests", "--runner", "docker").output
    assert yard.statuses("unit_tests")["test"] == "failed"
