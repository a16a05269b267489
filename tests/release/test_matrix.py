import ast
import contextlib
import dataclasses
import shlex
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.errors import NoxyardError
from noxyard.ort.release.matrix import Matrix, build_number, dev_number
from noxyard.ort.release.settings import Package, Release

TOGGLES = [each.name for each in dataclasses.fields(Package) if each.name.startswith("enable_")]


def machine(system="linux", arch="x86_64", docker=None, **variables):
    now = datetime(2025, 3, 6, 23, 59, tzinfo=timezone.utc)
    known = {"system": system, "machine": arch, "docker": docker, "now": now}
    return SimpleNamespace(variable=lambda name: variables.get(name, ""), **known)


def ids(facts=None, **settings):
    return [leg.id for leg in Matrix.of(Package(**settings), facts or machine()).legs]


def test_the_default_is_the_38_wheels_published_for_1_21():
    legs = ids()
    assert len(legs) == len(set(legs)) == 38
    assert [leg for leg in legs if leg.endswith("t")] == [
        f"linux_{kind}_cp313t" for kind in ("cpu", "arm", "gpu")
    ]
    assert "windows_arm64_qnn_cp310" not in legs


@pytest.mark.parametrize("toggle", TOGGLES)
def test_each_toggle_is_independent(toggle):
    alone = ids(**{each: each == toggle for each in TOGGLES})
    name = toggle.removeprefix("enable_")
    targets = {"windows_cuda", "windows_dml"} if name == "windows_gpu" else {name}
    assert {leg.rpartition("_")[0] for leg in alone} == targets
    assert sorted(alone + ids(**{toggle: False})) == sorted(ids())


def test_legs_are_picked_by_id_target_or_pattern():
    picked = ids(python=("3.11", "3.12"), legs=("Linux-CPU-cp312", "mac_cpu", "*qnn_cp311"))
    assert picked == [
        "linux_cpu_cp312",
        "mac_cpu_cp311",
        "mac_cpu_cp312",
        "windows_arm64_qnn_cp311",
        "windows_x64_qnn_cp311",
    ]


@pytest.mark.parametrize(
    ("facts", "targets"),
    [
        (machine(), "linux_cpu linux_gpu"),
        (machine(arch="aarch64"), "linux_arm"),
        (machine("windows"), "windows_cpu windows_cuda windows_dml windows_x64_qnn"),
        (machine("windows", "aarch64"), "windows_arm64_qnn"),
        (machine("macos"), "mac_cpu"),
        (
            machine("macos", "aarch64", SimpleNamespace(system="linux", machine="aarch64")),
            "linux_arm mac_cpu",
        ),
    ],
)
def test_this_machine_only(facts, targets):
    matrix = Matrix.of(Package(python=("3.11",), this_machine_only=True), facts)
    assert [leg.target.name for leg in matrix.legs] == targets.split()
    left_out = 9 - len(matrix.legs)
    assert matrix.left_out == (
        f"package.this_machine_only leaves out {left_out} of the enabled legs.",
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"legs": ("linux_cpu_311",)}, "Did you mean linux_cpu_cp311"),
        ({"legs": ("mac_cpu",), "enable_mac_cpu": False}, "package.enable_mac_cpu=true"),
        ({"legs": ("mac_cpu",), "this_machine_only": True}, "no leg"),
        (dict.fromkeys(TOGGLES, False), "no leg"),
        ({"legs": ("windows_arm64_cpu_cp311",)}, "1.21.0 has no windows_arm64_cpu wheels"),
        ({"without_flags": ("--enable_lt",)}, "Did you mean --enable_lto"),
        ({"python": ("3.1",)}, "package.python cannot be '3.1'"),
        ({"manylinux": "2.28"}, "2_28"),
        ({"build_py_parameters": "--a 'b"}, "not closed"),
    ],
)
def test_mistakes_are_named(settings, words):
    with pytest.raises(NoxyardError, match=words):
        ids(**settings)


def test_parameters_keep_quoted_words_and_windows_paths():
    text = "--use_azure  --cmake_extra_defines \"A=b c\" 'D=e;f' G=#1\r\n--path C:\\sdk\\new"
    words = ["--use_azure", "--cmake_extra_defines", "A=b c", "D=e;f", "G=#1", "--path"]
    assert Package(build_py_parameters=text).build_py_words() == [*words, r"C:\sdk\new"]


@given(st.lists(st.text(min_size=1), max_size=4), st.text())
def test_parameters_read_back_or_are_refused(words, text):
    words = ["--flag", *words]
    assert Package(build_py_parameters=shlex.join(words)).build_py_words() == words
    with contextlib.suppress(NoxyardError):
        Package(build_py_parameters=text)


def test_where_a_nightlys_number_comes_from():
    azure = machine(NIGHTLY_BUILD="1", BUILD_BUILDNUMBER="20250101.2")
    assert build_number(Package(build_number="20250202"), machine(NIGHTLY_BUILD="0")) == ""
    assert build_number(Package(nightly=True), machine()) == "20250306"
    assert build_number(Package(), azure) == "20250101.2"
    assert build_number(Package(build_number="20250202"), azure) == "20250202"


@pytest.mark.parametrize("number", ["20250306.1000", "20251301", "main-7", "7", "20250306."])
def test_what_cannot_number_a_nightly(number):
    with pytest.raises(NoxyardError, match="YYYYMMDD"):
        dev_number(number)


@pytest.mark.needs("ort-source")
@pytest.mark.parametrize("number", ["20250306", "20250306.7", "20250306.12", "20250306999"])
def test_nightly_versions_are_those_of_the_real_setup_py(ort_source, number):
    [rule] = [
        node
        for node in ast.parse((ort_source / "setup.py").read_bytes()).body
        if isinstance(node, ast.If) and "BUILD_BUILDNUMBER" in ast.unparse(node)
    ]
    names = {
        "environ": {"BUILD_BUILDNUMBER": number},
        "datetime": SimpleNamespace(datetime=datetime),
        "nightly_build": True,
        "enable_training": False,
        "version_number": "1.21.0",
    }
    exec(ast.unparse(rule), names)
    assert names["version_number"] == f"1.21.0.dev{dev_number(number)}"


@pytest.mark.parametrize(
    ("upload", "simple"),
    [
        ("https://upload.pypi.org/legacy/", "https://pypi.org/simple/"),
        ("https://test.pypi.org/legacy", "https://test.pypi.org/simple/"),
        ("https://a.example/feed@Local/pypi/upload/", "https://a.example/feed@Local/pypi/simple/"),
        ("http://localhost:8080", "http://localhost:8080/simple/"),
    ],
)
def test_the_index_is_worked_out(upload, simple):
    assert Release(repository_url=upload).simple_url == simple


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hush@a.example/",
        "https://me:hush/x@a.example",
        "https://a.example?t=hush",
        "https://[hush]/",
        "hush",
    ],
)
def test_an_address_with_a_secret_is_refused_unquoted(url):
    with pytest.raises(NoxyardError) as refused:
        Release(repository_url=url)
    assert "hush" not in str(refused.value)
