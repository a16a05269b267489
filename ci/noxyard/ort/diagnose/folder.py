"""A folder of ONNX's tests, which `run_model` runs as one step with a case for each."""

from __future__ import annotations

from pathlib import Path

from noxyard.core.text import plural
from noxyard.core.verdict import Case, Verdict, read_findings
from noxyard.ort.diagnose.model import model_ran, outputs_match


def holds_tests(path: Path) -> bool:
    """Return whether `path` is a folder with no model of its own, but with models' folders."""
    return path.is_dir() and not any(path.glob("*.[oO][nN][nN][xX]")) and any(path.glob("*/*.onnx"))


def judge_tests(results: Path) -> Verdict:
    """Pass if each test of scripts/run_model/folder.py passes the gates of a single model."""
    cases = tuple(map(_case, sorted(results.glob("*.json"))))
    failed = sum(case.status == "failed" for case in cases)
    summary = f"{failed or 'None'} of {plural(len(cases), 'test')} failed."
    return Verdict(bool(cases) and not failed, summary, cases=cases)


def _case(result: Path) -> Case:
    verdict, seconds = model_ran(result), read_findings(result).get("seconds", 0.0)
    if verdict.passed:
        verdict = outputs_match(result)
    if verdict.passed:
        return Case(result.stem, "passed", seconds)
    rows = (": ".join(row) for row in (verdict.table.rows if verdict.table else ()))
    return Case(
        result.stem, "failed", seconds, "\n".join((verdict.summary, *rows)), verdict.symptom
    )
