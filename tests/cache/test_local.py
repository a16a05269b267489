"""The outputs that a work folder keeps, by key."""

import json
import re
import shutil

import pytest

from noxyard.core.store import local


def configure(ctx, tree, word):
    (tree / "configured").write_text(word)


def compile_(ctx, tree):
    (tree / "binary").write_text((tree / "configured").read_text())
    (ctx.out / "wheel").write_text((tree / "binary").read_text() * 1000)


def check(ctx, tree, _filter):
    ctx.log((tree / "binary").read_text())


def build(desk, commit, *options, tests=None):
    def job(plan):
        tree = plan.state("tree")
        first = plan.call("configure", configure, tree, commit)
        built = plan.call("compile", compile_, tree, after=[first])
        if tests:
            plan.call("tests", check, tree, tests, after=[built])

    return desk.run(job, *options)


def test_going_back_and_forth_among_five_commits_builds_each_once(desk):
    ran = [commit for commit in "abcdeedcbaace" if "compile" in build(desk, commit).ran]
    assert ran == list("abcde")


def test_a_skipped_step_says_which_run_made_its_result(desk, capfd):
    first = build(desk, "a").record.id
    build(desk, "b")
    assert build(desk, "a")["compile"].made_by["run"] == first
    assert f"nothing changed (run {first})" in capfd.readouterr().out


@pytest.mark.parametrize("deleted", [False, True])
def test_a_tree_is_brought_up_to_date_only_for_a_step_that_needs_it(desk, deleted):
    build(desk, "a", tests="all")
    build(desk, "b", tests="all")
    if deleted:
        shutil.rmtree(desk.workdir / "state")
    assert build(desk, "a", tests="all").ran == []
    other = build(desk, "a", tests="some")
    assert (other.ran, other.log("tests")) == (["configure", "compile", "tests"], "a\n")
    assert other["compile"].reason == "it must update the build tree for tests"
    assert build(desk, "a", tests="others").ran == ["tests"]


def test_a_dry_run_foresees_that_a_tree_is_behind_and_each_step_ends_once(desk, capfd):
    build(desk, "a", tests="all")
    build(desk, "b", tests="all")
    capfd.readouterr()
    build(desk, "a", "--dry-run", "--json", tests="some")
    foreseen = json.loads(capfd.readouterr().out)["steps"]
    steps = build(desk, "a", tests="some").record.steps
    assert [(each["will_run"], each["reason"]) for each in foreseen] == [
        (each.status == "ran", each.reason) for each in steps
    ]
    ends = re.findall(r"(?m)^\[\d/3\] (\w+ \w+)", capfd.readouterr().out)
    assert ends == ["configure ran", "compile ran", "tests ran"]


def test_what_ran_on_a_stale_tree_is_not_taken_for_the_right_result(desk):
    build(desk, "a", tests="all")
    assert build(desk, "b", "--only", "tests", tests="all").log("tests") == "a\n"
    assert build(desk, "b", tests="all").log("tests") == "b\n"


def test_the_least_recently_used_go_first(desk):
    limit = ("--set", f"cache.max_gib={3500 / 2**30}")
    for commit in "abcad":
        build(desk, commit, *limit)
    kept = sorted(each.read_text()[0] for each in desk.workdir.glob("steps/compile/*/wheel"))
    assert kept == list("acd")


@pytest.mark.parametrize(
    ("names", "reason"),
    [("a", "a"), ("ab", "a and b"), ("abc", "a, b and c"), ("abcde", "a, b, c and 2 more")],
)
def test_the_parts_that_changed_are_named_in_a_sentence(names, reason):
    assert local.Key(dict.fromkeys(names, "new")).changes({}) == f"{reason} changed"
