"""Finds what a plan lacks under `--offline`, and makes the plan that `--prefetch` runs for it.

Each action answers for its own step. This module adds what belongs to no step: the clones, and
noxyard itself.
"""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import Execution, RunOptions
from noxyard.core.actions.fetch import (
    Forecast,
    Prefetch,
    bundle_of,
    clone_name,
    keep_clone,
    prefetch_remedy,
)
from noxyard.core.actions.paths import Decision
from noxyard.core.actions.resolving import (
    PackageRequest,
    fetch_wheels,
    resolve_for_target,
    target_of,
)
from noxyard.core.engine.decision import Decider
from noxyard.core.facts import Facts, Machine
from noxyard.core.files import PACKAGE, parse_toml, read_text, shipped_folder, size_text, walk
from noxyard.core.network import lockfile
from noxyard.core.plan import Plan
from noxyard.core.steps import Install, Step
from noxyard.core.store.bundle import WHEELS
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError


def offline_problems(
    plan: Plan, steps: Sequence[Step], decided: Mapping[str, Decision]
) -> Iterator[NoxyardError]:
    """Yield an error for each upload, and one that lists all that is missing."""
    for step in steps:
        if step.effect == "publishes":
            needed = any(step.name in each.uses for each in steps)
            instead = "" if needed else f", or add --only '!{step.name}'"
            yield NoxyardError(
                f"The step {step.name} may upload, which --offline forbids.",
                f"Run without --offline{instead}.",
            )
    # A checkout that nobody named is among the plan's own problems.
    uncloned = [] if plan.problems else [each for each in plan.checkouts if each.path is None]
    missing = [f"the {each.root.name} checkout" for each in uncloned]
    missing += dict.fromkeys(what for _, what in to_fetch(plan, steps, decided))
    if missing:
        place = f"the caches or in {plan.inputs.bundle}" if plan.inputs.bundle else "the caches"
        yield NoxyardError(
            f"--offline does not find these in {place}: {'; '.join(missing)}.",
            prefetch_remedy(plan),
        )


def to_fetch(
    plan: Plan, steps: Sequence[Step], decided: Mapping[str, Decision]
) -> Iterator[tuple[Step, str]]:
    """Yield each step that lacks something, and what. `decided` is the run's prediction, if any."""
    if not any(action_of(step).bundled for step in steps):
        return
    decider = Decider.for_preview(plan, RunOptions())
    forecast = Forecast(decider.results, decider.inputs, decider.predict())
    for step in (each for each in steps if (decided or forecast.decisions)[each.name].run):
        what = action_of(step).lacks_offline(forecast)
        if what or forecast.lacking.intersection(step.uses):
            forecast.lacking.add(step.name)
        if what:
            yield step, what


def downloading_by_themselves(steps: Sequence[Step]) -> list[str]:
    """Return a warning about the steps whose downloads no plan shows, if there are any."""
    own = [step.name for step in steps if step.needs.online and not action_of(step).bundled]
    text = f"No bundle holds what these steps download by themselves: {', '.join(own)}."
    return [text] if own else []


def fetching_plan(plan: Plan, here: Facts) -> Plan:
    """Return the plan that fills the bundle here, for a `plan` that may be another machine's."""
    prefetch = Prefetch(plan, here)
    made, steps = prefetch.made, plan.ordered()
    left = [step.name for step in steps if not action_of(step).add_to_bundle(prefetch)]
    for clone in (each.path for each in plan.checkouts if each.path):
        if clone.is_relative_to(plan.inputs.cache_dir / "sources"):
            prefetch.add(clone_name(plan.inputs, clone), keep_clone, clone)
    target = target_of(plan, Step("noxyard", Install(plan.facts.python)))
    prefetch.add("noxyard", keep_noxyard, target, after=list(made.steps.values()))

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


# The running noxyard, packed so that another machine can start it.


def own_wheel(folder: Path) -> Path:
    """Write a wheel of this noxyard, installed or a checkout. Equal files give equal bytes."""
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
    """Update the dependencies in an editable install's metadata, which is older than its code."""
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
