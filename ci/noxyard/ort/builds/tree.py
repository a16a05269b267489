"""Manages a build tree: prepares it for build.py, collects the results, and packs or unpacks it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from noxyard.core.files import (
    GIB,
    read_own_json,
    remove_tree,
    sha256_file,
    shipped_folder,
    size_text,
    write_json,
)
from noxyard.core.network.zips import open_zip
from noxyard.core.records import MANIFEST_NAME, Manifest
from noxyard.core.text import plural
from noxyard.core.verdict import Context, Subject, Verdict
from noxyard.errors import NoxyardError

FORMAT = 1
SOURCE_LINK = "source"
OUTPUTS = "outputs"
_RECORD = "noxyard-sources.json"
_PACKAGE_COMPLETE = "noxyard-package-is-whole"
"""This file exists from the end of a build that made a wheel until the next build starts."""
# setup.py and CMake copy the package into these folders, and neither ever removes a file.
_PACKED = ("build", "dist")
_STAGED = "onnxruntime"


def prepare(
    ctx: Context,
    tree: Path,
    config: str,
    source: Path,
    listing: Path,
    toolchain: Sequence[Path | str],
    clean: bool,
    link_source: bool,
) -> None:
    """Remove whatever could make the next build's wheel stale or incomplete.

    `toolchain` holds files and digests. When one of them has changed, the whole tree is emptied.
    """
    record, folder = read_own_json(tree / _RECORD), tree / config
    tools = [each if isinstance(each, str) else sha256_file(each) for each in toolchain]
    if clean or (record.get("format"), record.get("toolchain")) != (FORMAT, tools):
        if record and not clean:
            ctx.log("The tree starts again, because a compiler or a toolchain file changed.")
        for entry in tree.iterdir():
            _remove(entry)
        record = {}

    built, sources = record.get("sources", {}), json.loads(listing.read_bytes())
    changed = [name for name in sources if built.get(name, sources[name]) != sources[name]]
    if _has_incomplete_vcpkg(tree):
        ctx.log("The clone of vcpkg was interrupted, so build.py will make it again.")
        _remove(tree / "vcpkg")
    names = hashlib.sha256(json.dumps(list(sources)).encode()).hexdigest()
    same_files = (tree / _PACKAGE_COMPLETE).exists() and record.get("names") == names
    _remove(tree / _PACKAGE_COMPLETE)
    stale = [folder / name for name in _PACKED]
    if not (same_files and refresh_staged(folder, source, changed)):
        # The Python sources are copied into the package only when the extension is linked.
        stale += [folder / _STAGED, *folder.glob("onnxruntime_pybind11_state.*")]
    # Without Ninja's log, `outputs` would match the old library too.
    if "VERSION_NUMBER" in changed:
        stale += [*folder.glob("libonnxruntime*.so*"), *folder.glob("libonnxruntime*.dylib")]
    for entry in stale:
        _remove(entry)
    if link_source:
        _remove(tree / SOURCE_LINK)
        (tree / SOURCE_LINK).symlink_to(source.resolve())
    record = {"format": FORMAT, "toolchain": tools, "sources": sources, "names": names}
    write_json(tree / _RECORD, record)


def needs_preparing(tree: Path, config: str) -> str:
    """Return why `prepare` must run although its inputs are unchanged, or ""."""
    if leftover := next((tree / config / "dist").glob("*.whl"), None):
        return f"{leftover.name} was left in the build tree"
    if _has_incomplete_vcpkg(tree):
        return "the clone of vcpkg was interrupted"
    return ""


def finish(tree: Path, folder: Path, wheel: bool, outputs: Sequence[str], out: Path) -> Verdict:
    """Put the wheel, if one was wanted, and the files that `outputs` match into `out`."""
    taken, dead = 0, _dead_outputs(folder) if outputs else set()

    def dead_among(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in dead]

    for pattern in outputs:
        if not (matches := sorted(set(folder.glob(pattern)) - dead)):
            return Verdict(
                False, f"The build made nothing that fits {pattern}. Correct build.outputs."
            )
        for match in matches:
            copy = out / OUTPUTS / match.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            _remove(copy)
            # A link to another match stays a link. Any other would dangle, so its target is copied.
            if match.is_symlink() and match.parent / match.readlink() in matches:
                copy.symlink_to(os.path.relpath(match.parent / match.readlink(), match.parent))
            elif match.is_dir():
                shutil.copytree(match, copy, ignore=dead_among)
            else:
                shutil.copy(match, copy)
        taken += len(matches)
    if not wheel:
        return Verdict(True, f"built, with {plural(taken, 'output')}" if taken else "built")
    (tree / _PACKAGE_COMPLETE).touch()
    return take_wheel(folder, out)


def _dead_outputs(folder: Path) -> set[Path]:
    """Return the files that Ninja once made in `folder`, and that the build no longer has.

    They are those that `ninja -t cleandead` would remove. That command cannot be run here, since
    the build's Ninja may be in a container. Other generators keep no such log.
    """
    if not re.search(
        rb"(?m)^CMAKE_GENERATOR:INTERNAL=Ninja\r?$", _content(folder / "CMakeCache.txt")
    ):
        return set()
    rows = (line.split("\t") for line in os.fsdecode(_content(folder / ".ninja_log")).splitlines())
    made = {row[3] for row in rows if len(row) == 5}
    declared = _declared_paths(os.fsdecode(_content(folder / "build.ninja")))
    # The log also has a custom command's output by its full path, and always uses forward slashes.
    dead = made - {name.replace("\\", "/") for name in declared}
    return {folder / name for name in dead if not Path(name).is_absolute()}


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


def _has_incomplete_vcpkg(tree: Path) -> bool:
    """Return whether vcpkg's clone was interrupted, which build.py would not notice.

    Git writes the index last.
    """
    clone = tree / "vcpkg"
    return clone.exists() and not (clone / ".git" / "index").exists()


def _remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        remove_tree(entry)
    else:
        entry.unlink(missing_ok=True)


# Packing a tree for `build.pack_tree`, and unpacking it for `ort_tests`, perhaps elsewhere.

ARCHIVE = "build-tree.tar.gz"
_LARGEST_ZIP = 256 * GIB
_FORMS = "ort_tests.tree takes the artifact of build.pack_tree: its folder, its zip or its tar.gz."
_SAME_BUILD = "Pass the --build and the settings that it was built with."


def pack(ctx: Context, folder: Path) -> None:
    """Write an archive of the tree, pruned as in ONNX Runtime's CI. The tree is not changed."""
    import tarfile

    executables: list[str] = []
    dead = _dead_outputs(folder)

    def keep(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        ctx.progress(len(archive.getmembers()), None)
        parts = tuple(entry.name.split("/")[1:])
        if parts[:1] in (("onnxruntime",), ("pybind11",), ("models",), ("perms.txt",)):
            return None
        if parts[:1] == ("_deps",) and parts[1:2] not in ((), ("onnx-src",)):
            return None
        if folder.joinpath(*parts) in dead:
            return None
        if entry.isfile() and entry.mode & 0o111:
            executables.append("/".join((".", *parts)))
        return entry

    with tarfile.open(ctx.out / ARCHIVE, "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name, filter=keep)
        perms = ctx.out / "perms.txt"
        perms.write_bytes(b"".join(os.fsencode(name) + b"\n" for name in executables))
        archive.add(perms, f"{folder.name}/perms.txt")


def find_packed(path: Path) -> tuple[Path, Path | None]:
    """Return the file that holds the tree, and the folder or zip that holds its wheel, if any."""
    if path.is_dir():
        found = sorted(path.rglob(ARCHIVE))
        if len(found) != 1:
            raise NoxyardError(f"{path} has {len(found)} files named {ARCHIVE}.", _FORMS)
        return found[0], path if any(path.rglob("*.whl")) else _wheel_of_same_run(found[0].parent)
    if not path.is_file():
        raise NoxyardError(f"There is no {path}.", _FORMS)
    if _is_tar(path):
        return path, None
    with open_zip(path, limit=_LARGEST_ZIP) as zipped:
        zipped.find(ARCHIVE)
        return path, path if zipped.matching("*.whl") else None


def unpack(ctx: Context, file: Path, tree: Path, config: str, cuda: bool) -> None:
    """Unpack `file` over an emptied `tree`. Raise if it is not the expected kind of build."""
    import tarfile

    def safe(member: tarfile.TarInfo, into: str) -> tarfile.TarInfo | None:
        ctx.progress(member.offset, None)
        top = member.name.partition("/")[0]
        try:
            kept = tarfile.data_filter(member, into)
        except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError):
            ctx.log(f"The link {member.name} leads out of the tree, and is left out.")
            return None
        if top != config:
            raise NoxyardError(f"{file.name} holds {top!r}, not a {config} build.", _SAME_BUILD)
        return kept

    for entry in tree.iterdir():
        _remove(entry)
    if not _is_tar(file):
        with open_zip(file, limit=_LARGEST_ZIP) as zipped:
            file = zipped.extract(zipped.find(ARCHIVE), ctx.tmp / ARCHIVE)
    try:
        with tarfile.open(file, "r:gz") as archive:
            archive.extractall(tree, filter=safe)
    except (tarfile.TarError, EOFError, zlib.error, OSError, KeyError) as error:
        raise NoxyardError(f"Cannot unpack {file.name}: {error}.", "Copy it again.") from None
    if not (cache := tree / config / "CMakeCache.txt").is_file():
        raise NoxyardError(f"{file.name} holds no build tree.", _FORMS)
    if bool(re.search(rb"^onnxruntime_USE_CUDA:\w+=ON", cache.read_bytes(), re.M)) != cuda:
        raise NoxyardError(
            f"The tree was built {'without' if cuda else 'with'} CUDA.",
            f"{_SAME_BUILD} That of build_wheel_cuda needs ort_tests.provider=cuda.",
        )


def _is_tar(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(2) == b"\x1f\x8b"


def _wheel_of_same_run(artifact: Path) -> Path | None:
    """Given the artifact `NAME-tree`, return the artifact `NAME` if it has that run's wheel."""
    both = (artifact, other := artifact.parent / artifact.name.removesuffix("-tree"))
    if not (all((each / MANIFEST_NAME).is_file() for each in both) and any(other.glob("*.whl"))):
        return None
    return other if Manifest.read(artifact).run == Manifest.read(other).run else None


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
    touched: list[PurePosixPath] = []  # These are changed in other ways, such as by appending.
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


# Finding the files that a build read in CMake's and Ninja's records, for builds that cannot be
# traced.

# Python's own files are covered by the environment's key, and their paths differ between users.
_PYTHON = re.compile(r"/include/python3|/libpython3")
_COMPILER = re.compile(r'^set\(CMAKE_(?:C|CXX|CUDA)_COMPILER "(.*)"\)$', re.MULTILINE)
_LINK_FOLDERS = re.compile(r'^set\(CMAKE_\w+_IMPLICIT_LINK_DIRECTORIES "(.*)"\)$', re.MULTILINE)
_LINK_FLAG = re.compile(r"""[\s,]"?-([lL]) ?("[^"]+"|[^\s",]+)""")


def files_read(folder: Path, mounts: Mapping[str, str] | None) -> Iterator[str]:
    """Yield the host's paths of the headers, libraries, CMake files and compilers of a build.

    For a container, `mounts` maps its paths to the user's folders. Its image covers all other
    paths.
    """
    rules = os.fsdecode(_content(folder / "build.ninja"))
    probes = sorted(folder.glob("CMakeFiles/*/CMake*Compiler.cmake"))
    probed = "\n".join(os.fsdecode(file.read_bytes()) for file in probes)
    libraries = set(_libraries_by_name(rules, probed))
    names = {*_compiled_inputs(folder), *_declared_paths(rules), *_COMPILER.findall(probed)}
    ours = (folder.parent, folder.parent.resolve(), shipped_folder("scripts"))
    for name in names | libraries:
        path = None if _PYTHON.search(name) else _on_host(name, mounts)
        if path and path.is_relative_to(folder.parent / SOURCE_LINK):
            path = path.resolve()
        if (
            path
            and not any(map(path.is_relative_to, ours))
            and (name in libraries or path.is_file())
        ):
            yield str(path)


def _on_host(name: str, mounts: Mapping[str, str] | None) -> Path | None:
    if mounts is None:
        return Path(name) if Path(name).is_absolute() else None
    path = PurePosixPath(name)
    target = (
        max(filter(path.is_relative_to, mounts), key=len, default=None) if name[:1] == "/" else None
    )
    return Path(mounts[target], path.relative_to(target)) if target else None


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _libraries_by_name(rules: str, probed: str) -> Iterator[str]:
    """Yield each path at which the linker may find a library that a flag names as `-lNAME`."""
    flags = {(kind, text.strip('"')) for kind, text in _LINK_FLAG.findall(rules)}
    folders = {text for kind, text in flags if kind == "L"}
    folders |= {
        each for found in _LINK_FOLDERS.findall(probed) for each in found.split(";") if each
    }
    for name in (text for kind, text in flags if kind == "l"):
        files = [name[1:]] if name[:1] == ":" else [f"lib{name}.{e}" for e in ("so", "a", "dylib")]
        yield from (f"{each}/{file}" for each in folders for file in files)


def _compiled_inputs(folder: Path) -> Iterator[str]:
    """Yield the headers that Ninja has recorded in its binary log of dependencies."""
    data, at = _content(folder / ".ninja_deps"), len("# ninjadeps\n") + 4
    while at + 4 <= len(data):
        (word,) = struct.unpack_from("<I", data, at)
        start, at = at + 4, at + 4 + (word & 0x7FFFFFFF)
        if word >> 31 == 0:  # A padded path, then a checksum.
            yield os.fsdecode(data[start : at - 4].rstrip(b"\0"))


def _declared_paths(rules: str) -> Iterator[str]:
    """Yield each path in Ninja's `build` statements: outputs, libraries and CMake's own files."""
    for line in rules.splitlines():
        if line.startswith("build "):
            for word in re.findall(r"(?:\$.|[^ :$])+", line):
                yield re.sub(r"\$(.)", r"\1", word) if "$" in word else word
