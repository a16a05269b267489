"""The `ort_tests` session: its plans, its two scripts, and runs with the real GoogleTest."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from xml.etree import ElementTree

import pytest

from noxyard.core import files
from noxyard.core.pipelines import pipeline
from noxyard.errors import NoxyardError
from noxyard.ml import gtest
from noxyard.ort import suites
from noxyard.ort.builds.steps import build_wheel
from noxyard.pipelines.ort_build import build_wheel_cpu, ort_build
from noxyard.pipelines.ort_tests import ort_tests
from tests.ort.build.support import arguments_of, make_plan, set_answer, standin, text_of
from tests.ort.planning import plan_of
from tests.support.yard import write_files


@pytest.fixture
def source(tmp_path):
    return standin(tmp_path / "my source")


def suites_of(plan):
    words = map(text_of, plan["tests"].action.argv)
    return dict(
        word.split("=", 2)[1:] for word in words if word.startswith(("--program=", "--python="))
    )


@pytest.mark.needs("ort-source")
def test_the_real_checkouts_usual_suites_run_in_the_wheels_own_tree(ort_source):
    plan, wheel = make_plan(ort_tests, ort_source), make_plan(build_wheel_cpu, ort_source)

    assert not plan.problems
    assert plan["build:compile"] == wheel["build:compile"]
    assert [name.removeprefix("onnxruntime_") for name in suites_of(plan)] == [
        *("test_all", "mlas_test", "shared_lib_test", "global_thread_pools_test"),
        *("customopregistration_test", "test_python.py", "test_python_sparse_matmul.py"),
        "test_python_mlops.py",
    ]


def test_one_program_is_built_alone_in_that_same_tree(source):
    plan = make_plan(ort_tests, source, "ort_tests.suites=onnxruntime_test_all")

    assert "--target onnxruntime_test_all" in " ".join(arguments_of(plan))
    assert "--build_wheel" not in arguments_of(plan)
    assert plan["build:compile"].cwd == make_plan(build_wheel_cpu, source)["build:compile"].cwd


@pytest.mark.parametrize(
    ("typed", "cases"),
    [
        ("A.*:B.b-*Slow*", "A.*:B.b-*Slow*"),
        ("MatMul", "*MatMul*"),
        ("-Slow", "*-*Slow*"),
        ("Conv, TestA::test_b", "*Conv*:TestA.test_b"),
    ],
)
def test_filters_as_people_type_them(source, typed, cases):
    plan = make_plan(ort_tests, source, f"ort_tests.filter={typed}")
    assert set(suites_of(plan).values()) == {cases}
    assert any(cases in note for note in plan.notes)


def test_the_users_gtest_filter_is_said_and_is_in_the_key(source, monkeypatch):
    monkeypatch.setenv("GTEST_FILTER", "A.b")
    assert set(suites_of(make_plan(ort_tests, source)).values()) == {"A.b"}


def test_a_wrong_name_fails_preflight(source):
    [problem] = make_plan(ort_tests, source, "ort_tests.suites=onnxruntime_tests_all").problems
    assert "Did you mean onnxruntime_test_all?" in str(problem)
    with pytest.raises(NoxyardError, match=r"ort_tests\.filter"):
        make_plan(ort_tests, source, "ort_tests.args=--gtest_filter=A")


def test_a_given_wheel_gets_the_python_tests_and_no_build(source, tmp_path):
    given = {"wheel": "pypi:onnxruntime==1.21.0", "source": source, "runner": "host"}
    plan = plan_of(ort_tests, tmp_path, **given)

    assert "build:compile" not in plan.steps
    assert "-*.test_register_custom_ops" in suites_of(plan)["onnxruntime_test_python.py"]
    assert any("C++ tests are left out" in note for note in plan.notes)
    assert plan_of(ort_tests, tmp_path, "ort_tests.suites=onnxruntime_test_all", **given).problems


def test_a_desks_filter_does_not_narrow_a_releases_tests(source):
    @pipeline(runner="docker")
    def leg(plan):
        built = build_wheel(plan, cuda=False)
        suites.python_tests(built, built.wheel, built.python)

    plan = make_plan(leg, source, "ort_tests.filter=A", "ort_tests.suites=onnxruntime_test_all")
    assert suites_of(plan) == {"onnxruntime_test_python.py": "*"}


PYTHON_TESTS = {
    "some/test_kinds.py": """
        import unittest
        import pytest
        from beside import VALUE

        class TestA(unittest.TestCase):
            def test_passes(self):
                print("no line end", end="")
                assert open("testdata/a.txt").read() == VALUE
            def test_fails_in_a_subtest(self):
                with self.subTest():
                    self.assertEqual(1, 2)
            @unittest.skip("no GPU")
            def test_skips(self): ...
            def test_slow(self): ...

        @pytest.mark.parametrize("text", ["a, b"])
        def test_plain(text): ...
    """,
    "some/beside.py": "VALUE = 'data'",
    "some/test_broken.py": "import no_such_module",
    "crash.py": """
        import os
        def test_crashes():
            os._exit(3)
    """,
}


def test_python_cases_of_every_kind_and_a_missing_program_are_reported(tmp_path):
    write_files(tmp_path / "onnxruntime/test/python", PYTHON_TESTS)
    write_files(tmp_path, {"onnxruntime/test/testdata/a.txt": "data", "tree/testdata/old": ""})
    argv = [sys.executable, files.shipped_folder("scripts") / "ort_tests/run_suites.py"]
    argv += [
        "--source",
        tmp_path,
        "--program=gone=*",
        "--python=some=*-*slow",
        "--python=crash.py=*",
    ]
    with (tmp_path / "log").open("wb") as log:
        subprocess.run(argv, cwd=tmp_path / "tree", stdout=log, stderr=log, check=True)

    verdict = gtest.judge_suites(tmp_path / "log")

    cases = {case.name: case for case in verdict.cases}
    assert {name: case.status for name, case in cases.items()} == {
        "gone": "failed",
        "some::test_broken": "failed",
        "some::TestA.test_passes": "passed",
        "some::TestA.test_fails_in_a_subtest": "failed",
        "some::TestA.test_skips": "skipped",
        "some::test_kinds.test_plain[a, b]": "passed",
        "crash.py::crash.test_crashes": "failed",
        "crash.py": "failed",
    }
    assert cases["some::TestA.test_fails_in_a_subtest"].detail.startswith("AssertionError: 1 != 2")
    assert "no GPU" in cases["some::TestA.test_skips"].detail
    assert not verdict.passed
    assert not (tmp_path / "tree/testdata/old").exists()


def runner_for(desk, source):
    def run(*settings):
        chosen = [word for each in ("build.deps=system", *settings) for word in ("--set", each)]
        outcome = desk.run(ort_tests, "--source", source, "--runner", "host", *chosen)
        verdict = outcome["tests"].verdict
        outcome.cases = verdict and {
            case.name.rpartition(".")[2]: case.status for case in verdict.cases
        }
        return outcome

    return run


@pytest.mark.slow
@pytest.mark.needs("posix", "c++", "cmake", "ninja", "network")
def test_an_edit_turns_a_case_red_and_only_that_case_runs_again(desk, source):
    run = runner_for(desk, source)
    first = run()
    assert (first.status, len(first.cases)) == ("passed", 5)
    assert run().statuses["tests"] == "skipped"

    set_answer(source, 41)
    (source / "onnxruntime/greeting.py").write_text("GREETING = 1\n")
    red = run()
    assert red.status == "failed"
    junit = ElementTree.parse(desk.workdir / "runs" / red.record.id / "junit.xml")
    assert {case.get("name") for case in junit.iterfind(".//testcase[failure]")} >= {
        "onnxruntime_test_all::Answer.FitsTheData",
        "onnxruntime_test_python.py::TestGreeting.test_is_text",
    }

    (source / "onnxruntime/test/testdata/answer.txt").write_text("41")
    assert run("ort_tests.failed=true").cases == {"FitsTheData": "passed", "test_is_text": "failed"}

    only = "ort_tests.suites=onnxruntime_test_all"
    nothing = run(only, "ort_tests.filter=NoSuchCase")
    assert nothing.status == "failed"
    assert "No case ran" in nothing["tests"].verdict.summary

    set_answer(source, 0)
    assert "SIGABRT" in run(only, "ort_tests.filter=Is")["tests"].verdict.cases[-1].detail
    set_answer(source, 41)
    assert (
        len(run("ort_tests.failed=true").cases) == 3
    )  # Also those that the crash kept from running.


def test_a_build_with_no_wheel_is_tested_in_the_tree_of_ort_build(source):
    minimal = ("build.wheel=false", "build.args=--minimal_build")
    plan = make_plan(ort_tests, source, *minimal)

    assert plan["build:compile"] == make_plan(ort_build, source, *minimal)["build:compile"]
    assert list(suites_of(plan)) == ["onnxruntime_test_all"]
    named = make_plan(ort_tests, source, *minimal, "ort_tests.suites=onnxruntime_test_python.py")
    assert "wheel = false" in str(named.problems[0])


def test_a_build_with_cuda_flags_needs_a_gpu(source):
    assert make_plan(ort_tests, source, "build.args=--use_cuda")["tests"].needs.gpu


def judged(folder, *arguments, env=None):
    script = files.shipped_folder("scripts") / "ort_tests/run_suites.py"
    with (folder / "log").open("wb") as log:
        argv = [sys.executable, script, "--source", folder, *arguments]
        subprocess.run(argv, cwd=folder, stdout=log, stderr=log, check=True, env=env)
    return gtest.judge_suites(folder / "log")


def test_only_a_program_that_the_configuration_lacks_may_be_missing(tmp_path):
    write_files(tmp_path, {"CMakeFiles/TargetDirectories.txt": "/b/CMakeFiles/lost.dir"})
    verdict = judged(tmp_path, "--if-configured", "--program=lost=A", "--program=other=A")
    assert [(case.name, case.status) for case in verdict.cases] == [
        ("lost", "failed"),
        ("other::other", "skipped"),
    ]


def test_cases_that_a_script_makes_when_it_starts(tmp_path):
    script = """
        import unittest
        if __name__ == "__main__":
            A = type("A", (unittest.TestCase,), {"test_bad": lambda _: 1 / 0})
            A.test_ok = A.test_slow = lambda _: None
            B = type("B", (A,), {"setUpClass": lambda: 1 / 0})
            unittest.main()
    """
    write_files(tmp_path, {"onnxruntime/test/python/s.py": script})
    verdict = judged(tmp_path, "--python=s.py=*-*slow")
    assert {case.name: case.status for case in verdict.cases} == {
        "s.py::A.test_bad": "failed",
        "s.py::A.test_ok": "passed",
        "s.py::setUpOrTearDown": "failed",
    }
    assert verdict.cases[0].detail.startswith("ZeroDivisionError")


# ThreadSanitizer can miss two writes at the same instant. A relaxed flag puts one after the
# other, and is no synchronisation, so the race stays.
RACE = """pthread_t t; pthread_create(&t, 0, add, 0);
while (!__atomic_load_n(&added, __ATOMIC_RELAXED)) {}
n++; pthread_join(t, 0);"""


@pytest.mark.needs("posix", "c++")
@pytest.mark.parametrize(
    ("sanitizer", "fault", "headline"),
    [
        ("address", "p = malloc(1); free(p); n = *p;", "AddressSanitizer: heap-use-after-free"),
        ("leak", "for (n = 0; n < 9; n++) p = malloc(8);", "LeakSanitizer: "),
        ("undefined", "n = 2147483647; n++;", "UndefinedBehaviorSanitizer: p.c:"),
        ("thread", RACE, "ThreadSanitizer: data race"),
    ],
    ids=["address", "leak", "undefined", "thread"],
)
def test_a_sanitizers_report_fails_a_program_that_exits_0(tmp_path, sanitizer, fault, headline):
    (tmp_path / "p.c").write_text(
        "#include <pthread.h>\n#include <stdlib.h>\nint n, added; char *p;\n"
        "void *add(void *x) { n++; __atomic_store_n(&added, 1, __ATOMIC_RELAXED); return x; }\n"
        f"int main() {{ {fault} }}"
    )
    subprocess.run(["gcc", f"-fsanitize={sanitizer}", "p.c", "-o", "p"], cwd=tmp_path, check=True)
    quiet = {f"{each}SAN_OPTIONS": "exitcode=0:log_path=hidden" for each in ("A", "L", "UB", "T")}

    verdict = judged(tmp_path, "--program=p=*", env=os.environ | quiet)

    log = (tmp_path / "log").read_text()
    if "unexpected memory mapping" in log:
        pytest.skip("This kernel's address randomisation is too wide for ThreadSanitizer.")
    assert "[ EXIT     ] 0" in log
    assert verdict.summary.startswith(headline)
    assert (verdict.passed, [case.status for case in verdict.cases]) == (False, ["failed"])


@pytest.mark.parametrize(
    ("member", "problem"),
    [("Release/../../out", "Cannot unpack"), ("Debug/a", "--build"), ("Release/a", "no build")],
)
def test_a_wrong_packed_tree_is_refused(desk, source, tmp_path, member, problem):
    with tarfile.open(tmp_path / "t.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo(member), io.BytesIO())
    outcome = runner_for(desk, source)(f"ort_tests.tree={tmp_path / 't.tgz'}")
    assert problem in outcome["unpack"].error + "".join(outcome["unpack"].hints)
    assert not list(desk.workdir.rglob("out"))


@pytest.mark.slow
@pytest.mark.needs("posix", "c++", "cmake", "ninja", "network")
def test_all_suites_of_a_packed_tree_run_where_its_build_is_gone(desk, source, tmp_path):
    (source / "onnxruntime/__init__.py").touch()
    build = ("build.deps=system", "build.defines.onnxruntime_BUILD_UNIT_TESTS=ON")
    packs = (
        *build,
        "build.pack_tree=true",
        "build.defines.CMAKE_EXE_LINKER_FLAGS=-fsanitize=address",
    )
    chosen = [word for each in packs for word in ("--set", each)]
    assert desk.run(ort_build, "--source", source, "--runner", "host", *chosen).status == "passed"
    copy = shutil.copytree(desk.workdir / "artifacts", tmp_path / "copy")
    shutil.rmtree(desk.workdir / "state")
    run, everything = runner_for(desk, source), "ort_tests.suites=all"

    # These settings do not name the sanitizer, so LeakSanitizer first meets the file watcher.
    whole = run(f"ort_tests.tree={copy / 'build-tree'}", everything)
    assert whole.status == "passed", whole["tests"].problem
    assert len(whole["tests"].verdict.cases) == 6
    assert {"has_data::has_data", "IsPositive", "test_is_text"} <= whole.cases.keys()
    assert "build:compile" not in whole.statuses

    zipped = f"ort_tests.tree={shutil.make_archive(str(copy), 'zip', copy)}"
    (source / "onnxruntime/test/testdata/answer.txt").write_text("1")
    assert run(zipped, everything).status == "failed"
    assert run(zipped, "ort_tests.failed=true").cases == {"FitsTheData": "failed"}
