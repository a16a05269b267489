"""Loads and runs a model, and compares its outputs with the expected ones or else a reference's.

It writes result.json, also when the model fails, and data.npz: all the inputs and their outputs.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import noise
import numpy as np
import onnxruntime
import seeds
import sessions
import tensors
import values
import watch
from sessions import CPU, ModelError
from values import Arrays

SEEDING = "If seeded inputs do not suit it, set run_model.dims, shapes, ranges, values or data."


class Trial:
    """Runs one model on one wheel, and makes the further sessions that judge its outputs."""

    def __init__(self, args: argparse.Namespace, result: dict[str, Any], scratch: Path) -> None:
        self.args, self.result, self.scratch = args, result, scratch
        self.session = sessions.load(args.model, args.provider, args)

    def unoptimized(self, model: Path, title: str) -> Any:
        made = sessions.options(self.args, "disable")
        made.log_severity_level = 4  # Its errors are raised too, and some are expected.
        return sessions.load(model, CPU, self.args, made, title)

    @functools.cached_property
    def plain(self) -> Any:
        return self.unoptimized(self.args.model, f"{self.args.model.name} without optimizers")

    @functools.cached_property
    def second_model(self) -> Any:
        return self.unoptimized(self.args.reference, f"the reference {self.args.reference.name}")

    @functools.cached_property
    def dithered(self) -> Any:
        # Against another model, all rounding counts as noise, which is about one 8-bit step.
        file, by = self.scratch / "dithered.onnx", 1e-2 if self.args.reference else 1e-3
        noise.save_dithered(self.args.model, file, self.args.quantizer, by)
        return self.unoptimized(file, "the copy that measures rounding noise")

    def refuses(self, inputs: Arrays) -> bool:
        """Return whether `inputs` are invalid: the model fails on them without optimizers too."""
        try:
            sessions.run(self.plain, inputs)
        except ModelError as error:
            return bool(error.symptom == "error")
        return False

    def seeded(self) -> Iterator[tuple[str, Arrays, Arrays, Arrays]]:
        """Yield sets of random inputs as `given` does, in the first sizes that the model takes."""
        refused: list[ModelError] = []
        for sets in seeds.choices(self.session, self.args):
            unfit = []
            for name, inputs in sets.items():
                try:
                    outputs = sessions.run(self.session, inputs)
                except ModelError as error:
                    if not self.refuses(inputs):
                        raise
                    unfit.append(name)
                    refused.append(error)
                else:
                    yield name, inputs, {}, outputs
            if not unfit:
                return
            if len(unfit) < len(sets):  # The sizes suit it, so this may be a kernel's fault.
                cause = f"That was on the {unfit[-1]} inputs; it ran on others of that size."
                raise ModelError(f"{refused[-1]}\n{cause} {SEEDING}", "error")
            self.result["notes"].append(f"It refuses {sessions.described(inputs)}.")
        raise ModelError(f"{refused[0]}\n{SEEDING}", "error")

    def given(self) -> Iterator[tuple[str, Arrays, Arrays, Arrays]]:
        """Yield the name, inputs, expected outputs and outputs of each of the user's data sets."""
        takes = values.inputs_of(self.session)
        for path in self.args.data:
            for name, arrays in values.read_sets(path, self.session).items():
                inputs = {k: array for k, array in arrays.items() if values.belongs_to(k, takes)}
                expected = {key: array for key, array in arrays.items() if key not in inputs}
                yield name, inputs, expected, sessions.run(self.session, inputs)

    def reference(self, inputs: Arrays) -> tuple[str, Arrays]:
        """Return the name and the outputs of the run that replaces missing expected outputs."""
        args = self.args
        if args.reference:
            takes = values.inputs_of(self.second_model)
            own = {key: array for key, array in inputs.items() if values.belongs_to(key, takes)}
            return f"the values of {args.reference.name}", sessions.run(self.second_model, own)
        if args.no_cpu_reference or (args.provider == CPU and args.optimization == "disable"):
            return "", {}
        title = "the unoptimised run" if args.provider == CPU else "the CPU's unoptimised run"
        try:
            return title, sessions.run(self.plain, inputs)
        except ModelError as error:
            remedy = "That run is the reference. Give expected outputs in run_model.data."
            raise ModelError(f"{str(error).strip()}\n{remedy}", error.symptom) from None

    def noises(self, inputs: Arrays) -> Iterator[tuple[str, dict[str, tensors.Noise]]]:
        """Yield each kind of noise that may explain a difference, with its size in each output.

        Noise is measured without optimizers, or a fault that gives random values would excuse
        itself.
        """
        try:
            yield "random", noise.measured(lambda: sessions.run(self.plain, inputs))
            if self.args.quantizer and self.args.rtol is None and self.args.atol is None:
                yield "rounding", noise.measured(lambda: sessions.run(self.dithered, inputs))
        except ModelError as error:  # The difference then stands.
            print(f"The model's noise is unknown. {error}")

    def judge(self, inputs: Arrays, outputs: Arrays, expected: Arrays) -> list[dict[str, Any]]:
        """Return a row of result.json for each output that `expected` has, in whole or in part.

        A row is `drowned` if the model's own noise is too large to tell whether the output is
        right.
        """
        given = [
            each
            for each in self.session.get_outputs()
            if any(values.belongs_to(key, [each]) for key in expected)
        ]
        narrow = [each for each in given if values.element_of(each) in values.NARROW]
        rows, unexplained, resized = [], [], []
        for name in {**expected, **outputs}:
            if values.belongs_to(name, given):
                pair = outputs.get(name), expected.get(name)
                coarse = values.belongs_to(name, narrow)
                largest, problem = tensors.difference(*pair, self.args.rtol, self.args.atol, coarse)
                row = {"name": name, "difference": largest, "problem": problem}
                rows.append({**row, **tensors.agreement(*pair)})
                unexplained += rows[-1:] if problem and tensors.comparable(*pair) else []
                resized += rows[-1:] if tensors.resized(*pair) else []
        with contextlib.suppress(ModelError):  # The difference then stands.
            drawn = noise.drawn_shapes(lambda: sessions.run(self.plain, inputs)) if resized else ()
            for row in (each for each in resized if each["name"] in drawn):
                row.update(noise="shape", drowned=True)
        for kind, noises in self.noises(inputs) if unexplained else ():
            for row in unexplained:
                name = row["name"]
                if row["problem"] and name in noises:
                    row.update(noise=kind, noise_largest=noises[name].largest)
                    judged = noises[name], outputs[name], expected[name]
                    if tensors.within(*judged):
                        row["drowned"] = kind == "rounding" and tensors.drowned(*judged)
                        row["problem"] = row["problem"] if row["drowned"] else ""
        return rows

    def run_again(self, name: str, inputs: Arrays, first: Arrays, expected: Arrays) -> None:
        """Run the model a second time, and judge that run too if it differs from the first.

        Without `expected`, the reference also runs again, so that both draw the same random
        numbers.
        """
        again = sessions.run(self.session, inputs)
        if changed := [key for key in first if tensors.difference(again.get(key), first[key])[1]]:
            self.result["notes"].append(f"Two runs on the same inputs differ in {changed[0]}.")
            rows = self.judge(inputs, again, expected or self.reference(inputs)[1])
            self.result["compared"] += [{"data": f"{name}, again", **row} for row in rows]

    def check(self) -> None:
        args, result = self.args, self.result
        kept: dict[str, Arrays] = {}
        floats, excused, not_finite = set[str](), set[str](), set[str]()
        for name, inputs, expected, outputs in self.given() if args.data else self.seeded():
            result["inputs"] = result["inputs"] or sessions.described(inputs)
            kept[name] = {**outputs, **inputs}
            for key, array in outputs.items():
                if array.dtype.kind == "f" and array.size:
                    finite = np.isfinite(array)
                    floats.add(key)
                    excused.update([key] if finite.any() or key in expected else [])
                    not_finite.update([] if finite.all() else [key])
            expected = {} if args.reference else expected
            reference, right = (
                ("the expected values", expected) if expected else self.reference(inputs)
            )
            rows = self.judge(inputs, outputs, right)
            if args.reference and not rows:
                raise values.InputError(
                    f"{args.reference.name} has no output of the same name as {args.model.name}. "
                    "Give run_model.reference another form of the same model."
                )
            result["compared"] += [{"data": name, **row} for row in rows]
            if len(kept) == 1:
                self.run_again(name, inputs, outputs, expected)
            if rows and reference not in result["references"]:
                result["references"].append(reference)
        # An output with a random shape cannot be compared. That counts only if it never could be.
        judged = {row["name"] for row in result["compared"] if row.get("noise") != "shape"}
        result["compared"] = [
            row
            for row in result["compared"]
            if row.get("noise") != "shape" or row["name"] not in judged
        ]
        result.update(sets=list(kept), not_finite=sorted(not_finite))
        result["never_finite"] = sorted(floats - excused)
        values.save_sets(args.out / "data.npz", kept)


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--provider", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, nargs="+")
    parser.add_argument("--rtol", type=float)
    parser.add_argument("--atol", type=float)
    parser.add_argument("--reference", type=Path, help="a model that gives the expected outputs")
    parser.add_argument("--no-cpu-reference", action="store_true")
    parser.add_argument("--quantizer", action="append", default=[], help="an operator that rounds")
    parser.add_argument("--optimized", type=Path, help="the file for the optimised graph")
    for module in (seeds, sessions, watch):
        module.add_options(parser)
    return parser


def attempt(args: argparse.Namespace, trial: type[Trial] = Trial) -> dict[str, Any]:
    """Run the trial, and return the content of result.json, whether or not the model fails."""
    result: dict[str, Any] = {"format": 1, "version": onnxruntime.__version__, "error": ""}
    result.update(symptom="", inputs="", notes=[], references=[], compared=[], never_finite=[])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            trial(args, result, Path(scratch)).check()
            if args.optimized:
                args.optimized.parent.mkdir(exist_ok=True)
                sessions.save_optimized(args.model, args.provider, args, args.optimized)
        except (ModelError, values.InputError) as error:
            result.update(error=str(error).strip(), symptom=getattr(error, "symptom", ""))
            print(result["error"], file=sys.stderr)
    return result


def main() -> None:
    args = options().parse_args()
    if watch.in_child(args):
        text = json.dumps(attempt(args), indent=2)
        (args.out / "result.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
