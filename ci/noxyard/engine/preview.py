"""`--dry-run`: a plan's commands and what would be skipped, without running the plan."""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Any

from noxyard.engine import preflight
from noxyard.engine.actions import action_of
from noxyard.engine.decision import Decider
from noxyard.engine.options import RunOptions
from noxyard.engine.paths import StepPaths
from noxyard.engine.results import Decision
from noxyard.plan import Plan, Step
from noxyard.runners import quoting
from noxyard.util import shipped
from noxyard.util.masking import MASK, Secrets

FORMAT = 1


def dry_run(plan: Plan, options: RunOptions, profile_reason: str, *, as_json: bool) -> None:
    decider, secrets = Decider.for_preview(plan, options), options.call.secrets
    steps = decider.selection.steps
    options.call.add_secrets_of(plan)
    decisions = decider.predict()
    for step in steps:
        for spec in action_of(step).processes(_paths(decider, step)):
            options.call.add_secrets_of_process(spec)
    described = [_describe(decider, step, decisions[step.name]) for step in steps]
    data = {
        "format": FORMAT,
        "session": plan.session,
        "variant": plan.variant,
        "profile": plan.profile,
        "profile_reason": profile_reason,
        "runner": plan.runner,
        "notes": [*plan.notes, *preflight.warnings(plan, steps)],
        "missing": [str(each) for each in preflight.problems(plan, steps, lambda: decisions)],
    }
    data = {**secrets.mask(data), "steps": [_masked(each, secrets) for each in described]}
    text = json.dumps(data) if as_json else _as_text(data, decider, secrets)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _masked(step: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    """Steps are found by their names, and a variable may be called like a field of the plan."""
    env = {name: secrets.mask(value) for name, value in step["env"].items()}
    return {**secrets.mask(step), "name": step["name"], "after": step["after"], "env": env}


def _as_text(data: dict[str, Any], decider: Decider, secrets: Secrets) -> str:
    from noxyard.engine import preview_text

    plan = decider.results.plan
    processes = {
        step.name: action_of(step).processes(_paths(decider, step))
        for step in decider.selection.steps
    }
    # In lower case, so that none is a variable that the user's shell exports.
    folders = {"work": plan.inputs.workdir, "cache": plan.inputs.cache_dir}
    folders["scripts"] = shipped.folder("scripts")
    if plan.checkouts and (checkout := plan.checkouts[0].path):
        folders["checkout"] = checkout
    return preview_text.render(data, processes, folders, secrets.mask)


def _paths(decider: Decider, step: Step) -> StepPaths:
    return dataclasses.replace(decider.results.paths(step), preview=True)


def _describe(decider: Decider, step: Step, decision: Decision) -> dict[str, Any]:
    action, made = action_of(step), decider.results[step.name].image
    paths = _paths(decider, step)
    last = next(reversed(action.processes(paths)), None)
    lines = action.commands(paths, decider.inputs)
    if last and decision.run:
        missing = (
            each.source for each in last.mounts if each.writable and not each.source.exists()
        )
        folders = dict.fromkeys((paths.out, paths.tmp, *missing))
        lines.insert(0, quoting.make_folders(list(map(str, folders)), windows=last.windows))
    return {
        "name": step.name,
        "kind": step.kind,
        "argv": list(last.argv) if last else [],
        "env": {**dict.fromkeys(last.hidden_env, MASK), **last.env} if last else {},
        "cwd": last.cwd if last else None,
        "image": last.image if last else made and made.tag,
        "mounts": [
            {"source": str(each.source), "target": each.target, "read_only": not each.writable}
            for each in (last.mounts if last else ())
        ],
        "gpus": ",".join(paths.plan.facts.chosen_gpus) or "all" if step.needs.gpu else None,
        "devices": list(step.needs.devices),
        "groups": list(step.needs.groups),
        "network": last.network or None if last else None,
        "timeout_s": step.timeout_s,
        "after": list(step.follows),
        "will_run": decision.run,
        "will_fetch": decision.fetch,
        "reason": decision.reason,
        "commands": lines,
        "does": action.describe(),
    }
