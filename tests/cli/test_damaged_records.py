"""A run record that is damaged, or comes from a newer noxyard, breaks no reader."""

import json
import subprocess
from pathlib import Path

import pytest

from noxyard.core.records import RunRecord
from noxyard.core.secrets import MASK, Secrets
from noxyard.core.verdict import Subject, Verdict
from noxyard.errors import NoxyardError
from noxyard.ort.release.approvals import Approvals

SAMPLE = Path(__file__).parents[1] / "project/stored/1/wheel-run/run.json"
NOXFILE = """
import sys
import noxyard
from noxyard.ort.under_test import under_test

@noxyard.pipeline()
def job(plan):
    "Fail."
    plan.run("test", sys.executable, "-c", "raise SystemExit(1)")

@noxyard.pipeline()
def wheel(plan):
    "Take a wheel."
    under_test(plan, False)

noxyard.register(job, wheel, "runs", "clean")
"""


def write_record(file, change):
    data = json.loads(SAMPLE.read_text())
    change(data)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(data))
    return file


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format=2), "newer noxyard"),
        (lambda d: d.update(format="1"), "at `format`"),
        (lambda d: d.update(status="timed_out"), "'timed_out' at `status`"),
        (lambda d: d.update(artifacts=None), "at `artifacts`"),
        (lambda d: d.update(steps=[7]), "at `steps[0]`"),
        (lambda d: d.pop("session"), "`session`"),
        (lambda d: d["facts"].update(gpus=[1]), "at `facts.gpus[0]`"),
        (lambda d: d["origin"].update(path=1), "at `origin.path`"),
        (lambda d: d["steps"][1]["made_by"].update(commit=5), "at `steps[1].made_by.commit`"),
        (lambda d: d["steps"][1]["verdict"].update(measures=[3]), "verdict.measures[0]`"),
    ],
)
def test_the_message_names_what_is_wrong(tmp_path, change, message):
    with pytest.raises(NoxyardError) as raised:
        RunRecord.read(write_record(tmp_path / "run.json", change))
    assert message in raised.value.message


def test_a_file_name_that_is_not_utf_8_is_no_damage(tmp_path):
    file = write_record(tmp_path / "run.json", lambda d: d.update(notes=["caf\udce9"]))
    assert RunRecord.read(file).notes == ["caf\udce9"]


def test_a_secret_that_spells_a_typed_value_leaves_the_record_readable():
    secrets = Secrets({})
    secrets.add("index")
    masked = secrets.mask(Verdict(True, "index", subject=Subject("index.whl", "", "index")))
    assert masked.subject == Subject(f"{MASK}.whl", "", "index")


def test_every_reader_says_so_and_goes_on(yard):
    yard.write("noxfile.py", NOXFILE)
    name = "29990101-000000-000000-job"
    write_record(yard.workdir / "runs" / name / "run.json", lambda d: d.update(artifacts=None))
    message = "is not a readable run record"
    assert message in yard.fails("job").output  # Pruning reads every record.
    assert message in yard.passes("runs").output
    shown = yard.passes("runs", "job")
    assert "test failed" in shown.stdout
    assert message in shown.stderr
    assert (
        message
        in yard.passes("job", "--shell", stdin=subprocess.DEVNULL, env={"SHELL": "sh"}).output
    )
    assert message in yard.fails("wheel", "--wheel", f"run:{name}").output
    yard.passes("clean", "--set", "clean.remove=runs")
    assert not (yard.workdir / "runs" / name).exists()


def test_an_unreadable_release_check_does_not_count_as_passed(tmp_path):
    (tmp_path / "approvals").mkdir()
    (tmp_path / "approvals" / "last-passed").write_text("digest")
    assert Approvals(tmp_path).withdrawn() == set()
    write_record(tmp_path / "runs/1-release_check/run.json", lambda d: d.update(status="new"))
    assert Approvals(tmp_path).withdrawn() == {"digest"}
