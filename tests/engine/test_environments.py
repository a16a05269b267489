"""Real uv environments, from wheels that the test makes."""

import re
import sys

import pytest

from noxyard import Image, pipeline
from noxyard.core import files
from tests.support.packages import only_these_sources, wheel


@pytest.fixture
def run(desk, monkeypatch):
    """pip's own variable names the only place that has the packages."""
    monkeypatch.setenv("PIP_FIND_LINKS", str(desk.folder / "links"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    for version in ("1.0", "2.0"):
        wheel(desk.folder / "links", "yardbase", version)

    def run(text, *options):
        tested = wheel(desk.folder / "dist", "yardtested", "1.0", text) if text else None

        @pipeline()
        def job(plan):
            image = plan.image("image", Image(dockerfile=files.shipped_dockerfile("models")))
            python = "3.11" if image else sys.executable
            base = plan.environment("environment", python, ["yardbase==1.0"], image=image)
            layered = base.layer("layer", tested or next((desk.folder / "dist").iterdir()))
            layered.run("use", "-c", "import yardbase as a, yardtested as b; print(a.SAYS, b.SAYS)")

        return desk.run(job, *options)

    return run


@pytest.mark.parametrize(
    "runner",
    ["host", pytest.param("docker", marks=[pytest.mark.slow, pytest.mark.needs("docker")])],
)
def test_a_new_wheel_installs_nothing_else_again(run, runner):
    assert run("a", "--runner", runner).log("use") == "1.0 1.0a\n"
    assert run("", "--runner", runner).ran == []
    again = run("b", "--runner", runner)
    assert (again.ran, again.log("use")) == (["layer", "use"], "1.0 1.0b\n")


def test_an_override_beats_a_pin_and_a_damaged_environment_is_made_again(desk, run):
    override = ("--set", "packages.overrides=yardbase==2.0")
    assert run("a", *override).log("use") == "2.0 1.0a\n"
    next(desk.cache.glob("steps/environment/**/yardbase.py")).write_text("SAYS = 'bad'")
    again = run("", *override)
    assert again.ran == ["environment"]
    assert not any(
        "bad" in each.read_text() for each in desk.cache.glob("folders/uv/**/yardbase.py")
    )


@pytest.mark.parametrize(
    ("local", "from_pytorch"), [("2.13.0+cpu", False), ("2.13.0", True), ("2.12.0+cpu", True)]
)
def test_torch_for_the_cpu_comes_from_pytorchs_index_unless_the_pinned_one_is_at_hand(
    desk, monkeypatch, capsys, local, from_pytorch
):
    links = desk.write(f"links/torch-{local}-cp311-cp311-linux_x86_64.whl", "").parent
    only_these_sources(monkeypatch, PIP_FIND_LINKS=links)

    def job(plan):
        plan.environment("environment", "3.11", ["torch==2.13.0"], torch_backend="cpu")

    desk.launch(job, options=["--dry-run"])
    assert ("--torch-backend=cpu" in capsys.readouterr().out) == from_pytorch


def test_a_change_to_an_included_requirements_file_makes_a_new_environment(desk, run):
    outer = desk.write("outer.txt", "-r inner.txt")

    def job(plan):
        plan.environment("environment", sys.executable, requirements=[outer])

    for version in ("1.0", "2.0"):
        desk.write("inner.txt", f"yardbase=={version}")
        assert f"yardbase=={version}" in desk.run(job).log("environment")


@pytest.mark.parametrize("named", ["outer.txt", "gone.txt"])
def test_a_missing_requirements_file_stops_the_run_before_any_step(desk, named):
    desk.write("outer.txt", "-r gone.txt")

    def job(plan):
        plan.environment("environment", sys.executable, requirements=[desk.folder / named])

    outcome = desk.run(job)
    assert outcome.status == "failed"
    assert outcome.record.error.count(str(desk.folder / "gone.txt")) == 1
    assert not {"ran", "failed"} & set(outcome.statuses.values())


@pytest.mark.parametrize(
    "runner",
    ["host", pytest.param("docker", marks=[pytest.mark.slow, pytest.mark.needs("docker")])],
)
def test_an_environment_for_torch_compiles_on_the_host_only_what_is_imported(
    desk, monkeypatch, runner
):
    only_these_sources(monkeypatch, PIP_FIND_LINKS=desk.folder / "links", PIP_NO_INDEX="1")
    for name in ("yardused", "yardunused"):
        wheel(desk.folder / "links", name, "1.0")
    desk.write("tools/beside.py", "")
    program = desk.write("tools/use.py", "import beside, yardused; print(yardused.SAYS)")

    @pipeline()
    def job(plan):
        image = plan.image("image", Image(dockerfile=files.shipped_dockerfile("models")))
        python, packages = "3.11" if image else sys.executable, ["yardused", "yardunused"]
        base = plan.environment("environment", python, packages, image=image, torch_backend="cpu")
        tools = {"python_path": [program.parent]}
        base.run("again", "-v", program, after=[base.run("first", program, **tools)], **tools)

    done = desk.run(job, "--runner", runner)
    compiled = {each.name.partition(".")[0] for each in desk.cache.glob("steps/**/yard*.pyc")}
    assert compiled == ({"yardused"} if runner == "host" else {"yardused", "yardunused"})
    assert re.search(r"code object from '.*yardused.*\.pyc'", done.log("again"))
    assert not list(program.parent.rglob("*.pyc"))
    assert desk.run(job, "--runner", runner).ran == []

    next(desk.cache.glob("steps/environment/**/yardused.py")).write_text("SAYS = 'bad'")
    assert desk.run(job, "--runner", runner).ran == ["environment"]


def test_a_stored_environment_that_was_compiled_at_installation_is_still_used(desk, monkeypatch):
    only_these_sources(monkeypatch, PIP_FIND_LINKS=desk.folder / "links", PIP_NO_INDEX="1")
    wheel(desk.folder / "links", "yardused", "1.0")

    def job(plan):
        plan.environment("environment", sys.executable, ["yardused"], torch_backend="cpu")

    with monkeypatch.context() as earlier:
        for module in ("install", "paths"):
            earlier.setattr(f"noxyard.core.actions.{module}.compiles_on_import", lambda *_: False)
        assert desk.run(job).ran == ["environment"]
    assert list(desk.cache.glob("steps/**/yardused*.pyc"))
    assert desk.run(job).ran == []
