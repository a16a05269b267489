"""Times MIGraphX on its own, with `migraphx-driver perf`, on the benchmark's exported models.

Writes a JSON file: whether there is a driver, its version, and one row for each case. It has to
run on the Python 3.7 of old ROCm images.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from watch import Watch

NUMBER = r"([0-9.]+(?:e[-+]?[0-9]+)?)"


def find_driver() -> str | None:
    return shutil.which("migraphx-driver") or shutil.which("/opt/rocm/bin/migraphx-driver")


def version_of(driver: str) -> str:
    said = subprocess.run([driver, "--version"], capture_output=True, text=True, check=False)
    match = re.search(r"Version: *(\S+)", said.stdout)
    return match.group(1) if match else ""


def exported(folder: Path, model: str) -> Path:
    """Return the model's plain export, without the fused operators that only ONNX Runtime knows."""
    name = re.sub(r"[^a-zA-Z0-9_]", "_", model) + "_1"
    for file in (folder / f"{name}.onnx", folder / name / f"{name}.onnx"):
        if file.is_file():
            return file
    sys.exit(f"The benchmark did not export {model}.")


def measurements(report: str, batch_size: int) -> dict[str, str]:
    """Return the driver's summary in the benchmark's columns. Old drivers have no percentiles."""
    total = re.search(rf"^Total time: {NUMBER}ms", report, re.MULTILINE)
    if not total or not float(total.group(1)):
        sys.exit("migraphx-driver printed no total time.")
    latency = float(total.group(1))
    row = {"average_latency_ms": f"{latency:.2f}", "QPS": f"{batch_size * 1000 / latency:.2f}"}
    found = re.search(rf"^Percentiles .*: \({NUMBER}ms, {NUMBER}ms, {NUMBER}ms\)", report, re.M)
    for group, percent in enumerate((90, 95, 99), 1):
        row[f"latency_{percent}_percentile"] = f"{float(found.group(group)):.2f}" if found else ""
    return row


def time_case(
    driver: str, args: argparse.Namespace, model: str, batch_size: int, length: int
) -> dict[str, object]:
    argv = [driver, "perf", str(exported(args.onnx_dir, model)), "--onnx", "--gpu"]
    argv += ["--input-dim", "@input_ids", str(batch_size), str(length)]
    argv += ["--fill1", "input_ids"]  # Random token ids would lie outside the vocabulary.
    argv += [
        "--iterations",
        str(args.test_times),
        *(["--fp16"] if args.precision == "fp16" else []),
    ]
    print(" ".join(argv), flush=True)
    done = subprocess.run(argv, stdout=subprocess.PIPE, text=True, errors="replace", check=False)
    print("\n".join(done.stdout.splitlines()[-12:]), flush=True)  # Above that is the whole graph.
    if done.returncode:
        sys.exit(f"migraphx-driver ended with status {done.returncode}.")
    return {
        "engine": "migraphx",
        "providers": "NA",
        "device": "cuda",  # The benchmark's word for any GPU.
        "precision": args.precision,
        "model_name": model,
        "inputs": 1,
        "batch_size": batch_size,
        "sequence_length": length,
        "datetime": str(datetime.now()),
        "test_times": args.test_times,
        **measurements(done.stdout, batch_size),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--onnx_dir", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--load", type=Path, help="a JSON file for what other work took")
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--batch_sizes", nargs="+", type=int, required=True)
    parser.add_argument("--sequence_lengths", nargs="+", type=int, required=True)
    parser.add_argument("--test_times", type=int, required=True)
    parser.add_argument("--precision", required=True)
    args = parser.parse_args()

    driver, version, rows = find_driver(), "", []
    if driver:
        version, watch = version_of(driver), Watch(gpu=bool(args.load))
        with watch.timing():
            for case in itertools.product(args.models, args.batch_sizes, args.sequence_lengths):
                rows.append({"version": version, **time_case(driver, args, *case)})
        if args.load:
            watch.save(args.load)
    args.output.write_text(json.dumps({"driver": bool(driver), "version": version, "rows": rows}))


if __name__ == "__main__":
    main()
