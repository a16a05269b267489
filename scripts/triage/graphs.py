"""Cuts pieces out of a model. A value that a piece no longer computes becomes one of its inputs."""

from __future__ import annotations

import contextlib
import graphlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import values
from onnx import TensorProto, helper, numpy_helper
from values import Arrays

RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
LARGEST_NEW_CONSTANT = 2**26
_NARROW = {each.number for each in values.NARROW.values()}


class Piece(NamedTuple):
    """A model, and the one set of inputs on which it is tried."""

    model: Any
    inputs: Arrays

    @property
    def size(self) -> int:
        return sum(1 for _ in all_nodes(self.model.graph))


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def all_constants(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    yield from (each.values for each in graph.sparse_initializer)
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))
        for inner in subgraphs(node):
            yield from all_constants(inner)


def reads(node: Any) -> list[str]:
    """Return a node's inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for inner in subgraphs(node):
        own = {each.name for each in (*inner.input, *inner.initializer)}
        own.update(name for each in inner.node for name in each.output)
        used = [*(n for each in inner.node for n in reads(each)), *(e.name for e in inner.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def is_plain(value: Any) -> bool:
    """Return whether a graph's input or output is a tensor of a type that NumPy has."""
    element = value.type.tensor_type.elem_type
    return bool(element) and element not in _NARROW


def declared(name: str, array: Any) -> Any:
    text = array.dtype.kind == "U"
    element = TensorProto.STRING if text else helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)


def as_tensor(name: str, array: Any) -> Any:
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)


class Graph:
    """A model that is to be cut. Nodes are known by their places in the order of execution.

    `inferred` is the same graph with the types of its values. `compute` returns the plain tensors
    among a piece's outputs, from a run that is trusted, or None if that run fails.
    """

    def __init__(
        self, whole: Piece, inferred: Any, compute: Callable[[Piece], Arrays | None]
    ) -> None:
        self.model, self.compute, graph = whole.model, compute, whole.model.graph
        self.known: Arrays = dict(whole.inputs)
        self.nodes = _in_order(list(graph.node))
        self.reads = [reads(node) for node in self.nodes]
        self.makers = {n: at for at, node in enumerate(self.nodes) for n in node.output if n}
        self.weights = {each.name: each for each in graph.initializer}
        self.sparse = {each.values.name: each for each in graph.sparse_initializer}
        # Before version 4, every weight had to be listed as an input too.
        fixed = self.weights if whole.model.ir_version < 4 else {}
        self.inputs = {each.name: each for each in graph.input if each.name not in fixed}
        self.outputs = {each.name: each for each in graph.output}
        self.stated = {each.name: each for each in graph.value_info}
        self.types = {each.name: each for each in (*inferred.value_info, *inferred.output)}
        self.used = {*self.outputs, *(name for names in self.reads for name in names)}
        self.constants = {*self.weights, *self.sparse} - self.inputs.keys()
        for node, names in zip(self.nodes, self.reads, strict=True):
            if node.op_type not in RANDOM and self.constants.issuperset(names):
                self.constants.update(node.output)

    def ancestors(self, names: Iterable[str], stop: Callable[[str], bool]) -> list[int]:
        """Return the nodes that lead to the values `names`, back to where `stop` holds."""
        found, waiting = set[int](), list(names)
        while waiting:
            name = waiting.pop()
            place = self.makers.get(name)
            if place is not None and place not in found and not stop(name):
                found.add(place)
                waiting += self.reads[place]
        return sorted(found)

    def can_be_given(self, name: str) -> bool:
        value = self.types.get(name)
        return value is None or not value.type.WhichOneof("value") or is_plain(value)

    def learn(self, names: Collection[str]) -> bool:
        """Compute the values that are not known yet, from the nearest that are."""
        if missing := [n for n in names if n in self.makers and n not in self.known]:
            piece = self.cut(self.ancestors(missing, self.known.__contains__), missing)
            self.known.update((piece and self.compute(piece)) or {})
        return all(name in self.known for name in missing)

    def cut(self, places: Collection[int], wanted: Collection[str] = ()) -> Piece | None:
        """Return these nodes as a model, or None if a value that they need cannot be had.

        Without `wanted`, its outputs are the values that none of its nodes reads, and those that
        the whole model returns. One more could keep a fusion from happening.
        """
        needs = [name for place in places for name in self.reads[place]]
        places = sorted({*places, *self.ancestors(needs, self.can_be_given)})
        made = dict.fromkeys(n for place in places for n in self.nodes[place].output if n)
        read = dict.fromkeys(name for place in places for name in self.reads[place])
        outer = [name for name in read if name not in made]
        ends = wanted or [
            name
            for name in made
            if name in self.outputs or (name in self.used and name not in read)
        ]
        if not ends or not self.learn(outer):
            return None
        model = like(self.model)
        graph, inputs = model.graph, {}
        graph.node.extend(self.nodes[place] for place in places)
        for name in outer:
            if name in self.makers and name in self.constants:
                if self.known[name].nbytes > LARGEST_NEW_CONSTANT:
                    return None
                graph.initializer.append(as_tensor(name, self.known[name]))
            elif name in self.makers:
                graph.input.append(self._input(name))
                inputs[name] = self.known[name]
            elif name in self.inputs:
                graph.input.append(given := self.inputs[name])
                keys = [name] if name in self.known else self.known
                inputs |= {key: self.known[key] for key in keys if values.belongs_to(key, [given])}
            if name in self.weights:
                graph.initializer.append(self.weights[name])
            elif name in self.sparse:
                graph.sparse_initializer.append(self.sparse[name])
        graph.output.extend(self.outputs.get(n, onnx.ValueInfoProto(name=n)) for n in ends)
        inside = made.keys() - set(ends)
        graph.value_info.extend(self.stated[n] for n in made if n in inside and n in self.stated)
        return Piece(model, inputs)

    def _input(self, name: str) -> Any:
        """Declare a value as the whole model had it, since an optimizer may depend on that."""
        real, value = declared(name, self.known[name]), self.types.get(name)
        dims = value.type.tensor_type.shape.dim if value else []
        sizes = real.type.tensor_type.shape.dim
        for size, dim in zip(sizes, dims, strict=True) if len(dims) == len(sizes) else ():
            if not dim.HasField("dim_value"):
                size.CopyFrom(dim)
        return real

    def bodies(self) -> Iterator[Piece]:
        """Yield each branch of an If, and the first turn of each Loop and Scan, as a model."""
        for place, node in enumerate(self.nodes):
            outer = self.cut([place]) if any(subgraphs(node)) else None
            for inner in subgraphs(node) if outer else ():
                assert outer
                with contextlib.suppress(LookupError, ValueError):  # It takes no plain tensors.
                    yield _body(outer, node, inner)


def _body(outer: Piece, node: Any, inner: Any) -> Piece:
    weights = {each.name: each for each in outer.model.graph.initializer}
    given = [
        numpy_helper.to_array(weights[name]) if name in weights else name and outer.inputs[name]
        for name in node.input
    ]
    if node.op_type == "Loop":
        given[:2] = [np.array(0, np.int64), np.array(True)]
    elif node.op_type == "Scan":
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        count = attributes["num_scan_inputs"]
        scanned = zip(given[-count:], attributes.get("scan_input_axes", [0] * count), strict=True)
        given[-count:] = [np.asarray(array).take(0, axis) for array, axis in scanned]
    model = like(outer.model)
    model.graph.CopyFrom(inner)
    inputs = {each.name: np.asarray(given[at]) for at, each in enumerate(inner.input)}
    del model.graph.input[:]
    model.graph.input.extend(declared(name, array) for name, array in inputs.items())
    used = {name for each in inner.node for name in reads(each)} - inputs.keys()
    model.graph.input.extend(each for each in outer.model.graph.input if each.name in used)
    model.graph.initializer.extend(each for name, each in weights.items() if name in used)
    return Piece(model, inputs | {name: a for name, a in outer.inputs.items() if name in used})


def like(model: Any) -> Any:
    """Return an empty model with the same operator sets and functions, and no metadata."""
    return onnx.ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.GraphProto(name="reduced"),
    )


def _in_order(nodes: list[Any]) -> list[Any]:
    """Sort the nodes of a model that breaks ONNX's rule on their order, as the runtime does."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    before = {at: [makers[n] for n in reads(e) if n in makers] for at, e in enumerate(nodes)}
    if any(earlier >= place for place, each in before.items() for earlier in each):
        with contextlib.suppress(graphlib.CycleError):
            return [nodes[place] for place in graphlib.TopologicalSorter(before).static_order()]
    return nodes


def smaller(piece: Piece) -> Iterator[Piece]:
    """Yield the piece with one axis halved: first all of one size together, then each alone."""
    shapes = {
        e.name: piece.inputs[e.name].shape
        for e in piece.model.graph.input
        if e.name in piece.inputs
    }
    axes = [(name, axis) for name, shape in shapes.items() for axis in range(len(shape))]
    sizes = sorted({size for shape in shapes.values() for size in shape if size > 1}, reverse=True)
    for size in sizes:
        equal = [(name, axis) for name, axis in axes if shapes[name][axis] == size]
        for chosen in [equal, *([each] for each in equal if len(equal) > 1)]:
            yield _resized(piece, chosen, (size + 1) // 2)


def _resized(piece: Piece, axes: list[tuple[str, int]], size: int) -> Piece:
    model, inputs = onnx.ModelProto(), dict(piece.inputs)
    model.CopyFrom(piece.model)
    declarations = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input}
    for name, axis in axes:
        inputs[name] = inputs[name].take(range(size), axis)
        if declarations[name] and declarations[name][axis].HasField("dim_value"):
            declarations[name][axis].dim_value = size
    del model.graph.value_info[:]
    for each in filter(is_plain, model.graph.output):
        each.type.tensor_type.ClearField("shape")
    return Piece(model, inputs)


class Argument(NamedTuple):
    """An input or output, as an inference session describes it."""

    name: str
    type: str
    shape: list[int | str | None]


class Signature:
    """Describes a model as its session would, so that one which does not load can get inputs."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.weights = graph, {each.name for each in graph.initializer}

    def get_inputs(self) -> list[Argument]:
        return [_argument(each) for each in self.graph.input if each.name not in self.weights]

    def get_overridable_initializers(self) -> list[Argument]:
        return [_argument(each) for each in self.graph.input if each.name in self.weights]

    def get_outputs(self) -> list[Argument]:
        return list(map(_argument, self.graph.output))


def _argument(value: Any) -> Argument:
    kind, form = value.type, "{}"
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        form = form.format("seq({})" if which == "sequence_type" else "optional({})")
        kind = getattr(kind, which).elem_type
    tensor = kind.tensor_type
    element = TensorProto.DataType.Name(tensor.elem_type).lower()
    dims = [
        e.dim_value if e.HasField("dim_value") else e.dim_param or None for e in tensor.shape.dim
    ]
    shape = [None if isinstance(size, int) and size < 0 else size for size in dims]
    return Argument(value.name, form.format(f"tensor({element})"), shape)
