"""Wheels whose zip is sound and whose contents are not."""

import pytest

from noxyard.ort.release.wheel import WheelRules, inspect_wheel
from noxyard.ort.wheels import WheelName
from tests.release.wheels import CAPI, MODULE, elf, mach_o, make_wheel, marks, pe

INIT, INFO = "onnxruntime/__init__.py", f"{CAPI}/build_and_package_info.py"
WINDOWS, MAC = {"platform": "win_amd64"}, {"platform": "macosx_14_0_arm64"}
ARM = 0x0100000C
LOAD, STACK = 1, 0x6474E551
CUDA = f"{CAPI}/libonnxruntime_providers_cuda.so"
BRIDGE = f"{CAPI}/onnxruntime_providers_shared.dll"
# The forms of import that ONNX Runtime's own modules have.
PACKAGE = {
    INIT: b"""
__version__ = "1.21.0"
try:
    from onnxruntime.capi._pybind_state import get_device
except Exception as error:
    raise error
from onnxruntime.capi import onnxruntime_validation
from .capi.collection import InferenceSession
try:
    from . import experimental
except ImportError:
    pass
with contextlib.suppress(ImportError):
    import torch
def later():
    import onnxruntime.training
""",
    f"{CAPI}/__init__.py": b"",
    f"{CAPI}/_pybind_state.py": b"""
import platform
if platform.system() == "Windows":
    from . import version_info
from .onnxruntime_pybind11_state import *
""",
    f"{CAPI}/collection.py": b"""
import numpy as np
if typing.TYPE_CHECKING:
    import onnx
class InferenceSession: pass
""",
    f"{CAPI}/onnxruntime_validation.py": b"",
    INFO: b"package_name = 'onnxruntime'\n__version__ = '1.21.0'\n",
}


def inspect(folder, rules=None, **how):
    path = make_wheel(folder, **how)
    return inspect_wheel(path, WheelName.of(path.name), rules or WheelRules(1))


def whole(files=(), **how):
    return {"files": {**PACKAGE, **dict(files)}, "metadata": "Requires-Dist: NumPy>=1\n", **how}


def with_resource(version):
    return {"files": {BRIDGE: pe() + f"ProductVersion\0{version}\0".encode("utf-16-le")}, **WINDOWS}


SOUND = {
    "linux": whole(),
    "mac": whole(**MAC),
    "windows": whole({f"{CAPI}/version_info.py": b""}, **WINDOWS),
    "nightly": whole(
        {INFO: b"package_name = 'onnxruntime'\n__version__ = '1.21.0.dev20250306'"},
        version="1.21.0.dev20250306",
    ),
    "bundled and NVIDIA's DLLs": {
        "files": {f"{CAPI}/a.dll": pe(needs=["B.DLL", "cudnn64_9.dll"]), f"{CAPI}/b.dll": pe()},
        **WINDOWS,
    },
    "a delocated library": {
        "files": {
            f"{CAPI}/a.dylib": mach_o(ARM, needs=["@loader_path/../.dylibs/b.dylib"]),
            "onnxruntime/.dylibs/b.dylib": mach_o(ARM),
        },
        **MAC,
    },
    "a later minor macOS": {"files": {f"{CAPI}/a.dylib": mach_o(ARM, macos=(14, 4))}, **MAC},
    "a plain stack": {"files": {f"{CAPI}/a.so": elf(segments=[(LOAD, 5), (STACK, 6)])}},
    "its own C library": {"files": {f"{CAPI}/libonnxruntime.so.1.21.0": elf() + b"1.21.0\0"}},
    "a CUDA library that also names a dependency's version": {
        "project": "onnxruntime_gpu",
        "files": {CUDA: elf() + b"1.17.0\0 1.21.0\0"},
    },
    "a provider that names only a dependency's version": {
        "project": "onnxruntime_gpu",
        "files": {f"{CAPI}/libonnxruntime_providers_tensorrt.so": elf() + b"1.17.0\0"},
    },
    "Microsoft's version resource": with_resource("1.21.20250307.4.e0b66ca"),
    "another builder's version resource": with_resource("Internal Build"),
    "for a private index": {"version": "1.21.0+ours", "metadata": "Classifier: Private :: Ours\n"},
    "markdown": {"metadata": "Description-Content-Type: text/markdown\n\n`a <b"},
}


@pytest.mark.parametrize("how", SOUND.values(), ids=SOUND)
def test_a_whole_package_passes(tmp_path, how):
    found = inspect(tmp_path, **how)
    assert (found.faults, found.gaps) == ([], [])


def without(project, library, **how):
    return {"project": project, "files": {f"{CAPI}/{library}": None}, **how}


BROKEN = [
    (f"stack:{CAPI}/a.so", {"files": {f"{CAPI}/a.so": elf(segments=[(LOAD, 5), (STACK, 7)])}}),
    (f"stack:{CAPI}/b.so", {"files": {f"{CAPI}/b.so": elf(segments=[(LOAD, 5)])}}),
    (f"system:{CAPI}/a.dylib", {"files": {f"{CAPI}/a.dylib": mach_o(ARM, macos=(15, 0))}, **MAC}),
    (
        f"library:{CAPI}/libonnxruntime.so.1.20.1",
        {"files": {f"{CAPI}/libonnxruntime.so.1.20.1": elf()}},
    ),
    (
        f"library:{CAPI}/onnxruntime.dll",
        {"files": {f"{CAPI}/onnxruntime.dll": pe() + b"1.21.1\0"}, **WINDOWS},
    ),
    (f"library:{CUDA}", {"project": "onnxruntime_gpu", "files": {CUDA: elf() + b"1.20.1\0"}}),
    (f"library:{BRIDGE}", with_resource("1.32.0.20261112.6.fab30a4")),
    ("licence:LICENSE", {"files": {"onnxruntime/LICENSE": None}}),
    ("licence:ThirdPartyNotices.txt", {"files": {"onnxruntime/ThirdPartyNotices.txt": b"\r\n"}}),
    ("licence:Qualcomm", {"files": {f"{CAPI}/QnnCpu.dll": pe()}, **WINDOWS}),
    ("package:python", {"files": {INIT: None}}),
    ("package:__init__.py", whole({INIT: None})),
    ("version:__init__.py", {"files": {INIT: b"__version__ = '1.20.1'"}}),
    ("version:__init__.py", {"files": {INIT: b""}}),
    ("version:build_and_package_info.py", whole({INFO: None})),
    ("version:build_and_package_info.py", whole(version="1.21.0.dev20250306")),
    ("version:build_and_package_info.py", whole(project="onnxruntime_gpu")),
    ("imports:onnxruntime.capi._pybind_state", whole({f"{CAPI}/_pybind_state.py": None})),
    ("imports:onnxruntime.capi.version_info", whole(**WINDOWS)),
    ("imports:onnxruntime.capi.collection", whole({f"{CAPI}/collection.py": b"class Infer"})),
    ("imports:onnxruntime.capi.collection.InferenceSession", whole({f"{CAPI}/collection.py": b""})),
    ("imports:numpy", whole(metadata='Requires-Dist: numpy; extra == "a"\nProvides-Extra: a\n')),
    ("module:entry-point", {"files": {f"{MODULE}.so": elf()}}),
    ("module:version", {"files": {f"{MODULE}.so": elf() + marks(version="1.20.1")}}),
    ("module:name", {"files": {f"{MODULE}.so": None, f"{MODULE}.pyd": elf() + marks()}}),
    ("module:python", {"files": {f"{MODULE}.so": mach_o(ARM) + marks("3.12")}, **MAC}),
    (
        "module:python",
        {"files": {f"{MODULE}.pyd": pe(needs=["python311t.dll"]) + marks()}, **WINDOWS},
    ),
    (
        "provider:onnxruntime_providers_cuda",
        without("onnxruntime_gpu", "libonnxruntime_providers_cuda.so"),
    ),
    (
        "provider:onnxruntime_providers_shared",
        without("onnxruntime_gpu", "libonnxruntime_providers_shared.so"),
    ),
    (
        "provider:onnxruntime_providers_shared",
        {"files": {f"{MODULE}.so": elf() + marks() + b"libonnxruntime_providers_shared.so"}},
    ),
    ("provider:DirectML", without("onnxruntime_directml", "DirectML.dll", **WINDOWS)),
    ("provider:QnnHtp", without("onnxruntime_qnn", "QnnHtp.dll", **WINDOWS)),
    ("provider:tbb", {"rules": WheelRules(1, libraries=("tbb",))}),
    ("library:zlib1.dll", {"files": {f"{CAPI}/a.dll": pe(needs=["zlib1.dll"])}, **WINDOWS}),
    ("library:MSVCP140D.dll", {"files": {f"{CAPI}/a.dll": pe(needs=["MSVCP140D.dll"])}, **WINDOWS}),
    (f"library:{CAPI}/a.dll", {"files": {f"{CAPI}/a.dll": pe()[:600]}, **WINDOWS}),
    (
        "library:/opt/homebrew/lib/a.dylib",
        {"files": {f"{CAPI}/a.dylib": mach_o(ARM, needs=["/opt/homebrew/lib/a.dylib"])}, **MAC},
    ),
    (f"stray:{CAPI}/onnxruntime.PDB", {"files": {f"{CAPI}/onnxruntime.PDB": b""}}),
    (f"stray:{CAPI}/a.dSYM", {"files": {f"{CAPI}/a.dSYM/Contents/Info.plist": b""}}),
    ("stray:onnxruntime/build", {"files": {f"onnxruntime/build/{n}.txt": b"" for n in "ab"}}),
    ("stray:onnxruntime/__pycache__", {"files": {"onnxruntime/__pycache__/a.pyc": b""}}),
    ("stray:tests", {"files": {"tests/test_a.py": b""}}),
    ("stray:start.pth", {"files": {"start.pth": b""}}),
    ("index:requires-dist", {"metadata": "Requires-Dist: numpy >= 1.21 < 3\n"}),
    ("index:requires-dist", {"metadata": "Requires-Dist: a @ https://example.com/a.zip\n"}),
    ("index:requires-python", {"metadata": "Requires-Python: new\n"}),
    ("index:license-file", {"metadata": "License-File: LICENSE\n"}),
    ("index:classifier", {"metadata": "Classifier: Programming Language :: Python :: 2.9\n"}),
    ("index:summary", {"metadata": f"Summary: {'a' * 513}\n"}),
    ("index:author-email", {"metadata": "Author-email: A <a@localhost>\n"}),
    ("index:project-url", {"metadata": "Home-page: example.com\n"}),
    ("index:project-url", {"metadata": f"Project-URL: {'a' * 33}, https://example.com\n"}),
    ("index:description", {"metadata": "\nSee `the manual <https://example.com.\n"}),
    ("index:version", {"version": "1.21.0+ours", "rules": WheelRules(1, pypi=True)}),
]


@pytest.mark.parametrize(("name", "how"), BROKEN, ids=[each[0] for each in BROKEN])
def test_a_broken_package_has_that_one_fault(tmp_path, name, how):
    assert [fault.name for fault in inspect(tmp_path, **how).faults] == [name]


def test_a_gap_in_the_model_tools_is_no_fault(tmp_path):
    tool = b"import torch\nfrom models.patches import a\nfrom models.patches.more import b\n"
    found = inspect(tmp_path, files={"onnxruntime/transformers/models/llama/convert.py": tool})
    assert (found.faults, found.gaps) == ([], ["onnxruntime.transformers.models.patches"])
