"""The five built-in workflows, with the triggers, machines and limits of their originals."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from noxyard import catalog
from noxyard.workflows.declaration import Artifact, Cache, Job, Parameter, Pool, Trigger, Workflow

_WHEEL = "drop-ort-linux-gpu"
_DIFFUSION = "onnxruntime/python/tools/transformers/models/stable_diffusion"
_DAWN_PINS = ".ci/scripts/setup-webgpu-linux-deps.sh"
_NATIVE_CHANGES = Trigger(
    branches=["main", "rel-*"],
    ignore_paths=[
        "docs/**",
        "README.md",
        "CONTRIBUTING.md",
        "BUILD.md",
        "js/web",
        "onnxruntime/core/providers/js",
    ],
)

BIG_MODELS = Workflow(
    "big-models",
    title="Big models",
    push=_NATIVE_CHANGES,
    pull_request=_NATIVE_CHANGES,
    parameters=[
        Parameter("specificArtifact", "Test the wheel of an earlier run, and build none", False),
        Parameter("BuildId", "The id of that run", 0),
        Parameter("UseA100", "Run Llama on any branch", False),
    ],
    earlier_run=("specificArtifact", "BuildId"),
    jobs=[
        Job(
            "build",
            "build_wheel_cuda",
            pool="onnxruntime-Ubuntu2204-AMD-CPU",
            profile="full",
            timeout_minutes=360,  # The original's 120 are too few for a build with an empty ccache.
            caches=[Cache("ccache"), Cache("vcpkg", key_files=["cmake/vcpkg.json"])],
            gives=[_WHEEL],
        ),
        Job(
            "stable_diffusion",
            "stable_diffusion",
            pool="onnxruntime-Linux-GPU-A10-12G",
            profile="full",
            wheel=_WHEEL,
            caches=[
                Cache(
                    "stable_diffusion",
                    key_files=[f"{_DIFFUSION}/pipeline_stable_diffusion.py"],
                    large=True,
                ),
                Cache("clip_model", key_files=[f"{_DIFFUSION}/test/check_image.py"]),
            ],
            gives=[Artifact("generated-image", upload_as="Generated-Image", on_failure=True)],
        ),
        Job(
            "llama2",
            "llama2",
            pool=Pool(
                github=["self-hosted", "Onnxruntime-Linux-GPU-A100-WUS3"],
                azure="Onnxruntime-Linux-GPU-A100-WUS3",
                demands=["WorkFolder -equals /mnt/storage/"],
            ),
            profile="full",
            wheel=_WHEEL,
            timeout_minutes=120,
            secrets={"HF_TOKEN": "HF_TOKEN"},
            only_on=["main", "rel-*"],
            or_if="UseA100",
        ),
        Job("whisper", "whisper", pool="Onnxruntime-Linux-A10-24G", profile="full", wheel=_WHEEL),
    ],
)

_PACKAGES = {
    "enable_linux_cpu": "Linux CPU",
    "enable_linux_gpu": "Linux GPU",
    "enable_windows_cpu": "Windows CPU",
    "enable_windows_gpu": "Windows GPU",
    "enable_mac_cpu": "macOS CPU",
    "enable_linux_arm": "Linux Arm",
    "enable_windows_arm64_qnn": "Windows Arm64 QNN",
    "enable_windows_x64_qnn": "Windows x64 QNN",
}
# The original names no pools. Azure's hosted images, its Macs too, have Intel processors.
_BUILDERS: dict[str, str | Pool] = {
    "linux-x86_64": "ubuntu-24.04",
    "linux-arm64": Pool(github=["ubuntu-24.04-arm"], azure="linux-arm64"),
    "windows-x86_64": "windows-2022",
    "windows-arm64": Pool(github=["windows-11-arm"], azure="windows-arm64"),
    "macos-arm64": Pool(github=["macos-15"], azure="macos-arm64"),
    "macos-x86_64": Pool(github=["macos-15-intel"], azure="macos-15"),
}
_PYPI, _TEST_PYPI = "https://upload.pypi.org/legacy/", "https://test.pypi.org/legacy/"
_PACKAGING_PARAMETERS = [
    *(
        Parameter(toggle, f"Build the {wheels} wheels", True, setting=f"package.{toggle}")
        for toggle, wheels in _PACKAGES.items()
    ),
    Parameter(
        "build_py_parameters",
        "More arguments for build.py",
        "--use_azure",
        setting="package.build_py_parameters",
    ),
    Parameter(
        "cmake_build_type",
        "The CMake build type of the Linux wheels",
        "Release",
        setting="package.cmake_build_type",
        choices=["Debug", "Release", "RelWithDebInfo", "MinSizeRel"],
    ),
]
_PUBLISHING_PARAMETERS = [
    Parameter("publish", "Publish the wheels, after an approval", False),
    # A menu, since the job's credentials go to this address.
    Parameter(
        "index",
        "Where to publish; only TestPyPI, unless from a branch rel-* or a tag v*",
        _PYPI,
        setting="release.repository_url",
        choices=[_PYPI, _TEST_PYPI],
    ),
    Parameter(
        "partial", "Publish even if some wheels are turned off", False, setting="release.partial"
    ),
]
_GATHERED: dict[str, bool | str] = {"release.dist": "{incoming}", "release.require_origin": True}


def _py_packaging(machines: Iterable[str], can_publish: bool) -> Workflow:
    builders = [
        Job(
            re.sub(r"\W", "_", machine),
            "package",
            pool=_BUILDERS.get(machine, machine),
            profile="full",
            legs=("legs", machine),
            settings={"package.legs": "{leg.id}", "package.build_number": "{leg.build_number}"},
            submodules="recursive",
            # A hosted runner stops after six hours, so the CUDA builders are self-hosted.
            timeout_minutes=480 if machine.endswith("-cuda") else 360,
            shared_cache=False,
            gives=["wheel-{leg.id}"],
        )
        for machine in dict.fromkeys([*_BUILDERS, *machines])
    ]
    matrix = Job("legs", "package_matrix", pool="ubuntu-24.04", profile="full", reports=False)
    check = Job(
        "release_check",
        "release_check",
        pool="ubuntu-24.04",
        profile="full",
        takes=["wheel-*"],
        settings=_GATHERED,
        shared_cache=False,
        gives=["release"],
    )
    publish = Job(
        "publish",
        "publish",
        pool="ubuntu-24.04",
        profile="full",
        needs=["release_check"],
        only_if="publish",
        only_on=["rel-*"],
        only_on_tags=["v*"],
        or_with={"index": _TEST_PYPI},
        approval="pypi",
        identity=True,
        takes=["wheel-*", "release"],
        settings={
            **_GATHERED,
            "release.approved": "{incoming}/release",
            "release.trusted_publishing": "{identity}",
            "release.attestations": "{identity}",
        },
        timeout_minutes=240,
        shared_cache=False,
    )
    parameters, jobs = _PACKAGING_PARAMETERS, [matrix, *builders, check]
    if can_publish:
        parameters, jobs = [*parameters, *_PUBLISHING_PARAMETERS], [*jobs, publish]
    return Workflow("py-packaging", jobs, title="Python packaging", parameters=parameters)


WEBGPU_NATIVE = Workflow(
    "webgpu-native",
    title="Test WebGPU Native (Dawn)",
    push=Trigger(branches=["main", "release/*"], tags=["ciflow/nightly/*"]),
    schedule=["0 2 * * *"],
    concurrency="${{ github.workflow }}--${{ github.event.pull_request.number || github.sha }}"
    "-${{ github.event_name == 'workflow_dispatch' }}",
    jobs=[
        Job(
            "webgpu_native",
            "webgpu_native",
            pool=Pool(github=["linux.4xlarge.memory"], azure="linux.4xlarge.memory"),
            profile="full",
            submodules="recursive",
            timeout_minutes=150,
            caches=[Cache(name, key_files=[_DAWN_PINS]) for name in ("dawn-*", "swiftshader-*")],
        )
    ],
)

GENAI_DIRECTML = Workflow(
    "genai-directml",
    title="Windows DirectML x64 Build",
    push=Trigger(branches=["main", "rel-*"]),
    pull_request=Trigger(),
    concurrency="${{ github.workflow }}-${{ github.head_ref || github.run_id }}",
    jobs=[
        Job(
            "directml",
            "directml",
            pool=Pool(
                github=["self-hosted", "1ES.Pool=onnxruntime-genai-Win2022-GPU-A10"],
                azure="onnxruntime-genai-Win2022-GPU-A10",
            ),
            profile="full",
            python="3.11",
            submodules=True,
            timeout_minutes=360,
        )
    ],
)

MIGRAPHX_BENCHMARK = Workflow(
    "migraphx-benchmark",
    title="MIGraphX Benchmark standalone/provider",
    manual=False,
    reusable=True,
    parameters=[
        Parameter("rocm_version", "The ROCm release", setting="bench.rocm_version"),
        Parameter(
            "script_repo",
            "The repository with the Dockerfile and scripts",
            setting="bench.script_repo",
            repository=True,
        ),
        Parameter("result_path", "The folder for raw results", setting="bench.result_path"),
        Parameter(
            "result_repo",
            "The repository that keeps the history",
            setting="bench.result_repo",
            repository=True,
        ),
    ],
    jobs=[
        Job(
            "benchmark",
            "migraphx_bench",
            pool="performance",
            profile="full",
            timeout_minutes=360,
            secrets={"gh_token": "BENCH_GIT_TOKEN"},
            gives=[Artifact(name, on_failure=True) for name in ("bench-report", "bench-result")],
        )
    ],
)


def built_in(release_machines: Iterable[str], sessions: Collection[str]) -> list[Workflow]:
    """Return the five workflows, for a noxfile with these sessions.

    `py-packaging` gets a job for each machine that builds release wheels, and its job `publish`
    where the noxfile has that session.
    """
    packaging = _py_packaging(release_machines, catalog.nox_name("publish") in sessions)
    workflows = [BIG_MODELS, packaging, WEBGPU_NATIVE, GENAI_DIRECTML, MIGRAPHX_BENCHMARK]
    # A session of the noxfile may have taken a built-in one's name, and is not what a job means.
    return [
        replace(
            each, jobs=[replace(j, sessions=catalog.nox_name(str(j.sessions))) for j in each.jobs]
        )
        for each in workflows
    ]
