"""Traces a NameError back to the import that should have defined the name."""

import ast
import importlib.util
import linecache
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class FailedImport:
    package: str
    file: str
    line: int
    is_star: bool  # then the name is only likely to come from it


def failed_import_behind(error: NameError) -> FailedImport | None:
    """`from absent import *` and `try: import absent` leave names undefined, and the line that uses one is correct."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not error.name or isinstance(error, UnboundLocalError):
        return None
    return _search(error.name, frames[-1].f_globals, set())


def _search(name: str, module: Mapping[str, Any], visited: set[str]) -> FailedImport | None:
    file = module.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or file in visited:
        return None
    visited.add(file)
    nodes = list(ast.walk(ast.parse("".join(linecache.getlines(file)).lstrip("\ufeff"))))
    stars = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                source = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
                if alias.name == "*":
                    stars.append((source, node.lineno))
                elif name == (alias.asname or alias.name.partition(".")[0]) and _is_absent(source):
                    return FailedImport(source.partition(".")[0], file, node.lineno, is_star=False)
    if any(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in nodes):
        return None  # the file gives it a value itself
    for source, line in stars:
        if _is_absent(source):
            return FailedImport(source.partition(".")[0], file, line, is_star=True)
        imported = sys.modules.get(_absolute(source, module.get("__package__")))
        if imported and (found := _search(name, vars(imported), visited)):
            return found
    return None


def _absolute(source: str, package: str | None) -> str:
    try:
        return importlib.util.resolve_name(source, package)
    except ImportError:  # a relative import that leads out of its package
        return source


def _is_absent(source: str) -> bool:
    package = source.partition(".")[0]
    return bool(package) and package not in sys.modules and importlib.util.find_spec(package) is None
