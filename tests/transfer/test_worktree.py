import pytest

from noxyard.core.network.git import check_out, commit_of
from noxyard.errors import NoxyardError
from tests.bisection.repositories import Repository, snapshot

pytestmark = pytest.mark.needs("git")


def test_a_revision_is_checked_out_and_the_users_repository_is_left_as_it_was(tmp_path):
    theirs, ours = Repository(tmp_path / "their clone"), tmp_path / "ours"
    theirs.commit({"same": "1", "changed": "1", "gone": "1"})
    theirs.git("rm", "-q", "gone")
    second = theirs.commit({"changed": "2"})
    (theirs.folder / "changed").write_text("uncommitted")
    theirs.git("add", "changed")
    before = snapshot(theirs.folder)

    check_out(theirs.folder, commit_of(theirs.folder, "HEAD~1"), ours)
    written = (ours / "same").stat().st_mtime_ns
    (ours / ".git/index.lock").touch()
    (ours / "litter").touch()
    check_out(theirs.folder, second, ours)
    assert {each.name for each in ours.iterdir()} == {".git", "same", "changed"}
    assert (ours / "changed").read_text() == "2"
    assert (ours / "same").stat().st_mtime_ns == written
    assert snapshot(theirs.folder) == before


@pytest.mark.parametrize("initialised", [True, False])
def test_submodules_follow_the_revision(tmp_path, initialised):
    library, project = Repository(tmp_path / "library"), Repository(tmp_path / "project")
    old = library.commit({"version": "1"})
    library.commit({"version": "2"})
    project.git("submodule", "-q", "add", "../library", "third party/lib")
    with_new = project.commit({})
    project.git("-C", "third party/lib", "checkout", "-q", old)
    with_old = project.commit({})
    project.git("rm", "-q", "third party/lib")
    vendored = project.commit({"third party/lib/version": "vendored"})
    theirs = project.folder
    if initialised:
        library.folder.rename(tmp_path / "out of reach")
    else:
        project.git("clone", "-q", ".", theirs := tmp_path / "clone")
    before, ours = snapshot(theirs), tmp_path / "deeper/ours"
    for commit, version in ((with_new, "2"), (with_old, "1"), (vendored, "vendored")):
        check_out(theirs, commit, ours)
        assert (ours / "third party/lib/version").read_text() == version
    assert not (ours / "third party/lib/.git").exists()
    assert snapshot(theirs) == before


def test_a_submodule_that_the_user_left_empty_is_fetched_only_if_all_are_asked_for(tmp_path):
    library, project = Repository(tmp_path / "library"), Repository(tmp_path / "project")
    library.commit({"version": "1"})
    for name in ("used", "unused"):
        project.git("submodule", "-q", "add", "../library", name)
    commit, theirs, ours = project.commit({}), tmp_path / "clone", tmp_path / "ours"
    project.git("clone", "-q", project.folder, theirs)
    project.git("-C", theirs, "submodule", "-q", "update", "--init", "used")

    assert check_out(theirs, commit, ours, submodules=True) == []
    assert (ours / "unused/version").read_text() == "1"
    library.folder.rename(tmp_path / "out of reach")
    assert check_out(theirs, commit, ours) == ["unused"]
    assert list((ours / "unused").iterdir()) == []
    assert (ours / "used/version").read_text() == "1"
    assert project.git("-C", ours, "status", "--porcelain") == ""


def test_a_partial_clone_gets_old_files_from_its_server(tmp_path):
    server = Repository(tmp_path / "server")
    first = server.commit({"file": "1"})
    server.commit({"file": "2"})
    server.git("config", "uploadpack.allowFilter", "true")
    server.git("clone", "-q", "--filter=blob:none", server.folder.as_uri(), tmp_path / "clone")
    before = snapshot(tmp_path / "clone")
    check_out(tmp_path / "clone", first, tmp_path / "ours")
    assert (tmp_path / "ours/file").read_text() == "1"
    assert snapshot(tmp_path / "clone") == before


def test_a_revision_that_is_not_there_is_explained(tmp_path):
    server = Repository(tmp_path / "server")
    server.commit({"file": "1"})
    last = server.commit({"file": "2"})
    for revision in ("nonesuch", "--all", "^HEAD", "HEAD~1..HEAD", ""):
        with pytest.raises(NoxyardError, match="has no revision"):
            commit_of(server.folder, revision)
    server.git("clone", "-q", "--depth=1", server.folder.as_uri(), tmp_path / "shallow")
    with pytest.raises(NoxyardError, match="--unshallow"):
        commit_of(tmp_path / "shallow", "HEAD~1")
    check_out(tmp_path / "shallow", last, tmp_path / "ours")
    with pytest.raises(NoxyardError, match="not a git repository"):
        commit_of(tmp_path, "HEAD")


def test_the_checkout_has_the_clones_tags_and_remotes_but_no_login(tmp_path):
    theirs, ours = Repository(tmp_path / "theirs"), tmp_path / "ours"
    theirs.commit({})
    theirs.git("tag", "-a", "-m", "One", "v1")
    theirs.git("remote", "add", "upstream", "https://me:hunter2@git.invalid/a.git")
    theirs.git("update-ref", "refs/remotes/upstream/main", "HEAD")
    commit = theirs.commit({})
    check_out(theirs.folder, commit, ours)
    assert theirs.git("-C", ours, "describe") == theirs.git("describe")
    assert theirs.git("-C", ours, "rev-parse", "upstream/main") == commit_of(theirs.folder, "v1")
    assert theirs.git("-C", ours, "remote", "get-url", "upstream") == "https://git.invalid/a.git"
    theirs.git("tag", "-d", "v1")
    theirs.git("remote", "remove", "upstream")
    check_out(theirs.folder, commit, ours)
    assert theirs.git("-C", ours, "tag") == theirs.git("-C", ours, "remote") == ""


@pytest.mark.needs("git-lfs", "posix")
def test_lfs_files_come_from_the_clone_or_its_remote_whatever_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    server, ours = Repository(tmp_path / "server"), tmp_path / "ours"
    server.git("lfs", "install", "--skip-repo")
    server.git("lfs", "track", "*.bin")
    lost, old = server.commit({"data.bin": "lost"}), server.commit({"data.bin": "old"})
    server.commit({"data.bin": "new"})
    server.git("clone", "-q", "-o", "upstream", server.folder.as_uri(), tmp_path / "clone")
    clone = Repository(tmp_path / "clone")
    clone.git("remote", "add", "fork", (tmp_path / "nowhere").as_uri())
    unpushed = clone.commit({"data.bin": "unpushed"})
    for commit, content in ((old, "old"), (unpushed, "unpushed")):
        check_out(clone.folder, commit, ours)
        assert (ours / "data.bin").read_text() == content
    (server.folder / ".git/lfs/objects").rename(tmp_path / "out of reach")
    with pytest.raises(NoxyardError, match="git lfs fetch"):
        check_out(clone.folder, lost, ours)
