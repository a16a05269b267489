"""What the engine asks of each kind of step, with the usual answers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from noxyard.core.actions.execution import ActiveRun, Execution
from noxyard.core.actions.paths import Decision, InputFiles, Result, StepPaths
from noxyard.core.plan import Plan
from noxyard.core.steps import (
    Call,
    Command,
    Function,
    Gate,
    Install,
    MakeArtifact,
    MakeImage,
    PushImage,
    Step,
)
from noxyard.core.store.hashing import MISSING
from noxyard.core.store.local import Key
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from noxyard.core.runners.protocol import ProcessSpec


A = TypeVar("A")


class StepAction(Generic[A]):
    has_shell = False
    shareable = True
    """Whether the result of this kind of step can serve on another machine."""
    cached = True
    """False when `look_up` finds the result. Such a step is made when needed, despite `--only`."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.wanted = cast("A", step.action)

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        """What preflight finds missing for this kind of step."""
        return iter(())

    def calls(self) -> list[Call]:
        """The functions whose code joins the key."""
        return [self.step.check] if self.step.check else []

    def programs(self) -> list[str]:
        """The programs that join the key when the step runs on the host."""
        return []

    def key_parts(self, paths: StepPaths) -> dict[str, Any]:
        """More values for the key, each under a name that makes a sentence with "... changed"."""
        return {}

    def look_up(self, paths: StepPaths, inputs: InputFiles) -> Decision:
        """The decision, for a step that is not `cached`."""
        raise NotImplementedError

    def expect(self, paths: StepPaths, inputs: InputFiles) -> Result:
        """What a preview takes for the result of a step that has not run."""
        return Result(paths.out, MISSING)

    def describe(self) -> str:
        """The end of a sentence that starts with "It", for a preview."""
        functions = (each.function for each in self.calls())
        names = ", ".join(f"{each.__module__}.{each.__name__}" for each in functions)
        names = names.replace("user_nox_module.", "noxfile.")  # nox's name for it.
        return names and f"{'is checked by' if self.has_shell else 'calls'} {names}"

    def processes(self, paths: StepPaths) -> list[ProcessSpec]:
        return []

    def commands(self, paths: StepPaths, inputs: InputFiles) -> list[str]:
        """The step as lines that can be pasted into a shell."""
        from noxyard.core.runners.protocol import pasteable_command

        return list(map(pasteable_command, self.processes(paths)))

    def execute(self, execution: Execution) -> Verdict | None:
        """Do the work. A failure is an exception, or a verdict that did not pass."""
        raise NotImplementedError

    def identity(self, key: Key, out: Path, digest: str) -> str:
        """What stands for the output, whose digest is `digest`, in later steps' keys."""
        return digest

    def deliver(self, active: ActiveRun) -> Verdict | None:
        """Finish a step that has its result, whether it ran or was skipped."""
        return None


# One module for each kind of step. No other part of the engine asks which kind a step is.

_ACTIONS: dict[type, str] = {
    Command: "command.CommandAction",
    Function: "command.FunctionAction",
    Gate: "command.GateAction",
    Install: "install.InstallAction",
    MakeImage: "image.ImageAction",
    PushImage: "image.PushAction",
    MakeArtifact: "artifact.ArtifactAction",
}


def action_of(step: Step) -> StepAction[Any]:
    return _action_class(_ACTIONS[type(step.action)])(step)


@functools.cache
def _action_class(place: str) -> type[StepAction[Any]]:
    """Only the kinds that a plan has are imported, so that an unchanged run stays quick."""
    module, _, name = place.partition(".")
    return cast("type[StepAction[Any]]", getattr(import_module(f"{__package__}.{module}"), name))
