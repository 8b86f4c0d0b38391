"""Finds values for constructor arguments in the files near the model's. They are read, and never run."""

import ast
import contextlib
import copy
import functools
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdebug.loading.errors import short_path
from tdebug.loading.source import syntax
from tdebug.loading.source.importing import ParsedFile, package_root

_MAX_FILES = 300
_MAX_FILE_BYTES = 2**19
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_SKIPPED_FOLDER = re.compile(r"[._]|v?env|site-packages|node_modules")
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.List, ast.Tuple)


@dataclass(frozen=True)
class SuggestedValue:
    text: str  # as -a takes it
    place: str = ""  # the `file:line` that has it; empty for a guess


class NearbyFiles:
    def __init__(self, source: ParsedFile) -> None:
        self._source = source
        self._parsed: dict[Path, list[ast.Module]] = {}

    def arguments(self, callee: str, parameters: list[str]) -> dict[str, list[SuggestedValue]]:
        """For each parameter, the constants that calls of `callee` give it."""
        calls: list[tuple[bool, dict[str, list[SuggestedValue]]]] = []
        for path, tree in self._trees(callee):
            for call in ast.walk(tree):
                if isinstance(call, ast.Call) and syntax.last_name(call.func) == callee:
                    given = dict(zip(parameters, call.args)) | {k.arg: k.value for k in call.keywords if k.arg}
                    place = f"{short_path(path)}:{call.lineno}"
                    values = {name: self._values(node, tree, place) for name, node in given.items()}
                    calls.append((path.parent == self._source.path.parent, values))
        # Another folder may have another class of this name, so the model's own folder comes first.
        # Then the call with the most constants does, so that the first values suit each other.
        calls.sort(key=lambda call: (not call[0], -sum(map(bool, call[1].values()))))
        return {name: [value for _, values in calls for value in values.get(name, ())] for name in parameters}

    def settings(self, name: str) -> list[SuggestedValue]:
        """The values of argparse options, and of keys in JSON and YAML files, that have this name."""
        found = [
            SuggestedValue(text, f"{short_path(path)}:{default.lineno}")
            for path, tree in self._trees("add_argument")
            for default in _argparse_defaults(name, tree)
            for text in constants(default, tree)
        ]
        entry = re.compile(rf"""(?:^|[{{,])[ \t]*["']?{re.escape(name)}["']?[ \t]*:[ \t]*([^#\n]+)""", re.MULTILINE)
        for path, content in self._contents.items():
            if (
                path.suffix in _CONFIG_SUFFIXES
                and (match := entry.search(content))
                and (text := _entry_value(match[1]))
            ):
                line = content.count("\n", 0, match.start(1)) + 1
                found.append(SuggestedValue(text, f"{short_path(path)}:{line}"))
        return found

    def _values(self, node: ast.expr, tree: ast.Module, place: str) -> list[SuggestedValue]:
        values = [SuggestedValue(text, place) for text in constants(node, tree)]
        # The parser behind `args.width` is often in another file than the call.
        return values or (self.settings(node.attr) if isinstance(node, ast.Attribute) else [])

    @functools.cached_property
    def _contents(self) -> dict[Path, str]:
        """The text of each file, the nearest first."""
        own_folder, root = self._source.path.parent, package_root(self._source)
        if Path.cwd() in root.parents[:2] and Path.cwd() != Path.home():
            root = Path.cwd()  # the project, of which `models/` is only a folder
        paths = dict.fromkeys(itertools.islice(itertools.chain(_files_in(own_folder), _files_in(root)), _MAX_FILES))
        contents = {}
        for path in paths:
            with contextlib.suppress(OSError):  # a file that cannot be read has nothing to suggest
                if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
                    contents[path] = path.read_text("utf-8-sig", errors="replace")
        return contents

    def _trees(self, word: str) -> Iterator[tuple[Path, ast.Module]]:
        """Each Python file, and each example in a README, if the file has the word."""
        for path, content in self._contents.items():
            if word in content and path.suffix not in _CONFIG_SUFFIXES:
                if path not in self._parsed:
                    self._parsed[path] = list(_parse([content] if path.suffix == ".py" else _examples(content)))
                yield from ((path, tree) for tree in self._parsed[path])


def constants(node: ast.expr, tree: ast.Module) -> list[str]:
    """The constants that an expression may stand for, as -a takes them."""
    return list(dict.fromkeys(map(_as_argument, _constant_nodes(node, tree, depth=4))))


def _constant_nodes(node: ast.expr, tree: ast.Module, depth: int) -> Iterator[ast.expr]:
    """Follows names to what is assigned to them, or to their argparse defaults."""
    if not syntax.reads(node) and not any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
        yield node
    elif isinstance(node, ast.Call) and syntax.last_name(node.func) in ("int", "float") and node.args:
        yield from _constant_nodes(node.args[0], tree, depth)
    elif isinstance(node, _ARITHMETIC):
        with contextlib.suppress(LookupError):
            yield _NameReplacer(tree, depth).visit(copy.deepcopy(node))
    elif depth and (name := syntax.last_name(node)):
        assignments = filter(None, map(syntax.assigned_name, ast.walk(tree)))
        for value in [*(value for target, value in assignments if target == name), *_argparse_defaults(name, tree)]:
            yield from _constant_nodes(value, tree, depth - 1)


class _NameReplacer(ast.NodeTransformer):
    """Turns `[args.width] * 3` into `[64] * 3`. Raises LookupError if a part is not a constant."""

    def __init__(self, tree: ast.Module, depth: int) -> None:
        self._tree, self._depth = tree, depth

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _ARITHMETIC) or not isinstance(node, ast.expr):
            return self.generic_visit(node)
        for constant in _constant_nodes(node, self._tree, self._depth):
            return constant
        raise LookupError(ast.unparse(node))


def compared_words(name: str, nodes: list[ast.stmt]) -> list[tuple[str, int]]:
    """The strings that a name is compared with, as in `mode == "sum"` or `mode in ("a", "b")`, and their lines."""
    return [
        (_as_argument(word), word.lineno)
        for node in nodes
        for test in ast.walk(node)
        if isinstance(test, ast.Compare) and syntax.last_name(test.left) == name
        for word in getattr(test.comparators[0], "elts", test.comparators)
        if isinstance(word, ast.Constant) and isinstance(word.value, str)
    ]


def _as_argument(node: ast.expr) -> str:
    is_word = isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier()
    return ast.literal_eval(node) if is_word else ast.unparse(node)  # -a takes a word without quotes


def _argparse_defaults(name: str, tree: ast.Module) -> Iterator[ast.expr]:
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and syntax.last_name(call.func) == "add_argument":
            flags = [str(flag.value).lstrip("-") for flag in call.args if isinstance(flag, ast.Constant)]
            if name in (flag.replace("-", "_") for flag in flags):
                options = {keyword.arg: keyword.value for keyword in call.keywords}
                action = getattr(options.get("action"), "value", None)
                if "default" in options:
                    yield options["default"]
                elif action in ("store_true", "store_false"):
                    yield ast.copy_location(ast.Constant(action == "store_false"), call)


def _entry_value(rest_of_line: str) -> str:
    """The value that a JSON or YAML entry starts with, if it is on one line."""
    value = re.match(r"""\[[-\d.,\s\[\]]*\]|"[^"\\]*"|'[^']*'|[\w.+-]+(?=\s*(,|}|$))""", rest_of_line.strip())
    return {"null": "None", "true": "True", "false": "False"}.get(value[0], value[0]) if value else ""


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in itertools.islice(os.walk(folder), _MAX_FILES):
        folders[:] = sorted(name for name in folders if not _SKIPPED_FOLDER.match(name))
        code = [name for name in sorted(files) if name.endswith(".py") or name == "README.md"]
        configs = [name for name in sorted(files) if name.endswith(_CONFIG_SUFFIXES)]
        yield from (Path(parent, name) for name in code + configs[:10])  # more than that is a data set


def _examples(readme: str) -> list[str]:
    """Its Python blocks, each moved down to its own line number."""
    blocks = re.finditer(r"```py\w*\n(.*?)```", readme, re.DOTALL)
    return ["\n" * readme.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def _parse(pieces: list[str]) -> Iterator[ast.Module]:
    for piece in pieces:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # someone else's invalid escape sequences
                tree = ast.parse(piece)
        except (SyntaxError, ValueError):  # a file that is not Python 3 has nothing to suggest
            continue
        yield tree
