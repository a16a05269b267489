"""Write a tiny seeded decoder, and generate tokens from it with onnxruntime-genai and with NumPy.

The graph has the form that onnxruntime-genai's own builder gives a DirectML model: float16,
GroupQueryAttention, and one buffer for the past and the present.
"""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH = 64, 64
PROMPT = [3, 14, 15, 9]
LENGTH = 12
SEED = 340  # Each token leads clearly, and none ends the sequence.


def seeded_weights() -> dict[str, Any]:
    random = np.random.RandomState(SEED)  # Its stream is the same in every NumPy.
    weights = {"embedding": random.randn(VOCABULARY, WIDTH)}
    weights |= {name: random.randn(WIDTH, WIDTH) / WIDTH**0.5 for name in ("wq", "wk", "wv")}
    weights["head"] = random.randn(WIDTH, VOCABULARY) / WIDTH**0.5
    return {name: each.astype(np.float16) for name, each in weights.items()}


def with_numpy(weights: dict[str, Any]) -> tuple[list[int], float]:
    """Return the greedy sequence, and the least lead of a chosen token over the next best."""
    w = {name: each.astype(np.float64) for name, each in weights.items()}
    tokens, leads = list(PROMPT), []
    while len(tokens) < LENGTH:
        x = w["embedding"][tokens]
        scores = np.exp((x @ w["wk"]) @ (x[-1] @ w["wq"]) / WIDTH**0.5)
        logits = (x[-1] + scores / scores.sum() @ (x @ w["wv"])) @ w["head"]
        second, best = np.argsort(logits)[-2:]
        tokens.append(int(best))
        leads.append(float(logits[best] - logits[second]))
    return tokens, min(leads)


def write_model(file: Path, weights: dict[str, Any]) -> None:
    node, value, half = helper.make_node, helper.make_tensor_value_info, TensorProto.FLOAT16
    past = [f"past_key_values.0.{name}" for name in ("key", "value")]
    present = [f"present.0.{name}" for name in ("key", "value")]
    nodes = [
        node("Gather", ["embedding", "input_ids"], ["x"]),
        *(node("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"),
        node("ReduceSum", ["attention_mask", "ones"], ["count"]),
        node("Sub", ["count", "ones"], ["last64"]),
        node("Cast", ["last64"], ["last"], to=TensorProto.INT32),
        node("Shape", ["attention_mask"], ["shape"]),
        node("Gather", ["shape", "one"], ["total64"]),
        node("Cast", ["total64"], ["total"], to=TensorProto.INT32),
        node(
            "GroupQueryAttention",
            [*"qkv", *past, "last", "total"],
            ["attended", *present],
            domain="com.microsoft",
            num_heads=1,
            kv_num_heads=1,
        ),
        node("Add", ["x", "attended"], ["hidden"]),
        node("MatMul", ["hidden", "head"], ["logits"]),
    ]
    inputs = [
        value("input_ids", TensorProto.INT64, ["batch", "new"]),
        value("attention_mask", TensorProto.INT64, ["batch", "all"]),
        *(value(name, half, ["batch", 1, "past", WIDTH]) for name in past),
    ]
    outputs = [
        value("logits", half, ["batch", "new", VOCABULARY]),
        *(value(name, half, ["batch", 1, "all", WIDTH]) for name in present),
    ]
    constants = {**weights, "one": np.array(1, np.int64), "ones": np.array([1], np.int64)}
    tensors = [numpy_helper.from_array(each, name) for name, each in constants.items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=7), str(file))


def configuration(provider: str) -> dict[str, Any]:
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": [] if provider == "cpu" else [{provider: {}}]},
        **dict.fromkeys(("head_size", "hidden_size"), WIDTH),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 1),
    }
    model = {"type": "llama", "vocab_size": VOCABULARY, "context_length": LENGTH}
    model |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    search = {"max_length": LENGTH, "do_sample": False, "past_present_share_buffer": True}
    return {"model": {**model, "decoder": decoder}, "search": search}


def with_genai(folder: Path) -> tuple[list[int], str]:
    """Return the greedy sequence, and the device that the model says it is on."""
    genai = importlib.import_module("onnxruntime_genai")
    model = genai.Model(str(folder))
    params = genai.GeneratorParams(model)
    prompt = np.array([PROMPT], np.int32)
    appends = hasattr(genai.Generator, "append_tokens")  # From v0.6.0.
    if not appends:
        params.input_ids = prompt
        params.try_graph_capture_with_max_batch_size(1)
    generator = genai.Generator(model, params)
    if appends:
        generator.append_tokens(prompt)
    while not generator.is_done():
        if not appends:
            generator.compute_logits()
        generator.generate_next_token()
    return [int(token) for token in generator.get_sequence(0)], str(model.device_type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", required=True)
    parser.add_argument("--runtime", required=True, help="the folder with the onnxruntime package")
    parser.add_argument("--output", required=True, type=Path)
    args = parser.parse_args()
    sys.path.insert(0, args.runtime)

    folder, weights = args.output.parent, seeded_weights()
    write_model(folder / "model.onnx", weights)
    (folder / "genai_config.json").write_text(json.dumps(configuration(args.provider)))
    expected, lead = with_numpy(weights)
    tokens, device = with_genai(folder)
    new = slice(len(PROMPT), None)
    found = {"device": device, "tokens": tokens[new], "expected": expected[new], "lead": lead}
    print(found)
    args.output.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
