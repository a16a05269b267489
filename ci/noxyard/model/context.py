"""What a function step is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from noxyard.model.events import Unit


class Context(Protocol):
    """The first argument of a function step. It runs on the host, in noxyard's own Python."""

    @property
    def out(self) -> Path:
        """The step's output folder, which starts empty."""

    @property
    def tmp(self) -> Path:
        """A scratch folder, removed when the step ends."""

    def log(self, line: str) -> None:
        """Add a line to the step's log."""

    def warn(self, text: str) -> None:
        """Show a warning, now and in the summary. It does not fail the step."""

    def keep_private(self, reason: str) -> None:
        """Keep the output, and all that later steps make from it, out of the shared cache."""

    def progress(self, done: int, total: int | None, unit: Unit = "items") -> None:
        """Move the progress bar. Raises `Cancelled` once the step should stop."""

    def sleep(self, seconds: float) -> None:
        """Wait. Raises `Cancelled` as soon as the step should stop."""

    def run(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> tuple[int, str]:
        """Run a program on the host, under the step's timeout, with its output in the log.

        `env` is added to the user's variables. Returns the exit status and the last MiB of the
        output, both streams together. With `check`, a status other than 0 fails the step.
        """
