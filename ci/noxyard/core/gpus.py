"""Finds this machine's NVIDIA GPUs and CUDA toolkits, and says which CUDA code runs on them."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from noxyard.core import frozen
from noxyard.core.files import MIB

VISIBLE = "CUDA_VISIBLE_DEVICES"

_COLUMNS = ("name", "memory.total", "driver_version", "compute_cap", "uuid", "memory.free")


@frozen
class Gpu:
    name: str
    memory: int
    driver: str
    capability: str
    """The compute capability, such as `8.6`; empty with an old driver."""
    uuid: str = ""
    free: int | None = None
    """The bytes that no other program holds; None when the driver does not say."""

    @property
    def architecture(self) -> int | None:
        """The capability as nvcc writes it, such as 86."""
        digits = self.capability.replace(".", "")
        return int(digits) if digits.isdigit() else None

    @property
    def available(self) -> int:
        return self.memory if self.free is None else self.free


class InstalledToolkit(msgspec.Struct, frozen=True):
    home: Path
    version: str
    """The CUDA version, such as `13.0`."""


def installed(machine_memory: Callable[[], int]) -> tuple[Gpu, ...]:
    """Return every GPU in nvidia-smi's order, whatever CUDA_VISIBLE_DEVICES says."""
    # A driver before 510 refuses the whole query when it names compute_cap.
    for columns in (_COLUMNS, tuple(each for each in _COLUMNS if each != "compute_cap")):
        query = (f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits")
        lines = _output("nvidia-smi", *query).splitlines()
        rows = [dict(zip(columns, map(str.strip, line.split(",")), strict=False)) for line in lines]
        if gpus := tuple(_gpu(row, machine_memory) for row in rows if "driver_version" in row):
            return _as_cuda_sees(gpus)
    return ()


def _as_cuda_sees(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Give a partitioned GPU the memory of its first MIG device, which is all that CUDA uses."""
    slices = {whole.uuid: part.memory for whole, part in reversed(list(_partitions(gpus)))}
    return tuple(
        dataclasses.replace(gpu, memory=slices[gpu.uuid], free=None) if gpu.uuid in slices else gpu
        for gpu in gpus
    )


def _gpu(row: dict[str, str], machine_memory: Callable[[], int]) -> Gpu:
    """Parse a row of nvidia-smi's output. A value that the driver lacks is `[N/A]`."""
    total, free = row["memory.total"], row.get("memory.free", "")
    capability = row.get("compute_cap", "")
    if "Permissions" in total:  # A container may not read the GPU that its MIG device is part of.
        total = "0"
    return Gpu(
        row["name"],
        # A GPU that shares the machine's memory reports none of its own.
        int(total) * MIB if total.isdigit() else machine_memory(),
        row["driver_version"],
        capability if capability[:1].isdigit() else "",
        row.get("uuid", ""),
        int(free) * MIB if free.isdigit() else None,
    )


def visible(gpus: Sequence[Gpu], chosen: str | None) -> tuple[Gpu, ...]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES shows to a program, the default one first."""
    if chosen is None:  # CUDA then puts the fastest first, unless it is told otherwise.
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        return tuple(gpus if by_bus else sorted(gpus, key=lambda gpu: -(gpu.architecture or 0)))
    found: list[Gpu] = []
    for word in map(str.strip, chosen.split(",")):
        if word.isdecimal():
            fitting = list(gpus[int(word) :][:1])
        else:
            known = [part for _, part in _partitions(gpus)] if word.startswith("MIG-") else gpus
            fitting = [gpu for gpu in known if word and gpu.uuid.startswith(word)]
        if len(fitting) != 1:  # CUDA ignores an invalid entry and all that follow it.
            break
        found += fitting
    return tuple(found)


def _partitions(gpus: Sequence[Gpu]) -> Iterator[tuple[Gpu, Gpu]]:
    """Yield each MIG device as a pair of its GPU and itself. Only `nvidia-smi -L` lists them."""
    whole = None
    for line in _output("nvidia-smi", "-L").splitlines():
        part = re.match(r"\s+(MIG \S*?(\d+)gb\S*).*UUID: (\S+)\)", line)
        if not part:
            whole = next((gpu for gpu in gpus if gpu.uuid and gpu.uuid in line), None)
        elif whole:
            name, size = f"{whole.name} {part[1]}", int(part[2]) * 10**9
            yield whole, dataclasses.replace(whole, name=name, memory=size, uuid=part[3], free=None)


def toolkits() -> tuple[InstalledToolkit, ...]:
    """Return the toolkits that the variables name, then the PATH, then the usual folders."""
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    homes += [_home_of(Path(nvcc))] if (nvcc := shutil.which("nvcc")) else []
    homes += [*sorted(Path("/usr/local").glob("cuda*"), reverse=True), Path("/opt/cuda")]
    first_names = {home.resolve(): home for home in reversed(homes)}.values()
    unique = (home for home in dict.fromkeys(homes) if home in first_names)
    return tuple(filter(None, map(toolkit_at, unique)))


def _home_of(nvcc: Path) -> Path:
    """Return an nvcc's toolkit folder. It may be a link or a script, so nvcc itself is asked."""
    top = nvcc.parents[1]
    if (top / "include" / "cuda_runtime.h").exists() or (top / "nvvm").exists():
        return top  # Debian and conda keep the real nvcc deeper than this folder.
    said = _output(str(nvcc.resolve()), "--dryrun", "-E", "-x", "cu", os.devnull)
    here = re.search(r"_HERE_=(.+)", said)
    return Path(here[1].strip()).parent if here else nvcc.resolve().parents[1]


def toolkit_at(home: Path) -> InstalledToolkit | None:
    found = re.search(r"release (\d+\.\d+)", _output(str(home / "bin" / "nvcc"), "--version"))
    return InstalledToolkit(home, found[1]) if found else None


def _output(program: str, *args: str) -> str:
    """Return what a program prints, or "" if it is missing or fails."""
    if (found := shutil.which(program)) is None:
        return ""
    try:
        return subprocess.check_output(
            [found, *args], stderr=subprocess.STDOUT, text=True, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ""


# Whether compiled CUDA code can run on a GPU and its driver, by NVIDIA's compatibility rules.

# The driver that came with each CUDA version, from the toolkit's release notes.
_DRIVERS = {
    (11, 0): 450,
    (11, 8): 520,
    (12, 0): 525,
    (12, 1): 530,
    (12, 2): 535,
    (12, 3): 545,
    (12, 4): 550,
    (12, 5): 555,
    (12, 6): 560,
    (12, 8): 570,
    (12, 9): 575,
    (13, 0): 580,
    (13, 1): 590,
}
_OLDEST_FOR_CUDA_13 = 75
# The older drivers that NVIDIA_REQUIRE_CUDA also accepts, except on GeForce and Titan.
_FORWARD_COMPATIBLE = ("470", "535", "550", "560", "565", "570", "575")


class Misfit(msgspec.Struct, frozen=True):
    message: str
    remedy: str
    fatal: bool = True
    """False when the code still runs, because the driver can compile its PTX."""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


@frozen
class GpuCode:
    """The CUDA version and architectures of a wheel or library. No architectures means unknown."""

    what: str
    """What messages call the code, such as `The wheel`."""
    cuda: str
    machine_code: tuple[str, ...] = ()
    """The architectures with machine code, as nvcc writes them: `86`, `90a` or `100f`."""
    ptx: tuple[str, ...] = ()
    remedy: str = ""
    """How to get code that fits. `{architecture}` is replaced by the GPU's."""

    def serves(self, architecture: int) -> bool:
        """Return whether such a GPU can run the code, given a driver that is new enough."""
        return _fits(self.machine_code, architecture) or _fits(self.ptx, architecture, ptx=True)

    def misfit(self, gpu: Gpu) -> Misfit | None:
        version = tuple(int(part) for part in self.cuda.split(".")[:2] if part.isdigit())
        architecture = gpu.architecture
        remedy = self.remedy.replace("{architecture}", str(architecture))
        # Machine code runs on any driver of its major CUDA version.
        if needed := _lacking_driver(gpu, (*version[:1], 0)):
            return Misfit(
                f"{self.what} is for CUDA {self.cuda}, which needs driver {needed} or newer, "
                f"and this one is {gpu.driver}.",
                "Upgrade the driver, or use a build for an older CUDA.",
            )
        if architecture is None:
            return None
        here = f"this {gpu.name} (sm_{architecture})"
        if version >= (13,) and architecture < _OLDEST_FOR_CUDA_13:
            message = f"{self.what} is for CUDA {self.cuda}, which no longer supports {here}."
            return Misfit(message, "Use a build for CUDA 12.")
        if _fits(self.machine_code, architecture) or not (self.machine_code or self.ptx):
            return None
        has = ", ".join(self.machine_code) or "none"
        lacks = f"{self.what} has no machine code for {here}: it has {has}."
        if not self.serves(architecture):
            return Misfit(f"{lacks} It has no PTX for that GPU either.", remedy)
        if needed := _lacking_driver(gpu, version):
            return Misfit(f"{lacks} Its PTX needs driver {needed}, not {gpu.driver}.", remedy)
        slow = "The driver will compile its PTX, which can take minutes on first use."
        return Misfit(f"{lacks} {slow}", remedy, fatal=False)


def _fits(names: Sequence[str], gpu: int, *, ptx: bool = False) -> bool:
    """Return whether code for one of these architectures runs on the GPU.

    Machine code runs on later GPUs of its generation, and plain PTX on all later GPUs. With the
    suffix `a`, either runs on that exact architecture alone.
    """
    for name in names:
        number = int(name.rstrip("af"))
        in_reach = number // 10 == gpu // 10 or (ptx and name.isdigit())
        if number == gpu or (number < gpu and in_reach and not name.endswith("a")):
            return True
    return False


def driver_for_image(gpu: Gpu, image: str) -> int | None:
    """Return the driver version that an NVIDIA CUDA image needs, if this GPU's is too old."""
    found = re.search(r"(?:^|/)nvidia/cuda:(\d+)\.(\d+)", image)
    cuda = (int(found[1]), int(found[2])) if found else ()
    consumer = re.search("geforce|titan", gpu.name, re.IGNORECASE)
    # Images before CUDA 12.6 accept older drivers on those brands too.
    if cuda < (12, 6) or (gpu.driver.startswith(_FORWARD_COMPATIBLE) and not consumer):
        return None
    return _lacking_driver(gpu, cuda)


def _lacking_driver(gpu: Gpu, cuda: tuple[int, ...]) -> int | None:
    """Return the driver that came with this CUDA version, if the GPU's is older."""
    needed = max((driver for version, driver in _DRIVERS.items() if version <= cuda), default=0)
    major = gpu.driver.partition(".")[0]
    # Tegra numbers its drivers differently, and some drivers report [N/A].
    return needed if major.isdigit() and 400 <= int(major) < needed else None
