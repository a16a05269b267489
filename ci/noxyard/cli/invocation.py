"""One nox call: its options, settings and facts, which all of its sessions share."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from noxyard import catalog
from noxyard.cli import options as option_parser
from noxyard.cli.options import Options
from noxyard.core.actions.execution import CallState, RunOptions
from noxyard.core.config import Config, Layer, ValueSource, normal
from noxyard.core.engine import preflight
from noxyard.core.facts import DescribedFacts, Facts, Machine
from noxyard.core.files import Lock, lock_beside
from noxyard.core.network.git import commit_date
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import CheckoutKind, FoundCheckout, Inputs, Plan
from noxyard.core.secrets import Secrets
from noxyard.core.settings import Settings, Source, Sources, absolute
from noxyard.core.store import ownership
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import Store
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from noxyard.core.pipelines import Pipeline


# Finds the checkouts that a call's sessions ask for, and clones those that are only a URL.


class Checkouts:
    def __init__(self) -> None:
        self._found: dict[CheckoutKind, FoundCheckout | None] = {}
        self._locks: dict[Path, Lock] = {}
        self._fetched: set[Path] = set()

    def release(self) -> None:
        """Unlock the clones when a session ends, or two nox calls could wait for each other."""
        while self._locks:
            self._locks.popitem()[1].release()
        self._found.clear()

    def find(self, call: Invocation, kind: CheckoutKind) -> FoundCheckout | None:
        if kind not in self._found:
            if not call.may_fetch:  # Not remembered: a later session may fetch it.
                return self._locate(call, kind)
            self._found[kind] = self._locate(call, kind)
        return self._found[kind]

    def _locate(self, call: Invocation, kind: CheckoutKind) -> FoundCheckout | None:
        source = call.settings(Sources).of(kind.name)
        path = call.options.source or (source.path if kind.lacks(call.root) else call.root)
        if path is None and source.git:
            name = f"{kind.name}-{digest_of([source.git, source.ref])[:10]}"
            path = call.inputs.cache_dir / "sources" / name / kind.folder
            if call.may_fetch:
                self._fetch(call, kind, source, path)
            if kind.lacks(path) and (call.inputs.offline or not call.may_fetch):
                return FoundCheckout(None)
        if path is None:
            return None
        if lacking := kind.lacks(path):
            cause = f"it has no {lacking}" if path.is_dir() else "there is no such folder"
            raise NoxyardError(
                f"{path} is not a checkout of {kind.title}: {cause}.",
                "Name the checkout's top folder.",
            )
        return FoundCheckout(path.resolve(), commit_date(path))

    def worktree(self, call: Invocation, checkout: Path, commit: str, name: str) -> Path:
        """Put `commit` in our worktree `name` of `checkout`, which is this session's until it ends.

        Its path stays the same from one commit to the next, and so does its build tree.
        """
        from noxyard.core.network.git import check_out

        folder = f"worktree-{digest_of([str(checkout), name])[:10]}"
        self._hold(call, call.inputs.cache_dir / "sources" / folder)
        into = call.inputs.cache_dir / "sources" / folder / checkout.name  # Some insist on theirs.
        check_out(checkout, commit, into)
        return into

    def find_revision(
        self, call: Invocation, checkout: Path, revision: str, name: str
    ) -> tuple[FoundCheckout, str]:
        from noxyard.core.network.git import commit_of

        commit = commit_of(checkout, revision)
        if not call.may_fetch:
            return FoundCheckout(None), commit
        path = self.worktree(call, checkout, commit, name)
        return FoundCheckout(path, commit_date(path)), commit

    def _hold(self, call: Invocation, folder: Path) -> None:
        """Lock a clone for the session, so that no other run moves it to another commit."""
        if folder in self._locks:
            return
        lock = lock_beside(folder)
        if not lock.take():
            print(f"Waiting for another run to finish with {folder}.", file=sys.stderr, flush=True)
            lock.wait()
        self._locks[folder] = lock
        ownership.reap(Store(call.inputs.cache_dir), call.facts)

    def _fetch(self, call: Invocation, kind: CheckoutKind, source: Source, into: Path) -> None:
        from noxyard.core.network.git import fetch_checkout

        self._hold(call, into.parent if kind.folder else into)  # `clean` looks for the lock there.
        ref = "" if source.ref == "HEAD" else source.ref
        if call.inputs.offline:
            from noxyard.core.actions.fetch import restore_clone

            restore_clone(call.inputs, into)
        elif into not in self._fetched:
            fetch_checkout(source.git, ref, into, submodules=kind.submodules)
            self._fetched.add(into)


# The options for a machine with no network: `--prefetch`, `--for` and `--offline`.


def offline_guard(call: Invocation) -> contextlib.AbstractContextManager[None]:
    if call.options.offline is None or call.options.on:  # With --on, it is offline there.
        return contextlib.nullcontext()
    from noxyard.core.network.access import offline_enforced
    from noxyard.core.store.bundle import Bundle

    if folder := call.options.bundle:
        Bundle(folder).check()
    return offline_enforced()


def prefetch(call: Invocation, pipeline: Pipeline, variant: str | None) -> str:
    """Fill the bundle for one session, and return the status."""
    from noxyard.core.engine import preview
    from noxyard.core.engine.offline import fetching_plan
    from noxyard.core.engine.run import begin_record, run_plan
    from noxyard.core.facts import Facts
    from noxyard.core.records import session_title
    from noxyard.core.report.console import open_console
    from noxyard.core.report.summary import command_line
    from noxyard.core.store.bundle import Bundle

    folder = call.options.prefetch
    assert folder
    plan, reason = call.choose(pipeline, variant)
    made = fetching_plan(plan, Facts() if call.options.described else call.facts)
    options = dataclasses.replace(call.run_options, only=())
    title = session_title(pipeline.name, variant)
    there = call.derive(prefetch=None, described=None, offline=folder, workdir=None, cache_dir=None)
    words = there.reproduce(title, plan.profile)
    start = call.shown(folder / "start.py")
    made.note(f"With the bundle in its place: {command_line(['python3', start, *words[1:]])}")
    if call.options.dry_run:
        preview.dry_run(made, options, reason, as_json=call.options.json)
        return "passed"
    try:
        Bundle(folder).create()
    except OSError as error:
        raise NoxyardError(f"Cannot write {folder}: {error.strerror}.", "Choose another.") from None
    record = begin_record(
        made.inputs.workdir, made.session, variant, plan.profile, call.state.records
    )
    record.profile_reason = call.secrets.mask(reason)
    record.reproduce = call.reproduce(title, plan.profile)
    return run_plan(
        made, dataclasses.replace(options, listener=open_console(), record=record)
    ).status


def prefetch_command(call: Invocation, session: str, profile: str | None) -> str:
    """What to run elsewhere for this machine."""
    from noxyard.core.report.summary import command_line

    folder = call.options.bundle or call.invoked_from / "bundle"
    elsewhere = call.derive(
        prefetch=folder,
        described=call.invoked_from / "machine.toml",
        offline=None,
        workdir=None,
        cache_dir=None,
        only=(),
    )
    command = command_line(elsewhere.reproduce(session, profile))
    probe = f"noxyard probe | {call.options.python or 'python3'}"
    return f"{command} (here, `{probe}` prints machine.toml)"


# The options that stand for a setting of the session: `--provider`, and a plain argument.

_PROVIDER_FIELDS = ("provider", "providers")


def own_table(pipeline: Pipeline) -> type[Settings] | None:
    return next((type(each) for each in pipeline.forms.values() if each), None)


def main_setting(table: type[Settings] | None) -> str:
    """The key that a plain argument sets, such as `run_model.file`; empty with none."""
    return f"{table._table}.{table._shorthand}" if table and table._shorthand else ""


def provider_setting(pipeline: Pipeline) -> tuple[str, str] | None:
    """The table and the field that `--provider` sets."""
    for table in filter(None, (own_table(pipeline), *pipeline.also_reads)):
        for name in _PROVIDER_FIELDS:
            if table._table and name in vars(table)["__dataclass_fields__"]:
                return table._table, name
    return None


def with_provider(config: Config, pipeline: Pipeline, provider: str | None) -> Config:
    """`--provider` outranks the file and the variables. A `--set` is more exact, so it wins."""
    if not provider or not (found := provider_setting(pipeline)):
        return config
    table, name = found
    layer = Layer(table, {name: provider}, ValueSource("--provider", Path(), is_text=True))
    exact = [each for each in config.layers if each.origin.name == "--set"]
    weaker = [each for each in config.layers if each not in exact]
    return dataclasses.replace(config, layers=(*weaker, layer, *exact))


def leaves_gpu_idle(plan: Plan, pipeline: Pipeline) -> bool:
    """Whether a default, and not the user, chose the CPU where `--provider cuda` could be used."""
    config, defaults = plan.inputs.config, pipeline.forms[plan.profile]
    if not defaults or not (found := provider_setting(pipeline)) or found[0] != defaults._table:
        return False
    table, name = found
    given = (each.value for each in config.layers if each.table == table)
    if any(isinstance(each, dict) and name in map(normal, each) for each in given):
        return False
    if getattr(defaults, name) not in ("cpu", ("cpu",), None):
        return False
    try:
        with_provider(config, pipeline, "cuda").apply(defaults)
    except NoxyardError:
        return False
    return bool(plan.facts.gpus) and not any(step.needs.gpu for step in plan.steps.values())


# Finds the options that no session read, so that nobody takes them for tested.

_OPTION_BEHIND = {"wheel": "wheel", "find_checkout": "source"}


@dataclass(frozen=True)
class WatchedInputs(Inputs):
    """Inputs that note which options a pipeline looks at, by whatever way it does."""

    read: set[str] = field(default_factory=set, kw_only=True, compare=False)

    def __getattribute__(self, name: str) -> Any:
        if name in _OPTION_BEHIND:
            self.read.add(_OPTION_BEHIND[name])
        return super().__getattribute__(name)


def read_by(plan: Plan) -> set[str]:
    return set(plan.inputs.read) if isinstance(plan.inputs, WatchedInputs) else set()


def unread_warnings(options: Options, read: set[str], alone: str = "") -> list[str]:
    """`alone` names a session that cannot know what the others of its nox call read."""
    given = {
        "wheel": options.wheel and f"--wheel {options.wheel}",
        "source": options.source and f"--source {options.source}",
        "provider": options.provider and f"--provider {options.provider}",
        "argument": options.argument and f"The argument {options.argument}",
    }
    why = f"{alone} does not read it" if alone else "no selected session reads it"
    return [
        f"{text} was not used: {why}." for name, text in given.items() if text and name not in read
    ]


S = TypeVar("S", bound=Settings)
CommandSession = Callable[["Invocation"], None]

COMMAND_TABLES: dict[CommandSession, tuple[type[Settings], ...]] = {}


def command(*tables: type[Settings]) -> Callable[[CommandSession], CommandSession]:
    """Name the tables that a command's `--help` shows."""

    def decorate(function: CommandSession) -> CommandSession:
        COMMAND_TABLES[function] = tables
        return function

    return decorate


def find_session(name: str) -> Pipeline | CommandSession | None:
    """A built-in session, or a pipeline that the noxfile registered; None for any other."""
    return catalog.load(name) if name in catalog.OWN or name in catalog.SESSIONS else None


class Invocation:
    def __init__(self, args: Sequence[str], root: Path, invoked_from: Path) -> None:
        self.root = root
        self.invoked_from = invoked_from
        self.options = option_parser.parse(args, os.environ, invoked_from)
        described = self.options.described
        self.facts = DescribedFacts(Machine.read(described)) if described else Facts()
        self.secrets = Secrets(os.environ, args)
        self.state = CallState(self.secrets)
        self.may_fetch = not self.options.dry_run
        self.read: set[str] = set()
        """The options that its sessions have read so far."""
        self.checkouts = Checkouts()

    @cached_property
    def config(self) -> Config:
        default = self.root / "noxyard.toml"
        file = self.options.config or (default if default.exists() else None)
        variables = option_parser.setting_variables(os.environ)
        return Config.load(file, variables, self.options.set, self.invoked_from, self.secrets)

    @cached_property
    def bare_inputs(self) -> Inputs:
        """The inputs without the settings, so that a mistake in those can still be recorded."""
        import platformdirs

        options = self.options
        workdir = (options.workdir or self.root / ".noxyard").resolve()
        cache_dir = (
            options.cache_dir or platformdirs.user_cache_path("noxyard", appauthor=False)
        ).resolve()
        return Inputs(
            Config(),
            self.facts,
            self.root,
            self.invoked_from,
            workdir,
            cache_dir,
            options.wheel,
            partial(self.checkouts.find, self),
            replay=options.replay,
            find_revision=partial(self.checkouts.find_revision, self),
        )

    @cached_property
    def inputs(self) -> Inputs:
        return dataclasses.replace(
            self.bare_inputs,
            config=self.config,
            python=self._machines_python(),
            offline=self.options.offline is not None,
            bundle=self.options.bundle,
            prefetch_command=partial(prefetch_command, self),
        )

    def _machines_python(self) -> Machine | None:
        if not (typed := self.options.python):
            return None
        if isinstance(self.facts, DescribedFacts):
            return self.facts.described
        if self.options.on:  # It is a path on that machine.
            return None
        on_path = Path(typed).name == typed and self.facts.which(typed)
        return Machine.of_interpreter(str(on_path or absolute(typed, self.invoked_from)))

    @property
    def run_options(self) -> RunOptions:
        return RunOptions(self.options.force, self.options.only, call=self.state)

    def derive(self, **options: Any) -> Invocation:
        """This call with other options, such as another `wheel`."""
        other = Invocation((), self.root, self.invoked_from)
        other.options = dataclasses.replace(self.options, **options)
        other.may_fetch = not other.options.dry_run
        other.secrets = other.state.secrets = self.secrets
        return other

    def with_argument_as(self, key: str) -> Invocation:
        """This call as one session sees it, whose main setting takes the plain argument."""
        if not key or self.options.argument is None:
            return self
        self.read.add("argument")
        other = copy.copy(self)
        assignments = (*self.options.set, f"{key}={self.options.argument}")
        other.options = dataclasses.replace(self.options, argument=None, set=assignments)
        for cached in ("config", "bare_inputs", "inputs"):
            vars(other).pop(cached, None)
        return other

    def settings(self, table: type[S]) -> S:
        return self.config.apply(table())

    def plan(self, pipeline: Pipeline, profile: str | None, variant: str | None = None) -> Plan:
        config = with_provider(self.config, pipeline, self.options.provider)
        inputs = WatchedInputs(**{**vars(self.inputs), "config": config})
        runner = "host" if self.options.python else self.options.runner
        plan = pipeline.plan(profile, runner, variant, inputs)
        self.state.add_secrets_of(plan)
        if provider_setting(pipeline):
            inputs.read.add("provider")
        if not plan.steps and not plan.problems:
            raise NoxyardError(f"The plan of {pipeline.name} has no step.", "Check its settings.")
        return plan

    def problems(self, plan: Plan) -> list[NoxyardError]:
        """What preflight would find missing."""
        return list(preflight.problems(plan, plan.ordered()))

    def choose(self, pipeline: Pipeline, variant: str | None) -> tuple[Plan, str]:
        """The plan of the profile that was asked for or that fits, and why it is that one."""
        if None in pipeline.forms:
            return self.plan(pipeline, None, variant), ""
        if self.options.profile:
            return self.plan(pipeline, self.options.profile, variant), "as asked"
        if pipeline.full_with and self.checkouts.find(self, pipeline.full_with):
            reason = f"lite would leave the {pipeline.full_with.title} checkout unused"
            return self.plan(pipeline, "full", variant), reason
        try:
            full = self.plan(pipeline, "full", variant)
            lacking = next(preflight.problems(full, full.ordered()), None)
        except NoxyardError as error:
            lacking = error
        if lacking is None:
            return full, "this machine has what it needs"
        why = lacking.message.rstrip(".")
        return self.plan(pipeline, "lite", variant), f"full cannot run here. {why}"

    def reproduce(self, title: str, profile: str | None) -> list[str]:
        """The call that repeats a run, in which variables have become options."""
        options = self.options
        noxfile = [] if self.root == self.invoked_from else ["-f", str(self.root / "noxfile.py")]
        argv = ["nox", *noxfile, "-s", title, "--"]
        given = {**vars(options), "profile": profile}
        for name in option_parser.FROM_VARIABLES:
            if value := given[name]:
                argv += [f"--{name.replace('_', '-')}", self.shown(value)]
        layers = vars(self).get("config", Config()).layers
        for assignment in (*(each.assignment for each in layers if each.assignment), *options.set):
            argv += ["--set", assignment]
        paths = {"--on": options.on, "--prefetch": options.prefetch, "--for": options.described}
        for flag, value in {**paths, "--offline": options.offline}.items():
            argv += [flag] if value is True else [flag, self.shown(value)] if value else []
        argv += ["--only", ",".join(options.only)] if options.only else []
        return list(self.secrets.mask(argv[:-1] if argv[-1] == "--" else argv))

    def shown(self, value: object) -> str:
        """An option's value as the user would type it."""
        if isinstance(value, Path) and value.is_relative_to(self.invoked_from):
            return str(value.relative_to(self.invoked_from))
        return str(value)
