"""`noxyard init` in each kind of folder, and noxyard beside a noxfile's own sessions."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from nox.project import load_toml

from noxyard.cli.init import init
from noxyard.core import files
from noxyard.core.config import Config
from noxyard.workflows import project
from tests.support.yard import write_files

CMAKE = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.20)
        project(demo C)
        enable_testing()
        add_executable(demo main.c)
        add_test(NAME exits COMMAND demo)
    """,
    "main.c": "int main(void) { return 0; }",
}
THEIRS = """
    import nox
    {before}
    @nox.session(venv_backend="none")
    def lint(session): print("their lint")

    @nox.session(venv_backend="none")
    def clean(session): print("their clean")

    @nox.session(venv_backend="none", default=False)
    def publish(session): print("their publish")
    {after}
"""


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    """Run `init` among these files, and return what it said."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NOXYARD_CACHE_DIR", str(tmp_path / "cache"))

    def run(files):
        write_files(folder, files)
        init(folder.relative_to(folder))
        return capsys.readouterr().out

    return run


def nox(command, passes=True):
    argv = [sys.executable, "-m", *shlex.split(command, comments=True)]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode == 0) == passes, done.stdout + done.stderr
    assert "Warning" not in done.stderr
    return done.stdout if passes else done.stdout + done.stderr


def first_command(said):
    return said.partition("Next:\n")[2].splitlines()[0]


@pytest.mark.parametrize(
    ("names", "session"),
    [
        (["VERSION_NUMBER", "tools/ci_build/build.py"], "ort_tests"),
        ([".ci/scripts/setup-linux.sh", "CMakeLists.txt"], "webgpu_native"),
        (["test/python/requirements.txt", "src/ort_genai_c.h", "CMakeLists.txt"], "directml"),
        (["test/python/requirements.txt", "CMakeLists.txt"], "cmake_test"),
    ],
)
def test_the_first_command_fits_the_folder(start, names, session):
    assert f"nox -s {session} " in first_command(start(dict.fromkeys(names, "")))


@pytest.mark.needs("cmake", "cc", "make")
def test_the_cmake_pipeline_fails_with_the_build_or_a_test(start, tmp_path):
    command = first_command(start(CMAKE))
    assert "1 case passed." in nox(command)
    (tmp_path / "project/main.c").write_text("int main(void) { return 1; }")
    assert "1 of 1 case failed" in nox(command, passes=False)
    (tmp_path / "project/main.c").write_text("int main(void) { return undeclared; }")
    assert "undeclared" in nox(command, passes=False)


def test_any_other_folder_gets_a_check_that_can_fail_and_every_built_in_session(start, tmp_path):
    command = first_command(start({}))
    assert "Files checked: 2." in nox(command)
    (tmp_path / "project/a.txt").write_text("<" * 7 + " HEAD\n")
    assert "conflict markers in a.txt" in nox(command, passes=False)
    assert "Examples:" in nox("nox -s whisper -- --help")
    assert first_command(start({})) == command


def test_an_existing_noxfile_is_not_changed_and_the_first_command_runs(start, tmp_path):
    said = start({"noxfile.py": "import nox\n"})
    assert (tmp_path / "project/noxfile.py").read_text() == "import nox\n"
    assert "Files checked: 3." in nox(first_command(said))


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_noxfiles_own_sessions_keep_their_names_and_their_place(start, where):
    places = {"before": "", "after": "", where: "import noxyard; noxyard.register()"}
    start({"noxfile.py": THEIRS.format(**places)})
    assert [each["session"] for each in json.loads(nox("nox -l --json"))] == ["lint", "clean"]
    assert nox("nox -s clean publish").splitlines() == ["their clean", "their publish"]
    assert nox("nox -s noxyard_publish -- --help").startswith("nox -s noxyard_publish -- ")
    wrappers = nox(f"nox -s ci -- --dry-run --set ci.install=git+https://a.test/b@{'0' * 40}")
    assert "-s whisper" in wrappers
    assert "-s publish" not in wrappers
    assert "-s noxyard_publish" in wrappers


def test_a_name_that_the_noxfile_has_taken_never_means_the_built_in_session(start):
    noxfile = """
        import sys, nox, noxyard
        noxyard.register()
        for name in ("smoke", "whisper", "clean"):
            nox.session(name=name, venv_backend="none")(lambda session: None)

        @noxyard.pipeline()
        def fill(plan):
            plan.run("write", sys.executable, "-c", "exit('No space left on device')")

        noxyard.register(fill)
        job = noxyard.Job("test", "{session}", pool="ubuntu-24.04")
        noxyard.add_workflow(noxyard.Workflow("ci", [job], push=noxyard.Trigger()))
    """
    ci = f"nox -s ci -- --dry-run --set ci.install=git+https://a.test/b@{'0' * 40}"
    start({"noxfile.py": noxfile.format(session="noxyard_whisper")})
    assert "noxyard_whisper, which has profiles" in nox(ci, passes=False)
    start({"noxfile.py": noxfile.format(session="whisper")})
    assert "-s whisper" in nox(ci)

    ends = "--dry-run --set bisect.good=pypi:1.20.0 --set bisect.bad=pypi:1.21.0"
    assert "built-in one is noxyard_smoke" in nox(f"nox -s bisect -- smoke {ends}", passes=False)
    assert "would run" in nox(f"nox -s bisect -- noxyard_smoke {ends}")
    assert "nox -s noxyard_clean shows" in nox("nox -s fill", passes=False)


@pytest.mark.parametrize("registered", [True, False])
def test_doctor_does_not_take_the_noxfiles_own_session_for_a_built_in_one(start, registered):
    noxfile = f"""
        import nox, noxyard
        noxyard.register("doctor", *["compare"] * {registered})
        nox.session(name="compare", venv_backend="none")(lambda session: None)
    """
    start({"noxfile.py": noxfile})
    listed = re.findall(r"ready +(\w*compare)", nox("nox -s doctor -- --offline"))
    assert listed == ["noxyard_compare"] * registered


@pytest.mark.parametrize(
    ("origin", "declared"),
    [
        ("git+https://me:hunter2@a.test/b@abc", "git+https://a.test/b@abc"),
        ("https://hunter2@a.test/b.whl?sig=hunter2#sha256=ab", "https://a.test/b.whl#sha256=ab"),
        ("git+ssh://git@a.test/b@abc", "git+ssh://git@a.test/b@abc"),
        ("file:///opt/noxyard", "file:///opt/noxyard"),
        ("", "git+https://HOST/PATH@COMMIT"),
    ],
)
def test_noxyard_is_declared_by_its_origin_with_no_login(
    start, tmp_path, monkeypatch, origin, declared
):
    monkeypatch.setattr(project, "installed_from", lambda: origin)
    (script := tmp_path / "script.py").write_text(start({}))
    assert load_toml(script)["dependencies"] == ["nox", f"noxyard @ {declared}"]


def test_every_commented_setting_that_init_writes_is_real(tmp_path):
    text = files.shipped_data("noxyard.toml").read_text()
    (file := tmp_path / "noxyard.toml").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", text))
    assert len([layer for layer in Config.load(file, {}, [], tmp_path).layers if layer.value]) == 5
