"""Drops the user's modules from Python's caches, so that an edit is seen."""

import contextlib
import importlib
import linecache
import os
import sys
from collections.abc import Iterable

from tdebug.tensors.frames import is_user_file

_NEVER_FORGOTTEN = {"__main__", "__mp_main__", "tdebug", "torch"}


def forget_user_modules() -> None:
    """Make the next import of any of the user's modules read its source again."""
    forget(list(sys.modules))


def forget(names: Iterable[str]) -> None:
    """Drop those of the named modules that are the user's own Python code."""
    # Chosen first and dropped after: a namespace package looks its parent up to give its own path.
    chosen = [name for name in names if name.partition(".")[0] not in _NEVER_FORGOTTEN and _is_user_module(name)]
    for name in chosen:
        attributes = vars(sys.modules.pop(name))
        if file := attributes.get("__file__"):
            _remove_stale_bytecode(file, attributes.get("__cached__"))
    for file in [file for file in linecache.cache if is_user_file(file)]:
        del linecache.cache[file]
    importlib.invalidate_caches()


def _is_user_module(name: str) -> bool:
    attributes = getattr(sys.modules.get(name), "__dict__", {})  # getattr on a lazy module would import things
    if isinstance(file := attributes.get("__file__"), str):
        return file.endswith(".py") and is_user_file(file)  # an extension module cannot be loaded twice
    parent = name.rpartition(".")[0]
    if attributes.get("__spec__") is None or (parent and parent not in sys.modules):
        return False
    folders = list(attributes.get("__path__", ()))
    return bool(folders) and all(map(is_user_file, folders))


def _remove_stale_bytecode(source: str, cached: str | None) -> None:
    """Python checks a .pyc by size and whole seconds, so it misses a quick edit of one character."""
    with contextlib.suppress(OSError):  # no cache, or a folder that is read-only
        if cached and os.stat(source).st_mtime_ns >= os.stat(cached).st_mtime_ns:
            os.remove(cached)
