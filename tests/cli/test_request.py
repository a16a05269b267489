"""A request's command line, and the commands that noxyard prints."""

import random
import shlex
import subprocess
import sys

import pytest

from noxyard import NoxyardError
from noxyard.cli.options import OPTIONS, parse
from noxyard.core.request import Request
from noxyard.core.text import decode

NOXFILE = """
import sys
from noxyard import pipeline, register

@pipeline()
def job(plan):
    plan.run("a", sys.executable, "-c", "raise SystemExit(3)")

@pipeline()
def fetches(plan):
    plan.download("file", "http://127.0.0.1:9/file", sha256="0" * 64)

register(job, fetches, "runs")
"""

WORDS = {
    "--profile": "lite",
    "--runner": "host",
    "--set": "a.b=two words",
    "--only": "a,!b",
    "--wheel": "-odd.whl",
    "--source": "/elsewhere/tree",
}


def test_a_request_is_the_same_after_its_command_line_and_after_its_record(tmp_path):
    chance, seen = random.Random(1), set()
    for _ in range(300):
        flags = chance.sample(sorted(OPTIONS), 4)
        args = [
            f"{flag}={WORDS.get(flag, 'a b')}"
            if OPTIONS[flag][0] and (OPTIONS[flag][0][0] != "[" or chance.random() < 0.5)
            else flag
            for flag in flags
        ]
        try:
            request = parse(["plain", *args], {}, tmp_path / "noxfile.py", tmp_path)
        except NoxyardError:  # Some options exclude each other.
            continue
        seen.update(flags)
        assert parse(request.argv()[4:], {}, request.noxfile, tmp_path) == request
        assert decode(request.to_json(), Request) == request
    assert seen == set(OPTIONS)


@pytest.mark.parametrize("noxfile", ["other.py", "sub/noxfile.py", "sub/other.py"])
def test_every_printed_command_names_the_noxfile(yard, monkeypatch, noxfile):
    def nox(*words):
        argv = [sys.executable, "-m", *words]
        done = subprocess.run(argv, cwd=yard.folder, input="", capture_output=True, text=True)
        return " ".join((done.stdout + done.stderr).replace("\\", "/").replace("'", "").split())

    yard.write(noxfile, NOXFILE)
    monkeypatch.setenv("NOXYARD_CACHE_DIR", str(yard.cache))
    start = f"nox -f {noxfile} -s"
    output = nox(*shlex.split(f"{start} job"))
    assert f"reproduce {start} job" in output
    assert f"shell {start} job" in output
    assert f"{start} runs -- RUN_OR_SESSION" in nox(*shlex.split(f"{start} runs"))
    assert f"{start} fetches -- --prefetch" in nox(*shlex.split(f"{start} fetches -- --offline"))
    assert f"{start} job -- --help" in nox(*shlex.split(f"{start} job -- word"))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    output = nox(*shlex.split(f"{start} job"))
    assert f"reproduce {start} job" in output
    assert f"in full {start} reproduce" in output


def test_a_setting_from_a_variable_that_is_not_set_is_refused(tmp_path):
    places = (tmp_path / "noxfile.py", tmp_path)
    assert parse(["--set", "@ONE", "--set", "c.d=2"], {"ONE": "a.b=1"}, *places).set == (
        "a.b=1",
        "c.d=2",
    )
    with pytest.raises(NoxyardError, match="@ONE names a variable that is not set"):
        parse(["--set", "@ONE"], {}, *places)
