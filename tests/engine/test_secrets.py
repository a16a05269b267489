import base64
import hashlib
import http.server
import math
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noxyard import Measure, Secret, Settings, Verdict
from noxyard.core import settings
from noxyard.core.config import Config
from noxyard.core.network.access import entry_name
from noxyard.core.secrets import Secrets, StreamMask
from tests.support import steps
from tests.support.desk import PYTHON
from tests.support.yard import write_files

DRIP = """
import os, sys, time
for name in ("DECLARED", "HF_TOKEN", "HTTPS_PROXY"):
    for letter in os.environ[name]:
        os.write(1, letter.encode()); time.sleep(0.001)
print(sys.argv[1]); sys.exit(1)
"""
PLANTED = [
    "s3cret-declared",
    "hf_planted_token",
    "proxy-password",
    "url-password",
    "signed-query-1",
]


def test_planted_secrets_reach_no_file_and_no_console(desk, monkeypatch, capfd):
    monkeypatch.setenv("DECLARED", PLANTED[0])
    monkeypatch.setenv("HF_TOKEN", PLANTED[1])
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{PLANTED[2]}@127.0.0.1:9")
    url = f"https://me:{PLANTED[3]}@127.0.0.1/a.whl?sig={PLANTED[4]}"

    def job(plan):
        plan.note(f"from {url}")
        plan.run("drip", *PYTHON, DRIP, url, env={"DECLARED": Secret("DECLARED")}, stdout="said")
        plan.call("tell", steps.tells, Secret("DECLARED"))

    desk.launch(job, options=["--dry-run", "--wheel", url])
    outcome = desk.run(job, "--wheel", url)
    assert outcome.log("drip").startswith("******http://me:***@127.0.0.1:9")
    stored = [
        each for base in (desk.workdir, desk.cache) for each in base.rglob("*") if each.is_file()
    ]
    everything = "".join(
        [*capfd.readouterr(), *(each.read_text("utf-8", "replace") for each in stored)]
    )
    assert "refused ***" in everything
    assert [secret for secret in PLANTED if secret in everything] == []


@given(
    st.lists(st.text("abX", min_size=2, max_size=5), min_size=1, max_size=3),
    st.lists(st.text("abX\n", max_size=7)),
)
def test_no_split_lets_a_secret_through(values, chunks):
    secrets = Secrets({})
    for value in values:
        secrets.add(value)
    mask = StreamMask(secrets)
    shown = (b"".join(mask.feed(chunk.encode()) for chunk in chunks) + mask.flush()).decode()
    assert not any(value in shown for value in values)
    if not any(value in "".join(chunks) for value in values):
        assert shown == "".join(chunks)


def test_ordinary_words_are_not_taken_for_secrets():
    variables = {"TOKENIZERS_PARALLELISM": "sometimes", "URL": "ssh://git@example.com/repo"}
    assert Secrets(variables).values == []


def test_a_login_is_masked_however_it_is_spelt():
    urls = ["https://ghp_aaaaaaaaaaaaaaaaaaaa:x@example.com", "https://me:pass@word1@example.com/a"]
    assert Secrets({}, urls).mask(urls) == [
        "https://***@example.com",
        "https://me:***@example.com/a",
    ]


def test_a_short_secret_leaves_the_records_structure_alone(desk, monkeypatch):
    monkeypatch.setenv("DECLARED", "pass")

    def job(plan):
        plan.call("use", steps.write, Secret("DECLARED"))

    assert desk.run(job).status == "passed"


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        ("password=hunter2hunter2&secret=abc", "password=***&***"),
        ("code=0123456789abcdef", "code=***"),
        ("code=01234567", "***"),
        ("filename=onnxruntime-1.21.0.whl&dl=1", "filename=onnxruntime-1.21.0.whl&dl=1"),
    ],
)
def test_a_long_value_in_a_query_is_masked_unless_its_name_is_harmless(query, shown):
    url = f"https://example.com/file?{query}"
    assert Secrets({}, [url]).mask(url) == f"https://example.com/file?{shown}"


@pytest.mark.parametrize(
    "name",
    [
        "api_token",
        "CACHE_SIGNING_KEY",
        "PGPASSWORD",
        "AWS_ACCESS_KEY_ID",
        "AWSAccessKeyId",
        "X-Amz-Signature",
        "credentials",
        "secrets.prod",
        "GH_PAT",
        "apiKey",
        "DEPLOY_KEY",
        "HF_TOKEN_2",
        "Authorization",
    ],
)
def test_a_name_says_that_it_holds_a_secret(name):
    assert Secrets({name: "0123-abcd"}).mask("is 0123-abcd") == "is ***"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("token_variable", "BENCH_GIT_TOKEN"),
        ("cache_secrets", "CACHE_SIGNING_KEY"),
        ("public_key", "ssh-ed25519 AAAA0123"),
        ("token_file", "/run/secrets/one"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("max_tokens", "123456789"),
        ("tokenizer", "openai/whisper-tiny"),
        ("pad_token", "<|endoftext|>"),
        ("metric_key", "accuracy"),
        ("USE_AUTH", "true"),
        ("SSH_AUTH_SOCK", "/tmp/agent.1234"),
        ("OLDPWD", "/no/such/folder"),
    ],
)
def test_what_only_sounds_like_a_secret_is_none(name, value):
    assert Secrets({name: value}).values == []


def test_a_path_or_a_choice_is_no_secret_whatever_its_setting_is_called(monkeypatch, tmp_path):
    monkeypatch.setitem(settings.TABLES, "deploy", None)  # Forgotten afterwards.
    del settings.TABLES["deploy"]

    class Deploy(Settings, table="deploy"):
        signing_key: Path | None = None
        auth: Literal["none", "oauth2"] = "oauth2"

    assert Config.load(None, {}, ["deploy.signing_key=keys/0.pem"], tmp_path).secrets.values == []


def test_a_value_as_short_as_a_word_is_masked_beside_its_name():
    secrets = Secrets({"DB_PASSWORD": "test", "OTHER_PASSWORD": "hunter2"})
    assert secrets.mask("test DB_PASSWORD=test hunter2") == "test DB_PASSWORD=*** ***"


def test_a_short_secret_leaves_a_dry_run_and_a_verdict_whole(desk, monkeypatch, capfd):
    monkeypatch.setenv("DECLARED", "an")

    def job(plan):
        plan.run("plan", *PYTHON, "pass", env={"DECLARED": Secret("DECLARED")})
        plan.gate("judge", steps.gives, Verdict(True, "an", (Measure("x", math.nan),)))

    desk.launch(job, options=["--dry-run"])
    assert "#   plan   will run" in capfd.readouterr().out
    verdict = desk.run(job)["judge"].verdict
    assert verdict.summary == "***"
    assert math.isnan(verdict.measures[0].value)


def test_a_file_is_searched_for_secrets_and_private_keys():
    secrets = Secrets({"HF_TOKEN": "hf_0123456789"})
    files = (b"x = 'hf_0123456789'", b"-----BEGIN PRIVATE KEY-----", b"hf_")
    assert list(map(secrets.found_in, files)) == [True, True, False]


def test_the_locks_names_do_not_follow_the_rule_for_secrets():
    url = "https://example.com/file"
    assert entry_name(f"{url}?sv=1&sig=2&X-Goog-Date=3&my_token=4&jwt=5&apikey=6") == url
    for name in ("key", "passwd", "credential", "token_2"):
        digest = hashlib.sha256(f"{name}=1".encode()).hexdigest()[:12]
        assert entry_name(f"{url}?{name}=1") == f"{url} (query {digest})"


CACHES = ("CACHE_TOKEN", "CACHE_SIGNING_KEY", "AWS_SECRET_ACCESS_KEY", "NOXYARD_CACHE_REMOTE")
NAMES = f"import os; print(*(name for name in {CACHES} if name in os.environ))"


def starts_children(ctx, token=None):
    ctx.run([*PYTHON, NAMES])
    ctx.log(subprocess.check_output([*PYTHON, NAMES], text=True))
    ctx.log(token or "")


@pytest.mark.parametrize(
    ("remote", "inherited"),
    [
        ("s3://team/cache", []),
        ("https://me:a-password@127.0.0.1:9/cache", ["AWS_SECRET_ACCESS_KEY"]),
    ],
)
def test_the_caches_credentials_reach_only_steps_that_ask(desk, monkeypatch, remote, inherited):
    values = dict(zip(CACHES, ("token-0123", "key-012345", "aws-012345", remote), strict=True))
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    show = "import os; print(os.environ['CACHE_SIGNING_KEY'], len(os.environ['OWN']))"

    def job(plan):
        plan.use_shared_cache = False
        plan.run("command", *PYTHON, NAMES)
        plan.call("function", starts_children)
        own = {"OWN": Secret("CACHE_TOKEN")}
        plan.run("asks", *PYTHON, show, env=own, pass_env=["CACHE_SIGNING_KEY"])
        plan.call("takes", starts_children, Secret("CACHE_TOKEN"))

    outcome = desk.run(job)
    assert outcome.log("command").split() == inherited
    assert outcome.log("function").split() == inherited * 2
    assert outcome.log("asks").split() == ["***", "10"]
    assert outcome.log("takes").split() == [*inherited * 2, "***"]
    assert {name: os.environ[name] for name in CACHES} == values


def test_a_function_that_passes_a_credential_gives_it_to_no_command(desk, monkeypatch):
    monkeypatch.setenv("CACHE_TOKEN", "token-0123")

    def job(plan):
        plan.call("function", starts_children, pass_env=["CACHE_TOKEN"])
        plan.run("command", *PYTHON, NAMES)

    outcome = desk.run(job)
    assert outcome.log("function").split().count("CACHE_TOKEN") == 2
    assert "CACHE_TOKEN" not in outcome.log("command")


class Empty(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.tokens.append(self.headers["X-Amz-Security-Token"])
        self.send_response(404)
        self.send_header("Content-Length", "0")
        self.end_headers()


def test_no_library_logs_and_the_team_still_does(yard, tmp_path):
    pytest.importorskip("boto3")
    write_files(
        tmp_path / "elsewhere",
        {
            "chatty.py": """
            import logging
            log = logging.getLogger("chatty")
            log.addHandler(logging.StreamHandler())
            def work():
                log.critical("from a library")
            """
        },
    )
    yard.write(
        "noxfile.py",
        """
        import logging, os
        import chatty, noxyard

        @noxyard.pipeline()
        def go(plan):
            chatty.work()
            logging.getLogger("team").info("ours, with %s", os.environ["AWS_SESSION_TOKEN"])
            plan.call("nothing", work)

        def work(ctx):
            chatty.work()

        @noxyard.pipeline()
        def crash(plan):
            raise ValueError(os.environ["AWS_SESSION_TOKEN"])

        noxyard.register(go, crash)
        """,
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        server.tokens = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "MADEUPKEYID",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret-0123",
            "AWS_SESSION_TOKEN": "made-up-session-0123",
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": str(tmp_path / "elsewhere"),
        }
        try:
            output = yard.nox("go crash", "--set", "cache.remote=s3://team/cache", env=env).output
        finally:
            server.shutdown()
    assert set(server.tokens) == {"made-up-session-0123"}
    assert set(re.findall(r"(?m)^([\w.]+) > ", output)) == {"nox", "team"}
    assert "Session go was successful" in output
    assert "team > ours, with ***" in output
    assert "ValueError: ***" in output
    assert not re.search("from a library|made-up|MADEUP", output)


def test_a_name_in_a_query_is_masked_only_there():
    secrets = Secrets({}, ["https://example.com/a?model=bert-base-uncased&token=some-plain-words"])
    assert secrets.mask("bert-base-uncased some-plain-words") == "bert-base-uncased ***"
    assert secrets.mask("?model=bert-base-uncased") == "?model=***"


def test_a_run_says_which_saved_output_was_masked(desk, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "planted-123")

    def job(plan):
        tell = "import os; print(os.environ['MY_TOKEN'])"
        plan.run("tell", *PYTHON, tell, stdout="told", pass_env=["MY_TOKEN"])
        plan.run("quiet", *PYTHON, "print(1)", stdout="whole")

    warnings = desk.run(job).record.warnings
    assert [("told has ***" in each) for each in warnings if "***" in each] == [True]


@given(st.text(min_size=8, max_size=30), st.binary(max_size=5), st.binary(max_size=5))
def test_a_secret_is_masked_in_base64_whatever_stands_around_it(value, before, after):
    secrets = Secrets({})
    secrets.add(value)
    shown = secrets.mask(base64.b64encode(before + value.encode() + after).decode())
    assert len(shown.replace("***", "")) <= len(before + after) * 4 / 3 + 6


def test_what_a_functions_children_print_is_masked(yard):
    yard.write(
        "noxfile.py",
        """
        import ctypes, os, subprocess, sys
        import noxyard

        CHILD = "import os, sys; print('child', os.environ['API_TOKEN'], file=sys.%s)"

        def talks(ctx):
            token = os.environ["API_TOKEN"].encode()
            subprocess.run([sys.executable, "-c", CHILD % "stdout"], check=True)
            subprocess.run([sys.executable, "-c", CHILD % "stderr"], stderr=sys.stderr, check=True)
            sys.stdout.buffer.write(b"bytes %s\\n" % token)
            sys.stdout.flush()
            if os.name == "posix":  # More than a pipe takes, from code that holds the GIL.
                ctypes.PyDLL(None).write(1, b"native\\n" * 50_000, 350_000)
            os.write(1, b"unfinished %s" % token)

        @noxyard.pipeline()
        def job(plan):
            plan.call("talk", talks, pass_env=["API_TOKEN"])

        noxyard.register(job)
        """,
    )
    result = yard.passes("job", env={"API_TOKEN": "t0ken-0123456789"})
    assert "0123456789" not in result.output
    for said in ("child ***", "bytes ***", "unfinished ***"):
        assert said in result.stdout
    assert "child ***" in result.stderr
    assert result.stdout.count("native") == (50_000 if os.name == "posix" else 0)
    assert "the steps have ended" not in result.output


@pytest.mark.parametrize("length", [58, 93, 114, 400])
def test_a_long_secret_is_masked_in_the_lines_of_the_base64_command(length):
    secrets = Secrets({})
    secrets.add(value := hashlib.shake_128().hexdigest(length)[:length])
    shown = secrets.mask(base64.encodebytes(f"{value}\n".encode()).decode())
    assert len(shown.replace("***", "").strip()) <= 12


def with_a_function(yard, body):
    yard.write(
        "noxfile.py",
        f"""
        import ctypes, os, subprocess
        import nox, noxyard

        def talks(ctx):
            {body}

        @noxyard.pipeline()
        def job(plan):
            plan.call("talk", talks, pass_env=["API_TOKEN"])

        noxyard.register(job)

        @nox.session(python=False)
        def plain(session):
            session.run("echo", "later", external=True)
        """,
    )
    return {"API_TOKEN": "t0ken-0123456789", "PYTHONUNBUFFERED": ""}


def test_what_native_code_leaves_in_its_buffer_is_masked(yard):
    library = "ucrtbase" if os.name == "nt" else None
    body = f"ctypes.CDLL({library!r}).puts(b'native ' + os.environ['API_TOKEN'].encode())"
    assert "native ***" in yard.passes("job", env=with_a_function(yard, body)).stdout


@pytest.mark.needs("posix")
def test_a_childs_output_and_errors_stay_in_order_in_one_log(yard):
    child = "for i in $(seq 200); do echo out; echo err >&2; done"
    env = os.environ | with_a_function(yard, f"subprocess.run({child!r}, shell=True)")
    call = [sys.executable, "-m", "nox", "-s", "job", "--", "--cache-dir", yard.cache]
    log = subprocess.check_output(call, cwd=yard.folder, env=env, stderr=subprocess.STDOUT)
    assert b"out\nerr\n" * 200 in log


@pytest.mark.needs("posix")
def test_a_reader_that_has_gone_does_not_fail_a_later_session(yard):
    with_a_function(yard, "pass")
    with yard.start("job plain", env={"PYTHONUNBUFFERED": ""}) as process:
        process.stdout.close()
        assert process.wait() == 0, process.stderr.read()
