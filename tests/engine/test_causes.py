"""A failure's headline is the line of its log that says why."""

import sys

import pytest

from noxyard.core import files
from noxyard.core.actions.execution import cause_in
from tests.support.desk import PYTHON

NOISE = ["loading", "step 1", "step 2", "step 3"]
TRACEBACK = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*TRACEBACK, "TypeError: no scalar", "fusion:  44%| 8/18"], "TypeError: no scalar"),
        ([*TRACEBACK[1:], "pkg.Odd: its start was cut off"], "pkg.Odd: its start was cut off"),
        ([*TRACEBACK, "KeyError: 1", "", "During handling:", *TRACEBACK, "Stop: 2"], "Stop: 2"),
        ([*TRACEBACK, "KeyError: survived", "fatal: no repository"], "fatal: no repository"),
        ([*TRACEBACK, "ImportError: ", "It needs libfoo."], "ImportError: It needs libfoo."),
        (["tool.py: error: unknown flag -x", "bye"], "tool.py: error: unknown flag -x"),
        (["a.cc(3): error C2065: 'x'"], "a.cc(3): error C2065: 'x'"),
        (["build [ERROR] - No protoc."], "build [ERROR] - No protoc."),
        (["sh: 1: cmake: not found"], "sh: 1: cmake: not found"),
        (["  \u00d7 No solution found:", "  Because a"], "\u00d7 No solution found: Because a"),
        (["0 errors: all is well", "no error was found"], ""),
    ],
)
def test_the_last_error_is_the_cause(lines, cause):
    assert cause_in([*NOISE, *lines]) == cause


def test_a_compilers_first_error_wins_over_the_build_scripts_traceback():
    tail = [*TRACEBACK, "subprocess.CalledProcessError: status 1"]
    assert cause_in(tail, "a.cc:1:1: error: no x\n  x;") == "a.cc:1:1: error: no x"
    assert cause_in(tail, "CMake Error at a:1:\n  No zlib") == "CMake Error at a:1: No zlib"


def test_a_short_log_is_its_own_cause_and_a_long_line_is_cut():
    assert cause_in(["Give a checkout."]) == "Give a checkout."
    assert cause_in([]) == cause_in(["a result", "another"]) == ""
    assert len(cause_in(["error: " + "x" * 5000])) == 300


def test_every_report_leads_with_it_and_the_launchers_frames_are_gone(desk, capfd):
    tool = desk.write("tool.py", "import no_such_module")

    def job(plan):
        launch = files.shipped_folder("scripts") / "ort/launch.py"
        plan.run("convert", sys.executable, launch, "--script", tool)

    outcome = desk.run(job)
    cause, shown = "ModuleNotFoundError: No module named 'no_such_module'", capfd.readouterr().out
    assert f"convert failed: {cause}" in shown
    assert outcome["convert"].error.endswith("exited with status 1.")
    assert outcome["convert"].error in shown
    frames = [line for line in outcome.log("convert").splitlines() if line.startswith("  File")]
    assert frames == [f'  File "{tool}", line 1, in <module>']
    junit = (desk.workdir / "runs" / outcome.record.id / "junit.xml").read_text("utf-8")
    assert f'message="{cause}"' in junit


def test_a_timeout_is_not_blamed_on_the_log(desk):
    def job(plan):
        code = "import time; print('error: harmless', flush=True); time.sleep(60)"
        plan.run("wait", *PYTHON, code, timeout_s=0.5)

    assert desk.run(job)["wait"].problem == "It timed out after 0.5 s."


def divide(ctx):
    return 1 / 0


def test_a_functions_traceback_starts_in_the_function(desk):
    def job(plan):
        plan.call("divide", divide)

    assert desk.run(job).log("divide").count("  File ") == 1
