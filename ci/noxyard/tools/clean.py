"""The `clean` session: shows what noxyard keeps, and removes it on request."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from noxyard.core.files import GIB, lock_beside, size_text, walk
from noxyard.core.records import EDITED_FOLDER, MANIFEST_NAME, Manifest, rescue_edits
from noxyard.core.run import Invocation, tool
from noxyard.core.runners import images
from noxyard.core.settings import Settings
from noxyard.core.store import local
from noxyard.core.store.hashing import is_cache_file
from noxyard.core.store.local import Store
from noxyard.errors import NoxyardError, did_you_mean

Kind = Literal["runs", "outputs", "artifacts", "state", "caches", "images"]
Choice = Literal["all", Kind]

_ABOUT: dict[Kind, str] = {
    "runs": "records, logs and reports",
    "outputs": "what steps made",
    "artifacts": "the newest artifacts",
    "state": "build trees",
    "caches": "environments, downloads, clones and compiler caches",
    "images": "Docker images that noxyard built, for any project",
}

_LARGEST = 8


class Clean(Settings, table="clean", shorthand="name"):
    """With none of these set, `clean` only shows sizes. What a live run uses always stays."""

    name: str = ""
    """One thing to remove, by the name that `clean` shows, or by its whole path."""
    remove: tuple[Choice, ...] = ()
    """The kinds to remove. With an age or a size and no kind, all kinds count."""
    older_than_days: float | None = None
    """Remove only what was last used longer ago. An image counts from when it was built."""
    max_gib: float | None = None
    """Remove what was used longest ago, until the rest is no larger than this."""


@dataclass(frozen=True)
class Item:
    kind: Kind
    name: str
    """Its path in the work folder or the cache, or an image's tag."""
    place: str
    """Its absolute path, or an image's tag."""
    size: int
    used: float
    remove: Callable[[], bool]
    """Removes it, or returns False when it is in use."""


@tool(Clean)
def clean(call: Invocation) -> None:
    """Show what noxyard keeps, and remove it on request."""
    cfg, dry_run = call.settings(Clean), call.request.dry_run
    work, cache = Store(call.inputs.workdir), Store(call.inputs.cache_dir)
    if not dry_run:
        for store in (work, cache):
            local.reap(store, call.facts)
    items = [*_in_workdir(work), *_in_cache(cache), *_images(call, cache)]
    if not cfg.name:
        _show_kinds(items, work, cache, call)
    if cfg == Clean():
        _show_largest(items)
        return
    if "images" in cfg.remove and not call.facts.docker:
        raise NoxyardError(f"Images cannot be removed: {call.facts.docker_problem}.", "Start it.")

    freed = 0
    for item in _chosen(items, cfg):
        if dry_run or item.remove():
            freed += item.size
            print(
                f"{'Would remove' if dry_run else 'Removed'} {item.place} ({size_text(item.size)})"
            )
        else:
            print(f"Kept {item.place}: it is in use")
            if cfg.name:
                raise NoxyardError(f"{item.name} was not removed.", "Try when no run is live.")
    if not dry_run:
        for store in (work, cache):
            local.forget_missing(store)
    print(f"{'That would free' if dry_run else 'Freed'} {size_text(freed)}.")


def _show_kinds(items: list[Item], work: Store, cache: Store, call: Invocation) -> None:
    print(f"Work folder: {work.base}\nCache: {cache.base}\n")
    for kind, about in _ABOUT.items():
        sizes = [each.size for each in items if each.kind == kind]
        unseen = kind == "images" and not call.facts.docker
        unknown = f" (unknown: {call.facts.docker_problem})" if unseen else ""
        print(f"  {kind:<10}{len(sizes):>5}{size_text(sum(sizes)):>12}  {about}{unknown}")
    if (edited := work.base / EDITED_FOLDER).is_dir():
        print(f"\nYour edits to artifacts are in {edited}, which clean never removes.")
    print()


def _show_largest(items: list[Item]) -> None:
    largest = sorted(items, key=lambda each: -each.size)[:_LARGEST]
    if largest:
        print("The largest:")
        width = max(len(each.name) for each in largest)
        for each in largest:
            day = time.strftime("%Y-%m-%d", time.localtime(each.used))
            print(f"  {size_text(each.size):>10}  {each.name:<{width}}  {day}")
        print()
    print("Nothing was removed. To remove, add after `--`, for example:")
    if largest:
        print(f"  {shlex.quote(largest[0].name)}")
    print("  --set clean.remove=runs,outputs   --set clean.remove=all")
    print("  --set clean.older_than_days=30    --set clean.max_gib=20")


def _named(items: list[Item], name: str) -> Item:
    """Return the item with exactly that name: a guess could remove a build tree."""
    fitting = [each for each in items if name.rstrip("/") in (each.name, each.place)]
    if len(fitting) == 1:
        return fitting[0]
    below = fitting or [each for each in items if each.name.startswith(f"{name.rstrip('/')}/")]
    if name in get_args(Choice):
        remedy = f"For all of a kind, use --set clean.remove={name}."
    elif below:
        remedy = f"Name one of: {', '.join(each.place for each in below[:_LARGEST])}."
    else:
        remedy = (
            did_you_mean(name, [each.name for each in items]) or "With no name, clean lists some."
        )
    raise NoxyardError(f"{name} names no single thing that noxyard keeps.", remedy)


def _chosen(items: list[Item], cfg: Clean) -> Iterator[Item]:
    items = [_named(items, cfg.name)] if cfg.name else items
    kinds = get_args(Kind) if "all" in cfg.remove or not cfg.remove else cfg.remove
    candidates = sorted((each for each in items if each.kind in kinds), key=lambda each: each.used)
    total = sum(each.size for each in candidates)
    for item in candidates:
        too_old = (
            cfg.older_than_days is not None
            and item.used < time.time() - cfg.older_than_days * 86400
        )
        too_much = cfg.max_gib is not None and total > cfg.max_gib * GIB
        if too_old or too_much or (cfg.older_than_days is None and cfg.max_gib is None):
            total -= item.size
            yield item


def _folder(kind: Kind, store: Store, folder: Path, in_use: Callable[[], bool] = bool) -> Item:
    def remove() -> bool:
        lock = lock_beside(folder) if folder.parent.name in ("state", "sources") else None
        if in_use() or (lock and not lock.take()):
            return False
        try:
            return bool(local.remove_unclaimed(store, [folder]))
        finally:
            if lock:
                lock.release()

    return Item(kind, _name(store, folder), str(folder), *local.measure(folder), remove)


def _in_workdir(work: Store) -> Iterator[Item]:
    yield from (_folder("runs", work, each) for each in local.run_folders(work))
    yield from (_folder("outputs", work, each) for each in local.output_folders(work))
    for file in work.base.glob(f"artifacts/*/{MANIFEST_NAME}"):
        try:
            if not file.parent.is_symlink():
                yield _artifact(work, file.parent)
        except NoxyardError as error:
            print(f"Warning: {error.message} Its folder is left alone.")
    yield from (_folder("state", work, each) for each in local.locked_folders(work, "state"))


def _artifact(work: Store, folder: Path) -> Item:
    made = Manifest.read(folder).checksums
    item = _files("artifacts", work, folder, {MANIFEST_NAME, *made}.__contains__)

    def remove() -> bool:
        if local.any_live(work):
            return False
        if rescued := rescue_edits(folder, made):
            print(f"Warning: {rescued}")
        return item.remove()

    return dataclasses.replace(item, remove=remove)


def _in_cache(cache: Store) -> Iterator[Item]:
    # Tools use their caches without telling noxyard, so those stay while any run is going.
    live = partial(local.any_live, cache)
    yield from (_folder("caches", cache, each) for each in local.output_folders(cache))
    if (cache.base / "live" / "guard").exists() and (cache.base / "hashes").is_dir():
        yield _files(
            "caches", cache, cache.base / "hashes", partial(is_cache_file, cache.base / "hashes")
        )
    for folder in (*local.tool_folders(cache), *local.locked_folders(cache, "sources")):
        if folder.name == "pythons":  # Containers' environments need these, so they go last.
            item = _folder("caches", cache, folder, partial(_has_environments, cache))
            yield dataclasses.replace(item, used=time.time())
        else:
            yield _folder("caches", cache, folder, live)


def _files(kind: Kind, store: Store, folder: Path, is_own: Callable[[str], bool]) -> Item:
    """Return an item for noxyard's own files in a folder where the user may have saved others."""
    files = [folder / name for name in walk(folder) if is_own(name)]

    def remove() -> bool:
        if local.any_live(store):
            return False
        for file in files:
            file.unlink(missing_ok=True)
            for parent in file.relative_to(folder).parents:
                with contextlib.suppress(OSError):  # It is not empty.
                    (folder / parent).rmdir()
        return True

    found = [file.lstat() for file in files]
    newest = max((each.st_mtime for each in found), default=0)
    size = sum(each.st_size for each in found)
    return Item(kind, _name(store, folder), str(folder), size, newest, remove)


def _name(store: Store, folder: Path) -> str:
    return folder.relative_to(store.base).as_posix()


def _has_environments(cache: Store) -> bool:
    return local.any_live(cache) or any(cache.base.glob("steps/*/*/pyvenv.cfg"))


def _images(call: Invocation, cache: Store) -> Iterator[Item]:
    with contextlib.suppress(NoxyardError):
        for image in images.own_images(call.facts):

            def remove(image: dict[str, object] = image) -> bool:
                return not local.any_live(cache) and images.remove(call.facts, image)

            tag = images.own_tags(image)[0]
            yield Item("images", tag, tag, image["Size"], image["Created"], remove)
