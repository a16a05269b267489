"""Save the bytecode of an environment's packages when they are first imported.

This file is copied into the environment's site-packages, where a .pth file imports it. Compiling
every file at installation takes far longer, because most are never imported. It works in spite of
PYTHONDONTWRITEBYTECODE, which still keeps bytecode out of every other folder.
"""

from __future__ import annotations

import marshal
import os
import sys
from importlib import machinery

TYPE_CHECKING = False  # Every Python of the environment imports this, and `typing` is slow.
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_SITE = os.path.dirname(__file__)  # noqa: PTH120 (as is pathlib)


class SourceFileLoader(machinery.SourceFileLoader):
    def source_to_code(self, data: Any, path: Any, *args: Any, **options: Any) -> CodeType:  # type: ignore[override]
        code = super().source_to_code(data, path, *args, **options)
        # Otherwise Python saves it, or the caller has asked for something other than an import.
        if sys.dont_write_bytecode and path == self.path and not options:
            from importlib.util import MAGIC_NUMBER, cache_from_source

            stats = self.path_stats(path)
            fields = (0, int(stats["mtime"]) & 0xFFFFFFFF, stats["size"])  # PEP 552's header.
            header = MAGIC_NUMBER + b"".join(each.to_bytes(4, "little") for each in fields)
            # This is atomic, and does nothing if the folder is read-only.
            self.set_data(cache_from_source(path), header + marshal.dumps(code))
        return code


def _finder_for(folder: str) -> machinery.FileFinder:
    if not f"{folder}{os.sep}".startswith(_SITE + os.sep) or not os.path.isdir(folder):  # noqa: PTH112
        raise ImportError("not a folder of this environment")
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


sys.path_hooks.insert(0, _finder_for)
sys.path_importer_cache.pop(_SITE, None)
