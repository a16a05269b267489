"""Checks the runtime's kernels against ONNX's reference evaluator."""

from __future__ import annotations

import _thread
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import graphs
import numpy as np
import onnx
import tensors
import values
from values import Arrays

TITLE = f"ONNX's reference evaluator (onnx {onnx.__version__})"
LONGEST_S = 5.0
"""The time limit of one evaluation. Some operators are Python loops that could take hours."""
SCAN_S = 60.0
NODES_AT_ONCE, CHECKS_OF_ONE_KIND = 50, 2


def outputs(file: Path, inputs: Arrays) -> Arrays | None:
    """Return the model's outputs, or None if the evaluator cannot give them in time."""
    from onnx.reference import ReferenceEvaluator

    timer = threading.Timer(LONGEST_S, _thread.interrupt_main)
    began = time.monotonic()
    try:
        try:
            timer.start()
            model = onnx.load(str(file))
            if any(node.op_type in graphs.RANDOM for node in graphs.all_nodes(model.graph)):
                return None
            if not all(graphs.is_plain(each) for each in model.graph.input):
                return None
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                found = ReferenceEvaluator(model).run(None, inputs)
            names = [each.name for each in model.graph.output]
            return dict(values.flatten(dict(zip(names, found, strict=True))))
        finally:
            timer.cancel()
    except KeyboardInterrupt:
        if time.monotonic() - began < LONGEST_S:
            raise
    except Exception:  # It lacks many operators, and fails on them in many ways.
        pass
    return None


def differs(found: Any, expected: Any) -> bool:
    """Return whether two kernels, given the same inputs, differ by more than their rounding."""
    largest, problem = tensors.difference(found, expected)
    if not problem or not tensors.comparable(found, expected):
        return bool(problem)
    if found.dtype.kind != "f":
        return bool(largest > (found.dtype in (np.int8, np.uint8)))  # A tie may round either way.
    size = tensors.spread(expected, np.zeros_like(expected)).typical
    return bool(largest > 0.01 * size or (np.isfinite(found) != np.isfinite(expected)).any())


class Scan(NamedTuple):
    wrong: int | None
    """The place of the first node whose result the evaluator disputes."""
    checked: set[int]


def scan(
    graph: graphs.Graph, save: Callable[[graphs.Piece], Path], slow: set[str], seconds: float
) -> Scan:
    """Check each node on the inputs that the runtime really gave it.

    That way rounding errors cannot add up, and an operator that the evaluator lacks leaves only
    that node unchecked. A node counts as checked when enough others with its attributes and shapes
    were. `slow` collects the operators that the evaluator took too long for.
    """
    end, checked, kinds = time.monotonic() + seconds, set[int](), Counter[str]()
    last_use = {name: place for place, names in enumerate(graph.reads) for name in names}
    for first in range(0, len(graph.nodes), NODES_AT_ONCE):
        places = range(first, min(first + NODES_AT_ONCE, len(graph.nodes)))
        made = [n for at in places for n in graph.nodes[at].output if n in graph.used]
        graph.learn(list(filter(graph.can_be_given, made)))
        for place in places:
            node = graph.nodes[place]
            if time.monotonic() > end:
                return Scan(None, checked)
            given = [graph.known.get(name) for name in graph.reads[place]]
            shapes = [None if each is None else (each.shape, each.dtype) for each in given]
            kind = repr(
                (node.op_type, [hash(e.SerializeToString()) for e in node.attribute], shapes)
            )
            if node.op_type == "Constant" or kinds[kind] >= CHECKS_OF_ONE_KIND:
                checked.add(place)
                continue
            # ONNX leaves open what most operators make of NaN.
            if node.op_type in slow or any(map(_has_nan, given)):
                continue
            began, piece = time.monotonic(), graph.cut([place])
            expected = piece and outputs(save(piece), piece.inputs)
            if time.monotonic() - began > LONGEST_S:
                slow.add(node.op_type)
            if expected and expected.keys() <= graph.known.keys():
                if any(differs(graph.known[name], array) for name, array in expected.items()):
                    return Scan(place, checked)
                checked.add(place)
                kinds[kind] += 1
        for name in [n for n in graph.known if n in graph.makers and last_use.get(n, 0) <= place]:
            del graph.known[name]
    return Scan(None, checked)


def _has_nan(array: Any) -> bool:
    return array is not None and array.dtype.kind == "f" and bool(np.isnan(array).any())
