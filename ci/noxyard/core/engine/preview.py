"""Shows a plan without running it: `--dry-run` prints its commands, `--shell` opens a step."""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from noxyard.core.actions.base import action_of
from noxyard.core.actions.execution import RunOptions, prepare, runner_for
from noxyard.core.actions.paths import BY_HAND, Decision, StepPaths
from noxyard.core.cancel import on_signals
from noxyard.core.engine import preflight
from noxyard.core.engine.decision import Decider, last_outputs, matching
from noxyard.core.engine.run import make_workdir
from noxyard.core.files import remove_tree, shipped_folder
from noxyard.core.plan import Plan
from noxyard.core.report.streams import Stream
from noxyard.core.report.summary import columns
from noxyard.core.request import session_title
from noxyard.core.runners.protocol import (
    ProcessSpec,
    make_folders,
    pasteable_command,
    quoted_words,
    shared_functions,
)
from noxyard.core.secrets import MASK, Secrets
from noxyard.core.steps import Step
from noxyard.core.store.local import Store
from noxyard.errors import NoxyardError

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
    out = Stream(sys.stdout)  # `print` would mask it again, the JSON's own words too.
    out.write(f"{text}\n".encode(out.encoding, "backslashreplace"))


def _masked(step: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    """Mask a step's secrets, but keep the names of steps, by which they are looked up."""
    env = {name: secrets.mask(value) for name, value in step["env"].items()}
    return {**secrets.mask(step), "name": step["name"], "after": step["after"], "env": env}


def _as_text(data: dict[str, Any], decider: Decider, secrets: Secrets) -> str:
    plan = decider.results.plan
    processes = {
        step.name: action_of(step).processes(_paths(decider, step))
        for step in decider.selection.steps
    }
    # In lower case, so that none is a variable that the user's shell exports.
    folders = {"work": plan.inputs.workdir, "cache": plan.inputs.cache_dir}
    folders["scripts"] = shipped_folder("scripts")
    if plan.checkouts and (checkout := plan.checkouts[0].path):
        folders["checkout"] = checkout
    return _render_text(data, processes, folders, secrets.mask)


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
        lines.insert(0, make_folders(list(map(str, folders)), windows=last.windows))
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


# A dry run as text: a table of the steps, and then their commands, with what they share said once.
#
# All but the commands are comments, so that the whole can be pasted into a shell.

_QUOTED = re.compile(r"""('[^']*'|"[^"]*")""")


def _render_text(
    plan: Mapping[str, Any],
    processes: Mapping[str, Sequence[ProcessSpec]],
    folders: Mapping[str, Path],
    mask: Callable[[list[str]], list[str]],
) -> str:
    """Return the dry run's JSON `plan` as text. Each of `folders` may become a shell variable."""
    specs = [spec for each in processes.values() for spec in each]
    functions = shared_functions(specs)
    body = [each.definition for each in functions]
    for step in plan["steps"]:
        lines = step["commands"]
        for spec in processes[step["name"]]:
            (whole,) = mask([pasteable_command(spec)])
            short = pasteable_command(spec, functions)
            lines = [short + e.removeprefix(whole) if e.startswith(whole) else e for e in lines]
        body += _commands(step, lines)
    body = mask(body)
    if not any(spec.windows for spec in specs):
        body = _with_variables(body, folders)
    gap = [""] if any(body[:1]) else []  # A step's commands start with their own.
    return "\n".join([*_comments(_overview(plan)), *gap, *body, ""])


def _overview(plan: Mapping[str, Any]) -> list[str]:
    title = session_title(plan["session"], plan["variant"])
    profile = f"profile {plan['profile']} ({plan['profile_reason']}), " if plan["profile"] else ""
    rows = [
        (step["name"], "will run" if step["will_run"] else "will be skipped", step["reason"])
        for step in plan["steps"]
    ]
    return [
        f"{title}: {profile}runner {plan['runner']}",
        *(f"  {''.join(row).rstrip()}" for row in columns(rows)),
        *(f"Note: {each}" for each in plan["notes"]),
        *(f"A run would stop here: {each}" for each in plan["missing"]),
    ]


def _commands(step: Mapping[str, Any], lines: list[str]) -> list[str]:
    does = f": it {step['does']}" if step["does"] else ""
    heading = f"{step['name']}{'' if step['will_run'] else ' (skipped)'}{does}"
    return ["", *_comments([heading]), *(lines if step["will_run"] else _comments(lines))]


def _with_variables(lines: list[str], folders: Mapping[str, Path]) -> list[str]:
    """Replace folders by shell variables, outside quotes, unless a folder itself needs quotes."""
    assignments = []
    for name, folder in sorted(folders.items(), key=lambda each: -len(str(each[1]))):
        if not re.fullmatch(r"/[\w@%+./-]+", str(folder), re.ASCII):
            continue
        whole = re.compile(rf"(?<![^ =:]){re.escape(str(folder))}(?![^ /:)])")
        shortened = [_outside_quotes(whole, f"${{{name}}}", line) for line in lines]
        if shortened != lines:
            assignments.append(f"{name}={folder}")
        lines = shortened
    return [*sorted(assignments), *lines]


def _outside_quotes(pattern: re.Pattern[str], replacement: str, line: str) -> str:
    parts = _QUOTED.split(line)
    parts[::2] = [pattern.sub(replacement, each) for each in parts[::2]]
    return "".join(parts)


def _comments(texts: Iterable[str]) -> list[str]:
    return [f"# {line}" for text in texts for line in text.splitlines()]


# `--shell`: a shell where a step runs, on the last outputs of the steps before it.


def open_shell(plan: Plan, options: RunOptions, pattern: str) -> None:
    make_workdir(plan.inputs.workdir)
    asked, step = _step(plan, pattern)
    decider = Decider.for_preview(plan, dataclasses.replace(options, only=(step.name,)))
    decisions = decider.predict()
    for name in step.uses:
        if (result := decisions[name].result) is None:
            raise NoxyardError(f"The step {name} has no output yet.", "Run the session first.")
        if result.image:
            result.image.describe(result.folder)
    failed = None if step.shared else decider.history.failed(step.name)
    out = Store(plan.inputs.workdir).slot(step.slot) / (failed or BY_HAND)
    paths = decider.results.paths(step, out)
    prepare(paths, decider.inputs)
    (spec,) = action_of(step).processes(paths)
    options.call.add_secrets_of_process(spec)
    argv = options.call.secrets.mask(spec.argv)
    command = quoted_words(argv, windows=spec.windows and not spec.image)
    reader = "" if asked == step.name else f", whose output {asked} reads"
    print(f"You are in the step {step.name}{reader}. Its command:\n  {command}", file=sys.stderr)
    try:
        with on_signals(lambda _: None):  # Ctrl-C is for the shell.
            runner_for(spec, plan.facts).open_shell(spec)
    finally:
        remove_tree(paths.tmp)
        remove_tree(out.with_name(BY_HAND))


def _step(plan: Plan, pattern: str) -> tuple[str, Step]:
    """Return the name of the step that was asked for, and the step to open the shell in."""
    steps, history = plan.ordered(), last_outputs(plan)
    names = (
        matching(plan, pattern) if pattern else [s.name for s in steps if history.failed(s.name)]
    )
    commands = [step.name for step in steps if action_of(step).has_shell]
    choices = f"Name one of {', '.join(commands)}."
    if not names:
        raise NoxyardError("No step failed in the last run.", choices)
    # A gate has no shell of its own; the command whose output it judged is what is wanted.
    if near := [name for name in commands if name in (names[0], *plan[names[0]].uses)]:
        return names[0], plan[near[-1]]
    raise NoxyardError(f"The step {names[0]} runs inside noxyard, so it has no shell.", choices)
