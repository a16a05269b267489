"""The plan that a pipeline fills in."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from noxyard.config.settings import Image, Images, Location, Packages, Settings, Sources
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.model.gpu_code import GpuCode
from noxyard.model.verdict import Verdict
from noxyard.plan import checking
from noxyard.plan.environment import Environment
from noxyard.plan.graph import StepGraph, checked_name
from noxyard.plan.inputs import CheckoutKind, FoundCheckout, Inputs, RunnerName
from noxyard.plan.refs import (
    OUT,
    Arg,
    Checkout,
    Ref,
    Root,
    Unkeyed,
    as_ref,
    input_ref,
    script,
)
from noxyard.plan.steps import (
    Command,
    Function,
    Gate,
    Install,
    MakeArtifact,
    MakeImage,
    Needs,
    PushImage,
    Step,
    StepOptions,
    call,
)
from noxyard.util import shipped
from noxyard.util.urls import file_url_path

if TYPE_CHECKING:
    from typing_extensions import Unpack

S = TypeVar("S", bound=Settings)


class Plan(StepGraph):
    """A graph of steps. Making one starts no process and changes nothing."""

    def __init__(
        self,
        session: str,
        profile: str | None,
        runner: RunnerName,
        variant: str | None,
        inputs: Inputs,
    ) -> None:
        super().__init__(session)
        self.profile = profile
        self.runner = runner
        self.variant = variant
        self.inputs = inputs
        self.facts = inputs.facts
        self.problems: list[NoxyardError] = []
        self.checkouts: list[Checkout] = []
        self.gpu_code: list[GpuCode] = []
        """The CUDA code that it builds or runs, which preflight compares with the GPU."""
        self.tables: dict[str, Settings] = {}
        """The defaults of each settings table that it has read, by name."""
        self.cache_folders: set[Path] = set()
        self.use_shared_cache = True
        """False keeps every result of this plan out of `cache.remote`, and takes none from it."""
        self.private_inputs: dict[Path, str] = {}
        """Files and folders from which nothing is made for `cache.remote`, each with the reason."""

    # What a plan reads and says.

    def settings(self, table: type[S] | S) -> S:
        """Another table, with the user's settings over its defaults or over the given instance."""
        defaults = table() if isinstance(table, type) else table
        self.tables.setdefault(defaults._table, defaults)
        return self.inputs.config.apply(defaults)

    @property
    def fixed_python(self) -> str | None:
        """The version of `--python`, such as `3.12`. Every environment on the host then has it."""
        return self.inputs.python.minor if self.inputs.python else None

    def lack(self, message: str, remedy: str) -> None:
        """Fail preflight, with all else that is missing. A dry run still shows the plan."""
        if all(each.message != message for each in self.problems):
            self.problems.append(NoxyardError(message, remedy))

    def has_checkout(self, kind: CheckoutKind) -> bool:
        return self.inputs.find_checkout(kind) is not None

    def checkout(self, kind: CheckoutKind) -> Checkout:
        """The user's source tree, read-only. With none, preflight fails."""
        found = self.inputs.find_checkout(kind)
        if found is None:
            self.lack(
                f"There is no {kind.title} checkout.",
                f"Pass --source DIR, or set sources.{kind.name} in noxyard.toml.",
            )
        found = found or FoundCheckout(None)
        checkout = Checkout(Root("checkout", kind.name, found.path), commit_date=found.commit_date)
        checkout = checkout.without(*self.settings(Sources).of(kind.name).exclude)
        if checkout not in self.checkouts:
            self.checkouts.append(checkout)
        return checkout

    @contextmanager
    def at_revision(self, kind: CheckoutKind, revision: str) -> Iterator[str]:
        """Inside, the checkout is that revision of it, in a worktree of ours. Yields the commit.

        Each `group` has a worktree of its own, so one plan can build two revisions.
        """
        outer, own = self.inputs, self.inputs.find_checkout(kind)
        if not (own and own.path and outer.find_revision):
            raise NoxyardError(
                f"git:{revision} needs a clone of {kind.title}.", "Pass --source DIR."
            )
        found, commit = outer.find_revision(own.path, revision, self._prefix)
        self.inputs = dataclasses.replace(
            outer, find_checkout=lambda each: found if each == kind else outer.find_checkout(each)
        )
        try:
            yield commit
        finally:
            self.inputs = outer

    # Folders that outlive a step.

    def state(self, name: str, *configuration: object) -> Ref:
        """A folder such as a build tree, kept for each configuration. It is locked, not hashed.

        The keys of the steps that use it follow from those of the steps before them there. An
        `Unkeyed` part of the configuration chooses the folder, and stays out of those keys.
        """
        keyed = tuple(each for each in configuration if not isinstance(each, Unkeyed))
        whole, part = (
            hashlib.sha256(repr(each).encode()).hexdigest() for each in (configuration, keyed)
        )
        folder = self.inputs.workdir / "state" / f"{checked_name(name)}-{whole[:10]}"
        return Ref(Root("state", name, folder, True, configuration=part))

    def cache(self, name: str) -> Ref:
        """A folder that all runs share, for a tool that looks after it, such as ccache."""
        folder = self.inputs.cache_dir / "folders" / checked_name(name)
        self.cache_folders.add(folder)
        return Ref(Root("cache", name, folder, True))

    def folder(self, path: Path, *, writable: bool = False) -> Ref:
        """A path of the user's that is not hashed. A writable one is a folder, made if missing."""
        return Ref(Root("folder", path.name, path.absolute(), writable))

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
        """An image for `image=`; None with the host runner, unless it is `required`.

        It is built only when missing, and tagged `noxyard/NAME:CONTENT`, or else `tag`; then
        `keep` is how many of the images that noxyard built under that name stay. `dockerfile`
        and `context` replace those of the settings, and `files` are added to the context. The
        step's output has `image.json`, with the image's `id` and `tag`.
        """
        if self.runner == "host" and not required:
            return None
        if settings.name:
            return self.add(name, MakeImage(settings.name, platform=settings.platform), {})
        if dockerfile is None:
            if settings.dockerfile is None:
                raise NoxyardError(f"Step {name} has no image.", "Set its name or its dockerfile.")
            dockerfile = input_ref(settings.dockerfile)
            # Ours copy nothing, so a change to one does not rebuild the others.
            if settings.dockerfile.parent != shipped.folder("docker"):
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
        """A cached environment, made by uv where it is used. Equal ones of one name are shared.

        `python` is a version such as `3.11`, or a path; on the host, `--python` replaces it.
        `overrides` win over what the packages and `requirements` files ask for. `no_deps` are
        installed without their dependencies. `torch_backend`, such as `cpu` or `cu118`, takes
        torch from PyTorch's index of that build, unless the user's find-links have it.
        `exclude_newer`, a date, leaves out later uploads, except of torch, of what is pinned here,
        and of what those cannot do without.
        """
        narrowed = tuple(as_ref(each).only() for each in checking.as_tuple(requirements))
        if not isinstance(python, str | Path):
            raise NoxyardError(f"Step {name} has {python!r} as its Python.", 'Write it as "3.10".')
        interpreter = None
        if (own := self.inputs.python) and not image:
            python, interpreter = own.minor, Unkeyed(own.executable or "python3")
        elif Path(python).is_absolute() and not image:
            python, interpreter = Path(python).name, Unkeyed(python)
        action = Install(
            python,
            checking.as_tuple(packages),
            narrowed,
            checking.as_tuple(overrides),
            checking.as_tuple(no_deps),
            torch_backend,
            checking.as_tuple(extra_indexes),
            exclude_newer and (self.settings(Packages).exclude_newer or exclude_newer),
            interpreter,
        )
        online = dataclasses.replace(needs or Needs(), online=True)
        step = self.add(
            name, action, StepOptions(shared=True, background=True, needs=online), image
        )
        return Environment(self, image, (step,))

    def download(self, name: str, url: str, *, file: str = "", sha256: str | None = None) -> Ref:
        """A verified file, from a URL or an absolute path. `file` names it, if the URL does not."""
        from urllib.parse import unquote

        from noxyard.plan import fetching
        from noxyard.transfer import lockfile
        from noxyard.transfer.download import Downloads

        local = file_url_path(url) or Location(url).path
        file = file or (local or Path(unquote(lockfile.split_url(url).path))).name or name
        lock = Unkeyed(self.inputs.root / lockfile.NAME)
        options = StepOptions(shared=True, background=True, timeout_s=6 * 3600)
        if not sha256 and not local:
            options["recheck"] = call(fetching.lock_changed, OUT / fetching.LOCKED, url, lock)
        if not local:  # The same file, when a token in the URL is renewed.
            options["reads"] = [lockfile.entry_name(url)]
            options["fetches"] = lockfile.shown(url)
        transport = Unkeyed(self.settings(Downloads))
        arguments = (local or Unkeyed(url), file, sha256 or None, lock, transport)
        return self.call(name, fetching.download, *arguments, **options).out / file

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
        """The folders of an earlier run's artifacts that are still kept, by name."""
        from noxyard.model.record import RunRecord

        runs = self.inputs.workdir / "runs"
        known = [each.name for each in runs.glob("*")]
        if run_id not in known:
            nearest = did_you_mean(run_id, known)
            raise NoxyardError(f"There is no run {run_id}.", nearest or "See nox -s runs.")
        artifacts = RunRecord.read(runs / run_id / "run.json").artifacts
        return {name: Path(path) for name, path in artifacts.items() if Path(path).is_dir()}
