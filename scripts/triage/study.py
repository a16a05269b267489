"""One stage of `triage`. It adds what it finds to the findings.json of the stage before.

    study.py symptom|optimizer|nodes OPTIONS --case MODEL [OPTIONS OF run.py]

Options that it does not know are session options. The folders of run_model's and compare's scripts
have to be on PYTHONPATH. This process never loads the runtime: its workers do.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import optimizers
import seeds
import values
from faults import Bench, Fault
from graphs import Piece
from reduction import Reduction
from symptom import Examination


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("stage", choices=("symptom", "optimizer", "nodes"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--tested", type=Path, required=True, help="where the wheel is installed")
    parser.add_argument("--base", type=Path)
    parser.add_argument("--outputs-only", action="store_true", help="ask only the base")
    parser.add_argument("--launcher", required=True, help="scripts/ort/launch.py")
    parser.add_argument("--launch", action="append", default=[], help="an option for the launcher")
    parser.add_argument("--provider", required=True)
    parser.add_argument("--timeout-s", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--earlier", type=Path, help="the output of the first stage")
    parser.add_argument("--findings", type=Path, help="those of the stage before")
    parser.add_argument("--so-far", type=Path, help="a folder for what a stopped stage leaves")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--min-change", type=float, default=0.05)
    parser.add_argument("--max-seconds", type=float, default=60)
    parser.add_argument("--data", type=Path, nargs="+")
    parser.add_argument("--reference", type=Path)
    parser.add_argument("--rtol", type=float)
    parser.add_argument("--atol", type=float)
    parser.add_argument("--quantizer", action="append", default=[])
    seeds.add_options(parser)
    return parser


def stage(args: argparse.Namespace, session: list[str], case: list[str]) -> dict[str, Any]:
    found = json.loads(args.findings.read_bytes()) if args.findings else {}
    if found.get("symptom") == "none":
        return found
    with tempfile.TemporaryDirectory(dir=".", ignore_cleanup_errors=True) as scratch:
        bench = Bench(args, session, Path(scratch).absolute())
        try:
            bench.load()
            if args.stage == "symptom":
                return dict(Examination(bench, case).run())
            fault = Fault(bench, found)
            whole = Piece(bench.model, values.load(args.earlier / "inputs.npz"))
            if args.stage == "optimizer":
                return {**found, **optimizers.find(fault, whole), "optimizers_known": True}
            return dict(Reduction(fault, whole).run())
        finally:
            bench.close()


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # It also stops the evaluator.
    mark = sys.argv.index("--case")
    case = sys.argv[mark + 1 :]
    args, session = options().parse_known_args([sys.argv[1], *case, *sys.argv[2:mark]])
    try:
        found = stage(args, session, case)
    except values.InputError as error:
        found = {"refused": str(error)}
    if (record := args.out / "providers.json").exists():
        found["provider"] = json.loads(record.read_bytes()).get("found", "")
    (args.out / "findings.json").write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main()
