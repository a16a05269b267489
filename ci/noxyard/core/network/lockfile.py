"""Reads and writes noxyard.lock, which pins each download's SHA-256 and each model's revision."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from noxyard.core.files import MIB, read_text, write_json
from noxyard.core.network.access import entry_name, is_remote, shown
from noxyard.errors import NoxyardError

FORMAT = 1
NAME = "noxyard.lock"
SHA256 = re.compile("[0-9a-fA-F]{64}")
_SECTIONS = {"downloads": ("sha256", SHA256), "models": ("revision", re.compile("[0-9a-fA-F]{40}"))}


def known_sha256(lock_file: Path, url: str) -> str | None:
    return _known(_read(lock_file), "downloads", entry_name(url)) if is_remote(url) else None


def record(lock_file: Path, url: str, sha256: str) -> str:
    """Pin a download's checksum, unless it is pinned already. Return the pinned checksum."""
    return _add(lock_file, "downloads", entry_name(url), sha256)


def known_revision(lock_file: Path, model_id: str) -> str | None:
    return _known(_read(lock_file), "models", model_id)


def record_revision(lock_file: Path, model_id: str, revision: str) -> str:
    """Pin a hub model's revision, unless it is pinned already. Return the pinned revision."""
    return _add(lock_file, "models", model_id, revision)


def adopt(lock_file: Path, other: Path) -> None:
    """Copy the entries that this lock file lacks from another one."""
    for section, (key, _) in _SECTIONS.items():
        for name, entry in _read(other).get(section, {}).items():
            _add(lock_file, section, name, entry[key])


def _known(lock: dict[str, Any], section: str, name: str) -> str | None:
    entry = lock.get(section, {}).get(name)
    return entry[_SECTIONS[section][0]].lower() if entry else None


def _add(lock_file: Path, section: str, name: str, value: str) -> str:
    lock_file = lock_file.resolve()
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with _alone_in(lock_file.parent):
        lock = _read(lock_file)
        if standing := _known(lock, section, name):
            return standing
        entries = {**lock.get(section, {}), name: {_SECTIONS[section][0]: value}}
        write_json(lock_file, {**lock, section: dict(sorted(entries.items()))})
    return value


def _read(lock_file: Path) -> dict[str, Any]:
    if not lock_file.exists():
        return {"format": FORMAT}
    text = read_text(lock_file, limit=16 * MIB)
    if not text.strip():
        raise NoxyardError(
            f"{lock_file} is empty, so the checksums that it pinned are lost.",
            "Restore it from version control. To trust what is downloaded next, delete it.",
        )
    repair = "Repair it, or restore it from version control."
    try:
        lock = json.loads(text)
    except json.JSONDecodeError as error:
        raise NoxyardError(f"{lock_file}, line {error.lineno}: {error.msg}.", repair) from None
    except (ValueError, RecursionError):
        lock = None
    if isinstance(lock, dict) and isinstance(lock.get("format"), int) and lock["format"] > FORMAT:
        raise NoxyardError(f"{lock_file} was written by a newer noxyard.", "Upgrade noxyard.")
    if not (isinstance(lock, dict) and lock.get("format") == FORMAT):
        raise NoxyardError(f'{lock_file} lacks "format": {FORMAT}.', repair)
    for section, (key, form) in _SECTIONS.items():
        if not isinstance(entries := lock.get(section, {}), dict):
            raise NoxyardError(f'{lock_file}: "{section}" is not an object.', repair)
        for name, entry in entries.items():
            value = entry.get(key) if isinstance(entry, dict) else None
            if not (isinstance(value, str) and form.fullmatch(value)):
                raise NoxyardError(f"{lock_file}: {shown(name)} has no valid {key}.", repair)
    return lock


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Lock a folder against other writers. No lock file remains, as it is usually a checkout."""
    if sys.platform == "win32":
        import filelock

        with filelock.FileLock(folder / ".noxyard.lock.busy"):  # Removed on release.
            yield
    else:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
