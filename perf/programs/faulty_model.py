"""`faulty_model.py BLOCKS FILE` writes a residual network with a fault in its middle.

Each block has three nodes. The two more are a Pad and an AveragePool, which the `Pad_Fusion` of
ONNX Runtime 1.20 joins wrongly.
"""

# mypy: disable-error-code="import-not-found"
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

SHAPE = (1, 8, 16, 16)


def main(blocks: int, file: str) -> None:
    dice, nodes = np.random.default_rng(1), list[onnx.NodeProto]()
    weights = {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1], np.int64)}

    def add(kind: str, *inputs: str, **attributes: list[int]) -> str:
        name = f"{kind}{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    value = "x"
    for block in range(blocks):
        if block == blocks // 2:
            value = add("AveragePool", add("Pad", value, "pads"), kernel_shape=[3, 3])
        # Weights shrink with the depth, so that neither rounding nor the fault is magnified.
        kernel = dice.normal(0, 0.1 / blocks**0.5, (SHAPE[1], SHAPE[1], 3, 3))
        weights[f"w{block}"] = kernel.astype(np.float32)
        value = add("Add", value, add("Tanh", add("Conv", value, f"w{block}", pads=[1] * 4)))
    x, y = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, SHAPE)] for n in ("x", value))
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "faulty", x, y, constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), file)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
