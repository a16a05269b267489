"""Puts in a run's folder what it takes to run it again elsewhere, and no secret."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from noxyard.config.settings import Packages, Runs, Sources
from noxyard.plan import Plan
from noxyard.plan.refs import Ref, stand_ins
from noxyard.report import reproduce as instructions
from noxyard.reproduce import policy
from noxyard.reproduce.disclosure import TrackedFiles, looks_secret
from noxyard.reproduce.values import ROOT, portable, typed_values
from noxyard.util.files import MIB, write_atomically
from noxyard.util.masking import MASK, Secrets, holds_secret

FOLDER = "inputs"
"""In a run's folder. Each file there is named by its SHA-256."""
LARGEST_FILE = 4 * MIB
MOST_FILES = 200

_ALL_FILES = 16 * MIB
_SCRIPT = r".*\.(py|sh|cmake|dockerfile)|dockerfile|(requirements|constraints).*\.txt"


def describe(plan: Plan, wheel: str | None, secrets: Secrets, run_folder: Path) -> dict[str, Any]:
    """The record's `inputs`. Small tracked files that settings name are copied to `run_folder`."""
    for name in {secret.variable for step in plan.steps.values() for secret in step.secrets}:
        secrets.add(os.environ.get(name, ""))
    now: dict[str, Any] = {}
    usual: dict[str, Any] = {}
    for defaults in {"packages": Packages(), "sources": Sources(), **plan.tables}.values():
        now |= typed_values(plan.inputs.config.apply(defaults))
        usual |= typed_values(defaults)
    now = {key: value for key, value in now.items() if policy.belongs_to_the_run(key)}
    # Masking text would miss a short one, which could be any word.
    hidden = {key for key, value in now.items() if holds_secret(key.rpartition(".")[2], value)}
    root = plan.inputs.root
    named = {
        ref.root.path
        for ref in stand_ins([value for key, value in now.items() if key not in hidden])
        if isinstance(ref, Ref) and ref.root.path
    }
    passed = sorted({n for step in plan.steps.values() for n in step.pass_env if n in os.environ})
    copier = _Copier(plan, secrets, run_folder)
    described = {
        "folder": str(plan.inputs.invoked_from),
        "python": platform.python_version(),
        "wheel": wheel,
        "settings": [[k, MASK if k in hidden else portable(v, root)] for k, v in now.items()],
        "given": [key for key, value in now.items() if value != usual[key]],
        "variables": [
            [n, MASK if holds_secret(n, os.environ[n]) else os.environ[n]] for n in passed
        ],
        "files": list(copier.entries(named)),
        "copied": copier.copied,
        **instructions.of_this_job(),
    }
    masked = secrets.mask(described)  # As pairs: the mask skips a mapping's keys such as `path`.
    return {**masked, "settings": dict(masked["settings"]), "variables": dict(masked["variables"])}


class _Copier:
    """Describes a run's input files, and copies those that anyone who reads its reports may see."""

    def __init__(self, plan: Plan, secrets: Secrets, run_folder: Path) -> None:
        self.copied: list[str] = []
        self._plan, self._secrets = plan, secrets
        self._folder, self._room = run_folder / FOLDER, _ALL_FILES

    @functools.cached_property
    def _tracked(self) -> TrackedFiles:
        checkouts = (each.path for each in self._plan.checkouts if each.path)
        return TrackedFiles([self._plan.inputs.root, *checkouts])

    @functools.cached_property
    def _asked_for(self) -> list[Path]:
        return [path.resolve() for path in self._plan.inputs.config.apply(Runs()).copy_inputs]

    def _may_copy(self, file: Path, data: bytes) -> bool:
        if any(map(file.resolve().is_relative_to, self._asked_for)):
            return True
        usable = policy.is_data(file.name) or re.fullmatch(_SCRIPT, file.name.lower())
        return bool(usable) and self._tracked.has_content(file, data)

    def entries(self, named: set[Path]) -> Iterator[dict[str, Any]]:
        """One for each path that a setting names, and for each other file that a step reads."""
        plan, root = self._plan, self._plan.inputs.root
        places = (ref.root for step in plan.steps.values() for ref in step.refs)
        inputs = {each.path for each in places if each.kind == "input" and each.path}
        read = {path for path in inputs if "<noxyard" not in portable(path, root)}
        for path in sorted(named):
            if any(each.is_relative_to(path) for each in read):
                # Such as a model's external data and its data sets.
                beside = [
                    e for e in read - named if path.suffix == ".onnx" and path.parent in e.parents
                ]
                beside = [each for each in beside if each.suffix != ".whl"]
                read -= {*beside, *(each for each in read - named if path in each.parents)}
                yield self._entry(path, [path, *sorted(beside)], root, copy=True)
        for path in sorted(read - named):
            if path.is_relative_to(root) and path.is_file() and path.suffix != ".whl":
                yield self._entry(path, [path], root, copy=False)

    def _entry(self, path: Path, tops: list[Path], root: Path, *, copy: bool) -> dict[str, Any]:
        found = (file for top in tops for file in (top.rglob("*") if top.is_dir() else [top]))
        listed = list(itertools.islice(found, MOST_FILES + 1))
        files = sorted(filter(Path.is_file, listed)) if len(listed) <= MOST_FILES else []
        members = [self._member(file, path.parent, copy) for file in files]
        return {"place": portable(path, root), "members": members}

    def _member(self, file: Path, base: Path, copy: bool) -> dict[str, Any]:
        size = file.stat().st_size
        member = {"name": file.relative_to(base).as_posix(), "size": size, "sha256": ""}
        if size > min(LARGEST_FILE, self._room) or not os.access(file, os.R_OK):
            return member
        if looks_secret(file, self._secrets):
            return member
        data = file.read_bytes()
        self._room -= size
        sha256 = hashlib.sha256(data).hexdigest()
        if copy and self._may_copy(file, data):
            write_atomically(self._folder / sha256, data)
            self.copied.append(portable(file, self._plan.inputs.root).removeprefix(f"{ROOT}/"))
        return {**member, "sha256": sha256}
