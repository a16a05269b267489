"""Runs one session on an ssh host for `--on MACHINE`, and brings its results back."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from noxyard.core.cancel import on_signals, signals_interrupt
from noxyard.core.config import Config, load_table, normal
from noxyard.core.engine.offline import fetching_plan, own_wheel
from noxyard.core.engine.run import make_workdir, run_plan, save_record
from noxyard.core.facts import DescribedFacts, Machine, probe_script
from noxyard.core.files import (
    GIB,
    PACKAGE,
    lock_beside,
    read_text,
    remove_tree,
    sha256_file,
    shipped_folder,
    walk,
)
from noxyard.core.network import lockfile
from noxyard.core.network.git import OWN_NAMES, Git, checkout_files, checkout_origin
from noxyard.core.pipelines import Pipeline
from noxyard.core.plan import Inputs, Plan
from noxyard.core.provenance import TrackedFiles, assignment, looks_secret, plain, typed_values
from noxyard.core.records import MANIFEST_NAME, Manifest, RunRecord, rescue_edits
from noxyard.core.references import GitHistory, Match, Ref, SourceTree, UserFolder, stand_ins
from noxyard.core.report import console, wording
from noxyard.core.report.console import is_verbose
from noxyard.core.report.files import write_reports
from noxyard.core.report.summary import Line, command_line, copied_inputs, labelled
from noxyard.core.request import Request, option_variable
from noxyard.core.run import (
    Invocation,
    Shared,
    Tool,
    on_ci_service,
    own_table,
    passed,
    provider_setting,
    with_provider,
)
from noxyard.core.secrets import Secrets
from noxyard.core.settings import Location, Runs, Settings, absolute
from noxyard.core.steps import Step
from noxyard.core.store import local
from noxyard.core.store.bundle import Bundle
from noxyard.core.store.hashing import digest_of
from noxyard.core.store.local import Store, prune_runs
from noxyard.core.text import plural, printable
from noxyard.errors import NoxyardError
from noxyard.tools.remote.connection import (
    Connection,
    Link,
    Machines,
    RemoteMachine,
    connect,
    open_link,
    split_command,
)

_TOOLS = ("doctor", "runs", "clean")
_STOPPABLE = "stoppable.py"


def run_on(call: Invocation, target: Pipeline | Tool) -> bool:
    """Run the session on the remote machine, and return whether it passed."""
    name = call.request.session
    if not isinstance(target, Pipeline) and name not in _TOOLS:
        raise NoxyardError(f"{name} cannot run with --on.", "Log in there, and run it.")
    remote = _RemoteCall(call, target if isinstance(target, Pipeline) else None)
    project = (
        f"{call.request.root.name}-{digest_of([socket.gethostname(), str(call.request.root)])[:10]}"
    )
    with signals_interrupt(), connect(remote.machine, project) as connection:
        remote.describe(connection)
        bundle = remote.fill_bundle()
        with open_link(connection, remote.machine) as link:
            remote.send(connection, link, bundle)
            return remote.run(connection, link)


class _RemoteCall:
    """One call with `--on`. In this class, "there" means on the remote machine."""

    def __init__(self, call: Invocation, pipeline: Pipeline | None) -> None:
        assert call.request.on
        self.call, self.pipeline = call, pipeline
        self.machine = call.settings(Machines).named(call.request.on)
        self.profile, self.wheel = call.request.profile, self._local_wheel()
        self.output = console.plain_output()
        config, self.typed = call.config, [normal(e.partition("=")[0]) for e in call.request.set]
        if pipeline and call.request.provider and (found := provider_setting(pipeline)):
            config = with_provider(config, pipeline, call.request.provider)
            self.typed.append(".".join(found))
        profiles = [each for each in pipeline.forms.values() if each] if pipeline else []
        self.given = _given_values(config, profiles)
        self.plans: list[Plan] = []
        self.to_send, self.folder = FilesToSend(), ""

    @property
    def _steps(self) -> list[Step]:
        return [step for plan in self.plans for step in plan.steps.values()]

    def _say(self, text: str) -> None:
        print(printable(f"{self.call.request.on}: {text}"), file=sys.stderr, flush=True)

    def _local_wheel(self) -> Path | None:
        """Return the local path that `--wheel` names. Any other REF is resolved remotely."""
        if not (ref := self.call.request.wheel):
            return None
        record = self.call.inputs.workdir / "runs" / ref.removeprefix("run:") / "run.json"
        if ref.startswith("run:") and record.is_file():
            folders = map(Path, RunRecord.read(record).artifacts.values())
            return next((folder for folder in folders if any(folder.rglob("*.whl"))), None)
        path = absolute(ref, self.call.request.invoked_from)
        return path if os.path.exists(path) else None  # noqa: PTH110 (never raises)

    def describe(self, connection: Connection) -> None:
        """Probe the remote machine and make the plans for it, to learn what the call reads."""
        asked, host = self.call.request, connection.host
        # Only a bundle depends on the GPU, which a cluster's login node does not have.
        launcher = split_command(self.machine.launcher) if asked.offline else []
        script = shlex.join([*launcher, asked.python or self.machine.python, "-"])
        output = connection.output(script, probe_script().read_bytes()).decode(errors="replace")
        self.described = Machine.parse("".join(output.partition("format = ")[1:]), host)
        if int(self.described.minor.partition(".")[2]) < 10:
            raise NoxyardError(
                f"{host} has Python {self.described.python}, and noxyard needs 3.10 or later.",
                "Name another as `python` in [machines].",
            )
        for profile in self.pipeline.forms if self.pipeline else ():
            if self.pipeline and (None in (profile, self.profile) or profile == self.profile):
                # A setting may name a file that is only there. The run reports a real mistake.
                with contextlib.suppress(NoxyardError, OSError):
                    as_there = self._as_there(dry_run=True, offline=False, bundle=None)
                    self.plans.append(as_there.plan(self.pipeline, profile, asked.variant))

    def _as_there(self, **changes: object) -> Invocation:
        """Return a local call that plans with the remote machine's facts and settings."""
        own, _ = settings_as_options({}, self.machine, self.typed, str, self.call.secrets)
        request = self.call.request.replace(on=None, set=(*own, *self.call.request.set), **changes)
        return Invocation(request, Shared(self.call.secrets, DescribedFacts(self.described)))

    def fill_bundle(self) -> Path:
        """Fill a bundle and return it. It always holds noxyard, so that machine needs no pip."""
        call, python = self.call, self.described
        make_workdir(call.inputs.workdir)
        ours = call.inputs.workdir / "state" / f"on-{digest_of(self.machine.host)[:10]}"
        if (bundle := call.request.bundle) is None:
            local.mark_as_ours(bundle := ours)
        here = self._as_there(prefetch=True, offline=False, bundle=bundle, dry_run=False)
        if call.request.offline and self.pipeline and not call.request.dry_run:
            record = here.prefetch(self.pipeline)
            if not (record and passed(record)):
                raise NoxyardError(f"The bundle for {self.machine.host} could not be made.")
            self.profile = record.profile
            return bundle
        with tempfile.TemporaryDirectory() as scratch:
            wheel = own_wheel(Path(scratch))
            packed = next(bundle.rglob(wheel.name), None)
            entry = f"entries/noxyard-{python.system}-{python.machine}-{python.minor}.json"
            if packed and (bundle / entry).exists() and sha256_file(packed) == sha256_file(wheel):
                return bundle
        self._say(f"packing this noxyard for Python {python.minor}")
        Bundle(bundle).create()
        record = run_plan(
            fetching_plan(Plan("noxyard", None, "host", None, here.inputs), call.facts)
        )
        if not passed(record):
            cause = record.error or " ".join(step.problem for step in wording.failures(record))
            raise NoxyardError(f"noxyard could not be packed: {cause}", f"See run {record.id}.")
        return bundle

    def send(self, connection: Connection, link: Link, bundle: Path) -> None:
        """Bring the remote copies of the project, the inputs and the bundle up to date."""
        call = self.call
        ready = link.receive("ready", self.output.relay)
        self.folder = ready["folder"]
        own = own_table(self.pipeline) if self.pipeline else None
        read = {name for plan in self.plans for name in plan.tables} | {own._table if own else ""}
        values = [value for key, value in self.given.items() if key.partition(".")[0] in read]
        named = set(_paths_in(values))
        noxfile = call.request.noxfile
        self.to_send = to_send = files_to_send(
            call.inputs, self.plans, named, self.wheel, call.secrets, noxfile, ready["sent"]
        )
        if to_send.held_back:
            self._say(
                "held back, since they are untracked and look secret: "
                f"{', '.join(map(call.request.shown, to_send.held_back))}. "
                "To send one, name it in a step; or `git add` it, if it holds no secret."
            )
        if to_send.outside:
            self._say(
                "not sent, since they are outside the project, so that machine's own are read: "
                f"{', '.join(map(str, to_send.outside))}. To send one, name it in a setting."
            )
        now, gone = to_send.in_trees | to_send.in_inputs, sorted(to_send.to_remove)
        listed = sorted(now.union(ready["sent"]).difference(gone))
        # A folder that a step reads must be there, even if all of its files are held back.
        parents = {folder for file in to_send.held_back for folder in file.parents}
        folders = [*to_send.trees, *parents.intersection(to_send.inputs)]
        there = ["bundle", *map(self._there, folders)]
        link.send(files=listed, gone=gone, parents=sorted(parents_of(now)), folders=there)
        link.receive("cleared", self.output.relay)
        top = Path("/")
        count = connection.send(top, to_send.in_trees, "files", "--links")
        count += connection.send(top, to_send.in_inputs, "files", "--copy-links")
        for tree in to_send.trees:
            with tempfile.TemporaryDirectory() as scratch:
                if write_commit_stub(tree, staged := Path(scratch, "top", *tree.parts[1:])):
                    names = [f"{tree}/.git/{name}" for name in walk(staged / ".git")]
                    connection.send(Path(scratch, "top"), names, "files")
        if self.machine.launcher:
            connection.send(shipped_folder("scripts") / "machine", [_STOPPABLE], ".")
        packed = connection.send(bundle, walk(bundle), "bundle")
        more = f", and {plural(packed, 'file')} of the bundle" if packed else ""
        self._say(f"sent {count} of {plural(len(now), 'file')}{more}; {len(gone)} removed")

    def _there(self, path: Path) -> str:
        return f"{self.folder}/files{path}"

    def _place(self, path: Path) -> str:
        """Return a local path's remote form. An unsent path outside the project is unchanged."""
        ours = path.is_relative_to(self.call.request.root) or self.to_send.holds(path.resolve())
        return self._there(path) if ours or self.to_send.holds(path) else str(path)

    def _settings(self) -> list[str]:
        """Return the arguments of `--set` for that machine."""
        call = self.call
        sets, withheld = settings_as_options(
            self.given, self.machine, self.typed, self._place, call.secrets
        )
        for key in withheld:
            self._say(f"{key} holds a secret, so it stays here. Set it in that machine's settings.")
        entries = tuple(f"{key}." for key in withheld)
        return sets + [each for each in call.request.set if normal(each).startswith(entries)]

    def _request_there(self) -> Request:
        """Return this call's request, with that machine's paths and settings."""
        asked, folder = self.call.request, Path(self.folder)
        if any(isinstance(ref.root, GitHistory) for step in self._steps for ref in step.refs):
            self._say("a step reads git's history, and only the last commit is sent.")
        return asked.replace(
            noxfile=Path(self._there(asked.noxfile)),
            invoked_from=Path(self._there(asked.invoked_from)),
            argument=None,
            source=asked.source and Path(self._place(asked.source.resolve())),
            profile=self.profile,
            wheel=self._there(self.wheel) if self.wheel else asked.wheel,
            workdir=folder / "work",
            cache_dir=Path(self.machine.cache_dir) if self.machine.cache_dir else None,
            config=folder / "empty.toml",
            set=tuple(self._settings()),
            on=None,
            bundle=folder / "bundle" if asked.offline else None,
        )

    def _argv(self, request: Request, *, stoppable: bool = False) -> list[str]:
        """Return the command to run there. The bundle's start.py takes the place of nox."""
        scripts = [*([_STOPPABLE] if stoppable else []), "bundle/start.py"]
        start = (request.python or self.machine.python, *(f"{self.folder}/{e}" for e in scripts))
        launcher = split_command(self.machine.launcher)
        verbose = ["--verbose"] if is_verbose() else []
        return [*launcher, *start, "--script-mode", "none", *verbose, *request.argv()[1:]]

    def _variables(self) -> dict[str, str]:
        """Return the environment variables to send.

        A built-in step's `pass_env` is left out, because it names tools on this machine.
        """
        steps = self._steps
        names = {secret.variable for step in steps for secret in step.secrets}
        passed_on = {name for step in steps if step.declared for name in step.pass_env}
        names |= {name for name in passed_on if not os.environ.get(name, "").startswith("/")}
        job = {"CI": "true"} if on_ci_service() else {}  # `auto` chooses the profile there.
        return job | {name: os.environ[name] for name in names if name in os.environ}

    def run(self, connection: Connection, link: Link) -> bool:
        call = self.call
        request, secret_variables = split_off_secrets(self._request_there(), call.secrets)
        cwd = str(request.invoked_from)
        if request.shell is not None:
            if secret_variables:
                request = self._without_secrets(request, secret_variables)
            argv = self._argv(request)
            script = f"mkdir -p {shlex.quote(cwd)} && cd {shlex.quote(cwd)} && {shlex.join(argv)}"
            return subprocess.call(connection.argv(script, "-t")) == 0
        stops: list[object] = []

        def stop(number: object) -> None:
            if stops:  # A second Ctrl-C does not wait. Closing the connection stops the run too.
                raise KeyboardInterrupt
            stops.append(number)
            link.send(stop=True)

        with on_signals(stop):
            stoppable, env = bool(self.machine.launcher), self._variables() | secret_variables
            argv = self._argv(request, stoppable=stoppable)
            link.send(argv=argv, cwd=cwd, env=env, stoppable=stoppable)
            ended = link.receive("ended", self.output.relay)
        back = [_bring_back(connection, run_id, call.inputs.workdir) for run_id in ended["runs"]]
        for record in back:
            self._save_here(record)
            console.show(self._closing(record))
        if back:
            self._adopt_checksums(connection)
        if stops:
            raise KeyboardInterrupt
        if self.pipeline and not back and not call.request.dry_run:
            raise NoxyardError(
                f"{request.title} left no record on {connection.host}.", "See its output above."
            )
        return ended["status"] == 0 and all(record.status == "passed" for record in back)

    def _without_secrets(self, request: Request, secret_variables: dict[str, str]) -> Request:
        """Leave out the options that hold a secret, since a shell's only channel is its argv."""
        names = [
            "--wheel" if name == option_variable("wheel") else text.partition("=")[0]
            for name, text in secret_variables.items()
        ]
        self._say(f"--shell takes no secret along, so it lacks {', '.join(names)}.")
        return request.replace(set=tuple(e for e in request.set if e[1:] not in secret_variables))

    def _save_here(self, record: RunRecord) -> None:
        """Save a record that was brought back as a run of this work folder, with its reports."""
        call, workdir = self.call, self.call.inputs.workdir
        record.notes.insert(0, f"It ran on {call.request.on}.")
        record.repeat_with(call.repeat(record.profile))
        parallel = call.siblings.parallel if call.siblings else ""
        record.inputs["folder"], record.parallel_call = str(call.request.invoked_from), parallel
        if isinstance(path := record.origin.get("path"), str):
            record.origin["path"] = path.removeprefix(f"{self.folder}/files")
        call.state.records.append(record)
        save_record(workdir, record, call.state.records)
        write_reports(record, workdir / "runs" / record.id)
        prune_runs(Store(workdir), record.id, call.settings(Runs).keep)

    def _adopt_checksums(self, connection: Connection) -> None:
        """Copy the checksums that the remote run added to its lock file into the local one."""
        file = shlex.quote(self._there(self.call.request.root / lockfile.NAME))
        if content := connection.output(f"if [ -f {file} ]; then cat {file}; fi"):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, lockfile.NAME).write_bytes(content)
                lockfile.adopt(self.call.request.root / lockfile.NAME, Path(scratch, lockfile.NAME))

    def _closing(self, record: RunRecord) -> Iterator[Line]:
        shown, workdir = self.call.request.shown, self.call.inputs.workdir
        yield Line()
        yield Line(
            [(f"{wording.outcome(record)} on {self.call.request.on}. On this machine:", "bold")]
        )
        yield from (labelled("warning", warning, "yellow") for warning in record.warnings)
        for name in record.artifacts:
            yield labelled("artifact", shown(workdir / "artifacts" / name), wrap=False)
        yield from copied_inputs(record)
        yield labelled("report", shown(workdir / "runs" / record.id / "report.html"), wrap=False)
        if record.status != "passed":
            yield labelled("reproduce", command_line(record.reproduce), wrap=False)


# A call's settings travel as `--set` options.


def _given_values(config: Config, profiles: list[Settings]) -> dict[str, Any]:
    """Return the settings that differ from the defaults of any of the profiles."""
    given: dict[str, Any] = {}
    for name in dict.fromkeys(layer.table for layer in config.layers if layer.table != "machines"):
        for defaults in [e for e in profiles if e._table == name] or [load_table(name)()]:
            usual = typed_values(defaults)
            now = typed_values(config.apply(defaults))
            if defaults._presets_of:  # A preset's values travel with their own table.
                chosen = now[f"{name}.{defaults._shorthand}"]
                now[f"{name}.{defaults._rest}"] = {chosen: {}} if chosen else {}
            given |= {key: value for key, value in now.items() if value != usual[key]}
    return given


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, Location) and value.path:
        yield value.path
    elif isinstance(value, tuple | list):
        yield from (path for each in value for path in _paths_in(each))
    else:
        yield from (e.root.path for e in stand_ins(value) if isinstance(e, Ref) and e.root.path)


def settings_as_options(
    given: dict[str, Any],
    machine: RemoteMachine,
    typed: list[str],
    place: Callable[[Path], str],
    secrets: Secrets,
) -> tuple[list[str], list[str]]:
    """Return the `--set` arguments, and the keys that are withheld because they hold a secret.

    The machine's own settings outrank the file and the variables, but not the keys that the user
    `typed` on the command line.
    """

    def is_typed(key: str) -> bool:
        key = normal(key)
        return any(f"{key}.".startswith(f"{e}.") or e.startswith(f"{key}.") for e in typed)

    texts = {key: assignment(key, plain(value, place)) for key, value in given.items()}
    # Typing one entry of a mapping does not release the secrets in its other entries.
    asked = {key for key in texts if any(f"{normal(key)}.".startswith(f"{e}.") for e in typed)}
    withheld = [
        key for key, text in texts.items() if secrets.mask(text) != text and key not in asked
    ]
    own = (assignment(k, value) for k, value in machine.flat_settings().items() if not is_typed(k))
    return [*(text for key, text in texts.items() if key not in withheld), *own], withheld


def split_off_secrets(request: Request, secrets: Secrets) -> tuple[Request, dict[str, str]]:
    """Move each option that holds a secret out of the request, and into a variable.

    Everybody on that machine can read a command line. `--set @NAME` keeps a setting's place.
    """
    sets, variables = [], {}
    for number, text in enumerate(request.set, 1):
        own = Secrets({}, [text])
        own.add_assignments([text])  # The mask does not find a short secret in an inline table.
        if own.values or secrets.mask(text) != text:
            variables[name := f"SECRET_SETTING_{number}"] = text
            sets.append(f"@{name}")
        else:
            sets.append(text)
    wheel = request.wheel
    if wheel and secrets.mask(wheel) != wheel:
        variables[option_variable("wheel")], wheel = wheel, None
    return request.replace(set=tuple(sets), wheel=wheel), variables


# A finished run is copied back, and becomes one of this work folder's runs.


def _bring_back(connection: Connection, run_id: str, workdir: Path) -> RunRecord:
    """Copy a run here, and return its record with this machine's paths. The caller saves it."""
    if not re.fullmatch(local.RUN_ID, run_id) or "/" in run_id:
        raise NoxyardError(f"{connection.host} names a run {run_id!r}.", "Check its work folder.")
    folder = workdir / "runs" / run_id
    connection.fetch(f"work/runs/{run_id}", folder)
    record = RunRecord.read(folder / "run.json")
    record.id = run_id
    for step in record.steps:
        step.log = step.log and str(folder / "logs" / PurePosixPath(step.log).name)
    names, record.artifacts = list(record.artifacts), {}
    for name in (each for each in names if re.fullmatch(r"\w[\w.:+ -]*", each)):
        copy, target = folder / "artifacts" / name, workdir / "artifacts" / name
        # What the last call brought is copied from here, and not over the network.
        known = [f"--copy-dest={target}"] if target.is_dir() else []
        connection.fetch(f"work/artifacts/{name}", copy, *known)
        with lock_beside(target).held():
            _deliver(copy, target, record.warnings)
        if sum(each.size for each in Manifest.read(copy).files) > GIB:  # As for a run here.
            remove_tree(copy)
        record.artifacts[name] = str(copy)
    return record


def _deliver(copy: Path, target: Path, warnings: list[str]) -> None:
    """Replace the earlier artifact's files, and keep any that the user has added or edited."""
    ours: set[str] = set()
    delivered: dict[str, str] = {}
    if (target / MANIFEST_NAME).is_file():
        delivered = Manifest.read(target).checksums
        ours = {MANIFEST_NAME, *delivered}
    there = set(walk(target)) if target.is_dir() else set()
    clash = there.intersection(walk(copy)) - ours
    if clash or target.is_symlink() or (there and not ours):
        raise NoxyardError(
            f"{target / min(clash, default='')} is in the way, and noxyard did not make it.",
            f"Move it. This run's artifact is in {copy}.",
        )
    if rescued := rescue_edits(target, delivered, Manifest.read(copy).checksums):
        warnings.append(rescued)
    # In this order, an interruption leaves no file of ours that the manifest does not list.
    for name in (there & ours) - {MANIFEST_NAME}:
        (target / name).unlink(missing_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    shutil.copy(copy / MANIFEST_NAME, target)
    shutil.copytree(copy, target, dirs_exist_ok=True)


# Choosing the files to send. They keep their absolute paths, below one remote folder.


@dataclass
class FilesToSend:
    """The files to send, by their absolute paths on this machine."""

    trees: list[Path] = field(default_factory=list)
    """The checkouts, and the project if it is a git repository."""
    in_trees: set[str] = field(default_factory=set)
    """The files in `trees`. A link is sent as a link, unless it leads out of its tree."""
    inputs: list[Path] = field(default_factory=list)
    """The other files and folders that the steps or the noxfile read."""
    in_inputs: set[str] = field(default_factory=set)
    """The files in `inputs`. A link is sent as the file that it leads to."""
    held_back: list[Path] = field(default_factory=list)
    """The untracked files that are not sent, because they look secret."""
    outside: list[Path] = field(default_factory=list)
    """The inputs that are not sent, because only the noxfile names them, outside the project."""
    to_remove: set[str] = field(default_factory=set)
    """The files that an earlier call sent, and that are now deleted or no longer sent."""

    def holds(self, path: Path) -> bool:
        tops = (*self.trees, *self.inputs)
        return any(path.is_relative_to(top) or top.is_relative_to(path) for top in tops)


def files_to_send(
    inputs: Inputs,
    plans: Sequence[Plan],
    named: Collection[Path],
    wheel: Path | None,
    secrets: Secrets,
    noxfile: Path,
    sent_before: Collection[str],
) -> FilesToSend:
    """Choose the files to send. Outside the project, only the settings' paths (`named`) go."""
    root, to_send = inputs.root, FilesToSend()
    trees = {each.path for plan in plans for each in plan.checkouts if each.path}
    # The other machine makes its own clones.
    trees = {tree for tree in trees if not tree.is_relative_to(inputs.cache_dir)}
    to_send.trees = sorted(trees | ({root} if (root / ".git").exists() else set()))
    own = local.own_paths(inputs.workdir, inputs.cache_dir, [root, *trees])
    for tree in to_send.trees:
        for path in (tree / name for name in checkout_files(tree, own)):
            if path.is_symlink() and _leads_out(path, tree):
                to_send.in_inputs.update(_through_links(path, own))
            elif os.path.lexists(path):
                to_send.in_trees.add(str(path))

    refs = [ref for plan in plans for step in plan.steps.values() for ref in step.refs]
    read = {
        ref.root.path
        for ref in refs
        if isinstance(ref.root, UserFolder) and ref.root.path and not ref.root.writable
    }
    near = [root, *trees, *(path if path.is_dir() else path.parent for path in named)]
    ours = (PACKAGE, shipped_folder("scripts"), shipped_folder("docker"), Path(sys.prefix))
    read = {e for e in read if not any(map(e.is_relative_to, (*ours, *map(Path, own))))}
    far = {path for path in read if not any(map(path.is_relative_to, near))}
    keyed = {ref.root.input_path for ref in refs}
    to_send.outside = sorted(e for e in far if e in keyed and e not in named and e.exists())
    read -= far
    # A step reads the whole of a path that it names in a checkout, whatever git ignores there.
    read.update(path for ref in refs if ref.root.path in trees for path in _named_in_tree(ref))
    wanted = {*(read if plans else named), *_project_files(root, ours), *filter(None, [wheel])}
    to_send.inputs = sorted(path for path in wanted - set(to_send.trees) if path.exists())
    for top in to_send.inputs:
        to_send.in_inputs.update(_through_links(top, own))
    # Nothing is sent through a link. git lists such files if the link has replaced their folder.
    links = {e for e in parents_of(to_send.in_trees) if Path(e).is_symlink()}
    below = tuple(f"{e}/" for e in links if not any(t.is_relative_to(e) for t in to_send.trees))
    to_send.in_trees = {name for name in to_send.in_trees if not name.startswith(below)}
    links = set(filter(os.path.islink, to_send.in_trees))
    to_send.in_inputs = {_past_links(name, links) for name in to_send.in_inputs} - to_send.in_trees

    # Without a plan, every file that a setting names is assumed to be read by a step.
    by_name = [path for ref in refs for path in _paths_of(ref)] if plans else named
    needed = {os.path.realpath(path) for path in (*by_name, noxfile, wheel) if path}
    tracked, settings = TrackedFiles([root, *trees]), root / "noxyard.toml"

    def stays_here(file: Path) -> bool:
        if not file.is_file() or (file.is_symlink() and str(file) in to_send.in_trees):
            return False  # A folder, or a link that is sent as a link, has no content.
        if file == settings:  # Its values travel as options, less those with a secret.
            return bool(secrets.mask(text := read_text(file)) != text)
        unasked = file not in tracked and os.path.realpath(file) not in needed
        return unasked and looks_secret(file, secrets)

    now = to_send.in_trees | to_send.in_inputs
    held = {name for name in now.union(sent_before) if stays_here(Path(name))}
    to_send.in_trees -= held
    to_send.in_inputs -= held
    to_send.held_back = sorted(map(Path, (held & now) - {str(settings)}))
    # A copy that is no longer kept up to date must not stay where a step may come upon it.
    tops = tuple(f"{top}/" for top in (*to_send.trees, *to_send.inputs)) if plans else ()
    stale = {e for e in sent_before if e not in now and e.startswith(tops)}
    to_send.to_remove = stale | {e for e in sent_before if e in held or not os.path.lexists(e)}
    return to_send


def parents_of(names: Iterable[str]) -> set[str]:
    """Return every folder above these files."""
    folders = {Path(each) for each in {name.rpartition("/")[0] or "/" for name in names}}
    return {str(each) for folder in folders for each in (folder, *folder.parents)}


def _past_links(name: str, links: Collection[str]) -> str:
    """Return where a file must go, so that `name` reaches it through the `links` that are sent."""
    path = Path(name)
    for link in (*reversed(path.parents), path) if links else ():
        if str(link) in links:
            target = os.path.normpath(link.parent / link.readlink() / path.relative_to(link))
            real = os.path.realpath(name)
            return _past_links(target, links) if os.path.realpath(target) == real else real
    return name


def _paths_of(ref: Ref) -> list[Path]:
    """Return the paths on this machine that a reference names."""
    if not ref.root.path or not ref.parts:
        return [ref.root.path] if ref.root.path else []
    parts = (each.pattern if isinstance(each, Match) else glob.escape(each) for each in ref.parts)
    return list(ref.root.path.glob("/".join(parts)))


def _named_in_tree(ref: Ref) -> Iterator[Path]:
    """Yield the inputs that a reference names in a checkout. In a writable one they are outputs."""
    root = ref.root
    if isinstance(root, SourceTree) and root.path and (ref.scope or not root.writable):
        for path in _paths_of(ref):
            name = path.relative_to(root.path)
            if {"..", ".git"}.isdisjoint(name.parts) and not root.excludes(name.as_posix()):
                yield path


def _leads_out(link: Path, tree: Path) -> bool:
    return link.readlink().is_absolute() or not Path(os.path.realpath(link)).is_relative_to(tree)


def _through_links(top: Path, own: Collection[str], above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield every file and empty folder below `top`, following links."""
    if not top.exists() or (real := top.resolve()) in above:
        return
    for path in (top / name for name in walk(top, {*own, *OWN_NAMES, ".git", "__pycache__"})):
        if path != top and path.is_symlink():
            yield from _through_links(path, own, (*above, real))
        else:
            yield str(path)


def _project_files(root: Path, ours: Sequence[Path]) -> set[Path]:
    """Return the files that the noxfile needs, for a project that git does not know."""
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    imported = (Path(file) for file in files if file and "site-packages" not in file)
    return {
        *(e for e in imported if e.is_relative_to(root) and not any(map(e.is_relative_to, ours))),
        *root.glob("*.py"),
        *(root / name for name in ("pyproject.toml", lockfile.NAME)),
    }


def write_commit_stub(tree: Path, into: Path) -> bool:
    """Make `into/.git` hold the tree's commit, with no contents, history, remotes or logins.

    git then lists the same files remotely, and knows the commit and whether the tree is dirty.
    Return False if the tree has no commit.
    """
    if not (commit := checkout_origin(tree)["commit"]):
        return False
    theirs, ours = Git(tree), Git(into)
    into.mkdir(parents=True)
    ours(
        "init", "--quiet", "--template=", *(["--object-format=sha256"] if len(commit) > 40 else [])
    )
    objects = theirs("rev-list", "--objects", "--no-walk", "--filter=blob:none", commit)
    theirs("pack-objects", "--quiet", str(into / ".git/objects/pack/pack"), stdin=f"{objects}\n")
    for name in ("HEAD", "shallow"):
        (into / ".git" / name).write_text(f"{commit}\n")
    ours("read-tree", commit)
    return True
