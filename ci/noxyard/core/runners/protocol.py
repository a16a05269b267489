"""What a runner is given and gives back, and a process as a command that can be pasted."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from noxyard.core.cancel import CancelToken
from noxyard.core.network.git import Git
from noxyard.core.steps import Needs
from noxyard.errors import NoxyardError

if TYPE_CHECKING:
    from docker import APIClient


# What a runner does, what it is given, and what it gives back.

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


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    writable: bool = False


@dataclass(frozen=True)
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
    image: str | None = None
    image_path: str = ""
    """The image's own PATH."""
    mounts: tuple[Mount, ...] = ()
    user: str | None = None
    owner: str | None = None
    """Who gets the files that the image's own user wrote."""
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


@dataclass(frozen=True)
class Exit:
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


# Makes a container know its user, and lets its git use the user's checkouts.
#
# The image's own files are extended in the container, before it starts. A mount would hide them.

# A git that was built by hand, as in the manylinux images, reads the second.
_GIT_SETTINGS = ("/etc/gitconfig", "/usr/local/etc/gitconfig")
_originals: dict[tuple[str, str], bytes] = {}


def container_groups(spec: ProcessSpec) -> list[str]:
    """The caller's other groups, through which a team's folder is often readable."""
    own = spec.user not in (None, "0:0") and hasattr(os, "getgroups")
    return [*spec.needs.groups, *(map(str, os.getgroups()) if own else ())]


def add_user(api: APIClient, container: str, spec: ProcessSpec, call: object) -> None:
    """Add the user to the container's accounts and git settings. `call` identifies the nox call."""
    import tarfile

    from docker.errors import APIError

    def original(path: str) -> bytes:
        if (name := (spec.image or "", path)) not in _originals:
            _originals[name] = _read(api, container, path)
        return _originals[name]

    added = {}
    uid, _, gid = (spec.user or "0:0").partition(":")
    entries = {
        "/etc/passwd": (uid, f"noxyard:x:{uid}:{gid}::{spec.env.get('HOME', '/')}:/bin/sh\n"),
        "/etc/group": (gid, f"noxyard:x:{gid}:\n"),
    }
    for path, (number, line) in entries.items():
        if number != "0" and not re.search(
            rb"(?m)^[^:\n]*:[^:\n]*:%d:" % int(number), original(path)
        ):
            added[path] = line
    if any(os.path.lexists(each.source / ".git") for each in spec.mounts) or spec.needs.online:
        # It sees only what the step names, and whose those are is the host's business.
        added |= dict.fromkeys(_GIT_SETTINGS, f"[safe]\ndirectory = *\n{_git_user(call)}")
    if not added:
        return
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, text in added.items():
            data = b"\n".join(filter(None, (original(path).rstrip(b"\n"), os.fsencode(text))))
            info = tarfile.TarInfo(path.lstrip("/"))
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    with contextlib.suppress(APIError):  # Most steps need none of this.
        api.put_archive(container, "/", archive.getvalue())


def _read(api: APIClient, container: str, path: str) -> bytes:
    import tarfile

    from docker.errors import APIError

    try:
        chunks, about = api.get_archive(container, path)
    except APIError:
        return b""
    data = b"".join(chunks)
    if about.get("linkTarget") not in (None, "", path):
        return _read(api, container, about["linkTarget"])
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        file = tar.extractfile(tar.getmembers()[0])
        return file.read() if file else b""


@functools.lru_cache(maxsize=1)
def _git_user(_call: object) -> str:
    """The user's name, address and line ends, which a repository's own settings still beat."""
    names = r"^(user\.(name|email)|core\.autocrlf)$"
    try:
        found = Git(Path(os.sep))("config", "--get-regexp", names)
    except NoxyardError:
        return ""
    settings = re.findall(r"^(\w+)\.(\w+) (.*)", found, re.M)
    quoted = functools.partial(json.dumps, ensure_ascii=False)
    return "".join(f"[{table}]\n{name} = {quoted(value)}\n" for table, name, value in settings)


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
    """The same container from the docker command. Hidden values come from its environment."""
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


class ShellFunction(NamedTuple):
    """What all commands that start one program have in common."""

    name: str
    image: str | None
    program: str
    settings: tuple[str, ...]

    @property
    def definition(self) -> str:
        start = "docker run --rm" if self.image else "env"
        return f'{self.name}() {{ {start} {" ".join(self.settings)} "$@"; }}'


def shared_functions(specs: Sequence[ProcessSpec]) -> list[ShellFunction]:
    """A function for each program that several of `specs` start with much the same settings."""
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
    """With `functions`, it leaves out what its own one says."""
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
    """A container's options, or a host process's variables, each quoted for a POSIX shell."""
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
