import os
import time

import pytest

from noxyard import NoxyardError
from noxyard.cli import sessions
from noxyard.tools.clean import clean
from tests.support import steps


def job(plan):
    plan.call("build", steps.appends, plan.state("tree"), "x")
    plan.call("cached", steps.write, "x" * 5000, shared=True)
    plan.artifact("pack", plan.call("text", steps.write, "x").out)


@pytest.fixture
def cleaning(desk, monkeypatch, tmp_path, capfd):
    # With no engine, so that other tests' images are not at stake.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    desk.run(job)

    def run(*settings, options=()):
        capfd.readouterr()
        args = [word for each in settings for word in ("--set", f"clean.{each}")]
        args = ("--cache-dir", str(desk.cache), *args, *options)
        sessions.launch("clean", clean, None, args, desk.noxfile, desk.folder)
        return capfd.readouterr().out

    return run


def test_alone_or_in_a_dry_run_it_only_shows(desk, cleaning):
    assert "Nothing was removed" in cleaning()
    assert "Would remove" in cleaning("remove=all", options=["--dry-run"])
    assert desk.run(job).ran == []


def test_it_removes_all_of_its_own_and_nothing_else(desk, cleaning):
    names = (
        "runs/mine/a",
        "state/mine/a",
        "steps/text/mine/a",
        "artifacts/mine/a",
        "bench-results/a",
    )
    mine = [desk.write(f".noxyard/{name}", "") for name in names] + [
        desk.write("../cache/mine/a", "")
    ]
    cleaning("remove=all")
    assert all(each.exists() for each in mine)
    assert not desk.artifact("pack").exists()
    assert len(desk.run(job).ran) == 4


def test_by_age(desk, cleaning):
    old = next(desk.cache.glob("steps/cached/*/text.txt"))
    for each in (old, old.parent):
        os.utime(each, (time.time() - 40 * 86400,) * 2)
    cleaning("older_than_days=30")
    assert desk.run(job).ran == ["cached"]


def test_by_size_the_oldest_goes_first(desk, cleaning):
    old = next(desk.cache.glob("steps/cached/*/text.txt"))
    for each in (old, old.parent):
        os.utime(each, (1, 1))
    total = sum(each.stat().st_size for each in desk.cache.glob("hashes/*")) + 5000
    said = cleaning("remove=caches", f"max_gib={(total - 1) / 2**30}")
    assert said.count("Removed") == 1
    assert not old.exists()


def test_the_largest_is_named_and_can_be_removed_alone(desk, cleaning):
    def big(plan):
        plan.call("large", steps.write, "x" * 500_000)

    desk.run(big)
    name = cleaning().partition("The largest:\n")[2].split()[2]
    assert name.startswith("steps/large/")
    for vague in ("steps/large", name[:-1], "outputs"):
        with pytest.raises(NoxyardError, match="names no single thing"):
            cleaning(options=[vague])
    assert desk.run(big).ran == []
    assert "Removed" in cleaning(options=[name])
    assert (desk.run(big).ran, desk.run(job).ran) == (["large"], [])
