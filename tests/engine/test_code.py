"""A step's key covers the code of noxyard that it can reach, and no other."""

import ast
import shutil
import time

import pytest

from noxyard.core.files import PACKAGE, Memo, shipped_folder
from noxyard.core.store import code
from tests.ort.build.support import standin


@pytest.mark.needs("posix", "cc", "cmake", "ninja")
def test_a_build_runs_again_only_for_code_that_it_reaches(yard, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "copy" / "noxyard")
    for name in ("scripts", "docker"):
        shutil.copytree(shipped_folder(name), copy / f"shipped-{name}", dirs_exist_ok=True)
    options = ["--source", standin(tmp_path / "source"), "--runner", "host"]
    options += ["--set", "build.deps=system"]

    def build_after_editing(*files):
        for file in files:
            file.write_text(f"{file.read_text()}# An edit.\n")
        yard.passes("build_wheel_cpu", *options, env={"PYTHONPATH": str(copy.parent)})
        return yard.statuses("build_wheel_cpu")

    assert build_after_editing()["build:compile"] == "ran"
    folders = ("workflows", "tools", "cli", "core/report")
    unreached = [file for folder in folders for file in (copy / folder).rglob("*.py")]
    assert any("azure" in file.name for file in unreached)
    assert set(build_after_editing(*unreached).values()) == {"skipped"}
    for reached in ("ort/builds/tree.py", "core/files.py"):
        assert build_after_editing(copy / reached)["build:compile"] == "ran"


@pytest.fixture
def package(tmp_path, monkeypatch, yard):
    files = {
        "__init__.py": "def __getattr__(name):\n    from noxyard import lazy\n",
        "step.py": "if TYPE_CHECKING:\n    import noxyard.typed\n\n\nfrom noxyard import near\n",
        "near.py": "def work():\n    from noxyard.deep.far import (\n        name,\n    )\n",
        **dict.fromkeys(("deep/__init__.py", "deep/far.py", "lazy.py", "typed.py"), ""),
    }
    for name, text in files.items():
        yard.write(f"noxyard/{name}", text)
    monkeypatch.setattr(code, "PACKAGE", yard.folder / "noxyard")
    return code.PACKAGE


@pytest.mark.parametrize(
    ("module", "edited", "counts"),
    [
        ("noxyard.step", "deep/far.py", True),
        ("noxyard.step", "deep/__init__.py", True),
        ("noxyard.step", "typed.py", False),
        ("noxyard.step", "lazy.py", False),
        ("noxyard", "lazy.py", True),
        ("a_teams_module", "typed.py", True),
    ],
)
def test_which_edits_count(package, tmp_path, module, edited, counts):
    memo = Memo()
    memo.folder = tmp_path / "answers"
    time.sleep(0.05)  # A file that was only just written is not remembered.
    before = code.own_digest([module], memo)
    memo.save()
    assert any(memo.folder.iterdir())
    (package / edited).write_text("# An edit.\n")
    assert (code.own_digest([module], memo) != before) == counts


def imports_in(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "A relative import would not be followed."
        yield from (f"{node.module}.{each.name}" for each in node.names)
    elif isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from imports_in(child)


def test_every_import_that_python_sees_is_found():
    for file in PACKAGE.rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        seen = {name for name in imports_in(tree) if name.split(".")[0] == "noxyard"}
        assert seen <= code.own_imports(file.relative_to(PACKAGE).as_posix()), file


def test_what_the_catalog_adds_to_every_step_is_reached():
    reached = code.reachable_files(["noxyard.core.actions.base"])
    assert {"ml/torch.py", "ort/__init__.py", "genai/__init__.py"} <= reached
    assert not {"ort/runtime.py", "tools/ci.py", "pipelines/whisper.py"} & reached
