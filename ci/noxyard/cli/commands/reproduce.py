"""The `reproduce` session: runs again what a record describes, which may be a stranger's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from noxyard.cli import options as option_parser
from noxyard.cli.invocation import Invocation, command, find_session
from noxyard.cli.launcher import run_session
from noxyard.config.settings import absolute
from noxyard.config.sources import Config
from noxyard.engine import preview, records, shell
from noxyard.errors import NotReplayable, NoxyardError
from noxyard.model.record import RunRecord
from noxyard.plan import Pipeline, Plan
from noxyard.report import console, wording
from noxyard.report.summary import Line, labelled
from noxyard.reproduce import differences, policy, reports, wheels
from noxyard.reproduce.replay import Replay
from noxyard.reproduce.reports import Reported, Reproduce
from noxyard.reproduce.values import ROOT, portable, typed_values
from noxyard.util.masking import MASK
from noxyard.util.variables import changed_variables


@command(Reproduce)
def reproduce(call: Invocation) -> None:
    """Run a recorded run again, such as a red CI job, with its settings, files and wheel."""
    cfg = call.settings(Reproduce)
    records.make_workdir(call.inputs.workdir)
    try:
        with reports.opened(cfg, call.inputs.workdir) as reported:
            rerun = _Rerun(call, reported, cfg.trust)
            rerun.prepare()
    except NoxyardError as error:  # It may quote the record.
        raise NoxyardError(*map(wording.printable, (error.message, error.remedy))) from None
    except OSError as error:
        raise NoxyardError(f"Cannot use the reports: {error}.", "Check the path.") from None
    with changed_variables(rerun.variables):
        rerun.run()


class _Rerun:
    def __init__(self, call: Invocation, reported: Reported, trust: bool) -> None:
        self.call, self.reported, self.record = call, reported, reported.record
        self.pipeline = _pipeline(self.record)
        profile = (
            None if None in self.pipeline.forms else call.options.profile or self.record.profile
        )
        if profile not in self.pipeline.forms:  # It stopped before it had chosen one.
            profile = "lite"
        self.as_recorded = self.record.profile in (None, profile)
        runner = self.record.runner if self.as_recorded and self.record.steps else None
        runner = call.options.runner or (runner if runner in ("docker", "host") else None)
        self.options: dict[str, Any] = {"profile": profile, "runner": runner, "replay": "reproduce"}
        self.variables: dict[str, str] = {}
        own = (call.root, call.inputs.workdir, call.config, self.pipeline.forms[profile])
        self.replay = Replay(reported, *own, self._plan_with, trust)

    def prepare(self) -> None:
        """Settle the options, and say what is applied and what differs. Raises if it cannot run."""
        replay, inputs = self.replay, self.reported.inputs
        ref, recorded, given = inputs.wheel, inputs.settings, inputs.given
        if not inputs.python:
            ref, recorded = self._from_its_command()
            given = list(recorded)
        self._choose_wheel(ref)
        if self.as_recorded:
            typed = [each.partition("=")[0] for each in self.call.options.set]
            providers = [key for key in recorded if re.search(r"\.providers?$", key)]
            replay.sort(recorded, given, typed + (providers if self.call.options.provider else []))
        else:
            leaves_out = self.pipeline.lite_leaves_out if self.options["profile"] == "lite" else ""
            more = f" It leaves out {leaves_out}." if leaves_out else ""
            replay.differences.append(f"The profile is another, so no setting is applied.{more}")
        plan = self._plan_with(replay.applied)
        if plan:
            self._compare(plan)
        checkout = next((each.path for each in (plan.checkouts if plan else ()) if each.path), None)
        checkout = self.options.get("source") or checkout or self.call.root
        replay.differences += differences.of_the_machine(self.reported, self.call.facts, checkout)
        for flag in ("--python", "--only", "--on"):
            if flag in self.record.reproduce:
                replay.differences.append(f"That run had {flag}, which is never applied.")
        if not self.call.options.json:
            console.show(self._introduction())
        self._refuse_what_is_lacking(plan)

    def _from_its_command(self) -> tuple[str | None, dict[str, Any]]:
        """A record with no `inputs` has only its nox call to go by."""
        then = option_parser.of_command(self.record.reproduce, self.call.invoked_from)
        config = Config.load(None, {}, then.set, self.call.invoked_from)
        recorded: dict[str, Any] = {}
        for table in dict.fromkeys(layer.table for layer in config.layers):
            usual = typed_values(defaults := self.replay.defaults(table))
            for key, value in typed_values(config.apply(defaults)).items():
                recorded |= {key: portable(value, self.call.root)} if value != usual[key] else {}
        self.replay.differences.append("The record lacks its settings file and its input files.")
        return then.wheel, recorded

    def _choose_wheel(self, ref: str | None) -> None:
        tested, own = wheels.recorded_wheel(self.record), self.call.options.wheel
        if own:
            if tested and not tested.from_index:
                wheels.check(absolute(own, self.call.invoked_from), tested)
            return
        if tested and tested.from_index:
            ref = tested.pinned
        if ref is None:
            return
        names_code = re.match(r"(?i)(pypi|git|https?):", ref) and MASK not in ref
        at_hand = self.replay.trust and (ref.startswith("run:") or Path(ref).exists())
        if re.fullmatch(policy.PUBLISHED, ref) or (names_code and self.replay.trust):
            self.options["wheel"] = ref
        elif names_code:
            self.replay.untrusted.append(f"--wheel {ref}")
        elif at_hand:
            self.options["wheel"] = ref
            if tested:
                wheels.check(absolute(ref, self.call.invoked_from), tested)
        else:
            self.replay.missing.append(wheels.how_to_get(tested, ref, self.reported.inputs.fetch))

    def _compare(self, plan: Plan) -> None:
        """The checkout, the variables and the files that no setting names."""
        replay, inputs = self.replay, self.reported.inputs
        if (there := self.record.origin.get("path")) and not any(
            each.path for each in plan.checkouts
        ):
            if replay.trust and isinstance(there, str) and Path(there).is_dir():
                self.options["source"] = Path(there)
            elif not plan.checkouts:  # A plan that needs one says so itself, or clones it.
                commit = wording.commit(self.record) or there
                replay.missing.append(f"The run used a checkout at {commit}. Pass --source DIR.")
        passed = {name for step in plan.steps.values() for name in step.pass_env}
        for name in sorted(passed):
            value = inputs.variables.get(name)
            if value == os.environ.get(name) or not inputs.python:
                continue
            plain = re.fullmatch(r"(?i)[\d.,]*|true|false|on|off", value or "")
            if value is not None and value != MASK and (plain or replay.trust):
                self.variables[name] = value
            else:
                then = "unset" if value is None else "set" if value == MASK else repr(value)
                replay.differences.append(f"The variable {name} was {then} there.")
        named = repr(inputs.settings)
        for place in inputs.files:
            if place not in named and not replay.is_here(place):
                name = place.removeprefix(f"{ROOT}/")
                how = "had other content" if (self.call.root / name).exists() else "is not here"
                replay.differences.append(f"{name} {how}.")

    def _introduction(self) -> Iterator[Line]:
        record, replay = self.record, self.replay
        yield Line(
            [("reproduce: ", "bold magenta")], [(f"run {record.id}, which {record.status}", "")]
        )
        wheel = [f"--wheel {self.options['wheel']}"] if "wheel" in self.options else []
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        for each in (*wheel, *replay.applied, *variables):
            if each not in replay.untrusted:
                yield labelled("applied", each)
        yield from (labelled("differs", each, "yellow") for each in replay.differences)
        for title in self.reported.other_failures:
            yield labelled("also", f"{title} failed: add --set 'reproduce.session={title}'")
        yield Line()

    def _refuse_what_is_lacking(self, plan: Plan | None) -> None:
        lacking = list(self.replay.missing)
        if untrusted := self.replay.untrusted:
            lacking.append(
                "The record chooses code to run:"
                + "".join(f"\n    {wording.shorten(each, 2000)}" for each in untrusted)
                + "\nIf you trust that, add --set reproduce.trust=true. Or give your own values."
            )
        if lacking:
            raise NoxyardError("\n".join(lacking))
        failed = {step.name for step in wording.failures(self.record)}
        if plan and failed and failed.issubset(plan.unpublished):
            raise NoxyardError(
                f"What failed is {', '.join(sorted(failed))}, and reproduce never publishes.",
                "Run the session itself.",
            )
        if plan and plan.profile == "full" and self.record.began:
            found = [] if self.call.options.dry_run else self.call.problems(plan)
            if found and "lite" in self.pipeline.forms:
                raise NoxyardError(
                    f"The full profile cannot run here. {found[0].message}",
                    "Add --profile lite for the same steps on a small model.",
                )

    def _derived(self, assignments: Sequence[str], **more: Any) -> Invocation:
        all_set = (*assignments, *self.call.options.set)
        own = tuple(each for each in all_set if not each.startswith("reproduce."))
        derived = self.call.derive(**{**self.options, **more}, set=own, shell=None)
        derived.facts = self.call.facts
        return derived

    def _plan_with(self, assignments: Sequence[str]) -> Plan | None:
        try:
            derived = self._derived(assignments, dry_run=True)
            return derived.choose(self.pipeline, self.record.variant)[0]
        except NotReplayable:
            raise
        except NoxyardError:  # The run itself then fails with it, as the recorded one may have.
            return None

    def run(self) -> None:
        again, asked = self._derived(self.replay.applied), self.call.options
        pipeline, variant = self.pipeline, self.record.variant
        if asked.dry_run:
            plan, reason = again.choose(pipeline, variant)
            preview.dry_run(plan, again.run_options, reason, as_json=asked.json)
            return
        record = run_session(again, pipeline, variant)
        if record.status == "cancelled":
            raise KeyboardInterrupt
        outcome = wording.printable(differences.of_the_outcome(self.record, record))
        console.show([Line(), Line([("reproduce: ", "bold magenta")], [(outcome, "bold")])])
        if asked.shell or (asked.shell == "" and wording.failures(record)):
            shell.open_shell(again.choose(pipeline, variant)[0], again.run_options, asked.shell)
            again.checkouts.release()
        if record.status != "passed":
            raise NoxyardError(f"{record.title} failed.")


def _pipeline(record: RunRecord) -> Pipeline:
    found = find_session(record.session)
    if not isinstance(found, Pipeline) or record.variant not in (found.variants or (None,)):
        raise NoxyardError(
            f"This noxfile has no pipeline {record.title}.", "Use the noxfile of that run's commit."
        )
    return found
