"""Where a request may go: no credential over plain HTTP, and nowhere under `--offline`."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noxyard.core.network.lockfile import shown, split_url
from noxyard.core.secrets import SECRET_WORDS, changed_variables
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    import requests


# Reading URLs.


def file_url_path(url: str) -> Path | None:
    """The path that a `file:` URL names; None for any other text."""
    if not url.lower().startswith("file:"):
        return None
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise NoxyardError(f"A file: URL is not valid: {error}.", "Give a plain path.") from None
    server = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    return Path(server + url2pathname(parts.path))


# Where a credential may be sent: never over plain HTTP to or through another host.

_SIGNED = re.compile(rf"(^|&)(sig|jwt|auth|[^&=]*({SECRET_WORDS}))=", re.IGNORECASE)


def exposed_to(url: str, proxies: Mapping[str, str] | None = None) -> str:
    """The other host to which a request for `url` goes unencrypted, or an empty text.

    `proxies` are by scheme, as requests has them. Without them, the user's variables count.
    """
    if not url.lower().startswith("http://"):
        return ""
    from requests.utils import get_environ_proxies, select_proxy

    if not _is_loopback(host := _host(url)):
        return host
    proxy = select_proxy(url, dict(get_environ_proxies(url) if proxies is None else proxies))
    return _host(proxy) if proxy and not _is_loopback(_host(proxy)) else ""


def refuse_exposure(url: str, credential: str, proxies: Mapping[str, str] | None = None) -> None:
    """Fail if `url` is no place to send what `credential` names. An empty name is none."""
    if not (credential and (host := exposed_to(url, proxies))):
        return
    own = _host(url)
    if host == own:
        where, remedy = host, "Use an https:// address, or a tunnel on localhost."
    else:
        where, remedy = f"the proxy {host}", f"Add {own} to NO_PROXY, or use an https:// address."
    raise NoxyardError(
        f"{shown(url)} is plain HTTP, so {credential} would travel to {where} unencrypted.",
        remedy,
    )


def login_of(url: str) -> str:
    """Names the credential that `url` holds, or that `.netrc` has for it. Empty if none."""
    if not url.lower().startswith(("http://", "https://")):
        return ""
    from requests.utils import get_netrc_auth

    parts = split_url(url)
    if "@" in parts.netloc:
        return "the login in the URL"
    if _SIGNED.search(parts.query):
        return "the token in the URL"
    return "the login in .netrc" if get_netrc_auth(url) else ""


def guarded_session(url: str, credential: str = "") -> requests.Session:
    """A session for `url` that checks each request, since a redirect may find a login in `.netrc`.

    `credential` names one that the caller adds.
    """
    import requests

    class Guard(requests.adapters.HTTPAdapter):
        def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
            # A token in a redirect's address is the server's own choice.
            own = login_of(url) if _host(request.url) == _host(url) else ""
            if "Authorization" in request.headers:
                name = credential or own or login_of(request.url) or "a login"
                refuse_exposure(request.url, name, options["proxies"])
            elif url.lower().startswith("http://"):
                refuse_exposure(request.url, own, options["proxies"])
            return super().send(request, *args, **options)

    session = requests.Session()
    session.mount("http://", Guard())
    return session


def _host(url: str) -> str:
    # Clients disagree on where a host ends when a backslash follows, so that one is never ours.
    parts = split_url(url if "://" in url else f"//{url}")
    return "an unclear host" if "\\" in parts.netloc else parts.hostname or ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


# `--offline`: keeps noxyard's own process, and tells its steps, off the network.

OFFLINE_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "file",
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
}
_THIS_MACHINE = re.compile(r"|None|localhost|127(\.\d+){3}|::1?|0\.0\.0\.0")
_depth: list[None] = []


@contextlib.contextmanager
def offline_enforced() -> Iterator[None]:
    """Inside, this process looks up no other machine and connects to none, and nor does its git."""
    _watch()
    _depth.append(None)
    try:
        with changed_variables({"GIT_ALLOW_PROTOCOL": "file"}):
            yield
    finally:
        _depth.pop()


@functools.cache
def _watch() -> None:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if not (_depth and event.startswith("socket.")):
            return
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if not _THIS_MACHINE.fullmatch(str(host)):
            raise NoxyardError(f"--offline forbids contacting {host}.", "Run this without it.")

    sys.addaudithook(refuse)  # A hook stays for good, so there is one, and a switch.
