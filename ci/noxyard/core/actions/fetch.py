"""Runs the steps that download, and has what all actions need for `--prefetch` and `--offline`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from noxyard.core.actions.base import FunctionAction, Source, action_of
from noxyard.core.actions.execution import Execution
from noxyard.core.actions.paths import Decision, InputFiles, Results, StepPaths
from noxyard.core.facts import Facts
from noxyard.core.files import move, remove_tree, walk
from noxyard.core.network import lockfile
from noxyard.core.network.access import is_remote
from noxyard.core.plan import Inputs, Plan
from noxyard.core.references import UV, Content, Joined, Ref, Unkeyed, stand_ins, substitute
from noxyard.core.steps import Fetch, Needs, Step, StepOptions
from noxyard.core.store.bundle import Bundle
from noxyard.core.store.hashing import digest_of
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError


class FetchAction(FunctionAction):
    """A function step that only downloads. Under `--offline`, its output comes from the bundle."""

    finds_inputs = False  # What it fetches is the same, however it reaches the network.

    bundled = True
    wanted: Fetch

    @property
    def what(self) -> str:
        return str(self.wanted.what.value)

    def execute(self, execution: Execution) -> Verdict | None:
        if execution.paths.plan.inputs.offline:
            return self._restore(execution)
        return super().execute(execution)

    def source(self) -> Source:
        if UV in self.step.refs:
            return "index"
        return "web" if is_remote(self.what) else "hub"

    def lacks_offline(self, forecast: Forecast) -> str:
        if forecast.pending.intersection(self.step.uses):
            return ""  # Its name in the bundle depends on outputs that are not there yet.
        paths = forecast.paths(self.step)
        found = entry_of(paths.plan.inputs, self.entry_name(paths, forecast.inputs))
        return "" if found else self.what

    def runs_in_prefetch(self) -> bool:
        return True

    def add_to_bundle(self, prefetch: Prefetch) -> bool:
        return prefetch.run_and_keep(self.step, _keep_download)

    def entry_name(self, paths: StepPaths, files: InputFiles) -> str:
        """Return the output's name in a bundle. Unlike a key, it is the same on every machine.

        It follows from the function's name and its arguments' `repr`. Existing bundles rely on
        that.
        """

        def plain(each: Any) -> Any:
            if isinstance(each, Content | Joined):
                return paths.text(each, plain)
            if isinstance(each, Ref) and (found := each.root.snapshot(each.only(), paths, files)):
                return found.digest
            return type(each).__name__

        arguments = repr(substitute((self.wanted.args, self.step.reads), plain))
        return f"download-{digest_of([self.wanted.function.__qualname__, arguments])[:16]}"

    def _restore(self, execution: Execution) -> Verdict | None:
        paths, name = execution.paths, self.entry_name(execution.paths, execution.active.inputs)
        entry, bundle = needed_entry(paths.plan, name, self.what), bundle_of(execution)
        bundle.unpack(entry["files"], f"downloads/{name}", execution.out)
        execution.log(f"Took {self.what} from {bundle.folder}.")
        unknown = f"{self.what}, since its bundle does not say that it is public"
        if reason := entry.get("private", unknown):
            execution.keep_private(str(reason))
        if recheck := self.step.recheck:
            if recheck.function(*paths.values(recheck.args)):
                # A real download would have added its entry to the project's lock.
                root = paths.plan.inputs.root
                lockfile.adopt(root / lockfile.NAME, bundle.folder / lockfile.NAME)
            if reason := recheck.function(*paths.values(recheck.args)):
                raise NoxyardError(
                    f"The bundle's copy of {self.what} cannot be used: {reason}.",
                    f"Repeat the --prefetch with this project's {lockfile.NAME}.",
                )
        return Verdict(True, str(entry["verdict"])) if entry.get("verdict") else None


def _keep_download(execution: Execution, step: str) -> None:
    bundle, results = bundle_of(execution), execution.active.results
    action = FetchAction(results.plan[step])
    name = action.entry_name(results.paths(action.step), execution.active.inputs)
    folder, entry = results[step].folder, results[step].entry
    files = []
    for each in walk(folder):
        execution.cancel.check()
        if (folder / each).is_file():
            files.append(bundle.put(folder / each, f"downloads/{name}/{each}"))
    verdict = entry and entry.verdict and entry.verdict.summary
    holds = execution.active.options.call.secrets.mask(action.what)
    bundle.add(name, files, holds=holds, verdict=verdict, private=entry.private if entry else "")


class Forecast:
    """Predicts what a run without `--force` would do, so that actions can say what they lack."""

    def __init__(
        self, results: Results, inputs: InputFiles, decisions: Mapping[str, Decision]
    ) -> None:
        self.results, self.inputs, self.decisions = results, inputs, decisions
        self.pending = {name for name, decision in decisions.items() if decision.run}
        """The steps that would run, whose outputs are therefore not known."""
        self.lacking: set[str] = set()
        """The steps so far that lack a download, or that read a step which does."""

    def paths(self, step: Step) -> StepPaths:
        return dataclasses.replace(self.results.paths(step), preview=True)

    def knows(self, value: object) -> bool:
        """Return whether every output that `value` refers to already exists."""
        return self.pending.isdisjoint(_steps_in(value))


class Prefetch:
    """Makes the plan that fills a bundle for `plan`. Each action adds its own steps to it."""

    def __init__(self, plan: Plan, here: Facts) -> None:
        inputs = dataclasses.replace(plan.inputs, facts=here, python=None)
        self.plan = plan
        self.made = Plan(
            f"prefetch-{plan.session}", plan.profile, plan.runner, plan.variant, inputs
        )
        self.made.problems = list(plan.problems)
        self._runnable: set[str] = set()
        for step in plan.ordered():
            if action_of(step).runs_in_prefetch() and self._runnable.issuperset(step.uses):
                self._runnable.add(step.name)

    def knows(self, value: object) -> bool:
        """Return whether a prefetch can make every output that `value` refers to."""
        return self._runnable.issuperset(_steps_in(value))

    def run_and_keep(self, step: Step, keep: Callable[[Execution, str], None]) -> bool:
        """Add the step, followed by a call of `keep`. Return False if a prefetch cannot run it."""
        if runnable := self.knows(step.out):
            self.add(step.name, keep, step.name, reads=[step.out])
        return runnable

    def add(
        self,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        reads: Sequence[Ref] = (),
        after: Sequence[Step] = (),
    ) -> None:
        """Add the step `bundle:NAME`, which writes to the bundle, and the steps that it reads."""
        self.include([args, reads])
        options = StepOptions(reads=[UV, *reads], after=after, remember=False, background=True)
        options["timeout_s"] = 6 * 3600
        self.made.call(f"bundle:{name}"[:100], function, *map(Unkeyed, args), **options)

    def include(self, value: object) -> None:
        """Add the steps that `value` refers to, without their `after` and their hardware needs."""
        for step in (self.plan[name] for name in _steps_in(value) if name not in self.made.steps):
            self.include([self.plan[name].out for name in step.uses])
            alone = dataclasses.replace(step, after=(), needs=Needs(), always=False)
            self.made.steps.setdefault(step.name, alone)


def _steps_in(value: Any) -> list[str]:
    refs = (each for each in stand_ins(value) if isinstance(each, Ref))
    return [ref.root.step for ref in refs if ref.root.step]


def bundle_of(execution: Execution) -> Bundle:
    folder = execution.paths.plan.inputs.bundle
    assert folder
    return Bundle(folder)


def entry_of(inputs: Inputs, name: str) -> dict[str, Any]:
    """Return the bundle's entry of that name, which is empty if there is none or no bundle."""
    return Bundle(inputs.bundle).entry(name) if inputs.bundle else {}


def needed_entry(plan: Plan, name: str, what: str) -> dict[str, Any]:
    """Return the bundle's entry of that name, or fail with the command that would add it."""
    if not (entry := entry_of(plan.inputs, name)):
        raise NoxyardError(
            f"--offline finds {what} in neither the caches nor a bundle.", prefetch_remedy(plan)
        )
    return entry


def prefetch_remedy(plan: Plan) -> str:
    return (
        f"On a machine with a network: {plan.inputs.prefetch_command(plan.session, plan.profile)}"
    )


# A clone is made while planning, and not by a step, but it travels in a bundle too.


def clone_name(inputs: Inputs, clone: Path) -> str:
    return f"source-{clone.relative_to(inputs.cache_dir / 'sources').parts[0]}"


def keep_clone(execution: Execution, clone: Path) -> None:
    import tarfile

    bundle, name = bundle_of(execution), clone_name(execution.paths.plan.inputs, clone)
    # git keeps each remote's URL there, and a token may stand in place of its user's name.
    configs = {
        f"./{each.relative_to(clone).as_posix()}"
        for each in clone.glob(".git/**/config")
        if each.is_file()
    }
    with tarfile.open(archive := execution.tmp / "clone.tar", "w") as tar:
        tar.add(clone, ".", filter=lambda each: None if each.name in configs else each)
        for config in sorted(configs):
            text = execution.active.options.call.secrets.mask(
                os.fsdecode((clone / config).read_bytes())
            )
            (masked := execution.tmp / "config").write_bytes(os.fsencode(text))
            tar.add(masked, config)
    bundle.add(name, [bundle.put(archive, f"sources/{name}.tar", keep=False)])


def restore_clone(inputs: Inputs, clone: Path) -> None:
    """Put the bundle's clone in the cache, if it has one that is not there yet."""
    import tarfile

    for file, sha256 in entry_of(inputs, clone_name(inputs, clone)).get("files", {}).items():
        assert inputs.bundle
        taken = clone / ".git" / f"noxyard-bundle-{str(sha256)[:16]}"
        if taken.exists():
            return
        remove_tree(partial := clone.with_name(f".{clone.name}.partial"))
        try:
            with tarfile.open(Bundle(inputs.bundle).verified(file, sha256)) as tar:
                tar.extractall(partial, filter="data")
        except tarfile.TarError as error:
            raise NoxyardError(f"Cannot unpack {file}: {error}.", "Use --source.") from None
        remove_tree(clone)
        move(partial, clone)
        taken.touch()
