"""`exclude_newer`, and a requirements file's own index, with the real uv."""

import os
import subprocess
import sys

import pytest

from noxyard import CheckoutKind, NoxyardError
from noxyard.core.environments import venvs
from tests.support import packages
from tests.support.desk import PYTHON

RELEASES = {
    ("loose", "1.0"): ("2020-01-01", ()),
    ("loose", "2.0"): ("2024-01-01", ()),
    ("pinned", "2.0"): ("2024-01-01", ("helper>=2", "loose")),
    ("helper", "1.0"): ("2020-01-01", ()),
    ("helper", "2.0"): ("2024-01-01", ()),
    ("torch", "1.0"): ("2020-01-01", ()),
    ("torch", "2.0"): ("2024-01-01", ()),
    ("late", "1.0"): ("2024-01-01", ()),
}


@pytest.fixture
def index(tmp_path, monkeypatch):
    with packages.index(tmp_path / "wheels") as server:
        for (name, version), (day, requires) in RELEASES.items():
            server.dates[packages.wheel(server.folder, name, version, requires=requires).name] = day
        packages.only_these_sources(monkeypatch, PIP_INDEX_URL=server.url)
        yield server


def install(desk, text, *options, date="2021-01-01"):
    file = desk.write("requirements.txt", text)

    def job(plan):
        plan.environment(
            "env", sys.executable, ["pinned==2.0"], requirements=[file], exclude_newer=date
        )

    return desk.run(job, *options)


def installed(outcome):
    return [line[3:] for line in outcome.log("env").splitlines() if line.startswith(" + ")]


def test_only_pins_torch_and_what_they_cannot_do_without_are_newer(desk, index):
    aged = install(desk, "loose\ntorch")
    assert installed(aged) == ["helper==2.0", "loose==1.0", "pinned==2.0", "torch==2.0"]
    today = install(desk, "loose\ntorch", "--set", "packages.exclude_newer=none")
    assert "loose==2.0" in installed(today)


def test_a_requirement_that_is_too_new_fails(desk, index):
    assert install(desk, "late").status == "failed"


def test_an_index_without_dates_is_used_with_a_warning(desk, index):
    index.dates.clear()
    outcome = install(desk, "late\nloose")
    assert "loose==2.0" in installed(outcome)
    assert "no upload date" in outcome.record.warnings[0]


def test_a_date_means_the_same_in_every_time_zone():
    assert venvs.cut_off_instant("2025-03-07") == "2025-03-08T00:00:00Z"
    assert venvs.cut_off_instant("2025-03-07T01:00:00+02:00") == "2025-03-06T23:00:00Z"
    with pytest.raises(NoxyardError, match="no date"):
        venvs.cut_off_instant("last week")


def test_a_mirror_does_not_displace_the_index_of_an_included_file(desk, index, tmp_path):
    with packages.index(tmp_path / "nightly") as nightly:
        packages.wheel(nightly.folder, "nightly", "1.0")
        desk.write("inner.txt", f"\ufeff-i {nightly.url}  # the feed\r\nnightly\r\n")
        assert "nightly==1.0" in installed(install(desk, "-r inner.txt", date=""))


@pytest.mark.needs("git")
def test_a_checkout_knows_its_day_and_steps_send_no_telemetry(desk, monkeypatch):
    desk.write("MARK", "")
    seen = []

    def job(plan):
        seen.append(plan.checkout(CheckoutKind("genai", "Demo", ("MARK",))).commit_date)
        say = "import os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
        plan.run("say", *PYTHON, say, remember=False)

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    assert desk.run(job).log("say") == "1\n"
    who = ("-c", "user.name=t", "-c", "user.email=t@example.invalid")
    env = {**os.environ, "GIT_COMMITTER_DATE": "2025-02-03T23:00:00-05:00"}
    for words in (["init", "-q"], [*who, "commit", "-qm", "start", "--allow-empty"]):
        subprocess.run(["git", *words], cwd=desk.folder, env=env, check=True)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    assert desk.run(job).log("say") == "0\n"
    assert (seen[0], seen[-1]) == (None, "2025-02-04")
