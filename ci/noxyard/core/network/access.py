"""Decides how noxyard reaches the network, and which requests it refuses to send.

`Network` holds the certificates, proxy, timeout and retries of every client. No credential goes
over plain HTTP to another host, and under `--offline` no request leaves the machine.

A CI job imports this module before noxyard's dependencies are installed, and an unchanged run must
stay quick, so libraries are imported where they are used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from noxyard.core.environ import changed_variables
from noxyard.core.secrets import SECRET_WORDS, grants_access, silence_libraries
from noxyard.core.settings import absolute
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

    import requests

TIMEOUT_S, RETRIES = 30.0, 5
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_JOINING = threading.Lock()


class NetworkError(NoxyardError):
    """A request failed. The message never quotes the URL, which may hold a secret."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause[0].upper()}{cause[1:]}.", remedy)
        self.cause = cause


class TransientError(NetworkError):
    """The request may work next time. The server may ask for a wait, in seconds."""

    def __init__(self, cause: str, wait: int = 0) -> None:
        super().__init__(cause, "Check the network, and the settings under [downloads].")
        self.wait = wait


class TimedOut(TransientError):
    """The server or the proxy did not answer in time."""


class Network(NamedTuple):
    """The user's certificates, proxy and timeouts. `Downloads.network()` makes one."""

    ca_bundle: Path | None = None
    proxy: str = ""
    timeout: float = TIMEOUT_S
    retries: int = RETRIES
    pip: Mapping[str, str] | None = None
    """pip's settings, for requests to package indexes; None for other requests."""

    def with_pip(self, pip: Mapping[str, str]) -> Network:
        """Return the settings for package indexes, for which pip's own settings take precedence."""
        return self._replace(pip=pip, proxy=pip.get("proxy") or self.proxy)

    def certificates(self, folder: Path | None = None) -> Path | None:
        """Return one PEM file with all the authorities that the user has named, or None.

        Several bundles are joined in `folder`, or else in a temporary one.
        """
        bundles = list(dict.fromkeys(each.resolve() for each in self._named() if _readable(each)))
        if self.ca_bundle:
            from requests.utils import DEFAULT_CA_BUNDLE_PATH

            _check_bundle(self.ca_bundle)
            # A variable replaces the public authorities, as it does for other tools. The setting
            # only adds to them, or a private file server would cut off PyPI and the hub.
            bundles = [self.ca_bundle, *(bundles or [Path(DEFAULT_CA_BUNDLE_PATH)])]
        if len(bundles) > 1 or any(each.is_dir() for each in bundles):
            return _join_bundles(bundles, folder or Path(_temporary_folder().name))
        return bundles[0] if bundles else None

    def _named(self) -> list[Path]:
        names = [os.environ.get(name) for name in CA_VARIABLES]
        if self.pip is not None:  # Packages may come from git too.
            names += [self.pip.get("cert"), os.environ.get("GIT_SSL_CAINFO")]
        return [absolute(name, Path.cwd()) for name in names if name]

    def client_certificate(self) -> Path | None:
        """Return the certificate with which the user signs in to a package index, if any."""
        if self.pip is None:
            return None
        return first_file(os.environ.get("SSL_CLIENT_CERT"), self.pip.get("client-cert"))

    def proxies(self, url: str) -> dict[str, str]:
        """Return the proxies for `url` by scheme. NO_PROXY exempts a host from any of them."""
        from requests.utils import get_environ_proxies, should_bypass_proxies

        if self.proxy and not should_bypass_proxies(url, None):
            return {"http": self.proxy, "https": self.proxy}
        return dict(get_environ_proxies(url))

    def session(self, url: str, credential: str = "") -> requests.Session:
        """Return a session for `url`. `credential` names one that the caller will add.

        Each request is routed and checked as it is sent, because a redirect may lead to another
        proxy, or to a host that has a login in `.netrc`.
        """
        import requests

        network, bundle, identity = self, self.certificates(), self.client_certificate()

        class Adapter(requests.adapters.HTTPAdapter):
            def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
                proxies = network.proxies(request.url)
                # A token in a redirect's URL comes from the server, and is not the user's.
                own = login_of(url) if _host(request.url) == _host(url) else ""
                if "Authorization" in request.headers:
                    name = credential or own or login_of(request.url) or "a login"
                    refuse_exposure(request.url, name, proxies)
                elif url.lower().startswith("http://"):
                    refuse_exposure(request.url, own, proxies)
                # After a redirect, requests adds the login of a proxy that may not be this one.
                request.headers.pop("Proxy-Authorization", None)
                options["proxies"] = proxies
                options["verify"] = str(bundle) if bundle else True
                options["cert"] = str(identity) if identity else None
                options["timeout"] = options.get("timeout") or network.timeout
                return super().send(request, *args, **options)

        silence_libraries()
        session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, Adapter())
        return session

    def answers(self, url: str) -> bool:
        """Return whether the server answers at all, even with a refusal or a bad certificate."""
        import requests

        try:
            with self.session(shown(url)) as session:
                session.head(shown(url), auth=lambda request: request, timeout=5)
        except requests.exceptions.SSLError:
            return True
        except (requests.RequestException, ValueError):
            return False
        return True

    def explain(self, error: Exception) -> NetworkError:
        """Turn an HTTP library's error into ours, since its own text quotes the URL."""
        import socket
        import ssl

        import requests

        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                if missing := [each for each in self._named() if not _readable(each)]:
                    return _missing_bundle(missing[0])
                return NetworkError(
                    f"its certificate is not trusted ({cause.verify_message})",
                    "For a private authority, set downloads.ca_bundle.",
                )
            if isinstance(cause, ssl.SSLError) and cause.library == "X509":
                return _unreadable_bundle()
        if isinstance(error, requests.TooManyRedirects):
            return NetworkError("it redirects without end", "Check the URL.")
        if isinstance(error, ValueError):
            return NetworkError("the URL, a redirect or the proxy is not valid", "Check them.")
        peer = "the proxy" if isinstance(error, requests.exceptions.ProxyError) else "the server"
        for kind, failure in (
            (TimeoutError, TimedOut(f"{peer} was silent for {self.timeout:g} s")),
            (socket.gaierror, TransientError(f"{peer}'s name was not found")),
            (ConnectionRefusedError, TransientError(f"{peer} refused the connection")),
            (ssl.SSLError, TransientError(f"the TLS connection to {peer} failed")),
        ):
            if any(isinstance(cause, kind) for cause in causes):
                return failure
        return TransientError(f"the connection to {peer} broke")

    def pip_variables(self) -> dict[str, str]:
        """Return these settings as pip's variables, except for those that name files."""
        pip = self.pip or {}
        timeout = "" if self.timeout == TIMEOUT_S or pip.get("timeout") else f"{self.timeout:g}"
        retries = "" if self.retries == RETRIES else str(self.retries)
        variables = {
            "PIP_TRUSTED_HOST": pip.get("trusted-host"),
            "PIP_PROXY": self.proxy,
            "PIP_TIMEOUT": pip.get("timeout"),
            "PIP_DEFAULT_TIMEOUT": pip.get("default-timeout") or timeout,
            "PIP_RETRIES": pip.get("retries") or retries,
        }
        return {name: value for name, value in variables.items() if value}

    def proxy_variables(self) -> dict[str, str]:
        """Return the variables that give other programs this proxy. curl reads lower case."""
        names = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
        return dict.fromkeys(names, self.proxy) if self.proxy else {}

    def uv_variables(self, configured: Mapping[str, str]) -> dict[str, str]:
        """Return these settings as uv's variables, added to the `configured` ones."""
        pip, keyring = self.pip_variables(), (self.pip or {}).get("keyring-provider")
        timeout = pip.get("PIP_TIMEOUT") or pip.get("PIP_DEFAULT_TIMEOUT", "")
        ours = {
            "UV_HTTP_TIMEOUT": timeout.partition(".")[0].lstrip("0"),
            "UV_HTTP_RETRIES": pip.get("PIP_RETRIES"),
            "UV_KEYRING_PROVIDER": keyring if keyring == "subprocess" else "",
        }
        variables = {**configured, **{name: value for name, value in ours.items() if value}}
        variables |= {name: os.environ[name] for name in variables if name in os.environ}
        if trusted := pip.get("PIP_TRUSTED_HOST"):
            before = variables.get("UV_INSECURE_HOST") or os.environ.get("UV_INSECURE_HOST", "")
            variables["UV_INSECURE_HOST"] = " ".join(f"{before} {trusted}".split())
        return variables | self.proxy_variables()

    def uv_files(self, folder: Path | None = None) -> dict[str, Path]:
        """Return the certificates for uv, by the variables that name them."""
        files = {
            "SSL_CERT_FILE": self.certificates(folder),
            "SSL_CLIENT_CERT": self.client_certificate(),
        }
        return {name: file for name, file in files.items() if file}


def first_file(*names: str | None) -> Path | None:
    """Return the first of these that is a file that can be read."""
    files = (absolute(name, Path.cwd()) for name in names if name)
    return next((file for file in files if _readable(file) and file.is_file()), None)


def _readable(path: Path) -> bool:
    return os.access(path, os.R_OK)


def _check_bundle(bundle: Path) -> None:
    import ssl

    if not _readable(bundle):
        raise _missing_bundle(bundle)
    try:
        if bundle.is_file():
            ssl.create_default_context(cafile=bundle)
    except ssl.SSLError:
        raise _unreadable_bundle() from None


def _missing_bundle(bundle: Path) -> NetworkError:
    return NetworkError(f"the CA bundle {bundle} is missing", "Set downloads.ca_bundle.")


def _unreadable_bundle() -> NetworkError:
    return NetworkError("the CA bundle cannot be read", "It must be a PEM file.")


def _join_bundles(bundles: list[Path], folder: Path) -> Path:
    """Join CA bundles in one file. A bundle may be a folder of certificates in OpenSSL's layout."""
    files = [file for each in bundles for file in sorted(each.glob("*.[0-9]")) or [each]]
    text = b"\n".join(file.read_bytes() for file in files if file.is_file())
    joined = folder / f".noxyard-ca-{hashlib.sha256(text).hexdigest()[:16]}.pem"
    with _JOINING:
        if not joined.exists():
            joined.write_bytes(text)
    return joined


@functools.cache
def _temporary_folder() -> TemporaryDirectory[str]:
    """Return a folder that is removed when the process ends."""
    from tempfile import TemporaryDirectory

    return TemporaryDirectory(prefix="noxyard-")


# Reading URLs, and showing them without their secrets.


def is_remote(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def shown(url: str) -> str:
    """Return `url` without its credentials, query and fragment. Print URLs only in this form."""
    if "://" not in url:
        return url
    scheme, _, rest = url.partition("://")
    # A password that was not escaped may hold any separator; a port is only digits.
    unescaped = re.match(r"[^/?#@:\[]*:(?!\d*(?:[/?#]|$)).*?@", rest)
    rest = rest[unescaped.end() :] if unescaped else rest
    host, slash, path = re.split("[?#]", rest)[0].partition("/")
    return f"{scheme.lower()}://{host.rpartition('@')[2].lower()}{slash}{path}"


def split_url(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:  # Its text may quote the password.
        remedy = "Check its host, and percent-encode a password."
        raise NoxyardError(f"{shown(url)} is not a valid URL.", remedy) from None


def entry_name(url: str) -> str:
    """Return a URL's name in noxyard.lock. It holds no secret, and survives a token's renewal."""
    query = url.partition("#")[0].partition("?")[2].split("&")
    naming = sorted(each for each in query if each and not grants_access(each.split("=")[0]))
    if not naming:
        return shown(url)
    return f"{shown(url)} (query {hashlib.sha256('&'.join(naming).encode()).hexdigest()[:12]})"


def file_url_path(url: str) -> Path | None:
    """Return the path that a `file:` URL names, or None for any other text."""
    if not url.lower().startswith("file:"):
        return None
    from urllib.request import url2pathname

    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise NoxyardError(f"A file: URL is not valid: {error}.", "Give a plain path.") from None
    server = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    return Path(server + url2pathname(parts.path))


# A credential is never sent over plain HTTP to another host, or through one.

_SIGNED = re.compile(rf"(^|&)(sig|jwt|auth|[^&=]*({SECRET_WORDS}))=", re.IGNORECASE)


def exposed_to(url: str, proxies: Mapping[str, str] | None = None) -> str:
    """Return the remote host that would see a request for `url` unencrypted, or "".

    `proxies` maps schemes to proxies, as in requests. By default, the user's variables decide.
    """
    if not url.lower().startswith("http://"):
        return ""
    from requests.utils import select_proxy

    if not _is_loopback(host := _host(url)):
        return host
    proxy = select_proxy(url, dict(Network().proxies(url) if proxies is None else proxies))
    return _host(proxy) if proxy and not _is_loopback(_host(proxy)) else ""


def refuse_exposure(url: str, credential: str, proxies: Mapping[str, str] | None = None) -> None:
    """Raise if a credential would go to `url` unencrypted. `credential` names it, or is empty."""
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
    """Describe the credential that `url` holds or that `.netrc` has for it, if there is one."""
    if not url.lower().startswith(("http://", "https://")):
        return ""
    from requests.utils import get_netrc_auth

    parts = split_url(url)
    if "@" in parts.netloc:
        return "the login in the URL"
    if _SIGNED.search(parts.query):
        return "the token in the URL"
    return "the login in .netrc" if get_netrc_auth(url) else ""


def _host(url: str) -> str:
    # Clients disagree on where a host ends if it has a backslash, so it never counts as loopback.
    parts = split_url(url if "://" in url else f"//{url}")
    return "an unclear host" if "\\" in parts.netloc else parts.hostname or ""


def _is_loopback(host: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


# `--offline` blocks noxyard's own requests, and tells the steps' tools not to make any.

OFFLINE_VARIABLES = {
    "GIT_ALLOW_PROTOCOL": "file",
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
}
_THIS_MACHINE = re.compile(r"|None|localhost|127(\.\d+){3}|::1?|0\.0\.0\.0")
_offline_blocks: list[None] = []


@contextlib.contextmanager
def offline_enforced() -> Iterator[None]:
    """Keep this process, and the git that it starts, from contacting any other machine."""
    _add_socket_hook()
    _offline_blocks.append(None)
    try:
        with changed_variables({"GIT_ALLOW_PROTOCOL": "file"}):
            yield
    finally:
        _offline_blocks.pop()


@functools.cache
def _add_socket_hook() -> None:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if not (_offline_blocks and event.startswith("socket.")):
            return
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if not _THIS_MACHINE.fullmatch(str(host)):
            raise NoxyardError(f"--offline forbids contacting {host}.", "Run this without it.")

    sys.addaudithook(refuse)  # An audit hook cannot be removed, so it is added only once.
