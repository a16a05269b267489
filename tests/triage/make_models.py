"""Writes models that meet real faults of published releases, with the real onnx package."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

folder = Path(sys.argv[1])


def model(text, **weights):
    made = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}')
    made.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in weights.items())
    return made


# In 1.20, Pad_Fusion leaves the border out of the average. Here that is inside a branch, behind
# weights in a file of their own, and with a symbolic shape.
nested = model(
    """nested (float[n, 16, 20, 20] x) => (float[n, 16, 20, 20] y) {
        ["mix"] mixed = Conv(x, w)
        ["limit"] limited = Sigmoid(mixed)
        ["size"] size = Size(x)
        ["any"] any = Cast<to = 9>(size)
        ["choose"] chosen = If(any) <
            then_branch = blur () => (float[n, 16, 20, 20] soft)
                <int64[8] border = {0, 0, 1, 1, 0, 0, 1, 1}> {
                ["frame"] framed = Pad(limited, border)
                ["average"] averaged = AveragePool<kernel_shape = [3, 3]>(framed)
                ["soften"] soft = Tanh(averaged)
            },
            else_branch = keep () => (float[n, 16, 20, 20] same) { same = Neg(limited) }
        >
        ["shift"] y = Add(chosen, x)
    }""",
    w=np.random.default_rng(0).standard_normal((16, 16, 1, 1), np.float32),
)
onnx.save(nested, folder / "nested.onnx", save_as_external_data=True, location="weights.bin")

# Before 1.29, the kernel counts a window that hangs over the border wrongly.
kernel = """kernel (float[1, 2, 6, 6] x) => (float[1, 2, 4, 4] y) {
    ["size"] r = Abs(x)
    ["pool"] a = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1],
        ceil_mode = 1, count_include_pad = 1>(r)
    ["root"] y = Sqrt(a)
}"""
onnx.save(model(kernel), folder / "kernel.onnx")

crash = model(
    """crash (float[4, 9] x) => (float[4, 3] y) {
        ["size"] r = Abs(x)
        ["cut"] a, b, c = Split<axis = 1, num_outputs = 3>(r)
        ["root"] y = Sqrt(c)
    }"""
)
crash.graph.node[1].output[:2] = ["", ""]
onnx.save(crash, folder / "crash.onnx")

onnx.save(
    model("nan (float[8] x) => (float[8] y) { a = Exp(x) b = Neg(a) y = Log(b) }"),
    folder / "nan.onnx",
)

onnx.save(
    model("unfit (float[n] x) => (float[7] y) <int64[1] to = {7}> { y = Reshape(x, to) }"),
    folder / "unfit.onnx",
)

endless = """endless (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = turn (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
        on = Identity(go)
        w = Sin(v)
    }>
}"""
onnx.save(model(endless), folder / "endless.onnx")
