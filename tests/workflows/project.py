"""A team's repository, for which wrappers are generated in this process."""

import re
import subprocess
from pathlib import Path
from unittest import mock

from ruamel.yaml import YAML

from noxyard import catalog
from noxyard.core.config import Config
from noxyard.tools.ci import Ci, Layout, stale
from noxyard.workflows import declaration as workflow
from noxyard.workflows import files

ROOT = Path(__file__).parents[2]
PINNED = f"git+https://example.com/noxyard@{'0' * 40}"


def changes(
    folder, toml="", workflows=(), install=PINNED, noxfile="noxfile.py", without=(), variables=()
):
    (folder / ".git").mkdir(exist_ok=True)
    (folder / "noxyard.toml").write_text(toml, encoding="utf-8")
    config = Config.load(
        folder / "noxyard.toml", dict(variables), [f"ci.install={install}"], folder
    )
    with mock.patch.dict(workflow.added, {each.name: each for each in workflows}, clear=True):
        layout = Layout.of(config.apply(Ci()), folder / noxfile)
        return stale(config, layout, catalog.SESSIONS.keys() - without)


def generate(folder, *args, **more):
    """Write the files, and return their contents by "SYSTEM/WORKFLOW"."""
    files.apply_changes(changes(folder, *args, **more))
    return {f"{path.parent.name}/{path.stem}": load(path) for path in folder.rglob("ci/*/*.yml")}


def load(path):
    return YAML(typ="safe", pure=True).load(path)


def jobs_of(document):
    jobs = document["jobs"]
    return jobs if isinstance(jobs, dict) else {job["job"]: job for job in jobs}


def script(step):
    return step.get("run") or step.get("script") or ""


def nox_step(job):
    """The job's nox call: a step, or else the inputs and variables that its shared steps get."""
    flat = ({**step, **step.get("with", {}), **step.get("parameters", {})} for step in job["steps"])
    (step,) = (step for step in flat if script(step).startswith("nox "))
    return {"env": {}, **step}


def kinds(job):
    """What each step is: its action or task, or the first words of its command."""
    names = (step.get("uses") or step.get("task") or script(step) for step in job["steps"])
    return [" ".join(name.partition("@")[0].split()[:3]) or "checkout" for name in names]


def examples(language):
    page = (ROOT / "docs/how-to/ci.md").read_text(encoding="utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page)


def run(*argv, **options):
    done = subprocess.run(
        list(map(str, argv)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        **options,
    )
    return done.returncode, done.stdout
