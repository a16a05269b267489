"""Runs ONNX Runtime's benchmark.py on weights that are already on disk.

    measure.py --versions FILE [--load FILE] --weights NAME FOLDER [...] -- TOOL ARGUMENTS...

Started by the launcher, which puts the tools on `sys.path`, in a scratch folder. It has to run on
the Python 3.7 of old ROCm images.
"""

from __future__ import annotations

import argparse
import importlib
import json
import platform
import re
import runpy
import shutil
import sys
import timeit
from pathlib import Path

from watch import Watch


def register_model(name: str, weights: Path) -> None:
    """Add a model to the benchmark's table, and link its weights where the benchmark looks.

    The benchmark takes only names from that table, and prefers a folder of that name to the hub.
    """
    from huggingface_models import MODELS

    try:
        Path(name).symlink_to(weights, target_is_directory=True)
    except OSError:  # Windows keeps links for administrators.
        shutil.copytree(weights, name)
    config = json.loads((weights / "config.json").read_bytes())
    kind = "gpt2" if config.get("model_type") == "gpt2" else "bert"
    opset = max(entry[1] for entry in MODELS.values())
    MODELS.setdefault(name, (["input_ids"], opset, False, kind))


def drop_fusion_statistics() -> None:
    """Turn off the statistics file, since the benchmark crashes on a non-ASCII path in it."""
    import benchmark_helper

    benchmark_helper.output_fusion_statistics = lambda *_: None


def describe() -> dict[str, object]:
    import onnxruntime

    versions = {"python": platform.python_version()}
    for name in ("onnxruntime", "torch", "transformers"):
        versions[name] = importlib.import_module(name).__version__
    rocm = Path("/opt/rocm/.info/version")
    if rocm.is_file():
        versions["rocm"] = rocm.read_text().strip()
    commit = re.search(r"git-commit-id=(\w+)", getattr(onnxruntime, "get_build_info", str)())
    return {"versions": versions, "commit": commit.group(1) if commit else None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--versions", type=Path, required=True)
    parser.add_argument("--load", type=Path, help="a JSON file for what other work took")
    parser.add_argument("--weights", nargs=2, action="append", required=True)
    parser.add_argument("arguments", nargs="+")
    args = parser.parse_args()
    for name, folder in args.weights:
        register_model(name, Path(folder))
    args.versions.write_text(json.dumps(describe()))
    drop_fusion_statistics()
    watch = Watch(gpu=bool(args.load) and "--use_gpu" in args.arguments)
    timeit.repeat = watch.timing()(timeit.repeat)  # The tool times each case with this.
    sys.argv[1:] = args.arguments
    runpy.run_module("benchmark", run_name="__main__", alter_sys=True)
    if args.load:
        watch.save(args.load)


if __name__ == "__main__":
    main()
