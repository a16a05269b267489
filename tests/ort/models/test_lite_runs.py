"""The lite sessions for real, on the oldest and the newest published wheel.

`whisper`, and `smoke` and `migraphx_bench` on the newest, have tests of their own.
"""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.ort import standins
from tests.ort.grid import make_tiny_llama, run_cell
from tests.ort.models.outcomes import having, said

pytestmark = [pytest.mark.slow, pytest.mark.needs("network")]

HERE = Path(__file__).parent

# Hands the step that runs a model a copy of it in which one node's weights are shuffled.
DAMAGING = """
    import dataclasses
    from pathlib import Path
    import noxyard
    from noxyard.pipelines import llama2 as llama, stable_diffusion as diffusion
    from noxyard import OUT, Environment, Ref
    from noxyard.core.references import substitute

    def damage(plan, maker, reader, file, node):
        python, made = Environment(plan, None, (plan["environment"],)), plan[maker].out
        copy = python.run(maker + "-damaged", Path({program!r}), made, file, node, OUT).out
        def swap(each):
            fits = isinstance(each, Ref) and each.root == made.root
            return dataclasses.replace(each, root=copy.root) if fits else each
        plan.steps[reader] = substitute(plan[reader], swap)

    @llama.llama2.extend
    def llama2(plan, cfg):
        damage(plan, plan.variant + ":convert", plan.variant + ":compare", "*.onnx", {node!r})

    @diffusion.stable_diffusion.extend
    def stable_diffusion(plan, cfg):
        node = "/mid_block/resnets.0/conv1/Conv"
        damage(plan, "optimize", "draw", "unet/model.onnx", node)

    noxyard.register(llama2, stable_diffusion)
"""


def damage(yard, llama_node=""):
    yard.write("noxfile.py", DAMAGING.format(program=str(HERE / "damage.py"), node=llama_node))


def test_smollm2_in_int4_matches_pytorch_until_one_matrix_is_shuffled(warm_yard):
    result = warm_yard.passes("llama2(int4)", "--profile", "lite")
    assert "tokens a second" in said(result)
    assert "The wheel lacks models.torch_export_patches" in said(result)

    # Of the matrices that were tried, the one whose loss shows least.
    damage(warm_yard, "/model/layers.28/self_attn/q_proj/MatMul")
    warm_yard.fails("llama2(int4)", "--profile", "lite")
    assert having("failed", warm_yard, "llama2") == {"int4:parity"}
    assert "int4:convert" in having("skipped", warm_yard, "llama2")


def test_three_sessions_on_the_newest_release(warm_yard):
    yard = warm_yard
    options = ["--profile", "lite", "--set", f"llama2.model={make_tiny_llama(yard)}"]
    yard.write("no-whisper/config.json", "{}")
    sessions = "llama2(fp16) llama2(fp32) stable_diffusion"

    result = yard.fails(f"whisper {sessions}", *options, "--set", "whisper.model=./no-whisper")
    outcomes = [yard.record(each)["status"] for each in ("whisper", "llama2", "stable_diffusion")]
    assert outcomes == ["failed", "passed", "passed"], result.output[-6000:]
    assert "not picture quality" in said(result)
    image = yard.artifact("generated-image") / "image.png"
    with Image.open(image) as opened:
        assert opened.size == (64, 64)
    sound = image.read_bytes()

    damage(yard, "/model/layers.1/self_attn/k_proj/MatMul")
    yard.fails(sessions, *options)
    assert having("failed", yard, "llama2") == {"fp16:parity", "fp32:parity"}
    assert having("failed", yard, "stable_diffusion") == {"parity"}
    assert image.read_bytes() != sound


@pytest.mark.parametrize("session", ["smoke", "llama2", "stable_diffusion", "migraphx_bench"])
def test_the_oldest_release(warm_yard, session):
    options = ["--set", f"llama2.model={make_tiny_llama(warm_yard)}"] if session == "llama2" else []
    result = run_cell(warm_yard, "1.21.0", session, *options)
    assert result.code == 0, result.output[-6000:]
    assert "onnxruntime-1.21.0-" in warm_yard.steps(session)["wheel"]["verdict"]["summary"]
    assert "torch_export_patches" not in result.output


@pytest.mark.needs("ort-source")
def test_an_edit_to_the_checkouts_python_turns_the_session_red(warm_yard, ort_source):
    """The tools are 1.21's and the wheel the newest, whose own Python they cannot work with."""
    yard = warm_yard
    source = standins.checkout(yard.folder / "ort")
    tools = source / "onnxruntime/python/tools"
    shutil.copytree(ort_source / tools.relative_to(source), tools, dirs_exist_ok=True)
    options = ["--profile", "lite", "--source", source, "--wheel", "pypi:latest"]
    options += ["--set", f"llama2.model={make_tiny_llama(yard)}"]
    yard.passes("llama2(int4)", *options)

    for name, sound, faulty in [
        (
            "quantization/matmul_4bits_quantizer.py",
            "(packed, scales, zero",
            "(packed, -scales, zero",
        ),
        ("transformers/fusion_simplified_layernorm.py", "float(epsilon))])", "0.1)])"),
    ]:
        original = (tools / name).read_text("utf-8")
        assert sound in original
        (tools / name).write_text(original.replace(sound, faulty), "utf-8")
        yard.fails("llama2(int4)", *options)
        assert having("failed", yard, "llama2") == {"int4:parity"}
        (tools / name).write_text(original, "utf-8")
