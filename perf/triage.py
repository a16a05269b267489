"""`triage` beside Polygraphy, on a generated model with one fault in its middle."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from uv import find_uv_bin

from noxyard.ort.diagnose.study import EVALUATOR
from perf.timing import Ratio, run
from perf.workloads import NOX, project

FAULTY = "1.20.1"
PEER = ("polygraphy==0.53.6", "onnx-graphsurgeon==0.6.1", EVALUATOR, f"onnxruntime=={FAULTY}")
PROGRAMS = Path(__file__).with_name("programs")


class Result(NamedTuple):
    whole_s: float
    reduction_s: float
    nodes: int


def _ours(folder: Path, model: Path) -> Result:
    """Run all of `triage` in a new work folder, so that only the environments are kept."""
    shutil.rmtree(work := folder / ".noxyard", ignore_errors=True)
    options = ("--wheel", f"pypi:{FAULTY}", "--cache-dir", folder / ".nox/cache")
    seconds = run(folder, NOX, "-s", "triage", "--", model, *options, expected=1).seconds
    found = json.loads((work / "artifacts/triage/triage.json").read_text())
    assert found["optimizers"] == ["Pad_Fusion"], found
    assert found["releases"]["first_fixed"] == "1.21.0", found
    records = (json.loads(each.read_text()) for each in work.glob("runs/*/run.json"))
    (stage,) = (step for each in records for step in each["steps"] if step["name"] == "nodes")
    assert stage["status"] == "ran"
    return Result(seconds, stage["seconds"], len(found["nodes"]))


def _polygraphy(folder: Path, python: Path, model: Path) -> Result:
    os.environ["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
    reduce = (python, python.with_name("polygraphy"), "debug", "reduce", model, "--mode=bisect")
    check = ("--check", python, PROGRAMS / "check.py")
    seconds = run(folder, *reduce, "-o", "reduced.onnx", *check, "polygraphy_debug.onnx").seconds
    show = "import onnx; print(*(e.op_type for e in onnx.load('reduced.onnx').graph.node))"
    run(folder, python, "-c", show)
    kinds = (folder / "output").read_text().split()
    assert {"Pad", "AveragePool"} <= set(kinds), kinds
    return Result(seconds, seconds, len(kinds))


def triage(scratch: Path) -> Iterator[Ratio]:
    """Time `triage` on a residual network in which `Pad_Fusion` wrongly joins two nodes.

    The reduction is the `nodes` step's own time, with its processes' start. It uses the optimizer
    that the step before has found. A whole call also finds the symptom and the releases, but has no
    checkout for suspects. Polygraphy runs with `--mode=bisect`, and its check compares the
    optimised run with the unoptimised one.
    """
    folder, python, uv = project(scratch / "ours"), scratch / "peer/bin/python", find_uv_bin()
    run(scratch, uv, "venv", "--python", sys.executable, "peer")
    run(scratch, uv, "pip", "install", "--compile-bytecode", "--python", python, *PEER)
    small, large = scratch / "small.onnx", scratch / "large.onnx"
    for blocks, model in (("200", small), ("2000", large)):
        run(scratch, python, PROGRAMS / "faulty_model.py", blocks, model)
    _ours(folder, small)  # It fetches the wheels.
    rounds = [(_ours(folder, small), _polygraphy(scratch, python, small)) for _ in range(3)]
    peer = "Polygraphy's `debug reduce`"
    pairs = [(ours.reduction_s, theirs.reduction_s) for ours, theirs in rounds]
    yield Ratio("`triage`'s reduction of 602 nodes", peer, 0.5, pairs)
    pairs = [(ours.nodes, theirs.nodes) for ours, theirs in rounds]
    yield Ratio("What is left of them", peer, 1, pairs, "nodes")
    pairs = [(ours.whole_s, theirs.whole_s) for ours, theirs in rounds]
    yield Ratio("A whole `triage` of 602 nodes", f"{peer} alone", None, pairs)
    yield Ratio("The same", "a minute", 1, [(ours.whole_s, 60) for ours, _ in rounds])
    rounds = [(_ours(folder, large), _ours(folder, small)) for _ in range(2)]
    pairs = [(more.reduction_s, fewer.reduction_s) for more, fewer in rounds]
    yield Ratio("The reduction of 6,002 nodes", "of 602", 12, pairs)
    pairs = [(more.whole_s, fewer.whole_s) for more, fewer in rounds]
    yield Ratio("A whole `triage` of 6,002 nodes", "of 602", 12, pairs)
