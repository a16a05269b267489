"""Runs git unattended: to ask about a checkout, to clone one, and to check out a revision."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from noxyard.core.files import read_own_json, remove_tree, walk, write_json
from noxyard.core.network.access import exposed_to, login_of, refuse_exposure
from noxyard.core.secrets import MASK
from noxyard.errors import NoxyardError

_TOKEN_VARIABLE = "GIT_TOKEN_FROM_NOXYARD"
_HELPER = f'!f() {{ printf "username=x-access-token\\npassword=%s\\n" "${_TOKEN_VARIABLE}"; }}; f'
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    # ssh puts its questions to a program that gives no answer.
    "SSH_ASKPASS": "false",
    "SSH_ASKPASS_REQUIRE": "force",
}
_CONFIG = (
    "http.lowSpeedLimit=1",  # With the next one: give up on a server that has gone silent.
    "http.lowSpeedTime=120",
    "gc.autoDetach=false",  # Nothing may outlive the caller's lock.
    "maintenance.autoDetach=false",
    "core.longpaths=true",
)
_LOGIN = re.compile(r"(?i)(https?://)[^/\s]*@")
# Set inside a git hook, where they point at the user's own repository.
_LOCATIONS = re.compile(
    r"GIT_(DIR|COMMON_DIR|(IMPLICIT_)?WORK_TREE|(INDEX|GRAFT|SHALLOW)_FILE|PREFIX|NAMESPACE"
    r"|QUARANTINE_PATH|(ALTERNATE_)?OBJECT_DIRECTOR\w+)"
)


def hook_variables() -> list[str]:
    """Return the variables that a git hook sets, which would point any git at its repository."""
    return [name for name in os.environ if _LOCATIONS.fullmatch(name)]


class GitError(NoxyardError):
    """git failed. The message quotes its error output."""


class Git:
    """Runs git in `folder`. Only the host of `url` gets `token`, and only when it asks."""

    def __init__(self, folder: Path, url: str = "", token: str | None = None) -> None:
        self.folder, self.url, self.token = folder, url, token
        if self.url.lower().startswith("http://"):
            credential = "the token" if (self.token or "").strip() else login_of(self.url)
            refuse_exposure(self.url, credential, self._proxies)

    @functools.cached_property
    def _proxies(self) -> dict[str, str] | None:
        """The proxy in git's configuration, which takes precedence over the user's variables."""
        try:
            return {"http": Git(Path(os.sep))("config", "--get-urlmatch", "http.proxy", self.url)}
        except GitError:
            return None

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        """Run one git command and return its output."""
        env = {name: value for name, value in os.environ.items() if not _LOCATIONS.fullmatch(name)}
        env |= _NO_PROMPTS | {"LC_ALL": "C"}
        # A damaged clone must not send git up to the checkout that contains it.
        env["GIT_CEILING_DIRECTORIES"] = str(self.folder.resolve().parent)
        config = list(_CONFIG)
        token = (self.token or "").strip()
        if token and (origin := re.match(r"(https?://)(?:[^/]*@)?([^/]+)", self.url, re.I)):
            env[_TOKEN_VARIABLE] = token
            # The empty value drops the user's own helpers, which would store the token.
            helper = f"credential.{origin[1]}{origin[2]}.helper"
            config += [f"{helper}=", f"{helper}={_HELPER}"]
        plain = self.url.lower().startswith("http://")
        exposed = plain and bool(exposed_to(self.url, self._proxies))
        if exposed:
            config.append("credential.helper=")  # Nor may the user's stored logins be sent.
        try:
            done = subprocess.run(
                ["git", *(word for each in config for word in ("-c", each)), *arguments],
                cwd=self.folder,
                env=env,
                input=stdin.encode(),
                capture_output=True,
                check=False,
            )
        except OSError as error:
            raise NoxyardError(
                f"Cannot run git in {self.folder}: {error.strerror}.",
                "Install git and put it on the PATH.",
            ) from None
        if done.returncode:
            said = (done.stderr or done.stdout).decode(errors="replace")
            said = said.replace(token, MASK) if token else said
            lines = [line.strip() for line in said.splitlines() if not line.startswith("hint:")]
            said = " ".join(filter(None, lines[-6:])).rstrip(".")
            where = f" for {self.url}" if self.url else ""
            # A token may stand in a URL as the user name.
            message = _LOGIN.sub(r"\1", f"git {arguments[0]} failed{where}: {said}.")
            raise GitError(message, _remedy(said, exposed))
        return os.fsdecode(done.stdout).rstrip("\n")


def _remedy(said: str, exposed: bool) -> str:
    if "smudge filter lfs failed" in said:
        return "Run git lfs fetch --all in your clone."
    if re.search(r"find remote ref|not our ref|unadvertised object", said):
        return "Name a branch, a tag or a full commit id that the repository has."
    if re.search(r"Authentication|could not read (Username|Password)|error: 40[13]|denied", said):
        if exposed:
            return "Use an https:// or ssh address: no login is sent over plain HTTP."
        return "Give a token or key that has access to the repository."
    return "Check the repository's address and the network, then try again."


def checked_url(url: str) -> str:
    """Return `url` in a form that works from any folder. Raise if it would leak a password."""
    try:
        password = urlsplit(url).password
    except ValueError:
        raise NoxyardError("A git URL is malformed.", "Check its host and port.") from None
    if password:
        raise NoxyardError(
            "A git URL holds a password, which would reach logs and git's configuration.",
            "Take it out of the URL, and give it as a token or through a credential helper.",
        )
    if not url or url.startswith("-") or not url.isprintable():
        raise NoxyardError(f"{url!r} is not a git URL.", "Give a URL or a repository's folder.")
    return str(Path(url).resolve()) if os.path.isdir(url) else url  # noqa: PTH112 (never raises)


def checked_ref(ref: str) -> str:
    """Return `ref`. Raise if git would read it as an option, a pattern or a refspec."""
    if not re.fullmatch(r"(?![-+])[^\x00-\x20~^:?*\[\\]+", ref):
        raise NoxyardError(
            f"{ref!r} is not a git ref.", "Name a branch, a tag or a full commit id."
        )
    return ref


def fetch_checkout(
    url: str, ref: str, into: Path, *, submodules: bool = False, token: str | None = None
) -> None:
    """Make `into` a shallow clone of a branch, tag or full commit id (`""`: the default branch).

    The folder is noxyard's own, and the caller holds its lock. Changes made in it are discarded,
    except for ignored files. Nobody is contacted for a commit id that is already checked out.
    """
    url, ref = checked_url(url), checked_ref(ref or "HEAD")
    git = Git(into, url, token)
    # The note exists only while the working tree is complete.
    note = into / ".git" / "noxyard-checkout.json"
    had = read_own_json(note)
    if not had or had.get("commit") != _find(git, "HEAD"):
        had = {}
        remove_tree(into)
        into.mkdir(parents=True)
        git("init", "--quiet")
    elif had["commit"] == ref.lower() and (had.get("submodules") or not submodules):
        _discard_changes(git)
        return

    _remove_stale_locks(into / ".git")
    git("config", "remote.origin.url", url)
    git("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "origin", ref)
    commit = git("rev-parse", "FETCH_HEAD^{commit}")

    note.unlink(missing_ok=True)
    git("checkout", "--quiet", "--force", "--detach", commit)
    if submodules:
        git("submodule", "--quiet", "sync", "--recursive")
        git("submodule", "--quiet", "update", "--init", "--recursive", "--force", "--depth=1")
    elif had.get("submodules"):
        git("submodule", "--quiet", "deinit", "--all", "--force")
    git("clean", "--quiet", "-ffd")
    write_json(note, {"format": 1, "commit": commit, "submodules": submodules})


def _discard_changes(git: Git) -> None:
    _remove_stale_locks(git.folder / ".git")
    git("reset", "--quiet", "--hard")
    git("clean", "--quiet", "-ffd")


def _remove_stale_locks(git_dir: Path) -> None:
    """Remove the lock files of a killed git. The caller holds the folder's lock, so none runs."""
    for lock in git_dir.rglob("*.lock"):
        lock.unlink(missing_ok=True)


# What git knows of a checkout. Nothing here writes to it.

OWN_NAMES = (".nox", ".noxyard", "noxyard.lock")
NEVER_INPUTS = (*OWN_NAMES, ".git", "__pycache__")


def _git(folder: Path, *args: str) -> str | None:
    """Return git's output, or None if the folder is not the top of a readable repository."""
    if not (folder / ".git").exists():
        return None
    try:
        return Git(folder)("--no-optional-locks", *args)
    except NoxyardError:
        return None


def _foreign(root: Path, own: Collection[str]) -> list[str]:
    """Return the pathspecs that leave out noxyard's own folders."""
    inside = [Path(each).relative_to(root).as_posix() for each in own if root in Path(each).parents]
    return [f":(exclude,literal){each}" for each in (*OWN_NAMES, *inside)]


def checkout_files(root: Path, own: Collection[str]) -> list[str]:
    """Return the files that git does not ignore, in submodules too, except the `own` folders."""
    flags = ("-z", "--stage", "--others", "--exclude-standard", "--exclude=__pycache__")
    listed = _git(root, "ls-files", *flags, "--", *_foreign(root, own))
    if listed is None:
        # With no index, an ignore rule may hide a file that the project does track.
        return sorted(walk(root, {*own, *NEVER_INPUTS}))
    # Each entry is an untracked name, or a mode, an id and a stage before a tracked one.
    names = dict.fromkeys(re.findall("(?:[0-7]{6} [^\t\0]*\t)?([^\0]*)\0", listed))
    submodules = re.findall("\x00160000 [^\t]*\t([^\0]*)", f"\0{listed}")
    for inner in (*submodules, *(name for name in names if name[-1] == "/")):
        names.pop(inner, None)
        names.update(
            {
                f"{inner.rstrip('/')}/{each}": None
                for each in checkout_files(root / inner, own)
                if each
            }
        )
    if "__pycache__/" in listed:  # Committed by mistake, and written again by every run.
        return sorted(name for name in names if "/__pycache__/" not in f"/{name}")
    return sorted(names)


def checkout_origin(root: Path, own: Collection[str] = ()) -> dict[str, Any]:
    """Return a checkout's commit, and whether a file that git does not ignore differs from it."""
    flags = ("--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal")
    # One thread is enough: the first step's slower scan of the same files runs meanwhile.
    status = ("-c", "core.preloadIndex=false", "status", *flags, "--", *_foreign(root, own))
    lines = (_git(root, *status) or "").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), "(")
    if commit.startswith("("):
        return {"commit": None, "dirty": None, "path": str(root)}
    # Python leaves bytecode beside the noxfile, which no ignore rule need cover.
    dirty = any(not re.match(r"#|[?1] (.*[ /])?__pycache__/", line) for line in lines)
    return {"commit": commit, "dirty": dirty, "path": str(root)}


def state_files(root: Path, names: Iterable[str] = ()) -> list[str] | None:
    """Return the paths, beyond the files `names`, that decide a checkout's commit and status.

    They are the files' folders, git's settings, and the HEAD and index of the repository and of
    each submodule. None means that they cannot be listed.
    """
    folders = {root}
    for inner in {name.rpartition("/")[0] for name in names}:
        folders |= {root / inner, *(root / each for each in Path(inner).parents)}
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (never raises)
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git")
    paths = [*folders, home / ".gitconfig", settings / "config", Path("/etc/gitconfig")]
    try:
        for folder in folders:
            paths += _repository_files(folder / ".git") if (folder / ".git").exists() else ()
    except (OSError, ValueError):
        return None
    return sorted(map(str, paths))


def _repository_files(dot_git: Path) -> list[Path]:
    own = common = dot_git
    if dot_git.is_file():  # In a worktree or a submodule, it names the real folder.
        own = common = dot_git.parent / dot_git.read_text("utf-8").removeprefix("gitdir:").strip()
    if (own / "commondir").exists():
        common = own / (own / "commondir").read_text("utf-8").strip()
    names = ["HEAD", "index", "config", "config.worktree", "packed-refs", "reftable/tables.list"]
    ref = own / "HEAD"
    while ref.is_file() and (text := ref.read_text("utf-8")).startswith("ref:"):
        if (name := text.removeprefix("ref:").strip()) in names:
            break
        names.append(name)
        ref = common / name
    return [dot_git, *(folder / name for folder in {own, common} for name in names)]


def commit_date(root: Path) -> str | None:
    """Return the date of the checkout's commit in UTC, or None if it has no commit."""
    seconds = _git(root, "log", "-1", "--no-show-signature", "--format=%ct", "HEAD", "--")
    return time.strftime("%Y-%m-%d", time.gmtime(int(seconds))) if seconds else None


def checkout_history(root: Path) -> list[str | None]:
    """Return what git's view of the history depends on: the refs, the branch and the depth."""
    questions = (
        ["show-ref", "--head"],
        ["rev-parse", "--is-shallow-repository", "--symbolic-full-name", "HEAD"],
    )
    return [_git(root, *each) for each in questions]


# Checks a revision of the user's repository out in a folder of ours.
#
# `git worktree` would write to the user's repository. This makes a repository of its own instead,
# which only reads the user's objects. git-lfs finds the user's large files the same way.


def commit_of(checkout: Path, revision: str) -> str:
    """Return the full id of the commit that `revision`, such as `HEAD~3` or a tag, names."""
    if not (checkout / ".git").exists():
        raise NoxyardError(
            f"git:{revision} needs a history, but {checkout} is not a git repository.",
            "Give --source a clone.",
        )
    git = Git(checkout)
    shallow = git("rev-parse", "--is-shallow-repository") == "true"
    if commit := _find(git, revision):
        return commit
    raise NoxyardError(
        f"{checkout} has no revision {revision!r}.",
        "The clone is shallow: run git fetch --unshallow --tags there."
        if shallow
        else "Name a branch, a tag or a commit; git fetch may bring it.",
    )


def _find(git: Git, revision: str) -> str:
    if not revision or revision.startswith(("-", "^")) or not revision.isprintable():
        return ""
    with contextlib.suppress(GitError):
        return git("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")
    return ""


def check_out(checkout: Path, commit: str, into: Path, *, submodules: bool = False) -> list[str]:
    """Check `commit` out in `into`, and return the paths of the submodules that it leaves empty.

    A submodule stays empty if it is empty in the user's checkout too, unless `submodules` asks
    for all of them. Files that did not change keep their times, so a build tree stays current.
    The caller holds the lock of `into`.
    """
    theirs, ours = Git(checkout), Git(into)
    _borrow_objects(theirs, ours)
    _copy_remotes_and_tags(theirs, ours)
    before = _submodules(ours, "HEAD") if _find(ours, "HEAD") else {}
    wanted = _submodules(ours, commit)
    for path in before.keys() - wanted.keys():
        remove_tree(into / path)
    ours("checkout", "--quiet", "--force", "--detach", "--no-recurse-submodules", commit)
    ours("clean", "--quiet", "-ffd")

    paths = _settings(ours, r"^submodule\..*\.path$", "--file", ".gitmodules")
    names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, path in paths}
    # A submodule that only this revision has is fetched, since the user never declined it.
    current = _submodules(theirs, "HEAD") if not submodules and _find(theirs, "HEAD") else {}
    empty = []
    for path in sorted(wanted.keys() & names.keys()):
        own = checkout / path
        stored = checkout / theirs("rev-parse", "--git-path", f"modules/{names[path]}")
        clones = (each for each in (own, stored) if each.is_dir())
        if path in current and not any(own.glob("*")):
            remove_tree(into / path)  # It may hold another revision's files.
            (into / path).mkdir()
            empty.append(path)
        elif clone := next((each for each in clones if _find(Git(each), wanted[path])), None):
            # git's stored copy has no working tree to show which submodules the user wants.
            whole = submodules or clone == stored
            inner = check_out(clone, wanted[path], into / path, submodules=whole)
            empty += (f"{path}/{each}" for each in inner)
        else:
            url = _submodule_url(theirs, ours, names[path])
            fetch_checkout(url, wanted[path], into / path, submodules=True)
    return empty


def _borrow_objects(theirs: Git, ours: Git) -> None:
    folder = ours.folder / ".git"
    folder.mkdir(parents=True, exist_ok=True)
    for lock in folder.glob("*.lock"):  # Left by a process that was killed.
        lock.unlink()
    (folder / "config").unlink(missing_ok=True)  # It may have a remote that the user has removed.
    ours("-c", "init.defaultRefFormat=files", "init", "--quiet", "--template=")
    objects, shallow = (
        (theirs.folder / theirs("rev-parse", "--git-path", name)).resolve()
        for name in ("objects", "shallow")
    )
    (folder / "objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
    (folder / "shallow").unlink(missing_ok=True)
    if shallow.exists():
        (folder / "shallow").write_bytes(shallow.read_bytes())


def _copy_remotes_and_tags(theirs: Git, ours: Git) -> None:
    """Copy the tags for `git describe`, and the remotes for what a partial or LFS clone lacks."""
    shape = "--format=%(objectname) %(refname)"
    refs = theirs("for-each-ref", shape, "refs/tags", "refs/remotes")
    (ours.folder / ".git/packed-refs").write_bytes(os.fsencode(refs and f"{refs}\n"))
    if remote := _default_remote(theirs):
        ours("config", "remote.lfsdefault", remote)
    for key, value in _settings(theirs, r"^(remote|lfs|filter\.lfs)\.", "--local"):
        if key != "lfs.storage":  # Downloads must not land in the user's repository.
            copy = _copied_url(theirs, value) if key.endswith("url") else value
            ours("config", "--add", key, copy)


def _copied_url(theirs: Git, url: str) -> str:
    """Return a URL that works from another folder. Its login stays out of the cache."""
    if os.path.isdir(theirs.folder / url):  # noqa: PTH112 (never raises)
        return str((theirs.folder / url).resolve())
    return _LOGIN.sub(r"\1", url)


def _default_remote(git: Git) -> str:
    """Return the remote of the current branch, or else `origin`, or else the first; "" for none."""
    remotes = git("remote").splitlines()
    tracked = _setting(git, f"branch.{git('branch', '--show-current')}.remote")
    return next((each for each in (tracked, "origin", *remotes) if each in remotes), "")


def _submodules(git: Git, commit: str) -> dict[str, str]:
    """Return the commit of each submodule, by its path."""
    entries = (each.split(None, 3) for each in git("ls-tree", "-rdz", commit).split("\0") if each)
    return {path: name for _, kind, name, path in entries if kind == "commit"}


def _settings(git: Git, pattern: str, *source: str) -> list[tuple[str, str]]:
    with contextlib.suppress(GitError):  # git fails if nothing matches.
        found = git("config", *source, "--null", "--get-regexp", pattern)
        return [each.partition("\n")[::2] for each in found.split("\0") if each]
    return []


def _setting(git: Git, key: str, *source: str) -> str:
    return git("config", *source, "--default=", "--get", key)


def _submodule_url(theirs: Git, ours: Git, name: str) -> str:
    """Return a submodule's URL from the user's git configuration, or else from .gitmodules."""
    key = f"submodule.{name}.url"
    url = _setting(theirs, key) or _setting(ours, key, "--file", ".gitmodules")
    if not url.startswith(("./", "../")):
        return url
    origin = _setting(theirs, f"remote.{_default_remote(theirs)}.url") or theirs.folder.as_posix()
    parts: list[str] = []
    for part in f"{origin.rstrip('/')}/{url}".split("/"):
        if part == "..":
            parts = parts[:-1]
        elif part != ".":
            parts.append(part)
    return "/".join(parts)
