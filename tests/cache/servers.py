"""Real cache servers on loopback."""

import contextlib
import getpass
import os
import socket
import subprocess

from tests.support.desk import eventually

TOKEN = "a-token-that-may-write"
NGINX = """
daemon off; master_process off; user {user}; pid "{folder}/pid"; error_log "{folder}/errors";
events {{}}
http {{
    access_log "{folder}/requests";
    {temporary}
    server {{
        listen 127.0.0.1:{port};
        root "{folder}/files";
        client_max_body_size 0;
        {rules}
        dav_methods PUT;
        create_full_put_path on;
        set $who "$request_method $http_authorization";
        if ($who !~ "^(GET |PUT Bearer {token}$)") {{ return 403; }}
    }}
}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(argv, port, **options):
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL, **options) as server:
        try:
            eventually(lambda: server.poll() is not None or answers(port))
            assert server.poll() is None
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def nginx(folder, rules=""):
    """Anyone may read, and the token may write. The entries are in `files/team`."""
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f'{each}_temp_path "{folder}/{each}";' for each in kinds)
    (folder / "files").mkdir(parents=True)
    values = {"user": getpass.getuser(), "temporary": temporary, "token": TOKEN, "rules": rules}
    (folder / "conf").write_text(NGINX.format(folder=folder, port=port, **values))
    with running(["nginx", "-e", folder / "errors", "-c", folder / "conf"], port):
        yield f"http://127.0.0.1:{port}/team"


@contextlib.contextmanager
def s3(folder):
    """Gives the variables that reach it. The bucket `team` is the folder `files/team`."""
    port = free_port()
    (folder / "files/team").mkdir(parents=True)
    argv = ["rclone", "serve", "s3", folder / "files", f"--addr=127.0.0.1:{port}"]
    argv += ["--auth-key=an-id,a-secret-key", "--dir-cache-time=0s", f"--config={os.devnull}"]
    with running(argv, port):
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "an-id",
            "AWS_SECRET_ACCESS_KEY": "a-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
