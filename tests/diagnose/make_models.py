"""Writes the tests' models and data sets into a folder, with the real onnx package."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

folder = Path(sys.argv[1])
random = np.random.default_rng(0)


def model(text, opset=17, **weights):
    made = parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')
    made.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in weights.items())
    return made


def save(made, name, **options):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(made, folder / name, **options)


def data_set(name, **files):
    (folder / name).mkdir(parents=True)
    for file, message in files.items():
        (folder / name / f"{file}.pb").write_bytes(message.SerializeToString())


def dense(size, layers):
    nodes = " ".join(f"m{n} = MatMul(x{n}, w) x{n + 1} = Tanh(m{n})" for n in range(layers))
    ends = f"(float[batch, {size}] x0) => (float[batch, {size}] y)"
    text = f"dense {ends} {{ {nodes} y = Identity(x{layers}) }}"
    return model(text, w=random.standard_normal((size, size), np.float32) / np.float32(size**0.5))


save(dense(256, 10), "dense.onnx")
save(dense(256, 11), "dense-11.onnx")
save(dense(256, 1), "light.onnx")
save(dense(256, 20), "heavy.onnx")
save(dense(32, 1), "external/my model.onnx", save_as_external_data=True, location="weights é.bin")

branch = "{0} () => (float[512] out) {{ out = Identity({0}) }}"
text = f"y = If(c) <then_branch = {branch.format('a')}, else_branch = {branch.format('b')}>"
nested = model(f"nested (bool c) => (float[512] y) {{ {text} }}")
for attribute in nested.graph.node[0].attribute:
    weights = numpy_helper.from_array(np.ones(512, np.float32), attribute.g.name)
    attribute.g.initializer.append(weights)
save(nested, "nested/model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)

SUB = "sub (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"
save(model(SUB), "sub.onnx")
save(model(SUB, opset=999), "future.onnx")
save(model(SUB), "zoo/model.onnx")
a, b, y = (np.float32(each) for each in ([5, 7], [1, 2], [4, 5]))
tensor = numpy_helper.from_array
data_set("zoo/test_data_set_2", input_0=tensor(a), input_1=tensor(b), output_0=tensor(y))
data_set("zoo/test_data_set_10", input_0=tensor(b, "b"), input_1=tensor(a, "a"), output_0=tensor(y))
data_set("wrong", input_0=tensor(a), input_1=tensor(b), output_0=tensor(y + np.float32([0, 1])))

text = """kinds (string[2] file, int32[n] ids, bool[1] mask, seq(float16[2]) items, float scalar)
    => (string[2] text, int32[n] same, seq(float16[2]) more, float log) {
    text = Identity(file) same = Identity(ids) more = Identity(items)
    minus = Neg(scalar) log = Log(minus) }"""
save(model(text), "kinds.onnx")


def small(name, body, inputs="float[32] x", outputs="float[32] y", opset=17, **weights):
    save(model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **weights), f"{name}.onnx")


one, grid = np.float32(1), ("float[1, 2, 5, 5] x", "float[1, 2, 6, 6] y")
border = np.int64([0, 0, 1, 1, 0, 0, 1, 1])
small("pool", "b = Pad(x, p) y = MaxPool<kernel_shape = [2, 2]>(b)", *grid, p=border)
small("root", "d = Sub(x, one) y = Sqrt(d)", one=one)
small("random", "r = RandomNormalLike(x) y = Add(x, r)")
small(
    "drawn_length",
    "r = RandomUniform<shape = [4096]>() above = Greater(r, half) at = NonZero(above) "
    "f = Cast<to = 1>(at) s = ReduceSum(x) y = Mul(f, s)",
    outputs="float[1, n] y",
    half=np.float32(0.5),
)
small("removable", "same = Identity(x) y = Relu(same)")
small("negated", "y = Neg(x)")
small("one_row", "y = Reshape(x, to)", "float[batch, 32] x", to=np.int64([32]))
small(
    "lengths",
    "y = Identity(seq_lens)",
    "float[batch, time, 4] x, int32[batch] seq_lens",
    "int32[batch] y",
)
lookup = "i = Cast<to = 7>(x) y = Gather<axis = 0>(table, i)"
small("lookup", lookup, "int32[32] x", table=np.arange(300, dtype=np.float32))
small("columns", lookup.replace("0", "1"), "int32[32] x", table=np.ones((300, 2), np.float32))
small("picky", "s = Floor(x) i = Cast<to = 7>(s) j = Add(i, i) y = Gather(t, j)", t=np.float32([1]))
# Its input lies at the middle of two steps, so rounding decides the whole output.
coin = "q = QuantizeLinear(x, one) y = DequantizeLinear(q, one)"
small("coin", coin, one=one)
# 1.20.1 crashes on a Split with unnamed outputs, which it runs while it folds constants.
text = "g (float[3] x) => (float[3] y) { a, b, c = Split(w) y = Add(x, c) }"
blank = model(text, w=np.ones(9, np.float32))
blank.graph.node[0].output[:2] = ["", ""]
save(blank, "blank.onnx")
again = "b (int64 i, bool c, float[32] v) => (bool d, float[32] w) { d = Identity(c) w = Neg(v) }"
small("forever", f"y = Loop<body = {again}>(n, go, x)", n=np.int64(2**62), go=np.array(True))

ends = ("float[16, 128] x0", "float[16, 128] y")
codes, step = random.integers(-64, 64, (128, 128), np.int8), np.float32(1 / 300)
rounded = """q{0}, s{0}, z{0} = DynamicQuantizeLinear(x{0}) i{0} = MatMulInteger(q{0}, w, z{0})
    f{0} = Cast<to = 1>(i{0}) k{0} = Mul(s{0}, step) m{0} = Mul(f{0}, k{0}) x{1} = Tanh(m{0}) """
exact = "m{0} = MatMul(x{0}, w) x{1} = Tanh(m{0}) "
layers = [
    "".join(each.format(n, n + 1) for n in range(4)) + "y = Identity(x4)"
    for each in (rounded, exact)
]
small("quantised", layers[0], *ends, w=codes, step=step)
small("unquantised", layers[1], *ends, w=codes * step)
