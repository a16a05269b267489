import base64
import gzip
import hashlib
import logging
import os
import random
import socket
import ssl

import pytest
import trustme

from noxyard.core.network.download import Downloads, fetch
from noxyard.core.network.lockfile import known_sha256
from noxyard.errors import Cancelled, NoxyardError
from tests.transfer.servers import Recorder, serving

BODY = random.Random(0).randbytes(300_000)
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with serving(BODY) as server:
        yield server


@pytest.fixture
def ctx(tmp_path):
    (tmp_path / "out").mkdir()
    return Recorder(tmp_path / "out")


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "noxyard.lock"


@pytest.fixture
def get(ctx, lock):
    def get(url, sha256=None, **options):
        fetch(ctx, str(url), "model.bin", sha256, lock, Downloads(**options))
        assert [path.name for path in ctx.out.iterdir()] == ["model.bin"]
        data = (ctx.out / "model.bin").read_bytes()
        (ctx.out / "model.bin").unlink()
        return data

    return get


@pytest.fixture
def refused(get, ctx):
    def refused(*args, **options):
        with pytest.raises(NoxyardError) as caught:
            get(*args, **options)
        assert not list(ctx.out.iterdir())
        return str(caught.value)

    return refused


def ranges(server):
    return [headers["Range"] for _, headers in server.requests]


def test_a_given_checksum_is_checked_and_not_recorded(server, get, refused, ctx, lock):
    assert get(server.url, SHA256.upper()) == BODY
    assert ctx.positions[-1] == (len(BODY), len(BODY))
    assert f"has SHA-256 {SHA256}, but {'0' * 64}" in refused(server.url, "0" * 64)
    assert not lock.exists()


def test_the_first_download_is_recorded_and_later_ones_must_match(server, get, refused, lock):
    assert "require_checksum" in refused(server.url, require_checksum=True)
    assert not server.requests
    assert get(server.url) == get(server.url, require_checksum=True) == BODY
    server.body = b"changed"
    assert f"remove its entry from {lock}" in refused(server.url)
    assert known_sha256(lock, server.url) == SHA256


def test_a_cut_body_is_resumed_for_as_long_as_it_gets_further(server, get):
    server.script = [{"cut": 1000}] * 3
    assert get(server.url, retries=1) == BODY
    assert ranges(server) == [None, "bytes=1000-", "bytes=2000-", "bytes=3000-"]


def test_a_stall_is_resumed(server, get, ctx):
    server.script = [{"cut": 1000, "stall": True}]
    assert get(server.url, timeout=0.5) == BODY
    assert "bytes=1000-" in ranges(server)
    assert "silent for 0.5 s" in ctx.lines[1]


@pytest.mark.parametrize(
    "second", [{"ranges": False}, {"first": 500}, {"ranges": False, "status": 416}]
)
def test_a_server_that_cannot_resume_is_read_from_the_start(server, get, second):
    server.script = [{"cut": 1000}, second]
    assert get(server.url, SHA256) == BODY


@pytest.mark.parametrize("version", ['"old"', None])
def test_halves_of_two_files_are_never_joined(server, get, version):
    server.script = [{"cut": 1000, "body": bytes(5000), "headers": {"ETag": version}}]
    assert get(server.url) == BODY


def test_waits_double_and_end(server, refused, ctx, lock):
    server.script = [{"status": 503}] * 3 + [{"status": 429, "headers": {"Retry-After": "20"}}] * 2
    assert "answered 429" in refused(server.url, retries=4)
    assert ctx.waits == [1, 2, 4, 20]
    assert not lock.exists()


def test_a_server_that_always_cuts_at_one_place_is_given_up(server, refused):
    server.script = [{"cut": 1000, "ranges": False}] * 9
    assert "broke" in refused(server.url, retries=2)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"status": 404}, "answered 404"),
        ({"status": 401}, "credentials"),
        ({"headers": {"Content-Type": "text/html; charset=utf-8"}}, "web page"),
        ({"status": 302, "headers": {"Location": "/again"}}, "without end"),
    ],
)
def test_a_lasting_fault_is_not_tried_again(server, refused, ctx, answer, message):
    server.script = [answer] * 40
    assert message in refused(server.url)
    assert not ctx.waits


def test_a_body_with_no_length_is_settled_by_its_checksum(server, get, refused, ctx):
    server.script = [{"cut": 10, "headers": {"Content-Length": None}}] * 3
    assert "with no length, and may be cut" in refused(server.url, SHA256)
    get(server.url)
    assert "a cut would go unnoticed" in ctx.warnings[0]


def test_gzip_is_kept_as_sent_when_resumed_too(server, get):
    server.body = gzip.compress(BODY)
    encoded = {"headers": {"Content-Encoding": "gzip"}}
    server.script = [{**encoded, "cut": 1000}, encoded]
    assert get(server.url, hashlib.sha256(server.body).hexdigest()) == server.body
    assert server.requests[1][1]["Accept-Encoding"] == "identity"


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_a_plain_file_that_the_server_packed_is_unpacked(server, get, sha256):
    server.script = [{"body": gzip.compress(BODY), "headers": {"Content-Encoding": "gzip"}}]
    assert get(server.url, sha256) == BODY


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_a_slice_that_is_labelled_as_the_whole_is_not_taken_for_it(server, get, sha256):
    server.script = [{"cut": 1000}, {"ranges": False, "body": BODY[1000:]}]
    assert get(server.url, sha256) == BODY


@pytest.mark.parametrize(
    "first", [{"cut": 10, "headers": {"Content-Length": None}}, {"body": b"x"}]
)
def test_a_wrong_checksum_is_fetched_once_more_from_the_start(server, get, first):
    server.script = [first]
    assert get(server.url, SHA256) == BODY
    assert ranges(server) == [None, None]
    assert server.requests[1][1]["Cache-Control"] == "no-cache"


def test_the_checksum_is_blamed_only_when_two_downloads_agree(server, refused):
    server.script = [{"body": b"x"}, {"body": b"y"}]
    assert "differently each time" in refused(server.url, SHA256)
    server.script = [{"body": b"x"}] * 2
    assert "correct the checksum" in refused(server.url, SHA256)


def test_a_login_outranks_netrc_and_stays_with_its_server(server, get, tmp_path, monkeypatch):
    login = server.url.replace("//", "//me:p%40ss@")
    with serving(BODY) as mirror:
        server.script = [{"status": 302, "headers": {"Location": mirror.url}}]
        assert get(login) == BODY
    assert mirror.requests[0][1]["Authorization"] is None
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login other password thing\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    get(login)
    get(server.url)
    sent = [base64.b64decode(each["Authorization"].split()[1]) for _, each in server.requests]
    assert sent == [b"me:p@ss", b"me:p@ss", b"other:thing"]


def test_a_proxy_comes_from_the_setting_or_the_environment(server, get, monkeypatch):
    with serving(BODY) as proxy:
        get(server.url, proxy=proxy.origin)
        monkeypatch.setenv("http_proxy", proxy.origin)
        get(server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        get(server.url)
    assert [path for path, _ in proxy.requests] == [server.url] * 2
    assert len(server.requests) == 1


def test_a_private_authority(server, get, refused, tmp_path, monkeypatch):
    authority, bundle = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(bundle)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serving(BODY, tls) as private:
        assert "set downloads.ca_bundle" in refused(private.url)
        assert "is missing" in refused(private.url, ca_bundle=tmp_path / "none.pem")
        (tmp_path / "bad.pem").write_text("no certificate")
        assert "PEM" in refused(private.url, ca_bundle=tmp_path / "bad.pem")
        private.script = [{"status": 302, "headers": {"Location": server.url}}]
        assert "plain HTTP" in refused(private.url, ca_bundle=bundle)
        assert get(private.url, ca_bundle=bundle) == BODY
        monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
        monkeypatch.delenv("CURL_CA_BUNDLE", raising=False)
        monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
        assert get(private.url) == BODY


def test_secrets_in_a_url_reach_no_log_error_or_lock(server, get, refused, ctx, lock, caplog):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", "//me:hunter2@") + "?sig=hunter2&id=hunter2#hunter2"
    server.script = [{"cut": 10}, {}, {"status": 403}]
    get(url)
    said = [refused(url), refused(url, "0" * 64), refused(url.replace("http", "ftp"))]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = str(closed.getsockname()[1])
        said.append(refused(url.replace(str(server.server_port), port), retries=0, timeout=3))
    assert "sig=hunter2" in server.requests[0][0]
    assert "hunter2" not in "".join([*said, *ctx.lines, caplog.text, lock.read_text()])


def test_a_stalled_download_can_be_stopped(server, get, ctx):
    def stop_once_stalled(done, total, unit):
        ctx.positions.append(done)
        if ctx.positions.count(1000) > 1:
            raise Cancelled

    server.script, ctx.progress = [{"cut": 1000, "stall": True}], stop_once_stalled
    with pytest.raises(Cancelled):
        get(server.url, timeout=3600)
    assert not list(ctx.out.iterdir())


def test_a_local_file_is_verified_and_not_recorded(get, refused, tmp_path, lock):
    (source := tmp_path / "my model.bin").write_bytes(BODY)
    assert get(source, require_checksum=True) == get(source.as_uri(), SHA256) == BODY
    assert "was expected" in refused(source, "0" * 64)
    assert "Check the path" in refused(tmp_path)
    assert not lock.exists()


def test_a_url_that_cannot_be_parsed_is_explained_without_its_password(desk):
    def job(plan):
        plan.download("archive", "http://me:pa[ss@127.0.0.1/a.zip")

    assert desk.run(job).record.error.startswith("http://127.0.0.1/a.zip is not a valid URL.")
