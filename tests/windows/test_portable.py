"""What differs on Windows. These run on every system, and test_wine.py runs them under Wine."""

import os
import sys
import threading
import time

import pytest

from noxyard.core.cancel import CancelToken
from noxyard.core.files import Lock, write_atomically
from noxyard.core.runners import host
from noxyard.core.runners.protocol import ProcessSpec
from noxyard.core.store.hashing import Hasher
from noxyard.errors import Cancelled
from tests.support.yard import Yard

# The parent starts a child that takes a lock, and so shows whether it lives.
FAMILY = """
import pathlib, subprocess, sys, time

folder, role = pathlib.Path(sys.argv[1]), sys.argv[2]
if role == "child":
    import filelock

    lock = filelock.FileLock(folder / "child.lock")
    lock.acquire()
    (folder / "ready").touch()
else:
    subprocess.Popen([sys.executable, __file__, folder, "child"], start_new_session=True)
    while not (folder / "ready").exists():
        time.sleep(0.02)
if role != "leaves":
    time.sleep(240)
"""

NOXFILE = """
import sys
from pathlib import Path

import noxyard
from noxyard import OUT, pipeline

HERE = Path(__file__).parent
SAY = "import sys; sys.stdout.buffer.write(sys.argv[1].encode() + b' caf\\\\xe9\\\\r\\\\n')"


@pipeline()
def family(plan):
    role = "leaves" if (HERE / "ready").exists() else "stays"
    plan.run("family", sys.executable, HERE / "family.py", str(HERE), role)


@pipeline()
def words(plan):
    text = '"\\u65e5\\u672c" & 100%\\\\'
    said = plan.run("say:it", sys.executable, "-c", SAY, text, stdout="said.txt")
    plan.artifact("words", said.out)


noxyard.register(family, words)
"""


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


def is_free(path):
    lock = Lock(path)
    free = lock.take()
    lock.release()
    return free


@pytest.fixture
def yard(tmp_path):
    yard = Yard(tmp_path / "my pr\u00f6ject \u65e5\u672c", tmp_path / "my cache")
    yard.write("noxfile.py", NOXFILE)
    yard.write("family.py", FAMILY)
    return yard


def run_family(yard, role, stop):
    argv = (sys.executable, str(yard.folder / "family.py"), str(yard.folder), role)
    return host.HostRunner().run(ProcessSpec(argv, str(yard.folder)), stop, lambda _: None)


def test_an_orphan_does_not_outlive_its_step(yard):
    assert run_family(yard, "leaves", CancelToken(threading.Event())).code == 0
    assert is_free(yard.folder / "child.lock")


def test_a_stopped_step_takes_its_descendants_along(yard):
    cancelled, held = threading.Event(), []

    def cancel():
        wait_for((yard.folder / "ready").exists)
        held.append(not is_free(yard.folder / "child.lock"))
        cancelled.set()

    threading.Thread(target=cancel, daemon=True).start()
    with pytest.raises(Cancelled):
        run_family(yard, "stays", CancelToken(cancelled))
    assert held == [True]
    assert is_free(yard.folder / "child.lock")


def test_a_killed_run_leaves_no_process_and_no_lock_for_the_next(yard):
    with yard.start("family") as nox:
        wait_for(lambda: (yard.folder / "ready").exists() or nox.poll() is not None)
        assert not is_free(yard.folder / "child.lock")
        nox.kill()
    yard.passes("family")
    assert is_free(yard.folder / "child.lock")


def test_any_text_passes_through_a_narrow_console(yard):
    narrow = {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0"}
    result = yard.passes("words", env=narrow)
    assert "Traceback" not in result.output
    said = (yard.artifact("words") / "said.txt").read_bytes()
    assert said == '"\u65e5\u672c" & 100%\\'.encode() + b" caf\xe9\r\n"
    assert "Traceback" not in yard.passes("words", "--dry-run", env=narrow).output
    yard.passes("words", "--force", env=narrow)


def test_a_write_that_keeps_size_and_time_is_noticed(tmp_path):
    hasher = Hasher(tmp_path / "hashes", read_only=False, check=lambda: None)
    file = tmp_path / "input"
    file.write_text("one")
    os.utime(file, ns=(1, 10**18 + 1234500))
    time.sleep(0.1)
    before = hasher.snapshot(file, lambda: [""])
    file.write_text("two")
    os.utime(file, ns=(1, 10**18 + 1234500))
    assert hasher.snapshot(file, lambda: [""]).digest != before.digest


def test_a_record_is_replaced_while_someone_reads_it(tmp_path):
    write_atomically(tmp_path / "run.json", "old")
    reader = (tmp_path / "run.json").open()
    threading.Timer(0.2, reader.close).start()
    write_atomically(tmp_path / "run.json", "new")
    assert (tmp_path / "run.json").read_text() == "new"
