import pytest

from noxyard.core.network.git import fetch_checkout
from noxyard.errors import NoxyardError
from tests.transfer.gitserver import TOKEN, commit, files_holding, git, serve

pytestmark = pytest.mark.needs("git")


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path / "served") as server:
        yield server


def test_a_branch_a_tag_and_a_commit_are_fetched_shallowly(tmp_path):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    first = commit(origin, {"a": "1"})
    commit(origin, {"a": "2"})
    git(origin, "tag", "-a", "v2", "-m", "Two")
    commit(origin, {"a": "3"})
    for ref, text in [("main", "3"), ("v2", "2"), (first, "1"), ("", "3")]:
        fetch_checkout(str(origin), ref, clone)
        assert (clone / "a").read_text() == text
        assert git(clone, "rev-list", "--count", "HEAD") == "1"


def test_a_checked_out_commit_contacts_nobody_and_loses_local_changes(tmp_path, server):
    pinned, clone = commit(server.root / "r", {"a": "1"}), tmp_path / "clone"
    fetch_checkout(f"{server.url}/r", pinned, clone, token=TOKEN)
    (clone / "a").write_text("edited")
    (clone / "stray").write_text("")
    server.requests.clear()
    fetch_checkout(f"{server.url}/r", pinned, clone)
    assert server.requests == []
    assert (clone / "a").read_text() == "1"
    assert not (clone / "stray").exists()


@pytest.mark.parametrize("lost", ["shallow.lock", "index.lock", "HEAD", "noxyard-checkout.json"])
def test_what_a_killed_run_leaves_is_repaired_without_touching_the_outer_checkout(tmp_path, lost):
    outer = commit(tmp_path / "outer", {"mine": "kept"})
    origin, clone = tmp_path / "origin", tmp_path / "outer" / "clone"
    commit(origin, {"a": "1"})
    fetch_checkout(str(origin), "main", clone)
    file = clone / ".git" / lost
    file.unlink() if file.exists() else file.touch()
    commit(origin, {"a": "2"})
    fetch_checkout(str(origin), "main", clone)
    assert (clone / "a").read_text() == "2"
    assert git(tmp_path / "outer", "rev-parse", "HEAD") == outer


def test_the_token_is_stored_nowhere_and_serves_submodules(tmp_path, server, monkeypatch):
    config = tmp_path / "gitconfig"
    config.write_text(f"[credential]\nhelper = store --file {(tmp_path / 'kept').as_posix()}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "every-command-line"))
    commit(server.root / "inner", {"b": "inner"})
    commit(server.root / "r", {"a": "1"})
    git(server.root / "r", "-c", "protocol.file.allow=always", "submodule", "add", "../inner")
    pinned = commit(server.root / "r", {})
    fetch_checkout(f"{server.url}/r", pinned, tmp_path / "clone", token=TOKEN)
    assert not (tmp_path / "clone/inner/b").exists()
    fetch_checkout(f"{server.url}/r", pinned, tmp_path / "clone", submodules=True, token=TOKEN)
    assert (tmp_path / "clone/inner/b").read_text() == "inner"
    assert files_holding(tmp_path, TOKEN) == []
    assert not any(TOKEN in path for path, _ in server.requests)


def test_a_submodule_on_another_server_is_not_given_the_token(tmp_path, server):
    with serve(server.root) as other:
        commit(server.root / "r/inner", {"b": ""})
        modules = f'[submodule "inner"]\npath = inner\nurl = {other.url}/r/inner\n'
        commit(server.root / "r", {".gitmodules": modules})
        with pytest.raises(NoxyardError, match="submodule"):
            fetch_checkout(f"{server.url}/r", "", tmp_path / "c", submodules=True, token=TOKEN)
    assert {password for _, password in other.requests} == {""}


@pytest.mark.parametrize(
    ("ref", "token", "remedy"),
    [
        ("main", None, "Give a token"),
        ("main", "wrong", "Give a token"),
        ("nope", TOKEN, "Name a branch"),
        ("--all", TOKEN, "Name a branch"),
    ],
)
def test_a_failure_names_its_remedy_and_keeps_the_clone(tmp_path, server, ref, token, remedy):
    commit(server.root / "r", {"a": "1"})
    fetch_checkout(f"{server.url}/r", "main", tmp_path / "clone", token=TOKEN)
    with pytest.raises(NoxyardError, match=remedy):
        fetch_checkout(f"{server.url}/r", ref, tmp_path / "clone", token=token)
    assert (tmp_path / "clone/a").exists()


def test_a_password_in_the_url_is_refused_unquoted(tmp_path, server):
    with pytest.raises(NoxyardError, match="holds a password") as caught:
        fetch_checkout(server.url.replace("//", f"//me:{TOKEN}@"), "main", tmp_path / "clone")
    assert TOKEN not in str(caught.value)


def test_a_failure_does_not_quote_a_token_given_as_the_user_name(tmp_path, server):
    commit(server.root / "r", {"a": "1"})
    with pytest.raises(NoxyardError, match=f"failed for {server.url}/r") as caught:
        fetch_checkout(f"{server.url}/r".replace("//", "//t0ken@"), "main", tmp_path / "clone")
    assert "t0ken" not in str(caught.value)
