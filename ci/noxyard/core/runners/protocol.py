"""Defines a runner's input and result, and writes a process as a command that can be pasted."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Protocol

import msgspec

from noxyard.core import frozen
from noxyard.core.cancel import CancelToken
from noxyard.core.steps import Needs

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
"""The PATH in an image that sets none."""

Sink = Callable[[bytes], object]


class WholeCharacters:
    """Holds back a character's first bytes, so that another stream cannot come between them."""

    def __init__(self) -> None:
        self.held = b""

    def __call__(self, chunk: bytes) -> bytes:
        data = self.held + chunk
        tail = data[-3:]
        end = len(data) - len(tail) + codecs.utf_8_decode(tail, "ignore", False)[1]
        self.held = data[end:]
        return data[:end]


class Mount(msgspec.Struct, frozen=True):
    source: Path
    target: str
    writable: bool = False


@frozen
class ProcessSpec:
    """A command with every reference rendered."""

    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str] = field(default_factory=dict)
    hidden_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables whose values are never shown."""
    unset: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    """Folders that come first on the PATH."""
    inherited: Mapping[str, str] | None = field(default=None, repr=False)
    """The user's variables that it gets on the host. None, for noxyard's own tools, means all."""
    image: str | None = None
    image_path: str = ""
    """The image's own PATH."""
    mounts: tuple[Mount, ...] = ()
    user: str | None = None
    owner: str | None = None
    """The user who is to own the files that the image's own user wrote."""
    network: str = ""
    memory: int | None = None
    needs: Needs = field(default_factory=Needs)
    windows: bool = False
    gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that a container gets, if it needs any; empty means all."""
    shm_gib: float = 0
    unlabelled: bool = False
    """Whether SELinux must let the container read folders that are not labelled for it."""

    @property
    def container_env(self) -> dict[str, str]:
        base = self.env.get("PATH", self.image_path)
        return {**self.env, **({"PATH": ":".join((*self.path, base))} if self.path else {})}


class Exit(msgspec.Struct, frozen=True):
    code: int
    """Negative for a signal on the host; a container reports 128 plus the signal."""
    out_of_memory: bool = False


class Runner(Protocol):
    """Starts a process and streams its output. It knows no pipeline."""

    def run(
        self, spec: ProcessSpec, cancel: CancelToken, output: Sink, stdout: Sink | None = None
    ) -> Exit:
        """Run to the end, and leave nothing behind. `stdout` gets that stream as well."""

    def open_shell(self, spec: ProcessSpec) -> None:
        """Give the user a shell where `spec` would run."""


def container_groups(spec: ProcessSpec) -> list[str]:
    """Return the caller's other groups, through which a team's folder is often readable."""
    own = spec.user not in (None, "0:0") and hasattr(os, "getgroups")
    return [*spec.needs.groups, *(map(str, os.getgroups()) if own else ())]


# A process as a command that can be pasted into a shell.


def powershell(word: str) -> str:
    # PowerShell splits a bare -Dname=a.b at the dot, and takes curly quotes for straight ones.
    if re.fullmatch(r"[\w\\/:.][\w\\/:.=+-]*|--?\w[\w-]*", word, re.ASCII):
        return word
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"


def quoted_words(argv: Sequence[str], *, windows: bool) -> str:
    if not windows:
        return shlex.join(argv)
    line = " ".join(map(powershell, argv))
    return f"& {line}" if line.startswith("'") else line


def make_folders(folders: Sequence[str], *, windows: bool) -> str:
    if not windows:
        return shlex.join(["mkdir", "-p", *folders])
    return "mkdir -Force " + ", ".join(powershell(each.replace("/", "\\")) for each in folders)


def docker_argv(spec: ProcessSpec, *flags: str) -> list[str]:
    """Return the container as a `docker run`, which reads hidden values from its environment."""
    given = [word for option in _docker_options(spec) for word in option]
    return ["docker", "run", "--rm", *flags, *given, spec.image or "", *spec.argv[1:]]


def _docker_options(spec: ProcessSpec) -> list[tuple[str, str]]:
    needs = spec.needs
    options: list[tuple[str, object]] = [
        ("--user", spec.user),
        ("--network", spec.network),
        ("--memory", spec.memory),
        ("--gpus", needs.gpu and (f'"device={",".join(spec.gpus)}"' if spec.gpus else "all")),
        ("--shm-size", spec.shm_gib and f"{spec.shm_gib:g}g"),
        ("--security-opt", spec.unlabelled and "label=disable"),
        *(("--device", each) for each in needs.devices),
        *(("--group-add", each) for each in container_groups(spec)),
        *map(_mount_option, spec.mounts),
        *(("-e", f"{name}={value}") for name, value in spec.container_env.items()),
        *(("-e", name) for name in spec.hidden_env),
        ("-w", spec.cwd),
        ("--entrypoint", spec.argv[0]),
    ]
    return [(flag, str(value)) for flag, value in options if value]


class ShellFunction(msgspec.Struct, frozen=True):
    """A dry run's shell function, with the settings that all calls of one program share."""

    name: str
    image: str | None
    program: str
    settings: tuple[str, ...]

    @property
    def definition(self) -> str:
        start = "docker run --rm" if self.image else "env"
        return f'{self.name}() {{ {start} {" ".join(self.settings)} "$@"; }}'


def shared_functions(specs: Sequence[ProcessSpec]) -> list[ShellFunction]:
    """Return a function for each program that several of `specs` start with similar settings."""
    groups: dict[tuple[str | None, str], list[list[str]]] = {}
    for spec in specs:
        if not spec.windows and "=" not in spec.argv[0]:  # `env` would take it for a variable.
            groups.setdefault((spec.image, spec.argv[0]), []).append(_settings(spec))
    functions: list[ShellFunction] = []
    for (image, program), (first, *others) in groups.items():
        common = tuple(each for each in first if all(each in other for other in others))
        if others and len(common) > 1:
            name = "for_" + re.sub(r"\W", "_", program.rpartition("/")[2], flags=re.ASCII)
            name += f"_{len(functions)}" if any(each.name == name for each in functions) else ""
            functions.append(ShellFunction(name, image, program, common))
    return functions


def pasteable_command(spec: ProcessSpec, functions: Sequence[ShellFunction] = ()) -> str:
    """Return a shell line. If one of `functions` fits, the line calls it for what they share."""
    if spec.windows:
        return quoted_words(docker_argv(spec), windows=True) if spec.image else _in_powershell(spec)
    own = next((f for f in functions if (f.image, f.program) == (spec.image, spec.argv[0])), None)
    settings = [each for each in _settings(spec) if not (own and each in own.settings)]
    if spec.image:
        start = own.name if own else "docker run --rm"
        return " ".join([start, *settings, shlex.join([spec.image, *spec.argv[1:]])])
    command = " ".join([*([own.name] if own else []), *settings, shlex.join(spec.argv)])
    return f"(cd {shlex.quote(spec.cwd)} && {command})"


def _settings(spec: ProcessSpec) -> list[str]:
    """Return a container's options, or a host process's variables, quoted for a POSIX shell."""
    if spec.image:
        return list(map(shlex.join, _docker_options(spec)))
    settings = [f"{name}={shlex.quote(value)}" for name, value in spec.env.items()]
    if spec.path:
        settings.append(f'PATH={shlex.quote(":".join(spec.path))}:"$PATH"')
    return settings


def _in_powershell(spec: ProcessSpec) -> str:
    settings = [f"$env:{name} = {_always_quoted(value)}" for name, value in spec.env.items()]
    if spec.path:
        settings.append(f"$env:PATH = {_always_quoted(';'.join(spec.path) + ';')} + $env:PATH")
    return "; ".join(
        [f"cd {powershell(spec.cwd)}", *settings, quoted_words(spec.argv, windows=True)]
    )


def _mount_option(mount: Mount) -> tuple[str, str]:
    source, target = str(mount.source), mount.target
    if ":" not in source[2:] + target:
        return "-v", f"{source}:{target}{'' if mount.writable else ':ro'}"
    fields = ('"' + each.replace('"', '""') + '"' for each in (f"src={source}", f"dst={target}"))
    return "--mount", ",".join(["type=bind", *fields]) + ("" if mount.writable else ",readonly")


def _always_quoted(word: str) -> str:
    quoted = powershell(word)
    return quoted if quoted.startswith("'") else f"'{quoted}'"
