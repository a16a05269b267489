"""Chooses the files that `--on` sends. They keep their absolute paths, below one remote folder."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from noxyard.core.files import PACKAGE, read_text, shipped_folder, walk
from noxyard.core.network import lockfile
from noxyard.core.network.git import OWN_NAMES, Git, checkout_files, checkout_origin
from noxyard.core.plan import Inputs, Plan
from noxyard.core.provenance import TrackedFiles, looks_secret
from noxyard.core.references import Match, Ref, SourceTree, UserFolder
from noxyard.core.secrets import Secrets
from noxyard.core.store import local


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


def gather(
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
