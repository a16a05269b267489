"""Takes a build tree that `build.pack_tree` packed, perhaps on another machine."""

from __future__ import annotations

import re
import zlib
from pathlib import Path

from noxyard.core.files import GIB, remove_tree
from noxyard.core.network.zips import open_zip
from noxyard.core.records import MANIFEST_NAME, Manifest
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError

ARCHIVE = "build-tree.tar.gz"
_LARGEST_ZIP = 256 * GIB
_FORMS = "ort_tests.tree takes the artifact of build.pack_tree: its folder, its zip or its tar.gz."
_SAME_BUILD = "Pass the --build and the settings that it was built with."


def find(path: Path) -> tuple[Path, Path | None]:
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
    """Replace what `tree` holds, and check that it is the kind of build that the plan expects."""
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
        remove_tree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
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
    """A build leaves its wheel in the artifact `NAME`, and its tree in `NAME-tree`."""
    both = (artifact, other := artifact.parent / artifact.name.removesuffix("-tree"))
    if not (all((each / MANIFEST_NAME).is_file() for each in both) and any(other.glob("*.whl"))):
        return None
    return other if Manifest.read(artifact).run == Manifest.read(other).run else None
