"""`release.previous`: the table of changes, and the findings among them."""

import json
import random
import runpy
from pathlib import Path

import pytest

from noxyard import builtin
from noxyard.ort.release.previous import Outline
from tests.gates.test_gpu_code import ELF, PTX, fatbin
from tests.release.index import LOGIN, running, serve
from tests.release.wheels import CAPI, LINUX, elf, make_wheel

PROGRAM = Path(__file__).parents[2] / "scripts" / "release" / "outline.py"
NOISE = random.Random(0).randbytes(300_000)


def compare(desk, settings=""):
    desk.write("noxyard.toml", f'release.dist = "new"\nrelease.previous = "old"\n{settings}')
    outcome = desk.run(builtin("release_check"))
    changes = [row for row in outcome["previous"].verdict.table.rows if row[1] != "the wheel"]
    verdict = outcome["check"].verdict
    return changes, [] if verdict.passed else [row[3] for row in verdict.table.rows]


def test_what_came_went_and_changed(desk):
    def files(version, digest, own):
        libraries = [f"{CAPI}/libonnxruntime.so.{version}", f"onnxruntime.libs/libz-{digest}.so.1"]
        return {own: b"", **dict.fromkeys(libraries, elf())}

    make_wheel(
        desk.folder / "old",
        files=files("1.21.0", "0123abcd", "onnxruntime/old.py"),
        metadata="Requires-Dist: sympy\nRequires-Dist: numpy>=1\n",
    )
    make_wheel(desk.folder / "old", "win_amd64")  # Its leg is not enabled.
    make_wheel(
        desk.folder / "new",
        "manylinux_2_28_x86_64",
        version="1.22.0",
        files=files("1.22.0", "4567cdef", "onnxruntime/new.py"),
        metadata="Requires-Dist: numpy>=2\n",
    )
    leg = 'package.legs = ["linux_cpu_cp311"]\n'
    changes, findings = compare(desk, leg)
    assert [row[:3] for row in changes] == [
        ("file", "onnxruntime/new.py", "came"),
        ("file", "onnxruntime/old.py", "went"),
        ("requirement", "numpy", "numpy>=1 to numpy>=2"),
        ("requirement", "sympy", "went"),
        ("tag", "manylinux_2_27_x86_64", "went"),
    ]
    assert sorted(findings) == [
        "lost:manylinux_2_27_x86_64",
        "lost:onnxruntime/old.py",
        "lost:sympy",
    ]

    assert compare(desk, f'{leg}release.waivers.lost = "Announced."')[1] == []
    manifest = json.loads((desk.artifact("release") / "release-manifest.json").read_bytes())
    assert (manifest["previous"], len(manifest["waivers"][0]["findings"])) == ("1.21.0", 3)


def test_platforms_and_pythons_that_came_or_went(desk):
    for arch in "arm64", "x86_64":
        for abi in "cp310", "cp311":
            make_wheel(desk.folder / "old", f"macosx_13_0_{arch}", version="1.23.2", abi=abi)
    for minor in range(11, 15):
        make_wheel(desk.folder / "new", "macosx_13_0_arm64", version="1.24.4", abi=f"cp3{minor}")
    changes, findings = compare(desk, 'package.legs = ["mac_*"]')
    assert [row[:3] for row in changes] == [
        ("Python", "cp310", "went"),
        *(("Python", f"cp3{minor}", "came") for minor in (12, 13, 14)),
        ("platform", "onnxruntime-macos-x86_64", "went"),
    ]
    assert set(findings) == {"lost:cp310", "lost:onnxruntime-macos-x86_64"}


@pytest.mark.parametrize(("old", "new"), [(200_000, 300_000), (300_000, 200_000)])
def test_a_jump_in_size_either_way(desk, old, new):
    make_wheel(desk.folder / "old", files={"onnxruntime/data": NOISE[:old]})
    make_wheel(desk.folder / "new", version="1.21.1", files={"onnxruntime/data": NOISE[:new]})
    leg = 'package.legs = ["linux_cpu_cp311"]\n'
    assert compare(desk, leg)[1] == ["resized"]
    assert compare(desk, f"{leg}release.max_size_change_percent = 60")[1] == []


def test_a_previous_release_with_nothing_to_compare_fails(desk):
    make_wheel(desk.folder / "new")
    desk.write("noxyard.toml", 'package.legs = ["linux_cpu_cp311"]\nrelease.dist = "new"')
    outcome = desk.run(builtin("release_check"), "--set", "release.previous=olt")
    assert "neither a version nor a folder" in outcome.record.error
    make_wheel(desk.folder / "old", "win_amd64")
    outcome = desk.run(builtin("release_check"), "--set", "release.previous=old")
    assert outcome.statuses["previous"] == "failed"


@pytest.fixture
def outline(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROGRAM.parent)
    for name, value in {**LOGIN, "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    main = runpy.run_path(str(PROGRAM))["main"]

    def outline(url, version, *more):
        options = ["--index-url", f"{url}simple/", "--version", version, "--abis", "cp311", *more]
        main([*options, "--output", str(tmp_path / "wheels.json"), "onnxruntime"])
        return [Outline.from_json(x) for x in json.loads((tmp_path / "wheels.json").read_bytes())]

    return outline


@pytest.mark.parametrize("ranges", [True, False])
def test_an_index_gives_the_outline_that_the_file_has(outline, tmp_path, ranges):
    sent = []
    with running(tmp_path / "index") as index:

        def counting(environ, start_response):
            if not ranges:
                environ.pop("HTTP_RANGE", None)
            sent.append(b"".join(index(environ, start_response)))
            return sent[-1:]

        files = {"onnxruntime/data": NOISE * 4}
        wheel = make_wheel(index.packages, LINUX, files=files, metadata="Requires-Dist: numpy\n")
        make_wheel(index.packages, abi="cp312")
        make_wheel(index.packages, version="1.22.0")
        with serve(counting) as url:
            assert outline(url, "1.21", "--repository-url", url) == [Outline.read(wheel)]
            assert (sum(map(len, sent)) < len(NOISE)) == ranges
            with pytest.raises(SystemExit, match=r"has no wheel of onnxruntime 1\.20"):
                outline(url, "1.20", "--repository-url", url)
            with pytest.raises(SystemExit, match="401"):
                outline(url, "1.21")


def test_a_check_with_no_previous_release_says_so(desk):
    make_wheel(desk.folder / "new")
    desk.write("noxyard.toml", 'release.dist = "new"\npackage.legs = ["linux_cpu_cp311"]')
    notes = desk.run(builtin("release_check")).record.notes
    assert any("no previous release to compare with" in note for note in notes)


def test_a_wheel_must_serve_the_gpus_of_the_published_one(desk):
    def findings(*entries):
        files = {f"{CAPI}/libonnxruntime_providers_cuda.so": elf() + fatbin(*entries)}
        make_wheel(desk.folder / "new", project="onnxruntime_gpu", files=files)
        verdict = desk.run(builtin("release_check"))["check"].verdict
        return [] if verdict.passed else [row[3] for row in verdict.table.rows]

    desk.write("noxyard.toml", 'release.dist = "new"\npackage.legs = ["linux_gpu_cp311"]')
    machine_code = [(ELF, each) for each in (60, 70, 80, 90)]
    assert findings(*machine_code, (PTX, 90)) == []
    assert "gpus:sm_120" in findings(*machine_code)
