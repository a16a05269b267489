"""References: stand-ins for paths and values that are known only when a step runs."""

from __future__ import annotations

import copyreg
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal, TypeAlias

from noxyard.core.files import shipped_folder

RootKind = Literal[
    "out",
    "tmp",
    "log",
    "uv",
    "step",
    "input",
    "checkout",
    "listing",
    "history",
    "state",
    "cache",
    "folder",
]


@dataclass(frozen=True)
class Root:
    """Where a reference starts. `Plan` makes these, and says what each kind is for."""

    kind: RootKind
    name: str = ""
    path: Path | None = None
    writable: bool = False
    excluded: tuple[str, ...] = ()
    """For a checkout, the paths or patterns that are no input."""
    configuration: str = ""
    """For a kept folder, the digest of its configuration that joins keys."""


@dataclass(frozen=True)
class Match:
    """The one entry that fits a glob pattern."""

    pattern: str


@dataclass(frozen=True)
class Ref:
    """A file or folder. A step that names one depends on the content of its whole root."""

    root: Root
    parts: tuple[str | Match, ...] = ()
    scope: int = 0
    """How many of `parts` narrow that dependency."""

    def __truediv__(self, path: str) -> Ref:
        return Ref(self.root, (*self.parts, *PurePosixPath(path).parts), self.scope)

    def one(self, pattern: str) -> Ref:
        """The one match in this folder. With none, or several, the step fails and says so."""
        return Ref(self.root, (*self.parts, Match(pattern)), self.scope)

    def only(self) -> Ref:
        """The same path, but a change elsewhere under the root does not rerun the step."""
        return Ref(self.root, self.parts, len(self.parts))

    def text(self) -> Content:
        """The file's text, without outer spaces, as an argument."""
        return Content(self)

    def __str__(self) -> str:
        raise TypeError("A reference has no text until its step runs: use join() to add text.")


@dataclass(frozen=True)
class Checkout(Ref):
    """A source tree. Its content is what git would see, less what git ignores."""

    commit_date: str | None = dataclasses.field(default=None, compare=False)
    """The day of its commit in UTC, such as `2025-03-07`; None without git."""

    @property
    def path(self) -> Path | None:
        """None when there is none yet, so that a plan has to assume what it holds."""
        return self.root.path

    def exists(self, name: str) -> bool:
        return self.path is not None and (self.path / name).exists()

    def read_text(self, name: str) -> str | None:
        from noxyard.core.files import MIB, read_text

        return read_text(self.path / name, 16 * MIB) if self.path and self.exists(name) else None

    def writable(self, *made: str) -> Checkout:
        """For a tool that insists on writing there. One run at a time gets it.

        The folders that the tool makes are no input, even with no git to ignore them.
        """
        root = dataclasses.replace(self.root, writable=True)
        return dataclasses.replace(self, root=root).without(*made)

    def without(self, *paths: str) -> Checkout:
        """The same tree, but a change to these files, folders or patterns reruns no step."""
        excluded = (*self.root.excluded, *(each.strip("/") for each in paths))
        return dataclasses.replace(self, root=dataclasses.replace(self.root, excluded=excluded))

    def history(self) -> Ref:
        """For `reads=`, when a step asks git: a new commit, branch or tag then reruns it."""
        return Ref(Root("history", self.root.name, self.root.path))

    def listing(self) -> Ref:
        """A JSON file that maps each file's relative path to its SHA-256."""
        return Ref(dataclasses.replace(self.root, kind="listing", writable=False))


@dataclass(frozen=True)
class Content:
    file: Ref


@dataclass(frozen=True)
class Joined:
    parts: tuple[Arg, ...]


@dataclass(frozen=True)
class Unkeyed:
    """A value that cannot change the result, such as a number of jobs: it reruns nothing."""

    value: Any


@dataclass(frozen=True)
class Secret:
    """A variable's value, for a step's `env` or a function's argument; masked wherever shown.

    An optional one that is not set is left out of `env`, and is None as an argument.
    """

    variable: str
    optional: bool = False


@dataclass(frozen=True)
class ExitCode:
    pass


Arg: TypeAlias = str | int | float | Path | Ref | Content | Joined | Unkeyed
"""A `Path` is an input: a file or folder of the user's, which the step reads."""

OUT = Ref(Root("out"))
"""The step's own output folder. It starts empty, and is hashed when the step ends."""
TMP = Ref(Root("tmp"))
"""The step's scratch folder, and its default working folder."""
LOG = Ref(Root("log"))
"""The step's own log, for its `check`."""
UV = Ref(Root("uv"))
"""The uv program. A step that names it gets the package indexes and uv's cache."""
EXIT_CODE = ExitCode()
"""The command's exit status. A `check` that takes it gets to judge a failed command too."""


def join(*parts: Arg) -> Joined:
    """One argument from several parts: `join("-DORT_HOME=", deps.out)`."""
    return Joined(parts)


def input_ref(path: Path) -> Ref:
    return Ref(Root("input", path=path.absolute()))


def as_ref(value: Ref | Path) -> Ref:
    return input_ref(value) if isinstance(value, Path) else value


def script(name: str) -> Ref:
    """One of noxyard's step programs, such as `whisper/transcribe.py`, with its folder."""
    folder, _, rest = name.partition("/")
    return input_ref(shipped_folder("scripts") / folder) / rest


_LEAVES = (Ref, Content, Joined, Unkeyed, Secret, ExitCode)


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with `replace` applied to each path and stand-in, in containers and dataclasses."""
    if isinstance(value, Path):
        return replace(input_ref(value))
    if isinstance(value, _LEAVES):
        return replace(value)
    if isinstance(value, Mapping):
        pairs = substitute(list(value.items()), replace)
        return dict(pairs)
    if isinstance(value, tuple | list | set | frozenset):
        items = [substitute(each, replace) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        before = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        after = substitute(before, replace)
        return value if after == before else dataclasses.replace(value, **after)
    return value


def stand_ins(value: Any, *, keyed_only: bool = False) -> list[Ref | Secret | ExitCode]:
    """Every reference and secret inside `value`."""
    found: list[Ref | Secret | ExitCode] = []

    above: set[int] = set()

    def visit(each: Any) -> None:
        if isinstance(each, Path):
            found.append(input_ref(each))
        elif isinstance(each, Ref | Secret | ExitCode):
            found.append(each)
        elif type(each) not in PLAIN and not (keyed_only and isinstance(each, Unkeyed)):
            try:
                inside = members(each) if id(each) not in above else []
            except Exception:  # The key refuses such a value, and says why.
                return
            above.add(id(each))
            for item in inside:
                visit(item)
            above.discard(id(each))

    visit(value)
    return found


# What a step's argument is made of, so that a search and a key see the same in it.

PLAIN = (type(None), bool, int, float, str)


def is_named(value: Any) -> bool:
    """Whether it is a function, class or module, which its name stands for."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | None)
    return isinstance(value, FunctionType | type | ModuleType)


def members(value: Any) -> list[Any]:
    """All that a function could find in `value`. Raises if Python cannot take it apart."""
    kind = type(value)
    if isinstance(value, FunctionType):
        # A decorator may give a closure the name of a function at its module's top level.
        at_top = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
        return [] if at_top else [cell.cell_contents for cell in value.__closure__ or ()]
    if kind in PLAIN or is_named(value):
        return []
    if kind is bytes:
        return [value.hex()]
    if kind in (tuple, list):
        return list(value)
    if kind in (set, frozenset):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name) for each in dataclasses.fields(value)]
    if kind is dict or (isinstance(value, Mapping) and not isinstance(value, dict)):
        return list(value.items())
    # For any other object, what pickle would save is its whole state.
    reducer = copyreg.dispatch_table.get(kind)
    state = reducer(value) if reducer else value.__reduce_ex__(2)
    parts = [state] if isinstance(state, str) else state
    return [list(each) if isinstance(each, Iterator) else each for each in parts]
