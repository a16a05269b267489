"""Make a private environment for noxyard once, then hand all arguments to nox.

python3 scripts/bootstrap.py -s whisper
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".nox" / "_bootstrap"
PROGRAMS = HOME / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
STAMP = HOME / "installed"
PATH_LINE = f"import sys; sys.path.append({str(ROOT / 'ci')!a})\n"


@contextmanager
def only_installer() -> Iterator[None]:
    """Keep a second bootstrap out until this one is done."""
    HOME.parent.mkdir(exist_ok=True)
    with (HOME.parent / "_bootstrap.lock").open("w") as lock:
        if sys.platform == "win32":
            import errno
            import msvcrt

            while True:
                try:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    if error.errno != errno.EDEADLOCK:  # It gives up every ten seconds.
                        raise
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def pip_wheel(folder: Path) -> Path:
    """Return pip's wheel: Python's own, or the index's where Debian left that out."""
    import importlib.util

    spec = importlib.util.find_spec("ensurepip")
    bundled = Path(spec.origin).parent.glob("_bundled/pip-*.whl") if spec and spec.origin else ()
    for wheel in bundled:
        return wheel

    from urllib.parse import urljoin
    from urllib.request import urlopen

    page = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/pip/"
    with urlopen(page, timeout=60) as reply:
        link = re.search(r'href="([^"#]*pip-25\.2-[^"#]*)#sha256=(\w+)', reply.read().decode())
    if link is None:
        raise OSError("the package index does not list pip 25.2")
    with urlopen(urljoin(page, link[1]), timeout=60) as reply:
        data = reply.read()
    if hashlib.sha256(data).hexdigest() != link[2]:
        raise OSError("pip's download is damaged")
    wheel = folder / "pip.whl"
    wheel.write_bytes(data)
    return wheel


def install() -> None:
    """Have pip install uv, and uv the rest, which takes a fraction of pip's time."""
    import venv
    import zipfile

    print(f"Installing noxyard into {HOME}. This happens once.", file=sys.stderr, flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    venv.create(HOME, symlinks=os.name != "nt")
    (site,) = HOME.glob("Lib/site-packages" if os.name == "nt" else "lib/*/site-packages")
    shutil.copy(ROOT / "scripts/machine/keep_bytecode.py", site / "_keep_bytecode.py")
    (site / "_keep_bytecode.pth").write_text("import _keep_bytecode\n", "ascii")
    # Until noxyard is installed, this file lets its installer be imported.
    (source := site / "_noxyard_source.pth").write_text(PATH_LINE, "ascii")
    with tempfile.TemporaryDirectory() as folder:
        # pip runs twice, the second time to tell its settings. Unpacked, it is compiled only once.
        with zipfile.ZipFile(pip_wheel(Path(folder))) as wheel:
            wheel.extractall(folder)
        run_module(folder, "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
        run_module(folder, "noxyard.workflows.uv_install", str(ROOT))
    source.unlink()
    if sys.platform == "win32":
        # The editable install names the folder in UTF-8, and Python reads that as its code page.
        for file in site.glob("*noxyard*.pth"):
            file.write_text(PATH_LINE, "ascii")


def run_module(pip_folder: str, *words: str) -> None:
    env = {**os.environ, "PYTHONPATH": pip_folder, "PYTHONDONTWRITEBYTECODE": ""}
    # Standard output is kept for nox, whose JSON others parse.
    if status := subprocess.call([PYTHON, "-m", *words], env=env, stdout=sys.stderr):
        raise OSError(f"its installer exited with status {status}.")


def main() -> None:
    if sys.version_info[:2] < (3, 10):  # noqa: UP036 (this is the file that an old Python meets)
        sys.exit("noxyard needs Python 3.10 or newer. Run this script with one.")
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    try:
        with only_installer():
            if not (PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted):
                install()
                STAMP.write_text(wanted)
    except OSError as error:
        sys.exit(
            f"Could not install noxyard: {error}\n"
            "Check that this folder is writable and that pip reaches its index, then try again."
        )

    # nox's fallback backend would look for uv on the PATH.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(PROGRAMS)])
    nox = [str(PYTHON), "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"), *sys.argv[1:]]
    if sys.platform == "win32":
        # Windows cannot replace a process. Ctrl-C reaches nox too, which must get to clean up.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        sys.exit(subprocess.call(nox))
    os.execv(PYTHON, nox)


if __name__ == "__main__":
    main()
