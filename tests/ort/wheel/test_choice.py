"""Choosing a wheel by its name."""

import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard.errors import NoxyardError
from noxyard.ort.wheels import InstallTarget, WheelName, choose, wheels_under

LINUX = InstallTarget("linux", "x86_64", ("3.11", "3.12", "3.10"))
MANYLINUX = "manylinux_2_27_x86_64.manylinux_2_28_x86_64"


def name(project="onnxruntime", version="1.21.0", abi="cp311", platform=MANYLINUX):
    return f"{project}-{version}-{abi.rstrip('t')}-{abi}-{platform}.whl"


@pytest.mark.parametrize(
    ("system", "architecture", "platform"),
    [
        ("linux", "x86_64", MANYLINUX),
        ("linux", "x86_64", "linux_x86_64"),
        ("linux", "x86_64", "manylinux2014_x86_64"),
        ("linux", "aarch64", "manylinux_2_28_aarch64"),
        ("windows", "x86_64", "win_amd64"),
        ("windows", "aarch64", "win_arm64"),
        ("macos", "aarch64", "macosx_13_0_universal2"),
        ("macos", "x86_64", "macosx_13_0_universal2"),
    ],
)
def test_a_wheel_fits_its_own_platform_only(system, architecture, platform):
    wheel = WheelName.parse(name(platform=platform))
    assert wheel.misfit(InstallTarget(system, architecture, ("3.11",))) == ""
    other = "windows" if system == "linux" else "linux"
    assert f"not {other}" in wheel.misfit(InstallTarget(other, architecture, ("3.11",)))
    assert wheel.misfit(InstallTarget(system, "ppc64le", ("3.11",)))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (name(platform="win_amd64"), "is for win_amd64, not linux x86_64"),
        (name(platform="manylinux_2_28_aarch64"), "is for manylinux_2_28_aarch64, not linux"),
        (name(abi="cp39"), "is for Python 3.9, not 3.10, 3.11 or 3.12"),
        (name(abi="cp313t"), "is for Python 3.13t"),
        (name("numpy"), "is not an ONNX Runtime wheel"),
        (name("onnxruntime_genai_cuda"), "is not an ONNX Runtime wheel"),
        ("ort.whl", "is not named as a wheel is"),
    ],
)
def test_a_misfit_says_why(file, message):
    with pytest.raises(NoxyardError, match=message):
        choose([file], LINUX, "dist")


def test_the_one_that_fits_is_taken_from_a_release_for_every_platform_and_python():
    files = [name(abi=abi, platform=p) for abi in ("cp310", "cp312") for p in (MANYLINUX, "win32")]
    assert choose([*files, name("numpy")], LINUX, "dist")[0] == name(abi="cp312")


def test_cuda_needs_a_wheel_that_has_it():
    cuda = replace(LINUX, cuda=True)
    assert choose([name(), name("onnxruntime_gpu")], cuda, "dist")[1].project == "onnxruntime-gpu"
    with pytest.raises(NoxyardError, match="has no CUDA provider"):
        choose([name()], cuda, "dist")


@pytest.mark.parametrize(
    "other",
    [
        name(version="1.22.0"),
        name(version="1.22.0", abi="cp310"),
        name("onnxruntime_gpu"),
        f"old/{name()}",
    ],
)
def test_two_candidates_are_both_named(other):
    with pytest.raises(NoxyardError, match="holds 2 wheels that fit") as raised:
        choose([name(), other], LINUX, "dist")
    assert name() in raised.value.message
    assert other in raised.value.message


def test_a_second_download_gets_its_name_back():
    assert WheelName.parse(name().replace(".whl", " (1).WHL")).file == name()


def test_a_folder_is_searched_at_any_depth(tmp_path):
    for file in ("a.whl", "Release/dist/b.WHL", ".noxyard/c.whl", "._a.whl", "notes.txt"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert sorted(wheels_under(tmp_path)) == ["Release/dist/b.WHL", "a.whl"]


PARTS = st.sampled_from(["onnxruntime", "1.21.0", "cp311", "abi3", "any", "linux_x86_64", ""])


@given(st.lists(st.lists(PARTS | st.text(max_size=4), max_size=7).map("-".join), max_size=3))
def test_any_names_give_a_choice_or_a_message(stems):
    files = [f"{stem}.whl" for stem in stems]
    with contextlib.suppress(NoxyardError):
        assert choose(files, LINUX, "dist")[0] in files
