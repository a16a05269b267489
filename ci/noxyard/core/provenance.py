"""Records the settings and files that it takes to repeat a run elsewhere, and never a secret."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from noxyard import catalog
from noxyard.core import settings
from noxyard.core.actions import variables
from noxyard.core.config import leaves
from noxyard.core.files import MIB, PACKAGE, shipped_folder, write_atomically
from noxyard.core.network.git import Git
from noxyard.core.plan import Plan
from noxyard.core.references import Ref, stand_ins
from noxyard.core.report.summary import describe_ci_job
from noxyard.core.secrets import MASK, Secrets, holds_secret, is_secret_name
from noxyard.core.settings import Host, Location, Packages, Recorded, Runs, Settings, Sources
from noxyard.errors import NoxyardError

INPUTS_FOLDER = "inputs"
"""The subfolder of a run's folder that holds copies of its inputs, named by their SHA-256."""
LARGEST_FILE = 4 * MIB
MOST_FILES = 200

_ALL_FILES = 16 * MIB
_LOGIN = r"://[^/\s]*@"
_SCRIPT = r".*\.(py|sh|cmake|dockerfile)|dockerfile|(requirements|constraints).*\.txt"


def describe_inputs(
    plan: Plan, wheel: str | None, secrets: Secrets, run_folder: Path
) -> dict[str, Any]:
    """Return the record's `inputs`. Copy small tracked files that settings name to `run_folder`."""
    for name in {secret.variable for step in plan.steps.values() for secret in step.secrets}:
        secrets.add(os.environ.get(name, ""))
    now: dict[str, Any] = {}
    usual: dict[str, Any] = {}
    always = {"packages": Packages(), "sources": Sources(), "host": Host()}
    for defaults in {**always, **plan.tables}.values():
        now |= typed_values(plan.inputs.config.apply(defaults))
        usual |= typed_values(defaults)
    now = {key: value for key, value in now.items() if belongs_to_the_run(key)}
    # Masking by value would miss a short secret, which could be any word.
    hidden = {key for key, value in now.items() if holds_secret(key.rpartition(".")[2], value)}
    root = plan.inputs.root
    named = {
        ref.root.path
        for ref in stand_ins([value for key, value in now.items() if key not in hidden])
        if isinstance(ref, Ref) and ref.root.path
    }
    copier = _Copier(plan, secrets, run_folder)
    described = {
        "folder": str(plan.inputs.invoked_from),
        "python": platform.python_version(),
        "wheel": wheel,
        "settings": [[k, MASK if k in hidden else portable(v, root)] for k, v in now.items()],
        "given": [key for key, value in now.items() if value != usual[key]],
        "variables": [
            [name, MASK if holds_secret(name, value) or re.search(_LOGIN, value) else value]
            for name, value in sorted(variables.in_keys(plan).items())
        ],
        "files": list(copier.entries(named)),
        "copied": copier.copied,
        **describe_ci_job(),
    }
    # Names and values are pairs, since `mask` skips keys such as `path`.
    masked = secrets.mask(described)
    return {**masked, "settings": dict(masked["settings"]), "variables": dict(masked["variables"])}


class _Copier:
    """Describes a run's input files, and copies those that any reader of its reports may see."""

    def __init__(self, plan: Plan, secrets: Secrets, run_folder: Path) -> None:
        self.copied: list[str] = []
        self._plan, self._secrets = plan, secrets
        self._folder, self._room = run_folder / INPUTS_FOLDER, _ALL_FILES

    @functools.cached_property
    def _tracked(self) -> TrackedFiles:
        checkouts = (each.path for each in self._plan.checkouts if each.path)
        return TrackedFiles([self._plan.inputs.root, *checkouts])

    @functools.cached_property
    def _asked_for(self) -> list[Path]:
        return [path.resolve() for path in self._plan.inputs.config.apply(Runs()).copy_inputs]

    def _may_copy(self, file: Path, data: bytes) -> bool:
        if any(map(file.resolve().is_relative_to, self._asked_for)):
            return True
        usable = is_data(file.name) or re.fullmatch(_SCRIPT, file.name.lower())
        return bool(usable) and self._tracked.has_content(file, data)

    def entries(self, named: set[Path]) -> Iterator[dict[str, Any]]:
        """Yield an entry for each path that a setting names, and each other file a step reads."""
        plan, root = self._plan, self._plan.inputs.root
        places = (ref.root for step in plan.steps.values() for ref in step.refs)
        inputs = {each.input_path for each in places if each.input_path}
        read = {path for path in inputs if "<noxyard" not in portable(path, root)}
        for path in sorted(named):
            if any(each.is_relative_to(path) for each in read):
                # Such as a model's external data and its data sets.
                is_model = path.suffix in _MODEL_SUFFIXES
                beside = [each for each in read - named if is_model and path.parent in each.parents]
                beside = [each for each in beside if each.suffix != ".whl"]
                read -= {*beside, *(each for each in read - named if path in each.parents)}
                yield self._entry(path, [path, *sorted(beside)], root, copy=True)
        for path in sorted(read - named):
            if path.is_relative_to(root) and path.is_file() and path.suffix != ".whl":
                yield self._entry(path, [path], root, copy=False)

    def _entry(self, path: Path, tops: list[Path], root: Path, *, copy: bool) -> dict[str, Any]:
        found = (file for top in tops for file in (top.rglob("*") if top.is_dir() else [top]))
        listed = list(itertools.islice(found, MOST_FILES + 1))
        files = sorted(filter(Path.is_file, listed)) if len(listed) <= MOST_FILES else []
        members = [self._member(file, path.parent, copy) for file in files]
        return {"place": portable(path, root), "members": members}

    def _member(self, file: Path, base: Path, copy: bool) -> dict[str, Any]:
        size = file.stat().st_size
        member = {"name": file.relative_to(base).as_posix(), "size": size, "sha256": ""}
        if size > min(LARGEST_FILE, self._room) or not os.access(file, os.R_OK):
            return member
        if looks_secret(file, self._secrets):
            return member
        data = file.read_bytes()
        self._room -= size
        sha256 = hashlib.sha256(data).hexdigest()
        if copy and self._may_copy(file, data):
            write_atomically(self._folder / sha256, data)
            self.copied.append(portable(file, self._plan.inputs.root).removeprefix(f"{ROOT}/"))
        return {**member, "sha256": sha256}


# Which settings and files belong to a run.

_NEVER = r"(^|[._])(push|publish|upload|sign|deploy|trust)(es|ing|s)?([._]|$)"
_DATA_SUFFIXES = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".wav", ".flac", ".mp3", ".ogg", ".png"),
    *(".jpg", ".jpeg", ".npy", ".npz", ".pb", ".data"),
    *(suffix for upstream in catalog.upstreams() for suffix in upstream.data_suffixes),
}
_MODEL_SUFFIXES = {suffix for upstream in catalog.upstreams() for suffix in upstream.model_suffixes}


def belongs_to_the_run(key: str) -> bool:
    """Return whether a record may hold and set a setting, whose table has been imported.

    Settings of the machine, and those that send results anywhere, do not belong to a run.
    """
    table, _, name = key.partition(".")
    if not (is_a_teams(key) or settings.TABLES.get(table, Settings)._recorded):
        return False
    left_out = any(fnmatchcase(name, pattern) for pattern in declared_for(key).without)
    return not left_out and not re.search(_NEVER, name)


def is_a_teams(key: str) -> bool:
    """Return whether a setting is in a table that the project declared, not a built-in one."""
    table = settings.TABLES.get(key.partition(".")[0])
    return table is not None and not table._is_built_in()


def declared_for(key: str) -> Recorded:
    """Return what a setting's table declares about records. Only built-in tables declare this."""
    table = settings.TABLES.get(key.partition(".")[0], Settings)
    return (table._is_built_in() and table._recorded) or Recorded()


def is_data(name: str) -> bool:
    """Return whether a file's name shows that it holds data, and no code or list of packages."""
    file = PurePosixPath(name.lower())
    lists_packages = re.search(r"requirements|constraints|cmakelists|^package\.json", file.name)
    return file.suffix in _DATA_SUFFIXES and not lists_packages


# Settings as JSON data that means the same in another folder, and back as `--set` options.

ROOT = "<root>"
"""Stands for the noxfile's folder in a recorded path."""


def typed_values(table: Settings) -> dict[str, Any]:
    """Return each setting of a table, by its dotted key."""
    keys = (key for key, _ in leaves(type(table), table._table))
    return {key: functools.reduce(getattr, key.split(".")[1:], table) for key in keys}


def portable(value: Any, root: Path) -> Any:
    """Return a value as JSON data, with placeholders for the project's folder and noxyard's."""

    def marked(path: Path) -> str:
        ours = {f"<noxyard {name}>": shipped_folder(name) for name in ("docker", "scripts")}
        for mark, folder in {**ours, "<noxyard>": PACKAGE, ROOT: root}.items():
            if path.absolute().is_relative_to(folder):
                return f"{mark}/{path.absolute().relative_to(folder).as_posix()}"
        return path.as_posix()

    return plain(value, marked)


def plain(value: Any, place: Callable[[Path], str]) -> Any:
    """Return a setting's value as JSON data. `place` gives the text of each path."""
    if path := value.path if isinstance(value, Location) else isinstance(value, Path) and value:
        return place(path)
    if isinstance(value, Settings | Mapping):
        items = vars(value) if isinstance(value, Settings) else value
        return {name: plain(each, place) for name, each in items.items()}
    if isinstance(value, tuple | list):
        return [plain(each, place) for each in value]
    return value if isinstance(value, int | float | None) else str(value)


def texts(value: Any) -> list[str]:
    """Return every text in JSON data, without the keys."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for each in items for text in texts(each)]
    return [value] if isinstance(value, str) else []


def assignment(key: str, value: Any, place: Callable[[str], str] = str) -> str:
    """Return the argument of `--set`. `place` turns each recorded text into its meaning here."""

    def inline(each: Any) -> str:
        if isinstance(each, list):
            return f"[{', '.join(map(inline, each))}]"
        if isinstance(each, dict):
            pairs = (f"{json.dumps(n)} = {inline(e)}" for n, e in each.items() if e is not None)
            return f"{{{', '.join(pairs)}}}"
        return json.dumps(place(each) if isinstance(each, str) else each, ensure_ascii=False)

    if isinstance(value, str):
        return f"{key}={place(value)}"
    return f"{key}={'' if value is None else inline(value)}"


# Deciding whether a user's file may leave this machine, in the reports or with `--on`.

_SEARCHED = 16 * MIB
"""How much of a file is searched for a secret. Anything longer is a model or a data set."""
_CREDENTIAL_FILES = (
    *("*.env", ".env.*", ".envrc", "[._]netrc", ".npmrc", ".pypirc", ".pgpass", ".htpasswd"),
    *("*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.kdbx", "*.ppk", "*kubeconfig"),
    *("*.tfvars", "*.tfstate", ".s3cfg", ".boto", "rclone.conf", ".docker/config.json"),
    *(".aws/*", ".azure/*", ".gnupg/*", ".kube/*", ".ssh/*", "secrets/*", ".secrets/*"),
)
"""The files in which tools keep logins, though their names do not say so."""


def looks_secret(file: Path, secrets: Secrets) -> bool:
    """Return whether a file, or what it links to, is named like a secret or holds a known one."""
    for path in {file, Path(os.path.realpath(file))}:
        end = PurePosixPath(path.parent.name.lower(), path.name.lower())
        if is_secret_name(path.stem) or any(map(end.match, _CREDENTIAL_FILES)):
            return True
    try:
        with file.open("rb") as stream:
            return secrets.found_in(stream.read(_SEARCHED))
    except OSError:  # What cannot be read cannot be copied either.
        return False


class TrackedFiles:
    """The files that git tracks in the repositories that hold `folders`, and in their submodules.

    A link counts as the file that it leads to. git starts only when a file there is asked about.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self._indexes: dict[Path, dict[str, str] | None] = {}
        for folder in map(Path.resolve, folders):
            tops = (each for each in (folder, *folder.parents) if (each / ".git").exists())
            if top := next(tops, None):
                self._indexes[top] = None

    def __contains__(self, file: Path) -> bool:
        return bool(self._blob_id(file))

    def has_content(self, file: Path, data: bytes) -> bool:
        """Return whether git tracks the file with exactly this content, so that any clone has it.

        git's own comparison would accept a file that a filter such as git-crypt has decrypted.
        """
        if not (blob_id := self._blob_id(file)):
            return False
        lfs_pointer = (
            "version https://git-lfs.github.com/spec/v1\n"
            f"oid sha256:{hashlib.sha256(data).hexdigest()}\nsize {len(data)}\n"
        )
        digest = hashlib.sha1 if len(blob_id) == 40 else hashlib.sha256
        return any(
            digest(b"blob %d\0%s" % (len(stored), stored)).hexdigest() == blob_id
            for stored in (data, data.replace(b"\r\n", b"\n"), lfs_pointer.encode())
        )

    def _blob_id(self, file: Path) -> str:
        real = Path(os.path.realpath(file))
        for top, index in self._indexes.items():
            if real.is_relative_to(top):
                if index is None:
                    index = self._indexes[top] = _read_index(top)
                if blob_id := index.get(real.relative_to(top).as_posix()):
                    return blob_id
        return ""


def _read_index(top: Path) -> dict[str, str]:
    """Return each tracked file's blob id by its name; nothing if git cannot read the repository."""
    try:
        listed = Git(top)("ls-files", "-z", "--stage")
    except NoxyardError:
        return {}
    index: dict[str, str] = {}
    for mode, blob_id, name in re.findall(r"(\d+) (\w+) \d\t([^\0]*)\0", listed):
        if mode != "160000":
            index[name] = blob_id
        elif (top / name / ".git").exists():  # --recurse-submodules would need git 2.36.
            index |= {f"{name}/{inner}": each for inner, each in _read_index(top / name).items()}
    return index
