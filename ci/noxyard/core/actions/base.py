"""Defines what the engine asks of a step, and implements it for commands, functions and gates.

Each kind of step has a subclass of `StepAction`. Code outside this package never tests a step's
kind: it calls `action_of(step)`, and uses the methods of the result.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from noxyard.core.actions.execution import ActiveRun, Execution, as_verdict
from noxyard.core.actions.paths import Decision, InputFiles, Result, StepPaths
from noxyard.core.plan import Plan
from noxyard.core.references import UV, Arg, script
from noxyard.core.steps import (
    Call,
    Command,
    Fetch,
    Function,
    Gate,
    Install,
    MakeArtifact,
    MakeImage,
    PushImage,
    Step,
)
from noxyard.core.store.hashing import MISSING
from noxyard.core.store.local import RUNNER, Key
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from noxyard.core.actions.fetch import Forecast, Prefetch
    from noxyard.core.runners.protocol import ProcessSpec


A = TypeVar("A")
Source = Literal["index", "hub", "web"]
"""A package index, the model hub, or any other host."""


class StepAction(Generic[A]):
    has_shell = False
    """Whether `--shell` can open a shell in the step's place."""
    in_process = False
    """Whether it runs inside noxyard's own process, and so sees all of its variables."""
    bundled = False
    """Whether the step fetches something that an offline bundle can hold."""
    finds_inputs = False
    """Whether the step runs code that may read any file, so that its inputs must be discovered."""
    shareable = True
    """Whether the step's result can be used on another machine."""
    cached = True
    """False if `look_up` finds the result. Such a step runs when needed, even under `--only`."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.wanted = cast("A", step.action)

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        """Yield what preflight should report as missing for this kind of step."""
        return iter(())

    def calls(self) -> list[Call]:
        """Return the functions whose code joins the key."""
        return [self.step.check] if self.step.check else []

    def programs(self) -> list[str]:
        """Return the programs that join the key when the step runs on the host."""
        return []

    def code(self) -> list[Any]:
        """Return the arguments that name code which the step imports, installs or starts."""
        return [self.step.python_path, self.step.cwd, self.step.env.get("PATH")]

    def artifacts(self) -> list[str]:
        """Return the names of the artifacts that the step fills."""
        return []

    def key_parts(self, paths: StepPaths) -> dict[str, Any]:
        """Return more values for the key. Each name completes the sentence "... changed"."""
        return {}

    def look_up(self, paths: StepPaths, inputs: InputFiles) -> Decision:
        """Decide whether a step that is not `cached` has to run."""
        raise NotImplementedError

    def expect(self, paths: StepPaths, inputs: InputFiles) -> Result:
        """Return a placeholder for the result, for a preview in which the step has not run."""
        return Result(paths.out, MISSING)

    def describe(self) -> str:
        """Describe the step for a preview, as the end of a sentence that starts with "It"."""
        functions = (each.function for each in self.calls())
        names = ", ".join(f"{each.__module__}.{each.__name__}" for each in functions)
        names = names.replace("user_nox_module.", "noxfile.")  # nox's name for it.
        return names and f"{'is checked by' if self.has_shell else 'calls'} {names}"

    def processes(self, paths: StepPaths) -> list[ProcessSpec]:
        return []

    def commands(self, paths: StepPaths, inputs: InputFiles) -> list[str]:
        """Return the step as lines that can be pasted into a shell."""
        from noxyard.core.runners.protocol import pasteable_command

        return list(map(pasteable_command, self.processes(paths)))

    def execute(self, execution: Execution) -> Verdict | None:
        """Do the work. A failure is an exception, or a verdict that did not pass."""
        raise NotImplementedError

    def identity(self, key: Key, out: Path, digest: str, inputs: InputFiles) -> str:
        """Return the digest that represents this output in later steps' keys."""
        return digest

    def packages(self, plan: Plan, out: Path) -> dict[str, str]:
        """Return the versions of the Python packages that the output gives to later steps."""
        return {}

    def deliver(self, active: ActiveRun) -> Verdict | None:
        """Finish a step that has its result, whether it ran or was skipped."""
        return None

    def source(self) -> Source:
        """Say where a `bundled` step fetches from."""
        return "web"

    def lacks_offline(self, forecast: Forecast) -> str:
        """Name a download of the step that is in neither the caches nor the bundle, if any."""
        return ""

    def runs_in_prefetch(self) -> bool:
        """Say whether `--prefetch` may run the step, which must then build and test nothing."""
        return False

    def add_to_bundle(self, prefetch: Prefetch) -> bool:
        """Plan to bundle the step's downloads. Return False if only a real run finds them all."""
        return True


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
    """A step that passes or fails by a function's verdict. Returning none is a failure."""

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
    """Return the key part for the package indexes, if the step runs uv."""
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


_ACTIONS: dict[type, str] = {
    Command: "base.CommandAction",
    Function: "base.FunctionAction",
    Fetch: "fetch.FetchAction",
    Gate: "base.GateAction",
    Install: "install.InstallAction",
    MakeImage: "image.ImageAction",
    PushImage: "image.PushAction",
    MakeArtifact: "artifact.ArtifactAction",
}


def action_of(step: Step) -> StepAction[Any]:
    return _action_class(_ACTIONS[type(step.action)])(step)


@functools.cache
def _action_class(place: str) -> type[StepAction[Any]]:
    """Import an action's class on first use, so that an unchanged run loads only those it needs."""
    module, _, name = place.partition(".")
    return cast("type[StepAction[Any]]", getattr(import_module(f"{__package__}.{module}"), name))
