"""Nothing that a run starts outlives it, or reaches the repository whose hook called it."""

import os
import subprocess
import sys

import pytest

from noxyard import OUT
from noxyard.core.runners.protocol import WholeCharacters
from tests.support.desk import PYTHON, alive

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the second mark")
SLEEPER = [*PYTHON, "import time; time.sleep(600)"]


@linux
def test_a_daemon_with_no_variables_is_ended(desk):
    def job(plan):
        start = (
            f"subprocess.Popen({SLEEPER}, env={{}}, start_new_session=True, stdout=-3, stderr=-3)"
        )
        plan.run("starter", *PYTHON, f"import subprocess; print({start}.pid)")

    assert not alive(int(desk.run(job).log("starter")))


@linux
@pytest.mark.needs("redis-server")
def test_redis_is_ended_although_it_overwrites_its_variables(desk):
    script = """redis-server --daemonize yes --port 0 --unixsocket s --pidfile "$0/pid" >/dev/null
        until [ -s "$0/pid" ]; do sleep 0.05; done; cat "$0/pid" """

    def job(plan):
        plan.run("starter", "sh", "-c", script, OUT, timeout_s=60)

    assert not alive(int(desk.run(job).log("starter")))


started = []


def start_and_look(ctx):
    started.append(subprocess.Popen(SLEEPER))
    ctx.log(os.environ.get("GIT_INDEX_FILE", "unset"))


def test_a_functions_own_subprocess_is_ended_and_no_other(desk):
    def job(plan):
        plan.call("starter", start_and_look)

    with subprocess.Popen(SLEEPER) as bystander:
        desk.run(job)
        spared = alive(bystander.pid)
        bystander.kill()
    assert spared
    assert started.pop().wait(5) != 0


def test_a_git_hooks_variables_reach_only_a_step_that_asks(desk, monkeypatch):
    monkeypatch.setenv("GIT_INDEX_FILE", "the-users")
    say = "import os; print(os.environ.get('GIT_INDEX_FILE', 'unset'))"

    def job(plan):
        plan.call("function", start_and_look)
        plan.run("command", *PYTHON, say)

    def hook(plan):
        plan.run("asking", *PYTHON, say, pass_env=["GIT_INDEX_FILE"])
        plan.run("other", *PYTHON, say)

    outcome, asked = desk.run(job), desk.run(hook)
    started.pop().wait(5)
    assert outcome.log("function") == outcome.log("command") == asked.log("other") == "unset\n"
    assert asked.log("asking") == os.environ["GIT_INDEX_FILE"] + "\n"


def test_a_character_is_passed_on_whole_and_no_byte_is_lost():
    whole, data = WholeCharacters(), "a€😀".encode() + b"\xff\xe2"
    pieces = [whole(bytes([each])) for each in data]
    assert [each for each in pieces if each] == [b"a", "€".encode(), "😀".encode(), b"\xff"]
    assert whole.held == b"\xe2"
