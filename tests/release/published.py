"""Microsoft's wheels for Python 3.11, downloaded once into the tests' cache."""

from concurrent.futures import ThreadPoolExecutor

import requests

from noxyard.core.files import sha256_file, write_atomically


def download(file, folder):
    path = folder / file["filename"]
    if not path.exists():
        reply = requests.get(file["url"], timeout=300)
        reply.raise_for_status()
        write_atomically(path, reply.content)
    assert sha256_file(path) == file["hashes"]["sha256"]
    return path


def published(yard, projects, keep=lambda name: True, version="1.21.0"):
    files = []
    for project in projects:
        accept = {"Accept": "application/vnd.pypi.simple.v1+json"}
        page = requests.get(f"https://pypi.org/simple/{project}/", headers=accept, timeout=120)
        files += [f for f in page.json()["files"] if f"-{version}-cp311-" in f["filename"]]
    folder = yard.cache / "published-wheels"
    with ThreadPoolExecutor(3) as pool:
        return list(
            pool.map(lambda f: download(f, folder), (f for f in files if keep(f["filename"])))
        )
