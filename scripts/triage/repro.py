"""Runs model.onnx on the inputs in data.npz, and checks the outputs that the file has too."""

import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

PROVIDER = "CPUExecutionProvider"
PROVIDER_OPTIONS: dict[str, str] = {}
LEVEL = "ORT_ENABLE_ALL"
DISABLED: list[str] = []
ENTRIES: dict[str, str] = {}
RTOL = 1e-3
ATOL = 1e-4

options = ort.SessionOptions()
options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVEL)
for key, value in ENTRIES.items():
    options.add_session_config_entry(key, value)
providers = [(PROVIDER, PROVIDER_OPTIONS)]
here, began = Path(__file__).parent, time.perf_counter()
session = ort.InferenceSession(
    str(here / "model.onnx"), options, providers, disabled_optimizers=set(DISABLED)
)
print(f"{ort.__version__} loaded it in {1000 * (time.perf_counter() - began):.1f} ms")
assert session.get_providers()[0] == PROVIDER, f"{PROVIDER} is not in use"
data = dict(np.load(here / "data.npz"))
expected = {e.name: data.pop(e.name) for e in session.get_outputs() if e.name in data}
for _ in range(3):
    began = time.perf_counter()
    outputs = session.run([*expected] or None, data)
print(f"A run took {1000 * (time.perf_counter() - began):.3f} ms")
for found, (name, right) in zip(outputs, expected.items(), strict=False):
    if right.dtype.kind == "f":
        np.testing.assert_allclose(found, right, RTOL, ATOL, err_msg=name)
    else:
        np.testing.assert_array_equal(found, right, err_msg=name)
