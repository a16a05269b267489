"""The `noxyard` command, which starts a project or prints the probe. The rest is nox sessions."""

from __future__ import annotations

import argparse
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from noxyard.core.files import shipped_data

_SECOND_NOXFILE = "noxfile_noxyard.py"


class Starter(NamedTuple):
    """What `init` writes and suggests for one kind of project."""

    project: str
    template: str
    command: str
    """The arguments of the first nox call."""
    purpose: str


def main() -> None:
    parser = argparse.ArgumentParser(prog="noxyard", epilog="Sessions are run by nox: try nox -l.")
    parser.add_argument("--version", action="version", version=version("noxyard"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("probe", help="print a Python program that describes a machine, for --for")
    command = commands.add_parser(
        "init", help="write a noxfile and a noxyard.toml that fit a folder, over no existing file"
    )
    command.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    arguments = parser.parse_args()
    if arguments.command == "probe":
        from noxyard.core.facts import probe_script

        sys.stdout.write(probe_script().read_text("utf-8"))
        return
    try:
        init(arguments.folder)
    except OSError as error:
        sys.exit(f"Cannot use {error.filename}: {error.strerror}. Choose another folder.")


def init(folder: Path) -> None:
    """Write the files that `folder` lacks, and say what to do next."""
    from noxyard.core.report.summary import command_line

    folder.mkdir(parents=True, exist_ok=True)
    starter, noxfile = _starter(folder), folder / "noxfile.py"
    print(f"This is {starter.project}.")
    if noxfile.exists() and not re.search(rb"(import|from) +noxyard\b", noxfile.read_bytes()):
        print(f"Kept {noxfile}, whose sessions work as before.")
        noxfile = folder / _SECOND_NOXFILE
    _write(noxfile, starter.template)
    _write(folder / "noxyard.toml", "noxyard.toml")

    if noxfile.name == _SECOND_NOXFILE:
        print(
            f"\nTo have one noxfile, move the code of {noxfile.name} into noxfile.py. For the\n"
            "built-in sessions alone, `import noxyard` and `noxyard.register()` are enough.\n"
            "Your sessions keep their names, and a bare `nox` runs what it ran before."
        )
    print(f"\n{_how_to_declare()}\n\nNext:")
    nox = ["nox"] if noxfile == Path("noxfile.py") else ["nox", "-f", str(noxfile)]
    commands = {"-s doctor": "see what else this machine can run"}
    if noxfile.read_bytes() == shipped_data(starter.template).read_bytes():
        commands = {starter.command: starter.purpose, **commands}
    for arguments, purpose in commands.items():
        print(f"  {command_line([*nox, *arguments.split()])}  # {purpose}")


def _starter(folder: Path) -> Starter:
    from noxyard.executorch.webgpu import EXECUTORCH
    from noxyard.genai.checkout import GENAI
    from noxyard.ort.releases import ONNXRUNTIME

    if not ONNXRUNTIME.lacks(folder):
        return Starter(
            "a checkout of ONNX Runtime",
            "noxfile.py.txt",
            "-s ort_tests -- --dry-run",
            "see how it would be built and tested",
        )
    if not EXECUTORCH.lacks(folder):
        return Starter(
            "a checkout of ExecuTorch",
            "noxfile.py.txt",
            "-s webgpu_native -- --dry-run",
            "see how its WebGPU tests would run",
        )
    # Many projects have the one file that the DirectML sessions look for.
    if not GENAI.lacks(folder) and (folder / "src/ort_genai_c.h").exists():
        return Starter(
            "a checkout of onnxruntime-genai",
            "noxfile.py.txt",
            "-s directml -- --dry-run",
            "see how it would be built and tested for DirectML",
        )
    if (folder / "CMakeLists.txt").is_file():
        return Starter(
            "a CMake project",
            "noxfile-cmake.py.txt",
            "-s cmake_test",
            "configure it, build it and run its tests",
        )
    return Starter(
        "a project of your own",
        "noxfile-other.py.txt",
        "-s check_files",
        "run a first pipeline, which you can add steps to",
    )


def _write(path: Path, template: str) -> None:
    try:
        with path.open("xb") as file:
            file.write(shipped_data(template).read_bytes())
    except FileExistsError:
        print(f"Kept {path}, which was there already.")
    else:
        print(f"Wrote {path}.")


def _how_to_declare() -> str:
    """Explain nox's inline script metadata. It needs a URL, since noxyard is not on PyPI."""
    from noxyard.workflows.project import installed_from

    # A query may hold a token too. The user name of an ssh URL is no secret, and ssh needs it.
    url = re.sub(r"\?[^#]*", "", installed_from())
    url = re.sub(r"(?<!ssh)://[^/]*@|://[^/:]*:[^/]*@", "://", url)
    lines = [
        "To have plain `nox` install noxyard by itself, start noxfile.py with:",
        "# /// script",
        f'# dependencies = ["nox", "noxyard @ {url or "git+https://HOST/PATH@COMMIT"}"]',
        "# ///",
    ]
    if not url or "file:" in url:
        lines.append("For other machines, put in the git URL of your copy of noxyard.")
    return "\n".join(lines)
