"""The `doctor` session: what this machine can run, and the remedy for the rest."""

from __future__ import annotations

import os
import platform
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from noxyard import catalog
from noxyard.core import run
from noxyard.core.actions.base import action_of
from noxyard.core.cancel import CancelToken, Task
from noxyard.core.engine.decision import configured_cache
from noxyard.core.engine.offline import to_fetch
from noxyard.core.environments import indexes
from noxyard.core.facts import Facts
from noxyard.core.files import size_text
from noxyard.core.gpus import VISIBLE, Gpu
from noxyard.core.network.access import is_remote
from noxyard.core.network.download import Downloads
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import CheckoutKind, FoundCheckout, Inputs, Plan
from noxyard.core.report import console, summary
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.request import session_title, split_title
from noxyard.core.run import Checkouts, Invocation
from noxyard.core.settings import Packages
from noxyard.errors import NoxyardError

_REMEDY = "Connect this machine, or bring what it needs with --prefetch and --offline."


@dataclass(frozen=True)
class Reach:
    """Whether the package index and the model hub can be reached."""

    index: bool
    hub: bool

    @classmethod
    def probe(cls, inputs: Inputs) -> Reach:
        """Ask the package index and the model hub once each, and no other host."""
        packages = inputs.config.apply(Packages())
        url = next(iter(indexes.Indexes.of(packages, inputs.invoked_from).urls), "")
        hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        network = inputs.config.apply(Downloads()).network()
        asking = Task(lambda: not _is_set("HF_HUB_OFFLINE") and network.answers(hub))
        if is_remote(url):
            index = not _is_set("UV_OFFLINE") and indexes.package_network(network).answers(url)
        else:
            index = bool(url)
        return cls(index, asking.result(CancelToken()))

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        if self.index and self.hub:
            return
        silent = {
            "index": not self.index and "The package index does not answer",
            "hub": not self.hub and "The model hub does not answer",
            "web": not (self.index or self.hub) and "There seems to be no network",
        }
        sources = {action_of(step).source() for step, _ in to_fetch(plan, plan.ordered(), {})}
        for cause in sorted(filter(None, map(silent.get, sources))):
            yield NoxyardError(f"{cause}, and not all that is needed is cached.", _REMEDY)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


_FIRST_TO_TRY = ("build_wheel_cpu", "smoke", "whisper")


class Diagnosis(NamedTuple):
    session: str
    profile: str | None
    problems: list[NoxyardError]
    missing_checkout: CheckoutKind | None = None


class _WatchedCheckouts(Checkouts):
    """Remembers the kinds of checkout that plans asked for and that were not found."""

    def __init__(self, call: Invocation) -> None:
        super().__init__(call)
        self.missing: dict[str, CheckoutKind] = {}

    def find(self, kind: CheckoutKind) -> FoundCheckout | None:
        if (found := super().find(kind)) is None:
            self.missing[kind.name] = kind
        return found


def doctor(call: Invocation) -> None:
    """Describe this machine, and check each session's plans as preflight would."""
    reach = None if call.inputs.offline else Reach.probe(call.inputs)
    examiner = _Examiner(call, reach)
    findings = [each for pipeline in _pipelines(call) for each in examiner.check(pipeline)]
    console.show([*_headline(findings, call), Line()])
    console.show([*_machine(call), labelled("network", _network(reach)), *_shared_cache(call)])
    usable = [each for each in findings if not each.missing_checkout]
    console.show([*_sessions(usable, call), *_without_checkout(findings)])


def _headline(findings: list[Diagnosis], call: Invocation) -> Iterator[Line]:
    """Yield what can run now, and the one command to try next."""
    ready = [each for each in findings if not each.problems]
    if not ready:
        yield Line([("No session is ready yet.", "bold yellow")])
        counts = Counter(str(problem) for each in findings for problem in each.problems)
        yield from (labelled("first", call.secrets.mask(each)) for each, _ in counts.most_common(1))
        return
    yield Line([("Ready now: ", "bold green")], [(_names(ready), "")])
    # The noxfile's own pipelines come first, since they are what its author wants to run.
    order = list(map(catalog.nox_name, (*catalog.OWN, *_FIRST_TO_TRY, *catalog.SESSIONS)))
    best = min(ready, key=lambda each: order.index(split_title(each.session)[0]))
    argv = call.repeat(best.profile).replace(session=best.session).argv()
    yield Line([("Try next:  ", "bold"), (command_line(argv), "")])


def _machine(call: Invocation) -> Iterator[Line]:
    facts, inputs = call.facts, call.inputs
    yield Line([("This machine", "bold")])
    size = f"{facts.cpus} cores, {size_text(facts.memory)} of memory"
    yield labelled("system", f"{facts.system} {facts.machine}, {size}")
    yield labelled("Python", platform.python_version())
    gpus = [
        _gpu(gpu, gpu in facts.gpus) for gpu in dict.fromkeys((*facts.installed_gpus, *facts.gpus))
    ]
    yield labelled("NVIDIA GPU", "\n".join(gpus) or "none")
    if toolkits := [f"{each.version} in {each.home}" for each in facts.cuda_toolkits]:
        yield labelled("CUDA", "\n".join(toolkits))
    yield labelled("Docker", _docker(facts))
    yield labelled("workdir", _folder(inputs.workdir), wrap=False)
    yield labelled("cache", _folder(inputs.cache_dir), wrap=False)


def _gpu(gpu: Gpu, visible: bool) -> str:
    memory = f"{size_text(gpu.available)} of {size_text(gpu.memory)} free"
    hidden = "" if visible else f" (hidden by {VISIBLE})"
    capability = gpu.capability or "unknown"
    return f"{gpu.name}, capability {capability}, {memory}, driver {gpu.driver}{hidden}"


def _shared_cache(call: Invocation) -> Iterator[Line]:
    said: list[str] = []
    try:
        if shared := configured_cache(call.inputs, call.run_options, said.append):
            works = "it can be read and written" if shared.pushing else "it can be read"
            said.append(f"{shared.name}: {shared.probe() or works}")
    except NoxyardError as error:
        said.append(str(error))
    yield from (labelled("shared", text) for text in call.secrets.mask(said))


def _network(reach: Reach | None) -> str:
    if reach is None:
        return "not used, as --offline asks"
    states = {"the package index": reach.index, "the model hub": reach.hub}
    return ", ".join(
        f"{name} {'answers' if up else 'does not answer'}" for name, up in states.items()
    )


def _docker(facts: Facts) -> str:
    if (daemon := facts.docker) is None:
        return facts.docker_problem
    name = f"Podman {daemon.version}" if daemon.podman else daemon.version
    name += " (rootless)" if daemon.rootless else ""
    return f"{name}, {daemon.system} {daemon.machine}, {size_text(daemon.memory)} of memory"


def _folder(path: Path) -> str:
    try:
        disk = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists()))
    except (OSError, StopIteration):
        return f"{path} (out of reach)"
    return f"{path} ({size_text(disk.free)} free)"


def _pipelines(call: Invocation) -> list[Pipeline]:
    """Return this noxfile's pipelines, with its own first."""
    built_in = {
        catalog.nox_name(name): name
        for name, at in catalog.SESSIONS.items()
        if at.module.startswith("pipelines.")
    }
    names = [*catalog.OWN, *(built_in[name] for name in call.shared.sessions if name in built_in)]
    return list(map(catalog.load, dict.fromkeys(names)))


class _Examiner:
    """Plans sessions as dry runs, which clone nothing, and finds what each of them lacks."""

    def __init__(self, call: Invocation, reach: Reach | None) -> None:
        self._reach = reach
        self._call = Invocation(call.request.replace(dry_run=True), call.shared)
        self._call.checkouts = self._checkouts = _WatchedCheckouts(self._call)

    def check(self, pipeline: Pipeline) -> Iterator[Diagnosis]:
        """Yield one finding for each profile, or one for each variant where those differ."""
        asked = self._call.request.profile
        for profile in [asked] if asked and asked in pipeline.forms else pipeline.forms:
            found = [self._diagnose(pipeline, profile, e) for e in pipeline.variants or [None]]
            if len({each.missing_checkout or str(each.problems) for each in found}) == 1:
                found = [found[0]._replace(session=catalog.nox_name(pipeline.name))]
            yield from found

    def _diagnose(self, pipeline: Pipeline, profile: str | None, variant: str | None) -> Diagnosis:
        title = session_title(catalog.nox_name(pipeline.name), variant)
        try:
            plan = self._call.plan(pipeline, profile, variant)
            for checkout in plan.checkouts:
                if kind := self._checkouts.missing.get(checkout.root.name):
                    return Diagnosis(title, profile, plan.problems, kind)
            unreachable = self._reach.problems(plan) if self._reach else ()
            return Diagnosis(title, profile, [*run.problems(plan), *unreachable])
        except NoxyardError as error:
            return Diagnosis(title, profile, [error])


def _without_checkout(findings: list[Diagnosis]) -> Iterator[Line]:
    """Yield one line for each project that has sessions here but no checkout."""
    groups: dict[CheckoutKind, list[Diagnosis]] = {}
    for finding in findings:
        if finding.missing_checkout:
            groups.setdefault(finding.missing_checkout, []).append(finding)
    if groups:
        yield Line()
        how = " (pass --source DIR, or set the key in noxyard.toml)"
        yield Line([("Sessions that need a checkout", "bold")], [(how, "dim")])
    heads = summary.columns([(kind.title, f"sources.{kind.name}") for kind in groups])
    for (title, key), group in zip(heads, groups.values(), strict=True):
        yield Line([(f"  {title}", "bold"), (key, "dim")], [(_names(group), "")])


def _names(findings: list[Diagnosis]) -> str:
    """List the sessions with their profiles, as in `smoke, whisper (lite, full)`."""
    profiles: dict[str, list[str]] = {}
    for each in findings:
        profiles.setdefault(each.session, []).extend(filter(None, [each.profile]))
    return ", ".join(f"{name} ({', '.join(p)})" if p else name for name, p in profiles.items())


def _sessions(findings: list[Diagnosis], call: Invocation) -> Iterator[Line]:
    """List the sessions. Each thing that is missing is described once, under a number."""
    remedies: dict[str, str] = {}
    for finding in findings:
        for problem in finding.problems:
            remedies.setdefault(problem.message, problem.remedy)
    numbers = {message: str(number) for number, message in enumerate(remedies, 1)}

    ready_first = sorted(findings, key=lambda each: bool(each.problems))
    names = summary.columns([(each.session, each.profile or "") for each in ready_first])
    if findings:
        yield Line()
        yield Line([("Sessions", "bold")])
    for finding, (session, profile) in zip(ready_first, names, strict=True):
        lacks = ", ".join(sorted((numbers[each.message] for each in finding.problems), key=int))
        state = ("  not ready  ", "yellow") if lacks else ("  ready      ", "green")
        yield Line([state, (session, "bold"), (profile, "")], [(lacks and f"see {lacks}", "dim")])
    if remedies:
        yield Line()
        yield Line([("What is missing", "bold")])
    for message, remedy in remedies.items():
        cause, cure = call.secrets.mask([message, remedy])
        yield Line([(f"  {numbers[message]:>2}. ", "yellow")], [(f"{cause}\n", ""), (cure, "dim")])
