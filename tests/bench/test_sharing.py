"""Storing results, and pushing them to a real git server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from noxyard.errors import NoxyardError
from noxyard.ort.bench import history, steps
from noxyard.ort.bench.history import Provenance, Remote, amd_gpus
from tests.bench.context import Context
from tests.bench.histories import HEADER, case, text, write
from tests.transfer.gitserver import TOKEN, commit, files_holding, git, serve

pytestmark = pytest.mark.needs("git")

TIME = "2025-03-09T23:59:40-05:00"
STEM = "migraphx-result-detail-2025-03-10-04-59"


@pytest.fixture
def server(tmp_path):
    git(tmp_path, "init", "--bare", "-b", "trunk", "served/results.git")
    with serve(tmp_path / "served") as server:
        server.bare = server.root / "results.git"
        yield server


class Machine:
    def __init__(self, folder, server=None, branch="", token=TOKEN):
        folder.mkdir(exist_ok=True)
        self.folder, self.results = folder, folder / "results"
        remote = server and Remote(f"{server.url}/results.git", branch, "ours")
        self.where = steps.ResultStore(self.results, remote, token)

    def store(self, latency, time=TIME):
        ctx = Context(self.folder)
        (ctx.tmp / "detail.csv").write_bytes((text({case(): latency}) + HEADER).encode())
        steps.store(ctx, self.results, [ctx.tmp], Provenance(time, "", 2, ()), 1)
        return ctx.out

    def push(self):
        return steps.push(Context(self.folder), self.where, None, "the-retry-command")

    def report(self, stored=None):
        ctx = Context(self.folder)
        steps.report(ctx, self.where, 0.03, stored)
        return json.loads((ctx.out / "comparison.json").read_bytes())


def pushed(server, branch="trunk"):
    """The latency in each CSV of the branch."""
    files = git(server.bare, "ls-tree", "-r", "--name-only", branch).split()
    return {
        file: float(git(server.bare, "show", f"{branch}:{file}").split(",")[-5])
        for file in files
        if file.endswith(".csv")
    }


def test_a_run_is_stored_under_its_utc_minute_with_one_header_and_a_note(tmp_path):
    machine = Machine(tmp_path)
    machine.store(2.5)
    assert (machine.results / f"{STEM}.csv").read_text().count(HEADER) == 1
    note = json.loads((machine.results / f"{STEM}.json").read_bytes())
    assert (note["time"], note["versions"]) == (TIME, {"onnxruntime": "1.21.0"})
    assert note["hardware"]["cores"] == 2
    assert note["hardware"]["cpu"]


def test_runs_of_one_minute_never_replace_each_other(tmp_path):
    machine = Machine(tmp_path)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(machine.store, range(1, 13)))
    runs = history.read(history.entries(machine.results)).runs
    assert sorted(run.latencies[case()] for run in runs) == list(range(1, 13))
    assert runs[-1].name.file("") == f"{STEM}-12"


def test_amd_gpus_are_told_from_the_cpu_nodes(tmp_path):
    for node, simds in (("0", 0), ("1", 416)):
        (tmp_path / node).mkdir()
        (tmp_path / node / "properties").write_text(f"simd_count {simds}\ndevice_id 29711\n")
    assert amd_gpus(tmp_path) == ["AMD 0x740f, 416 SIMDs"]


@pytest.mark.parametrize("seeded", [False, True], ids=["empty repository", "with a commit"])
def test_two_runs_that_race_in_one_minute_both_land(tmp_path, server, seeded):
    if seeded:
        commit(tmp_path / "seed", {".gitignore": "*.csv\n", ".gitattributes": "* text=auto\n"})
        git(tmp_path / "seed", "push", server.bare, "main:trunk")
    git(server.bare, "config", "receive.denyNonFastForwards", "true")
    machines = [Machine(tmp_path / each, server) for each in "ab"]
    stored = [machine.store(latency) for machine, latency in zip(machines, (1, 2), strict=True)]

    # Neither may push until both have committed on the same parent.
    both, arrivals = threading.Barrier(2), iter(range(2))

    def meet(method, path):
        if path.endswith("git-receive-pack") and next(arrivals, None) is not None:
            both.wait(120)

    server.before = meet
    with ThreadPoolExecutor(2) as pool:
        assert all(verdict.passed for verdict in pool.map(Machine.push, machines))

    assert set(pushed(server)) == {f"ours/{STEM}.csv", f"ours/{STEM}-2.csv"}
    assert sorted(pushed(server).values()) == [1, 2]
    assert git(server.bare, "rev-list", "--count", "trunk") == str(2 + seeded)
    assert files_holding(tmp_path, TOKEN) == []
    # Each is judged on its own run, under whichever name that got.
    assert [
        m.report(s)["cases"][0]["latency_ms"] for m, s in zip(machines, stored, strict=True)
    ] == [1, 2]


def test_a_failed_push_keeps_the_result_and_a_retry_sends_it_once(tmp_path, server):
    Machine(tmp_path / "a").store(1)
    with pytest.raises(NoxyardError, match=r"Give a token.*the-retry-command") as caught:
        Machine(tmp_path / "a", server, token="not-the-token").push()
    assert "not-the-token" not in str(caught.value)

    machine = Machine(tmp_path / "a", server)
    git(server.bare, "config", "http.receivepack", "false")
    with pytest.raises(NoxyardError, match="git push failed"):
        machine.push()
    assert machine.report()["cases"][0]["latency_ms"] == 1

    git(server.bare, "config", "http.receivepack", "true")
    assert machine.push().summary.startswith("Pushed")
    (machine.results / ".noxyard-pushed.json").unlink()  # As if killed just after the push.
    assert machine.push().summary.startswith("Already")
    assert pushed(server) == {f"ours/{STEM}.csv": 1}


def test_a_result_that_the_team_removed_does_not_come_back(tmp_path, server):
    machine = Machine(tmp_path / "a", server)
    machine.store(99)
    machine.push()
    git(tmp_path, "clone", server.bare, "team")
    git(tmp_path / "team", "rm", f"ours/{STEM}.csv")
    commit(tmp_path / "team", {})
    git(tmp_path / "team", "push")
    machine.store(1, "2025-03-11T00:00:00+00:00")
    machine.push()
    assert list(pushed(server).values()) == [1]
    assert machine.report()["earlier_runs"] == 0


def test_history_and_accepted_levels_reach_a_machine_that_has_none(tmp_path, server):
    first, second = (Machine(tmp_path / each, server, branch="nightly") for each in "ab")
    write(first.results, [{case(): 10}] * 6 + [{case(): 15}])
    first.push()
    assert second.report()["counts"]["regressed"] == 1
    steps.accept(Context(tmp_path), second.where, 0.03, ["bert"])
    second.push()
    assert first.report()["counts"]["unchanged"] == 1
    assert len(pushed(server, "nightly")) == 7
