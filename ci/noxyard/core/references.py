"""References: stand-ins for paths and values that are known only when a step runs."""

from __future__ import annotations

import copyreg
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import msgspec

from noxyard.core import frozen
from noxyard.core.files import MIB, PACKAGE, file_name, read_text, shipped_folder, walk, write_json
from noxyard.core.network.git import NEVER_INPUTS, checkout_files, commit_date

if TYPE_CHECKING:
    from noxyard.core.actions.paths import InputFiles, StepPaths
    from noxyard.core.store.hashing import Snapshot


class Root(msgspec.Struct, frozen=True):
    """Where a reference starts. Each kind knows its own path, its digest and its mount."""

    name: str = ""
    path: Path | None = None
    writable: bool = False

    label: ClassVar[str]
    """The kind's name in keys and in a container's paths."""
    from_the_user: ClassVar[bool] = False
    """Whether the path is the user's, in which case its git repository may lie outside it."""
    mounted: ClassVar[bool] = True

    @property
    def step(self) -> str:
        """The name of the step that makes it; empty if none does."""
        return ""

    @property
    def input_path(self) -> Path | None:
        """Its path, if it is a file or folder that the step reads and the key covers whole."""
        return None

    @property
    def kept_folder(self) -> Path | None:
        """Its path, if it is a folder that keeps the work of earlier runs."""
        return None

    @property
    def locked_folder(self) -> Path | None:
        """Its path, if only one run at a time may work there."""
        return self.kept_folder

    @property
    def escapes_the_key(self) -> bool:
        """Whether a step may find or leave files here that no key accounts for."""
        return False

    def locate(self, paths: StepPaths) -> Path:
        """Return its path on this machine."""
        assert self.path
        return self.path

    def prepare(self, paths: StepPaths, inputs: InputFiles) -> None:
        """Make what has to be there when the step starts."""
        if self.writable and self.path:
            self.path.mkdir(parents=True, exist_ok=True)

    def key_place(self, project: Path, number: int) -> object:
        """Return what identifies it in a key. That stays the same if the project is moved."""
        return ""

    def snapshot(self, ref: Ref, paths: StepPaths, inputs: InputFiles) -> Snapshot | None:
        """Return the digest of what `ref` leads to. None means that its content is in no key."""
        return None

    def title(self, ref: Ref, paths: StepPaths) -> str:
        """Name what `ref` leads to, for the sentence "... changed"."""
        return paths.path(ref).name

    def hides(self, ref: Ref, inputs: InputFiles) -> bool:
        """Whether the digest of the whole root leaves out what `ref` names."""
        return False

    def mount_point(self, paths: StepPaths, number: int) -> str:
        """Return its path in a container, as the container's mount of that number."""
        return f"/noxyard/{self.label}/{file_name(self.name)}".rstrip("/")

    def files_that_may_be_links(self, folder: Path) -> Iterable[str]:
        """Return the files whose targets a container needs too, if they are links."""
        return ()


class OwnOutput(Root, frozen=True):
    label = "out"

    def locate(self, paths: StepPaths) -> Path:
        return paths.out

    def mount_point(self, paths: StepPaths, number: int) -> str:
        return f"/noxyard/steps/{paths.step.slot}"


class Scratch(Root, frozen=True):
    label = "tmp"

    def locate(self, paths: StepPaths) -> Path:
        return paths.tmp


class OwnLog(Root, frozen=True):
    label = "log"
    mounted = False

    def locate(self, paths: StepPaths) -> Path:
        return paths.log or Path("<log>")


class UvProgram(Root, frozen=True):
    label = "uv"

    def locate(self, paths: StepPaths) -> Path:
        return paths.uv_program


class StepOutput(Root, frozen=True):
    """The output folder of the step `name`."""

    label = "step"

    @property
    def step(self) -> str:
        return self.name

    def locate(self, paths: StepPaths) -> Path:
        return paths.outputs[self.name]

    def snapshot(self, ref: Ref, paths: StepPaths, inputs: InputFiles) -> Snapshot:
        return inputs.of_path(paths.path(ref))

    def mount_point(self, paths: StepPaths, number: int) -> str:
        return f"/noxyard/steps/{paths.plan[self.name].slot}"


class UserFolder(Root, frozen=True):
    """A path of the user's whose content is in no key."""

    label = "folder"
    from_the_user = True

    @property
    def escapes_the_key(self) -> bool:
        return True

    def key_place(self, project: Path, number: int) -> object:
        return _in_project(self.path, project) or str(self.path)

    def mount_point(self, paths: StepPaths, number: int) -> str:
        name = self.locate(paths).name.replace(":", "_")  # PYTHONPATH is split at colons.
        return f"/noxyard/in/{number}/{name}"


class InputPath(UserFolder, frozen=True):
    """A file or folder of the user's whose content is in the key."""

    label = "input"

    @property
    def input_path(self) -> Path | None:
        return self.path

    @property
    def escapes_the_key(self) -> bool:
        return False

    def key_place(self, project: Path, number: int) -> object:
        return _in_project(self.path, project) or [self.path and self.path.name, number]

    def snapshot(self, ref: Ref, paths: StepPaths, inputs: InputFiles) -> Snapshot:
        return inputs.of_path(paths.path(ref))

    def files_that_may_be_links(self, folder: Path) -> Iterable[str]:
        return walk(folder, NEVER_INPUTS)


class SourceTree(Root, frozen=True):
    """A checkout. It has no path in a dry run, if it has yet to be cloned."""

    excluded: tuple[str, ...] = ()
    """The paths or patterns that are no input."""

    label = "checkout"
    from_the_user = True

    @property
    def locked_folder(self) -> Path | None:
        return self.path if self.writable else None

    @property
    def escapes_the_key(self) -> bool:
        return self.writable

    def locate(self, paths: StepPaths) -> Path:
        return self.path or Path(f"<{self.name} checkout>")

    def snapshot(self, ref: Ref, paths: StepPaths, inputs: InputFiles) -> Snapshot:
        return inputs.of_path(paths.path(ref)) if ref.parts else inputs.of_checkout(self)

    def title(self, ref: Ref, paths: StepPaths) -> str:
        return paths.path(ref).name if ref.scope else "the checkout"

    def hides(self, ref: Ref, inputs: InputFiles) -> bool:
        name = "/".join(map(str, ref.parts))
        return bool(name) and not self.writable and inputs.is_ignored(self, name)

    def files_that_may_be_links(self, folder: Path) -> Iterable[str]:
        return checkout_files(folder, ())

    def excludes(self, name: str) -> bool:
        return any(
            fnmatchcase(name, each) or fnmatchcase(name, f"{each}/*") for each in self.excluded
        )


class FileListing(SourceTree, frozen=True):
    """A JSON file with the digest of each file of a checkout."""

    label = "listing"

    def locate(self, paths: StepPaths) -> Path:
        return paths.tmp / f"{self.name}-files.json"

    def prepare(self, paths: StepPaths, inputs: InputFiles) -> None:
        if self.path:
            names = inputs.in_checkout(self)
            write_json(self.locate(paths), inputs.hasher.listing(self.path, names.copy))


class GitHistory(Root, frozen=True):
    """The commits, branches and tags of a checkout."""

    label = "history"

    def locate(self, paths: StepPaths) -> Path:
        return self.path or Path(f"<{self.name} checkout>")

    def snapshot(self, ref: Ref, paths: StepPaths, inputs: InputFiles) -> Snapshot:
        return inputs.of_history(self.locate(paths))

    def title(self, ref: Ref, paths: StepPaths) -> str:
        return "git's history"


class KeptFolder(Root, frozen=True):
    """A folder such as a build tree, which steps change and later runs find again."""

    configuration: str = ""
    """A digest of the part of its configuration that joins keys."""

    label = "state"

    @property
    def kept_folder(self) -> Path | None:
        return self.path

    def key_place(self, project: Path, number: int) -> object:
        return self.configuration


class ToolCache(Root, frozen=True):
    """A folder that a tool looks after, and that all runs share."""

    label = "cache"


def _in_project(path: Path | None, project: Path) -> str:
    """Return the path from the project's folder. It is empty for one outside, or of noxyard's."""
    ours = (PACKAGE, shipped_folder("scripts"), shipped_folder("docker"))
    inside = path and path.is_relative_to(project) and not any(map(path.is_relative_to, ours))
    return path.relative_to(project).as_posix() if path and inside else ""


@frozen
class Match:
    """Stands for the single entry that matches a glob pattern."""

    pattern: str


@frozen
class Ref:
    """A file or folder. A step that names one depends on the content of its whole root."""

    root: Root
    parts: tuple[str | Match, ...] = ()
    scope: int = 0
    """How many of `parts` narrow that dependency to a path below the root. See `only`."""

    def __truediv__(self, path: str) -> Ref:
        return Ref(self.root, (*self.parts, *PurePosixPath(path).parts), self.scope)

    def one(self, pattern: str) -> Ref:
        """Refer to the single match in this folder. With none or several, the step fails."""
        return Ref(self.root, (*self.parts, Match(pattern)), self.scope)

    def only(self) -> Ref:
        """Return the same path, for which a change elsewhere under the root reruns nothing."""
        return Ref(self.root, self.parts, len(self.parts))

    def text(self) -> Content:
        """Use the file's text, stripped of surrounding spaces, as an argument."""
        return Content(self)

    def __str__(self) -> str:
        raise TypeError("A reference has no text until its step runs: use join() to add text.")


@frozen
class Checkout(Ref):
    """A source tree. Its content is the tracked and untracked files that git does not ignore."""

    root: SourceTree

    @property
    def commit_date(self) -> str | None:
        """The day of its commit in UTC, such as `2025-03-07`; None without git."""
        return commit_date(self.path) if self.path else None

    @property
    def path(self) -> Path | None:
        """Return its folder. With None, it does not exist yet, and a plan assumes its files."""
        return self.root.path

    def exists(self, name: str) -> bool:
        return self.path is not None and (self.path / name).exists()

    def read_text(self, name: str) -> str | None:
        return read_text(self.path / name, 16 * MIB) if self.path and self.exists(name) else None

    def writable(self, *made: str) -> Checkout:
        """Return the same tree for a tool that has to write there. It is locked for one run.

        `made` names the folders that the tool makes. They are not inputs, even outside git.
        """
        root = msgspec.structs.replace(self.root, writable=True)
        return dataclasses.replace(self, root=root).without(*made)

    def without(self, *paths: str) -> Checkout:
        """Return the same tree, in which these files, folders or patterns are not inputs."""
        excluded = (*self.root.excluded, *(each.strip("/") for each in paths))
        return dataclasses.replace(self, root=msgspec.structs.replace(self.root, excluded=excluded))

    def history(self) -> Ref:
        """Refer to git's history, for `reads=`. A new commit, branch or tag reruns the step."""
        return Ref(GitHistory(self.root.name, self.root.path))

    def listing(self) -> Ref:
        """Refer to a JSON file that maps each file's relative path to its SHA-256."""
        return Ref(FileListing(self.root.name, self.root.path, excluded=self.root.excluded))


@frozen
class Content:
    """A file's text as an argument, as `Ref.text` makes it."""

    file: Ref


@frozen
class Joined:
    """An argument in several parts, as `join` makes it."""

    parts: tuple[Arg, ...]


@frozen
class Unkeyed:
    """A value that cannot change the result, such as a number of jobs: it reruns nothing."""

    value: Any


@frozen
class Secret:
    """A variable's value, for a step's `env` or a function's argument; masked wherever shown.

    An optional one that is not set is left out of `env`, and is None as an argument.
    """

    variable: str
    optional: bool = False


@frozen
class ExitCode:
    """The type of `EXIT_CODE`."""


Arg: TypeAlias = str | int | float | Path | Ref | Content | Joined | Unkeyed
"""A `Path` is an input: a file or folder of the user's, which the step reads."""

OUT = Ref(OwnOutput(writable=True))
"""The step's own output folder. It starts empty, and is hashed when the step ends."""
TMP = Ref(Scratch(writable=True))
"""The step's scratch folder, and its default working folder."""
LOG = Ref(OwnLog())
"""The step's own log, for its `check`."""
UV = Ref(UvProgram())
"""The uv program. A step that names it gets the package indexes and uv's cache."""
EXIT_CODE = ExitCode()
"""The command's exit status. A `check` that takes it gets to judge a failed command too."""


def join(*parts: Arg) -> Joined:
    """Make one argument of several parts: `join("-DORT_HOME=", deps.out)`."""
    return Joined(parts)


def input_ref(path: Path) -> Ref:
    return Ref(InputPath(path=path.absolute()))


def output_of(step: str) -> Ref:
    return Ref(StepOutput(step))


def as_ref(value: Ref | Path) -> Ref:
    return input_ref(value) if isinstance(value, Path) else value


def script(name: str) -> Ref:
    """Refer to one of noxyard's step programs, such as `whisper/transcribe.py`, with its folder."""
    folder, _, rest = name.partition("/")
    return input_ref(shipped_folder("scripts") / folder) / rest


_LEAVES = (Ref, Content, Joined, Unkeyed, Secret, ExitCode)


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Apply `replace` to each path and stand-in in `value`, inside containers and dataclasses."""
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
    """Return every reference, secret and exit code inside `value`."""
    found: list[Ref | Secret | ExitCode] = []
    above: set[int] = set()  # The values that contain the current one, to stop at a cycle.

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


def refs_in(value: Any, *, keyed_only: bool = False) -> list[Ref]:
    """Return every reference inside `value`."""
    return [each for each in stand_ins(value, keyed_only=keyed_only) if isinstance(each, Ref)]


def steps_behind(refs: Iterable[Ref]) -> list[str]:
    """Return the names of the steps whose outputs these references lead into."""
    return [ref.root.step for ref in refs if ref.root.step]


def input_paths(refs: Iterable[Ref]) -> set[Path]:
    """Return the user's files and folders among these references."""
    return {path for ref in refs if (path := ref.root.input_path)}


PLAIN = (type(None), bool, int, float, str)


def is_named(value: Any) -> bool:
    """Return whether `value` is a function, class or module, which its name identifies."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | None)
    return isinstance(value, FunctionType | type | ModuleType)


def members(value: Any) -> list[Any]:
    """Return all that a function could find in `value`. Raise if Python cannot take it apart.

    The search for references and the cache key both use this, so they see the same values.
    """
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
