"""The `machines` table, and the ssh connection to one of those machines."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from noxyard.core.files import shipped_folder
from noxyard.core.settings import Settings
from noxyard.errors import NoxyardError


class RemoteMachine(Settings, shorthand="host"):
    """A machine that `--on` reaches through ssh."""

    host: str = ""
    """What you would give to `ssh`. The default is the machine's name."""
    folder: str = ".cache/noxyard-on"
    """Where each project gets a private folder. A relative path starts at the home folder."""
    python: str = "python3"
    """The Python that runs noxyard there, unless `--python` names one."""
    launcher: str | tuple[str, ...] = ""
    """The words before the call, such as `srun --gres=gpu:1`."""
    ssh: str | tuple[str, ...] = "ssh"
    """The command that connects, such as `ssh -F FILE`."""
    cache_dir: str = ""
    """The `--cache-dir` there. The default is that user's cache."""
    patience_s: float = 60
    """The seconds of silence on the connection after which the run stops there."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings for that machine. They outrank the file and the variables, but not `--set`."""

    def __post_init__(self) -> None:
        if self.patience_s <= 0:
            raise NoxyardError(
                f"A machine's patience_s is {self.patience_s:g}.", "It must be more than 0."
            )

    def flat_settings(self) -> dict[str, Any]:
        """Return the settings by dotted key, whether they were written so or as tables."""

        def flat(prefix: str, table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
            for name, value in table.items():
                if isinstance(value, Mapping) and all(re.fullmatch(r"[\w.-]+", n) for n in value):
                    yield from flat(f"{prefix}{name}.", value)
                else:
                    yield f"{prefix}{name}", value

        return dict(flat("", self.settings))


class Machines(Settings, table="machines"):
    """The machines that `--on` knows by name. See docs/how-to/machines.md."""

    by_name: Mapping[str, RemoteMachine] = field(default_factory=dict)
    """The `host` and other settings of each machine. `[machines.NAME]` is short for
    `[machines.by_name.NAME]`."""

    _rest = "by_name"

    def named(self, name: str) -> RemoteMachine:
        """Return the machine of that name. A name that is not listed is an ssh host."""
        found = self.by_name.get(name, RemoteMachine())
        host = found.host or name
        if not re.fullmatch(r"\w[\w.@%+-]*", host):
            raise NoxyardError(
                f"{host!r} is not an ssh host.",
                "Write HOST or USER@HOST; a port goes in ~/.ssh/config.",
            )
        return replace(found, host=host)


def split_command(command: str | tuple[str, ...]) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise NoxyardError(f"Cannot split {command!r}: {error}.", "Correct [machines].") from None


# One ssh connection, which commands and rsync share, so that a password is asked for once.

_SSH_FAILED = 255
_FOR_COMMANDS = {
    "remotecommand": "none",
    "requesttty": "no",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
    "permitlocalcommand": "no",  # Its output would mix with the command's.
    "exitonforwardfailure": "no",  # The user's own login may hold the port.
    "loglevel": "ERROR",
}
"""These override the user's ssh options that suit a login or a tunnel, but break pipes."""


@dataclass(frozen=True)
class Connection:
    host: str
    ssh: list[str]
    folder: str
    """The project's folder on the remote machine, quoted for its shell."""

    def argv(self, script: str, *options: str) -> list[str]:
        """Return the ssh command that runs `script` in the folder, in sh and no other shell."""
        inside = f"cd {self.folder} && {script}"
        return [*self.ssh, *(options or ["-T"]), self.host, f"sh -c {shlex.quote(inside)}"]

    def output(self, script: str, stdin: bytes = b"") -> bytes:
        done = subprocess.run(self.argv(script), input=stdin, capture_output=True, check=False)
        if done.returncode:
            stderr = done.stderr.decode(errors="replace").strip()[-1000:]
            raise NoxyardError(
                f"A command failed on {self.host}: {stderr or f'status {done.returncode}'}",
                "It needs rsync and Python 3.10 or later; `python` in [machines] can name that.",
            )
        return done.stdout

    def send(self, top: Path, names: Iterable[str], to: str, *options: str) -> int:
        """Copy the named files whose remote content differs, and return how many were copied."""
        listed = b"\0".join(map(os.fsencode, names))
        # Times are not copied, so that a file that was reverted still looks new to a build.
        options = ("--checksum", "--force", "--no-implied-dirs", *options)
        options += ("--from0", "--files-from=-")
        return self._rsync([*options, f"{top}/".replace("//", "/"), f"{self.host}:{to}/"], listed)

    def fetch(self, folder: str, into: Path, *options: str) -> None:
        into.mkdir(parents=True, exist_ok=True)
        self._rsync(["--recursive", "--checksum", *options, f"{self.host}:{folder}/", f"{into}/"])

    def _rsync(self, words: Sequence[str], stdin: bytes = b"") -> int:
        # The folder is not in the paths, since rsync's versions quote a space differently.
        there = "sh -c " + shlex.quote(f'cd {self.folder} && exec rsync "$@"') + " rsync"
        argv = ["rsync", "--perms", "--out-format=%i", "--rsh", shlex.join(self.ssh)]
        argv += [f"--rsync-path={there}", *words]
        done = subprocess.run(argv, input=stdin, capture_output=True, check=False)
        if done.returncode:
            stderr = done.stderr.decode(errors="replace").strip()[-1000:]
            full = re.search("No space left|quota exceeded", stderr)
            raise NoxyardError(
                f"rsync with {self.host} failed: {stderr}",
                "Make room." if full else "Both machines need rsync, and access to those files.",
            )
        return sum(line[:2] in (b"<f", b"cL") for line in done.stdout.splitlines())


@contextlib.contextmanager
def connect(machine: RemoteMachine, project: str) -> Iterator[Connection]:
    ssh = split_command(machine.ssh) or ["ssh"]
    for program in (ssh[0], "rsync"):
        if os.name != "posix" or not shutil.which(program):
            raise NoxyardError(
                f"--on needs {program}, on Linux or macOS.", "Install it, or use WSL."
            )
    folder = shlex.quote(_folder_of(machine, project))
    configured = _configuration(ssh, machine.host)
    # An older ssh refuses options that it does not know, so only those that it lists are set.
    ssh += [f"-o{name}={value}" for name, value in _FOR_COMMANDS.items() if name in configured]
    with contextlib.ExitStack() as held:
        if _shares_connections(configured):
            # With `yes`, each command would log in anew.
            ssh += ["-oControlMaster=auto"] if configured["controlmaster"] == "true" else []
        else:
            # A socket's path must be short, and macOS's folder for temporary files is too long.
            sockets = held.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            ssh += ["-oControlMaster=auto", f"-oControlPath={sockets}/s", "-oControlPersist=600"]
            close = [*ssh, "-O", "exit", machine.host]
            held.callback(subprocess.run, close, capture_output=True, check=False)
        ssh += ["-oServerAliveInterval=15"]
        make = shlex.quote(f"mkdir -p -m 700 {folder}")
        # It may ask for a password, so it keeps the terminal.
        argv = [*ssh, "-T", machine.host, f"sh -c {make}"]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
        if done.returncode == _SSH_FAILED:
            raise NoxyardError(f"ssh cannot reach {machine.host}.", f"Try `ssh {machine.host}`.")
        if done.stdout:
            raise NoxyardError(
                f"The login shell on {machine.host} prints before every command, which breaks "
                f"rsync: {done.stdout.decode(errors='replace')[:200]!r}",
                "In its start-up file, such as ~/.bashrc, print only if the shell is interactive, "
                "or add >&2.",
            )
        if done.returncode:
            raise NoxyardError(
                f"Cannot make {machine.folder} on {machine.host}.", "Set `folder` in [machines]."
            )
        # The first login has set up the forwarded ports, which last as long as the connection.
        yield Connection(machine.host, [*ssh, "-oClearAllForwardings=yes"], folder)


def _folder_of(machine: RemoteMachine, project: str) -> str:
    """Return the project's remote folder. A command starts at home, so `~` is left out."""
    folder = machine.folder.removeprefix("~/") if machine.folder != "~" else ""
    return os.path.join(".", folder, project)  # noqa: PTH118 (it keeps the dot before a dash)


def _configuration(ssh: list[str], host: str) -> dict[str, str]:
    """Return the options that ssh would use for that host, by their names in lower case."""
    lines = subprocess.run([*ssh, "-G", host], capture_output=True, text=True, check=False).stdout
    return dict(line.partition(" ")[::2] for line in lines.splitlines())


def _shares_connections(found: Mapping[str, str]) -> bool:
    """Return whether the user's own ssh configuration already keeps a connection open."""
    kept = found.get("controlpersist", "no") != "no" and found.get("controlmaster") != "false"
    return kept and "controlpath" in found


class Link:
    """Exchanges lines of JSON with scripts/machine/remote_call.py, which runs the call there.

    Secrets travel in these messages, and so are in no file or argument.
    """

    def __init__(self, process: subprocess.Popen[bytes], host: str) -> None:
        self._process, self._host = process, host
        self._lock = threading.RLock()

    def send(self, **message: Any) -> None:
        assert self._process.stdin
        with self._lock, contextlib.suppress(OSError, ValueError):  # `receive` reports the loss.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, kind: str, show: Callable[[bytes], None]) -> Any:
        """Show the output until a message of that kind arrives, and return its content."""
        assert self._process.stdout
        for line in self._process.stdout:
            message = json.loads(line) if line.startswith(b"{") and line.endswith(b"}\n") else {}
            if kind in message:
                return message[kind]
            show(message.get("output", "").encode("latin-1"))
        raise NoxyardError(
            f"The connection to {self._host} was lost, which stops the run there.",
            "Run this again.",
        )


@contextlib.contextmanager
def open_link(connection: Connection, machine: RemoteMachine) -> Iterator[Link]:
    program = (shipped_folder("scripts") / "machine" / "remote_call.py").read_bytes()
    # The program is sent on standard input, so that no file is written before the lock is held.
    start = f"import sys; exec(sys.stdin.buffer.read({len(program)}))"
    argv = connection.argv(
        shlex.join(["exec", machine.python, "-c", start, str(machine.patience_s)])
    )
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # In its own session, ssh survives Ctrl-C and can still carry the request to stop.
    process = subprocess.Popen(argv, **pipes, start_new_session=True)
    link, ended = Link(process, connection.host), threading.Event()

    def send_heartbeats() -> None:
        while not ended.wait(machine.patience_s / 10):
            link.send()

    try:
        assert process.stdin
        process.stdin.write(program)
        link.send()
        threading.Thread(target=send_heartbeats, daemon=True).start()
        yield link
    finally:
        ended.set()
        process.terminate()
        with contextlib.suppress(OSError, ValueError):
            process.communicate()
