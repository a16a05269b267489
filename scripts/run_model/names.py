"""Lists the names of a wheel's optimizers and config entries.

ONNX Runtime has no way to list them, so they come from its log and from the texts in its library.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import sessions

# These are the rules of releases 1.21 to 1.29. On macOS, the compiler splits up or inlines such
# short texts, so the library does not show them.
_RULES = """
    BatchNormalizationAddFusion BatchNormalizationMulFusion CastChainElimination CastElimination
    ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion DivMulFusion EliminateDropout
    EliminateIdentity EliminateSlice ExpandElimination FuseReluClip GemmSumFusion
    GemmTransposeFusion LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination
    NotWhereFusion Pad_Fusion PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination
"""


def transformers(
    load: Callable[[object], object], options: onnxruntime.SessionOptions
) -> list[str]:
    """Return the graph transformers that run, in order, when `load` is called with `options`."""
    options.log_severity_level = 1
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            load(options)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        text = log.read().replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows.
    return [*dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified", text))]


def possible_rules() -> set[str]:
    """Return every text that could name a rule inside a rule-based transformer."""
    return {*_RULES.split(), *_texts(rb"\0([A-Z]\w{4,60})(?=\0)")}


def config_entries() -> set[str]:
    return _texts(rb"\0([a-z]\w+(?:\.\w+)+)(?=\0)")


def _texts(pattern: bytes) -> set[str]:
    return {each.decode() for each in re.findall(pattern, _library())}


@functools.cache
def _library() -> bytes:
    return Path(onnxruntime.capi.onnxruntime_pybind11_state.__file__).read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="any model that loads")
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    load = functools.partial(onnxruntime.InferenceSession, args.model, providers=[sessions.CPU])
    optimizers = {*transformers(load, onnxruntime.SessionOptions()), *possible_rules()}
    found = {
        "version": onnxruntime.__version__,
        "disabled_optimizers": sorted(optimizers),
        "session_options": sorted(config_entries()),
    }
    args.result.write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main()
