"""Fetching models with the real client, from a hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import urlsplit

import pytest
from huggingface_hub import close_session, constants

from noxyard.core.network.access import Network
from noxyard.core.network.download import Downloads
from noxyard.errors import Cancelled, NoxyardError
from noxyard.ml import hub
from noxyard.pipelines.whisper import whisper
from tests.ort.planning import plan_of
from tests.transfer.servers import through

COMMIT = hashlib.sha1(b"a commit of the test hub").hexdigest()
FILES = {
    "config.json": b"{}",
    "model.safetensors": b"weights" * 1000,
    "pytorch_model.bin": b"the same again",
    "README.md": b"words",
}
ACCESS = {"private": False, "gated": False}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        status, code, body = 200, "", b""
        if "/missing/" in path:
            status, code = 404, "RepoNotFound"
        elif "/broken/" in path:
            status = 403
        elif path.endswith("/nowhere"):
            status, code = 404, "RevisionNotFound"
        elif path.startswith("/api/models/"):
            files = [
                {"rfilename": name} for name in (["README.md"] if "/empty/" in path else FILES)
            ]
            body = json.dumps({"id": "x", "sha": COMMIT, "siblings": files, **ACCESS}).encode()
        elif "/gated/" in path and self.headers["Authorization"] != "Bearer granted":
            status, code = 401, "GatedRepo"
        else:
            body = FILES.get(path.rpartition("/")[2], b"{}")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Step:
    def __init__(self):
        self.lines, self.bytes = [], []

    def log(self, line):
        self.lines.append(line)

    warn = keep_private = log

    def progress(self, done, total, unit):
        self.bytes.append((done, total))


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The paths that the hub was asked for."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The client reads its variables once, on import.
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "stranger")
        yield server.asked
        server.shutdown()


def test_only_the_needed_files_come_and_they_are_copies(asked, tmp_path):
    step = Step()
    assert hub.download_snapshot(step, "team/model", "main", tmp_path / "out", Network()) == COMMIT
    files = sorted((tmp_path / "out").iterdir())
    assert {file.name: file.read_bytes() for file in files} == {
        name: FILES[name] for name in ("config.json", "model.safetensors")
    }
    assert all(not file.is_symlink() and file.stat().st_nlink == 1 for file in files)
    assert all(COMMIT in path for path in asked if "/resolve/" in path)
    assert (7000, 7000) in step.bytes


def test_the_hubs_cache_is_used_and_serves_offline(asked, tmp_path, monkeypatch):
    hub.download_snapshot(Step(), "team/model", COMMIT, tmp_path / "first", Network())
    asked.clear()
    hub.download_snapshot(Step(), "team/model", COMMIT, tmp_path / "second", Network())
    assert not [path for path in asked if "/resolve/" in path]

    asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.download_snapshot(Step(), "team/model", COMMIT, tmp_path / "offline", Network())
    assert (tmp_path / "offline/model.safetensors").read_bytes() == FILES["model.safetensors"]
    with pytest.raises(NoxyardError, match="HF_HUB_OFFLINE is set"):
        hub.download_snapshot(Step(), "team/other", COMMIT, tmp_path / "other", Network())
    assert not asked


@pytest.fixture
def sharded(monkeypatch):
    index = json.dumps({"weight_map": {"a": "part-a.safetensors", "b": "part-b.safetensors"}})
    names = ("config.json", "part-a.safetensors", "part-b.safetensors", "vocab.json")
    files = {**dict.fromkeys(names, b"{}"), "model.safetensors.index.json": index.encode()}
    monkeypatch.setitem(globals(), "FILES", files)
    return files


def test_every_shard_that_an_index_names_comes_or_the_fetch_fails(asked, tmp_path, sharded):
    hub.download_snapshot(Step(), "team/model", "main", tmp_path / "out", Network())
    assert {file.name for file in (tmp_path / "out").iterdir()} == set(sharded)
    del sharded["part-b.safetensors"]
    with pytest.raises(NoxyardError, match="lacks part-b"):
        hub.download_snapshot(Step(), "team/model", "main", tmp_path / "other", Network())


def test_a_model_that_the_hubs_cache_has_in_part_is_not_fetched(
    asked, tmp_path, monkeypatch, sharded
):
    def again(step=None):
        hub.download_snapshot(step or Step(), "team/model", COMMIT, tmp_path / "out", Network())

    again()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    next(tmp_path.glob("hub cache/*/snapshots/*/vocab.json")).unlink()
    with pytest.raises(NoxyardError, match="not in the cache"):
        again()
    shutil.rmtree(tmp_path / "assets")  # As if another tool had filled the cache.
    again(step := Step())
    assert "may lack some of its files" in step.lines[0]
    next(tmp_path.glob("hub cache/*/snapshots/*/part-b.safetensors")).unlink()
    with pytest.raises(NoxyardError, match="lacks part-b"):
        again()


def test_a_gated_model_says_how_to_get_access(asked, tmp_path, monkeypatch):
    with pytest.raises(NoxyardError, match=r"gated.*huggingface.co/team/gated.*HF_TOKEN") as raised:
        hub.download_snapshot(Step(), "team/gated", "main", tmp_path / "out", Network())
    assert "stranger" not in str(raised.value)
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert (
        hub.download_snapshot(Step(), "team/gated", "main", tmp_path / "out", Network()) == COMMIT
    )


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("team/missing", "main", "no model team/missing, or it is private"),
        ("team/model", "nowhere", "has no revision nowhere"),
        ("team/broken", "main", "the hub answered 403"),
        ("team/empty", "main", "has no PyTorch weights"),
    ],
)
def test_failures_name_their_cause(asked, tmp_path, model, revision, message):
    with pytest.raises(NoxyardError, match=message):
        hub.download_snapshot(Step(), model, revision, tmp_path / "out", Network())


def test_a_branch_is_pinned_in_the_lock_on_first_use(asked, tmp_path):
    plan = plan_of(whisper, tmp_path, "whisper.model=team/model", profile="lite")
    fetch, recheck = plan["model"].action.function, plan["model"].recheck.function
    pin, step = ("team/model", "", tmp_path / "noxyard.lock"), Step()
    for step.out in (tmp_path / "first", tmp_path / "second"):
        asked.clear()
        assert (
            fetch(step, *pin[:2], (pin[2], Downloads()), ()).summary
            == f"team/model at revision {COMMIT}"
        )
        assert recheck(step.out / ".revision", *pin) == ""
    assert not [path for path in asked if "main" in path]
    pin[2].write_text(pin[2].read_text().replace(COMMIT, "0" * 40))
    assert "does not have this revision" in recheck(step.out / ".revision", *pin)


def test_the_token_stays_off_plain_http_to_another_host(asked, tmp_path, monkeypatch):
    proxy, url = constants.ENDPOINT, "http://hub.example.invalid"
    through(monkeypatch, proxy)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(proxy, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    close_session()  # A session reads the proxy's variables once.
    try:
        with pytest.raises(NoxyardError, match=r"hub's token would travel.*HF_ENDPOINT"):
            hub.download_snapshot(Step(), "team/model", "main", tmp_path / "out", Network())
        assert not asked
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert (
            hub.download_snapshot(Step(), "team/model", "main", tmp_path / "out", Network())
            == COMMIT
        )
    finally:
        close_session()


def test_a_download_can_be_stopped(asked, tmp_path):
    class Stopped(Step):
        def progress(self, *_):
            raise Cancelled

    with pytest.raises(Cancelled):
        hub.download_snapshot(Stopped(), "team/model", "main", tmp_path / "out", Network())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        (
            "config.json model.safetensors vocab.json merges.txt",
            "flax_model.msgpack model.fp32-00001-of-00002.safetensors pytorch_model.bin "
            "model.safetensors.index.fp32.json onnx/model.onnx onnx/config.json README.md",
        ),
        (
            "model-00001-of-00002.safetensors model.safetensors.index.json tokenizer.model",
            "pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json training_args.bin",
        ),
        (
            "model_index.json unet/config.json unet/diffusion_pytorch_model.safetensors "
            "vae/diffusion_pytorch_model.bin",
            "v1-5-pruned.safetensors unet/diffusion_pytorch_model.bin "
            "unet/diffusion_pytorch_model.fp16.safetensors",
        ),
    ],
)
def test_one_copy_of_the_weights_is_needed(wanted, unwanted):
    assert hub.needed([*wanted.split(), *unwanted.split()]) == sorted(wanted.split())
