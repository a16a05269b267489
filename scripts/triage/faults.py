"""Holds the wheels of a study, and tests whether a piece of the model still shows the fault."""

from __future__ import annotations

import argparse
import itertools
import math
import re
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import evaluator
import graphs
import onnx
import pairs
import values
import verdicts
from google.protobuf.message import DecodeError
from graphs import Piece
from onnx import external_data_helper
from search import Seen
from values import Arrays
from workers import CPU, Worker

FAILURES = ("load", "error", "crash", "hang")
UNOPTIMISED = "--optimization=disable"
LARGEST_INSIDE = 2**16
"""Larger weights go into a file that all pieces share, so that saving a piece is quick."""


def say(text: str) -> None:
    """Give the progress line a new text."""
    print(f"progress: {text}", flush=True)


class Bench:
    """The user's model, a scratch folder, and a worker for each wheel."""

    def __init__(self, args: argparse.Namespace, session: list[str], scratch: Path) -> None:
        self.args, self.scratch, self.workers = args, scratch, list[Worker]()
        self.session = [f"--provider={args.provider}", *session]
        self.tested = self.worker("the wheel under test", args.tested)
        self.base = self.worker("the base wheel", args.base) if args.base else None
        self.model = onnx.ModelProto()

    def worker(self, title: str, folder: Path, *launch: object) -> Worker:
        args = self.args
        launcher = [args.launcher, *map(str, launch), *args.launch, "--script"]
        side = pairs.Side(title, folder, launcher, args.timeout_s)
        limits = [f"--{n}={v}" for n in ("rtol", "atol") if (v := getattr(args, n)) is not None]
        own = self.scratch / f"worker{len(self.workers)}"
        self.workers.append(Worker(side, own, [*self.session, *limits]))
        return self.workers[-1]

    def load(self) -> None:
        """Read the user's model, and put its large weights in the scratch folder."""
        self.tested.start()  # It gets ready meanwhile.
        file = self.args.model
        try:
            model = onnx.load(str(file), "protobuf", load_external_data=False)
        except DecodeError:
            model = onnx.ModelProto()
        if not model.graph.output:
            raise values.InputError(
                f"{file.name} is no ONNX model, or is cut short. Check the file."
            )
        with (self.scratch / "shared-weights").open("wb") as shared:
            for tensor in graphs.all_constants(model.graph):
                if external_data_helper.uses_external_data(tensor):
                    self._copy_weights(file, external_data_helper.ExternalDataInfo(tensor).location)
                elif (size := len(data := tensor.raw_data)) > LARGEST_INSIDE:
                    shared.write(bytes(-shared.tell() % 4096))
                    name = Path(shared.name).name
                    external_data_helper.set_external_data(tensor, name, shared.tell(), size)
                    shared.write(data)
                    tensor.ClearField("raw_data")
        self.model = model

    def _copy_weights(self, model: Path, location: str) -> None:
        """Copy a weight file to the scratch folder, since the runtime will not follow a link."""
        source, copy = model.parent / location, self.scratch / location
        if not copy.resolve().is_relative_to(self.scratch.resolve()) or not source.is_file():
            raise values.InputError(
                f"{model.name} keeps weights in {location}, which is not in its folder. "
                "Put that file there."
            )
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)

    def save(self, piece: Piece) -> Path:
        (file := self.scratch / "piece.onnx").write_bytes(piece.model.SerializeToString())
        return file

    def graph(self, whole: Piece) -> graphs.Graph:
        inferred = whole.model
        if not self.tested.ask("infer", self.save(whole))["error"]:
            inferred = onnx.load(
                str(self.tested.folder / "inferred.onnx"), load_external_data=False
            )
        return graphs.Graph(whole, inferred.graph, self._real_values)

    def _real_values(self, piece: Piece) -> Arrays | None:
        options = (UNOPTIMISED, f"--provider={CPU}")
        answer = self.tested.with_data("outputs", self.save(piece), piece.inputs, *options)
        if answer["error"]:
            return None
        found, kinds = values.load(self.tested.folder / "data.npz"), answer["types"]
        plain = {name for name in kinds if kinds[name][7:-1].lower() not in values.NARROW}
        return {name: array for name, array in found.items() if name in plain}

    def timed(self, model: Path, data: Path, *options: str) -> tuple[Any, Any, list[object]]:
        """Return the two sides and the arguments with which `compare` would time a model."""
        assert self.base
        arguments = [model, data, *self.session, "--threads", self.args.threads, *options]
        return self.base.side, self.tested.side, arguments

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()


def wrong_rows(answer: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the outputs that clearly differ in an answer of `judge`."""
    return [row for row in answer.get("compared", ()) if row["problem"] and not row.get("drowned")]


def pattern_of(error: str) -> str:
    """Return a regular expression that tells this error from others, in any piece of the model.

    That is the runtime's last phrase of plain words: what comes before is common to many errors,
    and names, paths and numbers change as the model is cut.
    """
    own = error.partition("[ONNXRuntimeError]")[2].partition("\n")[0]
    phrases = re.findall(r"(?<![\w/'\"(.])[A-Za-z]+(?: [A-Za-z]+\b(?![./])){3,}", own)
    return str(phrases[-1]) if phrases else ""


class Fault:
    """Tests pieces of the model for the fault that the earlier stages described in `found`."""

    def __init__(self, bench: Bench, found: dict[str, Any]) -> None:
        self.bench, self.found, self.symptom = bench, found, found["symptom"]
        bench.tested.timeout_s = found["patience_s"]

    def expected(self, piece: Piece) -> Arrays | None:
        """Return the correct outputs of a piece, or None if no reference can run it."""
        bench, reference = self.bench, self.found["reference"]
        file = bench.save(piece)
        if reference == "base":
            assert bench.base
            return bench.base.outputs(file, piece.inputs)
        if reference == "expected":
            given = values.load(bench.args.earlier / "expected.npz")
            outputs = piece.model.graph.output
            return {key: array for key, array in given.items() if values.belongs_to(key, outputs)}
        on_cpu = self.found["optimised_only"] or bench.args.provider != CPU
        if reference != "evaluator" and on_cpu:
            return bench.tested.outputs(file, piece.inputs, UNOPTIMISED, f"--provider={CPU}")
        return evaluator.outputs(file, piece.inputs)

    def look(self, piece: Piece, *options: str) -> Seen:
        """Run a piece, with any further session options, and return whether it shows the fault."""
        if self.found["cost"]:
            return self._costs(piece, options)
        expected: Arrays | None = {}
        if self.found["reference"] in ("base", "evaluator", "expected"):
            if not (expected := self.expected(piece)):
                return "other"
        elif self.symptom in FAILURES:
            options = ("--no-cpu-reference", *options)
        assert expected is not None
        kinds = {node.op_type for node in graphs.all_nodes(piece.model.graph)}
        rounding = [f"--quantizer={each}" for each in self.bench.args.quantizer if each in kinds]
        file, data = self.bench.save(piece), {**expected, **piece.inputs}
        answer = self.bench.tested.with_data("judge", file, data, *rounding, *options)
        if answer["error"]:
            alike = answer["symptom"] == self.symptom
            return (
                "same" if alike and re.search(self.found["pattern"], answer["error"]) else "other"
            )
        if self.symptom == "wrong" and wrong_rows(answer):
            return "same"
        return "other" if any(row["problem"] for row in answer["compared"]) else "sound"

    def without(self, piece: Piece, optimizers: Sequence[str]) -> Seen:
        return self.look(piece, "--disable-optimizer", *optimizers)

    def shown_by(self, piece: Piece | None) -> bool:
        """Return whether a piece has this very fault: the symptom, and the same cure."""
        if piece is None or self.look(piece) != "same":
            return False
        if optimizers := self.found["optimizers"]:
            groups = [optimizers] if self.found["together"] else [[e] for e in optimizers]
            return any(self.without(piece, group) == "sound" for group in groups)
        return not self.found["optimised_only"] or self.look(piece, UNOPTIMISED) == "sound"

    def _costs(self, piece: Piece, options: Sequence[str]) -> Seen:
        """Time a piece on both wheels with `options`, and take the majority of three rounds."""
        name, ratio, excess = (self.found[key] for key in ("cost", "ratio", "excess"))
        factor, floor = verdicts.COSTS.get(name, (1 + self.bench.args.min_change, 0))
        # A tiny piece can differ between two wheels for reasons that cost the model nothing.
        factor, floor = max(factor, math.sqrt(ratio)), max(floor, excess / 20)
        values.save(data := self.bench.scratch / "timed.npz", piece.inputs)
        source = pairs.rounds(*self.bench.timed(self.bench.save(piece), data, *options), 0)
        votes: list[bool] = []
        try:
            for latest, old, new in itertools.islice(source, 3):
                times = latest if name == "median_ms" else new[name] / old[name]
                votes.append(times >= factor and new[name] - old[name] >= floor)
                if votes == [votes[0]] * 2:
                    break
        except (pairs.CaseError, OSError):
            return "other"
        return "same" if statistics.mode(votes) else "sound"
