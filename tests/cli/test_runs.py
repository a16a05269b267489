"""The `runs` session."""

import shlex
import sys

import pytest

from noxyard.core.files import write_json
from noxyard.core.records import RunRecord, StepRecord
from noxyard.core.report.files import write_reports
from tests.report.samples import failed_run, logged

LOG = b"".join(b"line %d\n" % n for n in range(5000))


@pytest.fixture
def history(yard):
    def keep(name, make):
        folder = yard.workdir / "runs" / name
        folder.mkdir(parents=True)
        run = make(folder)
        write_json(folder / "run.json", run.to_json())
        write_reports(run, folder)

    def passed(folder):
        step = StepRecord("convert", "ran", "new", 1, logged(folder, "convert", LOG))
        started = "2026-01-03T00:00:00+00:00"
        return RunRecord(folder.name, "llama2", "lite", "passed", [step], "int4", started=started)

    keep("a-newer", passed)
    keep("a-older", failed_run)
    yard.write(".noxyard/runs/damaged/run.json", '{"format": 1, "steps": [')
    begun = RunRecord("killed", "smoke", None, "cancelled", started="2026-01-01T00:00:00+00:00")
    write_json(yard.workdir / "runs" / "killed" / "run.json", begun.to_json())
    return yard


def test_no_runs_yet(yard):
    assert "There are no runs" in yard.passes("runs").stdout


def test_the_list_survives_damaged_runs(history):
    lines = [" ".join(line.split()) for line in history.passes("runs").stdout.splitlines()]
    assert lines[1].startswith("killed unfinished")
    assert lines[2].startswith("a-older failed full Jan ")
    assert lines[2].endswith("1m 31s at build, transcript, unit tests")
    assert lines[3].startswith("a-newer passed lite")
    assert "is not a readable run record" in lines[4]


def test_a_sessions_newest_run(history):
    shown = history.passes("runs", "--set", "runs.show=whisper").stdout
    assert "build failed: ninja exited with status 1." in shown
    assert str(history.workdir / "runs" / "a-older" / "copy") in shown


def test_a_whole_log_and_nothing_else(history):
    assert history.passes("runs", "--set", "runs.step=convert").stdout == LOG.decode()


def test_every_log(history):
    shown = history.passes("runs", "--set", "runs.show=a-o", "--set", "runs.step=*").stdout
    assert shown.startswith("==> convert\nok\n==> build\n")


@pytest.mark.needs("posix")
def test_the_report_opens_in_the_users_browser(history):
    browser = history.write("browser.py", "import sys; print('browsing', sys.argv[1])")
    env = {"BROWSER": shlex.join([sys.executable, str(browser), "%s"])}
    page = history.workdir / "runs" / "a-newer" / "report.html"
    assert page.as_uri() in history.passes("runs", "--set", "runs.open=true", env=env).stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["runs.show=wisper"], "There is no run wisper. Did you mean whisper?"),
        (["runs.show=smoke"], "Run killed is still going, or it was killed."),
        (["runs.show=a-"], "2 runs start with a-."),
        (["runs.step=convret"], "has no step convret. Did you mean convert?"),
        (["runs.show=whisper", "runs.step=model"], "has no log of model (model: skipped)"),
    ],
)
def test_what_is_not_there(history, settings, message):
    assert message in history.fails("runs", *(f"--set={each}" for each in settings)).output
