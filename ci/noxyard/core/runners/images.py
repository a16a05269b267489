"""Finds, pulls, builds and pushes images."""

from __future__ import annotations

import contextlib
import io
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from docker import APIClient
from docker.auth import AuthConfig, load_config
from docker.credentials.errors import StoreError
from docker.errors import DockerException

from noxyard.core.cancel import CancelToken, Task
from noxyard.core.facts import Facts, machine_name
from noxyard.core.files import read_text, write_json
from noxyard.core.runners.containers import OWN_LABEL, DockerRunner, daemon
from noxyard.core.runners.protocol import ProcessSpec
from noxyard.core.verdict import Context
from noxyard.errors import NoxyardError

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
EMULATE = "Use a machine of that architecture, or install QEMU's binfmt handlers."

ProgressStream = Callable[[], Iterator[dict[str, Any]]]


@dataclass(frozen=True)
class LocalImage:
    id: str
    tag: str
    machine: str
    path: str
    content: str
    """What noxyard built it from; empty for another's image."""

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
    content = (config.get("Labels") or {}).get(OWN_LABEL, "")
    machine = machine_name(found["Architecture"])
    return LocalImage(found["Id"], tag, machine, env.get("PATH", DEFAULT_PATH), content)


def name_in_registry(tag: str, registry: str) -> str:
    """Return the name under which a team shares the image `noxyard/NAME:CONTENT`."""
    return f"{registry.rstrip('/')}/{tag.removeprefix('noxyard/')}"


def own_images(facts: Facts, name: str | None = None) -> list[dict[str, Any]]:
    """The images that noxyard built, newest first."""
    with daemon(facts) as api:
        found = api.images(name, filters={"label": OWN_LABEL})
    # An image that someone built on top of ours inherits the labels, but not the tag in them.
    own = [each for each in found if own_tags(each)]
    return sorted(own, key=lambda each: (each["Created"], own_tags(each)), reverse=True)


def own_tags(image: Mapping[str, Any]) -> list[str]:
    tag = image["Labels"].get("dev.noxyard.tag", "noxyard/probe:latest")
    tags = image.get("RepoTags") or ()
    return [each for each in tags if each == tag or each.endswith(f"/{tag.rpartition('/')[2]}")]


def remove(facts: Facts, image: Mapping[str, Any]) -> bool:
    """False when a container still uses it."""
    import docker.errors

    with daemon(facts) as api:
        try:
            for tag in own_tags(image):
                api.remove_image(tag)
        except docker.errors.APIError:
            return False
    return True


class ImageBuilder:
    """Pulls, builds and pushes images, with the progress in one step's log."""

    def __init__(self, facts: Facts, ctx: Context, cancel: CancelToken) -> None:
        self.facts = facts
        self.ctx = ctx
        self.cancel = cancel

    def pull(self, name: str, platform: str) -> None:
        with daemon(self.facts) as api:
            self._follow(
                lambda: api.pull(name, stream=True, decode=True, platform=platform or None),
                f"Cannot pull {name}",
                "Check the name and the network, and `docker login` to a private registry.",
            )

    def tag(self, image: str, name: str) -> None:
        repository, _, tag = name.rpartition(":")
        with daemon(self.facts) as api:
            api.tag(image, repository, tag)

    def push(self, image: str, name: str) -> None:
        self.tag(image, name)
        with daemon(self.facts) as api:
            self._follow(
                lambda: api.push(name, stream=True, decode=True),
                f"Cannot push {name}",
                "`docker login` with the right to push there, or turn images.push off.",
            )

    def build(
        self,
        entries: Mapping[str, Path],
        tag: str,
        content: str,
        build_args: Mapping[str, str],
        **options: Any,
    ) -> None:
        # The daemon keeps these arguments out of the image's history.
        proxies = {
            n: v
            for n, v in os.environ.items()
            if n.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
        }
        with daemon(self.facts) as api, tempfile.TemporaryFile(dir=self.ctx.tmp) as tar:
            write_tar(tar, entries)
            self._follow(
                lambda: api.build(
                    fileobj=tar,
                    custom_context=True,
                    tag=tag,
                    labels={OWN_LABEL: content, "dev.noxyard.tag": tag},
                    buildargs={**proxies, **build_args},
                    rm=True,
                    forcerm=True,
                    decode=True,
                    **options,
                ),
                f"Cannot build {tag}",
                "If it needs BuildKit, build it with the docker command and set the image's name; "
                "if it has no network, set docker.network.",
            )

    def save(self, tag: str, file: Path) -> None:
        with daemon(self.facts) as api, file.open("wb") as archive:
            for chunk in api.get_image(tag):
                archive.write(chunk)
                self.ctx.progress(archive.tell(), None, "bytes")

    def load(self, file: Path) -> None:
        with daemon(self.facts) as api, file.open("rb") as archive:
            self._follow(
                lambda: api.load_image(archive) or iter(()),  # type: ignore[no-untyped-call]
                f"Cannot load {file}",
                "Check the engine's disk.",
            )

    def check_runs(self, image: LocalImage, run_id: str) -> None:
        """Another architecture's image runs only under emulation."""
        assert self.facts.docker
        if image.machine == self.facts.docker.machine:
            return
        probe = ProcessSpec(("true",), "/", image=image.id, network="none")
        with contextlib.suppress(NoxyardError):
            if DockerRunner(self.facts, run_id).run(probe, self.cancel, lambda _: None).code == 0:
                self.ctx.warn(f"{image.tag} is for {image.machine}, so it runs slowly, emulated.")
                return
        raise NoxyardError(
            f"{image.tag} is for {image.machine}, which this {self.facts.docker.machine} engine "
            "cannot run.",
            EMULATE,
        )

    def _follow(self, start: ProgressStream, failure: str, remedy: str) -> None:
        """A failure comes as an entry of the stream, with no exception."""
        import docker.errors

        assert self.facts.docker_client
        tolerate_broken_helpers(self.facts.docker_client.api)
        responses: list[Any] = []
        layers: dict[str, tuple[int, int]] = {}

        def follow() -> None:
            for entry in start():
                if error := entry.get("error") or entry.get("errorDetail", {}).get("message"):
                    raise NoxyardError(f"{failure}: {error.strip().rstrip('.')}.", remedy)
                if (detail := entry.get("progressDetail") or {}).get("total"):
                    if entry.get("status") != "Extracting":
                        layers[entry.get("id", "")] = (detail.get("current", 0), detail["total"])
                    done, total = map(sum, zip((0, 0), *layers.values(), strict=True))
                    self.ctx.progress(done, total, "bytes")
                elif (
                    text := entry.get("stream")
                    or f"{entry.get('id', '')} {entry.get('status', '')}"
                ):
                    for line in filter(str.strip, text.splitlines()):
                        self.ctx.log(line)

        hooks = self.facts.docker_client.api.hooks["response"]
        task: Task[None] | None = None

        def keep(response: Any, **_: Any) -> None:
            import threading

            if threading.current_thread() is task or task is None:
                responses.append(response)

        hooks.append(keep)
        try:
            task = Task(follow)
            task.result(self.cancel)
        except docker.errors.APIError as error:
            raise NoxyardError(
                f"{failure}: {str(error.explanation).rstrip('.')}.", remedy
            ) from None
        finally:
            hooks.remove(keep)
            if task and task.is_alive():
                # The daemon gives up a build or a pull only when its connection closes.
                for response in responses:
                    with contextlib.suppress(OSError, ValueError, RuntimeError):
                        response.raw.shutdown()


# An image's build context. The SDK's own `.dockerignore` ignores case and misses `!**/name`.

CONTEXT_DOCKERFILE = ".noxyard.Dockerfile"
IGNORE = ".dockerignore"

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def context_members(context: Path, dockerfile: Path, left_out: Collection[str]) -> list[str]:
    """The context's files, links and folders that no rule ignores, in order."""
    files = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), context / IGNORE)
    text = next((read_text(file) for file in files if file.is_file()), "")
    lines = [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    rules = [(line[0] == "!", _pattern(line.removeprefix("!").strip())) for line in lines]

    def kept(name: str) -> bool:
        return next((keep for keep, pattern in reversed(rules) if pattern.match(name)), True)

    found: list[str] = []
    for parent, folders, names in os.walk(context):
        here = Path(parent).relative_to(context)
        theirs = [name for name in folders if str(Path(parent, name)) not in left_out]
        found += filter(kept, ((here / name).as_posix() for name in names + theirs))
        exceptions = any(keep for keep, _ in rules)
        folders[:] = [name for name in theirs if exceptions or kept((here / name).as_posix())]
    return sorted(found)


def write_tar(file: IO[bytes], entries: Mapping[str, Path]) -> None:
    """Each entry is one file, link or folder, without what that holds."""
    import tarfile

    def anonymous(info: tarfile.TarInfo) -> tarfile.TarInfo:
        if os.name == "nt":  # No execute bits there, so the docker command sets them all too.
            info.mode = 0o755
        info.uid = info.gid = 0
        info.uname = info.gname = ""
        return info

    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, path in entries.items():
            if name != IGNORE or CONTEXT_DOCKERFILE not in entries:
                tar.add(path, name, recursive=False, filter=anonymous)
        if CONTEXT_DOCKERFILE in entries:
            # The rules have been applied. These tell the engine not to copy what noxyard added.
            info = tarfile.TarInfo(IGNORE)
            info.size = len(rules := f"{CONTEXT_DOCKERFILE}\n{IGNORE}\n".encode())
            tar.addfile(info, io.BytesIO(rules))
    file.seek(0)


def _pattern(rule: str) -> re.Pattern[str]:
    """A rule matches a path, and all below it."""
    import posixpath

    tokens = re.findall(r"\*\*/|\*\*|\[[^\]]+\]|\\.|.", posixpath.normpath(rule).strip("/"))
    parts = [
        token if token[0] == "[" and len(token) > 2 else _WILDCARDS.get(token, re.escape(token[-1]))
        for token in tokens
    ]
    return re.compile("".join(parts) + "(?:/|$)")


# Where the engine's classic builder, which the SDK uses, differs from today's `docker build`.

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_AUTOMATIC = r"(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)\b"
_BUILDKIT_ONLY = (
    r"""(?:RUN|COPY|ADD)\s(?:[^"'\n]|"[^"\n]*"|'[^'\n]*')*?(?<![<\w)])(<<-?["']?[A-Za-z_]\w*)""",
    r"RUN\s+(--\w+)",
    r"(?:COPY|ADD)(?:\s+--\S+)*\s+(--(?:chmod|link|parents|exclude|checksum|keep-git-dir)\b)",
)


def check_dockerfile(file: Path) -> None:
    """Refuse what the classic builder would fail on, or worse, would read as something else."""
    text = _instructions(file)
    before_from = re.split(r"(?im)^\s*FROM\s", text)[0]
    found = [each for form in _BUILDKIT_ONLY for each in re.findall(rf"(?im)^\s*{form}", text)]
    in_from = re.findall(rf"\$\{{?({_AUTOMATIC})", " ".join(re.findall(r"(?im)^\s*FROM\s.*", text)))
    found += [f"{name} in FROM" for name in in_from if name not in before_from]
    if found:
        raise NoxyardError(
            f"{file} uses {found[0]}, which needs BuildKit.",
            "Build it with the docker command, and set the image's name.",
        )


def platform_arguments(file: Path, platform: str, daemon_machine: str) -> dict[str, str]:
    """The values that BuildKit gives to `ARG TARGETARCH` and its kin, where a file has those."""
    own = f"linux/{_ARCHITECTURES.get(daemon_machine, daemon_machine)}"
    values = {}
    for side, text in {"BUILD": own, "TARGET": platform or own}.items():
        parts = text.split("/") if "/" in text else ["linux", text]
        parts[1] = _ARCHITECTURES.get(parts[1], parts[1])
        values[f"{side}PLATFORM"] = "/".join(parts)
        values |= {side + n: v for n, v in zip(("OS", "ARCH", "VARIANT"), parts, strict=False)}
    declared = " ".join(re.findall(r"(?im)^\s*ARG\s.*", _instructions(file)))
    return {name: values[name] for name in re.findall(_AUTOMATIC, declared) if name in values}


def _instructions(file: Path) -> str:
    return re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^[ \t]*#.*\n", "", read_text(file)))


# Registry logins as the docker command reads them: a helper that fails only has none.

_FAILURES = (DockerException, StoreError)


class TolerantLogins(AuthConfig):
    def resolve_authconfig(self, registry: str | None = None) -> Any:
        with contextlib.suppress(*_FAILURES), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return super().resolve_authconfig(registry)
        return AuthConfig({"auths": self.auths}).resolve_authconfig(registry)

    def get_all_credentials(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(self.auths)
        helpers = [{"credHelpers": {host: name}} for host, name in self.cred_helpers.items()]
        for each in ({"credsStore": self.creds_store}, *helpers):
            with contextlib.suppress(*_FAILURES), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found |= AuthConfig(each).get_all_credentials()  # type: ignore[no-untyped-call]
        return found


def tolerate_broken_helpers(api: APIClient) -> None:
    # The SDK's build takes no logins as an argument.
    api._auth_configs = TolerantLogins(dict(load_config()))  # type: ignore[attr-defined]
