"""Runs test suites one after another, each in its own process, and marks where each one ends."""

from __future__ import annotations

import argparse
import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gtest_style
import upstream_tests
from upstream_tests import Command

NOT_FOUND = 127
ALWAYS = "onnxruntime_test_all"  # Every configuration with tests has it.
SCRIPTS = Path(__file__).parent
PYTHON_TESTS = "onnxruntime/test/python"
LIBRARY_PATH = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")
# What ONNX Runtime's tests open by a relative path. CMake copies these only when it links.
DATA = {"testdata": "onnxruntime/test/testdata", "samples": "samples"}


def copy_data(source: Path) -> None:
    for name, folder in DATA.items():
        shutil.rmtree(name, ignore_errors=True)
        for file in filter(Path.is_file, (source / folder).rglob("*")):
            copy = Path(name, file.relative_to(source / folder))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def run(command: Command, *more: str) -> int:
    # These would choose other cases than the summary names, or hide their results.
    own = {name for name in os.environ if name.startswith(("GTEST_", "PYTEST_", "TESTBRIDGE_"))}
    env = {name: value for name, value in os.environ.items() if name not in own}
    for name in env.keys() & {f"{each}SAN_OPTIONS" for each in ("A", "L", "UB", "T", "M")}:
        env[name] += ":log_path=stderr"  # The gate has to see each report.
    if command.libraries:
        env[LIBRARY_PATH] = joined(command.libraries, env.get(LIBRARY_PATH, ""))
    argv = [*command.argv, *more]
    try:
        return subprocess.run(argv, cwd=command.cwd, env=env, check=False).returncode
    except OSError as error:
        print(f"{argv[0]} cannot be started: {error.strerror}. Does this configuration build it?")
        return NOT_FOUND


def joined(*folders: str) -> str:
    return os.pathsep.join(filter(None, folders))


def is_googletest(command: Command) -> bool:
    """A program that cannot be read counts as one, so that no filter hides its absence."""
    if any(each.startswith("--gtest_") for each in command.argv):
        return True
    try:
        with (
            Path(shutil.which(command.argv[0]) or command.argv[0]).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return content.find(b"GTEST_") >= 0 or content.find(b"libgtest") >= 0
    except (OSError, ValueError):
        return True


def run_program(command: Command, cases: str, arguments: list[str]) -> int:
    """Run a GoogleTest program. Any other, such as onnx_test_runner, is one case."""
    if is_googletest(command):
        return run(command, *arguments, f"--gtest_filter={cases}")
    status = 0
    if chosen := gtest_style.selects(cases, command.name):
        began = time.monotonic()
        gtest_style.started(command.name)
        status = run(command)
        gtest_style.ended(command.name, "failed" if status else "passed", time.monotonic() - began)
    gtest_style.total(int(chosen))
    return status


def python_suite(runner: str, suite: Path, *rest: str, like: Command) -> Command:
    """Return the command for a Python suite, up to its filter."""
    script = str(SCRIPTS / f"run_{runner}.py")
    return like._replace(argv=[sys.executable, script, str(suite), *rest])


def named_python_suite(source: Path, name: str) -> Command:
    suite = source / PYTHON_TESTS / name
    text = suite.read_bytes() if suite.is_file() else b""
    makes_its_cases = b"unittest.main(" in text and b"def test" not in text
    runner = "unittest" if makes_its_cases else "pytest"
    return python_suite(runner, suite, like=Command([], Path.cwd(), name))


def from_build_py(source: Path, command: Command) -> Command | None:
    """Name one of build.py's commands, and have its Python print cases. None leaves it out."""
    program, *rest = command.argv
    if command.name:  # ctest names the build's Python and CMake, which may be elsewhere now.
        tool = re.fullmatch(r"python[\d.]*|cmake", Path(program).stem)
        if tool and not Path(program).exists():
            program = "cmake" if tool[0] == "cmake" else sys.executable
        return command._replace(argv=[program, *rest])
    if program != sys.executable:
        return command._replace(name=Path(program).stem)
    if rest[:2] == ["-m", "pip"]:
        print(f"Left to ort_tests.packages: {' '.join(rest[1:])}", flush=True)
        return None
    runner = "unittest"
    if rest[:2] == ["-m", "pytest"]:
        runner, rest = "pytest", rest[-1:]
    elif rest[:4] == ["-m", "unittest", "discover", "-s"]:
        rest = rest[4:5]
    elif rest[0].startswith("-"):
        return command._replace(name=" ".join(rest))
    # The tree's copy may be stale, and would import the package beside it in place of the wheel.
    suite = source / PYTHON_TESTS / rest[0]
    suite = suite if suite.exists() else command.cwd / rest[0]
    return python_suite(runner, suite, *rest[1:], like=command._replace(name=suite.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--tree", type=Path, default=Path.cwd(), help="the build type's folder")
    parser.add_argument("--moved", action="store_true", help="it was built in another folder")
    parser.add_argument("--if-configured", action="store_true", help="for each --program")
    for option in ("--program", "--python", "--only"):
        parser.add_argument(option, action="append", default=[], metavar="NAME=FILTER")
    parser.add_argument("--program-argument", action="append", default=[])
    parser.add_argument("--all", metavar="FILTER", help="also what build.py --test runs")
    parser.add_argument("--build-py", nargs=argparse.REMAINDER, default=[])
    args = parser.parse_args()
    programs, python, only = (
        dict(each.partition("=")[::2] for each in pairs)
        for pairs in (args.program, args.python, args.only)
    )

    print("[ SUITES   ]", flush=True)
    theirs = upstream_tests.of_build_py(args.source, args.tree, args.build_py) if args.all else []
    commands = [found for each in theirs if (found := from_build_py(args.source, each))]
    known = {each.name for each in commands}
    here = Path.cwd()
    commands += [Command([str(here / name)], here, name) for name in programs if name not in known]
    commands += [named_python_suite(args.source, name) for name in python]

    copy_data(args.source)
    for command in commands:
        name = command.name
        cases = only.get(name, "-*") if only else {**programs, **python}.get(name, args.all)
        print(f"[ SUITE    ] {name}", flush=True)
        optional = args.if_configured and name in programs and name not in {*known, ALWAYS}
        if optional and not upstream_tests.has_target(args.tree, name):
            gtest_style.started(name)
            print("This configuration has no such program.")
            gtest_style.ended(name, "skipped")
            gtest_style.total(1)
            status = 0
        elif command.argv[0] == sys.executable and Path(command.argv[1]).parent == SCRIPTS:
            python_and_runner, rest = command.argv[:2], command.argv[2:]
            status = run(command._replace(argv=python_and_runner), f"--filter={cases}", *rest)
        else:
            if args.moved:  # Its programs look for their libraries where they were built.
                command = command._replace(libraries=joined(str(here), command.libraries))
            status = run_program(command, cases, args.program_argument)
        print(f"\n[ EXIT     ] {status}", flush=True)


if __name__ == "__main__":
    main()
