"""The public `noxyard.ort`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from noxyard import ort
from noxyard.core import settings
from tests.ort import standins
from tests.ort.planning import plan_of

DOCS = Path(__file__).parents[2] / "docs"


def test_every_name_is_documented_and_none_is_imported_before_it_is_used():
    page = (DOCS / "reference/api.md").read_text("utf-8")
    for name in dir(ort):
        assert getattr(ort, name)
        assert re.search(rf"`(noxyard\.)?(ort\.)?{name}\b", page)
    lazy = "import sys, noxyard; noxyard.ort; sys.exit('noxyard.plan' in sys.modules)"
    subprocess.run([sys.executable, "-c", lazy], check=True)


@pytest.mark.parametrize(("provider", "gpu"), [("cpu", False), ("cuda", True)])
def test_the_pages_example_gets_the_wheel_the_hardware_and_the_gate(
    tmp_path, monkeypatch, provider, gpu
):
    monkeypatch.setattr(settings, "TABLES", dict(settings.TABLES))
    example = {"__name__": __name__}
    page = (DOCS / "how-to/pipelines.md").read_text("utf-8").partition("## Test the wheel")[2]
    exec(re.search(r"```python\n(.*?)noxyard.register", page, re.S)[1], example)
    wheel = standins.wheel(tmp_path, "onnxruntime_gpu")
    plan = plan_of(example["detector"], tmp_path, f"detector.provider={provider}", wheel=wheel)
    assert plan["detect"].python == ("requirements", "install-wheel")
    assert plan["detect"].needs.gpu == gpu
    assert plan["provider"].action.args[1] == f"{provider.upper()}ExecutionProvider"
    packages = plan["requirements"].action.packages
    assert "pillow" in packages
    assert any("cudnn" in each for each in packages) == gpu
