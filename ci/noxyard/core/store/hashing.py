"""Digests of files and folders. Content decides; a cache of `stat` results only makes it fast."""

from __future__ import annotations

import contextlib
import hashlib
import json
import marshal
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from noxyard.core.files import sha256_file, walk, write_atomically
from noxyard.errors import NoxyardError

if sys.platform == "win32":
    from noxyard.core import windows

MISSING = "missing"
MOST_LINKED = 500_000
_TICK_NS = 30_000_000

Stats = dict[str, tuple[int, int, int, int, int]]
"""Each file's mode, size, both times and inode, by its relative path."""

T = TypeVar("T")
Answer = tuple[T, list[str] | None]
"""JSON data, and the paths that it depends on, present or not. None means that they are unknown."""


class Snapshot(NamedTuple):
    digest: str
    """A digest of the names, contents and execute bits."""
    signature: str
    """A digest of the `stat` results. It differs after any write, even one that was undone."""


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def stat_all(root: Path | None, names: Iterable[str], *, follow: bool = True) -> Stats:
    """Return the `stat` of each name that exists below `root`. An empty name is `root` itself.

    With no root, the names are whole paths.
    """
    prefix, stats = f"{root}{os.sep}" if root else "", {}
    for name in names:
        path = prefix + name if name else str(root)
        try:
            found = os.lstat(path)
            if follow and stat.S_ISLNK(found.st_mode) and os.path.isfile(path):  # noqa: PTH113
                found = os.stat(path)  # noqa: PTH116 (no Path objects in the hot loop)
            if sys.platform == "win32":
                changed = windows.change_time_ns(path, follow=not stat.S_ISLNK(found.st_mode))
            else:
                changed = found.st_ctime_ns
        except (FileNotFoundError, NotADirectoryError):
            continue
        stats[name] = (found.st_mode, found.st_size, found.st_mtime_ns, changed, found.st_ino)
    return stats


def behind_links(root: Path, stats: Stats, left_out: Collection[str]) -> Stats:
    """Return the files in the folders that links lead to, unless `stats` has them already."""
    found: Stats = {}
    waiting = _links(stats)
    followed = [top := root.resolve()] if waiting else []
    while waiting:
        link = waiting.pop(0)
        target = Path(os.path.realpath(root / link))
        if target != top and target.is_relative_to(top):
            prefix = f"{target.relative_to(top).as_posix()}/"
            known = any(name.startswith(prefix) for name in stats)
        else:
            known = target == top
        if known or not target.is_dir() or any(map(target.is_relative_to, followed[1:])):
            continue
        names = list(islice(walk(target, {*left_out, *map(str, followed)}), MOST_LINKED + 1))
        if len(found) + len(names) > MOST_LINKED:
            raise NoxyardError(
                f"The link {root / link} leads to more than {MOST_LINKED:,} files.",
                "Remove it, or leave it out of the step's inputs.",
            )
        followed.append(target)
        found |= (more := stat_all(root, (f"{link}/{name}" for name in sorted(names))))
        waiting += _links(more)
    return found


def _links(stats: Stats) -> list[str]:
    return [name for name, each in stats.items() if stat.S_ISLNK(each[0])]


class Hasher:
    def __init__(
        self,
        folder: Path,
        *,
        read_only: bool,
        check: Callable[[], None],
        left_out: Collection[str] = (),
    ) -> None:
        self.left_out = left_out
        """The folders and names that are passed over behind a link."""
        self._folder = folder
        self._read_only = read_only
        self._check = check

    def snapshot(
        self, root: Path, names: Callable[[], Iterable[str]], *, follow: bool = True
    ) -> Snapshot:
        """Digest the files, whose `names` must be sorted. With `follow`, links' targets count."""
        return self._scan(root, names, follow, listing=False)[0]

    def listing(self, root: Path, names: Callable[[], Iterable[str]]) -> dict[str, str]:
        return self._scan(root, names, True, listing=True)[1]

    def assume_digest(self, root: Path, digest: str, *, follow: bool) -> None:
        """Take this digest for a folder that was just made and verified, with no second read."""
        stats = stat_all(root, sorted(walk(root)), follow=follow)
        time.sleep(_TICK_NS / 1e9)
        if all(_settled(each, time.time_ns()) for each in stats.values()):
            self._save(root, _signature(stats), digest, {})

    def _save(self, root: Path, signature: str, digest: str, entries: object) -> None:
        _write_cache_file(self.cache_file(root), signature, digest, entries)

    def cache_file(self, root: Path) -> Path:
        return self._folder / digest_of(str(root))[:32]

    def _scan(
        self, root: Path, names: Callable[[], Iterable[str]], follow: bool, *, listing: bool
    ) -> tuple[Snapshot, dict[str, str]]:
        try:
            began = time.time_ns()
            stats = stat_all(root, names(), follow=follow)
            stats |= behind_links(root, stats, self.left_out) if follow else {}
            if not stats and not root.is_dir():
                return Snapshot(MISSING, MISSING), {}
            signature = _signature(stats)
            known: dict[str, list[object]] = {}
            with contextlib.suppress(OSError, ValueError), self.cache_file(root).open("rb") as file:
                settled, digest, seal = file.readline().decode().split()
                if settled == signature and not listing:
                    return Snapshot(digest, signature), {}
                if hashlib.sha256(body := file.read()).hexdigest() == seal:
                    known = json.loads(body)
            contents = {
                name: self._content(root, name, each, known) for name, each in stats.items()
            }
        except OSError as error:
            raise NoxyardError(
                f"Cannot read {error.filename or root}: {error.strerror}.", "Check its permissions."
            ) from None
        digest = digest_of(
            [(name, contents[name], _executable(each[0])) for name, each in stats.items()]
        )
        if not self._read_only:
            entries = {
                n: [*each, contents[n]] for n, each in stats.items() if _settled(each, began)
            }
            self._save(root, signature if len(entries) == len(stats) else "-", digest, entries)
        return Snapshot(digest, signature), contents

    def _content(
        self, root: Path, name: str, now: tuple[int, ...], known: dict[str, list[object]]
    ) -> str:
        if (entry := known.get(name)) and tuple(entry[:-1]) == now:
            return str(entry[-1])
        self._check()
        path = f"{root}{os.sep}{name}" if name else str(root)
        try:
            if stat.S_ISLNK(now[0]):
                return digest_of(["link", os.readlink(path)])  # noqa: PTH115
            return sha256_file(path) if stat.S_ISREG(now[0]) else digest_of(stat.S_IFMT(now[0]))
        except FileNotFoundError:
            return MISSING


class Memo:
    """Remembers slow answers between runs, each for as long as the files behind it are unchanged.

    Asking writes nothing. The engine calls `save` after a real run.
    """

    def __init__(self) -> None:
        self.folder: Path | None = None
        """Where the answers are kept. With none, each question is asked again."""
        self._new: dict[Path, tuple[str, str, object]] = {}

    def answer(self, question: object, ask: Callable[[], Answer[T]], given: object = None) -> T:
        """Return the remembered answer to `question`, or else call `ask`.

        One answer is kept for each question, and it holds only while `given` is the same.
        """
        if self.folder is None:
            return ask()[0]
        file, condition = self.folder / digest_of([question])[:32], digest_of(given)
        with contextlib.suppress(OSError, ValueError):
            head, body = file.read_bytes().split(b"\n", 1)
            signature, *rest = head.decode().split()
            if rest == [condition, hashlib.sha256(body).hexdigest()]:
                value, paths = json.loads(body)
                if _signature(stat_all(None, paths)) == signature:
                    return cast("T", value)
        began = time.time_ns()
        value, paths = ask()
        with contextlib.suppress(OSError):
            stats = stat_all(None, paths or ())
            if stats and all(_settled(each, began) for each in stats.values()):
                self._new[file] = (_signature(stats), condition, (value, paths))
        return value

    def save(self) -> None:
        while self._new:
            file, content = self._new.popitem()
            _write_cache_file(file, *content)


def _write_cache_file(file: Path, signature: str, digest: str, content: object) -> None:
    body = json.dumps(content).encode()
    head = f"{signature} {digest} {hashlib.sha256(body).hexdigest()}\n"
    with contextlib.suppress(OSError):  # A full disk only makes the next run slower.
        write_atomically(file, head.encode() + body)


def is_cache_file(folder: Path, name: str) -> bool:
    """Whether a `Hasher` or a `Memo` wrote this file: its name and its first line show that."""
    with contextlib.suppress(OSError), (folder / name).open("rb") as file:
        return len(name) == 32 and bool(re.fullmatch(rb"\S+ \w{64} \w{64}\n", file.readline(200)))
    return False


def _signature(stats: Stats) -> str:
    # Version 2 writes no back references, which would depend on reference counts.
    return hashlib.sha256(marshal.dumps(stats, 2)).hexdigest()


def _executable(mode: int) -> bool:
    return stat.S_ISREG(mode) and bool(mode & stat.S_IXUSR)


def _settled(entry: tuple[int, ...], began: int) -> bool:
    """Whether another write would have to change the file's times: clocks tick in steps."""
    newest = max(entry[2:4])
    tick = 2_000_000_000 if newest % 10_000_000 == 0 else _TICK_NS
    return newest + tick < began
