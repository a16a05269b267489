"""Private weights, and all that is made from them, stay out of the shared cache."""

import json
import shutil

import pytest
from huggingface_hub import constants

from noxyard import OUT
from noxyard.core.settings import Location
from noxyard.ml import hub
from tests.support.desk import PYTHON
from tests.transfer import test_hub
from tests.transfer.servers import serving
from tests.transfer.test_hub import COMMIT, asked  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("asked")
COPY = (*PYTHON, "import shutil, sys; shutil.copy(*sys.argv[1:])")


def job_for(location):
    def job(plan):
        weights = hub.fetch_model(plan, "model", Location(location)) / "model.safetensors"
        converted = plan.run("convert", *COPY, weights, OUT / "model.onnx")
        tree, folder = (
            plan.state("tree"),
            plan.folder(plan.inputs.workdir.parent / "kept", writable=True),
        )
        plan.run("put", *COPY, converted.out / "model.onnx", tree / "it")
        taken = plan.run("take", *COPY, tree / "it", OUT / "copy")
        left = plan.run("leave", *COPY, taken.out / "copy", folder / "it")
        plan.run("find", *COPY, folder / "it", OUT / "copy", after=[left], share=True)
        plan.run("unrelated", *PYTHON, "pass")

    return job


@pytest.fixture
def push(desk, tmp_path, monkeypatch):
    """Runs a job, and gives the number of archives with weights, and the reasons to hold back."""
    monkeypatch.setenv("HF_TOKEN", "granted")

    def run(job, *options):
        shared = tmp_path / "shared"
        shutil.rmtree(shared, ignore_errors=True)
        outcome = desk.run(job, f"--set=cache.remote={shared}", "--set=cache.push=true", *options)
        assert outcome.status == "passed"
        run.pushes = outcome.record.cache["pushes"]
        said = [text for text in outcome.record.warnings if "Kept out" in text]
        return sum(b"weights" * 9 in each.read_bytes() for each in shared.glob("cas/*")), said

    return run


def forget(desk):
    for folder in (desk.cache, desk.workdir):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize(
    ("name", "access", "reason"),
    [
        ("gated", {"private": False, "gated": "manual"}, "which is gated"),
        ("model", {"private": True, "gated": False}, "which is private"),
        ("gated", {}, "does not say that it is public"),
    ],
)
def test_neither_the_model_nor_its_copies_are_pushed(push, monkeypatch, name, access, reason):
    monkeypatch.setattr(test_hub, "ACCESS", access)
    for _ in ("fetched", "from the local cache"):
        archives, (said,) = push(job_for(f"team/{name}"))
        assert (archives, push.pushes) == (0, 1)
        assert reason in said


@pytest.mark.parametrize("access", [test_hub.ACCESS, {}])
def test_a_public_model_is_shared(push, monkeypatch, access):
    monkeypatch.setattr(test_hub, "ACCESS", access)
    archives, said = push(job_for("team/model"))
    assert (archives > 0, push.pushes, said) == (True, 6, [])


def test_a_folder_may_be_private(push, desk):
    desk.write("mine/model.safetensors", "weights" * 9)
    archives, (said,) = push(job_for(str(desk.folder / "mine")))
    assert (archives, "the model mine" in said) == (0, True)


@pytest.mark.parametrize("gated", [False, "auto"])
def test_from_the_hubs_cache_only_a_model_known_to_be_public(
    push, desk, monkeypatch, tmp_path, gated
):
    monkeypatch.setitem(test_hub.ACCESS, "gated", gated)
    desk.run(job := job_for(f"team/model@{COMMIT}"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    forget(desk)
    assert bool(push(job)[0]) == (not gated)
    note = next(tmp_path.glob("assets/noxyard/listings/*"))
    note.write_text(json.dumps({"files": json.loads(note.read_text())["files"]}))
    forget(desk)
    assert push(job)[0] == 0


@pytest.mark.parametrize("gated", [False, "auto"])
def test_from_a_bundle_only_a_model_known_to_be_public(push, desk, monkeypatch, gated):
    monkeypatch.setattr("noxyard.core.engine.offline.keep_noxyard", nothing)
    monkeypatch.setitem(test_hub.ACCESS, "gated", gated)
    desk.launch(job := job_for(f"team/model@{COMMIT}"), options=("--prefetch", "bundle"))
    forget(desk)
    assert bool(push(job, "--offline", "bundle")[0]) == (not gated)
    file = next(desk.folder.glob("bundle/entries/download-*"))
    file.write_text(file.read_text().replace('"private"', '"unknown"'))
    forget(desk)
    assert push(job, "--offline", "bundle")[0] == 0


def nothing(ctx, target):
    pass


def test_entries_with_no_mark_from_another_release_are_not_pushed(push, desk, monkeypatch):
    monkeypatch.setitem(test_hub.ACCESS, "gated", "auto")
    with monkeypatch.context() as earlier:
        earlier.setattr("noxyard.core.store.code.own_digest", lambda *_: "another release")
        earlier.setattr("noxyard.core.actions.execution.Execution.keep_private", nothing)
        desk.run(job := job_for("team/gated"))
    assert push(job, "--only", "convert,put,take")[0] == 0
    assert push(job)[0] == 0


@pytest.mark.parametrize(("login", "archives"), [("", 2), ("me:made-up@", 0)])
def test_a_download_with_a_login_is_private(push, login, archives):
    def job(plan):
        weights = plan.download("weights", server.url.replace("//", f"//{login}"))
        plan.run("copy", *COPY, weights, OUT / "copy")

    with serving(b"weights" * 9) as server:
        assert push(job)[0] == archives
