"""Guards a kept folder against the changes that a tool which goes by times would miss.

The folder holds a record of what its work was made from. Before a step works there, each input that
has changed must be an ordinary edit: a source file that is newer than the work made from it. After
any other change the folder starts again, empty. The user's files are only ever read.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from noxyard.core.actions.base import action_of
from noxyard.core.actions.found import Found, FoundInputs
from noxyard.core.actions.paths import InputFiles, Results
from noxyard.core.files import read_own_json, remove_tree, stat_all, walk, write_json
from noxyard.core.network.git import NEVER_INPUTS
from noxyard.core.references import InputPath, Ref, SourceTree, refs_in
from noxyard.core.steps import Step
from noxyard.core.store.hashing import MISSING, digest_of
from noxyard.core.store.local import Key

_RECORD = ".noxyard-inputs.json"
_MACHINE_CODE = (b"\x7fELF", b"!<arch>", b"!<thin>", b"MZ\x90", b"\xcf\xfa\xed\xfe")
_KNOWS_ITS_COMMANDS = ("CMakeCache.txt", "*/CMakeCache.txt", ".ninja_log", "*/.ninja_log")
"""CMake and Ninja link again when a program's list of objects has changed."""
_COMMAND = ("its arguments", "its variables", "the variable ")
"""The parts of a key that hold a command's flags. make builds nothing again for those."""
_SOFTWARE = "the installed software"
_LIBRARY_INDEX = "file /etc/ld.so.cache"
"""Installing any library rewrites it. The libraries that a step loads count for themselves."""


class Guard:
    """Checks and records the inputs of one kept folder, for one attempt at a step.

    The record has these parts:

    declared  for each file: its digest, and when the last work that could read it began and ended
    steps     for each step: its `tools`, all that it has `found` there, and when its work `ended`
    open      the attempt that is under way, or that was killed
    """

    def __init__(
        self, folder: Path, step: Step, key: Key, results: Results, inputs: InputFiles, unseen: str
    ) -> None:
        self.folder, self._step, self._results, self._inputs = folder, step, results, inputs
        self._paths = results.paths(step)
        self._found = FoundInputs(self._paths, inputs)
        self._file = folder / _RECORD
        self._record = self._read()
        self._tools = self._tools_of(key)
        if unseen == "all" and not step.finds:  # Nothing says which headers and libraries it uses.
            self._tools[_SOFTWARE] = inputs.of_installed_software()
        self._unseen = self._found.unseen(unseen) if unseen else []
        self._tops: dict[str, Path] = {}
        """Where each declared input is now, by the name that its files' names start with."""
        self._declared = self._list_declared()
        self._began = 0

    def missed_change(self) -> str:
        """Say what has changed that the step's tool might not notice, or return ""."""
        if killed := self._record.pop("open", None):
            ended = self._last_write()
            if killed["finds"] and ended >= killed["began"]:
                return f"{killed['step']} was killed, so what it read is not known"
            for known in self._record["declared"].values():
                known[2] = known[2] or ended
        before = self._record["steps"].get(self._step.name, {}).get("tools", self._tools)
        differing = [n for n in before | self._tools if before.get(n) != self._tools.get(n)]
        if self._knows_its_commands:
            differing = [name for name in differing if not name.startswith(_COMMAND)]
        tools = (f"{n} changed" for n in differing if n in before or n.startswith(_COMMAND))
        return next(chain(tools, self._missed_declared(), self._missed(), self._deleted()), "")

    def empty(self) -> None:
        # The record goes last, so that a folder which is half emptied still starts again.
        for entry in sorted(self.folder.iterdir(), key=lambda each: each == self._file):
            remove_tree(entry) if entry.is_dir() else entry.unlink()
        self._record = self._read()

    def begin(self, *, finds: bool) -> None:
        """Note the declared inputs before the work, which may be killed at any time."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        self._began = self._file.stat().st_mtime_ns
        declared = self._record["declared"] | self._entries(self._declared, self._began, None)
        steps = self._record["steps"]
        own = {"found": {}, "ended": 0, **steps.get(self._step.name, {}), "tools": self._tools}
        attempt = {"step": self._step.name, "finds": finds, "began": self._began}
        steps = {**steps, self._step.name: own}
        write_json(self._file, {"declared": declared, "steps": steps, "open": attempt})

    def end(self, found: Found, written: Iterable[str]) -> Found:
        """Note the work, passed or failed. Return what earlier runs found, as it is now.

        An incremental run does not open all that the folder's work was made from.
        """
        if not self._file.exists():  # The step itself has emptied the folder.
            self._record = self._read()
        record, name = self._record, self._step.name
        lasting = ("file ", "list ", "history ")
        inherited = {each for work in self._earlier_work() for each in work["found"]}
        earlier = dict(self._found.states(inherited - found.keys()))
        if (ended := self._last_write()) >= self._began:
            record["declared"] |= self._entries(self._declared, self._began, ended)
            record["declared"] |= self._entries(self._own_sources(), ended, ended)
            states = {n: s for n, s in (earlier | found).items() if n.startswith(lasting)}
            worked = self._as_worked_from(states, set(map(os.path.normpath, written)))
            if _SOFTWARE in self._tools:  # The step itself may have installed some.
                self._inputs.forget()
                self._tools[_SOFTWARE] = self._inputs.of_installed_software()
            record["steps"][name] = {"tools": self._tools, "found": worked, "ended": ended}
        write_json(self._file, record)
        return earlier

    def _as_worked_from(self, states: Found, written: set[str]) -> dict[str, str | None]:
        """Return the states to compare with next time. None stands for a file of its own making."""
        before = self._record["steps"].get(self._step.name, {}).get("found", {})
        paths = {name: self._found.path_of(name) for name in states if name.startswith("file ")}
        stats = stat_all(None, list(paths.values()))
        result: dict[str, str | None] = dict.fromkeys(states)
        for name, path in paths.items():
            if path in written or "|" in states[name] or before.get(name, "") is None:
                continue
            if path not in stats:  # What was made from a deleted file is here, should it return.
                result[name] = before.get(name, MISSING) if self._is_source(path) else MISSING
            elif stat.S_ISREG(stats[path][0]) and stats[path][3] > self._began:
                result[name] = "changed meanwhile"
            else:
                result[name] = states[name]
        return result

    def _missed_declared(self) -> Iterator[str]:
        stats = stat_all(None, [path for path, _ in self._declared.values()])
        for name, (path, digest) in self._declared.items():
            if (known := self._record["declared"].get(name)) and path in stats:
                before, began, ended = known
                time = stats[path][2]
                # A file that was written during the work may have been read in any state.
                if (digest != before or began < time) and time <= ended:
                    yield f"{path} changed without a time newer than the folder's work"
                elif digest != before and _is_machine_code(path):
                    yield f"the library or program {path} changed"

    def _missed(self) -> Iterator[str]:
        """Yield the changes among found inputs. A tool's rules seldom name any but its sources."""
        for work in self._earlier_work():
            known = {n: s for n, s in work["found"].items() if s and n != _LIBRARY_INDEX}
            for name, now in self._found.states(known):
                if now == known[name]:
                    continue
                path = self._found.path_of(name)
                if known[name] == MISSING:
                    yield f"{path} has appeared"
                elif not self._is_source(path) or _is_machine_code(path):
                    yield f"{path} changed"
                elif now != MISSING and Path(path).stat().st_mtime_ns <= work["ended"]:
                    yield f"{path} changed without a time newer than the folder's work"

    def _deleted(self) -> Iterator[str]:
        """Yield the inputs that are gone. make keeps a program that was linked from one."""
        if self._knows_its_commands:
            return
        states = {name: known[0] for name, known in self._record["declared"].items()}
        for work in self._earlier_work():
            states |= {name: state for name, state in work["found"].items() if state}
        for name in (name for name, state in states.items() if state != MISSING):
            tops = (each for each in self._tops.items() if name.startswith(f"{each[0]}/"))
            paths = [f"{top}{name.removeprefix(label)}" for label, top in tops]
            paths += [self._found.path_of(name)] if name.startswith("file ") else []
            yield from (f"{path} is gone" for path in paths if not os.path.lexists(path))

    @property
    def _knows_its_commands(self) -> bool:
        return any(any(self.folder.glob(each)) for each in _KNOWS_ITS_COMMANDS)

    def _earlier_work(self) -> list[dict[str, Any]]:
        """Return the recorded work of this step, and of other sessions' steps in the folder."""
        others = self._results.plan.steps.keys() - {self._step.name}
        return [work for name, work in self._record["steps"].items() if name not in others]

    def _is_source(self, path: str) -> bool:
        """Whether it is the team's, and not one that git ignores in a checkout of the step's."""
        file = Path(path)
        for tree in (ref.root for ref in self._step.refs if not ref.scope):
            if isinstance(tree, SourceTree) and tree.path and file.is_relative_to(tree.path):
                return not self._inputs.is_ignored(tree, file.relative_to(tree.path).as_posix())
        return any(map(file.is_relative_to, self._found.sources.values()))

    def _tools_of(self, key: Key) -> dict[str, str]:
        step, plan = self._step, self._results.plan
        starts: tuple[str, ...] = ("its image", "the system", "the program ")
        if step.declared and action_of(step).has_shell:
            starts += _COMMAND
        tools = {name: part for name, part in key.parts.items() if name.startswith(starts)}
        for name in step.python[:1]:
            tools["its Python environment"] = self._results[name].identity
        if not step.image:  # CMake refuses a tree that was configured for other paths.
            trees = {str(ref.root.path) for ref in step.refs if isinstance(ref.root, SourceTree)}
            places = [str(self.folder.resolve()), str(plan.inputs.root), sorted(trees)]
            tools["the place of the folder or its sources"] = digest_of(places)
        return tools

    def _list_declared(self) -> dict[str, tuple[str, str]]:
        """Return each file's path and digest, by a name that stays when an output moves."""
        files, hasher = {}, self._inputs.hasher
        refs = refs_in(self._step.arguments, keyed_only=True)
        scopes = [Ref(ref.root, ref.parts[: ref.scope]) for ref in refs]
        scopes += [ref for ref in refs if ref.root.hides(ref, self._inputs)]
        listed = set()
        for ref in scopes:
            root = ref.root
            if root.step and self._is_source_step(root.step):
                top = self._paths.path(ref)
                label = "/".join((f"<output of {root.step}>", *self._paths.parts(ref)))
            elif isinstance(root, InputPath | SourceTree) and root.path:
                top = root.path.joinpath(*self._paths.parts(ref))
                label = str(top)
            else:
                continue
            if label in listed:
                continue
            listed.add(label)
            self._tops[label] = top
            if isinstance(root, SourceTree) and not ref.parts:
                names = self._inputs.in_checkout(root)
            else:
                left_out = () if root.step else {*self._inputs.own_folders, *NEVER_INPUTS}
                names = sorted(walk(top, left_out))
            for name, digest in hasher.listing(top, names.copy).items():
                below = name and f"/{name}"
                files[label + below] = (f"{top}{below}", digest)
        # What a container, or a step that cannot be watched, can see counts as declared.
        paths = (path for name in self._unseen for path in self._found.files_behind(name))
        for name, state in self._found.states([f"file {p}" for p in paths if p not in files]):
            files[name] = (self._found.path_of(name), state)
        return files

    def _is_source_step(self, name: str) -> bool:
        """Whether its output is files to work from, and was not itself made from this folder."""
        before = self._results.made_from(self._results.plan[name])
        return name not in self._step.python and all(self.folder not in s.states for s in before)

    def _own_sources(self) -> dict[str, tuple[str, str]]:
        """Return the files of a checkout that the step may have written, as they are now."""
        refs = (ref for ref in self._step.refs if isinstance(ref.root, SourceTree))
        folders = tuple(f"{self._paths.path(ref)}/" for ref in refs if ref.root.writable)
        if not folders:
            return {}
        self._inputs.forget()
        now = self._list_declared()
        return {name: file for name, file in now.items() if file[0].startswith(folders)}

    @staticmethod
    def _entries(
        files: dict[str, tuple[str, str]], began: int, ended: int | None
    ) -> dict[str, Any]:
        return {name: [digest, began, ended] for name, (_, digest) in files.items()}

    def _last_write(self) -> int:
        names = (name for name in walk(self.folder) if not name.startswith(".noxyard-"))
        stats = stat_all(self.folder, names, follow=False).values()
        return max((max(each[2:4]) for each in stats), default=1)

    def _read(self) -> dict[str, Any]:
        return {"declared": {}, "steps": {}, **read_own_json(self._file)}


def accept_installed(earlier: Iterable[Step], before: str, now: str) -> None:
    """Note that a step changed the installed software, after the `earlier` steps that it uses.

    Their work was not made from it. Otherwise a build that is installed would always start again.
    """
    for step in earlier:
        for file in (folder / _RECORD for folder in step.states):
            record = read_own_json(file)
            tools = record.get("steps", {}).get(step.name, {}).get("tools", {})
            if tools.get(_SOFTWARE) == before:
                tools[_SOFTWARE] = now
                write_json(file, record)


def _is_machine_code(path: str) -> bool:
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(8).startswith(_MACHINE_CODE)
    return False
