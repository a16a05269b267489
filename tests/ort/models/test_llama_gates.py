import json
import math

import numpy as np
import pytest

from noxyard.errors import NoxyardError
from noxyard.ort import model_gates as gates
from scripts.llama.rounding import round_to_int4

CLOSE = "Are PyTorch and ONNX Runtime results close? True\n"
APART = "Are PyTorch and ONNX Runtime results close? False\nMax diff: 41.78\n"


@pytest.mark.parametrize(
    ("text", "passed", "words"),
    [
        (CLOSE * 2, True, "passed"),
        (CLOSE + APART, False, "logits differ, by up to 41.78"),
        (CLOSE * 2 + APART, False, "logits differ"),
        (CLOSE, False, "No verdict: the converter made 1 of 2"),
        ("", False, "No verdict"),
    ],
)
def test_the_converter_has_to_find_both_passes_close(tmp_path, text, passed, words):
    log = tmp_path / "log"
    log.write_bytes(b"\xff\n" + text.encode())
    (tmp_path / "rank_0_x_decoder_merged_model_fp32_opt.onnx").touch()
    verdict = gates.llama_converted(log, tmp_path, "fp32")
    assert verdict.passed is passed
    assert words in verdict.summary
    assert not gates.llama_converted(log, tmp_path, "int4").passed


@pytest.mark.parametrize(
    ("text", "passed"), [(CLOSE + APART, True), (APART + CLOSE, False), (CLOSE, False)]
)
def test_only_the_pass_on_a_random_cache_can_be_excused(tmp_path, text, passed):
    (tmp_path / "log").write_text(text)
    (tmp_path / "model_fp16.onnx").touch()
    verdict = gates.llama_converted(tmp_path / "log", tmp_path, "fp16", random_cache_counts=False)
    assert verdict.passed is passed


def parity(tmp_path, changed=None, **numbers):
    good = {"divergence": 1e-5, "agreement": 1.0, "difference": 0.11}
    found = {"prompt": good, "next token": good, "bytes": 3 << 20, "tokens_per_second": 12.34}
    if changed:
        found[changed] = {**good, **numbers}
    (tmp_path / "parity.json").write_text(json.dumps(found))
    return gates.llama_parity(tmp_path / "parity.json", False, 0.001)


def test_parity_reports_size_and_speed(tmp_path):
    verdict = parity(tmp_path)
    assert verdict.passed
    assert verdict.summary == "Matches PyTorch; 3.0 MiB, 12.3 tokens a second."


@pytest.mark.parametrize("name", ["prompt", "next token"])
@pytest.mark.parametrize(
    "numbers", [{"divergence": 0.002}, {"divergence": math.nan}, {"agreement": 0.8}]
)
def test_either_pass_alone_fails_parity(tmp_path, name, numbers):
    verdict = parity(tmp_path, name, **numbers)
    assert not verdict.passed
    assert verdict.summary.startswith(f"Differs from PyTorch on the {name};")


def test_half_a_result_is_no_verdict(tmp_path):
    (tmp_path / "parity.json").write_text('{"prompt": {}}')
    with pytest.raises(NoxyardError, match="No verdict"):
        gates.llama_parity(tmp_path / "parity.json", False, 0.001)


def test_rounding_puts_each_blocks_peak_on_the_lowest_level():
    weight = np.zeros((2, 35), np.float32)
    weight[0, :5] = -8, 7.9, 2.5, -2.5, 0.4
    weight[0, 32:] = 16, -16 + 1e-3, 3.2
    rounded = round_to_int4(weight, half=False)
    assert rounded[0, :5].tolist() == [-8, 7, 3, -2, 0]
    assert rounded[0, 32:].tolist() == [16, -14, 4]
    assert not rounded[1].any()


def test_rounding_for_a_gpu_has_float16_scales():
    weight = np.full((1, 32), 0.1, np.float32)
    assert round_to_int4(weight, half=False)[0, 0] == np.float32(0.1)
    assert round_to_int4(weight, half=True)[0, 0] == np.float32(np.float16(0.1))
