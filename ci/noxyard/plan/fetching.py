"""The functions behind `Plan.download`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from noxyard.model.context import Context

if TYPE_CHECKING:
    from noxyard.transfer.download import Downloads

LOCKED = ".locked"


def download(
    ctx: Context, url: str | Path, name: str, sha256: str | None, lock: Path, options: Downloads
) -> None:
    from noxyard.transfer.download import fetch
    from noxyard.transfer.lockfile import known_sha256, shown

    if fetch(ctx, str(url), name, sha256, lock, options):
        ctx.keep_private(f"{shown(str(url))}, which was downloaded with a login")
    if not sha256 and isinstance(url, str):
        (ctx.out / LOCKED).write_text(known_sha256(lock, url) or "")


def lock_changed(locked: Path, url: str, lock: Path) -> str:
    """The first download writes the lock's entry, so that cannot be part of the key."""
    from noxyard.transfer.lockfile import known_sha256

    same = locked.read_text() == known_sha256(lock, url)
    return "" if same else f"{lock.name} does not have this file's checksum"
