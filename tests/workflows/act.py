"""Runs a generated workflow with act, on this machine, with stand-ins for GitHub's actions."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from noxyard.workflows.github import ACTIONS
from tests.workflows.project import generate, load, run

# An action's inputs, and what its stand-in does with them. Checking out is built into act.
# As on GitHub, a cache belongs to its path, is never replaced, and the newest of a prefix is taken.
CACHE_INPUTS = ["path", "key", "restore-keys"]
CACHES = 'caches="$STORE/caches/$(echo "$IN_PATH" | cksum | tr -dc 0-9)"; mkdir -p "$caches"\n'
RESTORE = """newest=$(ls -t "$caches" | grep "^$IN_RESTORE_KEYS" | head -n 1) || true
    if [ -n "$newest" ]; then mkdir -p "$IN_PATH"; tar -xf "$caches/$newest" -C "$IN_PATH"; fi"""
SAVE = """if [ -d "$IN_PATH" ] && [ ! -e "$caches/$IN_KEY" ]; then
    tar -cf "$caches/$IN_KEY" -C "$IN_PATH" .; fi"""
STAND_INS = {
    "cache": (CACHE_INPUTS, "true"),
    "cache/restore": (CACHE_INPUTS, CACHES + RESTORE),
    "cache/save": (CACHE_INPUTS, CACHES + SAVE),
    "upload-artifact": (
        ["name", "path", "include-hidden-files", "if-no-files-found", "overwrite"],
        """if [ -d "$IN_PATH" ]; then
            mkdir -p "$STORE/$GITHUB_RUN_ID" && cp -R "$IN_PATH" "$STORE/$GITHUB_RUN_ID/$IN_NAME"
        else [ "$IN_IF_NO_FILES_FOUND" = ignore ]; fi""",
    ),
    "download-artifact": (
        ["name", "pattern", "path", "run-id", "github-token"],
        """from="$STORE/$GITHUB_RUN_ID"; mkdir -p "$IN_PATH"
        if [ -n "$IN_GITHUB_TOKEN" ]; then from="$STORE/$IN_RUN_ID"; fi
        if [ -n "$IN_NAME" ]; then cp -R "$from/$IN_NAME/." "$IN_PATH"
        else find "$from" -mindepth 1 -maxdepth 1 -name "$IN_PATTERN" -exec cp -R {} "$IN_PATH" ';'
        fi""",
    ),
}


@dataclass
class Outcome:
    code: int
    lines: list
    artifacts: Path

    @property
    def results(self):
        return {line["jobID"]: line["jobResult"] for line in self.lines if "jobResult" in line}

    @property
    def output(self):
        return "\n".join(line.get("msg", "").rstrip() for line in self.lines)


def act(scratch, repository, workflow, event, *options, tools, number=1):
    """`tools` is the folder with the `python` that the jobs find.

    Each run's `number` gets a new machine: only the artifacts and the caches outlive it.
    """
    arguments = ["-W", workflow, "--json", "--action-offline-mode", "--no-cache-server"]
    arguments += [
        "--action-cache-path",
        scratch / f"act-{number}",
        "--container-daemon-socket",
        "-",
    ]
    arguments += ["--env", f"STORE={scratch / 'store'}"]
    arguments += ["--env", f"GITHUB_RUN_ID={number}"]
    arguments += ["--secret", "GITHUB_TOKEN=stand-in", "--concurrent-jobs", "1"]
    for name, (inputs, script) in STAND_INS.items():
        env = {f"IN_{key.upper().replace('-', '_')}": f"${{{{ inputs.{key} }}}}" for key in inputs}
        action = {
            "inputs": {key: {"default": ""} for key in inputs},
            "runs": {"using": "composite", "steps": [{"shell": "bash", "run": script, "env": env}]},
        }
        (scratch / "actions" / name).mkdir(parents=True, exist_ok=True)
        (scratch / "actions" / name / "action.yml").write_text(json.dumps(action))
    for name, (commit, _) in ACTIONS.items():
        arguments += ["--local-repository", f"{name}@{commit}={scratch / name}"]
    for job in load(repository / workflow)["jobs"].values():
        label = job["runs-on"] if isinstance(job["runs-on"], str) else job["runs-on"][0]
        arguments += ["-P", f"{label}=-self-hosted"]
    env = {**os.environ, "ACT_DISABLE_VERSION_CHECK": "1", "XDG_CONFIG_HOME": str(scratch)}
    env |= {"XDG_CACHE_HOME": str(scratch), "PATH": f"{tools}{os.pathsep}{env['PATH']}"}
    arguments += ["--env", "UV_PYTHON_DOWNLOADS=never"]
    if not (tools / "python3").exists():  # A stand-in for Python needs no setting up.
        program(tools / "python3", "true")
    code, output = run("act", event, *arguments, *options, cwd=repository, env=env)
    lines = [json.loads(x) if x.startswith("{") else {"msg": x} for x in output.splitlines()]
    return Outcome(code, lines, scratch / f"store/{number}")


def commit_all(repository, branch="main"):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-b", branch], ["add", "-A"], [*identity, "commit", "-m", "Start"]):
        assert run("git", *words, cwd=repository)[0] == 0


def commit_generated(repository, name, *workflows, branch="main", toml=""):
    generate(repository, f'[ci]\npipelines = ["{name}"]\n{toml}', workflows)
    (repository / ".git").rmdir()
    commit_all(repository, branch)


def program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
