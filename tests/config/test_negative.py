"""No built-in size, count or time is below 0."""

import pytest

from noxyard import NoxyardError, Settings
from noxyard.core.config import Config, load_table


@pytest.mark.parametrize(
    "setting",
    [
        "cache.max_gib",
        "cache.remote_max_gib",
        "runs.keep",
        "docker.shm_gib",
        "build.jobs",
        "compare.threads",
        "run_model.seed",
        "run_model.rtol",
    ],
)
def test_a_negative_number_is_refused_by_name(tmp_path, setting):
    (file := tmp_path / "noxyard.toml").write_text(f"{setting} = -1")
    with pytest.raises(NoxyardError, match=setting):
        Config.load(file, {}, [], tmp_path).apply(load_table(setting.partition(".")[0])())


def test_a_teams_own_number_may_be_negative():
    class Ours(Settings):
        offset: int = 0

    assert Ours(offset=-1).offset == -1
