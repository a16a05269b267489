"""Runs with a fault at a random moment. The next run must equal a clean one, and leave nothing.

`nox -s soak` makes 200 of them. The engine is the test's own, and the disk a small tmpfs.
"""

import contextlib
import hashlib
import inspect
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from noxyard.core.runners.host import MARK
from tests.soak.flaky import flaky_cache
from tests.support.desk import eventually
from tests.support.edits import Sources, contents
from tests.support.neighbours import EDITS, Neighbours, add_prying_steps, pry
from tests.support.yard import Yard
from tests.transfer.servers import serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("posix", "root", "docker", "dockerd", "git", "make"),
    pytest.mark.timeout(3 * 3600),
]

BODY = random.Random(0).randbytes(2 << 20)
NOXFILE = """
import hashlib, os, time
from pathlib import Path
import noxyard
from noxyard import OUT, join

WORD = Path("word").read_text()

def summed(ctx, file, word):
    time.sleep(0.05)
    data = file.read_bytes() + word.read_bytes()
    (ctx.out / "sum").write_text(hashlib.sha256(data).hexdigest())

def look(ctx, *values):
    (ctx.out / "seen").write_text(repr([contents(each) for each in values]))

def recite(ctx):
    (ctx.out / "word").write_text(WORD)

def whole(file):
    return noxyard.Verdict(file.read_text().endswith("end\\n"), "it has its last line")

SLOWLY = 'for i in 1 2 3 4; do cat "$1"; echo $i >&2; sleep 0.05; done > "$0"; echo end >> "$0"'

@noxyard.pipeline(runner="docker")
def job(plan):
    word = plan.inputs.root / "word"
    image = plan.image("image", noxyard.Image(name="debian:bookworm-slim"))
    blob = plan.download("blob", plan.facts.variable("SOAK_URL"), file="blob")
    total = plan.call("sum", summed, blob, word, shared=True)
    tree = plan.state("tree")
    built = plan.run("build", "sh", "-c", SLOWLY, tree / "text", total.out / "sum", image=image)
    packed = plan.run("pack", "sh", "-c", SLOWLY, OUT / "text", tree / "text", after=[built])
    gate = plan.gate("whole", whole, packed.out / "text")
    checkout = plan.checkout(noxyard.CheckoutKind("ours", "Ours", ("top",)))
    value = eval(plan.facts.variable("SOAK_VALUE"))
    seen = plan.call("look", look, checkout / "src", {checkout.path / "top"}, value)
    recited = plan.call("recite", recite)
    plan.artifact("result", packed.out, blob, seen.out, recited.out, after=[gate])
    add_prying_steps(plan)

noxyard.register(job, "clean")

""" + "".join(map(inspect.getsource, (contents, pry, add_prying_steps)))


class Engine:
    def __init__(self, folder):
        self.folder = folder
        self.host = f"unix://{folder}/sock"

    def start(self):
        places = [
            f"--{name}={self.folder}/{name}" for name in ("data-root", "exec-root", "pidfile")
        ]
        off = [f"--{name}=false" for name in ("iptables", "ip6tables", "ip-forward", "ip-masq")]
        with (self.folder / "log").open("a") as log:
            argv = [
                "dockerd",
                "-H",
                self.host,
                "--bridge=none",
                "--shutdown-timeout=1",
                *places,
                *off,
            ]
            self.process = subprocess.Popen(argv, stdout=log, stderr=log, start_new_session=True)
        eventually(lambda: self.docker("version", check=False).returncode == 0)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def docker(self, *args, check=True, **options):
        return subprocess.run(
            ["docker", "-H", self.host, *args], capture_output=True, check=check, **options
        )


@pytest.fixture
def engine():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as folder:
        engine = Engine(Path(folder))
        engine.start()
        try:
            with subprocess.Popen(
                ["docker", "save", "debian:bookworm-slim"], stdout=subprocess.PIPE
            ) as saved:
                engine.docker("load", stdin=saved.stdout)
            yield engine
        finally:
            engine.stop()
            subprocess.run(["umount", f"{folder}/exec-root/netns/default"], capture_output=True)


@pytest.fixture
def disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


class Soak:
    def __init__(self, disk, engine, server, url, dice, elsewhere, cache):
        self.disk, self.engine, self.server, self.url, self.dice = disk, engine, server, url, dice
        self.yard = Yard(disk / "project", disk / "cache")
        self.yard.write("noxfile.py", NOXFILE)
        self.others = []
        self.sources, self.cache = Sources(elsewhere), cache
        self.far = Yard(elsewhere / "far away/project", elsewhere / "far away/cache")
        self.far.write("noxfile.py", NOXFILE)
        self.near = Neighbours(self.yard.folder, self.far.folder)

    def next_round(self, number):
        """A new word, so that the slow steps have to run, and small edits for the others."""
        for yard in (self.far, self.yard):
            self.word = yard.write("word", f"round {number}").read_bytes()
        self.env = {"DOCKER_HOST": self.engine.host, "SOAK_URL": f"{self.url}?round={number}"}
        self.env["ORT_SOAK"] = self.url  # Steps get it, so it tells this test's processes.
        self.edit(None)
        runner = self.dice.choice(["host", "docker"])
        self.options = ("--runner", runner, "--source", self.sources.tree)
        settings = ["runs.keep=2", "docker.network=none", "cache.max_gib=0.01"]
        if self.dice.random() < 0.3 or FAULTS[number % len(FAULTS)] == "second_machine":
            settings += [f"cache.remote={self.cache}", "cache.push=true"]
        self.options += tuple(f"--set={each}" for each in settings)

    def start(self):
        return self.yard.start("job", *self.options, env=self.env)

    def sigint(self, run):
        run.send_signal(signal.SIGINT)

    def sigterm(self, run):
        run.terminate()

    def sigkill(self, run):
        run.kill()

    def engine_restart(self, run):
        self.engine.stop()
        self.engine.start()

    def full_disk(self, run):
        with contextlib.suppress(OSError), (self.disk / "ballast").open("wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass
        run.wait()
        (self.disk / "ballast").unlink(missing_ok=True)

    def damaged_entry(self, run):
        patterns = ("steps/*/*/*", "steps/*/*.json", "hashes/*", "last/*", "artifacts/*/*")
        bases = (self.yard.workdir, self.yard.cache)
        # What a step is still writing is no cache entry yet: damage there looks like its work.
        run.send_signal(signal.SIGSTOP)
        remembered = "".join(
            file.read_text("latin-1") for base in bases for file in base.glob("steps/*/*.json")
        )
        files = [
            file
            for base in bases
            for pattern in patterns
            for file in sorted(base.glob(pattern))
            if file.is_file() and (pattern != patterns[0] or file.parent.name in remembered)
        ]
        for file in self.dice.sample(files, min(4, len(files))):
            file.write_bytes(self.dice.randbytes(self.dice.choice([0, 9, file.stat().st_size])))
        run.send_signal(signal.SIGCONT)

    def cut_download(self, run):
        self.server.script += [{"cut": self.dice.randrange(len(BODY))}] * 2

    def second_run(self, run):
        self.others.append(self.start())

    def second_machine(self, run):
        """It starts while the first is pushing, or soon after."""
        time.sleep(self.dice.choice([0, 1]))
        self.far.passes("job", *self.options, env=self.env)
        self.check_result(self.far)

    def edit(self, run):
        self.sources.edit(self.dice)
        for each in self.dice.sample(EDITS, 2):
            self.near.edit(each)
        self.env = {**self.env, **self.near.variables, "SOAK_VALUE": repr(self.sources.value)}

    def check_result(self, yard=None):
        result, tree = (yard or self.yard).artifact("result"), self.sources.tree
        built = hashlib.sha256(BODY + self.word).hexdigest() * 4 + "end\n"
        assert (result / "text").read_text() == built * 4 + "end\n"
        assert (result / "blob").read_bytes() == BODY
        seen = [contents(each) for each in (tree / "src", {tree / "top"}, self.sources.value)]
        assert (result / "seen").read_text() == repr(seen)
        assert (result / "word").read_bytes() == self.word
        self.near.check((yard or self.yard).artifact("near"))

    def check_nothing_is_left(self):
        assert self.engine.docker("ps", "-aq").stdout == b""
        left = [
            each for each in self.disk.rglob("*") if each.suffix in (".partial", ".tmp", ".lease")
        ]
        assert left + list(self.disk.rglob("live/*.lock")) == []
        for process in psutil.process_iter(["environ"]):
            environ = process.info["environ"] or {}
            assert not (MARK in environ and environ.get("ORT_SOAK") == self.url)


FAULTS = [
    "sigint",
    "sigterm",
    "sigkill",
    "engine_restart",
    "full_disk",
    "damaged_entry",
    "cut_download",
    "second_run",
    "second_machine",
    "edit",
]


def test_no_fault_outlasts_the_next_run(disk, engine, capsys, tmp_path_factory):
    runs, seed = int(os.environ.get("SOAK_RUNS", 20)), int(os.environ.get("SOAK_SEED", 1))
    dice, ended = random.Random(seed), Counter()
    with serving(BODY) as server, flaky_cache(random.Random(seed)) as cache:
        soak = Soak(disk, engine, server, server.url, dice, tmp_path_factory.mktemp("far"), cache)
        soak.next_round(-1)
        began = time.monotonic()
        soak.yard.passes("job", *soak.options, env=soak.env)
        usual = time.monotonic() - began
        for number in range(runs):
            fault = FAULTS[number % len(FAULTS)]
            soak.next_round(number)
            print(f"seed {seed}, run {number}: {fault}, {soak.options[1]}")
            with soak.start() as run:
                time.sleep(0 if fault == "cut_download" else dice.uniform(0.1, 1) * usual)
                getattr(soak, fault)(run)
                said = "".join(run.communicate())
            for other in soak.others:
                said += "".join(other.communicate())
                assert (run.returncode, other.returncode) == (0, 0), said
            soak.others.clear()
            assert "raised exception" not in said, said
            assert "noxyard itself failed" not in said, said
            if run.returncode == 0 and fault not in ("damaged_entry", "edit"):
                soak.check_result()
            ended[fault, "passed" if run.returncode == 0 else "stopped"] += 1

            server.script.clear()
            began = time.monotonic()
            soak.yard.passes("job", *soak.options, env=soak.env)
            if soak.yard.statuses("job")["sum"] == "ran":
                usual = time.monotonic() - began
            soak.check_result()
            soak.check_nothing_is_left()
            if number % 10 == 9:  # Or the downloads would fill the disk for good.
                soak.yard.passes(
                    "clean",
                    "--set",
                    "clean.remove=caches",
                    "--set",
                    "clean.max_gib=0.01",
                    env=soak.env,
                )
    with capsys.disabled():
        print(
            "\n"
            + ", ".join(f"{fault} {how}: {count}" for (fault, how), count in sorted(ended.items()))
        )
