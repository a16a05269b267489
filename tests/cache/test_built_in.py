"""What the built-in steps share, and with whom."""

import pytest

from noxyard.pipelines.ort_build import build_wheel_cpu
from noxyard.pipelines.ort_tests import ort_tests
from noxyard.pipelines.smoke import smoke
from tests.ort.build.support import CPU_ARTIFACT, standin
from tests.ort.planning import plan_of
from tests.support.desk import Desk


@pytest.mark.parametrize("runner", ["host", "docker"])
@pytest.mark.parametrize(("session", "name"), [(smoke, "run"), (ort_tests, "tests")])
def test_a_step_that_tries_the_wheel_depends_on_the_machine(tmp_path, session, name, runner):
    given = {"wheel": "pypi:onnxruntime==1.21.0", "source": standin(tmp_path / "source")}
    step = plan_of(session, tmp_path, runner=runner, **given)[name]
    assert (step.needs.processor, step.watch) == (True, True)


@pytest.mark.slow
@pytest.mark.needs("posix", "c++", "cmake", "ninja")
def test_a_wheel_and_its_test_results_serve_a_clone_elsewhere(tmp_path):
    settings = ["build.deps=system", "ort_tests.suites=onnxruntime_test_all"]
    settings += [f"cache.remote={tmp_path / 'shared'}"]

    def both(desk, *more):
        options = ["--source", standin(desk.folder / "source"), "--runner=host"]
        options += [f"--set={each}" for each in (*settings, *more)]
        return desk.run(ort_tests, *options), desk.run(build_wheel_cpu, *options)

    pushed = both(Desk(tmp_path / "ci"), "cache.push=true")
    tested, built = both(desk := Desk(tmp_path / "a desk/elsewhere"))

    assert [each.status for each in (*pushed, tested, built)] == ["passed"] * 4
    assert (tested["tests"].skip, built["build:compile"].skip) == ("shared", "shared")
    assert list(desk.artifact(CPU_ARTIFACT).glob("*.whl"))
