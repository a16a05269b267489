"""The `ci` and `ci_check` sessions, which generate CI files from workflows and settings."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from noxyard import catalog
from noxyard.core.actions.base import action_of
from noxyard.core.config import Config, leaves, load_table, table_names
from noxyard.core.network.git import Git
from noxyard.core.pipelines import Pipeline
from noxyard.core.report.summary import command_line
from noxyard.core.request import job_assignments, setting_variables, split_title
from noxyard.core.run import Invocation, Shared, find_in_nox, tool
from noxyard.core.settings import CacheSettings, Settings
from noxyard.errors import NoxyardError, did_you_mean
from noxyard.executorch.webgpu import EXECUTORCH
from noxyard.genai.checkout import GENAI
from noxyard.ort.builds.settings import Build
from noxyard.ort.release import matrix
from noxyard.ort.release.settings import Package
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.workflows import files, github, jobs, set_up_python, site, uv_install
from noxyard.workflows.built_in import built_in
from noxyard.workflows.declaration import Job, Parameter, System, Workflow, added
from noxyard.workflows.files import Change
from noxyard.workflows.jobs import as_text
from noxyard.workflows.project import Project, pinned_install

_FILLED_LATER = re.compile(r"\{leg\.|\{identity\}|\$\{\{|\$[(\[]")
_MEANT_FOR = {
    "big-models": ONNXRUNTIME,
    "py-packaging": ONNXRUNTIME,
    "webgpu-native": EXECUTORCH,
    "genai-directml": GENAI,
}
"""The project whose repository a built-in workflow belongs in."""


class Ci(Settings, table="ci"):
    """Which CI files `nox -s ci` writes, and what a site adds to them. See docs/how-to/ci.md."""

    pipelines: tuple[str, ...] = ()
    """The workflows to write, such as `big-models`. The default is those that the noxfile declares
    or that were written before, or else the built-in ones that fit the repository."""
    systems: tuple[System, ...] = ("github", "azure")
    """The CI systems to write them for."""
    github_dir: Path | None = None
    """The folder for GitHub Actions files. By default .github/workflows in a GitHub repository,
    unless ci/github beside the noxfile already has generated files; elsewhere, ci/github."""
    azure_dir: Path | None = None
    """The folder for Azure Pipelines files; by default, ci/azure beside the noxfile."""
    install: str = ""
    """Where jobs get noxyard: git+URL@COMMIT, URL#sha256=DIGEST, or a path in the repository.
    By default, where this noxyard came from."""
    python: str = "3.12"
    """The Python that jobs set up to run nox. Empty: use the machine's `python`."""
    actions: Mapping[str, str] = field(default_factory=dict)
    """Other refs for GitHub's actions, by name, such as `actions/checkout`."""
    cache_secrets: tuple[str, ...] | None = None
    """The CI secrets with which jobs write to `cache.remote`. By default CACHE_SIGNING_KEY, with
    CACHE_TOKEN for a web server, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3."""
    github: Mapping[str, Any] = field(default_factory=dict)
    """A site's pools, steps and variables on GitHub, in a table for each WORKFLOW/JOB pattern."""
    azure: Mapping[str, Any] = field(default_factory=dict)
    """A site's pools, steps and variables on Azure, in the same form."""


@tool(Ci)
def ci(call: Invocation) -> None:
    """Write the GitHub Actions and Azure Pipelines wrappers."""
    changes = _stale_here(call)
    if call.request.dry_run:
        _show_diffs(call, changes)
    else:
        files.apply_changes(changes)
        for change in changes:
            if not change.is_copy:
                print("Wrote" if change.new else "Removed", _label(call, change.path))
    _refuse_copies(call, changes)
    if not changes:
        print("The CI wrappers are up to date.")
    cfg = call.config.apply(Ci())
    folder = Layout.of(cfg, call.request.noxfile).folders["github"]
    if not cfg.github_dir and folder.parent.name != ".github" and any(folder.glob("*.yml")):
        print(
            f"GitHub does not run the files in {_label(call, folder)}. To have them run,"
            ' set ci.github_dir = ".github/workflows".'
        )


@tool(Ci)
def ci_check(call: Invocation) -> None:
    """Fail if the CI wrappers are stale."""
    if changes := _stale_here(call):
        _show_diffs(call, changes)
        _refuse_copies(call, changes)
        names = ", ".join(_label(call, change.path) for change in changes)
        command = command_line(call.request.for_session("ci").argv())
        raise NoxyardError(f"Stale: {names}.", f"Run `{command}`, and commit what it changes.")
    print("The CI wrappers are up to date.")


def _stale_here(call: Invocation) -> list[Change]:
    config, sessions = call.config, call.shared.sessions
    layout = Layout.of(config.apply(Ci()), call.request.noxfile)
    changes = stale(config, layout, sessions)
    for workflow in _chosen(config, layout, sessions):
        for note in check_gives(call, workflow):
            print(note)
    return changes


def _refuse_copies(call: Invocation, changes: list[Change]) -> None:
    if copies := [_label(call, change.path) for change in changes if change.is_copy]:
        raise NoxyardError(
            f"Left over, outside the folders that noxyard writes to: {', '.join(copies)}.",
            "Delete it, set ci.github_dir or ci.azure_dir to its folder, or remove its first line"
            " to make it your own.",
        )


def _show_diffs(call: Invocation, changes: list[Change]) -> None:
    for change in changes:
        if not change.is_copy:
            print(change.diff(_label(call, change.path)), flush=True)


def _label(call: Invocation, path: Path) -> str:
    base = call.request.invoked_from.resolve()
    return str(path.relative_to(base) if path.is_relative_to(base) else path)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a noxfile's CI files go, and which of them are there already."""

    root: Path
    """The top of the repository."""
    noxfile: PurePosixPath
    """Relative to `root`."""
    folders: Mapping[System, Path]
    generated: Collection[Path]

    @classmethod
    def of(cls, cfg: Ci, noxfile: Path) -> Layout:
        home = noxfile.parent.resolve()
        root = next((each for each in (home, *home.parents) if (each / ".git").exists()), home)
        relative = PurePosixPath((home / noxfile.name).relative_to(root).as_posix())
        github_dir = (cfg.github_dir or files.default_folder("github", root, relative)).resolve()
        azure_dir = (cfg.azure_dir or files.default_folder("azure", root, relative)).resolve()
        generated = files.generated_files([github_dir, azure_dir], root, relative)
        is_chosen = cfg.github_dir or any(each.is_relative_to(github_dir) for each in generated)
        if not is_chosen and _is_on_github(root):
            github_dir = (root / ".github" / "workflows").resolve()
        return cls(root, relative, {"github": github_dir, "azure": azure_dir}, generated.keys())


def _is_on_github(root: Path) -> bool:
    """Return whether the repository has a `.github` folder, or a remote on a GitHub server."""
    if (root / ".github").is_dir():
        return True
    try:
        remotes = Git(root)("config", "--local", "--get-regexp", r"^remote\..*\.url$")
    except NoxyardError:  # It has no remote, or it is not a repository.
        return False
    hosts = re.findall(r"(?m)^\S+ (?:[\w+]+://)?(?:[^/\s]*@)?([\w.-]+)[:/]", remotes.lower())
    return any("github" in host or host.endswith(".ghe.com") for host in hosts)


def stale(config: Config, layout: Layout, sessions: Collection[str]) -> list[Change]:
    """Return how the files on disk differ from what the workflows and settings call for."""
    cfg, root = config.apply(Ci()), layout.root
    if not cfg.systems:
        raise NoxyardError("ci.systems is empty.", "Choose github, azure or both.")
    chosen = [_with_settings(each, config) for each in _chosen(config, layout, sessions)]

    committed = _committed(config)
    has_ccache_size = committed.apply(Build(ccache_gib=sys.maxsize)).ccache_gib != sys.maxsize
    legs = [leg for each in chosen for leg in jobs.all_legs(each)]
    project = Project(
        noxfile=layout.noxfile,
        install=pinned_install(cfg.install, root),
        python=cfg.python,
        actions=cfg.actions,
        cache_remote=committed.apply(CacheSettings()).remote,
        cache_secrets=cfg.cache_secrets,
        results_mib=github.results_share(legs),
        ccache_gib=None if has_ccache_size else github.ccache_share(legs),
    )
    wanted = {root / project.installer_lock: uv_install.INSTALLER_LOCK.read_text("utf-8")}
    wanted[root / project.python_script] = Path(set_up_python.__file__).read_text("utf-8")
    for system, folder in layout.folders.items():
        if system not in cfg.systems:
            continue
        sites = site.sites(system, getattr(cfg, system), list(_known(config, sessions).values()))
        for path, text in files.render(system, chosen, project, sites, root, folder):
            if path in wanted:
                raise NoxyardError(f"Both systems would write {path}.", "Give each its own folder.")
            wanted[path] = text
    for workflow in chosen:
        _check_values(config, workflow, project, root)
    return files.find_changes(wanted, layout.folders.values(), root, project.noxfile)


def _committed(config: Config) -> Config:
    """Leave out the settings from environment variables, which differ between machines."""
    return Config(tuple(layer for layer in config.layers if not layer.assignment))


def _known(config: Config, sessions: Collection[str]) -> dict[str, Workflow]:
    machines = matrix.machines(config.apply(Package()))
    return {workflow.name: workflow for workflow in built_in(machines, sessions)} | added


def _chosen(config: Config, layout: Layout, sessions: Collection[str]) -> list[Workflow]:
    cfg, known = config.apply(Ci()), _known(config, sessions)
    names = list(dict.fromkeys(cfg.pipelines or _default_names(cfg, layout, known, sessions)))
    for name in names:
        if name not in known:
            raise NoxyardError(
                f"ci.pipelines: there is no workflow {name}.",
                did_you_mean(name, known) or f"There are {', '.join(known)}.",
            )
        jobs.check_workflow(known[name], sessions)
    return [known[name] for name in names]


def _default_names(
    cfg: Ci, layout: Layout, known: Mapping[str, Workflow], sessions: Collection[str]
) -> list[str]:
    """Choose the workflows when `ci.pipelines` names none.

    GitHub starts whatever is in .github/workflows, so another project's never go there unasked.
    A site's table for a workflow asks for that workflow.
    """
    folder = layout.folders["github"]
    is_live = "github" in cfg.systems and folder.parts[-2:] == (".github", "workflows")
    runnable = [
        name
        for name, workflow in known.items()
        if name not in added and all(job.sessions in sessions for job in workflow.jobs)
    ]
    fitting = [name for name, kind in _MEANT_FOR.items() if not kind.lacks(layout.root)]
    offered = {pattern.partition("/")[0] for pattern in (*cfg.github, *cfg.azure)}
    offered.update([] if added else fitting if is_live else runnable)
    written = {path.stem for path in layout.generated}
    chosen = [name for name in runnable if name in written or name in offered]
    new = [name for name in chosen if folder / f"{name}.yml" not in layout.generated]
    if is_live and (unasked := [name for name in new if name not in offered]):
        raise NoxyardError(
            f"GitHub would start to run the built-in workflows {', '.join(unasked)}.",
            "Name the workflows that you want in ci.pipelines.",
        )
    if not chosen and not added:
        session = next(iter(catalog.OWN), "SESSION")
        job = f'noxyard.Job("test", "{session}", pool="ubuntu-24.04")'
        other = f" Or name built-in ones in ci.pipelines: {', '.join(runnable)}."
        raise NoxyardError(
            "The noxfile declares no workflow, and no built-in one fits this project.",
            f'Add one, such as noxyard.add_workflow(noxyard.Workflow("ci", [{job}],'
            f" push=noxyard.Trigger())).{other if runnable else ''}",
        )
    return [*chosen, *added]


def _with_settings(workflow: Workflow, config: Config) -> Workflow:
    """Check the settings that a workflow names, and take its defaults from noxyard.toml."""
    named = [each.setting for each in workflow.parameters if each.setting]
    for key in [*named, *(key for job in workflow.jobs for key in job.settings)]:
        table = key.partition(".")[0]
        known = dict(leaves(load_table(table), table)) if table in table_names() else {}
        # It may also be a key inside a mapping, or the shorthand for a nested table.
        if not any(f"{key}.".startswith(f"{k}.") or k.startswith(f"{key}.") for k in known):
            raise NoxyardError(
                f"Workflow {workflow.name}: there is no setting {key}.",
                did_you_mean(key, known) or f"The tables are {', '.join(table_names())}.",
            )
    parameters = [_with_default(each, config) for each in workflow.parameters]
    return dataclasses.replace(workflow, parameters=parameters)


def _with_default(parameter: Parameter, config: Config) -> Parameter:
    # A parameter outranks noxyard.toml unless it is empty, so its default has to follow the file.
    if not parameter.setting or parameter.default in ("", None):
        return parameter
    table, *path = parameter.setting.split(".")
    before: Any = load_table(table)()
    after: Any = config.apply(before)
    for name in path:
        before, after = getattr(before, name, None), getattr(after, name, None)
    if after == before or type(after) is not type(parameter.default):
        return parameter
    choices = list(dict.fromkeys([*parameter.choices, str(after)])) if parameter.choices else ()
    return dataclasses.replace(parameter, default=after, choices=choices)


def check_gives(call: Invocation, workflow: Workflow) -> Iterator[str]:
    """Raise if a job gives an artifact that its plans lack. Yield a note where that is unknown."""
    legs = jobs.all_legs(workflow)
    for name in dict.fromkeys(each.build for each in legs if each.build):
        call.config.choosing(load_table("builds"), name)  # It refuses an unknown name.
    for job in (each for each in legs if each.gives):
        try:
            made = _planned_artifacts(call, job, _assignments(call, workflow, job))
        except NoxyardError as error:
            yield f"What {workflow.name}/{job.name} gives was not checked. {error.message}"
        else:
            jobs.check_gives(workflow, job, made)


def _check_values(config: Config, workflow: Workflow, project: Project, root: Path) -> None:
    """Raise for a value that a job's session would refuse, with each choice of each parameter."""
    file = next((Path(each.origin.name) for each in config.layers if not each.origin.is_text), None)
    menus = (each for each in workflow.parameters if each.setting)
    choices = [[f"{each.setting}={choice}"] for each in menus for choice in each.choices]
    legs = jobs.all_legs(workflow)
    for job, choice in [*((leg, []) for leg in legs), *((legs[0], each) for each in choices)]:
        known = _known_variables(config, workflow, job, project.setting_variables(job, False))
        try:
            Config.load(file, setting_variables(known), [*job_assignments(known), *choice], root)
        except NoxyardError as error:
            where = f"Job {workflow.name}/{job.name}"
            raise NoxyardError(f"{where}: {error.message}", error.remedy) from None


def _known_variables(
    config: Config, workflow: Workflow, job: Job, own: Mapping[str, str]
) -> dict[str, str]:
    """Return the job's variables that are known before it runs, with default parameters."""
    parameters = [
        _with_default(e, config) for e in workflow.parameters if e.default not in ("", None)
    ]
    with_defaults = dataclasses.replace(workflow, parameters=parameters)
    variables = {**jobs.parameter_variables(with_defaults, lambda e: as_text(e.default)), **own}
    cfg = config.apply(Ci())
    for system in cfg.systems:
        for pattern, table in getattr(cfg, system).items():
            if fnmatchcase(f"{workflow.name}/{job.name}", pattern):
                variables |= {k: as_text(v) for k, v in table.get("variables", {}).items()}
    return {name: text for name, text in variables.items() if not _FILLED_LATER.search(text)}


def _assignments(call: Invocation, workflow: Workflow, job: Job) -> list[str]:
    own = dict(jobs.variable(key, as_text(value)) for key, value in job.settings.items())
    known = _known_variables(call.config, workflow, job, own)
    layers = Config.load(None, setting_variables(known), (), call.request.invoked_from).layers
    return [*(layer.assignment for layer in layers), *job_assignments(known)]


def _planned_artifacts(call: Invocation, job: Job, given: list[str]) -> list[str]:
    assert call.shared.parse
    build = ["--build", job.build] if job.build else []
    asked = call.shared.parse([*(f"--set={each}" for each in given), *build, *job.arguments])
    request = asked.replace(dry_run=True, config=call.request.config or asked.config)
    dry_run = Invocation(request, Shared(call.secrets))
    plans = []
    for session in jobs.job_sessions(job):
        name, variant = split_title(session)
        pipeline = find_in_nox(name)
        if not isinstance(pipeline, Pipeline):
            raise NoxyardError(f"{name} is not a pipeline, so it has no plan.")
        for profile in [job.profile] if job.profile in pipeline.forms else pipeline.forms:
            variants = [variant] if variant else pipeline.variants or [None]
            plans += [dry_run.plan(pipeline, profile, each) for each in variants]
    steps = (step for plan in plans for step in plan.steps.values())
    made = [name for step in steps for name in action_of(step).artifacts()]
    if not made and (problems := [problem for plan in plans for problem in plan.problems]):
        raise problems[0]  # The plan may have stopped short of its artifacts.
    return list(dict.fromkeys(made))
