"""A stand-in onnxruntime-genai checkout, and stand-ins for the three archives that it needs.

The checkout is a real CMake project with the real preset's name and folders. It compiles nothing:
it copies `unit_tests.exe` to where the real build leaves it, and zips a wheel. Its layouts are the
original pipeline's (`early`), v0.12.0's (`late`), and today's, which has no presets (`head`).
"""

import json
import zipfile

from tests.support.yard import write_files

PRESET = "windows_x64_directml_release"

ARCHIVES = {
    "ort": [
        "runtimes/win-x64/native/onnxruntime.dll",
        "runtimes/win-x64/native/onnxruntime.lib",
        "runtimes/win-arm64/native/onnxruntime.dll",
        "build/native/include/dml_provider_factory.h",
        "build/native/include/onnxruntime_c_api.h",
        "build/native/include/onnxruntime_cxx_api.h",
        "runtimes/win-x64/native/onnxruntime_providers_shared.dll",
    ],
    "dml": ["bin/x64-win/DirectML.dll", "bin/arm64-win/DirectML.dll", "include/DirectML.h"],
    "d3d12": ["build/native/bin/x64/D3D12Core.dll", "build/native/bin/win32/D3D12Core.dll"],
}

CMAKE = """
    cmake_minimum_required(VERSION 3.26)
    project(Generators LANGUAGES NONE)
    option(TEST_PHI2 "" ON)
    option(USE_DML "" OFF)  # Either way, the tests build and pass.
    if(TEST_PHI2)
      message(FATAL_ERROR "Expected TEST_PHI2=False")
    endif()
    foreach(file lib/onnxruntime.dll include/onnxruntime_c_api.h)
      if(NOT IS_ABSOLUTE "${ORT_HOME}" OR NOT EXISTS "${ORT_HOME}/${file}")
        message(FATAL_ERROR "Expected ${file} in ORT_HOME")
      endif()
    endforeach()
    # As pybind11 finds it: the first on the PATH, unless one is given.
    find_program(PYTHON_EXECUTABLE python REQUIRED)
    add_custom_target(unit_tests ALL
      COMMAND ${CMAKE_COMMAND} -E make_directory "@TESTS@"
      COMMAND ${CMAKE_COMMAND} -E copy "${CMAKE_SOURCE_DIR}/unit_tests.exe" "@TESTS@"
      VERBATIM)
    add_custom_target(PyPackageBuild @ALL@
      COMMAND ${PYTHON_EXECUTABLE} "${CMAKE_SOURCE_DIR}/make_wheel.py"
      VERBATIM)
"""

MAKE_WHEEL = """
    import pathlib, sys, zipfile

    import pip  # The real build runs `pip wheel`.

    source = pathlib.Path(__file__).parent
    name = "onnxruntime_genai_directml-" + (source / "VERSION_INFO").read_text().strip()
    tag = "cp{0}{1}-cp{0}{1}-win_amd64".format(*sys.version_info)
    pathlib.Path("wheel").mkdir(exist_ok=True)
    with zipfile.ZipFile(f"wheel/{name}-{tag}.whl", "w") as wheel:
        wheel.write(source / "src/python/__init__.py.in", "onnxruntime_genai/__init__.py")
        metadata = "Metadata-Version: 2.1\\nName: {}\\nVersion: {}\\n".format(*name.split("-"))
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", f"Wheel-Version: 1.0\\nTag: {tag}\\n")
        wheel.writestr(f"{name}.dist-info/RECORD", "")
"""

# It finds the runtime as the real one does, and can run no model.
INIT = """
    import importlib.util, os, six

    runtime = importlib.util.find_spec("onnxruntime").submodule_search_locations[0]
    os.stat(os.path.join(runtime, "capi", "onnxruntime.dll"))
"""

# The real one's options, folders and order of work. Its generator is Visual Studio.
BUILD_PY = """
    import argparse, pathlib, subprocess

    import idna  # Stands for requests, which only requirements-dev.txt has.

    parser = argparse.ArgumentParser()
    for flag in ("update", "build", "parallel", "use_dml"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--skip_examples", action="store_true")
    parser.add_argument("--config", default="RelWithDebInfo")
    parser.add_argument("--build_dir", type=pathlib.Path)
    parser.add_argument("--ort_home", type=pathlib.Path)
    parser.add_argument("--cmake_extra_defines", nargs="+", default=[])
    args = parser.parse_args()
    tree = str(args.build_dir.resolve(strict=not args.update) / args.config)
    if args.update:
        defines = ["USE_DML=" + ("ON" if args.use_dml else "OFF")]
        defines += [f"ORT_HOME={args.ort_home.resolve()}", *args.cmake_extra_defines]
        configure = ["cmake", "-G", "Ninja Multi-Config", "-S", ".", "-B", tree]
        subprocess.run(configure + [f"-D{each}" for each in defines], check=True)
    for target in ([], ["--target", "PyPackageBuild"]) if args.build else ():
        subprocess.run(["cmake", "--build", tree, "--config", args.config, *target], check=True)
    if not args.skip_examples:
        raise SystemExit("The examples need ort/include in the checkout.")
"""

ORTLIB = """
    if(NOT ORT_HOME)
      set(ORT_VERSION "1.23.2")
      if (USE_DML)
        # set(ORT_VERSION "1.22.0")
        set(ORT_VERSION "1.23.0")
      elseif(USE_CUDA)
        set(ORT_VERSION "1.23.2")
      endif()
    endif()
    if(USE_DML)
      set(DML_VERSION "1.15.2")
      set(D3D12_VERSION "1.614.1")
    endif()
"""
WORKFLOW_FILE = ".github/workflows/win-directml-x64-build.yml"
WORKFLOW = """
    env:
      dml_dir: "Microsoft.AI.DirectML.1.15.4"
      d3d12_dir: "Microsoft.Direct3D.D3D12.1.615.0"
    run: |
      # $ORT_NIGHTLY_VERSION = "1.0.0"
      $ORT_NIGHTLY_VERSION = "1.25.0-dev-20260125-0556-727db0d3dc"
"""

SPLIT = ["directml/torch/requirements.txt", "directml/ort/requirements.txt"]
LAYOUTS = {
    "early": ("test/Release", ["requirements-directml.txt"]),
    "late": ("Release", SPLIT),
    "head": ("Release", SPLIT),
}


def archive(path, members, stored_as=lambda name: name):
    """A zip whose members hold their own names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("[Content_Types].xml", "<Types/>")
        for name in members:
            file.writestr(stored_as(name), name)
    return path


def checkout(folder, layout="early", program=b""):
    tests, requirements = LAYOUTS[layout]
    configure = {
        "name": PRESET,
        "generator": "Ninja Multi-Config",
        "binaryDir": "${sourceDir}/build/directml/win-x64",
        "cacheVariables": {"USE_DML": "ON"},
    }
    build = {"name": PRESET, "configurePreset": PRESET, "configuration": "Release"}
    in_default_target = "ALL" if layout == "early" else ""
    files = {
        "CMakePresets.json": json.dumps(
            {"version": 6, "configurePresets": [configure], "buildPresets": [build]}
        ),
        "CMakeLists.txt": CMAKE.replace("@TESTS@", tests).replace("@ALL@", in_default_target),
        "build.py": BUILD_PY,
        "make_wheel.py": MAKE_WHEEL,
        "VERSION_INFO": "0.5.0",
        ".gitignore": "/build\n",
        "src/ort_genai_c.h": "",
        "src/python/__init__.py.in": INIT,
        "test/python/requirements.txt": "six\n",
        **{f"test/python/{name}": "torch\n" for name in requirements},
    }
    if layout != "early":
        files |= {"cmake/ortlib.cmake": ORTLIB, WORKFLOW_FILE: WORKFLOW}
    if layout == "head":
        del files["CMakePresets.json"]
        files["requirements-dev.txt"] = "idna\n"
    write_files(folder, files)
    (folder / "unit_tests.exe").write_bytes(program)
    return folder
