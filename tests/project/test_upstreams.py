"""`core` names no upstream project: it gets what it needs of them through the catalog."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from noxyard import catalog
from noxyard.core import provenance
from noxyard.core.actions.execution import diagnose_log
from noxyard.core.config import leaves, load_table
from noxyard.core.files import PACKAGE
from noxyard.core.settings import Sources
from noxyard.executorch.webgpu import EXECUTORCH
from noxyard.genai.checkout import GENAI
from noxyard.ort.releases import ONNXRUNTIME

NAMES = re.compile(r"(?i:onnx|torch|genai)|(?<![A-Za-z])(ORT|[Oo]rt)(?![a-z])")
FORCED = {
    "torch_backend": "a public parameter of `Plan.environment`, which `Install` holds",
    "torch from PyTorch's index of that build": "documents that parameter",
    "uploads are ignored, except for torch": "documents the public `exclude_newer`",
    "every pin but those of torch and CUDA": "the help of the setting `packages.keep_pins`",
}


def names_an_upstream(line):
    return bool(NAMES.search(re.sub("|".join(map(re.escape, FORCED)), "", line)))


def lines_of_core():
    for file in sorted((PACKAGE / "core").rglob("*.py")):
        for line in file.read_text("utf-8").splitlines():
            yield file.relative_to(PACKAGE).as_posix(), line


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ('"ORT_DISABLE_TELEMETRY"', True),
        ('".onnx"', True),
        ("from noxyard.ort import api", True),
        ("OrtTests", True),
        ("torch_backend or is_torch(name)", True),
        ("install.torch_backend", False),
        ("import sorted, REPORT, short_name", False),
    ],
)
def test_an_upstreams_name_is_recognised(line, found):
    assert names_an_upstream(line) == found


def test_core_names_no_upstream():
    assert [(file, line) for file, line in lines_of_core() if names_an_upstream(line)] == []


def test_each_forced_mention_is_still_there():
    assert [text for text in FORCED if all(text not in line for _, line in lines_of_core())] == []


def test_each_upstreams_checkout_has_its_settings():
    names = [kind.name for kind in (ONNXRUNTIME, EXECUTORCH, GENAI)]
    assert [upstream.source for upstream in catalog.upstreams()] == names
    assert list(vars(Sources())) == [*names, "own"]


def test_reading_the_contributions_imports_nothing_else():
    code = (
        "import sys; from noxyard import catalog; catalog.upstreams(); "
        "print(*(name for name in sys.modules if name.startswith('noxyard.')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(loaded) == {f"noxyard.{name}" for name in ("catalog", *catalog.UPSTREAMS)}


@pytest.mark.parametrize("name", catalog.TABLES)
def test_what_a_table_declares_about_records_names_its_settings(name):
    keys = dict(leaves(load_table(name), name))
    declared = provenance.declared_for(name)
    for setting in (*declared.texts, *declared.files):
        assert f"{name}.{setting}" in keys
        assert provenance.belongs_to_the_run(f"{name}.{setting}")


@pytest.mark.parametrize(
    "key",
    [
        "bench.result_repo",
        "build.ccache_remote",
        "build.mounts",
        "cache.remote",
        "package.sign",
        "release.repository_url",
        "reproduce.trust",
        "sources.genai.path",
    ],
)
def test_no_record_holds_a_setting_of_the_machine_or_of_where_results_go(key):
    table = key.partition(".")[0]
    assert key in dict(leaves(load_table(table), table))
    assert not provenance.belongs_to_the_run(key)


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("RuntimeError: unable to write to file </torch_41_7>", "docker.shm_gib"),
        ("error: Failed to fetch: `https://download.pytorch.org/whl/cpu/`", "packages.find_links"),
    ],
)
def test_torchs_errors_get_their_remedy_in_any_steps_log(tmp_path, said, remedy):
    (log := tmp_path / "step.log").write_text(said)
    (found,), _ = diagnose_log(SimpleNamespace(hints=(), first_error=""), log)
    assert remedy in found
