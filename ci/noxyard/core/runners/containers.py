"""Runs a command in a container, through the Docker SDK."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import json
import os
import re
import struct
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noxyard.catalog import nox_call
from noxyard.core.cancel import CancelToken, Task
from noxyard.core.facts import Facts
from noxyard.core.files import GIB
from noxyard.core.network.git import Git
from noxyard.core.runners.protocol import (
    Exit,
    Mount,
    ProcessSpec,
    Sink,
    WholeCharacters,
    container_groups,
    docker_argv,
)
from noxyard.errors import Cancelled, NoxyardError

if TYPE_CHECKING:
    from docker import APIClient


RUN_LABEL = "dev.noxyard.run"
OWN_LABEL = "dev.noxyard.content"

START_DAEMON = (
    "Start Docker or Podman, check DOCKER_HOST and your membership of the docker group, "
    "or pass --runner host."
)
CANNOT_SEE = (
    "A remote engine, or one outside this container, cannot mount it. Use a local engine, "
    "mount the folder at the same path on both sides, or pass --runner host."
)
_EXPLAINED = {
    "source path does not exist": CANNOT_SEE,
    "statfs": CANNOT_SEE,
    "mounts denied": "Share the folder in Docker Desktop's settings.",
    "could not select device driver": "Install the NVIDIA Container Toolkit, and restart Docker.",
    "executable file not found": "Use an image that has the program.",
    "no space left": f"Free some of the engine's disk; {nox_call('clean')} shows noxyard's share.",
}
_FRAME = struct.Struct(">BxxxL")


def no_daemon(facts: Facts) -> NoxyardError:
    return NoxyardError(f"This needs Docker, and {facts.docker_problem}.", START_DAEMON)


@contextlib.contextmanager
def daemon(facts: Facts) -> Iterator[APIClient]:
    """Yield the engine's API. Whatever goes wrong with it becomes an error with a remedy."""
    from http.client import HTTPException

    import docker.errors
    import urllib3.exceptions
    from requests import RequestException

    if facts.docker_client is None:
        raise no_daemon(facts)
    try:
        yield facts.docker_client.api
    except docker.errors.APIError as error:
        said = str(error.explanation or error).rstrip(".")
        remedy = next((text for sign, text in _EXPLAINED.items() if sign in said.lower()), "")
        raise NoxyardError(f"The Docker engine refused: {said}.", remedy) from None
    except docker.errors.DockerException as error:
        raise NoxyardError(f"Docker: {error}.", "Check ~/.docker/config.json.") from None
    except (RequestException, urllib3.exceptions.HTTPError, HTTPException, ConnectionError):
        raise NoxyardError("The Docker engine stopped answering.", START_DAEMON) from None


@dataclass(frozen=True)
class DockerRunner:
    facts: Facts
    run_id: str = ""

    def run(
        self, spec: ProcessSpec, cancel: CancelToken, output: Sink, stdout: Sink | None = None
    ) -> Exit:
        _make_mount_points(spec)
        try:
            return self._run(spec, cancel, output, stdout)
        finally:
            if spec.owner:
                with contextlib.suppress(NoxyardError, Cancelled):
                    self._restore_owner(spec, spec.owner)

    def open_shell(self, spec: ProcessSpec) -> None:
        if self.facts.which("docker") is None:
            raise NoxyardError("A shell in a container needs the docker command.", "Install it.")
        _make_mount_points(spec)
        shell = dataclasses.replace(spec, argv=("sh", "-c", 'exec "$(command -v bash || echo sh)"'))
        argv = docker_argv(shell, "-it" if sys.stdin.isatty() else "-i")
        subprocess.call(argv, env={**os.environ, **spec.hidden_env})

    def _restore_owner(self, spec: ProcessSpec, owner: str) -> None:
        """Give the caller the files that the image's own user wrote in noxyard's folders."""
        writable = [each.target for each in spec.mounts if each.writable]
        own = [each for each in writable if re.match("/noxyard/(?!in/)", each)]
        chown = dataclasses.replace(spec, argv=("chown", "-R", owner, *own), user="0:0")
        self._run(chown, CancelToken(timeout_s=60), lambda _: None, None)

    def _run(
        self, spec: ProcessSpec, cancel: CancelToken, output: Sink, stdout: Sink | None
    ) -> Exit:
        with daemon(self.facts) as api, _created(api, spec, self.facts, self.run_id) as container:
            _add_user(api, container, spec, self.facts.now)
            # Attached before the start, so nothing is missed, and the daemon need keep no log.
            stream = api.attach_socket(container, {"stdout": 1, "stderr": 1, "stream": 1})
            reader = None
            try:
                api.start(container)
                reader = Task(lambda: _relay(stream, output, stdout))
                reader.result(cancel)
                # A broken stream looks like its end, so the daemon is asked for the status.
                code = Task(lambda: api.wait(container)["StatusCode"]).result(cancel)
            finally:
                if reader and reader.is_alive():
                    api.stop(container, timeout=1)
                    reader.join(1)
                if response := getattr(stream, "_response", None):
                    response.close()
                stream.close()
            return Exit(code, code != 0 and api.inspect_container(container)["State"]["OOMKilled"])


def _make_mount_points(spec: ProcessSpec) -> None:
    """Make the missing folders. The engine would make them as root, beyond the caller's reach."""
    for mount in spec.mounts:
        if mount.writable or mount.target == "/noxyard/pythons":
            if not mount.source.exists():
                mount.source.mkdir(parents=True, exist_ok=True)
            for inner in spec.mounts:
                below = inner.target.removeprefix(f"{mount.target}/")
                if below != inner.target and inner.source.is_dir():
                    (mount.source / below).mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _created(api: APIClient, spec: ProcessSpec, facts: Facts, run_id: str) -> Iterator[str]:
    import docker.errors
    from docker import types

    needs = spec.needs
    podman = facts.docker is not None and facts.docker.podman
    which = {"device_ids": list(spec.gpus)} if spec.gpus else {"count": -1}
    gpus = types.DeviceRequest(capabilities=[["gpu"]], **which)
    if podman:  # It ignores Docker's kind of request, and knows GPUs by their CDI name.
        names = [f"nvidia.com/gpu={each}" for each in spec.gpus or ["all"]]
        gpus = types.DeviceRequest(driver="cdi", device_ids=names)
    host_config = api.create_host_config(
        mounts=[
            types.Mount(each.target, str(each.source), "bind", read_only=not each.writable)
            for each in spec.mounts
        ],
        network_mode=spec.network or None,
        device_requests=[gpus] if needs.gpu else None,
        devices=list(needs.devices) or None,
        group_add=container_groups(spec) or None,
        shm_size=int(spec.shm_gib * GIB) or None,
        mem_limit=spec.memory,
        memswap_limit=spec.memory,
        log_config=types.LogConfig(type="none"),
        # Under SELinux the alternative is to relabel the user's files.
        security_opt=["label=disable"] if podman or spec.unlabelled else None,
    )
    container = api.create_container(
        spec.image or "",
        entrypoint=list(spec.argv[:1]),  # NVIDIA's own entry point prints a banner.
        command=list(spec.argv[1:]),
        environment={**spec.container_env, **spec.hidden_env},
        working_dir=spec.cwd,
        user=spec.user,
        labels={RUN_LABEL: run_id},
        host_config=host_config,
    )["Id"]
    try:
        yield container
    finally:
        with contextlib.suppress(docker.errors.NotFound):
            api.remove_container(container, force=True, v=True)


def remove_all(facts: Facts, run_id: str) -> None:
    """Remove what a run left, when it was killed or lost its engine."""
    import docker.errors

    with daemon(facts) as api:
        for container in api.containers(all=True, filters={"label": f"{RUN_LABEL}={run_id}"}):
            with contextlib.suppress(docker.errors.NotFound):
                api.remove_container(container["Id"], force=True, v=True)


def check_sees(facts: Facts, run_id: str, fresh: Path) -> None:
    """Fail unless the daemon can mount a file that was just made. It needs no image of the plan."""
    name = "noxyard/probe"
    with daemon(facts) as api:
        if not api.images(name):
            empty = io.BytesIO()
            tarfile.open(fileobj=empty, mode="w").close()
            api.import_image_from_data(empty.getvalue(), name, changes=[f"LABEL {OWN_LABEL}=probe"])
        probe = ProcessSpec(
            ("none",), "/", image=name, mounts=(Mount(fresh, "/probe"),), network="none"
        )
        with _created(api, probe, facts, run_id):
            pass


def _relay(stream: Any, output: Sink, stdout: Sink | None) -> None:
    """Split the daemon's frames, a buffer at a time: the SDK's reader takes two calls a frame."""
    from docker.utils.socket import read

    buffer, whole = b"", (WholeCharacters(), WholeCharacters())
    while received := read(stream, 1 << 20):
        buffer += received
        start, both, only_stdout = 0, [], []
        while start + _FRAME.size <= len(buffer):
            kind, size = _FRAME.unpack_from(buffer, start)
            end = start + _FRAME.size + size
            if end > len(buffer):
                break
            both.append(whole[kind == 1](buffer[start + _FRAME.size : end]))
            if stdout and kind == 1:
                only_stdout.append(both[-1])
            start = end
        buffer = buffer[start:]
        output(b"".join(both))
        if stdout:
            stdout(b"".join(only_stdout))
    output(whole[False].held + whole[True].held)
    if stdout:
        stdout(whole[True].held)


# The user's account and git settings in a container.
#
# The image's own files are extended in the container, before it starts. A mount would hide them.

# A git that was built by hand, as in the manylinux images, reads the second.
_GIT_SETTINGS = ("/etc/gitconfig", "/usr/local/etc/gitconfig")
_originals: dict[tuple[str, str], bytes] = {}


def _add_user(api: APIClient, container: str, spec: ProcessSpec, call: object) -> None:
    """Add the user to the container's accounts and git settings. `call` identifies the nox call."""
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
        # git would refuse another user's checkout, but the step chose to mount it.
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
    """Return the user's git settings for name, address and line ends, as a gitconfig text."""
    names = r"^(user\.(name|email)|core\.autocrlf)$"
    try:
        found = Git(Path(os.sep))("config", "--get-regexp", names)
    except NoxyardError:
        return ""
    settings = re.findall(r"^(\w+)\.(\w+) (.*)", found, re.M)
    quoted = functools.partial(json.dumps, ensure_ascii=False)
    return "".join(f"[{table}]\n{name} = {quoted(value)}\n" for table, name, value in settings)
