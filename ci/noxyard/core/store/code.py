"""Which code a function's result depends on.

noxyard's own code counts as a whole. A team's is found by asking Python what it has loaded, once
the function has run: a search of the source for imports would miss some.
"""

from __future__ import annotations

import functools
import os
import re
import stat
import sys
import sysconfig
from collections.abc import Collection, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from noxyard.core.files import PACKAGE, sha256_file, walk
from noxyard.core.store.hashing import digest_of

Loaded = dict[str, list[str]]
"""A module's relative path and digest, or a library's version, by its name."""

_LIBRARY = re.compile(r"[\\/](site|dist)-packages[\\/]")
_executed: set[str] = set()


@functools.cache
def own_digest() -> str:
    left_out = {"__pycache__", "shipped-scripts", "shipped-docker"}
    names = sorted(name for name in walk(PACKAGE, left_out) if name.endswith(".py"))
    return digest_of([sha256_file(f"{PACKAGE}{os.sep}{name}") for name in names])


def source_digest(file: str) -> str:
    """Empty for a file that is not there. Each version of a file is read once."""
    try:
        found = os.stat(file)  # noqa: PTH116 (a Path each costs more than the call)
    except (OSError, ValueError):
        return ""
    version = (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return _digest(file, version) if stat.S_ISREG(found.st_mode) else ""


@functools.cache
def _digest(file: str, _version: object) -> str:
    return sha256_file(file)


def is_teams(module: str) -> bool:
    return module.partition(".")[0] not in {"noxyard", *sys.stdlib_module_names}


@functools.cache
def watch() -> None:
    """From now on, also note the files that are run without an import, as runpy does."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            _executed.add(getattr(arguments[0], "co_filename", ""))

    sys.addaudithook(hook)


def loaded(
    root: Path, modules: Collection[str], left_out: tuple[str, ...], since_ns: int
) -> Loaded | None:
    """The team's code that is loaded now, and the libraries that it imports.

    `modules` are the team's even if they are installed as a library. None means that a file has
    changed since `since_ns`, so that what ran may not be what is on the disk.
    """
    packages = {name.partition(".")[0] for name in modules}
    files = {}
    for name, file in _files(packages):
        if os.path.isfile(file) and not file.startswith(left_out):  # noqa: PTH113 (never raises)
            files[name or _relative(file, root)] = file
    changed = {name: os.stat(file) for name, file in files.items()}  # noqa: PTH116
    if any(max(each.st_mtime_ns, each.st_ctime_ns) > since_ns for each in changed.values()):
        return None
    found = {name: [_relative(file, root), source_digest(file)] for name, file in files.items()}
    imported = {word for name, file in files.items() for word in _imported(file, found[name][1])}
    for name in sorted((imported & sys.modules.keys()) - packages - {"nox", "noxyard"}):
        if _LIBRARY.search(_file_of(sys.modules[name])):
            found |= {f"{each}==": [_version(each)] for each in _distributions().get(name, ())}
    return found


def has_changed(root: Path, before: Loaded) -> bool:
    for name, (*place, digest) in before.items():
        if not place:
            now = _version(name.removesuffix("=="))
        else:  # Another file may have come to stand under the module's name.
            unloaded = name.isidentifier() and name not in sys.modules
            spec = PathFinder.find_spec(name) if unloaded else None
            file = _file_of(sys.modules.get(name)) or (spec and spec.origin) or root / place[0]
            now = source_digest(str(file))
        if now != digest:
            return True
    return False


def _files(packages: Collection[str]) -> Iterator[tuple[str, str]]:
    """The team's modules by name, and its files that were loaded under none."""
    standard = (sysconfig.get_path("stdlib"), str(PACKAGE))

    def is_own(file: str) -> bool:
        return bool(file) and not _LIBRARY.search(file) and not file.startswith(standard)

    named, others = set(), set(_executed)
    for name, module in list(sys.modules.items()):
        file = _file_of(module)
        if name.partition(".")[0] in packages or (name != "__main__" and is_own(file)):
            named.add(file)
            others |= {_file_of(v) for v in list(vars(module).values()) if type(v) is ModuleType}
            yield name, file
    yield from (("", file) for file in sorted(others - named) if is_own(file))


def _file_of(module: object) -> str:
    # Not getattr, which makes a lazy module load.
    return (vars(module).get("__file__") or "") if isinstance(module, ModuleType) else ""


@functools.cache
def _relative(file: str, root: Path) -> str:
    return os.path.relpath(file, root) if Path(file).anchor == root.anchor else file


@functools.cache
def _imported(file: str, digest: str) -> set[str]:
    """Every word on a line that has `import` in it. One too many only costs a needless run."""
    lines = re.findall(r"(?m)^.*import.*", Path(file).read_text("utf-8", "replace"))
    return set(re.findall(r"\w+", " ".join(lines)))


@functools.cache
def _distributions() -> Any:
    from importlib.metadata import packages_distributions

    return packages_distributions()


@functools.cache
def _version(distribution: str) -> str:
    from importlib.metadata import distributions

    return next((each.version for each in distributions(name=distribution)), "")
