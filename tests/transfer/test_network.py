"""Every client takes its certificates and its proxy from one `Network`."""

import json
import socket
import ssl
from pathlib import Path

import pytest
import requests
import trustme
from packaging.version import Version

from noxyard import NoxyardError
from noxyard.core.network.access import CA_VARIABLES, Network
from noxyard.core.store import backends
from noxyard.core.store.backends import Silent, Unreachable, backend_for
from noxyard.ml import hub
from noxyard.tools import search
from tests.transfer.servers import serving


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    for name in (*CA_VARIABLES, "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")


@pytest.fixture
def private(tmp_path):
    """A server whose certificate comes from the authority in `ca.pem`."""
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serving(b"content", tls) as server:
        yield server


def read(kind, origin, network, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", origin)
    with backend_for("s3://team" if kind == "s3" else origin, "", network).get("ac/x") as file:
        return file.read()


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_the_cache_trusts_a_private_authority(kind, private, tmp_path, monkeypatch):
    with pytest.raises(Unreachable, match=r"not trusted.*downloads\.ca_bundle"):
        read(kind, private.origin, Network(), monkeypatch)
    assert read(kind, private.origin, Network(tmp_path / "ca.pem"), monkeypatch) == b"content"
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert read(kind, private.origin, Network(), monkeypatch) == b"content"


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_a_silent_cache_is_told_from_one_that_refuses(kind, monkeypatch):
    monkeypatch.setattr(backends, "READ_S", 0.1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(Unreachable, match="refused the connection") as raised:
            read(kind, origin, Network(), monkeypatch)
        assert not isinstance(raised.value, Silent)
        server.listen()
        with pytest.raises(Silent):
            read(kind, origin, Network(), monkeypatch)


def test_the_hubs_client_trusts_it_too(private, tmp_path):
    from huggingface_hub import get_session

    hub._configure_client(Network(tmp_path / "ca.pem"))
    assert get_session().get(private.url).content == b"content"
    hub._configure_client(Network())
    with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
        get_session().get(private.url)


def test_the_setting_adds_to_the_public_authorities_and_a_variable_replaces_them(
    private, tmp_path, monkeypatch
):
    own, public = tmp_path / "ca.pem", Path(requests.certs.where()).read_bytes()
    joined = Network(own).with_pip({}).uv_files()["SSL_CERT_FILE"].read_bytes()
    assert own.read_bytes() in joined
    assert public in joined
    monkeypatch.setenv("CURL_CA_BUNDLE", str(own))
    assert Network().certificates() == own.resolve()


def test_uv_gets_the_settings_unless_pip_has_its_own(monkeypatch):
    for name in ("UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES"):
        monkeypatch.delenv(name, raising=False)
    network = Network(proxy="http://ours.invalid", timeout=90, retries=0)
    names = ("HTTPS_PROXY", "UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES")
    assert list(map(network.uv_variables({}).get, names)) == ["http://ours.invalid", "90", "0"]
    pips = network.with_pip({"proxy": "http://pips.invalid", "timeout": "7.5", "retries": "2"})
    assert list(map(pips.uv_variables({}).get, names)) == ["http://pips.invalid", "7", "2"]
    assert Network().uv_variables({}) == {}


def test_no_proxy_exempts_a_host_from_the_setting(monkeypatch):
    monkeypatch.setenv("no_proxy", "near.invalid")
    network = Network(proxy="http://ours.invalid")
    assert network.proxies("https://near.invalid/x") == {}
    assert network.proxies("https://far.invalid/x")["https"] == "http://ours.invalid"


FILES = ["my_app-1.0+cpu-py3-none-any.whl", "my-app-2.0.tar.gz", "my_app_gpu-3-py3-none-any.whl"]
PAGES = {
    "text/html": "".join(f'<a href="{each.replace("+", "%2B")}#x">my..</a>' for each in FILES),
    "application/vnd.pypi.simple.v1+json": json.dumps(
        {
            "meta": {"api-version": "1.0"},
            "name": "my-app",
            "files": [{"filename": each, "url": each, "hashes": {}} for each in FILES],
        }
    ),
}


@pytest.mark.parametrize("kind", PAGES)
def test_an_index_lists_versions_in_either_form(kind):
    with serving(PAGES[kind].encode()) as server:
        server.script = [{"headers": {"Content-Type": kind}}]
        found = search._versions(server.url, "my-app", Network())
    assert found == {Version("1.0+cpu"), Version("2.0")}


def test_a_page_that_is_no_index_is_named():
    with serving(b"[]") as server:
        server.script = [{"headers": {"Content-Type": "application/json"}}]
        with pytest.raises(NoxyardError, match="not a package index's page"):
            search._versions(server.url, "my-app", Network())
