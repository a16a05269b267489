"""Measures how much a correct model's outputs vary, through its random numbers or rounding."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensors
from values import Arrays

# A few values say little about their spread, so they are drawn more often.
_FEW_VALUES, _RUNS_FOR_FEW, _RUNS_FOR_MANY = 1000, 32, 4
_RUNS_FOR_SHAPES = 8


def measured(run: Callable[[], Arrays]) -> dict[str, tensors.Noise]:
    """Return the largest variation of each output that changes from run to run."""
    first, found = run(), dict[str, tensors.Noise]()
    few = any(array.size < _FEW_VALUES for array in first.values())
    for _ in range(_RUNS_FOR_FEW if few else _RUNS_FOR_MANY):
        for name, array in run().items():
            if name in first and array.shape == first[name].shape and array.dtype.kind != "U":
                new, old = tensors.spread(array, first[name]), found.get(name, (0.0, 0.0))
                if new.largest:
                    found[name] = tensors.Noise(*np.maximum(new, old).tolist())
    return found


def drawn_shapes(run: Callable[[], Arrays]) -> set[str]:
    """Return the outputs whose shape changes from run to run, as generated speech does."""
    first = run()
    later = (pair for _ in range(_RUNS_FOR_SHAPES) for pair in run().items())
    return {name for name, array in later if name in first and array.shape != first[name].shape}


def save_dithered(model: Path, file: Path, quantizers: list[str], by: float) -> None:
    """Write a copy of a model that perturbs each quantizer's input by up to the fraction `by`.

    A number halfway between two steps then rounds either way, as it does when two correct kernels
    add in a different order. Weights stay as they are, so a fault in them is not excused.
    """
    import onnx
    from onnx import helper

    loaded, count = onnx.load(str(model)), itertools.count()

    def dither(graph: Any, weights: set[str]) -> None:
        weights = weights | {each.name for each in graph.initializer}
        weights |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
        nodes = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    dither(attribute.g, weights)
            if node.op_type in quantizers and node.input[0] not in weights:
                seed, number = next(count), node.input[0]
                factor, moved = f"noxyard_factor_{seed}", f"noxyard_moved_{seed}"
                limits = {"low": 1 - by, "high": 1 + by, "seed": float(seed)}
                nodes.append(helper.make_node("RandomUniformLike", [number], [factor], **limits))
                nodes.append(helper.make_node("Mul", [number, factor], [moved]))
                node.input[0] = moved
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)

    dither(loaded.graph, set())
    onnx.save(loaded, str(file), save_as_external_data=True, location="weights")
