"""One nox call: its options, settings and facts, which all of its sessions share."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from noxyard import catalog
from noxyard.cli import offline, switches
from noxyard.cli import options as option_parser
from noxyard.cli.checkouts import Checkouts
from noxyard.cli.unread import WatchedInputs
from noxyard.config.settings import Settings, absolute
from noxyard.config.sources import Config
from noxyard.engine import preflight
from noxyard.engine.options import CallState, RunOptions
from noxyard.errors import NoxyardError
from noxyard.model.facts import Facts
from noxyard.model.machine import DescribedFacts, Machine
from noxyard.plan import Pipeline, Plan
from noxyard.plan.inputs import Inputs
from noxyard.util.masking import Secrets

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
            prefetch_command=partial(offline.prefetch_command, self),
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
        config = switches.with_provider(self.config, pipeline, self.options.provider)
        inputs = WatchedInputs(**{**vars(self.inputs), "config": config})
        runner = "host" if self.options.python else self.options.runner
        plan = pipeline.plan(profile, runner, variant, inputs)
        self.state.add_secrets_of(plan)
        if switches.provider_setting(pipeline):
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
