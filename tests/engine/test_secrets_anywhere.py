"""Secrets are planted in every way that one can enter a run, and looked for wherever text goes."""

import json
import random
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import field

import pytest

from noxyard import Case, CheckoutKind, NoxyardError, Secret, Settings, Verdict, join, pipeline
from noxyard.core import settings
from noxyard.core.files import remove_tree
from tests.offline.test_bundle import without_noxyard  # noqa: F401
from tests.support import steps
from tests.support.desk import PYTHON
from tests.transfer.gitserver import commit
from tests.transfer.servers import serving

WAYS = "variable declared passed proxy cache file setting set replaced default entry inline item"
WAYS += " env password query joined argument download"
ECHO = "import os, sys; print(*sys.argv[1:-1], *os.environ.values()); sys.exit(int(sys.argv[-1]))"


def plant(seed):
    """For each way, a secret's marker and the secret, which has characters that get quoted."""
    chance = random.Random(seed)
    markers = {way: f"{chance.getrandbits(64):016x}" for way in WAYS.split()}
    in_urls = ("proxy", "password", "query", "joined", "argument", "download")
    odd = {way: chance.choice("-._" if way in in_urls else "'\"\\ $é%<=") for way in markers}
    return markers, {way: f"s{odd[way]}{marker}" for way, marker in markers.items()}


def repeats(ctx, *values):
    said = f"{values!r} {json.dumps(list(map(str, values)))} {' '.join(map(str, values))}"
    ctx.log(said)
    ctx.warn(said)
    return Verdict(True, said, cases=(Case(said, "passed", detail=said),), diff=said)


def raises(ctx, *values):
    raise ValueError(values)


def fetches(ctx, url):
    (ctx.out / "file").write_text("fetched")
    return Verdict(True, f"took {url}")


def contents(folder):
    for file in (each for each in folder.rglob("*") if each.is_file()):
        yield file, file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from ((file / name, archive.read(name)) for name in archive.namelist())
        elif file.stat().st_size and tarfile.is_tarfile(file):
            with tarfile.open(file) as archive:
                members = (each for each in archive if each.isfile())
                yield from ((file / e.name, archive.extractfile(e).read()) for e in members)


@pytest.mark.usefixtures("without_noxyard")
@pytest.mark.parametrize("seed", range(4))
def test_no_secret_comes_out_however_it_went_in(desk, monkeypatch, capfd, tmp_path, seed):
    markers, secret = plant(seed)
    monkeypatch.setitem(settings.TABLES, "planted", None)  # Forgotten afterwards.
    del settings.TABLES["planted"]

    class Planted(Settings, table="planted"):
        file_token: str = ""
        db_password: str = ""
        api_key: str = ""
        client_secret: str = secret["default"]
        credentials: tuple[str, ...] = ()
        headers: Mapping[str, str] = field(default_factory=dict)
        more: Mapping[str, str] = field(default_factory=dict)

    desk.write(
        "noxyard.toml",
        f"""
        [planted]
        file_token = {json.dumps(secret["file"])}
        api_key = {json.dumps(secret["replaced"])}
        credentials = [{json.dumps(secret["item"])}]
        headers.Authorization = {json.dumps("Bearer " + secret["entry"])}
        """,
    )
    variables = {
        "SERVICE_TOKEN": secret["variable"],
        "DECLARED": secret["declared"],
        "DEPLOY_KEY": secret["passed"],
        "FTP_PROXY": f"http://me:{secret['proxy']}@127.0.0.1:9",
        "CACHE_TOKEN": secret["cache"],
        "NOXYARD_PLANTED_DB_PASSWORD": secret["setting"],
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url = f"https://me:{secret['password']}@127.0.0.1/a?sig={secret['query']}"
    argument = f"https://127.0.0.1/b?token={secret['argument']}"

    @pipeline(Planted())
    def job(plan, cfg):
        given = (cfg.file_token, cfg.db_password, cfg.api_key, cfg.client_secret, *cfg.credentials)
        given += (*cfg.headers.values(), *cfg.more.values(), url)
        plan.note(f"with {given}")
        joined = join("https://me:", secret["joined"], "@127.0.0.1/c")
        env = {"D": Secret("DECLARED"), "GH_TOKEN": secret["env"], "path": cfg.api_key}
        options = {"env": env, "pass_env": ["DEPLOY_KEY", "CACHE_TOKEN"], "stdout": "said"}
        plan.run("passes", *PYTHON, ECHO, *given, joined, 0, **options)
        plan.call("repeats", repeats, *given, {"at": [argument]}, Secret("DECLARED"))
        plan.call("fetches", fetches, url, fetches=url)
        plan.download("download", f"{files.url}?token={secret['download']}")
        plan.run("fails", *PYTHON, ECHO, *given, 1, **options)
        plan.call("raises", raises, *given, always=True)

    sets = [f"planted.api_key={secret['set']}", f"cache.remote={tmp_path / 'shared'}"]
    sets += [f"planted.more={{ token = {json.dumps(secret['inline'])} }}", "cache.push=true"]
    options = [word for each in sets for word in ("--set", each)]
    with serving(b"weights") as files:
        for more in (["--help"], ["--dry-run"], ["--dry-run", "--json"], ["--prefetch", "bundle"]):
            desk.launch(job, options=[*options, *more])
        first, second = desk.run(job, *options), desk.run(job, *options)
    refused = []
    for wrong in (["--set", "planted.nothing=1"], ["--set", f"runs.keep={url}"], sets[:1]):
        with pytest.raises(NoxyardError) as caught:
            desk.launch(job, options=[*options, *wrong, "--dry-run"])
        refused.append(str(caught.value))
    desk.run(job, *options, "--set", "no.table=1")

    assert {"passes", "repeats"} <= set(first.ran)
    assert (second["passes"].status, second["fails"].status) == ("skipped", "failed")
    assert first.log("passes").startswith("*** *** *** *** *** *** *** https://me:***@")
    assert "planted.api_key=***" in first.record.reproduce
    assert list((tmp_path / "shared" / "ac").iterdir())
    assert list((desk.folder / "bundle" / "entries").iterdir())
    (desk.folder / "noxyard.toml").unlink()
    console = "".join([*capfd.readouterr(), *refused]).encode()
    found = [
        (way, str(place))
        for place, data in [("the console", console), *contents(tmp_path)]
        for way, marker in markers.items()
        if marker.encode() in data
    ]
    assert found == []


@pytest.mark.usefixtures("without_noxyard")
def test_a_token_in_a_clones_url_stays_out_of_the_bundle(desk, monkeypatch, tmp_path):
    token = "made-up-0123456789abcdef"
    url = f"https://{token}@127.0.0.1:9/repo"
    commit(tmp_path / "repo", {"main.c": "source"})
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{(tmp_path / 'repo').as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", url)

    def job(plan):
        plan.call(
            "copy", steps.copy, plan.checkout(CheckoutKind("genai", "Demo", ("main.c",))) / "main.c"
        )

    clone = ("--set", f"sources.genai.git={url}")
    desk.launch(job, options=(*clone, "--prefetch", "bundle"))
    files = dict(contents(desk.folder / "bundle"))
    assert [file for file in files if file.name == "config"]
    assert [file for file, data in files.items() if token.encode() in data] == []
    remove_tree(desk.cache)
    assert desk.run(job, *clone, "--offline", "bundle").ran == ["copy"]
