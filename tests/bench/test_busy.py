"""Runs on a busy machine. No test here needs an idle one."""

import json
import os
import random
import runpy
import subprocess
import sys
from collections import namedtuple
from datetime import timedelta

import psutil
import pytest

from noxyard.core import files
from noxyard.ort.bench import history, measuring, steps
from noxyard.ort.bench.compare import compare
from noxyard.ort.bench.history import Provenance
from tests.bench.context import Context
from tests.bench.histories import START, case, noisy, text

SCRIPTS = files.shipped_folder("scripts") / "bench"


def stored(folder, *runs):
    """Stores each (latency, what its steps wrote about other work), and judges the last."""
    for day, (latency, *loads) in enumerate(runs):
        ctx, outputs = Context(folder), [Context(folder).out for _ in loads]
        (outputs[0] / measuring.DETAIL_FILE).write_bytes(text({case(): latency}).encode())
        for out, load in zip(outputs, loads, strict=True):
            (out / measuring.LOAD_FILE).write_text(json.dumps(load))
        origin = Provenance((START + timedelta(days=day)).isoformat(), "box", 2, ())
        steps.store(ctx, folder / "history", outputs, origin, 0.2)
    return compare(history.read(history.entries(folder / "history"))), ctx.warnings


QUIET = [(run[case()], {"cpu": 0.03}) for run in noisy(random.Random(1), {case(): 10}, 6)]


def test_busy_runs_stay_out_of_the_baseline(tmp_path):
    busy = [(15, {"cpu": 0.5, "gpu": None})] * 21  # Enough to become the level, if they counted.
    found, warnings = stored(tmp_path, *QUIET, *busy, (15, {"cpu": 0.2}))
    (finding,) = found.findings
    assert (finding.verdict, finding.baseline_runs, warnings) == ("regressed", 6, [])
    assert found.summary.endswith("against 6 earlier runs (21 more on a busy machine)")


def test_a_busy_run_is_marked_and_proves_no_regression(tmp_path):
    found, (warning,) = stored(tmp_path, *QUIET, (15, {"cpu": 0.1, "gpu": 0}, {"gpu": 0.97}))
    assert found.run.note["load"] == {"cpu": 0.1, "gpu": 0.97}
    assert found.to_json()["busy"] == "other work took 97% of the GPU"
    assert found.findings[0].verdict == "inconclusive"
    assert all("97% of the GPU" in each for each in (warning, found.findings[0].reason))


@pytest.mark.parametrize(
    ("earlier", "latency", "load", "verdict"),
    [
        (6, 100, 0.21, "regressed"),
        (6, 20, 0.21, "inconclusive"),
        (6, 100, 0.95, "inconclusive"),
        (6, 1, 0.21, "inconclusive"),
        (3, 100, 0.21, "inconclusive"),
        (0, 100, 0.21, "new"),
    ],
)
def test_a_slowdown_that_the_load_cannot_explain_fails(tmp_path, earlier, latency, load, verdict):
    found, _ = stored(tmp_path, *QUIET[:earlier], (latency, {"cpu": load}))
    assert found.findings[0].verdict == verdict
    (file := tmp_path / "comparison.json").write_text(json.dumps(found.to_json()))
    gate = steps.verdicts(file, ["regressed"])
    assert gate.passed == (verdict != "regressed")
    assert gate.passed or gate.summary.endswith("again on an idle machine.")


@pytest.fixture
def watch(monkeypatch):
    """The globals of watch.py, with no waiting."""
    monkeypatch.setattr("time.sleep", lambda _: None)
    return runpy.run_path(str(SCRIPTS / "watch.py"))["main"].__globals__


@pytest.mark.parametrize(("allowed", "share"), [([0, 1], 0.25), ([0, 1, 2, 3], 0.625)])
def test_only_others_work_on_our_own_cores_counts(watch, monkeypatch, tmp_path, allowed, share):
    core, clock = namedtuple("core", "user idle"), [0]
    cores = [(1, 0), (0.5, 0.5), (1, 0), (1, 0)]  # The benchmark itself fills the first.
    monkeypatch.setattr(
        psutil, "cpu_times", lambda percpu: [core(a * clock[0], b * clock[0]) for a, b in cores]
    )
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (clock[0], 0, 0, 0))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: allowed, raising=False)
    watched = watch["Watch"](gpu=False)
    with watched.timing():
        clock[0] = 10
    watched.save(tmp_path / "load.json")
    assert json.loads((tmp_path / "load.json").read_text()) == {"cpu": share, "gpu": None}


@pytest.mark.needs("posix")
def test_the_gpu_that_is_asked_is_the_visible_one(watch, monkeypatch, tmp_path):
    watch["AMD_NODES"], watch["AMD_CARDS"] = tmp_path / "nodes", tmp_path
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert watch["gpu_share"]() is None

    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$1" = --id=1 ] && echo 40 || echo 0\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert watch["gpu_share"]() == 0.4

    for node, minor, percent in ((0, 0, 0), (2, 128, 5), (10, 129, 90)):
        for name, content in {
            f"nodes/{node}/properties": f"simd_count {minor}\ndrm_render_minor {minor}\n",
            f"renderD{minor}/device/gpu_busy_percent": f"{percent}\n",
        }.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(content)
    assert watch["gpu_share"]() == 0.9


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="left out, needs Linux")
def test_a_real_busy_core_is_noticed_and_the_status_is_handed_on(tmp_path):
    core = {min(os.sched_getaffinity(0))}
    on_one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, core)}
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}  # noqa: PTH120
    argv = ["bash", SCRIPTS / "watched.sh", tmp_path / "load.json", "sh", "-c", "exit 2"]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], **on_one_core) as other:
        try:
            assert subprocess.run(argv, env=env, **on_one_core).returncode == 2
        finally:
            other.kill()
    assert json.loads((tmp_path / "load.json").read_text())["cpu"] > 0.5
