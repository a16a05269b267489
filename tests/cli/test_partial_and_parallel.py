"""`--only`, a bare `--shell`, and `nox -j`."""

from xml.etree import ElementTree

import nox
import pytest

from noxyard import Settings, Verdict, pipeline
from noxyard.core.runners.host import HostRunner
from tests.support.desk import PYTHON


def copy(ctx, file):
    (ctx.out / "copy").write_text(file.read_text())


def judge(file):
    return Verdict(True, "Looks right.")


@pytest.mark.parametrize(
    ("only", "skipped"), [("copy", ["judge"]), ("!copy", ["copy", "judge"]), ("*", [])]
)
def test_a_gate_that_was_left_out_or_is_stale_is_no_pass(desk, capsys, only, skipped):
    def job(plan):
        plan.gate("judge", judge, plan.call("copy", copy, desk.folder / "a.txt").out)

    desk.write("a.txt", "one")
    desk.run(job)
    desk.write("a.txt", "two")
    run = desk.run(job, "--only", only)
    folder = desk.workdir / "runs" / run.record.id
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    assert [case.get("name") for case in cases if case.find("skipped") is not None] == skipped
    assert (run.status, desk.record("job")["partial"]) == ("passed", bool(skipped))
    reports = [(folder / name).read_text("utf-8") for name in ("summary.md", "report.html")]
    for text in (capsys.readouterr().out.splitlines()[-1], *reports):
        assert ("partial" in text) == bool(skipped)


class Exits(Settings, table="exits"):
    code: int = 0


def test_a_bare_shell_has_the_options_of_the_run_that_failed(desk, monkeypatch):
    @pipeline(lite=Exits(), full=Exits(), runner="host")
    def job(plan, cfg):
        plan.run(
            "a", *PYTHON, f"raise SystemExit({cfg.code})", plan.profile, plan.inputs.wheel or "-"
        )

    opened = []
    monkeypatch.setattr(HostRunner, "open_shell", lambda _, spec: opened.append(spec.argv[-3:]))
    with monkeypatch.context() as then:
        then.setenv("NOXYARD_EXITS_CODE", "3")
        assert desk.run(job, "--profile", "lite", "--wheel", "pypi:1.22.0").status == "failed"
    desk.launch(job, options=["--shell"])
    desk.launch(job, options=["--shell", "--wheel", "pypi"])
    assert opened == [("raise SystemExit(3)", "lite", ref) for ref in ("pypi:1.22.0", "pypi")]


NOXFILE = """
import time
from pathlib import Path
from noxyard import Unkeyed, Verdict, pipeline, register

def meet(ctx, folder, variant):
    Path(folder, variant).touch()
    while len(list(Path(folder).glob("[ab]"))) < 2:
        ctx.sleep(0.02)

def shared(ctx, folder):
    with Path(folder, "count").open("a") as file:
        file.write("ran")
    time.sleep(0.5)

def judge(variant):
    time.sleep(0.5 if variant == "b" else 0)
    return Verdict(variant == "b", "Judged.")

@pipeline(variants=("a", "b"), parallel=True)
def job(plan):
    here = Unkeyed(str(plan.inputs.root))
    met = plan.call(f"meet-{plan.variant}", meet, here, plan.variant, timeout_s=200)
    once = plan.call("shared", shared, here, after=met)
    plan.gate(f"judge-{plan.variant}", judge, plan.variant, after=once)

register(job)
"""


@pytest.mark.skipif(not hasattr(nox.Session, "parallel"), reason="this nox has no -j")
def test_parallel_variants_share_a_step_and_one_latest_record(yard):
    yard.write("noxfile.py", NOXFILE)
    output = yard.fails("job -j 2").output
    assert (yard.folder / "count").read_text() == "ran"
    record = yard.record("job")
    assert record["status"] == "failed"
    assert {e["variant"]: e["status"] for e in record["variants"]} == {"a": "failed", "b": "passed"}
    titles = [line[:6] for line in output.splitlines() if line.startswith("job(")]
    assert titles == sorted(titles, key=titles.index), "each session's lines stay together"
    assert "\x1b" not in output
