"""Checks values.py against the runtime's own Cast, to and from each type that NumPy lacks."""

import numpy as np
import onnxruntime
import pytest
import values
from onnx import TensorProto, helper

NUMBERS = {
    "BFLOAT16": [-1.5, 2.0**100, np.nan],
    "FLOAT8E4M3FN": [-1.5, 448, 2.0**-9],
    "FLOAT8E4M3FNUZ": [-1.5, 240, 2.0**-10],
    "FLOAT8E5M2": [-1.5, 57344, 2.0**-16],
    "FLOAT8E5M2FNUZ": [-1.5, 57344, 2.0**-17],
    "INT4": [-8, 7, -1],
    "UINT4": [15, 0, 9],
}


def cast(source, target):
    source, target = getattr(TensorProto, source), getattr(TensorProto, target)
    x = helper.make_tensor_value_info("x", source, None)
    y = helper.make_tensor_value_info("y", target, None)
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "g", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return onnxruntime.InferenceSession(model.SerializeToString())


def run(session, array):
    return values.fetch(session, values.runner(session, {"x": array})())["y"]


for name, numbers in NUMBERS.items():
    table = np.array([numbers] * 3)  # An odd count, so that half a byte is left over.
    for session in (cast(name, "FLOAT"), cast("FLOAT", name)):
        for array in (table, table.T, table[0, 0, ...], table[:0]):
            found = run(session, array)
            assert found.shape == array.shape, name
            np.testing.assert_array_equal(found, array, name)

for name, number in (("INT4", 8), ("UINT4", -1), ("INT4", 0.5), ("FLOAT8E4M3FN", 1000)):
    session = cast(name, "FLOAT")
    with pytest.raises(values.InputError, match="values that do not fit"):
        run(session, np.array([number]))
    near = values.nearest(np.array([number]), session.get_inputs()[0])
    assert run(session, near) == {8: 7, -1: 0, 0.5: 0, 1000: 448}[number]

with pytest.raises(values.InputError, match="Put a Cast at the model's end"):
    run(cast("STRING", "BFLOAT16"), np.array(["1"]))
