"""A site's own additions to generated jobs: the tables under [ci.github] and [ci.azure]."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any

from msgspec import Meta

from noxyard.core.text import wrong_key
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.workflows.declaration import System, Workflow

Native = dict[str, Any]
"""A piece of the CI system's own YAML."""
_Names = list[Annotated[str, Meta(min_length=1)]]
_Steps = list[Annotated[Native, Meta(min_length=1)]]


class OneLine(dict[str, Any]):
    """A short mapping that is written on one line, like a row of a table."""


@dataclass(frozen=True, kw_only=True)
class SiteAdditions:
    """What the settings add to one job. docs/how-to/ci.md describes each key."""

    pool: str | _Names = ""
    demands: _Names = field(default_factory=list)
    timeout_minutes: Annotated[int, Meta(gt=0)] = 0
    caches: bool = True
    approvers: _Names = field(default_factory=list)
    variables: dict[str, str | int | bool] = field(default_factory=dict)
    before: _Steps = field(default_factory=list)
    after: _Steps = field(default_factory=list)
    runs_in: str = ""
    runs_in_inputs: Native = field(default_factory=dict)
    runs_in_body: str = ""
    job_keys: Native = field(default_factory=dict)
    workflow_keys: Native = field(default_factory=dict)


_KINDS = {
    "pool": "a name or a list of labels",
    "demands": "a list of texts",
    "timeout_minutes": "a whole number above 0",
    "caches": "true or false",
    "approvers": "a list of users or groups",
    "variables": "a table of texts, numbers or booleans",
    "before": "a list of steps, each a table",
    "after": "a list of steps, each a table",
    "runs_in": "text",
    "runs_in_inputs": "a table",
    "runs_in_body": "text",
    "job_keys": "a table",
    "workflow_keys": "a table",
}
"""How a message describes each field's type."""


def sites(
    system: System, tables: Mapping[str, Any], workflows: Sequence[Workflow]
) -> dict[str, dict[str, SiteAdditions]]:
    """Return the additions by workflow and job. Each matching table applies, in order."""
    found: dict[str, Native] = {f"{w.name}/{job.name}": {} for w in workflows for job in w.jobs}
    for pattern, table in tables.items():
        where = f'[ci.{system}."{pattern}"]'
        if not (matches := [name for name in found if fnmatchcase(name, pattern)]):
            whole = [f"{workflow.name}/*" for workflow in workflows]
            raise NoxyardError(
                f"{where} matches no job.",
                did_you_mean(pattern, [*found, *whole]) or 'Write "WORKFLOW/JOB"; * matches any.',
            )
        _check(where, table)
        if system == "github" and "approvers" in table:
            raise NoxyardError(
                f"{where} names approvers, but on GitHub a workflow's file cannot.",
                "Add them to the job's environment, in the repository's settings.",
            )
        for name in matches:
            found[name] = merged(found[name], table)
            if "pool" in table:  # Labels replace each other, where steps add up.
                found[name]["pool"] = table["pool"]
    for name, table in found.items():
        if "NOXYARD_WORKDIR" in table.get("variables", {}) and not table.get("runs_in"):
            raise NoxyardError(
                f"{name} sets NOXYARD_WORKDIR, but its uploads look beside the noxfile.",
                "Leave it unset.",
            )
    return {
        each.name: {
            job.name: SiteAdditions(**found[f"{each.name}/{job.name}"]) for job in each.jobs
        }
        for each in workflows
    }


def _check(where: str, table: object) -> None:
    if not isinstance(table, dict):
        raise NoxyardError(f"{where} must be a table.", f"Its keys are {', '.join(_KINDS)}.")
    for key in table:
        if key not in _KINDS:
            raise NoxyardError(
                f"{where} has the unknown key {key}.",
                did_you_mean(key, _KINDS) or f"The keys are {', '.join(_KINDS)}.",
            )
    if key := wrong_key(table, SiteAdditions):
        raise NoxyardError(f"{where}: {key} must be {_KINDS[key]}.", "See docs/how-to/ci.md.")


def merged(first: Native, second: Mapping[str, Any]) -> Native:
    """Merge two tables recursively. Lists are joined, and other values are replaced."""
    result = dict(first)
    for key, value in second.items():
        old = result.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            value = merged(old, value)
        elif isinstance(old, list) and isinstance(value, list):
            value = [*old, *value]
        result[key] = value
    return result


def workflow_keys(by_job: Mapping[str, SiteAdditions]) -> Native:
    """Return the keys that a site adds to a file. A table that matches several jobs counts once."""
    result: Native = {}
    for site in by_job.values():
        result = _united(result, site.workflow_keys)
    return result


def _united(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return {**first, **{key: _united(first.get(key), new) for key, new in second.items()}}
    if isinstance(first, list) and isinstance(second, list):
        return [*first, *(each for each in second if each not in first)]
    return second


def expression(text: str) -> str:
    """Return `text` as a template expression, which both systems write alike."""
    return "${{ " + text + " }}"


def without_empty(**values: Any) -> Native:
    """Return the non-empty arguments as YAML keys: `if_` becomes `if`, and `runs_on` `runs-on`."""
    return {
        key.rstrip("_").replace("_", "-"): value
        for key, value in values.items()
        if value not in (None, "", [], {}, ())
    }
