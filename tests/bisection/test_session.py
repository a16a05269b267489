"""The `bisect` session, on real repositories and indexes."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from noxyard import Case, CheckoutKind, NoxyardError, Settings, Verdict, catalog, ort, pipeline
from noxyard.cli import sessions
from noxyard.ort.diagnose.compare import Compare
from noxyard.pipelines.compare import compare
from noxyard.tools.bisect import bisect
from tests.bisection.repositories import Repository, snapshot
from tests.ort import standins
from tests.ort.build.support import set_answer, standin
from tests.support.desk import call_in

pytestmark = pytest.mark.needs("git")

OURS = CheckoutKind("ours", "Ours", ("README",))


def build(ctx, source):
    if os.environ.get("XDG_INTERRUPT_AT") in os.listdir(source):  # noqa: PTH208
        os.kill(os.getpid(), signal.SIGINT)
        ctx.sleep(60)
    if (source / "typo").exists():
        raise NoxyardError("It does not compile.")


def works(source):
    return Verdict((source / "bug").exists() == (source / "fix").exists(), "Looked for the bug.")


@pipeline()
def ours(plan):
    source = plan.checkout(OURS)
    plan.gate("test", works, source, after=[plan.call("build", build, source)])


def is_recent(wheel):
    return Verdict("-1.22.1-" in wheel.name or "-1.23." in wheel.name, "Read the name.")


@pipeline()
def recent(plan):
    plan.gate("recent", is_recent, ort.wheel_under_test(plan).file)


@pytest.fixture
def project(tmp_path):
    project = Repository(tmp_path / "our project")
    project.commit({"README": "Ours."})
    project.git("tag", "start")
    return project


@pytest.fixture
def search(desk, monkeypatch):
    monkeypatch.setitem(catalog.OWN, "ours", ours)
    monkeypatch.setitem(catalog.OWN, "recent", recent)

    def search(session, good, bad, *options):
        sessions._parsed.cache_clear()
        ends = ("--set", f"bisect.good={good}", "--set", f"bisect.bad={bad}")
        args = (session, "--cache-dir", desk.cache, *ends, *options)
        sessions.launch("bisect", bisect, None, tuple(map(str, args)), desk.noxfile, desk.folder)
        return result(desk)

    return search


def result(desk):
    return json.loads((desk.artifact("bisect") / "bisect.json").read_bytes())


def test_a_bug_on_a_merged_branch_is_found_past_a_revision_that_does_not_build(
    search, project, desk, capsys
):
    project.git("checkout", "-q", "-b", "side")
    project.commit({"a": ""})
    project.commit({})
    typo = project.commit({"typo": ""})
    (project.folder / "typo").unlink()
    good = project.commit({})
    bad = project.commit({"bug": ""}, "Add the bug")
    project.git("checkout", "-q", "main")
    project.commit({"b": ""})
    project.merge("side")
    (project.folder / "fix").write_text("Uncommitted, so it is in no revision.")
    before = snapshot(project.folder)

    found = search("ours", "git:start", "git:HEAD", "--source", project.folder)
    assert (found["good"], found["bad"]) == (f"git:{good}", f"git:{bad}")
    assert found["between"] == []
    assert {each["ref"]: each["status"] for each in found["tried"]}[f"git:{typo}"] == "skipped"
    said = capsys.readouterr().out
    assert "6 commits left" in said
    assert f"there from git:{bad[:12]} (Add the bug) on" in said
    assert snapshot(project.folder) == before


@pytest.mark.parametrize("asks", [False, True])
def test_an_empty_submodule_is_fetched_only_for_a_kind_that_asks(
    search, project, desk, tmp_path, monkeypatch, capsys, asks
):
    monkeypatch.setitem(globals(), "OURS", CheckoutKind("ours", "Ours", ("README",), asks))
    Repository(tmp_path / "library").commit({"version": "1"})
    project.git("submodule", "-q", "add", "../library", "lib")
    good, bad = project.commit({}), project.commit({"bug": ""})
    project.git("submodule", "-q", "deinit", "lib")
    assert search("ours", f"git:{good}", "git:HEAD", "--source", project.folder)["bad"][4:] == bad
    assert any(desk.cache.glob("sources/worktree-*/*/lib/version")) == asks
    assert capsys.readouterr().err.count("left empty in its revisions too: lib.") == (not asks)


def test_the_first_revisions_are_tried_before_halving(search, project):
    innocent, _, parent = (project.commit({}) for _ in range(3))
    culprit = project.commit({"bug": ""})
    for _ in range(8):
        project.commit({})
    first = ("--set", f"bisect.first={innocent[:10]},git:{culprit}")
    found = search("ours", "git:start", "git:HEAD", "--source", project.folder, *first)
    tried = [each["ref"].removeprefix("git:") for each in found["tried"][2:]]
    assert (tried, found["bad"]) == ([innocent, culprit, parent], f"git:{culprit}")


def test_a_first_revision_must_lie_between_two_revisions(search, project):
    project.commit({"bug": ""})
    first = ("--set", "bisect.first=start")
    with pytest.raises(NoxyardError, match="not between the two ends"):
        search("ours", "git:start", "git:HEAD", "--source", project.folder, *first)
    with pytest.raises(NoxyardError, match="the ends are releases"):
        search("recent", "pypi:1.21.0", "pypi:1.22.1", *first)


def test_a_fix_on_another_branch_is_found_from_where_the_branches_parted(search, project):
    project.commit({"bug": ""})
    project.git("checkout", "-q", "-b", "fixed")
    still_bad, fix = project.commit({"a": ""}), project.commit({"fix": ""})
    project.git("checkout", "-q", "main")
    project.commit({"b": ""})
    found = search("ours", "git:fixed", "git:main", "--source", project.folder)
    assert (found["good"], found["bad"]) == (f"git:{fix}", f"git:{still_bad}")


@pytest.mark.needs("posix")
def test_an_interrupted_search_goes_on_from_where_it_was(search, project, desk, monkeypatch):
    middle = project.commit({"middle": ""})
    (project.folder / "middle").unlink()
    project.commit({"bug": ""})
    arguments = ("ours", "git:start", "git:HEAD", "--source", project.folder)
    monkeypatch.setenv("XDG_INTERRUPT_AT", "middle")  # Such a name is passed, and is in no key.
    with pytest.raises(KeyboardInterrupt):
        search(*arguments)
    monkeypatch.delenv("XDG_INTERRUPT_AT")
    found = search(*arguments)
    assert (found["good"], len(found["tried"])) == (f"git:{middle}", 3)
    assert len(list(desk.workdir.glob("runs/*-ours"))) == 6  # Only the neighbours were confirmed.
    assert not list(desk.workdir.glob("state/bisect-*"))


@pytest.mark.parametrize("base", [(), ("--set", "compare.base=git:start")])
def test_a_comparison_gets_a_commit_as_its_base(search, project, monkeypatch, base):
    bases = set()

    @pipeline(Compare())
    def slower(plan, cfg):
        if plan.checkout(OURS).path != project.folder.resolve():
            bases.add(cfg.base)
        ours.bodies[0](plan)

    monkeypatch.setitem(catalog.OWN, "slower", slower)
    project.commit({"bug": ""})
    found = search("slower", "git:start", "git:HEAD", "--source", project.folder, *base)
    assert bases == {found["good"]}


def test_ends_that_behave_otherwise_fail_and_still_leave_a_result(search, project, desk):
    project.commit({"bug": ""})
    with pytest.raises(NoxyardError, match="no two neighbours"):
        search("ours", "git:HEAD", "git:start", "--source", project.folder)
    assert "Swap them" in desk.steps("bisect")["answer"]["verdict"]["summary"]
    found = json.loads((desk.artifact("bisect") / "bisect.json").read_bytes())
    assert (found["good"], found["bad"], len(found["tried"])) == (None, None, 2)


def test_patch_releases_count_and_one_with_no_wheel_for_this_machine_is_skipped(
    search, desk, tmp_path
):
    index = tmp_path / "simple/onnxruntime"
    for version in ("1.21.0", "1.21.1", "1.22.0rc1", "1.22.1", "1.23.0"):
        standins.wheel(index, version=version)
    standins.wheel(index, version="1.22.0", tag="cp311-cp311-linux_s390x")
    links = (f'<a href="{each.name}">{each.name}</a>' for each in sorted(index.iterdir()))
    (index / "index.html").write_text("\n".join(links))
    only_ours = ("--set", f"packages.index_url={index.parent.as_uri()}")
    only_ours += ("--set", f"packages.extra_index_urls={index.parent.as_uri()}")
    only_ours += ("--set", f"packages.find_links={index.parent}")
    with pytest.raises(NoxyardError, match=r"1 release could not be tested: pypi:1\.22\.0\."):
        search("recent", "pypi:latest", "pypi:1.21.0", *only_ours)
    found = result(desk)
    assert (found["good"], found["bad"]) == ("pypi:1.22.1", "pypi:1.21.1")
    assert found["between"] == ["pypi:1.22.0"]
    with pytest.raises(NoxyardError, match=r"does not list onnxruntime==1\.20\.0"):
        search("recent", "pypi:1.20.0", "pypi:1.21", *only_ours)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ours", "1.21.0", "pypi:1.22.0"), "bisect.good is '1.21.0'"),
        (("ours", "git:a", "pypi:1.22.0"), "One end is a release"),
        (("smok", "git:a", "git:b"), "Did you mean smoke"),
        (("publish", "git:a", "git:b"), "never publishes"),
        (("runs", "git:a", "git:b"), "cannot decide"),
        (("llama2", "git:a", "git:b"), r"Use llama2\(fp16\)"),
        (("ours", "git:a", "git:b"), "Pass --source"),
        (("ours", "git:a", "git:b", "--set", "bisect.match=("), "not a regular expression"),
        (("smoke", "pypi:1.21.0", "pypi:1.22.0", "--wheel", "x"), "Leave --wheel out"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(search, desk, arguments, message):
    with pytest.raises(NoxyardError, match=message):
        search(*arguments)
    assert not desk.workdir.exists()


def test_two_revisions_in_one_plan_are_built_from_worktrees_of_their_own(desk, project):
    standins.checkout(project.folder)
    old = project.commit({})
    project.commit({"VERSION_NUMBER": "1.21.1"})
    (desk.folder / "m.onnx").touch()
    args = ("--source", project.folder, "--cache-dir", desk.cache, "--wheel", "git:HEAD")
    args += ("--set", "compare.base=git:HEAD~1", "--set", "run_model.file=m.onnx")
    call = call_in(desk.folder, *args)
    plan = call.plan(compare, None)
    call.checkouts.release()
    trees = [Path(each.path) for each in plan.checkouts]
    assert [(each / "VERSION_NUMBER").read_text().strip() for each in trees] == ["1.21.1", "1.21.0"]
    assert all(each.is_relative_to(desk.cache.resolve()) for each in trees)
    assert "base:build:compile" in plan.steps
    assert any(f"The base is release 1.21.0, built from commit {old[:12]}" in n for n in plan.notes)


@pytest.mark.slow
@pytest.mark.needs("posix", "cc", "cmake", "ninja", "ccache")
def test_the_commit_that_broke_the_build_is_found_in_one_kept_tree(search, desk, tmp_path):
    project = Repository(standin(tmp_path / "runtime"))
    project.commit({})
    set_answer(project.folder, 43)
    good = project.commit({})
    set_answer(project.folder, "oops")
    bad = project.commit({})
    options = ("--source", project.folder, "--runner", "host", "--set", "build.deps=system")
    found = search("build_wheel_cpu", "git:HEAD~2", "git:HEAD", *options)
    assert (found["good"], found["bad"]) == (f"git:{good}", f"git:{bad}")
    assert len([each for each in desk.workdir.glob("state/build-*") if each.is_dir()]) == 1
    log = Path(desk.steps("build_wheel_cpu")["build:compile"]["log"]).read_text()
    assert re.findall(r"Building C object .*/(\w+\.c)\.o", log) == ["answer.c"]


def upload(ctx, index):
    (index / "sent").touch()


def test_no_try_publishes_or_pushes_to_the_shared_cache(search, project, desk, monkeypatch, capsys):
    @ours.extend
    def shipped(plan):
        index = plan.folder(desk.folder / "index", writable=True)
        plan.call("upload", upload, index, after=plan["test"], publishes=True)

    monkeypatch.setitem(catalog.OWN, "shipped", shipped)
    project.commit({"a": ""})
    bad = project.commit({"bug": ""})
    sharing = ("--set", f"cache.remote={desk.folder / 'shared'}", "--set", "cache.push=true")
    found = search("shipped", "git:start", "git:HEAD", "--source", project.folder, *sharing)
    assert found["bad"] == f"git:{bad}"
    assert not (desk.folder / "index").exists()
    assert not list(desk.folder.glob("shared/*"))
    assert "each run leaves out upload" in capsys.readouterr().out


# Which failure it follows.


def suite(source):
    names = ("always", "other", "wanted")
    cases = [Case(name, "failed" if (source / name).exists() else "passed") for name in names]
    return Verdict(all(case.status == "passed" for case in cases), "Ran them.", cases=tuple(cases))


@pipeline()
def cases(plan):
    plan.gate("tests", suite, plan.checkout(OURS))


def test_one_case_is_followed_and_each_try_has_one_line(search, project, monkeypatch, capsys):
    monkeypatch.setitem(catalog.OWN, "cases", cases)
    start = project.commit({"always": ""})
    project.commit({"other": ""})
    good, bad = project.commit({}), project.commit({"wanted": ""})
    (project.folder / "other").unlink()
    project.commit({})
    found = search("cases", f"git:{start}", "git:HEAD", "--source", project.folder)
    assert (found["good"], found["bad"]) == (f"git:{good}", f"git:{bad}")
    assert found["followed"] == {"step": "tests", "case": "wanted", "kind": ""}
    assert {each["status"] for each in found["tried"]} == {"failed"}
    tries, answer = capsys.readouterr().out.split("\n\n")
    assert len(tries.splitlines()) == len(found["tried"]) + 2
    assert "passed" not in tries
    assert "fails too, in another way" in answer


@pipeline(runner="host")
def program(plan):
    plan.run("test", sys.executable, "-S", plan.checkout(OURS) / "test.py")


CRASH = "import os; os.kill(os.getpid(), 9)"


@pytest.mark.needs("posix")
def test_a_pattern_finds_where_a_crash_became_a_clean_error(search, project, monkeypatch):
    monkeypatch.setitem(catalog.OWN, "program", program)
    first, last = project.commit({"test.py": CRASH}), project.commit({})
    clean = project.commit({"test.py": "raise SystemExit('Refused.')"})
    project.commit({})
    arguments = ("program", "git:HEAD", f"git:{first}", "--source", project.folder)
    with pytest.raises(NoxyardError, match="neither passed nor failed as at"):
        search(*arguments)
    with pytest.raises(NoxyardError, match=r"No failure at bisect\.bad fits"):
        search(*arguments, "--set", "bisect.match=SIGBUS")
    found = search(*arguments, "--set", "bisect.match=SIGKILL")
    assert (found["good"], found["bad"]) == (f"git:{clean}", f"git:{last}")


@pytest.mark.needs("posix")
def test_a_range_that_stays_wide_fails_and_is_named(search, project, desk, monkeypatch):
    monkeypatch.setitem(catalog.OWN, "program", program)
    good, crash = project.commit({"test.py": ""}), project.commit({"test.py": CRASH})
    bad = project.commit({"test.py": "raise SystemExit(1)"})
    with pytest.raises(NoxyardError, match=f"between git:{good[:12]}.* and git:{bad[:12]}"):
        search("program", f"git:{good}", "git:HEAD", "--source", project.folder)
    assert result(desk)["between"] == [f"git:{crash}"]
    assert desk.record("bisect")["status"] == "failed"


def test_a_neighbour_is_run_again_and_not_taken_from_the_cache(search, project, monkeypatch):
    draws = []

    monkeypatch.setattr(os, "getloadavg", lambda: draws.append(0) or len(draws), raising=False)
    monkeypatch.setitem(catalog.OWN, "flaky", flaky)
    project.commit({"bug": ""})
    with pytest.raises(NoxyardError, match=r"The test is flaky: .* was good, and bad when"):
        search("flaky", "git:start", "git:HEAD", "--source", project.folder)


def draw(ctx, source):
    (ctx.out / "broken").write_text("yes" * (os.getloadavg() > 2 or (source / "bug").exists()))


def is_whole(file):
    return Verdict(not file.read_text(), "Read the draw.")


@pipeline()
def flaky(plan):
    plan.gate("test", is_whole, plan.call("draw", draw, plan.checkout(OURS)).out / "broken")


class Limit(Settings, table="bisect_limit"):
    size: int = 100


def is_small(source, limit):
    return Verdict(len((source / "README").read_text()) <= limit, "Measured it.")


@pipeline(Limit())
def small(plan, cfg):
    plan.gate("size", is_small, plan.checkout(OURS), cfg.size)


def test_a_red_jobs_reports_give_the_session_the_settings_and_the_bad_end(
    search, project, desk, monkeypatch
):
    monkeypatch.setitem(catalog.OWN, "small", small)
    bad = project.commit({"README": "Far too long."})
    red = project.commit({})
    desk.run(small, "--source", project.folder, "--set", "bisect_limit.size=5")
    (desk.workdir / "runs").rename(desk.folder / "reports")
    project.commit({"README": "Ours."})
    found = search("reports", "git:start", "", "--source", project.folder)
    assert (found["session"], found["bad"]) == ("small", f"git:{bad}")
    assert found["tried"][0]["ref"] == f"git:{red}"


def test_a_release_answer_ends_with_the_command_for_the_commits(search, tmp_path, capsys):
    index = tmp_path / "simple/onnxruntime"
    for version in ("1.21.0", "1.21.1", "1.22.1"):
        standins.wheel(index, version=version)
    links = (f'<a href="{each.name}">{each.name}</a>' for each in sorted(index.iterdir()))
    (index / "index.html").write_text("\n".join(links))
    only_ours = ("--set", f"packages.index_url={index.parent.as_uri()}")
    only_ours += ("--set", f"packages.extra_index_urls={index.parent.as_uri()}")
    found = search("recent", "pypi:1.22.1", "pypi:1.21.0", *only_ours)
    assert capsys.readouterr().out.rstrip().endswith(found["commits"])
    assert found["commits"].endswith("--set bisect.good=git:v1.22.1 --set bisect.bad=git:v1.21.1")
    assert "pypi:" not in found["commits"]
