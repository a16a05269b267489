"""The step that collects files and delivers them to `artifacts/NAME`, with a manifest."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from noxyard.core.actions.base import StepAction
from noxyard.core.actions.execution import ActiveRun, Execution
from noxyard.core.actions.paths import InputFiles, StepPaths
from noxyard.core.cancel import CancelToken
from noxyard.core.files import Lock, move, read_own_json, remove_tree, walk, write_json
from noxyard.core.records import MANIFEST_NAME, Manifest, ManifestFile, rescue_edits
from noxyard.core.steps import MakeArtifact
from noxyard.errors import NoxyardError


class ArtifactAction(StepAction[MakeArtifact]):
    shareable = False  # It only copies outputs that are shared already.

    def artifacts(self) -> list[str]:
        return [self.wanted.name]

    def describe(self) -> str:
        return f"fills artifacts/{self.wanted.name}"

    def execute(self, execution: Execution) -> None:
        """Copy the files. An `always` step may find none, and still replaces the old artifact."""
        name = self.wanted.name
        for place, source in self._sources(execution.paths):
            execution.cancel.check()
            if (target := execution.out / place).exists():
                raise NoxyardError(f"The artifact {name} would get {place} twice.", "Rename one.")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
        failure = any(not each.current for each in list(execution.active.results.values()))
        if not any(execution.out.iterdir()) and not (self.step.always and failure):
            raise NoxyardError(f"There is nothing to put in the artifact {name}.")

    def deliver(self, active: ActiveRun) -> None:
        """Make `artifacts/NAME` a copy of the step's output, with a manifest of this run."""
        source, store = active.results[self.step.name].folder, active.work_lease.store
        target = store.base / "artifacts" / self.wanted.name
        if left_out := self._checks_left_out(active):
            stays = " The earlier one stays." if target.exists() else ""
            active.warn(
                f"The artifact {self.wanted.name} is held back: --only left out "
                f"{', '.join(left_out)}.{stays} Run the session without --only to deliver it."
            )
            return
        made = self._manifest(active, _files(source, walk(source), active.inputs))
        names = [each.path for each in made.files]
        with Lock(store.slot(self.step.slot) / "publishing").held(
            CancelToken(active.options.cancelled)
        ):
            if (
                not target.is_dir()
                or _files(target, names, active.inputs) != made.files
                or set(self._delivered(active, target)) - set(names)
            ):
                self._replace(active, source, target, made)
            elif msgspec.structs.replace(made, run="") != _manifest_without_run(target):
                made.write(target)
        active.record.artifacts[self.wanted.name] = str(source)

    def _checks_left_out(self, active: ActiveRun) -> list[str]:
        """Return the steps that must pass before the artifact is delivered, but `--only` left out.

        A step that only supplies files does not count, since the gates judge its last output.
        """
        if self.step.always:
            return []
        before = active.selection.ancestors([self.step])
        sources = {each.name for each in active.results.made_from(self.step)}
        awaited = {name for each in (self.step, *before) for name in each.after}
        return [
            each.name
            for each in before
            if active.selection.leaves_out(each)
            and (each.kind == "gate" or each.name in awaited - sources)
            and not (each.name in active.results and active.results[each.name].current)
        ]

    def _sources(self, paths: StepPaths) -> Iterator[tuple[Path, Path]]:
        for place, ref in self.wanted.files:
            try:
                if not (source := paths.path(ref)).exists():
                    name = self.wanted.name
                    raise NoxyardError(f"The artifact {name} needs {source}, which is not there.")
            except NoxyardError:
                if self.step.always:
                    continue
                raise
            if source.is_file():
                yield Path(place or source.name), source
            else:
                yield from _files_in(source, Path(place), ())

    def _manifest(self, active: ActiveRun, files: tuple[ManifestFile, ...]) -> Manifest:
        results, record, origin = active.results, active.record, active.origin.now()
        before = [each.name for each in active.selection.ancestors([self.step])]
        current = {name: results[name].current for name in before if name in results}
        commit = origin.get("commit")
        # An output that --only kept, or whose inputs changed meanwhile, may not match the commit.
        dirty = origin.get("dirty") if all(current.values()) or not commit else True
        passed = tuple(filter(current.get, current))
        about = dict(self.wanted.about)
        return Manifest(
            self.wanted.name, record.id, record.session, files, commit, dirty, passed, about
        )

    def _receipt(self, active: ActiveRun) -> Path:
        """Return the file that lists the last delivery, in case the manifest is lost."""
        return active.work_lease.store.slot(self.step.slot) / "published"

    def _delivered(self, active: ActiveRun, target: Path) -> dict[str, str]:
        """Return the checksums of the files that an earlier run put there."""
        earlier = _manifest_without_run(target)
        return earlier.checksums if earlier else read_own_json(self._receipt(active))

    def _replace(self, active: ActiveRun, source: Path, target: Path, made: Manifest) -> None:
        """Swap in the new files, and keep those that the user added or edited."""
        receipt, names = self._receipt(active), made.checksums
        if target.is_symlink() or (
            target.exists() and not receipt.exists() and not (target / MANIFEST_NAME).exists()
        ):
            raise NoxyardError(
                f"{target} is there, and noxyard did not make it.",
                "Move it, or choose another --workdir.",
            )
        new, old = (active.work_lease.store.new_attempt(self.step.slot) for _ in range(2))
        active.work_lease.make(new, old)
        shutil.copytree(source, new)
        made.write(new)
        # The copy may take minutes, so only now is it known what the user has saved there.
        delivered = self._delivered(active, target)
        ours = {*delivered, *(() if _manifest_without_run(target) else names)}
        theirs = sorted(set(walk(target)) - ours - {"", MANIFEST_NAME})
        theirs = [
            name for name in theirs if (target / name).is_symlink() or (target / name).is_file()
        ]
        if clash := next((name for name in theirs if name in names), None):
            raise NoxyardError(
                f"{target / clash} is in the way, and noxyard did not make it.", "Move it."
            )
        for name in theirs:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target / name, new / name, follow_symlinks=False)
        if theirs:
            active.warn(f"{target} keeps files that noxyard did not make: {', '.join(theirs[:5])}.")
        if rescued := rescue_edits(target, delivered, made.checksums):
            active.warn(rescued)
        write_json(receipt, made.checksums)
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            move(target, old)
        move(new, target)
        remove_tree(old)


def _files_in(folder: Path, place: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, Path]]:
    """Yield each file's place and source. Links are followed, as CI uploads would lose them."""
    for entry in sorted(folder.iterdir()):
        if entry.is_file():
            yield place / entry.name, entry
        elif entry.is_dir() and entry.resolve() not in (*above, folder.resolve()):
            yield from _files_in(entry, place / entry.name, (*above, folder.resolve()))
        else:
            raise NoxyardError(f"{entry} is neither a file nor a link to one.", "Leave it out.")


def _files(folder: Path, names: Iterable[str], inputs: InputFiles) -> tuple[ManifestFile, ...]:
    sums = inputs.hasher.listing(folder, lambda: sorted(set(names) - {MANIFEST_NAME}))
    found = {name: (folder / name).lstat() for name in sums}
    return tuple(
        ManifestFile(name, sums[name], each.st_size, f"{each.st_mode & 0o777:o}")
        for name, each in found.items()
    )


def _manifest_without_run(folder: Path) -> Manifest | None:
    try:
        return msgspec.structs.replace(Manifest.read(folder), run="")
    except NoxyardError:
        return None
