"""Runs a program again as its own child, to say what it was doing when it crashed or hung.

    watch.py --out FOLDER --timeout-s SECONDS SCRIPT

Started so, it runs a reporter's script, and writes result.json.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import faulthandler
import json
import os
import platform
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

_journal: TextIO | None = None


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout-s", type=float, help="for each stage; without it, no child")
    parser.add_argument("--journal", type=Path, help="marks the child, which notes its stages here")


@contextlib.contextmanager
def stage(who: str, doing: str) -> Iterator[Callable[[], None]]:
    """Tell the parent that `who` is now `doing` something, which gets a timeout of its own.

    Yield a function that restarts the timeout.
    """
    _note([who, doing])
    try:
        yield lambda: _note([who, doing])
    finally:
        _note(None)


def keep_journal(file: TextIO) -> None:
    """From now on, write each stage to `file`, for the process that watches this one."""
    global _journal
    _journal = file
    faulthandler.enable()


def _note(entry: list[str] | None) -> None:
    if _journal:
        print(json.dumps(entry), file=_journal, flush=True)


def in_child(args: argparse.Namespace) -> bool:
    """Return True in the child, which does the work. The parent waits for it and returns False.

    If the child fails, the parent writes result.json with the error and its symptom.
    """
    if args.journal:
        keep_journal(args.journal.open("a", encoding="utf-8"))
    if args.journal or args.timeout_s is None:
        return True
    journal = args.out / "journal"
    journal.touch()
    # This repeats the whole command line, so that the child also goes through the launcher.
    argv = [sys.executable, *sys.orig_argv[1:], "--journal", str(journal)]
    with subprocess.Popen(argv) as child:
        try:
            status, now = _wait(child, journal, args.timeout_s)
        finally:
            child.kill()
    journal.unlink()
    if status != 0:
        symptom, error = ending(status, now, args.timeout_s)
        print(error, file=sys.stderr)
        _write_result(args.out, error, symptom)
    return False


def _write_result(out: Path, error: str, symptom: str) -> None:
    result = {"format": 1, "error": error, "symptom": symptom}
    (out / "result.json").write_text(json.dumps(result), encoding="utf-8")


def _wait(
    child: subprocess.Popen[bytes], journal: Path, timeout_s: float
) -> tuple[int | None, list[str] | None]:
    """Return the child's exit status, or None if a stage timed out, and its last stage."""
    seen, since = 0, time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.1)
        lines = journal.read_bytes().split(b"\n")[:-1]
        now = json.loads(lines[-1]) if lines else None
        if len(lines) != seen:
            seen, since = len(lines), time.monotonic()
        if child.returncode is not None or (now and time.monotonic() - since > timeout_s):
            return child.returncode, now


def ending(status: int | None, now: list[str] | None, timeout_s: float) -> tuple[str, str]:
    """Return the symptom and the message for a process's exit `status`. None means that it hung."""
    who, doing = now or ("The process", "")
    during = f" while {doing}" if doing else ""
    if status is None:
        remedy = "If it is only slow, raise run_model.timeout_s."
        return "hang", f"{who} hung{during}: it had not returned after {timeout_s:g} s. {remedy}"
    if status >= 0xC0000000:  # Windows has these codes in place of signals.
        return "crash", f"{who} crashed with status 0x{status:08X}{during}."
    if status < 0:
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        cause = " Memory may have run out." if name == "SIGKILL" else ""
        return "crash", f"{who} crashed with {name}{during}.{cause}"
    return "error", f"{who} ended with exit status {status}{during}. See the log."


def why_untestable(script: Path) -> str:
    """Return why a script's exit status would say nothing about the wheel, or "" if it would."""
    try:
        statements = ast.parse(script.read_bytes()).body
    except (SyntaxError, ValueError) as error:  # Before Python 3.12, a NUL byte is a ValueError.
        line = f", line {number}," if (number := getattr(error, "lineno", None)) else ""
        return (
            f"{script.name}{line} is not valid Python {platform.python_version()}: "
            f"{getattr(error, 'msg', error)}. Save it as UTF-8, without the Markdown fences, "
            "prompts, curly quotes or non-breaking spaces that copying may have added."
        )
    # A docstring or a constant's assignment runs nothing, so its kind is left out.
    kinds = {type(getattr(each, "value", None) or each) for each in statements} - {ast.Constant}
    imports = {ast.Import, ast.ImportFrom}  # Imports alone are a test: they load the runtime.
    if not kinds or (kinds - imports and kinds <= {*imports, ast.FunctionDef, ast.ClassDef}):
        return f"{script.name} runs nothing. Check the file, and call its test at the top level."
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("script", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    add_options(parser)
    args = parser.parse_args()
    if error := why_untestable(args.script):
        _write_result(args.out, error, "inconclusive")
    elif in_child(args):
        _note([args.script.name, ""])
        sys.argv, sys.path[0] = [str(args.script)], str(args.script.parent)
        sys.dont_write_bytecode = True
        if not os.access(".", os.W_OK):  # As in a container. Many a script saves its model here.
            scratch = Path(tempfile.mkdtemp())
            for each in Path.cwd().iterdir():
                (scratch / each.name).symlink_to(each)
            os.chdir(scratch)
        runpy.run_path(str(args.script), run_name="__main__")
    elif not (args.out / "result.json").exists():
        _write_result(args.out, "", "")


if __name__ == "__main__":
    main()
