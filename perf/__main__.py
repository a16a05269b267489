"""`nox -s perf -- [WORKLOAD...]`: print the ratios, and fail when one misses its target."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from perf import build, cache, triage, workloads

ALL = {
    each.__name__: each
    for each in (
        *(workloads.listing, workloads.unchanged, build.unchanged_build, workloads.many_steps),
        *(workloads.watching, workloads.container, workloads.logs, workloads.download),
        *(cache.restore, cache.fetch, workloads.first_call, workloads.model_set_up, triage.triage),
    )
}
TOOLS = {
    "unchanged": ("git", "task"),
    "unchanged_build": ("git", "docker", "cmake", "ninja", "turbo"),
    "watching": ("g++",),
    "container": ("docker",),
    "logs": ("docker",),
    "download": ("curl", "sha256sum"),
    "restore": ("turbo",),
    "fetch": ("curl", "tar"),
}


def main(names: list[str]) -> None:
    if unknown := set(names) - ALL.keys():
        sys.exit(f"There is no workload {unknown.pop()}. Choose from {', '.join(ALL)}.")
    if missing := {
        tool for name in names for tool in TOOLS.get(name, ()) if not shutil.which(tool)
    }:
        sys.exit(
            f"Install {', '.join(sorted(missing))}, or name the workloads that need none of them."
        )
    print("| Work | Against | Medians | Ratio (spread) | Target, at most |\n|---|---|---|---|---|")
    missed = 0
    for name in names:
        with tempfile.TemporaryDirectory(prefix="noxyard-perf-") as scratch:
            for ratio in ALL[name](Path(scratch)):
                print(ratio.row(), flush=True)
                missed += not ratio.holds
    if missed:
        sys.exit(f"Targets missed: {missed}.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(ALL))
