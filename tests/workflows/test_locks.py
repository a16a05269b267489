"""The locks that CI jobs install from, and how pip's settings reach uv."""

import os
import re
import runpy
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from noxyard.core.environments import indexes
from noxyard.core.settings import Packages
from noxyard.workflows import uv_install
from tests.workflows.project import ROOT, run

WANTED = runpy.run_path(str(ROOT / ".ci/relock.py"))["requirements"](ROOT / "pyproject.toml")


@pytest.mark.parametrize("lock", WANTED, ids=lambda lock: lock.name)
def test_a_lock_holds_only_pins_with_hashes_and_satisfies_pyproject(lock):
    pins = {}
    for line in lock.read_text().replace("\\\n", "").splitlines():
        pin = re.fullmatch(r"([\w-]+)==([\w.]+)( ; [^:/]+?)?( +--hash=sha256:[0-9a-f]{64})+", line)
        assert pin, line
        pins.setdefault(pin[1], []).append(pin[2])
    for wanted in map(Requirement, WANTED[lock]):
        versions = pins.get(canonicalize_name(wanted.name))
        assert versions, f"{wanted}: run nox -s lock"
        fits = [each in wanted.specifier for each in versions]
        assert any(fits) if wanted.marker else all(fits), f"{wanted}: run nox -s lock"


@pytest.mark.slow
@pytest.mark.needs("network")
@pytest.mark.parametrize(
    "platform",
    [
        f"{processor}-{system}"
        for processor in ("x86_64", "aarch64")
        for system in ("manylinux_2_28", "pc-windows-msvc", "apple-darwin")
    ],
)
def test_no_builder_has_to_compile_a_locked_package(platform, tmp_path):
    argv = [find_uv_bin(), "pip", "install", "--dry-run", "--target", tmp_path, "--no-deps"]
    argv += ["--only-binary", ":all:", "--python-version", "3.12", "--python-platform", platform]
    for lock in WANTED:
        code, output = run(*argv, "-r", lock)
        assert code == 0, output


def test_the_installer_imports_only_the_standard_library():
    code = f"import sys; sys.path.append({str(ROOT / 'ci')!r}); import {uv_install.__name__}"
    assert run(sys.executable, "-I", "-S", "-c", code) == (0, "")


def test_uv_gets_the_mirror_that_pip_would_use(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = https://example.com/weak\ntrusted-host = example.com\n"
        f"extra-index-url =\n  {(tmp_path / 'gone').as_uri()}\n  https://example.com/more\n"
        "[install]\nindex-url = https://me:it's@example.com/simple\nfind-links = https://weak\n"
    )
    for name in [each for each in os.environ if re.match("PIP_|UV_.*INDEX", each)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_QUIET", "1")  # With it, `pip config list` prints nothing.
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path.as_uri()} https://example.com/wheels")
    variables = uv_install.uv_variables(indexes.Indexes.of(Packages()))
    assert {name: value for name, value in variables.items() if name.startswith("UV_")} == {
        "UV_DEFAULT_INDEX": "https://me:it's@example.com/simple",
        "UV_EXTRA_INDEX_URL": "https://example.com/more",
        "UV_FIND_LINKS": f"{tmp_path.as_uri()},https://example.com/wheels",
        "UV_INSECURE_HOST": "example.com",
    }
