"""Loads and runs a model, and compares its outputs with the expected ones or else the CPU's.

It writes result.json, also when the model fails, and data.npz: the first inputs and their outputs.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tensors
import values

CPU = "CPUExecutionProvider"


class ModelError(Exception):
    """The runtime could not load or run the model. The message quotes it."""


def load(model: Path, provider: str) -> Any:
    # TF32, CUDA's default, keeps too few bits for the comparison.
    options = {"use_tf32": 0} if provider == "CUDAExecutionProvider" else {}
    try:
        return onnxruntime.InferenceSession(str(model), providers=[(provider, options)])
    except Exception as error:  # The runtime's errors have no other base class.
        version = onnxruntime.__version__
        raise ModelError(f"ONNX Runtime {version} cannot load {model.name}: {error}") from None


def run(session: Any, inputs: values.Arrays, remedy: str) -> values.Arrays:
    once = values.runner(session, inputs)
    try:
        returned = once()
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime {onnxruntime.__version__} loaded the model, but failed on "
            f"{described(inputs)}: {str(error).strip()}{remedy}"
        ) from None
    return values.fetch(session, returned)


def described(inputs: values.Arrays) -> str:
    shapes = [f"{name} {list(array.shape)}" for name, array in inputs.items()]
    more = f" and {len(shapes) - 6} more" if len(shapes) > 6 else ""
    return ", ".join(shapes[:6]) + more or "no inputs"


def check(args: argparse.Namespace, result: dict[str, Any]) -> None:
    session, on_cpu = load(args.model, args.provider), None
    for index, path in enumerate(args.data or [None]):
        if path:
            arrays, remedy = values.read(path, session), ""
        else:
            arrays = tensors.seeded(session, args.seed, dict(args.dim), dict(args.shape))
            remedy = "\nIf seeded inputs do not suit it, set run_model.dims, shapes or data."
        takes = values.inputs_of(session)
        inputs = {key: array for key, array in arrays.items() if values.belongs_to(key, takes)}
        expected = {key: array for key, array in arrays.items() if key not in inputs}
        outputs = run(session, inputs, remedy)
        if not index:
            result["inputs"] = described(inputs)
            values.save(args.out / "data.npz", {**outputs, **inputs})
        for name, array in outputs.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                result["not_finite"] = list(dict.fromkeys([*result["not_finite"], name]))

        reference = "the expected values"
        if not expected and args.provider != CPU and not args.no_cpu_reference:
            on_cpu = on_cpu or load(args.model, CPU)
            expected, reference = run(on_cpu, inputs, remedy), "the CPU's values"
        if expected and reference not in result["references"]:
            result["references"].append(reference)
        given = [
            each
            for each in session.get_outputs()
            if any(values.belongs_to(key, [each]) for key in expected)
        ]
        for name in {**expected, **outputs}:
            if values.belongs_to(name, given):
                pair = outputs.get(name), expected.get(name)
                largest, problem = tensors.difference(*pair, args.rtol, args.atol)
                found = {"name": name, "difference": largest, "problem": problem}
                result["compared"].append({"data": path.name if path else "seeded", **found})


def dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    return name, int(size)


def shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    return name, [int(each) for each in sizes.split(",") if each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--provider", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dim", type=dimension, action="append", default=[])
    parser.add_argument("--shape", type=shape, action="append", default=[])
    parser.add_argument("--rtol", type=float)
    parser.add_argument("--atol", type=float)
    parser.add_argument("--no-cpu-reference", action="store_true")
    args = parser.parse_args()

    result: dict[str, Any] = {"format": 1, "version": onnxruntime.__version__, "error": ""}
    result.update(inputs="", not_finite=[], references=[], compared=[])
    try:
        check(args, result)
    except (ModelError, values.InputError) as error:
        result["error"] = str(error).strip()
        print(result["error"], file=sys.stderr)
    (args.out / "result.json").write_text(json.dumps(result, indent=2), encoding="utf-8")


if __name__ == "__main__":
    main()
