"""Edited Python files are copied as the build would copy them, or the extension is relinked."""

import pytest

from noxyard.ort.builds import tree

pytestmark = pytest.mark.needs("posix")

COPIES = (
    "cd /build/Release",
    "cmake -E make_directory /build/Release/package",
    'cmake -E copy /src/cmake/../a.py "/src/b c.py" /src/replaced.py /build/Release/package/',
    "cmake -E copy /src/old_name.py package/new_name.py",
    "cmake -E copy /build/Release/made/replaced.py /build/Release/package",
)


@pytest.fixture
def refresh(tmp_path):
    folder, source = tmp_path / "Release", tmp_path / "source"
    (folder / "package").mkdir(parents=True)
    (folder / "CMakeCache.txt").write_text("CMAKE_HOME_DIRECTORY:INTERNAL=/src/cmake\n")
    source.mkdir()
    for name in ("a.py", "b c.py", "old_name.py", "replaced.py"):
        (source / name).write_text(name)

    def run(edited, *more):
        edge = "build onnxruntime_pybind11_state.so: LINK a.o\n  FLAGS = -O2\n  POST_BUILD = "
        (folder / "build.ninja").write_text(edge + " && ".join((*COPIES, *more)))
        done = tree.refresh_staged(folder, source, edited)
        return done, {each.name: each.read_text() for each in (folder / "package").iterdir()}

    return run


def test_each_file_goes_where_the_build_puts_it_last(refresh):
    staged = {"a.py": "a.py", "b c.py": "b c.py", "new_name.py": "old_name.py"}
    assert refresh(["a.py"]) == (True, staged)


def test_a_file_that_the_build_appends_to_is_left_as_it_is(refresh):
    appending = ("cd /build/Release", "cmake -E cat /src/more.py >> package/new_name.py")
    assert refresh(["a.py"], *appending) == (True, {"a.py": "a.py", "b c.py": "b c.py"})


@pytest.mark.parametrize(
    ("edited", "more"),
    [
        (["a.py", "kernel.cc"], ()),
        ([], ()),
        (["a.py"], ("sh -c 'echo more >> package/a.py'",)),
        (["a.py"], ("cmake -E cat /src/more.py >> package/a.py",)),
        (["a.py"], ("cmake -E cat /src/a.py >> package/all.py",)),
        (["a.py"], ("cmake -E copy_directory /src/tools package",)),
        (["a.py"], ("cmake -E copy /src/a.py /elsewhere",)),
        (["a.py"], ("cmake -E copy /src/$$HOME package",)),
    ],
)
def test_anything_else_is_left_to_the_build(refresh, edited, more):
    assert refresh(edited, *more) == (False, {})
