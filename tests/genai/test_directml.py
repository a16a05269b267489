"""`directml_deps`, and what of `directml` needs no Windows. The rest is in tests/windows."""

import json
import os
import subprocess
import sys
import types

import pytest

from noxyard.core.facts import Facts
from noxyard.core.files import sha256_file, shipped_folder
from noxyard.core.plan import FoundCheckout
from noxyard.errors import NoxyardError
from noxyard.genai import checkout as build
from noxyard.pipelines.directml import directml, directml_deps
from tests.genai import standin as genai
from tests.ort.planning import inputs_in, plan_of
from tests.support.yard import write_files
from tests.transfer.servers import serving

STAGED = {
    "lib/onnxruntime.dll": "runtimes/win-x64/native/onnxruntime.dll",
    "lib/onnxruntime.lib": "runtimes/win-x64/native/onnxruntime.lib",
    "lib/DirectML.dll": "bin/x64-win/DirectML.dll",
    "lib/D3D12Core.dll": "build/native/bin/x64/D3D12Core.dll",
    "include/dml_provider_factory.h": "build/native/include/dml_provider_factory.h",
    "include/onnxruntime_c_api.h": "build/native/include/onnxruntime_c_api.h",
    "include/DirectML.h": "include/DirectML.h",
    "include/onnxruntime_cxx_api.h": "build/native/include/onnxruntime_cxx_api.h",
    "lib/onnxruntime_providers_shared.dll": genai.ARCHIVES["ort"][-1],
}


@pytest.fixture
def context(tmp_path):
    (tmp_path / "out").mkdir()
    lines = []
    return types.SimpleNamespace(out=tmp_path / "out", log=lines.append, lines=lines)


def urls(plan):
    return [step.action.args[0].value for step in plan.steps.values() if step.background]


def test_the_defaults_are_the_original_packages(tmp_path):
    assert urls(plan_of(directml_deps, tmp_path)) == [
        "https://github.com/microsoft/onnxruntime/releases/download/v1.17.3/"
        "Microsoft.ML.OnnxRuntime.DirectML.1.17.3.zip",
        "https://www.nuget.org/api/v2/package/Microsoft.AI.DirectML/1.15.1",
        "https://www.nuget.org/api/v2/package/Microsoft.Direct3D.D3D12/1.614.0",
    ]
    newer = plan_of(directml_deps, tmp_path, "directml.dml.version=1.15.4")
    assert urls(newer)[1].endswith("/Microsoft.AI.DirectML/1.15.4")


def test_the_versions_are_the_checkouts_unless_one_is_set(tmp_path):
    source = genai.checkout(tmp_path / "genai", "head")
    plan = plan_of(directml, tmp_path, "directml.d3d12.version=1.616.0", source=source)
    assert [url.removeprefix("https://www.nuget.org/api/v2/package/") for url in urls(plan)] == [
        "Microsoft.ML.OnnxRuntime.DirectML/1.23.0",
        "Microsoft.AI.DirectML/1.15.2",
        "Microsoft.Direct3D.D3D12/1.616.0",
    ]
    assert "1.15.2 (the checkout's pin), " in plan.notes[0]
    assert "1.616.0 (the checkout pins 1.614.1)" in plan.notes[0]

    (source / "cmake/ortlib.cmake").unlink()
    ort, dml, d3d12 = urls(plan_of(directml_deps, tmp_path, source=source))
    assert "DirectML/versions/1.25.0-dev-20260125-0556-727db0d3dc/content" in ort
    assert (dml[-7:], d3d12[-8:]) == ("/1.15.4", "/1.615.0")
    (source / genai.WORKFLOW_FILE).write_text("ort_dir: Microsoft.ML.OnnxRuntime.DirectML.1.18.0")
    assert "/download/v1.18.0/" in urls(plan_of(directml_deps, tmp_path, source=source))[0]


def test_what_build_py_or_cmake_cannot_take_is_refused(tmp_path):
    source = genai.checkout(tmp_path / "genai", "head")
    with pytest.raises(NoxyardError, match="cannot give CMake '--fresh'"):
        plan_of(directml, tmp_path, "directml.cmake_args=--fresh", source=source)
    with pytest.raises(NoxyardError, match="a;b has ';' in it"):
        plan_of(directml, tmp_path, source=source.rename(tmp_path / "a;b"))


@pytest.mark.parametrize(
    ("line", "passes"),
    [("USE_DML:BOOL=ON", True), ("USE_DML:BOOL=OFF", False), ("//USE_DML:BOOL=ON", False)],
)
def test_a_build_that_is_not_for_directml_fails_and_is_configured_again(tmp_path, line, passes):
    (tmp_path / "CMakeCache.txt").write_bytes(f"{line}\r\nORT_HOME:PATH={tmp_path}\r\n".encode())
    assert build.for_directml(tmp_path).passed == passes
    assert (build.not_configured(tmp_path, tmp_path) == "") == passes
    assert build.not_configured(tmp_path, tmp_path / "another")


def test_deps_from_a_mirror_a_file_and_a_file_url(yard, tmp_path):
    ort = genai.archive(tmp_path / "ort.zip", genai.ARCHIVES["ort"], lambda name: f"top/{name}")
    dml = yard.folder / "my packages/dml.1.15.1.nupkg"
    genai.archive(dml, genai.ARCHIVES["dml"], str.lower)
    d3d12 = genai.archive(tmp_path / "1.614.0", genai.ARCHIVES["d3d12"])
    with serving(ort.read_bytes()) as server:
        settings = {
            "ort.url": server.url,
            "dml.url": "my packages/dml.{version}.nupkg",
            "dml.sha256": sha256_file(dml),
            "d3d12.url": d3d12.as_uri(),
        }
        options = [f"--set=directml.{key}={value}" for key, value in settings.items()]
        yard.passes("directml_deps", *options)
    artifact = yard.artifact("directml-deps")
    staged = {f"{file.parent.name}/{file.name}": file.read_text() for file in artifact.glob("*/*")}
    assert staged == STAGED
    assert sha256_file(ort) in (yard.folder / "noxyard.lock").read_text()

    genai.archive(d3d12, ["build/native/bin/arm64/D3D12Core.dll"])
    yard.fails("directml_deps", *options)
    steps = yard.steps("directml_deps")
    assert steps["download:ort"]["status"] == "skipped"
    assert "(directml.d3d12) has no build/native/bin/x64/D3D12Core.dll" in steps["stage"]["error"]
    assert "build/native/bin/arm64/D3D12Core.dll" in json.dumps(steps["stage"])


@pytest.mark.needs("posix")
def test_another_system_is_refused_at_once_but_sees_the_plan(yard, tmp_path):
    source = genai.checkout(tmp_path / "gen ai")
    assert "Windows" in yard.fails("directml", "--source", source).output
    assert "ran" not in yard.statuses("directml").values()
    shown = yard.passes("directml", "--source", source, "--dry-run").stdout
    assert f"cmake --preset {genai.PRESET} '-DTEST_PHI2=False' '-DORT_HOME=" in shown
    assert "\\gen ai'" in shown
    assert "\\tests\\unit_tests.exe" in shown


@pytest.mark.parametrize("layout", genai.LAYOUTS)
def test_each_layout_has_only_its_builds_requirements_installed(tmp_path, layout):
    plan = plan_of(directml, tmp_path, source=genai.checkout(tmp_path / "genai", layout))
    files = [step.action.argv[-1] for name, step in plan.steps.items() if "requirements" in name]
    for_build_py = ["requirements-dev.txt"] if layout == "head" else []
    expected = ["requirements.txt", *for_build_py]
    assert ["/".join(file.parts).removeprefix("test/python/") for file in files] == expected


@pytest.mark.parametrize("layout", ["early", "head"])
def test_telemetry_is_left_out_unless_the_user_asks_for_it(tmp_path, layout):
    source = genai.checkout(tmp_path / "genai", layout)

    def values(*settings):
        argv = plan_of(directml, tmp_path, *settings, source=source).steps["configure"].action.argv
        return [e.partition("=")[2] for e in argv if isinstance(e, str) and "TELEMETRY=" in e]

    assert values() == []
    write_files(source, {"cmake/options.cmake": 'option(ENABLE_TELEMETRY "" ON)'})
    assert values() == ["OFF"]
    assert values("directml.cmake_args=-DENABLE_TELEMETRY=ON") == ["OFF", "ON"]


def test_what_an_earlier_build_left_is_passed_over(tmp_path, context):
    tree = tmp_path / "build"
    older = ["test/Release/unit_tests.exe", "wheel/onnxruntime_genai-0.9.whl"]
    newer = ["Release/unit_tests.exe", "Release/a.dll", "wheel/onnxruntime_genai-0.10.whl"]
    for name in older + newer:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(name)
        os.utime(tree / name, (1e9, 1e9) if name in older else None)
    build.collect(context, tree, tmp_path / "ort")
    taken = [file.read_text() for file in context.out.rglob("*.*")]
    assert sorted(taken) == sorted(newer)


def test_a_build_that_left_nothing(tmp_path, context):
    tree = tmp_path / "build"
    assert build.not_built(tree)
    assert build.not_configured(tree, tmp_path)
    build.list_files(context, tree)
    assert context.lines == [f"0 files in {tree}"]
    with pytest.raises(NoxyardError, match=r"left no test/Release/unit_tests\.exe or Release/"):
        build.collect(context, tree, tmp_path)


def test_every_test_program_runs_and_so_does_directml(tmp_path, context):
    source = genai.checkout(tmp_path / "genai", "head")
    programs = "add_executable(unit_tests)\nif(USE_CUDA)\n  add_executable(cuda_tests\nendif()\n"
    write_files(source, {"test/CMakeLists.txt": programs + "add_executable(reinit_tests a.cpp)"})
    plan = plan_of(directml, tmp_path, "directml.test_filter=A.*-B.c", source=source)
    filters = {
        name: step.env["GTEST_FILTER"] for name, step in plan.steps.items() if "test" in name
    }
    assert filters == {"test": "A.*-B.c", "test:reinit_tests": "*-B.c"}
    assert "dml" in plan["generate"].action.argv
    write_files(tmp_path, {"Release/unit_tests.exe": "", "wheel/onnxruntime_genai.whl": ""})
    with pytest.raises(NoxyardError, match=r"left no .*reinit_tests\.exe"):
        build.collect(context, tmp_path, tmp_path, ["reinit_tests.exe"])


@pytest.mark.needs("posix")
def test_preflight_names_each_missing_prerequisite(tmp_path, monkeypatch):
    def program(name, says):
        write_files(tmp_path, {name: f"#!/bin/sh\necho '{says}'\n"})
        (tmp_path / name).chmod(0o755)

    def lacking():
        facts = Facts()
        facts.system = "windows"
        inputs = inputs_in(tmp_path, (), facts, FoundCheckout(source))
        return [each.message for each in directml.plan(None, None, None, inputs).problems]

    source = genai.checkout(tmp_path / "genai")
    needs = {"CMakeLists.txt": "/Qspectre\nfind_program(NUGET_PATH NAMES nuget REQUIRED)"}
    write_files(source, {**needs, "cmake/deps.txt": "pybind11;tags/v2.10.1.zip"})
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ProgramFiles(x86)", str(tmp_path))
    program("Microsoft Visual Studio/Installer/vswhere.exe", tmp_path / "vs")
    program("bin/cmake", "cmake version 4.1.0")
    for word, problem in zip(("nuget.exe", "Spectre", "below 4"), lacking(), strict=True):
        assert word in problem
    program("bin/nuget", "")
    (tmp_path / "vs/VC/Tools/MSVC/14.44/lib/spectre/x64").mkdir(parents=True)
    program("bin/cmake", "cmake version 3.25.1")
    assert ["needs CMake 3.26" in each for each in lacking()] == [True]
    program("bin/cmake", "cmake version 3.31.6")
    assert lacking() == []


@pytest.mark.parametrize(
    ("device", "tokens", "passes"),
    [("DirectML", [1, 2], True), ("CPU", [1, 2], False), ("DirectML", [1, 3], False)],
)
def test_the_right_tokens_must_come_from_the_right_device(tmp_path, device, tokens, passes):
    file = tmp_path / "tokens.json"
    file.write_text(json.dumps({"device": device, "tokens": tokens, "expected": [1, 2]}))
    assert build.judge_generation(file, "DirectML").passed == passes


@pytest.mark.slow
@pytest.mark.needs("posix", "network")
def test_generation_on_the_published_cpu_wheel(tmp_path, context):
    site, file = tmp_path / "site", tmp_path / "tokens.json"
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    packages = ["onnxruntime-genai==0.18.0", "onnxruntime==1.32.0", "onnx==1.24.0"]
    subprocess.run([*install, "--target", site, *packages], check=True)
    # As in the session, the only runtime is the one that was packaged from its libraries.
    moved = (site / "onnxruntime").rename(tmp_path / "moved")
    build.package_runtime(context, moved / "capi")

    def generate(provider):
        argv = [sys.executable, "-S", shipped_folder("scripts") / "genai/generate.py"]
        argv += ["--provider", provider, "--runtime", context.out, "--output", file]
        env = {**os.environ, "PYTHONPATH": str(site), "ORT_DISABLE_TELEMETRY": "1"}
        return subprocess.run(argv, env=env, capture_output=True, text=True)

    assert "not been built with DML" in generate("dml").stderr
    assert not file.exists()
    ran = generate("cpu")
    assert ran.returncode == 0, ran.stderr
    assert (
        build.judge_generation(file, "CPU").summary == "CPU generated the same 8 tokens as NumPy."
    )
    assert not build.judge_generation(file, "DirectML").passed
    # No rounding in float16 can change a token.
    assert json.loads(file.read_text())["lead"] > 0.2
