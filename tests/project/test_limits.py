"""The largest input that each parser takes, and more than that, with memory and CPU time capped."""

import json
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from noxyard.core.files import GIB, MIB
from noxyard.core.network.zips import MAX_MEMBERS
from noxyard.ort.bench.detail import SIZE_LIMIT
from tests.bench import histories
from tests.genai import standin as genai
from tests.release.wheels import make_wheel

pytestmark = [pytest.mark.slow, pytest.mark.needs("posix")]

ONE_LEG = ("--set", "package.legs=['linux_cpu_cp311']", "--set", "release.dist=dist")


def cap():
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (512 * MIB, 512 * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def refusal(yard, *call):
    said = yard.fails(*call, preexec_fn=cap).output
    assert "MemoryError" not in said
    return " ".join(said.split())


def endless(path):
    """A sparse file, far larger than the cap."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(2 * GIB)


def test_settings(yard):
    words = ", ".join(["'numpy'"] * (MIB // 9 - 10))
    file = yard.write("noxyard.toml", f"packages.overrides = [{words}]\n")
    yard.passes("package_matrix", preexec_fn=cap)
    file.write_text("a = " + "[" * (MIB - 4))
    assert "noxyard.toml" in refusal(yard, "package_matrix")
    endless(file)
    assert "larger than the limit of 1.0 MiB" in refusal(yard, "package_matrix")


def test_a_history(yard):
    folder = histories.write(yard.folder / "results", [{histories.case(): 1.0}] * 2)
    file, row = min(folder.iterdir()), histories.line(histories.case(), 1.0) + "\n"
    file.write_text(f"{histories.HEADER}\n{row * (SIZE_LIMIT // len(row) - 3)}", newline="")
    call = ("bench_report", "--set", "bench.results=results")
    yard.passes(*call, preexec_fn=cap)
    file.write_text(f"{histories.HEADER}\n" + "," * (SIZE_LIMIT - 1000))
    assert file.name in refusal(yard, *call)
    endless(file)
    assert "larger than the limit of 8.0 MiB" in refusal(yard, *call)


def test_a_tools_output_with_no_line_end(yard):
    yard.write(
        "noxfile.py",
        """
        import noxyard

        @noxyard.pipeline()
        def job(plan):
            hint = noxyard.Hint("^last words", "Read them.")
            script = "head -c 600M /dev/zero | tr -c x x; printf '\\\\nlast words'; false"
            plan.run("talk", "sh", "-c", script, hints=[hint])

        noxyard.register(job)
        """,
    )
    argv = [sys.executable, "-m", "nox", "-s", "job", "--", "--cache-dir", yard.cache]
    subprocess.run(argv, cwd=yard.folder, stdout=subprocess.DEVNULL, preexec_fn=cap)
    step = yard.steps("job")["talk"]
    Path(step["log"]).unlink()
    assert "Read them." in json.dumps(step)


def claim_size(path, size):
    """Rewrite what the zip's directory says that its last member unpacks to."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, size)
    path.write_bytes(data)


def test_archives(yard):
    files = {
        name: genai.archive(yard.folder / f"{name}.zip", members)
        for name, members in genai.ARCHIVES.items()
    }
    call = ("directml_deps", *(f"--set=directml.{name}.url={name}.zip" for name in files))
    with zipfile.ZipFile(files["dml"], "a") as archive:
        for number in range(MAX_MEMBERS - len(archive.namelist())):
            archive.writestr(zipfile.ZipInfo(f"more/{number}"), b"")
    yard.passes(*call, preexec_fn=cap)
    with zipfile.ZipFile(files["dml"], "a") as archive:
        archive.writestr("one more", b"")
    assert "the limit is 200,000" in refusal(yard, *call)
    claim_size(genai.archive(files["dml"], genai.ARCHIVES["dml"]), 4 * GIB - 2)
    assert "the limit is 4.0 GiB" in refusal(yard, *call)


def test_a_wheel_with_a_member_larger_than_the_memory(yard):
    wheel = make_wheel(yard.folder / "dist")
    with (
        zipfile.ZipFile(wheel, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("onnxruntime/zeros", "w") as member,
    ):
        member.writelines(bytes(MIB) for _ in range(600))
    assert "RECORD does not list onnxruntime/zeros" in refusal(yard, "release_check", *ONE_LEG)
    claim_size(wheel, 10)
    assert "is damaged" in refusal(yard, "release_check", *ONE_LEG)
