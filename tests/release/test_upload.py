"""The upload program, with the real twine, against a real pypiserver."""

import json
import os
import re
import runpy
import socket
from pathlib import Path

import pytest

from noxyard.core.files import sha256_file
from tests.release.index import LOGIN, PASSWORD, USER, running, serve
from tests.release.wheels import make_wheel

PROGRAM = Path(__file__).parents[2] / "scripts" / "release" / "upload.py"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("TWINE_")]:
        monkeypatch.delenv(name)
    keyring = {"PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring"}
    for name, value in {**LOGIN, **keyring, "HOME": tmp_path, "USERPROFILE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


@pytest.fixture
def index(tmp_path):
    with running(tmp_path / "index") as index:
        yield index


@pytest.fixture
def wheels(tmp_path):
    found = [make_wheel(tmp_path / "dist", abi=abi) for abi in ("cp311", "cp312")]
    found.append(make_wheel(tmp_path / "dist", project="onnxruntime_gpu"))
    (tmp_path / "SHA256SUMS").write_text("".join(f"{sha256_file(w)}  {w.name}\n" for w in found))
    return found


@pytest.fixture
def call(tmp_path, wheels, monkeypatch):
    monkeypatch.syspath_prepend(PROGRAM.parent)
    main = runpy.run_path(str(PROGRAM))["main"]

    def call(action, url, *more, files=wheels):
        options = ["--sums", tmp_path / "SHA256SUMS", "--output", tmp_path, "--repository-url", url]
        main([action, *map(str, [*options, "--index-url", f"{url}simple/", *more, *files])])
        return list(json.loads((tmp_path / f"{action}.json").read_bytes()).values())

    return call


def without_login(monkeypatch):
    for name in LOGIN:
        monkeypatch.delenv(name)


def test_a_rerun_sends_only_what_is_missing(call, index, wheels):
    index.accepts = 1
    with pytest.raises(SystemExit, match=r"503.*has 1 of 3 wheels.*run publish again"):
        call("upload", index.url)
    assert call("verify", index.url) == [sha256_file(wheels[0]), None, None]

    index.accepts, index.posts = None, 0
    assert call("upload", index.url) == ["already there", "uploaded", "uploaded"]
    assert index.posts == 2
    assert call("verify", index.url) == [sha256_file(wheel) for wheel in wheels]


def as_json(page):
    links = re.findall(r'href="(.*?)#sha256=(\w+)">(.*?)<', page)
    files = [{"url": url, "hashes": {"sha256": sha}, "filename": name} for url, sha, name in links]
    return json.dumps({"files": files})


@pytest.mark.parametrize(
    "rewrite",
    [None, as_json, lambda page: re.sub(r"#sha256=\w+", "", page)],
    ids=["html", "json", "no digests"],
)
def test_a_different_file_of_the_same_name_stops_everything(call, index, wheels, rewrite):
    index.rewrite = rewrite
    other = make_wheel(index.packages, project="onnxruntime_gpu", files={"onnxruntime/x.py": b""})
    with pytest.raises(SystemExit, match=f"different file under the name {other.name}"):
        call("upload", index.url)
    assert index.posts == 0

    other.write_bytes(wheels[2].read_bytes())
    assert call("upload", index.url) == ["uploaded", "uploaded", "already there"]


def test_an_upload_whose_reply_is_lost_counts(call, index):
    index.loses_replies = True
    assert call("upload", index.url) == ["uploaded"] * 3


def test_a_last_wheel_that_changed_after_the_check_keeps_all_here(call, index, wheels):
    make_wheel(wheels[0].parent, project="onnxruntime_gpu", files={"onnxruntime/x.py": b""})
    with pytest.raises(SystemExit, match="has changed since it was checked"):
        call("upload", index.url)
    assert index.posts == 0


def test_a_last_wheel_that_twine_cannot_read_keeps_all_here(call, index, wheels, tmp_path):
    make_wheel(wheels[0].parent, project="onnxruntime_gpu", metadata="Requires-Dist: a >1 <3\n")
    (tmp_path / "SHA256SUMS").write_text("".join(f"{sha256_file(w)}  {w.name}\n" for w in wheels))
    with pytest.raises(SystemExit, match=f"twine cannot read {wheels[2].name}"):
        call("upload", index.url)
    assert index.posts == 0


def test_a_wheel_that_was_not_checked_stays_here(call, index, wheels):
    extra = make_wheel(wheels[0].parent, abi="cp313")
    with pytest.raises(SystemExit, match=f"not the wheels that were checked: {extra.name}"):
        call("upload", index.url, files=[*wheels, extra])
    assert index.posts == 0


def test_the_files_of_a_fallback_index_are_not_taken_for_ours(call, tmp_path):
    asked = []

    def fallback(environ, start_response):
        asked.append(environ["PATH_INFO"])
        start_response("500 Not for you", [])
        return [b""]

    with (
        serve(fallback) as elsewhere,
        running(tmp_path / "own", disable_fallback=False, fallback_url=elsewhere) as index,
    ):
        assert call("upload", index.url) == ["uploaded"] * 3
    assert asked == []


def test_credentials_go_to_the_repository_alone(call, index, wheels):
    seen = []

    def storage(environ, start_response):
        seen.append(environ.get("HTTP_AUTHORIZATION"))
        start_response("200 OK", [])
        return [(index.packages / environ["PATH_INFO"][1:]).read_bytes()]

    call("upload", index.url)
    with serve(storage) as url:
        index.rewrite = lambda page: re.sub(r'"/packages/(.*?)#.*?"', rf'"{url}\1"', page)
        assert call("verify", index.url) == [sha256_file(wheel) for wheel in wheels]
    assert seen == [None] * 3


def test_sums_of_another_approval_keep_all_here(call, index, tmp_path):
    with pytest.raises(SystemExit, match="another approval"):
        call("upload", index.url, "--approved", "a" * 64)
    assert index.posts == 0
    approved = sha256_file(tmp_path / "SHA256SUMS")
    assert call("upload", index.url, "--approved", approved) == ["uploaded"] * 3


@pytest.fixture
def other_host(monkeypatch):
    """A server of this test under another host's name. It wants a login, and notes any."""
    logins, resolve = [], socket.getaddrinfo

    def app(environ, start_response):
        logins.extend(filter(None, [environ.get("HTTP_AUTHORIZATION")]))
        start_response("401 Unauthorized", [])
        return [b""]

    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more: resolve("127.0.0.1", *more))
    monkeypatch.setenv("no_proxy", "*")
    with serve(app) as url:
        yield url.replace("127.0.0.1", "localhost.invalid")
    assert logins == []


@pytest.mark.parametrize("words", [["upload"], ["verify"], ["upload", "--trusted-publishing"]])
def test_no_login_goes_to_another_host_over_http(call, other_host, words):
    with pytest.raises(SystemExit, match=r"not encrypted\. Use its https://"):
        call(words[0], other_host, *words[1:])


def test_nor_when_the_previous_release_is_read(call, other_host, tmp_path):
    main = runpy.run_path(str(PROGRAM.with_name("outline.py")))["main"]
    words = ["--index-url", other_host, "--repository-url", other_host, "--version", "1"]
    with pytest.raises(SystemExit, match="not encrypted"):
        main([*words, "--abis", "cp311", "--output", str(tmp_path / "out"), "onnxruntime"])


def test_nor_one_from_netrc(call, index, other_host, home, monkeypatch):
    (home / "netrc").write_text("machine localhost.invalid login me password mine\n")
    monkeypatch.setenv("NETRC", str(home / "netrc"))
    with pytest.raises(SystemExit, match="not encrypted"):
        call("upload", index.url, "--index-url", other_host)


def test_nor_through_a_proxy_on_another_host(call, index, other_host, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", other_host)
    with pytest.raises(SystemExit, match=r"Add 127\.0\.0\.1 to no_proxy"):
        call("upload", index.url)


def test_verify_waits_for_a_slow_index(call, index):
    call("upload", index.url)
    stale = iter(["", ""])
    index.rewrite = lambda page: next(stale, page)
    assert all(call("verify", index.url, "--wait", "120"))


def test_pypirc_is_found_by_its_url(call, index, home, monkeypatch, capsys):
    without_login(monkeypatch)
    monkeypatch.setenv("TWINE_REPOSITORY_URL", f"{index.url}not-this/")
    (home / ".pypirc").write_text(
        f"[distutils]\nindex-servers = other ours\n"
        f"[other]\nrepository = {index.url}other/\nusername = x\npassword = y\n"
        f"[ours]\nrepository = {index.url.rstrip('/')}\nusername = {USER}\npassword = {PASSWORD}\n"
    )
    assert call("upload", index.url) == ["uploaded"] * 3
    assert PASSWORD not in "".join(capsys.readouterr())


def test_a_damaged_pypirc_is_not_quoted(call, index, home):
    (home / ".pypirc").write_text(f"password = {PASSWORD}\n")
    with pytest.raises(SystemExit, match=r"Cannot read ~/\.pypirc") as stopped:
        call("upload", index.url)
    assert PASSWORD not in str(stopped.value)


def test_an_upload_to_the_address_for_reading_names_the_setting(call, index):
    with pytest.raises(SystemExit, match=r"405.*Set release\.repository_url"):
        call("upload", f"{index.url.rstrip('/')}/simple/")


def test_wrong_and_missing_credentials_name_the_remedy(call, index, monkeypatch):
    monkeypatch.setenv("TWINE_PASSWORD", "wrong")
    with pytest.raises(SystemExit, match=r"403 Forbidden\. It refused the login"):
        call("upload", index.url)
    without_login(monkeypatch)
    with pytest.raises(SystemExit, match=r"no credentials.*Set TWINE_USERNAME"):
        call("upload", index.url)
    assert index.names == []


def test_a_page_that_is_no_index(call, index, wheels):
    call("upload", index.url)
    index.rewrite = lambda page: '{"message": "hello"}'
    with pytest.raises(SystemExit, match=r"Set release\.index_url"):
        call("upload", index.url)


def refusing(kind, body, reason="Bad Request"):
    def app(environ, start_response):
        if environ["REQUEST_METHOD"] != "POST":
            start_response("404 Not Found", [])
            return [b""]
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        start_response(f"400 {reason}", [("Content-Type", kind)])
        return [body.encode()]

    return serve(app)


def test_a_refusal_shows_the_index_s_reason_and_no_login(call):
    page = f"<html><body><h1>400</h1>Too large for {USER} with &#x27;{PASSWORD}&#x27;"
    said = rf"400 Not for \*\*\*\. It says: .400 Too large for {USER} with '\*\*\*'"
    server = refusing("text/html", page, reason=f"Not for {PASSWORD}")
    with server as url, pytest.raises(SystemExit, match=said):
        call("upload", url)


@pytest.mark.parametrize(
    ("user", "password", "echoed"),
    [
        ("a-token-as-the-name", "x-oauth-basic", "a-token-as-the-name"),
        (USER, 'pa"ss\\w\xf6rd', r"pa\"ss\\w\u00f6rd"),
        (USER, "pass/word<1>", r"pass\/word\u003C1\u003E"),
        (USER, "pass/word&1", "pass%2Fword%261"),
    ],
)
def test_a_refusal_hides_a_login_however_it_is_echoed(call, monkeypatch, user, password, echoed):
    monkeypatch.setenv("TWINE_USERNAME", user)
    monkeypatch.setenv("TWINE_PASSWORD", password)
    server = refusing("application/json", f'{{"error": "{echoed} may not upload"}}')
    with server as url, pytest.raises(SystemExit, match=r'"error": "\*\*\* may not upload"'):
        call("upload", url)


def test_pypi_s_limits_are_told_for_the_files_that_it_lacks(call, index, wheels, tmp_path):
    def limits(uploaded):
        dated = f'"upload-time": "{uploaded}-01-01T00:00:00Z", "url"'
        index.rewrite = lambda page: as_json(page).replace('"url"', dated)
        program = runpy.run_path(str(PROGRAM))
        login = program["Login"](index.url).for_requests
        return program["limits"](wheels, program["Index"](f"{index.url}simple/", index.url, login))

    make_wheel(index.packages)
    assert limits(2999) == []
    os.truncate(wheels[2], (100 << 20) + 1)
    old, large = limits(2020)
    assert "older than 14 days, and onnxruntime 1.21.0 is of 2020-01-01" in old
    assert "100 MiB a file" in large
    assert wheels[2].name in large
