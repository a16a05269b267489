"""Finds a step's earlier result: in the local store, or else in the shared cache."""

from __future__ import annotations

import base64
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from noxyard.cache.hashing import MISSING
from noxyard.cache.leases import Lease
from noxyard.cache.store import CacheEntry, pictures_of
from noxyard.config.settings import CacheSettings, Location, absolute
from noxyard.engine.actions import action_of
from noxyard.engine.inputs import InputFiles
from noxyard.engine.options import RunOptions
from noxyard.engine.results import Result, Results
from noxyard.model import ci_variables
from noxyard.plan import Plan, Step
from noxyard.plan.refs import Ref, stand_ins
from noxyard.util.cancel import CancelToken
from noxyard.util.files import MIB
from noxyard.util.urls import file_url_path

if TYPE_CHECKING:
    from noxyard.cache.sharing import SharedCache

"""A generated CI job names here the folder that its system carries from run to run."""


def open_shared_cache(
    plan: Plan, options: RunOptions, warn: Callable[[str], None]
) -> SharedCache | None:
    if not plan.use_shared_cache:
        return None
    inputs = plan.inputs
    cfg = inputs.config.apply(CacheSettings())
    if not (cfg.remote or inputs.replay) and (
        folder := os.environ.get(ci_variables.RESULTS_FOLDER)
    ):
        remote = Location(absolute(folder, inputs.invoked_from))
        cfg = CacheSettings(remote=remote, push=True, remote_max_gib=cfg.remote_max_gib or 2)
    if inputs.replay:
        cfg = dataclasses.replace(cfg, push=False)
    if not cfg.remote:
        if cfg.push:
            warn("cache.push is on, but cache.remote is not set, so nothing is shared.")
        return None
    if inputs.offline and not (cfg.remote.path or file_url_path(cfg.remote)):
        warn("--offline leaves cache.remote unused.")
        return None
    from noxyard.cache.sharing import SharedCache

    return SharedCache(cfg, options.call.secrets, CancelToken(options.cancelled), warn)


@dataclass
class Outputs:
    results: Results
    inputs: InputFiles
    shared: SharedCache | None
    lease: Callable[[Step], Lease] | None = None
    """None in a preview, which writes nothing."""

    def may_share(self, step: Step) -> bool:
        """Whether the step's key covers enough for its result to serve on another machine."""
        if not (self.shared and step.remember and action_of(step).shareable):
            return False
        roots = {ref.root for ref in step.refs}
        unhashed = any(r.kind == "folder" or (r.kind == "checkout" and r.writable) for r in roots)
        return not (unhashed or step.exports) if step.share is None else step.share

    def local(self, step: Step, key: str) -> CacheEntry | None:
        entry = self.results.store(step).look_up(step.slot, key)
        if entry and entry.archive:  # It came from the shared cache, and must still be trusted.
            public_key = self.results.plan.settings(CacheSettings).public_key
            allowed = self.results.plan.use_shared_cache and step.share is not False
            return entry if allowed and public_key in ("", entry.signer) else None
        return entry

    def remote(self, step: Step, key: str) -> CacheEntry | None:
        entry = (
            self.shared.look_up(key, step.name) if self.shared and self.may_share(step) else None
        )
        return entry and dataclasses.replace(entry, attempt=os.urandom(6).hex())

    def damage(self, step: Step, entry: CacheEntry) -> str:
        """What is wrong with an entry's output, or an empty text."""
        if not entry.fetched:
            return ""
        folder = self.results.folder(step, entry.attempt)
        if self.lease:
            self.lease(step).use(folder)
        digest = self.inputs.output(step, folder)
        if digest == MISSING:
            return "its output is gone"
        return "" if digest == entry.digest else "its output was changed"

    def fetch(self, step: Step, entry: CacheEntry) -> CacheEntry | None:
        """The entry with its output here. None, with a warning, when that cannot be had."""
        assert self.lease
        store, lease = self.results.store(step), self.lease(step)
        folder = store.new_attempt(step.slot)
        lease.make(folder, pictures_of(folder))
        folder.parent.mkdir(parents=True, exist_ok=True)
        fetched = dataclasses.replace(entry, attempt=folder.name, fetched=True)
        if self.shared and self.shared.fetch(entry, folder, step.name):
            self.inputs.hasher.assume_digest(folder, entry.digest, follow=step.image is None)
            lease.keep(folder)
            store.put(step.slot, fetched)
            return fetched
        store.forget(step.slot, entry.key)
        return None

    def push(self, step: Step, entry: CacheEntry, *, if_missing: bool = False) -> None:
        """Share a result that was made here. One that was fetched is not ours to sign."""
        if not (self.shared and self.shared.pushing and self.may_share(step)) or entry.archive:
            return
        # The plan is asked each time, so an entry is held back whichever run or release made it.
        sources = self.results.made_from(step)
        results = {each.name: self.results.get(each.name) for each in sources}
        results[step.name] = self.results.of_entry(step, entry)
        if reasons := [why for each in sources for why in self._private(each, results[each.name])]:
            for reason in reasons:
                self.shared.hold_back(reason)
            return
        # Nothing says what a stale output, or a failed step's leavings, were made from.
        if not all(result and result.current for result in results.values()):
            return
        if not (if_missing and self.shared.look_up(entry.key, step.name)):
            folder = self.results.folder(step, entry.attempt)
            small = dataclasses.replace(entry, rechecked=_rechecked(step, folder))
            self.shared.push(small, folder, step.name, lambda: self.damage(step, entry))

    def _private(self, step: Step, result: Result | None) -> Iterator[str]:
        """Why the step's own output or inputs are not for everybody who reads the shared cache."""
        if result and result.entry and result.entry.private:
            yield result.entry.private
        inputs = [ref.root.path for ref in step.refs if ref.root.kind == "input" and ref.root.path]
        for private, reason in self.results.plan.private_inputs.items():
            path = private.absolute()
            if any(each.is_relative_to(path) or path.is_relative_to(each) for each in inputs):
                yield reason


def rechecked_names(step: Step) -> list[str]:
    """The paths in its own output that a step's `recheck` takes. An empty one is all of it."""
    refs = [each for each in stand_ins(step.recheck) if isinstance(each, Ref)]
    return ["/".join(map(str, ref.parts)) for ref in refs if ref.root.kind == "out"]


def _rechecked(step: Step, output: Path) -> dict[str, str]:
    files = {name: output / name for name in rechecked_names(step)}
    return {
        name: base64.b64encode(file.read_bytes()).decode()
        for name, file in files.items()
        if file.is_file() and file.stat().st_size <= 4 * MIB
    }
