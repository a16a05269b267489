"""Renders a workflow for Azure Pipelines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from noxyard.core.records import FETCHED, FETCHED_FROM, REPORTS_ARTIFACT, RESULTS_FOLDER
from noxyard.errors import NoxyardError
from noxyard.workflows import jobs
from noxyard.workflows.declaration import Cache, Job, Parameter, Trigger, Workflow
from noxyard.workflows.jobs import as_text, filled_in, fixed_legs, output_name
from noxyard.workflows.project import CACHE_DIR, CACHE_PUSH, SHARED_INPUTS, JobCall, Project
from noxyard.workflows.site import (
    Native,
    OneLine,
    SiteAdditions,
    expression,
    merged,
    without_empty,
    workflow_keys,
)

# The tools folder outlives a job on a self-hosted agent, and the environments with it.
DEFAULT_CACHE_DIR = "$(Agent.ToolsDirectory)/noxyard"
_SOURCES = "$(System.DefaultWorkingDirectory)"


def _given(name: str) -> str:
    return expression(f"parameters.{name}")


def task(kind: str, title: str, inputs: Native) -> Native:
    return {"task": kind, "displayName": title, "inputs": inputs}


def download_step(project: Project, name: str, from_run: str) -> Native:
    """Download an artifact. `from_run` is an expression for an earlier run's id, or empty."""
    folder = f"{_SOURCES}/{project.path('incoming')}"
    inputs: Native = {"artifactName": name, "targetPath": f"{folder}/{name}"}
    if "*" in name:
        inputs = {"itemPattern": f"{name}/**", "targetPath": folder}
    if from_run:
        inputs[expression(f"if {from_run}")] = {
            "buildType": "specific",
            "project": "$(System.TeamProjectId)",
            "definition": "$(System.DefinitionId)",
            "buildVersionToDownload": "specific",
            "pipelineId": expression(from_run),
        }
    return task("DownloadPipelineArtifact@2", f"Download {name}", inputs)


def cache_step(path: str, owner: str, name: str, key_files: Sequence[str] = ()) -> Native:
    # In a key, a quoted part is literal. An unquoted part with a dot names a file to hash.
    start = f'noxyard | "{owner}" | "{name}"'
    end = key_files or ['"$(Build.BuildId)-$(System.JobAttempt)"']
    inputs = {"key": " | ".join([start, *end]), "restoreKeys": start, "path": path}
    # The task fails at the job's end when the session had no reason to make the folder.
    return task("Cache@2", f"Cache {name}", inputs) | {"continueOnError": True}


def _without_patterns(caches: Sequence[Cache]) -> list[Cache]:
    """Replace the caches whose names are patterns with one for all folders."""
    plain = [each for each in caches if "*" not in each.name]
    files = {file: None for each in caches if each not in plain for file in each.key_files}
    return plain if len(plain) == len(caches) else [*plain, Cache(key_files=list(files))]


def upload_step(name: str, folder: str, on_failure: bool) -> Native:
    # A name can be published only once in a run, so a retry needs another.
    inputs = {
        "artifact": f"{name}-$(System.JobAttempt)" if on_failure else name,
        "targetPath": f"{_SOURCES}/{folder}",
    }
    step = task("PublishPipelineArtifact@1", f"Upload {name}", inputs)
    # A job that failed early has nothing to upload, and that is no second failure.
    return step | ({"condition": "always()", "continueOnError": True} if on_failure else {})


def steps_template(project: Project) -> Native:
    """Return the template of steps: all that a job does, with places for steps of the job's own."""
    defaults = {"python": project.python, "cache_dir": DEFAULT_CACHE_DIR}
    parameters = [
        OneLine(name=name, displayName=text, type="string", default=defaults.get(name, ""))
        for name, text in SHARED_INPUTS.items()
    ]
    parameters += [
        OneLine(name=name, displayName=text, type=kind, default=default)
        for name, text, kind, default in (
            ("submodules", "The submodules to check out", "string", "false"),
            ("env", "Variables of the nox call", "object", {}),
            ("before", "Steps before noxyard is installed", "stepList", []),
            ("after", "Steps after the nox call", "stepList", []),
        )
    ]
    return {"parameters": _as_texts(parameters), "steps": _as_texts(list(_template_steps(project)))}


def _template_steps(project: Project) -> Iterator[object]:
    results = project.path("results")
    yield {"checkout": "self", "clean": True, "submodules": _given("submodules")}
    # Windows has no python3.
    either = " || ".join(map(project.python_command, ("python3", "python")))
    python = {"script": either, "displayName": "Set up Python"}
    yield _when("python", [{**python, "env": {"CI_PYTHON": _given("python")}}])
    yield _given("before")
    yield from (
        {"script": run, "displayName": title} for title, run in project.install_commands().items()
    )
    yield _when("takes", [download_step(project, _given("takes"), "parameters.from_run")])
    yield _when("results", [cache_step(f"{_SOURCES}/{results}", _given("results"), "results")])
    fetched = {FETCHED: project.fetched([_given("takes")]), FETCHED_FROM: _given("from_run")}
    variables = {
        CACHE_DIR: _given("cache_dir"),
        **_when("results", {RESULTS_FOLDER: results}),
        **_when("reports", {REPORTS_ARTIFACT: f"{_given('reports')}-$(System.JobAttempt)"}),
        **_when("takes", fetched),
        expression("insert"): _given("env"),
    }
    yield {"script": _given("run"), "displayName": _given("run"), "name": "nox", "env": variables}
    yield _given("after")
    yield _when(
        "gives", [upload_step(_given("gives"), project.path("artifacts", _given("gives")), False)]
    )
    yield _when("reports", [upload_step(_given("reports"), project.path("runs"), True)])


def _when(parameter: str, body: object) -> Native:
    return {expression(f"if parameters.{parameter}"): body}


_UNLESS_FROM_A_FORK = expression("if ne(variables['System.PullRequest.IsFork'], 'True')")
_APPROVAL_MINUTES = 3 * 24 * 60


def render(
    workflow: Workflow, project: Project, sites: Mapping[str, SiteAdditions], template: str
) -> Native:
    """Render a workflow. `template` is the path by which its file names the steps template."""
    top = without_empty(parameters=[_parameter(each) for each in workflow.parameters])
    of_file, of_steps = _parameter_variables(workflow, sites)
    if not workflow.reusable:
        # Azure starts a pipeline on every push and pull request unless it is told not to.
        top["trigger"] = _filters(workflow.push) if workflow.push else "none"
        top["pr"] = _filters(workflow.pull_request) if workflow.pull_request else "none"
        schedules = [_schedule(cron, workflow) for cron in workflow.schedule]
        top |= without_empty(schedules=schedules, variables=of_file)
    rendered = [
        each
        for job in workflow.jobs
        for each in _AzureJob(workflow, job, project, sites[job.name]).render(template, of_steps)
    ]
    added = workflow_keys(sites)
    if of_file and isinstance(added.get("variables"), list):  # Variable groups need this form.
        top["variables"] = [OneLine(name=name, value=value) for name, value in of_file.items()]
    whole: Native = _as_texts(merged(merged(top, added), {"jobs": rendered}))
    return whole


def _parameter_variables(
    workflow: Workflow, sites: Mapping[str, SiteAdditions]
) -> tuple[Native, Native]:
    """Split the parameters' variables into those set once for the file, and those set per job.

    A template of jobs cannot set variables, and a pipeline's variable can outrank a step's.
    """
    found = jobs.parameter_variables(workflow, lambda each: _given(each.name))
    settings = (each for job in workflow.jobs for each in job.settings.items())
    own = {jobs.variable(key, as_text(value))[0] for key, value in settings}
    own |= {name for site in sites.values() for name in site.variables}
    of_steps = {name: text for name, text in found.items() if workflow.reusable or name in own}
    return {name: text for name, text in found.items() if name not in of_steps}, of_steps


def _as_texts(value: Any) -> Any:
    """Turn numbers and booleans into strings, which Azure's schema requires outside tasks."""
    if isinstance(value, dict):
        if "task" in value:
            return value
        return type(value)({key: _as_texts(each) for key, each in value.items()})
    return list(map(_as_texts, value)) if isinstance(value, list) else as_text(value)


def _parameter(parameter: Parameter) -> Native:
    found = OneLine(name=parameter.name, displayName=parameter.description)
    found["type"] = jobs.kind(parameter)
    if parameter.default is not None:
        found["default"] = parameter.default
    return {**found, "values": list(parameter.choices)} if parameter.choices else found


def _filters(trigger: Trigger) -> Native:
    branches = list(trigger.branches) or ([] if trigger.tags else ["*"])
    return without_empty(
        branches=without_empty(include=branches),
        tags=without_empty(include=list(trigger.tags)),
        paths=without_empty(include=list(trigger.paths), exclude=list(trigger.ignore_paths)),
    )


def _schedule(cron: str, workflow: Workflow) -> Native:
    # As on GitHub: on the main branch, whether or not it has changed.
    pushed = workflow.push.branches if workflow.push else ()
    branch = next((each for each in pushed if "*" not in each), "main")
    return {"cron": cron, "branches": {"include": [branch]}, "always": True}


def _is_on(name: str) -> str:
    return f"eq('{_given(name)}', 'true')"  # Azure compares texts without regard to case.


def _passed(job: str) -> str:
    return f"in(dependencies.{job}.result, 'Succeeded', 'SucceededWithIssues')"


def _leg(key: str) -> str:
    return f"$(leg_{key})"


def _joined(function: str, parts: list[str]) -> str:
    return f"{function}({', '.join(parts)})" if len(parts) > 1 else parts[0]


class _AzureJob:
    def __init__(self, workflow: Workflow, job: Job, project: Project, site: SiteAdditions) -> None:
        self.workflow, self.job, self.project, self.site = workflow, job, project, site
        self.call = JobCall.of(workflow, job, project, site, _leg)
        self.switch, earlier = workflow.earlier_run or ("", "")
        self.from_run = ""
        if jobs.may_take_earlier(workflow, job):
            # The run's id if the switch is on, and else nothing.
            chosen = f"replace(parameters.{self.switch}, 'True', parameters.{earlier})"
            self.from_run = f"replace({chosen}, 'False', '')"

    def render(self, template: str, parameters: Native) -> Iterator[Native]:
        """Yield the job, after the job that waits for its approval if it needs one."""
        job, site = self.job, self.site
        matrix: object = {
            leg["id"]: OneLine({f"leg_{key}": value for key, value in leg.items()})
            for leg in fixed_legs(job)
        }
        planned = job.legs and (
            f"dependencies.{job.legs[0]}.outputs['nox.{output_name(job.legs[1])}']"
        )
        waits_for, condition = jobs.needs(self.workflow, job), self._condition(planned)
        if job.approval:
            approval = self._approval(waits_for, condition)
            yield approval
            waits_for = [approval["job"]]
            condition = f"and(not(canceled()), {_passed(approval['job'])})"
        if planned:
            matrix = f"$[ {planned} ]"
        head = without_empty(
            job=job.name,
            dependsOn=waits_for,
            condition=condition,
            strategy=matrix and {"matrix": matrix},
            pool=OneLine(filled_in(self._pool(), _leg)),
            timeoutInMinutes=site.timeout_minutes or job.timeout_minutes,
            workspace=OneLine(clean="all"),
        )
        step = {"template": template, "parameters": self._template_parameters(parameters)}
        whole = merged(merged(head, site.job_keys), {"steps": [step]})
        if site.runs_in:
            inputs = site.runs_in_inputs | {site.runs_in_body or "jobs": [whole]}
            whole = {"template": site.runs_in, "parameters": inputs}
        yield whole

    def _approval(self, waits_for: list[str], condition: str) -> Native:
        # An environment's approval would be asked for when the stage starts, before any build.
        people = ", ".join(self.site.approvers)
        inputs = {"notifyUsers": people, **without_empty(approvers=people), "onTimeout": "reject"}
        return without_empty(
            job=f"{self.job.name}_approval",
            dependsOn=waits_for,
            condition=condition,
            pool="server",
            timeoutInMinutes=_APPROVAL_MINUTES,
            steps=[task("ManualValidation@1", f"Approve {self.job.name}", inputs)],
        )

    def _pool(self) -> Native:
        default, site = jobs.pool(self.job), self.site
        where = f"{self.workflow.name}/{self.job.name}"
        name = site.pool or default.azure
        if not isinstance(name, str):
            raise NoxyardError(f"On Azure the pool of {where} is one name.", "Use demands too.")
        demands = [*(() if site.pool else default.demands), *site.demands]
        if not jobs.is_hosted(name, self.job):
            return without_empty(name=name, demands=demands)
        if demands:
            raise NoxyardError(
                f"{where} has demands, but {name} is a hosted image.", "Set its pool as well."
            )
        return {"vmImage": name}

    def _condition(self, planned_legs: str | None) -> str:
        workflow, job = self.workflow, self.job
        if self.from_run and not jobs.gathers(job):
            parts = [f"or(succeeded(), and(not(canceled()), {_is_on(self.switch)}))"]
        elif jobs.may_follow_a_skip(workflow, job):
            parts = ["not(canceled())"]
        else:
            parts = ["succeeded()"]
        parts += map(_passed, jobs.must_pass(workflow, job))
        if workflow.earlier_run and jobs.hands_on(workflow, job):
            parts.append(f"not({_is_on(self.switch)})")
        if planned_legs:
            parts.append(f"ne({planned_legs}, '')")
        if job.only_if:
            parts.append(_is_on(job.only_if))
        ref = "variables['Build.SourceBranch']"
        if ways := jobs.ref_tests(job, f"eq({ref}, {{}})", f"startsWith({ref}, {{}})"):
            if job.or_if:
                ways.append(f"eq(variables['{job.or_if}'], '1')")
            if jobs.has_switch(workflow, job.or_if):
                ways.append(_is_on(job.or_if))
            ways += [f"eq('{_given(name)}', '{text}')" for name, text in job.or_with.items()]
            parts.append(_joined("or", ways))
        return "" if parts == ["succeeded()"] else _joined("and", parts)

    def _template_parameters(self, parameters: Native) -> Native:
        job, project, site, call = self.job, self.project, self.site, self.call
        before = [download_step(project, name, self.from_run) for name in call.other_takes]
        for cache in _without_patterns(job.caches) if site.caches else ():
            path = jobs.cache_path(call.cache_dir or DEFAULT_CACHE_DIR, cache)
            name = jobs.cache_name(cache)
            before.append(cache_step(path, call.label, name, cache.key_files))
        after = [
            upload_step(jobs.upload_name(a), project.path("artifacts", a.name), a.on_failure)
            for a in call.other_gives
        ]
        shared = call.shared_inputs(project, self.from_run and expression(self.from_run))
        return shared | without_empty(
            submodules=job.submodules or None,
            env=self._variables(parameters),
            before=[*site.before, *before],
            after=[*site.after, *after],
        )

    def _variables(self, parameters: Native) -> Native:
        job, project, site = self.job, self.project, self.site
        found = parameters | {to: f"$({name})" for name, to in job.secrets.items()}
        found |= filled_in(project.setting_variables(job, identity=False), _leg)
        if places := project.fetched(self.call.other_takes):
            found[FETCHED] = places
            if self.from_run:
                found[FETCHED_FROM] = expression(self.from_run)
        found |= {name: value for name, value in site.variables.items() if name != CACHE_DIR}
        if project.remote(job, site):
            secrets = {name: f"$({name})" for name in project.secrets_to_push(job, site)}
            to_push = {k: v for k, v in ({CACHE_PUSH: True} | secrets).items() if k not in found}
            found |= {_UNLESS_FROM_A_FORK: to_push} if to_push else {}
        return found
