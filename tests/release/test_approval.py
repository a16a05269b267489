"""`publish` sends what was approved, or nothing."""

import json
import shutil
from pathlib import Path

import pytest

from noxyard import Verdict, builtin
from noxyard.core.files import sha256_file
from noxyard.errors import NoxyardError
from noxyard.ort.release.approvals import find_sums, read_sums
from tests.release.wheels import PLATFORMS, make_wheel

A, B = "a" * 64, "b" * 64
SETTINGS = """
package.legs = ["linux_cpu_cp311"]
release = {dist = "dist", repository_url = "http://127.0.0.1/", partial = true}
"""
STORED = Path(__file__).parents[1] / "project/stored/1/approved"
REBUILT = {"onnxruntime/rebuilt.py": b""}
STRICT = ("--set", "release.require_origin=true")


@pytest.mark.parametrize(
    "data",
    [
        f"{A}  a.whl\n{B}  b.whl\n".encode(),
        f"# Approved\r\n\r\n{A.upper()} *dist/a.whl \r\n{B}\t.\\b.whl".encode("utf-8-sig"),
        f"{A}  a.whl\n{B}  b.whl\n{A}  a.whl\n{B}  sbom.cdx.json\n".encode("utf-16"),
    ],
)
def test_sums_as_people_save_them(tmp_path, data):
    (tmp_path / "SHA256SUMS").write_bytes(data)
    assert read_sums(find_sums(tmp_path)) == {"a.whl": A, "b.whl": B}


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "names no wheel"), (f"{A[:32]}  a.whl", "line 1"), (f"{A} a.whl\n{B} a.whl", "two")],
)
def test_sums_that_approve_nothing_clearly(tmp_path, text, words):
    (tmp_path / "sums").write_text(text)
    with pytest.raises(NoxyardError, match=words):
        read_sums(find_sums(tmp_path / "sums"))
    with pytest.raises(NoxyardError, match="no SHA256SUMS"):
        find_sums(tmp_path)


def test_any_difference_is_a_finding_that_no_waiver_excuses(check, findings, wheels):
    approved = {wheel.name: sha256_file(wheel) for wheel in wheels.values()}
    del approved[wheels["mac"].name]
    approved |= {wheels["linux"].name: A, "z.whl": B}
    assert [each.partition(";")[0] for each in findings(approved=approved)] == [
        "approved: was not approved",
        "approved: has changed since it was approved",
        "approved: was approved, and is not there",
    ]
    assert len(findings(approved=approved, waivers={"approved": "In a hurry."})) == 4


@builtin("publish").extend
def publish(plan, cfg):
    """The session, without the steps that need twine."""
    for name in "index", "list", "upload", "twine":
        plan.drop(name)


@pytest.fixture
def publishes(desk):
    desk.write("noxyard.toml", SETTINGS)
    make_wheel(desk.folder / "dist")
    return lambda *options: desk.run(publish, *options).status == "passed"


def approves(desk, *options):
    return desk.run(builtin("release_check"), *options).status == "passed"


def refusal(desk, *options):
    outcome = desk.run(publish, *options)
    assert outcome.ran == []
    return outcome.record.error


def only_wheel(desk, **changes):
    shutil.rmtree(desk.folder / "dist")
    return make_wheel(desk.folder / "dist", **changes)


def verdicts(desk):
    work = desk.artifact("release").parents[1]
    files = [*work.glob("artifacts/**/*"), *work.glob("approvals/**/*")]
    return {each: each.read_bytes() for each in files if each.is_file()}


def test_with_no_approval_publish_names_the_check(desk, publishes):
    assert "nox -s release_check -- --set release.dist=" in refusal(desk)
    assert verdicts(desk) == {}


def test_the_last_check_approves_until_the_next(desk, publishes):
    assert approves(desk)
    assert publishes()
    only_wheel(desk, files=REBUILT)
    assert not publishes()
    assert approves(desk)
    assert publishes()
    only_wheel(desk)
    assert not publishes()
    shutil.rmtree(desk.artifact("release"))
    assert "No release_check has approved 1.21.0" in refusal(desk)


def test_each_version_keeps_its_approval_and_publish_writes_none(desk, publishes):
    assert approves(desk)
    only_wheel(desk, version="1.21.1")
    assert "No release_check has approved 1.21.1" in refusal(desk)
    assert approves(desk)
    only_wheel(desk, version="1.21.2")
    assert not approves(desk, *STRICT)
    before = verdicts(desk)
    for version in "1.21.0", "1.21.1":
        only_wheel(desk, version=version)
        assert publishes()
        assert not publishes(*STRICT)
        only_wheel(desk, version=version, files=REBUILT)
        assert not publishes()
    assert verdicts(desk) == before


@pytest.mark.parametrize("place", ["dist/release", "elsewhere"])
def test_an_approval_from_another_machine(desk, publishes, place):
    assert approves(desk)
    shutil.move(desk.artifact("release"), desk.folder / place)
    options = ("--set", "release.approved=elsewhere") if place == "elsewhere" else ()
    assert publishes(*options)
    make_wheel(desk.folder / "dist", files=REBUILT)
    assert not publishes(*options)


def failing_gate():
    return Verdict(False, "The team says no.")


@builtin("release_check").extend
def release_check(plan, cfg):
    """The session, with a team's own gate."""
    plan.gate("ours", failing_gate, after=[plan.steps["check"]])


@pytest.mark.parametrize(
    ("session", "options"),
    [
        (builtin("release_check"), STRICT),
        (builtin("release_check"), (*STRICT, "--only", "check")),
        (builtin("release_check"), ("--set", "release.previous=./damaged")),
        (release_check, ()),
    ],
    ids=["a finding", "the one step", "a step before", "a step after"],
)
def test_a_failed_check_withdraws_every_copy_of_the_approval(desk, publishes, session, options):
    make_wheel(desk.folder / "damaged", version="1.20.0").write_bytes(b"no zip")
    assert approves(desk)
    shutil.copytree(desk.artifact("release"), desk.folder / "copy")
    assert desk.run(session, *options).status == "failed"
    assert "withdrawn" in refusal(desk)
    assert "withdrawn" in refusal(desk, "--set", "release.approved=copy")

    only_wheel(desk, version="1.21.1")
    assert approves(desk)
    only_wheel(desk)
    assert "withdrawn" in refusal(desk, "--set", "release.approved=copy")
    assert approves(desk)
    assert publishes()


def test_a_failed_check_of_other_files_withdraws_nothing(desk, publishes):
    assert approves(desk)
    only_wheel(desk, files={"onnxruntime/LICENSE": None})
    assert not approves(desk)
    only_wheel(desk)
    assert publishes()


def test_a_wheel_with_no_python_never_goes_up(desk, publishes):
    wheel = only_wheel(desk, files={"onnxruntime/__init__.py": None})
    desk.write("sums", f"{sha256_file(wheel)}  {wheel.name}")
    assert not publishes("--set", "release.approved=sums")
    assert not approves(desk)
    assert not publishes()


def small_matrix(desk, more=""):
    """A team's whole release is two wheels."""
    targets = ["linux_arm", "linux_gpu", "windows_cuda", "windows_dml", "mac_cpu"]
    targets += ["windows_arm64_qnn", "windows_x64_qnn"]
    lines = [more, 'release.dist = "dist"', 'release.repository_url = "http://127.0.0.1/"']
    lines += [f"package.targets.{name}.enabled = false" for name in targets]
    lines += [f'package.targets.{name}_cpu.pythons = ["3.11"]' for name in ("linux", "windows")]
    desk.write("noxyard.toml", "\n".join(lines))


def manifest_says(desk):
    manifest = json.loads((desk.artifact("release") / "release-manifest.json").read_bytes())
    return manifest["partial"], manifest["lacking"]


def test_the_whole_matrix_needs_no_setting(desk, publishes):
    small_matrix(desk)
    make_wheel(desk.folder / "dist", PLATFORMS["windows"])
    assert "changed while it ran" not in str(desk.run(builtin("release_check")).record)
    assert manifest_says(desk) == (False, [])
    assert publishes()


@pytest.mark.parametrize(
    "narrowing",
    [
        'package.legs = ["linux_cpu"]',
        "package.enable_windows_cpu = false",
        'release.waivers = {set = "Its builder is down."}',
    ],
)
def test_part_of_the_matrix_needs_release_partial(desk, publishes, narrowing):
    small_matrix(desk, narrowing)
    assert approves(desk)
    assert manifest_says(desk) == (True, ["windows_cpu_cp311"])
    assert "release.partial=true" in refusal(desk)
    assert publishes("--set", "release.partial=true")


def test_release_partial_does_not_split_an_approval(desk, publishes):
    small_matrix(desk)
    other = make_wheel(desk.folder / "dist", PLATFORMS["windows"])
    assert approves(desk)
    other.unlink()
    assert not publishes("--set", "release.partial=true", "--set", "package.legs=linux_cpu")


@pytest.mark.parametrize("place", ["named", "beside", "work folder"])
def test_an_approval_of_format_1_is_honoured(desk, publishes, place):
    [stored] = STORED.glob("*.whl")
    options = ("--set", f"release.approved={STORED / 'release'}") if place == "named" else ()
    if place == "work folder":
        assert approves(desk)  # It makes the work folder.
        shutil.rmtree(desk.artifact("release"))
        shutil.copytree(STORED / "release", desk.artifact("release"))
        only_wheel(desk, version="1.21.1")
        assert approves(desk)
    only_wheel(desk, files=REBUILT)
    if place == "beside":
        shutil.copytree(STORED / "release", desk.folder / "dist/release")
    assert not publishes(*options)
    shutil.copy(stored, desk.folder / "dist")
    assert publishes(*options)
    assert "release.partial=true" in refusal(desk, *options, "--set", "release.partial=false")


def test_what_an_earlier_publish_left_is_no_approval(desk, publishes):
    assert approves(desk)
    file = desk.artifact("release") / "noxyard-manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_bytes()), "session": "publish"}))
    for options in (), ("--set", f"release.approved={file.parent}"):
        assert "No release_check has approved" in refusal(desk, *options)


def name_what_publishes(plan):
    """It fails preflight too, so no step runs."""
    plan.lack(
        f"Publishing: {[name for name, each in plan.steps.items() if each.effect == 'publishes']}",
        "",
    )


@builtin("publish").extend
def effects(plan, cfg):
    name_what_publishes(plan)


@builtin("package").extend
def package(plan, cfg):
    name_what_publishes(plan)


def test_the_steps_that_sign_or_upload_say_so(desk, publishes):
    error = desk.run(effects, "--set", "release.previous=1.20.0").record.error
    assert "Publishing: ['upload']" in error
    error = desk.run(package, "--runner", "host", "--set", "package.sign=signer").record.error
    assert "Publishing: ['linux_cpu_cp311:sign']" in error


@pytest.mark.parametrize(
    ("setting", "words"),
    [("trusted_publishing", "id-token: write"), ("attestations", "only from a trusted publisher")],
)
def test_what_needs_a_jobs_identity_fails_without_one(desk, publishes, setting, words):
    outcome = desk.run(builtin("publish"), "--set", f"release.{setting}=true")
    assert (outcome.ran, words in outcome.record.error) == ([], True)


def test_a_replay_neither_approves_nor_withdraws(desk, publishes):
    assert approves(desk)
    passed = desk.workdir / "runs" / desk.record("release_check")["id"]
    assert not approves(desk, *STRICT)
    failed = desk.workdir / "runs" / desk.record("release_check")["id"]
    desk.passes("reproduce", passed)
    assert "The approval is withdrawn" in refusal(desk)

    assert approves(desk)
    desk.fails("reproduce", failed)
    assert desk.statuses("release_check") == {"check": "failed"}
    assert publishes()
