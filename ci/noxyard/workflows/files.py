"""Turns workflows into YAML files, compares those with the files on disk, and writes them."""

from __future__ import annotations

import difflib
import io
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString, ScalarString

from noxyard.catalog import nox_call
from noxyard.core.files import MIB, read_text, write_atomically
from noxyard.errors import NoxyardError
from noxyard.workflows import azure, github
from noxyard.workflows.declaration import System, Workflow
from noxyard.workflows.project import Project
from noxyard.workflows.site import Native, OneLine, SiteAdditions


def default_folder(system: System, root: Path, noxfile: PurePosixPath) -> Path:
    """Return `ci/SYSTEM` beside the noxfile, a folder that no CI system reads by itself."""
    return root / noxfile.parent / "ci" / system


def render(
    system: System,
    workflows: Sequence[Workflow],
    project: Project,
    sites: Mapping[str, Mapping[str, SiteAdditions]],
    root: Path,
    folder: Path,
) -> Iterator[tuple[Path, str]]:
    """Yield each workflow's file, then the composite action or the template that they share."""
    shared = _shared_folder(system, root, folder, project)
    for workflow in workflows:
        place = (root / workflow.folders.get(system, folder)).resolve()
        by_job = sites[workflow.name]
        if system == "github":
            action = f"./{shared.relative_to(root).as_posix()}"
            rendered = github.render(workflow, project, by_job, action)
        else:
            template = Path(os.path.relpath(shared / "steps.yml", place)).as_posix()
            # A job inside another repository's template must say which repository it means.
            if not place.is_relative_to(root) or any(site.runs_in for site in by_job.values()):
                template = f"/{shared.relative_to(root).as_posix()}/steps.yml@self"
            rendered = azure.render(workflow, project, by_job, template)
        yield place / f"{workflow.name}.yml", yaml_text(rendered)
    if system == "github":
        yield shared / "action.yml", yaml_text(github.composite_action(project))
    else:
        yield shared / "steps.yml", yaml_text(azure.steps_template(project))


def _shared_folder(system: System, root: Path, folder: Path, project: Project) -> Path:
    if not folder.is_relative_to(root):  # A job finds the shared steps in its checkout.
        folder = default_folder(system, root, project.noxfile)
    elif system == "github" and folder.parts[-2:] == (".github", "workflows"):
        folder = folder.with_name("actions")  # Linters take any file in `workflows` for one.
    return folder / project.shared_name


# A rendered workflow as YAML text.

# Texts that YAML 1.1, which some tools still read, takes for booleans or numbers.
_AMBIGUOUS = re.compile(r"y|n|yes|no|on|off|true|false|[-+]?\d[\d_:.]*", re.IGNORECASE)
_RELEASES = dict(github.ACTIONS.values())


def yaml_text(workflow: Native) -> str:
    parts = []
    for key, value in workflow.items():
        if key == "jobs":
            each = (
                [{k: v} for k, v in value.items()]
                if isinstance(value, dict)
                else [[v] for v in value]
            )
            parts.append(
                "jobs:\n" + "\n".join(_dump({key: job}).partition("\n")[2] for job in each)
            )
        else:
            parts.append(_dump({key: value}))
        parts.append("" if key in ("name", "description") else "\n")
    pins = rf"(?m)^[ -]+uses: actions/\S+@({'|'.join(_RELEASES)})$"
    whole = re.sub(pins, lambda found: f"{found[0]} # {_RELEASES[found[1]]}", "".join(parts[:-1]))
    # zizmor asks for `$/` in place of `./`, which actionlint refuses.
    own_action = r"(?m)^ +- uses: \./.*/noxyard[\w-]*$"
    return re.sub(own_action, r"\g<0> # zizmor: ignore[self-repository]", whole)


def _dump(value: Native) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 1 << 16
    yaml.dump(_styled(value), stream)
    return stream.getvalue()


def _styled(value: Any) -> Any:
    """Return a copy, so that a value used twice makes no YAML anchor: Azure has none."""
    if isinstance(value, dict):
        pairs = CommentedMap(
            {k if k.isprintable() else _styled(k): _styled(each) for k, each in value.items()}
        )
        if isinstance(value, OneLine):
            pairs.fa.set_flow_style()
        return pairs
    if isinstance(value, list | tuple):
        items = CommentedSeq(map(_styled, value))
        if (
            all(isinstance(each, str) and each.isprintable() for each in value)
            and len(repr(value)) < 100
        ):
            items.fa.set_flow_style()
        return items
    if not isinstance(value, str) or isinstance(value, ScalarString):
        return value
    if "\n" in value and value.replace("\n", "").isprintable() and value == value.strip() + "\n":
        return LiteralScalarString(value)
    if _AMBIGUOUS.fullmatch(value) or not value.isprintable():
        return DoubleQuotedScalarString(value)
    return value


# Comparing the generated files with those on disk, and updating them.

_NOT_SEARCHED = {".git", ".nox", ".noxyard", "node_modules"}
# A folder with one of these is another repository, an environment, a build tree or a cache.
_FOREIGN_MARKS = {".git", "pyvenv.cfg", "CMakeCache.txt", "CACHEDIR.TAG"}


@dataclass(frozen=True)
class Change:
    path: Path
    old: str | None
    new: str | None
    is_copy: bool = False
    """A user may have copied this left-over file here, so noxyard only reports it."""

    def diff(self, label: str) -> str:
        old, new = ((text or "").splitlines() for text in (self.old, self.new))
        before, after = (label if text else "/dev/null" for text in (self.old, self.new))
        return "\n".join(difflib.unified_diff(old, new, before, after, lineterm=""))


def find_changes(
    bodies: Mapping[Path, str], folders: Collection[Path], root: Path, noxfile: PurePosixPath
) -> list[Change]:
    """Return how the files on disk differ from `bodies`, once those have their header.

    Any other file that `noxfile` generated, in `folders` or anywhere below `root`, is left over.
    """
    call = nox_call("ci")
    if noxfile != PurePosixPath("noxfile.py"):
        call = call.replace("nox ", f"nox -f {noxfile} ", 1)

    def header(path: Path) -> str:
        advice = f"After a change to the settings or a workflow, `{call}`{_ending(path, root)}"
        return f"# Generated by noxyard from {noxfile}. Do not edit.\n# {advice}"

    found = [
        Change(path, _read_own(path, root, noxfile), f"{header(path)}\n{body}")
        for path, body in bodies.items()
    ]
    if foreign := [str(each.path) for each in found if each.old is None and each.path.exists()]:
        raise NoxyardError(
            f"This noxfile did not generate {', '.join(foreign)}, so noxyard will not replace it.",
            "Move or delete it, or set ci.github_dir or ci.azure_dir to another folder.",
        )
    for path, old in generated_files(folders, root, noxfile).items():
        if path not in bodies:
            written_here = path.parent in folders or _ending(path, root) in old
            found.append(Change(path, old, None, is_copy=not written_here))
    return [each for each in found if each.old != each.new]


def generated_files(
    folders: Collection[Path], root: Path, noxfile: PurePosixPath
) -> dict[Path, str]:
    """Return the text of each file that `noxfile` generated in `folders` or below `root`."""
    paths = {*_yaml_files(root, noxfile), *(f for each in folders for f in each.glob("*.yml"))}
    paths.update((root / noxfile.parent).glob("noxyard*-ci.*"))
    return {
        path: text
        for path in sorted(paths)
        if not path.is_symlink() and (text := _read_own(path, root, noxfile))
    }


def _ending(path: Path, root: Path) -> str:
    """Return the end of a generated file's header. It names the file, so that a copy shows."""
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
    return f" rewrites {name}.\n"


def _yaml_files(root: Path, noxfile: PurePosixPath) -> Iterator[Path]:
    for name, subfolders, files in os.walk(root):
        folder = Path(name)
        # A project inside this one, such as noxyard itself, marks its files with the same words.
        if folder != root and (
            _FOREIGN_MARKS & {*subfolders, *files} or (folder / noxfile).exists()
        ):
            subfolders.clear()
            continue
        subfolders[:] = {*subfolders} - _NOT_SEARCHED
        yield from (folder / file for file in files if file.endswith((".yml", ".yaml")))


def apply_changes(stale: Sequence[Change]) -> None:
    for change in stale:
        try:
            if change.new is not None:
                write_atomically(change.path, change.new)
            elif not change.is_copy:
                change.path.unlink()
        except OSError as error:
            raise NoxyardError(
                f"Cannot write {change.path}: {error.strerror}.", "Check the folder."
            ) from None


def _read_own(path: Path, root: Path, noxfile: PurePosixPath) -> str | None:
    """Return the file's text if `noxfile` generated it, or a noxfile that is gone now."""
    try:
        text = read_text(path, limit=8 * MIB)  # Git may have given it other line ends.
    except NoxyardError:
        return None
    if not (mark := re.match(r"# Generated by noxyard from (.+)\. Do not edit\.\n", text)):
        return None
    # In a sparse checkout, a noxfile is missing together with its folder.
    is_gone = (maker := root / mark[1]).parent.exists() and not maker.exists()
    return text if mark[1] == str(noxfile) or (is_gone and _ending(path, root) in text) else None
