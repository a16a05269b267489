"""Polygraphy's check: it fails when the optimizers change the result of a piece of the model.

It imports only what it needs, so it is quicker than `polygraphy run`.
"""

# mypy: disable-error-code="import-not-found"
import sys

import numpy as np
import onnxruntime as ort


def outputs(level: ort.GraphOptimizationLevel) -> list[np.ndarray]:
    options, dice = ort.SessionOptions(), np.random.default_rng(1)
    options.graph_optimization_level = level
    session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
    inputs = {each.name: dice.random(each.shape, np.float32) for each in session.get_inputs()}
    return list(session.run(None, inputs))


levels = ort.GraphOptimizationLevel
pairs = zip(outputs(levels.ORT_ENABLE_ALL), outputs(levels.ORT_DISABLE_ALL), strict=True)
sys.exit(not all(np.allclose(found, expected, 1e-3, 1e-3) for found, expected in pairs))
