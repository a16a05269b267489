"""Steps, and the kinds of thing that one can do."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from numbers import Real
from pathlib import Path, PurePath
from types import FrameType
from typing import Any, ClassVar, Literal, TypedDict

from noxyard.core import frozen
from noxyard.core.facts import System
from noxyard.core.records import StepKind
from noxyard.core.references import (
    Arg,
    Joined,
    Ref,
    Secret,
    Unkeyed,
    output_of,
    refs_in,
    stand_ins,
    steps_behind,
)
from noxyard.core.text import plural, wrong_field
from noxyard.errors import NoxyardError
from noxyard.mistakes import check_fields, located_error, module_of

Effect = Literal["computes", "fetches", "measures", "publishes"]
"""What a step does. Skipping, sharing, `--offline` and replays all follow from it."""


@frozen
class Needs:
    """What a step needs. Preflight reports all that is missing before anything slow starts."""

    gpu: bool = False
    """It needs NVIDIA GPUs. A container gets them all, and their model and driver are keyed."""
    gpu_memory_gib: float = 0
    memory_gib: float = 0
    disk_gib: float = 0
    tools: tuple[str, ...] = ()
    """Programs on the PATH, when the step runs on the host."""
    devices: tuple[str, ...] = ()
    """Devices that a container gets, such as `/dev/kfd`."""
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
    """The system that the host must run. Elsewhere, a dry run shows this system's commands."""
    machine: str | None = None
    """The host's architecture: `x86_64` or `aarch64`."""
    processor: bool = False
    """It shows that something runs on this machine, so the processor's features join the key."""

    def __post_init__(self) -> None:
        for name in ("tools", "devices", "groups"):  # One name alone is not a list of its letters.
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))


@frozen
class Hint:
    """A remedy, shown when a failed step's log has a line that fits a regular expression."""

    pattern: str
    remedy: str


@frozen
class Call:
    """A module-level function and its frozen arguments. References arrive as host paths."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def ask(self, *arguments: Any) -> Any:
        """Call the function at once. An error in a team's function names its file and line."""
        try:
            return self.function(*arguments)
        except Exception as error:
            raise located_error(error, self.function) from None


def call(function: Callable[..., Any], *args: Any) -> Call:
    return Call(function, args)


class Action:
    """What a step is to do. Each subclass has a `StepAction` in `core/actions/` that does it."""

    kind: ClassVar[StepKind]
    """What plans and records call it. It is only shown, and decides nothing."""
    effect: ClassVar[Effect] = "computes"
    """The step's effect, unless its options give it another."""
    only_judges: ClassVar[bool] = False
    """Whether a verdict is all that it gives."""

    def mistakes(self) -> Iterator[tuple[str, str]]:
        """Yield each mistake in a team's arguments, with its remedy."""
        return iter(())

    def base_image(self) -> str:
        """Return the name of the image that it pulls or builds on, or "" if it has none."""
        return ""


@frozen
class Command(Action):
    kind: ClassVar[StepKind] = "command"
    argv: tuple[Arg, ...]

    def mistakes(self) -> Iterator[tuple[str, str]]:
        if not self.argv or self.argv[0] == "":
            remedy = "Give the program and its arguments after the step's name."
            yield "has an empty command", remedy
        if isinstance(self.argv[0], str) and self.argv[0].startswith("-"):
            yield f"has {self.argv[0]} as its program", "The step's name comes before the program."
        yield from _of_words(self.argv)


@frozen
class Function(Call, Action):
    """A function that takes a `Context` first. It fails by raising, or with a failed `Verdict`."""

    kind: ClassVar[StepKind] = "function"

    def mistakes(self) -> Iterator[tuple[str, str]]:
        return _of_call(self.function, self.args, with_context=True)


@frozen
class Fetch(Function):
    """A function that only downloads, so that a bundle can hold its output."""

    effect: ClassVar[Effect] = "fetches"
    what: Unkeyed = field(kw_only=True)
    """A description of the download. It is not keyed, since a URL's token may be renewed."""


@frozen
class Gate(Call, Action):
    """A function that returns a `Verdict`. Anything else is a failure."""

    kind: ClassVar[StepKind] = "gate"
    only_judges: ClassVar[bool] = True

    def mistakes(self) -> Iterator[tuple[str, str]]:
        return _of_call(self.function, self.args)


@frozen
class MakeImage(Action):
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

    def base_image(self) -> str:
        return self.name or self.build_args.get("BASE_IMAGE", "")


@frozen
class PushImage(Action):
    """Push the image that the step `built` made to `registry`."""

    kind: ClassVar[StepKind] = "command"
    built: Ref
    registry: str


@frozen
class Install(Action):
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

    def mistakes(self) -> Iterator[tuple[str, str]]:
        return _of_words((*self.packages, *self.no_deps, *self.overrides))


@frozen
class MakeArtifact(Action):
    kind: ClassVar[StepKind] = "artifact"
    name: str
    files: tuple[tuple[str, Ref], ...]
    """Pairs of a path in the artifact and its source. An empty path means the top folder."""
    about: Mapping[str, Any] = field(default_factory=dict)

    def mistakes(self) -> Iterator[tuple[str, str]]:
        for source in (each for _, each in self.files if not isinstance(each, Ref | Path)):
            yield from _of_steps([source])
            yield f"has {source!r:.80} as a file", "Give a Path, or a reference such as step.out."


@frozen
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
    effect: Effect = "computes"
    watch: bool | None = None
    finds: Call | None = None

    @property
    def out(self) -> Ref:
        """Its output folder, for later steps."""
        return output_of(self.name)

    @property
    def kind(self) -> StepKind:
        return self.action.kind

    @property
    def reusable(self) -> bool:
        """Whether an earlier output can be reused. That of a gate or a measurement cannot."""
        return self.remember and not self.action.only_judges

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The step's fields that may hold a reference."""
        joined = [output_of(name) for name in (*self.python, *self.exports)]
        declared = (self.cwd, self.env, self.python_path, self.reads, self.mounts)
        return (self.action, joined, *declared, self.check, self.recheck, self.finds)

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(refs_in(self.arguments))

    @cached_property
    def secrets(self) -> tuple[Secret, ...]:
        return tuple(each for each in stand_ins(self.arguments) if isinstance(each, Secret))

    @cached_property
    def uses(self) -> tuple[str, ...]:
        """The steps whose results it reads."""
        return tuple(dict.fromkeys([*filter(None, [self.image]), *steps_behind(self.refs)]))

    @cached_property
    def states(self) -> tuple[Path, ...]:
        """The kept folders, such as a build tree, that it works in."""
        return tuple(sorted({path for ref in self.refs if (path := ref.root.kept_folder)}))

    @cached_property
    def locked(self) -> tuple[Path, ...]:
        """The folders that it needs to itself: its kept ones, and a checkout that it writes to."""
        return tuple(sorted({path for ref in self.refs if (path := ref.root.locked_folder)}))

    @cached_property
    def inspects(self) -> tuple[str, ...]:
        """The steps whose files must be on this machine to decide whether this one runs."""
        asked = refs_in((self.recheck, self.env.get("PATH")))
        return (*self.exports, *steps_behind([*(ref for ref in self.refs if ref.scope), *asked]))

    @cached_property
    def follows(self) -> tuple[str, ...]:
        """The steps that must end before this one starts."""
        return tuple(dict.fromkeys([*self.uses, *self.after]))


class StepOptions(TypedDict, total=False):
    """The keywords of `Plan.run`, `Plan.call` and the others."""

    cwd: Ref | Path
    """The working folder, which is `TMP` by default."""
    env: Mapping[str, Arg | Secret]
    pass_env: Sequence[str]
    """More of the user's variables to give it, by name or as `MY_*`. They join the key."""
    exports: Sequence[Step]
    """Steps made by `Plan.source`, whose exported variables this one gets."""
    python_path: Sequence[Ref | Path]
    """Folders that come first on PYTHONPATH."""
    reads: Sequence[Any]
    """References and values that affect the result, though they are not arguments."""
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
    """It is called before a skip, with the cached output as `OUT`. It returns why to run."""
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
    """Set this to false for a measurement, so that it is never skipped."""
    shared: bool
    """Keep the output in the cache folder, for all work folders."""
    share: bool
    """Whether its result may go to and come from `cache.remote`. By default it may, unless the
    step uses what no key covers: a `Plan.folder`, a writable checkout, or exports. True also
    promises that no later step follows a path that is written in its output."""
    background: bool
    """It mostly waits, as a download does, so it may run beside other steps."""
    fetches: str
    """What a function step downloads, if that is all it does. `--prefetch` then runs it, and
    `--offline` takes its output from the bundle."""
    exclusive: str
    """Run alone, and hold the machine-wide lock of this name."""
    finds: Call
    """It is called after an attempt that was not traced, and returns the host's paths read."""
    watch: bool
    """For built-in steps: whether to find out what it reads. By default, only a team's step is."""
    announce: str
    """A warning for a very slow step. It is shown before the run starts, if the step will run."""
    hints: Sequence[Hint]
    first_error: str
    """A regular expression for the line of the log that a failure shows first."""
    progress: str
    """A regular expression whose two groups are the work done and the total."""


# A team's step is checked when it is added, while the line that adds it is still known.

LIST_OPTIONS = ("pass_env", "exports", "python_path", "reads", "after", "before", "hints")
"""The options that take several values. One value alone means a list of that one."""

_ARGUMENT = "text, a number, a path or a reference"
_TEXT = str | PurePath
_OPTIONS: dict[str, tuple[Any, str]] = {
    "cwd": (Arg | None, "a path or a reference"),
    "env": (object, "a dict of names and values"),
    "pass_env": (str, "a list of variables' names"),
    "python_path": (Arg, "a list of paths or references"),
    "mounts": (Ref | Path, "a dict of paths in the container and references"),
    "stdout": (_TEXT | None, "a file's name"),
    "check": (Call | None, "call(function, arguments...)"),
    "finds": (Call | None, "call(function, arguments...)"),
    "recheck": (Call | None, "call(function, arguments...)"),
    "needs": (Needs, "Needs(...)"),
    "timeout_s": (Real, "a number of seconds"),
    "exclusive": (_TEXT | None, "the name of a lock"),
    "announce": (_TEXT | None, "text"),
    "hints": (Hint, "a list of Hint(pattern, remedy)"),
    "first_error": (str | None, "a regular expression"),
    "progress": (str | None, "a regular expression"),
}
"""The class of each option's value, or of each value in a list or a dict, and its description."""


def as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return () if value is None else (value,)
    return tuple(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)


def steps_in(name: str, option: str, values: Iterable[Any]) -> tuple[str, ...]:
    """Return the names of the steps in an option. None, which is an unused image, is skipped."""
    steps = [each for each in values if each]
    for wrong in (each for each in steps if not isinstance(each, Step)):
        raise NoxyardError(
            f"Step {name} has {wrong!r:.80} for {option}.",
            'Give a step, as plan.run returns it, or plan["NAME"].',
        )
    return tuple(step.name for step in steps)


def check_step(step: Step) -> None:
    """Raise for the first mistake in a team's step."""
    for mistake, remedy in _mistakes(step):
        raise NoxyardError(f"Step {step.name} {mistake}.", remedy)
    check_fields((step.refs, step.secrets))


def _mistakes(step: Step) -> Iterator[tuple[str, str]]:
    for option, (kind, wanted) in _OPTIONS.items():
        value = getattr(step, option)
        if isinstance(value, Needs) and option == "needs" and (wrong := wrong_field(value)):
            yield f"has wrong needs: {wrong}", "Correct it."
        if not _is_of_class(option, value, kind):
            yield f"has {value!r:.80} for {option}", f"Give {wanted}."
    if not step.timeout_s > 0:
        yield f"has {step.timeout_s} for timeout_s", "Give more than 0 seconds."
    for name, value in step.env.items():
        if not isinstance(value, Secret) and not _is_argument(value):
            yield f"has {value!r:.80} for the variable {name}", f"Use {_ARGUMENT}."
    yield from _of_patterns(step)
    yield from step.action.mistakes()
    for call in filter(None, (step.check, step.recheck, step.finds)):
        # `finds` may yield its paths.
        yield from _of_call(call.function, call.args, may_yield=call is step.finds)


def _is_of_class(option: str, value: Any, kind: Any) -> bool:
    if option in ("env", "mounts"):
        return isinstance(value, Mapping) and all(
            isinstance(key, _TEXT) and isinstance(each, kind) for key, each in value.items()
        )
    values = value if option in LIST_OPTIONS else [value]
    return all(isinstance(e, kind) and not (kind is Hint and wrong_field(e)) for e in values)


def _is_argument(value: object) -> bool:
    if isinstance(value, Joined):
        return all(map(_is_argument, value.parts))
    return isinstance(value, Arg) and not isinstance(value, bool)


def _of_patterns(step: Step) -> Iterator[tuple[str, str]]:
    for pattern in filter(
        None, (*(h.pattern for h in step.hints), step.first_error, step.progress)
    ):
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            yield f"has {pattern!r}, which is no regular expression: {error}", "Correct it."
        if pattern is step.progress and groups != 2:
            yield (
                f"has {pattern!r} for progress",
                "Give it two groups: the work done and the total.",
            )


def _of_words(words: Sequence[object]) -> Iterator[tuple[str, str]]:
    yield from _of_steps(words)
    for word in (each for each in words if not _is_argument(each)):
        more = "; pass a list as *list" if isinstance(word, list | tuple) else ""
        more = "; a secret goes in env" if isinstance(word, Secret) else more
        yield f"has {word!r:.80} as an argument", f"Use {_ARGUMENT}{more}."


def _of_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    with_context: bool = False,
    may_yield: bool = False,
) -> Iterator[tuple[str, str]]:
    if not callable(function):
        yield f"has {function!r:.80} as its function", "Give the function, and then its arguments."
    given = plural(len(args), "argument")
    if with_context:
        reason = why_not_callable(function, len(args) + 1, f"the context and {given}")
        remedy = "plan.call passes the context first, and then the arguments after the function."
    else:
        reason = why_not_callable(function, len(args), given, may_yield)
        remedy = "A gate or a check gets no context, only the arguments after the function."
    if reason:
        yield f"cannot call {reason[0]}", reason[1] or remedy
    yield from _of_steps(args)


def _of_steps(args: Sequence[object]) -> Iterator[tuple[str, str]]:
    for step in (each for each in args if isinstance(each, Step)):
        yield f"has the step {step.name} as an argument", "For its files, give step.out."


def why_not_callable(
    function: Callable[..., Any], count: int, given: str, may_yield: bool = False
) -> tuple[str, str] | None:
    """Say why a call with `count` arguments would fail or do nothing. `given` describes them.

    Return the reason and a remedy, which is empty if the number of arguments is at fault.
    """
    import inspect

    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A function that is written in C may have none.
        return None
    title = f"{getattr(function, '__name__', 'its function')}({', '.join(signature.parameters)})"
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    if is_async or (inspect.isgeneratorfunction(function) and not may_yield):
        return f"{title}: its body would never run", "Write it without async and yield."
    try:
        bound = signature.bind_partial(*range(count)).arguments
    except TypeError:
        return f"{title}: it has too few parameters, since it gets {given}", ""
    for name, each in signature.parameters.items():
        optional = each.default is not each.empty or str(each).startswith("*")
        if name not in bound and not optional:
            if each.kind is each.KEYWORD_ONLY:
                return f"{title}: {name} is keyword-only", "Make it an ordinary parameter."
            return f"{title}: it has too many parameters, since it gets {given}", ""
    return None


def declaring_line() -> str:
    """Return the team's `FILE:LINE` that is adding a step, or "" inside a built-in pipeline."""
    frame: FrameType | None = sys._getframe()
    while frame and module_of(frame) != "noxyard.core.pipelines":
        if not module_of(frame).startswith("noxyard."):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
