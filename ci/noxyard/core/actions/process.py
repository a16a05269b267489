"""Turns a step's command into a process: for the host, a container or Windows."""

from __future__ import annotations

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath, PureWindowsPath
from urllib.parse import quote

from noxyard import catalog
from noxyard.core.actions.paths import StepPaths
from noxyard.core.actions.variables import inherited, named
from noxyard.core.environ import asked_variable
from noxyard.core.environments import indexes as index_settings
from noxyard.core.environments.indexes import Indexes
from noxyard.core.files import GIB, shipped_data
from noxyard.core.gpus import VISIBLE
from noxyard.core.network.access import (
    CA_VARIABLES,
    OFFLINE_VARIABLES,
    Network,
    first_file,
    refuse_exposure,
)
from noxyard.core.plan import Plan
from noxyard.core.references import OUT, TMP, UV, Arg, Ref, Root, Secret, as_ref, output_of
from noxyard.core.runners.protocol import DEFAULT_PATH, Mount, ProcessSpec
from noxyard.core.secrets import is_secret
from noxyard.core.settings import Docker
from noxyard.errors import NoxyardError

_SHM_GIB = 8  # Data loaders pass tensors through /dev/shm. Only what is used takes memory.
_SELINUX = Path("/sys/fs/selinux/enforce")


def process_spec(
    paths: StepPaths, argv: Sequence[Arg], *, activate: bool = True, indexes: Indexes | None = None
) -> ProcessSpec:
    """Return the process that runs `argv` for the step, with its Python environment and mounts.

    uv gets `indexes`, or else the user's. With an empty `argv`, the result has only the step's PATH
    and declared variables, and pip's settings are not read.
    """
    process = _Process(paths, argv)
    if process.mounts:
        process.enter_container(process.mounts)
    if paths.step.python and activate:
        process.activate()
    if argv and (UV in argv or UV in paths.step.refs):
        process.use_uv(indexes)
    return process.finish()


def check_listable(folder: str, separator: str) -> None:
    if separator in folder:
        raise NoxyardError(
            f"{folder} has a {separator!r} in its name, so it cannot go on PATH or PYTHONPATH.",
            "Rename that folder, or choose another with --cache-dir or --workdir.",
        )


def container_user(plan: Plan) -> str | None:
    """Return the container user whose files the caller owns: root, with a rootless engine."""
    if plan.facts.uid is None:
        return None
    rootless = plan.facts.docker is not None and plan.facts.docker.rootless
    return "0:0" if rootless else f"{plan.facts.uid}:{getattr(os, 'getgid', int)()}"


class _Process:
    """Collects a process's words, variables and mounts."""

    def __init__(self, paths: StepPaths, argv: Sequence[Arg]) -> None:
        self.paths, self.plan, self.step, self.argv = paths, paths.plan, paths.step, argv
        self.mounts = Mounts(paths) if self.step.image else None
        system = self.step.needs.system or self.plan.facts.system
        self.windows = system == "windows" and not self.mounts
        self.words = [self.text(each) for each in argv]
        self.env = {
            name: os.environ.get(name, default)
            for upstream in catalog.upstreams()
            for name, default in upstream.variables.items()
        }
        self.hidden: dict[str, str] = {}
        self.unset: list[str] = []
        self.path: list[str] = []
        self.python_path = [self.text(each) for each in self.step.python_path]

    def place(self, ref: Ref) -> str:
        if self.mounts:
            return self.mounts.place(ref)
        return str(PureWindowsPath(self.paths.path(ref)) if self.windows else self.paths.path(ref))

    def text(self, value: Arg) -> str:
        return self.paths.text(value, self.place)

    def enter_container(self, mounts: Mounts) -> None:
        step = self.step
        for ref in (TMP, OUT, *step.refs):
            if ref.root.mounted:
                self.place(Ref(ref.root) if ref.root.step and not step.mounts else ref)
        if not step.needs.image_user:
            self.env |= {"HOME": self.place(TMP), "USER": "noxyard"}
        if step.needs.online and self.argv:
            self.hidden |= container_variables(self.plan, mounts, self._scratch())
        if step.python:
            self._share_pythons(mounts, writable=UV in self.argv or UV in step.refs)

    def activate(self) -> None:
        venv, *layers = map(output_of, self.step.python)
        programs = venv / ("Scripts" if self.windows else "bin")
        self.path = [
            self.place(each) for each in (*(top / "bin" for top in layers[::-1]), programs)
        ]
        self.python_path += map(self.place, reversed(layers))
        self.env |= {"VIRTUAL_ENV": self.place(venv)}
        self.env |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        self.env |= {"PYTHONUTF8": "1"} if self.windows else {}
        if self.words[:1] == ["python"]:
            self.words[0] = self.place(programs / ("python.exe" if self.windows else "python"))
        if (machine := self.plan.inputs.python) and not self.mounts:
            from noxyard.core.environments import venvs

            # Its own programs start its own Python, which must see our packages first too.
            self.path += filter(None, [machine.programs])
            self.python_path += map(str, venvs.sites(self.paths.path(venv)))
            if libraries := list(map(str, catalog.framework().gpu_libraries(machine))):
                libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
                self.env["LD_LIBRARY_PATH"] = ":".join(libraries)

    def use_uv(self, indexes: Indexes | None) -> None:
        from noxyard.core.environments.venvs import companion_files, requirement_variables

        def on_host(value: Arg) -> str:
            return self.paths.text(value, lambda ref: str(self.paths.path(ref)))

        flags = ("-r", "--requirement", "-c", "--constraint")
        listed = [file for flag, file in pairwise(self.argv) if flag in flags]
        files = [Path(on_host(self.step.cwd or TMP), on_host(file)) for file in listed]
        indexes = indexes or Indexes.for_plan(self.plan).and_those_of(files)
        network = index_settings.package_network(_network(self.plan))
        if not self.plan.inputs.offline:
            indexes.refuse_exposed_logins(network)
        self.hidden |= uv_variables(network, indexes, self.mounts, self._scratch())
        self.hidden |= requirement_variables(files)
        self.unset += index_settings.dropped_variables()
        self.env |= uv_settings_file(indexes, self.mounts)
        self.env["UV_CACHE_DIR"] = self.place(self.paths.uv_cache)
        if self.mounts:
            self._share_pythons(self.mounts, writable=True)
            for file, value in zip(files, listed, strict=True):
                self.mounts.add_companions(file, self.text(value), companion_files(file))

    def finish(self) -> ProcessSpec:
        step, env, hidden, image = self.step, self.env, self.hidden, self.paths.image
        for folder in (*self.path, *self.python_path):
            check_listable(folder, ":" if self.mounts else os.pathsep)
        if self.python_path:
            env["PYTHONPATH"] = (";" if self.windows else ":").join(self.python_path)
        for name in step.exports:
            env |= _exports(self.paths.outputs[name] / "exports")
        for name, passed in named(self.plan, step.pass_env).items():
            if name in step.pass_env:
                env.pop(name, None)
            # A variable that only matches a wildcard could hold anything, so it is not shown.
            shown = name in step.pass_env and not is_secret(name, passed)
            (env if shown else hidden)[name] = passed
        for name, value in step.env.items():
            if not isinstance(value, Secret):
                env[name] = self.text(value)
            elif asked_variable(value.variable) or not value.optional:
                hidden[name] = asked_variable(value.variable) or ""
        env |= OFFLINE_VARIABLES if self.plan.inputs.offline else {}
        hidden = {name: value for name, value in hidden.items() if name not in env}
        words, cwd, path = tuple(self.words), self.text(step.cwd or TMP), tuple(self.path)
        gpus = self.plan.facts.chosen_gpus if step.needs.gpu else ()
        if self.mounts is None:
            # By UUID, since CUDA numbers GPUs of different models unlike nvidia-smi.
            hidden |= {VISIBLE: ",".join(gpus)} if gpus and VISIBLE not in env else {}
            unset, users = tuple(self.unset), inherited(self.plan, step)
            return ProcessSpec(
                words, cwd, env, hidden, unset, path, users, needs=step.needs, windows=self.windows
            )
        plan, docker = self.plan, self.plan.settings(Docker)
        for_models = step.python or step.needs.gpu
        return ProcessSpec(
            words,
            cwd,
            env,
            hidden,
            path=path,
            image=(image.tag if self.paths.preview else image.id) if image else f"<{step.image}>",
            image_path=image.path if image else DEFAULT_PATH,
            mounts=tuple(self.mounts.mounts.values()),
            user=None if step.needs.image_user else container_user(plan),
            owner=container_user(plan) if step.needs.image_user and plan.facts.uid else None,
            network="none" if plan.inputs.offline else step.needs.network or docker.network,
            memory=int(docker.memory_gib * GIB) if docker.memory_gib else None,
            needs=step.needs,
            windows=plan.facts.system == "windows",
            gpus=gpus,
            shm_gib=docker.shm_gib or step.needs.shm_gib or (_SHM_GIB if for_models else 0),
            unlabelled=plan.facts.system == "linux" and _SELINUX.exists(),
        )

    def _scratch(self) -> Path | None:
        """Return a folder for files to mount. A Docker engine in a VM may not see the system's."""
        folder = self.paths.path(TMP)
        return folder if self.mounts and not self.paths.preview and folder.is_dir() else None

    def _share_pythons(self, mounts: Mounts, *, writable: bool) -> None:
        """Mount the folder of uv's downloaded Pythons, which must outlive the container."""
        self.env["UV_PYTHON_INSTALL_DIR"] = "/noxyard/pythons"
        folder = self.paths.path(self.plan.cache("pythons"))
        mounts.add(folder, "/noxyard/pythons", writable=writable)


def _exports(file: Path) -> dict[str, str]:
    entries = os.fsdecode(file.read_bytes()).split("\0")[:-1] if file.exists() else []
    return dict(entry.partition("=")[::2] for entry in entries)


# The host's files that a step's container sees, and their paths inside it.

# A link to one of these paths points to the container's own copy, so nothing is mounted there.
_SYSTEM = re.compile(r"/((bin|dev|etc|lib\w*|proc|sbin|sys|usr)(/.*)?|noxyard|run|tmp|var)?")


class Mounts:
    """Gives each reference a path in the container that is the same on every machine."""

    def __init__(self, paths: StepPaths) -> None:
        self.paths = paths
        self.mounts: dict[str, Mount] = {}
        # A part of a checkout that is mounted writable leaves the rest read-only.
        others = dataclasses.replace(paths.step, mounts={}).refs
        self._writable = {_identity(ref.root) for ref in others if ref.root.writable}
        self._places: list[tuple[object, tuple[str, ...], str]] = []
        for target, value in paths.step.mounts.items():
            self._add(as_ref(value), target)

    def place(self, ref: Ref) -> str:
        parts = self.paths.parts(ref)
        fitting = [
            (len(prefix), target)
            for root, prefix, target in self._places
            if root == _identity(ref.root) and parts[: len(prefix)] == prefix
        ]
        if not fitting:
            self._add(Ref(ref.root), ref.root.mount_point(self.paths, len(self._places)))
            return self.place(ref)
        length, target = max(fitting, key=lambda each: each[0])
        return str(PurePosixPath(target, *parts[length:]))

    def add(self, source: Path, target: str, *, writable: bool = False) -> None:
        check_spelling(source, "the Docker engine")
        self.mounts.setdefault(target, Mount(source, target, writable))

    def in_place(self, path: Path) -> str:
        """Mount a file or folder at its host path, for a setting or a file that names that path."""
        target = posixpath.normpath(re.sub(r"^(\w):", r"/\1", path.as_posix()))
        self.add(path, target)
        return target

    def add_companions(self, file: Path, target: str, others: Iterable[Path]) -> None:
        """Mount the `others` that a file refers to, so that its references work from `target`."""
        for other in others:
            if other.is_relative_to(file.parent):
                name = other.relative_to(file.parent).as_posix()
                self._follow(file.parent, posixpath.dirname(target), name)
            else:
                self.in_place(other)

    def _add(self, ref: Ref, target: str) -> None:
        source = self.paths.path(ref)
        self._places.append((_identity(ref.root), self.paths.parts(ref), target))
        writable = ref.root.writable or _identity(ref.root) in self._writable
        self.add(source, target, writable=writable)
        if ref.root.from_the_user and source.is_dir():
            # Such as a model in the hub's cache, which is a folder of links to files beside it.
            for name in _links(source, ref.root, self.paths.plan.facts.now):
                self._follow_link(source / name, posixpath.join(target, name))
            self._add_history(source, target)

    def _follow(self, folder: Path, place: str, pointer: str) -> tuple[Path, str]:
        """Mount the target of a link or a relative path, and return its host and container paths.

        `pointer` is relative to `folder` on the host, and to `place` in the container.
        """
        source = Path(os.path.realpath(folder / pointer))
        target = posixpath.normpath(posixpath.join(place, pointer))
        inner = PurePosixPath(target)
        overlaps = any(
            inner.is_relative_to(m) or inner in PurePosixPath(m).parents for m in self.mounts
        )
        if source.exists() and not overlaps and not _SYSTEM.fullmatch(target):
            self.add(source, target)
        return source, target

    def _follow_link(self, link: Path, place: str) -> tuple[Path, str]:
        return self._follow(link.parent, posixpath.dirname(place), link.readlink().as_posix())

    def _add_history(self, tree: Path, place: str) -> None:
        """Mount the history that a worktree, a submodule or a `--shared` clone keeps outside."""
        git, at = tree / ".git", posixpath.join(place, ".git")
        if git.is_symlink():
            git, at = self._follow_link(git, at)
        for pointer in _matches_in(git, r"^gitdir: *(.+)"):
            # The shared part first, since a worktree's own part lies inside it.
            for common in _matches_in(tree / pointer / "commondir", "(.+)"):
                self._follow(tree, place, posixpath.join(pointer, common))
            git, at = self._follow(tree, place, pointer)
        if not git.is_dir():
            return
        for common in _matches_in(git / "commondir", "(.+)"):
            git, at = self._follow(git, at, common)
        for link in filter(Path.is_symlink, git.iterdir()):
            self._follow_link(link, posixpath.join(at, link.name))
        for pointer in _matches_in(git / "objects/info/alternates", r"^([^#].*)"):
            self._follow(git / "objects", posixpath.join(at, "objects"), pointer)
        for pointer in _matches_in(git / "config", r'^\s*worktree *= *"?([^"\n]+)'):
            self._follow(git, at, pointer)
        for name in _matches_in(tree / ".gitmodules", r'^\s*path *= *"?([^"\n]+)'):
            if (tree / name).resolve().parent.is_relative_to(tree.resolve()):
                self._add_history(tree / name, posixpath.join(place, name))


def check_spelling(path: Path, reader: str) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise NoxyardError(
            f"The path {str(path)!a} is not UTF-8, which {reader} cannot take.", "Rename it."
        ) from None


def _identity(root: Root) -> object:
    return root.label, root.name, root.path


@functools.lru_cache(maxsize=16)
def _links(folder: Path, root: Root, _call: object) -> list[str]:
    """Return the symbolic links in a folder. `_call` limits the cached answer to one nox call."""
    names = root.files_that_may_be_links(folder)
    return [name for name in names if os.path.islink(f"{folder}/{name}")]  # noqa: PTH114 (quicker)


def _matches_in(file: Path, pattern: str) -> list[str]:
    text = os.fsdecode(file.read_bytes()) if os.access(file, os.R_OK) and file.is_file() else ""
    return [each.strip() for each in re.findall(pattern, text, re.M)]


# What uv and a container need to reach the network as the user does.

# Variables that name a host folder are left out, since they would mean nothing inside.
_PASSED = re.compile(r"(HTTPS?|ALL|NO)_PROXY|HF_(TOKEN|ENDPOINT|HUB_(?!CACHE)\w+)", re.IGNORECASE)


def _network(plan: Plan) -> Network:
    from noxyard.core.network.download import Downloads

    return plan.settings(Downloads).network()


def container_variables(plan: Plan, mounts: Mounts, scratch: Path | None) -> dict[str, str]:
    """Return the user's proxies, certificates, logins and pip settings for an online container."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if _PASSED.fullmatch(name) or index_settings.ANYWHERE.fullmatch(name)
    }
    network = index_settings.package_network(_network(plan))
    variables |= _network(plan).proxy_variables()
    if bundle := network.certificates(scratch):
        mounts.add(bundle.resolve(), "/noxyard/ca.pem")
        variables |= dict.fromkeys((*CA_VARIABLES, "GIT_SSL_CAINFO", "PIP_CERT"), "/noxyard/ca.pem")
    if logins := first_file(os.environ.get("NETRC"), "~/.netrc", "~/_netrc"):
        mounts.add(logins.resolve(), "/noxyard/netrc")
        variables["NETRC"] = "/noxyard/netrc"
    indexes = Indexes.for_plan(plan)
    if not plan.inputs.offline:
        indexes.refuse_exposed_logins(network)
        if variables.get("HF_TOKEN") and not variables.get("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            hub = variables.get("HF_ENDPOINT", "")
            refuse_exposure(hub, "HF_TOKEN", _network(plan).proxies(hub))
    variables |= network.pip_variables()
    seen = _sources(indexes, mounts)
    for_pip = {
        "index-url": re.sub(r"^[\w.-]+=", "", seen.get("UV_DEFAULT_INDEX", "")),
        "extra-index-url": seen.get("UV_EXTRA_INDEX_URL"),
        "find-links": seen.get("UV_FIND_LINKS", "").replace(",", " "),
        "no-index": "1" if indexes.no_index else "",
    }
    return variables | {
        f"PIP_{name.upper().replace('-', '_')}": value for name, value in for_pip.items() if value
    }


def uv_variables(
    network: Network, indexes: Indexes, mounts: Mounts | None, scratch: Path | None
) -> dict[str, str]:
    variables = {**index_settings.transport(network), **_sources(indexes, mounts)}
    for name, file in network.uv_files(scratch).items():
        variables[name] = f"/noxyard/{name.lower()}.pem" if mounts else str(file)
        if mounts:
            mounts.add(file.resolve(), variables[name])
    return variables


def uv_settings_file(indexes: Indexes, mounts: Mounts | None) -> dict[str, str]:
    """Return the variables that stop uv from reading a parent folder's configuration."""
    if not indexes.no_index:
        return {"UV_NO_CONFIG": "1"}
    file = shipped_data("uv-no-index.toml")
    if mounts:
        mounts.add(file, "/noxyard/uv.toml")
    return {"UV_CONFIG_FILE": "/noxyard/uv.toml" if mounts else str(file)}


def _sources(indexes: Indexes, mounts: Mounts | None) -> dict[str, str]:
    if mounts is None:
        return indexes.variables()
    for folder in indexes.folders():
        mounts.in_place(folder)
    return indexes.variables(lambda folder: f"file://{quote(mounts.in_place(folder))}")
