"""Downloads and verifies files, despite lost connections, stalls and servers that resume badly."""

from __future__ import annotations

import hashlib
import os
import queue
import re
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from noxyard.core.files import MIB, size_text
from noxyard.core.network import lockfile
from noxyard.core.network.access import (
    RETRIES,
    TIMEOUT_S,
    Network,
    NetworkError,
    TransientError,
    file_url_path,
    is_remote,
    login_of,
    shown,
)
from noxyard.core.settings import Settings
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    import requests


class Downloads(Settings, table="downloads"):
    """How noxyard reaches the network: for files, packages, models and the shared cache."""

    require_checksum: bool = False
    """Refuse a download that has no checksum, instead of recording one in noxyard.lock."""

    ca_bundle: Path | None = None
    """Certificates to trust besides those of REQUESTS_CA_BUNDLE and the like, or certifi's."""

    proxy: str = ""
    """A proxy's URL. Unset: HTTPS_PROXY and HTTP_PROXY (best for a password). NO_PROXY holds."""

    timeout: float = TIMEOUT_S
    """Seconds that a server may stay silent before the download is tried again."""

    retries: int = RETRIES
    """How often to try again without getting further. The wait doubles from one second."""

    def network(self) -> Network:
        if self.timeout <= 0:
            raise NoxyardError("downloads.timeout must be more than 0.", "Give it in seconds.")
        return Network(self.ca_bundle, self.proxy, self.timeout, self.retries)


def fetch(
    ctx: Context, url: str, name: str, sha256: str | None, lock_file: Path, options: Downloads
) -> bool:
    """Save the file at `url` (http, https, file or a path) as `ctx.out / name`, and verify it.

    Return whether the request used a login or a token.
    """
    if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
        raise NoxyardError(f"{name!r} is not a file name.", f"Name the file from {shown(url)}.")
    if sha256 and not lockfile.SHA256.fullmatch(sha256):
        raise NoxyardError(f"{sha256!r} is not a SHA-256.", "Give 64 hexadecimal digits.")
    network = options.network()
    remote = is_remote(url)
    expected = sha256.lower() if sha256 else lockfile.known_sha256(lock_file, url)
    if remote and not expected and options.require_checksum:
        raise NoxyardError(
            f"No checksum is known for {shown(url)}, and downloads.require_checksum is set.",
            f"Run once with --set downloads.require_checksum=false, then commit {lock_file}.",
        )

    partial = ctx.out / f".{name}.partial"
    try:
        if remote:
            found, with_login = receive(ctx, url, name, partial, network, expected)
        else:
            with partial.open("wb") as file:
                found, with_login = _copy(ctx, _local_path(url), file), False
        if remote and not expected:
            expected = _record(ctx, lock_file, url, found)
        if expected and found != expected:
            stale = "correct the checksum" if sha256 else f"remove its entry from {lock_file}"
            raise NoxyardError(
                f"{shown(url)} has SHA-256 {found}, but {expected} was expected.",
                f"If the file was meant to change, {stale}.",
            )
        partial.replace(ctx.out / name)
    except OSError as error:
        raise NoxyardError(
            f"Cannot save {shown(url)} in {ctx.out}: {error.strerror}.", "Is the disk full?"
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    ctx.log(f"{name}: {size_text((ctx.out / name).stat().st_size)}, SHA-256 {found}")
    return with_login


def receive(
    ctx: Context, url: str, name: str, partial: Path, network: Network, expected: str | None
) -> tuple[str, bool]:
    """Download the file. Return its SHA-256, and whether a login was used.

    On a mismatch, download it again, and raise unless both copies were complete and equal.
    """
    seen: list[str] = []
    for afresh in (False, True):
        with partial.open("wb") as file:
            download = _Receiver(ctx, url, name, file, network, bool(expected), afresh)
            found = download.run()
        # A server may call a .tar.gz "encoded", or may really have packed a plain file.
        if download.packed and found != expected and (expected or not name.endswith("gz")):
            found = _unpack(ctx, partial) or found
        if expected in (None, found):
            return found, download.with_login
        seen.append(found)
        ctx.log(f"Its SHA-256 is {found}, which is not the expected one.")
    if seen[0] != seen[1] or not download.end_is_marked:
        how = "differently each time" if seen[0] != seen[1] else "with no length, and may be cut"
        raise NoxyardError(
            f"{shown(url)} does not have the expected SHA-256, {expected}. It came {how}.",
            "Check the network and any proxy, and try again.",
        )
    return found, download.with_login


def _unpack(ctx: Context, file: Path) -> str | None:
    """Decompress a file in place and return its new SHA-256, or None if it is not valid gzip."""
    import gzip
    import zlib

    plain = file.with_name(f"{file.name}.plain")
    try:
        with gzip.open(file) as packed, plain.open("wb") as target:
            sha256 = _copy_stream(ctx, packed.read, target, None)
        plain.replace(file)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    finally:
        plain.unlink(missing_ok=True)
    return sha256


def _record(ctx: Context, lock_file: Path, url: str, sha256: str) -> str:
    try:
        sha256 = lockfile.record(lock_file, url, sha256)
    except OSError as error:
        ctx.warn(f"The checksum of {shown(url)} is not recorded: {lock_file}: {error.strerror}.")
    else:
        ctx.log(f"Recorded the checksum in {lock_file}; commit it, and later downloads must match.")
    return sha256


def _local_path(url: str) -> Path:
    if path := file_url_path(url):
        return path
    if "://" in url:
        raise NoxyardError(f"Cannot download {shown(url)}.", "Use http, https, file or a path.")
    return Path(url)


def _copy(ctx: Context, source: Path, file: BinaryIO) -> str:
    if not source.is_file() or not os.access(source, os.R_OK):
        raise NoxyardError(f"{source} is not a file that can be read.", "Check the path.")
    with source.open("rb") as original:
        return _copy_stream(ctx, original.read, file, source.stat().st_size)


def _copy_stream(
    ctx: Context, read: Callable[[int], bytes], target: BinaryIO, size: int | None
) -> str:
    """Copy a stream, report the progress, and return its SHA-256."""
    digest = hashlib.sha256()
    while chunk := read(MIB):
        digest.update(chunk)
        target.write(chunk)
        ctx.progress(target.tell(), size, "bytes")
    return digest.hexdigest()


_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}
_LONGEST_WAIT = 60


class _Receiver:
    """Receives one file over HTTP, in as many requests as it takes."""

    def __init__(
        self,
        ctx: Context,
        url: str,
        name: str,
        file: BinaryIO,
        network: Network,
        verified: bool,
        afresh: bool,
    ) -> None:
        """Prepare a download. With `afresh`, it bypasses any proxy's cache and never resumes."""
        self.ctx, self.url, self.name, self.file, self.network = ctx, url, name, file, network
        self.verified, self.afresh = verified, afresh
        self.packed = False
        self.with_login = bool(login_of(url))
        self.digest = hashlib.sha256()
        self.done = 0
        self.total: int | None = None
        self.version = ""  # The ETag or date that the bytes so far belong to.
        self.end_is_marked = True

    def run(self) -> str:
        self.ctx.log(f"Downloading {shown(self.url)}")
        failures = furthest = 0
        while True:
            try:
                self._attempt()
                break
            except NetworkError as fault:
                failures = 1 if self.done > furthest else failures + 1
                furthest = max(furthest, self.done)
                if not isinstance(fault, TransientError) or failures > self.network.retries:
                    message = f"Cannot download {shown(self.url)}: {fault.cause}."
                    raise NoxyardError(message, fault.remedy) from None
                wait = min(max(2 ** (failures - 1), fault.wait), _LONGEST_WAIT)
                so_far = size_text(self.done)
                self.ctx.log(f"After {so_far}, {fault.cause}. Trying again in {wait} s.")
                self.ctx.sleep(wait)
        if not (self.end_is_marked or self.verified):
            self.ctx.warn(
                f"{shown(self.url)} came with no length or checksum, so a cut would go unnoticed."
            )
        return self.digest.hexdigest()

    def _attempt(self) -> None:
        # Receiving on another thread overlaps it with hashing, and lets a stalled step be stopped.
        with closing(_ahead(self._receive())) as chunks:
            for chunk in chunks:
                self.digest.update(chunk)
                self.done += len(chunk)
                self.ctx.progress(self.done, self.total, "bytes")
        if self.total is not None and self.done < self.total:
            raise TransientError("the server sent only a part")

    def _receive(self) -> Generator[bytes, None, None]:
        import requests
        import urllib3

        try:
            with self.network.session(self.url) as session, self._request(session) as response:
                self._accept(response)
                hops = (*response.history, response)
                self.with_login |= any("Authorization" in hop.request.headers for hop in hops)
                # The bytes as sent: unpacking a Content-Encoding would change a .tar.gz's hash.
                while chunk := response.raw.read1(MIB, decode_content=False):
                    self.file.write(chunk)
                    yield chunk
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise self.network.explain(error) from None

    def _request(self, session: requests.Session) -> requests.Response:
        import requests

        headers = {"Accept-Encoding": "identity"}
        # With neither a checksum nor a version, halves of two different files could be joined.
        if self.afresh:
            headers["Cache-Control"] = "no-cache"
        elif self.done and (self.version or self.verified):
            headers["Range"] = f"bytes={self.done}-"
            if self.version:
                headers["If-Range"] = self.version
        login = requests.utils.get_auth_from_url(self.url)  # Or .netrc would outrank it.
        return session.get(
            self.url, headers=headers, auth=login if any(login) else None, stream=True
        )

    def _accept(self, response: requests.Response) -> None:
        """Decide where in the file this response's body belongs."""
        status, headers = response.status_code, response.headers
        answer = f"the server answered {status}"
        if status in _WORTH_RETRYING:
            wait = headers.get("Retry-After", "")
            raise TransientError(answer, int(wait) if wait.isdecimal() else 0)
        if status in (401, 403, 407):
            raise NetworkError(answer, "Check the credentials, in the URL or in .netrc.")
        # Some servers answer a range with 200, and show it only by Content-Range or the length.
        rest = self.done and self.total and response.raw.length_remaining == self.total - self.done
        placed = not re.fullmatch(r"(bytes 0-.*)?", headers.get("Content-Range", ""))
        if status in (206, 416) or (status == 200 and (placed or rest)):
            part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
            same = not self.version or _version(response) in ("", self.version)
            if not (part and int(part[1]) == self.done and same):
                self._start_over()
                raise TransientError("the server could not resume")
            self.total = int(part[2])
            return
        if status != 200:
            raise NetworkError(answer, "Check the URL.")
        if not self.verified:
            self._refuse_untrustworthy(response)
        self._start_over()
        self.total = response.raw.length_remaining
        self.end_is_marked = self.total is not None or response.raw.chunked
        self.version = _version(response)
        self.packed = headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")

    def _refuse_untrustworthy(self, response: requests.Response) -> None:
        """Refuse a doubtful reply for a file with no checksum, since this copy would be pinned."""
        hops = [each.url.lower() for each in (*response.history, response)]
        if hops[0].startswith("https:") and any(hop.startswith("http:") for hop in hops):
            raise NetworkError("it redirects to plain HTTP", "Give its checksum, or another URL.")
        is_page = response.headers.get("Content-Type", "").lower().startswith("text/html")
        if is_page and not self.name.lower().endswith((".html", ".htm")):
            raise NetworkError(
                "the server sent a web page, perhaps to sign in on",
                "Use the file's own URL; if this is it, give its checksum.",
            )

    def _start_over(self) -> None:
        self.file.seek(0)
        self.file.truncate()
        self.digest, self.done, self.version = hashlib.sha256(), 0, ""


def _version(response: requests.Response) -> str:
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def _ahead(source: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
    """Yield the chunks of `source`, read on a thread. While it stalls, yield empty ones."""
    waiting: queue.Queue[bytes | Exception | None] = queue.Queue(maxsize=8)
    abandoned = threading.Event()

    def outcomes() -> Iterator[bytes | Exception | None]:
        try:
            yield from source
        except Exception as error:
            yield error
        yield None

    def read() -> None:
        with closing(source):
            for outcome in outcomes():
                if abandoned.is_set():
                    return
                waiting.put(outcome)

    threading.Thread(target=read, name="download", daemon=True).start()
    try:
        while True:
            try:
                outcome = waiting.get(timeout=0.1)
            except queue.Empty:
                outcome = b""
            if outcome is None:
                return
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
    finally:
        abandoned.set()
        while not waiting.empty():  # Frees a reader that waits for room.
            waiting.get()


# The functions behind `Plan.download`.

LOCKED_FILE = ".locked"


def download(
    ctx: Context, url: str | Path, name: str, sha256: str | None, lock: Path, options: Downloads
) -> None:
    if fetch(ctx, str(url), name, sha256, lock, options):
        ctx.keep_private(f"{shown(str(url))}, which was downloaded with a login")
    if not sha256 and isinstance(url, str):
        (ctx.out / LOCKED_FILE).write_text(lockfile.known_sha256(lock, url) or "")


def lock_changed(locked: Path, url: str, lock: Path) -> str:
    """Say why a cached download no longer matches noxyard.lock, or return "".

    The checksum cannot be part of the key, because the first download is what writes it.
    """
    same = locked.read_text() == lockfile.known_sha256(lock, url)
    return "" if same else f"{lock.name} does not have this file's checksum"
