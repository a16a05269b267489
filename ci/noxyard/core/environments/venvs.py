"""Helpers for uv's program, for requirements files, and for the environments that uv makes."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from typing import Protocol

from packaging.utils import canonicalize_name

from noxyard import catalog
from noxyard.core.facts import Facts, Machine
from noxyard.core.files import MIB, read_text, remove_tree, shipped_folder
from noxyard.core.network.access import file_url_path
from noxyard.core.steps import Hint
from noxyard.errors import NoxyardError


class Framework(Protocol):
    """The rules for a machine learning framework, which `catalog.framework()` gives.

    It comes in builds, such as `cpu` and `cu126`, which a version names after its `+`. One that a
    machine has installed fits that machine's GPU, so it is never replaced.
    """

    NAME: str
    NEVER_CUT_OFF: Sequence[str]
    """The packages to which `exclude_newer` never applies."""
    DEPENDENCIES: Sequence[str]
    """The packages that are exempt from `exclude_newer` if uv cannot resolve otherwise."""
    HINTS: Sequence[Hint]
    """Remedies for its errors in any step's log."""

    def includes(self, name: str) -> bool: ...
    def companions(self, names: Collection[str]) -> set[str]: ...
    def build_flag(self, build: str) -> str: ...
    def is_in(
        self, folders: Iterable[Path], build: str, python: str, wanted: Sequence[str]
    ) -> bool: ...
    def gpu_libraries(self, machine: Machine) -> list[Path]: ...


# uv's program, on the host and for a container.

_MANYLINUX = (17, 28, *range(31, 41))


def uv_on_host() -> Path:
    import uv

    return Path(uv.find_uv_bin())


def uv_for_container(facts: Facts, machine: str, cache_dir: Path) -> Path:
    """Return the host's uv if a container can run it, or else the place for one that it can."""
    if facts.system == "linux" and machine == facts.machine:
        return uv_on_host()
    return cache_dir / "folders" / f"uv-{machine}" / "bin" / "uv"


def fetch_uv_arguments(program: Path, machine: str) -> list[str]:
    """Return the arguments with which the host's uv installs a container's uv as `program`."""
    from importlib.metadata import version

    where = ["--python", sys.executable, "--target", str(program.parent.parent)]
    platform = f"--python-platform={machine}-manylinux_2_28"
    return ["pip", "install", *where, platform, f"uv=={version('uv')}"]


def target_flags(target: Machine) -> list[str]:
    """Return the flags that make uv choose packages for a machine that it does not run on."""
    glibc = int(target.system_version.split(".")[1]) if target.system_version else 28
    linux = f"manylinux_2_{max((each for each in _MANYLINUX if each <= glibc), default=17)}"
    system = {"linux": linux, "macos": "apple-darwin", "windows": "pc-windows-msvc"}[target.system]
    return [
        *("--python", sys.executable),
        f"--python-version={target.python.rstrip('+')}",
        f"--python-platform={target.machine}-{system}",
    ]


# Requirements and their files. noxyard reads only what it must, and uv does the rest.

_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_INCLUDES = ("--requirement", "--constraint", "-r", "-c")


def project_name(requirement: str) -> str:
    """Return the normalised name of the package that a requirement asks for."""
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def _lines(file: Path) -> list[str]:
    """Return a file's logical lines, without comments."""
    text = read_text(file, 16 * MIB).replace("\\\n", "") if file.is_file() else ""
    return [each for line in text.splitlines() if (each := re.split(r"(^|\s)#", line)[0].strip())]


def requirement_lines(
    files: Iterable[Path], seen: tuple[Path, ...] = ()
) -> Iterator[tuple[Path, str]]:
    """Yield each line with its file, in the order in which `-r` and `-c` include them."""
    for file in files:
        for line in _lines(file):
            yield file, line
            if (other := _included_by(file, line)) and other.resolve() not in seen:
                yield from requirement_lines([other], (*seen, other.resolve()))


def option_values(files: Iterable[Path], *flags: str) -> list[str]:
    """Return the values that the files give to an option, such as `--extra-index-url`."""
    return [value for _, line in requirement_lines(files) if (value := _option(line, *flags))]


def find_links(files: Iterable[Path]) -> list[str]:
    named = [(file, _option(line, "--find-links", "-f")) for file, line in requirement_lines(files)]
    return [each if "://" in each else str(file.parent / each) for file, each in named if each]


def included_files(files: Iterable[Path]) -> list[Path]:
    """Return the files that these include with `-r` or `-c`, directly or not."""
    return [other for file, line in requirement_lines(files) if (other := _included_by(file, line))]


def missing_files(files: Sequence[Path]) -> list[Path]:
    """Return those of the files, and of the local files that they include, that do not exist."""
    names = ((file, _option(line, *_INCLUDES)) for file, line in requirement_lines(files))
    included = [
        file.parent / name for file, name in names if name and not re.search(r"://|\$", name)
    ]
    return [each for each in (*files, *included) if not each.is_file()]


def companion_files(file: Path) -> list[Path]:
    """Return all files and folders that a requirements file needs in order to be installed."""
    folders = [file_url_path(each) or Path(each) for each in find_links([file])]
    packages = local_packages(line for _, line in requirement_lines([file]))
    return [*included_files([file]), *filter(Path.exists, folders), *packages]


def local_packages(requirements: Iterable[str]) -> list[Path]:
    """Return the wheels and project folders that the requirements name by an absolute path."""
    places = (re.sub(r"^-e\s*|^[\w.\[\],-]+\s*@\s*|\s+;.*", "", each) for each in requirements)
    paths = (file_url_path(each) or Path(each) for each in places)
    return [path for path in paths if path.is_absolute() and path.exists()]


def requirement_variables(files: Iterable[Path]) -> dict[str, str]:
    """Return the variables that the files name as `${NAME}`, if they are set."""
    names = [name for _, line in requirement_lines(files) for name in _VARIABLE.findall(line)]
    return {name: os.environ[name] for name in names if name in os.environ}


def _option(line: str, *flags: str) -> str:
    found = re.fullmatch(rf"(?:{'|'.join(flags)})[\s=]*(.+)", line)
    value = found[1].strip("'\"") if found else ""
    return _VARIABLE.sub(lambda name: os.environ.get(name[1], name[0]), value)


def _included_by(file: Path, line: str) -> Path | None:
    name = _option(line, *_INCLUDES)
    return file.parent / name if name and (file.parent / name).is_file() else None


# The files of a virtual environment, or of a layer over one, once uv has made it.

PACKAGES = "packages.txt"
_SITES = ("Lib/site-packages", "lib/*/site-packages")
_MADE_HERE = re.compile(
    r"~machine\.pth|(_virtualenv|_keep_bytecode)\..*|(bin|Scripts)/.*"
    r"|[^/]*\.dist-info/(?!METADATA).*"
)
# uv's first line for a script, or its three lines for a long or a relative path.
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|.*/python[\d.]*)\n")


def sites(folder: Path) -> list[Path]:
    return [each for pattern in _SITES for each in folder.glob(pattern)]


def _infos(folder: Path) -> list[Path]:
    found = {each.name: each for at in (folder, *sites(folder)) for each in at.glob("*.dist-info")}
    return [found[name] for name in sorted(found)]


def list_packages(folder: Path) -> None:
    """Write `PACKAGES`, which lists an environment's packages and its Python version."""
    lines = sorted("==".join(each.stem.rsplit("-", 1)) for each in _infos(folder))
    if (config := folder / "pyvenv.cfg").exists():
        lines += [
            f"# {each}" for each in config.read_text("utf-8").splitlines() if "version_info" in each
        ]
    (folder / PACKAGES).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def contents(folder: Path, digests: Mapping[str, str]) -> str:
    """Return a digest of the packages' files, without those that name a place or a time.

    `digests` has each file's own. RECORD would not do: a wheel patched by hand keeps its old one.
    """
    digest = hashlib.sha256((folder / PACKAGES).read_bytes())
    prefix = "".join(f"{each.relative_to(folder).as_posix()}/" for each in sites(folder)[:1])
    for path in sorted(each for each in digests if each.startswith(prefix)):
        name = path.removeprefix(prefix)
        if not _MADE_HERE.fullmatch(name) and "/__pycache__/" not in f"/{name}/":
            digest.update(f"{name!a}{digests[path]}".encode())
    return digest.hexdigest()


def free_scripts(layer: Path) -> None:
    """Make a layer's scripts use the Python on the PATH, since its environment may move."""
    for script in filter(Path.is_file, layer.glob("bin/*")):
        with script.open("rb") as file:
            is_python = _SHEBANG.match(file.read(8192))
        if is_python:
            script.write_bytes(_SHEBANG.sub(b"#!/usr/bin/env python\n", script.read_bytes()))


def keep_bytecode(venv: Path) -> None:
    """Make the environment save its packages' bytecode when they are first imported."""
    hook = shipped_folder("scripts") / "machine" / "keep_bytecode.py"
    for site in sites(venv):
        (site / "_keep_bytecode.py").write_bytes(hook.read_bytes())
        (site / "_keep_bytecode.pth").write_text("import _keep_bytecode\n", "ascii")


def keeps_bytecode(venv: Path) -> bool:
    return any((site / "_keep_bytecode.pth").exists() for site in sites(venv))


def put_over(venv: Path, machine: Machine, hidden: Sequence[str]) -> None:
    """Let the environment import what the machine's Python can, after its own packages."""
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in machine.folders]
    lines += [f"import sys; sys.modules[{name!a}] = None\n" for name in hidden]
    for site in sites(venv):
        (site / "~machine.pth").write_text("".join(lines), "ascii")


def write_stand_ins(folder: Path, packages: Mapping[str, str]) -> None:
    """Write empty packages for uv to take as installed. It cannot see into another environment."""
    remove_tree(folder)
    folder.mkdir(parents=True)
    for name, known in packages.items():
        version = known or "0"
        info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


# Resolving as of a date, while an environment's own pins and the framework may be newer.

_NONE = "none"


def cut_off_instant(text: str) -> str:
    """Return a date or time as an instant in UTC. uv would read a date in the local time zone."""
    if text.lower() in ("", _NONE):
        return ""
    try:
        if len(text) == len("2025-03-07"):
            end = date.fromisoformat(text) + timedelta(days=1)
            return f"{end.isoformat()}T00:00:00Z"
        time = datetime.fromisoformat(text.upper().replace("Z", "+00:00"))
    except (ValueError, OverflowError):
        raise NoxyardError(
            f"{text!r} is no date to resolve packages as of.",
            f"Write exclude_newer like 2025-03-07, or as {_NONE}.",
        ) from None
    time = time.astimezone(timezone.utc) if time.tzinfo else time
    return time.strftime("%Y-%m-%dT%H:%M:%SZ")


def date_flags(when: str, exempt: Collection[str]) -> list[str]:
    """Return uv's flags that leave out uploads after `when`, except of the `exempt` packages."""
    names = sorted({*exempt, *catalog.framework().NEVER_CUT_OFF})
    each = [f"--exclude-newer-package={name}=false" for name in names]
    return [f"--exclude-newer={when}", *each] if when else []


def resolve_cut_off(
    when: str,
    pinned: Collection[str],
    complaint: Callable[[list[str]], str],
    needed: Callable[[], Collection[str]],
    warn: Callable[[str], None],
) -> list[str]:
    """Return the flags with which uv can resolve, exempting as few packages as possible.

    `complaint` tries some flags, and gives uv's output if it fails. `needed` names what the
    environment's own packages depend on. One of those is exempted only when uv blames it.
    """
    exempt = set(pinned)
    while said := complaint(date_flags(when, exempt)):
        error = said.partition("No solution found")[2]
        blamed = set(map(project_name, re.findall(r"[\w.-]*\w", error))) - exempt
        more = {name for name in blamed if catalog.framework().includes(name) or name in needed()}
        undated = re.findall(r"(\w[\w.-]*?)-\d\S* is missing an upload date", said)
        dateless = sorted(blamed.intersection(map(project_name, undated)))
        if more:
            exempt |= more
        elif dateless:
            warn(
                f"An index gives no upload date for {', '.join(dateless)}, so the packages were "
                f"resolved as of today, without the cut-off {when}."
            )
            return []
        else:
            break  # The install itself will fail, and say why.
    return date_flags(when, exempt)
