"""`reproduce` runs the step that failed, with the packages and variables that it had."""

import hashlib
import json
import sys

import pytest

from noxyard import Settings, Verdict, catalog, pipeline
from noxyard.core.records import RunRecord
from tests.reproduce.test_reproduce import again
from tests.support import packages
from tests.support.desk import PYTHON, Desk

TRUST = ("--set", "reproduce.trust=true")
COUNT = "import sys; f = open(sys.argv[1] + '/n', 'a'); f.write('x'); print(f.tell())"


class Drift(Settings, table="drift"):
    below: int = 2


def is_first(file):
    return Verdict(file.read_text().strip() == "1", "Only the first time passes.")


@pytest.fixture
def ci(tmp_path):
    return Desk(tmp_path / "ci")


def register(monkeypatch, job, *table):
    made = pipeline(*table, runner="host")(job)
    monkeypatch.setitem(catalog.OWN, "job", made)
    return made


def red(ci, job, *options, edit=None):
    record = ci.run(job, "--cache-dir", str(ci.folder / "cache"), *options).record
    assert record.status == "failed"
    file = ci.workdir / "runs" / record.id / "run.json"
    if edit:
        edit(data := json.loads(file.read_bytes()))
        file.write_text(json.dumps(data))
    return file


def test_what_a_failed_gate_judged_runs_again(desk, ci, tmp_path, monkeypatch):
    (tally := tmp_path / "tally").mkdir()

    def job(plan):
        plan.run("aside", *PYTHON, "pass")
        count = plan.run("count", *PYTHON, COUNT, plan.folder(tally, writable=True), stdout="n")
        show = "import sys; print(open(sys.argv[1]).read())"
        plan.gate(
            "first",
            is_first,
            plan.run("copy", *PYTHON, show, count.out / "n", stdout="n").out / "n",
        )

    job = register(monkeypatch, job)
    assert desk.run(job).record.status == "passed"
    file = red(ci, job)
    assert again(desk, file) == "job failed."
    statuses = {name: step["status"] for name, step in desk.steps("job").items()}
    assert statuses == {"aside": "skipped", "count": "ran", "copy": "ran", "first": "failed"}
    assert "did not run here: first" in again(desk, file, "--only", "aside")


@pytest.mark.parametrize(
    ("edit", "runs"),
    [
        ({"test": {"status": "cancelled"}}, {"build", "test"}),
        ({"build": {"status": "skipped", "skip": "shared"}}, {"test"}),
    ],
)
def test_a_stopped_step_runs_again_but_no_shared_build(desk, ci, monkeypatch, edit, runs):
    def job(plan):
        build = plan.run("build", *PYTHON, "pass")
        plan.run("test", *PYTHON, "pass", build.out)

    job = register(monkeypatch, job)
    file = desk.workdir / "runs" / desk.run(job).record.id / "run.json"
    data = json.loads(file.read_bytes()) | {"status": "failed"}
    data["steps"][1]["status"] = "failed"
    for step in data["steps"]:
        step |= edit.get(step["name"], {})
    assert again(desk, ci.write("run.json", json.dumps(data))) == ""
    assert {name for name, step in desk.steps("job").items() if step["status"] == "ran"} == runs


@pytest.fixture
def drift(tmp_path, monkeypatch):
    """A job that fails with lib 2.0, and the folder of its index, which has 1.0."""
    wanted = ["lib"]

    def job(plan, cfg):
        test = f"import importlib.metadata as m; assert m.version('lib') != '{cfg.below}.0'"
        plan.environment("env", sys.executable, wanted).run("test", "-c", test)

    (wheels := tmp_path / "wheels").mkdir()
    packages.wheel(wheels, "lib", "1.0")
    packages.only_these_sources(monkeypatch, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(wheels))
    return register(monkeypatch, job, Drift()), wheels, wanted


def test_the_recorded_versions_are_taken_unless_a_pin_rules_them_out(desk, ci, drift, capsys):
    job, wheels, wanted = drift
    packages.wheel(wheels, "lib", "2.0")
    red(ci, job)
    file = red(ci, job)
    assert (ci.steps("job")["env"]["status"], ci.steps("job")["env"]["packages"]) == (
        "skipped",
        {"lib": "2.0"},
    )
    packages.wheel(wheels, "lib", "3.0")
    assert desk.run(job).record.status == "passed"
    assert again(desk, file) == "job failed."
    assert again(desk, file) == "job failed."
    assert desk.steps("job")["env"]["status"] == "skipped"
    assert "In env" not in capsys.readouterr().out
    assert desk.run(job).record.status == "passed"
    wanted[:] = ["lib==1.0"]
    assert again(desk, file) == ""
    assert "lib was 2.0, and is 1.0" in capsys.readouterr().out


def test_other_packages_need_trust(desk, ci, drift, capsys):
    job, wheels, _ = drift
    packages.wheel(wheels, "lib", "2.0", requires=["helper"])
    for name in ("helper", "extra"):
        packages.wheel(wheels, name, "1.0")
    file = red(ci, job, edit=lambda d: d["steps"][0]["packages"].update(extra="1.0", gone="1.0"))
    packages.wheel(wheels, "lib", "3.0")
    assert again(desk, file) == ""
    assert desk.steps("job")["env"]["packages"] == {"lib": "3.0"}
    assert "reproduce.trust=true" in capsys.readouterr().out
    assert again(desk, file, *TRUST) == "job failed."
    assert desk.steps("job")["env"]["packages"] == {"lib": "2.0", "helper": "1.0", "extra": "1.0"}
    assert "gone was 1.0, and is absent" in capsys.readouterr().out


def test_a_version_is_only_a_version(desk, ci, drift):
    job, wheels, _ = drift
    packages.wheel(wheels, "lib", "2.0")
    packages.wheel(wheels, "extra", "1.0")
    [other] = wheels.glob("extra*")
    odd = {
        "lib": "2.0 ; python_version > '3'",
        "extra": f"@ {other.as_uri()}",
        "a": "1\n--no-index",
    }
    odd |= {"--index-url=x": "1.0", "extra[a]": "1.0", "b": ""}
    file = red(ci, job, edit=lambda d: d["steps"][0].update(packages=odd))
    packages.wheel(wheels, "lib", "3.0")
    assert again(desk, file, *TRUST) == ""
    assert "versions" not in desk.record("job")["request"]


def test_an_older_record_replays(desk, ci, drift, monkeypatch, capsys):
    def as_before(data):
        del data["inputs"]["settings"]["host.pass_env"]
        for step in data["steps"]:
            step.pop("packages", None)

    file = red(ci, drift[0], "--set", "drift.below=1", edit=as_before)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert again(desk, file) == "job failed."
    said = capsys.readouterr().out
    assert "no package versions" in said
    assert "OMP_NUM_THREADS" not in said


def test_all_that_joined_a_key_is_recorded_and_compared(desk, ci, monkeypatch, capsys):
    def job(plan):
        code = (
            "import os; assert (os.getenv('OMP_NUM_THREADS'), os.getenv('MY_MODE')) != ('7', 'a')"
        )
        plan.run("test", *PYTHON, code, pass_env=["STEP_*"])

    job = register(monkeypatch, job)
    plain = {"OMP_NUM_THREADS": "7", "MY_MODE": "a", "STEP_SIZE": "2", "LD_LIBRARY_PATH": "1"}
    secret = {"MY_TOKEN": "hunter2hunter2", "MY_URL": "https://hunter3@example.com/a"}
    with monkeypatch.context() as there:
        for name, value in {**plain, **secret, "UNREAD": "1"}.items():
            there.setenv(name, value)
        file = red(ci, job, "--set", "host.pass_env=MY_*")
    recorded = json.loads(file.read_bytes())["inputs"]["variables"]
    assert recorded.items() >= (plain | dict.fromkeys(secret, "***")).items()
    assert "UNREAD" not in recorded
    assert "hunter" not in file.read_text()
    assert "host.pass_env" in again(desk, file)
    monkeypatch.setenv("MKL_NUM_THREADS", "5")
    capsys.readouterr()
    assert again(desk, file, "--set", "host.pass_env=MY_*") == ""
    said = " ".join(capsys.readouterr().out.split())
    for text in ("OMP_NUM_THREADS=7", "STEP_SIZE=2", "MKL_NUM_THREADS was unset there"):
        assert text in said
    for text in ("MY_MODE was 'a'", "LD_LIBRARY_PATH was '1'"):
        assert f"{text} there. It needs trust" in said
    assert again(desk, file, *TRUST) == "job failed."


@pytest.mark.parametrize("name", ["repro.py", "repro.txt"])
def test_a_reporters_script_needs_trust(desk, ci, name):
    content = "raise SystemExit(1)"
    sha256 = hashlib.sha256(content.encode()).hexdigest()
    ci.write(f"inputs/{sha256}", content)
    member = {"name": name, "size": len(content), "sha256": sha256}
    inputs = {
        "python": "3.11.0",
        "settings": {"run_model.script": f"<root>/{name}"},
        "files": [{"place": f"<root>/{name}", "members": [member]}],
    }
    record = RunRecord("an-id", "run_model", None, "failed", inputs=inputs)
    error = again(desk, ci.write("run.json", json.dumps(record.to_json())), "--dry-run")
    assert "chooses code to run:\n    run_model.script=" in error
