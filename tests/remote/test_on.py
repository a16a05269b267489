"""`--on`, against a real sshd on loopback, as another user."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.desk import alive, eventually
from tests.support.yard import Yard

pytestmark = [pytest.mark.slow, pytest.mark.needs("posix", "root", "sshd", "rsync", "network")]

NOXFILE = """
import sys
from collections.abc import Mapping
from pathlib import Path
from noxyard import OUT, CheckoutKind, Secret, Settings, pipeline, register

class Job(Settings, table="job", shorthand="file"):
    file: Path | None = None
    word: str = "default"
    fail: bool = False
    pid_file: str = ""
    api_token: str = ""
    env: Mapping[str, str] | None = None

LOOK = '''
import getpass, json, os, sys, time
from pathlib import Path
out, tree, word, fail, pid_file, *file = sys.argv[1:]
if pid_file:
    Path(pid_file).write_text(str(os.getpid()))
    print("it is", "running", flush=True)
    time.sleep(600)
files = {p.name: p.read_text() for p in [*Path(tree).glob("*.txt"), *Path(tree).glob("link/*")]}
variables = {n: len(os.environ.get(n, "")) for n in ("DECLARED_TOKEN", "OTHER_TOKEN", "LAUNCHED")}
seen = [getpass.getuser(), word, files, [Path(f).read_text() for f in file], variables]
Path(out, "seen.json").write_text(json.dumps(seen))
sys.exit(int(fail))
'''

@pipeline(Job())
def job(plan, cfg):
    tree = plan.checkout(CheckoutKind("tree", "Tree", ("a.txt",)))
    words = (OUT, tree, cfg.word, int(cfg.fail), cfg.pid_file, *filter(None, [cfg.file]))
    env = {"DECLARED_TOKEN": Secret("DECLARED_TOKEN", optional=True)}
    look = (sys.executable, "-c", LOOK, *words)
    plan.artifact("seen", plan.run("look", *look, env=env, pass_env=["LAUNCHED", "OTHER_*"]).out)

@pipeline()
def tools(plan):
    plan.environment("six", plan.facts.python, ["six==1.17.0"]).run("import", "-c", "import six")

@pipeline(Job())
def token(plan, cfg):
    token = cfg.api_token or cfg.env["MY_TOKEN"]
    plan.note(f"It has {len(token)} letters; in argv: {token in str(sys.argv)}")
    plan.run("nothing", "true")

@pipeline()
def listing(plan):
    tree = plan.checkout(CheckoutKind("tree", "Tree", ("a.txt",)))
    script = "cd kinds; find . -type l -print -o -type f -exec grep -H . {} + | sort"
    reads = [tree / "kinds/generated", tree / "kinds/alias"]
    step = plan.run("list", "sh", "-c", script, cwd=tree, reads=reads, stdout="list")
    plan.artifact("list", step.out)

register(job, token, tools, listing, "runs", "doctor", "smoke")
"""

# Like srun, it runs its task out of a signal's reach, and answers SIGTERM by killing it.
SRUN = """
import os, signal, subprocess, sys
task = subprocess.Popen(sys.argv[1:], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: os.killpg(task.pid, signal.SIGKILL))
sys.exit(task.wait())
"""


def run(*argv, **more):
    return subprocess.run(list(map(str, argv)), check=True, capture_output=True, text=True, **more)


@pytest.fixture(scope="module")
def box():
    """The other user's home, which also holds the server's files and `ssh_config`."""
    user, home = f"noxyard-test-{os.getpid()}", Path(tempfile.mkdtemp(dir="/tmp"))
    run("useradd", "--home-dir", home, "--no-create-home", "--shell=/bin/sh", "--password=*", user)
    try:
        shutil.chown(home, user)
        for key in ("host", "client"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
        (home / "ssh_config").write_text(
            f"Host box\nHostName 127.0.0.1\nPort {port}\nUser {user}\nBatchMode yes\n"
            f"IdentityFile {home}/client\nIdentitiesOnly yes\nUserKnownHostsFile {home}/known\n"
        )
        Path("/run/sshd").mkdir(exist_ok=True)
        options = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {home}/host", "PidFile none"]
        options += [f"AuthorizedKeysFile {home}/client.pub", "StrictModes no", f"AllowUsers {user}"]
        (home / "sshd_config").write_text("\n".join([*options, "PasswordAuthentication no\n"]))
        with subprocess.Popen([shutil.which("sshd"), "-D", "-f", home / "sshd_config"]) as server:
            try:
                eventually(lambda: psutil.Process(server.pid).net_connections())
                yield home
            finally:
                server.terminate()
    finally:
        run("userdel", "--force", user)
        shutil.rmtree(home)


@pytest.fixture(scope="module")
def laptop(box, tmp_path_factory):
    top = tmp_path_factory.mktemp("laptop")
    yard = Yard(top / "my project", Path(os.environ.get("TESTBED_CACHE") or top / "cache"))
    yard.write("noxfile.py", NOXFILE)
    yard.write(
        "noxyard.toml",
        f"""
        [job]
        word = "from the file"
        [machines.gpu]
        host = "box"
        ssh = "ssh -F {box}/ssh_config"
        folder = "~/a folder"
        python = "/usr/bin/python3"
        launcher = "env LAUNCHED=yes"
        patience_s = 20
        settings = {{ "job.word" = "from the machine" }}
        """,
    )
    for name in ("a.txt", "b.txt", "ignored.txt"):
        yard.write(name, "one")
    yard.write(".gitignore", "ignored.txt")
    git = ("git", "-C", yard.folder, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(*git, *words)
    return yard


def seen(laptop):
    return json.loads((laptop.artifact("seen") / "seen.json").read_bytes())


def test_a_call_runs_there_and_a_second_sends_only_what_changed(box, laptop):
    (data := laptop.folder.parent / "my data.csv").write_text("outside")
    secrets = {"DECLARED_TOKEN": "declared-secret", "OTHER_TOKEN": "another-secret"}
    laptop.passes("job", data, "--on", "gpu", env=secrets)
    user, word, files, inputs, variables = seen(laptop)
    assert (user, word, inputs) == (box.owner(), "from the machine", ["outside"])
    assert files == {"a.txt": "one", "b.txt": "one"}
    assert variables == {"DECLARED_TOKEN": 15, "OTHER_TOKEN": 0, "LAUNCHED": 3}
    there = (each for each in (box / "a folder").rglob("*") if each.is_file())
    assert not [each for each in there if b"declared-secret" in each.read_bytes()]
    commit = run("git", "-C", laptop.folder, "rev-parse", "HEAD").stdout.strip()
    assert laptop.record("job")["origin"] == {
        "commit": commit,
        "dirty": False,
        "path": str(laptop.folder),
    }

    before = (laptop.folder / "a.txt").stat()
    os.utime(laptop.write("a.txt", "two"), ns=(before.st_atime_ns, before.st_mtime_ns))
    (laptop.folder / "b.txt").unlink()
    laptop.write("../elsewhere/c.txt", "linked")
    (laptop.folder / "link").symlink_to("../elsewhere")
    (laptop.artifact("seen") / "mine").write_text("the user's")
    result = laptop.passes("job", data, "--on", "gpu", "--set", "job.word=default")
    assert "gpu: sent 2 of 6 files; 1 removed" in result.stderr
    assert seen(laptop)[1:3] == ["default", {"a.txt": "two", "c.txt": "linked"}]
    assert (laptop.artifact("seen") / "mine").exists()
    assert laptop.record("job")["origin"]["dirty"]


def test_the_tree_there_has_named_ignored_files_and_follows_changes_of_kind(laptop):
    def after(script):
        run("sh", "-ec", script, cwd=kinds)
        laptop.passes("listing", "--on", "gpu")
        return set((laptop.artifact("list") / "list").read_text().replace("./", "").split())

    kinds = laptop.write("kinds/.gitignore", "generated\ntarget\n").parent
    always = {".gitignore:generated", ".gitignore:target", "common/a:common"}
    always |= {"generated/case:named", "alias", "target/b:linked"}
    try:
        assert after(
            "mkdir common dir generated target; echo common > common/a; echo old > dir/a;"
            "echo one > file; echo one > later; ln -s common link; ln -s target alias;"
            "echo named > generated/case; echo linked > target/b; echo A=1 > generated/.env;"
            "git add dir link file"
        ) == always | {"dir/a:old", "file:one", "later:one", "link"}
        assert after(
            "rm -r dir link file; ln -s common dir; mkdir link file; echo own > link/a;"
            "echo two > file/a; echo later >> .gitignore; echo two > later"
        ) == always | {"dir", "link/a:own", "file/a:two", ".gitignore:later"}
    finally:
        shutil.rmtree(kinds)
        run("git", "-C", laptop.folder, "reset")


def test_an_ssh_configuration_for_logins_and_tunnels_works(box, laptop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = laptop.write(
            "../login_config",
            f"{(box / 'ssh_config').read_text()}RequestTTY force\nRemoteCommand sh -l\n"
            "SessionType none\nStdinNull yes\nForkAfterAuthentication yes\nLogLevel DEBUG\n"
            "PermitLocalCommand yes\nLocalCommand echo hello\nExitOnForwardFailure yes\n"
            f"LocalForward 127.0.0.1:{port} 127.0.0.1:{port}\n"
            f"ControlMaster yes\nControlPath {box}/socket\nControlPersist 5\n",
        )
        result = laptop.passes("job", "--on", "gpu", "--set", f"machines.gpu.ssh=ssh -F '{config}'")
    assert seen(laptop)[0] == box.owner()
    assert "debug1" not in result.output
    eventually(lambda: not (box / "socket").exists(), 60)  # The connection ends by itself.


def test_a_login_shell_that_prints_is_named_as_the_cause(box, laptop):
    (start_up := box / ".bashrc").write_text("echo Loaded cuda\n")
    run("usermod", "--shell=/bin/bash", box.owner())
    try:
        output = " ".join(laptop.fails("job", "--on", "gpu").output.split())
    finally:
        start_up.unlink()
    assert "Loaded cuda" in output
    assert "~/.bashrc" in output


def test_an_edit_to_an_artifact_is_kept(laptop):
    laptop.passes("job", "--on", "gpu")
    (laptop.artifact("seen") / "seen.json").write_text("my edit")
    output = laptop.passes("job", "--on", "gpu").output
    [copy] = laptop.workdir.glob("edited/seen/*/seen.json")
    assert (copy.read_text(), seen(laptop)[1]) == ("my edit", "from the machine")
    assert str(copy.parent) in output.split("On this machine")[1]


def test_untracked_secrets_stay_here_and_an_earlier_copy_goes(box, laptop):
    def there():
        files = (box / "a folder").glob("*/files/**/*")
        return {each.name for each in files} & {".env", "notes.md"}

    made = [laptop.write(".env", "A=1"), laptop.write("notes.md", "declared-secret")]
    laptop.passes("job", made[0], "--on", "gpu")
    assert (there(), seen(laptop)[3]) == ({".env", "notes.md"}, ["A=1"])
    result = laptop.passes("job", "--on", "gpu", env={"DECLARED_TOKEN": "declared-secret"})
    assert "untracked and look secret: .env, notes.md." in result.stderr
    assert there() == set()
    for file in made:
        file.unlink()


@pytest.mark.parametrize(
    "key", ["job.api_token", "job.env.MY_TOKEN", "machines.gpu.settings.job.env.MY_TOKEN"]
)
def test_a_typed_secret_arrives_but_in_no_command_line(laptop, key):
    output = laptop.passes("token", "--on", "gpu", "--set", f"{key}=planted-123").output
    assert "It has 11 letters; in argv: False" in output
    assert "planted-123" not in output


def test_a_failure_there_is_one_here(laptop):
    output = laptop.fails("job", "--on", "gpu", "--set", "job.fail=true").output
    assert "--on gpu" in output.split("On this machine")[1]
    assert Path(laptop.steps("job")["look"]["log"]).is_relative_to(laptop.workdir)
    assert "It ran on gpu." in laptop.passes("runs", "job").stdout
    assert "look failed" in laptop.passes("runs", "job", "--on", "gpu").stdout
    with laptop.write("../typed", "echo in $(pwd)\n").open() as typed:
        output = laptop.passes("job", "--on", "gpu", "--shell", stdin=typed).stdout
    assert "/work/steps/look/" in output
    no_server = "machines.gpu.ssh=ssh -F /dev/null -o ProxyCommand=false"
    assert "ssh cannot reach box" in laptop.fails("job", "--on", "gpu", "--set", no_server).output


@pytest.mark.parametrize("how", ["Ctrl-C", "srun", "closed", "silent"])
def test_the_run_stops_there(box, laptop, how):
    options = ("--on", "gpu", "--set", f"job.pid_file={box}/{how}")
    options += ("--set", "machines.gpu.patience_s=8") if how == "silent" else ()
    if how == "srun":
        (box / "srun.py").write_text(SRUN)
        options += ("--set", f"machines.gpu.launcher=/usr/bin/python3 {box}/srun.py")
    with laptop.start("job", *options, start_new_session=True) as call:
        try:
            assert "it is running\n" in call.stdout, "it is shown live"
            step = int((box / how).read_text())
            if how in ("Ctrl-C", "srun"):
                os.killpg(call.pid, signal.SIGINT)
            elif how == "closed":
                (ssh,) = psutil.Process(call.pid).children()
                ssh.kill()
            else:
                call.send_signal(signal.SIGSTOP)
            eventually(lambda: not alive(step), 60)
        finally:
            call.send_signal(signal.SIGCONT)
            output = "".join(call.communicate(timeout=120))
    assert call.returncode
    if how in ("Ctrl-C", "srun"):
        assert laptop.record("job")["error"] == "The run was cancelled by SIGTERM."
    else:
        assert "The connection to box was lost" in output


def test_offline_the_bundle_is_made_here_and_sent_along(laptop):
    no_network = "machines.gpu.launcher=unshare --map-current-user --net"
    laptop.passes("tools", "--on", "gpu", "--offline", "--set", no_network)
    assert laptop.statuses("tools") == {"six": "ran", "import": "ran"}


def test_a_built_in_session_runs_there_offline_over_that_machines_python(box, laptop):
    there = ("--on", "gpu", "--python", "/usr/bin/python3", "--offline")
    there += ("--set", "machines.gpu.launcher=unshare --map-current-user --net")
    assert "agrees with NumPy" in laptop.passes("smoke", *there).output
    assert "of --python" in laptop.steps("smoke")["install"]["verdict"]["summary"]
    assert f"{box}/a folder" in laptop.passes("doctor", "--on", "gpu").output
