"""What a workflow must satisfy, so that a mistake shows here and not after a push."""

from __future__ import annotations

import dataclasses
import graphlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from noxyard.errors import NoxyardError, did_you_mean
from noxyard.workflows import jobs, legs, order
from noxyard.workflows.declaration import Job, Workflow

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_REF = re.compile(r"[\w./+-]+\*?|\*")


def check(workflow: Workflow, sessions: Collection[str]) -> None:
    """Raise for everything that is wrong with `workflow`, whose jobs may call `sessions`."""
    _refuse(workflow, list(_shape_faults(workflow, "it")))
    _refuse(workflow, [f"Job {j.name} {fault}" for j in workflow.jobs for fault in _leg_faults(j)])
    _refuse(workflow, list(dict.fromkeys(_faults(workflow, sessions))))


def check_gives(workflow: Workflow, job: Job, made: Collection[str]) -> None:
    """Raise if `job` uploads an artifact that is not among those `made` by its sessions."""
    faults = []
    for artifact in jobs.gives(job):
        pattern = legs.filled(artifact.name, lambda key: "*")
        if not any(fnmatchcase(name, pattern) for name in made):
            advice = did_you_mean(artifact.name, made) or f"They make {', '.join(made) or 'none'}."
            faults.append(f"Job {job.name} gives {artifact.name}, which its sessions do not make.")
            faults.append(advice)
    _refuse(workflow, faults)


def _refuse(workflow: Workflow, faults: Sequence[str]) -> None:
    if faults:
        raise NoxyardError(
            f"Workflow {workflow.name}: {' '.join(faults)}", "Correct it in the noxfile."
        )


def _shape_faults(value: object, where: str) -> Iterator[str]:
    """Finds text where a list belongs, and text that a CI system would evaluate."""
    if isinstance(value, str):
        if "${{" in value or "$(" in value or "$[" in value:
            yield f"{where} holds {value!r}, which a CI system would evaluate; use a Parameter."
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            inner = getattr(value, field.name)
            if str(field.type).startswith("Sequence") and not isinstance(inner, list | tuple):
                yield f"`{field.name}` must be a list."
            elif field.name != "concurrency":
                yield from _shape_faults(inner, f"`{field.name}`")
    elif isinstance(value, Mapping | Sequence):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _shape_faults(each, where)


def _leg_faults(job: Job) -> Iterator[str]:
    if not _is_matrix(job.matrix):
        yield (
            "needs a `matrix` that maps names to lists, or is a list of mappings. Its names may"
            " hold letters, digits and `_`; write a version such as 3.10 as text."
        )
        return
    if job.legs and job.matrix:
        yield "has both `legs` and a `matrix`."
    used = set(legs.PLACE.findall(repr(job)))
    if used and not legs.has_legs(job):
        yield "uses {leg...}, but has no `legs` or `matrix`."
    if job.legs and legs.PLACE.search(f"{job.sessions}{job.arguments}{job.pool}{job.python}"):
        yield "may use {leg...} in its call, pool or Python only with a `matrix`."
    ids = [leg["id"] for leg in legs.fixed(job)]
    for leg in legs.fixed(job):
        if not legs.ID.fullmatch(leg["id"]) or ids.count(leg["id"]) > 1:
            yield f"needs a unique `id` of letters, digits and `_` for its leg {leg}."
            return
        if missing := sorted(used - leg.keys()):
            yield f"uses {{leg.{missing[0]}}}, which its leg {leg['id']} lacks."
            return


def _is_matrix(matrix: object) -> bool:
    if isinstance(matrix, Mapping):
        if not all(isinstance(each, list | tuple) and each for each in matrix.values()):
            return False
        matrix = [{key: value} for key, values in matrix.items() for value in values]
    return isinstance(matrix, list | tuple) and all(
        isinstance(row, Mapping)
        and all(_IDENTIFIER.fullmatch(str(k)) and isinstance(v, str | int) for k, v in row.items())
        for row in matrix
    )


def _faults(workflow: Workflow, sessions: Collection[str]) -> Iterator[str]:
    if not _FILE_NAME.fullmatch(workflow.name):
        yield "Its name must suit a file: letters, digits, `_`, `.` and `-`."
    if not workflow.jobs:
        yield "It has no jobs."
    job_names = [job.name for job in workflow.jobs]
    job_names += [f"{job.name}_approval" for job in workflow.jobs if job.approval]
    for names in (job_names, [each.name for each in workflow.parameters]):
        for name in dict.fromkeys(names):
            if names.count(name) > 1:
                yield f"The name {name} is used twice."
            if not _IDENTIFIER.fullmatch(name):
                yield f"The name {name!r} may hold only letters, digits and `_`."
    yield from _start_faults(workflow)
    for job in workflow.jobs:
        faults = [*_call_faults(job, sessions), *_artifact_faults(workflow, job)]
        faults += _condition_faults(workflow, job)
        yield from (f"Job {job.name} {fault}" for fault in faults)
    try:
        waits = {job.name: order.needs(workflow, job) for job in workflow.jobs}
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        yield f"Its jobs wait for each other: {' -> '.join(error.args[1])}."


def _start_faults(workflow: Workflow) -> Iterator[str]:
    takes_inputs = workflow.manual or workflow.reusable
    if not (takes_inputs or jobs.starts_itself(workflow)):
        yield "Nothing starts it."
    if workflow.reusable and jobs.starts_itself(workflow):
        yield "A reusable workflow has no triggers; its caller has."
    if workflow.parameters and not takes_inputs:
        yield "Parameters need `manual` or `reusable`."
    if workflow.pull_request and workflow.pull_request.tags:
        yield "Pull requests have no tags."
    for cron in workflow.schedule:
        if len(cron.split()) != 5:
            yield f"The schedule {cron!r} does not have cron's five fields."
    for parameter in workflow.parameters:
        if parameter.choices and parameter.default not in (*parameter.choices, None):
            yield f"The default of {parameter.name} is not among its choices."
        if parameter.default is None and jobs.starts_itself(workflow):
            yield f"{parameter.name} needs a default, for runs that nobody starts by hand."
    if workflow.earlier_run:
        kinds = {each.name: jobs.kind(each) for each in workflow.parameters}
        switch, run = map(kinds.get, workflow.earlier_run)
        if switch != "boolean" or run not in ("number", "string"):
            yield "`earlier_run` must name a boolean parameter, then one for the run's id."


def _call_faults(job: Job, sessions: Collection[str]) -> Iterator[str]:
    for leg in legs.expanded(job):
        for session in jobs.sessions(leg):
            if (name := session.partition("(")[0]) not in sessions:
                nearest = did_you_mean(name, sessions)
                yield f"calls {name}, which the noxfile lacks. {nearest}".strip()
    if not jobs.sessions(job):
        yield "calls no session."
    if job.profile not in ("full", "lite", None):
        yield "must name its profile: full or lite."
    if job.timeout_minutes < 1:
        yield "needs a timeout of a minute or more."


def _artifact_faults(workflow: Workflow, job: Job) -> Iterator[str]:
    others = [leg for each in workflow.jobs if each is not job for leg in legs.expanded(each)]
    given = [jobs.upload_name(each) for other in others for each in jobs.gives(other)]
    for name in (name for leg in legs.expanded(job) for name in jobs.takes(leg)):
        if not order.givers(workflow, job, name):
            yield f"takes {name}, which no other job hands on. {did_you_mean(name, given)}".strip()
    artifacts = [artifact for leg in legs.expanded(job) for artifact in jobs.gives(leg)]
    own = [jobs.upload_name(each) for each in artifacts]
    for artifact, name in zip(artifacts, own, strict=True):
        if not all(_FILE_NAME.fullmatch(legs.PLACE.sub("x", n)) for n in (name, artifact.name)):
            yield f"gives {name!r}; a name may hold only letters, digits, `_`, `.` and `-`."
        if (job.legs and not legs.PLACE.search(name)) or (job.matrix and own.count(name) > 1):
            yield f"has legs that would all upload {name}; put {{leg.id}} in the name."
        if not job.legs and name in given:
            yield f"uploads {name}, and so does another job."


def _condition_faults(workflow: Workflow, job: Job) -> Iterator[str]:
    others = [each.name for each in workflow.jobs if each is not job]
    if job.legs and job.legs[0] not in others:
        yield f"takes its legs from {job.legs[0]}, which is not another job."
    for name in job.needs:
        if name not in others:
            yield f"needs {name}, which is not another job. {did_you_mean(name, others)}".strip()
    for field, refs in (("only_on", job.only_on), ("only_on_tags", job.only_on_tags)):
        for ref in refs:
            if not _REF.fullmatch(ref):
                yield f"has {ref!r} in `{field}`; only a last `*` is understood."
    if job.or_if and not ((job.only_on or job.only_on_tags) and _IDENTIFIER.fullmatch(job.or_if)):
        yield "needs `only_on` or `only_on_tags`, and a plain name in `or_if`."
    texts = [each.name for each in workflow.parameters if jobs.kind(each) == "string"]
    if job.or_with and not (job.only_on or job.only_on_tags):
        yield "needs `only_on` or `only_on_tags` for its `or_with`."
    if not isinstance(job.or_with, Mapping) or not all(
        name in texts and isinstance(text, str) and "'" not in text
        for name, text in job.or_with.items()
    ):
        yield "needs an `or_with` that maps text parameters to texts with no `'`."
    if job.only_if and not jobs.has_switch(workflow, job.only_if):
        yield f"has {job.only_if} in `only_if`, which is not a boolean parameter."
    if job.approval and job.legs:
        yield "cannot have both `legs` and an `approval`; let it need a job that has the approval."
