"""The `bench` table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path, PurePosixPath
from typing import Literal

from noxyard.core.settings import Location, Recorded, Settings
from noxyard.errors import NoxyardError
from noxyard.ort.runtime import BenchProvider


class Bench(Settings, table="bench"):
    """What `migraphx_bench` measures, where results are kept, and how `bench_report` judges."""

    models: tuple[Location, ...] = (
        Location("google-bert/bert-base-cased"),
        Location("google-bert/bert-large-uncased"),
        Location("distilbert/distilgpt2"),
    )
    """The text models to time. Each is a folder, or a hub id as `OWNER/NAME[@REVISION]`."""
    batch_sizes: tuple[int, ...] = (1, 32)
    """The batch sizes to time."""
    sequence_lengths: tuple[int, ...] = (32, 384)
    """The sequence lengths to time."""
    providers: tuple[BenchProvider, ...] = ("migraphx",)
    """The execution providers to time. ONNX Runtime has no `rocm` from 1.23 on."""
    precision: Literal["fp16", "fp32"] = "fp16"
    """The precision on a GPU. The CPU always runs fp32."""
    test_times: int = 100
    """The number of inferences that each case's mean latency is taken over."""
    threads: int = 0
    """The number of intra-op threads, or 0 for one on each physical core."""
    standalone: bool = True
    """Also time MIGraphX without ONNX Runtime, if the image has `migraphx-driver`."""
    timeout_s: float = 4 * 3600
    """The time limit of each measuring step."""

    rocm_version: str = ""
    """The ROCm release of the base image. It defaults to 7.2.4, or to 5.2 with `script_repo`."""
    base_image: str = ""
    """Another base for the daily benchmark image, such as a newer `rocm/pytorch`."""
    build_args: Mapping[str, str] = field(default_factory=dict)
    """More Docker build arguments for the daily image, such as `ORT_WHEELS`."""
    keep_images: int = 3
    """How many of the daily images to keep, including today's."""
    devices: tuple[str, ...] = ("/dev/dri", "/dev/kfd")
    """The device files that are passed to the container."""
    groups: tuple[str, ...] = ("video",)
    """The groups that the container's user joins."""

    script_repo: Location = Location("")
    """The folder or git URL of a team's own benchmark scripts, which replace noxyard's."""
    script_ref: str = ""
    """The branch, tag or commit of `script_repo`, if not its default branch."""
    script_python: str = "python3"
    """The Python on the host that runs the two report scripts of `script_repo`."""
    script_statuses: tuple[int, ...] = (0, 2)
    """The exit statuses of the team's benchmark script with which its results are accepted."""
    result_path: Path | None = None
    """The folder for the team's raw output. It defaults to `bench-raw` in the work folder."""

    results: Path | None = None
    """The folder of earlier results. It defaults to `bench-results` in the work folder."""
    machine: str = ""
    """A name for this hardware. Runs with the same name are compared, whatever their CPU and GPU.
    """
    result_repo: Location = Location("")
    """A git repository to push results to, and to read the other machines' results from."""
    result_branch: str = ""
    """The branch of `result_repo`, if not its default branch."""
    result_folder: str = "noxyard-history"
    """The folder in `result_repo` that holds the results."""
    token_variable: str = "BENCH_GIT_TOKEN"
    """The environment variable with a token for both repositories. If it is empty, git's own
    credentials are used."""

    min_change: float = 0.03
    """The smallest change in latency that counts, as a fraction, however quiet the history is."""
    busy_above: float = 0.2
    """A run is marked busy when other work took more than this share of the CPU or the GPU."""
    fail_on: tuple[Literal["regressed", "missing", "inconclusive"], ...] = ("regressed",)
    """The verdicts that fail the session. With `[]`, none does."""
    accept: tuple[str, ...] = ()
    """Patterns for the changed cases whose new latency `bench_report` accepts as the baseline."""

    _recorded = Recorded(without=("keep_images", "result*", "machine", "accept", "token_*"))

    def __post_init__(self) -> None:
        for name in ("models", "batch_sizes", "sequence_lengths", "providers"):
            values = getattr(self, name)
            if not values or len(set(values)) < len(values):
                raise NoxyardError(
                    f"bench.{name} is empty or has a repeat.", "List each value once."
                )
        for name in ("batch_sizes", "sequence_lengths", "test_times", "keep_images"):
            value = getattr(self, name)
            if min(value if isinstance(value, tuple) else [value]) < 1:
                raise NoxyardError(f"bench.{name} is below 1.", "Use 1 or more.")
        for name, fits in (
            ("min_change", 0 <= self.min_change < 1),
            ("busy_above", 0 <= self.busy_above <= 1),
        ):
            if not fits:
                raise NoxyardError(
                    f"bench.{name} is {getattr(self, name)}.", "Give a fraction: 0.05 for 5%."
                )
        folder = PurePosixPath(self.result_folder)
        if not re.fullmatch(r"\.|\w[\w. -]*(/\w[\w. -]*)*/?", self.result_folder):
            raise NoxyardError(
                f"bench.result_folder is {self.result_folder!r}.",
                "Name a folder inside the repository, or `.` for its top.",
            )
        if self.script_repo and not folder.parts:
            raise NoxyardError(
                "The scripts of bench.script_repo write to the top of the result repository.",
                "Set bench.result_folder to a folder of its own.",
            )


LITE = Bench(
    models=(Location("sentence-transformers/all-MiniLM-L6-v2"),),
    batch_sizes=(1, 2),
    sequence_lengths=(16, 64),
    providers=("cpu",),
    standalone=False,
)


def model_names(models: tuple[Location, ...]) -> list[str]:
    """Return each model's name in the results: the last part of its id or its path."""
    names = [
        each.path.name if each.path else each.partition("@")[0].rstrip("/").rpartition("/")[2]
        for each in models
    ]
    for name in names:
        if not re.fullmatch(r"\w[\w.-]{0,89}", name, re.ASCII) or names.count(name) > 1:
            raise NoxyardError(
                f"{name!r} cannot name a model in the results.",
                "The last part of each of bench.models must be unique, in letters, digits, . _ -",
            )
    return names


def git_url(cfg: Bench, key: str) -> str:
    """Return the repository that the setting `key` names, checked before a plan or log shows it."""
    from noxyard.core.network.git import checked_url

    location: Location = getattr(cfg, key)
    if not location.path and ":" not in location:
        raise NoxyardError(
            f"bench.{key} is {str(location)!r}, which is neither a folder nor a git URL.",
            "Write a repository on GitHub as https://github.com/OWNER/NAME.",
        )
    return checked_url(str(location))
