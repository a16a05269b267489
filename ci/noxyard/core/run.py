"""Turns a request into settings and a plan, runs the plan, and returns the run's record."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from noxyard import catalog
from noxyard.core.actions.execution import CallState, RunOptions, error_text
from noxyard.core.cancel import signals_interrupt
from noxyard.core.config import Config, Layer, ValueSource, normal
from noxyard.core.engine import preflight
from noxyard.core.engine.run import begin_record, id_ending, run_plan
from noxyard.core.facts import DescribedFacts, Facts, Machine
from noxyard.core.files import Lock, lock_beside
from noxyard.core.network import git
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import CheckoutKind, FoundCheckout, Inputs, Plan
from noxyard.core.provenance import describe_inputs
from noxyard.core.records import Listener, RunRecord, readable_runs
from noxyard.core.report.console import open_console, plain_output
from noxyard.core.report.summary import command_line
from noxyard.core.request import Request, Siblings, setting_variables
from noxyard.core.secrets import MASK, Secrets
from noxyard.core.settings import Settings, Source, Sources, absolute
from noxyard.core.store import local
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import Store
from noxyard.errors import NotReplayable, NoxyardError

S = TypeVar("S", bound=Settings)

CI_VARIABLES = ("CI", "GITHUB_ACTIONS", "TF_BUILD", "JENKINS_URL", "TEAMCITY_VERSION")


def run(
    request: Request, shared: Shared | None = None, listener: Listener | None = None
) -> RunRecord:
    """Run the request's pipeline. A failure, even one to make the plan, is in the record."""
    pipeline = find_session(request.session)
    if not isinstance(pipeline, Pipeline):
        raise NoxyardError(f"There is no pipeline {request.session}.", "nox -l lists the sessions.")
    return Invocation(request, shared).run(pipeline, listener)


def passed(record: RunRecord) -> bool:
    """Return whether a run passed. If it was cancelled, pass that on as KeyboardInterrupt."""
    if record.status == "cancelled":
        raise KeyboardInterrupt
    return record.status == "passed"


class ProfileNotNamed(NoxyardError):
    """A CI job left its profile to `auto`, and `full` cannot run."""


def on_ci_service() -> bool:
    """Whether this is a CI job. Most services set `CI`; Azure, Jenkins and TeamCity may not."""
    return any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in CI_VARIABLES)


class Shared:
    """The state that the sessions of one nox call have in common.

    A tool gives each of its own requests a new one, so that no run counts on another's results.
    """

    def __init__(
        self,
        secrets: Secrets | None = None,
        facts: Facts | None = None,
        sessions: Sequence[str] = (),
        parse: Callable[[Sequence[str]], Request] | None = None,
    ) -> None:
        self.state = CallState(secrets or Secrets(os.environ))
        self.facts = facts or Facts()
        self.sessions = sessions
        """The names of all the noxfile's sessions."""
        self.parse = parse
        """The command line's parser, for options that a workflow gives as words."""
        self.read: set[str] = set()
        """The options that the sessions have read so far."""
        self.fetched: set[Path] = set()
        """The clones that have been brought up to date."""


class Invocation:
    """A request, with the settings, folders and plans that follow from it on this machine.

    `siblings` is given when the user typed the options. The last session then warns of unread ones.
    """

    def __init__(
        self, request: Request, shared: Shared | None = None, siblings: Siblings | None = None
    ) -> None:
        self.request, self.shared, self.siblings = request, shared or Shared(), siblings
        self.state, self.secrets = self.shared.state, self.shared.state.secrets
        for text in (*request.set, request.wheel or ""):
            self.secrets.add_from_urls(text)
        described = request.described
        self.facts = DescribedFacts(Machine.read(described)) if described else self.shared.facts
        self.checkouts = Checkouts(self)
        self._began = time.monotonic()

    @cached_property
    def config(self) -> Config:
        request = self.request
        default = request.root / "noxyard.toml"
        file = request.config or (default if default.exists() else None)
        variables = setting_variables(os.environ)
        assignments = (*([f"builds.chosen={request.build}"] if request.build else []), *request.set)
        return Config.load(file, variables, assignments, request.invoked_from, self.secrets)

    def settings(self, table: type[S]) -> S:
        return self.config.apply(table())

    @cached_property
    def inputs(self) -> Inputs:
        return dataclasses.replace(
            self._bare_inputs,
            config=self.config,
            python=self._users_python(),
            offline=self.request.offline,
            bundle=self.request.bundle,
            prefetch_command=self._prefetch_command,
        )

    @cached_property
    def _bare_inputs(self) -> Inputs:
        """The inputs without the settings, so that a mistake in those can still be recorded."""
        request = self.request
        if (cache_dir := request.cache_dir) is None:
            import platformdirs

            cache_dir = platformdirs.user_cache_path("noxyard", appauthor=False)
        return Inputs(
            Config(),
            self.facts,
            request.root,
            request.invoked_from,
            workdir_of(request),
            cache_dir.resolve(),
            request.wheel,
            self.checkouts.find,
            typed_source=request.source,
            replay=request.replay,
            versions=request.versions,
            find_revision=self.checkouts.find_revision,
        )

    def _users_python(self) -> Machine | None:
        if not (typed := self.request.python):
            return None
        if isinstance(self.facts, DescribedFacts):
            return self.facts.described
        if self.request.on:  # It is a path on that machine.
            return None
        on_path = Path(typed).name == typed and self.facts.which(typed)
        return Machine.of_interpreter(str(on_path or absolute(typed, self.request.invoked_from)))

    @property
    def run_options(self) -> RunOptions:
        return RunOptions(
            self.request.force, self.request.only, call=self.state, again=self.request.again
        )

    # Planning.

    def plan(self, pipeline: Pipeline, profile: str | None, variant: str | None = None) -> Plan:
        read = {"provider"} if provider_setting(pipeline) else set()

        def find_checkout(kind: CheckoutKind) -> FoundCheckout | None:
            read.add("source")
            return self.checkouts.find(kind)

        config = with_provider(self.config, pipeline, self.request.provider)
        inputs = dataclasses.replace(
            self.inputs, config=config, find_checkout=find_checkout, options_read=read
        )
        runner = "host" if self.request.python else self.request.runner
        plan = pipeline.plan(profile, runner, variant, inputs)
        read.update({"build"} & plan.tables.keys())
        self.state.add_secrets_of(plan)
        if not plan.steps and not plan.problems:
            raise NoxyardError(f"The plan of {pipeline.name} has no step.", "Check its settings.")
        return plan

    def choose(self, pipeline: Pipeline) -> tuple[Plan, str]:
        """Return the plan of the profile that was asked for or that fits, and the reason."""
        variant = self.request.variant
        if None in pipeline.forms:
            return self.plan(pipeline, None, variant), ""
        if self.request.profile:
            return self.plan(pipeline, self.request.profile, variant), "as asked"
        if pipeline.full_with and self.checkouts.find(pipeline.full_with):
            reason = f"lite would leave the {pipeline.full_with.title} checkout unused"
            return self.plan(pipeline, "full", variant), reason
        try:
            full = self.plan(pipeline, "full", variant)
            lacking = next(problems(full), None)
        except NoxyardError as error:
            lacking = error
        if lacking is None:
            return full, "this machine has what it needs"
        why = lacking.message.rstrip(".")
        lite = self.plan(pipeline, "lite", variant)
        if on_ci_service():  # Nobody reads a green job's log, so lite would pass for full.
            raise ProfileNotNamed(
                f"The full profile cannot run here, and a CI job never falls back to lite. {why}.",
                "Name the job's profile: --profile lite, or --profile full with what it needs.",
            )
        return lite, f"full cannot run here. {why}"

    def sample_plan(self, request: Request, pipeline: Pipeline) -> Plan | None:
        """Plan another request as a dry run, to learn what it reads.

        Return None if that fails: a real run of the request then reports the cause.
        """
        try:
            dry_run = Invocation(request.replace(dry_run=True), Shared(self.secrets, self.facts))
            return dry_run.choose(pipeline)[0]
        except (NotReplayable, ProfileNotNamed):
            raise
        except NoxyardError:
            return None

    def _choose_and_advise(self, pipeline: Pipeline) -> tuple[Plan, str, list[str]]:
        """Choose a plan, point out an idle GPU, and also return warnings of unread options."""
        plan, reason = self.choose(pipeline)
        self.shared.read |= plan.inputs.options_read
        if not self.request.profile and _leaves_gpu_idle(plan, pipeline):
            command = command_line(self.repeat(plan.profile).replace(provider="cuda").argv())
            gpu = plan.facts.gpus[0].name
            plan.note(f"This runs on the CPU. To use this machine's {gpu}: {command}")
        # A plan that lacks something may have ended before it read all that it would.
        unread = [] if plan.problems else self._unread_options()
        return plan, reason, self.secrets.mask(unread)

    def _unread_options(self) -> list[str]:
        """Return a warning for each option that no session read, as it may pass for tested."""
        request, siblings = self.request, self.siblings
        if siblings is None:
            return []
        if any(isinstance(find_in_nox(each), Pipeline) for each in siblings.later):
            return []
        why = "no selected session reads it"
        if siblings.parallel:  # It cannot know what the others read.
            why = f"{request.session} does not read it"
        unread = [
            f"--{name} {value}"
            for name in ("wheel", "source", "build", "provider")
            if (value := getattr(request, name)) and name not in self.shared.read
        ]
        if request.argument and not _argument_has_taker(siblings):
            unread.append(f"The argument {request.argument}")
        return [f"{each} was not used: {why}." for each in unread]

    # The commands that repeat a run.

    def repeat(self, profile: str | None) -> Request:
        """Return the request that repeats this run in any shell. Its secrets are masked."""
        from_variables = []
        with contextlib.suppress(NoxyardError):
            from_variables = [layer.assignment for layer in self.config.layers if layer.assignment]
        request = self._as_typed(profile)
        return request.replace(set=(*self.secrets.mask(from_variables), *request.set))

    def _as_typed(self, profile: str | None) -> Request:
        """Return the request to repeat, without the settings from this shell's variables."""
        request = self.request.replace(
            profile=profile,
            argument=None,
            force=False,
            again=(),
            dry_run=False,
            json=False,
            shell=None,
        )
        return request.masked(self.secrets)

    def _prefetch_command(self, session: str, profile: str | None) -> str:
        """Return what to run on a connected machine, to fill a bundle for this one."""
        request = self._as_typed(profile)
        if session != request.session:  # `doctor` speaks of other sessions.
            request = request.replace(session=session, variant=None)
        elsewhere = request.replace(
            prefetch=True,
            offline=False,
            bundle=request.bundle or request.invoked_from / "bundle",
            described=request.invoked_from / "machine.toml",
            workdir=None,
            cache_dir=None,
            only=(),
        )
        probe = f"noxyard probe | {request.python or 'python3'}"
        return f"{command_line(elsewhere.argv())} (here, `{probe}` prints machine.toml)"

    # Carrying the request out.

    def carry_out(self, pipeline: Pipeline) -> bool:
        """Do what the request asks: a run, a dry run, a prefetch or a shell. Return success."""
        request = self.request
        if request.json and not request.dry_run:
            raise NoxyardError(
                "--json needs --dry-run.", f"A run's JSON is in latest/{request.session}.json."
            )
        if request.prefetch:
            record = self.prefetch(pipeline)
            return record is None or passed(record)
        if not request.dry_run and request.shell is None:
            return passed(self.run(pipeline))
        self.preview(pipeline)
        return True

    def run(self, pipeline: Pipeline, listener: Listener | None = None) -> RunRecord:
        """Make the plan and run it. The run's time includes reading the settings and planning."""
        request, inputs = self.request, self._bare_inputs
        asked = None if None in pipeline.forms else request.profile
        record = self._begin_record(pipeline.name, asked)
        record.inputs = {"folder": str(request.invoked_from)}
        record.laptop_leaves_out = pipeline.lite_leaves_out
        listener = listener or open_console()
        options = dataclasses.replace(self.run_options, listener=listener, record=record)
        # If planning fails, this plan takes the cause into the record and the reports.
        plan = Plan(pipeline.name, asked, "host", request.variant, inputs)
        try:
            with signals_interrupt():
                plan, reason, record.warnings = self._choose_and_advise(pipeline)
            record.profile_reason = self.secrets.mask(reason)
            folder = inputs.workdir / "runs" / record.id
            record.inputs = describe_inputs(plan, request.wheel, self.secrets, folder)
        except KeyboardInterrupt:
            options.cancelled.set()
        except (NoxyardError, OSError) as error:
            plan.lack(error_text(error), "")
        except BaseException as error:
            plan.lack(f"Planning raised {error!r}.", "")
            raise
        finally:
            record.repeat_with(self.repeat(plan.profile))
            record.seconds = time.monotonic() - self._began
            run_plan(plan, options)
            self.checkouts.release()
        return record

    def preview(self, pipeline: Pipeline) -> None:
        """Print the plan for `--dry-run`, or else open the shell of `--shell`."""
        from noxyard.core.engine import preview

        plan, reason, unread = self._choose_and_advise(pipeline)
        plan.notes += unread
        if self.request.dry_run:
            preview.dry_run(plan, self.run_options, reason, as_json=self.request.json)
        else:
            preview.open_shell(plan, self.run_options, self.request.shell or "")
        self.checkouts.release()

    def prefetch(self, pipeline: Pipeline) -> RunRecord | None:
        """Fill the request's bundle with what the plan would fetch. A dry run has no record."""
        from noxyard.core.engine import preview
        from noxyard.core.engine.offline import fetching_plan
        from noxyard.core.store.bundle import Bundle

        request, folder = self.request, self.request.bundle
        assert folder
        plan, reason = self.choose(pipeline)
        here = Facts() if isinstance(self.facts, DescribedFacts) else self.facts
        fetching = fetching_plan(plan, here)
        there = self._as_typed(plan.profile).replace(
            prefetch=False, offline=True, described=None, workdir=None, cache_dir=None
        )
        command = ["python3", request.shown(folder / "start.py"), *there.argv()[1:]]
        fetching.note(f"With the bundle in its place: {command_line(command)}")
        options = dataclasses.replace(self.run_options, only=())
        if request.dry_run:
            preview.dry_run(fetching, options, reason, as_json=request.json)
            return None
        try:
            Bundle(folder).create()
        except OSError as error:
            raise NoxyardError(
                f"Cannot write {folder}: {error.strerror}.", "Choose another."
            ) from None
        record = self._begin_record(fetching.session, plan.profile)
        record.profile_reason = self.secrets.mask(reason)
        record.repeat_with(self.repeat(plan.profile))
        run_plan(fetching, dataclasses.replace(options, listener=open_console(), record=record))
        self.checkouts.release()
        return record

    def _begin_record(self, session: str, profile: str | None) -> RunRecord:
        workdir, variant = self._bare_inputs.workdir, self.request.variant
        parallel = self.siblings.parallel if self.siblings else ""
        return begin_record(workdir, session, variant, profile, self.state.records, parallel)


def problems(plan: Plan) -> Iterator[NoxyardError]:
    """Yield an error for each thing that the plan needs and this machine lacks."""
    return preflight.problems(plan, plan.ordered())


def workdir_of(request: Request) -> Path:
    return (request.workdir or request.root / ".noxyard").resolve()


def offline_guard(request: Request) -> contextlib.AbstractContextManager[None]:
    """Keep this process off the network if the request says `--offline`."""
    if not request.offline or request.on:  # With --on, it is offline there.
        return contextlib.nullcontext()
    from noxyard.core.network.access import offline_enforced
    from noxyard.core.store.bundle import Bundle

    if request.bundle:
        Bundle(request.bundle).check()
    return offline_enforced()


# The two kinds of session: a pipeline, and a tool's function.

Tool = Callable[[Invocation], None]

TOOL_TABLES: dict[Tool, tuple[type[Settings], ...]] = {}


def tool(*tables: type[Settings]) -> Callable[[Tool], Tool]:
    """Name the tables that a tool's `--help` shows. The first takes the plain argument."""

    def decorate(function: Tool) -> Tool:
        TOOL_TABLES[function] = tables
        return function

    return decorate


def find_session(name: str) -> Pipeline | Tool | None:
    """Return a built-in session, or a pipeline that the noxfile registered; None for any other."""
    return catalog.load(name) if name in catalog.OWN or name in catalog.SESSIONS else None


def find_in_nox(name: str) -> Pipeline | Tool | None:
    """Return what `nox -s NAME` runs, or None if that is not a pipeline or a built-in session."""
    plain = {renamed: session for session, renamed in catalog.RENAMED.items()}
    return None if name in catalog.RENAMED else find_session(plain.get(name, name))


def own_table(session: Pipeline | Tool) -> type[Settings] | None:
    if isinstance(session, Pipeline):
        return next((type(each) for each in session.forms.values() if each), None)
    return next(iter(TOOL_TABLES.get(session, ())), None)


# The options that stand for a setting of the session: a plain argument, and `--provider`.


def main_setting(session: Pipeline | Tool | None) -> str:
    """Return the key that a plain argument sets, such as `run_model.file`, or else ""."""
    table = session and own_table(session)
    return f"{table._table}.{table._shorthand}" if table and table._shorthand else ""


def with_argument_set(request: Request, session: Pipeline | Tool, siblings: Siblings) -> Request:
    """Turn the plain argument into `--set`. Raise if no session of the nox call can take it."""
    if request.argument is None:
        return request
    if key := main_setting(session):
        return request.replace(argument=None, set=(*request.set, f"{key}={request.argument}"))
    if siblings.parallel or _argument_has_taker(siblings):
        return request
    help_command = command_line(request.for_session(request.title).replace(help=True).argv())
    raise NoxyardError(
        f"{request.session} takes no plain argument such as {request.argument}.",
        f"A setting is --set KEY=VALUE; {help_command} lists them.",
    )


def _argument_has_taker(siblings: Siblings) -> bool:
    return any(main_setting(find_in_nox(each)) for each in (*siblings.earlier, *siblings.later))


def provider_setting(pipeline: Pipeline) -> tuple[str, str] | None:
    """Return the table and the field that `--provider` sets."""
    for table in filter(None, (own_table(pipeline), *pipeline.also_reads)):
        for name in ("provider", "providers"):
            if table._table and name in vars(table)["__dataclass_fields__"]:
                return table._table, name
    return None


def with_provider(config: Config, pipeline: Pipeline, provider: str | None) -> Config:
    """Apply `--provider`. It outranks the file and the variables, but not `--set`."""
    if not provider or not (found := provider_setting(pipeline)):
        return config
    table, name = found
    layer = Layer(table, {name: provider}, ValueSource("--provider", Path(), is_text=True))
    exact = [each for each in config.layers if each.origin.name == "--set"]
    weaker = [each for each in config.layers if each not in exact]
    return dataclasses.replace(config, layers=(*weaker, layer, *exact))


def _leaves_gpu_idle(plan: Plan, pipeline: Pipeline) -> bool:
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


# A bare `--shell`, which opens where the last run failed.

_OPTIONS_TO_REPEAT = (
    "source",
    "profile",
    "runner",
    "wheel",
    "build",
    "provider",
    "config",
    "python",
    "versions",
)


def as_it_failed(request: Request) -> Request:
    """Add the options of the session's newest failed run here. The request's own options win."""
    record = _newest_failure(request)
    if record is None or (then := record.request) is None:
        return request
    taken = {name: getattr(request, name) or getattr(then, name) for name in _OPTIONS_TO_REPEAT}
    if MASK in (taken["wheel"] or ""):
        raise NoxyardError(f"The --wheel of run {record.id} held a secret.", "Pass it again.")
    if then.offline and not request.offline:
        taken |= {"offline": True, "bundle": then.bundle}
    if not (request.wheel or request.set or request.python):
        taken["invoked_from"] = then.invoked_from  # Relative paths in those start there.
    print(f"As in run {record.id}: {command_line(then.argv())}", file=sys.stderr)
    return request.replace(**taken, set=(*(e for e in then.set if MASK not in e), *request.set))


def _newest_failure(request: Request) -> RunRecord | None:
    pattern = f"runs/*-{id_ending(request.session, request.variant)}/run.json"
    files = sorted(workdir_of(request).glob(pattern), reverse=True)
    for record in readable_runs(files, lambda text: plain_output().say(f"warning: {text}")):
        then = record.request
        elsewhere = then and (then.on or then.noxfile.name != request.noxfile.name)
        if record.title != request.title or elsewhere:
            continue
        if any(step.status == "failed" for step in record.steps):
            return record
        if record.status == "passed":
            break
    return None


class Checkouts:
    """Finds the checkouts that a call's plans ask for, and clones those that are only a URL."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        self._found: dict[CheckoutKind, FoundCheckout | None] = {}
        self._locks: dict[Path, Lock] = {}
        self._empty_submodules: set[Path] = set()

    def find(self, kind: CheckoutKind) -> FoundCheckout | None:
        if kind not in self._found:
            self._found[kind] = self._locate(kind)
        return self._found[kind]

    def find_revision(
        self, checkout: Path, revision: str, name: str, submodules: bool
    ) -> tuple[FoundCheckout, str]:
        commit = git.commit_of(checkout, revision)
        if self._call.request.dry_run:
            return FoundCheckout(None), commit
        path = self.worktree(checkout, commit, name, submodules=submodules)
        return FoundCheckout(path), commit

    def worktree(self, checkout: Path, commit: str, name: str, *, submodules: bool) -> Path:
        """Put `commit` in our worktree `name` of `checkout`, and lock that until `release`.

        Its path stays the same from one commit to the next, and so does its build tree.
        """
        sources = self._call.inputs.cache_dir / "sources"
        self._hold(folder := sources / f"worktree-{digest_of([str(checkout), name])[:10]}")
        into = folder / checkout.name  # Some projects insist on their folder's name.
        empty = git.check_out(checkout, commit, into, submodules=submodules)
        if new := [each for each in empty if checkout / each not in self._empty_submodules]:
            self._empty_submodules.update(checkout / each for each in new)
            print(
                f"These submodules are empty in {checkout}, so they are left empty in its "
                f"revisions too: {', '.join(new)}. If a revision needs one, run "
                "`git submodule update --init` there.",
                file=sys.stderr,
            )
        return into

    def release(self) -> None:
        """Unlock the clones when a session ends, or two nox calls could wait for each other."""
        while self._locks:
            self._locks.popitem()[1].release()
        self._found.clear()

    def _locate(self, kind: CheckoutKind) -> FoundCheckout | None:
        call, request = self._call, self._call.request
        source = call.settings(Sources).of(kind.name)
        path = request.source or (source.path if kind.lacks(request.root) else request.root)
        if path is None and source.git:
            name = f"{kind.name}-{digest_of([source.git, source.ref])[:10]}"
            path = call.inputs.cache_dir / "sources" / name / kind.folder
            if not request.dry_run:
                self._fetch(kind, source, path)
            if kind.lacks(path) and (request.offline or request.dry_run):
                return FoundCheckout(None)
        if path is None:
            return None
        if lacking := kind.lacks(path):
            cause = f"it has no {lacking}" if path.is_dir() else "there is no such folder"
            raise NoxyardError(
                f"{path} is not a checkout of {kind.title}: {cause}.",
                "Name the checkout's top folder.",
            )
        return FoundCheckout(path.resolve())

    def _fetch(self, kind: CheckoutKind, source: Source, into: Path) -> None:
        call = self._call
        self._hold(into.parent if kind.folder else into)  # `clean` looks for the lock there.
        if call.request.offline:
            from noxyard.core.actions.fetch import restore_clone

            restore_clone(call.inputs, into)
        elif into not in call.shared.fetched:
            ref = "" if source.ref == "HEAD" else source.ref
            git.fetch_checkout(source.git, ref, into, submodules=kind.submodules)
            call.shared.fetched.add(into)

    def _hold(self, folder: Path) -> None:
        """Lock a clone, so that no other run moves it to another commit."""
        if folder in self._locks:
            return
        lock = lock_beside(folder)
        if not lock.take():
            print(f"Waiting for another run to finish with {folder}.", file=sys.stderr, flush=True)
            lock.wait()
        self._locks[folder] = lock
        local.reap(Store(self._call.inputs.cache_dir), self._call.facts)
