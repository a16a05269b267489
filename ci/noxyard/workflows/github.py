"""Renders a workflow for GitHub Actions.

A job normally calls one composite action, which holds the steps that all jobs share. If a site's
additions cannot reach into an action, the job has those steps written out. In a site's reusable
workflow, which takes no steps, it is a script.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from ruamel.yaml.scalarstring import FoldedScalarString

from noxyard.core.records import (
    FETCHED,
    FETCHED_FROM,
    REPORTS_ARTIFACT,
    RESULTS_FOLDER,
    RESULTS_MIB,
)
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.workflows import jobs
from noxyard.workflows.declaration import Artifact, Job, Parameter, Trigger, Workflow
from noxyard.workflows.jobs import as_text, filled_in, fixed_legs, has_legs, output_name
from noxyard.workflows.project import (
    CACHE_DIR,
    CACHE_PUSH,
    SHARED_INPUTS,
    JobCall,
    Project,
    keeps_results,
)
from noxyard.workflows.site import (
    Native,
    OneLine,
    SiteAdditions,
    expression,
    merged,
    without_empty,
    workflow_keys,
)

# Each action's commit, and the release that it is.
ACTIONS = {
    "actions/cache": ("cdf6c1fa76f9f475f3d7449005a359c84ca0f306", "v5.0.3"),
    "actions/checkout": ("de0fac2e4500dabe0009e67214ff5f5447ce83dd", "v6.0.2"),
    "actions/download-artifact": ("3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c", "v8.0.1"),
    "actions/upload-artifact": ("bbbca2ddaa5d8feaa63e36b76fdaad77386f024f", "v7.0.0"),
}

# The tool cache outlives a job on a self-hosted runner, and the environments with it.
DEFAULT_CACHE_DIR = "${{ runner.tool_cache }}/noxyard"
THIS_ATTEMPT = "${{ github.run_id }}-${{ github.run_attempt }}"


# A repository has 10 GB of cache. What these parts leave is for folders with `key_files`.
_CCACHES_GIB, _RESULTS_MIB = 4, 3072


def results_share(legs: Sequence[Job]) -> int:
    """Return how many MiB of step results each of a repository's jobs may cache."""
    return _RESULTS_MIB // max(1, sum(map(keeps_results, legs)))


def ccache_share(legs: Sequence[Job]) -> int:
    """Return how many GiB of ccache each of a repository's jobs may cache."""
    return max(1, _CCACHES_GIB // max(1, sum(map(_carries_ccache, legs))))


def _carries_ccache(job: Job) -> bool:
    return any(fnmatchcase("ccache", each.name or "*") for each in job.caches if not each.large)


class GithubSteps:
    """Makes the steps that call GitHub's own actions."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def uses(self, action: str, inputs: Native, condition: str = "") -> Native:
        repository = f"actions/{action.partition('/')[0]}"
        ref = self.project.actions.get(repository, ACTIONS[repository][0])
        return without_empty(uses=f"actions/{action}@{ref}", if_=condition, with_=inputs)

    def set_up_python(self, version: str, condition: str = "") -> Native:
        python = expression("runner.os == 'Windows' && 'python' || 'python3'")
        run, env = self.project.python_command(python), OneLine(CI_PYTHON=version)
        return without_empty(name="Set up Python", if_=condition, run=run, env=env)

    def download(self, name: str, from_run: str, condition: str = "") -> Native:
        """Download an artifact. `from_run` is an expression for an earlier run's id, or empty."""
        if "*" in name:
            inputs = {"pattern": name, "path": self.project.path("incoming")}
        else:
            inputs = {"name": name, "path": self.project.path("incoming", name)}
        if from_run:
            inputs["run-id"] = expression(f"{from_run} || github.run_id")
            inputs["github-token"] = expression(f"{from_run} && github.token || ''")
        return self.uses("download-artifact", inputs, condition)

    def restore(self, path: str, name: str, condition: str = "") -> Native:
        """Restore the newest copy of a folder that `save` stores after every run."""
        keys = {"key": f"noxyard-{name}-{THIS_ATTEMPT}", "restore-keys": f"noxyard-{name}-"}
        return self.uses("cache/restore", {"path": path, **keys}, condition)

    def save(self, path: str, name: str, condition: str = "") -> Native:
        inputs = {"path": path, "key": f"noxyard-{name}-{THIS_ATTEMPT}"}
        return self.uses("cache/save", inputs, _always(condition))

    def upload(self, name: str, folder: str, on_failure: bool, condition: str = "") -> Native:
        inputs: Native = {"name": name, "path": folder, "include-hidden-files": True}
        if not on_failure:
            inputs |= {"if-no-files-found": "error", "overwrite": True}
            return self.uses("upload-artifact", inputs, condition)
        inputs["name"] = f"{name}-{expression('github.run_attempt')}"
        inputs["if-no-files-found"] = "ignore"
        return self.uses("upload-artifact", inputs, _always(condition))


def _always(condition: str) -> str:
    return f"always() && {condition}" if condition else "always()"


def composite_action(project: Project) -> Native:
    """Return the composite action: all that a job does between its checkout and its end."""
    leg = expression("matrix.id && format('-{0}', matrix.id) || ''")
    reports = f"reports-{expression('github.job')}{leg}"
    defaults = {"python": project.python, "cache_dir": DEFAULT_CACHE_DIR, "reports": reports}
    inputs = {
        name: OneLine(description=text, **without_empty(default=defaults.get(name)))
        for name, text in SHARED_INPUTS.items()
    }
    outputs = OneLine(description="The outputs of the nox call")
    outputs["value"] = expression("toJSON(steps.nox.outputs)")
    return {
        "name": "noxyard",
        "description": "Install noxyard, make one nox call, and keep what it made.",
        "inputs": inputs,
        "outputs": {"json": outputs},
        "runs": {"using": "composite", "steps": list(_action_steps(project))},
    }


def _action_steps(project: Project) -> Iterator[Native]:
    steps, results = GithubSteps(project), project.path("results")
    given = {name: expression(f"inputs.{name}") for name in SHARED_INPUTS}
    # An action must name its shell, and a Windows machine may have neither bash nor PowerShell 7.
    shell = expression("runner.os == 'Windows' && 'cmd' || 'sh'")
    fetched = quoted(project.fetched(["{0}"]))
    yield steps.set_up_python(given["python"], "inputs.python") | {"shell": shell}
    yield {
        "name": "Install noxyard, and through uv its locked dependencies",
        "shell": shell,
        "run": _chained(list(project.install_commands().values())),
    }
    yield steps.download(given["takes"], "inputs.from_run", "inputs.takes")
    yield steps.restore(results, f"{given['results']}-results", "inputs.results")
    yield {
        "id": "nox",
        "shell": shell,
        "run": expression("""runner.os == 'Windows' && '%CI_CALL%' || 'eval "exec $CI_CALL"'"""),
        "env": {
            "CI_CALL": given["run"],
            CACHE_DIR: given["cache_dir"],
            RESULTS_FOLDER: expression(f"inputs.results && {quoted(results)} || ''"),
            REPORTS_ARTIFACT: expression(
                "inputs.reports && format('{0}-{1}', inputs.reports, github.run_attempt)"
            ),
            FETCHED: expression(
                f"inputs.takes && format({fetched}, inputs.takes) || env.{FETCHED}"
            ),
            FETCHED_FROM: expression(f"inputs.from_run || env.{FETCHED_FROM}"),
        },
    }
    yield steps.save(results, f"{given['results']}-results", "inputs.results")
    folder = project.path("artifacts", given["gives"])
    yield steps.upload(given["gives"], folder, False, "inputs.gives")
    yield steps.upload(given["reports"], project.path("runs"), True, "inputs.reports")


def quoted(text: str) -> str:
    """Return a text as a literal in an expression."""
    return "'" + text.replace("'", "''") + "'"


def _chained(commands: list[str]) -> object:
    """Join the commands with `&&`, folded so that the YAML has one command on each line."""
    text = FoldedScalarString(" && ".join(commands))
    ends = (len(" && ".join(commands[:count])) for count in range(1, len(commands)))
    text.fold_pos = [end + len(" &&") for end in ends]
    return text


# `head.repo.fork` would not do: it is also true for a branch of a team's own fork.
_MAY_PUSH = (
    "(!github.event.pull_request"
    " || github.event.pull_request.head.repo.full_name == github.repository)"
    " && github.secret_source != 'Dependabot'"
)


def parameter_variables(workflow: Workflow) -> dict[str, str]:
    return jobs.parameter_variables(workflow, lambda each: _value(workflow, each))


def _value(workflow: Workflow, parameter: Parameter) -> str:
    value = f"inputs.{parameter.name}"
    if jobs.starts_itself(workflow) and parameter.default != "":
        # A push has no inputs, not even their defaults. As text, false and 0 count as given.
        value = f"(format('{{0}}', {value}) || {quoted(as_text(parameter.default))})"
    if parameter.repository:
        value = f"{value} && format('{{0}}/{{1}}', github.server_url, {value})"
    return expression(value)


def _leg(key: str) -> str:
    return expression(f"matrix.{key}")


class GithubJob:
    def __init__(
        self, workflow: Workflow, job: Job, project: Project, site: SiteAdditions, action: str
    ) -> None:
        self.workflow, self.job, self.project, self.site = workflow, job, project, site
        self.action = action
        self.steps = GithubSteps(project)
        self.call = JobCall.of(workflow, job, project, site, _leg)
        self.cache_dir = self.call.cache_dir or DEFAULT_CACHE_DIR
        self.switch, earlier = (f"inputs.{name}" for name in workflow.earlier_run or ("", ""))
        self.from_run = ""
        if jobs.may_take_earlier(workflow, job):
            # As text, a run id of 0 fails the download; as a number it would mean this run.
            self.from_run = f"{self.switch} && format('{{0}}', {earlier})"
        # A site's steps, `defaults` and step ids cannot reach into an action.
        self.uses_action = not (
            site.after
            or "defaults" in site.job_keys | site.workflow_keys
            or "steps.nox." in str(site.job_keys)
        )

    def render(self) -> Native:
        job, site = self.job, self.site
        planned = job.legs and f"needs.{job.legs[0]}.outputs.{output_name(job.legs[1])}"
        include: object = [OneLine(leg) for leg in fixed_legs(job)]
        if planned:
            # With no legs the job is skipped, but act reads the matrix before the condition.
            include = expression(f"""fromJSON({planned} || '[{{"id":"none"}}]')""")
        head = without_empty(
            name=include and f"{job.name} ({_leg('id')})",
            needs=jobs.needs(self.workflow, job),
            if_=self._condition(planned),
            strategy=include and {"fail-fast": False, "matrix": {"include": include}},
        )
        if site.runs_in:
            return merged(head | self._reusable_call(), site.job_keys)
        pool = [site.pool] if site.pool and isinstance(site.pool, str) else site.pool
        labels = filled_in([*(pool or jobs.pool(job).github), *site.demands], _leg)
        source = "fromJSON(steps.nox.outputs.json)" if self.uses_action else "steps.nox.outputs"
        head |= without_empty(
            runs_on=labels[0] if len(labels) == 1 else labels,
            environment=job.approval,
            timeout_minutes=site.timeout_minutes or job.timeout_minutes,
            permissions=self._permissions(),
            outputs={name: expression(f"{source}.{name}") for name in self._outputs()},
        )
        checkout = without_empty(persist_credentials=False, submodules=job.submodules or None)
        steps = [self.steps.uses("checkout", OneLine(checkout))]
        steps += self._steps_around_action() if self.uses_action else self._steps_in_full()
        return merged(merged(head, site.job_keys), {"steps": steps})

    def _permissions(self) -> Native:
        """Return the job's permissions. They replace the workflow's, so they include those."""
        more = without_empty(
            actions="read" if self.from_run else "", id_token="write" if self.job.identity else ""
        )
        return (
            OneLine(contents="read", **more) if more or "permissions" in self.site.job_keys else {}
        )

    def _outputs(self) -> list[str]:
        fed = (other.legs for other in self.workflow.jobs if other.legs)
        return [output_name(machine) for name, machine in fed if name == self.job.name]

    def _condition(self, planned_legs: str | None) -> str:
        workflow, job, parts = self.workflow, self.job, []
        if workflow.earlier_run and jobs.hands_on(workflow, job):
            parts.append(f"!{self.switch}")
        if self.from_run and not jobs.gathers(job):
            parts.append(f"(success() || (!cancelled() && {self.switch}))")
        elif jobs.may_follow_a_skip(workflow, job):
            parts.append("!cancelled()")
        parts += [f"needs.{name}.result == 'success'" for name in jobs.must_pass(workflow, job)]
        if planned_legs:
            parts.append(f"{planned_legs} != ''")
        if job.only_if:
            parts.append(self._is_on(job.only_if))
        if ways := jobs.ref_tests(job, "github.ref == {}", "startsWith(github.ref, {})"):
            if job.or_if:
                ways.append(f"vars.{job.or_if} == '1'")
            if jobs.has_switch(workflow, job.or_if):
                ways.append(f"inputs.{job.or_if}")
            ways += [f"inputs.{name} == {quoted(text)}" for name, text in job.or_with.items()]
            parts.append(f"({' || '.join(ways)})")
        return expression(" && ".join(parts)) if parts else ""

    def _is_on(self, switch: str) -> str:
        default = next(each.default for each in self.workflow.parameters if each.name == switch)
        # A push has no inputs, so a switch that is on by default counts as on unless it is off.
        return f"format('{{0}}', inputs.{switch}) != 'false'" if default else f"inputs.{switch}"

    def _steps_around_action(self) -> Iterator[Native]:
        call, site = self.call, self.site
        from_run = self.from_run and expression(f"{self.from_run} || ''")
        inputs = call.shared_inputs(self.project, from_run)
        if not inputs.pop("reports", ""):  # The action works the name out for itself.
            inputs["reports"] = ""
        if site.before and call.python:
            yield self.steps.set_up_python(call.python)
            inputs["python"] = ""
        yield from site.before
        yield from (self.steps.download(name, self.from_run) for name in call.other_takes)
        yield from self._restores()
        yield without_empty(
            uses=self.action,
            id="nox" if self._outputs() else "",
            with_=inputs,
            env=self._fetched(call.other_takes) | self._variables(),
        )
        yield from self._saves()
        yield from map(self._upload, call.other_gives)

    def _steps_in_full(self) -> Iterator[Native]:
        """Yield the action's steps written out, with the site's own among them."""
        call, project, steps = self.call, self.project, self.steps
        results = project.path("results"), f"{call.results}-results"
        variables = {CACHE_DIR: self.cache_dir, **self._fetched(call.takes)}
        if call.reports:
            variables[REPORTS_ARTIFACT] = f"{call.reports}-{expression('github.run_attempt')}"
        if call.python:
            yield steps.set_up_python(call.python)
        yield from self.site.before
        yield from ({"name": name, "run": run} for name, run in project.install_commands().items())
        yield from (steps.download(name, self.from_run) for name in call.takes)
        yield from self._restores()
        if call.results:
            yield steps.restore(*results)
            variables[RESULTS_FOLDER] = results[0]
        yield {"id": "nox", "run": call.run, "env": variables | self._variables()}
        yield from self.site.after
        yield from self._saves()
        if call.results:
            yield steps.save(*results)
        yield from map(self._upload, call.gives)
        if call.reports:
            yield steps.upload(call.reports, project.path("runs"), on_failure=True)

    def _fetched(self, names: Sequence[str]) -> dict[str, str]:
        if not (places := self.project.fetched(names)):
            return {}
        source = {FETCHED_FROM: expression(f"{self.from_run} || ''")} if self.from_run else {}
        return {FETCHED: places, **source}

    def _variables(self) -> dict[str, str]:
        job, project, site = self.job, self.project, self.site
        found = {CACHE_PUSH: expression(_MAY_PUSH)} if project.remote(job, site) else {}
        for name in project.secrets_to_push(job, site):
            found[name] = expression(f"{_MAY_PUSH} && secrets.{name} || ''")
        found |= {to: expression(f"secrets.{name}") for name, to in job.secrets.items()}
        return found | self._cache_sizes() | self._settings(job.identity)

    def _cache_sizes(self) -> dict[str, str]:
        """Return the variables that keep the job's caches within their part of the 10 GB."""
        found = {RESULTS_MIB: str(self.project.results_mib)} if self.call.results else {}
        if self.project.ccache_gib and self.site.caches and _carries_ccache(self.job):
            found["NOXYARD_BUILD_CCACHE_GIB"] = str(self.project.ccache_gib)
        return found

    def _settings(self, identity: bool) -> dict[str, str]:
        found = filled_in(self.project.setting_variables(self.job, identity), _leg)
        return found | {name: as_text(value) for name, value in self.site.variables.items()}

    def _caches(self) -> Iterator[tuple[str, str, Sequence[str]]]:
        """Yield the folder, name and key files of each cache that the job declares."""
        for cache in self.job.caches if self.site.caches else ():
            if cache.large:
                continue
            name = f"{self.workflow.name}-{self.call.label}-{jobs.cache_name(cache)}"
            yield jobs.cache_path(self.cache_dir, cache), name, cache.key_files

    def _restores(self) -> Iterator[Native]:
        for path, name, key_files in self._caches():
            if not key_files:
                yield self.steps.restore(path, name)
                continue
            # actions/cache saves only after a success, which suits a key that is written once.
            # With restore-keys, each new copy would also hold all of the older ones.
            digest = expression(f"hashFiles({', '.join(map(quoted, key_files))})")
            yield self.steps.uses("cache", {"path": path, "key": f"noxyard-{name}-{digest}"})

    def _saves(self) -> Iterator[Native]:
        return (self.steps.save(path, name) for path, name, files in self._caches() if not files)

    def _upload(self, artifact: Artifact) -> Native:
        folder = self.project.path("artifacts", artifact.name)
        return self.steps.upload(jobs.upload_name(artifact), folder, artifact.on_failure)

    def _reusable_call(self) -> Native:
        """Return the job as a script for a reusable workflow, which brings machine and checkout."""
        workflow, job, site = self.workflow, self.job, self.site
        variables = parameter_variables(workflow) | self._settings(identity=False)
        lacking = {
            "artifacts": jobs.takes(job) or jobs.hands_on(workflow, job),
            "legs": has_legs(job) or self._outputs(),
            "parameters and secrets": job.secrets or "${{" in str(variables),
            "steps other than `run`": any(
                {*s} - {"name"} != {"run"} for s in site.before + site.after
            ),
            "pool, demands and timeout": site.pool or site.demands or site.timeout_minutes,
            "approval and identity": job.approval or job.identity,
        }
        if impossible := [what for what, used in lacking.items() if used]:
            raise NoxyardError(
                f"{workflow.name}/{job.name} cannot run in {site.runs_in}, which takes only a"
                f" script. That leaves no place for the job's {'; '.join(impossible)}.",
                "Give those through runs_in_inputs, or use before, pool and job_keys instead.",
            )
        commands = [*self.project.install_commands().values(), self.call.run]
        lines = [
            "set -eu",
            *(step["run"].rstrip() for step in site.before),
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            # An environment of its own: the script's Python is the one that the build uses.
            'tools="$(mktemp -d)"',
            'python3 -m venv "$tools"',
            *(f'"$tools"/bin/{command}' for command in commands),
            *(step["run"].rstrip() for step in site.after),
        ]
        script = {site.runs_in_body or "script": "\n".join(lines) + "\n"}
        return {"uses": site.runs_in, "with": site.runs_in_inputs | script}


def render(
    workflow: Workflow, project: Project, sites: Mapping[str, SiteAdditions], action: str
) -> Native:
    """Render a workflow. `action` is the folder of the composite action, as `uses` takes it."""
    for name in project.actions.keys() - ACTIONS.keys():
        raise NoxyardError(
            f"ci.actions names {name}, which no wrapper uses.", did_you_mean(name, ACTIONS)
        )
    group = {"group": workflow.concurrency, "cancel-in-progress": True}
    top = without_empty(
        name=workflow.title or workflow.name,
        on=_events(workflow, project, sites),
        permissions=OneLine(contents="read"),
        concurrency=workflow.concurrency and group,
        env=parameter_variables(workflow),
    )
    rendered = {
        job.name: GithubJob(workflow, job, project, sites[job.name], action).render()
        for job in workflow.jobs
    }
    return merged(merged(top, workflow_keys(sites)), {"jobs": rendered})


def _events(workflow: Workflow, project: Project, sites: Mapping[str, SiteAdditions]) -> Native:
    events: Native = {}
    for name, trigger in (("push", workflow.push), ("pull_request", workflow.pull_request)):
        if trigger:
            events[name] = _filters(trigger) or None
    if workflow.schedule:
        events["schedule"] = [{"cron": cron} for cron in workflow.schedule]
    if workflow.manual:
        inputs = {each.name: _input(each, menu=True) for each in workflow.parameters}
        events["workflow_dispatch"] = without_empty(inputs=inputs) or None
    if workflow.reusable:
        inputs = {each.name: _input(each, menu=False) for each in workflow.parameters}
        secrets = {
            name: OneLine(description="Writes to the shared cache", required=False)
            for job in workflow.jobs
            for name in project.secrets_to_push(job, sites[job.name])
        }
        secrets |= {
            name: OneLine(description=f"Reaches nox as {variable}", required=True)
            for job in workflow.jobs
            for name, variable in job.secrets.items()
        }
        events["workflow_call"] = without_empty(inputs=inputs, secrets=secrets) or None
    return events


def _filters(trigger: Trigger) -> Native:
    paths, ignored = _patterns(trigger.paths), _patterns(trigger.ignore_paths)
    if paths:  # GitHub takes only one of the two lists.
        paths, ignored = [*paths, *(f"!{each}" for each in ignored)], []
    return without_empty(
        branches=list(trigger.branches), tags=list(trigger.tags), paths=paths, paths_ignore=ignored
    )


def _patterns(paths: Sequence[str]) -> list[str]:
    """Return GitHub's patterns for these paths. Unlike Azure, it needs `/**` after a folder.

    A plain name may be a file or a folder, so it gets a pattern for each.
    """
    patterns = []
    for path in paths:
        if path.endswith("/"):
            patterns.append(f"{path.rstrip('/')}/**")
        else:
            patterns += [path] if "*" in path.rpartition("/")[2] else [path, f"{path}/**"]
    return patterns


def _input(parameter: Parameter, menu: bool) -> Native:
    options = list(parameter.choices) if menu else []
    keys = without_empty(
        description=parameter.description,
        type="choice" if options else jobs.kind(parameter),
        options=options,
        default=parameter.default,
        required=parameter.default is None or None,
    )
    return keys if options else OneLine(keys)
