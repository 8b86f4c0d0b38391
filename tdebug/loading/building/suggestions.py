"""Suggests constructor arguments from how nearby files call the same class."""

import ast
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from tdebug.loading.errors import short_path
from tdebug.loading.source import syntax

_FILES_READ = 300


def suggestions(folder: Path, callee: str, parameters: list[str]) -> dict[str, tuple[str, str]]:
    """For each parameter that some call gives a constant: that constant, and the call's `file:line`."""
    found: list[dict[str, tuple[str, str]]] = []
    for path in itertools.islice(_nearby_files(folder), _FILES_READ):
        for tree in _trees(path, callee):
            for call in ast.walk(tree):
                if isinstance(call, ast.Call) and syntax.last_name(call.func) == callee:
                    given = dict(zip(parameters, call.args)) | {k.arg: k.value for k in call.keywords if k.arg}
                    place = f"{short_path(path)}:{call.lineno}"
                    found.append({n: (text, place) for n, node in given.items() if (text := constant(node, tree))})
    # The fullest call comes last and wins, so that the values suit each other.
    return {name: value for call in sorted(reversed(found), key=len) for name, value in call.items()}


def constant(node: ast.expr, tree: ast.Module, depth: int = 3) -> str:
    """The source of a literal that the expression is, or is assigned, or has as its argparse default."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
        return node.value  # -a takes a word without quotes
    if not syntax.reads(node):
        return ast.unparse(node)
    if isinstance(node, ast.Call) and syntax.last_name(node.func) in ("int", "float") and node.args:
        return constant(node.args[0], tree, depth)
    name = syntax.last_name(node)
    sources: list[ast.expr] = []
    for other in ast.walk(tree) if name and depth else ():
        if (assigned := syntax.assigned_name(other)) and assigned[0] == name:
            sources.append(assigned[1])
        elif isinstance(other, ast.Call) and syntax.last_name(other.func) == "add_argument":
            flags = [str(flag.value).lstrip("-") for flag in other.args if isinstance(flag, ast.Constant)]
            if name in (flag.replace("-", "_") for flag in flags):
                sources += [keyword.value for keyword in other.keywords if keyword.arg == "default"]
    return next(filter(None, (constant(source, tree, depth - 1) for source in sources)), "")


def _nearby_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in itertools.islice(os.walk(folder), _FILES_READ):
        folders[:] = sorted(name for name in folders if not re.match(r"[._]|v?env|site-packages|node_modules", name))
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".py") or name == "README.md")


def _trees(path: Path, word: str) -> Iterator[ast.Module]:
    """A Python file, or each example in a README, if it mentions the word."""
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return
    examples = re.finditer(r"```py\w*\n(.*?)```", text, re.DOTALL)
    pieces = [text] if path.suffix == ".py" else ["\n" * text.count("\n", 0, m.start(1)) + m[1] for m in examples]
    for piece in pieces:
        if word in piece:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # someone else's invalid escape sequences
                    tree = ast.parse(piece)
            except (SyntaxError, ValueError):  # a neighbour that is not Python 3 has nothing to suggest
                continue
            yield tree
