"""Follows a wheel's Python imports through its source, without running any of it."""

from __future__ import annotations

import ast
import functools
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from noxyard.core.network.zips import Archive
from noxyard.ort.release.findings import Fault

PACKAGE = "onnxruntime"

# The model tools put this package's folder on sys.path, and import from it by short names.
_TOOLS_ROOT = "onnxruntime.transformers"
# Some releases of Python 3.11 and 3.12 fail when two threads parse at once.
_PARSING = threading.Lock()
_PROJECTS = {"google": "protobuf"}
_SYSTEM_NAMES = {
    "linux": {"Linux", "linux"},
    "macos": {"Darwin", "darwin"},
    "windows": {"Windows", "win32", "nt"},
}


@dataclass(frozen=True)
class Import:
    """One import statement that runs when its module is imported."""

    module: str
    level: int
    names: tuple[str, ...]
    required: bool
    """False if the module catches its failure, or if a condition may skip it."""


@dataclass(frozen=True)
class ParsedModule:
    imports: tuple[Import, ...]
    names: frozenset[str] | None
    """The names that it may define, or None if a `*` or `__getattr__` makes them unknown."""
    constants: dict[str, str]
    """The strings that it assigns at the top level, by name."""


@functools.lru_cache(2048)  # A release's wheels share nearly all of their source.
def parse(source: bytes, system: str) -> ParsedModule | str:
    """Return a module's imports and names, or the error's text if it cannot be parsed."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error)
    names = set(_bound(tree.body))
    constants = {
        target.id: node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
        if isinstance(target, ast.Name) and isinstance(node.value.value, str)
    }
    known = None if names & {"*", "__getattr__"} else frozenset(names)
    return ParsedModule(tuple(_imports(tree.body, system, True)), known, constants)


def _bound(nodes: Sequence[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _bound(list(ast.iter_child_nodes(node)))


def _imports(body: Sequence[ast.stmt], system: str, required: bool) -> Iterator[Import]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from (Import(each.name, 0, (), required) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield Import(node.module or "", node.level, tuple(n.name for n in node.names), required)
        elif isinstance(node, ast.If):
            holds = _holds_on(node.test, system)
            for branch, taken in (node.body, True), (node.orelse, False):
                if holds in (None, taken):
                    yield from _imports(branch, system, required and holds is taken)
        elif isinstance(node, ast.Try):
            # `except Exception` does not count: ONNX Runtime raises what it caught there later.
            optional = any(each.type and _is_import_error(each.type) for each in node.handlers)
            yield from _imports(node.body, system, required and not optional)
        elif isinstance(node, ast.With):
            optional = any(_is_import_error(each.context_expr) for each in node.items)
            yield from _imports(node.body, system, required and not optional)


def _is_import_error(node: ast.expr) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return bool(names & {"ImportError", "ModuleNotFoundError"})


def _holds_on(test: ast.expr, system: str) -> bool | None:
    """Evaluate a test such as `platform.system() == "Windows"`. Return None for any other test."""
    match test:
        case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=str(name))]):
            if any(name in names for names in _SYSTEM_NAMES.values()):
                return name in _SYSTEM_NAMES.get(system, ())
    return None


class WheelModules:
    """The Python modules of one wheel, by their dotted names."""

    def __init__(self, archive: Archive, system: str) -> None:
        self._archive, self._system = archive, system
        self._files: dict[str, str] = {}
        self._others: set[str] = set()
        """The names of native modules and folders, which have no source to parse."""
        for member in archive.names:
            *folders, file = member.split("/")
            stem = file.partition(".")[0]
            name = ".".join(folders if stem == "__init__" else [*folders, stem])
            self._others.update(".".join(folders[:n]) for n in range(1, len(folders) + 1))
            if file == f"{stem}.py":
                self._files[name] = member
            elif file.endswith((".so", ".pyd")):
                self._others.add(name)

    def __contains__(self, name: str) -> bool:
        return name in self._files or name in self._others

    def parsed(self, name: str) -> ParsedModule | str | None:
        """Parse a module as `parse` does. Return None if it has no source file."""
        if name not in self._files:
            return None
        source = self._archive.read(self._files[name])
        with _PARSING:
            return parse(source, self._system)

    def faults(self, requirements: Collection[str]) -> Iterator[Fault]:
        """Yield what would break `import onnxruntime` with only `requirements` installed."""
        reached = [PACKAGE]
        for name in reached:
            if isinstance(module := self.parsed(name), str):
                yield Fault("imports", f"{self._files[name]} is no Python: {module}", name)
                continue
            for each in module.imports if module else ():
                target = self._absolute(name, each)
                top = target.partition(".")[0]
                if top == PACKAGE:
                    parts = target.split(".")
                    parents = (".".join(parts[:n]) for n in range(1, len(parts) + 1))
                    for found in (*parents, *(f"{target}.{n}" for n in each.names)):
                        if found in self and found not in reached:
                            reached.append(found)
                    for gap in self._gaps(target, each):
                        yield Fault("imports", f"{name} imports {gap}, which is missing", gap)
                elif each.required and top not in sys.stdlib_module_names:
                    project = canonicalize_name(_PROJECTS.get(top, top))
                    if project not in requirements:
                        text = f"{name} imports {top}, which METADATA does not require"
                        yield Fault("imports", text, top)

    def gaps_in_tools(self) -> list[str]:
        """Return the wheel's own modules and names that are imported, but missing or damaged."""
        gaps = set()
        for name in self._files:
            if isinstance(module := self.parsed(name), str):
                gaps.add(name)
                continue
            for each in module.imports if module else ():
                target = self._absolute(name, each)
                if name.startswith(_TOOLS_ROOT) and target.startswith("models."):
                    target = f"{_TOOLS_ROOT}.{target}"
                if target.partition(".")[0] == PACKAGE:
                    gaps.update(self._gaps(target, each))
        return sorted(gap for gap in gaps if gap.rpartition(".")[0] not in gaps)

    def _absolute(self, importer: str, each: Import) -> str:
        if not each.level:
            return each.module
        folders = self._files[importer].split("/")[: -each.level]
        return ".".join([*folders, each.module]).rstrip(".")

    def _gaps(self, target: str, each: Import) -> list[str]:
        if not each.required:
            return []
        if target not in self:
            return [target]
        module = self.parsed(target)
        if isinstance(module, ParsedModule):
            defined = module.names
        else:  # A folder defines nothing but its modules, and a native module cannot be read.
            is_folder = module is None and any(n.startswith(f"{target}.") for n in self._files)
            defined = frozenset() if is_folder else None
        wanted = (name for name in each.names if name != "*" and f"{target}.{name}" not in self)
        return [f"{target}.{n}" for n in wanted if defined is not None and n not in defined]
