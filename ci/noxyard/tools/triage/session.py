"""The `triage` session: from a faulty model to its nodes, optimizer, releases and commits."""

from __future__ import annotations

import _thread
import contextlib
import os
import platform
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import msgspec
from packaging.version import Version

from noxyard.catalog import nox_call, nox_name
from noxyard.core.cancel import signals_interrupt
from noxyard.core.engine.run import make_workdir
from noxyard.core.environ import changed_variables
from noxyard.core.files import (
    lock_beside,
    read_own_json,
    remove_tree,
    sha256_file,
    walk,
    write_json,
)
from noxyard.core.pipelines import Pipeline, pipeline
from noxyard.core.plan import Plan
from noxyard.core.records import Listener, RunRecord
from noxyard.core.report import console, wording
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.request import Request
from noxyard.core.run import Invocation, Shared, passed, run, tool, with_provider
from noxyard.core.settings import Location, Settings
from noxyard.core.store.hashing import digest_of
from noxyard.core.text import printable
from noxyard.errors import NoxyardError
from noxyard.ort.diagnose.compare import Compare
from noxyard.ort.diagnose.model import RunModel, holds_tests
from noxyard.ort.diagnose.study import Findings, Symptom, study
from noxyard.ort.providers import full_name
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.wheels import WheelName
from noxyard.pipelines.run_model import run_model
from noxyard.tools.reported import reports_named
from noxyard.tools.reproduce import from_reports, recorded_wheel
from noxyard.tools.search import Criterion, Side, Try, listed_releases, record_answer
from noxyard.tools.triage.releases import OLDEST, Releases
from noxyard.tools.triage.report import Outcome
from noxyard.tools.triage.suspects import find_suspects

_SUSPECTS_TRIED_FIRST = 3


class Triage(Settings, table="triage", shorthand="model"):
    """The model that `triage` examines. Its inputs, provider and options are in `run_model`."""

    model: Location = Location("")
    """An ONNX model or its folder, or the reports of a failed `run_model` or `compare` job."""
    base: Location = Location("")
    """A wheel that is known to be good, in any form that `--wheel` takes. With it, `triage` also
    finds slowdowns, memory growth and changed results."""
    max_seconds: float = 3600
    """The time limit, after which `triage` stops and reports what it has found so far."""

    def __post_init__(self) -> None:
        if self.max_seconds <= 0:
            raise NoxyardError("triage.max_seconds leaves no time.", "Use more than 0.")


@tool(Triage, RunModel)
def triage(call: Invocation) -> None:
    """Trace a model's fault to its nodes, optimizer, releases and suspected commits."""
    cfg, request = call.settings(Triage), call.request
    if request.shell is not None or request.only:
        raise NoxyardError("triage takes no --shell or --only.", "Give that to run_model.")
    base, variables = str(cfg.base), dict[str, str]()
    if reports := reports_named(call, cfg.model, _are_reports):
        record, request, given = from_reports(call, reports, "triage")
        variables.update(given)
        if record.session == "compare":
            base = base or Invocation(request, call.shared).settings(Compare).base
    elif cfg.model:
        request = request.replace(set=(*request.set, f"run_model.file={cfg.model}"))
    with changed_variables(variables):
        investigation = _Investigation(call, request.replace(replay="triage", variant=None), base)
        if request.dry_run:
            investigation.preview()
        else:
            investigation.carry_out(cfg.max_seconds)


def _are_reports(path: Path) -> bool:
    """Return whether the argument names a run's reports, and not a model."""
    if os.path.isdir(path):  # noqa: PTH112 (never raises, whatever was typed)
        return not any(path.glob("*.[oO][nN][nN][xX]")) and any(path.rglob("run.json"))
    return path.suffix.lower() in (".zip", ".json")


class _Progress(Listener):
    """Turns a run's events into texts for the progress line."""

    def __init__(self, say: Callable[[str], None], about: str = "") -> None:
        self.say, self.about = say, about

    def step_waiting(self, name: str, what: str) -> None:
        self.say(f"waiting: another run is using {what}")

    def step_started(self, name: str, reason: str, command: str) -> None:
        self.say(self.about or name.partition(":keep")[0])

    def step_output(self, name: str, chunk: bytes) -> None:
        if lines := re.findall(rb"progress: (.*)\n", chunk):
            self.say(f"{name}: {lines[-1].decode(errors='replace').strip()}")


class _Investigation:
    """One call of `triage`. Each part is a run of its own, so the engine can skip finished work."""

    def __init__(self, typed: Invocation, request: Request, base: str) -> None:
        self.typed, self.request, self.base = typed, request, base
        self.call = Invocation(request, typed.shared)
        model = with_provider(self.call.config, run_model, request.provider).apply(RunModel())
        if model.script or not model.file or holds_tests(model.file):
            raise NoxyardError(
                "triage needs one ONNX model, and has none here.",
                f"Name it: {nox_call('triage')} -- model.onnx. For any other test, use bisect.",
            )
        # This is checked now, so that a mistyped path does not replace the last call's findings.
        if not os.path.exists(model.file):  # noqa: PTH110
            raise NoxyardError(f"There is no file {model.file}.", "Check the model's path.")
        self.outcome = Outcome(model, machine=f"{platform.system()} {platform.machine()}")
        self.folder = typed.inputs.workdir / "state" / f"triage-{digest_of(str(model.file))[:10]}"
        self.say: Callable[[str], None] = lambda _: None
        self.project, self.origin, self.version = "", "", Version("0")
        self.wheel_sha256 = ""
        self.criterion = Criterion()

    def _pipeline(self, base: str, folder: Path, outputs_only: bool = False) -> Pipeline:
        @pipeline(RunModel(), also_reads=(Compare,))
        def triage_study(plan: Plan, cfg: RunModel) -> None:
            study(plan, cfg, base, folder, outputs_only=outputs_only)

        return triage_study

    def preview(self) -> None:
        self.call.preview(self._pipeline(self.base, self.folder / "tested" / "found"))

    def carry_out(self, max_seconds: float) -> None:
        make_workdir(self.call.inputs.workdir)
        self.folder.mkdir(parents=True, exist_ok=True)
        # The final record's duration counts from here, so that it covers all the runs.
        conclusion = Invocation(self.typed.request, Shared(self.call.secrets))
        interrupted = False
        with lock_beside(self.folder).held():
            with _time_limit(max_seconds) as expired:
                try:
                    with signals_interrupt(), console.progress_line("triage") as self.say:
                        self._investigate()
                except KeyboardInterrupt:
                    interrupted = not expired.is_set()
                    why = "It was interrupted" if interrupted else "It reached triage.max_seconds"
                    self.outcome.stopped = f"{why}. Run the same command to resume."
                except NoxyardError as error:
                    self.outcome.stopped = str(error)
                finally:
                    self.call.checkouts.release()
            try:
                sound = _conclude(conclusion, self.outcome, self.folder / "result")
            finally:
                for each in ("tested", "newest", "result"):
                    remove_tree(self.folder / each)
        if interrupted:
            raise KeyboardInterrupt
        if not sound:
            found = self.outcome.symptom != "none"
            raise NoxyardError("triage found a fault." if found else "triage could not tell.")

    def _investigate(self) -> None:
        outcome = self.outcome
        found = self._study("tested", self.base)
        if found.symptom == "none" or found.reference in ("evaluator", "expected"):
            self._ask_newest_release(found)
        if outcome.findings and outcome.findings.symptom != "none":
            try:
                self._find_releases(outcome.findings)
                if not outcome.disagreement:
                    self._find_suspects(outcome.findings)
            except NoxyardError as error:
                outcome.notes.append(str(error))

    def _study(self, name: str, base: str, outputs_only: bool = False) -> Findings:
        """Run the stages, and add their findings to the outcome even if one of them fails."""
        remove_tree(folder := self.folder / name / "found")
        folder.mkdir(parents=True)
        call = Invocation(self.request, Shared(self.call.secrets, self.call.facts))
        record = call.run(self._pipeline(base, folder, outputs_only), _Progress(self.say))
        found = Findings.read(folder)
        if wheel := recorded_wheel(record):
            named = WheelName.parse(wheel.name)
            self.outcome.wheel, self.origin = wheel.name, wheel.origin
            self.wheel_sha256 = wheel.sha256
            self.project, self.version = named.project, named.version
        if not outputs_only:
            self._adopt_findings(found, folder)
        if not passed(record) or not found:
            raise NoxyardError(
                _failure_reason(record), f"{nox_call('runs')} -- {record.id} has the logs."
            )
        return found

    def _adopt_findings(self, found: Findings | None, folder: Path) -> None:
        self.outcome.findings, self.outcome.folder, self.outcome.releases = found, folder, None

    def _ask_newest_release(self, found: Findings) -> None:
        """Check the findings against the newest release, since ONNX's evaluator has faults too."""
        outcome = self.outcome
        if found.symptom == "none" and (found.doubt or found.confirmed) and not found.unfit_inputs:
            return
        try:
            newest = self._listed()[-1]
            if found.reference == "evaluator":
                releases = self._start_search()
                side = releases.side(newest, self._side_of)
                if side == "good":
                    outcome.notes.append(
                        f"{newest}, the newest release, agrees with the evaluator."
                    )
                    return
                stance = "sides with the wheel under test" if side == "bad" else "cannot run it"
                stance = "is the wheel under test" if newest == releases.tested else stance
                both = (
                    f"{found.headline.partition(': ')[2]} The newest release, {newest}, {stance}."
                )
                if found.unexpected:
                    outcome.notes.append(f"References disagree: {both}")
                    return
                outcome.disagreement = f"{both} Expected outputs in run_model.data would settle it."
            if newest <= self.version:
                return
            other = self._study("newest", f"pypi:{self.project}=={newest}", outputs_only=True)
        except NoxyardError as error:
            problem = f"It could not be checked against the newest release. {error.message}"
            if found.reference == "evaluator" and not (found.unexpected or outcome.disagreement):
                outcome.disagreement = f"{found.headline.partition(': ')[2]} {problem}"
            else:
                outcome.notes.append(problem)
            return
        if other.symptom == "none":
            found.agreeing = list(dict.fromkeys((*found.agreeing, *other.agreeing)))
        elif other.evaluator == "disputes" or other.unexpected or found.symptom == "none":
            self._adopt_findings(other, self.folder / "newest" / "found")
            outcome.disagreement = ""
            if other.symptom == "wrong" and other.evaluator != "disputes" and not other.unexpected:
                stance = "sides with the wheel under test" if other.evaluator else "cannot say"
                outcome.disagreement = (
                    f"{other.headline.partition(': ')[2]} ONNX's reference evaluator {stance}."
                )

    # Each release is tried by running `run_model` or `compare` on the reduced model.

    def _listed(self) -> list[Version]:
        self.say("asking which releases there are")
        listed = listed_releases(self.call, self.project)
        if releases := sorted(each for each in listed if each >= OLDEST and not each.is_prerelease):
            return releases
        raise NoxyardError(f"The package index lists no release of {self.project}.")

    def _start_search(self) -> Releases:
        """Confirm that the reduced model fails on the wheel under test, and follow that failure."""
        outcome, found = self.outcome, self.outcome.findings
        assert found
        if outcome.releases:
            return outcome.releases
        # The reduced model may be slow and not hung, so it gets the whole model's timeout here.
        whole = len(found.nodes) == found.total_nodes
        first = self._try(None, found.patience_s if whole else outcome.model.timeout_s)
        self.criterion = Criterion(reported=[e for e in first.failures if e.kind == found.symptom])
        self.criterion.choose(first, None)
        if not self.criterion.reported or self._side(first) != "bad":
            raise NoxyardError(
                "The reduced model did not show the fault when it ran again, so the fault may come "
                f"and go, and no release was tried. {first.reason}".rstrip()
            )
        outcome.releases = Releases(self._listed(), self.version, self.origin == "index")
        if outcome.releases.published:
            outcome.releases.sides[self.version] = "bad"
        return outcome.releases

    def _find_releases(self, found: Findings) -> None:
        base = Version(found.base_version) if found.reference == "base" else None
        self._start_search().search(self._side_of, base)

    def _side_of(self, release: Version) -> Side:
        assert self.outcome.findings
        return self._side(self._try(release, self.outcome.findings.patience_s))

    def _side(self, tried: Try) -> Side:
        """Judge a try. An error of the same kind with another message counts as another fault."""
        assert self.outcome.findings
        side = self.criterion.side(tried)
        fits = not self.outcome.findings.pattern or any(each.fits for each in tried.failures)
        return "skipped" if side == "bad" and not fits else side

    def _settings_for(self, reduced: Path, timeout_s: float) -> tuple[str, list[str]]:
        """Return the session that decides, and the settings that give it the reduced model."""
        found, model = self.outcome.findings, self.outcome.model
        assert found
        settings = [f"run_model.file={reduced}"]
        if model.data or model.seeded or model.baseline:
            settings += [f"run_model.baseline={reduced / 'test_data_set_0'}"]
        settings += ["run_model.reference="] if model.reference else []
        settings += [f"run_model.timeout_s={timeout_s:g}"] if timeout_s != model.timeout_s else []
        if found.cost:
            return "compare", [*settings, "compare.fail_on=regressed,costs"]
        return "run_model", settings

    def _try(self, release: Version | None, timeout_s: float) -> Try:
        """Run the reduced model on a release, or on the wheel under test. The result is cached."""
        found, folder = self.outcome.findings, self.outcome.folder
        assert found
        assert folder
        reduced = folder / "reduced"
        session, settings = self._settings_for(reduced, timeout_s)
        settings += [f"compare.base={self.base}"] if found.cost else []
        request = self.request.replace(session=session, set=(*self.request.set, *settings))
        if release:
            request = request.replace(wheel=f"pypi:{self.project}=={release}")
        contents = {name: sha256_file(reduced / name) for name in walk(reduced)}
        asked = (self.outcome.model, request.runner, settings, self.call.settings(Compare))
        key = digest_of([contents, repr(asked), str(release or self.wheel_sha256)])
        kept = read_own_json(file := self.folder / "tries.json")
        if key in kept and not request.force:
            return msgspec.convert(kept[key], Try)
        about = f"releases: trying {release or 'the wheel under test'}"
        record = run(
            request, Shared(self.call.secrets, self.call.facts), _Progress(self.say, about)
        )
        passed(record)  # This raises KeyboardInterrupt if the run was cancelled.
        tried = Try.of(request.wheel or "", record, re.escape(found.pattern))
        # A run that failed before it reached the model, as on a network error, is not cached.
        has_symptom = any(each.kind in get_args(Symptom) for each in tried.failures)
        if tried.tested and (has_symptom or not tried.failures):
            write_json(file, {**kept, key: msgspec.to_builtins(tried)})
        return tried

    # The suspected commits come from the checkout's history.

    def _find_suspects(self, found: Findings) -> None:
        outcome, releases = self.outcome, self.outcome.releases
        assert releases
        newer: Version | None
        if releases.last_good and (releases.bad or self.origin == "build"):
            older, newer = releases.last_good, releases.bad[0] if releases.bad else None
        elif releases.bad and releases.newer and releases.newer.good:
            older, newer, outcome.suspects_fixed_it = releases.bad[-1], releases.newer.good, True
        else:
            return
        checkout = self.call.checkouts.find(ONNXRUNTIME)
        if not checkout or not checkout.path:
            outcome.notes.append("For the commits, pass --source with a clone of ONNX Runtime.")
            return
        self.say("reading the history")
        outcome.suspects = suspects = find_suspects(
            checkout.path,
            older,
            newer,
            optimizers=found.optimizers,
            op_types=list(dict.fromkeys(each.op_type for each in found.nodes)),
            provider=full_name(outcome.model.provider),
            error="" if found.reference else found.error,
        )
        ends = [suspects.older, suspects.newer]
        good, bad = reversed(ends) if outcome.suspects_fixed_it else ends
        reduced = self.call.inputs.workdir / "artifacts" / "triage" / "reduced"
        session, settings = self._settings_for(Path(self.request.shown(reduced)), found.patience_s)
        settings += [f"bisect.good=git:{good[:12]}", f"bisect.bad=git:{bad[:12]}"]
        if first := [each.commit[:12] for each in suspects.commits[:_SUSPECTS_TRIED_FIRST]]:
            settings.append(f"bisect.first={','.join(first)}")
        own = self.call.repeat(None)
        kept = [each for each in own.set if not re.match(r"triage\.|run_model\.file=", each)]
        proof = own.replace(
            session="bisect", argument=nox_name(session), wheel=None, set=(*kept, *settings)
        )
        outcome.proof = command_line(proof.argv())


def _failure_reason(record: RunRecord) -> str:
    failed = wording.failures(record)
    return failed[0].problem if failed else record.error


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[threading.Event]:
    """Raise KeyboardInterrupt in the main thread when the time is up.

    The event is set in that case, which tells it from the user's Ctrl-C.
    """
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        _thread.interrupt_main()

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
    timer.start()
    try:
        yield expired
    finally:
        timer.cancel()


def _conclude(call: Invocation, outcome: Outcome, scratch: Path) -> bool:
    """Record and print the outcome. Return whether the model is sound."""
    remove_tree(scratch)
    (files := scratch / "triage").mkdir(parents=True)
    outcome.write(files, call.secrets.mask)
    verdict = outcome.verdict(scratch)
    record, report = record_answer(call, "triage", files, outcome.remarks(), verdict)
    mask = call.secrets.mask
    lines = [Line(), Line([], [(printable(mask(outcome.headline)), "bold")])]
    lines += [labelled(label, printable(mask(text))) for label, text in outcome.facts()]
    lines += [labelled("note", printable(mask(each))) for each in outcome.remarks()]
    if "triage" not in record.artifacts and record.status != "cancelled":
        lines.append(labelled("error", printable(_failure_reason(record)), "red"))
    artifact = call.request.shown(call.inputs.workdir / "artifacts" / "triage")
    lines += [labelled("files", artifact, wrap=False), report]
    lines += [labelled("prove it", outcome.proof, wrap=False)] if outcome.proof else []
    console.show(lines)
    return passed(record)
