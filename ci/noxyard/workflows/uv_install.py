"""Installs noxyard's locked dependencies in a CI job: `python -m noxyard.workflows.uv_install`.

It runs before any of them is there, so nothing that it imports may need one.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from noxyard.core.environments.indexes import current_pip_settings
from noxyard.core.network.access import file_url_path

LOCKS = Path(__file__).with_name("locks")
INSTALLER_LOCK = LOCKS / "installer.txt"
DEPENDENCY_LOCK = LOCKS / "dependencies.txt"

_UV_VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_DEFAULT_INDEX",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}


def uv_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """pip's settings as uv's variables. A URL may hold a password, so none is an argument."""
    found = {variable: settings.get(name, "") for name, variable in _UV_VARIABLES.items()}
    for variable, separator in (("UV_EXTRA_INDEX_URL", " "), ("UV_FIND_LINKS", ",")):
        found[variable] = separator.join(filter(_exists, found[variable].split()))
    found["UV_INSECURE_HOST"] = " ".join(found["UV_INSECURE_HOST"].split())
    return {variable: value for variable, value in found.items() if value}


def _exists(location: str) -> bool:
    """pip passes over a folder that is not there, where uv would stop."""
    location = str(file_url_path(location) or location)
    return "://" in location or Path(location).exists()


def main() -> int:
    settings = current_pip_settings()
    argv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    # A repository's [tool.uv] is for its own project. With hashes, any index will do.
    argv += ["--no-config", "--system-certs", "--index-strategy", "unsafe-first-match"]
    if settings.get("no-index", "").lower() in ("1", "on", "t", "true", "y", "yes"):
        argv.append("--no-index")
    argv += ["--link-mode", "copy", "--no-deps", "--require-hashes", "-r", str(DEPENDENCY_LOCK)]
    return subprocess.call(argv, env={**uv_variables(settings), **os.environ})


if __name__ == "__main__":
    sys.exit(main())
