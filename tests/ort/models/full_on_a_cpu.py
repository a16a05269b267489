"""A noxfile, run by hand, that takes the full plans as far as a machine with no GPU can go.

    nox -f tests/ort/models/full_on_a_cpu.py -s SESSION -- --profile full --runner host \\
        --source ONNXRUNTIME --wheel pypi ...

The plans are the real ones, except that they ask for no GPU, and take torch from the usual package
indexes. PyPI's torch is a CUDA build of several GB, so add `--python` with one for the CPU.

    llama2            --provider cpu --set llama2.model=./weights --set llama2.int4.flags=
    whisper           --provider cpu --set whisper.model=openai/whisper-tiny
    stable_diffusion  It stops where the demo asks for the GPU.
"""

import dataclasses

import noxyard


def without_a_gpu(plan):
    for name, step in plan.steps.items():
        needs = dataclasses.replace(
            step.needs, gpu=False, gpu_memory_gib=0, memory_gib=0, disk_gib=0
        )
        action = step.action
        if getattr(action, "torch_backend", ""):
            action = dataclasses.replace(action, torch_backend="")
        plan.steps[name] = dataclasses.replace(step, needs=needs, action=action)


@noxyard.builtin("whisper").extend
def whisper(plan, cfg):
    without_a_gpu(plan)


@noxyard.builtin("llama2").extend
def llama2(plan, cfg):
    without_a_gpu(plan)


@noxyard.builtin("stable_diffusion").extend
def stable_diffusion(plan, cfg):
    without_a_gpu(plan)


noxyard.register(whisper, llama2, stable_diffusion)
