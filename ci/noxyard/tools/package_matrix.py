"""Print the release matrix: as a table, as JSON, and as a CI job's output."""

from __future__ import annotations

import json

from noxyard.core.plan import Plan
from noxyard.core.report.summary import columns
from noxyard.core.run import Invocation, tool
from noxyard.ort.release import matrix
from noxyard.ort.release.settings import Package
from noxyard.workflows.jobs import fan_out

FORMAT = 1


@tool(Package)
def package_matrix(call: Invocation) -> None:
    """Print the release matrix."""
    cfg, facts = call.settings(Package), call.inputs.facts
    version, why = matrix.release_version(Plan("package_matrix", None, "host", None, call.inputs))
    chosen = matrix.Matrix.of(cfg, facts, version)
    number = matrix.build_number(cfg, facts)
    legs = [
        {
            "id": leg.id,
            "target": leg.target.name,
            "python": leg.python,
            "project": leg.target.project,
            "provider": leg.target.provider,
            "machine": leg.target.machine,
            "artifact": leg.artifact,
            "build_number": number,
        }
        for leg in chosen.legs
    ]
    if call.request.json:
        print(json.dumps({"format": FORMAT, "version": version, "legs": legs}))
        return

    here = [matrix.runs_on(leg.target, facts) for leg in chosen.legs]
    rows = [("Leg", "Python", "Project", "Build type", "Machine", "Runs here")]
    for leg, runs in zip(chosen.legs, here, strict=True):
        target, answer = leg.target, "yes" if runs else "no"
        config = target.build_type(cfg.cmake_build_type)
        rows.append((leg.id, leg.python, target.project, config, target.machine, answer))
    lines = ["".join(row).rstrip() for row in columns(rows)]
    lines += [
        "",
        why,
        f"Legs: {len(legs)}, of which this machine can run {sum(here)}.",
        *chosen.left_out,
    ]
    if number:
        lines.append(f"A nightly: the versions end in .dev{matrix.dev_number(number)}.")
    print("\n".join(lines), flush=True)
    if not call.request.dry_run:
        fan_out(legs)
