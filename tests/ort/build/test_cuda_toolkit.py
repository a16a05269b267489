"""A build on the host uses the machine's own toolkit, and is compared with its GPU."""

import shutil
from pathlib import Path

import pytest

from noxyard import catalog
from noxyard.core import gpus
from noxyard.core.engine import preflight
from tests.ort.planning import plan_of
from tests.support.nvidia import H100, install_gpus, install_toolkit

pytestmark = pytest.mark.needs("posix")


def planned(folder, monkeypatch, release, versions, *settings):
    source = shutil.copytree(Path(__file__).parent / "standin", folder / "ort", dirs_exist_ok=True)
    (source / "VERSION_NUMBER").write_text(release)
    homes = [install_toolkit(folder / f"cuda-{each}", each) for each in versions]
    monkeypatch.setattr(gpus, "toolkits", lambda: tuple(map(gpus.toolkit_at, homes)))
    pipeline = catalog.load("build_wheel_cuda")
    plan = plan_of(pipeline, folder, *settings, runner="host", source=source)
    return plan, " ".join(each.message for each in plan.problems if "CUDA" in each.message)


@pytest.mark.parametrize(
    ("release", "versions", "settings", "used"),
    [
        ("1.32.0", ["13.0"], [], "13.0"),
        ("1.21.0", ["13.0", "12.8"], [], "12.8"),
        ("1.21.0", ["12.8", "13.0"], ["build.cuda=13.0"], "13.0"),
    ],
)
def test_the_first_usable_toolkit_is_taken(
    tmp_path, monkeypatch, release, versions, settings, used
):
    plan, lacking = planned(tmp_path, monkeypatch, release, versions, *settings)
    wanted = {f"--cuda_version={used}", f"--cuda_home={tmp_path}/cuda-{used}"}
    assert wanted <= set(plan["build:compile"].action.argv)
    assert not lacking


@pytest.mark.parametrize(
    ("release", "versions", "settings", "message"),
    [
        ("1.21.0", ["13.0"], [], "Release 1.21 cannot be built with CUDA 13.0"),
        ("1.25.0", ["11.8"], [], "Release 1.25 cannot be built with CUDA 11.8"),
        ("1.21.0", ["12.8"], ["build.cuda=12.2"], "this machine has CUDA 12.8"),
        ("1.21.0", [], [], "There is no CUDA toolkit"),
    ],
)
def test_preflight_says_when_none_will_do(
    tmp_path, monkeypatch, release, versions, settings, message
):
    assert message in planned(tmp_path, monkeypatch, release, versions, *settings)[1]


def test_the_default_architectures_are_only_ptx_to_an_h100(tmp_path, monkeypatch):
    install_gpus(tmp_path, monkeypatch, H100)
    plan, _ = planned(tmp_path, monkeypatch, "1.21.0", ["12.8"])
    (warning,) = preflight.warnings(plan, plan.ordered())
    assert "it has 75, 86. The driver will compile its PTX" in warning
