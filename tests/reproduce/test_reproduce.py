"""A red job's reports, at another desk."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path
from typing import Literal

import pytest

from noxyard import Needs, NoxyardError, Secret, Settings, Verdict, catalog, pipeline
from noxyard.cli import sessions
from noxyard.core.config import leaves, load_table
from noxyard.core.files import remove_tree, sha256_file
from noxyard.core.runners.host import HostRunner
from noxyard.core.verdict import Subject
from noxyard.tools.reproduce import reproduce
from noxyard.tools.trust import is_plain, kinds_in
from tests.support.desk import PYTHON, Desk


class Essay(Settings, table="essay"):
    text: Path | None = None
    at_least: int = 1
    word: str = "one"
    code: str = "pass"
    script: Path | None = None
    api_token: str = ""
    upload: bool = False
    gpu: bool = False


def long_enough(text, at_least, word):
    words = text.read_text().split()
    return Verdict(len(words) >= at_least and word in words, f"{len(words)} words, and {word}.")


def name_wheel(file):
    return Verdict(True, "from dist", subject=Subject(file.name, sha256_file(file), "file"))


def send(ctx, token):
    raise NoxyardError("It was sent.")


@pipeline(lite=Essay(), full=Essay(gpu=True), runner="host", lite_leaves_out="the GPU")
def essay(plan, cfg):
    if plan.inputs.wheel:
        plan.gate("wheel", name_wheel, plan.inputs.invoked_from / plan.inputs.wheel)
    program = (*PYTHON[:2], cfg.script) if cfg.script else (*PYTHON, cfg.code)
    plan.run("code", *program, pass_env="ESSAY_LEVEL", needs=Needs(gpu=cfg.gpu))
    if cfg.text:
        plan.gate("length", long_enough, cfg.text, cfg.at_least, cfg.word)
    if cfg.upload:
        plan.call("send", send, Secret("PATH"), remember=False)


def track(folder, *names):
    for words in (["init"], ["add", *names]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(catalog.OWN, "essay", essay)


@pytest.fixture
def red_job(tmp_path, monkeypatch):
    """Runs a failing job on a machine that is then gone, and gives the zip of its reports."""

    def run(*options, edit=None, **variables):
        job = Desk(tmp_path / "ci")
        job.write("made/essay.txt", "one two three")
        job.write("made/check.txt", "pass")
        job.write("made/a-1-py3-none-any.whl", "a wheel")
        job.write("noxyard.toml", '[essay]\ntext = "made/essay.txt"\nword = "two"')
        track(job.folder, "made/essay.txt", "made/check.txt")
        job.write("made/new.txt", "untracked")
        job.write("made/newer.txt", "untracked too")
        with monkeypatch.context() as in_ci:
            for name, value in {"NOXYARD_ESSAY_AT_LEAST": "5", **variables}.items():
                in_ci.setenv(name, value)
            record = job.run(essay, "--profile", "lite", *options).record
        assert record.status == "failed"
        file = job.workdir / "runs" / record.id / "run.json"
        if edit:
            edit(data := json.loads(file.read_bytes()))
            file.write_text(json.dumps(data))
        zipped = shutil.make_archive(tmp_path / "reports", "zip", job.workdir / "runs")
        remove_tree(tmp_path / "ci")
        return zipped

    return run


def again(desk, *args):
    """The error that it ends with; empty when it passes."""
    sessions._parsed.cache_clear()
    args = ("--cache-dir", str(desk.cache), *map(str, args))
    try:
        sessions.launch("reproduce", reproduce, None, args, desk.noxfile, desk.folder)
    except NoxyardError as error:
        return str(error)
    return ""


def test_the_zip_alone_gives_the_same_failure(desk, red_job, capsys):
    job = {"GITHUB_ACTIONS": "true", "GITHUB_SHA": "c0ffee", "CI_REPORTS_ARTIFACT": "reports-essay"}
    zipped = red_job(
        ESSAY_LEVEL="3", **job, edit=lambda data: data["inputs"].update(python="3.9.1")
    )
    assert capsys.readouterr().out.splitlines()[-1].endswith("nox -s reproduce -- reports-essay")
    desk.write("noxyard.toml", "[essay]\nat_least = 2")
    assert again(desk, zipped) == "essay failed."
    assert desk.steps("essay")["length"]["error"] == "3 words, and two."
    output = capsys.readouterr().out
    for said in ("ESSAY_LEVEL=3", "Python was 3.9.1", "commit was c0ffee", "here too, at length"):
        assert said in output
    shutil.unpack_archive(zipped, desk.folder / "reports")
    for form in ("reports", *desk.folder.glob("reports/*/run.json"), desk.record("essay")["id"]):
        assert again(desk, form) == "essay failed."
    assert again(desk, zipped, "--set", "essay.at_least=3") == ""
    assert "It passed here only." in capsys.readouterr().out


@pytest.mark.parametrize("setting", ["essay.code=print", "essay.script=made/check.txt"])
def test_what_chooses_code_is_listed_and_needs_trust(desk, red_job, setting):
    zipped = red_job("--set", setting, "--set", "packages.index_url=http://127.0.0.1:9/simple")
    error = again(desk, zipped)
    assert setting.partition("=")[0] in error
    assert "packages.index_url=http://127.0.0.1:9/simple" in error
    assert not (desk.workdir / "latest").exists()
    assert again(desk, zipped, "--set", "reproduce.trust=true") == "essay failed."


def test_no_built_in_text_applies_unasked_if_it_can_name_code():
    for name in catalog.TABLES:
        for key, kind in leaves(load_table(name), name):
            if kinds_in(kind) <= {bool, int, float, Literal}:
                continue
            for value in (
                "../a;b",
                "https://example.com/a?b=c",
                "--flag=a",
                "pypi:onnxruntime-a==1",
            ):
                prompt = key == "stable_diffusion.prompt" and value[0].isalpha()
                assert is_plain(key, kind, value) == prompt, (key, value)


def test_the_reports_hold_no_secret(red_job):
    secrets = {"A_TOKEN": "one two three", "NOXYARD_ESSAY_API_TOKEN": "hunter2hunter2"}
    with zipfile.ZipFile(red_job(**secrets)) as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert not [value for value in secrets.values() if value.encode() in everything]


@pytest.mark.parametrize("name", ["credentials.json", "credentials.prod.json"])
def test_a_file_that_is_named_like_a_secret_is_not_stored(desk, name):
    desk.write(name, "one hunter2")
    track(desk.folder, name)
    record = desk.run(essay, "--profile", "lite", "--set", f"essay.text={name}").record
    [member] = record.inputs["files"][0]["members"]
    assert (member["name"], member["sha256"]) == (name, "")
    assert not list(desk.folder.rglob("runs/*/inputs/*"))


def test_a_file_that_was_not_stored_is_asked_for(desk, red_job):
    zipped = red_job(A_TOKEN="one two three")
    assert "essay.txt is not in the reports. Pass --set essay.text=PATH" in again(desk, zipped)
    desk.write("made/essay.txt", "one two three")
    assert again(desk, zipped) == "essay failed."


def test_each_untracked_file_of_a_folder_is_asked_for(desk, red_job):
    error = again(desk, red_job("--set", "essay.script=made"))
    assert "made/new.txt, made/newer.txt are not in the reports. Pass --set essay.script" in error
    assert "check.txt" not in error


def test_a_record_cannot_choose_what_is_copied_here(desk, red_job):
    def wants_a_copy(data):
        data["inputs"]["settings"]["runs.copy_inputs"] = ["<root>/made"]
        data["inputs"]["given"].append("runs.copy_inputs")

    zipped = red_job(edit=wants_a_copy)
    desk.write("made/essay.txt", "one two three")
    assert again(desk, zipped, "--set", "reproduce.trust=true") == "essay failed."
    assert desk.record("essay")["inputs"]["copied"] == []


def test_a_wheel_that_ci_built_is_named_and_checked(desk, red_job):
    job = {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": "77", "CI_FETCHED_ARTIFACTS": "wheel=made"}
    zipped = red_job("--wheel", "made/a-1-py3-none-any.whl", **job)
    assert "gh run download 77" in again(desk, zipped)
    wheel = desk.write("a-1-py3-none-any.whl", "another wheel")
    assert "is not the wheel of that run" in again(desk, zipped, "--wheel", wheel)
    wheel.write_text("a wheel")
    assert again(desk, zipped, "--wheel", wheel) == "essay failed."


def test_nothing_goes_out(desk, red_job):
    def wants_to_push(data):
        data["inputs"]["settings"] |= {"images.push": True, "reproduce.trust": True}

    desk.write("noxyard.toml", '[cache]\nremote = "shared"\npush = true\n[essay]\nupload = true')
    assert (
        again(desk, red_job(edit=wants_to_push), "--set", "reproduce.trust=true") == "essay failed."
    )
    assert "send" not in desk.steps("essay")
    assert "reproduce never publishes, so it left out send." in desk.record("essay")["notes"]
    assert not (desk.folder / "shared").exists()
    assert "never publishes" in again(desk, red_job(edit=lambda d: d.update(session="publish")))


def test_nothing_is_pushed_to_a_ci_jobs_own_results(desk, red_job, monkeypatch):
    zipped = red_job()
    monkeypatch.setenv("CI_RESULTS_FOLDER", str(results := desk.folder / "results"))
    assert again(desk, zipped) == "essay failed."
    assert not results.exists()
    desk.run(essay, "--profile", "lite")
    assert results.exists(), "an ordinary run does push there"


def test_lite_is_offered_when_full_cannot_run(desk, red_job, monkeypatch, capsys):
    def on_a_gpu(data):
        data["profile"], data["facts"]["gpus"] = "full", [{"name": "A10", "driver": "550"}]
        data["inputs"]["settings"]["essay.gpu"] = True

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    zipped = red_job(edit=on_a_gpu)
    assert "Add --profile lite" in again(desk, zipped)
    assert "did not run here: length" in again(desk, zipped, "--profile", "lite")
    text = desk.write("mine.txt", "one")
    assert again(desk, zipped, "--profile", "lite", "--set", f"essay.text={text}") == ""
    assert "The GPU was A10, driver 550, and is none here." in capsys.readouterr().out


def test_the_shell_opens_where_it_fails(desk, red_job, monkeypatch):
    opened = []
    monkeypatch.setattr(HostRunner, "open_shell", lambda _, spec: opened.append(spec.argv[-1]))
    zipped = red_job("--set", "essay.code=1/0")
    assert again(desk, zipped, "--shell", "--set", "reproduce.trust=true") == "essay failed."
    assert opened == ["1/0"]


def test_a_record_of_the_first_release_is_refused_with_its_command(desk, monkeypatch):
    monkeypatch.setitem(catalog.OWN, "job", pipeline()(lambda plan: plan.run("a", *PYTHON, "")))
    error = again(desk, Path(__file__).parents[1] / "project/stored/1/run.json")
    assert "cannot be replayed: its record has no settings or input files" in error
    assert error.endswith("nox -s job -- --cache-dir /cache")


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda d: d["inputs"]["files"][0]["members"][0].update(name="../a.txt"), "leads out"),
        (lambda d: d["inputs"].update(settings=[1]), "inputs are invalid"),
        (lambda d: d["inputs"].update(files=7), "inputs are invalid"),
        (lambda d: d.update(reproduce="ls"), "not a run record"),
        (lambda d: d.update(session="clean"), "no pipeline clean"),
        (lambda d: d["inputs"].update(wheel="pypi:onnxruntime-other==1.0"), "chooses code"),
        (lambda d: d["inputs"]["settings"].update({"essay.text": "/etc/a.txt"}), "chooses code"),
    ],
)
def test_a_record_that_is_not_sound_is_refused(desk, red_job, edit, said):
    assert said in again(desk, red_job(edit=edit))


def test_a_record_cannot_pick_a_script_of_this_project_as_its_input(desk, red_job):
    def points_at_the_noxfile(data):
        data["inputs"]["settings"]["essay.text"] = "<root>/noxfile.py"
        data["inputs"]["files"] = [{"place": "<root>/noxfile.py", "members": []}]

    assert "chooses code" in again(desk, red_job(edit=points_at_the_noxfile))


def test_a_failed_upload_is_not_reproduced(desk, red_job):
    desk.write("noxyard.toml", "[essay]\nupload = true")
    zipped = red_job("--set", "essay.upload=true", "--set", "essay.at_least=1")
    assert "What failed is send, and reproduce never publishes" in again(desk, zipped)
