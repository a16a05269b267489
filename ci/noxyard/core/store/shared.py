"""The shared cache holds steps' outputs in a folder, on a web server or in an S3 bucket.

`SharedCache` is what a run uses, and it treats any failure to read as a miss. `RemoteStore` reads
and writes the entries and archives, and a `Backend` transfers the bytes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import math
import os
import re
import shutil
import stat
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar, cast
from urllib.parse import quote

from noxyard.core.cancel import CancelToken, Task
from noxyard.core.config import CACHE_SIGNING_KEY, CACHE_TOKEN
from noxyard.core.files import GIB, MIB, read_own_json
from noxyard.core.network.access import (
    Network,
    exposed_to,
    shown,
)
from noxyard.core.secrets import Secrets
from noxyard.core.settings import CacheSettings
from noxyard.core.store.backends import (
    UPLOAD_S,
    Backend,
    Counted,
    Denied,
    Folder,
    NotStored,
    Progress,
    Refused,
    Silent,
    Unreachable,
    backend_for,
    check_keys,
    is_signed_by,
    sign_entry,
)
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import CacheEntry, pictures_of
from noxyard.errors import Cancelled, NoxyardError

T = TypeVar("T")
LOOK_UP_S = 8
"""The limit on a whole look-up, since a server may answer one byte at a time."""
STALL_S = 10
"""How long a transfer may take for one MiB."""
LONG_FETCH_S = 600
"""A fetch is abandoned if it would take longer than both this and the step itself."""


class WrittenOnce(NotStored):
    """The cache already has a file of that name, and does not allow overwriting it."""


class Withdrawn(Exception):
    """This key's passing result was withdrawn, because the step failed on a machine that pushes."""


class BadArchive(Exception):
    """The output cannot be shared, or what came from the shared cache cannot be used."""


class SharedCache:
    """One run's use of the shared cache. In its methods, `what` names the step for messages."""

    def __init__(
        self,
        cfg: CacheSettings,
        network: Network,
        secrets: Secrets,
        cancel: CancelToken,
        warn: Callable[[str], None],
    ) -> None:
        self.name = shown(cfg.remote)
        self.from_fork = cfg.push and _is_forks_pull_request()
        self.pushing = cfg.push and not self.from_fork
        self.counts = {"hits": 0, "misses": 0, "pushes": 0}
        self.refusal = ""
        """Why a push was refused. The run finishes its steps, and then fails with this message."""
        self.withdrawn: set[str] = set()
        """The keys that were looked up and found withdrawn."""
        self._secrets, self._cancel, self._warn = secrets, cancel, warn
        self._limit = cfg.remote_max_gib * GIB if cfg.remote_max_gib else float("inf")
        self._tries_left = 3
        self._found: dict[str, CacheEntry | None] = {}
        private_key, token = _credential(CACHE_SIGNING_KEY), _credential(CACHE_TOKEN)
        for each in (private_key, token):
            secrets.add(each)
        check_keys(cfg.public_key, private_key, pushing=self.pushing)
        for name in [n for n in os.environ if n.startswith("AWS_") and not _credential(n)]:
            del os.environ[name]  # boto3 would take an empty one for a value.
        try:
            backend = backend_for(cfg.remote, token, network)
        except (Unreachable, Refused) as error:
            raise NoxyardError(
                f"The shared cache {self.name} cannot be set up: {error}.", "Check its credentials."
            ) from None
        url = backend.url
        if url and not cfg.public_key and (host := exposed_to(url, network.proxies(url))):
            warn(
                f"The shared cache {self.name} is unsigned and reached over plain HTTP, so anybody "
                f"on the way to {host} can forge its results. "
                "Use https://, or set cache.public_key."
            )
        if isinstance(backend, Folder) and self.pushing:
            with contextlib.suppress(OSError):  # The first push reports the error.
                backend.path.mkdir(parents=True, exist_ok=True)
        self.store = RemoteStore(backend, cfg.public_key, private_key)

    def look_up(self, key: str, what: str) -> CacheEntry | None:
        if key not in self._found:
            self._found[key] = None
            if self._tries_left > 0:
                with self._as_miss(what):
                    try:
                        self._found[key] = self._in_time(lambda: self.store.look_up(key))
                    except Withdrawn:
                        self.withdrawn.add(key)
        return self._found[key]

    def forget(self, key: str) -> None:
        """Make the next look-up of this key ask again."""
        self._found.pop(key, None)
        self.withdrawn.discard(key)

    def is_withdrawn(self, entry: CacheEntry, what: str) -> bool:
        """Return whether a locally stored pass has since been withdrawn from the shared cache."""
        if not entry.archive:  # A pusher's own pass must not undo a withdrawal.
            there = self.look_up(entry.key, what)
            if entry.key in self.withdrawn or (there and there.made_by == entry.made_by):
                return entry.key in self.withdrawn
        if (notice := notice_of(entry)) not in self.withdrawn:
            self.look_up(notice, what)
        if notice in self.withdrawn:
            self.withdrawn.add(entry.key)
        return notice in self.withdrawn

    def has_expired(self, entry: CacheEntry, what: str) -> bool:
        """Return whether the cache has lost the archive that its entry names."""
        if self._tries_left > 0:
            with self._as_miss(what):
                return not self.store.has(f"cas/{entry.archive}", self._cancel.check)
        return False

    def fetch(self, entry: CacheEntry, output: Path, what: str, places: Mapping[str, str]) -> bool:
        """Unpack the entry's output as `output`, and return whether all of it arrived."""
        if self._tries_left > 0:
            with self._as_miss(what):
                for name in (each for each in entry.found if each.startswith("place ")):
                    if entry.found[name] != digest_of(places.get(name)):
                        folder = name.removeprefix("place ")
                        raise BadArchive(
                            f"it holds the path of {folder}, which has another path here"
                        )
                self.store.fetch(entry, output, self._cancel.check)
                return True
        self._found[entry.key] = None
        return False

    def push(
        self,
        entry: CacheEntry,
        output: Path,
        what: str,
        damage: Callable[[], str],
        places: Mapping[str, str],
    ) -> None:
        """Upload a step's result. After packing, `damage` says if the output has changed."""

        def work() -> None:
            if entry.size > self._limit:
                raise BadArchive("it is larger than cache.remote_max_gib")
            secrets, check = self._secrets.values, self._cancel.check
            held = places_in(output, places, check) if places else {}
            bound = dataclasses.replace(entry, found=entry.found | held)
            self.store.push(bound, output, secrets, check, damage)
            self.counts["pushes"] += 1
            self.forget(entry.key)

        self._write(work, f"The result of {what} was not shared")

    def withdraw(self, entry: CacheEntry, what: str) -> None:
        def work() -> None:
            self.store.withdraw(entry, self._cancel.check)
            self.forget(entry.key)
            self._warn(f"{what} failed here, so its pass was withdrawn from the shared cache.")

        self._write(work, f"{what} failed here, but its pass is still in the shared cache")

    def _write(self, work: Callable[[], None], otherwise: str) -> None:
        if not self.pushing or self.refusal or self._tries_left <= 0:
            return
        try:
            Task(work).result(self._cancel)
        except (BadArchive, NotStored) as error:
            self._warn(f"{otherwise}: {error}.")
        except OSError as error:  # The step has passed, even if the disk has no room to pack it.
            self._warn(f"{otherwise}: {error.strerror or error}.")
        except Unreachable as error:
            self._count_failure(error)
        except Refused as error:
            remedy = "Check that the server takes PUT at that address"
            if isinstance(error, Denied):
                remedy = "Give credentials that may write there"
            self.refusal = (
                f"The shared cache {self.name} refused a push: {error}. "
                f"{remedy}, or turn cache.push off."
            )

    def hold_back(self, reason: str) -> None:
        """Warn that an output is not pushed. A run shows the same warning only once."""
        self._warn(f"Kept out of the shared cache, with all that is made from it: {reason}.")

    def close(self) -> dict[str, Any]:
        """Trim a folder cache to its size limit, and return the counts for the run's record."""
        backend = self.store.backend
        if isinstance(backend, Folder) and self.counts["pushes"] and self._limit < float("inf"):
            with contextlib.suppress(OSError):
                backend.trim(self._limit)
        return {"remote": self.name, **self.counts}

    def probe(self) -> str:
        """Test a read, and a write if pushing is on. Return what went wrong, or ""."""
        # The empty file is the one whose name every content-addressed server accepts.
        name, backend = f"cas/{hashlib.sha256().hexdigest()}", self.store.backend

        def both() -> None:
            if self.pushing:
                try:
                    self.store.put(name, io.BytesIO(), self._cancel.check)
                except WrittenOnce:
                    self.store.check_writable(self._cancel.check)
            with backend.get(name) as found:
                if self.pushing and found is None:
                    raise Refused("it does not return the file that it accepted")

        try:
            self._in_time(both)
        except (Unreachable, Refused, NotStored) as error:
            return f"{'out of reach' if isinstance(error, Unreachable) else 'it refuses'}: {error}"
        return ""

    def _in_time(self, work: Callable[[], T]) -> T:
        try:
            return Task(work).result(CancelToken(self._cancel.cancelled, LOOK_UP_S))
        except Cancelled:
            self._cancel.check()
            raise Silent(f"no answer in {LOOK_UP_S} s") from None

    @contextlib.contextmanager
    def _as_miss(self, what: str) -> Iterator[None]:
        try:
            yield
        except (BadArchive, NotStored, OSError) as error:
            why = getattr(error, "strerror", None) or error
            self._warn(f"The shared cache's result of {what} was not used: {why}.")
        except Unreachable as error:
            self._count_failure(error)
        except Refused as error:
            suspect = "its credentials" if isinstance(error, Denied) else "cache.remote"
            self._warn(f"The shared cache {self.name} refused a read: {error}. Check {suspect}.")

    def _count_failure(self, error: Unreachable) -> None:
        """Stop using the cache after a few quick failures, or after one timeout."""
        self._tries_left = 0 if isinstance(error, Silent) else self._tries_left - 1
        self._warn(f"The shared cache {self.name} is out of reach ({error}); steps run without it.")


def _credential(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_forks_pull_request() -> bool:
    if os.environ.get("SYSTEM_PULLREQUEST_ISFORK", "").lower() == "true":
        return True
    if not os.environ.get("GITHUB_EVENT_NAME", "").startswith("pull_request"):
        return False
    request = read_own_json(Path(os.environ.get("GITHUB_EVENT_PATH", ""))).get("pull_request", {})
    head, base = ((request.get(side) or {}).get("repo") or {} for side in ("head", "base"))
    # If the event is unreadable or the fork was deleted, assume that it is a fork.
    return not head.get("full_name") or head["full_name"] != base.get("full_name")


# The shared store: entries under `ac/KEY`, and their outputs under `cas/SHA256`.

FORMAT = 1
MOST_ENTRY_BYTES = 32 * MIB


class RemoteStore:
    """Reads and writes signed entries. It raises `BadArchive`, and the backend's errors."""

    def __init__(self, backend: Backend, public_key: str = "", private_key: str = "") -> None:
        self.backend, self.public_key, self.private_key = backend, public_key, private_key
        self._unusable: set[str] = set()
        """The archives that could not be fetched. A push writes over them."""

    def look_up(self, key: str) -> CacheEntry | None:
        """Return the key's entry or None. Raise `Withdrawn` if a notice has replaced it."""
        with self.backend.get(f"ac/{key}") as stream:
            if stream is None:
                return None
            text = stream.read(MOST_ENTRY_BYTES)
        try:
            data = json.loads(text)
            if data["format"] != FORMAT:
                raise BadArchive("it is in another release's format")
            signed = _canonical(data["entry"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise BadArchive("its entry is damaged") from None
        if self.public_key and not is_signed_by(self.public_key, signed, data.get("signature")):
            raise BadArchive("it is not signed with cache.public_key")
        if data["entry"] == {"withdrawn": key}:
            raise Withdrawn
        entry = CacheEntry.from_json(data["entry"])
        if data.get("sha256") != _sha256(signed) or not entry or not _is_sound(entry, key):
            raise BadArchive("its entry is damaged")
        return dataclasses.replace(entry, signer=self.public_key, fetched=False)

    def fetch(self, entry: CacheEntry, output: Path, tick: Callable[[], None]) -> None:
        """Unpack the entry's output as the new folder `output`."""

        def download(progress: Progress, *, again: bool = True) -> None:
            began = False
            try:
                with self.backend.get(f"cas/{entry.archive}") as stream:
                    if stream is None:
                        raise BadArchive("its archive is gone")
                    began, counted = True, cast("IO[bytes]", Counted(stream, progress))
                    unpack_output(counted, _folders(output), entry.archive, entry.size, tick)
            except Exception as error:
                for folder in _folders(output).values():  # The step may need that room.
                    shutil.rmtree(folder, ignore_errors=True)
                if isinstance(error, BadArchive):
                    self._unusable.add(entry.archive)
                # The backend repeats a request, but not one that breaks off in its body.
                if not (again and began and type(error) is Unreachable):
                    raise
                download(progress, again=False)

        _transfer(download, entry.size, tick, max(LONG_FETCH_S, entry.made_by.get("seconds", 0)))

    def has(self, name: str, tick: Callable[[], None]) -> bool:
        """Return whether the file is there. This asks with GET, since a server may lack HEAD."""

        def ask(_: Progress) -> bool:
            with self.backend.get(name) as stream:
                return stream is not None

        return _transfer(ask, 1, tick)

    def put(self, name: str, file: IO[bytes], tick: Callable[[], None]) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        try:
            _transfer(lambda progress: self.backend.put(name, file, progress), size, tick)
        except Refused as error:
            # Write-once servers agree on no status: 400, 403, 405, 409 and 412 all occur.
            if self._surely_has(name, tick):
                raise WrittenOnce(f"the cache does not replace what it has ({error})") from None
            raise

    def check_writable(self, tick: Callable[[], None]) -> None:
        """Store a tiny new file, which a write-once server takes but a read-only login cannot."""
        data = os.urandom(16)
        self.put(f"cas/{_sha256(data)}", io.BytesIO(data), tick)

    def _surely_has(self, name: str, tick: Callable[[], None]) -> bool:
        try:
            return self.has(name, tick)
        except Silent:
            raise
        except (Unreachable, Refused):  # A writer may lack the right to read.
            return False

    def push(
        self,
        entry: CacheEntry,
        output: Path,
        secrets: Sequence[str],
        tick: Callable[[], None],
        damage: Callable[[], str],
    ) -> None:
        """Upload an output and its entry.

        The archive goes first, so that no reader finds an entry without it. For an entry that came
        from the cache, only its archive is put back.
        """
        if shutil.disk_usage(output.parent).free < entry.size:  # Other steps need the room.
            raise BadArchive("this disk has no room to pack it")
        with tempfile.TemporaryFile(dir=output.parent) as file:
            sha256 = pack_output(_folders(output), file, secrets, tick)
            if found := damage():
                raise BadArchive(found)
            if entry.archive not in ("", sha256):
                raise BadArchive("its archive is gone, and the copy here packs differently")
            shared = dataclasses.replace(entry, archive=sha256, size=file.tell())
            if sha256 in self._unusable or not self._surely_has(f"cas/{sha256}", tick):
                with contextlib.suppress(WrittenOnce):  # Another machine was quicker.
                    self.put(f"cas/{sha256}", file, tick)
        if entry.archive:
            return
        try:
            self._put_entry(entry.key, shared.to_json(), tick)
        except WrittenOnce:
            with contextlib.suppress(Withdrawn):
                there = _transfer(lambda _: self.look_up(entry.key), 1, tick)
                if there and (there.archive, there.found) == (sha256, entry.found):
                    return
            self.check_writable(tick)
            raise

    def withdraw(self, entry: CacheEntry, tick: Callable[[], None]) -> None:
        """Overwrite the entry with a withdrawal notice, since a server may not support DELETE.

        A second notice, under a key that is unique to this pass, survives later pushes of the
        entry.
        """
        for key in (notice_of(entry), entry.key):
            with contextlib.suppress(WrittenOnce):
                self._put_entry(key, {"withdrawn": key}, tick)

    def _put_entry(self, key: str, data: object, tick: Callable[[], None]) -> None:
        signed = _canonical(data)
        signature = sign_entry(self.private_key, signed) if self.private_key else None
        whole = {"format": FORMAT, "entry": data, "sha256": _sha256(signed), "signature": signature}
        self.put(f"ac/{key}", io.BytesIO(json.dumps(whole).encode()), tick)


def _transfer(
    work: Callable[[Progress], T], size: int, tick: Callable[[], None], worth_s: float = math.inf
) -> T:
    """Transfer `size` bytes on another thread. Abandon it if it is too slow or `tick` raises."""
    moved, marked, abandoned = 0, 0, False
    start = marked_at = time.monotonic()

    def progress(count: int) -> None:
        nonlocal moved
        moved += max(count, 0)  # boto3 counts backwards before it tries again.
        if abandoned:
            raise Cancelled

    task = Task(lambda: work(progress))
    try:
        while task.is_alive():
            tick()
            now, left = time.monotonic(), size - moved
            if moved - marked >= MIB:
                marked, marked_at = moved, now
                if now - start > STALL_S and left * (now - start) / moved > worth_s:
                    raise BadArchive("fetching it would take longer than the step did")
            # After the last byte, a server may need a while to store the file.
            elif now - marked_at > (STALL_S if left > 0 else UPLOAD_S):
                raise Silent(f"less than 1 MiB moved in {STALL_S} s")
            task.join(0.05)
    finally:
        abandoned = True
    return task.result(CancelToken())


def notice_of(entry: CacheEntry) -> str:
    """Return the key under which the withdrawal of this one pass is written."""
    return _sha256(_canonical(["withdrawn", entry.key, entry.made_by]))


def places_in(output: Path, places: Mapping[str, str], tick: Callable[[], None]) -> dict[str, str]:
    """Return those of `places` whose path appears in a file of the output, as found inputs."""
    wanted = {name: _spellings(folder) for name, folder in places.items()}
    scratch = _spellings(f"{output}.tmp")  # The scratch folder's path is stale on every machine.
    overlap = max(len(text) for texts in (scratch, *wanted.values()) for text in texts)
    # Most folders are inside another one, so a file that lacks the outer path lacks theirs too.
    texts = set().union(*wanted.values())
    outermost = [text for text in texts if not any(e != text and e in text for e in texts)]
    held: set[str] = set()
    for path in (each for each in _entries(output) if each.is_file() and not each.is_symlink()):
        with path.open("rb") as file:
            window = b""
            while data := file.read(MIB):
                tick()
                window = window[-overlap:] + data
                if any(text in window for text in outermost):
                    for text in scratch:
                        window = window.replace(text, b"")
                    held |= {n for n in wanted.keys() - held if any(e in window for e in wanted[n])}
    return {name: digest_of(places[name]) for name in sorted(held)}


def _spellings(folder: str) -> set[bytes]:
    paths = (folder, os.path.realpath(folder))
    forms = ((e, e.replace(os.sep, "/"), json.dumps(e)[1:-1], quote(os.fsencode(e))) for e in paths)
    return {os.fsencode(text) for each in forms for text in each}


def _folders(output: Path) -> dict[str, Path]:
    return {"out": output, "pictures": pictures_of(output)}


def _canonical(data: object) -> bytes:
    return json.dumps(data, sort_keys=True).encode()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_sound(entry: CacheEntry, key: str) -> bool:
    """Return whether an entry is for `key`, has passed, and names no file outside its folders."""
    verdict = entry.verdict
    names = [each.path for each in verdict.pictures] if verdict else []
    names += [part for path in entry.recheck_files for part in path.split("/")]
    made_by = {"run": str, "commit": str | None, "seconds": int | float}
    return (
        entry.key == key
        and bool(re.fullmatch("[0-9a-f]{64}", entry.archive))
        and (verdict is None or verdict.passed is True)
        and all(re.fullmatch(r"(?!\.\.?$)[^/\\:\0]+", str(name)) for name in names)
        and all(isinstance(entry.made_by.get(name), kind) for name, kind in made_by.items())
    )


# An output travels as one tar stream. What is unpacked comes from elsewhere, and is not trusted.


def pack_output(
    folders: Mapping[str, Path], file: IO[bytes], secrets: Sequence[str], tick: Callable[[], None]
) -> str:
    """Write each folder under its name, and return the archive's SHA-256."""
    writer = _Writer(file, secrets, tick)
    with tarfile.open(fileobj=cast("IO[bytes]", writer), mode="w", copybufsize=MIB) as tar:  # type: ignore[call-overload]
        for top, folder in folders.items():
            for path in _entries(folder) if folder.is_dir() else ():
                found = path.lstat()
                member = tarfile.TarInfo(Path(top, path.relative_to(folder)).as_posix())
                member.mode = found.st_mode & 0o777
                if stat.S_ISREG(found.st_mode):
                    member.size = found.st_size
                    with path.open("rb") as content:
                        tar.addfile(member, content)
                    continue
                if stat.S_ISDIR(found.st_mode):
                    member.type = tarfile.DIRTYPE
                elif stat.S_ISLNK(found.st_mode) and _stays_inside(path, folder):
                    member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
                else:
                    raise BadArchive(
                        f"{member.name} is a special file, or a link that leads outside"
                    )
                tar.addfile(member)
    return writer.digest.hexdigest()


def unpack_output(
    stream: IO[bytes], folders: Mapping[str, Path], sha256: str, size: int, tick: Callable[[], None]
) -> None:
    """Unpack into `folders`, which must not exist yet. No archive can write outside them."""
    made: dict[str, tuple[Path, int]] = {}
    links: list[tuple[Path, Path]] = []
    reader = _Reader(stream, size, tick)
    try:
        with tarfile.open(fileobj=cast("IO[bytes]", reader), mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                # Its folder must be one that was made here, so nothing is written through a link.
                parent, _, name = member.name.rpartition("/")
                if not parent and name in folders and member.isdir():
                    path = folders[name]
                elif parent in made and name not in ("", ".", "..") and Path(name).name == name:
                    path = made[parent][0] / name
                else:
                    raise BadArchive(f"{member.name!r} leads out of its folder")
                if member.isdir():
                    path.mkdir()
                    made[member.name] = (path, member.mode)
                elif member.issym():
                    path.symlink_to(member.linkname)
                    links.append((path, folders[member.name.partition("/")[0]]))
                elif member.isreg() and not member.issparse():
                    with path.open("xb") as file:
                        shutil.copyfileobj(cast("Any", tar.extractfile(member)), file, MIB)
                    path.chmod(member.mode & 0o777)
                else:
                    raise BadArchive(f"{member.name!r} is not a file, folder or link")
        while reader.read(MIB):
            pass
    except (tarfile.TarError, FileExistsError, ValueError) as error:
        raise BadArchive(f"its archive is damaged ({error})") from None
    if reader.sha256() != sha256:
        raise BadArchive("its archive does not have the checksum that the entry gives")
    if not made:
        raise BadArchive("its archive is empty")
    for link, folder in links:
        if not _stays_inside(link, folder):
            raise BadArchive(f"the link {link.name!r} leads out of its folder")
    for path, mode in made.values():
        path.chmod(mode & 0o777 | stat.S_IRWXU)


def _entries(folder: Path) -> Iterator[Path]:
    yield folder
    for path in sorted(folder.iterdir()):
        yield from _entries(path) if path.is_dir() and not path.is_symlink() else [path]


def _stays_inside(link: Path, folder: Path) -> bool:
    inside = Path(os.path.realpath(link)).is_relative_to(os.path.realpath(folder))
    return inside and not link.readlink().is_absolute()


class _Writer:
    """Hashes the bytes that it writes, and refuses a secret, even one split between writes."""

    def __init__(self, file: IO[bytes], secrets: Sequence[str], tick: Callable[[], None]) -> None:
        self.digest = hashlib.sha256()
        self.tell = file.tell
        self._file, self._tick, self._tail = file, tick, b""
        self._secrets = [each.encode(errors="surrogateescape") for each in secrets]

    def write(self, data: bytes) -> None:
        self._tick()
        if self._secrets:
            window = self._tail + data
            if any(secret in window for secret in self._secrets):
                raise BadArchive("it holds a secret")
            self._tail = window[-max(map(len, self._secrets)) :]
        self.digest.update(data)
        self._file.write(data)


class _Reader:
    """Presents a stream as a file that seeks forward, since tarfile's stream mode copies twice."""

    def __init__(self, stream: IO[bytes], size: int, tick: Callable[[], None]) -> None:
        self._digest = hashlib.sha256()
        self._hashing: threading.Thread | None = None
        self._stream, self._size, self._tick, self._done = stream, size, tick, 0

    def read(self, count: int) -> bytes:
        if count > 16 * MIB:
            raise BadArchive("its archive has an oversized header")
        data = self._stream.read(count)
        while 0 < len(data) < count and (more := self._stream.read(count - len(data))):
            data += more
        self._done += len(data)
        if self._done > self._size:
            raise BadArchive("its archive is larger than the entry says")
        self._wait()
        if len(data) < MIB:
            self._digest.update(data)
        else:  # Hash on another thread, while this one writes the data and reads the next block.
            self._hashing = threading.Thread(target=self._digest.update, args=(data,))
            self._hashing.start()
        self._tick()
        return data

    def sha256(self) -> str:
        self._wait()
        return self._digest.hexdigest()

    def _wait(self) -> None:
        if self._hashing:
            self._hashing.join()

    def tell(self) -> int:
        return self._done

    def seek(self, position: int) -> None:
        while self._done < position and self.read(min(MIB, position - self._done)):
            pass
