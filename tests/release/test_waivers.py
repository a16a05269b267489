"""Excusing a finding by its name, and the requirements that a set must share."""

import json

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.release.leg import check_leg
from noxyard.ort.release.settings import Release
from noxyard.ort.release.wheel import WheelRules
from tests.release.wheels import LEGS, LINUX, PLATFORMS, describe, make_wheel

PDB = "onnxruntime/capi/a[1].pdb"


@pytest.fixture
def stray(dist, wheels):
    return describe(make_wheel(dist / "windows", "win_amd64", files={PDB: b""}))


@pytest.mark.parametrize(
    "name",
    [f"stray:{PDB}", "stray", "Stray:*.PDB", "windows_cpu/stray", "win*_cp311/stray:onnxruntime/*"],
)
def test_a_waived_finding_goes_into_the_manifest(check, ctx, stray, name):
    verdict = check(waivers={name: "Asked for by support."})
    assert (verdict.passed, verdict.summary) == (True, "3 wheels of 1.21.0, passed with 1 waiver")
    text = f"holds debug symbols: {PDB}"
    assert json.loads((ctx.out / "release-manifest.json").read_bytes())["waivers"] == [
        {
            "name": name,
            "reason": "Asked for by support.",
            "findings": [{"wheel": stray.name, "name": f"stray:{PDB}", "text": text}],
        }
    ]
    assert "Asked for by support." in ctx.warnings[0]


def test_the_table_gives_the_name_to_waive(check, stray):
    assert [row[3] for row in check().table.rows] == [f"stray:{PDB}"]


@pytest.mark.parametrize("name", ["stray:onnxruntime/capi/a1.pdb", "linux_cpu/stray", "waiver"])
def test_a_waiver_that_matches_nothing_is_a_finding(findings, stray, name):
    standing, idle = findings(waivers={name: "Old."})
    assert standing.startswith("stray: holds debug symbols")
    assert idle.startswith(f"waiver: {name} matches nothing.")


def test_a_waiver_for_a_leg_that_is_left_out_waits_for_it(check, wheels):
    waivers = {"linux_gpu/size": "CUDA is large."}
    assert not check(waivers=waivers).passed
    assert check(waivers=waivers, other_legs=("linux_gpu_cp311",)).passed


def test_a_leg_honours_waivers(ctx, stray):
    arguments = (ctx, stray, LEGS[1], "1.21.0", WheelRules(1))
    assert not check_leg(*arguments, {"size": "Not this."}).passed
    assert check_leg(*arguments, {"stray": "Asked for.", "size": "Another leg's."}).passed


@pytest.mark.parametrize(
    ("waivers", "words"), [({"size": " "}, "has no reason"), ({"*": "All."}, "cannot hold '\\*'")]
)
def test_a_waiver_needs_a_check_and_a_reason(waivers, words):
    with pytest.raises(NoxyardError, match=words):
        Release(waivers=waivers)


@pytest.mark.parametrize(
    ("mac", "finding"),
    [
        ("Requires-Dist: ML.dtypes (<2, >=1)\n", None),
        ("Requires-Dist: ml-dtypes>=1\n", "requires ml-dtypes>=1; others require ml-dtypes<2,>=1"),
        ("", "requires no ml-dtypes; others require ml-dtypes<2,>=1"),
        (
            "Requires-Dist: ml-dtypes>=1,<2\nRequires-Python: >=3.9\n",
            "requires python>=3.9; others require python",
        ),
    ],
)
def test_the_requirements_agree_across_the_set(check, dist, mac, finding):
    for tag in LINUX, "win_amd64":
        make_wheel(dist, tag, metadata="Requires-Dist: ml_dtypes>=1,<2\n")
    odd = make_wheel(dist, PLATFORMS["mac"], metadata=mac)
    verdict = check()
    assert verdict.passed == (finding is None)
    if finding:
        assert [row[:3] for row in verdict.table.rows] == [(odd.name, "requirements", finding)]
