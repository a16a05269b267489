"""What `--python` and `--on` learn of a machine's packages."""

import sys
import zipfile

import pytest

from noxyard.core.facts import Machine

METADATA = "Metadata-Version: 2.1\nName: Torch\nVersion: 2.9.0a0+git1234567\n"


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("source", "torch.egg-info/PKG-INFO"),
        ("site", "torch-2.9.0a0_git1234567-py3.12.egg-info"),
        ("torch-2.9.egg", "EGG-INFO/PKG-INFO"),
        ("torch.zip", "torch-2.9.dist-info/METADATA"),
    ],
)
def test_a_package_is_found_however_it_was_installed(tmp_path, monkeypatch, entry, name):
    if entry.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / entry, "w") as archive:
            archive.writestr(name, METADATA)
    else:
        (tmp_path / entry / name).parent.mkdir(parents=True)
        (tmp_path / entry / name).write_text(METADATA)
        (tmp_path / entry / "interrupted-1.0.dist-info").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / entry))
    packages = Machine.of_interpreter(sys.executable).packages
    assert packages["torch"] == "2.9.0a0+git1234567"
    assert "interrupted" not in packages
