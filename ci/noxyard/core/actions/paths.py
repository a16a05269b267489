"""Resolves a step's references to paths, digests its inputs, and holds earlier steps' results."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec

from noxyard.core import frozen
from noxyard.core.cancel import CancelToken
from noxyard.core.environ import asked_variable
from noxyard.core.files import Answer, read_text, walk
from noxyard.core.network.git import (
    NEVER_INPUTS,
    checkout_files,
    checkout_history,
    checkout_origin,
    state_files,
)
from noxyard.core.plan import Plan
from noxyard.core.records import RunRecord, SkipReason
from noxyard.core.references import (
    Content,
    ExitCode,
    Joined,
    Match,
    Ref,
    Secret,
    SourceTree,
    Unkeyed,
    as_ref,
    substitute,
)
from noxyard.core.steps import Install, Step
from noxyard.core.store import local
from noxyard.core.store.hashing import Hasher, Snapshot, digest_of, installed_software
from noxyard.core.store.local import CacheEntry, Key, StateLog, Store
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from noxyard.core.runners.images import LocalImage


@frozen
class StepPaths:
    """Resolves one step's references to paths and text."""

    plan: Plan
    step: Step
    out: Path
    outputs: Mapping[str, Path]
    image: LocalImage | None = None
    log: Path | None = None
    preview: bool = False
    """Whether a path that is not known yet gives a placeholder instead of an error."""

    @property
    def tmp(self) -> Path:
        return self.out.with_suffix(".tmp")

    @property
    def uv_cache(self) -> Ref:
        """The cache of the step's uv. Containers have one of their own."""
        return self.plan.cache("uv-containers" if self.step.image else "uv")

    @property
    def uv_program(self) -> Path:
        from noxyard.core.environments.venvs import uv_for_container, uv_on_host

        if self.step.image is None:
            return uv_on_host()
        machine = self.image.machine if self.image else self.plan.facts.machine
        return uv_for_container(self.plan.facts, machine, self.plan.inputs.cache_dir)

    def parts(self, ref: Ref) -> tuple[str, ...]:
        parts: tuple[str, ...] = ()
        for part in ref.parts:
            here = ref.root.locate(self).joinpath(*parts)
            parts += self._one(here, part.pattern) if isinstance(part, Match) else (part,)
        return parts

    def path(self, ref: Ref) -> Path:
        return ref.root.locate(self).joinpath(*self.parts(ref))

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
        """Return a function's arguments, with paths and text in place of references."""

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
                f"{len(found)} files in {folder} fit {pattern}: {names}.",
                "Use a pattern that fits exactly one file.",
            )
        there = ", ".join(sorted(each.name for each in folder.glob("*"))[:8]) or "nothing"
        raise NoxyardError(f"No file in {folder} fits {pattern}.", f"It holds {there}.")


def compiles_on_import(plan: Plan, step: Step) -> bool:
    """Whether the step makes an environment that saves its bytecode as modules are imported.

    That pays for the framework's thousands of files, of which a run imports a fraction. It cannot
    work in a container, whose mount is read-only, nor where PYTHONPATH leads to the packages.
    """
    has_framework = isinstance(step.action, Install) and bool(step.action.torch_backend)
    return has_framework and not (step.image or step.python or plan.inputs.python)


T = TypeVar("T")


class InputFiles:
    """Digests the files that steps read. Each result is cached until `forget` is called."""

    def __init__(self, plan: Plan, cancel: CancelToken, *, read_only: bool = False) -> None:
        self._plan, self._cancel = plan, cancel
        self._seen: dict[Any, Any] = {}
        self._patient_until = 0.0
        self.hasher = Hasher(
            plan.inputs.cache_dir / "hashes",
            read_only=read_only,
            check=self._check_cancelled,
            left_out={*self.own_folders, *NEVER_INPUTS},
        )

    @contextlib.contextmanager
    def despite_cancellation(self, seconds: float) -> Iterator[None]:
        """Go on digesting during the block, for at most this long, although the run is stopping."""
        self._patient_until = time.monotonic() + seconds
        try:
            yield
        finally:
            self._patient_until = 0.0

    def _check_cancelled(self) -> None:
        if time.monotonic() > self._patient_until:
            self._cancel.check()

    def forget(self) -> None:
        self._seen = {}

    @property
    def own_folders(self) -> tuple[str, ...]:
        """The paths of noxyard's own files, which are never inputs."""
        inputs = self._plan.inputs
        projects = [inputs.root, *(each.path for each in self._plan.checkouts if each.path)]
        return self._once(
            "own", lambda: local.own_paths(inputs.workdir, inputs.cache_dir, projects)
        )

    def snapshot(self, paths: StepPaths, ref: Ref) -> Snapshot:
        """Return the digest of a reference's content, even of one that no key covers."""
        return ref.root.snapshot(ref, paths, self) or self.of_path(paths.path(ref))

    def of_history(self, tree: Path) -> Snapshot:
        digest = self._once(("history", tree), lambda: digest_of(checkout_history(tree)))
        return Snapshot(digest, digest)

    def of_installed_software(self) -> str:
        return self._once("installed", installed_software)

    def of_checkout(self, root: SourceTree) -> Snapshot:
        tree = root.path or Path("<none>")
        scan = (tree, root.excluded)
        return self._once(scan, lambda: self.hasher.snapshot(tree, self.in_checkout(root).copy))

    def of_path(self, path: Path) -> Snapshot:
        def names() -> list[str]:
            return sorted(walk(path, {*self.own_folders, *NEVER_INPUTS}))

        return self._once(path, lambda: self.hasher.snapshot(path, names))

    def in_checkout(self, root: SourceTree) -> list[str]:
        """Return the sorted names of the checkout's files that are inputs."""

        def listed() -> list[str]:
            if root.path is None:
                return []
            folders = (str(root.path / each) for each in root.excluded)
            names = checkout_files(root.path, (*self.own_folders, *folders))
            return [name for name in names if not root.excludes(name)] if root.excluded else names

        return self._once(("names", root.path, root.excluded), listed)

    def is_ignored(self, root: SourceTree, name: str) -> bool:
        """Return whether a path in a checkout exists but is ignored by git."""
        if not root.path:
            return False
        names = self.in_checkout(root)
        below = names[bisect.bisect_left(names, f"{name}/") :][:1]
        listed = name in names[bisect.bisect_left(names, name) :][:1]
        listed = listed or any(each.startswith(f"{name}/") for each in below)
        return not listed and not root.excludes(name) and (root.path / name).exists()

    def output(self, step: Step, folder: Path) -> str:
        """Return the digest of a step's output. Links made in a container are not followed."""
        names = functools.partial(self._in_output, step, folder)
        return self.hasher.snapshot(folder, names, follow=step.image is None).digest

    def output_files(self, step: Step, folder: Path) -> dict[str, str]:
        """Return the digest of each file in a step's output. After `output`, none is read again."""
        names = functools.partial(self._in_output, step, folder)
        return self.hasher.listing(folder, names, follow=step.image is None)

    def _in_output(self, step: Step, folder: Path) -> list[str]:
        if compiles_on_import(self._plan, step):
            from noxyard.core.environments.venvs import keeps_bytecode

            # A stored one may have been compiled at installation. Its digest then covers that.
            if keeps_bytecode(folder):
                return sorted(walk(folder, ("__pycache__",)))
        return sorted(walk(folder))

    def _once(self, what: object, look: Callable[[], T]) -> T:
        seen = self._seen
        if what not in seen:
            seen[what] = look()
        return cast("T", seen[what])


class Origin:
    """Says which commit the plan's checkout is at, and whether it is dirty."""

    def __init__(self, plan: Plan, inputs: InputFiles, record: RunRecord) -> None:
        self._root = next((each.root for each in plan.checkouts if each.path), None)
        self._memo, self._inputs, self._record = plan.facts.memo, inputs, record
        self._first: dict[str, Any] | None = None

    def look(self, steps: Iterable[Step]) -> None:
        """Record the checkout's commit and status before any step runs.

        If a key needs a scan of the whole checkout anyway, and that scan shows no change, the last
        answer of `git status` is reused.
        """
        root, inputs = self._root, self._inputs
        read = any(ref.root == root and not ref.scope for step in steps for ref in step.refs)
        if isinstance(root, SourceTree) and (tree := root.path) and read and not root.excluded:
            with contextlib.suppress(NoxyardError):  # The step will report an unreadable file.
                scan = inputs.of_checkout(root)

                def ask() -> Answer[dict[str, Any]]:
                    found = self._ask()
                    lasts = scan.stable and found["commit"]
                    return found, state_files(tree, inputs.in_checkout(root)) if lasts else None

                variables = sorted(e for e in os.environ.items() if e[0].startswith("GIT_CONFIG"))
                given = [scan.signature, inputs.own_folders, variables]
                self._first = self._memo.answer(["origin", str(tree)], ask, given)
        self.first()

    def first(self) -> dict[str, Any]:
        if self._first is None:
            self._first = self._ask()
        return self._first

    def now(self) -> dict[str, Any]:
        """Return the first state, marked as dirty if a step has changed the checkout since."""
        first = self.first()
        ran = any(step.status == "ran" for step in self._record.steps)
        return {**first, "dirty": True} if ran and self._ask() != first else first

    def _ask(self) -> dict[str, Any]:
        tree = self._root and self._root.path
        return checkout_origin(tree, self._inputs.own_folders) if tree else {}


BY_HAND = "by-hand"
"""The name of the output folder in the commands that a dry run prints."""


class Result(msgspec.Struct, frozen=True):
    """A step's output, as later steps see it."""

    folder: Path
    identity: str
    entry: CacheEntry | None = None
    image: LocalImage | None = None
    current: bool = True
    """False for what a failed step left, and for a stale output that `--only` took."""

    @property
    def is_here(self) -> bool:
        """False while its output is only in the shared cache."""
        return self.entry is None or self.entry.fetched


class Decision(msgspec.Struct, frozen=True):
    """Whether a step runs, and why."""

    run: bool
    reason: str
    key: Key | None = None
    result: Result | None = None
    """The earlier result. It stays even if the step runs, to update a kept folder."""
    skip: SkipReason = "unchanged"
    fetch: bool = False
    """Whether a preview expects its output to be fetched from the shared cache."""
    despite_key: bool = False
    """Whether it runs for a reason that is not in its key, so that its result may differ."""


class Results(dict[str, Result]):
    """The results of a plan's steps so far, by name."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._users: dict[Path, list[Step]] = {}
        self._writers: dict[Path, list[Step]] = {}
        for step in plan.ordered():
            for root in {ref.root for ref in step.refs}:
                if root.escapes_the_key and root.writable and root.path:
                    self._writers.setdefault(root.path, []).append(step)
            for state in step.states:
                self._users.setdefault(state, []).append(step)

    def before_in_state(self, step: Step) -> list[Step]:
        """Return the earlier steps that use one of this step's kept folders."""
        earlier = (takewhile(lambda e: e.name != step.name, self._users[s]) for s in step.states)
        return list({each.name: each for steps in earlier for each in steps}.values())

    def made_from(self, step: Step) -> list[Step]:
        """Return the step, and every step that may have affected it, directly or not."""
        found, waiting = {step.name: step}, [step]
        while waiting:
            each = waiting.pop()
            paths = [ref.root.path for ref in each.refs if ref.root.path]
            folders = [at for at in self._writers if any(it.is_relative_to(at) for it in paths)]
            beside = [other for folder in folders for other in self._writers[folder]]
            for source in (
                *(self.plan[name] for name in each.uses),
                *self.before_in_state(each),
                *(other for other in beside if other.name in self),
            ):
                if source.name not in found:
                    found[source.name] = source
                    waiting.append(source)
        return list(found.values())

    def lineage(self, step: Step) -> str:
        """Return a digest of the step's work in its kept folders. Later steps' keys include it."""
        result = self.get(step.name)
        if result and result.current and result.entry:
            return result.entry.lineage
        # The step failed or was left out, so only the folders' own logs know their state.
        logged = [StateLog(state).lineage(step.name) for state in step.states]
        return (all(logged) and logged[0]) or f"unknown at {self.plan.facts.now}"

    def store(self, step: Step) -> Store:
        inputs = self.plan.inputs
        return Store(inputs.cache_dir if step.shared else inputs.workdir)

    def folder(self, step: Step, attempt: str = BY_HAND) -> Path:
        return self.store(step).slot(step.slot) / attempt

    def of_entry(self, step: Step, entry: CacheEntry, *, current: bool = True) -> Result:
        return Result(self.folder(step, entry.attempt), entry.identity, entry, current=current)

    def paths(self, step: Step, out: Path | None = None) -> StepPaths:
        """Return the step's paths. Every step that it uses must already have a result."""
        outputs = {name: self[name].folder for name in step.uses}
        image = self[step.image].image if step.image else None
        return StepPaths(self.plan, step, out or self.folder(step), outputs, image)
