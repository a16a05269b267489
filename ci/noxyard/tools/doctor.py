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
from noxyard.core.plan import Inputs, Plan
from noxyard.core.report import console, summary
from noxyard.core.report.summary import Line, command_line, labelled
from noxyard.core.run import Invocation
from noxyard.core.settings import Packages
from noxyard.errors import NoxyardError

_REMEDY = "Connect this machine, or bring what it needs with --prefetch and --offline."


@dataclass(frozen=True)
class Reach:
    """Whether the places that plans fetch from answer."""

    index: bool
    hub: bool

    @classmethod
    def probe(cls, inputs: Inputs) -> Reach:
        """Ask the package index and the model hub once each, and no other host."""
        packages = inputs.config.apply(Packages())
        url = next(iter(indexes.Indexes.of(packages, inputs.invoked_from).urls), "")
        hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        network = inputs.config.apply(Downloads()).network()
        asking = Task(lambda: not _on("HF_HUB_OFFLINE") and network.answers(hub))
        if is_remote(url):
            index = not _on("UV_OFFLINE") and indexes.package_network(network).answers(url)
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


def _on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


_FIRST_TO_TRY = ("build_wheel_cpu", "smoke", "whisper")


class Diagnosis(NamedTuple):
    session: str
    profile: str | None
    problems: list[NoxyardError]


def doctor(call: Invocation) -> None:
    """Describe this machine, and check each session's plans as preflight would."""
    reach = None if call.inputs.offline else Reach.probe(call.inputs)
    # A dry run clones nothing.
    dry_run = Invocation(call.request.replace(dry_run=True), call.shared)
    findings = [each for pipeline in _pipelines(call) for each in _check(dry_run, pipeline, reach)]
    console.show([*_verdict(findings, call), Line()])
    console.show([*_machine(call), labelled("network", _network(reach)), *_shared_cache(call)])
    console.show([Line(), *_sessions(findings, call)])


def _verdict(findings: list[Diagnosis], call: Invocation) -> Iterator[Line]:
    """Yield what can run now, and the one command to try next."""
    ready = [each for each in findings if not each.problems]
    if not ready:
        yield Line([("No session is ready yet.", "bold yellow")])
        counts = Counter(str(problem) for each in findings for problem in each.problems)
        yield from (labelled("first", call.secrets.mask(each)) for each, _ in counts.most_common(1))
        return
    profiles: dict[str, list[str]] = {}
    for each in ready:
        profiles.setdefault(each.session, []).extend(filter(None, [each.profile]))
    names = (f"{name} ({', '.join(its)})" if its else name for name, its in profiles.items())
    yield Line([("Ready now: ", "bold green")], [(", ".join(names), "")])
    # A team's own pipeline first: the noxfile is there for it.
    order = [*catalog.OWN, *_FIRST_TO_TRY, *profiles]
    best = min(ready, key=lambda each: order.index(each.session))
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


def _pipelines(call: Invocation) -> Iterator[Pipeline]:
    """Yield this noxfile's pipelines, a team's own among them."""
    built_in = {name for name, at in catalog.SESSIONS.items() if at.module.startswith("pipelines.")}
    return (
        catalog.load(name) for name in call.shared.sessions if name in {*built_in, *catalog.OWN}
    )


def _check(call: Invocation, pipeline: Pipeline, reach: Reach | None) -> Iterator[Diagnosis]:
    """Yield one finding for each profile, or one for each variant where those differ."""
    asked = call.request.profile
    for profile in [asked] if asked and asked in pipeline.forms else pipeline.forms:
        found = {
            each: _problems(call, pipeline, profile, each, reach)
            for each in pipeline.variants or [None]
        }
        if len({tuple(map(str, problems)) for problems in found.values()}) == 1:
            yield Diagnosis(pipeline.name, profile, next(iter(found.values())))
        else:
            for variant, problems in found.items():
                yield Diagnosis(f"{pipeline.name}({variant})", profile, problems)


def _problems(
    call: Invocation,
    pipeline: Pipeline,
    profile: str | None,
    variant: str | None,
    reach: Reach | None,
) -> list[NoxyardError]:
    try:
        plan = call.plan(pipeline, profile, variant)
        return [*run.problems(plan), *(reach.problems(plan) if reach else ())]
    except NoxyardError as error:
        return [error]


def _sessions(findings: list[Diagnosis], call: Invocation) -> Iterator[Line]:
    """List the sessions. What many of them lack is told once, under a number."""
    remedies: dict[str, str] = {}
    for finding in findings:
        for problem in finding.problems:
            remedies.setdefault(problem.message, problem.remedy)
    numbers = {message: str(number) for number, message in enumerate(remedies, 1)}

    ready_first = sorted(findings, key=lambda each: bool(each.problems))
    names = summary.columns([(each.session, each.profile or "") for each in ready_first])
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
