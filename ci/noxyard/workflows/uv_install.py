"""Installs noxyard's locked dependencies in a CI job: `python -m noxyard.workflows.uv_install`.

Given the folder of a clone, as by scripts/bootstrap.py, it installs that and its dependencies.
It runs before any of them is there, so nothing that it imports may need one.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from noxyard.core.environments.indexes import Indexes, package_network, transport
from noxyard.core.network.access import Network
from noxyard.core.settings import Packages
from noxyard.errors import NoxyardError

LOCKS = Path(__file__).with_name("locks")
INSTALLER_LOCK = LOCKS / "installer.txt"
DEPENDENCY_LOCK = LOCKS / "dependencies.txt"


def uv_variables(indexes: Indexes) -> dict[str, str]:
    """Return the variables that send uv to the user's indexes, the way that pip would go."""
    network = package_network(Network())
    files = {name: str(file.absolute()) for name, file in network.uv_files().items()}
    sources = indexes.variables()
    sources.pop("UV_INDEX_STRATEGY", None)  # With hashes, any index will do.
    return transport(network) | files | sources


def install(*wanted: str, strategy: str, cwd: str | None = None) -> int:
    """Run `uv pip install` for this Python, with uv's index `strategy`. Return its status."""
    indexes = Indexes.of(Packages())
    argv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    # A repository's [tool.uv] is for its own project.
    argv += ["--no-config", "--system-certs", "--index-strategy", strategy, "--link-mode", "copy"]
    if indexes.no_index:
        argv.append("--no-index")
    return subprocess.call([*argv, *wanted], cwd=cwd, env={**os.environ, **uv_variables(indexes)})


def main() -> int:
    if sys.argv[1:]:
        try:
            # It runs in the clone, as uv would cut its path at a #. The strategy is pip's own.
            return install("--editable", ".", strategy="unsafe-best-match", cwd=sys.argv[1])
        except NoxyardError as error:
            sys.exit(str(error))
    locked = ("--no-deps", "--require-hashes", "-r", str(DEPENDENCY_LOCK))
    return install(*locked, strategy="unsafe-first-match")


if __name__ == "__main__":
    sys.exit(main())
