"""Only what noxyard made is changed or deleted."""

import shutil
import stat

import pytest

from noxyard import OUT
from noxyard.cli import sessions
from noxyard.tools.clean import clean
from tests.support import steps
from tests.support.desk import PYTHON

THEIRS = (
    "folders/photos/a",
    "folders/shared-name/a",
    "hashes/a",
    f"hashes/{'0' * 32}",
    "sources/work-0123456789/a",
    "state/work-0123456789/a",
    "steps/cached/0123456789ab/a",
    "runs/20200101-000000-000000-job/a",
)


def job(plan):
    plan.run("tool", *PYTHON, "pass", plan.cache("tool"), plan.cache("shared-name"), OUT)
    plan.call("tree", steps.appends, plan.state("tree"), "x")
    text = plan.call("cached", steps.write, "x", shared=True)
    plan.artifact("pack", text.out)


@pytest.fixture
def clean_all(desk, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")  # Others' images stay.
    args = ("--cache-dir", str(desk.cache), "--set", "clean.remove=all")
    return lambda: sessions.launch("clean", clean, None, args, desk.noxfile, desk.folder)


def made(desk):
    patterns = ("folders/tool", "steps/*/*/text.txt", "state/tree-*", "artifacts/pack/text.txt")
    bases = (desk.workdir, desk.cache)
    return [path for base in bases for each in patterns for path in base.glob(each)]


def test_a_users_folders_with_our_names_survive_runs_and_clean(desk, clean_all):
    theirs = [desk.write(f"{base}/{n}", "") for base in (".noxyard", "../cache") for n in THEIRS]
    desk.run(job, "--set", "cache.max_gib=0", "--set", "runs.keep=1")
    theirs.append(desk.write(".noxyard/artifacts/pack/notes.txt", ""))
    assert len(made(desk)) == 5
    clean_all()
    assert [each for each in theirs if not each.exists()] + made(desk) == []


@pytest.mark.needs("posix")
def test_a_linked_team_folder_is_not_touched(desk, clean_all):
    desk.run(job)
    team = desk.write("../team/deep/a", "").parent
    team.chmod(0o2775)
    shutil.rmtree(desk.cache / "folders/tool")
    (desk.cache / "folders/tool").symlink_to(team.parent)
    clean_all()
    assert (team / "a").exists()
    assert stat.S_IMODE(team.stat().st_mode) == 0o2775


def packs(word, name="text.txt"):
    def job(plan):
        with plan.group("group"):
            plan.artifact(
                "pack", files={name: plan.call("text", steps.write, word).out / "text.txt"}
            )

    return job


def test_a_file_saved_in_an_artifacts_folder_stays(desk):
    desk.run(packs("one", "old.txt"))
    notes = desk.write(".noxyard/artifacts/pack/deep/notes.txt", "mine")
    assert "deep/notes.txt" in desk.run(packs("two")).record.warnings[0]
    assert notes.read_text() == "mine"
    assert not (desk.artifact("pack") / "old.txt").exists()
    clash = desk.run(packs("two", "deep/notes.txt"))
    assert "in the way" in clash["group:artifact:pack"].error
    assert notes.read_text() == "mine"


def test_a_grouped_steps_artifact_stays_as_long_as_its_run(desk):
    runs = [desk.run(packs(word), "--set", "cache.max_gib=0").record for word in "abcd"]
    texts = [(desk.folder / run.artifacts["pack"] / "text.txt").read_text() for run in runs]
    assert texts == list("abcd")
