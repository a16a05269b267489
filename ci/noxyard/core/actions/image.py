"""A step that pulls or builds an image. The Docker daemon keeps its result, not the cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noxyard.core.actions.base import StepAction
from noxyard.core.actions.execution import ActiveRun, Execution
from noxyard.core.actions.fetch import Forecast, Prefetch, bundle_of, entry_of, needed_entry
from noxyard.core.actions.paths import Decision, InputFiles, Result, StepPaths
from noxyard.core.facts import machine_name
from noxyard.core.plan import Plan
from noxyard.core.runners import images
from noxyard.core.runners.containers import no_daemon
from noxyard.core.runners.images import (
    CONTEXT_DOCKERFILE,
    DEFAULT_PATH,
    EMULATE,
    ImageBuilder,
    LocalImage,
    check_dockerfile,
    context_members,
    name_in_registry,
    platform_arguments,
)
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


@dataclass(frozen=True)
class ImageSpec:
    tag: str
    content: str = ""
    entries: dict[str, Path] | None = None
    """The files of its build context; None for an image that is pulled."""
    shared_as: str = ""
    """Its name in `images.registry`."""
    dockerfile: str = CONTEXT_DOCKERFILE
    """Which of the entries is the Dockerfile."""


class ImageAction(StepAction[MakeImage]):
    cached = False
    shareable = False
    bundled = True

    def problems(self, plan: Plan) -> Iterator[NoxyardError]:
        # The daemon writes the arguments into the image's history, all but those for a proxy.
        secrets, facts = Secrets({**os.environ, **self.wanted.build_args}), plan.facts
        for name, value in self.wanted.build_args.items():
            if plan.inputs.config.secrets.mask(secrets.mask(value)) != value and not re.fullmatch(
                "(?i)(https?|ftp|all)_proxy", name
            ):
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
                f"This {daemon.machine} engine cannot run {machine} images.", EMULATE
            )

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
        image = LocalImage(tag, tag, paths.plan.facts.machine, DEFAULT_PATH, "")
        return Result(paths.out, MISSING, image=image)

    def commands(self, paths: StepPaths, inputs: InputFiles) -> list[str]:
        wanted, image = self.wanted, self.expect(paths, inputs).image
        assert image
        platform = ["--platform", wanted.platform] if wanted.platform else []
        argv = ["docker", "pull", *platform, image.tag]
        if wanted.dockerfile:
            dockerfile = paths.path(wanted.dockerfile)
            context = paths.path(wanted.context) if wanted.context else dockerfile.parent
            argv = ["docker", "build", *platform, *(["--no-cache"] if wanted.no_cache else [])]
            for name, value in wanted.build_args.items():
                argv += ["--build-arg", f"{name}={value}"]
            argv += ["-t", image.tag, "-f", str(dockerfile), str(context)]
        return [quoted_words(argv, windows=paths.plan.facts.system == "windows")]

    def execute(self, execution: Execution) -> None:
        wanted, plan, active = self.wanted, execution.paths.plan, execution.active
        spec = self._spec(execution.paths, active.inputs)
        builder = ImageBuilder(plan.facts, execution, execution.cancel)
        missing = self._find(plan, spec)[0] is None
        force = active.options.force and not active.selection.leaves_out(self.step)
        if plan.inputs.offline:
            if missing:
                _load_image(execution, spec.tag)
        elif spec.entries is None:
            if missing:
                builder.pull(spec.tag, wanted.platform)
        elif force or (missing and not self._pull_shared(spec, builder)):
            dockerfile = spec.entries[spec.dockerfile]
            check_dockerfile(dockerfile)
            machine = (plan.facts.docker or plan.facts).machine
            automatic = platform_arguments(dockerfile, wanted.platform, machine)
            if plan.settings(CacheSettings).remote and not plan.settings(Images).registry:
                active.warn(_UNSHARED)
            builder.build(
                spec.entries,
                spec.tag,
                spec.content,
                {**automatic, **wanted.build_args},
                dockerfile=spec.dockerfile,
                nocache=wanted.no_cache,
                platform=wanted.platform or None,
                network_mode=plan.settings(Docker).network or None,
            )
        if (image := images.find(plan.facts, spec.tag)) is None:
            raise NoxyardError(f"The engine stopped before it had {spec.tag}.", "Run this again.")
        builder.check_runs(image, active.record.id)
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

    def _spec(self, paths: StepPaths, inputs: InputFiles) -> ImageSpec:
        wanted = self.wanted
        if wanted.dockerfile is None:
            return ImageSpec(wanted.name)
        dockerfile = paths.path(wanted.dockerfile)
        if not dockerfile.is_file():
            raise NoxyardError(
                f"There is no Dockerfile {dockerfile}.", "Check the image's settings."
            )
        given = {CONTEXT_DOCKERFILE: wanted.dockerfile, **wanted.files}
        digests = {name: inputs.snapshot(paths, ref).digest for name, ref in given.items()}
        entries = {}
        if wanted.context:
            context = paths.path(wanted.context)
            names = context_members(context, dockerfile, inputs.own_folders)
            digests[""] = inputs.hasher.snapshot(context, lambda: names, follow=False).digest
            entries = {name: context / name for name in names}
        for name, ref in given.items():
            entries[name] = top = paths.path(ref).resolve()
            entries |= {
                f"{name}/{e.relative_to(top).as_posix()}": e for e in sorted(top.rglob("*"))
            }
        # Only a Dockerfile from elsewhere needs the rules that hide it, in place of the user's.
        own = CONTEXT_DOCKERFILE
        inside = [name for name, path in entries.items() if path == dockerfile and name != own]
        if inside and not dockerfile.is_symlink():
            del entries[own]
            own = inside[0]
        arguments = sorted(wanted.build_args.items())
        content = digest_of([sorted(digests.items()), arguments, wanted.platform])[:16]
        words = re.findall("[a-z0-9]+", dockerfile.name.lower())
        name = "-".join(word for word in words if word != "dockerfile") or "image"
        tag, registry = f"noxyard/{name}:{content}", paths.plan.settings(Images).registry
        shared_as = images.name_in_registry(tag, registry) if registry and not wanted.tag else ""
        return ImageSpec(wanted.tag or tag, content, entries, shared_as, own)

    def _find(self, plan: Plan, spec: ImageSpec) -> tuple[LocalImage | None, str]:
        """The image that the daemon has, or else why it has none that fits."""
        if (found := images.find(plan.facts, spec.tag)) is None:
            return None, f"the engine has no {spec.tag}"
        if self._machine() not in ("", found.machine):
            return None, f"the engine's {spec.tag} is for {found.machine}"
        if spec.entries and found.content != spec.content:
            return None, f"{spec.tag} was built from something else"
        return found, ""

    def _pull_shared(self, spec: ImageSpec, builder: ImageBuilder) -> bool:
        if not spec.shared_as:
            return False
        try:
            builder.pull(spec.shared_as, self.wanted.platform)
        except NoxyardError as error:
            absent = re.search("manifest unknown|name unknown|not found", error.message, re.I)
            (builder.ctx.log if absent else builder.ctx.warn)(
                f"{error.message} Building it instead."
            )
            return False
        builder.tag(spec.shared_as, spec.tag)
        return True


# A step that pushes an image that noxyard built to the team's registry.


class PushAction(StepAction[PushImage]):
    def describe(self) -> str:
        return f"pushes the image to {self.wanted.registry}"

    def execute(self, execution: Execution) -> Verdict:
        image = execution.active.results[self.wanted.built.root.name].image
        assert image
        name = name_in_registry(image.tag, self.wanted.registry)
        ImageBuilder(execution.paths.plan.facts, execution, execution.cancel).push(image.id, name)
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
        _builder(execution).save(image.tag, archive)
        file = bundle.put(archive, f"images/{name}.tar", keep=False)
        bundle.add(name, [file], holds=image.tag, id=image.id)


def _load_image(execution: Execution, tag: str) -> None:
    entry = needed_entry(execution.paths.plan, _entry_name(tag), f"the image {tag}")
    for file, sha256 in entry["files"].items():
        _builder(execution).load(bundle_of(execution).verified(file, sha256))


def _builder(execution: Execution) -> ImageBuilder:
    return ImageBuilder(execution.paths.plan.facts, execution, execution.cancel)
