"""A record names the checkout's commit and state, though an unchanged run asks no `git status`."""

import subprocess
import time

import pytest

import noxyard
from noxyard.core.actions import paths
from tests.support.yard import write_files

KIND = noxyard.CheckoutKind("tree", "tree", ("src",))
pytestmark = pytest.mark.needs("posix", "git")


def job(plan):
    plan.run("read", "true", reads=[plan.checkout(KIND)])


def shell(folder, command):
    git = 'git() { command git -c user.name=t -c user.email=t@example.com "$@"; }'
    return subprocess.check_output(["sh", "-ec", f"{git}; {command}"], cwd=folder, text=True)


@pytest.mark.parametrize(
    ("change", "dirty"),
    [
        ("echo more >> src/file", True),
        ("touch src/new", True),
        ("git rm -q --cached src/file", True),
        ("git commit -q --allow-empty -m next", False),
        ("git update-ref HEAD $(git commit-tree -m other HEAD^{tree})", False),
        ("git -C inner commit -q --allow-empty -m next", True),
    ],
)
@pytest.mark.parametrize("folder", ["clone", "worktree"])
def test_the_state_is_remembered_until_it_changes(
    desk, tmp_path, monkeypatch, folder, change, dirty
):
    write_files(tmp_path / "clone", {"src/file": "text"})
    shell(
        tmp_path / "clone",
        "git init -q; git add -A; git commit -qm a; git worktree add ../worktree",
    )
    write_files(tree := tmp_path / folder, {"inner/file": "text"})
    shell(tree / "inner", "git init -q; git add -A; git commit -qm a")
    shell(tree, "git add inner; git commit -qm inner")
    asked, ask = [], paths.checkout_origin
    monkeypatch.setattr(paths, "checkout_origin", lambda *a: asked.append(a) or ask(*a))

    def origin():
        time.sleep(0.05)  # A file that was only just written is not remembered.
        asked.clear()
        desk.run(job, "--source", tree)
        return desk.record("job")["origin"]

    first = origin()
    assert (origin(), first["dirty"], asked) == (first, False, [])
    shell(tree, change)
    commit = shell(tree, "git rev-parse HEAD").strip()
    assert origin() == {**first, "commit": commit, "dirty": dirty}
