"""Receiving one file over HTTP, through cuts, stalls and servers that resume badly."""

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

from noxyard.errors import NoxyardError
from noxyard.model.context import Context
from noxyard.transfer.credentials import guarded_session, login_of
from noxyard.transfer.lockfile import shown
from noxyard.util.files import MIB, size_text
from noxyard.util.loggers import silence_libraries

if TYPE_CHECKING:
    import requests

    from noxyard.transfer.download import Downloads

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
