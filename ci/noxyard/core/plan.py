"""The plan that a pipeline fills in: a graph of steps, and what it is made from."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from noxyard.catalog import nox_call
from noxyard.core import frozen
from noxyard.core.config import Config
from noxyard.core.facts import Facts, Machine
from noxyard.core.files import file_name, shipped_folder
from noxyard.core.gpus import GpuCode
from noxyard.core.network.access import file_url_path
from noxyard.core.references import (
    EXIT_CODE,
    OUT,
    Arg,
    Checkout,
    KeptFolder,
    Ref,
    SourceTree,
    ToolCache,
    Unkeyed,
    UserFolder,
    as_ref,
    input_ref,
    script,
)
from noxyard.core.request import Versions
from noxyard.core.settings import Image, Images, Location, Packages, Settings, Sources
from noxyard.core.steps import (
    LIST_OPTIONS,
    Action,
    Command,
    Effect,
    Fetch,
    Function,
    Gate,
    Install,
    MakeArtifact,
    MakeImage,
    Needs,
    PushImage,
    Step,
    StepOptions,
    as_tuple,
    call,
    check_step,
    declaring_line,
    steps_in,
)
from noxyard.core.verdict import Verdict, judge_junit
from noxyard.errors import NoxyardError, did_you_mean

if TYPE_CHECKING:
    from typing_extensions import Unpack


RunnerName = Literal["docker", "host"]


@frozen
class CheckoutKind:
    """Describes how to recognise a project's source tree."""

    name: str
    """Its key in `[sources]`."""
    title: str
    markers: tuple[str, ...]
    """Files that every such tree has."""
    submodules: bool = False
    folder: str = ""
    """The name that a clone's folder must have, if the project insists on one."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "markers", as_tuple(self.markers))

    def lacks(self, folder: Path) -> str | None:
        """Return the first marker that `folder` does not have."""
        return next((each for each in self.markers if not (folder / each).exists()), None)


@frozen
class FoundCheckout:
    path: Path | None
    """It is None in a dry run, if the checkout is a git URL that has not been cloned yet."""


@frozen
class Inputs:
    """What a plan is made from: settings, facts, folders and checkouts."""

    config: Config
    facts: Facts
    root: Path
    """The noxfile's folder."""
    invoked_from: Path
    workdir: Path
    cache_dir: Path
    typed_wheel: str | None
    find_checkout: Callable[[CheckoutKind], FoundCheckout | None]
    typed_source: Path | None = None
    """The folder that `--source` names."""
    python: Machine | None = None
    """The interpreter that `--python` names. The host's environments use its packages."""
    replay: str = ""
    """The session that is running this one again, such as `bisect`. Nothing is then published."""
    versions: tuple[Versions, ...] = ()
    """The package versions of the run that is being repeated."""
    offline: bool = False
    bundle: Path | None = None
    """The folder that `--offline` takes from, or that `--prefetch` fills."""
    find_revision: Callable[[Path, str, str, bool], tuple[FoundCheckout, str]] | None = None
    """Checks out a revision in the named worktree, and returns that worktree and the commit."""
    prefetch_command: Callable[[str, str | None], str] = lambda _session, _profile: "--prefetch"
    """Returns the command that fills a bundle for a session and a profile."""
    options_read: set[str] = dataclasses.field(default_factory=set, compare=False)
    """The options that the pipeline has asked for. The user is warned of any other."""

    @property
    def wheel(self) -> str | None:
        """Return `--wheel` as it was typed in `invoked_from`, and note that it was read."""
        self.options_read.add("wheel")
        return self.typed_wheel


S = TypeVar("S", bound=Settings)


class Plan:
    """A graph of steps. Making one runs none of them."""

    def __init__(
        self,
        session: str,
        profile: str | None,
        runner: RunnerName,
        variant: str | None,
        inputs: Inputs,
    ) -> None:
        self.session = session
        self.steps: dict[str, Step] = {}
        self.notes: list[str] = []
        self.unpublished: list[str] = []
        """The steps that a replay has left out."""
        self._guards: list[str] = []
        self._prefix = ""
        self._slots: dict[str, str] = {}
        self.profile = profile
        self.runner = runner
        self.variant = variant
        self.inputs = inputs
        self.facts = inputs.facts
        self.facts.memo.folder = inputs.cache_dir / "hashes"
        self.problems: list[NoxyardError] = []
        self.checkouts: list[Checkout] = []
        self._source = inputs.typed_source
        """The path of the checkout that was last asked for."""
        self.needs_submodules = False
        self.gpu_code: list[GpuCode] = []
        """The CUDA code that it builds or runs, which preflight compares with the GPU."""
        self.tables: dict[str, Settings] = {}
        """The defaults of each settings table that it has read, by name."""
        self.cache_folders: set[Path] = set()
        self.use_shared_cache = True
        """If this is false, the plan neither reads from `cache.remote` nor writes to it."""
        self.private_inputs: dict[Path, str] = {}
        """Paths whose derived results must stay out of `cache.remote`, each with the reason."""

    # Settings, checkouts and notes.

    def settings(self, table: type[S] | S) -> S:
        """Return a table with the user's settings applied to its defaults, or to an instance."""
        defaults = table() if isinstance(table, type) else table
        self.tables.setdefault(defaults._table, defaults)
        return self.inputs.config.apply(defaults)

    @property
    def fixed_python(self) -> str | None:
        """Return the version of `--python`, such as `3.12`, which all host environments use."""
        return self.inputs.python.minor if self.inputs.python else None

    def note(self, text: str) -> None:
        """Tell the reader of the summary what was tested, or what was not."""
        if str(text) not in self.notes:
            self.notes.append(str(text))

    def lack(self, message: str, remedy: str) -> None:
        """Record something that is missing, so that preflight fails. A dry run still works."""
        if all(each.message != message for each in self.problems):
            self.problems.append(NoxyardError(message, remedy))

    def has_checkout(self, kind: CheckoutKind) -> bool:
        return self.inputs.find_checkout(kind) is not None

    def checkout(self, kind: CheckoutKind) -> Checkout:
        """Return the user's source tree, read-only. If there is none, preflight fails."""
        found = self.inputs.find_checkout(kind)
        if found is None:
            self.lack(
                f"There is no {kind.title} checkout.",
                f"Pass --source DIR, or set sources.{kind.name} in noxyard.toml.",
            )
        found = found or FoundCheckout(None)
        self._source = found.path
        self.needs_submodules |= kind.submodules
        checkout = Checkout(SourceTree(kind.name, found.path))
        checkout = checkout.without(*self.settings(Sources).of(kind.name).exclude)
        if checkout not in self.checkouts:
            self.checkouts.append(checkout)
        return checkout

    @contextmanager
    def at_revision(self, kind: CheckoutKind, revision: str) -> Iterator[str]:
        """Make `checkout` return a worktree of that revision in this block. Yield the commit.

        Each `group` has a worktree of its own, so one plan can build two revisions.
        """
        outer, own = self.inputs, self.inputs.find_checkout(kind)
        if not (own and own.path and outer.find_revision):
            raise NoxyardError(
                f"git:{revision} needs a clone of {kind.title}.", "Pass --source DIR."
            )
        found, commit = outer.find_revision(own.path, revision, self._prefix, kind.submodules)
        self.inputs = dataclasses.replace(
            outer, find_checkout=lambda each: found if each == kind else outer.find_checkout(each)
        )
        try:
            yield commit
        finally:
            self.inputs = outer

    # Folders that outlive a step.

    def state(self, name: str, *configuration: object) -> Ref:
        """Return a folder, such as a build tree, that is kept for each configuration.

        It is locked, and its content is not hashed. Instead, each step's key includes the keys of
        the earlier steps that used it. The runner, the latest checkout's path and any `Unkeyed`
        part of the configuration help to choose the folder, but stay out of those keys.
        """
        keyed = tuple(each for each in configuration if not isinstance(each, Unkeyed))
        source, root = self._source, self.inputs.root
        if source and source.is_relative_to(root):  # A moved project leaves no folder behind.
            source = source.relative_to(root)
        chosen = (configuration, self.runner, str(source))
        whole, part = (hashlib.sha256(repr(each).encode()).hexdigest() for each in (chosen, keyed))
        folder = self.inputs.workdir / "state" / f"{checked_name(name)}-{whole[:10]}"
        return Ref(KeptFolder(name, folder, True, configuration=part))

    def cache(self, name: str) -> Ref:
        """Return a folder that all runs share, for a tool that manages it, such as ccache."""
        folder = self.inputs.cache_dir / "folders" / checked_name(name)
        self.cache_folders.add(folder)
        return Ref(ToolCache(name, folder, True))

    def folder(self, path: Path, *, writable: bool = False) -> Ref:
        """Refer to a user's path without hashing it. A writable one is made if it is missing."""
        return Ref(UserFolder(path.name, path.absolute(), writable))

    # Steps.

    def run(
        self, name: str, *argv: Arg, image: Step | None = None, **options: Unpack[StepOptions]
    ) -> Step:
        """Run a program, with no shell: in a container of `image`, or else on the host."""
        return self.add(name, Command(argv), options, image)

    def source(
        self, name: str, *argv: Arg, image: Step | None = None, **options: Unpack[StepOptions]
    ) -> Step:
        """Source a bash script. A step with `exports=[this]` gets the variables that it exports."""
        options.setdefault("share", False)  # What it exports names this machine's folders.
        return self.run(name, "bash", script("source.sh"), OUT, *argv, image=image, **options)

    def call(
        self,
        name: str,
        function: Callable[..., Verdict | None],
        *args: Any,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Run `function(context, *args)` on the host."""
        if what := options.pop("fetches", ""):
            return self.add(name, Fetch(function, args, what=Unkeyed(what)), options)
        return self.add(name, Function(function, args), options)

    def gate(
        self,
        name: str,
        function: Callable[..., Verdict],
        *args: Any,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Pass or fail by the verdict of `function(*args)`."""
        return self.add(name, Gate(function, args), options)

    def image(
        self,
        name: str,
        settings: Image,
        *,
        required: bool = False,
        dockerfile: Ref | None = None,
        context: Ref | None = None,
        files: Mapping[str, Ref | Path] | None = None,
        tag: str = "",
        no_cache: bool = False,
        keep: int | None = None,
    ) -> Step | None:
        """Add a step that provides an image. With the host runner, return None unless `required`.

        The image is built only if it is missing. Its tag is `tag`, or else `noxyard/NAME:CONTENT`.
        With `tag`, `keep` is how many of the images that noxyard built under that name are kept.
        `dockerfile` and `context` replace those of the settings, and `files` are added to the
        context. The step's output has `image.json`, with the image's `id` and `tag`.
        """
        if self.runner == "host" and not required:
            return None
        if settings.name:
            return self.add(name, MakeImage(settings.name, platform=settings.platform), {})
        if dockerfile is None:
            if settings.dockerfile is None:
                raise NoxyardError(f"Step {name} has no image.", "Set its name or its dockerfile.")
            dockerfile = input_ref(settings.dockerfile)
            # noxyard's Dockerfiles need no context, so a change to one rebuilds no other.
            if settings.dockerfile.parent != shipped_folder("docker"):
                context = context or input_ref(settings.context or settings.dockerfile.parent)
        action = MakeImage(
            dockerfile=dockerfile.only(),
            context=context.only() if context else None,
            files={path: as_ref(each).only() for path, each in (files or {}).items()},
            build_args={
                **({"BASE_IMAGE": settings.base} if settings.base else {}),
                **settings.build_args,
            },
            platform=settings.platform,
            tag=tag,
            no_cache=no_cache,
            keep=keep,
        )
        built = self.add(name, action, StepOptions(timeout_s=2 * 3600))
        sharing = self.inputs.config.apply(Images())
        if sharing.push and sharing.registry and not tag:
            push = PushImage(built.out, sharing.registry)
            self.add(f"{name}:push", push, StepOptions(publishes=True, timeout_s=2 * 3600))
        return built

    def environment(
        self,
        name: str,
        python: str,
        packages: Sequence[Arg] = (),
        *,
        requirements: Sequence[Ref | Path] = (),
        overrides: Sequence[str] = (),
        no_deps: Sequence[Arg] = (),
        torch_backend: str = "",
        extra_indexes: Sequence[str] = (),
        exclude_newer: str = "",
        image: Step | None = None,
        needs: Needs | None = None,
    ) -> Environment:
        """Add a cached Python environment, which uv makes on the host or in `image`.

        `python` is a version such as `3.11`, or a path; on the host, `--python` replaces it.
        `overrides` win over what the packages and `requirements` files ask for. `no_deps` are
        installed without their dependencies. `torch_backend`, such as `cpu` or `cu118`, takes
        torch from PyTorch's index of that build, unless the user's find-links have it.
        `exclude_newer` is a date after which uploads are ignored, except for torch, the packages
        that are pinned here, and what those require. Equal environments of one name are shared.
        """
        narrowed = tuple(as_ref(each).only() for each in as_tuple(requirements))
        if not isinstance(python, str | Path):
            raise NoxyardError(f"Step {name} has {python!r} as its Python.", 'Write it as "3.10".')
        interpreter = None
        if (own := self.inputs.python) and not image:
            python, interpreter = own.minor, Unkeyed(own.executable or "python3")
        elif Path(python).is_absolute() and not image:
            python, interpreter = Path(python).name, Unkeyed(python)
        action = Install(
            python,
            as_tuple(packages),
            narrowed,
            as_tuple(overrides),
            as_tuple(no_deps),
            torch_backend,
            as_tuple(extra_indexes),
            exclude_newer and (self.settings(Packages).exclude_newer or exclude_newer),
            interpreter,
        )
        online = dataclasses.replace(needs or Needs(), online=True)
        step = self.add(
            name, action, StepOptions(shared=True, background=True, needs=online), image
        )
        return Environment(self, image, (step,))

    def download(self, name: str, url: str, *, file: str = "", sha256: str | None = None) -> Ref:
        """Fetch and verify a file from a URL or an absolute path. `file` gives it another name."""
        from urllib.parse import unquote

        from noxyard.core.network import access, download, lockfile
        from noxyard.core.network.download import Downloads

        local = file_url_path(url) or Location(url).path
        file = file or (local or Path(unquote(access.split_url(url).path))).name or name
        lock = Unkeyed(self.inputs.root / lockfile.NAME)
        options = StepOptions(shared=True, background=True, timeout_s=6 * 3600)
        if not sha256 and not local:
            options["recheck"] = call(download.lock_changed, OUT / download.LOCKED_FILE, url, lock)
        if not local:  # The key leaves out the URL's token, which may be renewed.
            options["reads"] = [access.entry_name(url)]
            options["fetches"] = access.shown(url)
        transport = Unkeyed(self.settings(Downloads))
        arguments = (local or Unkeyed(url), file, sha256 or None, lock, transport)
        return self.call(name, download.download, *arguments, **options).out / file

    def artifact(
        self,
        name: str,
        *sources: Ref,
        files: Mapping[str, Ref] | None = None,
        about: Mapping[str, Any] | None = None,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Put files, and folders' contents, in `artifacts/NAME`, in the step `artifact:NAME`.

        `files` gives others a path there. `about` goes into the manifest. Name the gates that
        must pass first in `after`; with `always`, it takes whatever a failed run left.
        """
        placed = (*(("", each) for each in sources), *(files or {}).items())
        return self.add(
            f"artifact:{name}", MakeArtifact(checked_name(name), placed, about or {}), options
        )

    def earlier_artifacts(self, run_id: str) -> dict[str, Path]:
        """Return the folders of an earlier run's artifacts that still exist, by name."""
        from noxyard.core.records import RunRecord

        runs = self.inputs.workdir / "runs"
        known = [each.name for each in runs.glob("*")]
        if run_id not in known:
            nearest = did_you_mean(run_id, known)
            raise NoxyardError(f"There is no run {run_id}.", nearest or f"See {nox_call('runs')}.")
        artifacts = RunRecord.read(runs / run_id / "run.json").artifacts
        return {name: Path(path) for name, path in artifacts.items() if Path(path).is_dir()}

    # The steps' names and order.

    @contextmanager
    def group(self, name: str) -> Iterator[None]:
        """Name the steps that are added in this block `NAME:STEP`."""
        outer = self._prefix
        self._prefix = f"{outer}{name}:"
        try:
            yield
        finally:
            self._prefix = outer

    def guard(self, step: Step) -> None:
        """Make the steps added from here on wait for this one. Background steps do not."""
        self._guards.append(step.name)

    def __getitem__(self, name: str) -> Step:
        if name not in self.steps:
            remedy = did_you_mean(name, self.steps) or f"Its steps: {', '.join(self.steps)}."
            raise NoxyardError(f"The plan of {self.session} has no step {name}.", remedy)
        return self.steps[name]

    def drop(self, name: str) -> None:
        """Remove a step whose output no other step reads."""
        dropped = self[name]
        if readers := [step.name for step in self.steps.values() if name in step.uses]:
            raise NoxyardError(
                f"Step {name} cannot be dropped: {', '.join(readers)} read its output.",
                "Drop or replace those first.",
            )
        del self.steps[name]
        self.note(f"The step {name} was dropped from this plan.")
        for step in list(self.steps.values()):
            if name in step.after:
                after = (*(each for each in step.after if each != name), *dropped.follows)
                self.steps[step.name] = dataclasses.replace(step, after=after)

    def leave_out_publishing(self, tool: str) -> None:
        """Remove the steps that publish and those that follow them, for a replay by `tool`."""
        for step in self.ordered():
            if step.effect == "publishes" or any(name in self.unpublished for name in step.follows):
                self.unpublished.append(step.name)
                del self.steps[step.name]
        if self.unpublished:
            self.note(f"{tool} never publishes, so it left out {', '.join(self.unpublished)}.")

    def add(
        self,
        name: str,
        action: Action,
        options: StepOptions,
        image: Step | None = None,
        python: Sequence[Step] = (),
    ) -> Step:
        """Add a step of any kind. Adding an equal step again returns the one that is there."""
        name = checked_name(self._prefix + name)
        if unknown := sorted(options.keys() - StepOptions.__optional_keys__):
            nearest = did_you_mean(unknown[0], StepOptions.__optional_keys__)
            raise NoxyardError(f"Step {name} has an unknown option, {unknown[0]}.", nearest)
        fields = cast("dict[str, Any]", dict(options))
        fields |= {each: as_tuple(fields[each]) for each in LIST_OPTIONS if each in fields}
        for each in ("after", "exports", "before"):
            fields[each] = steps_in(name, each, fields.get(each, ()))
        before, replace = fields.pop("before"), fields.pop("replace", False)
        if fields.pop("fetches", ""):  # `Plan.call` removes this option before it gets here.
            raise NoxyardError(
                f"Step {name} has fetches, which only a function step can have.",
                "Download with plan.call or plan.download, or use needs=Needs(online=True).",
            )
        if junit := fields.pop("junit", None):
            fields["check"] = _junit_check(name, junit, fields.get("check"))
        if not fields.get("background"):
            # A step that is added again, or replaced, keeps its place before or after a guard.
            ahead = self.steps[name].after if name in self.steps else self.steps
            fields["after"] += tuple(each for each in self._guards if each in ahead)
        layers = tuple(step.name for step in python)
        slot = file_name(name)
        if self._slots.setdefault(slot.lower(), name) != name:  # `a:b` and `A_b` would collide.
            slot += f"-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        in_image = next(iter(steps_in(name, "image", [image])), None)
        declared = declaring_line()
        publishes = fields.pop("publishes", None)
        step = Step(
            name, action, image=in_image, python=layers, **fields, declared=declared, slot=slot
        )
        if declared:
            check_step(step)
        if (effect := _effect(step, publishes)) != step.effect:
            remember = step.remember and effect != "publishes"
            step = dataclasses.replace(step, effect=effect, remember=remember)
        if replace:
            self.note(f"The step {self[name].name} was replaced in this plan.")
        elif self.steps.get(name, step) != step:
            raise NoxyardError(f"Two steps are named {name}.", "Rename one, or pass replace=True.")
        self.steps[name] = step
        for later in (self[each] for each in before):
            self.steps[later.name] = dataclasses.replace(later, after=(*later.after, name))
        return step

    def ordered(self) -> list[Step]:
        """Return the steps in the order that they were added, but each after its dependencies."""
        done: dict[str, Step] = {}

        def visit(step: Step, waiting: tuple[str, ...]) -> None:
            if step.name in waiting:
                circle = " -> ".join((*waiting, step.name))
                lines = [self[name].declared for name in waiting[waiting.index(step.name) :]]
                where = next((f"{line}: " for line in reversed(lines) if line), "")
                raise NoxyardError(
                    f"{where}Steps wait for each other: {circle}.", "Remove one link."
                )
            if step.name not in done:
                for name in step.follows:
                    visit(self[name], (*waiting, step.name))
                done[step.name] = step

        for step in self.steps.values():
            visit(step, ())
        return list(done.values())


@frozen
class Environment:
    """A virtual environment and the layers over it. All are cached, and read-only once made.

    Each step's output has `packages.txt`, which lists what it installed.
    """

    plan: Plan
    image: Step | None
    steps: tuple[Step, ...]

    def run(self, name: str, *args: Arg, **options: Unpack[StepOptions]) -> Step:
        """Run `python ARGS`."""
        return self.command(name, "python", *args, **options)

    def command(self, name: str, *argv: Arg, **options: Unpack[StepOptions]) -> Step:
        """Run any program, with the environment activated."""
        return self.plan.add(name, Command(argv), options, self.image, self.steps)

    def layer(self, name: str, *packages: Arg) -> Environment:
        """Return this environment with `packages` added on top, without their dependencies."""
        options = StepOptions(shared=True, needs=Needs(online=True))
        step = self.plan.add(name, Install(no_deps=packages), options, self.image, self.steps[:1])
        return Environment(self.plan, self.image, (*self.steps, step))


def _effect(step: Step, publishes: bool | None) -> Effect:
    """Return the one effect that a step's options give it."""
    fetches = step.action.effect == "fetches"
    if publishes and fetches:
        raise NoxyardError(f"Step {step.name} both fetches and publishes.", "Make it two steps.")
    if publishes:
        return "publishes"
    if fetches:
        return "fetches"
    if step.remember:
        return "computes"
    # A step with a secret is probably an upload, and a replay could not undo one.
    return "publishes" if publishes is None and step.secrets else "measures"


def _junit_check(name: str, file: str | Ref, other: object) -> Any:
    if other:
        raise NoxyardError(f"Step {name} has both junit and check.", "Make the check a gate.")
    place, pattern = (file, "") if isinstance(file, Ref) else (OUT, str(file))
    return call(judge_junit, place, pattern, EXIT_CODE)


def checked_name(name: str) -> str:
    """Return `name`, or raise if no folder could be named after it."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:+ -]{0,99}", name, re.ASCII):
        raise NoxyardError(
            f"{name!r} cannot name a step, an artifact or a folder.",
            "Use up to 100 letters, digits, spaces and . : + _ -, starting with a letter or digit.",
        )
    return name
