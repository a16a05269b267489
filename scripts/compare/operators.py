"""Measures the time of each operator with ONNX Runtime's profiler."""

from __future__ import annotations

import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pairs

WARM_UP_RUNS = 2
FEWEST_RUNS, MOST_RUNS, ENOUGH_S = 3, 50, 2.0
# Their time is that of the nodes inside them, which the profiler lists too.
CONTROL_FLOW = {"If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"}


def by_operator(events: Sequence[dict[str, Any]]) -> dict[str, tuple[int, float]]:
    """Return the number of nodes of each operator type, and their milliseconds in one run.

    Each node counts with its best time, since the profiler also counts waiting for a core.
    """
    runs: list[Counter[tuple[str, str]]] = [Counter()]
    for event in events:
        if event["name"] == "model_run":  # It is written when the run ends.
            runs.append(Counter())
        elif event["name"].endswith("_kernel_time"):
            runs[-1][event["args"]["op_name"], event["name"]] += event["dur"]
    # The profiler stops at a million events, so the last run may be cut short.
    if not (runs := runs[WARM_UP_RUNS:-1]):
        raise ValueError("it reached its limit on events before a run after the warm-up ended")
    times = defaultdict(list)
    for node in {node for run in runs for node in run if node[0] not in CONTROL_FLOW}:
        times[node[0]].append(min(run[node] for run in runs) / 1000)
    return {operator: (len(nodes), round(sum(nodes), 4)) for operator, nodes in times.items()}


def profile_case(
    base: pairs.Side, tested: pairs.Side, arguments: Sequence[object], scratch: Path
) -> list[dict[str, Any]]:
    """Return a row for each operator, the largest change first.

    The profiler slows a run down, so these processes have no part in the verdict.
    """
    found = []
    with pairs.workers([base, tested], [*arguments, "--profile", scratch / "profile"]) as pair:
        end = time.monotonic() + ENOUGH_S
        for count in range(1, MOST_RUNS + 1):
            for worker in pair:
                worker.turn(0)
            if count >= FEWEST_RUNS and time.monotonic() > end:
                break
        for worker in pair:
            worker.process.stdin.close()
            file = Path(worker.answer()["profile"])
            found.append(by_operator(json.loads(file.read_bytes())))
            file.unlink()
    rows = []
    for name in sorted({*found[0], *found[1]}):
        (old_nodes, old), (new_nodes, new) = (each.get(name, (0, 0.0)) for each in found)
        nodes = {"base_nodes": old_nodes, "tested_nodes": new_nodes}
        rows.append({"name": name, "base_ms": old, "tested_ms": new, **nodes})
    return sorted(rows, key=lambda row: -abs(row["tested_ms"] - row["base_ms"]))
