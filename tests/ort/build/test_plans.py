import json
import subprocess
import sys
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.core import files
from noxyard.core.facts import DockerDaemon
from noxyard.core.files import GIB
from noxyard.core.gpus import Gpu
from noxyard.core.pipelines import pipeline
from noxyard.core.references import Secret
from noxyard.errors import NoxyardError
from noxyard.ort import releases
from noxyard.ort.builds import steps as build
from noxyard.ort.builds import toolchain
from noxyard.ort.builds.settings import Build, Recipe
from noxyard.pipelines.ort_build import build_wheel_cpu, build_wheel_cuda
from tests.ort.build.support import arguments_of, make_plan, standin


@pytest.fixture
def source(tmp_path):
    return standin(tmp_path / "source")


def value_after(arguments, flag):
    return arguments[arguments.index(flag) + 1]


def problems(plan):
    return [str(each) for each in plan.problems]


def tree_of(plan):
    return plan["build:compile"].cwd.root.path


def test_the_cuda_build_is_the_original_call(source):
    plan = make_plan(build_wheel_cuda, source)
    step, arguments = plan["build:compile"], arguments_of(plan)

    assert set(arguments) >= {
        *("--update", "--build", "--skip_submodule_sync", "--build_shared_lib", "--parallel"),
        *("--use_vcpkg", "--build_wheel", "--enable_onnx_tests", "--use_cuda"),
        *("--cuda_version=11.8", "--cuda_home=/usr/local/cuda-11.8"),
        *("--cudnn_home=/usr/local/cuda-11.8", "--enable_cuda_profiling"),
        *("--enable_pybind", "--build_java"),
    }
    assert value_after(arguments, "--cmake_generator") == "Ninja"
    assert value_after(arguments, "--config") == "Release"
    assert value_after(arguments, "--cmake_extra_defines") == "CMAKE_CUDA_ARCHITECTURES=75;86"
    assert step.env["ALLOW_RELEASED_ONNX_OPSET_ONLY"] == "0"
    assert set(step.pass_env) == {"NIGHTLY_BUILD", "BUILD_BUILDNUMBER"}
    assert not any(each.needs.gpu for each in plan.steps.values())
    assert "artifact:drop-ort-linux-gpu" in plan.steps
    assert not plan.problems


@pytest.mark.parametrize(
    ("version", "cuda", "gcc", "python"),
    [
        ("1.20.1", "11.8", "11", "3.10"),
        ("1.21.0", "11.8", "11", "3.10"),
        ("1.23.0", "12.8", "11", "3.10"),
        ("1.24.2", "12.8", "11", "3.11"),
        ("1.25.0", "12.8", "12", "3.11"),
        ("2.0.0", "13.0", "12", "3.11"),
    ],
)
def test_defaults_follow_the_release(source, version, cuda, gcc, python):
    (source / "VERSION_NUMBER").write_text(version)
    plan = make_plan(build_wheel_cuda, source)
    image = plan["build:image"].action.build_args

    assert f"--cuda_version={cuda}" in arguments_of(plan)
    assert image["BASE_IMAGE"].startswith(f"nvidia/cuda:{cuda}.")
    assert (image["GCC"], plan["build:tools"].action.python) == (gcc, python)
    assert ("--compile_no_warning_as_error" in arguments_of(plan)) == (gcc == "12")
    assert any("table of releases" in note for note in plan.notes) == (
        version in ("1.20.1", "2.0.0")
    )


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf1.25.0\r\n", " 1.25.0 \n\n".encode("utf-16")])
def test_the_version_is_read_however_it_was_saved(source, saved):
    (source / "VERSION_NUMBER").write_bytes(saved)
    assert "--cuda_version=12.8" in arguments_of(make_plan(build_wheel_cuda, source))


def test_a_version_that_is_none_is_refused(source):
    (source / "VERSION_NUMBER").write_text("<<<<<<< HEAD\n1.21.0\n")
    with pytest.raises(NoxyardError, match="no version"):
        make_plan(build_wheel_cpu, source)


def test_a_plan_with_no_clone_says_what_it_assumed():
    assert "assumes 1.21.0" in make_plan(build_wheel_cuda, None).notes[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--use_cudaa", "no flag --use_cudaa. Did you mean --use_cuda?"),
        ("--enable_cuda_prof", "Did you mean --enable_cuda_profiling?"),
        ("--cuda_hom=/opt", "no flag --cuda_hom. Did you mean --cuda_home?"),
    ],
)
def test_a_flag_that_the_checkout_lacks_fails_preflight(source, arguments, expected):
    [problem] = problems(make_plan(build_wheel_cpu, source, f"build.args={arguments}"))
    assert expected in problem


def test_our_own_flags_are_checked_and_later_layouts_are_read(source):
    script = source / releases.BUILD_PY
    script.write_text(script.read_text().replace('"--use_vcpkg",', ""))
    [problem] = problems(make_plan(build_wheel_cpu, source))
    assert "build.deps=fetch" in problem

    script.with_name("build_args.py").write_text("group.add_argument(\n    '--use_vcpkg')")
    assert not make_plan(build_wheel_cpu, source).problems


@pytest.mark.parametrize(
    ("cpus", "gib", "jobs", "threads"),
    [(8, 64, 8, 2), (8, 32, 8, 1), (64, 16, 4, 1), (4, 2, 1, 1), (2, 512, 2, 2)],
)
def test_jobs_and_threads_fit_the_memory(source, cpus, gib, jobs, threads):
    arguments = arguments_of(make_plan(build_wheel_cuda, source, cpus=cpus, memory=gib * GIB))
    assert value_after(arguments, "--parallel") == str(jobs)
    assert value_after(arguments, "--nvcc_threads") == str(threads)


@given(st.integers(1, 512), st.integers(4, 2048), st.integers(1, 8))
def test_nvcc_never_gets_more_memory_than_there_is(cpus, gib, architectures):
    jobs = toolchain.jobs_for(cpus, gib * GIB, 1)
    threads = toolchain.nvcc_threads_for(jobs, gib * GIB, architectures)
    assert 1 <= jobs <= cpus
    assert jobs * threads * toolchain.MEMORY_PER_NVCC_THREAD <= gib * GIB


def test_a_container_is_sized_by_its_engine_and_its_limit(source):
    engine = DockerDaemon("28", "linux", "x86_64", 6, 8 * GIB, False, False, False, "id")

    def jobs(*settings, **more):
        plan = make_plan(build_wheel_cpu, source, *settings, docker=engine, **more)
        return value_after(arguments_of(plan), "--parallel")

    assert (jobs(), jobs("docker.memory_gib=4"), jobs(runner="host")) == ("4", "2", "8")


@pytest.mark.parametrize("typed", ["80;90", "80,90", "8.0 9.0", '["sm_80", "SM_90"]', "80,native"])
def test_architectures_as_people_type_them(source, typed):
    gpus = (Gpu("H100", 80 * GIB, "550", "9.0"),) * 2
    plan = make_plan(build_wheel_cuda, source, f"build.architectures={typed}", gpus=gpus)
    assert "CMAKE_CUDA_ARCHITECTURES=80;90" in arguments_of(plan)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("build.architectures=native", "names no GPU"),
        ("build.cuda=12.1", "no base image for CUDA 12.1"),
        ("build.checkout_dockerfile=true", "has no tools/ci_build/github/linux/docker/Dockerfile"),
        ("build.mounts./data/onnx=/no/such/folder", "does not exist"),
    ],
)
def test_what_cannot_be_built_fails_preflight(source, setting, expected):
    [problem] = problems(make_plan(build_wheel_cuda, source, setting))
    assert expected in problem


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("build.jobs=0", "more than 0"),
        ("build.python=311", "3.12"),
        ("build.python=/bin/snake", "which Python version"),
        ("build.architectures=ampere", "75,86"),
        ("build.defines.-DX=1", "no -D"),
        ("build.args=--config=Debug", "build.config"),
        ("build.args=-DX=1", "build.defines"),
        ("build.ccache_remote=cache.example.com", "redis://"),
        ("build.ccache_remote=redis://me:hunter2@cache", "CCACHE_REMOTE_STORAGE"),
    ],
)
def test_bad_settings_name_the_remedy(source, setting, expected):
    with pytest.raises(NoxyardError) as caught:
        make_plan(build_wheel_cuda, source, setting)
    assert expected in str(caught.value)
    assert "hunter2" not in str(caught.value)


@given(
    st.sampled_from(["python", "cuda", "gcc", "ccache_remote", "architectures", "args"]), st.text()
)
def test_any_text_gives_a_plan_or_a_clear_error(name, text):
    try:
        plan = make_plan(build_wheel_cuda, None, f"build.{name}={text}")
    except NoxyardError as error:
        assert error.remedy  # noqa: PT017
    else:
        assert "--build" in arguments_of(plan)


@pytest.mark.parametrize(
    ("python", "version"),
    [
        ("3.13t", "3.13t"),
        ("/opt/python/cp310-cp310/bin/python3", "3.10"),
        ("/opt/python/cp313-cp313t/bin/python", "3.13t"),
        ("/opt/3.9/envs/x/bin/python3.12", "3.12"),
        ("C:\\Python311\\python.exe", "3.11"),
    ],
)
def test_the_wheels_python_is_known_before_it_is_built(source, python, version):
    plan = make_plan(build_wheel_cpu, source, f"build.python={python}")
    assert plan["artifact:drop-ort-linux-cpu"].action.about["python"] == version


@pytest.mark.parametrize(("here", "chosen"), [("3.12", "3.12"), ("3.15", "3.10")])
def test_the_host_builds_for_its_own_python_where_the_release_allows(source, here, chosen):
    plan = make_plan(build_wheel_cpu, source, runner="host", python=here)
    assert plan["build:tools"].action.python == chosen


def test_each_configuration_has_a_tree_of_its_own(source, tmp_path):
    def tree(*settings, source=source, **more):
        return tree_of(make_plan(build_wheel_cuda, source, *settings, **more))

    different = [
        tree(),
        tree(runner="host"),
        tree(source=standin(tmp_path / "worktree")),
        *map(tree, ["build.config=Debug", "build.cuda=12.8", "build.python=3.12"]),
        *map(tree, ["build.architectures=90", "build.defines.X=1", "build.args=--enable_lto"]),
        *map(tree, ["build.deps=fetch", "build.image=mine", "build.gcc=10"]),
    ]
    assert len(set(different)) == len(different)
    for harmless in ("build.jobs=3", "build.ccache_remote=redis://cache", "build.pack_tree=true"):
        assert tree(harmless) == tree()


def test_gradle_gets_the_proxy_and_never_its_password(source, monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "GRADLE_OPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2@proxy.test:3128/")
    monkeypatch.setenv("NO_PROXY", "localhost, .corp.test,10.0.0.0/8")
    plan = make_plan(build_wheel_cuda, source)

    assert plan["build:compile"].env["GRADLE_OPTS"].value == (
        "-Dhttps.proxyHost=proxy.test -Dhttps.proxyPort=3128 "
        '"-Dhttp.nonProxyHosts=localhost|*.localhost|corp.test|*.corp.test"'
    )
    assert any("login" in note for note in plan.notes)
    monkeypatch.setenv("GRADLE_OPTS", "-Dhttps.proxyPassword=hunter2")
    assert "hunter2" not in repr(make_plan(build_wheel_cuda, source)["build:compile"])


@pytest.mark.needs("ort-source", "cmake")
def test_the_real_checkout_takes_eigen_from_where_its_hash_still_fits(ort_source, tmp_path):
    plan = make_plan(build_wheel_cpu, ort_source, "build.deps=fetch")
    assert any(each.endswith("/fetched_deps.cmake") for each in arguments_of(plan))
    # The checkout's own reader of deps.txt, up to where it would start to download.
    reader = (ort_source / "cmake/external/onnxruntime_external_deps.cmake").read_text()
    reader = reader[reader.index("file(STRINGS") : reader.index("endforeach()")]
    (tmp_path / "deps.txt").write_bytes((ort_source / "cmake/deps.txt").read_bytes())
    (tmp_path / "read.cmake").write_text(
        "cmake_minimum_required(VERSION 3.20)\n"
        f'include("{files.shipped_folder("scripts").as_posix()}'
        f'/build/fetched_deps.cmake")\n{reader}endforeach()\n'
        'message("${DEP_URL_eigen} ${DEP_SHA1_eigen}")'
    )

    said = subprocess.run(
        ["cmake", "-P", "read.cmake"], cwd=tmp_path, capture_output=True, text=True
    )

    url, digest = said.stderr.split()
    assert url.startswith("https://github.com/eigen-mirror/eigen/archive/1d8b82b0")
    assert digest.startswith("05b19b49")


def test_system_libraries_need_no_network(source):
    plan = make_plan(build_wheel_cpu, source, "build.deps=system")
    assert plan["build:compile"].needs.network == "none"
    assert not any(step.needs.online for step in plan.steps.values())


def test_a_remote_cache_with_a_password_stays_a_secret(source, monkeypatch):
    monkeypatch.setenv("CCACHE_REMOTE_STORAGE", "redis://me:hunter2@cache")
    step = make_plan(build_wheel_cpu, source, "build.deps=system")["build:compile"]
    assert isinstance(step.env["CCACHE_REMOTE_STORAGE"], Secret)
    assert "hunter2" not in repr(step)
    assert step.needs.network != "none"


@pytest.mark.parametrize(
    ("stores", "refused"),
    [
        ("http://me:hunter2@cache.invalid/c", True),
        ("file:/c http://cache.invalid/c|bearer-token=hunter2", True),
        ("http://cache.invalid/c read-only bearer-token=hunter2", True),
        ("http://cache.invalid/c http://me:hunter2@localhost:8080/c", False),
    ],
)
def test_a_remote_caches_login_stays_off_plain_http(source, monkeypatch, stores, refused):
    monkeypatch.setenv("CCACHE_REMOTE_STORAGE", stores)
    said = str(make_plan(build_wheel_cpu, source, "build.deps=system").problems)
    assert ("plain HTTP" in said, "hunter2" in said) == (refused, False)


def test_a_release_build_is_clean_and_takes_nothing_from_a_remote_cache(source):
    @pipeline(Build(), runner="docker")
    def leg(plan, cfg):
        build.add_build(plan, Recipe(clean=True, remote_cache=False), cfg)

    plan = make_plan(leg, source, "build.ccache_remote=redis://cache")
    assert not plan["build:prepare"].remember
    assert not plan["build:compile"].remember
    assert "redis://" not in repr(plan["build:compile"])
    for shortcut in ("fast_linker.cmake", "stored_wheel.cfg"):
        assert shortcut not in repr(plan["build:compile"])
        assert shortcut in repr(make_plan(build_wheel_cpu, source)["build:compile"])


def test_a_session_that_tests_the_wheel_shares_the_build_sessions_step(source):
    @pipeline(runner="docker")
    def tester(plan):
        build.build_wheel(plan, cuda=True)

    ours, theirs = make_plan(build_wheel_cuda, source), make_plan(tester, source)
    assert arguments_of(ours) == arguments_of(theirs)
    assert tree_of(ours) == tree_of(theirs)
    assert "--wheel" in theirs["build:compile"].announce


@pytest.mark.needs("ort-source")
def test_the_checkouts_dockerfile_gets_the_original_arguments(ort_source):
    plan = make_plan(build_wheel_cuda, ort_source, "build.checkout_dockerfile=true")
    action = plan["build:image"].action
    dockerfile = ort_source.joinpath(*action.dockerfile.parts).read_text()

    assert not plan.problems
    assert action.build_args["BUILD_UID"] == "1000"
    assert action.build_args.keys() == {"BASEIMAGE", "TRT_VERSION", "BUILD_UID"}
    assert all(f"ARG {name}" in dockerfile for name in action.build_args)


ORACLE = """
import argparse, json, sys
sys.path.insert(0, sys.argv[1])
import build

declared = set()
add = argparse._ActionsContainer.add_argument
def recording(self, *names, **options):
    declared.update(name for name in names if name.startswith("--"))
    return add(self, *names, **options)
argparse._ActionsContainer.add_argument = recording
argparse.ArgumentParser._get_option_tuples = lambda *_: []  # No abbreviations.

for arguments in json.load(sys.stdin):
    sys.argv[1:] = arguments
    build.parse_arguments()
print(json.dumps(sorted(declared - {"--help"})))
"""


@pytest.mark.needs("ort-source", "posix")
def test_the_real_parser_accepts_every_command_line(ort_source):
    plans = [
        make_plan(session, ort_source, f"build.deps={deps}", *more, runner=runner, uid=uid)
        for session, deps, (runner, uid), more in product(
            (build_wheel_cpu, build_wheel_cuda),
            ("vcpkg", "fetch", "system"),
            (("docker", 1000), ("host", 0)),
            (
                (),
                ("build.config=Debug", "build.java=true", "build.ccache=false"),
                ("build.config=MinSizeRel", "build.jobs=3", "build.nvcc_threads=2"),
                ("build.config=RelWithDebInfo", "build.cuda=12.8", "build.java=false"),
                ("build.defines.A=b c", "build.args=--enable_lto,--cmake_extra_defines,C=d"),
            ),
        )
    ]
    parsed = subprocess.run(
        [sys.executable, "-B", "-c", ORACLE, ort_source / "tools/ci_build"],
        input=json.dumps([arguments_of(plan) for plan in plans]),
        capture_output=True,
        text=True,
    )

    assert parsed.returncode == 0, parsed.stderr[-2000:]
    assert [problem for plan in plans for problem in problems(plan)] == []
    declared, read = set(json.loads(parsed.stdout)), releases.known_flags(plans[0].checkouts[0])
    assert declared <= read
