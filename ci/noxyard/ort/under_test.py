"""Adds the steps that get the wheel under test: `--wheel`, the checkout's, or the published one."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.version import Version

from noxyard.catalog import nox_call
from noxyard.core.network import lockfile
from noxyard.core.network.access import file_url_path, is_remote, shown
from noxyard.core.network.zips import Archive, open_zip
from noxyard.core.plan import Plan
from noxyard.core.references import UV, Arg, Ref, Unkeyed
from noxyard.core.settings import Packages, absolute
from noxyard.core.steps import Step
from noxyard.errors import NoxyardError
from noxyard.ml import gpu_code
from noxyard.ort import releases, wheels
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.ort.wheels import (
    Expected,
    InstallTarget,
    WheelName,
    choose,
    cuda_of,
    take_file,
    wheels_under,
)

_FORMS = (
    "--wheel takes a file, a folder, a zip, a URL, pypi, pypi:latest, pypi:VERSION, "
    "pypi:NAME==VERSION, git:REV or run:ID."
)
_ANY_PYTHON = tuple(f"3.{minor}{gil}" for gil in ("", "t") for minor in range(10, 20))


@dataclass(frozen=True)
class Wheel:
    """A wheel that a plan gets or builds, and what it needs in order to run."""

    file: Ref
    version: Version
    python: str
    """The Python to install it in."""
    cuda: str = ""
    """The CUDA version that it needs, when CUDA was asked for."""
    image: Step | None = None
    """If the wheel links to the libraries of its build image, the image that it must run in."""
    assumed: bool = False
    """Whether `version` is a guess, because the release is known only after the download."""


def under_test(
    plan: Plan,
    cuda: bool,
    pythons: Callable[[Version], Sequence[str]] | None = None,
    *,
    ref: str | None = None,
    role: str = "The wheel under test",
) -> Wheel:
    """Add the steps that get the wheel under test.

    `pythons` returns the Python versions that are acceptable for a release. `ref` is used in place
    of `--wheel`, and `role` is what the summary calls the wheel. For a second wheel in one plan,
    call this inside `plan.group`.
    """
    finder = _Finder(plan, cuda, pythons or _any_python, role)
    reference = plan.inputs.wheel if ref is None else ref
    has_checkout = plan.has_checkout(ONNXRUNTIME)
    if reference is None:
        # With --build and no checkout, fail: a published wheel must not pass for that build.
        builds = has_checkout or plan.inputs.config.has_choice("build")
        wheel = finder.built() if builds else finder.from_index("")
    else:
        wheel = _named_by(reference, finder)
    if has_checkout and reference is not None and ref is None:
        of_revision = reference.strip().lower().startswith("git:")
        what = "The checkout's working tree" if of_revision else "The checkout"
        plan.note(
            f"{what} is not built: changes to its C++ or CUDA code, or to the Python API "
            "over it, that are not in the wheel go untested."
        )
    if unknown := releases.outside_table(wheel.version):
        plan.note(unknown)
    if cuda:
        gpu_code.check_wheel(plan, wheel.file, wheel.cuda, role)
    return wheel


def _named_by(reference: str, finder: _Finder) -> Wheel:
    """Add the steps that get the wheel that a `--wheel` value names."""
    reference = reference.strip()
    scheme, _, rest = reference.partition(":")
    if not reference:
        raise NoxyardError("--wheel is empty.", _FORMS)
    if scheme.lower() == "pypi":
        return finder.from_index(rest.strip())
    if scheme.lower() == "git" and not rest.startswith("//"):
        return finder.of_revision(rest.strip())
    if scheme.lower() == "run":
        return finder.of_run(rest.strip())
    if is_remote(reference):
        return finder.remote(reference)
    if path := file_url_path(reference):
        reference = str(path)
    elif "://" in reference:
        raise NoxyardError(f"Cannot download {shown(reference)}.", "Use http or https.")
    return finder.local(absolute(reference, finder.plan.inputs.invoked_from))


def checkout_version(plan: Plan) -> Version:
    """Return the checkout's release, without any suffix."""
    text = releases.version(plan, plan.checkout(ONNXRUNTIME))
    return Version(re.split(r"(?<=\d)(?!\.?\d)", text)[0])


def _any_python(version: Version) -> Sequence[str]:
    """Return every Python version, starting with those that the release's pins support."""
    return tuple(dict.fromkeys((*releases.row_for(version).pythons, *_ANY_PYTHON)))


@dataclass(frozen=True)
class _Finder:
    """Adds the steps that get a wheel. It has a method for each place that one can come from.

    `pythons` returns the Pythons that are acceptable for a release, and `role` is what the notes
    call the wheel.
    """

    plan: Plan
    cuda: bool
    pythons: Callable[[Version], Sequence[str]]
    role: str

    def built(self, origin: str = "built from the checkout") -> Wheel:
        from noxyard.ort.builds import steps

        version = checkout_version(self.plan)
        fitting = self._target(version).pythons
        # Prefer the Python that the build sessions use, so that their build tree is reused.
        usual = steps.default_python(self.plan, releases.minor_of(version))
        python = usual if usual in fitting else self._known_python(version)
        built = steps.build_wheel(self.plan, cuda=self.cuda, python=python)
        if built.python not in fitting:
            raise NoxyardError(
                f"The wheel would be built for Python {built.python}, but this session's packages "
                f"for release {version} need {' or '.join(sorted(fitting))}.",
                "Set build.python; with build.deps=system, only smoke takes any Python.",
            )
        cuda = built.cuda or ""
        wheel = self._take(built.wheel, "", version, built.python, cuda, origin)
        return dataclasses.replace(wheel, image=built.image)

    def of_revision(self, revision: str) -> Wheel:
        with self.plan.at_revision(ONNXRUNTIME, revision) as commit:
            return self.built(f"built from commit {commit[:12]}")

    def from_index(self, text: str) -> Wheel:
        from noxyard.core.network.download import Downloads

        request = self._request(text)
        version, plan = request.version, self.plan
        python = self._known_python(version)
        cuda = releases.row_for(version).published_cuda if self.cuda else ""
        origin = "from the package index"
        expected = self._expected(version, python, cuda, origin, request.any_release)
        wanted: tuple[Arg, ...] = request.requirements
        if request.moving:
            found = plan.call(
                "wheel:resolve",
                wheels.resolve,
                *(UV, wanted, expected.target),
                remember=False,
                fetches=request.description,
            )
            wanted = ((found.out / wheels.RESOLVED).text(),)
        step = plan.call(
            "wheel",
            wheels.take,
            *(UV, wanted, expected),
            Unkeyed(plan.inputs.root / lockfile.NAME),
            Unkeyed((plan.settings(Downloads), plan.settings(Packages))),
            shared=True,
            background=True,
            fetches=request.description,
        )
        plan.note(f"{self.role} is {request.description}.")
        return Wheel(step.out.one("*.whl"), version, python, cuda, assumed=request.any_release)

    def _request(self, text: str) -> wheels.IndexRequest:
        project = "onnxruntime-gpu" if self.cuda else "onnxruntime"
        if not text and self.plan.has_checkout(ONNXRUNTIME):
            return wheels.nearest_release(checkout_version(self.plan), project)
        request = wheels.parse_index_ref(text or str(releases.NEWEST.version), project)
        if self.cuda and request.project == "onnxruntime":
            raise NoxyardError(
                "The project onnxruntime has no CUDA provider.",
                f"Use --wheel pypi:onnxruntime-gpu=={request.version}.",
            )
        return request

    def of_run(self, run_id: str) -> Wheel:
        kept = self.plan.earlier_artifacts(run_id)
        files = {
            f"{name}/{path}": folder / path
            for name, folder in kept.items()
            for path in wheels_under(folder)
        }
        if not files:
            raise NoxyardError(
                f"Run {run_id} left no wheel, or it is no longer kept.",
                f"Name a run of a build session; see {nox_call('runs')}.",
            )
        path, name = self._choose(list(files), f"Run {run_id}")
        return self._file(files[path], name, f"run {run_id}", f"run {run_id}")

    def remote(self, url: str) -> Wheel:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise NoxyardError(f"{shown(url)} is not a valid URL.", _FORMS) from None
        checksum = re.fullmatch("sha256=(.*)", parts.fragment)
        sha256 = checksum[1] if checksum else None
        file = unquote(parts.path.rpartition("/")[2])
        is_wheel = file.lower().endswith(".whl")
        if is_wheel:
            name = self._choose([file], shown(url))[1]
            version, file, python = name.version, name.file, self._python_for(name)
        else:
            # The pins are chosen after the download. Only the Python and CUDA are guessed now.
            version, file = self._assumed_version(), "artifact.zip"
            python = self._target(version).pythons[0]
        download = self.plan.download("wheel:download", url, file=file, sha256=sha256)
        origin = f"from {shown(url)}"
        return self._take(download, "", version, python, "", origin, assumed=not is_wheel)

    def local(self, path: Path) -> Wheel:
        if os.path.isdir(path):  # noqa: PTH112 (never raises, whatever was typed)
            found, name = self._choose(list(wheels_under(path)), str(path))
            file = path / found
            return self._file(file, name, file.parent.name, str(file.parent))
        if not os.path.isfile(path):  # noqa: PTH113
            raise NoxyardError(f"There is no {path}.", _FORMS)
        if path.suffix.lower() == ".whl":
            name = self._choose([path.name], str(path))[1]
            return self._file(path, name, path.parent.name, str(path.parent))
        with open_zip(path) as archive:
            member, name = self._choose(archive.matching("*.whl"), str(path))
            cuda = _cuda_inside(archive, member) if self.cuda else ""
        origins = (f"from {path.name}", f"from {path}")
        return self._take(path, member, name.version, self._python_for(name), cuda, *origins)

    def _file(self, path: Path, name: WheelName, short_place: str, place: str) -> Wheel:
        with open_zip(path) as archive:
            cuda = cuda_of(archive)
        commit = _built_from(path)
        origins = (f"from {short_place}{commit}", f"from {place}{commit}")
        return self._take(path, "", name.version, self._python_for(name), cuda, *origins)

    def _take(
        self,
        source: Path | Ref,
        member: str,
        version: Version,
        python: str,
        cuda: str,
        origin: str,
        full_origin: str = "",
        *,
        assumed: bool = False,
    ) -> Wheel:
        """Add the step that copies the wheel and checks it against the plan's assumptions.

        `origin` joins the step's key, so it must hold no absolute path. `full_origin` goes only
        into the summary, and may.
        """
        cuda = (cuda or releases.row_for(version).published_cuda) if self.cuda else ""
        expected = self._expected(version, python, cuda, origin, assumed)
        step = self.plan.call("wheel", take_file, source, member, expected)
        what = f"the one for Python {python}" if assumed else f"release {version}"
        self.plan.note(f"{self.role} is {what}, {full_origin or origin}.")
        return Wheel(step.out.one("*.whl"), version, python, cuda, assumed=assumed)

    def _expected(
        self, version: Version, python: str, cuda: str, origin: str, assumed: bool
    ) -> Expected:
        target = dataclasses.replace(self._target(version), pythons=(python,))
        release = None if assumed else releases.minor_of(version)
        return Expected(target, release, cuda, origin)

    def _choose(self, paths: list[str], place: str) -> tuple[str, WheelName]:
        """Choose a wheel in two rounds: find its release, then a Python that suits that release."""
        anything = self._target(None)
        try:
            version = choose(paths, anything, place)[1].version
        except NoxyardError:
            return choose(paths, self._target(self._assumed_version()), place)
        return choose(paths, self._target(version), place)

    def _known_python(self, version: Version) -> str:
        known, fitting = releases.row_for(version).pythons, self._target(version).pythons
        # The pins were tested with the first Python, so prefer it to nox's own if it is installed.
        tried = known[0] in fitting and self.plan.runner == "host"
        if tried and self.plan.facts.which(f"python{known[0]}"):
            return known[0]
        return next((each for each in fitting if each in known), fitting[0])

    def _assumed_version(self) -> Version:
        """Return the release to assume when no file name says: the checkout's, or the oldest."""
        if self.plan.has_checkout(ONNXRUNTIME):
            return checkout_version(self.plan)
        return releases.OLDEST.version

    def _python_for(self, name: WheelName) -> str:
        return name.python or self._target(name.version).pythons[0]

    def _target(self, version: Version | None) -> InstallTarget:
        """Return where the wheel must run. An installed Python is preferred to a download."""
        if self.plan.runner == "docker":
            system, present = "linux", "3.10" if self.cuda else "3.11"
        else:
            system, present = self.plan.facts.system, self.plan.facts.python
        if self.plan.fixed_python:
            pythons: Sequence[str] = (self.plan.fixed_python,)
        else:
            pythons = self.pythons(version) if version else _ANY_PYTHON
        ordered = sorted(pythons, key=lambda each: each != present)
        return InstallTarget(system, self.plan.facts.machine, tuple(ordered), self.cuda)


def _built_from(wheel: Path) -> str:
    """Return a phrase that names the wheel's commit, if its build's manifest lies beside it."""
    from noxyard.core.records import MANIFEST_NAME, Manifest

    if not (wheel.parent / MANIFEST_NAME).is_file():
        return ""
    made = Manifest.read(wheel.parent)
    listed = {(file.path, file.size) for file in made.files}
    if not made.commit or (wheel.name, wheel.stat().st_size) not in listed:
        return ""
    changes = " with local changes" if made.dirty else ""
    return f", built from commit {made.commit[:12]}{changes}"


def _cuda_inside(archive: Archive, member: str) -> str:
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        file = archive.extract(member, Path(scratch, "wheel"))
        with open_zip(file, label=f"{member} in {archive.label}") as wheel:
            return cuda_of(wheel)
