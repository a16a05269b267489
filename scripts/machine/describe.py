"""Print this machine and this Python as TOML, for --for. It needs no package, and writes nothing.

With --python-only, it leaves out the hardware.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def packages(path: list[str]) -> dict[str, str]:
    """Return each package's version. The first on the path wins, as for an import."""
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions(path=path):
        # An interrupted install leaves a folder with no metadata.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            about = package.metadata
            name = re.sub(r"[-_.]+", "_", about["Name"]).lower()
            found.setdefault(name, about["Version"] or "")
    return found


def answer(*argv: str) -> str:
    try:
        return subprocess.check_output(argv, stderr=subprocess.DEVNULL, timeout=60).decode()
    except (OSError, subprocess.SubprocessError):
        return ""


def gpus() -> list[str]:
    """Describe each GPU. A partitioned one has the memory of its first MIG device."""
    query = "--query-gpu=name,memory.total,driver_version,compute_cap"
    rows = answer("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    listed = re.split(r"(?m)^GPU \d+:", answer("nvidia-smi", "-L"))[1:]
    for number, text in enumerate(listed[: len(rows)]):
        if part := re.search(r"MIG \S*?(\d+)gb", text):
            rows[number] = re.sub(
                ",[^,]*", f", {int(part[1]) * 10**9 >> 20}", rows[number], count=1
            )
    return [row.replace("[Insufficient Permissions]", "0") for row in rows]


def hardware() -> dict[str, object]:
    return {
        "gpus": gpus(),
        "docker": bool(answer("docker", "version", "--format={{.Server.Version}}").strip()),
        "other_pythons": [f"3.{n}" for n in range(10, 20) if shutil.which(f"python3.{n}")],
    }


def main() -> None:
    own = (sysconfig.get_path("stdlib"), sys.path[0], sysconfig.get_config_var("DESTSHARED"))
    path = [each for each in sys.path if each not in own]
    folders = [Path(each).absolute() for each in path if Path(each).is_dir()]
    libc, libc_version = platform.libc_ver()
    about = {
        "format": 1,
        "python": platform.python_version(),
        "system": {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform),
        "machine": platform.machine(),
        "system_version": libc_version if libc == "glibc" else platform.mac_ver()[0],
        "executable": sys.executable,
        "programs": sysconfig.get_path("scripts"),
        "folders": list(map(str, folders)),
        **({} if "--python-only" in sys.argv else hardware()),
    }
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in about.items()]
    lines += ["", "[packages]"]
    lines += [" = ".join(map(json.dumps, each)) for each in sorted(packages(path).items())]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode(errors="replace"))


if __name__ == "__main__":
    main()
