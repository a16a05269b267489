"""The checks on a release as a whole."""

import json
import shutil

import pytest

from noxyard.core.files import sha256_file
from noxyard.core.records import MANIFEST_NAME
from noxyard.ort.release.leg import check_leg
from noxyard.ort.release.steps import index_matches
from noxyard.ort.release.wheel import WheelRules
from tests.release.wheels import COMMIT, LEGS, PLATFORMS, describe, make_wheel


def test_a_whole_release_gets_its_sums_and_manifest(check, ctx, wheels):
    verdict = check(require_origin=True, version="1.21.0")
    assert verdict.passed
    assert verdict.table.columns == ("Wheel", "Size", "Origin")
    ordered = sorted(wheels.values(), key=lambda wheel: wheel.name)
    sums = "".join(f"{sha256_file(wheel)}  {wheel.name}\n" for wheel in ordered)
    assert (ctx.out / "SHA256SUMS").read_bytes() == sums.encode()
    release = json.loads((ctx.out / "release-manifest.json").read_bytes())
    assert (release["format"], release["version"], release["commit"]) == (1, "1.21.0", COMMIT)
    assert release["wheels"][0] == {
        "file": wheels["mac"].name,
        "sha256": sha256_file(wheels["mac"]),
        "size": wheels["mac"].stat().st_size,
        "leg": "mac_cpu_cp311",
        "origin": {"commit": COMMIT, "run": "run-1", "built_with": {"smoke_test": "leg:smoke"}},
    }
    assert ctx.warnings == []


def test_a_missing_leg_is_the_headline_with_its_remedy(check, wheels):
    wheels["mac"].unlink()
    summary = check().summary
    assert summary.startswith("0 findings in 2 wheels, and no wheel for 1 leg.")
    assert "package.legs" in summary


def test_an_empty_folder_misses_every_leg(findings, dist):
    dist.mkdir()
    assert findings() == ["set: is missing: onnxruntime for Python 3.11"] * 3


@pytest.mark.parametrize(
    "extra",
    [
        {"abi": "cp312"},
        {"abi": "cp311t"},
        {"project": "onnxruntime_gpu"},
        {"platform": "win_arm64"},
    ],
    ids=str,
)
def test_a_wheel_of_no_leg(findings, dist, wheels, extra):
    make_wheel(dist, **extra)
    assert findings() == ["set: belongs to no leg that the package settings call for"]


def test_two_wheels_for_one_leg(findings, dist, wheels):
    make_wheel(dist, "manylinux_2_28_x86_64")
    [finding] = findings()
    assert finding.startswith("set: has more than one wheel")


def test_copies_must_be_equal(check, findings, ctx, dist, wheels):
    copy = make_wheel(dist / "again", files={"onnxruntime/x.py": b""})
    assert findings()[0].startswith("set: has different copies")
    shutil.copy(wheels["linux"], copy)
    (dist / f"._{copy.name}").write_bytes(b"what macOS leaves")
    assert len(check(require_origin=True).table.rows) == 3


def test_a_browsers_second_download(findings, dist, wheels):
    shutil.copy(wheels["mac"], dist / "onnxruntime (1).WHL")
    assert findings() == ["set: is not a wheel's name"]


def test_one_version(findings, dist, wheels):
    wheels["mac"].unlink()
    make_wheel(dist, PLATFORMS["mac"], version="1.20.1")
    assert findings() == ["version: is 1.20.1; others are 1.21.0"]
    assert findings(version="1.20.1") == ["version: is 1.21.0; release.version is 1.20.1"] * 2


def test_a_release_is_no_nightly(findings, wheels):
    assert set(findings(nightly=True)) == {"version: is not a nightly; package.nightly is true"}


def test_a_nightly_is_no_release(check, findings, dist):
    for tag in PLATFORMS.values():
        make_wheel(dist, tag, version="1.21.0.dev20250306007")
    assert set(findings()) == {"version: is a nightly; package.nightly is false"}
    assert "build_number means dev20250307" in findings(nightly=True, dev=20250307)[0]
    assert check(nightly=True, dev=20250306007).passed


def test_a_newer_manylinux_than_asked_for(findings, dist, wheels):
    wheels["linux"].unlink()
    make_wheel(dist, "manylinux_2_39_x86_64")
    assert findings() == ["manylinux: needs glibc 2.39; package.manylinux is 2_28"]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"commit": "b" * 40}, "is from commit bbbbbbbbbbbb; others are from aaaaaaaaaaaa"),
        ({"dirty": True}, "was built from a checkout with uncommitted changes"),
        ({"passed": ("leg:build",)}, "has no passed smoke test"),
        ({"about": {}}, "has no passed smoke test"),
    ],
)
def test_a_bad_origin(findings, wheels, change, finding):
    describe(wheels["mac"], **change)
    assert findings() == [f"origin: {finding}"]


def test_a_wheel_swapped_under_its_manifest(findings, dist, wheels):
    make_wheel(dist / "linux", files={"onnxruntime/x.py": b""})
    assert findings() == ["origin: is not the file that its manifest describes"]


def test_a_damaged_manifest(findings, dist, wheels):
    (dist / "mac" / MANIFEST_NAME).write_text("{")
    assert "not a readable manifest" in findings()[0]


@pytest.mark.parametrize("why", ["no manifest", "its source had no git history"])
def test_unknown_origin_is_marked_and_can_be_an_error(check, findings, ctx, dist, wheels, why):
    describe(wheels["mac"], commit=None, dirty=None)
    if why == "no manifest":
        (dist / "mac" / MANIFEST_NAME).unlink()
    assert findings(require_origin=True) == [f"origin: unknown: {why}"]
    verdict = check()
    assert verdict.passed
    assert verdict.table.rows[0][2] == f"unknown: {why}"
    assert "1 of 3 wheels" in ctx.warnings[0]
    assert json.loads((ctx.out / "release-manifest.json").read_bytes())["commit"] is None


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({}, "is sound"),
        ({"version": "1.21.0.dev20250306"}, "is not onnxruntime 1.21.0 for Python 3.11 on x86_64"),
        ({"platform": "manylinux_2_28_aarch64"}, "is not onnxruntime"),
        ({"platform": "linux_x86_64"}, "is not sound"),
    ],
)
def test_a_leg_checks_its_own_wheel(ctx, dist, how, words):
    verdict = check_leg(ctx, make_wheel(dist, **how), LEGS[0], "1.21.0", WheelRules(1), {})
    assert verdict.passed == (not how)
    assert words in verdict.summary


def test_the_findings_of_all_wheels_come_at_once(findings, wheels):
    wheels["linux"].unlink()
    wheels["windows"].write_bytes(b"")
    describe(wheels["mac"], dirty=True)
    assert [each.split(":")[0] for each in findings()] == ["set", "origin", "archive", "origin"]


@pytest.mark.parametrize(
    ("digest", "state"),
    [("2" * 64, "same digest"), (None, "not listed"), ("3" * 64, "ANOTHER DIGEST")],
)
def test_the_index_is_judged_by_the_sums(tmp_path, digest, state):
    files = {
        "sums": f"{'1' * 64}  a.whl\n{'2' * 64}  b.whl\n",
        "upload": json.dumps({"a.whl": "already there", "b.whl": "uploaded"}),
        "listed": json.dumps({"a.whl": "1" * 64, "b.whl": digest}),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    verdict = index_matches(*(tmp_path / name for name in files))
    assert verdict.passed == (state == "same digest")
    assert verdict.table.rows[1] == ("b.whl", "uploaded", state)
