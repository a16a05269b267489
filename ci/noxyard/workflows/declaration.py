"""Workflows as data: what `nox -s ci` turns into GitHub Actions and Azure Pipelines files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from noxyard.mistakes import check_fields, check_types

System = Literal["github", "azure"]
Value = bool | int | str


@dataclass(frozen=True, kw_only=True)
class Trigger:
    """Which pushes or pull requests start a workflow. With no filter, all of them."""

    branches: Sequence[str] = ()
    tags: Sequence[str] = ()
    paths: Sequence[str] = ()
    """Files, folders or patterns, one of which must have changed."""
    ignore_paths: Sequence[str] = ()


@dataclass(frozen=True)
class Parameter:
    """A value that whoever starts the workflow can choose. Its default gives its type."""

    name: str
    description: str
    default: bool | int | str | None = ""
    """With None, the parameter is a text that must be given."""
    _: KW_ONLY
    setting: str = ""
    """The setting, such as `bench.rocm_version`, that takes the value in every job."""
    choices: Sequence[str] = ()
    repository: bool = False
    """On GitHub it is given as OWNER/NAME, and reaches the setting as a URL."""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """A set of machines, for when GitHub and Azure have different names for it."""

    github: Sequence[str]
    """The labels of `runs-on`."""
    azure: str
    """A pool's name, or a hosted image such as `ubuntu-24.04`."""
    demands: Sequence[str] = ()
    """What Azure asks of the pool's agent."""


@dataclass(frozen=True)
class Artifact:
    """A session's artifact, uploaded by its job."""

    name: str
    _: KW_ONLY
    upload_as: str = ""
    on_failure: bool = False
    """Upload it from a failed job too, with the attempt in its name. No other job can take it."""


@dataclass(frozen=True)
class Cache:
    """A folder of `plan.cache(name)`, which the CI system carries from run to run."""

    name: str = ""
    """The folder's name, or a pattern such as `dawn-*`. Empty means all such folders.

    Azure's cache takes no pattern, so there a pattern means all folders too.
    """
    _: KW_ONLY
    key_files: Sequence[str] = ()
    """The folder is saved when one of these files changes; with none, after every run."""
    large: bool = False
    """Only Azure carries it, since it would crowd the others out of GitHub's 10 GB."""


@dataclass(frozen=True)
class Job:
    """One nox call on one machine. It waits for `needs`, and for the artifacts that it takes.

    In `settings`, `wheel` and artifact names, `{leg.KEY}` is a value of the job's leg. A job with a
    `matrix` may also use that in `sessions`, `build`, `arguments`, `pool` and `python`. In
    `settings`, `{incoming}` is the folder that has a subfolder for each artifact taken, and
    `{identity}` is true where the job has an identity token and false elsewhere.
    """

    name: str
    sessions: str | Sequence[str]
    _: KW_ONLY
    pool: str | Pool
    """A hosted image such as `ubuntu-24.04`, or the name of a self-hosted pool."""
    profile: Literal["full", "lite", ""] | None = ""
    """Required for a pipeline that has profiles. With None, nox gets no `--profile` even then."""
    wheel: str = ""
    """The wheel under test: another job's artifact, `pypi`, or a `pypi:` or `git:` reference."""
    build: str = ""
    """The NAME of `[builds]` that its sessions build."""
    arguments: Sequence[str] = ()
    settings: Mapping[str, bool | int | str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)
    """The variable under which each of the CI system's secrets reaches nox."""
    takes: Sequence[str] = ()
    """Artifacts to download. With a `*`, the job runs even when some of their jobs did not pass."""
    gives: Sequence[str | Artifact] = ()
    reports: bool = True
    """Upload the run's reports and logs. Turn it off for a session that is not a pipeline."""
    caches: Sequence[Cache] = ()
    timeout_minutes: int = 60
    submodules: bool | Literal["recursive"] = False
    python: str = ""
    """The Python that runs nox, if not `ci.python`."""
    only_on: Sequence[str] = ()
    """Run only on these branches, or on `only_on_tags`. A name may end in `*`."""
    only_on_tags: Sequence[str] = ()
    """Run only on these tags, or on `only_on`. A name may end in `*`, and `*` alone is any tag."""
    or_if: str = ""
    """Also run on any other ref when the CI variable of this name is 1, or this parameter true."""
    or_with: Mapping[str, str] = field(default_factory=dict)
    """Also run on any other ref when one of these text parameters has the value given here."""
    only_if: str = ""
    """Run only when the boolean parameter of this name is true."""
    needs: Sequence[str] = ()
    """Jobs that must have passed, though this one takes no artifact from them."""
    matrix: Mapping[str, Sequence[Value]] | Sequence[Mapping[str, Value]] = ()
    """Run once for each leg: each combination of a mapping's lists, or each mapping of a list.

    A leg's `id` is made from its values, unless it has one.
    """
    legs: tuple[str, str] | None = None
    """(JOB, MACHINE): run once for each leg of MACHINE that JOB's session passes to `fan_out`."""
    shared_cache: bool = True
    """Keep step results between runs. Turn it off for a job that builds or uploads a release."""
    approval: str = ""
    """Wait for a person: GitHub's environment of this name, or on Azure a manual validation."""
    identity: bool = False
    """Let the job ask for GitHub's short-lived identity token. Azure's jobs get none."""


@dataclass(frozen=True)
class Workflow:
    """Triggers and jobs. It becomes the file `NAME.yml` for each system."""

    name: str
    jobs: Sequence[Job]
    _: KW_ONLY
    title: str = ""
    push: Trigger | None = None
    pull_request: Trigger | None = None
    schedule: Sequence[str] = ()
    """Cron lines, in UTC."""
    manual: bool = True
    reusable: bool = False
    """Other workflows call it. On Azure it is a template of jobs, and has no triggers."""
    parameters: Sequence[Parameter] = ()
    concurrency: str = ""
    """GitHub's concurrency group, in which a new run cancels the older one. Azure ignores it, and
    cancels a pull request's older run by itself."""
    earlier_run: tuple[str, str] | None = None
    """The names of a boolean parameter and of a parameter for a run's id. When the first is on,
    jobs take that run's artifacts, and the jobs that would build them are skipped."""
    folders: Mapping[System, str] = field(default_factory=dict)
    """Where its file goes, if not in `ci.github_dir` or `ci.azure_dir`."""


added: dict[str, Workflow] = {}


def add_workflow(workflow: Workflow) -> None:
    """Have `nox -s ci` write this workflow too. It replaces a built-in one of the same name."""
    check_types(add_workflow, locals())
    check_fields(workflow)
    added[workflow.name] = workflow
