"""The steps that pull, build and push an image. The engine keeps the result, not the cache."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from noxyard.core.actions.base import StepAction
from noxyard.core.actions.execution import ActiveRun, Execution
from noxyard.core.actions.fetch import Forecast, Prefetch, bundle_of, entry_of, needed_entry
from noxyard.core.actions.paths import Decision, InputFiles, Result, StepPaths
from noxyard.core.facts import machine_name
from noxyard.core.files import remove_tree
from noxyard.core.plan import Plan
from noxyard.core.runners import images
from noxyard.core.runners.containers import OWN_LABEL, no_daemon
from noxyard.core.runners.images import LocalImage
from noxyard.core.runners.protocol import quoted_words
from noxyard.core.secrets import Secrets
from noxyard.core.settings import CacheSettings, Docker, Images
from noxyard.core.steps import MakeImage, PushImage
from noxyard.core.store.hashing import MISSING, digest_of
from noxyard.core.store.local import Key
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError

_UNSHARED = (
    "An image was built here, so steps in it match no other machine's keys in cache.remote. "
    "Set images.registry to share the image too."
)
_EMULATE = "Use a machine of that architecture, or install QEMU's binfmt handlers."
_BUILD_NETWORKS = ("host", "none")
# Docker keeps these build arguments out of the image's history, unless an ARG declares them.
_PROXY = re.compile("(https?|ftp|all|no)_proxy|(HTTPS?|FTP|ALL|NO)_PROXY")


class ImageSpec(msgspec.Struct, frozen=True):
    """The image that a step asks for. One that is pulled has only a tag."""

    tag: str
    content: str = ""
    """The digest of all that it is built from."""
    entries: dict[str, Path] = {}
    """The files, links and folders that its build sees, by their names in the context."""
    shared_as: str = ""
    """Its name in `images.registry`."""


class ImageAction(StepAction[MakeImage]):
    cached = False
    shareable = False
    bundled = True

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        facts = plan.facts
        for name, value in self.wanted.build_args.items():
            if _is_secret(plan, name, value) and not _PROXY.fullmatch(name):
                yield NoxyardError(
                    f"The build argument {name} holds a secret, which would stay in the image.",
                    "Build that image with `docker build --secret`, and set the image's name.",
                )
        if (daemon := facts.docker) is None:
            yield no_daemon(facts)
            return
        if daemon.system != "linux":
            remedy = "Switch it to Linux containers."
            yield NoxyardError("The engine runs Windows containers.", remedy)
        machine = self._machine() or daemon.machine
        handler = Path(f"/proc/sys/fs/binfmt_misc/qemu-{machine}")
        if machine != daemon.machine and facts.system == "linux" and not handler.exists():
            yield NoxyardError(
                f"This {daemon.machine} engine cannot run {machine} images.", _EMULATE
            )
        to_build = self.wanted.dockerfile is not None
        if not plan.inputs.offline:
            problem = images.missing_program(facts, to_build=to_build)
            if problem and (to_build or not images.find(facts, self.wanted.name)):
                yield problem

    def look_up(self, paths: StepPaths, inputs: InputFiles) -> Decision:
        spec, daemon = self._spec(paths, inputs), paths.plan.facts.docker
        key = Key({"the image": spec.tag})
        image, reason = self._find(paths.plan, spec)
        if image is None:
            return Decision(True, reason, key)
        if daemon and image.machine != daemon.machine:
            reason = f"it is for {image.machine}, so the engine must show that it can run it"
        result = Result(paths.out.with_name(digest_of(image.id)[:12]), image.id, image=image)
        return Decision(bool(reason), reason or "the engine has it", key, result)

    def expect(self, paths: StepPaths, inputs: InputFiles) -> Result:
        try:
            tag = self._spec(paths, inputs).tag
        except NoxyardError:  # Its Dockerfile is in a checkout that is not there yet.
            tag = self.wanted.tag or f"<{self.step.name}>"
        image = LocalImage(tag, tag, paths.plan.facts.machine)
        return Result(paths.out, MISSING, image=image)

    def commands(self, paths: StepPaths, inputs: InputFiles) -> list[str]:
        wanted, image = self.wanted, self.expect(paths, inputs).image
        assert image
        words = ["pull", *self._platform(), image.tag]
        if wanted.dockerfile:
            dockerfile = paths.path(wanted.dockerfile)
            context = paths.path(wanted.context) if wanted.context else dockerfile.parent
            words = self._build_words(paths.plan, image.tag, dockerfile, context)
        return [quoted_words(["docker", *words], windows=paths.plan.facts.system == "windows")]

    def execute(self, execution: Execution) -> None:
        wanted, plan, active = self.wanted, execution.paths.plan, execution.active
        spec = self._spec(execution.paths, active.inputs)
        missing = self._find(plan, spec)[0] is None
        force = active.options.force or self.step.name in active.options.again
        force = force and not active.selection.leaves_out(self.step)
        if plan.inputs.offline:
            if missing:
                _load_image(execution, spec.tag)
        elif wanted.dockerfile is None:
            if missing:
                self._pull(execution, spec.tag)
        elif force or (missing and not self._pull_shared(execution, spec)):
            spec = self._pull_and_build(execution, execution.paths.path(wanted.dockerfile))
        if (image := images.find(plan.facts, spec.tag)) is None:
            raise NoxyardError(f"The engine stopped before it had {spec.tag}.", "Run this again.")
        _check_runs(execution, image)
        if wanted.keep is not None:
            named = images.own_images(plan.facts, spec.tag.rpartition(":")[0])
            older = [each for each in named if each["Id"] != image.id]
            for each in older[max(0, wanted.keep - 1) :]:
                if images.remove(plan.facts, each):
                    execution.log(f"Removed the older image {', '.join(images.own_tags(each))}.")

    def deliver(self, active: ActiveRun) -> Verdict:
        result = active.results[self.step.name]
        assert result.image
        active.work_lease.use(result.folder)
        result.image.describe(result.folder)
        return Verdict(True, result.image.tag)

    def code(self) -> list[Any]:
        return [*super().code(), self.wanted]

    def lacks_offline(self, forecast: Forecast) -> str:
        image = forecast.results[self.step.name].image
        if not image or forecast.decisions[self.step.name].result:
            return ""
        found = entry_of(forecast.results.plan.inputs, _entry_name(image.tag))
        return "" if found else f"the image {image.tag}"

    def runs_in_prefetch(self) -> bool:
        return True

    def add_to_bundle(self, prefetch: Prefetch) -> bool:
        return prefetch.run_and_keep(self.step, _keep_image)

    def _machine(self) -> str:
        return machine_name("".join(self.wanted.platform.split("/")[1:2]))

    def _platform(self) -> list[str]:
        return ["--platform", self.wanted.platform] if self.wanted.platform else []

    def _spec(self, paths: StepPaths, inputs: InputFiles) -> ImageSpec:
        wanted = self.wanted
        if wanted.dockerfile is None:
            return ImageSpec(wanted.name)
        dockerfile = paths.path(wanted.dockerfile)
        if not dockerfile.is_file():
            raise NoxyardError(
                f"There is no Dockerfile {dockerfile}.", "Check the image's settings."
            )
        given = {".noxyard.Dockerfile": wanted.dockerfile, **wanted.files}
        digests = {name: inputs.snapshot(paths, ref).digest for name, ref in given.items()}
        entries: dict[str, Path] = {}
        if wanted.context:
            context, facts = paths.path(wanted.context), paths.plan.facts
            usage = images.read_usage(dockerfile, wanted.build_args)
            bases = (images.find(facts, each) for each in usage.bases if facts.docker)
            if any(base and base.has_triggers for base in bases):
                usage = images.Usage()
            names = images.context_members(context, dockerfile, usage.sources, inputs.own_folders)
            digests[""] = inputs.hasher.snapshot(context, lambda: names, follow=False).digest
            entries = {name: context / name for name in names}
        for name, ref in wanted.files.items():
            entries[name] = top = paths.path(ref).resolve()
            entries |= {
                f"{name}/{e.relative_to(top).as_posix()}": e for e in sorted(top.rglob("*"))
            }
        arguments = sorted(wanted.build_args.items())
        content = digest_of([sorted(digests.items()), arguments, wanted.platform])[:16]
        words = re.findall("[a-z0-9]+", dockerfile.name.lower())
        name = "-".join(word for word in words if word != "dockerfile") or "image"
        tag, registry = f"noxyard/{name}:{content}", paths.plan.settings(Images).registry
        shared_as = images.name_in_registry(tag, registry) if registry and not wanted.tag else ""
        return ImageSpec(wanted.tag or tag, content, entries, shared_as)

    def _find(self, plan: Plan, spec: ImageSpec) -> tuple[LocalImage | None, str]:
        """Return the engine's image, or else the reason why it has none that fits."""
        if (found := images.find(plan.facts, spec.tag)) is None:
            return None, f"the engine has no {spec.tag}"
        if self._machine() not in ("", found.machine):
            return None, f"the engine's {spec.tag} is for {found.machine}"
        if spec.content and found.content != spec.content:
            return None, f"{spec.tag} was built from something else"
        # An image from the team's registry or a bundle is meant to be the same everywhere.
        is_ours = spec.content and not (spec.shared_as or plan.inputs.offline)
        if is_ours and (base := images.changed_base(plan.facts, found)):
            return None, f"its base {base} changed"
        return found, ""

    def _pull(self, execution: Execution, name: str) -> None:
        remedy = "Check the name and the network, and `docker login` to a private registry."
        _docker(execution, ["pull", *self._platform(), name], name, remedy)

    def _pull_shared(self, execution: Execution, spec: ImageSpec) -> bool:
        """Take the image from `images.registry`. Return False if it has to be built."""
        if not spec.shared_as:
            return False
        try:
            self._pull(execution, spec.shared_as)
        except NoxyardError as error:
            absent = re.search("manifest unknown|name unknown|not found", error.message, re.I)
            (execution.log if absent else execution.warn)(f"{error.message} Building it instead.")
            return False
        images.add_tag(execution.paths.plan.facts, spec.shared_as, spec.tag)
        return True

    def _proxies(self) -> dict[str, str]:
        given = {**os.environ, **self.wanted.build_args}
        return {name: value for name, value in given.items() if _PROXY.fullmatch(name)}

    def _build_words(self, plan: Plan, tag: str, dockerfile: Path, context: Path) -> list[str]:
        words = ["build", *self._platform(), *(["--no-cache"] if self.wanted.no_cache else [])]
        if (network := plan.settings(Docker).network) in _BUILD_NETWORKS:
            words += ["--network", network]
        proxies = self._proxies()
        for name, value in {**proxies, **self.wanted.build_args}.items():
            # A proxy's address may hold a password, so docker reads it from its environment.
            words += ["--build-arg", name if name in proxies else f"{name}={value}"]
        return [*words, "-t", tag, "-f", str(dockerfile), str(context)]

    def _pull_and_build(self, execution: Execution, dockerfile: Path) -> ImageSpec:
        """Pull the bases first, since their versions and their ONBUILD instructions count."""
        plan = execution.paths.plan
        for base in images.read_usage(dockerfile, self.wanted.build_args).bases:
            if not images.find(plan.facts, base):
                try:
                    self._pull(execution, base)
                except NoxyardError as error:  # BuildKit needs no base for a stage that is unused.
                    execution.warn(f"{error.message} {error.remedy}")
        spec = self._spec(execution.paths, execution.active.inputs)
        self._build(execution, spec, dockerfile)
        built = images.find(plan.facts, spec.tag)
        if built and images.changed_base(plan.facts, built):  # Podman keeps a base that it pulls.
            remove_tree(execution.tmp / spec.content)
            self._build(execution, spec, dockerfile)
        return spec

    def _build(self, execution: Execution, spec: ImageSpec, dockerfile: Path) -> None:
        plan, proxies = execution.paths.plan, self._proxies()
        _check_undeclared(plan, dockerfile, proxies)
        if plan.settings(CacheSettings).remote and not plan.settings(Images).registry:
            execution.active.warn(_UNSHARED)
        if (network := plan.settings(Docker).network) not in ("", "bridge", *_BUILD_NETWORKS):
            execution.warn(f"BuildKit cannot join the network {network}, so it uses the default.")
        # The build sees a copy of what is in its key, and nothing else.
        context, copy = execution.tmp / spec.content, execution.tmp / dockerfile.name
        _copy_context(execution, spec.entries, context)
        shutil.copyfile(dockerfile, copy)
        Path(f"{copy}.dockerignore").write_text("# The rules have been applied.\n")
        labels = [f"--label={OWN_LABEL}={spec.content}", f"--label={images.TAG_LABEL}={spec.tag}"]
        names = filter(None, images.base_names(dockerfile, self.wanted.build_args))
        bases = {name: images.find(plan.facts, name) for name in names}
        versions = (f"{name}={base.id if base else ''}" for name, base in bases.items())
        labels += [f"--label={images.BASES_LABEL}={' '.join(versions)}"]
        words = [*self._build_words(plan, spec.tag, copy, context), *labels]
        remedy = "The log has the build's output. If it has no network, set docker.network."
        _docker(execution, words, spec.tag, remedy, proxies)


class PushAction(StepAction[PushImage]):
    """Pushes an image that noxyard built to the team's registry."""

    def describe(self) -> str:
        return f"pushes the image to {self.wanted.registry}"

    def execute(self, execution: Execution) -> Verdict:
        image = execution.active.results[self.wanted.built.root.name].image
        assert image
        name = images.name_in_registry(image.tag, self.wanted.registry)
        images.add_tag(execution.paths.plan.facts, image.id, name)
        remedy = "`docker login` with the right to push there, or turn images.push off."
        _docker(execution, ["push", name], name, remedy)
        return Verdict(True, name)


def _entry_name(tag: str) -> str:
    """Name an image in a bundle."""
    return f"image-{digest_of(tag)[:16]}"


def _keep_image(execution: Execution, step: str) -> None:
    bundle, image = bundle_of(execution), execution.active.results[step].image
    assert image
    name = _entry_name(image.tag)
    if bundle.entry(name).get("id") != image.id:
        archive = execution.tmp / "image.tar"
        images.save(execution.paths.plan.facts, image.tag, archive, execution)
        file = bundle.put(archive, f"images/{name}.tar", keep=False)
        bundle.add(name, [file], holds=image.tag, id=image.id)


def _load_image(execution: Execution, tag: str) -> None:
    entry = needed_entry(execution.paths.plan, _entry_name(tag), f"the image {tag}")
    for file, sha256 in entry["files"].items():
        archive = bundle_of(execution).verified(file, sha256)
        images.load(execution.paths.plan.facts, archive, execution.cancel)


def _docker(
    execution: Execution,
    words: Sequence[str],
    image: str,
    remedy: str,
    hidden_env: Mapping[str, str] | None = None,
) -> None:
    """Run the docker command into the step's log. If it fails, raise what it said."""
    command = images.docker_command(execution.paths.plan.facts, words, hidden_env)
    code, output = execution.capture(command, check=False)
    if code:
        errors = re.findall(r"(?im)^error(?: response from daemon)?: (.+)", output)
        said = errors or output.strip().splitlines() or [f"docker exited with status {code}"]
        raise NoxyardError(f"Cannot {words[0]} {image}: {said[-1].strip().rstrip('.')}.", remedy)


def _copy_context(execution: Execution, entries: Mapping[str, Path], folder: Path) -> None:
    folder.mkdir()
    # What is in a folder goes first, since the folder's own mode may forbid writing.
    for done, (name, source) in enumerate(sorted(entries.items(), reverse=True)):
        execution.progress(done, len(entries))
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() or source.is_file():
            shutil.copy2(source, target, follow_symlinks=False)
        elif source.is_dir():
            target.mkdir(exist_ok=True)
            shutil.copystat(source, target)


def _is_secret(plan: Plan, name: str, value: str) -> bool:
    masked = Secrets({**os.environ, name: value}).mask(value)
    return bool(plan.inputs.config.secrets.mask(masked) != value)


def _check_undeclared(plan: Plan, dockerfile: Path, proxies: Mapping[str, str]) -> None:
    """Refuse a Dockerfile that would write a proxy's password into the image's history."""
    lines = [rest for keyword, _, rest in images.instructions(dockerfile) if keyword == "ARG"]
    for name in (word.partition("=")[0] for line in lines for word in line.split()):
        if name in proxies and _is_secret(plan, name, proxies[name]):
            raise NoxyardError(
                f"{dockerfile} has ARG {name}, so the proxy's password would stay in the image.",
                "Remove that ARG. RUN gets the proxy without it.",
            )


def _check_runs(execution: Execution, image: LocalImage) -> None:
    facts = execution.paths.plan.facts
    assert facts.docker
    if image.machine == facts.docker.machine:
        return
    if not images.can_run(facts, image, execution.active.record.id, execution.cancel):
        raise NoxyardError(
            f"{image.tag} is for {image.machine}, which this {facts.docker.machine} engine "
            "cannot run.",
            _EMULATE,
        )
    execution.warn(f"{image.tag} is for {image.machine}, so it runs slowly, emulated.")
