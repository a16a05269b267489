"""Stands in for ONNX Runtime's build.py: real CMake, Ninja and ccache, on two lines of C."""

import argparse
import configparser
import os
import subprocess
import sys
import zipfile
from pathlib import Path

source = Path(__file__).resolve().parents[2]
# Users' flags are checked against the options declared here, so the rest are spelt out too.
parser = argparse.ArgumentParser()
parser.add_argument("--build_dir", type=Path)
parser.add_argument("--config")
parser.add_argument("--cmake_generator")
parser.add_argument("--cmake_extra_defines", nargs="+", default=[])
parser.add_argument("--use_cache", action="store_true")
parser.add_argument("--target")
parser.add_argument("--test", action="store_true")
parser.add_argument("--cmake_path", "--ctest_path", dest="ctest_path")
parser.add_argument("--parallel", "--nvcc_threads", "--path_to_protoc_exe")
parser.add_argument("--cuda_version", "--cuda_home", "--cudnn_home")
parser.add_argument(
    "--update",
    "--build",
    "--skip_submodule_sync",
    "--build_wheel",
    "--build_shared_lib",
    "--build_java",
    "--enable_onnx_tests",
    "--enable_pybind",
    "--enable_cuda_profiling",
    "--use_cuda",
    "--minimal_build",
    "--disable_exceptions",
    "--use_vcpkg",
    "--use_full_protobuf",
    "--compile_no_warning_as_error",
    "--allow_running_as_root",
    action="store_true",
)


def run_subprocess(args, cwd=None):
    subprocess.run(args, cwd=cwd, check=True)


def run_onnxruntime_tests(args, cwd):
    run_subprocess([args.ctest_path, "--build-config", args.config], cwd=cwd)
    if "--enable_pybind" in sys.argv:
        run_subprocess([sys.executable, "onnxruntime_test_python.py"], cwd=cwd)


def build(args):
    folder = args.build_dir / args.config
    defines = ["CMAKE_C_COMPILER_LAUNCHER=ccache"] if args.use_cache else []
    # Told that the compiler works, CMake skips its own trial builds.
    defines += ["CMAKE_C_COMPILER_FORCED=ON", f"CMAKE_BUILD_TYPE={args.config}"]
    configure = ["cmake", "-S", source / "cmake", "-B", folder, "-G", args.cmake_generator]
    subprocess.run(
        configure + [f"-D{each}" for each in defines + args.cmake_extra_defines], check=True
    )
    target = ["--target", args.target] if args.target else []
    subprocess.run(["cmake", "--build", folder, *target], check=True)
    if "--build_java" in sys.argv:
        (source / "java" / "built.jar").touch()
    if args.target or "--build_wheel" not in sys.argv:
        sys.exit(0)

    version = (source / "VERSION_NUMBER").read_text().strip()
    if os.environ.get("NIGHTLY_BUILD") == "1":
        version += ".dev" + os.environ["BUILD_BUILDNUMBER"].replace(".", "")
    tag = "cp{}{}".format(*sys.version_info)
    (folder / "dist").mkdir(exist_ok=True)
    name = f"onnxruntime-{version}-{tag}-{tag}-linux_x86_64.whl"
    # As setuptools reads it.
    extra = configparser.ConfigParser()
    extra.read(os.environ.get("DIST_EXTRA_CONFIG", ""))
    stored = extra.get("bdist_wheel", "compression", fallback="deflated") == "stored"
    compression = zipfile.ZIP_STORED if stored else zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(folder / "dist" / name, "w", compression) as wheel:
        for file in (folder / "onnxruntime").iterdir():
            wheel.write(file, f"onnxruntime/{file.name}")
        about = f"onnxruntime-{version}.dist-info"
        wheel.writestr(
            f"{about}/METADATA", f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {version}\n"
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr(f"{about}/RECORD", "")


def main():
    args = parser.parse_args()
    if args.test:
        run_onnxruntime_tests(args, args.build_dir / args.config)
    else:
        build(args)


if __name__ == "__main__":
    main()
