"""Brings a run back from the other machine, so that it is one of this work folder's runs."""

from __future__ import annotations

import re
import shutil
from pathlib import Path, PurePosixPath

from noxyard.cache import ownership
from noxyard.errors import NoxyardError
from noxyard.model import manifest
from noxyard.model.manifest import Manifest
from noxyard.model.record import RunRecord
from noxyard.remote.connection import Connection
from noxyard.util import locks
from noxyard.util.files import GIB, remove_tree, walk


def bring_back(connection: Connection, run_id: str, workdir: Path) -> RunRecord:
    """The record, with this machine's paths. The caller saves it."""
    if not re.fullmatch(ownership.RUN_ID, run_id) or "/" in run_id:
        raise NoxyardError(f"{connection.host} names a run {run_id!r}.", "Check its work folder.")
    folder = workdir / "runs" / run_id
    connection.fetch(f"work/runs/{run_id}", folder)
    record = RunRecord.read(folder / "run.json")
    record.id = run_id
    for step in record.steps:
        step.log = step.log and str(folder / "logs" / PurePosixPath(step.log).name)
    names, record.artifacts = list(record.artifacts), {}
    for name in (each for each in names if re.fullmatch(r"\w[\w.:+ -]*", each)):
        copy, target = folder / "artifacts" / name, workdir / "artifacts" / name
        # What the last call brought is copied from here, and not over the network.
        known = [f"--copy-dest={target}"] if target.is_dir() else []
        connection.fetch(f"work/artifacts/{name}", copy, *known)
        with locks.beside(target).held():
            _deliver(copy, target, record.warnings)
        if sum(each.size for each in Manifest.read(copy).files) > GIB:  # As for a run here.
            remove_tree(copy)
        record.artifacts[name] = str(copy)
    return record


def _deliver(copy: Path, target: Path, warnings: list[str]) -> None:
    """Replace the earlier artifact's files, and keep any that the user has added or edited."""
    ours: set[str] = set()
    delivered: dict[str, str] = {}
    if (target / manifest.NAME).is_file():
        delivered = Manifest.read(target).checksums
        ours = {manifest.NAME, *delivered}
    there = set(walk(target)) if target.is_dir() else set()
    clash = there.intersection(walk(copy)) - ours
    if clash or target.is_symlink() or (there and not ours):
        raise NoxyardError(
            f"{target / min(clash, default='')} is in the way, and noxyard did not make it.",
            f"Move it. This run's artifact is in {copy}.",
        )
    if rescued := manifest.rescue_edits(target, delivered, Manifest.read(copy).checksums):
        warnings.append(rescued)
    # In this order, an interruption leaves no file of ours that the manifest does not list.
    for name in (there & ours) - {manifest.NAME}:
        (target / name).unlink(missing_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    shutil.copy(copy / manifest.NAME, target)
    shutil.copytree(copy, target, dirs_exist_ok=True)
