"""Writes two models into a folder. Each shows two faults of published wheels."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser


def save(name, text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in weights.items())
    onnx.save(model, Path(sys.argv[1], name))


# 1.20 gets the mean wrong. 1.23.0 and 1.23.1 cannot infer the shapes of the long Split.
parts = ", ".join(f"part{number}" for number in range(24))
save(
    "changed_and_unloadable.onnx",
    f"""g (float[1, 1, 5, 5] image, float[n, 72] rows)
        => (float[1, 1, 6, 6] mean, float[n, 64] out) {{
        size = Abs(image)
        framed = Pad(size, frame)
        mean = AveragePool <kernel_shape = [2, 2]> (framed)
        sizes = Constant <value = int64[24] {{{", ".join("3" * 24)}}}> ()
        {parts} = Split <axis = 1> (rows, sizes)
        total = Sum({parts})
        weight = Neg(stored)
        product = MatMul(total, weight)
        shifted = Add(product, bias)
        out = Relu(shifted)
    }}""",
    frame=np.array([0, 0, 1, 1] * 2),
    stored=np.eye(3, 64, dtype=np.float32),
    bias=np.ones(64, np.float32),
)
model = onnx.load(file := Path(sys.argv[1], "changed_and_unloadable.onnx"))
(sizes,) = (node for node in model.graph.node if node.op_type == "Constant")
sizes.attribute[0].t.CopyFrom(numpy_helper.from_array(np.full(24, 3)))  # As raw bytes.
onnx.save(model, file)

# 1.20 pads the maximum wrongly, and 1.21.0 has a slower Sigmoid for doubles.
save(
    "wrong_before_slow.onnx",
    """g (float[1, 1, 5, 5] image, double[100000] row)
        => (float[1, 1, 6, 6] top, double[100000] s) {
        size = Abs(image)
        below = Neg(size)
        framed = Pad(below, frame)
        top = MaxPool <kernel_shape = [2, 2]> (framed)
        s = Sigmoid(row)
    }""",
    frame=np.array([0, 0, 1, 1] * 2),
)
