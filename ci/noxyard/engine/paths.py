"""Turns a step's references into paths on this machine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noxyard.errors import NoxyardError
from noxyard.plan import Plan
from noxyard.plan.refs import (
    Content,
    ExitCode,
    Joined,
    Match,
    Ref,
    Root,
    Secret,
    Unkeyed,
    as_ref,
    substitute,
)
from noxyard.plan.steps import Step
from noxyard.util.files import read_text
from noxyard.util.variables import asked_variable

if TYPE_CHECKING:
    from noxyard.runners.images import LocalImage


@dataclass(frozen=True)
class StepPaths:
    """Where one step's references lead."""

    plan: Plan
    step: Step
    out: Path
    outputs: Mapping[str, Path]
    image: LocalImage | None = None
    log: Path | None = None
    preview: bool = False
    """Whether a path that cannot be known yet is a placeholder, and no error."""

    @property
    def tmp(self) -> Path:
        return self.out.with_suffix(".tmp")

    @property
    def uv_cache(self) -> Ref:
        """The cache of the step's uv. Containers have one of their own."""
        return self.plan.cache("uv-containers" if self.step.image else "uv")

    def root(self, root: Root) -> Path:
        from noxyard.runners import uv

        if root.kind == "step":
            return self.outputs[root.name]
        if root.kind == "listing":
            return self.tmp / f"{root.name}-files.json"
        if root.kind == "uv":
            if self.step.image is None:
                return uv.host_program()
            machine = self.image.machine if self.image else self.plan.facts.machine
            return uv.container_program(self.plan.facts, machine, self.plan.inputs.cache_dir)
        own = {"out": self.out, "tmp": self.tmp, "log": self.log}
        return own.get(root.kind) or root.path or Path(f"<{root.name} checkout>")

    def parts(self, ref: Ref) -> tuple[str, ...]:
        parts: tuple[str, ...] = ()
        for part in ref.parts:
            here = self.root(ref.root).joinpath(*parts)
            parts += self._one(here, part.pattern) if isinstance(part, Match) else (part,)
        return parts

    def path(self, ref: Ref) -> Path:
        return self.root(ref.root).joinpath(*self.parts(ref))

    def text(self, value: Any, place: Callable[[Ref], str]) -> str:
        if isinstance(value, Unkeyed):
            return self.text(value.value, place)
        if isinstance(value, Joined):
            return "".join(self.text(part, place) for part in value.parts)
        if isinstance(value, Content):
            file = self.path(value.file)
            return (
                f"<text of {file.name}>"
                if self.preview and not file.is_file()
                else read_text(file).strip()
            )
        if isinstance(value, Path | Ref):
            return place(as_ref(value))
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise NoxyardError(
                f"Step {self.step.name} has {value!r} as an argument.",
                "Use text, a number, a path or a reference; a secret goes in env.",
            )
        return str(value)

    def values(self, args: Sequence[Any], exit_code: int = 0) -> Any:
        """A function's arguments, with paths and text in place of references."""

        def resolve(each: Any) -> Any:
            if isinstance(each, Ref):
                return self.path(each)
            if isinstance(each, Unkeyed):
                return substitute(each.value, resolve)
            if isinstance(each, Secret):
                return asked_variable(each.variable) or None
            if isinstance(each, ExitCode):
                return exit_code
            return self.text(each, lambda ref: str(self.path(ref)))

        return substitute(tuple(args), resolve)

    def _one(self, folder: Path, pattern: str) -> tuple[str, ...]:
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0].relative_to(folder).parts
        if self.preview:
            return (f"<{pattern}>",)
        if found:
            names = ", ".join(str(each.relative_to(folder)) for each in found[:5])
            raise NoxyardError(
                f"{len(found)} files in {folder} fit {pattern}: {names}.", "One must."
            )
        there = ", ".join(sorted(each.name for each in folder.glob("*"))[:8]) or "nothing"
        raise NoxyardError(f"No file in {folder} fits {pattern}.", f"It holds {there}.")
