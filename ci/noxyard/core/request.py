"""A `Request`: what one session is asked to do, and the command line that asks for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from noxyard import catalog
from noxyard.core.secrets import Secrets

FROM_VARIABLES = (
    "source",
    "profile",
    "runner",
    "wheel",
    "build",
    "provider",
    "python",
    "workdir",
    "cache_dir",
    "config",
)
"""The options that a variable such as NOXYARD_CACHE_DIR can give too."""

# A variable's name loses letter case and dots, so these two kinds hold a whole KEY=VALUE.
JOB_SETTING = "NOXYARD__SET_"
JOB_PARAMETER = "NOXYARD__INPUT_"


class Versions(msgspec.Struct, frozen=True):
    """The package versions that an environment had in a recorded run."""

    step: str
    packages: dict[str, str]
    trusted: bool = False
    """Whether they may add packages that the plan would not install."""


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A session and its options. A field without a docstring is the option of that name."""

    session: str = ""
    variant: str | None = None
    noxfile: Path
    invoked_from: Path
    """The folder where the command was typed. Relative paths in its texts start there."""
    argument: str | None = None
    """The plain argument, which is for a session's main setting."""
    source: Path | None = None
    profile: str | None = None
    """None means auto, here and in `runner`."""
    runner: Literal["docker", "host"] | None = None
    wheel: str | None = None
    build: str | None = None
    provider: str | None = None
    python: str | None = None
    workdir: Path | None = None
    cache_dir: Path | None = None
    config: Path | None = None
    set: tuple[str, ...] = ()
    on: str | None = None
    prefetch: bool = False
    offline: bool = False
    bundle: Path | None = None
    """The folder that `--prefetch` fills, or that `--offline` takes from."""
    described: Path | None = None
    """The file that `--for` names."""
    only: tuple[str, ...] = ()
    force: bool = False
    dry_run: bool = False
    json: bool = False
    help: bool = False
    help_all: bool = False
    shell: str | None = None
    """The step to open a shell in; empty for the one that failed."""
    replay: str = ""
    """The tool, such as `bisect`, that is running this session again. It is never typed."""
    again: tuple[str, ...] = ()
    """The steps that a replay runs even if nothing changed."""
    versions: tuple[Versions, ...] = ()
    """The package versions that a replay's environments use where they can."""

    @property
    def root(self) -> Path:
        """The noxfile's folder."""
        return self.noxfile.parent

    @property
    def title(self) -> str:
        return session_title(self.session, self.variant)

    def replace(self, **changes: Any) -> Request:
        return msgspec.structs.replace(self, **changes)

    def for_session(self, session: str, argument: str | None = None) -> Request:
        """Return a request for another session of the same noxfile, with no options."""
        return Request(
            session=session, argument=argument, noxfile=self.noxfile, invoked_from=self.invoked_from
        )

    def masked(self, secrets: Secrets) -> Request:
        """Return this request with its secrets hidden, for a record or a message."""
        values = msgspec.structs.asdict(self)
        kept = {"versions": values.pop("versions")}
        paths = {n: Path(secrets.mask(str(v))) for n, v in values.items() if isinstance(v, Path)}
        return Request(**secrets.mask(values) | paths | kept)

    def to_json(self) -> Any:
        return msgspec.to_builtins(self, enc_hook=str)

    def argv(self) -> list[str]:
        """Return the nox command that asks for this, when it is typed in `invoked_from`."""
        is_default = self.noxfile == self.invoked_from / "noxfile.py"
        noxfile = [] if is_default else self._option("-f", self.noxfile)
        options = [word for each in self._options() for word in self._option(*each)]
        words = [self.argument, *options] if self.argument else options
        title = session_title(catalog.nox_name(self.session), self.variant)
        return ["nox", *noxfile, "-s", title, *(["--", *words] if words else [])]

    def shown(self, value: object) -> str:
        """Return a path, or any option's value, as the user would type it."""
        if isinstance(value, Path) and value.is_relative_to(self.invoked_from):
            return str(value.relative_to(self.invoked_from))
        return str(value)

    def _options(self) -> Iterator[tuple[str, object]]:
        for name in FROM_VARIABLES:
            yield f"--{name.replace('_', '-')}", getattr(self, name)
        for assignment in self.set:
            yield "--set", assignment
        yield "--on", self.on
        yield "--prefetch", self.prefetch and self.bundle
        yield "--for", self.described
        yield "--offline", self.offline and (self.bundle or True)
        yield "--only", ",".join(self.only)
        yield "--force", self.force
        yield "--dry-run", self.dry_run
        yield "--json", self.json
        yield "--help", self.help
        yield "--help-all", self.help_all
        yield "--shell", self.shell or self.shell == ""

    def _option(self, flag: str, value: object) -> list[str]:
        if not value:
            return []
        if value is True:
            return [flag]
        text = self.shown(value)
        return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


class Siblings(NamedTuple):
    """The other sessions that one nox call runs."""

    earlier: tuple[str, ...] = ()
    later: tuple[str, ...] = ()
    parallel: str = ""
    """Under `-j`, an id of the nox call. Each session then has a process that knows no other."""


def session_title(session: str, variant: str | None) -> str:
    """Return the name that nox knows a session by, such as `llama2(fp32)`."""
    return f"{session}({variant})" if variant else session


def split_title(title: str) -> tuple[str, str | None]:
    """Return the session and the variant in a name such as `llama2(fp32)`."""
    session, _, variant = title.removesuffix(")").partition("(")
    return session, variant or None


def setting_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the NOXYARD_* variables that are settings. CI systems spell "not set" as empty."""
    options = set(map(option_variable, FROM_VARIABLES))
    options |= {name for name in environ if name.startswith((JOB_SETTING, JOB_PARAMETER))}
    return {n: v for n, v in environ.items() if n.startswith("NOXYARD_") and v and n not in options}


def job_assignments(environ: Mapping[str, str]) -> list[str]:
    """Return a CI job's arguments for `--set`, weakest first. An empty parameter is not set."""
    given = sorted(environ.items())
    parameters = [v for n, v in given if n.startswith(JOB_PARAMETER) and v.partition("=")[2]]
    return [*parameters, *(v for n, v in given if n.startswith(JOB_SETTING) and v)]


def option_variable(name: str) -> str:
    return f"NOXYARD_{name.upper()}"
