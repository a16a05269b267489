"""Interprets and checks a workflow's jobs, in the ways that both CI systems share."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from noxyard.core.config import leaves, load_table, table_names
from noxyard.core.pipelines import Pipeline
from noxyard.core.report import dialect
from noxyard.core.request import JOB_PARAMETER, JOB_SETTING
from noxyard.core.run import find_in_nox
from noxyard.core.text import fits
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.workflows.declaration import Artifact, Cache, Job, Parameter, Pool, Workflow

# A job's legs: the fixed ones of its `matrix`, and the `{leg.KEY}` places that they fill.

T = TypeVar("T")

LEG_PLACE = re.compile(r"\{leg\.(\w+)\}")
LEG_ID = re.compile(r"[A-Za-z]\w{0,99}", re.ASCII)
"""What Azure allows as the name of a matrix's entry."""


def as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def has_legs(job: Job) -> bool:
    return bool(job.legs or job.matrix)


def output_name(machine: str) -> str:
    """Return the name of the job output that lists a machine's legs."""
    return "legs_" + re.sub(r"\W", "_", machine)


def fixed_legs(job: Job) -> list[dict[str, str]]:
    """Return the legs of the job's `matrix`, each with an `id`."""
    rows = job.matrix or ()
    if isinstance(rows, Mapping):
        rows = [dict(zip(rows, each, strict=True)) for each in itertools.product(*rows.values())]
    texts = [{key: as_text(value) for key, value in row.items()} for row in rows]
    return [{"id": _id(row), **row} for row in texts]


def _id(row: Mapping[str, str]) -> str:
    name = "_".join(row.values())
    if not name[:1].isalpha():
        name = f"{next(iter(row), 'leg')}_{name}"
    return re.sub(r"\W+", "_", name, flags=re.ASCII)


def filled_in(value: T, leg: Callable[[str], str]) -> T:
    """Copy a text, list, mapping or dataclass, replacing each `{leg.KEY}` with `leg(KEY)`."""
    result: Any = value
    if isinstance(value, str):
        result = LEG_PLACE.sub(lambda found: leg(found[1]), value)
    elif isinstance(value, list | tuple):
        result = type(value)(filled_in(each, leg) for each in value)
    elif isinstance(value, Mapping):
        result = {key: filled_in(each, leg) for key, each in value.items()}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = dataclasses.replace(value, **filled_in(vars(value), leg))
    return result  # type: ignore[no-any-return]


def expanded_legs(job: Job) -> list[Job]:
    """Return the job as each leg of its `matrix` runs it, or just the job if it has no matrix."""
    return [filled_in(job, leg.__getitem__) for leg in fixed_legs(job)] or [job]


def all_legs(workflow: Workflow) -> list[Job]:
    return [leg for job in workflow.jobs for leg in expanded_legs(job)]


# Which jobs of a workflow wait for which, and what must have passed before each starts.


def _offered_artifacts(job: Job) -> list[str]:
    """Return the names under which other jobs can take this job's artifacts."""
    artifacts = (artifact for leg in expanded_legs(job) for artifact in gives(leg))
    return [upload_name(each) for each in artifacts if not each.on_failure]


def givers(workflow: Workflow, job: Job, pattern: str) -> list[str]:
    """Return the other jobs that upload an artifact whose name matches `pattern`."""
    return [
        other.name
        for other in workflow.jobs
        if other.name != job.name
        and any(fnmatchcase(name, pattern) for name in _offered_artifacts(other))
    ]


def _all_givers(workflow: Workflow, job: Job) -> list[str]:
    patterns = (pattern for leg in expanded_legs(job) for pattern in takes(leg))
    return [name for pattern in patterns for name in givers(workflow, job, pattern)]


def needs(workflow: Workflow, job: Job) -> list[str]:
    """Return the jobs to wait for. An uploader that a needed job waits for is not repeated."""
    source = [job.legs[0]] if job.legs else []
    needed = (each for each in workflow.jobs if each.name in job.needs)
    done = {name for each in needed for name in _all_givers(workflow, each)}
    from_givers = (name for name in _all_givers(workflow, job) if name not in done)
    return list(dict.fromkeys([*source, *job.needs, *from_givers]))


def hands_on(workflow: Workflow, job: Job) -> bool:
    """Return whether another job takes one of this job's artifacts."""
    return any(job.name in _all_givers(workflow, other) for other in workflow.jobs)


def gathers(job: Job) -> bool:
    """Return whether the job takes artifacts by pattern, and so runs even if some are missing."""
    return any("*" in name for name in job.takes)


def may_take_earlier(workflow: Workflow, job: Job) -> bool:
    return bool(workflow.earlier_run and takes(job))


def may_follow_a_skip(workflow: Workflow, job: Job) -> bool:
    """Return whether the job should run although a job before it, at any distance, was skipped.

    Both systems' default condition looks at all of those jobs, so such a job needs its own.
    """
    if gathers(job) or may_take_earlier(workflow, job):
        return True
    before = needs(workflow, job)
    return any(may_follow_a_skip(workflow, each) for each in workflow.jobs if each.name in before)


def must_pass(workflow: Workflow, job: Job) -> list[str]:
    """Return the jobs whose results the job's condition has to name."""
    if gathers(job) or may_take_earlier(workflow, job):
        return list(job.needs)
    return needs(workflow, job) if may_follow_a_skip(workflow, job) else []


# What a job's fields mean, whichever system runs it.

_HOSTED = re.compile(r"(ubuntu|windows|macos)-(latest|\d+(\.\d+)?)(-arm|-intel)?", re.IGNORECASE)


def command(words: Sequence[str]) -> str:
    """Quote a command so that bash, PowerShell and cmd all read it alike."""
    for word in words:
        if not word or re.search(r'["`$%\\\x00-\x1f]', word):
            raise NoxyardError(
                f"{word!r} cannot stand in a CI command line: shells would read it differently.",
                "Pass it as a setting, or through the job's `variables`.",
            )
    plain = re.compile(r"(-{1,2}[\w-]*|[\w./][\w./:+@=-]*)")
    return " ".join(word if plain.fullmatch(word) else f'"{word}"' for word in words)


def variable(setting: str, text: str, prefix: str = JOB_SETTING) -> tuple[str, str]:
    """Return the name and value of a variable that does what `--set SETTING=TEXT` does.

    It is the setting's own variable, unless that would lose a part of the key, or an empty text.
    """
    table, name = setting.partition(".")[0], _in_capitals(setting)
    keys = dict(leaves(load_table(table), table)) if table in table_names() else {}
    if text and [key for key in keys if _in_capitals(key) == name] == [setting]:
        return f"NOXYARD_{name}", text
    return f"{prefix}{name}_{zlib.crc32(setting.encode()):08X}", f"{setting}={text}"


def parameter_variables(workflow: Workflow, value: Callable[[Parameter], str]) -> dict[str, str]:
    named = (each for each in workflow.parameters if each.setting)
    return dict(variable(each.setting, value(each), JOB_PARAMETER) for each in named)


def _in_capitals(setting: str) -> str:
    return re.sub(r"\W", "_", setting, flags=re.ASCII).upper()


def kind(parameter: Parameter) -> str:
    if isinstance(parameter.default, bool):
        return "boolean"
    return "number" if isinstance(parameter.default, int) else "string"


def is_hosted(pool: str, job: Job) -> bool:
    """Return whether `pool` names a hosted image, in every leg of the job's matrix."""
    names = [filled_in(pool, leg.__getitem__) for leg in fixed_legs(job)] or [pool]
    hosted = {bool(_HOSTED.fullmatch(name)) for name in names}
    if len(hosted) > 1:
        raise NoxyardError(
            f"The legs of job {job.name} run on both hosted images and pools of your own.",
            "Make it two jobs: Azure names the two kinds under different keys.",
        )
    return hosted.pop()


def pool(job: Job) -> Pool:
    if isinstance(job.pool, Pool):
        return job.pool
    labels = [job.pool] if is_hosted(job.pool, job) else ["self-hosted", job.pool]
    return Pool(github=labels, azure=job.pool)


def starts_itself(workflow: Workflow) -> bool:
    return bool(workflow.push or workflow.pull_request or workflow.schedule)


def ref_tests(job: Job, is_ref: str, ref_starts: str) -> list[str]:
    """Return a test for each branch and tag that the job runs on, from one of the two templates."""
    refs = [f"refs/heads/{branch}" for branch in job.only_on]
    refs += [f"refs/tags/{tag}" for tag in job.only_on_tags]
    return [
        (ref_starts if ref.endswith("*") else is_ref).format(f"'{ref.rstrip('*')}'") for ref in refs
    ]


def has_switch(workflow: Workflow, name: str) -> bool:
    return any(each.name == name and kind(each) == "boolean" for each in workflow.parameters)


def cache_name(cache: Cache) -> str:
    return cache.name.replace("*", "").strip("-") or "folders"


def cache_path(cache_dir: str, cache: Cache) -> str:
    return f"{cache_dir}/folders/{cache.name}".rstrip("/")


def job_sessions(job: Job) -> list[str]:
    return [job.sessions] if isinstance(job.sessions, str) else list(job.sessions)


def takes(job: Job) -> list[str]:
    """Return the artifacts that the job downloads, its wheel's first."""
    published = job.wheel.partition(":")[0] in ("", "pypi", "git")
    return list(dict.fromkeys([*([] if published else [job.wheel]), *job.takes]))


def gives(job: Job) -> list[Artifact]:
    return [Artifact(each) if isinstance(each, str) else each for each in job.gives]


def upload_name(artifact: Artifact) -> str:
    return artifact.upload_as or artifact.name


# What a workflow must satisfy, so that a mistake shows here and not after a push.

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_REF = re.compile(r"[\w./+-]+\*?|\*")


def check_workflow(workflow: Workflow, sessions: Collection[str]) -> None:
    """Raise for everything that is wrong with `workflow`, whose jobs may call `sessions`."""
    _refuse(workflow, list(_shape_faults(workflow, "it")))
    _refuse(workflow, [f"Job {j.name} {fault}" for j in workflow.jobs for fault in _leg_faults(j)])
    _refuse(workflow, list(dict.fromkeys(_faults(workflow, sessions))))


def check_gives(workflow: Workflow, job: Job, made: Collection[str]) -> None:
    """Raise if `job` uploads an artifact that is not among those `made` by its sessions."""
    faults = []
    for artifact in gives(job):
        pattern = filled_in(artifact.name, lambda key: "*")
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
    """Find text where a list belongs, and text that a CI system would evaluate."""
    if isinstance(value, str):
        if "${{" in value or "$(" in value or "$[" in value:
            yield f"{where} holds {value!r}, which a CI system would evaluate; use a Parameter."
    elif isinstance(value, set | frozenset):
        yield f"{where} must be a list."
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            inner = getattr(value, field.name)
            if str(field.type).startswith("Sequence") and not fits(inner, list):
                yield f"`{field.name}` must be a list."
            elif field.name != "concurrency":
                yield from _shape_faults(inner, f"`{field.name}`")
    elif isinstance(value, Mapping | Sequence):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _shape_faults(each, where)


_Name = Annotated[str, Meta(pattern=rf"\A(?:{_IDENTIFIER.pattern})\Z")]
_Value = str | int | bool
_Matrix = dict[_Name, Annotated[list[_Value], Meta(min_length=1)]] | list[dict[_Name, _Value]]


def _leg_faults(job: Job) -> Iterator[str]:
    if not fits(job.matrix, _Matrix):
        yield (
            "needs a `matrix` that maps names to lists, or is a list of mappings. Its names may"
            " hold letters, digits and `_`; write a version such as 3.10 as text."
        )
        return
    if job.legs and job.matrix:
        yield "has both `legs` and a `matrix`."
    used = set(LEG_PLACE.findall(repr(job)))
    if used and not has_legs(job):
        yield "uses {leg...}, but has no `legs` or `matrix`."
    if job.legs and LEG_PLACE.search(
        f"{job.sessions}{job.build}{job.arguments}{job.pool}{job.python}"
    ):
        yield "may use {leg...} in its call, pool or Python only with a `matrix`."
    ids = [leg["id"] for leg in fixed_legs(job)]
    for leg in fixed_legs(job):
        if not LEG_ID.fullmatch(leg["id"]) or ids.count(leg["id"]) > 1:
            yield f"needs a unique `id` of letters, digits and `_` for its leg {leg}."
            return
        if missing := sorted(used - leg.keys()):
            yield f"uses {{leg.{missing[0]}}}, which its leg {leg['id']} lacks."
            return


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
        waits = {job.name: needs(workflow, job) for job in workflow.jobs}
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        yield f"Its jobs wait for each other: {' -> '.join(error.args[1])}."


def _start_faults(workflow: Workflow) -> Iterator[str]:
    takes_inputs = workflow.manual or workflow.reusable
    if not (takes_inputs or starts_itself(workflow)):
        yield "Nothing starts it."
    if workflow.reusable and starts_itself(workflow):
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
        if parameter.default is None and starts_itself(workflow):
            yield f"{parameter.name} needs a default, for runs that nobody starts by hand."
    if workflow.earlier_run:
        kinds = {each.name: kind(each) for each in workflow.parameters}
        switch, run = map(kinds.get, workflow.earlier_run)
        if switch != "boolean" or run not in ("number", "string"):
            yield "`earlier_run` must name a boolean parameter, then one for the run's id."


def _call_faults(job: Job, sessions: Collection[str]) -> Iterator[str]:
    for leg in expanded_legs(job):
        for session in job_sessions(leg):
            if (name := session.partition("(")[0]) not in sessions:
                nearest = did_you_mean(name, sessions)
                yield f"calls {name}, which the noxfile lacks. {nearest}".strip()
            elif job.profile == "" and _has_profiles(name):
                yield f'calls {name}, which has profiles, so it needs profile="full" or "lite".'
    if not job_sessions(job):
        yield "calls no session."
    if job.profile not in ("full", "lite", "", None):
        yield "must name its profile: full or lite."
    if job.timeout_minutes < 1:
        yield "needs a timeout of a minute or more."


def _has_profiles(session: str) -> bool:
    found = find_in_nox(session)
    return isinstance(found, Pipeline) and None not in found.forms


def _artifact_faults(workflow: Workflow, job: Job) -> Iterator[str]:
    others = [leg for each in workflow.jobs if each is not job for leg in expanded_legs(each)]
    given = [upload_name(each) for other in others for each in gives(other)]
    for name in (name for leg in expanded_legs(job) for name in takes(leg)):
        if not givers(workflow, job, name):
            yield f"takes {name}, which no other job hands on. {did_you_mean(name, given)}".strip()
    artifacts = [artifact for leg in expanded_legs(job) for artifact in gives(leg)]
    own = [upload_name(each) for each in artifacts]
    for artifact, name in zip(artifacts, own, strict=True):
        if not all(_FILE_NAME.fullmatch(LEG_PLACE.sub("x", n)) for n in (name, artifact.name)):
            yield f"gives {name!r}; a name may hold only letters, digits, `_`, `.` and `-`."
        if (job.legs and not LEG_PLACE.search(name)) or (job.matrix and own.count(name) > 1):
            remedy = f'noxyard.Artifact("{artifact.name}", upload_as="{name}-{{leg.id}}")'
            yield f"has legs that would all upload {name}; give it as {remedy}."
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
    texts = [each.name for each in workflow.parameters if kind(each) == "string"]
    if job.or_with and not (job.only_on or job.only_on_tags):
        yield "needs `only_on` or `only_on_tags` for its `or_with`."
    if not isinstance(job.or_with, Mapping) or not all(
        name in texts and isinstance(text, str) and "'" not in text
        for name, text in job.or_with.items()
    ):
        yield "needs an `or_with` that maps text parameters to texts with no `'`."
    if job.only_if and not has_switch(workflow, job.only_if):
        yield f"has {job.only_if} in `only_if`, which is not a boolean parameter."
    if job.approval and job.legs:
        yield "cannot have both `legs` and an `approval`; let it need a job that has the approval."


# Hands a matrix that a session worked out to the CI jobs that run it.


def fan_out(legs: Iterable[Mapping[str, str]]) -> None:
    """Start each `Job(legs=(THIS_JOB, machine))` once for each leg with that `machine`.

    A leg also needs a unique `id`. Outside CI the legs are only checked.
    """
    by_machine: dict[str, dict[str, Mapping[str, str]]] = {}
    for leg in legs:
        name, taken = leg.get("id", ""), (key for each in by_machine.values() for key in each)
        if not LEG_ID.fullmatch(name) or name in taken or not leg.get("machine"):
            raise NoxyardError(
                f"The leg {dict(leg)} cannot be a CI job.",
                "Give it a `machine`, and a unique `id` of letters, digits and `_`.",
            )
        by_machine.setdefault(leg["machine"], {})[name] = leg
    if not (system := dialect.detect()):
        return
    for machine, named in by_machine.items():
        matrix: object = [dict(leg) for leg in named.values()]
        if isinstance(system, dialect.Azure):
            # These become variables, where a plain `os` would replace Windows' own.
            matrix = {name: {f"leg_{k}": v for k, v in leg.items()} for name, leg in named.items()}
        system.set_output(output_name(machine), json.dumps(matrix, separators=(",", ":")))
