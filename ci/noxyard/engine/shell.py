"""`--shell`: a shell where a step runs, on the last outputs of the steps before it."""

from __future__ import annotations

import dataclasses
import sys

from noxyard.cache.store import Store
from noxyard.engine import records
from noxyard.engine.actions import action_of
from noxyard.engine.decision import Decider, last_outputs
from noxyard.engine.execution import prepare, runner_for
from noxyard.engine.options import RunOptions
from noxyard.engine.results import BY_HAND
from noxyard.engine.selection import matching
from noxyard.errors import NoxyardError
from noxyard.plan import Plan, Step
from noxyard.runners import quoting
from noxyard.util.cancel import on_signals
from noxyard.util.files import remove_tree


def open_shell(plan: Plan, options: RunOptions, pattern: str) -> None:
    records.make_workdir(plan.inputs.workdir)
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
    command = quoting.words(argv, windows=spec.windows and not spec.image)
    reader = "" if asked == step.name else f", whose output {asked} reads"
    print(f"You are in the step {step.name}{reader}. Its command:\n  {command}", file=sys.stderr)
    try:
        with on_signals(lambda _: None):  # Ctrl-C is for the shell.
            runner_for(spec, plan.facts).open_shell(spec)
    finally:
        remove_tree(paths.tmp)
        remove_tree(out.with_name(BY_HAND))


def _step(plan: Plan, pattern: str) -> tuple[str, Step]:
    """The name of the step that is meant, and the command that stands for it."""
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
