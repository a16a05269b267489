"""Runs a small network on ONNX Runtime and in NumPy. It needs only what the wheel requires."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

SHAPES = {
    "image": (2, 3, 8, 8),
    "kernel": (4, 3, 3, 3),
    "weights": (144, 16),
    "bias": (16,),
    "scale": (16,),
}


def in_numpy(image: Any, kernel: Any, weights: Any, bias: Any, scale: Any) -> list[Any]:
    windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.float64), (3, 3), (2, 3))
    active = np.einsum("nchwij,kcij->nkhw", windows, kernel).clip(min=0)
    shifted = active.reshape(len(image), -1) @ weights + bias
    centred = shifted - shifted.mean(-1, keepdims=True)
    scores = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * scale
    return [scores, np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", required=True)
    parser.add_argument("--provider-option", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    random = np.random.default_rng(0)
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    # TF32, CUDA's default, keeps too few bits for the comparison.
    options = {"use_tf32": "0"} if args.provider == "CUDAExecutionProvider" else {}
    options.update(each.split("=", 1) for each in args.provider_option)
    model = str(Path(__file__).with_name("model.onnx"))
    session = onnxruntime.InferenceSession(model, providers=[(args.provider, options)])
    difference = np.stack(session.run(None, inputs)) - np.stack(in_numpy(**inputs))
    result = {
        "format": 1,
        "version": onnxruntime.__version__,
        "largest_difference": float(np.abs(difference).max()),
    }
    args.output.write_text(json.dumps(result, indent=2), encoding="utf-8")
    print(result)


if __name__ == "__main__":
    main()
