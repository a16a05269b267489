"""Runs a folder of ONNX's tests, each a folder with a model and its `test_data_set_N` folders.

It takes the options of run.py, and writes what run.py would for each test to cases/TEST.json.
The tests share a process, which a crash or a hang ends. The next one goes on with the next test.
"""

from __future__ import annotations

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import run
import values
import watch

# The tolerances of ONNX's own runner.
RTOL, ATOL, BFLOAT16_RTOL = 1e-3, 1e-7, 2**-6
# The launcher rewrites its whole record for each session, which gets slow as it grows.
TESTS_PER_PROCESS = 200


class Test(run.Trial):
    """A trial by the rules of ONNX's runner: its tolerances, and no allowance for noise."""

    def __init__(self, args: argparse.Namespace, result: dict[str, Any], scratch: Path) -> None:
        test = args.model
        models = list(test.glob("*.onnx"))
        sets = [each for each in test.iterdir() if re.fullmatch(r"test_data_set_\d+", each.name)]
        if len(models) != 1 or not sets:
            raise values.InputError(
                f"{test.name} is no test. Give it one .onnx file and a test_data_set_0, or move it."
            )
        own = own_tolerances(test / "data.json")
        args.model, args.data = models[0], sorted(sets)
        super().__init__(args, result, scratch)
        coarse = "bfloat16" in map(values.element_of, self.session.get_outputs())
        if args.rtol is None:
            args.rtol = max(own["rtol"], BFLOAT16_RTOL if coarse else 0)
        if args.atol is None:
            args.atol = own["atol"]

    def noises(self, inputs: values.Arrays) -> Iterator[Any]:
        return iter(())


def own_tolerances(file: Path) -> dict[str, float]:
    try:
        given = json.loads(file.read_bytes()) if file.exists() else {}
        return {"rtol": float(given.get("rtol", RTOL)), "atol": float(given.get("atol", ATOL))}
    except (AttributeError, TypeError, ValueError) as error:
        message = f"{file.name} is damaged ({error}). Make it an object with rtol and atol."
        raise values.InputError(message) from None


def main() -> None:
    args = run.options().parse_args()
    cases, record = args.out / "cases", args.out / "providers.json"
    cases.mkdir(exist_ok=True)
    folders = sorted(each for each in args.model.iterdir() if each.is_dir())
    files = {each: cases / f"{each.name}.json" for each in folders if each.name[0] != "."}

    def waiting() -> list[Path]:
        return [test for test, file in files.items() if not file.exists()]

    sessions = []
    while left := waiting():
        if watch.in_child(args):
            for test in left[:TESTS_PER_PROCESS]:
                print(test.name, flush=True)
                began = time.monotonic()
                result = run.attempt(argparse.Namespace(**{**vars(args), "model": test}), Test)
                result["seconds"] = time.monotonic() - began
                files[test].write_text(json.dumps(result), encoding="utf-8")
            return
        if (ending := args.out / "result.json").exists():
            # A process that dies on its way out has no test left, so its last one is blamed.
            batch, rest = left[:TESTS_PER_PROCESS], waiting()
            ending.replace(files[next((each for each in batch if each in rest), batch[-1])])
        if record.exists():  # Each process starts the launcher's record of providers anew.
            found = json.loads(record.read_bytes())
            sessions += found["sessions"]
            record.write_text(json.dumps({**found, "sessions": sessions}), encoding="utf-8")
    (args.out / "data.npz").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
