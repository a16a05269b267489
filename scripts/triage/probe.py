"""Runs models on one wheel for study.py, until a crash or a hang ends it.

Each line of input is a JSON list: a request's name, and then options as run.py takes them. Each
line of output is JSON: a stage of watch.py, or an object, which is the answer.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
from typing import Any

import names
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
    load = functools.partial(sessions.load, args.model, args.provider, args)
    transformers = names.transformers(load, sessions.options(args))
    return {"transformers": transformers, "rules": sorted(names.possible_rules() - {*transformers})}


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
