"""Decides which of a recorded run's settings and files apply on this machine.

The record may come from a stranger, so it chooses no code to run without `reproduce.trust`.
"""

from __future__ import annotations

import dataclasses
import re
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import msgspec

from noxyard.core.actions.base import action_of
from noxyard.core.config import Config, leaves, load_table, normal, table_names
from noxyard.core.files import sha256_file, write_atomically
from noxyard.core.plan import Plan
from noxyard.core.provenance import (
    ROOT,
    assignment,
    belongs_to_the_run,
    declared_for,
    is_a_teams,
    is_data,
    portable,
    texts,
    typed_values,
)
from noxyard.core.references import Ref, stand_ins
from noxyard.core.secrets import MASK
from noxyard.core.settings import Settings
from noxyard.core.steps import Step
from noxyard.core.store import local
from noxyard.core.store.hashing import digest_of
from noxyard.errors import NoxyardError
from noxyard.tools.reported import InputFile, ReportedRun


@dataclass
class RecordedSettings:
    """Decides for each recorded setting whether it applies here, needs trust or lacks a file.

    A "place" is a path as the record spells it. The record lists the files that each place held.
    """

    reported: ReportedRun
    root: Path
    workdir: Path
    config: Config
    """The user's own settings."""
    own_table: Settings | None
    """The defaults of the session's profile."""
    plan_with: Callable[[Sequence[str]], Plan | None]
    """Makes the session's plan with the given assignments. It returns None if that fails."""
    trust: bool

    applied: list[str] = field(default_factory=list)
    untrusted: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    _copies: dict[str, Path] = field(default_factory=dict)

    def classify(
        self, recorded: dict[str, Any], given: Collection[str], typed: Collection[str]
    ) -> None:
        """Classify each recorded setting.

        `given` are the keys that were not at their defaults in that run. `typed` are the keys on
        this command line, which win over the record.
        """
        plan_checks: dict[str, Callable[[Plan], bool]] = {}
        if (build := recorded.get("builds.chosen")) and "builds" not in typed:
            self._choose_build(str(build))
        for key, value in recorded.items():
            kind, here = self._local_setting(key)
            if kind is None:
                self.differences += [f"{key} is not applied here."] if key in given else []
            elif any(key == each or key.startswith(f"{each}.") for each in map(normal, typed)):
                self.differences += [f"{key} is as you set it."] if value != here else []
            elif MASK in "".join(texts(value)):
                self.differences.append(f"{key} held a secret, so it is as set here.")
            elif test := self._classify_one(key, kind, value, here, key in given):
                plan_checks[assignment(key, value, self._local_text)] = test
        self.applied += plan_checks
        plan = self.plan_with(self.applied) if plan_checks else None
        self.untrusted += [each for each, test in plan_checks.items() if not (plan and test(plan))]

    def _choose_build(self, name: str) -> None:
        """Choose the user's own build of that name, so that the settings it has need no trust."""
        try:
            self.config = self.config.choosing(load_table("builds"), name)
        except NoxyardError:
            self.applied.append(assignment("builds.by_name", {name: {}}))

    def _classify_one(
        self, key: str, kind: Any, value: Any, here: Any, given: bool
    ) -> Callable[[Plan], bool] | None:
        """Apply or reject one setting. If its safety depends on the plan, return that check."""
        entries = [place for place in texts(value) if place in self.reported.inputs.files]
        changed = [place for place in entries if not self.is_here(place)]
        if value == here and not changed:
            return None
        if lost := [place for place in changed if not self._unpack(place)]:
            names = [name for place in lost for name in self._not_stored(place)]
            self.missing.append(
                f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not in the reports. "
                f"Pass --set {key}=PATH. Reports hold the small files that git tracks, "
                "and those in the job's runs.copy_inputs."
            )
            return None
        text = assignment(key, value, self._local_text)
        if (self.trust and (given or changed)) or is_plain(key, kind, value):
            self.applied.append(text)
        elif _takes_input_files(key, kind) and entries == texts(value):
            names = [each.name for place in entries for each in self.reported.inputs.files[place]]
            names += [
                place for place in entries if not names or Path(self._local_text(place)).is_file()
            ]
            # If the setting names a script here, a stranger's text file would be run in its place.
            names += [each for each in texts(here) if PurePosixPath(each).suffix]
            if not all(map(is_data, names)):
                self.untrusted.append(text)
            elif is_a_teams(key):
                paths = [Path(self._local_text(place)) for place in entries]
                return lambda plan: not _runs_any(plan, paths)
            else:
                self.applied.append(text)
        elif _are_words(key, kind, value):
            return lambda plan: self._reaches_only_gates(plan, text)
        elif given or changed:
            self.untrusted.append(text)
        else:
            self.differences.append(f"{key} is set here, and was not there.")
        return None

    def _reaches_only_gates(self, plan: Plan, text: str) -> bool:
        """Return whether an assignment changes nothing in the plan but its gates."""
        without = self.plan_with([each for each in self.applied if each != text])
        return without is not None and _differ_only_in_gates(plan, without)

    def _local_setting(self, key: str) -> tuple[Any, Any]:
        """Return a setting's type and its value here. The type is None if it is never applied."""
        name = key.partition(".")[0]
        if name not in table_names():
            return None, None
        own = self.own_table
        defaults = own if own and own._table == name else load_table(name)()
        kind = dict(leaves(type(defaults), name)).get(key)
        if kind is None or not belongs_to_the_run(key):
            return None, None
        return kind, portable(typed_values(self.config.apply(defaults))[key], self.root)

    def _local_text(self, text: str) -> str:
        """Return a recorded text with a recorded path replaced by its copy or its path here."""
        if text in self._copies:
            return str(self._copies[text])
        return str(self.root / text[len(ROOT) + 1 :]) if text.startswith(f"{ROOT}/") else text

    def is_here(self, place: str) -> bool:
        """Return whether a place holds the recorded files. A large file is compared by size."""
        path, members = Path(self._local_text(place)), self.reported.inputs.files[place]
        if not self.trust and not (place.startswith(f"{ROOT}/") and ".." not in path.parts):
            return False
        return path.exists() and all(_is_same(path.parent / each.name, each) for each in members)

    def _not_stored(self, place: str) -> list[str]:
        """Return the files of a place that the reports have no copy of."""
        members, folder = self.reported.inputs.files[place], PurePosixPath(place).parent
        paths = [str(folder / each.name) for each in members if self.reported.content(each) is None]
        return [path.removeprefix(f"{ROOT}/") for path in paths or [place]]

    def _unpack(self, place: str) -> bool:
        """Write the stored copies of a place's files. Return False if the reports lack one."""
        members = self.reported.inputs.files[place]
        contents = {each.name: self.reported.content(each) for each in members}
        if not members or None in contents.values():
            return False
        digest = digest_of(list(map(msgspec.structs.asdict, members)))
        folder = self.workdir / "state" / f"reproduce-{digest[:10]}"
        local.mark_as_ours(folder)
        for name, data in contents.items():
            write_atomically(folder / name, data or b"")
        self._copies[place] = folder / PurePosixPath(place).name
        return True


def _is_same(file: Path, recorded: InputFile) -> bool:
    same_size = file.is_file() and file.stat().st_size == recorded.size
    return same_size and (not recorded.sha256 or sha256_file(file) == recorded.sha256)


# These rules say what any record may set. Everything else needs `reproduce.trust`.


def kinds_in(kind: Any) -> set[Any]:
    """Return the types of the values in a setting, through lists, mappings and `| None`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is None or origin is Literal:
        return {origin or kind} - {type(None), ...}
    values = inner[1:] if origin.__name__ == "Mapping" else inner
    return {found for each in values for found in kinds_in(each)}


def is_plain(key: str, kind: Any, value: Any) -> bool:
    """Return whether a value is a number, a switch, a choice, or text that its table allows."""
    if isinstance(value, dict) and not all(re.fullmatch(r"\w[\w./:-]*", name) for name in value):
        return False
    if kinds_in(kind) <= {bool, int, float, Literal}:
        return True
    form = declared_for(key).texts.get(key.partition(".")[2], getattr(kind, "plain_form", None))
    return form is not None and all(re.fullmatch(form, each) for each in texts(value))


def _are_words(key: str, kind: Any, value: Any) -> bool:
    """Return whether a value is plain text in a team's setting, with no path, URL or option."""
    words = all(re.fullmatch(r"(\w[\w ,.'!?-]*)?", each) for each in texts(value))
    return is_a_teams(key) and kinds_in(kind) == {str} and not isinstance(value, dict) and words


def _differ_only_in_gates(one: Plan, other: Plan) -> bool:
    def without_gates(plan: Plan) -> list[Step]:
        steps = (step for step in plan.steps.values() if not step.action.only_judges)
        return [dataclasses.replace(step, check=None) for step in steps]

    return without_gates(one) == without_gates(other)


def _takes_input_files(key: str, kind: Any) -> bool:
    declared = key.partition(".")[2] in declared_for(key).files
    return kinds_in(kind) == {Path} and (is_a_teams(key) or declared)


def _runs_any(plan: Plan, paths: Collection[Path]) -> bool:
    """Return whether the plan installs, imports, builds from or starts one of these files."""
    refs = (ref for step in plan.steps.values() for ref in stand_ins(action_of(step).code()))
    roots = (ref.root.path for ref in refs if isinstance(ref, Ref) and ref.root.path)
    return any(root.is_relative_to(path) for root in roots for path in paths)
