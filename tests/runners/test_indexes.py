"""A pin means that version, and pip's settings count, wherever the cache lies."""

import shutil
import ssl
import sys

import pytest
import trustme

from noxyard import NoxyardError
from noxyard.core.environments import indexes
from noxyard.core.settings import Location, Packages
from tests.support import packages


@pytest.fixture
def links(desk, monkeypatch):
    for version in ("1.0", "2.0"):
        packages.wheel(desk.folder / "links, 100%", "demo", version)
    config = desk.write("pip.conf", "[install]\nno_index = yes\n")
    packages.only_these_sources(monkeypatch, PIP_CONFIG_FILE=config)
    monkeypatch.setenv("NOXYARD_PACKAGES_FIND_LINKS", '["./links, 100%"]')
    return desk.folder / "links, 100%"


def job(plan):
    plan.environment("env", sys.executable, ["demo==1.0"]).command("say", "demo")


def test_uvs_files_and_variables_change_no_pin(desk, links, monkeypatch, tmp_path):
    (tmp_path / "uv.toml").write_text('override-dependencies = ["demo==2.0"]')
    (tmp_path / ".python-version").write_text("3.7")
    monkeypatch.setenv("UV_OVERRIDE", str(desk.write("override.txt", "demo==2.0")))
    monkeypatch.setenv("UV_NO_BINARY", "1")
    assert desk.run(job).log("say") == "1.0\n"


def test_an_unchanged_run_starts_no_pip_and_a_rebuilt_wheel_is_noticed(desk, links, monkeypatch):
    desk.run(job)
    with monkeypatch.context() as patch:
        patch.setattr(indexes, "_answer", None)
        assert desk.run(job).ran == []
    packages.wheel(links, "demo", "1.0", " rebuilt")
    assert desk.run(job).log("say") == "1.0 rebuilt\n"
    packages.wheel(links, "unrelated", "1.0")
    assert desk.run(job).ran == ["env"]


@pytest.mark.needs("posix")
def test_a_cache_of_any_name_can_move_and_gives_the_same_keys(desk, links, tmp_path):
    odd = "a b,é#%41'\"$x;[y]&"
    layer = packages.wheel(desk.folder / odd, "top", "3.0")

    def both(plan):
        python = plan.environment("env", sys.executable, ["demo"], overrides=["demo==1.0"])
        python.layer("layer", layer).command("say", "sh", "-c", "demo && top")

    desk.cache = tmp_path / odd
    assert desk.run(both).log("say") == "1.0\n3.0\n"
    desk.cache = desk.cache.rename(tmp_path / "moved")
    moved = desk.run(both, "--only", "say")
    assert (moved.ran, moved.log("say")) == (["say"], "1.0\n3.0\n")
    shutil.rmtree(desk.cache)
    assert desk.run(both).ran == ["env", "layer"]
    desk.cache = tmp_path / "a:b"
    assert "has a ':' in its name" in desk.run(both).record.error


def test_pips_index_and_trusted_host_are_obeyed_and_a_change_is_noticed(
    desk, monkeypatch, tmp_path
):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    packages.only_these_sources(monkeypatch, PIP_CONFIG_FILE=desk.folder / "pip.conf")
    for text in ("a", "b"):
        with packages.index(tmp_path / text, tls=tls) as index:
            packages.wheel(index.folder, "demo", "1.0", text)
            settings = f"index_url = {index.url}\ntrusted-host = 127.0.0.1"
            desk.write("pip.conf", f"[global]\nextra-index-url =\nfind-links =\n{settings}\n")
            assert desk.run(job).log("say") == f"1.0{text}\n"


def test_the_users_own_uv_toml_still_names_the_index(desk, monkeypatch, tmp_path):
    with packages.index(tmp_path / "wheels") as index:
        for version in ("1.0", "2.0"):
            packages.wheel(index.folder, "demo", version)
        text = (
            f'override-dependencies = ["demo==2.0"]\n[[index]]\nurl = "{index.url}"\ndefault = true'
        )
        packages.only_these_sources(monkeypatch, UV_CONFIG_FILE=desk.write("uv.toml", text))
        assert desk.run(job).log("say") == "1.0\n"


def test_a_folder_does_not_stand_in_for_a_pinned_model(tmp_path):
    (tmp_path / "team/model@v1").mkdir(parents=True)
    assert Location.parse("team/model@v1", tmp_path).path is None
    assert Location.parse("./team/model@v1", tmp_path).path == tmp_path / "team/model@v1"


@pytest.mark.parametrize(
    "text",
    ['index = "a"', 'index = ["a"]', "[index]", "index-url = 3", "pip = 1", 'pip.find-links = "a"'],
)
def test_a_wrong_type_in_uv_toml_is_named(tmp_path, monkeypatch, text):
    (tmp_path / "uv.toml").write_text(text)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    with pytest.raises(NoxyardError, match=r"uv\.toml cannot be read: .* must be"):
        indexes.Indexes.of(Packages(), pip={})
