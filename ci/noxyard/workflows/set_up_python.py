"""Puts the Python that CI_PYTHON names on a CI job's PATH, in an environment of its own.

It runs on whatever Python 3.8 or later the machine has. Its argument is the lock that pins uv.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

SCRIPTS = "Scripts" if os.name == "nt" else "bin"


def python_request(version: str, system: str, processor: str) -> str:
    """Return what to ask uv for. On Windows for Arm it may otherwise choose an x64 Python."""
    version = re.sub(r"\.x$", "", version)
    is_arm = system == "win32" and processor.upper() == "ARM64"
    return f"cpython-{version}-windows-aarch64-none" if is_arm else version


def run(remedy: str, *argv: str | Path) -> None:
    if subprocess.call([str(word) for word in argv]):
        sys.exit(f"Python could not be set up. {remedy}")


def install_uv(lock: Path, folder: Path) -> Path:
    pinned = folder / "uv.txt"
    pinned.write_text(re.findall(r"(?m)^uv==(?:.*\\\n)*.*", lock.read_text("utf-8"))[0])
    python: str | Path = sys.executable
    if not find_spec("pip"):
        run("Install pip or venv for the machine's Python.", python, "-m", "venv", folder / "pip")
        python = folder / "pip" / SCRIPTS / "python"
    install = ["-m", "pip", "install", "-q", "--require-hashes", "-r", str(pinned), "--target"]
    run("Check that pip can reach its index.", python, *install, folder / "uv")
    return next((folder / "uv").glob("*/uv.exe" if os.name == "nt" else "bin/uv"))


def main() -> None:
    env = os.environ
    scratch = env.get("RUNNER_TEMP") or env.get("AGENT_TEMPDIRECTORY")
    folder = Path(tempfile.mkdtemp(prefix="noxyard-", dir=scratch))
    processor = env.get("RUNNER_ARCH") or env.get("AGENT_OSARCHITECTURE", "")
    wanted = python_request(env["CI_PYTHON"], sys.platform, processor)
    if env.get("UV_PYTHON_DOWNLOADS", "automatic") in ("automatic", "auto", "true"):
        # A distribution's own Python may lack ensurepip and the headers.
        env.setdefault("UV_PYTHON_PREFERENCE", "only-managed")
    uv: list[str | Path] = [install_uv(Path(sys.argv[1]), folder), "--no-config", "--system-certs"]
    remedy = f'Install Python {wanted}, set UV_PYTHON_INSTALL_MIRROR, or set ci.python = "".'
    run(remedy, *uv, "venv", "--no-project", "--python", wanted, folder / "python")
    scripts = folder / "python" / SCRIPTS
    run("Install that Python's venv package.", scripts / "python", "-m", "ensurepip")
    if "GITHUB_PATH" in env:
        with Path(env["GITHUB_PATH"]).open("a", encoding="utf-8") as file:
            print(scripts, file=file)
    else:
        print(f"##vso[task.prependpath]{scripts}")


if __name__ == "__main__":
    main()
