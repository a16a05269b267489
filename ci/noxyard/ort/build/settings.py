"""What users may set about any build of ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Literal

from noxyard.core.settings import VERSION, Image, Recorded, Settings
from noxyard.errors import NoxyardError

# The steps have to know these, so they cannot arrive as extra arguments.
_OWN_FLAGS = {
    "--config": "Set build.config.",
    "--build_dir": "The tree is kept in the work folder: move that with --workdir.",
}


class Build(Settings, table="build"):
    """How ONNX Runtime is built, in every session that builds it."""

    config: Literal["Release", "RelWithDebInfo", "MinSizeRel", "Debug"] = "Release"
    """The build type."""
    python: str = ""
    """The wheel's Python, as a version or a path; by default the release's, or nox's own."""
    deps: Literal["vcpkg", "fetch", "system"] = "vcpkg"
    """Who supplies the libraries: vcpkg, CMake's downloads, or the distribution (no network)."""
    args: tuple[str, ...] = ()
    """More arguments for build.py."""
    defines: Mapping[str, str] = field(default_factory=dict)
    """More CMake variables."""
    java: bool | None = None
    """Build the Java bindings too; by default, only where the pipeline does."""
    tools: tuple[str, ...] = (
        "cmake==3.31.6",
        "flatbuffers==25.2.10",
        "ninja==1.11.1.4",
        "numpy>=2,<3",
        "packaging==24.2",
        "setuptools==78.1.1",
        "wheel==0.45.1",
    )
    """The Python packages that build.py runs with, unless `deps` is `system`."""

    cuda: str = ""
    """The CUDA version, such as `12.8`; by default, the release's."""
    cuda_home: str = ""
    """The toolkit's folder where the build runs; by default, it is looked for."""
    cudnn_home: str = ""
    """cuDNN's folder; by default, `cuda_home`."""
    architectures: tuple[str, ...] = ("75", "86")
    """CUDA architectures; `native` means those of this machine's GPUs."""

    image: Image = Image()
    """The image to build in; by default, one of noxyard's Dockerfiles on a public base."""
    checkout_dockerfile: bool = False
    """Use the checkout's own Dockerfile, with the build arguments of ONNX Runtime's CI."""
    gcc: str = ""
    """The GCC version in noxyard's image; by default, the release's."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """Folders that the container may read, by their path there, such as `/data/onnx`."""

    jobs: int | None = None
    """Parallel jobs; by default, as many as the CPUs and the memory allow."""
    nvcc_threads: int | None = None
    """Threads of each nvcc; by default, as many as the remaining memory allows."""
    timeout_minutes: float = 720
    """How long build.py may take. A cold CUDA build takes many hours on a small machine."""

    ccache: bool = True
    """Keep compiled objects in ccache."""
    ccache_gib: int = 20
    """How large the local ccache may grow."""
    ccache_remote: str = ""
    """A `redis://` or `http://` ccache store. Put one with a password in CCACHE_REMOTE_STORAGE."""
    fast_linker: bool = True
    """On Linux, link with mold or lld where there is one. A release leg never does."""
    compress_wheel: bool = False
    """Compress the wheel, which is slow. A release leg's always is."""
    pack_tree: bool = False
    """Also leave the pruned build tree, with perms.txt, as an artifact."""

    _recorded = Recorded(
        without=("jobs", "nvcc_threads", "ccache*", "*_home", "mounts"),
        texts={"architectures": r"[\w.;-]+", "cuda": VERSION, "gcc": VERSION, "python": VERSION},
    )

    def __post_init__(self) -> None:
        for name in ("jobs", "nvcc_threads", "timeout_minutes", "ccache_gib"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise NoxyardError(f"build.{name} is {value}.", "It must be more than 0.")
        _expect("python", self.python, r"3\.\d+t?|.*[/\\].*", "3.12 or /usr/bin/python3.12")
        _expect("cuda", self.cuda, r"\d+\.\d+", "12.8")
        _expect("gcc", self.gcc, r"\d+", "12")
        for name in self.defines:
            _expect("defines", name or "=", r"[^-=\s][^=\s]*", "CMAKE_CXX_FLAGS, with no -D")
        for target in self.mounts:
            _expect("mounts", target or ".", r"/[^/].*", "/data/onnx")
        if not self.architecture_list:
            raise NoxyardError("build.architectures is empty.", "Write it as 75,86 or native.")
        for each in self.architecture_list:
            form = r"\d{2,3}[af]?(-real|-virtual)?|native|all|all-major"
            _expect("architectures", each, form, "75,86 or native")
        self._check_args()
        self._check_remote()

    @property
    def architecture_list(self) -> list[str]:
        """In CMake's spelling, also when given as `75;86`, `8.6` or `sm_86`."""
        words = re.findall(r"[^;,\s]+", " ".join(self.architectures).lower())
        return [word.removeprefix("sm_").replace(".", "") for word in words]

    def _check_args(self) -> None:
        for argument in self.args:
            if re.match(r"--[\w-]+\s", argument):
                raise NoxyardError(
                    f"build.args has several arguments in one item: {argument[:80]!r}.",
                    'Write them as a list: ["--one", "--two", "value"].',
                )
            if (flag := argument.partition("=")[0]) in _OWN_FLAGS:
                raise NoxyardError(f"build.args cannot hold {flag}.", _OWN_FLAGS[flag])
        if self.args and not self.args[0].startswith(("--", "@")):
            raise NoxyardError(
                f"build.args starts with {self.args[0][:80]!r}, which is no flag of build.py.",
                "CMake variables go in build.defines.",
            )

    def _check_remote(self) -> None:
        if re.search(r"://[^/\s]*@|bearer-token", self.ccache_remote):
            raise NoxyardError(
                "build.ccache_remote holds a login, and settings are shown and recorded.",
                "Put the whole address in the variable CCACHE_REMOTE_STORAGE instead.",
            )
        form = r"(redis|redis\+unix|http|file):.+"
        _expect("ccache_remote", self.ccache_remote, form, "redis://HOST or http://HOST/PATH")


def _expect(name: str, value: str, form: str, example: str) -> None:
    if value and not re.fullmatch(form, value, re.ASCII):
        raise NoxyardError(f"build.{name} cannot be {value[:80]!r}.", f"Write it as {example}.")
