"""Trusted publishing, with the real twine, against a server on loopback.

The server plays GitHub's token service, as the `id` package calls it, and PyPI's exchange and
upload, as warehouse/oidc/views.py answers. Sigstore is out of reach, so the signer is a stand-in.
"""

import base64
import email
import json
import os
import runpy
import ssl
import time
from pathlib import Path

import pytest
import requests
import trustme

from noxyard.core.files import sha256_file
from tests.release.index import serve
from tests.release.wheels import make_wheel
from tests.support.yard import write_files

PROGRAM = Path(__file__).parents[2] / "scripts" / "release" / "upload.py"
# As `pypi-attestations sign` does, it writes beside each file, and exits 1 at the first failure.
SIGNER = """
import json, os, sys
assert sys.argv[1] == "sign"
for file in sys.argv[2:]:
    if os.environ.get("REFUSE", "?") in file:
        sys.exit(1)
    with open(file + ".publish.attestation", "w") as attestation:
        json.dump({"of": os.path.basename(file)}, attestation)
"""


def identity(audience):
    """An unsigned JWT."""
    return f"e30.{base64.urlsafe_b64encode(json.dumps({'aud': audience}).encode()).decode()}."


class Services:
    def __init__(self):
        self.minted, self.uploads, self.listed = [], {}, []
        self.knows_publisher, self.lifetime = True, 900

    def __call__(self, environ, start_response):
        status, reply = self.answer(environ)
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(reply).encode()]

    def answer(self, environ):
        path, login = environ["PATH_INFO"], environ.get("HTTP_AUTHORIZATION", "")
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        if path == "/_/oidc/audience":
            return "200 OK", {"audience": "ours"}
        if path == "/job" and login == "bearer the-jobs-own":
            return "200 OK", {"value": identity(environ["QUERY_STRING"].removeprefix("audience="))}
        if path == "/_/oidc/mint-token":
            if not self.knows_publisher or json.loads(body)["token"] != identity("ours"):
                error = {"code": "invalid-publisher", "description": "no corresponding publisher"}
                return "422 Unprocessable", {"message": "Token request failed", "errors": [error]}
            self.minted.append(f"pypi-minted-{len(self.minted)}")
            expires = int(time.time()) + self.lifetime
            return "200 OK", {"success": True, "token": self.minted[-1], "expires": expires}
        if path == "/simple/onnxruntime/":
            return "200 OK", {"files": self.listed}
        if path != "/legacy/":
            return "404 Not Found", {}
        if base64.b64decode(login[6:]).decode() != f"__token__:{self.minted[-1]}":
            return "403 Forbidden", {}
        head = f"Content-Type: {environ['CONTENT_TYPE']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + body).get_payload()
        form = {part.get_param("name", header="content-disposition"): part for part in parts}
        signed = json.loads(form["attestations"].get_payload()) if "attestations" in form else None
        name, sha256 = form["content"].get_filename(), form["sha256_digest"].get_payload()
        self.uploads[name] = signed
        self.listed.append({"filename": name, "url": name, "hashes": {"sha256": sha256}})
        return "200 OK", {}


@pytest.fixture
def services(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    usual = Path(os.environ.get("REQUESTS_CA_BUNDLE") or requests.certs.where()).read_bytes()
    (tmp_path / "ca.pem").write_bytes(usual + b"\n" + authority.cert_pem.bytes())
    write_files(tmp_path / "site", {"pypi_attestations.py": SIGNER})
    services = Services()
    with serve(services, tls) as services.url, serve(services) as github:
        for name, value in {
            "GITHUB_ACTIONS": "true",
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{github}job",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "the-jobs-own",
            "TWINE_PASSWORD": "a-long-lived-token",
            "REQUESTS_CA_BUNDLE": tmp_path / "ca.pem",
            "PYTHONPATH": tmp_path / "site",
        }.items():
            monkeypatch.setenv(name, str(value))
        yield services


@pytest.fixture
def upload(services, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROGRAM.parent)
    monkeypatch.setenv("HOME", str(tmp_path))
    wheels = [make_wheel(tmp_path / "dist", abi=abi) for abi in ("cp311", "cp312")]
    (tmp_path / "sums").write_text("".join(f"{sha256_file(w)}  {w.name}\n" for w in wheels))
    words = ["upload", "--trusted-publishing", "--sums", tmp_path / "sums", "--output", tmp_path]
    words += ["--repository-url", f"{services.url}legacy/", "--index-url", f"{services.url}simple/"]
    main = runpy.run_path(str(PROGRAM))["main"]
    return lambda *more: main([*map(str, [*words, *wheels]), *more])


def test_a_minted_token_is_used_and_never_shown(upload, services, capfd, caplog):
    upload()
    assert (list(services.uploads.values()), len(services.minted)) == ([None, None], 1)
    assert "pypi-minted" not in "".join([*capfd.readouterr(), caplog.text])


def test_a_token_near_its_end_is_renewed(upload, services):
    services.lifetime = 200
    upload()
    assert len(services.minted) > len(services.uploads) == 2


def test_an_unknown_publisher_does_not_fall_back_on_a_password(upload, services):
    services.knows_publisher = False
    with pytest.raises(SystemExit, match="invalid-publisher"):
        upload()
    assert services.uploads == {}


def test_each_wheel_goes_up_with_its_own_attestation(upload, services, tmp_path):
    upload("--attestations")
    assert len(services.uploads) == 2
    for name, attestations in services.uploads.items():
        assert attestations == [{"of": name}]
        assert (tmp_path / f"{name}.publish.attestation").exists()


def test_nothing_goes_up_when_one_wheel_cannot_be_signed(upload, services, monkeypatch):
    monkeypatch.setenv("REFUSE", "cp312")
    with pytest.raises(SystemExit, match=r"could not be signed\. Nothing was uploaded"):
        upload("--attestations")
    assert services.uploads == {}


@pytest.mark.slow
@pytest.mark.needs("network")
def test_the_session_publishes_an_approved_release_with_the_jobs_identity(warm_yard, services):
    wheel = make_wheel(warm_yard.folder / "dist")
    warm_yard.write(
        "noxyard.toml",
        f"""
        package.legs = ["linux_cpu_cp311"]
        release.dist = "dist"
        release.partial = true
        release.trusted_publishing = true
        release.repository_url = "{services.url}legacy/"
        """,
    )
    signing = warm_yard.plan("publish", "--set", "release.attestations=true")["steps"]
    assert "--attestations" in signing["upload"]["argv"]
    assert {"signer", "artifact:attestations"} < set(signing)

    output = warm_yard.passes("release_check publish").output
    assert services.uploads == {wheel.name: None}
    assert "Only the files of" in output
    kept = b"".join(path.read_bytes() for path in warm_yard.workdir.rglob("*") if path.is_file())
    # The runner swallows the commands that tell it what to hide.
    shown = "".join(line for line in output.splitlines() if not line.startswith("::add-mask::"))
    for secret in "pypi-minted", "the-jobs-own":
        assert secret not in shown
        assert secret.encode() not in kept
