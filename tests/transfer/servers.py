"""A file server on loopback that misbehaves to order, and a context for a download step."""

import contextlib
import http.server
import threading


class Recorder:
    def __init__(self, out):
        self.out = out
        self.lines, self.warnings, self.waits, self.positions = [], [], [], []
        self.log, self.warn, self.sleep = self.lines.append, self.warnings.append, self.waits.append

    def progress(self, done, total, unit):
        self.positions.append((done, total))


class Handler(http.server.BaseHTTPRequestHandler):
    """Each request takes the next of `server.script`: a dict that says how to answer."""

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        how = server.script.pop(0) if server.script else {}
        body, status = how.get("body", server.body), how.get("status", 200)
        headers = {"ETag": '"one"', **how.get("headers", {})}
        wanted = self.headers["Range"]
        if (
            wanted
            and how.get("ranges", True)
            and self.headers["If-Range"] in (None, headers["ETag"])
        ):
            first = how.get("first", int(wanted.removeprefix("bytes=").rstrip("-")))
            headers["Content-Range"] = f"bytes {first}-{len(body) - 1}/{len(body)}"
            body, status = body[first:], 206
        if status >= 300:
            body = b""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body[: how.get("cut")])
        if how.get("stall"):
            server.closing.wait()

    def log_message(self, *_):
        pass


def through(monkeypatch, proxy):
    """Send every plain HTTP request to `proxy`, which can then play any host."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, proxy)


@contextlib.contextmanager
def serving(body, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.body, server.script, server.requests = body, [], []
        server.closing = threading.Event()
        server.origin = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        server.url = f"{server.origin}/model.bin"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
