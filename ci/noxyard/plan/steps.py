"""Steps, and the kinds of thing that one can do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict

from noxyard.model.facts import System
from noxyard.model.record import StepKind
from noxyard.plan import places
from noxyard.plan.refs import Arg, Ref, Root, Secret, Unkeyed, stand_ins

Effect = Literal["computes", "fetches", "measures", "publishes"]
"""What a step does. Skipping, sharing, `--offline` and replays all follow from it."""


@dataclass(frozen=True)
class Needs:
    """What a step needs. Preflight reports all that is missing before anything slow starts."""

    gpu: bool = False
    """NVIDIA GPUs. A container gets all of them, and their model and driver join the key."""
    gpu_memory_gib: float = 0
    memory_gib: float = 0
    disk_gib: float = 0
    tools: tuple[str, ...] = ()
    """Programs on the PATH, when the step runs on the host."""
    devices: tuple[str, ...] = ()
    """Such as `/dev/kfd`. A container gets them."""
    groups: tuple[str, ...] = ()
    """More groups for a container's user, such as `video`."""
    shm_gib: float = 0
    network: str | None = None
    """A container's network, such as `host` or `none`; by default, `docker.network`."""
    online: bool = False
    """It downloads, so a container gets the user's proxies, CA bundle, index and hub variables."""
    image_user: bool = False
    """A container keeps its image's user, instead of the caller's uid."""
    system: System | None = None
    """The host's system. On another, the plan can still be shown, with this system's quoting."""
    machine: str | None = None
    """The host's architecture: `x86_64` or `aarch64`."""

    def __post_init__(self) -> None:
        for name in ("tools", "devices", "groups"):  # One name alone is not a list of its letters.
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))


@dataclass(frozen=True)
class Hint:
    """A remedy, shown when a failed step's log has a line that fits a regular expression."""

    pattern: str
    remedy: str


@dataclass(frozen=True)
class Call:
    """A module-level function and its frozen arguments. References arrive as host paths."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def ask(self, *arguments: Any) -> Any:
        """Call it here and now. An error in a team's function names its file and line."""
        try:
            return self.function(*arguments)
        except Exception as error:
            raise places.located(error, self.function) from None


def call(function: Callable[..., Any], *args: Any) -> Call:
    return Call(function, args)


@dataclass(frozen=True)
class Command:
    kind: ClassVar[StepKind] = "command"
    argv: tuple[Arg, ...]


@dataclass(frozen=True)
class Function(Call):
    """A function that takes a `Context` first. It fails by raising, or with a failed `Verdict`."""

    kind: ClassVar[StepKind] = "function"


@dataclass(frozen=True)
class Gate(Call):
    """A function that returns a `Verdict`. Anything else is a failure."""

    kind: ClassVar[StepKind] = "gate"


@dataclass(frozen=True)
class MakeImage:
    """Pull `name`, or else build `dockerfile`."""

    kind: ClassVar[StepKind] = "image"
    name: str = ""
    dockerfile: Ref | None = None
    context: Ref | None = None
    files: Mapping[str, Ref] = field(default_factory=dict)
    build_args: Mapping[str, str] = field(default_factory=dict)
    platform: str = ""
    tag: str = ""
    no_cache: bool = False
    keep: int | None = None


@dataclass(frozen=True)
class PushImage:
    """Push the image that the step `built` made to `registry`."""

    kind: ClassVar[StepKind] = "command"
    built: Ref
    registry: str


@dataclass(frozen=True)
class Install:
    """Make a virtual environment for `python`, or, with no `python`, a layer over another."""

    kind: ClassVar[StepKind] = "command"
    python: str = ""
    packages: tuple[Arg, ...] = ()
    requirements: tuple[Ref | Path, ...] = ()
    overrides: tuple[str, ...] = ()
    no_deps: tuple[Arg, ...] = ()
    torch_backend: str = ""
    extra_indexes: tuple[str, ...] = ()
    exclude_newer: str = ""
    interpreter: Unkeyed | None = None
    """The path of `python` on the host. The key has the program's content in its place."""


@dataclass(frozen=True)
class MakeArtifact:
    kind: ClassVar[StepKind] = "artifact"
    name: str
    files: tuple[tuple[str, Ref], ...]
    """Each source, after its path in the artifact; an empty path means the top."""
    about: Mapping[str, Any] = field(default_factory=dict)


Action = Command | Function | Gate | MakeImage | PushImage | Install | MakeArtifact


@dataclass(frozen=True)
class Step:
    """One node of a plan. `StepOptions` explains the fields; other steps are named by name."""

    name: str
    action: Action
    image: str | None = None
    python: tuple[str, ...] = ()
    """Its environment's steps: the virtual environment, then the layers."""
    cwd: Ref | Path | None = None
    env: Mapping[str, Arg | Secret] = field(default_factory=dict)
    pass_env: Sequence[str] = ()
    exports: tuple[str, ...] = ()
    python_path: Sequence[Ref | Path] = ()
    reads: Sequence[Any] = ()
    mounts: Mapping[str, Ref | Path] = field(default_factory=dict)
    stdout: str | None = None
    check: Call | None = None
    recheck: Call | None = None
    needs: Needs = Needs()
    timeout_s: float = 3600
    after: tuple[str, ...] = ()
    always: bool = False
    remember: bool = True
    shared: bool = False
    background: bool = False
    exclusive: str | None = None
    announce: str = ""
    hints: Sequence[Hint] = ()
    first_error: str | None = None
    progress: str | None = None
    share: bool | None = None
    declared: str = field(default="", compare=False)
    """The `FILE:LINE` of a team's pipeline that added it; empty for a built-in step."""
    slot: str = field(default="", compare=False)
    """The name of its folder and its log, which no other step of the plan has."""
    fetches: str = ""
    effect: Effect = "computes"

    @property
    def out(self) -> Ref:
        """Its output folder, for later steps."""
        return Ref(Root("step", self.name))

    @property
    def kind(self) -> StepKind:
        return self.action.kind

    @property
    def reusable(self) -> bool:
        """Whether an earlier output may stand in for it. A verdict or a measurement may not."""
        return self.remember and self.kind != Gate.kind

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The step's fields that may hold a reference."""
        joined = [Ref(Root("step", name)) for name in (*self.python, *self.exports)]
        declared = (self.cwd, self.env, self.python_path, self.reads, self.mounts)
        return (self.action, joined, *declared, self.check, self.recheck)

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(each for each in stand_ins(self.arguments) if isinstance(each, Ref))

    @cached_property
    def secrets(self) -> tuple[Secret, ...]:
        return tuple(each for each in stand_ins(self.arguments) if isinstance(each, Secret))

    @cached_property
    def uses(self) -> tuple[str, ...]:
        """The steps whose results it reads."""
        names = [ref.root.name for ref in self.refs if ref.root.kind == "step"]
        return tuple(dict.fromkeys([*filter(None, [self.image]), *names]))

    @cached_property
    def states(self) -> tuple[Path, ...]:
        """The kept folders, such as a build tree, that it works in."""
        roots = {ref.root for ref in self.refs}
        return tuple(sorted(each.path for each in roots if each.kind == "state" and each.path))

    @cached_property
    def locked(self) -> tuple[Path, ...]:
        """The folders that it needs to itself: its kept ones, and a checkout that it writes to."""
        roots = (ref.root for ref in self.refs if ref.root.kind == "checkout" and ref.root.writable)
        return (*self.states, *{root.path for root in roots if root.path})

    @cached_property
    def inspects(self) -> tuple[str, ...]:
        """The steps whose files must be at hand to decide whether this one runs."""
        asked = stand_ins((self.recheck, self.env.get("PATH")))
        refs = [*(ref for ref in self.refs if ref.scope), *(r for r in asked if isinstance(r, Ref))]
        return (*self.exports, *(ref.root.name for ref in refs if ref.root.kind == "step"))

    @cached_property
    def follows(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.uses, *self.after]))


class StepOptions(TypedDict, total=False):
    """The keywords of `Plan.run`, `Plan.call` and the others."""

    cwd: Ref | Path
    """By default, `TMP`."""
    env: Mapping[str, Arg | Secret]
    pass_env: Sequence[str]
    """The user's variables that matter: a container gets them, and they join the key."""
    exports: Sequence[Step]
    """Steps made by `Plan.source`, whose exported variables this one gets."""
    python_path: Sequence[Ref | Path]
    """Folders that come first on PYTHONPATH."""
    reads: Sequence[Any]
    """References and values that affect the result, but stand in no argument."""
    mounts: Mapping[str, Ref | Path]
    """Where a container sees a reference, such as `{"/build": tree}`. The rest is automatic."""
    stdout: str
    """Also save standard output, as this file in `OUT`."""
    check: Call
    """A gate inside the step, so that a tool's false success is never remembered."""
    junit: str | Ref
    """The JUnit file that it writes, as a reference or a pattern in `OUT`. Its cases judge it."""
    publishes: bool
    """It signs, pushes or uploads. It is never skipped, and `bisect` and `reproduce` leave it out.
    By default, that is assumed of a step that holds a `Secret` and has `remember=False`."""
    recheck: Call
    """Asked before a skip, with `OUT` as the remembered output; returns why to run, or ""."""
    needs: Needs
    timeout_s: float
    after: Sequence[Step | None]
    """Steps that must pass first, though it reads nothing of theirs."""
    before: Sequence[Step]
    """Steps already in the plan that must wait for this one."""
    replace: bool
    """Take the place of the step of this name."""
    always: bool
    """Run even if an earlier step failed. An output that does not exist is an empty folder."""
    remember: bool
    """False for a measurement, which is never skipped."""
    shared: bool
    """Keep the output in the cache folder, for all work folders."""
    share: bool
    """Whether its result may go to and come from `cache.remote`. By default it may, unless the
    step uses what no key covers: a `Plan.folder`, a writable checkout, or exports."""
    background: bool
    """It mostly waits, as a download does, so it may run beside other steps."""
    fetches: str
    """What a function step downloads, if that is all it does. `--prefetch` then runs it, and
    `--offline` takes its output from the bundle."""
    exclusive: str
    """Run alone, and hold the machine-wide lock of this name."""
    announce: str
    """Said before the run starts, if this step will run: for what takes very long."""
    hints: Sequence[Hint]
    first_error: str
    """A regular expression for the line of the log that a failure shows first."""
    progress: str
    """A regular expression whose two groups are the work done and the total."""
