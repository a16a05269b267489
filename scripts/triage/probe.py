"""Runs models on one wheel for study.py, until a crash or a hang ends it.

Each line of input is a JSON list: a request's name, and then options as run.py takes them. Each
line of output is JSON: a stage of watch.py, or an object, which is the answer.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import onnxruntime
import run
import sessions
import values
import watch


def judge(args: argparse.Namespace) -> dict[str, Any]:
    """Run the model and judge its outputs, as `run_model` does."""
    return dict(run.attempt(args))


def outputs(args: argparse.Namespace) -> dict[str, Any]:
    """Run the model once, and save those outputs that NumPy holds as they are."""
    session = sessions.load(args.model, args.provider, args)
    found = sessions.run(session, values.load(args.data[0]))
    values.save(args.out / "data.npz", found)
    return {"types": {each.name: each.type for each in session.get_outputs()}}


def infer(args: argparse.Namespace) -> dict[str, Any]:
    """Save the model with the types of its values. ONNX's inference may crash on a bad model."""
    import onnx

    with watch.stage("ONNX", "inferring shapes"):
        onnx.shape_inference.infer_shapes_path(str(args.model), str(args.out / "inferred.onnx"))
    return {}


def optimizers(args: argparse.Namespace) -> dict[str, Any]:
    """Name the wheel's graph transformers, and every text in it that could be a rule's name.

    The log names each transformer that runs, but nothing lists the rules inside a rule-based one.
    The runtime ignores a name that it does not know, so a wrong guess does no harm.
    """
    log, made = args.out / "verbose.log", sessions.options(args)
    made.log_severity_level = 1
    with log.open("wb") as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            sessions.load(args.model, args.provider, args, made)
        finally:
            os.dup2(stderr, 2)
    text = log.read_bytes().replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows.
    transformers = dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified", text))
    library = Path(onnxruntime.capi.onnxruntime_pybind11_state.__file__).read_bytes()
    texts = {each.decode() for each in re.findall(rb"\0([A-Z]\w{4,60})(?=\0)", library)}
    return {"transformers": [*transformers], "rules": sorted(texts - transformers.keys())}


def attributes(args: argparse.Namespace) -> dict[str, Any]:
    """Write the attributes of `SessionOptions` that the user set as assignments in Python."""
    made, keys = sessions.options(args), [each.partition("=")[0] for each in args.session_option]
    given = {key: getattr(made, key) for key in keys if "." not in key}
    texts = {k: ascii(v) if isinstance(v, (int, str)) else f"ort.{v}" for k, v in given.items()}
    return {"attributes": [f"{key} = {text}" for key, text in texts.items()]}


def main() -> None:
    # The runtime prints to standard output, so the answers get a copy of it to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    watch.keep_journal(answers)
    onnxruntime.set_default_logger_severity(3)
    requests = {each.__name__: each for each in (judge, outputs, infer, optimizers, attributes)}
    parser = run.options()
    for line in sys.stdin:
        name, *words = json.loads(line)
        answer = {"version": onnxruntime.__version__, "error": "", "symptom": ""}
        try:
            answer |= requests[name](parser.parse_args(words))
        except Exception as error:  # A piece of a model can be invalid in any way.
            answer |= {"error": str(error) or repr(error), "symptom": getattr(error, "symptom", "")}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
