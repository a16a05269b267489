import subprocess
import sys

NOXFILE = """
import nox
from noxyard.cli import sessions as internals

@nox.session(venv_backend="none")
def ask(session):
    print(internals.install_only(session), internals.noxfile_name(), internals.session_names())
    print(*internals.siblings(session)[:2])

@nox.session(venv_backend="none")
def then(session):
    print(*internals.siblings(session)[:2])
"""


def test_nox_still_keeps_these_where_we_look(tmp_path):
    (tmp_path / "other.py").write_text(NOXFILE)
    argv = [sys.executable, "-m", "nox", "-f", "other.py", "--install-only"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        "True other.py ['ask', 'then']",
        "() ('then',)",
        "('ask',) ()",
    ]
