"""Runs ONNX's node tests on the installed runtime, with no code of noxyard's, as a second opinion.

    python tests/diagnose/direct.py FOLDER [JUNIT]

It prints each test's result, by ONNX's own tolerances. Given the junit.xml of `run_model` for the
same folder and wheel, it prints only where the two disagree, and fails if they do.
"""

import collections
import ctypes
import multiprocessing
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def narrow(info):
    return info.type.tensor_type.elem_type >= onnx.TensorProto.BFLOAT16


def read(file, info):
    data = file.read_bytes()
    if info.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    if info.type.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    return numpy_helper.to_array(onnx.TensorProto.FromString(data))


def ort_value(array):
    """ONNX's own serialiser packs the bytes."""
    tensor = numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def array_of(value):
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return numpy_helper.to_array(tensor)


def assert_same(found, expected):
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected.dtype.kind in "Oiub":
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        rtol = 2**-6 if expected.dtype.name == "bfloat16" else 1e-3
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, 1e-7)


def run(test):
    graph = onnx.load(test / "model.onnx").graph
    session = onnxruntime.InferenceSession(test / "model.onnx", providers=["CPUExecutionProvider"])
    for data in test.glob("test_data_set_*"):
        feed = {each.name: read(data / f"input_{i}.pb", each) for i, each in enumerate(graph.input)}
        if any(map(narrow, (*graph.input, *graph.output))):
            values = {name: ort_value(array) for name, array in feed.items()}
            outputs = map(array_of, session.run_with_ort_values(None, values))
        else:
            outputs = session.run(None, feed)
        for i, found in enumerate(outputs):
            assert_same(found, read(data / f"output_{i}.pb", graph.output[i]))


def attempt(test):
    try:
        run(test)
    except Exception as error:
        return "failed", " ".join(str(error).split())[:300]
    return "passed", ""


def results(folder):
    onnxruntime.set_default_logger_severity(4)
    tests = sorted(each.parent for each in folder.glob("*/model.onnx"))
    while tests:
        with multiprocessing.Pool(1) as pool:
            while tests:
                test = tests.pop(0)
                try:
                    yield test.name, pool.apply_async(attempt, [test]).get(20)
                except multiprocessing.TimeoutError:
                    yield test.name, ("failed", "It crashed or hung.")
                    break


def main(folder, junit=None):
    direct = dict(results(Path(folder)))
    theirs = {}
    for case in ElementTree.parse(junit).iter("testcase") if junit else ():
        theirs[case.get("name")] = "passed" if case.find("failure") is None else "failed"
    differ = [name for name, (status, _) in direct.items() if theirs.get(name) != status]
    for name in differ:
        print(name, *direct[name])
    print(dict(collections.Counter(status for status, _ in direct.values())))
    if junit and differ:
        sys.exit(f"{len(differ)} of {len(direct)} disagree.")


if __name__ == "__main__":
    main(*sys.argv[1:])
