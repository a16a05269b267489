"""Turns a step's command into a process: for the host, a container or Windows."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from noxyard.cache.credentials import cache_credentials
from noxyard.config.settings import Docker
from noxyard.engine.mounts import Mounts
from noxyard.engine.paths import StepPaths
from noxyard.errors import NoxyardError
from noxyard.model.gpus import VISIBLE
from noxyard.plan import Plan
from noxyard.plan.refs import OUT, TMP, UV, Arg, Ref, Root, Secret
from noxyard.runners.images import DEFAULT_PATH
from noxyard.runners.protocol import ProcessSpec
from noxyard.transfer import git, offline
from noxyard.util.files import GIB
from noxyard.util.masking import is_secret
from noxyard.util.variables import asked_variable

if TYPE_CHECKING:
    from noxyard.runners.indexes import Indexes

_FOREIGN_PYTHON = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "CONDA_PREFIX")
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_SHM_GIB = 8  # torch passes tensors through /dev/shm. Only what is used takes memory.
_SELINUX = Path("/sys/fs/selinux/enforce")


def process_spec(
    paths: StepPaths, argv: Sequence[Arg], *, activate: bool = True, indexes: Indexes | None = None
) -> ProcessSpec:
    """How to run `argv` as the step: in its Python environment, and with these `indexes` for uv.

    With no `argv`, it has the step's PATH and declared variables, and costs no look at pip.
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
    """The user whose files belong to the caller: under a rootless daemon, that is root."""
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
        self.env = {_TELEMETRY: os.environ.get(_TELEMETRY, "1")}
        self.hidden: dict[str, str] = {}
        self.unset = [*git.hook_variables(), *(_FOREIGN_PYTHON if self.step.python else ())]
        self.unset += cache_credentials(self.plan.inputs.config)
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
            if ref.root.kind != "log":
                self.place(Ref(ref.root) if ref.root.kind == "step" and not step.mounts else ref)
        if not step.needs.image_user:
            self.env |= {"HOME": self.place(TMP), "USER": "noxyard"}
        if step.needs.online and self.argv:
            from noxyard.engine import network

            self.hidden |= network.container_variables(self.plan, mounts)
        if step.python:
            self._share_pythons(mounts, writable=UV in self.argv or UV in step.refs)

    def activate(self) -> None:
        venv, *layers = (Ref(Root("step", name)) for name in self.step.python)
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
            from noxyard.runners import venvs

            # Its own programs start its own Python, which must see our packages first too.
            self.path += filter(None, [machine.programs])
            self.python_path += map(str, venvs.sites(self.paths.path(venv)))
            if libraries := list(map(str, venvs.gpu_libraries(machine))):
                libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
                self.env["LD_LIBRARY_PATH"] = ":".join(libraries)

    def use_uv(self, indexes: Indexes | None) -> None:
        from noxyard.engine import network
        from noxyard.runners import requirements
        from noxyard.runners.indexes import Indexes, dropped_variables

        def on_host(value: Arg) -> str:
            return self.paths.text(value, lambda ref: str(self.paths.path(ref)))

        flags = ("-r", "--requirement", "-c", "--constraint")
        named = [file for flag, file in pairwise(self.argv) if flag in flags]
        files = [Path(on_host(self.step.cwd or TMP), on_host(file)) for file in named]
        indexes = indexes or Indexes.for_plan(self.plan).and_those_of(files)
        if not self.plan.inputs.offline:
            indexes.refuse_exposed_logins()
        self.hidden |= network.uv_variables(indexes, self.mounts)
        self.unset += dropped_variables()
        self.env |= network.uv_settings_file(indexes, self.mounts)
        self.env["UV_CACHE_DIR"] = self.place(self.paths.uv_cache)
        if self.mounts:
            self._share_pythons(self.mounts, writable=True)
            self.hidden |= requirements.variables(files)
            for file, value in zip(files, named, strict=True):
                self.mounts.beside(file, self.text(value), requirements.companions(file))

    def finish(self) -> ProcessSpec:
        step, env, hidden, image = self.step, self.env, self.hidden, self.paths.image
        for folder in (*self.path, *self.python_path):
            check_listable(folder, ":" if self.mounts else os.pathsep)
        if self.python_path:
            env["PYTHONPATH"] = (";" if self.windows else ":").join(self.python_path)
        for name in step.exports:
            env |= _exports(self.paths.outputs[name] / "exports")
        for name in step.pass_env:
            if (passed := asked_variable(name)) is not None:
                env.pop(name, None)
                (hidden if is_secret(name, passed) else env)[name] = passed
        for name, value in step.env.items():
            if not isinstance(value, Secret):
                env[name] = self.text(value)
            elif asked_variable(value.variable) or not value.optional:
                hidden[name] = asked_variable(value.variable) or ""
        env |= offline.VARIABLES if self.plan.inputs.offline else {}
        hidden = {name: value for name, value in hidden.items() if name not in env}
        words, cwd, path = tuple(self.words), self.text(step.cwd or TMP), tuple(self.path)
        gpus = self.plan.facts.chosen_gpus if step.needs.gpu else ()
        if self.mounts is None:
            # By UUID, since CUDA numbers GPUs of different models unlike nvidia-smi.
            hidden |= {VISIBLE: ",".join(gpus)} if gpus and VISIBLE not in env else {}
            unset = tuple(self.unset)
            return ProcessSpec(
                words, cwd, env, hidden, unset, path, needs=step.needs, windows=self.windows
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

    def _share_pythons(self, mounts: Mounts, *, writable: bool) -> None:
        """A Python that uv downloads must outlive the container."""
        self.env["UV_PYTHON_INSTALL_DIR"] = "/noxyard/pythons"
        folder = self.paths.path(self.plan.cache("pythons"))
        mounts.add(folder, "/noxyard/pythons", writable=writable)


def _exports(file: Path) -> dict[str, str]:
    entries = os.fsdecode(file.read_bytes()).split("\0")[:-1] if file.exists() else []
    return dict(entry.partition("=")[::2] for entry in entries)
