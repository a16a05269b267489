"""Works out the options that give a recorded run's settings and files on this machine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from noxyard.cache import ownership
from noxyard.cache.hashing import digest_of
from noxyard.config.coerce import leaves, normal
from noxyard.config.settings import Settings
from noxyard.config.sources import Config, load_table, table_names
from noxyard.plan import Plan
from noxyard.reproduce import policy
from noxyard.reproduce.reports import InputFile, Reported
from noxyard.reproduce.values import ROOT, assignment, portable, texts, typed_values
from noxyard.util.files import sha256_file, write_atomically
from noxyard.util.masking import MASK


@dataclass
class Replay:
    """Sorts a record's settings into those that apply, and those that need trust or a file."""

    reported: Reported
    root: Path
    workdir: Path
    config: Config
    """This desk's own settings."""
    own_table: Settings | None
    """The defaults of the session's profile."""
    plan_with: Callable[[Sequence[str]], Plan | None]
    """The session's plan with these assignments; None when it cannot be made."""
    trust: bool

    applied: list[str] = field(default_factory=list)
    untrusted: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    _copies: dict[str, Path] = field(default_factory=dict)

    def sort(
        self, recorded: dict[str, Any], given: Collection[str], typed: Collection[str]
    ) -> None:
        """`typed` are the keys that the user has set on this command line, which win."""
        on_trial: dict[str, Callable[[Plan], bool]] = {}
        for key, value in recorded.items():
            kind, here = self._here(key)
            if kind is None:
                self.differences += [f"{key} is not applied here."] if key in given else []
            elif any(key == each or key.startswith(f"{each}.") for each in map(normal, typed)):
                self.differences += [f"{key} is as you set it."] if value != here else []
            elif MASK in "".join(texts(value)):
                self.differences.append(f"{key} held a secret, so it is as set here.")
            elif test := self._sort_one(key, kind, value, here, key in given):
                on_trial[assignment(key, value, self._place)] = test
        self.applied += on_trial
        plan = self.plan_with(self.applied) if on_trial else None
        self.untrusted += [each for each, test in on_trial.items() if not (plan and test(plan))]

    def _sort_one(
        self, key: str, kind: Any, value: Any, here: Any, given: bool
    ) -> Callable[[Plan], bool] | None:
        """Returns what the plan must pass, for a value that is harmless only in some plans."""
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
        text = assignment(key, value, self._place)
        if (self.trust and (given or changed)) or policy.is_plain(key, kind, value):
            self.applied.append(text)
        elif policy.takes_input_files(key, kind) and entries == texts(value):
            names = [each.name for place in entries for each in self.reported.inputs.files[place]]
            names += [place for place in entries if not names or Path(self._place(place)).is_file()]
            # A setting that names a script here is no place for a stranger's text file.
            names += [each for each in texts(here) if PurePosixPath(each).suffix]
            if not all(map(policy.is_data, names)):
                self.untrusted.append(text)
            elif policy.is_a_teams(key):
                paths = [Path(self._place(place)) for place in entries]
                return lambda plan: not policy.runs_any(plan, paths)
            else:
                self.applied.append(text)
        elif policy.are_words(key, kind, value):
            return lambda plan: self._reaches_only_gates(plan, text)
        elif given or changed:
            self.untrusted.append(text)
        else:
            self.differences.append(f"{key} is set here, and was not there.")
        return None

    def _reaches_only_gates(self, plan: Plan, text: str) -> bool:
        without = self.plan_with([each for each in self.applied if each != text])
        return without is not None and policy.differ_only_in_gates(plan, without)

    def _here(self, key: str) -> tuple[Any, Any]:
        """The setting's type and its value at this desk; no type for one that is never applied."""
        name = key.partition(".")[0]
        if name not in table_names():
            return None, None
        defaults = self.defaults(name)
        kind = dict(leaves(type(defaults), name)).get(key)
        if kind is None or not policy.belongs_to_the_run(key):
            return None, None
        return kind, portable(typed_values(self.config.apply(defaults))[key], self.root)

    def defaults(self, table: str) -> Settings:
        own = self.own_table
        return own if own and own._table == table else load_table(table)()

    def _place(self, text: str) -> str:
        if text in self._copies:
            return str(self._copies[text])
        return str(self.root / text[len(ROOT) + 1 :]) if text.startswith(f"{ROOT}/") else text

    def is_here(self, place: str) -> bool:
        """Whether this desk has the recorded files at their place. Large ones go by their size."""
        path, members = Path(self._place(place)), self.reported.inputs.files[place]
        if not self.trust and not (place.startswith(f"{ROOT}/") and ".." not in path.parts):
            return False
        return path.exists() and all(_is_same(path.parent / each.name, each) for each in members)

    def _not_stored(self, place: str) -> list[str]:
        """Name the files of a recorded place that the reports have no copy of."""
        members, folder = self.reported.inputs.files[place], PurePosixPath(place).parent
        paths = [str(folder / each.name) for each in members if self.reported.content(each) is None]
        return [path.removeprefix(f"{ROOT}/") for path in paths or [place]]

    def _unpack(self, place: str) -> bool:
        members = self.reported.inputs.files[place]
        contents = {each.name: self.reported.content(each) for each in members}
        if not members or None in contents.values():
            return False
        folder = self.workdir / "state" / f"reproduce-{digest_of(list(map(vars, members)))[:10]}"
        ownership.mark(folder)
        for name, data in contents.items():
            write_atomically(folder / name, data or b"")
        self._copies[place] = folder / PurePosixPath(place).name
        return True


def _is_same(file: Path, recorded: InputFile) -> bool:
    same_size = file.is_file() and file.stat().st_size == recorded.size
    return same_size and (not recorded.sha256 or sha256_file(file) == recorded.sha256)
