"""A step declares nothing beyond its arguments, and is still never skipped wrongly."""

import concurrent.futures
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from noxyard import CheckoutKind, Image, Secret, Verdict, pipeline
from noxyard.core.actions.found import FoundInputs
from noxyard.core.cancel import CancelToken, Task
from noxyard.core.files import shipped_folder
from noxyard.core.runners import watching
from noxyard.core.store.hashing import installed_software
from tests.support.desk import PYTHON, Desk
from tests.support.repositories import git, repository

pytestmark = pytest.mark.skipif(bool(watching.unsupported()), reason=watching.unsupported())

DEMO = CheckoutKind("demo", "Demo", ("MARK",))
NOXFILE = """
    from pathlib import Path
    import noxyard

    @noxyard.pipeline()
    def job(plan):
        plan.run("step", "sh", Path("step.sh"))

    noxyard.register(job)
"""


def shell(desk, text):
    """A pipeline of one script. In it, $P is the project's folder."""
    desk.write("step.sh", f'P=$(dirname "$0")\n{text}')

    def job(plan):
        plan.run("step", "sh", plan.inputs.root / "step.sh")

    return job


def reason(desk, job, *options):
    outcome = desk.run(job, *options)
    assert outcome.record.warnings == []
    return outcome["step"].reason if outcome["step"].status != "skipped" else None


def relink(link, target):
    link.unlink()
    link.symlink_to(target)


@pytest.mark.parametrize(
    ("script", "change", "why"),
    [
        ('. "$P/a/lib.sh"', lambda p: (p / "a/lib.sh").write_text(": 2"), "a/lib.sh changed"),
        ('cd "$P/a"; cat ../a/lib.sh', lambda p: (p / "a/lib.sh").unlink(), "a/lib.sh is gone"),
        ('[ ! -f "$P/local.mk" ]', lambda p: (p / "local.mk").touch(), "local.mk has appeared"),
        ('[ ! -e "$P/b/c/d" ]', lambda p: (p / "b").mkdir(), "b has appeared"),
        ('echo "$P"/a/*', lambda p: (p / "a/new").touch(), "the names in a changed"),
        ('[ -x "$P/a/lib.sh" ] || :', lambda p: (p / "a/lib.sh").chmod(0o755), "a/lib.sh changed"),
        ('readlink "$P/link"', lambda p: relink(p / "link", "./a"), "link changed"),
        ('(cat "$P/link/lib.sh") & wait', lambda p: relink(p / "link", "."), "link/lib.sh is gone"),
        (
            'sed -i s/1/3/ "$P/a/lib.sh"',
            lambda p: (p / "a/lib.sh").write_text("1"),
            "a/lib.sh changed",
        ),
        ('[ -f "$P/own" ] || : > "$P/own"', lambda p: (p / "own").write_text("1"), "own changed"),
    ],
)
def test_what_a_step_read_looked_for_or_listed_reruns_it(desk, script, change, why):
    job = shell(desk, script)
    desk.write("a/lib.sh", ": 1")
    (desk.folder / "link").symlink_to("a")
    assert desk.run(job).status == "passed"
    desk.write("README", "Nothing reads this.")
    assert reason(desk, job) is None
    change(desk.folder)
    assert reason(desk, job) == why


@pytest.mark.parametrize(
    "script", ['cat "$P/kernel"', 'chmod +x "$P/data"; cat "$P/data"', 'ln "$P/data" .; cat data']
)
def test_what_changes_by_itself_or_by_the_step_does_not_stop_a_skip(desk, script):
    job = shell(desk, script)
    desk.write("data", "")
    (desk.folder / "kernel").symlink_to("/proc/self/stat")
    assert [reason(desk, job) for _ in range(2)] == ["it has not run before", None]


def test_a_steps_own_scratch_files_and_caches_are_no_input(desk):
    desk.write("test_it.py", "def test_it(tmp_path): (tmp_path / 'a').touch()")
    desk.write("pytest.ini", "")

    def job(plan):
        for name in ("one", "two"):
            test = plan.inputs.root / "test_it.py"
            plan.run(name, sys.executable, "-m", "pytest", test, env={"TMPDIR": temporary})

    with tempfile.TemporaryDirectory() as temporary:
        assert [desk.run(job).ran for _ in range(2)] == [["one", "two"], []]


@pytest.mark.needs("gcc")
def test_a_changed_library_or_python_package_reruns_it(desk, tmp_path):
    def install(answer):
        source = f"int answer(void) {{ return {answer}; }}"
        argv = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libanswer.so"]
        subprocess.run(argv, input=source, text=True, check=True)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    package = next(tmp_path.glob("venv/lib/*/site-packages")) / "package.py"
    package.write_text(f"import ctypes; one = ctypes.CDLL('{tmp_path}/libanswer.so').answer()")

    def job(plan):
        plan.run(
            "step",
            str(tmp_path / "venv/bin/python"),
            "-c",
            "import package; assert package.one == 1",
        )

    install(1)
    assert [desk.run(job).ran for _ in range(2)] == [["step"], []]
    install(2)
    assert desk.run(job).status == "failed"
    install(1)
    assert desk.run(job).status == "passed"
    package.write_text("one = 2")
    assert desk.run(job).status == "failed"


def within_the_limit(folder):
    limit = Path(folder, "limit.txt")
    return Verdict(not limit.exists() or limit.read_text() == "high", "Weighed.")


def test_a_gate_is_watched_too(desk):
    def job(plan):
        plan.gate("step", within_the_limit, str(plan.inputs.root))

    assert desk.run(job).status == "passed"
    desk.write("limit.txt", "high")
    assert [reason(desk, job) for _ in range(2)] == ["limit.txt has appeared", None]
    desk.write("limit.txt", "low")
    assert desk.run(job).status == "failed"


@pytest.mark.needs("git")
def test_a_step_that_asks_git_depends_on_the_history(desk):
    job = shell(desk, 'git -C "$P/src" describe --tags --always')
    repository(desk.folder / "src", {"MARK": ""})
    desk.run(job)
    assert reason(desk, job) is None
    git(desk.folder / "src", "tag", "v1")
    assert reason(desk, job) == "git's history changed"


def test_a_reader_of_the_shared_cache_checks_the_same_list(tmp_path):
    def machine(name, lib):
        desk = Desk(tmp_path / name)
        desk.write("lib.sh", lib)
        sharing = (
            "--set",
            f"cache.remote={tmp_path / 'shared'}",
            "--set",
            f"cache.push={name == 'ci'}",
        )
        return desk.run(shell(desk, '. "$P/lib.sh"'), *sharing)["step"]

    assert machine("ci", "true").status == "ran"
    assert machine("same/deeper", "true").skip == "shared"
    assert machine("other", "false").status == "failed"


def test_a_file_that_changes_while_the_step_runs_is_not_remembered(desk):
    job = shell(desk, 'cat "$P/data"; : > "$P/read"; until [ -p "$P/go" ]; do sleep 0.02; done')
    desk.write("data", "old")
    editor = "until [ -e read ]; do sleep 0.02; done; echo new > data; mkfifo go"
    with subprocess.Popen(["sh", "-c", editor], cwd=desk.folder):
        assert "changed while it ran" in desk.run(job).record.warnings[0]
    assert desk.run(job).ran == ["step"]


def test_an_edit_just_before_the_states_are_taken_is_not_remembered(desk, monkeypatch):
    job, states = shell(desk, 'cat "$P/data"'), FoundInputs.states
    desk.write("data", "old")

    def after_an_edit(self, names):
        if "file <project>/data" in names:
            desk.write("data", "new")
        return states(self, names)

    with monkeypatch.context() as patched:
        patched.setattr(FoundInputs, "states", after_an_edit)
        desk.run(job)
    assert desk.run(job).log("step") == "new"


@pytest.mark.parametrize(("other", "warnings"), [("touch d/lock; rm d/lock", 0), (": > d/new", 1)])
def test_a_listed_folder_changes_meanwhile_only_if_its_names_do(desk, other, warnings):
    job = shell(desk, 'ls "$P/d"; : > "$P/read"; until [ -s "$P/read" ]; do sleep 0.02; done')
    desk.write("d/old", "")
    editor = f"until [ -e read ]; do sleep 0.02; done; {other}; echo go > read"
    with subprocess.Popen(["sh", "-c", editor], cwd=desk.folder):
        assert len(desk.run(job).record.warnings) == warnings


def test_signals_disturb_no_call_of_a_watched_step(desk):
    looks = 'for j in 1 2 3 4 5 6 7 8; do [ -f "$0" ] || exit 1; done'
    job = shell(desk, f"for i in $(seq 150); do /bin/true & {looks}; done; wait")
    assert desk.run(job).status == "passed"


@pytest.mark.needs("gcc")
def test_a_leak_checker_runs_unwatched_and_then_all_files_count(desk, tmp_path):
    argv = ["gcc", "-fsanitize=address", "-xc", "-", "-o", tmp_path / "checked"]
    subprocess.run(argv, input="int main(void) { return 0; }", text=True, check=True)
    job = shell(desk, str(tmp_path / "checked"))
    sharing = ("--set", f"cache.remote={tmp_path / 'shared'}", "--set", "cache.push=true")
    first = desk.run(job, *sharing)
    assert (first.status, first.record.cache["pushes"]) == ("passed", 0)
    assert "again, unwatched" in first.log("step")
    assert reason(desk, job) is None
    desk.write("README", "Anything may matter now.")
    again = desk.run(job)
    assert (again.ran, again.log("step")) == (["step"], "")


@pytest.mark.parametrize(
    "file", ["lib/libz.so.1", "include/z.h", "bin/helper", "lib/python3.12/site-packages/z.py"]
)
def test_an_upgrade_is_noticed_where_nothing_can_be_watched(desk, tmp_path, monkeypatch, file):
    monkeypatch.setattr(watching, "unsupported", lambda: "the system is macOS")
    monkeypatch.setenv("PATH", f"{tmp_path / 'local/bin'}:/usr/bin:/bin")
    (tmp_path / "local/bin").mkdir(parents=True)
    (library := tmp_path / "local" / file).parent.mkdir(parents=True, exist_ok=True)
    library.write_text("one")

    def job(plan):  # Like make, it does not redo what the kept folder has.
        make = f'[ -f "$0/made" ] || cp {library} "$0/made"; cat "$0/made"'
        plan.run("step", "sh", "-c", make, plan.state("tree"))

    assert desk.run(job).log("step") == "one"
    assert reason(desk, job) is None
    library.write_text("another")
    again = desk.run(job)
    assert "the installed software changed" in again["step"].reason
    assert again.log("step") == "another"


def test_installing_a_build_does_not_empty_its_own_folder(desk, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "unsupported", lambda: "the system is macOS")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    (tmp_path / "bin").mkdir()

    def job(plan):
        tree = plan.state("tree")
        make = '[ -f "$0/made" ] || date +%N | tee "$0/made"'
        built = plan.run("build", "sh", "-c", make, tree)
        plan.run("install", "sh", "-c", f'cp "$0/made" {tmp_path}/bin/tool', tree, after=[built])

    assert desk.run(job).log("build")
    assert desk.run(job).log("build") == ""
    (tmp_path / "bin/other").touch()
    assert desk.run(job).log("build")


@pytest.mark.needs("posix")
def test_an_upgrade_that_only_moves_a_folders_link_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for folder in ("bin", "include", "Cellar/eigen/3.3", "Cellar/eigen/3.4"):
        (tmp_path / folder).mkdir(parents=True)
    (link := tmp_path / "include/eigen3").symlink_to("../Cellar/eigen/3.3")
    before = installed_software()
    link.unlink()
    link.symlink_to("../Cellar/eigen/3.4")
    assert installed_software() != before


def test_a_server_that_works_for_the_step_makes_all_files_count(desk):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/server")
        server.listen()

        def job(plan):
            ask = f"import socket; socket.socket(socket.AF_UNIX).connect('{address}')"
            plan.run("step", *PYTHON, ask)

        assert address in desk.run(job).record.notes[0]
        desk.write("README", "The server may have read this.")
        assert desk.run(job).ran == ["step"]


def test_where_tracing_is_refused_all_files_count_and_that_is_said_once(yard):
    """What is traced already cannot be traced again, so the inner call meets a real refusal."""
    yard.write("noxfile.py", NOXFILE.replace("plan.run(", "for n in 'ab': plan.run(n + "))
    yard.write("step.sh", "true")

    def under_a_tracer():
        accesses = watching.Accesses()
        Task(lambda: accesses.watch(lambda: yard.passes("job"), only_children=True)).result(
            CancelToken()
        )
        return set(yard.statuses("job").values())

    assert under_a_tracer() == {"ran"}
    (note,) = yard.record("job")["notes"]
    assert "does not allow ptrace" in note
    assert under_a_tracer() == {"skipped"}
    yard.write("README", "Anything may matter.")
    assert under_a_tracer() == {"ran"}


@pytest.mark.needs("root", "setpriv", "/usr/bin/python3")
def test_no_root_is_needed_and_a_program_that_changes_its_user_is_noticed():
    """The tracer and its caller need only the standard library, so any user can run them here."""
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder)
        top.chmod(0o755)
        (top / "machine").mkdir()
        shutil.copy(shipped_folder("scripts") / "machine/trace_files.py", top / "machine")
        text = Path(watching.__file__).read_text()
        own = f"from pathlib import Path; shipped_folder = lambda _: Path({folder!r})"
        text = text.replace("from noxyard.core.files import shipped_folder", own)
        text = text.replace("from noxyard.core.cancel import Task", "")  # Only for functions.
        (top / "watching.py").write_text(text)
        Path(shutil.copy("/usr/bin/id", top)).chmod(0o4755)
        program = """if True:
            import subprocess, threading, watching
            found = watching.Accesses()
            work = lambda: subprocess.run("(cat watching.py; ./id) > /dev/null", shell=True)
            thread = threading.Thread(target=lambda: found.watch(work, only_children=True))
            thread.start(), thread.join()
            print(any(each.endswith("/watching.py") for each in found.seen), found.obstacle)
        """
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        said = subprocess.check_output(
            [*nobody, "/usr/bin/python3", "-c", program], cwd=top, text=True
        )
    assert said.startswith("True it runs")


@pytest.mark.needs("docker", "git")
def test_a_file_that_git_ignores_counts_where_a_container_can_see_it(desk):
    source = repository(desk.folder / "src", {"MARK": "", ".gitignore": "local.mk"})

    @pipeline(runner="docker")
    def job(plan):
        image = plan.image("image", Image(name="debian:bookworm-slim"))
        plan.run("step", "test", "!", "-f", "local.mk", image=image, cwd=plan.checkout(DEMO))

    assert desk.run(job, "--source", source).status == "passed"
    assert reason(desk, job, "--source", source) is None
    (source / "local.mk").touch()
    assert desk.run(job, "--source", source).status == "failed"


@pytest.mark.parametrize("place", [tempfile.gettempdir(), "/dev/shm"])
def test_a_file_among_the_temporary_ones_counts(desk, place):
    with tempfile.TemporaryDirectory(dir=place) as folder:
        Path(folder, "in").write_text("1")
        job = shell(desk, f"cat {folder}/in > {folder}/log")
        desk.run(job)
        assert reason(desk, job) is None
        Path(folder, "in").write_text("2")
        assert reason(desk, job).endswith("/in changed")


def test_a_secret_in_a_path_that_was_looked_for_is_not_stored(desk, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", token := "k7Qw93mZp1Lx")
    script = desk.write("step.sh", '[ ! -e "$(dirname "$0")/a/$T" ]')
    folder = desk.write("a/other", "").parent

    def job(plan):
        plan.run("step", "sh", script, env={"T": Secret("MY_TOKEN")})

    desk.run(job)
    assert reason(desk, job) is None
    stored = [each.read_text() for each in desk.folder.parent.rglob("*.json")]
    assert any("<project>/a" in each for each in stored)
    assert not any(token in each for each in stored)
    (folder / token).touch()
    assert desk.run(job).status == "failed"


def test_a_second_view_of_a_checkout_has_a_readable_name(desk):
    desk.write("MARK", "")
    desk.write("a", "1")

    def job(plan):
        views = [plan.checkout(DEMO).without(each) for each in "ab"]
        plan.run("step", "true", reads=views)

    desk.run(job)
    desk.write("a", "2")
    assert reason(desk, job) == "another checkout (2) changed"


def most_pass(*files):
    return Verdict(sum(file.read_text() == "pass" for file in files) >= 2, "Counted.")


def test_files_of_one_name_each_have_their_part_of_the_key(desk):
    for folder, text in {"a": "pass", "b": "pass", "c": "fail"}.items():
        desk.write(f"{folder}/result", text)
    desk.write("MARK", "")

    def job(plan):
        plan.gate("step", most_pass, *((plan.checkout(DEMO) / f / "result").only() for f in "abc"))

    assert desk.run(job).status == "passed"
    desk.write("b/result", "fail")
    assert desk.run(job).status == "failed"


def test_a_folder_that_somebody_else_makes_meanwhile_counts_as_missing(desk, monkeypatch):
    job, states = shell(desk, 'test -d "$P/extra" && echo yes || echo no'), FoundInputs.states

    def after_an_edit(self, names):
        if "file <project>/extra" in names:
            desk.write("extra/file", "")
        return states(self, names)

    with monkeypatch.context() as patched:
        patched.setattr(FoundInputs, "states", after_an_edit)
        desk.run(job)
    assert desk.run(job).log("step").strip() == "yes"


def pool():
    """A library's pool, as dask and fsspec have. One among the team's globals is in the key."""
    return vars(concurrent.futures).setdefault("shared_pool", ThreadPoolExecutor(1))


def start_the_pool(ctx):
    pool().submit(int).result()


def read_in_the_pool(ctx, beside):
    ctx.log(pool().submit(beside.with_name("data").read_text).result())


def test_what_an_earlier_functions_thread_reads_counts(desk):
    def job(plan):
        first = plan.call("first", start_the_pool)
        plan.call("step", read_in_the_pool, plan.inputs.root / "beside", after=[first])

    desk.write("beside", "")
    desk.write("data", "old")
    try:
        desk.run(job)
        desk.write("data", "new")
        assert desk.run(job).log("step").strip() == "new"
    finally:
        vars(concurrent.futures).pop("shared_pool").shutdown()
