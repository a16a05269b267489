"""Two machines, with the project at different paths, and a cache between them."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from noxyard import OUT, Needs, Picture, Secret, Verdict, call
from noxyard.core.facts import Facts, instruction_sets
from noxyard.core.gpus import Gpu
from noxyard.core.references import Unkeyed
from noxyard.core.store import shared
from tests.cache import servers
from tests.support import steps
from tests.support.desk import PYTHON, Desk


def compile_(ctx, source, tree):
    (tree / "object").write_text(source.read_text())
    (ctx.out / "objects").write_text(source.read_text() * 1000)


def link(ctx, objects, _tree):
    """Its output differs each time, as a wheel with timestamps does."""
    (ctx.out / "bin").mkdir()
    (ctx.out / "bin/tool").write_text(f"{objects.read_text()[:3]} {os.urandom(8).hex()}")
    (ctx.out / "bin/tool").chmod(0o750)


def tried(tool):
    return Verdict(True, tool.read_text(), pictures=(Picture("it", str(tool)),))


def job(plan):
    tree = plan.state("tree")
    objects = plan.call("compile", compile_, plan.inputs.root / "main.c", tree)
    linked = plan.call("link", link, objects.out / "objects", tree)
    gate = plan.gate("smoke", tried, linked.out / "bin/tool")
    plan.artifact("tool", linked.out, after=[gate])


class Team:
    def __init__(self, folder):
        self.folder, self.count = folder, 0
        self.files = folder / "server/files/team"
        self.remote = self.files

    def machine(self):
        self.count += 1
        self.desk = Desk(self.folder.joinpath(*["else where"] * self.count))
        self.desk.write("main.c", "one")
        return self.desk

    def options(self, *settings):
        return [f"--set=cache.{each}" for each in (f"remote={self.remote}", *settings)]

    def run(self, *settings, body=job):
        """On a fresh machine."""
        return self.machine().run(body, *self.options(*settings))

    def push(self, *settings, body=job):
        return self.run("push=true", *settings, body=body)

    def entry(self, text):
        return next(each for each in self.files.glob("ac/*") if text in each.read_text())

    def archive(self, text):
        return next(each for each in self.files.glob("cas/*") if text.encode() in each.read_bytes())


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


@pytest.fixture(
    params=[
        "folder",
        pytest.param("nginx", marks=pytest.mark.needs("nginx")),
        pytest.param("s3", marks=pytest.mark.needs("rclone")),
    ]
)
def served(request, team, monkeypatch):
    team.kind = request.param
    if request.param == "folder":
        yield team
    elif request.param == "nginx":
        monkeypatch.setenv("CACHE_TOKEN", servers.TOKEN)
        with servers.nginx(team.folder / "server") as team.remote:
            yield team
    else:
        with servers.s3(team.folder / "server") as variables:
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            team.remote = "s3://team"
            yield team


def counts(outcome):
    return [outcome.record.cache[name] for name in ("hits", "misses", "pushes")]


def test_a_fresh_machine_builds_nothing_and_fetches_only_what_it_needs(served, capfd):
    first = served.push()
    made = (served.desk.artifact("tool") / "bin/tool").read_text()
    second = served.run()
    assert (counts(first), counts(second), second.ran) == ([0, 3, 3], [3, 0, 0], ["artifact:tool"])
    tool = served.desk.artifact("tool") / "bin/tool"
    assert tool.read_text() == made == second["smoke"].verdict.summary
    assert os.name == "nt" or tool.stat().st_mode & 0o777 == 0o750
    assert len(second["smoke"].verdict.pictures) == 1
    assert not list(served.desk.workdir.glob("steps/compile/*/objects"))
    shown = capfd.readouterr().out
    assert f"it is in the shared cache (run {first.record.id})" in shown
    assert "hits: 3, misses: 0, pushes: 0" in shown
    again = served.desk.run(job)
    assert (again.ran, again.record.warnings) == ([], [])


def test_a_refused_push_fails_the_session(served, monkeypatch):
    if served.kind == "folder":
        served.remote = served.machine().folder / "main.c/cache"
    monkeypatch.setenv("CACHE_TOKEN", "only-for-reading")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret-key")
    outcome = served.push()
    assert (outcome.status, outcome["artifact:tool"].status) == ("failed", "ran")
    assert "refused a push" in outcome.record.error


def test_another_pass_repeats_no_step_that_has_run(team, capfd):
    def announced(plan):
        plan.run("announce", *PYTHON, "", publishes=True)
        job(plan)

    team.push(body=announced)
    for archive in team.files.glob("cas/*"):
        archive.unlink()
    capfd.readouterr()
    outcome = team.run(body=announced)
    said = capfd.readouterr().out
    assert (outcome.status, outcome["link"].reason) == ("passed", "its output could not be fetched")
    assert re.findall(r"(?m)^\[\d/5\] (\S+) (?:ran|passed)", said) == list(outcome.statuses)
    assert (said.count("==> announce"), said.count("/5] ")) == (1, 5)


def test_reading_is_the_default_and_an_earlier_result_is_pushed_when_asked(team):
    team.files.mkdir(parents=True)
    assert (counts(team.run()), list(team.files.iterdir())) == ([0, 3, 0], [])
    pushing = team.options("push=true")
    assert [counts(team.desk.run(job, *pushing))[2] for _ in range(2)] == [3, 0]


@pytest.mark.parametrize(("head", "pushes"), [("stranger/ort", 0), (None, 0), ("team/ort", 3)])
def test_a_forks_pull_request_never_writes(team, monkeypatch, head, pushes):
    sides = {
        "head": {"repo": head and {"full_name": head}},
        "base": {"repo": {"full_name": "team/ort"}},
    }
    event = team.machine().write("event.json", json.dumps({"pull_request": sides}))
    monkeypatch.setenv("GITHUB_EVENT_NAME", "pull_request_target")
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event))
    outcome = team.push()
    assert (outcome.status, counts(outcome)[2]) == ("passed", pushes)


def cut(file):
    file.write_bytes(file.read_bytes()[:1100])


def flipped(file):
    file.write_bytes(file.read_bytes().replace(b"one ", b"two "))


@pytest.mark.parametrize("damage", [cut, flipped, os.remove])
def test_a_lost_output_is_built_again_and_its_gate_sees_the_new_one(team, damage):
    team.push()
    damage(team.archive("out/bin/tool"))
    outcome = team.run()
    assert (outcome.status, outcome.ran) == (
        "passed",
        ["compile", "link", "smoke", "artifact:tool"],
    )
    assert outcome["smoke"].verdict.summary == (team.desk.artifact("tool") / "bin/tool").read_text()
    assert "result of link was not used" in outcome.record.warnings[0]


@pytest.mark.parametrize("text", ["", "[1]", '{"format": 1, "entry": {}}', None])
def test_a_damaged_entry_is_a_miss_with_a_warning(team, text):
    team.push()
    entry = team.entry("one ")
    entry.write_text(entry.read_text().replace("one ", "two ") if text is None else text)
    outcome = team.run()
    assert (outcome.status, outcome.ran) == ("passed", ["smoke", "artifact:tool"])
    assert "its entry is damaged" in outcome.record.warnings[0]


@pytest.mark.parametrize("listening", [False, True])
def test_a_cache_that_does_not_answer_is_a_miss_with_one_warning(team, monkeypatch, listening):
    monkeypatch.setattr(shared, "LOOK_UP_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        team.remote = f"http://me:a-long-password@127.0.0.1:{silent.getsockname()[1]}"
        outcome = team.push()
    (warning,) = outcome.record.warnings
    assert (outcome.status, "out of reach" in warning) == ("passed", True)
    assert "password" not in json.dumps(outcome.record.to_json())


@pytest.mark.needs("ssh-keygen")
def test_with_a_public_key_only_what_its_owner_signed_is_used(team, tmp_path, monkeypatch):
    for name in ("ours", "theirs"):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    public = f"public_key={(tmp_path / 'ours.pub').read_text()}"
    team.push()
    team.run()
    unsigned = team.desk.run(job, *team.options(public))  # Also what it fetched before.
    assert ("link" in unsigned.ran, "not signed" in unsigned.record.warnings[0]) == (True, True)
    assert "CACHE_SIGNING_KEY is not set" in team.push(public).record.error
    monkeypatch.setenv("CACHE_SIGNING_KEY", (tmp_path / "theirs").read_text())
    assert "is not the private key" in team.push(public).record.error
    monkeypatch.setenv("CACHE_SIGNING_KEY", (tmp_path / "ours").read_text())
    team.push(public)
    monkeypatch.delenv("CACHE_SIGNING_KEY")
    assert counts(team.run(public)) == [3, 0, 0]


def leaks(ctx, secret):
    (ctx.out / "config").write_text(f"token = {secret}")


def test_what_is_never_shared(team, monkeypatch):
    monkeypatch.setenv("PLANTED", "a-planted-secret")
    monkeypatch.setenv("UV_OFFLINE", "1")

    def body(plan):
        root = plan.inputs.root
        plan.environment("environment", sys.executable)
        plan.call("measurement", steps.write, "a", remember=False)
        plan.call("kept out", steps.write, "b", share=False)
        plan.call("unhashed", steps.names, plan.folder(root))
        plan.call("racy", steps.edits_and_restores, root / "main.c")
        plan.call("secret", leaks, Secret("PLANTED"))
        plan.gate("failed", steps.exit_is, 1, 0)

    outcome = team.push(body=body)
    assert len(outcome.ran) == 6
    assert list(team.files.rglob("*")) == []
    assert "The result of secret was not shared: it holds a secret." in outcome.record.warnings


def test_a_plan_can_refuse_shared_results_even_those_that_are_here(team):
    def release(plan):
        plan.use_shared_cache = False
        job(plan)

    team.push()
    team.run()
    assert len(team.desk.run(release, *team.options()).ran) == 4


def test_a_failure_here_is_not_hidden_by_a_pass_from_elsewhere(team, monkeypatch):
    def body(plan):
        plan.run("flaky", *PYTHON, "import os; raise SystemExit('AWS_BROKEN' in os.environ)")

    team.push(body=body)
    monkeypatch.setenv("AWS_BROKEN", "1")  # Logins reach a step, and are in no key.
    desk = team.machine()
    assert desk.run(body, *team.options(), "--force").status == "failed"
    assert desk.run(body, *team.options()).status == "failed"


def test_another_architecture_or_driver_shares_nothing(team, monkeypatch):
    def body(plan):
        plan.gate("gate", steps.exit_is, 0, 0, needs=Needs(gpu=True))

    def on(machine, driver):
        monkeypatch.setattr(Facts, "machine", machine)
        monkeypatch.setattr(Facts, "gpus", (Gpu("H100", 2**36, driver, "9.0"),))
        return team.push(body=body).ran

    machines = [("x86_64", "580"), ("aarch64", "580"), ("x86_64", "590"), ("x86_64", "580")]
    assert [on(*each) for each in machines] == [["gate"], ["gate"], ["gate"], []]


def is_outdated(file):
    return "" if file.read_text() == os.environ["WANTED"] else "it is outdated"


def test_a_recheck_judges_a_shared_result_with_no_fetch(team, monkeypatch):
    def body(plan):
        plan.call("step", steps.write, "a", recheck=call(is_outdated, OUT / "text.txt"))

    team.push(body=body)
    team.archive("text.txt").unlink()
    monkeypatch.setenv("WANTED", "a")
    assert team.run(body=body).ran == []
    monkeypatch.setenv("WANTED", "b")
    assert team.run(body=body)["step"].reason == "it is outdated"


def test_a_dry_run_says_what_would_be_fetched_and_writes_nothing(team, capfd):
    team.push()
    desk = team.machine()
    capfd.readouterr()
    desk.launch(job, options=[*team.options(), "--dry-run", "--json"])
    planned = json.loads(capfd.readouterr().out)["steps"]
    assert [step["name"] for step in planned if step["will_fetch"]] == ["link"]
    assert [step["name"] for step in planned if step["will_run"]] == ["artifact:tool"]
    assert not desk.workdir.exists()


def test_a_ci_jobs_folder_serves_when_no_remote_is_set_and_stays_within_its_size(team, monkeypatch):
    monkeypatch.setenv("CI_RESULTS_FOLDER", str(team.files))
    team.machine().run(job)
    assert team.machine().run(job).ran == ["artifact:tool"]
    size = sum(each.stat().st_size for each in team.files.glob("*/*"))
    team.desk.write("main.c", "two")
    team.desk.run(job, f"--set=cache.remote_max_gib={1.2 * size / 2**30}")
    assert sum(each.stat().st_size for each in team.files.glob("*/*")) <= 1.2 * size
    assert team.entry("two ")
    monkeypatch.setenv("CI_RESULTS_MIB", "1")  # The share that a generated job is given.
    team.desk.write("main.c", random.Random(0).randbytes(2**21).hex())
    team.desk.run(job)
    assert sum(each.stat().st_size for each in team.files.glob("*/*")) <= 2**20


def test_a_cache_that_is_set_up_wrongly_is_not_silent(team):
    assert "out of reach" in team.run().record.warnings[0]
    assert "not set" in team.desk.run(job, "--set=cache.push=true").record.warnings[0]
    assert "s3://" in team.desk.run(job, "--set=cache.remote=ftp://127.0.0.1/x").record.error


def test_a_url_that_cannot_be_parsed_is_named_without_its_password(team):
    error = team.machine().run(job, "--set=cache.remote=http://me:pa[ss@127.0.0.1/x").record.error
    assert "http://127.0.0.1/x is not a valid URL" in error
    assert "pa[ss" not in error


@pytest.mark.parametrize("damage", ['{"entry": 5}', "[" * 100_000], ids=["a number", "nested"])
def test_a_damaged_entry_does_not_stop_the_trimming_of_a_folder(team, damage):
    (team.files / "ac").mkdir(parents=True)
    (team.files / "ac" / ("0" * 64)).write_text(damage)
    assert team.push("remote_max_gib=1").status == "passed"


def flaky(plan):
    chance = Unkeyed((Chance.fails, Chance.waits))
    plan.call("flaky", by_chance, plan.inputs.root / "main.c", chance, timeout_s=Chance.timeout_s)


class Chance:
    fails, waits, timeout_s = False, False, 60


def by_chance(ctx, source, chance):
    fails, waits = chance
    (ctx.out / "note").write_text(source.with_name("beside").read_text())
    if waits:
        ctx.run([*PYTHON, "import time; time.sleep(60)"])
    assert not fails


def attempt(team, *options, push=False, beside="a", desk=None):
    if desk is None:
        desk = team.machine()
        desk.write("beside", beside)
    return desk.run(flaky, *team.options(f"push={str(push).lower()}"), *options)["flaky"]


def test_a_pushers_failure_withdraws_the_pass_until_a_later_one_is_pushed(served, monkeypatch):
    attempt(served, push=True)
    maker = served.desk
    assert attempt(served).skip == "shared"
    taker = served.desk
    monkeypatch.setattr(Chance, "fails", True)
    assert attempt(served, "--force").status == "failed"
    assert attempt(served, desk=taker).status == "skipped"
    assert attempt(served, "--force", push=True).status == "failed"
    for desk, push in ((None, False), (taker, False), (maker, True)):
        again = attempt(served, desk=desk, push=push)
        assert (again.status, "withdrawn" in again.reason) == ("failed", True)
    monkeypatch.setattr(Chance, "fails", False)
    assert attempt(served, push=True).status == "ran"
    assert attempt(served).skip == "shared"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux finds a step's inputs.")
def test_a_withdrawal_outlasts_a_pass_with_other_found_inputs(team, monkeypatch):
    attempt(team, push=True)
    maker = team.desk
    attempt(team)
    taker = team.desk
    monkeypatch.setattr(Chance, "fails", True)
    attempt(team, "--force", push=True)
    monkeypatch.setattr(Chance, "fails", False)
    attempt(team, push=True, beside="b")
    assert attempt(team, desk=taker).status == "ran"
    assert attempt(team, desk=maker, push=True).status == "ran"


def test_a_timeout_or_a_failure_with_other_found_inputs_withdraws_nothing(team, monkeypatch):
    attempt(team, push=True)
    monkeypatch.setattr(Chance, "fails", True)
    assert attempt(team, push=True, beside="b").status == "failed"
    monkeypatch.setattr(Chance, "waits", True)
    monkeypatch.setattr(Chance, "timeout_s", 0.3)
    assert "timed out" in attempt(team, "--force", push=True).error
    assert attempt(team).skip == "shared"


def test_a_pusher_with_other_found_inputs_replaces_the_entry_even_when_it_skips(team):
    attempt(team, push=True)
    assert attempt(team, beside="b").status == "ran"
    assert attempt(team, desk=team.desk, push=True).skip == "unchanged"
    assert [attempt(team, beside=each).status for each in "ba"] == ["skipped", "ran"]


@pytest.mark.needs("ssh-keygen")
def test_a_withdrawal_counts_only_with_the_signature(team, tmp_path, monkeypatch):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    public = f"--set=cache.public_key={(tmp_path / 'key.pub').read_text()}"
    seen = []
    for signs in (False, True):
        monkeypatch.setattr(Chance, "fails", False)
        monkeypatch.setenv("CACHE_SIGNING_KEY", (tmp_path / "key").read_text())
        attempt(team, public, push=True)
        attempt(team, public)
        taker = team.desk
        monkeypatch.setattr(Chance, "fails", True)
        if not signs:
            monkeypatch.delenv("CACHE_SIGNING_KEY")
        attempt(team, "--force", push=True)
        seen.append(attempt(team, public, desk=taker).status)
    assert seen == ["skipped", "failed"]


def points_at(ctx, source, itself):
    (ctx.out / "copy").write_text(source.read_text())
    (ctx.out / "path").write_text(str(ctx.out / "copy" if itself else source))


def follows(ctx, pointer, _word):
    ctx.log(Path(pointer.read_text()).read_text())


@pytest.mark.parametrize("itself", [False, True])
def test_an_output_with_the_writers_paths_is_fetched_only_where_they_hold(team, itself):
    def body(word):
        def pipeline(plan):
            made = plan.call("configure", points_at, plan.inputs.root / "main.c", itself)
            plan.call("compile", follows, made.out / "path", word, watch=False)

        return pipeline

    team.push(body=body("a"))
    shutil.rmtree(team.desk.workdir)
    here = team.desk.run(body("b"), *team.options())
    assert (here.status, "configure" in here.ran) == ("passed", itself)
    assert team.run(body=body("a")).ran == []
    elsewhere = team.run(body=body("b"))
    assert (elsewhere.status, elsewhere.ran) == ("passed", ["configure", "compile"])
    assert "it holds the path of" in elsewhere.record.warnings[0]


def test_a_path_is_found_across_two_reads_and_the_scratch_folders_is_harmless(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "file").write_text(f"{out}.tmp/x".ljust(2**20 - 3) + "/some/project")
    places = {"project": "/some/project", "own": str(out), "other": "/other"}
    assert list(shared.places_in(out, places, lambda: None)) == ["project"]


def test_what_runs_on_one_processor_says_nothing_of_another(team, monkeypatch):
    def body(plan):
        plan.gate("runs", steps.exit_is, 0, 0, needs=Needs(processor=True))
        plan.gate("plain", steps.exit_is, 0, 0)

    def on(flags):
        monkeypatch.setattr(Facts, "processor", instruction_sets(["model: 1", f"flags\t: {flags}"]))
        return team.push(body=body).ran

    machines = ["sse2 avx2", "sse2", "avx2 hypervisor sse2"]
    assert [on(each) for each in machines] == [["runs", "plain"], ["runs"], []]
