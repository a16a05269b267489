"""Whatever can change a step's result is in its key."""

import collections
import dataclasses
import enum
import functools
import os
import re
import threading

import pytest

from noxyard import CheckoutKind, Secret, Unkeyed
from tests.support import steps
from tests.support.repositories import git, repository
from tests.support.yard import Yard

KIND = CheckoutKind("ours", "Ours", ("MARK",))


class Colour(enum.IntEnum):
    RED = 1


class Terse:
    def __init__(self, state):
        self.state = state

    def __repr__(self):
        return "Terse"

    def method(self):
        pass


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def takes(ctx, *values):
    pass


def wrapping(number):
    @functools.wraps(takes)
    def wrapper():
        return number

    return wrapper


Point = collections.namedtuple("Point", "x")
DISTINCT = [
    *(1, 1.0, True, "1", b"1", Colour.RED, None, Unkeyed(1), "None"),
    *((1,), [1], {1}, frozenset({1}), Point(1), Box(1), Box(True), range(1, 2)),
    *({1: 0}, {"1": 0}, {"a": 0, "b": 0}, {"b": 0, "a": 0}, [["a", 0], ["b", 0]]),
    *(Terse(1), Terse(2), Terse(1).method, Terse(2).method, "Terse", takes, "takes"),
    *(functools.partial(takes, 1), functools.partial(takes, 2), wrapping(1), wrapping(2)),
    *(re.compile("a" * 300 + "b"), re.compile("a" * 300 + "c")),
]


def test_values_that_a_step_can_tell_apart_never_share_a_key(desk):
    def job(plan):
        for number, value in enumerate(DISTINCT):
            plan.call(f"step{number}", takes, value)

    assert desk.run(job).status == "passed"
    assert len({file.name for file in desk.workdir.glob("steps/*/*.json")}) == len(DISTINCT)
    assert desk.run(job).ran == []


def test_a_value_that_cannot_be_looked_into_is_refused(desk):
    def job(plan):
        plan.call("step", takes, Box(threading.Lock()))

    assert "cannot tell when it has changed" in desk.run(job)["step"].error


@pytest.mark.parametrize("inside", [lambda p: {p}, lambda p: {p: 1}, Terse, lambda p: Box([p])])
def test_a_path_counts_wherever_it_stands(desk, inside):
    def job(plan):
        plan.call("step", takes, inside(desk.folder / "in.txt"))

    desk.write("in.txt", "one")
    desk.run(job)
    desk.write("in.txt", "two")
    assert desk.run(job)["step"].reason == "in.txt changed"


def test_files_of_one_name_are_told_apart(desk):
    a, b = desk.write("../a/x", "a"), desk.write("../b/x", "b")
    order = []

    def job(plan):
        plan.call("step", takes, *order)

    for order[:] in ([a, a, b], [a, b, b], [b, a, a]):
        assert desk.run(job).ran == ["step"]


def test_a_secret_variable_is_no_part_of_the_key(desk):
    env = {"REMOTE": Secret("UNSET", optional=True)}

    def job(plan):
        plan.call("step", takes, env=dict(env))

    desk.run(job)
    env.clear()
    assert desk.run(job).ran == []


def reads_all(plan):
    plan.call("step", takes, plan.checkout(KIND))


@pytest.mark.needs("posix", "git")
@pytest.mark.parametrize(
    ("links", "edited"),
    [
        ({"external": "../outside"}, "../outside/a.h"),
        ({"external": "../outside", "../outside/on": "../further"}, "../further/a.h"),
        ({"external": "../outside", "../outside/back": "../project"}, "../outside/a.h"),
        ({"include": "ignored"}, "ignored/a.h"),
    ],
)
def test_an_edit_behind_a_linked_folder_is_seen(desk, links, edited):
    repository(desk.folder, {"MARK": "", ".gitignore": "ignored"})
    for name in ("../outside/a.h", edited):
        desk.write(name, "one")
    for name, target in links.items():
        (desk.folder / name).symlink_to(target)
    assert [desk.run(reads_all).ran for _ in range(2)] == [["step"], []]
    desk.write(edited, "two")
    assert desk.run(reads_all).ran == ["step"]


def links_to(ctx, folder):
    (ctx.out / "link").symlink_to(folder)


@pytest.mark.needs("posix")
def test_links_out_of_a_narrowed_input_or_an_output_are_followed(desk):
    desk.write("tree/narrow/file", "")
    (desk.folder / "tree/narrow/up").symlink_to("..")

    def job(plan):
        plan.call("narrow", takes, desk.folder / "tree/narrow")
        made = plan.call("link", links_to, plan.folder(desk.folder / "tree"))
        plan.call("read", steps.copy, made.out / "link/beside")

    for text in ("one", "two"):
        desk.write("tree/beside", text)
        assert desk.run(job).ran == ["narrow", "link", "read"]


@pytest.mark.needs("git")
def test_an_ignored_file_counts_when_a_step_names_it_and_an_excluded_one_never(desk):
    repository(desk.folder, {"MARK": "", ".gitignore": "local.cfg"})
    desk.write("noxyard.toml", "[sources.ours]\nexclude = ['*.md']")

    def job(plan):
        plan.call("step", steps.copy, plan.checkout(KIND).without("docs") / "local.cfg")

    for text in ("one", "two"):
        desk.write("local.cfg", text)
        assert desk.run(job).ran == ["step"]
    desk.write("docs/page.txt", "")
    desk.write("deep/README.md", "")
    assert desk.run(job).ran == []


@pytest.mark.needs("git")
def test_a_step_that_reads_history_runs_again_for_a_commit_or_a_tag(desk):
    repository(desk.folder, {"MARK": ""})

    def job(plan):
        reads_all(plan)
        plan.call("describe", takes, reads=[plan.checkout(KIND).history()])

    desk.run(job)
    for change in (["commit", "--allow-empty", "-m", "More"], ["tag", "v1"]):
        git(desk.folder, *change)
        again = desk.run(job)
        assert (again.ran, again["describe"].reason) == (["describe"], "git's history changed")


@pytest.mark.needs("git")
def test_bytecode_beside_the_noxfile_makes_no_checkout_dirty(desk):
    repository(desk.folder, {"MARK": ""})
    desk.run(reads_all)
    desk.write("__pycache__/noxfile.cpython-311.pyc", "")
    again = desk.run(reads_all)
    assert (again.ran, again.record.origin["dirty"]) == ([], False)


@pytest.mark.parametrize("with_git", [False, pytest.param(True, marks=pytest.mark.needs("git"))])
def test_a_work_folder_that_is_the_project_hides_none_of_its_files(desk, with_git):
    mine = ["steps/step/mine.py", "state/a", "runs/a", "artifacts/a", "latest/a.json", "live/a"]
    for name in ("MARK", *mine):
        desk.write(name, "")
    if with_git:
        repository(desk.folder, {})
    else:
        desk.write(".gitignore", "*\n")
    desk.workdir = desk.folder
    assert [desk.run(reads_all, "--workdir", ".").ran for _ in range(2)] == [["step"], []]
    for name in mine:
        desk.write(name, "changed")
        assert desk.run(reads_all, "--workdir", ".").ran == ["step"], name


@pytest.mark.needs("posix")
@pytest.mark.parametrize("whose", ["the user's", "the step's"])
def test_a_program_behind_a_shim_counts_on_either_path(desk, monkeypatch, whose):
    def program(name, line):
        desk.write(name, f"#!/bin/sh\n{line}").chmod(0o755)

    program("shims/tool", f'exec "{desk.folder}/real/tool"')
    path = os.pathsep.join([str(desk.folder / "shims"), str(desk.folder / "real"), os.defpath])
    if whose == "the user's":
        monkeypatch.setenv("PATH", path)

    def job(plan):
        plan.run("step", "tool", env={"PATH": path} if whose == "the step's" else {})

    for version in ("1", "2"):
        program("real/tool", f"echo {version}")
        assert desk.run(job).log("step") == f"{version}\n"


def test_noxyards_own_code_counts(desk, monkeypatch):
    from noxyard.core.store import code

    def job(plan):
        plan.gate("gate", steps.exit_is, 0, 0)

    desk.run(job)
    monkeypatch.setattr(code, "own_digest", lambda *_: "the next release")
    assert desk.run(job)["gate"].reason == "its code changed"


NOXFILE = """
import importlib, pathlib, runpy, sys
import noxyard

sys.path.append(str(pathlib.Path(__file__).parent.parent / "elsewhere"))
passed = importlib.import_module("pas" + "sed")

def applies(ctx, function):
    late = importlib.import_module("la" + "te")
    script = runpy.run_path(str(pathlib.Path(__file__).with_name("script.py")))
    ctx.log(function() + late.WORD + script["WORD"])

@noxyard.pipeline()
def job(plan):
    plan.call("say", applies, passed.word)

noxyard.register(job)
"""


def test_a_teams_code_counts_however_it_is_loaded(yard):
    files = {
        "../elsewhere/passed.py": "def word(): return 'a'",
        "../elsewhere/late.py": "WORD = 'b'",
        "script.py": "WORD = 'c'",
    }
    for name, text in {"noxfile.py": NOXFILE, **files}.items():
        yard.write(name, text)
    yard.passes("job")
    yard.passes("job")
    assert yard.statuses("job") == {"say": "skipped"}
    for name, text in files.items():
        yard.write(name, f"{text} + '!'")
        yard.passes("job")
        assert yard.steps("job")["say"]["reason"] == "its code changed", name


LOADS = """
import contextlib, dataclasses, enum, functools, json, logging, os, pathlib, re, sys, threading
import types
ROOT = pathlib.Path(__file__).parent
def load():
    return json.loads((ROOT / "limits.json").read_text())["most"]
"""
WAYS = {
    "constant": ("MOST = {'most': [load()]}", "[MOST['most'][0] for _ in 'x'][0]"),
    "variable": ("GIVEN = os.environ['MOST']", "GIVEN"),
    "default": ("def default_of(most=load()): return most", "default_of()"),
    "closure": ("inner = (lambda most: lambda: most)(load())", "inner()"),
    "choice": ("chosen = (lambda: 100) if load() == 100 else (lambda: 10)", "chosen()"),
    "attribute": ("class Base: most = load()\nclass Limits(Base): pass", "Limits().most"),
    "getter": ("N = load()\nclass Has:\n  @property\n  def most(self): return N", "Has().most"),
    "member": ("class Level(enum.Enum): MOST = load()", "Level.MOST.value"),
    "locked": ("BOX = types.SimpleNamespace(lock=threading.Lock(), n=load())", "BOX.n"),
    "circle": ("RING = [load()]; RING.append(RING)", "RING[1][0]"),
    "decorated": ("D = load()\n@functools.singledispatch\ndef of(_): return D", "of(0)"),
    "cached": ("early = functools.cache(load); early()", "early()"),
    "module": ("import helper", "helper.MOST"),
    "computed": ("import helper", "getattr(helper, 'MO' + 'ST')"),
    "imported": ("def late():\n  from helper import MOST\n  return MOST", "late()"),
    "unrelated": ("LOG, SEEN = logging.getLogger('x'), []", "LOG.debug(ROOT) or SEEN.append(1)"),
}


def noxfile_with(ways):
    text = LOADS + "sys.path.append(str(ROOT))\n"
    for name, (setup, value) in ways.items():
        text += f"{setup}\ndef {name}(ctx): (ctx.out / 'n').write_text(str({value}))\n"
    calls = "".join(
        f"    made['{each}'] = plan.call('{each}', {each}).out / 'n'\n" for each in ways
    )
    text += f"import noxyard\n@noxyard.pipeline()\ndef job(plan):\n    made = {{}}\n{calls}"
    return text + "    plan.artifact('all', files=made)\nnoxyard.register(job)\n"


def run_with_limit(yard, ways, most, *options):
    """Returns what each function gave, and the functions that ran."""
    yard.write("noxfile.py", noxfile_with(ways))
    yard.write("helper.py", LOADS + "MOST = load()")
    yard.write("limits.json", f'{{"most": {most}}}')
    yard.passes("job", *options, env={"MOST": str(most)})
    statuses = yard.statuses("job")
    gave = {name: (yard.artifact("all") / name).read_text() for name in ways}
    return gave, {name for name in ways if statuses[name] == "ran"}


def test_what_was_loaded_at_import_reruns_the_functions_that_reach_it(yard):
    run_with_limit(yard, WAYS, 100)
    assert run_with_limit(yard, WAYS, 100)[1] == set()
    gave, ran = run_with_limit(yard, WAYS, 10)
    assert gave == {**dict.fromkeys(WAYS, "10"), "unrelated": "None"}
    assert ran == set(WAYS) - {"unrelated"}
    assert yard.steps("job")["constant"]["reason"] == "the value of MOST changed"


def test_what_an_earlier_step_loaded_counts_for_the_next(yard):
    ways = {"first": ("once = functools.cache(load)", "once()"), "second": ("", "once()")}
    for most in (100, 10):
        assert run_with_limit(yard, ways, most)[0] == dict.fromkeys(ways, str(most))


def test_a_constant_that_hides_its_data_reruns_its_function(yard):
    ways = {"opened": ("FILE = open(ROOT / 'limits.json')", "json.load(FILE)['most']")}
    for most in (100, 10):
        assert run_with_limit(yard, ways, most)[0] == {"opened": str(most)}
    assert "FILE, which cannot be looked into" in yard.steps("job")["opened"]["reason"]


def test_constants_leave_neither_the_projects_path_nor_their_text_in_a_key(yard, tmp_path):
    ways = {"uses": ("HELD = [ROOT, f'-I{ROOT}/x', 'hunter' + str(load())]", "len(HELD)")}
    shared = [f"--set=cache.remote={tmp_path / 'remote'}", "--set=cache.push=true"]
    assert run_with_limit(yard, ways, 22, *shared)[1] == {"uses"}
    clone = Yard(tmp_path / "far/clone", tmp_path / "far/cache")
    assert run_with_limit(clone, ways, 22, *shared)[1] == set()
    stored = [*tmp_path.glob("remote/ac/*"), *yard.workdir.rglob("*.json")]
    assert not any(b"hunter22" in file.read_bytes() for file in stored)
