import json
import re
import tarfile
from types import SimpleNamespace

import pytest

from noxyard.ort.builds import steps, toolchain
from noxyard.ort.builds import tree as build_tree


@pytest.fixture
def ctx(tmp_path):
    (tmp_path / "out").mkdir()
    warnings = []
    return SimpleNamespace(
        out=tmp_path / "out",
        log=print,
        warn=warnings.append,
        warnings=warnings,
        progress=lambda *_: None,
    )


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.fixture
def prepare(ctx, tmp_path):
    """Prepares a tree for sources with these digests. Says what an earlier build has left."""
    tree, source = tmp_path / "tree", tmp_path / "source"
    tree.mkdir()

    def run(sources, *, image="one", clean=False):
        touch(tree, "Release/.ninja_log", "Release/a.o")
        touch(source, *sources)
        listing, toolchain = tmp_path / "listing.json", tmp_path / "image.json"
        listing.write_text(json.dumps(sources))
        toolchain.write_text(image)
        kept = (tree, "Release")
        build_tree.prepare(ctx, *kept, source, listing, [toolchain], clean, False)
        return {each.name for each in tree.glob("Release/*")}

    run({"a.cc": "1"})
    return run


@pytest.mark.parametrize("reason", [{"image": "two"}, {"clean": True}])
def test_the_tree_starts_again(prepare, reason):
    assert prepare({"a.cc": "1"}, **reason) == set()


@pytest.mark.parametrize(("left", "stays"), [(".git/HEAD", False), (".git/index", True)])
def test_an_interrupted_clone_of_vcpkg_is_removed(prepare, tmp_path, left, stays):
    tree = tmp_path / "tree"
    touch(tree / "vcpkg", left)
    assert bool(build_tree.needs_preparing(tree, "Release")) != stays
    assert prepare({"a.cc": "1"}) == {".ninja_log", "a.o"}
    assert (tree / "vcpkg").exists() == stays


def test_what_a_container_read_in_a_users_folder_is_listed(tmp_path):
    tree, kit = tmp_path / "tree/Release", tmp_path / "kit"
    touch(kit, "lib/a b.so", "bin/nvcc")
    touch(tree, "CMakeFiles/3.31/CMakeCUDACompiler.cmake")
    (tree / "build.ninja").write_text(
        "build x: LINK x.o | /opt/cuda/lib/a$ b.so /usr/lib/libm.so\n"
        "  LINK_LIBRARIES = -L/opt/cuda/stubs -L/usr/lib -lcuda\n"
    )
    [compiler] = tree.glob("CMakeFiles/*/*")
    compiler.write_bytes(b'set(CMAKE_CUDA_COMPILER "/opt/cuda/bin/nvcc")\n')

    found = set(build_tree.files_read(tree, {"/opt/cuda": str(kit)}))

    by_name = [f"stubs/libcuda.{each}" for each in ("so", "a", "dylib")]
    assert found == {str(kit / name) for name in ("lib/a b.so", "bin/nvcc", *by_name)}


@pytest.mark.parametrize(("wheels", "said"), [((), "no wheel"), (("a.whl", "b.whl"), "several")])
def test_anything_but_one_wheel_fails(ctx, tmp_path, wheels, said):
    touch(tmp_path / "dist", *wheels)
    verdict = build_tree.take_wheel(tmp_path, ctx.out)
    assert not verdict.passed
    assert said in verdict.summary


@pytest.mark.needs("posix")
def test_the_packed_tree_is_pruned_and_the_tree_is_not(ctx, tmp_path):
    folder = tmp_path / "Release"
    kept = ["a test", "lib/onnxruntime/x.o", "_deps/onnx-src/x.py"]
    pruned = ["onnxruntime/a.py", "pybind11/a", "models", "_deps/re2-src/run"]
    touch(folder, *kept, *pruned)
    for name in ("a test", "_deps/re2-src/run"):
        (folder / name).chmod(0o755)

    build_tree.pack(ctx, folder)

    with tarfile.open(ctx.out / "build-tree.tar.gz") as archive:
        files = {each.name: each for each in archive if each.isfile()}
        assert archive.extractfile("Release/perms.txt").read() == b"./a test\n"
    assert files.keys() == {f"Release/{name}" for name in (*kept, "perms.txt")}
    assert files["Release/a test"].mode == 0o755
    assert all((folder / name).exists() for name in (*kept, *pruned))
    assert not (folder / "perms.txt").exists()


def test_the_counters_of_an_older_ccache_are_understood(ctx):
    lines = ["# a.cc", "direct_cache_hit", "secondary_storage_hit"]
    lines += ["# b.cc", "cache_miss", "direct_cache_miss", "secondary_storage_timeout"]
    (ctx.out / toolchain.CCACHE_STATISTICS).write_text("\n".join(lines))

    verdict = toolchain.ccache_report(ctx, ctx.out)

    assert verdict.summary == "1 of 2 objects came from ccache, 1 of them from the remote cache"
    assert verdict.measures[0].value == 50
    assert len(ctx.warnings) == 1


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("c++: fatal error: Killed signal terminated program cc1plus", "build.jobs"),
        ("nvcc error   : 'cicc' died due to signal 9 (Kill signal)", "build.jobs"),
        ("-- Hash mismatch, removing...", "deps.txt"),
        ("  Compatibility with CMake < 3.5 has been removed from CMake.", "POLICY_VERSION"),
        ("a.cc:1:1: fatal error: error writing to /tmp/a.s: No space left on device", "disk"),
        ("#error -- unsupported GNU version! gcc versions later than 13 are not", "build.gcc"),
        ("BuildError: cuda_home and cudnn_home paths must be specified and valid.", "cuda_home"),
        ("java.net.UnknownHostException: services.gradle.org", "GRADLE_OPTS"),
        ("/bin/sh: 1: ccache: not found", "build.ccache=false"),
        ("fatal: unable to access 'x': Could not resolve host: github.com", "deps=system"),
    ],
)
def test_each_known_failure_has_its_one_hint(line, remedy):
    [hint] = [each for each in steps.BUILD_HINTS if re.search(each.pattern, line)]
    assert remedy in hint.remedy


@pytest.mark.parametrize(
    ("line", "is_error"),
    [
        ("/onnxruntime_src/a.cc:3:5: error: 'x' was not declared in this scope", True),
        ("a.cc:1:10: fatal error: b.h: No such file or directory", True),
        ('a.cu(12): error: identifier "x" is undefined', True),
        ("a.cu(12): error #177-D: variable was declared but never referenced", True),
        ("C:\\a.cc(3,5): error C2065: 'x': undeclared identifier", True),
        ("a.obj : error LNK2019: unresolved external symbol", True),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", True),
        ("a.cc:(.text+0x5): undefined reference to `f()'", True),
        ("CMake Error at CMakeLists.txt:6 (project):", True),
        ("[3/564] Building CXX object core/framework/error_code.cc.o", False),
        ("-- Performing Test HAS_ERROR_FLAG - Failed", False),
        ("a.cc:3:5: warning: unused variable 'error' [-Wunused-variable]", False),
        ("c++ -Wno-error=deprecated -Werror -c a.cc", False),
    ],
)
def test_the_first_error_is_a_compilers(line, is_error):
    assert bool(re.search(steps.FIRST_ERROR, line)) == is_error
