import json

import pytest

from noxyard import CheckoutKind
from noxyard.core.records import Manifest
from tests.support import steps
from tests.support.repositories import git, repository

pytestmark = pytest.mark.needs("git")

KIND = CheckoutKind("onnxruntime", "Thing", ("VERSION",))


def job(plan):
    source = plan.checkout(KIND)
    listed = plan.call("list", steps.copy, source.listing())
    plan.call("tools", steps.names, (source / "tools").only())
    plan.artifact("files", listed.out)


def files(desk):
    return sorted(json.loads((desk.artifact("files") / "copy.txt").read_text()))


@pytest.fixture
def checkout(desk, tmp_path):
    repository(desk.folder, {"VERSION": "1", "tools/t": "t", ".gitignore": "*.o\n"})
    git(desk.folder, "submodule", "add", "-q", repository(tmp_path / "lib", {"lib.c": "c"}), "lib")
    git(desk.folder, "commit", "-qm", "Second")
    return desk.folder


def test_the_inputs_are_what_git_sees_and_the_checkout_stays_clean(desk, checkout):
    desk.run(job)
    assert files(desk) == [
        ".gitignore",
        ".gitmodules",
        "VERSION",
        "lib/lib.c",
        "noxfile.py",
        "tools/t",
    ]
    manifest = Manifest.read(desk.artifact("files"))
    assert (manifest.commit, manifest.dirty) == (git(checkout, "rev-parse", "HEAD").strip(), False)
    assert git(checkout, "status", "--porcelain") == ""
    desk.write("ignored.o", "")
    assert desk.run(job).ran == []


@pytest.mark.parametrize("name", ["VERSION", "lib/lib.c", "lib/new.c", "new é.txt"])
def test_a_change_reruns_only_what_reads_that_part(desk, checkout, name):
    desk.run(job)
    desk.write(name, "changed")
    again = desk.run(job)
    assert (again.ran, again["list"].reason) == (["list", "artifact:files"], "the checkout changed")
    assert Manifest.read(desk.artifact("files")).dirty


def test_a_work_folder_of_any_name_inside_the_checkout_is_no_input(desk, checkout):
    desk.workdir = checkout / "out [1]"
    assert [len(desk.run(job, "--workdir", desk.workdir).ran) for _ in range(2)] == [3, 0]


def test_a_folder_with_no_git_works(desk):
    for name in ("tree/VERSION", "tree/tools/t"):
        desk.write(name, "1")
    desk.run(job, "--source", "tree")
    assert files(desk) == ["VERSION", "tools/t"]
    assert Manifest.read(desk.artifact("files")).commit is None


def test_a_git_url_is_cloned_by_a_run_and_not_by_a_dry_run(desk, tmp_path):
    origin = repository(tmp_path / "origin", {"VERSION": "1", "tools/t": "t"})
    desk.write("noxyard.toml", f"[sources]\nonnxruntime = {{ git = '{origin.as_uri()}' }}")
    desk.launch(job, options=["--dry-run"])
    assert not desk.cache.exists()
    assert desk.run(job).record.origin["commit"] == git(origin, "rev-parse", "HEAD").strip()


def test_a_missing_or_wrong_checkout_names_the_remedy(desk):
    assert "--source DIR" in desk.run(job).record.error
    assert "it has no VERSION" in desk.run(job, "--source", ".").record.error


def test_a_users_files_in_the_work_folder_are_still_inputs(desk, checkout):
    desk.workdir = checkout / "tools"
    desk.run(job, "--workdir", "tools")
    assert desk.run(job, "--workdir", "tools").ran == []
    desk.write("tools/t", "changed")
    assert "list" in desk.run(job, "--workdir", "tools").ran


def test_an_artifact_is_dirty_when_the_checkout_was_edited_during_the_run(desk, checkout):
    def edited(plan):
        edit = plan.call("edit", steps.scribbles, plan.folder(checkout))
        built = plan.call("build", steps.names, plan.checkout(KIND), after=[edit])
        plan.artifact("files", built.out)

    desk.run(edited)
    assert Manifest.read(desk.artifact("files")).dirty


@pytest.mark.parametrize("place", ["file", "option", "variable"])
def test_a_teams_own_checkout_is_named_in_sources(desk, monkeypatch, place):
    desk.write("else/MARK", "")
    desk.write("noxyard.toml", "[sources.ours]\npath = 'else'" if place == "file" else "")
    monkeypatch.setenv("NOXYARD_SOURCES_OURS_PATH", "else" if place == "variable" else "")

    def own(plan):
        plan.call("look", steps.names, plan.checkout(CheckoutKind("ours", "Ours", ("MARK",))))

    options = ["--set", "sources.ours=else"] if place == "option" else []
    assert desk.run(own, *options).record.origin["path"] == str(desk.folder / "else")
    assert "Did you mean" in desk.run(own, "--set", "sources.onnxruntme=else").record.error


def test_bytecode_that_was_committed_is_no_input_and_no_change(desk, checkout):
    desk.write("__pycache__/noxfile.pyc", "old")
    git(checkout, "add", "-f", "__pycache__")
    git(checkout, "commit", "-qm", "By mistake")
    desk.run(job)
    desk.write("__pycache__/noxfile.pyc", "written again")
    outcome = desk.run(job)
    assert (outcome.ran, outcome.record.origin["dirty"]) == ([], False)
