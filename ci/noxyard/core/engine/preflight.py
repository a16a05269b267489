"""Finds everything that a plan needs and the machine lacks, before the first step runs."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from noxyard.catalog import nox_call
from noxyard.core.actions.base import action_of, missing_programs
from noxyard.core.actions.paths import Decision
from noxyard.core.facts import Facts
from noxyard.core.files import GIB, size_text
from noxyard.core.gpus import VISIBLE, Misfit, driver_for_image
from noxyard.core.plan import Plan
from noxyard.core.references import input_paths, refs_in
from noxyard.core.settings import Docker, GpuChecks
from noxyard.core.steps import Step
from noxyard.errors import NoxyardError

_TITLES = {"linux": "Linux", "macos": "macOS", "windows": "Windows"}
_SMALLER = "Use a machine that has it, or --profile lite where the session has one."

Problems = Iterator[NoxyardError]


def problems(
    plan: Plan, steps: Sequence[Step], predict: Callable[[], Mapping[str, Decision]] = dict
) -> Problems:
    """Yield each problem once, the quick checks' first. `predict` says which steps will run."""
    seen = set()
    for each in itertools.chain(
        plan.problems,
        *(_of_needs(plan, step) for step in steps),
        *(action_of(step).problems(plan) for step in steps),
        _of_gpus_in_containers(plan.facts, steps),
        _of_gpu_code(plan, steps),
        _of_cuda_images(plan, steps),
        _of_running_steps(plan, steps, predict),
        _of_offline(plan, steps, predict),
    ):
        if each.message not in seen:
            seen.add(each.message)
            yield each


def warnings(plan: Plan, steps: Sequence[Step]) -> list[str]:
    """Say what will be slow here, and what is built here but could not run here."""
    runs_it = any(map(_needs_gpu, steps))
    found = [str(each) for each in _misfits(plan) if not (each.fatal and runs_it)]
    if plan.inputs.offline:
        from noxyard.core.engine.offline import downloading_by_themselves

        found += downloading_by_themselves(steps)
    return found


def as_error(found: Sequence[NoxyardError]) -> NoxyardError:
    if len(found) == 1:
        return found[0]
    return NoxyardError(
        f"{len(found)} things are missing:\n" + "\n".join(f"- {each}" for each in found)
    )


def _of_needs(plan: Plan, step: Step) -> Problems:
    facts, needs = plan.facts, step.needs
    if needs.system not in (None, facts.system) or needs.machine not in (None, facts.machine):
        wanted = " on ".join(filter(None, (_TITLES.get(needs.system or ""), needs.machine)))
        yield NoxyardError(
            f"{plan.session} needs {wanted}, "
            f"and this is {_TITLES[facts.system]} on {facts.machine}.",
            "Run it there; --dry-run shows its plan anywhere.",
        )
    elif not step.image:
        yield from missing_programs(plan, needs.tools)
    if _needs_gpu(step) and not facts.gpus:
        yield _no_gpu(facts)
    for device in needs.devices:
        if not Path(device).exists():
            yield NoxyardError(f"There is no device {device}.", _SMALLER)
    for secret in step.secrets:
        if not secret.optional and not os.environ.get(secret.variable):
            yield NoxyardError(f"The secret {secret.variable} is not set.", "Export that variable.")
    for path in sorted(input_paths(refs_in(step.arguments, keyed_only=True))):
        if not os.access(path, os.R_OK):
            yield NoxyardError(f"There is no readable {path}.", "Check the setting that names it.")


def _needs_gpu(step: Step) -> bool:
    return bool(step.needs.gpu or step.needs.gpu_memory_gib)


def _no_gpu(facts: Facts) -> NoxyardError:
    if not facts.installed_gpus:
        return NoxyardError("There is no NVIDIA GPU (nvidia-smi lists none).", _SMALLER)
    listed = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(facts.installed_gpus))
    return NoxyardError(
        f"{VISIBLE}={facts.variable(VISIBLE)} leaves no GPU to use.", f"Unset it, or name {listed}."
    )


def _misfits(plan: Plan) -> list[Misfit]:
    if not plan.gpu_code or not plan.facts.gpus or not plan.settings(GpuChecks).check:
        return []
    found = (code.misfit(plan.facts.gpus[0]) for code in plan.gpu_code)
    return list(dict.fromkeys(filter(None, found)))


def _of_gpu_code(plan: Plan, steps: Sequence[Step]) -> Problems:
    if any(map(_needs_gpu, steps)):
        yield from (NoxyardError(e.message, e.remedy) for e in _misfits(plan) if e.fatal)


def _of_cuda_images(plan: Plan, steps: Sequence[Step]) -> Problems:
    for base in (plan.steps[s.image].action.base_image() for s in steps if s.image and s.needs.gpu):
        if not plan.settings(GpuChecks).check:
            return
        for gpu in plan.facts.gpus:
            if needed := driver_for_image(gpu, base):
                yield NoxyardError(
                    f"{base} does not start on this {gpu.name} with driver {gpu.driver}.",
                    f"Upgrade to driver {needed}, name an older image, or use --runner host.",
                )


def _of_gpu_memory(facts: Facts, gib: float) -> Problems:
    if not gib or not facts.gpus or (gpu := facts.gpus[0]).available >= gib * GIB:
        return
    roomy = [n for n, each in enumerate(facts.installed_gpus) if each.available >= gib * GIB]
    has, remedy = size_text(gpu.memory), _SMALLER
    if gpu.memory >= gib * GIB:
        has = f"{size_text(gpu.available)} of its {has} free"
        remedy = "Wait for the programs that use it: nvidia-smi lists them."
    yield NoxyardError(
        f"The GPU has {has}, and {gib:g} GiB are needed.",
        f"Another has room: set {VISIBLE}={roomy[0]}." if roomy else remedy,
    )


def _of_gpus_in_containers(facts: Facts, steps: Sequence[Step]) -> Problems:
    if not any(step.image and step.needs.gpu for step in steps) or not (daemon := facts.docker):
        return
    if daemon.podman and list(map(int, re.findall(r"\d+", daemon.version))) < [5, 4]:
        remedy = "Use 5.4 or newer."
        yield NoxyardError(f"Podman {daemon.version} ignores a request for GPUs.", remedy)
    hooks = map(facts.which, ("nvidia-container-runtime-hook", "nvidia-ctk"))
    if facts.gpus and facts.system == "linux" and not (daemon.nvidia_runtime or any(hooks)):
        remedy = "Install the NVIDIA Container Toolkit."
        yield NoxyardError("Docker cannot hand the GPU to a container.", remedy)


def _of_offline(
    plan: Plan, steps: Sequence[Step], predict: Callable[[], Mapping[str, Decision]]
) -> Problems:
    if plan.inputs.offline:
        from noxyard.core.engine.offline import offline_problems

        yield from offline_problems(plan, steps, predict())


def _of_running_steps(
    plan: Plan, steps: Sequence[Step], predict: Callable[[], Mapping[str, Decision]]
) -> Problems:
    """Check memory and disk. Predicting is slow, so it is done only if they may fall short."""
    if any(_of_room(plan, steps)):
        skipped = {name for name, decision in predict().items() if not decision.run}
        yield from _of_room(plan, [step for step in steps if step.name not in skipped])


def _of_room(plan: Plan, steps: Sequence[Step]) -> Problems:
    facts = plan.facts
    yield from _of_gpu_memory(facts, max((step.needs.gpu_memory_gib for step in steps), default=0))
    for step in sorted(steps, key=lambda each: -each.needs.memory_gib)[:1]:
        if step.needs.memory_gib:
            daemon = facts.docker if step.image else None
            limit = (plan.settings(Docker).memory_gib or 0) * GIB if daemon else 0
            memory = limit or (daemon.memory if daemon else facts.memory)
            if memory < step.needs.memory_gib * GIB:
                yield NoxyardError(
                    f"{step.name} needs {step.needs.memory_gib:g} GiB of memory, "
                    f"and may use {size_text(memory)}.",
                    _SMALLER,
                )
    disks: dict[int, tuple[Path, float]] = {}
    for step in (each for each in steps if each.needs.disk_gib):
        base = plan.inputs.cache_dir if step.shared else plan.inputs.workdir
        folder = next(each for each in (base, *base.parents) if each.exists())
        _, so_far = disks.get(folder.stat().st_dev, (folder, 0))
        disks[folder.stat().st_dev] = (folder, so_far + step.needs.disk_gib)
    for folder, gib in disks.values():
        if (free := shutil.disk_usage(folder).free) < gib * GIB:
            yield NoxyardError(
                f"{gib:g} GiB of disk are needed, and {folder} has {size_text(free)} free.",
                f"Free some (see {nox_call('clean')}), or choose another --workdir or --cache-dir.",
            )
