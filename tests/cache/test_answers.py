"""A server's harmless answers fail no run, and a slow server holds none."""

import contextlib
import errno
import http.server
import io
import threading
from pathlib import Path

import pytest

from noxyard.core.cancel import CancelToken
from noxyard.core.network.access import Network
from noxyard.core.secrets import Secrets
from noxyard.core.settings import CacheSettings, Location
from noxyard.core.store import shared
from noxyard.core.store.backends import backend_for
from noxyard.errors import Cancelled
from tests.cache import servers, test_shared
from tests.cache.test_shared import counts
from tests.support import steps

team, served = test_shared.team, test_shared.served


def small(plan):
    plan.artifact("text", plan.call("small", steps.write, "a").out)


@contextlib.contextmanager
def behind_nginx(team, monkeypatch, rules):
    monkeypatch.setenv("CACHE_TOKEN", servers.TOKEN)
    with servers.nginx(team.folder / "server", rules) as team.remote:
        yield


@pytest.mark.needs("nginx")
def test_a_size_limit_keeps_out_only_the_large_result(team, monkeypatch):
    def body(plan):
        plan.call("large", steps.write, "a" * 200_000)
        small(plan)

    with behind_nginx(team, monkeypatch, "location /team { client_max_body_size 100k; }"):
        outcome = team.push(body=body)
    (warning,) = outcome.record.warnings
    assert (outcome.status, counts(outcome)[2]) == ("passed", 1)
    assert "large was not shared: it is over the server's size limit" in warning


@pytest.mark.needs("nginx")
@pytest.mark.parametrize("status", [403, 409])
def test_a_write_once_server_fails_no_run_and_gets_each_archive_once(team, monkeypatch, status):
    rules = f"""set $again ""; if (-f $request_filename) {{ set $again $request_method; }}
        if ($again = PUT) {{ return {status}; }}"""
    with behind_nginx(team, monkeypatch, rules):
        team.push(body=small)
        again = team.desk.run(small, *team.options("push=true"), "--force")
    assert (again.status, again.record.warnings) == ("passed", [])
    requests = (team.folder / "server/requests").read_text()
    assert (requests.count("PUT /team/cas/"), requests.count("PUT /team/ac/")) == (1, 2)


@pytest.mark.needs("nginx")
@pytest.mark.parametrize("write_once", [False, True])
def test_a_read_only_login_is_not_taken_for_a_write_once_server(team, monkeypatch, write_once):
    rules = """set $again ""; if (-f $request_filename) { set $again $request_method; }
        if ($again = PUT) { return 403; }"""
    with behind_nginx(team, monkeypatch, rules if write_once else ""):
        team.push(body=small)
        (file,) = (team.folder / "server/files").rglob("ac/*")
        withdrawn = shared.RemoteStore(backend_for(str(file.parents[1]), "", Network()))
        withdrawn.withdraw(withdrawn.look_up(file.name), lambda: None)
        if not write_once:
            monkeypatch.setenv("CACHE_TOKEN", "only-for-reading")
        again = team.push(body=small)
    assert again.status == ("passed" if write_once else "failed")
    assert ("does not replace" in "".join(again.record.warnings)) == write_once
    assert ("Give credentials that may write" in (again.record.error or "")) != write_once


def test_a_withdrawn_pass_that_the_server_keeps_serves_no_new_reader(team):
    team.push(body=small)
    (file,) = Path(team.remote).rglob("ac/*")
    kept, store = (
        file.read_bytes(),
        shared.RemoteStore(backend_for(str(team.remote), "", Network())),
    )
    store.withdraw(store.look_up(file.name), lambda: None)
    file.write_bytes(kept)
    assert "small" in team.run(body=small).ran


def test_a_pusher_puts_an_expired_archive_back_whether_it_made_or_fetched_it(served):
    served.push(body=small)
    maker, archive = served.desk, served.archive("text.txt")
    served.run(body=small)
    for desk in (maker, served.desk):
        archive.unlink()
        outcome = desk.run(small, *served.options("push=true"))
        assert (outcome["small"].status, archive.exists()) == ("skipped", True)


def test_a_pusher_writes_over_a_damaged_archive(team):
    team.push(body=small)
    test_shared.cut(team.archive("out/"))
    assert "small" in team.push(body=small).ran
    assert "small" not in team.run(body=small).ran


def test_a_full_disk_at_the_push_is_a_warning(team, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shared, "pack_output", full)
    outcome = team.push(body=small)
    assert outcome.status == "passed"
    assert "not shared: No space left" in outcome.record.warnings[0]


@contextlib.contextmanager
def scripted(handle):
    """Serve each request with `handle`, for answers that nginx and rclone cannot give."""
    methods = {"do_GET": handle, "do_PUT": handle, "log_message": lambda *_: None}
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def answer(request, status, body=b"", length=None):
    request.send_response(status)
    request.send_header("Content-Length", str(length or len(body)))
    request.end_headers()
    request.wfile.write(body)


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [("web", 503, ""), ("s3", 400, "RequestTimeout"), ("s3", 503, "SlowDown")],
)
def test_a_transient_answer_is_tried_again_with_the_whole_file(monkeypatch, kind, status, code):
    bodies = []

    def handle(request):
        bodies.append(request.rfile.read(int(request.headers["Content-Length"])))
        error = f"<Error><Code>{code}</Code></Error>".encode()
        answer(request, *((status, error) if len(bodies) == 1 else (200, b"")))

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up")
    with scripted(handle) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        backend = backend_for("s3://team" if kind == "s3" else url, "", Network())
        shared.RemoteStore(backend).put("cas/x", io.BytesIO(b"whole"), lambda: None)
    assert bodies == [b"whole", b"whole"]


@pytest.mark.parametrize("stalls", [False, True])
def test_a_broken_fetch_is_repeated_and_a_stalled_one_given_up(team, monkeypatch, stalls):
    team.push(body=small)
    done, asked = threading.Event(), []

    def handle(request):
        file = team.files / request.path.strip("/")
        data = file.read_bytes() if file.is_file() else b""
        if "cas/" not in request.path or asked:
            answer(request, 200 if data else 404, data)
            return
        asked.append(request.path)
        answer(request, 200, data[:600], len(data))
        if stalls:
            done.wait()

    if stalls:
        monkeypatch.setattr(shared, "STALL_S", 0.2)
    with scripted(handle) as team.remote:
        outcome = team.run(body=small)
        done.set()
    assert (outcome.status, "small" in outcome.ran) == ("passed", stalls)
    assert ("less than 1 MiB moved" in "".join(outcome.record.warnings)) == stalls


def test_a_transfer_that_blocks_can_be_cancelled():
    cancel, done = CancelToken(), threading.Event()
    with pytest.raises(Cancelled):
        shared._transfer(lambda _: (cancel.cancelled.set(), done.wait()), 1, cancel.check)
    done.set()


@pytest.mark.needs("nginx")
def test_the_probe_does_not_take_a_read_only_login_for_a_write_once_server(team, monkeypatch):
    def probe():
        cfg = CacheSettings(remote=Location(team.remote), push=True)
        return shared.SharedCache(cfg, Network(), Secrets({}), CancelToken(), print).probe()

    with behind_nginx(team, monkeypatch, ""):
        assert probe() == ""
        monkeypatch.setenv("CACHE_TOKEN", "only-for-reading")
        assert probe() == "it refuses: it answered 403"
