"""Asks a checkout and its build tree which tests they have."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

_WORD = re.compile(r'\[(=*)\[(.*?)\]\1\]|"((?:\\.|[^"\\])*)"|([^\s"]+)')


class Command(NamedTuple):
    argv: list[str]
    cwd: Path
    name: str = ""
    libraries: str = ""
    """More folders of shared libraries."""


def has_target(tree: Path, name: str) -> bool:
    """Whether CMake configured this program. If it does not say, the program has to be there."""
    listed = tree / "CMakeFiles/TargetDirectories.txt"
    return not listed.exists() or f"/{name}.dir".encode() in listed.read_bytes()


def of_build_py(source: Path, tree: Path, arguments: list[str]) -> list[Command]:
    """Call `build.py --test`, and return the commands that it would have run."""
    commands: list[Command] = []
    sys.path.insert(0, str(source / "tools/ci_build"))
    build: Any = importlib.import_module("build")
    really_run = build.run_subprocess

    def note(argv: list[str], cwd: str | None = None, **options: Any) -> Any:
        if options.get("capture_stdout") or options.get("shell"):
            return really_run(argv, cwd, **options)
        libraries = options.get("dll_path") or ""
        if "--build-config" in argv:
            commands.extend(each._replace(libraries=libraries) for each in of_ctest(source, tree))
        else:
            commands.append(Command(list(map(str, argv)), Path(cwd or "."), "", libraries))
        return None

    build.run_subprocess = note
    # It only checks that ctest exists. A machine that tests a packed tree may have none.
    tools = ["--cmake_path=", f"--ctest_path={sys.executable}"]
    sys.argv = ["build.py", *arguments, "--test", f"--build_dir={tree.parent}", *tools]
    with redirect_stdout(StringIO()):  # It prints all of its options.
        build.main()
    return commands


def of_ctest(source: Path, tree: Path) -> Iterator[Command]:
    """Yield ctest's tests, with their paths moved to where the tree and the checkout are now."""
    text = (tree / "CTestTestfile.cmake").read_text("utf-8")
    was = dict(re.findall(r"^# (Source|Build) directory: (.*)", text, re.MULTILINE))
    moves = {was["Build"]: tree, was["Source"].removesuffix("/cmake"): source}
    old = re.compile("|".join(map(re.escape, sorted(moves, key=len, reverse=True))))

    def words(inside: str) -> list[str]:
        found = (a or re.sub(r"\\(.)", r"\1", b) or c for _, a, b, c in _WORD.findall(inside))
        return [old.sub(lambda path: moves[path[0]].as_posix(), each) for each in found]

    def within(folder: Path) -> Iterator[Command]:
        file, tests, applies = folder / "CTestTestfile.cmake", dict[str, Command](), True
        text = file.read_text("utf-8") if file.exists() else ""
        for verb, inside in re.findall(r"^ *(\w+)\((.*)\)$", text, re.MULTILINE):
            first, *rest = words(inside) or [""]
            if verb in ("if", "elseif", "else", "endif"):  # Visual Studio has one for each type.
                applies = verb == "endif" or bool(rest and re.search(rest[-1], tree.name))
            elif verb == "subdirs":
                yield from within(folder / first)
            elif applies and verb == "add_test":
                tests[first] = Command(rest, folder, first)
            elif applies and first in tests and "WORKING_DIRECTORY" in rest:
                cwd = Path(rest[rest.index("WORKING_DIRECTORY") + 1])
                tests[first] = tests[first]._replace(cwd=cwd)
        yield from tests.values()

    return within(tree)
