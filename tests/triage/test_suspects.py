"""The suspects, in small histories that are laid out like ONNX Runtime's."""

import pytest
from packaging.version import Version

from noxyard import NoxyardError
from noxyard.tools.triage.suspects import find_suspects
from tests.bisection.repositories import Repository, snapshot

pytestmark = pytest.mark.needs("git")

RULE = "onnxruntime/core/optimizer/merge"
CPU = "onnxruntime/core/providers/cpu"
CUDA = "onnxruntime/core/providers/cuda"
TREE = {
    "VERSION_NUMBER": "1.4.0\n",
    f"{RULE}.h": 'Merge() : RewriteRule("Scale_Merge") {}\n',
    f"{RULE}.cc": "int a = 1;\n",
    "onnxruntime/core/optimizer/list.cc": 'if (disabled.count("Scale_Merge")) {}\n',
    "onnxruntime/test/merge_test.cc": 'Fake() : RewriteRule("Scale_Merge") {}\n',
    f"{CPU}/all.cc": "class KERNEL_CLASS_NAME(kCpu, 1,\n    Blur);\n",
    f"{CPU}/nn/filter.cc": '#include "core/providers/cpu/nn/filter_base.h"\n'
    '#include "core/providers/cpu/nn/shared.h"\nCPU_KERNEL(\n    Blur,\n    1)\n',
    f"{CPU}/nn/filter_base.h": "",
    f"{CPU}/nn/shared.h": 'THROW("The window is too wide: ", size);\n',
    f"{CPU}/nn/other.cc": "CPU_KERNEL(BlurMore, 1)\n",
    f"{CUDA}/filter.cc": "CUDA_KERNEL(Blur, 1)\n",
    f"{CUDA}/filter_impl.cu": "",
    "onnxruntime/contrib_ops/cpu/fast.cc": "CPU_KERNEL(Blur, 1)\n",
}


@pytest.fixture
def ort(tmp_path):
    repository = Repository(tmp_path / "onnx runtime")
    repository.commit(TREE)
    return repository


def add(ort, title, *paths):
    line = f"call({title.replace(' ', '')});\n"
    return ort.commit({path: (ort.folder / path).read_text() + line for path in paths}, title)


def bump(ort, version):
    return ort.commit({"VERSION_NUMBER": f"{version}\n"})


def find(ort, older="1.4.0", newer=None, **given):
    given = {"optimizers": [], "op_types": ["Blur"], "provider": "CPUExecutionProvider"} | given
    return find_suspects(ort.folder, Version(older), newer and Version(newer), **given)


def titles(found):
    return [each.title for each in found.commits]


def test_an_optimizers_commits_are_ranked_and_the_checkout_is_only_read(ort):
    ort.git("tag", "-a", "-m", "A release", "v1.4.0")
    older = ort.git("rev-parse", "HEAD")
    best = add(ort, "Extend scale merge", f"{RULE}.cc")
    add(ort, "Narrow", f"{RULE}.cc")
    add(ort, "Wide", f"{RULE}.cc", f"{CPU}/all.cc", f"{CPU}/nn/filter.cc")
    spaced = (ort.folder / f"{RULE}.cc").read_text().replace("a = 1;", "a=1;  // One.")
    ort.commit({f"{RULE}.cc": spaced}, "Layout")
    newer = add(
        ort, "Elsewhere", "onnxruntime/core/optimizer/list.cc", "onnxruntime/test/merge_test.cc"
    )
    (ort.folder / f"{RULE}.h").unlink()
    for setting in ("color.ui=always", "grep.lineNumber=true", "diff.noprefix=true"):
        ort.git("config", *setting.split("="))
    before = snapshot(ort.folder)

    found = find(ort, optimizers=["Scale_Merge"])
    assert titles(found) == ["Extend scale merge", "Narrow", "Wide", "Layout"]
    assert (found.older, found.newer, found.total) == (older, newer, 5)
    assert (found.commits[0].commit, found.files) == (best, [f"{RULE}.cc"])
    assert snapshot(ort.folder) == before


def test_a_kernel_is_found_by_its_registration_under_its_provider(ort):
    ort.git("tag", "v1.4.0")
    for path in TREE:
        add(ort, path.rpartition("/")[2].replace(".", " "), path)
    own = [f"{CPU}/nn/filter.cc", f"{CPU}/nn/filter_base.h", "onnxruntime/contrib_ops/cpu/fast.cc"]
    assert find(ort).files == own
    on_gpu = find(ort, provider="CUDAExecutionProvider")
    assert sorted(on_gpu.files) == [f"{CUDA}/filter.cc", f"{CUDA}/filter_impl.cu"]
    assert find(ort, op_types=["Unknown("]).commits == []


@pytest.mark.parametrize(
    "error",
    [
        "[FAIL] The window is too wide: 7",
        "/src/onnxruntime/core/providers/cpu/nn/shared.h:1 failed",
        r"D:\a\onnxruntime\core\providers\cpu\nn\shared.h:1 failed",
        "shared.h:1 failed",
    ],
)
def test_an_error_leads_to_its_source(ort, error):
    ort.git("tag", "v1.4.0")
    add(ort, "Check", f"{CPU}/nn/shared.h")
    assert titles(find(ort, error=error)) == ["Check"]


def test_with_no_tag_or_branch_a_release_is_the_last_commit_of_its_number(ort):
    older = add(ort, "Before", f"{CPU}/nn/filter.cc")
    bump(ort, "1.5.0")
    newer = add(ort, "Within", f"{CPU}/nn/filter.cc")
    bump(ort, "1.6.0")
    add(ort, "After", f"{CPU}/nn/filter.cc")
    found = find(ort, "1.4.2", "1.5.0")
    assert (found.older, found.newer, titles(found)) == (older, newer, ["Within"])
    for older, newer in (("1.5.0", "1.6.0"), ("1.5.0", "1.5.1")):
        with pytest.raises(NoxyardError, match=f"has no release {newer}"):
            find(ort, older, newer)


def test_patch_releases_are_found_on_their_minors_remote_branch(ort):
    ort.git("checkout", "-q", "-b", "release")
    older = add(ort, "Late", f"{CPU}/nn/filter.cc")
    bump(ort, "1.4.1")
    newer = add(ort, "Patch", f"{CPU}/nn/filter.cc")
    bump(ort, "1.4.2")
    ort.git("update-ref", "refs/remotes/origin/rel-1.4.0", "HEAD")
    ort.git("checkout", "-q", "main")
    bump(ort, "1.5.0")
    found = find(ort, "1.4.0", "1.4.1")
    assert (found.older, found.newer, titles(found)) == (older, newer, ["Patch"])


def test_what_the_older_release_took_in_one_squashed_commit_is_no_change(ort):
    ort.git("branch", "rel-1.4.0")
    bump(ort, "1.5.0")
    kept = "int a = 1;\nint b;\nint c;\n"
    picks = [ort.commit({f"{RULE}.cc": kept + more}) for more in ("draft();\n", "d();\ne();\n")]
    add(ort, "New", f"{RULE}.cc")
    ort.git("checkout", "-q", "rel-1.4.0")
    ort.git("cherry-pick", "--no-commit", *picks)
    ort.commit({}, "Take two fixes")
    ort.git("checkout", "-q", "main")
    assert titles(find(ort, optimizers=["Scale_Merge"])) == ["New"]


def test_a_checkout_without_the_history_is_refused(ort, tmp_path):
    ort.git("tag", "v1.4.0")
    with pytest.raises(NoxyardError, match=r"HEAD has no commit that 1\.4\.0 lacks"):
        find(ort)
    bump(ort, "1.5.0")
    ort.git("clone", "-q", "--depth=1", ort.folder.as_uri(), tmp_path / "shallow")
    ort.git("config", "remote.origin.partialclonefilter", "blob:none")
    for folder, said in (
        (ort.folder, "partial clone"),
        (tmp_path / "shallow", "--unshallow"),
        (tmp_path, "no git history"),
    ):
        ort.folder = folder
        with pytest.raises(NoxyardError, match=said):
            find(ort)
