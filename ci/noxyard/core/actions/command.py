"""The steps that run a program, call a function or give a verdict."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noxyard.core.actions.base import StepAction
from noxyard.core.actions.execution import Execution, as_verdict
from noxyard.core.actions.paths import InputFiles, StepPaths
from noxyard.core.plan import Plan
from noxyard.core.references import UV, Arg, script
from noxyard.core.steps import Call, Command, Function
from noxyard.core.store.local import RUNNER
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from noxyard.core.runners.protocol import ProcessSpec


_INTERPRETERS = r"(python|pypy|node|perl|ruby|pwsh|powershell|cmake|make|awk|[a-z]{0,2}sh)[\d.]*"


class CommandAction(StepAction[Command]):
    """A step that runs a program."""

    has_shell = True
    finds_inputs = True

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        step = self.step
        users_path = not (step.image or step.python or step.exports or "PATH" in step.env)
        if users_path and step.needs.system in (None, plan.facts.system):
            yield from missing_programs(plan, [n for n in self.programs() if Path(n).name == n])

    def programs(self) -> list[str]:
        program = self.wanted.argv[0]
        from_environment = self.step.python and program == "python"
        return [program] if isinstance(program, str) and not from_environment else []

    def code(self) -> list[Any]:
        program, *words = self.wanted.argv
        code = [program, *(b for a, b in itertools.pairwise(words) if a in ("-r", "-f", "-c"))]
        name = Path(program).stem.lower() if isinstance(program, str | Path) else ""
        if re.fullmatch(_INTERPRETERS, name):
            # An interpreter runs its first argument that is not an option.
            code += [w for w in words if not (isinstance(w, str) and w.startswith("-"))][:1]
            code += words if words[:1] == [script("source.sh")] else []
        return [*super().code(), *code]

    def key_parts(self, paths: StepPaths) -> dict[str, Any]:
        return {**runner_part(paths), **_index_part(paths)}

    def processes(self, paths: StepPaths) -> list[ProcessSpec]:
        from noxyard.core.actions.process import process_spec

        return [process_spec(paths, self.wanted.argv)]

    def commands(self, paths: StepPaths, inputs: InputFiles) -> list[str]:
        from noxyard.core.runners.protocol import pasteable_command, quoted_words

        (spec,), saved = self.processes(paths), self.step.stdout
        into = quoted_words([str(paths.out / saved)], windows=spec.windows) if saved else ""
        return [pasteable_command(spec) + (into and f" > {into.removeprefix('& ')}")]

    def execute(self, execution: Execution) -> None:
        if UV in self.step.refs:
            fetch_uv(execution)
        execution.run_process(*self.processes(execution.paths))


class FunctionAction(StepAction[Function]):
    """A step that calls a function, with a `Context`."""

    finds_inputs = True
    in_process = True

    def calls(self) -> list[Call]:
        return [self.wanted, *super().calls()]

    def key_parts(self, paths: StepPaths) -> dict[str, Any]:
        return _index_part(paths)

    def execute(self, execution: Execution) -> Verdict | None:
        result = execution.call(self.wanted, execution)
        return None if result is None else as_verdict(result)

    def runs_in_prefetch(self) -> bool:
        return self.step.effect == "computes" and not self.step.locked


class GateAction(FunctionAction):
    """A step that passes or fails by a function's verdict. No verdict is a failure."""

    def execute(self, execution: Execution) -> Verdict:
        return as_verdict(execution.call(self.wanted))

    def runs_in_prefetch(self) -> bool:
        return False


def missing_programs(plan: Plan, names: Sequence[str]) -> Iterator[NoxyardError]:
    for name in (each for each in names if plan.facts.which(each) is None):
        one_word = "Pass each word as an argument: there is no shell."
        remedy = one_word if " " in name else "Install it."
        yield NoxyardError(f"There is no program {name} on the PATH.", remedy)


def runner_part(paths: StepPaths) -> dict[str, Any]:
    return {RUNNER: "docker" if paths.step.image else "host"}


def _index_part(paths: StepPaths) -> dict[str, Any]:
    """Key a step that runs uv by the indexes that its packages come from."""
    if UV not in paths.step.refs:
        return {}
    from noxyard.core.environments.indexes import Indexes

    return {"the package indexes": Indexes.fingerprint(paths.plan)}


def fetch_uv(execution: Execution) -> None:
    """Get a uv that the step's container can run, if the host's is for another system."""
    from noxyard.core.actions.process import process_spec
    from noxyard.core.environments.venvs import fetch_uv_arguments

    paths = execution.paths
    if paths.image and not (program := paths.path(UV)).exists():
        on_host = dataclasses.replace(paths, step=dataclasses.replace(paths.step, image=None))
        argv: list[Arg] = [UV, *fetch_uv_arguments(program, paths.image.machine)]
        execution.capture(process_spec(on_host, argv, activate=False), check=True)
