"""Looks after a kept build tree, before and after build.py runs in it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import stat
import struct
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from noxyard.core import frozen
from noxyard.core.facts import identify
from noxyard.core.files import read_own_json, remove_tree, sha256_file, size_text, write_json
from noxyard.core.verdict import Context, Subject, Verdict

FORMAT = 1
SOURCE_LINK = "source"
_RECORD = "noxyard-sources.json"
_PLACES = "noxyard-places.json"
_WHOLE = "noxyard-package-is-whole"
"""There from the end of a build that made a wheel, until the next one starts."""
# setup.py's copies, and CMake's of the package. Neither tool ever removes a file.
_PACKED = ("build", "dist")
_STAGED = "onnxruntime"


def prepare(
    ctx: Context,
    tree: Path,
    config: str,
    scope: Scope,
    source: Path,
    listing: Path,
    toolchain: Sequence[Path | str],
    clean: bool,
    link_source: bool,
) -> None:
    """Make sure that the next build sees every change, which Ninja alone does not.

    `toolchain` holds files and digests. When one of them changes, the tree starts again.
    """
    record, folder = read_own_json(tree / _RECORD), tree / config
    tools = [each if isinstance(each, str) else sha256_file(each) for each in toolchain]
    edited = outside_changes(tree / OUTSIDE_RECORD, folder, scope)
    reason = _moved(tree, scope) or next((f"{name} changed" for name in edited if edited[name]), "")
    if (record.get("format"), record.get("toolchain")) != (FORMAT, tools):
        reason = "the image, a compiler or the build tools changed"
    if clean or reason:
        if record and not clean:
            ctx.log(f"The tree starts again, because {reason}.")
        for entry in tree.iterdir():
            _remove(entry)
        record = {}
    elif edited:
        record_outside_files(folder, scope, time.time_ns(), [tree])

    built, sources = record.get("sources", {}), json.loads(listing.read_bytes())
    changed = [name for name in sources if built.get(name, sources[name]) != sources[name]]
    files = [*(source / name for name in changed), *map(Path, edited)]
    if unseen := _not_newer_than(folder / ".ninja_log", files):
        ctx.log(f"{unseen} changed without a newer time, so every object is checked again.")
        (folder / ".ninja_log").unlink()

    if _has_half_a_vcpkg(tree):
        ctx.log("The clone of vcpkg was interrupted, so build.py will make it again.")
        _remove(tree / "vcpkg")
    names = hashlib.sha256(json.dumps(list(sources)).encode()).hexdigest()
    same_files = (tree / _WHOLE).exists() and record.get("names") == names
    _remove(tree / _WHOLE)
    stale = [folder / name for name in _PACKED]
    if not (same_files and refresh_staged(folder, source, changed)):
        # The Python sources are copied into the package only when the extension is linked.
        stale += [folder / _STAGED, *folder.glob("onnxruntime_pybind11_state.*")]
    for entry in stale:
        _remove(entry)
    if link_source:
        _remove(tree / SOURCE_LINK)
        (tree / SOURCE_LINK).symlink_to(source.resolve())
    write_json(tree / _PLACES, {"places": scope.places})
    # A deleted file stays listed: its object is still here, should it come back.
    record = {"format": FORMAT, "toolchain": tools, "sources": built | sources, "names": names}
    write_json(tree / _RECORD, record)


def needs_preparing(tree: Path, config: str, scope: Scope) -> str:
    """Say why `prepare` has work though its inputs are unchanged, or return ""."""
    if leftover := next((tree / config / "dist").glob("*.whl"), None):
        return f"{leftover.name} was left in the build tree"
    if _has_half_a_vcpkg(tree):
        return "the clone of vcpkg was interrupted"
    return _moved(tree, scope) or first_outside_change(tree / OUTSIDE_RECORD, tree / config, scope)


def finish(tree: Path, config: str, scope: Scope, staged: Path | None, out: Path) -> Verdict:
    """List what the build read, and take its wheel from `staged`, if it was to make one."""
    started = (tree / _RECORD).stat().st_mtime_ns
    record_outside_files(tree / config, scope, started, [tree, out])
    if staged is None:
        return Verdict(True, "built")
    (tree / _WHOLE).touch()
    return take_wheel(staged, out)


def take_wheel(folder: Path, out: Path) -> Verdict:
    """Move the wheel out of the tree, so that no later build can mistake it for its own."""
    wheels = sorted((folder / "dist").glob("*.whl"))
    if not wheels:
        return Verdict(False, "build.py reported success, but made no wheel")
    if len(wheels) > 1:
        return Verdict(False, f"build.py made several wheels: {', '.join(w.name for w in wheels)}")
    wheel = Path(shutil.move(wheels[0], out))
    subject = Subject(wheel.name, sha256_file(wheel), "build")
    return Verdict(True, f"{wheel.name}, {size_text(wheel.stat().st_size)}", subject=subject)


def pack(ctx: Context, folder: Path) -> None:
    """Write the tree as ONNX Runtime's CI prunes it, and leave the tree itself whole."""
    import tarfile

    executables: list[str] = []

    def keep(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        ctx.progress(len(archive.getmembers()), None)
        parts = tuple(entry.name.split("/")[1:])
        if parts[:1] in (("onnxruntime",), ("pybind11",), ("models",), ("perms.txt",)):
            return None
        if parts[:1] == ("_deps",) and parts[1:2] not in ((), ("onnx-src",)):
            return None
        if entry.isfile() and entry.mode & 0o111:
            executables.append("/".join((".", *parts)))
        return entry

    with tarfile.open(ctx.out / "build-tree.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name, filter=keep)
        perms = ctx.out / "perms.txt"
        perms.write_bytes(b"".join(os.fsencode(name) + b"\n" for name in executables))
        archive.add(perms, f"{folder.name}/perms.txt")


def _moved(tree: Path, scope: Scope) -> str:
    """CMake refuses a tree that was configured at another path, or for sources at another."""
    places = read_own_json(tree / _PLACES).get("places")
    return "it or the checkout has moved" if places not in (None, list(scope.places)) else ""


def _has_half_a_vcpkg(tree: Path) -> bool:
    """build.py clones vcpkg only if its folder is missing. Git writes the index last."""
    clone = tree / "vcpkg"
    return clone.exists() and not (clone / ".git" / "index").exists()


def _not_newer_than(stamp: Path, files: Sequence[Path]) -> Path | None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_mtime_ns <= stamp.stat().st_mtime_ns:
                return file
    return None


def _remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        remove_tree(entry)
    else:
        entry.unlink(missing_ok=True)


# Copies edited Python files into a tree's staged package, so that the extension is not relinked.
#
# CMake copies them only after that link. Its commands are read from build.ninja, so the files go
# exactly where the build would put them.

_POST_BUILD = re.compile(
    rb"^build onnxruntime_pybind11_state\.so:.*\n(?:  .*\n)*?  POST_BUILD = (.*)", re.MULTILINE
)
_SOURCE_FOLDER = re.compile(rb"^CMAKE_HOME_DIRECTORY:INTERNAL=(.*)/cmake$", re.MULTILINE)


def refresh_staged(folder: Path, source: Path, edited: Collection[str]) -> bool:
    """Copy edited files into the staged package. Return False if one needs a real build."""
    if not edited:
        return False
    try:
        copies = _copies(folder)
    except (OSError, ValueError):
        return False
    if not set(edited) <= set(copies.values()):
        return False
    for place, name in copies.items():
        shutil.copy(source / name, place)
    return True


def _copies(folder: Path) -> dict[Path, str]:
    """Map each staged file that is a plain copy of a source file to its name in the checkout.

    Raises `ValueError` when the build runs anything but CMake's own file commands.
    """
    commands = _POST_BUILD.search((folder / "build.ninja").read_bytes())
    checkout = _SOURCE_FOLDER.search((folder / "CMakeCache.txt").read_bytes())
    if not (commands and checkout) or b"$" in commands[1]:
        raise ValueError("no plain commands")
    # These are paths as the build sees them, perhaps in a container.
    (_, here), *others = map(shlex.split, os.fsdecode(commands[1]).split(" && "))
    root = os.fsdecode(checkout[1])
    origins: dict[PurePosixPath, PurePosixPath] = {}
    touched: list[PurePosixPath] = []  # By more than a copy, as by appending.
    for _, mode, verb, *words in (each for each in others if each != ["cd", here]):
        paths = [PurePosixPath(os.path.normpath(Path(here, each))) for each in words]
        if mode != "-E":
            raise ValueError("not a file command")
        if verb in ("copy", "copy_if_different"):
            *files, target = paths
            into = (folder / target.relative_to(here)).is_dir()
            origins |= {target / each.name if into else target: each for each in files}
        elif verb != "make_directory":
            touched += paths
    unsure = {
        origin
        for place, origin in origins.items()
        if any(place.is_relative_to(each) or origin.is_relative_to(each) for each in touched)
    }
    return {
        folder / place.relative_to(here): str(origin.relative_to(root))
        for place, origin in origins.items()
        if origin not in unsure and origin.is_relative_to(root) and not origin.is_relative_to(here)
    }


# What a build read outside the checkout: headers, libraries, CMake files and compilers.
#
# No key can name these beforehand. So each build lists them from CMake's and Ninja's own files, and
# its result is used again only where they are all the same.

OUTSIDE_RECORD = "noxyard-outside.json"

# The environment's step answers for its Python, which lies elsewhere for each user.
_PYTHON = re.compile(r"/include/python3|/libpython3")
_COMPILER = re.compile(r'^set\(CMAKE_(?:C|CXX|CUDA)_COMPILER(?:_ARG1)? "(.*)"\)$', re.MULTILINE)


@frozen
class Scope:
    """Where a build stands on this machine. None of it is in a key."""

    mounts: Mapping[str, str] | None
    """A container's folders of the host, by their path there. None for a build on the host."""
    keyed: tuple[str, ...] = ()
    """The host's folders that the key covers, or that noxyard fills."""
    compilers: tuple[str, ...] = ()
    """The identities that the key has."""
    places: tuple[str, ...] = ()
    """The tree's path and the checkout's, unless a container always gives them the same."""

    def on_host(self, name: str) -> str | None:
        if self.mounts is None:
            return name
        path = PurePosixPath(name)
        fitting = [target for target in self.mounts if path.is_relative_to(target)]
        if not fitting:
            return None  # The image's.
        target = max(fitting, key=len)
        return str(Path(self.mounts[target], path.relative_to(target)))


def record_outside_files(
    folder: Path, scope: Scope, started_ns: int, targets: Sequence[Path]
) -> None:
    """List in each of `targets` what the build in `folder` read."""
    known = read_own_json(targets[0] / OUTSIDE_RECORD).get("files", {})
    programs = [command[0] for command in _compilers(folder)]
    only_the_image = scope.mounts == {}
    names = (
        set()
        if only_the_image
        else {*_compiled_inputs(folder), *_declared_inputs(folder), *programs}
    )
    files = {}
    for name in sorted(names):
        path = scope.on_host(name) if name[:1] == "/" or Path(name).is_absolute() else None
        if not path or _PYTHON.search(name) or any(map(Path(path).is_relative_to, scope.keyed)):
            continue
        if Path(path).is_file():
            digest, stamp = _look(path, known.get(name))
            # The build may have read it before it was written, so it counts as changed.
            files[name] = ["", []] if stamp[-1] >= started_ns else [digest, stamp]
    compilers = [each for each in _identities(folder, scope) if each not in scope.compilers]
    for target in targets:
        write_json(
            target / OUTSIDE_RECORD, {"files": files, "programs": programs, "compilers": compilers}
        )


def outside_changes(listing: Path, folder: Path, scope: Scope) -> dict[str, bool]:
    """Map each file that differs from a build's list to whether the tree must be emptied."""
    listed = read_own_json(listing)
    changed = {}
    for name, known in listed.get("files", {}).items():
        path = scope.on_host(name) or name
        if not known[0] or _look(path, known)[0] != known[0]:
            changed[path] = name.endswith(".cmake") or name in listed["programs"]
    # The list may come from another machine, so only this tree's own compilers are run.
    if listed.get("compilers") and not {*listed["compilers"]} <= {*_identities(folder, scope)}:
        changed["the compiler"] = True
    return changed


def first_outside_change(listing: Path, folder: Path, scope: Scope) -> str:
    """Say why the build that left `listing` has to run again, or return ""."""
    return next((f"{name} changed" for name in outside_changes(listing, folder, scope)), "")


def _identities(folder: Path, scope: Scope) -> list[str]:
    return [identify(command) for command in _compilers(folder)] if scope.mounts is None else []


def _look(path: str, known: Any) -> tuple[str, list[int]]:
    """Return a file's digest and `stat` stamp. It is read only if the stamp has changed."""
    try:
        found = Path(path).stat()
        if not stat.S_ISREG(found.st_mode):
            return "", [0]
        stamp = [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        return known[0] if known and known[1] == stamp else sha256_file(path), stamp
    except OSError:
        return "", [0]


def _compilers(folder: Path) -> Iterator[list[str]]:
    """Yield the compilers that CMake chose, which a toolchain file may have worked out."""
    for file in sorted(folder.glob("CMakeFiles/*/CMake*Compiler.cmake")):
        if found := _COMPILER.findall(os.fsdecode(file.read_bytes())):
            yield [found[0], *" ".join(found[1:]).split()]


def _compiled_inputs(folder: Path) -> Iterator[str]:
    """Yield the headers, from the records of paths in Ninja's log of dependencies."""
    file = folder / ".ninja_deps"
    data, at = file.read_bytes() if file.exists() else b"", len("# ninjadeps\n") + 4
    while at + 4 <= len(data):
        (word,) = struct.unpack_from("<I", data, at)
        start, at = at + 4, at + 4 + (word & 0x7FFFFFFF)
        if word >> 31 == 0:  # A padded path, then a checksum.
            yield os.fsdecode(data[start : at - 4].rstrip(b"\0"))


def _declared_inputs(folder: Path) -> Iterator[str]:
    """Yield the libraries that are linked, and the files that CMake read."""
    file = folder / "build.ninja"
    for line in file.read_bytes().splitlines() if file.exists() else ():
        if line.startswith(b"build "):
            for word in re.findall(rb"(?:\$.|[^ :$])+", line):
                yield os.fsdecode(re.sub(rb"\$(.)", rb"\1", word))
