"""`[builds.NAME]`, pasted flags, outputs and the mirror of dependencies."""

import hashlib
import re
import shutil
import ssl
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from noxyard.core import files
from noxyard.core.config import Config
from noxyard.core.provenance import assignment
from noxyard.errors import NoxyardError
from noxyard.ort.builds import toolchain, tree
from noxyard.ort.builds.settings import Build
from noxyard.ort.releases import ONNXRUNTIME
from noxyard.pipelines.ort_build import build_wheel_cpu, build_wheel_cuda, ort_build
from noxyard.pipelines.release import package
from noxyard.pipelines.smoke import smoke
from noxyard.tools.remote.call import _given_values
from tests.ort.build.support import arguments_of, make_plan, standin
from tests.transfer.servers import serving

HOW_TO = Path(__file__).parents[3] / "docs/how-to"
PAGE = (HOW_TO / "configurations.md").read_text("utf-8")
builds_for_real = pytest.mark.needs("posix", "cc", "cmake", "ninja", "ccache")


@pytest.fixture
def source(tmp_path):
    return standin(tmp_path / "source")


def declare(source, *flags):
    with (source / "tools/ci_build/build.py").open("a") as file:
        file.writelines(f'parser.add_argument("{each}")\n' for each in flags)


def problems(plan):
    return " ".join(map(str, plan.problems))


def tree_of(plan):
    return plan["build:compile"].cwd.root.path


def test_a_named_build_lies_over_the_table_and_under_variables_and_options(tmp_path):
    (file := tmp_path / "noxyard.toml").write_text(
        '[builds.a]\nconfig = "Debug"\njobs = 2\ngcc = "13"\ndefines = { B = "2" }\n'
        '[build]\nconfig = "MinSizeRel"\ncuda = "12.8"\ndefines = { A = "1" }\n'
    )
    options = ("build.gcc=14", "builds.chosen=a")
    cfg = Config.load(file, {"NOXYARD_BUILD_JOBS": "3"}, options, tmp_path).apply(Build())
    assert (cfg.config, cfg.cuda, cfg.jobs, cfg.gcc) == ("Debug", "12.8", 3, "14")
    assert cfg.defines == {"A": "1", "B": "2"}
    assert Config.load(file, {}, (), tmp_path).apply(Build()).config == "MinSizeRel"
    with pytest.raises(NoxyardError, match=r"There is no \[builds.zed\]. There are: a."):
        Config.load(file, {}, ["builds.chosen=zed"], tmp_path)


def test_an_option_outranks_a_named_build_that_is_an_option_too(tmp_path):
    options = ("build.deps=system", 'builds.a={deps = "vcpkg", gcc = "13"}', "builds.chosen=a")
    cfg = Config.load(None, {}, options, tmp_path).apply(Build())
    assert (cfg.deps, cfg.gcc) == ("system", "13")


@pytest.mark.needs("posix")
def test_outputs_hold_no_library_of_an_older_version_and_no_link_to_itself(tmp_path):
    kept, listing = tmp_path / "tree", tmp_path / "listing.json"
    kept.mkdir()
    for version in ("1.29", "1.30"):
        listing.write_text(f'{{"VERSION_NUMBER": "{version}"}}')
        tree.prepare(None, kept, "Release", tmp_path, listing, (), False, False)
        (folder := kept / "Release").mkdir(exist_ok=True)
        (folder / f"libonnxruntime.so.{version}").write_text(version)
        (folder / "libonnxruntime.so").symlink_to(f"libonnxruntime.so.{version}")
    (folder / "deps").mkdir()
    (folder / "deps/libdep.so").write_text("dep")
    (folder / "libdep.so").symlink_to("deps/libdep.so")
    tree.finish(kept, folder, False, ["lib*"], tmp_path)
    taken = {e.name: (e.read_text(), e.is_symlink()) for e in (tmp_path / tree.OUTPUTS).iterdir()}
    assert taken == {
        "libdep.so": ("dep", False),
        "libonnxruntime.so": ("1.30", True),
        "libonnxruntime.so.1.30": ("1.30", False),
    }


@pytest.mark.needs("posix", "cc", "cmake", "ninja")
def test_what_only_an_earlier_build_made_reaches_no_artifact(tmp_path):
    folder = tmp_path / "tree/Release"
    (tmp_path / "a.c").write_text("int a;")
    for name in ("old", "new"):
        (tmp_path / "CMakeLists.txt").write_text(
            f"""
            cmake_minimum_required(VERSION 3.20)
            project(p C)
            add_library(kept SHARED a.c)
            add_library({name} SHARED a.c)
            set_target_properties({name} PROPERTIES VERSION 1)
            file(WRITE ${{CMAKE_BINARY_DIR}}/docs/configured.txt "")
            add_custom_command(OUTPUT "docs/{name} one.txt" COMMAND touch "docs/{name} one.txt")
            add_custom_target(text ALL DEPENDS "docs/{name} one.txt")
            """
        )
        subprocess.run(["cmake", "-GNinja", "-S", tmp_path, "-B", folder], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
    assert (folder / "libold.so.1").exists()

    tree.finish(folder.parent, folder, False, ["lib*", "docs"], tmp_path)
    made = {"libkept.so", "libnew.so", "libnew.so.1", "configured.txt", "new one.txt"}
    assert {each.name for each in (tmp_path / tree.OUTPUTS).rglob("*.*")} == made
    assert not tree.finish(folder.parent, folder, False, ["libold*"], tmp_path).passed
    tree.pack(SimpleNamespace(out=tmp_path, progress=lambda *_: None), folder)
    with tarfile.open(tmp_path / tree.ARCHIVE) as archive:
        packed = {Path(name).name for name in archive.getnames()}
    assert made <= packed
    assert packed.isdisjoint({"libold.so", "libold.so.1", "old one.txt"})


def test_the_mirror_passes_over_no_line_of_deps_txt(source):
    deps, sha1 = source / "cmake/deps.txt", "AB" * 20
    deps.write_text(f"# name;url;sha1\r\na; https://example.com/a.zip; {sha1}\nb;/b.zip;{sha1}\n")
    checkout = make_plan(ort_build, source).checkout(ONNXRUNTIME)
    assert toolchain.deps_archives(checkout) == (("example.com/a.zip", "ab" * 20),)
    deps.write_text(f"a,https://example.com/a.zip,{sha1}\n")
    with pytest.raises(NoxyardError, match="line 1: this is not NAME;URL;SHA1"):
        toolchain.deps_archives(checkout)


def test_with_no_name_it_is_the_build_of_the_cpu_wheel(source):
    general, usual = (make_plan(each, source) for each in (ort_build, build_wheel_cpu))
    assert general["build:compile"] == usual["build:compile"]


def test_pasted_flags_choose_the_image_and_are_given_once(source):
    pasted = (
        "--use_cuda --build_wheel --parallel \\\n --use_cache --cuda_version=12.6 --nvcc_threads 4 "
        "--build_java\xa0--cmake_generator Ninja --cmake_extra_defines CMAKE_CUDA_ARCHITECTURES=86 "
        "--cmake_extra_defines 'A=b c'"
    )
    named = (f"builds.gpu.args={pasted}", "builds.chosen=gpu")
    plan = make_plan(ort_build, source, *named)
    arguments = arguments_of(plan)
    flags = [each for each in arguments if each.startswith("--")]
    assert len(flags) == len(set(flags))
    assert {"--cuda_version=12.6", "CMAKE_CUDA_ARCHITECTURES=86", "A=b c"} <= set(arguments)
    assert arguments[arguments.index("--nvcc_threads") + 1] == "4"
    image = plan["build:image"].action.build_args
    assert (image["BASE_IMAGE"][:16], image["JDK"]) == ("nvidia/cuda:12.6", "17")
    assert "artifact:build-gpu" in plan.steps
    assert not plan.problems
    assert tree_of(make_plan(smoke, source, *named, "smoke.provider=cuda")) == tree_of(plan)


def test_flags_of_ours_can_be_left_out_and_variables_choose_the_tree(source):
    settings = ("build.wheel=false", "build.without_flags=--build_shared_lib,--parallel")
    plan = make_plan(ort_build, source, *settings)
    gone = {"--build_shared_lib", "--parallel", "8", "--enable_pybind", "--build_wheel"}
    assert gone & set(arguments_of(make_plan(ort_build, source))) == gone
    assert not gone & set(arguments_of(plan))
    other = make_plan(ort_build, source, *settings, "build.env.CFLAGS=-O1")
    assert other["build:compile"].env["CFLAGS"] == "-O1"
    assert tree_of(other) != tree_of(plan)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["args=--minimal_build --disable_exceptions"],
            "--disable_exceptions cannot be combined with",
        ),
        (["args=--build_wasm"], "which a wheel needs. Set build.wheel=false."),
        (["wheel=false", "args=--enable_pybind --disable_rtti"], "--enable_pybind turns on"),
        (["wheel=false", "args=--build_wheel"], "build.wheel is false"),
        (["wheel=false", "args=--disable_exceptions"], "does nothing without --minimal_build"),
        (["args=--cuda_home /cuda"], "does nothing without --use_cuda"),
        (["wheel=false", "args=--use_cuda --disable_rtti"], "ignores --disable_rtti"),
        (["args=--use_xnnpack --disable_contrib_ops"], "ignores --disable_contrib_ops"),
        (["without_flags=--enable_pybind"], "A wheel needs --enable_pybind"),
        (["without_flags=--build_shared_lob"], "has no flag --build_shared_lob"),
        (["deps=system", "deps_mirror=."], "Only CMake's own downloads"),
        (["deps_mirror=nowhere"], "which is no folder"),
    ],
)
def test_what_upstream_would_ignore_fails_preflight(source, settings, message):
    assert message in problems(make_plan(ort_build, source, *(f"build.{e}" for e in settings)))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("args=--a 'b", "not closed"),
        ("args=--a ${{ inputs.b }}", "Write its value"),
        ("args=--a --config Debug", "Set build.config"),
        ("outputs=../other", "inside the tree"),
        ("outputs=/etc/passwd", "inside the tree"),
        ("without_flags=--update", "nothing would be built"),
        ("wheel=false", "build_wheel_cpu needs a wheel"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(source, setting, message):
    with pytest.raises(NoxyardError, match=message):
        make_plan(build_wheel_cpu, source, f"build.{setting}")


def test_a_named_build_is_never_replaced_by_a_published_wheel(yard):
    yard.write("noxyard.toml", '[builds.debug]\nconfig = "Debug"\n')
    assert "no ONNX Runtime checkout" in yard.fails("smoke", "--build", "debug").output
    said = yard.passes("smoke", "--build", "debug", "--wheel", "pypi:1.32.0", "--dry-run").output
    assert "--build debug was not used" in said


def test_telemetry_is_left_out_unless_it_is_asked_for(source):
    assert "--no_telemetry" not in arguments_of(make_plan(ort_build, source))
    declare(source, "--no_telemetry")
    assert "--no_telemetry" in arguments_of(make_plan(ort_build, source))
    asked = make_plan(ort_build, source, "build.telemetry=true")
    assert not any("telemetry" in each for each in arguments_of(asked))


def test_the_checkouts_dockerfile_gets_the_cuda_of_its_own_workflows(source):
    (source / "VERSION_NUMBER").write_text("1.30.0")
    (docker := source / "tools/ci_build/github/linux/docker").mkdir(parents=True)
    (docker / "Dockerfile.manylinux2_28_cuda").touch()
    (workflows := source / ".github/workflows").mkdir(parents=True)
    (workflows / "linux_cuda_ci.yml").write_text("'BASEIMAGE=r/cuda13_x:1'\n--cuda_version=13.1")
    (workflows / "linux_tensorrt_ci.yml").write_text(
        "BASEIMAGE=r/cuda12_x:2 TRT_VERSION=10.1-1.cuda12.9' --cuda_version=12.8"
    )
    declare(source, "--use_tensorrt")

    def plan(*settings):
        return make_plan(build_wheel_cuda, source, "build.checkout_dockerfile=true", *settings)

    usual = plan()
    given = usual["build:image"].action.build_args
    assert (given["BASEIMAGE"], given["TRT_VERSION"]) == ("r/cuda13_x:1", "")
    assert "--cuda_home=/usr/local/cuda-13.1" in arguments_of(usual)
    given = plan("build.args=--use_tensorrt --cuda_version=12.8")["build:image"].action.build_args
    assert (given["BASEIMAGE"], given["TRT_VERSION"]) == ("r/cuda12_x:2", "10.1-1.cuda12.9")
    assert "no base image with CUDA 12.6" in problems(plan("build.cuda=12.6"))


@builds_for_real
def test_a_build_with_no_wheel_leaves_its_outputs_also_in_a_teams_pipeline(yard, source):
    section = (HOW_TO / "pipelines.md").read_text("utf-8").partition("## Check a build")[2]
    [example] = re.findall(r"```python\n(.*?)```", section, re.S)
    yard.write("noxfile.py", example.replace("libonnxruntime", "onnxruntime_pybind11_state"))
    with (yard.folder / "noxfile.py").open("a") as file:
        file.write('noxyard.register("ort_build")\n')
    yard.write(
        "noxyard.toml",
        """
        [builds.minimal]
        deps = "system"
        wheel = false
        args = "--minimal_build --disable_exceptions"
        outputs = ["*_state.so", "onnxruntime"]
        """,
    )
    options = ("--source", source, "--runner", "host")
    yard.passes("ort_build", "minimal", *options)
    artifact = yard.artifact("build-minimal")
    assert subprocess.run([artifact / "onnxruntime_pybind11_state.so"]).returncode == 42
    assert (artifact / "onnxruntime/greeting.py").exists()
    assert not list(artifact.rglob("*.whl"))
    said = yard.passes("library_size", *options).output
    assert "empty tree" not in said
    assert "The build is builds.minimal." in said
    said = yard.fails("ort_build", "minimal", *options, "--set", "build.outputs=*.dll").output
    assert "nothing that fits *.dll" in said


@pytest.mark.needs("ort-source", "cmake")
def test_a_release_with_no_flag_for_a_mirror_takes_its_archives_too(ort_source, tmp_path):
    plan = make_plan(ort_build, ort_source, f"build.deps_mirror={tmp_path}")
    assert "--use_vcpkg" not in arguments_of(plan)
    assert any(e.startswith("onnxruntime_CMAKE_DEPS_MIRROR_DIR=") for e in arguments_of(plan))
    wanted = toolchain.deps_archives(plan.checkouts[0])
    for address, _ in wanted:
        (tmp_path / address).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / address).touch()
    # The checkout's own reader of deps.txt, up to where it would start to download.
    reader = (ort_source / "cmake/external/onnxruntime_external_deps.cmake").read_text()
    reader = reader[reader.index("file(STRINGS") : reader.index("endforeach()")]
    listed = (ort_source / "cmake/deps.txt").read_text()
    (tmp_path / "deps.txt").write_text(listed)
    names = re.findall(r"(?m)^([^#;\n]+);", listed)
    (tmp_path / "read.cmake").write_text(
        "cmake_minimum_required(VERSION 3.20)\n"
        f'set(onnxruntime_CMAKE_DEPS_MIRROR_DIR "{tmp_path}")\n'
        f'include("{files.shipped_folder("scripts")}/build/fetched_deps.cmake")\n'
        f"{reader}endforeach()\n"
        + "".join(f'message("${{DEP_URL_{name}}} ${{DEP_SHA1_{name}}}")\n' for name in names)
    )
    said = subprocess.run(
        ["cmake", "-P", "read.cmake"], cwd=tmp_path, capture_output=True, text=True
    )
    assert said.stderr.splitlines() == [f"{tmp_path / each} {sha1}" for each, sha1 in wanted]


@pytest.mark.slow
@pytest.mark.needs("network", "posix")
def test_a_prefetch_fills_the_mirror_and_an_offline_build_takes_it_from_the_bundle(
    yard, source, tmp_path
):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    yard.write(
        "noxfile.py",
        """
        import noxyard
        from noxyard.ort.builds import settings, toolchain
        from noxyard.ort.releases import ONNXRUNTIME

        @noxyard.pipeline()
        def take(plan):
            folder = plan.settings(settings.Build).deps_mirror
            mirror = toolchain.mirror_for(plan, plan.checkout(ONNXRUNTIME), folder)
            plan.artifact("archives", mirror)

        noxyard.register(take)
        """,
    )
    call = ("take", "--source", source, "--set", "build.deps_mirror=mirror")
    online = (*call, "--set", f"downloads.ca_bundle={tmp_path / 'ca.pem'}", "--prefetch", "bundle")
    with serving(b"archive", tls) as server:
        (source / "cmake/deps.txt").write_text(f"#a;https://b;c\nonnx;{server.url};{'0' * 40}\n")
        assert "but cmake/deps.txt expects 0000" in yard.fails(*online).output
        assert not (yard.folder / "mirror").exists()
        sha1 = hashlib.sha1(b"archive").hexdigest()
        (source / "cmake/deps.txt").write_text(f"onnx;{server.url};{sha1}\r\n")
        yard.passes(*online)
    address = server.url.removeprefix("https://")
    assert (yard.folder / "mirror" / address).read_bytes() == b"archive"
    shutil.rmtree(yard.folder / "mirror")
    yard.passes(*call, "--offline", "bundle", "--cache-dir", tmp_path / "other cache")
    assert (yard.artifact("archives") / address).read_bytes() == b"archive"


def test_upstreams_workflows_on_the_page_have_no_conflict(tmp_path):
    [text] = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
    tables = files.parse_toml(text.replace("/opt/intel/openvino", tmp_path.as_posix()))["builds"]
    assert len(tables) == 8
    for name, table in tables.items():
        plan = make_plan(ort_build, None, assignment(f"builds.{name}", table), f"builds={name}")
        assert [each.message for each in plan.problems] == []


def test_another_machine_gets_the_chosen_builds_settings_and_no_others(tmp_path):
    (file := tmp_path / "noxyard.toml").write_text(
        '[build]\ndeps = "system"\n[builds.a]\ngcc = "13"\n[builds.b]\nenv.MY_TOKEN = "hunter2222"'
    )
    given = _given_values(Config.load(file, {}, ["builds.chosen=a"], tmp_path), [])
    options = [assignment(key, value) for key, value in given.items()]
    assert "hunter2" not in str(options)
    assert Config.load(None, {}, options, tmp_path).apply(Build()) == Build(deps="system", gcc="13")


def test_a_release_leg_refuses_a_build_with_no_wheel(source):
    with pytest.raises(NoxyardError, match="package needs a wheel"):
        make_plan(package, source, "build.wheel=false")


def test_a_job_gets_its_build_and_an_unknown_one_is_refused(yard):
    yard.write(
        "noxfile.py",
        """
        import noxyard
        from noxyard import Job, Workflow

        job = Job("asan", "ort_tests", pool="ubuntu-24.04", profile=None, build="asan")
        noxyard.register()
        noxyard.add_workflow(Workflow("ours", [job]))
        """,
    )
    yard.write("noxyard.toml", '[ci]\ninstall = "git+https://example.com/n@' + "0" * 40 + '"\n')
    assert "There is no [builds.asan]" in yard.fails("ci").output
    yard.passes("ci", "--set", "builds.asan.config=Debug")
    assert any("--build asan" in each.read_text() for each in yard.folder.rglob("ours.yml"))


@builds_for_real
def test_a_named_builds_red_run_is_reproduced_without_trust(yard, source):
    yard.write("noxyard.toml", '[builds.a]\ndeps = "system"\noutputs = ["*.dll"]\n')
    yard.fails("ort_build", "a", "--source", source, "--runner", "host")
    said = yard.fails("reproduce", yard.record("ort_build")["id"], "--source", source).output
    assert "It failed here too" in said
