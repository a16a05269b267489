"""A step sees a variable of the user's only if that is in its key, or cannot change a result."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from noxyard import Verdict
from tests.support.desk import Desk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def seen(outcome, step="env"):
    return dict(line.partition("=")[::2] for line in outcome.log(step).splitlines())


def show(plan):
    plan.run("env", "env")


def set_all(monkeypatch, names, value):
    for name in names:
        monkeypatch.setenv(name, value)


def test_other_variables_are_held_back_and_rerun_nothing(desk, monkeypatch):
    names = {"SKIP_SLOW", "LC_ALL", "TWINE_USERNAME"}
    set_all(monkeypatch, names, "C")
    assert not names & seen(desk.run(show)).keys()
    set_all(monkeypatch, names, "POSIX")
    assert desk.run(show).ran == []


def test_the_way_to_the_network_is_passed_and_is_no_input(desk, monkeypatch):
    names = {"no_proxy", "SSH_AUTH_SOCK", "GIT_SSH_COMMAND", "HF_TOKEN", "CONDA_EXE", "SYSTEMROOT"}
    quiet = {"UV_PYTHON_DOWNLOADS": "never", "AWS_EC2_METADATA_DISABLED": "true"}
    set_all(monkeypatch, names, "one")
    for name, value in quiet.items():
        monkeypatch.setenv(name, value)
    got = seen(desk.run(show))
    assert names <= got.keys()
    assert (quiet | {"ORT_DISABLE_TELEMETRY": "1"}).items() <= got.items()
    set_all(monkeypatch, names, "two")
    assert desk.run(show).ran == []


def test_an_upload_gets_its_login(desk, monkeypatch):
    monkeypatch.setenv("TWINE_USERNAME", "me")

    def job(plan):
        plan.run("env", "env", publishes=True)

    assert seen(desk.run(job))["TWINE_USERNAME"] == "me"


@pytest.mark.parametrize("name", ["ORT_X", "PYTHONOPTIMIZE", "CUDA_MODULE_LOADING", "MY_X"])
def test_what_can_change_a_result_is_passed_and_reruns(desk, monkeypatch, name):
    desk.run(show, "--set=host.pass_env=MY_*")
    monkeypatch.setenv(name, "1")
    outcome = desk.run(show, "--set=host.pass_env=MY_*")
    assert seen(outcome)[name] == "1"
    assert outcome["env"].reason == f"the variable {name} changed"


def test_a_secret_is_in_no_key(desk, monkeypatch):
    def job(plan):
        plan.run("env", "env", pass_env=["MY_TOKEN"])

    for value, ran in (("first-0123", ["env"]), ("second-0123", [])):
        monkeypatch.setenv("MY_TOKEN", value)
        assert desk.run(job).ran == ran


@pytest.mark.parametrize(
    ("name", "file"),
    [("LD_LIBRARY_PATH", "libx.so.1"), ("PYTHONPATH", "a/b.py"), ("CUDA_HOME", "include/x.h")],
)
def test_folders_count_by_what_they_lead_to(tmp_path, monkeypatch, name, file):
    def job(plan):
        plan.run("read", "sh", "-c", f'cat "${name}/{file}"')

    def on(machine, text):
        desk = Desk(tmp_path / machine)
        (path := tmp_path / f"{machine}-folder" / file).parent.mkdir(parents=True)
        path.write_text(text)
        monkeypatch.setenv(name, str(tmp_path / f"{machine}-folder"))
        monkeypatch.setenv("HOME", str(tmp_path / f"{machine}-home"))
        return desk.run(job, f"--set=cache.remote={tmp_path}/shared", "--set=cache.push=true").ran

    assert [on("a", "same"), on("b", "same"), on("c", "other")] == [["read"], [], ["read"]]


def test_the_path_counts_by_the_programs_that_a_script_finds(desk, tmp_path, monkeypatch):
    def job(plan):
        plan.run("script", "sh", "-c", "tool")

    for program, status in (("true", "passed"), ("false", "failed")):
        (tmp_path / program).mkdir()
        shutil.copy(shutil.which(program), tmp_path / program / "tool")
        monkeypatch.setenv("PATH", f"{tmp_path / program}:{os.environ['PATH']}")
        assert desk.run(job).status == status


def looks(ctx):
    with ThreadPoolExecutor() as pool:
        in_a_thread = pool.submit(os.getenv, "FLAVOUR").result()
    child = subprocess.check_output("echo ${FLAVOUR:-None}", shell=True, text=True)
    ctx.log(f"{os.getenv('FLAVOUR')} {dict(os.environ).get('FLAVOUR')} {in_a_thread} {child}")


def test_a_function_its_threads_and_its_children_follow_the_rule(desk, monkeypatch):
    asked = []

    def job(plan):
        plan.call("looks", looks)
        plan.call("asks", looks, pass_env=asked)
        plan.run("env", "env", pass_env=["FLAVOUR"])

    monkeypatch.setenv("FLAVOUR", "mint")
    outcome = desk.run(job)
    assert outcome.log("looks").split() == ["None"] * 4
    assert seen(outcome)["FLAVOUR"] == "mint"
    assert subprocess.check_output(["printenv", "FLAVOUR"]) == b"mint\n"
    asked.append("FLAVOUR")
    assert desk.run(job).log("asks").split() == ["mint"] * 4
    monkeypatch.setenv("FLAVOUR", "lime")
    assert {"looks", "asks"} <= set(desk.run(job).ran)


def wants_flavour():
    return Verdict(True, os.environ["FLAVOUR"])


@pytest.mark.parametrize("is_gate", [False, True])
def test_a_failure_names_the_variable_that_was_held_back(desk, monkeypatch, is_gate):
    def job(plan):
        if is_gate:
            plan.gate("step", wants_flavour)
        else:
            plan.run("step", "sh", "-uc", "echo $FLAVOUR")

    monkeypatch.delenv("FLAVOUR", raising=False)
    assert not desk.run(job)["step"].hints
    monkeypatch.setenv("FLAVOUR", "mint")
    (hint,) = desk.run(job)["step"].hints
    assert "pass_env=['FLAVOUR'], or set host.pass_env=FLAVOUR" in hint
    assert desk.run(job, "--set=host.pass_env=FLAVOUR").status == "passed"


def test_a_step_that_takes_every_variable_is_still_skipped(desk, monkeypatch):
    monkeypatch.setenv("FLAVOUR", "mint")
    assert seen(desk.run(show, "--set=host.pass_env=*"))["FLAVOUR"] == "mint"
    assert desk.run(show, "--set=host.pass_env=*").ran == []
