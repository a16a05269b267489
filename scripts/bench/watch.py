"""Measures how much of the CPU and the GPU other work takes while a benchmark is timed.

    watch.py FILE COMMAND...

Our own benchmarks use `Watch` around their timed parts. A team's script is run as COMMAND, and
its image may have only Python 3.7. FILE gets the two shares, each from 0 to 1 or null.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
AMD_CARDS = Path("/sys/class/drm")
SHORTEST_S = 1.0  # The system counts CPU time in hundredths of a second.


class Watch:
    """Measures the load that other processes put on the machine.

    The CPU is watched throughout. A GPU does not say whose work it does, so it is sampled just
    before and after.
    """

    def __init__(self, gpu: bool) -> None:
        self.gpu_before = gpu_share() if gpu else None
        self.others_s = self.capacity_s = self.wall_s = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        started, (others, capacity) = time.monotonic(), cpu_seconds()
        yield
        others_now, capacity_now = cpu_seconds()
        self.others_s += others_now - others
        self.capacity_s += capacity_now - capacity
        self.wall_s += time.monotonic() - started

    def save(self, file: Path) -> None:
        with self.timing():
            time.sleep(max(0, SHORTEST_S - self.wall_s))
        cpu = min(1, max(0, self.others_s / self.capacity_s)) if self.capacity_s > 0 else None
        gpu = None if self.gpu_before is None else max(self.gpu_before, gpu_share() or 0)
        file.write_text(json.dumps({"cpu": cpu, "gpu": gpu}))


def cpu_seconds() -> tuple[float, float]:
    """Return other processes' seconds, and the total, on the cores that this one may use."""
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else []
    # A container may be shown only its own cores, under other numbers.
    if allowed and max(allowed) < len(cores):
        cores = [cores[number] for number in allowed]

    def seconds(*states: str) -> float:
        return sum(float(getattr(core, state, 0)) for core in cores for state in states)

    busy = seconds("user", "nice", "system", "steal")
    return busy - sum(process.cpu_times()[:4]), busy + seconds("idle", "iowait")


def gpu_share() -> float | None:
    """Return how busy the benchmark's GPU is, or None if its driver does not say."""
    if gpu_percent() is None:
        return None
    time.sleep(1)  # A driver reports on the last second, which may hold our own work.
    samples = []
    for _ in range(5):
        samples.append(gpu_percent() or 0)
        time.sleep(0.1)
    return statistics.median(samples) / 100


def gpu_percent() -> int | None:
    for read in (amd_percent, nvidia_percent):
        try:
            return read()
        except (OSError, ValueError, IndexError, subprocess.SubprocessError):
            continue
    return None


def first_visible(*variables: str) -> str:
    """Return the benchmark's GPU: the first that the first set variable leaves visible."""
    return next(filter(None, map(os.environ.get, variables)), "0").split(",")[0]


def amd_percent() -> int:
    nodes = sorted(AMD_NODES.iterdir(), key=lambda node: int(node.name))
    texts = "".join((node / "properties").read_text() for node in nodes)
    minors = re.findall(r"^drm_render_minor ([1-9]\d*)$", texts, re.MULTILINE)  # A CPU's is 0.
    number = first_visible("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    return int((AMD_CARDS / f"renderD{minors[int(number)]}/device/gpu_busy_percent").read_text())


def nvidia_percent() -> int:
    argv = ["nvidia-smi", f"--id={first_visible('CUDA_VISIBLE_DEVICES')}"]
    argv += ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    return int(subprocess.run(argv, capture_output=True, check=True, timeout=30).stdout)


def main() -> None:
    watch = Watch(gpu=True)
    with watch.timing():
        status = subprocess.call(sys.argv[2:])
    watch.save(Path(sys.argv[1]))
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
