"""Imports a file from any directory, and tolerates packages that are not installed."""

import __future__

import argparse
import ast
import contextlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import BuiltinImporter, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tdebug.loading import user_modules
from tdebug.loading.errors import describe, root_cause
from tdebug.loading.source import syntax
from tdebug.loading.source.placeholders import Placeholder
from tdebug.tensors.frames import is_user_file


class ParsedFile:
    """A parsed file, whose parts compile with their real file name and line numbers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree = ast.parse(path.read_bytes(), str(path))  # from bytes: the parser honours a BOM or a coding line
        futures = [node for node in self.tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        postponed = any(alias.name == "annotations" for node in futures for alias in node.names)
        self._flags = __future__.annotations.compiler_flag if postponed else 0

    def compile(self, node: ast.stmt | ast.expr) -> CodeType:
        if isinstance(node, ast.expr):
            return self._compile(ast.Expression(node), "eval")
        # After a `pass`, a lone string is not taken for the docstring.
        is_stray_string = isinstance(node, ast.Expr) and node not in self.tree.body[:1]
        return self._compile(ast.Module([ast.Pass(), node] if is_stray_string else [node], []), "exec")

    def _compile(self, tree: ast.Module | ast.Expression, mode: str) -> CodeType:
        code: CodeType = compile(ast.fix_missing_locations(tree), str(self.path), mode, self._flags, dont_inherit=True)
        return code

    def execute(self, statement: ast.stmt, names: dict[str, Any]) -> ImportError | None:
        """Run one statement. If it fails because a package is missing, bind placeholders and return the error."""
        if isinstance(statement, ast.Import) and len(statement.names) > 1:
            errors = [self.execute(ast.copy_location(ast.Import([a]), statement), names) for a in statement.names]
            return next(filter(None, errors), None)
        # Inside `try: import x` the import must fail, because the file tests for that.
        was_lenient, _finder.lenient = _finder.lenient, isinstance(statement, syntax.IMPORTS)
        try:
            exec(self.compile(statement), names)
        except (ImportError, NameError) as raised:
            error = root_cause(raised)
            if not isinstance(error, ImportError):
                raise
            placeholder = Placeholder(describe(error))
            names.update({name: placeholder for name in syntax.binds(statement) if name not in names})
            return error
        finally:
            _finder.lenient = was_lenient
        return None


class _StatementLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, run: Callable[[ModuleType], None] | None = None) -> None:
        super().__init__(name, path)
        self._run = run

    def exec_module(self, module: ModuleType) -> None:
        if self._run:
            return self._run(module)
        source = ParsedFile(Path(self.path))
        for statement in source.tree.body:
            source.execute(statement, vars(module))


class _ImportFinder(MetaPathFinder):
    """Finds the target under its chosen name, and the user's other modules while a plain import is running."""

    lenient = False
    target: ModuleSpec | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self.target and name == self.target.name:
            return self.target
        if not self.lenient or BuiltinImporter.find_spec(name):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and spec.origin.endswith(".py") and is_user_file(spec.origin)):
            return None
        spec.loader = _StatementLoader(name, spec.origin)
        return spec


_finder = _ImportFinder()
_added_modules: set[str] = set()
_added_folders: list[str] = []


@contextlib.contextmanager
def fresh_imports(program: str, notes: list[str]) -> Iterator[None]:
    """Undo the last load's imports, and run the block as if its file had been started with no arguments."""
    user_modules.forget(_added_modules)
    sys.path[:] = [folder for folder in sys.path if folder not in _added_folders]
    modules, folders, argv = set(sys.modules), list(sys.path), sys.argv
    sys.argv = [program]
    sys.meta_path.insert(0, _finder)
    try:
        with _nothing_required(notes):
            yield
    finally:
        sys.meta_path.remove(_finder)
        sys.argv, _finder.target = argv, None
        _added_modules.clear()
        _added_modules.update(set(sys.modules) - modules)
        _added_folders[:] = [folder for folder in sys.path if folder not in folders]


@contextlib.contextmanager
def _nothing_required(notes: list[str]) -> Iterator[None]:
    """Let argparse hand over its defaults even when, say, `--data` is required."""
    original = argparse.ArgumentParser.parse_known_args

    def parse(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        for action in [] if args else parser._actions:
            if action.required and action.nargs != "*":
                action.required = False
                notes.append(f"The file's required argument {action.dest} was left as {action.default}.")
        return original(parser, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        argparse.ArgumentParser.parse_known_args = original  # type: ignore[method-assign]


def package_root(source: ParsedFile) -> Path:
    """The folder that holds the file's outermost package, or else the file."""
    levels = [node.level for node in ast.walk(source.tree) if isinstance(node, ast.ImportFrom)]
    root, depth = source.path.parent, 0
    while root != root.parent and (depth < max(levels, default=0) or (root / "__init__.py").is_file()):
        root, depth = root.parent, depth + 1
    return root


def import_file(source: ParsedFile, run: Callable[[ModuleType], None]) -> None:
    """Import the file's packages, then have `run` fill the file's own module."""
    root = package_root(source)
    sys.path.insert(0, str(root))
    sys.path += [str(folder) for folder in _import_folders(source) if str(folder) not in sys.path]
    parts = [re.sub(r"\W", "_", part) for part in source.path.relative_to(root).with_suffix("").parts]
    if parts[-1] == "__init__":
        parts.pop()
    user_modules.forget([name for name in sys.modules if name.partition(".")[0] == parts[0]])
    top = root / source.path.relative_to(root).parts[0]
    while parts[0] in sys.modules:  # a file called `token.py` must not replace the standard one
        parts[0] += "_"
    name = ".".join(parts)
    loader = _StatementLoader(name, str(source.path), run)
    _finder.target = importlib.util.spec_from_file_location(name, source.path, loader=loader)
    _finder.lenient = True
    try:
        if len(parts) > 1:
            _import_package(parts[0], top)
        importlib.import_module(name)
    finally:
        _finder.lenient = False


def _import_package(name: str, folder: Path) -> None:
    """Import by path, since a search by name would miss `my-project` and might find an installed `datasets`."""
    init = folder / "__init__.py"
    spec = ModuleSpec(name, None, is_package=True)
    if init.is_file():
        spec = importlib.util.spec_from_file_location(name, init, loader=_StatementLoader(name, str(init))) or spec
    spec.submodule_search_locations = [str(folder)]
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    if init.is_file() and spec.loader:
        spec.loader.exec_module(package)


def _import_folders(source: ParsedFile) -> list[Path]:
    """The file's folder, those above it that hold something it imports, and the working directory."""
    imported = {alias.name for node in ast.walk(source.tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {n.module or "" for n in ast.walk(source.tree) if isinstance(n, ast.ImportFrom) and not n.level}
    paths = [Path(*name.split(".")) for name in imported if name.partition(".")[0] not in sys.modules]
    above = [
        folder
        for folder in source.path.parents[1:-1]
        if any((folder / path).is_dir() or (folder / f"{path}.py").is_file() for path in paths)
    ]
    return [source.path.parent, *above, Path.cwd()]
