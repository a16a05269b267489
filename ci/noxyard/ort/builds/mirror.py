"""A folder with the archives of `cmake/deps.txt`, from which CMake takes them with no network."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from noxyard.core.network.download import Downloads, receive
from noxyard.core.plan import Plan
from noxyard.core.references import Checkout, Ref, Unkeyed
from noxyard.core.verdict import Context, Verdict
from noxyard.errors import NoxyardError

DEPS_FILE = "cmake/deps.txt"
_EIGEN = "1d8b82b0740839c0de7f1242a3585e3390ff5f33"
# scripts/build/fetched_deps.cmake says why CMake is sent elsewhere for the archive of this hash.
_MOVED = {
    "5ea4d05e62d7f954a46b3213f9b2535bdd866803": (
        f"github.com/eigen-mirror/eigen/archive/{_EIGEN}/eigen-{_EIGEN}.zip",
        "05b19b49e6fbb91246be711d801160528c135e34",
    )
}


def mirror_for(plan: Plan, source: Checkout, folder: Path) -> Ref:
    """Return the folder that CMake gets: the user's, or with a bundle the bundle's copy of it."""
    if plan.inputs.bundle:
        arguments = (archives(source), Unkeyed(folder), Unkeyed(plan.settings(Downloads)))
        what = f"the archives of {DEPS_FILE}"
        return plan.call("build:deps", gather, *arguments, fetches=what, shared=True).out
    if not folder.is_dir():
        plan.lack(
            f"build.deps_mirror names {folder}, which is no folder.",
            "Correct the path, or fill it: add --prefetch DIR to this call.",
        )
    return plan.folder(folder)


def archives(source: Checkout) -> tuple[tuple[str, str], ...]:
    """Return each archive's address, without `https://`, and its SHA-1."""
    lines = re.findall(r"(?m)^[^#;\n]+;https://([^;\s]+);(\w+)", source.read_text(DEPS_FILE) or "")
    return tuple(_MOVED.get(sha1.lower(), (address, sha1.lower())) for address, sha1 in lines)


def gather(
    ctx: Context, wanted: Sequence[tuple[str, str]], mirror: Path, options: Downloads
) -> Verdict:
    """Copy each archive into the step's output. One that the mirror lacks is downloaded into it."""
    downloaded = 0
    for address, sha1 in wanted:
        if not re.fullmatch(r"\w[^\\]*", address) or ".." in PurePosixPath(address).parts:
            raise NoxyardError(f"{DEPS_FILE} has the address https://{address}.", "Correct it.")
        kept, copy = mirror / address, ctx.out / address
        copy.parent.mkdir(parents=True, exist_ok=True)
        if is_new := not kept.exists():
            receive(ctx, f"https://{address}", copy.name, copy, options.network(), None)
        else:
            shutil.copyfile(kept, copy)
        if (found := hashlib.sha1(copy.read_bytes()).hexdigest()) != sha1:
            raise NoxyardError(
                f"{f'https://{address}' if is_new else kept} has SHA-1 {found}, but {DEPS_FILE} "
                f"expects {sha1}.",
                f"Put the right file at {kept}.",
            )
        if is_new:
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copy, partial := kept.with_name(f".{kept.name}.partial"))
            partial.replace(kept)
            downloaded += 1
    return Verdict(True, f"{len(wanted)} archives, of which {downloaded} were downloaded")
