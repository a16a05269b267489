"""Finds the code that a step's result depends on.

noxyard's own code is found by following its imports. A project's code is found by asking Python
what it has loaded once the function has run, since a search of the source would miss computed
imports.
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

from noxyard import catalog
from noxyard.core.files import PACKAGE, Answer, Memo, sha256_file, walk
from noxyard.core.store.hashing import digest_of

_LIBRARY = re.compile(r"[\\/](site|dist)-packages[\\/]")
# The formatter gives noxyard's own imports these forms, and a test holds the patterns to them.
_OWN_IMPORT = re.compile(r"\n *(?:from|import) (noxyard[\w.]*)(?: import (\([^)]*|.*))?")
_FOR_TYPES_ONLY = re.compile(r"\nif TYPE_CHECKING:(?:\n(?:    .*)?$)+", re.MULTILINE)
_executed: set[str] = set()


def own_digest(modules: Collection[str], memo: Memo) -> str:
    """Return a digest of the noxyard files that functions in these modules can import.

    If one of the modules is the project's own, that means every file of noxyard.
    """
    own = sorted(name for name in modules if name.partition(".")[0] == "noxyard")
    whole = any(map(is_teams, modules))

    def ask() -> Answer[str]:
        files = _all_own_files() if whole else sorted(reachable_files(own))
        paths = [f"{PACKAGE}{os.sep}{name}" for name in files]
        folders = sorted({os.path.dirname(each) for each in paths})  # noqa: PTH120
        return digest_of([files, [*map(_own_file_digest, files)]]), paths + folders

    return memo.answer(["code", str(PACKAGE), whole or own], ask)


def reachable_files(modules: Collection[str]) -> set[str]:
    """Return the files of noxyard's modules, and of all that they import, in functions too.

    A package's `__init__.py` counts for each module in it. Its own imports are lazy, so they are
    followed only when a name is taken from the package itself. The catalog imports by name what
    the framework and the upstream projects add to every step, so that counts as its import.
    """
    followed, packages, waiting = set(), {"__init__.py"}, list(modules)
    while waiting:
        parts = waiting.pop().split(".")[1:]
        packages |= {"/".join([*parts[:end], "__init__.py"]) for end in range(len(parts))}
        # The last part may be a name within a module.
        name = _file_of_module(parts) or _file_of_module(parts[:-1])
        if name and name not in followed:
            followed.add(name)
            waiting += own_imports(name)
            if name == "catalog.py":
                waiting.append(f"noxyard.{catalog.FRAMEWORK}")
                packages |= {f"{each}/__init__.py" for each in catalog.UPSTREAMS}
    return followed | set(filter(_own_file_digest, packages))


def own_imports(name: str) -> set[str]:
    """Return the dotted names that one of noxyard's files imports from the others."""
    text = _FOR_TYPES_ONLY.sub("", "\n" + (PACKAGE / name).read_text("utf-8"))
    found = set()
    for module, listed in _OWN_IMPORT.findall(text):
        names = re.findall(r"\w+", re.sub(r"#.*| as \w+", "", listed))
        found |= {f"{module}.{each}" for each in names} or {module}
    return found


def _file_of_module(parts: list[str]) -> str | None:
    # Modules have lower-case names, and some file systems would take `Plan.py` for `plan.py`.
    names = ("/".join(parts) + ".py", "/".join([*parts, "__init__.py"]))
    return next((name for name in names if name.islower() and _own_file_digest(name)), None)


def _own_file_digest(name: str) -> str:
    return source_digest(f"{PACKAGE}{os.sep}{name}")


def _all_own_files() -> list[str]:
    left_out = {"__pycache__", "shipped-scripts", "shipped-docker"}
    return sorted(name for name in walk(PACKAGE, left_out) if name.endswith(".py"))


def source_digest(file: str) -> str:
    """Return a file's digest, or "" if it is missing. Each version of a file is read once."""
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


def is_installed(file: str) -> bool:
    return bool(_LIBRARY.search(file))


@functools.cache
def watch() -> None:
    """From now on, also note the files that are run without an import, as runpy does."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            _executed.add(getattr(arguments[0], "co_filename", ""))

    sys.addaudithook(hook)


def loaded(
    root: Path, modules: Collection[str], left_out: tuple[str, ...], since_ns: int
) -> dict[str, str] | None:
    """Return the project's loaded modules, and the libraries that they import, as found inputs.

    `modules` count as the project's even if they are installed as a library. Return None if a file
    has changed since `since_ns`, because the code that ran may then differ from what is on disk.
    """
    packages = {name.partition(".")[0] for name in modules}
    files: dict[str, str] = {}
    for name, file in _files(packages):
        if os.path.isfile(file) and not file.startswith(left_out):  # noqa: PTH113 (never raises)
            files[name or f"-{len(files)}"] = file
    changed = {name: os.stat(file) for name, file in files.items()}  # noqa: PTH116
    if any(max(each.st_mtime_ns, each.st_ctime_ns) > since_ns for each in changed.values()):
        return None
    found = {
        f"module {n} {_relative(file, root)}": source_digest(file) for n, file in files.items()
    }
    imported = {word for file in files.values() for word in _imported(file, source_digest(file))}
    for name in sorted((imported & sys.modules.keys()) - packages - {"nox", "noxyard"}):
        if _LIBRARY.search(_file_of(sys.modules[name])):
            found |= {f"package {each}": _version(each) for each in _distributions().get(name, ())}
    return found


def state_of(root: Path, found: str) -> str:
    """Return the current state of one of the inputs that `loaded` names."""
    kind, _, rest = found.partition(" ")
    if kind == "package":
        return _version(rest)
    # The module's name may now resolve to another file.
    name, _, place = rest.partition(" ")
    spec = PathFinder.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    return source_digest(
        str(_file_of(sys.modules.get(name)) or (spec and spec.origin) or root / place)
    )


def _files(packages: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and file of each of the project's modules. A file run by path has no name."""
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
    """Return every word on a line that has `import`. An extra word only costs a needless run."""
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
