"""Files that format 1 wrote. Every release must open them, so they are never edited."""

import hashlib
import json
import os
import platform
import shutil
import sys
from pathlib import Path

import pytest

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import RunOptions
from noxyard.core.config import Config, load_table
from noxyard.core.engine.decision import Decider
from noxyard.core.network import lockfile
from noxyard.core.records import Manifest, ManifestFile, RunRecord
from noxyard.core.settings import Location
from noxyard.core.store.backends import Folder
from noxyard.core.store.local import pictures_of
from noxyard.core.store.shared import RemoteStore
from noxyard.core.verdict import Subject
from noxyard.ml import hub
from noxyard.ort.bench import history
from noxyard.pipelines.smoke import smoke
from noxyard.tools.reproduce import recorded_wheel
from tests.ort.planning import plan_of
from tests.support import packages

STORED = Path(__file__).parent / "stored" / "1"
THREE = hashlib.sha256(b"3").hexdigest()


def test_settings():
    config = Config.load(STORED / "noxyard.toml", {}, [], STORED)
    whisper = config.apply(load_table("whisper")())
    assert (whisper.model, whisper.max_word_error_rate) == ("openai/whisper-base", 2.5)
    assert config.apply(load_table("sources")()).onnxruntime.ref == "main"


def test_lock():
    lock = STORED / "noxyard.lock"
    assert lockfile.known_sha256(lock, "https://example.com/three.txt") == THREE
    assert lockfile.known_revision(lock, "openai/whisper-tiny").startswith("169d4a43")


def test_run_record():
    run = RunRecord.read(STORED / "run.json")
    assert (run.session, run.status, list(run.artifacts)) == ("job", "passed", ["pack"])
    measure = run.steps[1].verdict.measures[0]
    assert (measure.name, measure.value, measure.at_most) == ("length", 3, 5)


WHEEL_RUN = STORED / "wheel-run" / "run.json"
WHEEL = "onnxruntime-1.21.0-py3-none-any.whl"
WHEEL_SHA256 = "c36aa5a22f2a4460dc5f2072acd09231b280aa19a14d0042acebffd2e99cb709"


def test_a_record_without_typed_fields_opens_whole_and_gains_them():
    run = RunRecord.read(WHEEL_RUN)
    assert recorded_wheel(run) == Subject(WHEEL, WHEEL_SHA256, "file")
    again = json.loads(json.dumps(run.to_json()))
    for step in again["steps"]:
        assert step.pop("skip") == "unchanged"
        del step["verdict"]["subject"]
        assert (step.pop("failure"), step["verdict"].pop("symptom")) == (None, "")
    written = json.loads(WHEEL_RUN.read_text())
    assert {name: again[name] for name in written} == written


def wheel_step(tmp_path, verdict=(), **changes):
    data = json.loads(WHEEL_RUN.read_text())
    data["steps"][0].update(changes)
    data["steps"][0]["verdict"].update(verdict)
    (tmp_path / "run.json").write_text(json.dumps(data))
    return RunRecord.read(tmp_path / "run.json").steps[0]


def test_each_old_wording_of_a_wheel(tmp_path):
    published = {"summary": f"{WHEEL}, SHA-256 {WHEEL_SHA256}, from the package index"}
    assert wheel_step(tmp_path, published).verdict.subject == Subject(WHEEL, WHEEL_SHA256, "index")
    built = {"summary": f"{WHEEL}, 15.2 MiB"}
    assert wheel_step(tmp_path, built).verdict.subject == Subject(WHEEL, "", "build")
    assert wheel_step(tmp_path, {"subject": None}).verdict.subject is None


def test_each_old_wording_of_a_skip(tmp_path):
    assert wheel_step(tmp_path, reason="it is in the shared cache").skip == "shared"
    assert wheel_step(tmp_path, reason="left out by --only", left_out=True).skip == "left out"
    stale = "stale, left out by --only: its code changed"
    assert wheel_step(tmp_path, reason=stale, left_out=True).skip == "stale"
    assert wheel_step(tmp_path, status="ran").skip is None


def test_manifest():
    manifest = Manifest.read(STORED)
    assert manifest.files == (ManifestFile("text.txt", THREE, 1, "644"),)
    assert manifest.passed == ("text", "short")


def test_shared_cache_entry(tmp_path):
    cache = shutil.copytree(STORED / "shared-cache", tmp_path / "cache")  # A read marks its use.
    store = RemoteStore(Folder(cache), (STORED / "shared-cache.pub").read_text().strip())
    (file,) = cache.glob("ac/*")
    entry = store.look_up(file.name)
    written = json.loads(file.read_text())["entry"]
    del written["format"], written["verdict"], written["signer"], written["fetched"]
    assert entry.recheck_files == written.pop("rechecked")
    loaded = {f"module {name} {file}": sha for name, (file, sha) in written.pop("code").items()}
    assert loaded.items() <= entry.found.items()
    assert {name: getattr(entry, name) for name in written} == written
    (measure,), (picture,) = entry.verdict.measures, entry.verdict.pictures
    assert (entry.verdict.summary, measure.value, measure.at_most) == ("made", 3, 5)

    store.fetch(entry, out := tmp_path / "out", lambda: None)
    assert [(out / name).read_text() for name in ("bin/tool", "notes.txt")] == ["3", "three\n"]
    assert os.access(out / "bin/tool", os.X_OK)
    assert (pictures_of(out) / picture.path).read_text().startswith("<svg")


def test_bundle(desk):
    """The sample leaves out what starts noxyard itself: start.py, its wheels and their entry."""

    def job(plan):
        text = plan.download("text", "http://files.example.invalid/three.txt")
        plan.artifact("all", text, hub.fetch_model(plan, "model", Location("team/model")))

    bundle, shared = desk.folder / "bundle", desk.folder / "shared"
    shutil.copytree(STORED / "bundle", bundle)
    pushing = (f"--set=cache.remote={shared}", "--set=cache.push=true")
    outcome = desk.run(job, "--offline", bundle, *pushing)
    assert outcome.status == "passed"
    assert (desk.artifact("all") / "three.txt").read_text() == "3"
    assert next(desk.artifact("all").rglob("model.safetensors")).read_text() == "weights"
    assert outcome["model"].verdict.summary.startswith("team/model at revision d00822d6")
    assert (desk.folder / "noxyard.lock").read_text() == (bundle / "noxyard.lock").read_text()
    assert outcome.record.cache["pushes"] == 0  # It does not say what is public.


def copy_list(ctx, names):
    raise AssertionError("The bundle has this step's output.")


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 15),
    reason="the sample is for Python 3.10 to 3.14 on x86_64 Linux",
)
def test_bundle_with_wheels(desk, monkeypatch):
    """It has an environment's wheel, and the output of a team's own fetch that reads a file."""

    def job(plan):
        plan.artifact("list", plan.call("list", copy_list, names, fetches="the list").out)
        plan.environment("env", sys.executable, ["tiny==1.0"]).command("say", "tiny")

    packages.only_these_sources(monkeypatch)
    names = desk.write("list.txt", "three\n")
    bundle = shutil.copytree(STORED / "bundle-with-wheels", desk.folder / "bundle")
    assert desk.run(job, "--offline", bundle).log("say") == "1.0\n"
    assert (desk.artifact("list") / "copy.txt").read_text() == "three\n"


@pytest.mark.parametrize(
    ("wheel", "step", "name"),
    [
        ("pypi:1.21.0", "wheel", "download-a87820a109c4a1a5"),
        ("pypi:latest", "wheel:resolve", "download-64dccb85e3c3b126"),
    ],
)
def test_the_wheel_under_test_keeps_its_name_in_a_bundle(tmp_path, wheel, step, name):
    """The name holds those of the step's function, and of its arguments' classes and fields."""
    plan = plan_of(smoke, tmp_path, runner="docker", wheel=wheel)
    decider = Decider.for_preview(plan, RunOptions())
    paths = decider.results.paths(plan[step])
    assert action_of(plan[step]).entry_name(paths, decider.inputs) == name


def test_benchmark_history():
    found = history.read(history.entries(STORED / "history"))
    (run,) = found.runs
    assert (list(run.latencies.values()), run.hardware) == ([4.25], {"name": "lab"})
    assert [start for _, start in found.accepted] == [str(run.name)]
