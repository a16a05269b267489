"""Compares the CUDA code of a wheel, a build and torch with the GPU, before any slow step."""

from __future__ import annotations

import dataclasses
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from noxyard.core.gpus import Gpu, GpuCode
from noxyard.core.plan import Environment, Plan
from noxyard.core.references import OUT, Ref, script
from noxyard.core.settings import GpuChecks
from noxyard.core.verdict import Context, Verdict, read_findings
from noxyard.errors import NoxyardError

Code = tuple[tuple[str, ...], tuple[str, ...]]
"""The architectures of the machine code, and those of the PTX."""

_FATBIN = b"\x50\xed\x55\xba\x01\x00\x10\x00"
"""This starts a fat binary: magic number, version and header size. Its size and entries follow."""
_ENTRY = struct.Struct("<HHIQ12xI8xQ")
"""An entry starts with its kind, version, header size, payload size, architecture and flags."""
_EXACT_GPU, _FAMILY = 0x100000, 0x200000
CUDA_LIBRARY = "*onnxruntime_providers_cuda.*"
_PTX = 1
_OTHER_WHEEL = "Use a wheel that has, or build one with build.architectures={architecture}."
_OTHER_TORCH = "Use a torch that has: Blackwell needs a build for CUDA 12.8 or later."


def check_wheel(plan: Plan, wheel: Ref, cuda: str, what: str) -> None:
    """Check a wheel's CUDA version in preflight, and its architectures once it is fetched."""
    code = GpuCode(what, cuda, remedy=_OTHER_WHEEL)
    plan.gpu_code.append(code)
    if gpu := _gpu_to_check(plan):
        plan.guard(plan.call("wheel:gpu", wheel_fits, wheel, code, gpu))


def check_build(plan: Plan, architectures: Sequence[str], cuda: str, *, adds_ptx: bool) -> None:
    """Have preflight compare a build's CMake `architectures` with the GPU."""
    code = compiled_for(architectures, adds_ptx=adds_ptx)
    plan.gpu_code.append(GpuCode("This build", cuda, *code, "Set build.architectures=native."))


def compiled_for(architectures: Sequence[str], *, adds_ptx: bool) -> Code:
    """Return the machine code and the PTX that a build has for CMake's `architectures`.

    Both are empty if an architecture is a word such as `all`. With `adds_ptx`, one with no suffix
    gets PTX too, as usual in CMake. Otherwise ONNX Runtime's cuda_configuration.cmake rewrites the
    list: it adds the suffix `a` to machine code for Hopper and later, and keeps only the last
    `-virtual`.
    """
    named = [re.fullmatch(r"((\d+)[af]?)(-real|-virtual)?", each) for each in architectures]
    found = [each for each in named if each] if all(named) else []
    real = [each for each in found if each[3] != "-virtual"]
    if adds_ptx:
        return tuple(e[1] for e in real), tuple(e[1] for e in found if e[3] != "-real")
    families = [each[0] for each in real if each[0].endswith("f")]
    exact = [e[2] + ("a" if int(e[2]) >= 90 else "") for e in real if e[0] not in families]
    return (*exact, *families), (*families, *[e[1] for e in found if e[3] == "-virtual"][-1:])


def code_in(chunks: Iterable[bytes]) -> Code:
    """Return the architectures of the machine code and the PTX in a library's bytes."""
    entries = sorted(set(fatbin_entries(chunks)), key=lambda e: (int(e[1].rstrip("af")), e[1]))
    machine_code = tuple(dict.fromkeys(name for kind, name in entries if kind != _PTX))
    return machine_code, tuple(name for kind, name in entries if kind == _PTX)


def check_torch(environment: Environment, backend: str) -> None:
    """Check a `backend` such as `cu126` in preflight, and any torch once it is installed."""
    plan = environment.plan
    if found := re.fullmatch(r"cu(\d+)(\d)", backend):
        # Until CUDA 12.8 nvcc knows no GPU after Hopper, and PyTorch's wheels carry no PTX.
        known = ("50", "60", "70", "80", "90") if int(found[1] + found[2]) < 128 else ()
        code = GpuCode(
            f"torch's {backend} build", f"{found[1]}.{found[2]}", known, (), _OTHER_TORCH
        )
        plan.gpu_code.append(code)
    if backend != "cpu" and (gpu := _gpu_to_check(plan)):
        asked = environment.run("torch:code", script("gpu/torch_code.py"), OUT / "code.json")
        plan.guard(plan.call("torch:gpu", torch_fits, asked.out / "code.json", gpu))


def _gpu_to_check(plan: Plan) -> Gpu | None:
    """Return the default GPU, without the fields that would change a step's key on each run."""
    if not plan.facts.gpus or not plan.settings(GpuChecks).check:
        return None
    return dataclasses.replace(plan.facts.gpus[0], memory=0, uuid="", free=None)


def wheel_fits(ctx: Context, wheel: Path, code: GpuCode, gpu: Gpu) -> Verdict:
    from noxyard.core.network.zips import open_zip

    with open_zip(wheel, label=wheel.name) as archive:
        libraries = archive.matching(CUDA_LIBRARY)
        machine_code, ptx = code_in(chunk for name in libraries for chunk in archive.chunks(name))
    return _judge(ctx, dataclasses.replace(code, machine_code=machine_code, ptx=ptx), gpu)


def torch_fits(ctx: Context, file: Path, gpu: Gpu) -> Verdict:
    found = read_findings(file, "version", "cuda", "architectures")
    if not found["cuda"]:
        return Verdict(True, f"torch {found['version']} has no CUDA code.")
    machine_code, ptx = (
        tuple(re.findall(rf"{prefix}_(\d+[af]?)", found["architectures"]))
        for prefix in ("sm", "compute")
    )
    code = GpuCode(f"torch {found['version']}", found["cuda"], machine_code, ptx, _OTHER_TORCH)
    return _judge(ctx, code, gpu)


def _judge(ctx: Context, code: GpuCode, gpu: Gpu) -> Verdict:
    misfit = code.misfit(gpu)
    if misfit and misfit.fatal:
        raise NoxyardError(misfit.message, misfit.remedy)
    if misfit:
        ctx.warn(str(misfit))
    if not code.machine_code and not code.ptx:
        ctx.warn(f"{code.what} names no GPU architecture, so it was not compared with the GPU.")
    real, virtual = (", ".join(each) or "none" for each in (code.machine_code, code.ptx))
    return Verdict(
        True,
        f"{code.what}: CUDA {code.cuda}, machine code for {real}, PTX for {virtual}. "
        f"The GPU: {gpu.name}, capability {gpu.capability or 'unknown'}, driver {gpu.driver}.",
    )


def fatbin_entries(chunks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the kind and architecture of each piece of CUDA code in a Linux or Windows library."""
    data, base = b"", 0  # These are the buffered bytes, and their offset in the file.
    at = end = 0  # These are the next offset to read, and the end of its fat binary.
    for chunk in chunks:
        done = min(at - base, len(data))
        data, base = data[done:] + chunk, base + done
        while at - base + _ENTRY.size <= len(data):
            if at < end:
                kind, _, header, size, architecture, flags = _ENTRY.unpack_from(data, at - base)
                # The magic number may also stand in a program's own code or data.
                sound = header >= _ENTRY.size and at + header + size <= end and architecture < 1000
                if sound:
                    mark = "a" if flags & _EXACT_GPU else "f" if flags & _FAMILY else ""
                    yield kind, f"{architecture}{mark}"
                at, end = (at + header + size, end) if sound else (at, at)
            elif (found := data.find(_FATBIN, at - base, len(data) - 8)) >= 0:
                at = base + found + 16
                end = at + int.from_bytes(data[found + 8 : found + 16], "little")
            else:
                at = base + len(data) - 15
