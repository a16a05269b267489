"""Running git unattended, and keeping shallow clones up to date."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from noxyard.errors import NoxyardError
from noxyard.transfer.credentials import exposed_to, login_of, refuse_exposure
from noxyard.util.files import read_own_json, remove_tree, write_json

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
# Set inside a git hook, where they point at the user's own repository.
_LOCATIONS = re.compile(
    r"GIT_(DIR|COMMON_DIR|(IMPLICIT_)?WORK_TREE|(INDEX|GRAFT|SHALLOW)_FILE|PREFIX|NAMESPACE"
    r"|QUARANTINE_PATH|(ALTERNATE_)?OBJECT_DIRECTOR\w+)"
)


def hook_variables() -> list[str]:
    """The variables that would send any git to the repository whose hook called nox."""
    return [name for name in os.environ if _LOCATIONS.fullmatch(name)]


class GitError(NoxyardError):
    """git ended with a status other than 0. The message quotes its complaint."""


@dataclass(frozen=True)
class Git:
    """git in `folder`. `token` is offered to the host of `url` alone, and only when it asks."""

    folder: Path
    url: str = ""
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.url.lower().startswith("http://"):
            credential = "the token" if (self.token or "").strip() else login_of(self.url)
            refuse_exposure(self.url, credential, self._proxies)

    @functools.cached_property
    def _proxies(self) -> dict[str, str] | None:
        """git's own setting, which outranks the user's variables."""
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
            config.append("credential.helper=")  # The user's stored logins stay here too.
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
            said = said.replace(token, "***") if token else said
            lines = [line.strip() for line in said.splitlines() if not line.startswith("hint:")]
            said = " ".join(filter(None, lines[-6:])).rstrip(".")
            where = f" for {self.url}" if self.url else ""
            raise GitError(f"git {arguments[0]} failed{where}: {said}.", _remedy(said, exposed))
        return os.fsdecode(done.stdout).rstrip("\n")


def _remedy(said: str, exposed: bool) -> str:
    if re.search(r"find remote ref|not our ref|unadvertised object", said):
        return "Name a branch, a tag or a full commit id that the repository has."
    if re.search(r"Authentication|could not read (Username|Password)|error: 40[13]|denied", said):
        if exposed:
            return "Use an https:// or ssh address: no login is sent over plain HTTP."
        return "Give a token or key that has access to the repository."
    return "Check the repository's address and the network, then try again."


def checked_url(url: str) -> str:
    """`url` as git needs it from any folder. Refuses one that would leak a password."""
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
    """`ref`, unless git would read it as an option, a pattern or a refspec."""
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
    # The note exists only while the working tree is whole.
    note = into / ".git" / "noxyard-checkout.json"
    had = read_own_json(note)
    if not had or had.get("commit") != _head(git):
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


def _head(git: Git) -> str | None:
    try:
        return git("rev-parse", "--verify", "HEAD^{commit}")
    except GitError:
        return None


def _discard_changes(git: Git) -> None:
    _remove_stale_locks(git.folder / ".git")
    git("reset", "--quiet", "--hard")
    git("clean", "--quiet", "-ffd")


def _remove_stale_locks(git_dir: Path) -> None:
    """The caller holds the folder's lock, so any lock of git's was left by a killed process."""
    for lock in git_dir.rglob("*.lock"):
        lock.unlink(missing_ok=True)
