"""What a user changes in an artifact's folder is never lost."""

import pytest

from noxyard.cli import sessions
from noxyard.core import records
from noxyard.tools.clean import clean
from tests.support import steps

EDIT = "an afternoon's work"


def packs(word, name="deep/text.txt"):
    def job(plan):
        plan.artifact("pack", files={name: plan.call("text", steps.write, word).out / "text.txt"})

    return job


@pytest.fixture
def edited(desk):
    desk.run(packs("one"))
    return desk.write(".noxyard/artifacts/pack/deep/text.txt", EDIT)


@pytest.fixture
def clean_all(desk, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")  # Others' images stay.
    args = ("--cache-dir", str(desk.cache), "--set", "clean.remove=all")
    return lambda *more: sessions.launch(
        "clean", clean, None, (*args, *more), desk.noxfile, desk.folder
    )


def copies(desk):
    return sorted(desk.workdir.glob("edited/pack/*/deep/text.txt"))


@pytest.mark.parametrize("manifest_lost", [False, True])
@pytest.mark.parametrize(
    ("word", "name"),
    [("one", "deep/text.txt"), ("two", "deep/text.txt"), ("two", "other.txt")],
    ids=["skipped", "remade", "remade without that file"],
)
def test_an_edit_is_kept_and_the_warning_says_where(desk, edited, word, name, manifest_lost):
    if manifest_lost:
        (desk.artifact("pack") / records.MANIFEST_NAME).unlink()
    [warning] = desk.run(packs(word, name)).record.warnings
    [copy] = copies(desk)
    assert copy.read_text() == EDIT
    assert "deep/text.txt" in warning
    assert str(copy.parents[1]) in warning
    assert (desk.artifact("pack") / name).read_text() == word
    assert desk.run(packs(word, name)).record.warnings == []


@pytest.mark.parametrize("manifest_lost", [False, True])
def test_files_that_nobody_edited_are_not_kept(desk, clean_all, manifest_lost):
    desk.run(packs("one"))
    if manifest_lost:
        (desk.artifact("pack") / records.MANIFEST_NAME).unlink()
    assert desk.run(packs("two")).record.warnings == []
    clean_all()
    assert not (desk.workdir / "edited").exists()


def test_clean_keeps_an_edit(desk, edited, clean_all, capfd):
    clean_all("--dry-run")
    assert edited.read_text() == EDIT
    clean_all()
    [copy] = copies(desk)
    assert copy.read_text() == EDIT
    assert f"are kept in {copy.parents[1]}" in capfd.readouterr().out
    assert not desk.artifact("pack").exists()


def test_a_file_saved_under_our_name_after_clean_is_kept(desk, clean_all):
    desk.run(packs("one"))
    clean_all()
    desk.write(".noxyard/artifacts/pack/deep/text.txt", EDIT)
    desk.run(packs("one"))
    assert [each.read_text() for each in copies(desk)] == [EDIT]


def test_every_copy_outlasts_pruning_and_clean(desk, edited, clean_all):
    tight = ("--set", "cache.max_gib=0", "--set", "runs.keep=1")
    desk.run(packs("two"), *tight)
    edited.write_text("a second edit")
    for word in ("three", "four"):
        desk.run(packs(word), *tight)
    clean_all()
    assert [each.read_text() for each in copies(desk)] == [EDIT, "a second edit"]
