"""Compares two installed wheels on each case: first their outputs, and later their times.

    measure.py outputs OPTIONS --case NAME MODEL [OPTIONS OF run.py] [--case ...]
    measure.py times OPTIONS --case NAME MODEL DATA [--case ...]

Options that it does not know are session options, which both wheels get. The folder of run_model's
run.py has to be on PYTHONPATH. It writes cases.json. A case that fails gets an `error` there, and
the others go on.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import operators
import pairs


class Comparison:
    """The two wheels, and how they are to run a model."""

    def __init__(self, args: argparse.Namespace, session_options: list[str]) -> None:
        self.args = args
        self.common = ["--provider", args.provider, *session_options]
        self.launcher = [args.launcher, *args.launch]

    def sides(self, launcher: list[str]) -> tuple[pairs.Side, pairs.Side]:
        return (
            pairs.Side("the base wheel", self.args.base, launcher, self.args.timeout_s),
            pairs.Side("the wheel under test", self.args.tested, launcher, self.args.timeout_s),
        )

    def run(self, tested: bool, out: Path, *arguments: object) -> dict[str, Any]:
        """Run run_model's run.py on one wheel, record the providers, and return its result."""
        spec = importlib.util.find_spec("run")
        assert spec is not None
        out.mkdir(parents=True)
        record = ["--providers", str(out / "providers.json")]
        side = self.sides([*self.launcher, *record, "--script"])[tested]
        options = ["--timeout-s", side.timeout_s, "--no-cpu-reference", "--out", out]
        if status := side.start(Path(str(spec.origin)), *arguments, *self.common, *options).wait():
            raise side.ended(status, "")
        result: dict[str, Any] = json.loads((out / "result.json").read_bytes())
        if result["error"]:
            raise pairs.CaseError(f"On {side.title}: {result['error']}", result["symptom"])
        if tested:  # Only the base's data is read again, and it may be large.
            (out / "data.npz").unlink()
        return result

    def outputs(self, number: int, arguments: list[str]) -> dict[str, Any]:
        """Judge each output by its expected value, and where there is none by the base's."""
        out = self.args.out / str(number)
        second_model = ["--reference", self.args.reference] if self.args.reference else []
        base = self.run(False, out / "base", *arguments, *second_model)
        tested = self.run(True, out / "tested", *arguments, "--data", out / "base" / "data.npz")
        names = dict(zip(tested["sets"], base["sets"], strict=True))
        names[f"{tested['sets'][0]}, again"] = f"{base['sets'][0]}, again"
        rows = {
            (names[row["data"]], row["name"]): {**row, "reference": "the base wheel's"}
            for row in tested["compared"]
        }
        if base["compared"]:
            expected = self.run(True, out / "expected", *arguments, *second_model)
            reference = " and ".join(expected["references"])
            for row in expected["compared"]:
                rows[row["data"], row["name"]] = {**row, "reference": reference}
        return {
            "inputs": base["inputs"],
            "outputs": [{**row, "data": data} for (data, _), row in rows.items()],
            "never_finite": base["never_finite"],
            "wrong_on_base": sorted({row["name"] for row in base["compared"] if row["problem"]}),
        }

    def times(self, _number: int, model_and_data: list[str]) -> dict[str, Any]:
        args = self.args
        base, tested = self.sides([*self.launcher, "--script"] if args.launch else [])
        arguments = [*model_and_data, *self.common, "--threads", args.threads]
        limits = args.min_change, args.max_seconds
        case: dict[str, Any] = pairs.time_case(base, tested, arguments, *limits)
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            try:
                folder = Path(scratch).absolute()
                case["operators"] = operators.profile_case(base, tested, arguments, folder)
            except (pairs.CaseError, OSError, ValueError, KeyError) as error:  # The verdict stands.
                print(f"The profiler gave no times: {error}")
        return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=("outputs", "times"))
    parser.add_argument("--base", type=Path, required=True)
    parser.add_argument("--tested", type=Path, required=True)
    parser.add_argument("--provider", required=True)
    parser.add_argument("--timeout-s", type=float, required=True)
    parser.add_argument("--launcher", required=True, help="scripts/ort/launch.py")
    parser.add_argument("--launch", action="append", default=[], help="an option for the launcher")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--reference", help="for outputs, a model that gives the expected ones")
    parser.add_argument("--threads", type=int, help="for times")
    parser.add_argument("--min-change", type=float, help="for times")
    parser.add_argument("--max-seconds", type=float, help="for times")
    groups = itertools.groupby(sys.argv[1:], lambda word: word == "--case")
    options, *wanted = (list(words) for is_mark, words in groups if not is_mark)
    args, session_options = parser.parse_known_args(options)
    comparison = Comparison(args, session_options)
    measure = comparison.outputs if args.what == "outputs" else comparison.times

    cases = []
    for number, (name, *arguments) in enumerate(wanted):
        print(name)
        try:
            cases.append({"name": name, **measure(number, arguments)})
        except pairs.CaseError as error:
            cases.append({"name": name, "error": str(error), "symptom": error.symptom})
            print(error)
    found = json.dumps({"format": 1, "cases": cases})
    (args.out / "cases.json").write_text(found, encoding="utf-8")


if __name__ == "__main__":
    main()
