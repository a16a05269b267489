"""Reads, writes and locks files, so that no process ever sees a half-written one."""

from __future__ import annotations

import hashlib
import json
import marshal
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from noxyard.core.cancel import CancelToken
from noxyard.errors import NoxyardError

if sys.platform == "win32":
    from noxyard.core import windows

MIB = 1 << 20
GIB = 1 << 30


def read_text(path: Path, limit: int = MIB) -> str:
    """Read a user's text file of at most `limit` bytes. Drop a BOM, and normalise line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise NoxyardError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > limit:
        raise NoxyardError(
            f"{path} is larger than the limit of {size_text(limit)}.", "Is it the right file?"
        )
    # With no byte-order mark, the NUL bytes that suggest UTF-16 more often mean a binary file.
    encoding = re.sub(r".*-(le|be|sig)", "utf-8", json.detect_encoding(data))
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NoxyardError(
            f"{path}, line {line}: this is not {encoding.upper()} text.",
            "Save it as UTF-8.",
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NoxyardError(f"{path}, line {line}: this is not a text file.", "Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(text)


_PASTED = {
    "\xa0\u200b\u202f": "That line has a non-breaking or invisible space: type it again.",
    "\u2018\u2019\u201c\u201d": "Use straight quotes.",
    "`": "Remove the Markdown fence.",
    "\\": "Put a Windows path in single quotes: 'C:\\data'.",
}


def toml_remedy(text: str, error: Exception) -> str:
    """Return the remedy for a TOML error. Characters pasted from a page are hard to see."""
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    for signs, remedy in _PASTED.items():
        if any(sign in line for sign in signs):
            return remedy
    return "Write KEY = VALUE, with text in quotes."


def file_name(text: str) -> str:
    """Return `text` with `_` in place of each character that some file system would refuse."""
    return re.sub(r"[^\w.+-]", "_", text)


def move(source: Path, target: Path) -> None:
    """Rename a file. On Windows, retry while a reader or a virus scanner has it open."""
    for pause in (0.01, 0.05, 0.2, 0.5, 1, 2, 4) if sys.platform == "win32" else ():
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def write_atomically(path: Path, data: str | bytes) -> None:
    """Replace `path` by rename. Text is written as UTF-8, with its line ends as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.partial")
    try:
        partial.write_bytes(data.encode(errors="replace") if isinstance(data, str) else data)
        move(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def read_own_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that noxyard can make again. Return {} if it is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def sha256_file(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path each costs more than a small file)
        while chunk := file.read(MIB // 4):
            digest.update(chunk)
    return digest.hexdigest()


def walk(root: Path, left_out: Collection[str] = ()) -> Iterator[str]:
    """Yield every file, link and empty folder, unsorted. `left_out` has paths and bare names."""
    folders = [(str(root), "")] if root.is_dir() else []
    if not folders:
        yield ""
    while folders:
        folder, prefix = folders.pop()
        with os.scandir(folder) as scan:
            entries = list(scan)
        if prefix and not entries:
            yield prefix[:-1]
        for entry in entries:
            if left_out and (entry.name in left_out or entry.path in left_out):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append((entry.path, f"{prefix}{entry.name}/"))
            else:
                yield prefix + entry.name


def remove_tree(folder: Path) -> None:
    """Remove a folder that noxyard made, including read-only parts. It may be missing."""
    if folder.is_symlink():  # What it leads to is not noxyard's.
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    folder.chmod(stat.S_IRWXU)
    for parent, folders, files in os.walk(folder):
        # Only Windows looks at a file's own mode, and elsewhere a hard link would share the change.
        for name in folders + (files if sys.platform == "win32" else []):
            if not (entry := Path(parent, name)).is_symlink():
                entry.chmod(stat.S_IRWXU)
    shutil.rmtree(folder)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


# Telling from `stat` that files have not changed.

TICK_NS = 30_000_000

Stats = dict[str, tuple[int, int, int, int, int]]
"""Each file's mode, size, both times and inode, by its relative path."""

T = TypeVar("T")
Answer = tuple[T, list[str] | None]
"""JSON data, and the paths that it depends on, even missing ones. None means they are unknown."""


def stat_all(root: Path | None, names: Iterable[str], *, follow: bool = True) -> Stats:
    """Return the `stat` of each name that exists below `root`. An empty name is `root` itself.

    With no root, the names are whole paths.
    """
    prefix, stats = f"{root}{os.sep}" if root else "", {}
    with _descriptor_of(root) as folder:
        for name in names:
            path = prefix + name if name else str(root)
            try:
                found = os.lstat(name, dir_fd=folder) if folder and name else os.lstat(path)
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


@contextmanager
def _descriptor_of(folder: Path | None) -> Iterator[int | None]:
    """Open a folder if the system can, so that its own path is resolved only once."""
    descriptor = None
    if folder and sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def signature_of(stats: Stats) -> str:
    # Version 2 writes no back references, which would depend on reference counts.
    return hashlib.sha256(marshal.dumps(stats, 2)).hexdigest()


def is_stable(entry: tuple[int, ...], began: int) -> bool:
    """Return whether a file's times are old enough that any write after `began` changes them.

    File systems keep time in ticks, so a second write within one tick would go unnoticed.
    """
    newest = max(entry[2:4])
    tick = 2_000_000_000 if newest % 10_000_000 == 0 else TICK_NS
    return newest + tick < began


class Memo:
    """Caches slow answers between runs, for as long as the files that they depend on are unchanged.

    `answer` writes nothing to disk. The engine calls `save` after a real run.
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
        name, condition = (hashlib.sha256(repr(e).encode()).hexdigest() for e in (question, given))
        file = self.folder / name[:32]
        if (saved := read_cache_file(file)) and saved[1] == condition:
            value, paths = saved[2]
            with suppress(OSError, ValueError):
                if signature_of(stat_all(None, paths)) == saved[0]:
                    return cast("T", value)
        began = time.time_ns()
        value, paths = ask()
        with suppress(OSError):
            stats = stat_all(None, paths or ())
            if stats and all(is_stable(each, began) for each in stats.values()):
                self._new[file] = (signature_of(stats), condition, (value, paths))
        return value

    def save(self) -> None:
        while self._new:
            file, content = self._new.popitem()
            write_cache_file(file, *content)


def read_cache_file(file: Path) -> tuple[str, str, Any] | None:
    """Return what `write_cache_file` was given, or None if the file is missing or damaged."""
    with suppress(OSError, ValueError):
        head, body = file.read_bytes().split(b"\n", 1)
        signature, digest, checksum = head.decode().split()
        if checksum == hashlib.sha256(body).hexdigest():
            return signature, digest, json.loads(body)
    return None


def write_cache_file(file: Path, signature: str, digest: str, content: object) -> None:
    body = json.dumps(content).encode()
    head = f"{signature} {digest} {hashlib.sha256(body).hexdigest()}\n"
    with suppress(OSError):  # A full disk only makes the next run slower.
        write_atomically(file, head.encode() + body)


# Files that come with noxyard.

PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder(name: str) -> Path:
    """Return the folder `scripts` or `docker`, from the installed package or from a checkout."""
    installed = PACKAGE / f"shipped-{name}"
    return installed if installed.is_dir() else PACKAGE.parent.parent / name


def shipped_data(name: str) -> Path:
    return PACKAGE / "data" / name


def shipped_dockerfile(name: str) -> Path:
    return shipped_folder("docker") / f"{name}.Dockerfile"


def refuse_characters(characters: str, reason: str, *paths: Path | None) -> None:
    """Raise if one of `paths` has one of `characters`. `reason` says what would go wrong."""
    for path in filter(None, paths):
        if found := [each for each in characters if each in "".join(path.parts[1:])]:
            raise NoxyardError(
                f"{path} has {found[0]!r} in it, and {reason}.",
                f"Use a path without {' or '.join(map(repr, characters))}.",
            )


# The operating system's file locks, which end with their holder, however it ends.


class Lock:
    """An exclusive lock on a file, which stays in place when the lock is released."""

    def __init__(self, path: Path, mode: int = 0o644) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._mode = path, mode
        self._unlock: Callable[[], None] | None = None

    def take(self) -> bool:
        """Take the lock if it is free. Return whether it is held now."""
        self._unlock = self._unlock or _try_lock(self._path, self._mode)
        return self._unlock is not None

    def wait(self) -> None:
        while not self.take():
            time.sleep(0.005)

    def release(self) -> None:
        unlock, self._unlock = self._unlock, None
        if unlock:
            unlock()

    @contextmanager
    def held(
        self, cancel: CancelToken | None = None, waiting: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """Wait for the lock. Leave `cancel` out only if it is never held for long."""
        if cancel is None:
            self.wait()
        elif not self.take():
            if waiting:
                waiting()
            while not self.take():
                cancel.sleep(0.05)
        try:
            yield
        finally:
            self.release()


if sys.platform == "win32":

    def _try_lock(path: Path, mode: int) -> Callable[[], None] | None:
        """Lock the file and return the function that unlocks it, or None if another holds it."""
        from filelock import FileLock  # A CI job imports this module before that is installed.

        def unlock() -> None:
            lock.release()
            # filelock deletes it, but its presence is how a store and a dead run are found.
            with suppress(OSError):
                path.open("x").close()

        lock = FileLock(path, mode=mode, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except TimeoutError:
            return None
        return unlock

else:

    def _try_lock(path: Path, mode: int) -> Callable[[], None] | None:
        """Lock with `flock` and return the unlock function, or None. filelock is slow to import."""
        import fcntl

        try:  # Linux refuses O_CREAT for another user's file in /tmp.
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, mode)
            with suppress(PermissionError):
                os.fchmod(descriptor, mode)  # Whatever the umask is.

        def unlock() -> None:
            with file:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may still have it open.

        with ExitStack() as unless_locked:
            file = unless_locked.enter_context(os.fdopen(descriptor, "rb", buffering=0))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            if not os.fstat(descriptor).st_nlink:  # Its last holder has deleted it meanwhile.
                return None
            unless_locked.pop_all()
        return unlock


def lock_beside(folder: Path) -> Lock:
    """Return a folder's lock. Its file is outside, so the folder can be removed or replaced."""
    return Lock(folder.with_name(f".{folder.name}.lock"))


def machine_wide_lock(name: str) -> Lock:
    """Return a lock that holds across all users and caches of this machine."""
    folder = Path("/tmp") if os.name == "posix" else Path(tempfile.gettempdir())
    return Lock(folder / f"noxyard-{name}.lock", mode=0o666)
