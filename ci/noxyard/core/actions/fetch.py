"""Downloads, images and clones: their way into a bundle, and out of it under `--offline`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from noxyard.core.actions.execution import Execution
from noxyard.core.actions.paths import InputFiles, StepPaths
from noxyard.core.files import move, remove_tree, walk
from noxyard.core.network import lockfile
from noxyard.core.plan import Inputs
from noxyard.core.references import Content, Joined, Ref, substitute
from noxyard.core.runners.images import ImageBuilder
from noxyard.core.steps import Call
from noxyard.core.store.bundle import Bundle
from noxyard.core.store.hashing import digest_of
from noxyard.core.verdict import Verdict
from noxyard.errors import NoxyardError


def entry_of(inputs: Inputs, name: str) -> dict[str, Any]:
    return Bundle(inputs.bundle).entry(name) if inputs.bundle else {}


def download_name(paths: StepPaths, files: InputFiles) -> str:
    """What a bundle calls a step's output. A key would not do: it holds facts of this machine."""

    def plain(each: Any) -> Any:
        if isinstance(each, Content | Joined):
            return paths.text(each, plain)
        if isinstance(each, Ref) and (found := each.root.snapshot(each.only(), paths, files)):
            return found.digest
        return type(each).__name__

    call = paths.step.action
    assert isinstance(call, Call)
    arguments = repr(substitute((call.args, paths.step.reads), plain))
    return f"download-{digest_of([call.function.__qualname__, arguments])[:16]}"


def image_name(tag: str) -> str:
    return f"image-{digest_of(tag)[:16]}"


def clone_name(inputs: Inputs, clone: Path) -> str:
    return f"source-{clone.relative_to(inputs.cache_dir / 'sources').parts[0]}"


def keep_download(execution: Execution, step: str) -> None:
    bundle, results = bundle_of(execution), execution.active.results
    name = download_name(results.paths(results.plan[step]), execution.active.inputs)
    folder, entry = results[step].folder, results[step].entry
    files = []
    for each in walk(folder):
        execution.cancel.check()
        if (folder / each).is_file():
            files.append(bundle.put(folder / each, f"downloads/{name}/{each}"))
    verdict = entry and entry.verdict and entry.verdict.summary
    holds = execution.active.options.call.secrets.mask(results.plan[step].fetches)
    private = entry.private if entry else ""
    bundle.add(name, files, holds=holds, verdict=verdict, private=private)


def restore_download(execution: Execution) -> Verdict | None:
    paths, inputs = execution.paths, execution.paths.plan.inputs
    name = download_name(paths, execution.active.inputs)
    entry, bundle = _needed(execution, name, paths.step.fetches), bundle_of(execution)
    bundle.unpack(entry["files"], f"downloads/{name}", execution.out)
    execution.log(f"Took {paths.step.fetches} from {bundle.folder}.")
    unknown = f"{paths.step.fetches}, since its bundle does not say that it is public"
    if reason := entry.get("private", unknown):
        execution.keep_private(str(reason))
    if recheck := paths.step.recheck:
        if recheck.function(*paths.values(recheck.args)):  # As the first download would have.
            lockfile.adopt(inputs.root / lockfile.NAME, bundle.folder / lockfile.NAME)
        if reason := recheck.function(*paths.values(recheck.args)):
            raise NoxyardError(
                f"The bundle's copy of {paths.step.fetches} will not do: {reason}.",
                f"Repeat the --prefetch with this project's {lockfile.NAME}.",
            )
    return Verdict(True, str(entry["verdict"])) if entry.get("verdict") else None


def keep_image(execution: Execution, step: str) -> None:
    bundle, image = bundle_of(execution), execution.active.results[step].image
    assert image
    name = image_name(image.tag)
    if bundle.entry(name).get("id") != image.id:
        archive = execution.tmp / "image.tar"
        _builder(execution).save(image.tag, archive)
        file = bundle.put(archive, f"images/{name}.tar", keep=False)
        bundle.add(name, [file], holds=image.tag, id=image.id)


def load_image(execution: Execution, tag: str) -> None:
    for file, sha256 in _needed(execution, image_name(tag), f"the image {tag}")["files"].items():
        _builder(execution).load(bundle_of(execution).verified(file, sha256))


def keep_clone(execution: Execution, clone: Path) -> None:
    import tarfile

    bundle, name = bundle_of(execution), clone_name(execution.paths.plan.inputs, clone)
    # git keeps each remote's URL there, and a token may stand in place of its user's name.
    configs = {
        f"./{each.relative_to(clone).as_posix()}"
        for each in clone.glob(".git/**/config")
        if each.is_file()
    }
    with tarfile.open(archive := execution.tmp / "clone.tar", "w") as tar:
        tar.add(clone, ".", filter=lambda each: None if each.name in configs else each)
        for config in sorted(configs):
            text = execution.active.options.call.secrets.mask(
                os.fsdecode((clone / config).read_bytes())
            )
            (masked := execution.tmp / "config").write_bytes(os.fsencode(text))
            tar.add(masked, config)
    bundle.add(name, [bundle.put(archive, f"sources/{name}.tar", keep=False)])


def restore_clone(inputs: Inputs, clone: Path) -> None:
    """Put the bundle's clone in the cache, if it has one that is not there yet."""
    import tarfile

    for file, sha256 in entry_of(inputs, clone_name(inputs, clone)).get("files", {}).items():
        assert inputs.bundle
        taken = clone / ".git" / f"noxyard-bundle-{str(sha256)[:16]}"
        if taken.exists():
            return
        remove_tree(partial := clone.with_name(f".{clone.name}.partial"))
        try:
            with tarfile.open(Bundle(inputs.bundle).verified(file, sha256)) as tar:
                tar.extractall(partial, filter="data")
        except tarfile.TarError as error:
            raise NoxyardError(f"Cannot unpack {file}: {error}.", "Use --source.") from None
        remove_tree(clone)
        move(partial, clone)
        taken.touch()


def bundle_of(execution: Execution) -> Bundle:
    folder = execution.paths.plan.inputs.bundle
    assert folder
    return Bundle(folder)


def _needed(execution: Execution, name: str, what: str) -> dict[str, Any]:
    plan = execution.paths.plan
    if not (entry := entry_of(plan.inputs, name)):
        command = plan.inputs.prefetch_command(plan.session, plan.profile)
        raise NoxyardError(
            f"--offline has nowhere to take {what} from.",
            f"On a machine with a network: {command}",
        )
    return entry


def _builder(execution: Execution) -> ImageBuilder:
    return ImageBuilder(execution.paths.plan.facts, execution, execution.cancel)
