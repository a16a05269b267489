"""Fetching a file, and holding it to its checksum."""

from __future__ import annotations

import hashlib
import os
import queue
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from noxyard.core.files import MIB, size_text
from noxyard.core.network import lockfile
from noxyard.core.network.access import file_url_path, guarded_session, login_of
from noxyard.core.network.lockfile import shown
from noxyard.core.secrets import silence_libraries
from noxyard.core.settings import Settings
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    import requests


class Downloads(Settings, table="downloads"):
    """How files are downloaded."""

    require_checksum: bool = False
    """Refuse a download that has no checksum, instead of recording one in noxyard.lock."""

    ca_bundle: Path | None = None
    """Certificates to trust. Unset: REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE, SSL_CERT_FILE, certifi."""

    proxy: str = ""
    """A proxy's URL. Unset: HTTPS_PROXY, HTTP_PROXY and NO_PROXY (best for a password)."""

    timeout: float = 30.0
    """Seconds that a server may stay silent before the download is tried again."""

    retries: int = 5
    """How often to try again without getting further. The wait doubles from one second."""


def fetch(
    ctx: Context, url: str, name: str, sha256: str | None, lock_file: Path, options: Downloads
) -> bool:
    """Leave the file at `url` (http, https, file or a path), verified, at `ctx.out / name`.

    Returns whether it was asked for with a login or a token.
    """
    if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
        raise NoxyardError(f"{name!r} is not a file name.", f"Name the file from {shown(url)}.")
    if sha256 and not lockfile.SHA256.fullmatch(sha256):
        raise NoxyardError(f"{sha256!r} is not a SHA-256.", "Give 64 hexadecimal digits.")
    if options.timeout <= 0:
        raise NoxyardError("downloads.timeout must be more than 0.", "Give it in seconds.")
    remote = lockfile.is_remote(url)
    expected = sha256.lower() if sha256 else lockfile.known_sha256(lock_file, url)
    if remote and not expected and options.require_checksum:
        raise NoxyardError(
            f"No checksum is known for {shown(url)}, and downloads.require_checksum is set.",
            f"Run once with --set downloads.require_checksum=false, then commit {lock_file}.",
        )

    partial = ctx.out / f".{name}.partial"
    try:
        if remote:
            found, with_login = _download(ctx, url, name, partial, options, expected)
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


def _download(
    ctx: Context, url: str, name: str, partial: Path, options: Downloads, expected: str | None
) -> tuple[str, bool]:
    """The file's SHA-256, and whether a login was used.

    A file that is not the expected one has come twice alike, with a marked end.
    """
    seen: list[str] = []
    for afresh in (False, True):
        with partial.open("wb") as file:
            download = Receiver(ctx, url, name, file, options, bool(expected), afresh)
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
    """Undo gzip in place, and give the new SHA-256; None if the file is not whole gzip."""
    import gzip
    import zlib

    plain, digest = file.with_name(f"{file.name}.plain"), hashlib.sha256()
    try:
        with gzip.open(file) as packed, plain.open("wb") as target:
            while chunk := packed.read(MIB):
                digest.update(chunk)
                target.write(chunk)
                ctx.progress(target.tell(), None, "bytes")
        plain.replace(file)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    finally:
        plain.unlink(missing_ok=True)
    return digest.hexdigest()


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
    digest, size = hashlib.sha256(), source.stat().st_size
    with source.open("rb") as original:
        while chunk := original.read(MIB):
            digest.update(chunk)
            file.write(chunk)
            ctx.progress(file.tell(), size, "bytes")
    return digest.hexdigest()


# Receiving one file over HTTP, through cuts, stalls and servers that resume badly.

_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}
_LONGEST_WAIT = 60


class _Interrupted(Exception):
    """A fault that may pass."""

    def __init__(self, cause: str, wait: int = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class Receiver:
    """One file, over as many requests as it takes."""

    def __init__(
        self,
        ctx: Context,
        url: str,
        name: str,
        file: BinaryIO,
        options: Downloads,
        verified: bool,
        afresh: bool,
    ) -> None:
        """`afresh` asks past any proxy's cache, and resumes nothing."""
        self.ctx, self.url, self.name, self.file, self.options = ctx, url, name, file, options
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
            except _Interrupted as fault:
                failures = 1 if self.done > furthest else failures + 1
                furthest = max(furthest, self.done)
                if failures > self.options.retries:
                    raise self._error(
                        str(fault), "Check the network, and the settings under [downloads]."
                    ) from None
                wait = min(max(2 ** (failures - 1), fault.wait), _LONGEST_WAIT)
                self.ctx.log(f"After {size_text(self.done)}, {fault}. Trying again in {wait} s.")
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
            raise _Interrupted("the server sent only a part")

    def _receive(self) -> Generator[bytes, None, None]:
        import requests
        import urllib3

        try:
            with guarded_session(self.url) as session, self._request(session) as response:
                self._accept(response)
                hops = (*response.history, response)
                self.with_login |= any("Authorization" in hop.request.headers for hop in hops)
                # The bytes as sent: unpacking a Content-Encoding would change a .tar.gz's hash.
                while chunk := response.raw.read1(MIB, decode_content=False):
                    self.file.write(chunk)
                    yield chunk
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise self._explain(error) from None

    def _request(self, session: requests.Session) -> requests.Response:
        import requests

        silence_libraries()
        headers = {"Accept-Encoding": "identity"}
        # With neither a checksum nor a version, halves of two different files could be joined.
        if self.afresh:
            headers["Cache-Control"] = "no-cache"
        elif self.done and (self.version or self.verified):
            headers["Range"] = f"bytes={self.done}-"
            if self.version:
                headers["If-Range"] = self.version
        proxy = self.options.proxy
        login = requests.utils.get_auth_from_url(self.url)  # Or .netrc would outrank it.
        return session.get(
            self.url,
            headers=headers,
            auth=login if any(login) else None,
            proxies={"http": proxy, "https": proxy} if proxy else None,
            verify=self._certificates(),
            timeout=self.options.timeout,
            stream=True,
        )

    def _certificates(self) -> str | bool:
        variables = map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"))
        bundle = self.options.ca_bundle or next(filter(None, variables), None)
        if bundle and not Path(bundle).exists():
            raise self._error(f"the CA bundle {bundle} is missing", "Set downloads.ca_bundle.")
        return str(bundle) if bundle else True

    def _accept(self, response: requests.Response) -> None:
        """Decide where in the file this response's body belongs."""
        status, headers = response.status_code, response.headers
        answer = f"the server answered {status}"
        if status in _WORTH_RETRYING:
            wait = headers.get("Retry-After", "")
            raise _Interrupted(answer, int(wait) if wait.isdecimal() else 0)
        if status in (401, 403, 407):
            raise self._error(answer, "Check the credentials, in the URL or in .netrc.")
        # Some servers label a slice 200: they give its place, or only the length of the rest.
        rest = self.done and self.total and response.raw.length_remaining == self.total - self.done
        placed = not re.fullmatch(r"(bytes 0-.*)?", headers.get("Content-Range", ""))
        if status in (206, 416) or (status == 200 and (placed or rest)):
            part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
            same = not self.version or _version(response) in ("", self.version)
            if not (part and int(part[1]) == self.done and same):
                self._start_over()
                raise _Interrupted("the server could not resume")
            self.total = int(part[2])
            return
        if status != 200:
            raise self._error(answer, "Check the URL.")
        if not self.verified:
            self._refuse_untrustworthy(response)
        self._start_over()
        self.total = response.raw.length_remaining
        self.end_is_marked = self.total is not None or response.raw.chunked
        self.version = _version(response)
        self.packed = headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")

    def _refuse_untrustworthy(self, response: requests.Response) -> None:
        """What is fetched first becomes the truth, so it is held to more."""
        hops = [each.url.lower() for each in (*response.history, response)]
        if hops[0].startswith("https:") and any(hop.startswith("http:") for hop in hops):
            raise self._error("it redirects to plain HTTP", "Give its checksum, or another URL.")
        is_page = response.headers.get("Content-Type", "").lower().startswith("text/html")
        if is_page and not self.name.lower().endswith((".html", ".htm")):
            raise self._error(
                "the server sent a web page, perhaps to sign in on",
                "Use the file's own URL; if this is it, give its checksum.",
            )

    def _start_over(self) -> None:
        self.file.seek(0)
        self.file.truncate()
        self.digest, self.done, self.version = hashlib.sha256(), 0, ""

    def _explain(self, error: Exception) -> Exception:
        """In our own words, since those of requests quote the URL with its secrets."""
        import socket
        import ssl

        import requests

        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                return self._error(
                    f"its certificate is not trusted ({cause.verify_message})",
                    "For a private authority, set downloads.ca_bundle.",
                )
            if isinstance(cause, ssl.SSLError) and cause.library == "X509":
                return self._error("the CA bundle cannot be read", "It must be a PEM file.")
        if isinstance(error, requests.TooManyRedirects):
            return self._error("it redirects without end", "Check the URL.")
        if isinstance(error, ValueError):
            return self._error("the URL, a redirect or the proxy is not valid", "Check them.")
        peer = "the proxy" if isinstance(error, requests.exceptions.ProxyError) else "the server"
        for kind, what in (
            (TimeoutError, f"{peer} was silent for {self.options.timeout:g} s"),
            (socket.gaierror, f"{peer}'s name was not found"),
            (ConnectionRefusedError, f"{peer} refused the connection"),
            (ssl.SSLError, f"the TLS connection to {peer} failed"),
        ):
            if any(isinstance(cause, kind) for cause in causes):
                return _Interrupted(what)
        return _Interrupted(f"the connection to {peer} broke")

    def _error(self, cause: str, remedy: str) -> NoxyardError:
        return NoxyardError(f"Cannot download {shown(self.url)}: {cause}.", remedy)


def _version(response: requests.Response) -> str:
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def _ahead(source: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
    """The chunks of `source`, read on a thread; while none comes, an empty one now and then."""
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
    from noxyard.core.network.lockfile import known_sha256, shown

    if fetch(ctx, str(url), name, sha256, lock, options):
        ctx.keep_private(f"{shown(str(url))}, which was downloaded with a login")
    if not sha256 and isinstance(url, str):
        (ctx.out / LOCKED_FILE).write_text(known_sha256(lock, url) or "")


def lock_changed(locked: Path, url: str, lock: Path) -> str:
    """The first download writes the lock's entry, so that cannot be part of the key."""
    from noxyard.core.network.lockfile import known_sha256

    same = locked.read_text() == known_sha256(lock, url)
    return "" if same else f"{lock.name} does not have this file's checksum"
