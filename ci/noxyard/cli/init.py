"""The `noxyard` command. It starts a project, or prints the probe; the rest is nox sessions."""

from __future__ import annotations

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from noxyard.core.files import shipped_data

_FILES = {"noxfile.py": "noxfile.py.txt", "noxyard.toml": "noxyard.toml"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="noxyard", epilog="Sessions are run by nox: try nox -l.")
    parser.add_argument("--version", action="version", version=version("noxyard"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("probe", help="print a Python program that describes a machine, for --for")
    command = commands.add_parser(
        "init", help="write a noxfile.py and a noxyard.toml, never over an existing file"
    )
    command.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    arguments = parser.parse_args()
    if arguments.command == "probe":
        from noxyard.core.facts import probe_script

        sys.stdout.write(probe_script().read_text("utf-8"))
        return
    folder = arguments.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, template in _FILES.items():
            _write(folder / name, shipped_data(template).read_bytes())
    except OSError as error:
        sys.exit(f"Cannot write {error.filename}: {error.strerror}. Choose another folder.")
    if b"noxyard" not in (folder / "noxfile.py").read_bytes():
        print("Add two lines to your noxfile.py:\n  import noxyard\n  noxyard.register()")
    print("Next: nox -s doctor, or nox -s whisper")


def _write(path: Path, content: bytes) -> None:
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        print(f"Kept {path}, which was there already.")
    else:
        print(f"Wrote {path}.")
