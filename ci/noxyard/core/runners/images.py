"""Looks up the engine's images, calls the docker command, and finds a build's input files."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import string
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from noxyard.core.cancel import CancelToken, Task
from noxyard.core.facts import Facts, machine_name
from noxyard.core.files import Answer, read_text, write_json
from noxyard.core.runners.containers import OWN_LABEL, DockerRunner, daemon
from noxyard.core.runners.host import HostRunner
from noxyard.core.runners.protocol import DEFAULT_PATH, ProcessSpec
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError

TAG_LABEL = "dev.noxyard.tag"
BASES_LABEL = "dev.noxyard.bases"


# The engine's images, through the SDK.


class LocalImage(msgspec.Struct, frozen=True):
    id: str
    tag: str
    machine: str
    path: str = DEFAULT_PATH
    content: str = ""
    """The digest of what noxyard built it from; empty if noxyard did not build it."""
    has_triggers: bool = False
    """Whether it has ONBUILD instructions, which run in a build that starts from it."""
    bases: tuple[str, ...] = ()
    """The images that noxyard built it on, each as `NAME=ID`. The id of one that the engine lacked
    is empty, so any version that is pulled later counts as another."""

    def describe(self, folder: Path) -> None:
        """Write an image step's output."""
        write_json(folder / "image.json", {"id": self.id, "tag": self.tag})


def find(facts: Facts, tag: str) -> LocalImage | None:
    import docker.errors

    with daemon(facts) as api:
        try:
            found = api.inspect_image(tag)  # type: ignore[no-untyped-call]
        except docker.errors.ImageNotFound:
            return None
    config = found.get("Config") or {}
    env = dict(each.partition("=")[::2] for each in config.get("Env") or ())
    labels = config.get("Labels") or {}
    return LocalImage(
        found["Id"],
        tag,
        machine_name(found["Architecture"]),
        env.get("PATH", DEFAULT_PATH),
        labels.get(OWN_LABEL, ""),
        bool(config.get("OnBuild")),
        tuple(labels.get(BASES_LABEL, "").split()),
    )


def changed_base(facts: Facts, image: LocalImage) -> str:
    """Name a base of the image that the engine now has in another version, or return ""."""
    for name, _, built_on in (each.partition("=") for each in image.bases):
        if (now := find(facts, name)) and now.id != built_on:
            return name
    return ""


def name_in_registry(tag: str, registry: str) -> str:
    """Return the name under which a team shares the image `noxyard/NAME:CONTENT`."""
    return f"{registry.rstrip('/')}/{tag.removeprefix('noxyard/')}"


def own_images(facts: Facts, name: str | None = None) -> list[dict[str, Any]]:
    """Return the images that noxyard built, newest first."""
    with daemon(facts) as api:
        found = api.images(name, filters={"label": OWN_LABEL})
    # An image that someone built on top of ours inherits the labels, but not the tag in them.
    own = [each for each in found if own_tags(each)]
    return sorted(own, key=lambda each: (each["Created"], own_tags(each)), reverse=True)


def own_tags(image: Mapping[str, Any]) -> list[str]:
    tag = image["Labels"].get(TAG_LABEL, "noxyard/probe:latest")
    tags = image.get("RepoTags") or ()
    return [each for each in tags if each == tag or each.endswith(f"/{tag.rpartition('/')[2]}")]


def remove(facts: Facts, image: Mapping[str, Any]) -> bool:
    """Remove an image that noxyard built. Return False if a container still uses it."""
    import docker.errors

    with daemon(facts) as api:
        try:
            for tag in own_tags(image):
                api.remove_image(tag)
        except docker.errors.APIError:
            return False
    return True


def add_tag(facts: Facts, image: str, name: str) -> None:
    repository, _, tag = name.rpartition(":")
    with daemon(facts) as api:
        api.tag(image, repository, tag)


def save(facts: Facts, tag: str, file: Path, ctx: Context) -> None:
    with daemon(facts) as api, file.open("wb") as archive:
        for chunk in api.get_image(tag):
            archive.write(chunk)
            ctx.progress(archive.tell(), None, "bytes")


def load(facts: Facts, file: Path, cancel: CancelToken) -> None:
    with daemon(facts) as api, file.open("rb") as archive:
        task = Task(lambda: list(api.load_image(archive) or ()))  # type: ignore[no-untyped-call]
        # A failure comes as an entry of the answer, with no exception.
        for error in filter(None, (entry.get("error") for entry in task.result(cancel))):
            raise NoxyardError(
                f"Cannot load {file}: {error.strip().rstrip('.')}.", "Check the engine's disk."
            )


def can_run(facts: Facts, image: LocalImage, run_id: str, cancel: CancelToken) -> bool:
    """Try to start a program in the image. Another architecture's needs emulation for that."""
    probe = ProcessSpec(("true",), "/", image=image.id, network="none")
    with contextlib.suppress(NoxyardError):
        return DockerRunner(facts, run_id).run(probe, cancel, lambda _: None).code == 0
    return False


# The docker command, which builds, pulls and pushes.

_BUILDX = "cli-plugins/docker-buildx" + (".exe" if os.name == "nt" else "")
_SYSTEM_PLUGINS = ("/usr/local/lib", "/usr/local/libexec", "/usr/lib", "/usr/libexec")


def docker_command(
    facts: Facts, words: Sequence[str], hidden_env: Mapping[str, str] | None = None
) -> ProcessSpec:
    """Return `docker WORDS`, tied to the engine that the SDK uses and to its own builder."""
    from docker.context import ContextAPI

    chosen = facts.variable("DOCKER_CONTEXT") or None
    context = None if facts.variable("DOCKER_HOST") else ContextAPI.get_context(chosen)
    name = context.Name if context else "default"
    env = {
        "DOCKER_CONTEXT": name,
        # The builder that is named after the context sees the engine's images and adds to them.
        "BUILDX_BUILDER": name,
        # Podman has no BuildKit. Its own builder answers the classic request.
        "DOCKER_BUILDKIT": "0" if facts.docker and facts.docker.podman else "1",
        "BUILDKIT_PROGRESS": "plain",
        # An attestation would give the same image a new id in each build.
        "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
    }
    # These would change the image, and they are not in its key.
    unset = ("DOCKER_DEFAULT_PLATFORM", "SOURCE_DATE_EPOCH")
    return ProcessSpec(("docker", *words), str(Path.cwd()), env, hidden_env or {}, unset)


def missing_program(facts: Facts, *, to_build: bool) -> NoxyardError | None:
    """Return the problem if the docker command, or the plugin that it builds with, is missing."""
    if (program := facts.which("docker")) is None:
        return NoxyardError(
            "Images are built, pulled and pushed by the docker command, which is not on the PATH.",
            "Install Docker's command line with its buildx plugin, or pass --runner host.",
        )
    if to_build and not _can_build(facts, program):
        return NoxyardError(
            "The docker command cannot build images: its buildx plugin is missing or broken.",
            "Install the package docker-buildx or docker-buildx-plugin, or pass --runner host.",
        )
    return None


def _can_build(facts: Facts, program: Path) -> bool:
    """Ask the docker command. That is slow, so a yes holds until it or its plugin changes."""
    settings = Path(facts.variable("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))  # noqa: PTH111 (never raises)
    files = [program, settings / "config.json", settings / _BUILDX]
    files += [Path(each, "docker", _BUILDX) for each in _SYSTEM_PLUGINS]

    def ask() -> Answer[bool]:
        # Before version 23 the command needs no plugin, so it is asked about `build` itself.
        probe = docker_command(facts, ["build", "--help"])
        works = not HostRunner().run(probe, CancelToken(), lambda _: None).code
        return works, list(map(str, files)) if works else None

    podman = facts.docker and facts.docker.podman
    return facts.memo.answer(["docker build", str(program), str(settings)], ask, podman)


# The files of its context that a build uses.

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
# Here-documents, triggers, another escape character and another front end.
_NOT_UNDERSTOOD = re.compile(
    r"<<|^\s*ONBUILD\s|^\s*#\s*(escape\s*=|syntax\s*=(?!\s*(docker\.io/)?docker/dockerfile\b))",
    re.IGNORECASE | re.MULTILINE,
)


class Usage(msgspec.Struct, frozen=True):
    """What a Dockerfile reads. By default that is the whole context."""

    sources: tuple[str, ...] = (".",)
    """Paths in the context."""
    bases: tuple[str, ...] = ()
    """The images that it starts from. Their ONBUILD instructions could read more."""


def read_usage(dockerfile: Path, build_args: Mapping[str, str]) -> Usage:
    """Return what a Dockerfile reads, or the whole context if any part of it leaves a doubt."""
    if _NOT_UNDERSTOOD.search(read_text(dockerfile)):
        return Usage()
    bases, lines = base_names(dockerfile, build_args), instructions(dockerfile)
    if "" in bases or any(flags for keyword, flags, _ in lines if keyword == "FROM"):
        return Usage()
    try:
        sources = [each for line in lines for each in _sources(*line)]
    except ValueError:
        return Usage()
    paths = sorted({posixpath.normpath(f"/{each.lstrip('/')}")[1:] or "." for each in sources})
    return Usage() if "." in paths else Usage(tuple(paths), bases)


def base_names(dockerfile: Path, build_args: Mapping[str, str]) -> tuple[str, ...]:
    """Return the images that a Dockerfile starts from. A name that is in doubt is empty."""
    bases: list[str] = []
    stages = {"scratch"}
    variables: dict[str, str] = {}
    started = False
    for keyword, _, rest in instructions(dockerfile):
        if keyword == "ARG" and not started:
            for name, _, default in (each.partition("=") for each in rest.split()):
                variables[name] = build_args.get(name, default.strip('"'))
        elif keyword == "FROM":
            started = True
            image, *alias = string.Template(rest).safe_substitute(variables).split() or [""]
            if image.lower() not in stages:
                bases.append(image if re.fullmatch(r"[\w./:@-]+", image) else "")
            stages.update(each.lower() for each in alias[1:])
    return tuple(dict.fromkeys(bases))


def instructions(dockerfile: Path) -> list[tuple[str, list[str], str]]:
    """Return each instruction's keyword in capitals, its flags, and the rest of its text."""
    text = re.sub(r"(?m)^[ \t]*(#.*)?\r?\n", "", read_text(dockerfile).lstrip("\ufeff"))
    lines = re.sub(r"\\[ \t]*\r?\n", "", text)
    found = re.findall(r"(?m)^[ \t]*(\w+)((?:[ \t]+--\S+)*)(.*)", lines)
    return [(keyword.upper(), flags.split(), rest.strip()) for keyword, flags, rest in found]


def _sources(keyword: str, flags: Sequence[str], rest: str) -> list[str]:
    """Return the paths that one instruction reads. Raise ValueError if they are not literal."""
    found = []
    if keyword in ("COPY", "ADD") and not any(re.match(r"--from=\w", each) for each in flags):
        words = json.loads(rest) if rest.startswith("[") else rest.split()
        found = [each for each in map(str, words[:-1]) if "://" not in each]
    for flag in flags:
        if keyword == "RUN" and flag.startswith("--mount="):
            fields = (each.partition("=") for each in flag.removeprefix("--mount=").split(","))
            mount = {name.lower(): value for name, _, value in fields}
            if mount.get("type", "bind").lower() == "bind" and not mount.get("from"):
                found.append(mount.get("source") or mount.get("src") or ".")
    if re.search(r"""[$*?\[\\"']""", " ".join([*found, *flags])):
        raise ValueError("a variable, a wildcard or a quotation")
    return found


def context_members(
    context: Path, dockerfile: Path, sources: Sequence[str], left_out: Collection[str]
) -> list[str]:
    """Return the files, links and folders in `sources` that `.dockerignore` keeps, in order.

    The SDK's reading of those rules would not do: it ignores case, and misses `!**/name`.
    """
    files = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), context / ".dockerignore")
    text = next((read_text(file) for file in files if file.is_file()), "")
    lines = [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    rules = [(line[0] == "!", _pattern(line.removeprefix("!").strip())) for line in lines]
    has_exceptions = any(keep for keep, _ in rules)
    on_the_way = {str(path) for each in sources for path in PurePosixPath(each).parents}
    # A source that is a link may lead anywhere in the context.
    linked = any((context / each).is_symlink() for each in {*sources, *on_the_way} - {"."})
    prefixes = ("",) if linked or "." in sources else tuple(f"{each}/" for each in sources)

    def used(name: str) -> bool:
        inside = name in on_the_way or f"{name}/".startswith(prefixes)
        return inside and str(context / name) not in left_out

    def kept(name: str) -> bool:
        return next((keep for keep, pattern in reversed(rules) if pattern.match(name)), True)

    found: list[str] = []
    for parent, folders, names in os.walk(context):
        here = Path(parent).relative_to(context)
        paths = {name: (here / name).as_posix() for name in names + folders}
        found += [path for path in paths.values() if used(path) and kept(path)]
        folders[:] = [n for n in folders if used(paths[n]) and (has_exceptions or kept(paths[n]))]
    return sorted(found)


def _pattern(rule: str) -> re.Pattern[str]:
    """Translate a rule of `.dockerignore`. It matches a path, and all below that."""
    tokens = re.findall(r"\*\*/|\*\*|\[[^\]]+\]|\\.|.", posixpath.normpath(rule).strip("/"))
    parts = [
        token if token[0] == "[" and len(token) > 2 else _WILDCARDS.get(token, re.escape(token[-1]))
        for token in tokens
    ]
    return re.compile("".join(parts) + "(?:/|$)")
