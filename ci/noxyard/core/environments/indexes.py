"""Finds the user's package indexes. uv is told those, and nothing else of the user's settings.

A `uv.toml`, or a variable such as `UV_OVERRIDE`, would change what a pin means without changing
any key. So uv reads no settings file, and keeps only the variables on reaching an index.

A CI job imports this before the dependencies are installed, so it needs none of them to load.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from noxyard.core.files import parse_toml, read_own_json, read_text, shipped_folder, write_json
from noxyard.core.network.access import (
    Network,
    entry_name,
    file_url_path,
    is_remote,
    login_of,
    refuse_exposure,
    split_url,
)
from noxyard.core.settings import Location, Packages, absolute
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from noxyard.core.plan import Plan

PYPI = "https://pypi.org/simple"
ANYWHERE = re.compile(
    r"UV_(INDEX_\w+_(USERNAME|PASSWORD)|HTTP_\w+|OFFLINE|INSECURE_HOST|CONCURRENT_\w+"
    r"|PYTHON_(INSTALL_MIRROR|DOWNLOADS))"
)
"""The user's variables that uv keeps, in a container too."""
_ON_HOST = re.compile(
    r"UV_(NATIVE_TLS|SYSTEM_CERTS|KEYRING_PROVIDER|CREDENTIALS_DIR|PYTHON_INSTALL_DIR"
    r"|LOCK_TIMEOUT|PUBLISH_\w+)"
)
_TRANSPORT_KEYS = {
    "allow-insecure-host": "UV_INSECURE_HOST",
    "keyring-provider": "UV_KEYRING_PROVIDER",
    "native-tls": "UV_NATIVE_TLS",
    "offline": "UV_OFFLINE",
    "python-downloads": "UV_PYTHON_DOWNLOADS",
    "python-install-mirror": "UV_PYTHON_INSTALL_MIRROR",
    "system-certs": "UV_SYSTEM_CERTS",
}


class Indexes(NamedTuple):
    """The package indexes and the folders of links that uv is given."""

    default: str = ""
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    first: tuple[str, ...] = ()
    """uv's own indexes, which may have a name, as in `corp=https://...`."""

    @classmethod
    def for_plan(cls, plan: Plan, pip: Mapping[str, str] | None = None) -> Indexes:
        return cls.of(plan.settings(Packages), plan.inputs.invoked_from, pip)

    @classmethod
    def of(
        cls, packages: Packages, base: Path = Path(), pip: Mapping[str, str] | None = None
    ) -> Indexes:
        """Read the indexes. `[packages]` wins, then uv's variables, pip's settings and uv.toml."""
        pip = current_pip_settings() if pip is None else pip
        own, env = _uv_settings(), os.environ

        def usable(locations: Iterable[str]) -> tuple[str, ...]:
            # pip passes over a folder that is not there, and uv would stop.
            places = (
                each if "://" in each else str(absolute(each, base.absolute()))
                for each in locations
            )
            return tuple(each for each in places if os.access(local(each) or os.curdir, os.R_OK))

        named = packages.index_url or env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL")
        tables = own.get("index", ())
        default = next((_as_uv_index(each) for each in tables if each.get("default")), "")
        others = [
            _as_uv_index(each) for each in tables if not {"default", "explicit"} & each.keys()
        ]
        extra = f"{pip.get('extra-index-url', '')} {env.get('UV_EXTRA_INDEX_URL', '')}".split()
        links = [*env.get("UV_FIND_LINKS", "").split(","), *own.get("find-links", ())]
        none = pip.get("no-index", "").lower() in ("y", "yes", "t", "true", "on", "1")
        return cls(
            named or pip.get("index-url") or default or own.get("index-url", ""),
            packages.extra_index_urls or usable([*extra, *own.get("extra-index-url", ())]),
            (packages.find_links or usable(pip.get("find-links", "").split()))
            + usable(filter(None, links)),
            not named and (none or bool(own.get("no-index"))),
            (*env.get("UV_INDEX", "").split(), *others),
        )

    @classmethod
    def fingerprint(cls, plan: Plan, files: Sequence[Path] = ()) -> list[Any]:
        """Describe the sources for a key: without passwords, and each folder by its files."""
        found = cls.for_plan(plan, remembered_pip_settings(plan.inputs.cache_dir)).and_those_of(
            files
        )
        named = [
            path.parent.name if (path := local(each)) else entry_name(each)
            for each in (found.default, *found.first, *found.extra, *found.find_links)
            if each not in found.find_links or not local(each)
        ]
        held = [listing(path) for each in found.find_links if (path := local(each))]
        return [named, held, found.no_index, os.environ.get("UV_INDEX_STRATEGY")]

    def and_those_of(self, files: Sequence[Path]) -> Indexes:
        """Add the files' own indexes. Their `-i` wins over a mirror, as in pip but not in uv."""
        from noxyard.core.environments.venvs import find_links, option_values

        default, extra = self.default, self.extra
        for own in option_values(files, "--index-url", "-i")[-1:]:
            if own != default:
                default, extra = own, (*filter(None, [default]), *extra)
        extra += tuple(option_values(files, "--extra-index-url"))
        links = (*self.find_links, *find_links(files))
        return self._replace(default=default, extra=extra, find_links=links)

    @property
    def urls(self) -> list[str]:
        every = (*self.first, self.default or PYPI, *self.extra)
        return [] if self.no_index else [re.sub(r"^[\w.-]+=", "", each) for each in every]

    def refuse_exposed_logins(self, network: Network) -> None:
        indexes = () if self.no_index else (*self.first, self.default, *self.extra)
        for each in (*indexes, *self.find_links):
            if found := re.fullmatch(r"(?:([\w.-]+)=)?(http://.*)", each, re.IGNORECASE):
                name, url = re.sub(r"\W", "_", found[1] or "").upper(), found[2]
                variables = (f"UV_INDEX_{name}_{part}" for part in ("PASSWORD", "USERNAME"))
                login = next(filter(os.environ.get, variables), "") or login_of(url)
                refuse_exposure(url, login, network.proxies(url))

    def with_login(self, url: str) -> str:
        """Return a file's URL with the login of the index on the same server, if that has one.

        uv leaves logins out of the addresses that it writes.
        """
        if not is_remote(url) or "@" in (file := split_url(url)).netloc:
            return url
        for source in map(split_url, filter(is_remote, (*self.urls, *self.find_links))):
            login, _, server = source.netloc.rpartition("@")
            if login and (source.scheme, server.lower()) == (file.scheme, file.netloc.lower()):
                return file._replace(netloc=source.netloc).geturl()
        return url

    def folders(self) -> list[Path]:
        indexes = [path for each in self.urls if (path := local(each))]
        # A mirror on disk has its pages in one folder, and the wheels in another beside it.
        beside = [each.parent / name for each in indexes for name in ("files", "packages")]
        links = [path for each in self.find_links if (path := local(each))]
        return [*indexes, *filter(Path.is_dir, beside), *links]

    def variables(self, spell: Callable[[Path], str] = Path.as_uri) -> dict[str, str]:
        """Return these as uv's variables, since a URL may hold a password and argv is public.

        `spell` gives a folder's URL. A path could hold the space or comma that parts a list.
        """

        def joined(separator: str, locations: Sequence[str]) -> str:
            spelled = (spell(path) if (path := local(each)) else each for each in locations)
            return separator.join(dict.fromkeys(spelled))

        variables = {"UV_FIND_LINKS": joined(",", self.find_links)}
        if not self.no_index:
            # pip's rule, which requirements files with several indexes are written for.
            strategy = os.environ.get(
                "UV_INDEX_STRATEGY", "unsafe-best-match" if self.extra else ""
            )
            variables |= {
                "UV_DEFAULT_INDEX": joined("", [self.default]),
                "UV_INDEX": joined(" ", self.first),
                "UV_EXTRA_INDEX_URL": joined(" ", self.extra),
                "UV_INDEX_STRATEGY": strategy,
            }
        return {name: value for name, value in variables.items() if value}


def local(location: str) -> Path | None:
    return file_url_path(location) or Location(location).path


def listing(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and time of a wheel, or of each file in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stats = [(file.name, file.stat()) for file in files if file.is_file()]
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]


def dropped_variables() -> tuple[str, ...]:
    """Return the names of the user's variables that uv must not see."""
    own = (name for name in os.environ if name.startswith("UV_"))
    return tuple(name for name in own if not (ANYWHERE.fullmatch(name) or _ON_HOST.fullmatch(name)))


def package_network(network: Network) -> Network:
    """Return the way to the package indexes: `network`, with pip's settings on top."""
    return network.with_pip(current_pip_settings())


def transport(network: Network) -> dict[str, str]:
    """Return the variables that tell uv how to reach an index, those of uv.toml included."""
    own = _uv_settings()
    configured = {
        name: " ".join(value) if isinstance(value, list) else str(value).replace("True", "1")
        for key, name in _TRANSPORT_KEYS.items()
        if (value := own.get(key))
    }
    return network.uv_variables(configured)


def _as_uv_index(index: Mapping[str, Any]) -> str:
    return "=".join(str(index[key]) for key in ("name", "url") if key in index)


def _uv_settings() -> dict[str, Any]:
    """Read the machine's and the user's uv.toml, but none from the project's folders."""
    env = os.environ
    if os.name == "nt":
        folders = [Path(env[each]) for each in ("PROGRAMDATA", "APPDATA") if each in env]
    else:
        folders = [Path("/etc"), absolute(env.get("XDG_CONFIG_HOME") or "~/.config", Path())]
    files = [] if env.get("UV_NO_CONFIG") else [folder / "uv" / "uv.toml" for folder in folders]
    settings: dict[str, Any] = {}
    for file in [Path(env["UV_CONFIG_FILE"])] if env.get("UV_CONFIG_FILE") else files:
        try:
            found = parse_toml(read_text(file)) if os.access(file, os.R_OK) else {}
            _check_types(found)
        except ValueError as error:
            raise NoxyardError(f"{file} cannot be read: {error}.", "Correct that file.") from None
        settings |= {**found, **found.get("pip", {})}
    return settings


def _check_types(table: Mapping[str, Any]) -> None:
    """Raise ValueError if a key of uv.toml that noxyard reads has a type that uv would refuse."""
    texts = ("index-url", "keyring-provider", "python-downloads", "python-install-mirror")
    switches = ("no-index", "native-tls", "offline", "system-certs")
    for key, value in table.items():
        if key == "pip":
            if not isinstance(value, dict):
                raise ValueError("pip must be a table")
            _check_types(value)
        elif key == "index":
            if not _is_list(value, dict) or not all(isinstance(e.get("url"), str) for e in value):
                raise ValueError("each index must be an [[index]] table with a url")
        elif key in ("extra-index-url", "find-links", "allow-insecure-host"):
            if not _is_list(value, str):
                raise ValueError(f"{key} must be a list of texts")
        elif key in texts and not isinstance(value, str):
            raise ValueError(f"{key} must be text")
        elif key in switches and not isinstance(value, bool):
            raise ValueError(f"{key} must be true or false")


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


# pip's settings on where packages come from, as pip itself reads them.

SOURCES = ("index-url", "extra-index-url", "find-links", "no-index")
_TRANSPORT = (
    *("trusted-host", "cert", "client-cert", "proxy"),
    *("timeout", "default-timeout", "retries", "keyring-provider"),
)
_HOMES = ("HOME", "USERPROFILE", "APPDATA", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")


class _Answer(NamedTuple):
    values: dict[str, str]
    files: dict[str, str]
    """The files that pip looked for, and the state of each."""

    @property
    def is_current(self) -> bool:
        return self.files == _states(self.files)


_answers: dict[str, _Answer] = {}


def current_pip_settings() -> dict[str, str]:
    """Return pip's settings that have a value. pip is asked again only if its files change."""
    return _answer().values


def remembered_pip_settings(cache_dir: Path) -> dict[str, str]:
    """Return pip's index settings, without passwords, from a cache that spares starting pip."""
    file = cache_dir / "folders" / "uv" / f".noxyard-pip-{_environment_digest()}.json"
    kept = read_own_json(file)
    if all(isinstance(kept.get(each), dict) for each in ("values", "files")):
        answer = _Answer(kept["values"], kept["files"])
        if answer.is_current:
            return answer.values
    answer = _answer()
    values = {
        name: " ".join(entry_name(each) if is_remote(each) else each for each in value.split())
        for name, value in answer.values.items()
        if name in SOURCES
    }
    if file.parent.is_dir():  # Only a cache that is in use is written to.
        write_json(file, {"values": values, "files": answer.files})
    return values


def _environment_digest() -> str:
    variables = sorted(
        each for each in os.environ.items() if each[0].startswith("PIP_") or each[0] in _HOMES
    )
    return hashlib.sha256(repr((sys.prefix, variables)).encode()).hexdigest()[:16]


def _states(files: Iterable[str]) -> dict[str, str]:
    def state(file: Path) -> str:
        try:
            return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
        except OSError:
            return ""

    return {name: state(Path(name)) for name in files}


def _answer() -> _Answer:
    known = _answers.get(name := _environment_digest())
    if known is None or not known.is_current:
        known = _answers[name] = _ask()
    return known


def _ask() -> _Answer:
    import subprocess

    script = shipped_folder("scripts") / "machine" / "pip_settings.py"
    argv = [sys.executable, str(script), *SOURCES, *_TRANSPORT]
    done = subprocess.run(argv, capture_output=True, check=False)
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").splitlines()[-3:]).rstrip(".")
        raise NoxyardError(f"pip's settings cannot be read: {said}.", "See pip config debug.")
    answer = json.loads(done.stdout.splitlines()[-1])
    values = {name: value for name, value in answer["values"].items() if value}
    return _Answer(values, _states(answer["files"]))
