"""The third stage of `triage`, which finds the fewest nodes and smallest inputs with the fault."""

from __future__ import annotations

import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

import evaluator
import graphs
import onnx
import search
import tensors
import values
from faults import Fault, say, wrong_rows
from graphs import Piece
from onnx import external_data_helper, helper, numpy_helper
from values import Arrays

_LARGEST_FILE = 2**30
_SAVE_EVERY_S = 3.0


class Reduction:
    """Cuts the model down, and keeps only what was seen to have the fault."""

    def __init__(self, fault: Fault, whole: Piece) -> None:
        self.fault, self.bench, self.best, self.tries = fault, fault.bench, whole, 0
        self._next_save = 0.0

    def run(self) -> dict[str, Any]:
        found, graph = self.fault.found, self.bench.graph(self.best)
        places = list(range(len(graph.nodes)))
        wrong = [name for name, e in graph.outputs.items() if _holds_one_of(e, found["outputs"])]
        likely = [found["place"]] if "place" in found else graph.ancestors(wrong, lambda _: False)
        if likely and likely != places and self.keeps(graph.cut(likely)):
            places = likely
        # Expected outputs say nothing about the values inside, so any last node would seem wrong.
        if found["reference"] != "expected":
            self._fewest_nodes(graph, places)
            while any(self.keeps(body) for body in self._bodies()):
                graph = self.bench.graph(self.best)
                self._fewest_nodes(graph, list(range(len(graph.nodes))))
            self._smallest_inputs()
        return self.leave(self.bench.args.out, finished=True)

    def keeps(self, piece: Piece | None) -> bool:
        """Take a piece as the best so far if it shows the fault."""
        self.tries += 1
        say(f"{self.best.size} of {self.fault.found['total_nodes']} nodes left, try {self.tries}")
        if not self.fault.shown_by(piece):
            return False
        assert piece
        self.best = piece
        if not self._next_save:
            self._next_save = time.monotonic() + _SAVE_EVERY_S
        elif (began := time.monotonic()) > self._next_save:
            self.leave(self.bench.args.so_far, finished=False)
            self._next_save = time.monotonic() + max(_SAVE_EVERY_S, 5 * (time.monotonic() - began))
        return True

    def _fewest_nodes(self, graph: graphs.Graph, places: list[int]) -> None:
        search.fewest(places, lambda part: self.keeps(graph.cut(part)))

    def _bodies(self) -> list[Piece]:
        nested = self.best.size > len(self.best.model.graph.node)
        return list(self.bench.graph(self.best).bodies()) if nested else []

    def _smallest_inputs(self) -> None:
        # A cost shrinks with the inputs, and each try of a hang takes all of its time.
        if self.fault.found["cost"] or self.fault.symptom == "hang":
            return
        while any(self._is_valid(e) and self.keeps(e) for e in graphs.smaller(self.best)):
            pass

    def _is_valid(self, piece: Piece) -> bool:
        """Return whether a reference accepts the new sizes, which could otherwise cause an error.

        The evaluator answers some sizes that are too small with an empty tensor.
        """
        outputs = self.fault.expected(piece)
        return outputs is not None and bool(outputs) and all(e.size for e in outputs.values())

    def leave(self, out: Path, *, finished: bool) -> dict[str, Any]:
        """Write the reduced model and the findings so far into `out`, and return the findings."""
        fault, piece = self.fault, self.best
        timed_or_hung = fault.found["cost"] or fault.symptom == "hang"
        expected = ({} if timed_or_hung else fault.expected(piece)) or {}
        if finished and (tidy := _with_output_types(piece, expected)) != piece:
            piece = tidy if fault.shown_by(tidy) else piece
        found = {**fault.found, **_described(piece), "reduced": finished}
        floats = [each for each in expected.values() if each.dtype.kind == "f"]
        limits = (tensors.default_atol(each, each.dtype.itemsize == 2) for each in floats)
        found["atol"] = float(f"{max(limits, default=0):.2g}")
        if finished:
            found["attributes"] = self.bench.tested.ask("attributes", "").get("attributes", [])
        if finished and not timed_or_hung:
            found |= self._second_opinion(piece) | self._optimised(piece)
        shutil.rmtree(draft := out / "draft", ignore_errors=True)
        draft.mkdir()
        self._write_model(piece, draft / "model.onnx")
        _write_data(piece, expected, draft)
        shutil.rmtree(out / "reduced", ignore_errors=True)
        draft.rename(out / "reduced")
        (out / "findings.new").write_text(json.dumps(found), encoding="utf-8")
        (out / "findings.new").replace(out / "findings.json")
        return found

    def _second_opinion(self, piece: Piece) -> dict[str, str]:
        """Say whether the evaluator takes the side of the wheel under test."""
        if self.fault.symptom != "wrong" or self.fault.found["reference"] == "evaluator":
            return {}
        if not (theirs := evaluator.outputs(file := self.bench.save(piece), piece.inputs)):
            return {}
        answer = self.bench.tested.with_data("judge", file, theirs | piece.inputs)
        return {"evaluator": "disputes" if wrong_rows(answer) else "agrees"}

    def _optimised(self, piece: Piece) -> dict[str, Any]:
        file = self.bench.scratch / "optimized" / "model.onnx"
        options = ("--no-cpu-reference", f"--optimized={file}")
        self.bench.tested.with_data("judge", self.bench.save(piece), piece.inputs, *options)
        if not file.exists():
            return {}
        return {"optimised": _nodes(onnx.load(str(file), load_external_data=False).graph.node)}

    def _write_model(self, piece: Piece, file: Path) -> None:
        """Save a piece with its weights inside, unless they are large or the fault needs a file."""
        model = onnx.load(str(self.bench.save(piece)))
        for node in graphs.all_nodes(model.graph):
            node.ClearField("doc_string")  # Exporters put the user's paths and source there.
            node.ClearField("metadata_props")
        before = list(graphs.all_constants(piece.model.graph))
        outside = list(filter(external_data_helper.uses_external_data, before))
        size = sum(len(each.raw_data) for each in graphs.all_constants(model.graph))
        if outside and (
            size > _LARGEST_FILE or self.fault.look(Piece(model, piece.inputs)) != "same"
        ):
            for old, new in zip(before, graphs.all_constants(model.graph), strict=True):
                if external_data_helper.uses_external_data(old):
                    external_data_helper.set_external_data(new, "model.onnx.data")
        onnx.save(model, str(file))


def _holds_one_of(output: Any, keys: list[str]) -> bool:
    return any(values.belongs_to(key, [output]) for key in keys)


def _with_output_types(piece: Piece, expected: Arrays) -> Piece:
    """Declare the outputs' types and ranks, which other tools than the runtime insist on."""
    model = onnx.ModelProto()
    model.CopyFrom(piece.model)
    for each in model.graph.output:
        if each.name in expected and not each.type.tensor_type.HasField("shape"):
            array = expected[each.name]
            element = each.type.tensor_type.elem_type
            element = element or graphs.declared(each.name, array).type.tensor_type.elem_type
            each.CopyFrom(helper.make_tensor_value_info(each.name, element, [None] * array.ndim))
    return piece if model == piece.model else Piece(model, piece.inputs)


def _nodes(nodes: Any) -> list[dict[str, Any]]:
    return [
        {"name": e.name, "op_type": e.op_type, "inputs": graphs.reads(e), "outputs": [*e.output]}
        for e in nodes
    ]


def _described(piece: Piece) -> dict[str, Any]:
    graph = piece.model.graph
    # Whole numbers of 64 bits are shapes, axes and pads, and a single number is a scale.
    sizes = [math.prod(e.dims) for e in graphs.all_constants(graph) if e.data_type != e.INT64]
    return {
        "nodes": _nodes(graphs.all_nodes(graph)),
        "inputs": {name: list(array.shape) for name, array in piece.inputs.items()},
        "weights": sum(size for size in sizes if size > 1),
        "plain": all(map(graphs.is_plain, graph.input))
        and all(graphs.is_plain(e) or not e.type.WhichOneof("value") for e in graph.output),
    }


def _write_data(piece: Piece, expected: Arrays, folder: Path) -> None:
    """Write the data twice: as ONNX's tools read it, and for repro.py, which has only NumPy."""
    graph, arrays = piece.model.graph, {**expected, **piece.inputs}
    values.save(folder / "data.npz", arrays)
    (tests := folder / "test_data_set_0").mkdir()
    for kind, declarations in (("input", graph.input), ("output", graph.output)):
        weights = {each.name for each in graph.initializer}
        ordered = sorted(declarations, key=lambda each: each.name in weights)
        for number, each in enumerate(ordered):
            if (message := _message(each, arrays)) is not None:
                (tests / f"{kind}_{number}.pb").write_bytes(message.SerializeToString())


def _message(declaration: Any, arrays: Arrays) -> Any:
    name, kind = declaration.name, declaration.type
    if kind.HasField("optional_type"):
        return numpy_helper.from_optional(arrays.get(name), name)
    if kind.sequence_type.elem_type.HasField("tensor_type"):
        items = [arrays[key] for at in range(len(arrays)) if (key := f"{name}[{at}]") in arrays]
        return numpy_helper.from_list(items, name) if items or f"{name}[]" in arrays else None
    if name not in arrays:
        return None
    array, element = arrays[name], kind.tensor_type.elem_type
    if element and array.dtype.kind != "U":
        array = array.astype(helper.tensor_dtype_to_np_dtype(element))
    return graphs.as_tensor(name, array)
