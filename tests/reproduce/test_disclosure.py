"""Which of a user's files get into the reports, and which `--on` would send."""

import hashlib
import subprocess
from pathlib import Path

import pytest

from noxyard import CheckoutKind, Settings, pipeline
from noxyard.core import provenance
from noxyard.core.secrets import Secrets
from noxyard.tools.remote.call import files_to_send
from tests.support.desk import PYTHON

KNOWN = "a-known-secret"


class Reader(Settings, table="reader"):
    data: Path | None = None


@pipeline(Reader())
def reader(plan, cfg):
    plan.run("read", *PYTHON, "pass", *filter(None, [cfg.data]))


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def project(desk):
    for name in ("data/tracked.txt", "data/new.txt", "data/new.yaml", "../outside.txt"):
        desk.write(name, name)
    git(desk.folder, "init")
    git(desk.folder, "add", "data/tracked.txt")
    return desk


def copied(desk, data, *options):
    """The content of each copy in the run's folder."""
    record = desk.run(reader, "--set", f"reader.data={data}", *options).record
    assert record.status == "passed"
    copies = sorted(each.read_text() for each in desk.workdir.glob(f"runs/{record.id}/inputs/*"))
    assert len(copies) == len(record.inputs["copied"])
    return copies


def test_only_tracked_files_are_copied_and_the_summary_names_them(project, capsys):
    assert copied(project, "data") == ["data/tracked.txt"]
    assert "into the reports: data/tracked.txt\n" in capsys.readouterr().out
    assert copied(project, "data/new.txt") == copied(project, "../outside.txt") == []
    assert "into the reports" not in capsys.readouterr().out


def test_a_tracked_file_that_was_overwritten_is_not_copied(project):
    git(project.folder, "update-index", "--assume-unchanged", "data/tracked.txt")
    project.write("data/tracked.txt", "written by the job")
    assert copied(project, "data/tracked.txt") == []


def test_a_file_of_another_repository_is_copied_only_from_a_submodule(project):
    private = project.write("private/a.txt", "private").parent
    git(private, "init")
    git(private, "add", "a.txt")
    assert copied(project, "private/a.txt") == []
    git(private, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "A")
    git(project.folder, "add", "private")
    assert copied(project, "private/a.txt") == ["private"]


@pytest.mark.needs("posix")
def test_a_tracked_link_counts_as_its_target(project):
    (project.folder / "data/out.txt").symlink_to("../../outside.txt")
    (project.folder / "in.txt").symlink_to("data/tracked.txt")
    git(project.folder, "add", "data/out.txt", "in.txt")
    assert copied(project, "data/out.txt") == []
    assert copied(project, "in.txt") == ["data/tracked.txt"]
    assert "../outside.txt" not in copied(project, "data", "--set", "runs.copy_inputs=data")


def test_line_ends_and_lfs_do_not_make_a_file_another(project):
    sound = b"a sound"
    oid = hashlib.sha256(sound).hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 7\n"
    forms = {"a.txt": (b"a\n", b"a\r\n"), "a.wav": (pointer.encode(), sound)}
    for name, (stored, checked_out) in forms.items():
        (project.folder / name).write_bytes(stored)
        git(project.folder, "add", name)
        (project.folder / name).write_bytes(checked_out)
        assert len(copied(project, name)) == 1


def test_a_setting_adds_others_but_no_secret(project):
    project.write("data/.env", "A=1")
    added = copied(project, "data", "--set", "runs.copy_inputs=data")
    assert added == ["data/new.txt", "data/new.yaml", "data/tracked.txt"]
    outside = copied(project, "../outside.txt", "--set", "runs.copy_inputs=../outside.txt")
    assert outside == ["../outside.txt"]


def test_git_is_not_asked_unless_a_setting_names_a_file(project, monkeypatch):
    asked = []
    monkeypatch.setattr(provenance, "_read_index", lambda top: asked.append(top) or {})
    project.run(reader)
    assert not asked
    copied(project, "data")
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("name", "content", "secret"),
    [
        *((name, "", True) for name in (".env", "prod.env", ".env.local", ".netrc", "tls.KEY")),
        *((name, "", True) for name in ("credentials.json", ".git-credentials", ".aws/config")),
        ("id_ed25519", "-----BEGIN OPENSSH PRIVATE KEY-----", True),
        ("run.sh", f"export A={KNOWN}", True),
        *((name, "", False) for name in ("tokenizer.json", "special_tokens_map.json", "env.py")),
    ],
)
def test_what_looks_secret(desk, name, content, secret):
    secrets = Secrets({"A_TOKEN": KNOWN})
    assert provenance.looks_secret(desk.write(name, content), secrets) == secret


@pytest.mark.needs("posix")
def test_on_holds_back_untracked_secrets_unless_a_step_names_them(project):
    names = (".env", "named.env", "tracked.env", "ignored.env", "../tree/.env", "../set/.netrc")
    paths = {name: project.write(name, "A=1").resolve() for name in names}
    for name in ("../tree/a.txt", "../tree/one.key", "../set/a.txt", "../.pypirc"):
        project.write(name, "a")
    project.write("notes.md", KNOWN)
    project.write(".gitignore", "ignored.env")
    (project.folder / "link.txt").symlink_to("../.pypirc")
    git(project.folder, "add", "tracked.env", "link.txt")
    folder, plans = paths["../set/.netrc"].parent, []

    def job(plan):
        tree = plan.checkout(CheckoutKind("tree", "Tree", ("a.txt",)))
        plan.run("read", *PYTHON, "pass", tree, tree.one("*.key"), folder, paths["named.env"])
        plans.append(plan)

    project.run(job, "--source", str(paths["../tree/.env"].parent))
    before = {str(paths[name]) for name in (".env", "ignored.env", "tracked.env")}
    secrets, noxfile = Secrets({"A_TOKEN": KNOWN}), project.folder / "noxfile.py"
    found = files_to_send(plans[0].inputs, plans[:1], [folder], None, secrets, noxfile, before)
    held = {paths[name] for name in (".env", "../tree/.env", "../set/.netrc")}
    held |= {project.folder / name for name in ("notes.md", "link.txt")}
    sent = set(map(Path, found.in_trees | found.in_inputs))
    assert set(found.held_back) == held
    assert not sent & held
    assert {"named.env", "tracked.env", "one.key", "a.txt", "new.txt"} <= {e.name for e in sent}
    assert found.to_remove == before - {str(paths["tracked.env"])}
