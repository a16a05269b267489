"""Records and checks found inputs: what a step turned out to read, beyond what its key covers.

They are listed in the step's cache entry, which is valid only while all of them are unchanged.
Each has a state, and a name such as `file <project>/tools/lib.py` that means the same on every
machine. The first word of the name is its kind:

file      a path that the step read or looked for
program   a program that it looked for on the PATH
list      the names in a folder that it listed
history   the commits, branches and tags of a git repository that it queried
ignored   the files of a checkout that git ignores, and that a container could see
all       every file of a folder, for a step whose accesses could not be traced
installed the programs, libraries and Python packages beside the PATH, for such a step too
module    one of the project's Python modules that was loaded
package   the version of a library that such a module imports
recheck   a file of the step's own output that its `recheck` function reads
place     a folder whose path appears in the output, which is then valid only with that path
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from noxyard.core.actions import variables
from noxyard.core.actions.paths import InputFiles, StepPaths
from noxyard.core.files import GIB, PACKAGE, stat_all, walk
from noxyard.core.network.git import NEVER_INPUTS
from noxyard.core.references import Ref, SourceTree, input_paths, refs_in
from noxyard.core.store import code
from noxyard.core.store.hashing import MISSING, digest_of

if TYPE_CHECKING:
    from noxyard.core.runners.watching import Accesses

Found = dict[str, str]
"""Maps each input's name to its state. `A|B` means that either state is acceptable."""

INSTALLED = "installed software"

_NO_INPUT = re.compile(
    # People keep projects in memory, and on disks that a desktop mounts.
    r"(?!/dev/shm/[^/]+/|/run/media/)/(proc|sys|dev|run|var/run)(/|$)|.*/__pycache__(/|$)"
    # The machine's identity and the user's logins. Like secrets, they change no result.
    r"|/etc/(hosts|hostname|resolv\.conf|machine-id|passwd|group|ssl|pki)(/|$)"
    r"|.*/\.(netrc|ssh|aws|pypirc|git-credentials|docker/config\.json)(/|$)"
)
_SYSTEMS_SERVERS = re.compile(r"/(var/)?run/(nscd|systemd|dbus|user)/|/dev/log|/tmp/\.X11")
_MOST_MISSES = 200
"""If a step looks for more missing names than this in one folder, its listing is the input."""
_LARGEST_READ = 2 * GIB
"""A larger file is compared by its size and times, since the step may only have read those."""
_CACHE_MARK = "CACHEDIR.TAG"
_TOOLS_IN_TEMP = ("pytest-of-", "hsperfdata_", "node-compile-cache")
"""The folders that tools keep in the temporary folder. Any other one there may hold inputs."""


class ChangedMeanwhile(Exception):
    """The named input changed while the step ran, so it is unknown which version the step saw."""


class FoundInputs:
    """Makes and checks the found inputs of one step."""

    def __init__(self, paths: StepPaths, inputs: InputFiles) -> None:
        self._paths, self._inputs, self._plan = paths, inputs, paths.plan
        plan, step, places = paths.plan, paths.step, paths.plan.inputs
        outside = (ref.root.input_path for ref in step.refs)
        outside = (each for each in outside if each and not each.is_relative_to(places.root))
        self.sources = {
            **{f"<{each.root.name}>": str(each.path) for each in plan.checkouts if each.path},
            "<project>": str(places.root),
        }
        """The project's folder and its checkouts, by their machine-independent names."""
        self._inputs_outside = {
            f"<input {number}>": str(each) for number, each in enumerate(dict.fromkeys(outside))
        }
        self._bases = {
            **{f"<output of {name}>": str(folder) for name, folder in paths.outputs.items()},
            **self.sources,
            **self._inputs_outside,
            **variables.folders(plan, step),
            "<workdir>": str(places.workdir),
            "<cache>": str(places.cache_dir),
            "<python>": sys.prefix,
            "~": os.path.expanduser("~"),
        }

    def first_change(self, found: Found) -> str:
        """Say which of the inputs is no longer as it was, or return "" if none."""
        code_first = sorted(found, key=lambda name: not name.startswith("module "))
        for name, now in self.states(code_first):
            if now not in (before := found[name].split("|")):
                kind, _, place = name.partition(" ")
                shown = place.removeprefix("<project>/")
                return {
                    "file": f"{shown} {_what_happened(before[-1], now)}",
                    "program": f"the program {shown} changed",
                    "list": f"the names in {shown} changed",
                    "history": "git's history changed",
                    "ignored": f"a file that git ignores in {shown} changed",
                    "all": f"it cannot be watched, and a file in {shown} changed",
                    "installed": "it cannot be watched, and the installed software changed",
                }.get(kind, "its code changed")
        return ""

    def states(self, names: Collection[str]) -> Iterator[tuple[str, str]]:
        """Yield the state that each of these inputs has now."""
        files = {name: self.path_of(name) for name in names if name.startswith("file ")}
        programs = self._programs([name for name in names if name.startswith("program ")])
        for name in (each for each in names if each not in files):
            kind, _, place = name.partition(" ")
            if kind == "list":
                yield name, self._listing(self.path_of(name))
            elif kind == "program":
                yield name, programs[name]
            elif kind in ("module", "package"):
                yield name, code.state_of(self._plan.inputs.root, name)
            elif name == INSTALLED:
                yield name, self._inputs.of_installed_software()
            elif kind == "history":
                yield name, self._inputs.of_history(Path(self.path_of(name))).digest
            elif kind in ("ignored", "all") and place in self.sources:
                yield name, self._tree(self.sources[place], only_ignored=kind == "ignored")
            elif kind not in ("recheck", "place"):
                yield name, "unknown"
        digests = self._digests(files.values())
        yield from ((name, digests[path]) for name, path in files.items())

    @property
    def places(self) -> dict[str, str]:
        """The folders whose paths an output may hold, by their names as found inputs."""
        return {f"place {base}": at for base, at in self._bases.items() if at != os.sep}

    def path_of(self, name: str) -> str:
        """Return this machine's path for the name of a file, a listing or a history."""
        place = name.partition(" ")[2]
        base, slash, rest = place.partition("/")
        path = self._bases[base] + slash + rest if base in self._bases else place
        return os.path.normpath(path)

    def names_of(self, kind: str, path: str) -> list[str]:
        """Return the machine-independent names of an absolute path.

        A path near the project also gets a name relative to it, since the step may have reached it
        through `..`. With `share=True`, the step declares that it does not depend on that.
        """
        for base, folder in self._longest_first:
            if base != "~" and _is_inside(path, folder):
                return [f"{kind} {base}{path[len(folder) :]}"]
        home = self._bases["~"]
        names = [f"{kind} ~{path[len(home) :]}" if _is_inside(path, home) else f"{kind} {path}"]
        near = {} if self._paths.step.share else self.sources | self._inputs_outside
        for base, folder in near.items():
            common = os.path.commonpath([path, folder]) if path[0] == "/" else ""
            if common.count("/") > 1 and not _is_inside(home, common):
                names.append(f"{kind} {base}/{os.path.relpath(path, folder)}")
        return names

    def unseen(self, kind: str) -> list[str]:
        """Return the names that cover all that an untraced step, or a container, can read."""
        if kind == "all":
            return [f"all {base}" for base in self.sources]
        whole = (ref.root for ref in self._paths.step.refs if not ref.scope)
        return [f"{kind} <{root.name}>" for root in whole if type(root) is SourceTree and root.path]

    def files_behind(self, name: str) -> list[str]:
        """Return the paths that one of the names from `unseen` stands for."""
        kind, _, place = name.partition(" ")
        files = self._files_in(self.sources[place], only_ignored=kind == "ignored")
        return [os.path.join(self.sources[place], each) for each in files]

    def from_list(self, paths: Iterable[str], since_ns: int) -> Found:
        """Return the inputs among paths that a step reports, or raise `ChangedMeanwhile`."""
        trees = {ref.root for ref in self._paths.step.refs if not ref.scope}
        known = {
            os.path.normpath(f"{tree.path}/{name}")
            for tree in trees
            if isinstance(tree, SourceTree)
            for name in self._inputs.in_checkout(tree)
        }
        others = set(map(os.path.normpath, paths)) - known
        found = dict(self.states({name for path in others for name in self.names_of("file", path)}))
        for path, now in stat_all(None, others).items():
            if now[3] > since_ns and not stat.S_ISDIR(now[0]):
                raise ChangedMeanwhile(path)
        return found

    def from_accesses(self, accesses: Accesses, since_ns: int) -> Found:
        """Return the inputs among a step's accesses, or raise `ChangedMeanwhile`."""
        relevant = _Relevance(self._paths, self._inputs, accesses, self._bases.values())
        seen, listed, histories = relevant.files(), relevant.listings(), relevant.histories
        misses = Counter(os.path.dirname(path) for path, there in seen.items() if not there)
        crowded = {folder for folder, count in misses.items() if count > _MOST_MISSES}
        seen = {p: there for p, there in seen.items() if there or os.path.dirname(p) not in crowded}
        kinds = {"file": seen, "list": listed | crowded, "history": histories}
        named = {
            n: p for kind, paths in kinds.items() for p in paths for n in self.names_of(kind, p)
        }
        found = dict(self.states([*named, *relevant.programs()]))
        # This comes after taking the states, or an edit in between would go unnoticed.
        if changed := relevant.changed_meanwhile(seen, listed | crowded, since_ns):
            raise ChangedMeanwhile(changed)
        for name, path in named.items():
            if name.startswith("file ") and not seen[path] and found[name] != MISSING:
                # The step behaves the same whether or not a file that it creates itself exists.
                found[name] = f"{MISSING}|{found[name]}" if relevant.made(path) else MISSING
        return found

    @functools.cached_property
    def _longest_first(self) -> list[tuple[str, str]]:
        bases = [*self._bases.items(), *((n, os.path.realpath(f)) for n, f in self._bases.items())]
        return sorted(bases, key=lambda each: -len(each[1]))

    def _digests(self, paths: Iterable[str]) -> dict[str, str]:
        """Return each path's state: its content or its type, and where it leads if it is a link."""
        states, files = {}, {}
        for path in paths:
            try:
                found, target = os.lstat(path), ""
                if stat.S_ISLNK(found.st_mode):
                    target = f" {digest_of(os.readlink(path))[:8]}"
                    found = os.stat(path)
            except (OSError, ValueError):
                states[path] = MISSING
                continue
            is_file = stat.S_ISREG(found.st_mode) and not _NO_INPUT.match(path)
            runs = "x" if is_file and found.st_mode & stat.S_IXUSR else ""
            states[path] = (runs if is_file else f"type {stat.S_IFMT(found.st_mode):o}") + target
            if is_file and found.st_size > _LARGEST_READ:
                states[path] += f" {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
            elif is_file:
                files[path] = found
        name = f"{self._plan.inputs.workdir} {self._paths.step.slot}"
        for path, digest in self._inputs.hasher.of_files(name, files).items():
            states[path] = digest[:32] + states[path]
        return states

    def _programs(self, names: Iterable[str]) -> dict[str, str]:
        found = {name: shutil.which(name.partition(" ")[2]) for name in names}
        files = {path: os.stat(path) for path in found.values() if path}
        digests = self._inputs.hasher.of_files("programs", files) if files else {}
        return {name: digests[path][:32] if path else MISSING for name, path in found.items()}

    def _listing(self, folder: str) -> str:
        try:
            names = os.listdir(folder)
        except (OSError, ValueError):
            return MISSING
        own = self._inputs.own_folders
        names = [n for n in names if n not in NEVER_INPUTS and f"{folder}/{n}" not in own]
        kept = (n for n in names if n[0] != "." or not _is_tools_cache(f"{folder}/{n}"))
        return digest_of(sorted(kept))[:32]

    def _tree(self, folder: str, *, only_ignored: bool) -> str:
        files = self._files_in(folder, only_ignored=only_ignored)
        states = self._digests(os.path.join(folder, name) for name in files)
        return digest_of([files, list(states.values())])[:32]

    def _files_in(self, folder: str, *, only_ignored: bool) -> list[str]:
        root, inputs = Path(folder), self._inputs
        trees = [r.root for r in self._paths.step.refs if isinstance(r.root, SourceTree)]
        trees = [each for each in trees if each.path == root]
        left_out = {*inputs.own_folders, *NEVER_INPUTS}
        left_out |= {str(root / name) for tree in trees for name in tree.excluded}
        left_out |= {str(each) for each in root.glob(".*") if _is_tools_cache(str(each))}
        names = set(walk(root, left_out))
        if only_ignored:
            names -= {name for tree in trees for name in inputs.in_checkout(tree)}
        return [name for name in sorted(names) if not any(tree.excludes(name) for tree in trees)]


class _Relevance:
    """Picks the inputs from a step's file accesses, without keyed files and its own output."""

    def __init__(
        self, paths: StepPaths, inputs: InputFiles, accesses: Accesses, bases: Collection[str]
    ) -> None:
        self._accesses, self._real = accesses, functools.cache(os.path.realpath)
        self.histories: set[str] = set()
        self._written = {self._tidy(path) for path in accesses.written}
        self._wrote_in = {folder for path in self._written for folder in _parents(path)}
        own = [paths.out, paths.tmp, paths.log, PACKAGE]
        self._known_files: set[str] = set()
        keyed = set(refs_in(paths.step.arguments, keyed_only=True))
        for ref in paths.step.refs:
            if isinstance(tree := ref.root, SourceTree) and not ref.scope and ref in keyed:
                self._known_files |= {f"{tree.path}/{each}" for each in inputs.in_checkout(tree)}
            else:
                own.append(paths.path(Ref(ref.root, ref.parts[: ref.scope])))
        covered = [form for each in filter(None, own) for form in (str(each), self._real(each))]
        self._covered = {*covered, *map(self._tidy, accesses.made)}
        places = [*covered, *bases, *map(self._real, bases)]
        self._on_the_way = {folder for each in places for folder in (each, *_parents(each))}
        self._covered |= set(filter(self._is_scratch, self._wrote_in))
        self._own_folders = inputs.own_folders
        self._declared = list(map(str, input_paths(keyed)))

    def files(self) -> dict[str, bool]:
        """Return the input paths, each with whether it existed when the step first looked."""
        found: dict[str, bool] = {}
        for spelt, there in self._accesses.seen.items():
            if (path := self._input(spelt)) and path not in self._on_the_way:
                # A missing folder stands for all that was looked for in it.
                while not there and self._is_missing(os.path.dirname(path)):
                    path = os.path.dirname(path)
                found.setdefault(path, there)
        return found

    def programs(self) -> set[str]:
        """Return the programs that the step looked for on the PATH, as names of found inputs."""
        folders = set(map(os.path.normpath, os.get_exec_path()))
        split = (os.path.split(self._tidy(path)) for path in self._accesses.seen)
        return {f"program {name}" for folder, name in split if folder in folders}

    def listings(self) -> set[str]:
        folders = set(filter(None, map(self._input, self._accesses.listed)))
        ours = {each for each in folders if any(_is_inside(each, f) for f in self._own_folders)}
        return folders - (ours & self._on_the_way) - {tempfile.gettempdir()}

    def changed_meanwhile(self, seen: dict[str, bool], listed: set[str], since_ns: int) -> str:
        """Return a path that another process has changed since the step started, or ""."""
        others = [path for path in seen if path not in self._written]
        listed = listed - self._wrote_in
        stats = stat_all(None, [*others, *listed])
        timed = (path for path in stats if path in listed or not stat.S_ISDIR(stats[path][0]))
        touched = (p for p in timed if stats[p][3] > since_ns and not self._has_its_names(p))
        gone = (p for p in others if seen[p] and p not in stats and not self._wrote_above(p))
        return next(touched, "") or next(gone, "")

    def _has_its_names(self, path: str) -> bool:
        """Whether a listed folder is as the step saw it, as after a lock file came and went."""
        names = self._accesses.listed.get(path)
        return names is not None and os.path.isdir(path) and set(os.listdir(path)) == set(names)

    def made(self, path: str) -> bool:
        """Return whether the step itself may have created this path."""
        return path in self._written or path in self._wrote_in or self._wrote_above(path)

    def _input(self, spelt: str) -> str | None:
        """Return the input path for an accessed path, or None if it is not an input."""
        path = self._tidy(spelt)
        if _NO_INPUT.match(path):
            return None
        repository, is_git, inside = f"{path}/".partition("/.git/")
        if is_git and inside != "index/" and os.path.exists(f"{repository}/.git"):
            if inside and not self._is_own(repository):
                self.histories.add(repository)
            return None
        folder, name = os.path.split(path)
        real = os.path.join(self._real(folder), name)
        covered = self._is_covered(path) or self._is_covered(real)
        real = self._real(real) if os.path.islink(real) else real
        if not covered:
            return None if real.startswith(("/proc/", "/sys/")) else path  # Such as /etc/mtab.
        # A link may lead out of what is covered, as an environment's `python` does.
        return None if self._is_covered(real) or _NO_INPUT.match(real) else real

    def _tidy(self, path: str) -> str:
        if "/.." in path:  # Where that leads depends on the links before it.
            before, _, after = path.rpartition("/..")
            path = self._real(f"{before}/..") + after if after[:1] in ("", "/") else path
        return "/" + os.path.normpath(path).lstrip("/")

    def _is_covered(self, path: str) -> bool:
        return path in self._known_files or not self._covered.isdisjoint((path, *_parents(path)))

    def _is_own(self, path: str) -> bool:
        """Return whether a path is covered for another reason than being a declared input."""
        return self._is_covered(path) and not any(_is_inside(path, e) for e in self._declared)

    def _is_scratch(self, folder: str) -> bool:
        """Return whether a folder that the step wrote in is a tool's cache, such as pytest's."""
        parent, name = os.path.split(folder)
        temporary = parent == tempfile.gettempdir() and name.startswith(_TOOLS_IN_TEMP)
        return folder not in self._on_the_way and (temporary or _is_tools_cache(folder))

    def _is_missing(self, folder: str) -> bool:
        return folder not in self._wrote_in and not os.path.lexists(folder)

    def _wrote_above(self, path: str) -> bool:
        return not self._written.isdisjoint(_parents(path))


def spoke_to_a_server(accesses: Accesses) -> str:
    """Say which local server may have read files for the step, or return ""."""
    servers = (each for each in sorted(accesses.sockets) if not _SYSTEMS_SERVERS.match(each))
    return next((f"it uses the server at {each}" for each in servers if os.path.exists(each)), "")


def is_shareable(found: Found) -> bool:
    """Return whether the found inputs are exact enough to use the result on another machine."""
    return not any(name.startswith("all ") for name in found)


def _what_happened(before: str, now: str) -> str:
    return "is gone" if now == MISSING else "has appeared" if before == MISSING else "changed"


def _is_tools_cache(folder: str) -> bool:
    """Return whether a folder is tagged as a cache. Some tools tag virtual environments too."""
    return os.path.exists(f"{folder}/{_CACHE_MARK}") and not os.path.exists(f"{folder}/pyvenv.cfg")


def _is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
