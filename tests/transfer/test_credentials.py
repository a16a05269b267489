"""No credential goes over plain HTTP to another host. A proxy on loopback plays that host."""

import subprocess
import sys
from unittest.mock import Mock

import pytest

from noxyard import NoxyardError, pipeline
from noxyard.core.actions import process
from noxyard.core.environments.indexes import Indexes
from noxyard.core.network.access import Network, exposed_to, refuse_exposure
from noxyard.core.network.download import Downloads, fetch
from noxyard.core.network.git import Git, fetch_checkout
from noxyard.core.store.backends import Refused, backend_for
from noxyard.ort.bench.history import Clone, Remote
from noxyard.ort.release.settings import Release
from noxyard.tools import search
from tests.ort.planning import plan_of
from tests.support import packages
from tests.support.desk import PYTHON
from tests.transfer.servers import Recorder, serving, through

FAR = "http://far.example.invalid"
LOGIN = FAR.replace("//", "//me:made-up@")
REFUSAL = r"plain HTTP, so .* would travel to far.example.invalid unencrypted.*https://"


@pytest.fixture
def far(monkeypatch, tmp_path):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serving(b"content") as server:
        through(monkeypatch, server.origin)
        yield server
    assert not [path for path, headers in server.requests if headers["Authorization"]]


@pytest.fixture
def netrc(tmp_path):
    (tmp_path / "netrc").write_text("machine far.example.invalid login me password made-up\n")


def download(folder, url, **options):
    fetch(Recorder(folder), url, "file", None, folder / "lock", Downloads(retries=0, **options))
    return (folder / "file").read_bytes()


def job(plan):
    plan.run("step", *PYTHON, "pass")


@pytest.mark.parametrize(
    ("url", "proxy", "host"),
    [
        ("https://far.invalid", "", ""),
        ("HTTP://Far.invalid:80/x", "", "far.invalid"),
        ("http://far.invalid", "http://127.0.0.1:1", "far.invalid"),
        ("http://localhost@far.invalid", "", "far.invalid"),
        ("http://127.0.0.1.far.invalid", "", "127.0.0.1.far.invalid"),
        ("http://far.invalid\\@localhost", "", "an unclear host"),
        ("http://localhost:1", "", ""),
        ("http://[::1]:1", "localhost:2", ""),
        ("http://127.0.0.2", "proxy.invalid:3128", "proxy.invalid"),
    ],
)
def test_who_could_read_a_request(url, proxy, host):
    assert exposed_to(url, {"http": proxy}) == host


def test_loopback_is_refused_only_while_a_distant_proxy_would_carry_it(monkeypatch):
    through(monkeypatch, "http://proxy.invalid:3128")
    with pytest.raises(NoxyardError, match=r"the proxy proxy.invalid.*Add localhost to NO_PROXY"):
        refuse_exposure("http://localhost:1", "the token")
    monkeypatch.setenv("NO_PROXY", "localhost")
    assert exposed_to("http://localhost:1") == ""


@pytest.mark.parametrize(("url", "token"), [(FAR, "made-up"), (LOGIN, ""), (f"{FAR}?sig=x", "")])
def test_the_cache_is_refused(far, url, token):
    with pytest.raises(NoxyardError, match=REFUSAL) as raised:
        backend_for(url, token, Network())
    assert "made-up" not in str(raised.value)


def test_a_redirect_takes_no_login_from_netrc(far, netrc, tmp_path):
    far.script = [{"status": 302, "headers": {"Location": FAR}}] * 2
    with pytest.raises(NoxyardError, match=r"the login in \.netrc would travel"):
        download(tmp_path, far.url)
    with (
        pytest.raises(Refused, match="plain HTTP"),
        backend_for(far.origin, "", Network()).get("ac/x"),
    ):
        pass


def test_an_unsigned_cache_on_another_host_gets_a_warning(far, desk, tmp_path):
    def warned(*settings):
        far.script = [{"status": 404}]
        record = desk.run(job, *(f"--set=cache.{each}" for each in settings)).record
        return [text for text in record.warnings if "unsigned" in text]

    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    assert len(warned(f"remote={FAR}")) == 1
    assert not warned(f"remote={FAR}", f"public_key={(tmp_path / 'key.pub').read_text().strip()}")
    assert not warned(f"remote={far.origin}")


def test_s3_may_sign_with_a_key_but_sends_no_session_token(far, monkeypatch):
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("AWS_ENDPOINT_URL", FAR)
    assert backend_for("s3://team", "", Network()).url == FAR
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up")
    with pytest.raises(NoxyardError, match=REFUSAL):
        backend_for("s3://team", "", Network())


def test_a_release_is_not_uploaded_there():
    with pytest.raises(NoxyardError, match=REFUSAL):
        Release(repository_url=FAR)


def test_downloads(far, tmp_path):
    for url in (f"{LOGIN}/file", f"{FAR}/file?sv=1&sig=x", f"{FAR}/file?access_token=x"):
        with pytest.raises(NoxyardError, match=REFUSAL):
            download(tmp_path, url)
    with pytest.raises(NoxyardError, match=r"the proxy proxy\.invalid"):
        download(tmp_path, far.url.replace("//", "//me:x@"), proxy="http://proxy.invalid:1")
    assert not far.requests
    assert download(tmp_path, f"{FAR}/file?version=2") == b"content"


def test_git_gets_no_token_and_asks_no_helper(far, tmp_path, monkeypatch):
    with pytest.raises(NoxyardError, match=REFUSAL):
        fetch_checkout(FAR, "", tmp_path / "clone", token="made-up")
    with pytest.raises(NoxyardError, match=REFUSAL):
        Clone(Remote(FAR, "", ""), tmp_path / "history", "made-up")
    assert not far.requests
    config = tmp_path / "gitconfig"
    config.write_text('[credential]\nhelper = "!f() { echo username=me; echo password=x; }; f"\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    far.script = [{"status": 401, "headers": {"WWW-Authenticate": "Basic"}}]
    with pytest.raises(NoxyardError, match="no login is sent over plain HTTP"):
        fetch_checkout(FAR, "", tmp_path / "clone")
    config.write_text("[http]\nproxy = proxy.invalid:1\n")
    with pytest.raises(NoxyardError, match=r"the proxy proxy\.invalid"):
        Git(tmp_path, far.origin, "made-up")


def test_an_index_with_a_login_is_refused_before_uv_starts(far, desk, monkeypatch):
    def install(plan):
        plan.environment("env", sys.executable, ["app"])

    packages.only_these_sources(monkeypatch, PIP_INDEX_URL=LOGIN)
    assert "is plain HTTP" in desk.run(install)["env"].error
    with pytest.raises(NoxyardError, match=REFUSAL):
        search._versions(LOGIN, "onnxruntime", Network())
    assert not far.requests
    assert Network().answers(LOGIN)

    Indexes(first=(f"corp={FAR}",)).refuse_exposed_logins(Network())
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", "made-up")
    with pytest.raises(NoxyardError, match="UV_INDEX_CORP_PASSWORD"):
        Indexes(first=(f"corp={FAR}",)).refuse_exposed_logins(Network())


def test_a_container_gets_no_hub_token_for_a_plain_endpoint(far, tmp_path, monkeypatch):
    packages.only_these_sources(monkeypatch, HF_TOKEN="made-up", HF_ENDPOINT=FAR)
    with pytest.raises(NoxyardError, match=REFUSAL):
        process.container_variables(plan_of(pipeline()(job), tmp_path), Mock(), None)
