"""Finds the names of a wheel's optimizers and config entries, and checks the user's against them.

ONNX Runtime ignores a name that it does not know, and has no way to list them. The texts in its
library are not a complete list either, so only a name that is close to another one is refused.
"""

from __future__ import annotations

import argparse
import difflib
import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable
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
# These differ in one letter, and a wheel runs only the one that suits its processor.
_LAYOUTS = ("NchwcTransformer", "NhwcTransformer")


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


def meant(typed: str, known: Iterable[str]) -> str:
    """Return the known name that differs from `typed` in only a few letters, or ""."""
    spellings = {_letters(each): each for each in sorted(known)}
    letters = _letters(typed)
    for near in difflib.get_close_matches(letters, spellings, n=1, cutoff=0.75):
        blocks = difflib.SequenceMatcher(None, letters, near).get_matching_blocks()
        different = max(len(letters), len(near)) - sum(each.size for each in blocks)
        # Real names come close too, such as MatMulNBitsFusion and DQMatMulNBitsFusion.
        if different <= (2 if "." in typed else 1):
            return spellings[near]
    return ""


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def unknown(setting: str, given: list[str], known: set[str]) -> list[dict[str, str]]:
    """Return a row for each name that the wheel lacks, with the name that was likely meant."""
    # One who gives two spellings means two releases.
    others = known - set(given)
    return [
        {"setting": setting, "name": name, "meant": meant(name, others)}
        for name in given
        if name not in known
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="any model that loads")
    parser.add_argument("result", type=Path)
    sessions.add_options(parser)
    args = parser.parse_args()
    load = functools.partial(onnxruntime.InferenceSession, args.model, providers=[sessions.CPU])
    optimizers = {*transformers(load, onnxruntime.SessionOptions()), *possible_rules(), *_LAYOUTS}
    keys = [
        key for key, _, _ in (each.partition("=") for each in args.session_option) if "." in key
    ]
    rows = unknown("disabled_optimizers", args.disable_optimizer, optimizers)
    rows += unknown("session_options", keys, config_entries())
    found = {"version": onnxruntime.__version__, "unknown": rows}
    args.result.write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main()
