"""Which GPU a step gets, and whether the code fits it."""

import json
import os
import runpy
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from noxyard import Image, Needs, NoxyardError, Verdict
from noxyard.core.facts import Facts
from noxyard.core.gpus import Gpu, GpuCode
from noxyard.ml import gpu_code
from noxyard.ort import runtime
from tests.support.nvidia import A10, H100, install_gpus, install_toolkit, program

pytestmark = pytest.mark.needs("posix")
PTX, ELF = 1, 2


def passes():
    return Verdict(True, "It ran.")


@pytest.mark.parametrize(
    ("chosen", "uuids"),
    [
        (None, ["GPU-aaaa1111", "GPU-bbbb2222"]),
        ("0", ["GPU-bbbb2222"]),
        ("1, 0", ["GPU-aaaa1111", "GPU-bbbb2222"]),
        ("GPU-aa", ["GPU-aaaa1111"]),
        ("0,-1,1", ["GPU-bbbb2222"]),
        ("MIG-cccc", ["MIG-cccc"]),
        *((hides_all, []) for hides_all in ("", "2", "-1", "GPU-", "NoDevFiles")),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(tmp_path, monkeypatch, chosen, uuids):
    listing = (
        "GPU 0: NVIDIA A10 (UUID: GPU-bbbb2222)\nGPU 1: NVIDIA H100 (UUID: GPU-aaaa1111)\n"
        "  MIG 1g.10gb     Device  0: (UUID: MIG-cccc)\n"
    )
    install_gpus(tmp_path, monkeypatch, A10, H100, listing=listing)
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    facts = Facts()
    assert [gpu.uuid for gpu in facts.gpus] == uuids
    assert list(facts.chosen_gpus) == ([] if chosen is None else uuids)
    if chosen == "MIG-cccc":
        assert (facts.gpus[0].memory, facts.gpus[0].capability) == (10**10, "9.0")


def test_an_old_driver_and_shared_memory_are_understood(tmp_path, monkeypatch):
    columns = "name|memory.total|memory.free|driver_version|uuid"
    install_gpus(tmp_path, monkeypatch, "Old|[N/A]|[N/A]|470.82|GPU-1", columns=columns)
    assert Facts().gpus == (Gpu("Old", Facts().memory, "470.82", "", "GPU-1", None),)


def test_the_chosen_gpu_is_in_the_key_and_is_judged_by_free_memory(desk, monkeypatch):
    def model(plan):
        plan.gate("run", passes, needs=Needs(gpu=True, gpu_memory_gib=20))

    def run_on(chosen):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
        return desk.run(model)

    install_gpus(desk.folder, monkeypatch, H100, A10)
    assert [run_on(each).ran for each in "001"] == [["run"], [], ["run"]]
    assert "CUDA_VISIBLE_DEVICES=2 leaves no GPU to use" in run_on("2").record.error
    install_gpus(desk.folder, monkeypatch, H100.replace("81000", "2048").replace("65", "99"), A10)
    error = run_on("0").record.error
    assert "2.0 GiB of its 79.6 GiB free, and 20 GiB are needed" in error
    assert "set CUDA_VISIBLE_DEVICES=1" in error
    install_gpus(desk.folder, monkeypatch, H100, A10.replace("22500", "1"))
    assert run_on("1").status == "passed", "a step that is skipped needs no room"


@pytest.mark.needs("docker")
def test_the_docker_engine_is_asked_for_the_chosen_gpu_alone(desk, monkeypatch):
    import docker

    def model(plan):
        image = plan.image("image", Image(name="debian:bookworm-slim"), required=True)
        plan.run("run", "true", image=image, needs=Needs(gpu=True))

    def watched(api, config, *more, **options):
        asked.extend(config["HostConfig"].get("DeviceRequests") or ())
        return create(api, config, *more, **options)

    asked, create = [], docker.APIClient.create_container_from_config
    monkeypatch.setattr(docker.APIClient, "create_container_from_config", watched)
    install_gpus(desk.folder, monkeypatch, H100, A10)
    program(desk.folder / "gpu-bin/nvidia-ctk", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    step = desk.run(model)["run"]
    assert [each["DeviceIDs"] for each in asked] == [["GPU-bbbb2222"]]
    assert "device=GPU-bbbb2222" in step.command
    assert step.status == "failed", "the engine has no such GPU"


@pytest.mark.parametrize(
    ("cuda", "machine_code", "ptx", "capability", "driver", "outcome"),
    [
        ("12.8", ("75", "86"), (), "8.9", "535.1", None),
        ("11.8", ("75", "86"), ("75", "86"), "9.0", "580.1", "will compile its PTX"),
        ("12.8", ("75", "86"), (), "9.0", "580.1", "no PTX for that GPU either"),
        ("12.8", ("75", "86"), ("86",), "8.0", "580.1", "no PTX for that GPU either"),
        ("12.8", ("75", "86"), ("86",), "9.0", "550.1", "PTX needs driver 570"),
        ("13.0", ("90",), (), "9.0", "570.1", "needs driver 580 or newer"),
        ("13.0", (), (), "7.0", "580.1", "no longer supports"),
        ("13.0", (), (), "9.0", "580.1", None),
        ("", (), (), "", "[N/A]", None),
        ("12.2", ("90a",), ("90a",), "9.0", "580.1", None),
        ("12.2", ("90a",), ("90a",), "12.0", "580.1", "no PTX for that GPU either"),
        ("13.0", ("100a", "120a"), ("120",), "10.3", "580.1", "no PTX for that GPU either"),
        ("13.0", ("100a", "120a"), ("120",), "12.1", "580.1", "will compile its PTX"),
        ("13.0", ("100f",), ("100f",), "10.3", "580.1", None),
        ("13.0", ("100f",), ("100f",), "12.0", "580.1", "no PTX for that GPU either"),
    ],
)
def test_nvidia_s_rules(cuda, machine_code, ptx, capability, driver, outcome):
    misfit = GpuCode("It", cuda, machine_code, ptx).misfit(Gpu("G", 0, driver, capability))
    assert (misfit is None) if outcome is None else (outcome in misfit.message)
    assert not misfit or misfit.fatal == ("will compile" not in outcome)


def test_a_build_is_compared_before_it_starts(desk, monkeypatch):
    install_gpus(desk.folder, monkeypatch, H100)

    def run(*options, adds_ptx=False, gpu=True):
        def build(plan):
            gpu_code.check_build(plan, ["75", "86"], "12.8", adds_ptx=adds_ptx)
            plan.gate("run", passes, needs=Needs(gpu=gpu))

        return desk.run(build, *options).record

    assert "no machine code for this NVIDIA H100 80GB HBM3 (sm_90): it has 75, 86" in run().error
    for record in (run(adds_ptx=True), run(gpu=False)):
        assert record.status == "passed"
        assert "build.architectures=native" in record.warnings[0]
    assert run("--set", "gpu.check=false").status == "passed"


def fatbin(*entries):
    body = b"".join(
        struct.pack("<HHIQ12xI8xQ", kind, 0x101, 64, 40, architecture, 0x11).ljust(104, b"\7")
        for kind, architecture in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def test_architectures_are_found_however_the_library_is_cut():
    stray = fatbin()[:8] + b"\xff" * 50
    data = b"x" * 33 + stray + fatbin((ELF, 75), (PTX, 86)) + b"\0" * 8 + fatbin((ELF, 90)) + b"end"
    for size in range(1, 130):
        chunks = (data[at : at + size] for at in range(0, len(data), size))
        assert list(gpu_code.fatbin_entries(chunks)) == [(ELF, "75"), (PTX, "86"), (ELF, "90")]


@pytest.mark.parametrize(
    ("entries", "status", "warned"),
    [([(ELF, 90)], "passed", 0), ([(ELF, 86), (PTX, 86)], "passed", 1), ([(ELF, 86)], "failed", 0)],
)
def test_a_wheel_that_cannot_run_stops_the_later_steps(desk, monkeypatch, entries, status, warned):
    install_gpus(desk.folder, monkeypatch, H100)
    with zipfile.ZipFile(file := desk.folder / "a.whl", "w") as wheel:
        wheel.writestr("onnxruntime/capi/libonnxruntime_providers_cuda.so", fatbin(*entries))

    def tested(plan):
        gpu_code.check_wheel(plan, file, "12.8", "The wheel")
        plan.gate("convert", passes)

    run = desk.run(tested)
    assert (run.status, len(run.record.warnings)) == (status, warned)
    assert run.statuses["convert"] == ("ran" if status == "passed" else "blocked")


def test_torch_without_code_for_blackwell_is_refused(desk, monkeypatch):
    install_gpus(desk.folder, monkeypatch, "NVIDIA B200|183359|183000|580.65.06|GPU-1|10.0")

    def pinned(plan):
        gpu_code.check_torch(plan.environment("environment", "3.11", ["torch"]), "cu126")
        plan.gate("run", passes, needs=Needs(gpu=True))

    assert "torch's cu126 build has no machine code for" in desk.run(pinned).record.error
    found = {"format": 1, "version": "2.6.0", "cuda": "12.6", "architectures": "sm_86 sm_90a"}
    with pytest.raises(NoxyardError, match=r"torch 2\.6\.0 has no machine code .* 86, 90"):
        gpu_code.torch_fits(None, desk.write("code.json", json.dumps(found)), Facts().gpus[0])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_mark_is_read_from_nvcc_s_own_output(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k(int *p) { *p = 1; }")
    codes = ["arch=compute_90a,code=[sm_90a,compute_90a]", "arch=compute_80,code=sm_80"]
    nvcc = ["nvcc", "-fatbin", "k.cu", *(f"-gencode={each}" for each in codes)]
    subprocess.run(nvcc, cwd=tmp_path, check=True)
    assert gpu_code.code_in([(tmp_path / "k.fatbin").read_bytes()]) == (("80", "90a"), ("90a",))


def test_a_checkout_s_cmake_makes_later_architectures_exact():
    named = ["86", "100", "120f", "80-virtual", "90-virtual"]
    code = gpu_code.compiled_for(named, adds_ptx=False)
    assert code == (("86", "100a", "120f"), ("120f", "90"))


@pytest.mark.parametrize("memory", ["[Insufficient Permissions]", "81559"])
def test_a_partitioned_gpu_has_the_memory_of_its_slice(tmp_path, monkeypatch, memory):
    listing = "GPU 0: H100 (UUID: GPU-1)\n  MIG 1g.10gb     Device  0: (UUID: MIG-c)\n"
    install_gpus(tmp_path, monkeypatch, f"H100|{memory}|{memory}|580.1|GPU-1|9.0", listing=listing)
    assert Facts().gpus[0].available == 10**10
    describe = runpy.run_path(str(Path(__file__).parents[2] / "scripts/machine/describe.py"))
    assert describe["gpus"]() == ["H100, 9536, 580.1, 9.0"]


@pytest.mark.parametrize(
    ("name", "driver", "capability", "image"),
    [
        ("NVIDIA GeForce RTX 4090", "550.1", "8.9", ""),
        ("NVIDIA GeForce RTX 4090", "560.1", "8.9", "12.6.3"),
        ("NVIDIA A10", "550.1", "8.6", "12.6.3"),
        ("NVIDIA A10", "545.1", "8.6", ""),
        ("NVIDIA B200", "580.1", "10.0", "12.8.1"),
    ],
)
def test_the_image_fits_the_driver_and_the_gpu(name, driver, capability, image):
    facts = SimpleNamespace(gpus=[Gpu(name, 0, driver, capability)])
    plan = SimpleNamespace(runner="docker", facts=facts, image=lambda name, settings: settings)
    wheel = SimpleNamespace(cuda="12.2", image=None)
    base = runtime.runtime_image(plan, Image(), wheel).base
    assert base == (image and f"nvidia/cuda:{image}-cudnn-devel-ubuntu22.04")
    assert bool(runtime.cuda_packages(plan, wheel)) == (not image)


def test_an_image_that_refuses_the_driver_fails_preflight(desk, monkeypatch):
    install_gpus(desk.folder, monkeypatch, "NVIDIA GeForce RTX 4090|24564|24000|550.1|GPU-1|8.9")

    def model(plan):
        image = plan.image("image", Image(name="nvidia/cuda:12.8.1-base"), required=True)
        plan.run("run", "true", image=image, needs=Needs(gpu=True))
        plan.lack("Nothing may be pulled.", "Stop here.")

    assert "Upgrade to driver 570" in desk.run(model).record.error


def test_toolkits_are_found_by_variable_and_by_nvcc(tmp_path, monkeypatch):
    named, linked = install_toolkit(tmp_path / "a", "12.8"), install_toolkit(tmp_path / "b", "13.0")
    program(tmp_path / "bin/nvcc", f'#!/bin/sh\nexec "{linked}/bin/nvcc" "$@"\n')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, str(named))
    found = [(each.home, each.version) for each in Facts().cuda_toolkits]
    assert found[:2] == [(named, "12.8"), (linked, "13.0")]


@pytest.mark.slow
@pytest.mark.needs("network")
def test_a_published_wheel_s_architectures_are_read(tmp_path):
    wanted = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path, *wanted]
    subprocess.run([*pip, "onnxruntime-gpu==1.21.0"], check=True)
    h100 = Gpu("H100", 0, "580.65.06", "9.0")
    verdict = gpu_code.wheel_fits(None, *tmp_path.glob("*.whl"), GpuCode("It", "12.2"), h100)
    assert "machine code for 60, 70, 75, 80, 86, 90, PTX for 90." in verdict.summary
