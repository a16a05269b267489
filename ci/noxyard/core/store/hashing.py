"""Computes digests of files and folders from their contents, with a `stat` cache for speed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from noxyard.core.files import (
    TICK_NS,
    Stats,
    is_stable,
    read_cache_file,
    sha256_file,
    signature_of,
    stat_all,
    walk,
    write_cache_file,
)
from noxyard.errors import NoxyardError

MISSING = "missing"
MOST_LINKED = 500_000


class Snapshot(NamedTuple):
    digest: str
    """A digest of the names, contents and execute bits."""
    signature: str
    """A digest of the `stat` results. It differs after any write, even one that was undone."""
    stable: bool = False
    """False if a file is so new that a further write might leave its times as they are."""


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def behind_links(
    root: Path, stats: Stats, left_out: Collection[str], check: Callable[[], None]
) -> Stats:
    """Return the files below the folders that symbolic links point to, if `stats` lacks them."""
    found: Stats = {}
    if not (waiting := deque(_links(stats))):
        return found
    top = root.resolve()
    known = {top / folder for folder in _folders_of(stats)}
    followed: set[Path] = set()
    passed_over = {*left_out, str(top)}
    while waiting:
        check()
        link = waiting.popleft()
        target = Path(os.path.realpath(root / link))
        if target in known or not target.is_dir() or followed & {target, *target.parents}:
            continue
        names = list(islice(_checked(walk(target, passed_over), check), MOST_LINKED + 1))
        if len(found) + len(names) > MOST_LINKED:
            raise NoxyardError(
                f"The link {root / link} leads to more than {MOST_LINKED:,} files.",
                "Remove it, or leave it out of the step's inputs.",
            )
        followed.add(target)
        passed_over.add(str(target))
        linked = (f"{link}/{name}" for name in sorted(names))
        found |= (more := stat_all(root, _checked(linked, check)))
        waiting += _links(more)
    return found


def _folders_of(names: Iterable[str]) -> set[str]:
    folders = {""}
    for name in names:
        folder = name
        while (folder := folder.rpartition("/")[0]) not in folders:
            folders.add(folder)
    return folders


def _checked(names: Iterable[str], check: Callable[[], None]) -> Iterator[str]:
    """Yield the names, and check for cancellation after every thousand."""
    rest = iter(names)
    while batch := list(islice(rest, 1000)):
        check()
        yield from batch


def _links(stats: Stats) -> list[str]:
    return [name for name, each in stats.items() if stat.S_ISLNK(each[0])]


class Hasher:
    """Digests files, and reads one again only if its `stat` result has changed."""

    def __init__(
        self,
        folder: Path,
        *,
        read_only: bool,
        check: Callable[[], None],
        left_out: Collection[str] = (),
    ) -> None:
        self.left_out = left_out
        """The folders and names to skip in a folder that a link points to."""
        self._folder = folder
        self._read_only = read_only
        self._check = check

    def snapshot(
        self, root: Path, names: Callable[[], Iterable[str]], *, follow: bool = True
    ) -> Snapshot:
        """Digest the files, whose `names` must be sorted. With `follow`, include links' targets."""
        return self._scan(root, names, follow, listing=False)[0]

    def listing(
        self, root: Path, names: Callable[[], Iterable[str]], *, follow: bool = True
    ) -> dict[str, str]:
        return self._scan(root, names, follow, listing=True)[1]

    def of_files(self, name: str, files: Mapping[str, os.stat_result]) -> dict[str, str]:
        """Return the digests of files in any folders. They are cached together under `name`."""
        began, file = time.time_ns(), self._folder / digest_of(name)[:32]
        known = _cached_entries(file)
        digests, new = {}, {}
        for path, found in files.items():
            now = (found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
            try:
                digests[path] = self._content(path, now, known.get(path))
            except OSError:
                digests[path] = "unreadable"
                continue
            if known.get(path) != [*now, digests[path]] and is_stable(now, began):
                new[path] = [*now, digests[path]]
        if new and not self._read_only:
            write_cache_file(file, "-", digest_of(name), known | new)
        return digests

    def assume_digest(self, root: Path, digest: str, *, follow: bool) -> None:
        """Cache the digest of a folder that was just verified, so that it is not read again."""
        stats = stat_all(root, sorted(walk(root)), follow=follow)
        time.sleep(TICK_NS / 1e9)
        if all(is_stable(each, time.time_ns()) for each in stats.values()):
            write_cache_file(self.cache_file(root), signature_of(stats), digest, {})

    def cache_file(self, root: Path) -> Path:
        return self._folder / digest_of(str(root))[:32]

    def _scan(
        self, root: Path, names: Callable[[], Iterable[str]], follow: bool, *, listing: bool
    ) -> tuple[Snapshot, dict[str, str]]:
        try:
            began = time.time_ns()
            stats = stat_all(root, _checked(names(), self._check), follow=follow)
            stats |= behind_links(root, stats, self.left_out, self._check) if follow else {}
            if not stats and not root.is_dir():
                return Snapshot(MISSING, MISSING), {}
            signature = signature_of(stats)
            # An unchanged folder needs only the first line, and the rest can be large.
            with contextlib.suppress(OSError, ValueError), self.cache_file(root).open("rb") as file:
                saved, digest, _ = file.readline().decode().split()
                if saved == signature and not listing:
                    return Snapshot(digest, signature, stable=True), {}
            known = _cached_entries(self.cache_file(root))
            contents = {
                name: self._content(
                    f"{root}{os.sep}{name}" if name else str(root), each, known.get(name)
                )
                for name, each in stats.items()
            }
        except OSError as error:
            raise NoxyardError(
                f"Cannot read {error.filename or root}: {error.strerror}.", "Check its permissions."
            ) from None
        digest = digest_of(
            [(name, contents[name], _executable(each[0])) for name, each in stats.items()]
        )
        entries = {n: [*each, contents[n]] for n, each in stats.items() if is_stable(each, began)}
        stable = len(entries) == len(stats)
        if not self._read_only:
            write_cache_file(self.cache_file(root), signature if stable else "-", digest, entries)
        return Snapshot(digest, signature, stable), contents

    def _content(self, path: str, now: tuple[int, ...], known: list[object] | None) -> str:
        if known and tuple(known[:-1]) == now:
            return str(known[-1])
        self._check()
        try:
            if stat.S_ISLNK(now[0]):
                return digest_of(["link", os.readlink(path)])  # noqa: PTH115
            return sha256_file(path) if stat.S_ISREG(now[0]) else digest_of(stat.S_IFMT(now[0]))
        except FileNotFoundError:
            return MISSING


def _cached_entries(file: Path) -> dict[str, list[object]]:
    """Return each cached file's `stat` results, followed by its digest."""
    return saved[2] if (saved := read_cache_file(file)) else {}


def is_cache_file(folder: Path, name: str) -> bool:
    """Return whether a `Hasher` or a `Memo` wrote this file, judging by its name and first line."""
    with contextlib.suppress(OSError), (folder / name).open("rb") as file:
        return len(name) == 32 and bool(re.fullmatch(rb"\S+ \w{64} \w{64}\n", file.readline(200)))
    return False


def _executable(mode: int) -> bool:
    return stat.S_ISREG(mode) and bool(mode & stat.S_IXUSR)


_BESIDE_PROGRAMS = (
    *("../lib", "../lib64", "../include", "../lib/*-linux-*", "../lib/python3*/*-packages"),
    *("Lib/site-packages", "../Lib/site-packages"),
)
# Windows has logs and counters in the folders of its PATH too.
_SOFTWARE = r"(?i)[^.]+[\d.]*|.*\.(so[.\d]*|dylib|dll|exe|pyd|a|lib|h|hpp|py|pth)"


def installed_software() -> str:
    """Return a digest that changes when a program, a library or a Python package is installed.

    It looks beside each folder of the PATH, where apt, Homebrew, conda and pip put their files.
    """
    folders: set[Path] = set()
    for programs in map(Path, filter(os.path.isabs, os.get_exec_path())):
        with contextlib.suppress(OSError):
            folders |= {programs, *(f for each in _BESIDE_PROGRAMS for f in programs.glob(each))}
    found: dict[str, object] = {}
    for folder in set(map(os.path.realpath, folders)):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in (each for each in entries if each.name != "__pycache__"):
                with contextlib.suppress(OSError):
                    if entry.is_dir():  # A package's version is in its name, or its link's target.
                        found[entry.path] = entry.is_symlink() and str(Path(entry.path).resolve())
                    elif re.fullmatch(_SOFTWARE, entry.name):
                        found[entry.path] = entry.stat().st_size, entry.stat().st_mtime_ns
    return digest_of(sorted(found.items()))[:32]
