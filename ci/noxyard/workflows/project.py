"""The repository that wrappers are written for: how its jobs install noxyard and call nox."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePosixPath

from noxyard.core.network.access import file_url_path, shown
from noxyard.errors import NoxyardError
from noxyard.workflows import jobs
from noxyard.workflows.declaration import Artifact, Job, Workflow
from noxyard.workflows.jobs import as_text, expanded_legs, filled_in, has_legs
from noxyard.workflows.site import SiteAdditions

# CI installs one exact build of noxyard, since the name on PyPI belongs to someone else.

_REMEDY = (
    "Set ci.install to git+https://HOST/PATH@COMMIT, to a wheel's URL that ends in #sha256=DIGEST,"
    " or to a folder or wheel in this repository."
)


def pinned_install(setting: str, root: Path) -> str:
    """Return pip's argument for noxyard. By default it is where this noxyard came from."""
    source = setting.strip() or installed_from()
    source = re.sub(r"^noxyard\s*@\s*", "", source, flags=re.IGNORECASE)
    source = str(file_url_path(source) or source)
    if not source:
        raise NoxyardError("It is not known where CI can install noxyard from.", _REMEDY)
    return _url(source) if "://" in source else _path(source, root)


def installed_from() -> str:
    try:
        origin = json.loads(metadata.distribution("noxyard").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return ""
    url = str(origin.get("url", ""))
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"git+{url}@{commit}{inside}"
    if sha256 := origin.get("archive_info", {}).get("hashes", {}).get("sha256"):
        return f"{url}#sha256={sha256}"
    return url


def _url(url: str) -> str:
    if "?" in url or re.match(r"[^/]*://[^/]*:[^/]*@|(git\+)?https?://[^/]*@", url):
        raise NoxyardError(
            f"ci.install ({shown(url)}) has a login or a query, which would be committed.",
            "Leave it out, and sign in with a `before` step.",
        )
    if not re.fullmatch(r"git\+.*@[0-9a-f]{40}(#.*)?|https?://.*[#&]sha256=[0-9a-f]{64}.*", url):
        raise NoxyardError(f"ci.install ({url}) is not pinned to one build.", _REMEDY)
    return url


def _path(text: str, root: Path) -> str:
    path = (root / text).resolve()
    if not (path.is_file() or (path / "pyproject.toml").is_file()):
        raise NoxyardError(
            f"ci.install ({text}) is no URL, wheel or project folder. noxyard is not on PyPI.",
            _REMEDY,
        )
    if not path.is_relative_to(root):
        raise NoxyardError(f"CI cannot reach noxyard at {path}, outside this repository.", _REMEDY)
    # With no ./ in front, pip would look a folder's name up on the index.
    return "." if path == root else f"./{path.relative_to(root).as_posix()}"


# The repository that wrappers are written for, and the nox call that a job makes in it.

CACHE_DIR = "NOXYARD_CACHE_DIR"
CACHE_PUSH = "NOXYARD_CACHE_PUSH"
CACHE_REMOTE = "NOXYARD_CACHE_REMOTE"

SHARED_INPUTS = {
    "run": "The nox call",
    "python": "The Python to set up; empty for none",
    "cache_dir": "Where noxyard keeps environments and downloads",
    "takes": "An artifact to download",
    "from_run": "The run to take it from; empty for this one",
    "results": "The name under which step results are kept between runs",
    "gives": "An artifact to upload when the call passes",
    "reports": "The name under which reports go up; empty for none",
}
"""What a job tells GitHub's composite action, or Azure's template."""

_CACHE_LOGINS = {
    "http": ("CACHE_TOKEN",),
    "https": ("CACHE_TOKEN",),
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
}


@dataclass(frozen=True, kw_only=True)
class Project:
    """The repository that the wrappers are for. Paths are relative to its root."""

    noxfile: PurePosixPath
    install: str
    python: str
    actions: Mapping[str, str]
    cache_remote: str
    cache_secrets: Sequence[str] | None
    results_mib: int
    """How much of GitHub's cache one job's step results may take."""
    ccache_gib: int | None = None
    """How much of GitHub's cache one job's ccache may take. None if a setting gives the size."""

    @property
    def shared_name(self) -> str:
        """The name of the files that this noxfile's workflows share. Each noxfile has its own."""
        where = str(self.noxfile.with_suffix("")).removesuffix("noxfile")
        return "-".join(["noxyard", *re.findall(r"\w+", where)])

    @property
    def installer_lock(self) -> PurePosixPath:
        return self.noxfile.with_name(f"{self.shared_name}-ci.txt")

    @property
    def python_script(self) -> PurePosixPath:
        return self.installer_lock.with_suffix(".py")

    def python_command(self, python: str) -> str:
        """Return the command with which the machine's `python` sets up the job's."""
        return f"{python} {jobs.command(['-I', str(self.python_script), str(self.installer_lock)])}"

    def path(self, *parts: str) -> str:
        """Return a place in the work folder."""
        return str(self.noxfile.parent.joinpath(".noxyard", *parts))

    def install_commands(self) -> dict[str, str]:
        """Return the commands that install noxyard, by title. All that they fetch is pinned."""
        pip = ["python", "-m", "pip", "install", "-q"]
        # Forced, since pip takes two commits with one version number for the same thing.
        alone = ["--no-deps", "--no-build-isolation", "--force-reinstall"]
        commands = {
            "Install uv": [*pip, "--require-hashes", "-r", str(self.installer_lock)],
            "Install noxyard": [*pip, *alone, self.install],
            "Install its dependencies": ["python", "-m", "noxyard.workflows.uv_install"],
        }
        return {title: jobs.command(words) for title, words in commands.items()}

    def nox_command(self, job: Job) -> str:
        words = ["nox"]
        if str(self.noxfile) != "noxfile.py":
            words += ["-f", str(self.noxfile)]
        options = ["--profile", job.profile] if job.profile else []
        if job.wheel:
            published = job.wheel not in jobs.takes(job)
            options += ["--wheel", job.wheel if published else self.path("incoming", job.wheel)]
        options += [*(["--build", job.build] if job.build else []), *job.arguments]
        words += ["-s", *jobs.job_sessions(job), *(["--", *options] if options else [])]
        return jobs.command(words)

    def fetched(self, names: Sequence[str]) -> str:
        """Return the value of `FETCHED`, from which a failed run says how to get its artifacts."""
        return ";".join(f"{n}={self.path('incoming', n)}" for n in names if "*" not in n)

    def setting_variables(self, job: Job, identity: bool) -> dict[str, str]:
        """Return the job's own settings, as variables."""
        return {
            name: text.replace("{incoming}", self.path("incoming")).replace(
                "{identity}", as_text(identity)
            )
            for name, text in (jobs.variable(k, as_text(v)) for k, v in job.settings.items())
        }

    def remote(self, job: Job, site: SiteAdditions) -> str:
        """Return the shared cache that the job uses, if one is set."""
        if not keeps_results(job):
            return ""
        own = job.settings.get("cache.remote", self.cache_remote)
        return str(site.variables.get(CACHE_REMOTE, own))

    def secrets_to_push(self, job: Job, site: SiteAdditions) -> Sequence[str]:
        """Return the CI system's secrets with which the job writes to its shared cache."""
        if not (remote := self.remote(job, site)):
            return ()
        if self.cache_secrets is not None:
            return self.cache_secrets
        return ("CACHE_SIGNING_KEY", *_CACHE_LOGINS.get(remote.partition("://")[0].lower(), ()))


def keeps_results(job: Job) -> bool:
    return job.shared_cache and job.reports  # Only a pipeline has reports, or step results.


@dataclass(frozen=True, kw_only=True)
class JobCall:
    """A job's nox call and the files around it, with the leg's values in one system's syntax."""

    run: str
    python: str
    cache_dir: str
    """Empty unless the site has chosen the folder."""
    takes: list[str]
    gives: list[Artifact]
    label: str
    """The job's name, with its leg's."""
    reports: str
    results: str
    """The name under which the CI system's cache keeps step results; empty if it does not."""

    @classmethod
    def of(
        cls,
        workflow: Workflow,
        job: Job,
        project: Project,
        site: SiteAdditions,
        leg: Callable[[str], str],
    ) -> JobCall:
        for each in expanded_legs(job):
            project.nox_command(each)  # It refuses a leg's value that a shell would interpret.
        label = f"{job.name}-{{leg.id}}" if has_legs(job) else job.name
        carried = keeps_results(job) and site.caches and not project.remote(job, site)
        call = cls(
            run=project.nox_command(job),
            python=project.python and (job.python or project.python),
            cache_dir=str(site.variables.get(CACHE_DIR, "")),
            takes=jobs.takes(job),
            gives=jobs.gives(job),
            label=label,
            reports=f"reports-{label}" if job.reports else "",
            results=f"{workflow.name}-{label}" if carried else "",
        )
        return filled_in(call, leg)

    @property
    def shared_take(self) -> str:
        """The artifact that the shared steps download. They can download only one, by name."""
        named = [name for name in self.takes if "*" not in name]
        return named[0] if len(named) == 1 else ""

    @property
    def shared_give(self) -> str:
        """The artifact that the shared steps upload: the first with no options."""
        return next((each.name for each in self.gives if each == Artifact(each.name)), "")

    @property
    def other_takes(self) -> list[str]:
        return [name for name in self.takes if name != self.shared_take]

    @property
    def other_gives(self) -> list[Artifact]:
        return [each for each in self.gives if each != Artifact(self.shared_give)]

    def shared_inputs(self, project: Project, from_run: str) -> dict[str, str]:
        """Return the values of `SHARED_INPUTS` that differ from their defaults."""
        inputs = {
            "cache_dir": self.cache_dir,
            "takes": self.shared_take,
            "from_run": self.shared_take and from_run,
            "results": self.results,
            "gives": self.shared_give,
            "reports": self.reports,
        }
        python = {} if self.python == project.python else {"python": self.python}
        return {"run": self.run, **python, **{key: text for key, text in inputs.items() if text}}
