"""Reads a package index's pages, for the programs beside this module."""

from __future__ import annotations

import base64
import hashlib
import html
import ipaddress
import json
import re
from collections.abc import Callable, Iterable
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urldefrag, urljoin, urlsplit

import requests
from packaging.utils import parse_wheel_filename
from requests.adapters import HTTPAdapter
from requests.utils import select_proxy
from urllib3.util import parse_url

TIMEOUT_S = 60
MOST_REDIRECTS = 5
LONGEST_REASON = 600
SHORTEST_TOKEN = 12
ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
CREDENTIALS = "Set TWINE_USERNAME and TWINE_PASSWORD, or use ~/.pypirc or the keyring."
_JSON_ESCAPES = re.compile(r'(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


class Refused(Exception):
    """Ends the program with a message."""


def require_private(url: str, proxies: dict[str, str] | None) -> None:
    """Refuse an address to which a login would cross the network unencrypted."""
    if urlsplit(url).scheme == "https":
        return
    if not _is_loopback(url):
        raise Refused(
            f"A login is never sent to {_server(url)}, which is not encrypted. Use its https:// "
            "address, or a tunnel to localhost. REQUESTS_CA_BUNDLE names a private authority."
        )
    if (proxy := select_proxy(url, proxies)) and not _is_loopback(proxy):
        raise Refused(
            f"A login for {_server(url)} would reach your proxy unencrypted. "
            f"Add {urlsplit(url).hostname} to no_proxy."
        )


def _is_loopback(url: str) -> bool:
    try:
        host = parse_url(url).host or ""  # The parser that decides where a request goes.
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class PlainHttp(HTTPAdapter):
    """Sees each request last: requests adds a login from ~/.netrc, also after a redirect."""

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> Any:
        if "Authorization" in request.headers:
            require_private(request.url or "", options.get("proxies"))
        return super().send(request, *args, **options)


class IndexFile(NamedTuple):
    name: str
    url: str
    sha256: str
    """Empty where the index gives none."""
    uploaded: str = ""
    """The time, as ISO 8601 in UTC. Only a JSON page has it."""


class Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


class Index:
    """A simple repository (PEP 503 or 691).

    `login` gives the options of requests that carry the credentials. They go to the server of
    `repository_url` alone.
    """

    def __init__(self, url: str, repository_url: str, login: Callable[[], dict[str, Any]]) -> None:
        self.url = url.rstrip("/") + "/"
        self.repository_url = repository_url
        self.login = login

    def digests(self, names: Iterable[str]) -> dict[str, str | None]:
        """Each file's SHA-256 on the index, or None where it is not there."""
        projects = {name: parse_wheel_filename(name)[0] for name in names}
        listed = {
            file.name.lower(): file
            for project in sorted(set(projects.values()))
            for file in self.files(project)
        }
        found: dict[str, str | None] = {}
        for name in projects:
            file = listed.get(name.lower())
            found[name] = (file.sha256.lower() or self._download(file.url)) if file else None
        return found

    def files(self, project: str) -> list[IndexFile]:
        url = f"{self.url}{project}/"
        for _ in range(MOST_REDIRECTS):
            headers = {"Accept": ACCEPT, "Cache-Control": "max-age=0"}
            reply = self.get(url, headers=headers, allow_redirects=False)
            if not reply.is_redirect:
                break
            url = urljoin(url, reply.headers["Location"])
            # Many indexes send what they lack on to PyPI, whose files are not theirs.
            if _server(url) != _server(self.url):
                print(f"The index has no {project}: it refers to {_server(url)}.")
                return []
        if reply.status_code == 404:
            return []
        expect_success(reply)
        try:
            if "json" in reply.headers.get("Content-Type", ""):
                return [
                    IndexFile(
                        each["filename"],
                        urljoin(url, each["url"]),
                        each["hashes"].get("sha256", ""),
                        each.get("upload-time") or "",
                    )
                    for each in reply.json()["files"]
                ]
            links = [urldefrag(urljoin(url, link)) for link in Links(reply.text).found]
        except (ValueError, KeyError, TypeError, AttributeError, AssertionError):
            raise Refused(f"{url} is not a package index's page. Set release.index_url.") from None
        return [
            IndexFile(
                unquote(urlsplit(link).path.rpartition("/")[2]),
                link,
                fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else "",
            )
            for link, fragment in links
        ]

    def get(self, url: str, **options: Any) -> requests.Response:
        login = self.login() if _server(url) == _server(self.repository_url) else {}
        with requests.Session() as session:
            session.mount("http://", PlainHttp())
            return session.get(url, timeout=TIMEOUT_S, **login, **options)

    def _download(self, url: str) -> str:
        digest = hashlib.sha256()
        with self.get(url, stream=True) as reply:
            expect_success(reply)
            for chunk in reply.iter_content(1 << 20):
                digest.update(chunk)
        return digest.hexdigest()


def _server(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".lower()


def expect_success(reply: requests.Response) -> None:
    if reply.status_code not in (200, 206):
        raise requests.HTTPError(response=reply)


def explain(error: requests.RequestException) -> str:
    """Describe a failed request without its own text, which quotes signed addresses."""
    if (reply := error.response) is None:
        server = _server(error.request.url or "") if error.request else "the index"
        return f"The connection to {server} failed ({type(error).__name__})."
    remedy = ""
    if reply.status_code in (401, 403):
        had_login = "Authorization" in reply.request.headers
        remedy = (
            " It refused the login: check that and its rights." if had_login else f" {CREDENTIALS}"
        )
    elif reply.status_code in (404, 405) and reply.request.method == "POST":
        remedy = " Set release.repository_url to its address for uploads, which is not simple/."
    reason = _masked(reply.reason or "", reply)
    return f"{_server(reply.url)} answered {reply.status_code} {reason}.{_body(reply)}{remedy}"


def _body(reply: requests.Response) -> str:
    """Quote the body of a refused upload, where PyPI says why, without any login that it echoes."""
    if reply.request is None or reply.request.method != "POST":
        return ""
    # The text is masked after each decoding, since a server may escape a login in any way.
    text = _masked(reply.text[: 1 << 16], reply)
    text = _masked(_JSON_ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text), reply)
    if "html" in reply.headers.get("Content-Type", ""):
        text = re.sub(r"(?is)<(head|script|style)\b.*?</\1>|<[^<>]*>", " ", text)
    text = _masked(html.unescape(text), reply)
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    return f' It says: "{text[:LONGEST_REASON]}"' if text else ""


def _masked(text: str, reply: requests.Response) -> str:
    """Hide the request's login in `text`, and its user name too if that may be a token."""
    header = reply.request.headers.get("Authorization", "") if reply.request else ""
    scheme, _, login = str(header).partition(" ")
    plain = base64.b64decode(login).decode("latin-1") if scheme == "Basic" else ""
    user, _, password = plain.partition(":")
    secrets = [login, password, user if len(user) >= SHORTEST_TOKEN or not password else ""]
    secrets += [quote(each, safe="") for each in secrets]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
