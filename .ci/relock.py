"""Writes the two locks that CI jobs install from: `nox -s lock [-- --upgrade]`.

It runs in noxyard's own checkout. Further arguments go to `uv pip compile`.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from noxyard.core.files import parse_toml, read_text
from noxyard.workflows.uv_install import DEPENDENCY_LOCK, INSTALLER_LOCK


def requirements(pyproject: Path) -> dict[Path, list[str]]:
    """What each lock must satisfy. pip installs the first, and with that uv installs the second."""
    file = parse_toml(read_text(pyproject))
    project = file["project"]
    needed = [*project["dependencies"], *project.get("optional-dependencies", {}).get("s3", ())]
    uv = [each for each in needed if each.startswith("uv>")]
    return {
        INSTALLER_LOCK: [*file["build-system"]["requires"], *uv],
        DEPENDENCY_LOCK: [each for each in needed if each not in uv],
    }


def main(options: Sequence[str]) -> None:
    pyproject = Path("pyproject.toml")
    oldest = parse_toml(read_text(pyproject))["project"]["requires-python"].removeprefix(">=")
    # With no header and no index, a lock says nothing of the machine that wrote it.
    argv = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    argv += ["--universal", "--python-version", oldest, "--generate-hashes", *options]
    for lock, wanted in requirements(pyproject).items():
        lock.parent.mkdir(exist_ok=True)
        subprocess.run(
            [*argv, "-o", str(lock), "-"], input="\n".join(wanted), text=True, check=True
        )


if __name__ == "__main__":
    main(sys.argv[1:])
