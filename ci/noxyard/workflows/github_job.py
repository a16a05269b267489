"""A job in the words of GitHub Actions."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from noxyard.errors import NoxyardError
from noxyard.model.ci_variables import FETCHED, FETCHED_FROM, REPORTS_ARTIFACT, RESULTS_FOLDER
from noxyard.workflows import jobs, legs, order
from noxyard.workflows.declaration import Artifact, Job, Parameter, Workflow
from noxyard.workflows.github_steps import DEFAULT_CACHE_DIR, GithubSteps, quoted
from noxyard.workflows.project import (
    CACHE_DIR,
    CACHE_PUSH,
    JobCall,
    Project,
)
from noxyard.workflows.site import Native, OneLine, SiteAdditions, expression, merged, without_empty

# `head.repo.fork` would not do: it is also true for a branch of a team's own fork.
_MAY_PUSH = (
    "(!github.event.pull_request"
    " || github.event.pull_request.head.repo.full_name == github.repository)"
    " && github.secret_source != 'Dependabot'"
)


def parameter_variables(workflow: Workflow) -> dict[str, str]:
    return {jobs.variable(p.setting): _value(workflow, p) for p in workflow.parameters if p.setting}


def _value(workflow: Workflow, parameter: Parameter) -> str:
    value = f"inputs.{parameter.name}"
    if jobs.starts_itself(workflow) and parameter.default != "":
        # A push has no inputs, not even their defaults. As text, false and 0 count as given.
        value = f"(format('{{0}}', {value}) || {quoted(legs.as_text(parameter.default))})"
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
        if order.may_take_earlier(workflow, job):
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
        planned = job.legs and f"needs.{job.legs[0]}.outputs.{legs.output_name(job.legs[1])}"
        include: object = [OneLine(leg) for leg in legs.fixed(job)]
        if planned:
            # With no legs the job is skipped, but act reads the matrix before the condition.
            include = expression(f"""fromJSON({planned} || '[{{"id":"none"}}]')""")
        head = without_empty(
            name=include and f"{job.name} ({_leg('id')})",
            needs=order.needs(self.workflow, job),
            if_=self._condition(planned),
            strategy=include and {"fail-fast": False, "matrix": {"include": include}},
        )
        if site.runs_in:
            return merged(head | self._reusable_call(), site.job_keys)
        pool = [site.pool] if site.pool and isinstance(site.pool, str) else site.pool
        labels = legs.filled([*(pool or jobs.pool(job).github), *site.demands], _leg)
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
        """A job's permissions replace the workflow's, so they repeat those."""
        more = without_empty(
            actions="read" if self.from_run else "", id_token="write" if self.job.identity else ""
        )
        return (
            OneLine(contents="read", **more) if more or "permissions" in self.site.job_keys else {}
        )

    def _outputs(self) -> list[str]:
        fed = (other.legs for other in self.workflow.jobs if other.legs)
        return [legs.output_name(machine) for name, machine in fed if name == self.job.name]

    def _condition(self, planned_legs: str | None) -> str:
        workflow, job, parts = self.workflow, self.job, []
        if workflow.earlier_run and order.hands_on(workflow, job):
            parts.append(f"!{self.switch}")
        if self.from_run and not order.gathers(job):
            parts.append(f"(success() || (!cancelled() && {self.switch}))")
        elif order.may_follow_a_skip(workflow, job):
            parts.append("!cancelled()")
        parts += [f"needs.{name}.result == 'success'" for name in order.must_pass(workflow, job)]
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
        """The action's steps written out, with the site's own among them."""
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
        return found | self._settings(job.identity)

    def _settings(self, identity: bool) -> dict[str, str]:
        found = legs.filled(self.project.setting_variables(self.job, identity), _leg)
        return found | {name: legs.as_text(value) for name, value in self.site.variables.items()}

    def _caches(self) -> Iterator[tuple[str, str, Sequence[str]]]:
        """The folder, name and key files of each cache that the job declares."""
        for cache in self.job.caches if self.site.caches else ():
            name = f"{self.workflow.name}-{self.call.label}-{jobs.cache_name(cache)}"
            yield jobs.cache_path(self.cache_dir, cache), name, cache.key_files

    def _restores(self) -> Iterator[Native]:
        for path, name, key_files in self._caches():
            step = self.steps.restore(path, name)
            if key_files:
                # The whole action saves only after a success, which suits a key that is used once.
                digest = expression(f"hashFiles({', '.join(map(quoted, key_files))})")
                step = self.steps.uses("cache", step["with"] | {"key": f"noxyard-{name}-{digest}"})
            yield step

    def _saves(self) -> Iterator[Native]:
        return (self.steps.save(path, name) for path, name, files in self._caches() if not files)

    def _upload(self, artifact: Artifact) -> Native:
        folder = self.project.path("artifacts", artifact.name)
        return self.steps.upload(jobs.upload_name(artifact), folder, artifact.on_failure)

    def _reusable_call(self) -> Native:
        """The job as a script for a reusable workflow, which brings machine and checkout."""
        workflow, job, site = self.workflow, self.job, self.site
        variables = parameter_variables(workflow) | self._settings(identity=False)
        lacking = {
            "artifacts": jobs.takes(job) or order.hands_on(workflow, job),
            "legs": legs.has_legs(job) or self._outputs(),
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
