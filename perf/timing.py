"""Times two pieces of work in turn, so that both meet the same machine."""

from __future__ import annotations

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Work = Callable[[], float]
"""Does something, and gives its cost."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float


@dataclass(frozen=True)
class Ratio:
    work: str
    peer: str
    target: float | None
    """None for a row that only explains another."""
    pairs: Sequence[tuple[float, float]]
    unit: str = "s"

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in self.pairs]

    @property
    def holds(self) -> bool:
        return self.target is None or statistics.median(self.ratios) <= self.target

    def row(self) -> str:
        ours, theirs = (statistics.median(each) for each in zip(*self.pairs, strict=True))
        spread = f"{min(self.ratios):.2f} to {max(self.ratios):.2f}, {len(self.pairs)} pairs"
        cells = (
            self.work,
            self.peer,
            f"{ours:.3g} {self.unit}, {theirs:.3g} {self.unit}",
            f"**{statistics.median(self.ratios):.2f}** ({spread})",
            f"{self.target:.2g}{'' if self.holds else ', missed'}" if self.target else "",
        )
        return f"| {' | '.join(cells)} |"


def run(folder: Path, *argv: str | Path, expected: int = 0) -> Cost:
    """Run in `folder`, with the output in its file `output`. Another status ends the benchmark."""
    with (folder / "output").open("wb") as output:
        began = time.perf_counter()
        process = subprocess.Popen(argv, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expected:
        tail = (folder / "output").read_text(errors="replace")[-3000:]
        raise SystemExit(f"{' '.join(map(str, argv))} failed:\n{tail}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def in_turn(
    ours: Work, theirs: Work, pairs: int, *, warm: bool = True
) -> list[tuple[float, float]]:
    if warm:
        ours(), theirs()
    return [(ours(), theirs()) for _ in range(pairs)]
