"""A mistake in a team's pipeline names their file and line."""

import re
from pathlib import Path

import pytest

from noxyard import (
    OUT,
    Hint,
    Image,
    Measure,
    Needs,
    NoxyardError,
    Ref,
    Secret,
    Settings,
    Verdict,
    call,
    join,
)
from noxyard.core import settings
from noxyard.core.config import Config
from tests.support.desk import PYTHON

LINES = Path(__file__).read_text().splitlines()


def fine():
    return Verdict(True, "Fine.")


def raises(*_):
    return {}["missing"]


def needs_two(a, b):
    return fine()


def unsound():
    return Verdict(True, "Measured.", Measure("a", 1))


async def asynchronous(ctx):
    pass


def nothing():
    pass


MISTAKES = [
    (lambda plan: plan.run("a"), "empty command"),
    (lambda plan: plan.run("a", ["ls", "-l"]), "pass a list as *list"),
    (lambda plan: plan.run("a", "ls", None), "None as an argument"),
    (lambda plan: plan.run("a", "ls", env={"A": None}), "for the variable A"),
    (lambda plan: plan.run("a", "ls", env=["A=1"]), "for env"),
    (lambda plan: plan.run("a", "ls", timeout_s="5"), "for timeout_s"),
    (lambda plan: plan.run("a", "ls", timeuot_s=5), "Did you mean timeout_s"),
    (lambda plan: plan.run("a", "ls", after="b"), "for after"),
    (lambda plan: plan.run("a", "ls", image="debian"), "for image"),
    (lambda plan: plan.run("a", "ls", check=fine), "for check"),
    (lambda plan: plan.run("a", "ls", needs=Needs(memory_gib="8")), "Needs.memory_gib"),
    (lambda plan: plan.run("a", "ls", hints=Hint("(", "")), "no regular expression"),
    (lambda plan: plan.run("a", "ls", progress="(1)"), "two groups"),
    (lambda plan: plan.run("a", "ls", f"{OUT}/a"), "use join()"),
    (lambda plan: plan.gate("a"), "missing 1 required"),
    (lambda plan: plan.gate("a", fine()), "as its function"),
    (lambda plan: plan.gate("a", needs_two, 1), "cannot call needs_two(a, b)"),
    (lambda plan: plan.call("a", fine), "passes the context first"),
    (lambda plan: plan.gate("a", unsound), "Verdict.measures cannot be"),
    (lambda plan: plan.gate("a", nothing), "no verdict"),
    (lambda plan: plan.artifact("a", "file.txt"), "as a file"),
    (lambda plan: plan.environment("a", 3.10), "as its Python"),
    (lambda plan: 1 / 0, "ZeroDivisionError"),
    (lambda: None, "too few parameters, since it gets only the plan"),
    (lambda plan, cfg: None, "too many parameters, since it gets only the plan"),
    (lambda plan: (yield), "its body would never run"),
    (lambda plan: plan.gate("a", needs_two, 1), "too many parameters, since it gets 1 argument"),
    (lambda plan: plan.gate("a", fine, 1), "too few parameters, since it gets 1 argument"),
    (lambda plan: plan.call("a", needs_two), "too many parameters, since it gets the context and"),
    (lambda plan: plan.call("a", asynchronous), "without async"),
    (lambda plan: plan.gate("a", lambda *, limit: None), "limit is keyword-only"),
    (lambda plan: plan.run("a", "ls", plan.gate("b", fine)), "give step.out"),
    (lambda plan: plan.gate("a", raises, plan.gate("b", fine)), "has the step b as an argument"),
    (lambda plan: plan.run("a", "ls", join("-D", None)), "as an argument"),
    (lambda plan: plan.run("cmake", "--build", "."), "name comes before the program"),
    (lambda plan: plan.run("a", "ls", env={"A": Secret(5)}), "Secret cannot take 5"),
    (lambda plan: plan.run("a", "ls", Ref("file")), "Ref cannot take 'file'"),
    (lambda plan: plan.image("a", Image(dockerfile="D"), required=True), "Image cannot take 'D'"),
    (lambda plan: plan.settings("build"), "cannot take 'build' for table"),
    (lambda plan: plan.rnu("a", "ls"), "no attribute 'rnu'"),
    (lambda plan: plan.artefact("a"), "Did you mean artifact"),
    (lambda plan: plan.checkout("."), "Plan.checkout cannot take '.' for kind"),
    (lambda plan: plan.folder("data"), "Its type is Path"),
    (lambda plan: plan.guard("a"), "Its type is Step"),
    (lambda plan: plan.image("a", "debian", required=True), "Its type is Image"),
    (lambda plan: plan.run("a", "ls", needs=Needs(tool="ls")), "Did you mean tools"),
]


def lines_named(output):
    assert "noxyard itself failed" not in output
    return [LINES[int(n) - 1] for n in re.findall(r"test_mistakes\.py:(\d+)", output)]


@pytest.mark.parametrize(("body", "said"), MISTAKES, ids=[said for _, said in MISTAKES])
def test_the_line_is_named(desk, capsys, body, said):
    body.__name__ = "job"
    assert desk.run(body).status == "failed"
    output = capsys.readouterr().out
    assert said in output
    assert said in lines_named(output)[-1]


@pytest.mark.parametrize("option", ["gate", "check", "recheck"])
def test_a_function_that_raises_is_named_with_its_line(desk, capsys, option):
    def job(plan):
        if option == "gate":
            plan.gate("a", raises)
        else:
            plan.gate("a", fine, **{option: call(raises)})

    desk.run(job)
    assert desk.run(job).status == "failed"
    assert lines_named(capsys.readouterr().out)[0] == '    return {}["missing"]'


def test_one_value_stands_for_a_list_of_it(desk, monkeypatch):
    def job(plan):
        first = plan.gate("first", fine)
        plan.run("a", *PYTHON, "pass", pass_env="COLOUR", after=first, needs=Needs(tools=PYTHON[0]))

    assert desk.run(job).ran == ["first", "a"]
    monkeypatch.setenv("COLOUR", "red")
    assert desk.run(job).ran == ["a"]


START = "import nox, noxyard; from noxyard import Job, Settings, Workflow, add_workflow, pipeline"
JOB = "Job('a', 'smoke', pool='p', profile=None"
WHILE_LOADING = {
    "noxyard.regster()": "Did you mean register?",
    "from noxyard import Pipline": "Did you mean Pipeline?",
    "x = Verdict": "Add `from noxyard import Verdict`.",
    "noxyard.register('wisper')": "Did you mean whisper?",
    "noxyard.register(['whisper'])": "register(*sessions)",
    "noxyard.register(len)": "len is not a pipeline",
    "noxyard.builtin('doctor')": "no plan to extend",
    "noxyard.builtin('smoke').extend('a')": "made of a function",
    "nox.session(pipeline()(len))": "takes no other decorator",
    "pipeline()(nox.session(lambda session: 0))": "takes no @nox.session",
    "pipeline(type('A', (Settings,), {'__annotations__': {'n': int}}))": "A has no value for n",
    "pipeline(len)": "needs brackets",
    "pipeline('name')": "cannot take 'name' for settings",
    "pipeline(runner='podman')": "cannot take 'podman' for runner",
    "pipeline(varients=['a'])": "Did you mean variants?",
    "pipeline(lite=noxyard.Image())": "both lite and full",
    "noxyard.Image(nmae='a')": "Image has no setting nmae",
    "class A(Settings, table='a', shorthand='b'): pass": "is none of its settings",
    "class A(Settings, table='whisper'): pass": "which is built in",
    f"{JOB}, timeout=5)": "Did you mean timeout_minutes?",
    f"add_workflow({JOB}))": "Its type is Workflow",
    f"add_workflow(Workflow('w', {JOB})))": "Its type is Sequence[Job]",
    f"add_workflow(Workflow('w', [{JOB})], push=True))": "cannot take True for push",
    f"add_workflow(Workflow('w', [{JOB}, python=3.10)]))": "Job cannot take 3.1 for python",
    "import os; raise ValueError(os.environ['MY_TOKEN'])": "ValueError: ***",
}


@pytest.mark.parametrize("line", WHILE_LOADING)
def test_a_mistake_while_the_noxfile_loads_is_one_message(yard, line):
    yard.write("noxfile.py", f"{START}\n{line}\n")
    [message] = yard.fails("smoke", env={"MY_TOKEN": "hunter2-hunter2"}).output.splitlines()
    assert "noxfile.py:2: " in message
    assert WHILE_LOADING[line] in message


def test_verbose_shows_the_traceback_of_a_noxfile_that_does_not_load(yard):
    yard.write("noxfile.py", f"{START}\n1 / 0\n")
    assert "Traceback" in yard.nox("smoke --verbose").output


@pytest.mark.parametrize(
    ("kind", "said"), [(list[str], "no setting can have"), ("Missing", "cannot be read")]
)
def test_a_setting_of_an_impossible_type_is_refused(tmp_path, monkeypatch, kind, said):
    monkeypatch.setattr(settings, "TABLES", {})
    type("Odd", (Settings,), {"__annotations__": {"a": kind}, "a": ()}, table="odd")
    with pytest.raises(NoxyardError, match=said):
        Config.load(None, {}, ["odd.a=one"], tmp_path)


def test_a_tables_own_check_and_a_missing_value_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "TABLES", {})

    class Inner(Settings):
        needed: int
        other: int = 1

        def __post_init__(self):
            raise ValueError("Not that.")

    type("Odd", (Settings,), {"__annotations__": {"a": Inner | None}, "a": None}, table="odd")
    with pytest.raises(NoxyardError, match=r"--set: odd\.a lacks needed\. Add it"):
        Config.load(None, {}, ["odd.a.other=2"], tmp_path)
    with pytest.raises(NoxyardError, match=r"test_mistakes.py:\d+: ValueError: Not that"):
        Config.load(None, {}, ["odd.a.needed=2"], tmp_path)


def test_what_a_noxfile_prints_is_masked(yard):
    noxfile = """
        import os, sys
        from noxyard import Secret, pipeline, register

        def step(ctx, declared):
            print("in a step", declared)

        @pipeline()
        def job(plan):
            print("named", os.environ["MY_TOKEN"])
            print("declared later", os.environ["PLAIN"], file=sys.stderr)
            plan.call("a", step, Secret("PLAIN"))

        register(job)
    """
    yard.write("noxfile.py", noxfile)
    env = {"MY_TOKEN": "hunter2-hunter2", "PLAIN": "swordfish"}
    for options in (["--dry-run"], ["--help"], []):
        output = yard.passes("job", *options, env=env).output
        assert "named ***" in output
        assert "declared later ***" in output
        assert not re.search("hunter2|swordfish", output)
    assert "in a step ***" in output
