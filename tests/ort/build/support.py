"""A stand-in checkout that really builds, and plans made without running nox."""

import shutil
import subprocess
import zipfile
from pathlib import Path

from noxyard.core.facts import Facts
from noxyard.core.files import GIB
from noxyard.core.gpus import InstalledToolkit
from noxyard.core.plan import FoundCheckout
from noxyard.core.references import Joined, Ref, Unkeyed
from tests.ort.planning import inputs_in

CPU_ARTIFACT = "drop-ort-linux-cpu"


def standin(folder):
    # New times, as after a clone.
    return shutil.copytree(Path(__file__).parent / "standin", folder, copy_function=shutil.copy)


def set_answer(source, answer):
    file = source / "onnxruntime" / "answer.c"
    file.write_text(f"#include <answer.h>\n\nint answer(void) {{ return {answer}; }}\n")
    return file


def built_wheel(yard, artifact=CPU_ARTIFACT):
    [wheel] = yard.artifact(artifact).glob("*.whl")
    return wheel


def answer_of(wheel, scratch):
    """What the code in the stand-in's wheel computes."""
    with zipfile.ZipFile(wheel) as archive:
        program = Path(archive.extract("onnxruntime/onnxruntime_pybind11_state.so", scratch))
    program.chmod(0o755)
    return subprocess.run([program]).returncode


def make_plan(pipeline, source, *assignments, runner="docker", **facts):
    known = Facts()
    known.cuda_toolkits = [
        InstalledToolkit(Path(f"/usr/local/cuda-{v}"), v) for v in ("11.8", "12.8")
    ]
    vars(known).update(
        {"system": "linux", "uid": 1000, "cpus": 8, "memory": 64 * GIB, "docker": None, "gpus": ()},
        **facts,
    )
    inputs = inputs_in(Path("/project").absolute(), assignments, known, FoundCheckout(source))
    return pipeline.plan(next(iter(pipeline.forms)), runner, None, inputs)


def text_of(argument):
    if isinstance(argument, Unkeyed):
        return text_of(argument.value)
    if isinstance(argument, Joined):
        return "".join(map(text_of, argument.parts))
    if isinstance(argument, Ref):
        return "/".join((f"<{argument.root.name}>", *argument.parts))
    return str(argument)


def arguments_of(plan):
    """What follows `python build.py`."""
    return [text_of(each) for each in plan["build:compile"].action.argv[2:]]
