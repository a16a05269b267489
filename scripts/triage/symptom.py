"""The first stage of `triage`, which finds what is wrong, by which reference, on which inputs."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import evaluator
import graphs
import pairs
import seeds
import values
from faults import UNOPTIMISED, Bench, Fault, pattern_of, say, wrong_rows
from graphs import Piece
from values import Arrays
from workers import CPU

_COSTS = {
    "peak_mib": ("memory", "More memory: its peak", "MiB"),
    "median_ms": ("slow", "Slower: a run", "ms"),
    "load_ms": ("slow", "Slower: loading", "ms"),
    "mean_ms": ("slow", "Slower: the mean of its runs", "ms"),
}


class Examination:
    """Compares the model with one reference after another, until one shows a fault."""

    def __init__(self, bench: Bench, case: list[str]) -> None:
        self.bench, self.args, self.case = bench, bench.args, case
        self.signature = graphs.Signature(bench.model.graph)
        self.sets: dict[str, Arrays] = {}
        """Each set's inputs, by its name."""
        self.expected: dict[str, Arrays] = {}
        self.found: dict[str, Any] = {
            **dict.fromkeys(("headline", "reference", "error", "pattern", "cost", "doubt"), ""),
            "symptom": "none",
            "optimised_only": False,
            "together": False,
            "optimizers": [],
            "outputs": [],
            "notes": [],
            "agreeing": [],
            "patience_s": self.args.timeout_s,
            "total_nodes": Piece(bench.model, {}).size,
        }

    def run(self) -> dict[str, Any]:
        bench, args, found = self.bench, self.args, self.found
        say("running the model")
        record = ("--providers", args.out / "providers.json")
        recording = bench.worker("the wheel under test", args.tested, *record)
        first = recording.ask("judge", *self.case, "--no-cpu-reference")
        if first["error"]:
            self._failure(first)
            return found
        found["notes"] += first["notes"]
        saved = values.by_set(values.load(recording.folder / "data.npz"))
        recording.stop()
        self.sets = dict(zip(first["sets"], map(self._inputs_in, saved.values()), strict=True))
        values.save_sets(inputs := bench.scratch / "inputs.npz", self.sets)
        self._read_expected()
        unexpected = wrong_rows(first)
        confirmed = bool(first["compared"]) and not any(r["problem"] for r in first["compared"])
        found["agreeing"] += first["references"] if confirmed else []
        self._note_drowned(first, " and ".join(first["references"]))
        _ = (
            self._against_unoptimised(inputs, confirmed)
            or self._against_base(inputs, confirmed, bool(unexpected))
            or (not unexpected and self._costs(inputs))
            or (not confirmed and not args.outputs_only and self._against_evaluator())
            or self._wrong(first, "expected", f"from {' and '.join(first['references'])}")
        )
        found.update(unexpected=bool(unexpected), confirmed=confirmed)
        if found["symptom"] == "none" and first["never_finite"]:
            found["doubt"] = (
                f"{', '.join(first['never_finite'][:5])} held only NaN or infinity on every set of "
                "inputs, so nothing was checked. Give inputs that suit the model, with "
                "run_model.ranges, values or data."
            )
        if found["symptom"] == "none" and not found["agreeing"] and not found["doubt"]:
            found["doubt"] = "No reference could judge it. Give run_model.data or triage.base."
        return found

    def _inputs_in(self, arrays: Arrays) -> Arrays:
        takes = values.inputs_of(self.signature)
        return {key: array for key, array in arrays.items() if values.belongs_to(key, takes)}

    def _given(self) -> dict[str, Arrays]:
        found = (values.read_sets(path, self.signature) for path in self.args.data or ())
        return {name: arrays for sets in found for name, arrays in sets.items()}

    def _read_expected(self) -> None:
        for name, arrays in self._given().items():
            self.expected[name] = {k: v for k, v in arrays.items() if k not in self.sets[name]}
        for name, inputs in self.sets.items() if self.args.reference else ():
            options = (UNOPTIMISED, f"--provider={CPU}")
            made = self.bench.tested.outputs(self.args.reference, inputs, *options)
            self.expected[name] = made or {}

    def _conclude(self, symptom: str, headline: str, inputs: Arrays) -> bool:
        self.found.update(symptom=symptom, headline=headline)
        values.save(self.args.out / "inputs.npz", inputs)
        return True

    def _failure(self, answer: dict[str, Any]) -> None:
        args, found, symptom = self.args, self.found, answer["symptom"]
        error = answer["error"].replace(str(args.model), args.model.name)
        if not symptom:
            raise values.InputError(error)
        found.update(symptom=symptom, error=error, pattern=pattern_of(error))
        if symptom == "hang":  # Each try that hangs takes all of its time.
            megabytes = sum(e.stat().st_size for e in self.bench.scratch.rglob("*")) / 1e6
            found["patience_s"] = min(args.timeout_s, max(3, args.timeout_s / 30) + megabytes // 10)
        given = [self._inputs_in(each) for each in self._given().values()]
        sets = given or list(next(seeds.choices(self.signature, args)).values())
        fault = Fault(self.bench, found)
        pieces = [Piece(self.bench.model, inputs) for inputs in sets]
        showing = (each for each in pieces if symptom == "load" or fault.look(each) == "same")
        piece = next(showing, pieces[0])
        say("running the model without optimizers")
        found["optimised_only"] = fault.look(piece, UNOPTIMISED) == "sound"
        doubtful = symptom == "error" and not given and not found["optimised_only"]
        if doubtful and not self._is_run_elsewhere(piece):
            doubt = f"No reference runs the model on its seeded inputs either. {error}"
            found.update(symptom="none", error="", unfit_inputs=True, doubt=doubt)
            return
        how = "only with optimizers on" if found["optimised_only"] else "with optimizers off too"
        if "--optimization=disable" in self.bench.session:
            how = "with optimizers off"
        what = {
            "load": "Failure to load: the model is refused",
            "error": "Error: a run fails",
            "crash": "Crash: the process dies",
            "hang": "Hang: the runtime does not return",
        }
        self._conclude(symptom, f"{what[symptom]}, {how}.", piece.inputs)

    def _is_run_elsewhere(self, piece: Piece) -> bool:
        """Return whether any reference runs the model, which shows that its inputs are valid."""
        bench, file = self.bench, self.bench.save(piece)
        on_cpu = (UNOPTIMISED, f"--provider={CPU}")
        workers = filter(None, (bench.tested, bench.base))
        return any(each.outputs(file, piece.inputs, *on_cpu) for each in workers) or bool(
            evaluator.outputs(file, piece.inputs)
        )

    def _judge(self, data: Path, *options: str) -> dict[str, Any]:
        """Run the user's file on every set, and give the rows the names of `self.sets`."""
        rounding = [f"--quantizer={each}" for each in self.args.quantizer]
        answer: dict[str, Any] = self.bench.tested.ask(
            "judge", self.args.model, *rounding, *options, "--data", data
        )
        names = dict(zip(answer.get("sets", ()), self.sets, strict=False))
        for row in answer.get("compared", ()):
            row["data"] = names[row["data"].removesuffix(", again")]
        return answer

    def _note_drowned(self, answer: dict[str, Any], title: str) -> None:
        if any(row.get("drowned") for row in answer["compared"]):
            self.found["doubt"] = (
                f"It differs from {title}, but its own noise on these inputs is so large that "
                "it would hide a fault. Give real inputs in run_model.data, or set run_model.atol."
            )

    def _wrong(self, answer: dict[str, Any], reference: str, how: str) -> bool:
        """If `answer` has a wrong output, record the worst one as the fault and return True."""
        if not (rows := wrong_rows(answer)):
            return False
        worst = max(rows, key=lambda row: row["difference"])
        name = worst["data"].removesuffix(", again")
        outputs = [row["name"] for row in rows if row["data"] == worst["data"]]
        self.found.update(reference=reference, outputs=outputs, error=worst["problem"])
        values.save(self.args.out / "expected.npz", self.expected.get(name, {}))
        off = f"is off by {worst['difference']:.2g}" if worst["difference"] else "differs"
        return self._conclude(
            "wrong", f"Wrong result: {worst['name']} {off} {how}.", self.sets[name]
        )

    def _against_unoptimised(self, inputs: Path, confirmed: bool) -> bool:
        say("running the model without optimizers")
        answer, found = self._judge(inputs), self.found
        title = " and ".join(answer.get("references", ()))
        if answer["error"]:
            cause = answer["error"].partition("\n")[0]
            text = f"{cause} To triage that, set run_model.optimization=disable."
            found["notes"].append(text)
            found["doubt"] = "" if confirmed else "Its run without optimizers failed."
            return False
        if confirmed and wrong_rows(answer):
            found["notes"].append(
                f"References disagree: the outputs are the expected ones, but {title} differs. "
                "To triage that, set run_model.optimization=disable and run_model.provider=cpu."
            )
            return False
        if not confirmed:
            self._note_drowned(answer, title)
        if not wrong_rows(answer):
            found["agreeing"] += answer["references"]
            return False
        if self.args.provider == CPU:
            found["optimised_only"] = True
            return self._wrong(answer, "unoptimised", "with optimizers on, and right with them off")
        plain = self._judge(inputs, UNOPTIMISED)
        found["optimised_only"] = not plain["error"] and not wrong_rows(plain)
        how = "only with optimizers on" if found["optimised_only"] else "with optimizers off too"
        return self._wrong(answer, "cpu", f"on {self.args.provider} against the CPU, {how}")

    def _against_base(self, inputs: Path, confirmed: bool, unexpected: bool) -> bool:
        if not (base := self.bench.base):
            return False
        say("running the model on the other wheel")
        theirs = base.ask("judge", *self.case, "--no-cpu-reference")
        if theirs["error"]:
            cause = theirs["error"].partition("\n")[0]
            raise values.InputError(f"{cause} Give triage.base a wheel that runs the model.")
        self.found["base_version"] = theirs["version"]
        title = f"ONNX Runtime {theirs['version']}"
        answer = self._judge(base.folder / "data.npz")
        if not wrong_rows(answer):
            self.found["agreeing"] += [] if answer["error"] else [title]
            self._note_drowned({"compared": [], **answer}, title)
            return False
        if confirmed or (unexpected and wrong_rows(theirs)):
            self.found["notes"].append(
                f"References disagree: the outputs of {title} are not the expected ones, so it "
                "was not the judge."
            )
            return False
        return self._wrong(answer, "base", f"against {title}, with optimizers off too")

    def _costs(self, inputs: Path) -> bool:
        if not self.bench.base or self.args.outputs_only:
            return False
        args, found = self.args, self.found
        try:
            timed = self.bench.timed(args.model, inputs)
            case = pairs.time_case(
                *timed, args.min_change, args.max_seconds, lambda t: say(t.strip())
            )
        except pairs.CaseError as error:
            raise values.InputError(f"The model could not be timed. {error}") from None
        median = {**case, "base": case["base_ms"], "tested": case["tested_ms"]}
        costs = {**case["costs"], "median_ms": median}
        for name, (symptom, what, unit) in _COSTS.items():
            if (cost := costs[name])["verdict"] == "regressed":
                found.update(reference="base", cost=name, ratio=cost["ratio"])
                found["excess"] = cost["tested"] - cost["base"]
                headline = (
                    f"{what} takes {cost['tested']:.3g} {unit}, {cost['ratio']:.2f} times the "
                    f"{cost['base']:.3g} {unit} of ONNX Runtime {found['base_version']}."
                )
                return self._conclude(symptom, headline, next(iter(self.sets.values())))
        if any(cost["verdict"] == "inconclusive" for cost in costs.values()):
            found["doubt"] = (
                "The time was too noisy to judge. Run it when the machine is idle, or raise "
                "compare.max_seconds or compare.min_change."
            )
        return False

    def _against_evaluator(self) -> bool:
        say("checking each node with ONNX's reference evaluator")
        bench, found, checked, slow = self.bench, self.found, set[int](), set[str]()
        for inputs in self.sets.values():
            graph = bench.graph(Piece(bench.model, inputs))
            scan = evaluator.scan(graph, bench.save, slow, evaluator.SCAN_S / len(self.sets))
            checked |= scan.checked
            if scan.wrong is None or not (piece := graph.cut([scan.wrong])):
                continue
            expected = evaluator.outputs(bench.save(piece), piece.inputs) or {}
            answer = bench.tested.with_data("judge", bench.save(piece), expected | piece.inputs)
            if rows := wrong_rows(answer):
                worst = max(rows, key=lambda row: row["difference"])
                found.update(reference="evaluator", place=scan.wrong, error=worst["problem"])
                off = f"is off by {worst['difference']:.2g}" if worst["difference"] else "differs"
                how = f"against {evaluator.TITLE}, with optimizers off too"
                return self._conclude(
                    "wrong", f"Wrong result: {worst['name']} {off} {how}.", inputs
                )
        found["agreeing"] += [evaluator.TITLE] if checked else []
        if left := [node for place, node in enumerate(graph.nodes) if place not in checked]:
            kinds = sorted({re.sub(r"\W", "_", node.op_type) for node in left})
            found["notes"].append(
                f"The evaluator could not check {len(left)} of {len(graph.nodes)} nodes: "
                f"{', '.join(kinds[:8])}{' and others' if kinds[8:] else ''}."
            )
        return False
