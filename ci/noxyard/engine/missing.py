"""Finds all that a plan would have to fetch: what neither the caches nor the bundle hold."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from noxyard.engine import bundled
from noxyard.engine.decision import Decider
from noxyard.engine.options import RunOptions
from noxyard.engine.paths import StepPaths
from noxyard.engine.resolving import PackageRequest, Resolver, Unresolvable, entry_name, target_of
from noxyard.engine.results import Decision
from noxyard.errors import NoxyardError
from noxyard.plan import Plan, Step
from noxyard.plan.refs import Ref, stand_ins
from noxyard.plan.steps import Install, MakeImage
from noxyard.runners import uv
from noxyard.runners.host import HostRunner
from noxyard.runners.protocol import ProcessSpec
from noxyard.util.cancel import CancelToken


def problems(
    plan: Plan, steps: Sequence[Step], decided: Mapping[str, Decision]
) -> Iterator[NoxyardError]:
    """For preflight: the uploads, and one error that lists all that is missing."""
    for step in steps:
        if step.effect == "publishes":
            needed = any(step.name in each.uses for each in steps)
            instead = "" if needed else f", or add --only '!{step.name}'"
            yield NoxyardError(
                f"The step {step.name} may upload, which --offline forbids.",
                f"Run without --offline{instead}.",
            )
    missing = [f"the {each.root.name} checkout" for each in _uncloned(plan)]
    missing += dict.fromkeys(what for _, what in to_fetch(plan, steps, decided))
    if missing:
        place = f"the caches or in {plan.inputs.bundle}" if plan.inputs.bundle else "the caches"
        command = plan.inputs.prefetch_command(plan.session, plan.profile)
        yield NoxyardError(
            f"--offline does not find these in {place}: {'; '.join(missing)}.",
            f"On a machine with a network: {command}",
        )


def to_fetch(
    plan: Plan, steps: Sequence[Step], decided: Mapping[str, Decision]
) -> Iterator[tuple[Step, str]]:
    """Each step that lacks something, and what. `decided` is a run's own prediction, if any."""
    if not any(step.fetches or isinstance(step.action, Install | MakeImage) for step in steps):
        return
    decider = Decider.for_preview(plan, RunOptions())
    unforced = decider.predict()
    pending = {name for name, decision in unforced.items() if decision.run}
    lacking: set[str] = set()
    for step in steps:
        if not (decided or unforced)[step.name].run:
            continue
        paths, what = dataclasses.replace(decider.results.paths(step), preview=True), ""
        if isinstance(step.action, MakeImage):
            image = decider.results[step.name].image
            if image and not unforced[step.name].result:
                name = bundled.image_name(image.tag)
                what = "" if bundled.entry_of(plan.inputs, name) else f"the image {image.tag}"
        elif isinstance(step.action, Install):
            what = _packages(paths, step.action, pending, lacking)
        elif step.fetches and not pending.intersection(step.uses):
            name = bundled.download_name(paths, decider.inputs)
            what = "" if bundled.entry_of(plan.inputs, name) else step.fetches
        if what or lacking.intersection(step.uses):
            lacking.add(step.name)
        if what:
            yield step, what


def downloading_by_themselves(steps: Sequence[Step]) -> list[str]:
    """A warning about the steps whose downloads no plan shows, if there are any."""
    own = [
        step.name
        for step in steps
        if step.needs.online and not step.fetches and not isinstance(step.action, Install)
    ]
    text = f"No bundle holds what these steps download by themselves: {', '.join(own)}."
    return [text] if own else []


def _uncloned(plan: Plan) -> list[Ref]:
    # With none named at all, the plan says so itself.
    return [] if plan.problems else [each for each in plan.checkouts if each.path is None]


def _packages(paths: StepPaths, install: Install, pending: set[str], lacking: set[str]) -> str:
    """What an install lacks. One that reads a step that has yet to run is judged by the rest."""
    plan, step = paths.plan, paths.step

    def known(value: object) -> bool:
        refs = (each for each in stand_ins(value) if isinstance(each, Ref))
        return not any(ref.root.kind == "step" and ref.root.name in pending for ref in refs)

    target = target_of(plan, step)
    request = PackageRequest.of(paths, install)
    if not (install.packages or install.requirements or request.named.install.no_deps):
        return ""
    if known(install.requirements):
        if bundled.entry_of(plan.inputs, entry_name(request, target, in_image=bool(step.image))):
            return ""
    elif plan.inputs.bundle and not lacking.intersection(step.uses):
        return ""
    what = f"the Python packages of the step {step.name}"
    if not known(install) and not target.packages:
        cache = paths.path(paths.uv_cache)
        if not (cache.is_dir() or request.indexes.folders()):
            return what
    with tempfile.TemporaryDirectory() as scratch:
        on_host = dataclasses.replace(step, image=None, python=())
        paths = dataclasses.replace(paths, step=on_host, out=Path(scratch, "out"))
        paths.tmp.mkdir()
        request = dataclasses.replace(request, paths=paths).but(
            packages=tuple(filter(known, install.packages)),
            requirements=tuple(filter(known, install.requirements)),
            no_deps=request.named.install.no_deps,
        )
        try:
            Resolver(_run, uv.target_flags(target), lambda _: None).lacking(
                request, target.packages
            )
        except Unresolvable:
            return what
    return ""


def _run(spec: ProcessSpec) -> tuple[int, str]:
    """Run uv offline. If it has no cache yet, it gets one in the scratch folder."""
    env = {**spec.env, "UV_OFFLINE": "1"}
    if not Path(env["UV_CACHE_DIR"]).is_dir():
        env["UV_CACHE_DIR"] = str(Path(spec.cwd, "cache"))
    said = bytearray()
    ended = HostRunner().run(
        dataclasses.replace(spec, env=env), CancelToken(timeout_s=300), said.extend
    )
    return ended.code, said.decode(errors="replace")
