"""What a plan lacks under `--offline`, and the plan that puts it in a bundle."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from noxyard.core.actions.execution import Execution, RunOptions
from noxyard.core.actions.fetch import (
    bundle_of,
    clone_name,
    download_name,
    entry_of,
    image_name,
    keep_clone,
    keep_download,
    keep_image,
)
from noxyard.core.actions.paths import Decision, StepPaths
from noxyard.core.actions.resolving import (
    PackageRequest,
    Resolver,
    Unresolvable,
    by_file,
    by_name,
    entry_name,
    fetch_wheels,
    gather_wheels,
    resolve_for_target,
    target_of,
)
from noxyard.core.cancel import CancelToken
from noxyard.core.engine.decision import Decider
from noxyard.core.environments.venvs import target_flags
from noxyard.core.facts import Facts, Machine
from noxyard.core.files import PACKAGE, parse_toml, read_text, shipped_folder, size_text, walk
from noxyard.core.network import lockfile
from noxyard.core.plan import Plan
from noxyard.core.references import UV, Arg, Ref, Unkeyed, stand_ins
from noxyard.core.runners.host import HostRunner
from noxyard.core.runners.protocol import ProcessSpec
from noxyard.core.steps import Function, Install, MakeImage, Needs, Step, StepOptions
from noxyard.core.store.bundle import WHEELS
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

# Finds all that a plan would have to fetch: what neither the caches nor the bundle hold.


def offline_problems(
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
                name = image_name(image.tag)
                what = "" if entry_of(plan.inputs, name) else f"the image {image.tag}"
        elif isinstance(step.action, Install):
            what = _packages(paths, step.action, pending, lacking)
        elif step.fetches and not pending.intersection(step.uses):
            name = download_name(paths, decider.inputs)
            what = "" if entry_of(plan.inputs, name) else step.fetches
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
        return not any(ref.root.step in pending for ref in refs)

    target = target_of(plan, step)
    request = PackageRequest.of(paths, install)
    if not (install.packages or install.requirements or request.named.install.no_deps):
        return ""
    if known(install.requirements):
        if entry_of(plan.inputs, entry_name(request, target, in_image=bool(step.image))):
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
            Resolver(_run, target_flags(target), lambda _: None).lacking(request, target.packages)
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


# `--prefetch`: from any plan, the plan that fetches what it needs and runs nothing else.


def fetching_plan(plan: Plan, here: Facts) -> Plan:
    """`plan` may be for another machine. The result is for this one, and fills `inputs.bundle`."""
    planner = _FetchPlanner(plan, here)
    made, steps = planner.made, plan.ordered()
    left = [step.name for step in steps if not planner.cover(step)]
    for clone in (each.path for each in plan.checkouts if each.path):
        if clone.is_relative_to(plan.inputs.cache_dir / "sources"):
            planner.add(clone_name(plan.inputs, clone), keep_clone, clone)
    target = target_of(plan, Step("noxyard", Install(plan.facts.python)))
    planner.add("noxyard", keep_noxyard, target, after=list(made.steps.values()))

    if plan.facts.machine != here.machine and any(step.image for step in steps):
        made.lack(
            f"Images for {plan.facts.machine} cannot be gathered on {here.machine}.",
            "Pass --runner host, or run --prefetch on a machine of that architecture.",
        )
    made.note(f"Nothing is tested: this only gathers what {plan.session} needs.")
    if left:
        made.note(f"The bundle lacks what follows from a build's result, for: {', '.join(left)}.")
    for warning in downloading_by_themselves(steps):
        made.note(warning)
    return made


class _FetchPlanner:
    def __init__(self, plan: Plan, here: Facts) -> None:
        inputs = dataclasses.replace(plan.inputs, facts=here, python=None)
        self.plan = plan
        self.made = Plan(
            f"prefetch-{plan.session}", plan.profile, plan.runner, plan.variant, inputs
        )
        self.made.problems = list(plan.problems)
        self._possible: set[str] = set()
        for step in plan.ordered():
            if _may_run(step) and self._possible.issuperset(step.uses):
                self._possible.add(step.name)

    def cover(self, step: Step) -> bool:
        """Gather what the step fetches. False if not all of that can be known before a run."""
        if isinstance(step.action, Install):
            return self._cover_install(step, step.action)
        if not (step.fetches or isinstance(step.action, MakeImage)):
            return True
        if step.name in self._possible:
            keep = keep_download if step.fetches else keep_image
            self.add(step.name, keep, step.name, reads=[step.out])
        return step.name in self._possible

    def add(
        self,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        reads: Sequence[Ref] = (),
        after: Sequence[Step] = (),
    ) -> None:
        self._take([args, reads])
        options = StepOptions(reads=[UV, *reads], after=after, remember=False, background=True)
        options["timeout_s"] = 6 * 3600
        self.made.call(f"bundle:{name}"[:100], function, *map(Unkeyed, args), **options)

    def _take(self, value: Any) -> None:
        """Add the steps whose outputs `value` names, without their waits and their hardware."""
        for step in (self.plan[name] for name in _steps_in(value) if name not in self.made.steps):
            self._take([self.plan[name].out for name in step.uses])
            alone = dataclasses.replace(step, after=(), needs=Needs(), always=False)
            self.made.steps.setdefault(step.name, alone)

    def _knows(self, value: Any) -> bool:
        return self._possible.issuperset(_steps_in(value))

    def _cover_install(self, step: Step, install: Install) -> bool:
        packages, no_deps = by_name(install.packages), by_name(install.no_deps)
        named = dataclasses.replace(install, packages=packages, no_deps=no_deps, interpreter=None)
        files = by_file(install.packages)
        if not self._knows(named):
            return False
        if named.packages or named.requirements or named.no_deps or files:
            known, target = tuple(filter(self._knows, files)), target_of(self.plan, step)
            in_image = self._python_in_image(step, target.python)
            self.add(step.name, gather_wheels, named, known, target, in_image)
        return self._knows(files)

    def _python_in_image(self, step: Step, assumed: str) -> Arg:
        """The version of the step's Python in its image, which is asked if only a path is known."""
        base = self.plan[step.python[0]] if step.python else step
        assert isinstance(base.action, Install)
        if step.image is None:
            return ""
        if re.match(r"3\.\d+", base.action.python) or step.image not in self._possible:
            return assumed
        self._take(self.plan[step.image].out)
        ask = (base.action.python, "-c", "import platform; print(platform.python_version())")
        image = self.made[step.image]
        asked = self.made.run(f"python of {base.name}", *ask, image=image, stdout="version")
        return (asked.out / "version").text()


def _may_run(step: Step) -> bool:
    """Whether a prefetch may run the step: it fetches, or is a function with no other effect."""
    harmless = isinstance(step.action, Function) and step.effect == "computes" and not step.locked
    return step.effect == "fetches" or isinstance(step.action, MakeImage) or harmless


def _steps_in(value: Any) -> list[str]:
    refs = (each for each in stand_ins(value) if isinstance(each, Ref))
    return [ref.root.step for ref in refs if ref.root.step]


# This very noxyard, packed so that another machine can start it.


def own_wheel(folder: Path) -> Path:
    """A wheel of the running noxyard, installed or a checkout. Equal files give equal bytes."""
    import zipfile
    from importlib.metadata import distribution

    installed = distribution("noxyard")
    info = f"noxyard-{installed.version}.dist-info"
    members = {name: (file.read_bytes(), file.stat().st_mode & 0o100) for name, file in _files()}
    tags = "Wheel-Version: 1.0\nGenerator: noxyard\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    members[f"{info}/WHEEL"] = (tags.encode(), 0)
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            members[f"{info}/{name}"] = (_with_current_needs(text).encode(), 0)
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, (data, _) in members.items()]
    members[f"{info}/RECORD"] = ("".join([*record, f"{info}/RECORD,,\n"]).encode(), 0)
    wheel = folder / f"noxyard-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, (data, runs) in members.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if runs else 0o100644) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return wheel


def keep_noxyard(execution: Execution, target: Machine) -> Verdict:
    """Add noxyard, all that it needs, the lock's entries, and `start.py`."""
    from importlib.metadata import version

    bundle, wheel = bundle_of(execution), own_wheel(execution.tmp)
    # The user's overrides are for the steps. This uv is the one whose answers were gathered.
    request = PackageRequest.of(execution.paths, Install())
    request = request.but(packages=(wheel, f"uv=={version('uv')}"), overrides=())
    pins = resolve_for_target(execution, request, target, {})
    del pins["noxyard"]
    wheels = fetch_wheels(execution, request, target, pins)
    wheels.append(bundle.put(wheel, f"{WHEELS}/{wheel.name}"))
    bundle.add(f"noxyard-{target.system}-{target.machine}-{target.minor}", wheels, install=wheels)
    bundle.put(shipped_folder("scripts") / "machine" / "start.py", "start.py")
    lockfile.adopt(bundle.folder / lockfile.NAME, execution.paths.plan.inputs.root / lockfile.NAME)
    size = sum(each.stat().st_size for each in bundle.folder.rglob("*") if each.is_file())
    return Verdict(True, f"{bundle.folder} now holds {size_text(size)}")


def _with_current_needs(metadata: str) -> str:
    """An editable install's list of dependencies is as old as the install, unlike its code."""
    file = PACKAGE.parent.parent / "pyproject.toml"
    project = parse_toml(read_text(file)).get("project", {}) if file.is_file() else {}
    if project.get("name") != "noxyard" or not metadata.startswith("Metadata-Version"):
        return metadata
    first, rest = re.sub(r"(?m)^Requires-Dist: (?!.*extra ==).*\n", "", metadata).split("\n", 1)
    return "\n".join([first, *(f"Requires-Dist: {n}" for n in project["dependencies"]), rest])


def _files() -> Iterator[tuple[str, Path]]:
    folders = {"noxyard": PACKAGE}
    folders |= {f"noxyard/shipped-{name}": shipped_folder(name) for name in ("docker", "scripts")}
    for prefix, folder in folders.items():
        for name in sorted(walk(folder, ("__pycache__",))):
            if (folder / name).is_file():
                yield f"{prefix}/{name}", folder / name


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
