"""Where a credential may be sent: never over plain HTTP to or through another host."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from noxyard.errors import NoxyardError
from noxyard.transfer.lockfile import shown, split_url
from noxyard.util.masking import SECRET_WORDS

if TYPE_CHECKING:
    import requests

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
