"""Settings tables: small frozen classes whose fields users may set."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from noxyard import catalog
from noxyard.core import dataclass_transform, frozen
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.mistakes import located_error

TABLES: dict[str, type[Settings]] = {}
"""The top-level tables whose modules have been imported."""

VERSION = r"[\d.]*t?"
TEST_FILTER = r"[\w*?:./ -]*"


class Recorded(NamedTuple):
    """Declares that a run's record holds a built-in table, and what a stranger's record may set.

    `reproduce` applies a recorded number, switch or choice unasked. Any other setting needs
    `reproduce.trust`, unless it is named in `texts` or `files`.
    """

    without: tuple[str, ...] = ()
    """Patterns for the settings that no record holds: they describe a machine or a destination."""
    texts: Mapping[str, str] = {}
    """For each setting, a regular expression for the values that cannot choose code to run."""
    files: tuple[str, ...] = ()
    """The settings whose files are read only as data."""


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Settings:
    """The base of a table: `class Whisper(Settings, table="whisper")`. A nested one has no name.

    A field is a `str`, `int`, `float`, `bool`, `Path`, `Location`, `Literal`, `Any` (plain TOML
    data) or another table; or a `tuple[X, ...]`, `Mapping[str, X]` or `X | None` of those. The
    string under a field is its help. `shorthand` names the field that a plain value sets, where
    a user gives one in place of the table, or as the session's plain argument.
    `__post_init__` may raise `NoxyardError`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __signature__: ClassVar[inspect.Signature]
    _table: ClassVar[str] = ""
    _shorthand: ClassVar[str] = ""
    _rest: ClassVar[str] = ""
    """The mapping field that takes the keys which name no other field."""
    _presets_of: ClassVar[str] = ""
    """The table whose settings each entry of `_rest` holds. The shorthand field chooses one."""
    _more_fields: ClassVar[Mapping[str, Settings]] = {}
    """Nested tables whose names the class itself does not know, with their defaults."""
    _recorded: ClassVar[Recorded | None] = None

    def __init__(self, /, **values: Any) -> None:
        name = type(self).__qualname__
        for each in dataclasses.fields(self):
            if each.name in values:
                value = values.pop(each.name)
            elif each.default_factory is not dataclasses.MISSING:
                value = each.default_factory()
            elif (value := each.default) is dataclasses.MISSING:
                raise NoxyardError(f"{name} has no value for {each.name}.", "Give it a default.")
            object.__setattr__(self, each.name, value)
        for unknown in values:
            nearest = did_you_mean(unknown, vars(self))
            remedy = nearest or f"A setting needs a type, as in `{unknown}: int = 1`."
            raise NoxyardError(f"{name} has no setting {unknown}.", remedy)
        if check := getattr(self, "__post_init__", None):
            try:
                check()
            except Exception as error:
                raise located_error(error, check) from None
        self._refuse_negatives()

    def _refuse_negatives(self) -> None:
        """Refuse a built-in number below 0. A team's own may be an offset, so it is left alone."""
        for name, value in vars(self).items():
            numbers = value if isinstance(value, tuple) else (value,)
            if any(isinstance(each, int | float) and each < 0 for each in numbers) and any(
                base.__module__.startswith("noxyard.") and name in inspect.get_annotations(base)
                for base in type(self).__mro__
            ):
                setting = f"{self._table}.{name}" if self._table else f"The setting {name}"
                raise NoxyardError(f"{setting} is negative.", "Use 0 or more.")

    def __init_subclass__(cls, table: str = "", shorthand: str = "") -> None:
        for name, default in reversed(list(cls._more_fields.items())):
            cls.__annotations__ = {name: type(default), **cls.__annotations__}
            setattr(cls, name, default)
        frozen(cls, init=False, kw_only=True)  # To compile an `__init__` for each would be slow.
        cls.__signature__ = inspect.Signature([_parameter(e) for e in dataclasses.fields(cls)])
        cls._shorthand = shorthand or cls._shorthand
        if shorthand and shorthand not in cls.__dataclass_fields__:
            raise NoxyardError(
                f"The shorthand of {cls.__name__}, {shorthand}, is none of its settings.",
                did_you_mean(shorthand, cls.__dataclass_fields__) or "Name one of them.",
            )
        if not table:
            return
        table = table.lower().replace("-", "_")  # Users' keys are read in this form.
        taken = table in catalog.TABLES or (table in TABLES and TABLES[table]._is_built_in())
        if taken and not cls._is_built_in():
            raise NoxyardError(
                f"The class {cls.__name__} declares the table [{table}], which is built in.",
                f'Give it another name, such as table="our_{table}", and use that name for its '
                "settings in noxyard.toml, NOXYARD_* variables and --set.",
            )
        cls._table = table
        TABLES[table] = cls

    @classmethod
    def _is_built_in(cls) -> bool:
        return cls.__module__.startswith("noxyard.")


def _parameter(setting: dataclasses.Field[Any]) -> inspect.Parameter:
    """Describe a setting as an argument of its table, for `help` and for editors."""
    default: Any = setting.default
    if default is dataclasses.MISSING:
        required = setting.default_factory is dataclasses.MISSING
        default = inspect.Parameter.empty if required else ...
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=default)


_PINNED_ID = r"[\w.-]+/[\w.-]+@\S+"


class Location(str):
    """A URL or a hub's id, or else a local path, which has been made absolute."""

    typed = ""
    """What the user wrote, when that was taken for a path only because such a path exists."""

    @property
    def path(self) -> Path | None:
        return Path(self) if Path(self).is_absolute() else None

    @classmethod
    def parse(cls, text: str, base: Path) -> Location:
        if not text or re.match(r"[\w+.-]{2,}://|[\w.-]+@[\w.-]+:", text):
            return cls(text)
        path = absolute(text, base)
        looks_local = re.match(r"[.~/\\]|[A-Za-z]:[/\\]", text)
        if looks_local:
            return cls(path)
        # An id with a revision means the hub, even if a folder has the same name.
        if not _exists(path) or re.fullmatch(_PINNED_ID, text):
            return cls(text)
        found = cls(path)
        found.typed = text
        return found


def absolute(text: str, base: Path) -> Path:
    """Return the path that a user means by typing `text` in the folder `base`."""
    return Path(os.path.normpath(base / os.path.expanduser(text)))  # noqa: PTH111 (never raises)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Too long to be a file's name.
        return False


class Image(Settings, shorthand="name"):
    """The image that a session's steps run in."""

    name: str = ""
    """A ready image to use, instead of building one."""
    dockerfile: Path | None = None
    """The Dockerfile to build."""
    context: Path | None = None
    """The build context; by default, the Dockerfile's folder."""
    base: str = ""
    """The build argument BASE_IMAGE."""
    build_args: Mapping[str, str] = field(default_factory=dict)
    """More build arguments. They stay in the image, so one with a secret is refused."""
    platform: str = ""
    """Such as `linux/arm64`; by default, the engine's own."""


class Source(Settings, shorthand="path"):
    path: Path | None = None
    """A checkout on this machine."""
    git: str = ""
    """Or a git URL, which is cloned into the cache."""
    ref: str = "HEAD"
    """The branch, tag or commit to clone."""
    exclude: tuple[str, ...] = ()
    """Files, folders or patterns that no step reads, such as `docs`: a change there reruns none."""


class Sources(Settings, table="sources"):
    """The checkouts to use when `--source` is not given."""

    own: Mapping[str, Source] = field(default_factory=dict)
    """A team's own checkouts. `[sources.NAME]` is short for `[sources.own.NAME]`."""

    _rest = "own"
    _more_fields = {upstream.source: Source() for upstream in catalog.upstreams()}  # noqa: RUF012
    _recorded = Recorded(without=("*.path",))

    def of(self, name: str) -> Source:
        """Return the settings for the checkout of that name, built in or a team's own."""
        found = self.own.get(name) or getattr(self, name, None)
        return found if isinstance(found, Source) else Source()


SHARED_MEMORY = "It may have run out of shared memory (/dev/shm). For Docker, set docker.shm_gib."


class Docker(Settings, table="docker"):
    """How containers run. The engine is the one that the `docker` command would use."""

    network: str = ""
    """The network of containers and image builds; by default, the engine's."""
    memory_gib: float | None = None
    """A limit on each container's memory."""
    shm_gib: float | None = None
    """The size of each container's /dev/shm; by default, 8 for a step with Python or a GPU."""


class Host(Settings, table="host"):
    """How steps run outside a container."""

    pass_env: tuple[str, ...] = ()
    """More variables for every host step and function, such as `MY_*`. They join the keys."""

    _recorded = Recorded()


class GpuChecks(Settings, table="gpu"):
    """What is checked before a session uses an NVIDIA GPU."""

    check: bool = True
    """Compare the CUDA code with the GPU and its driver. Turn it off if you use `cuda-compat`."""


class Images(Settings, table="images"):
    """Sharing built images."""

    registry: str = ""
    """Such as `registry.example.com/team`: an image is pulled from there before it is built."""
    push: bool = False
    """Push the images that the registry lacks. A refused push fails the session."""


class Packages(Settings, table="packages"):
    """Where Python packages come from. pip's own settings fill in what is not set here."""

    index_url: str = ""
    """The index to use instead of PyPI."""
    extra_index_urls: tuple[str, ...] = ()
    """More indexes."""
    find_links: tuple[Location, ...] = ()
    """Folders or pages of wheels."""
    overrides: tuple[str, ...] = ()
    """Requirements that win over the pins, in every environment, such as `numpy==2.2.6`."""
    exclude_newer: str = ""
    """The date as of which a checkout's requirements are resolved, or `none` for today."""
    keep_pins: bool = False
    """With `--python`, install every pin but those of torch and CUDA, whatever it has."""
    hide: tuple[str, ...] = ()
    """With `--python`, its modules that steps must not find, such as one that breaks a pin."""

    _recorded = Recorded()


class Runs(Settings, table="runs", shorthand="show"):
    """What the work folder keeps, and what the `runs` session shows."""

    keep: int = 20
    """How many runs of each session to keep."""
    copy_inputs: tuple[Path, ...] = ()
    """Input files, or folders of them, to copy into the reports though git does not track them."""
    show: str = ""
    """The run to show: its id, the start of its id, or a session's name for its newest run."""
    step: str = ""
    """Print this step's complete log; `*` prints every step's."""
    open: bool = False
    """Open the run's report in a browser."""


class CacheSettings(Settings, table="cache"):
    """Where results are kept, here and for a team. See docs/how-to/shared-cache.md."""

    max_gib: float = 20
    """The size of the work folder's outputs, past which the least recently used go."""
    remote: Location = Location("")
    """The shared cache: a folder, or an `http(s)://` or `s3://` URL."""
    push: bool = False
    """Write to the shared cache too. A refused push fails the session."""
    public_key: str = ""
    """An `ssh-ed25519` public key. With it, only entries that its private key signed are used."""
    remote_max_gib: float | None = None
    """For a folder as the shared cache: the size past which the least recently used entries go."""
