"""A source file as statements. A compound statement stands for its header alone."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


@dataclass
class Statement:
    first: int
    last: int
    end: int  # The last line of its block.
    nodes: list[Any]  # Several if they share a line.

    @property
    def is_loop(self) -> bool:
        return any(isinstance(node, ast.For | ast.AsyncFor | ast.While) for node in self.nodes)

    @property
    def is_with(self) -> bool:
        return any(isinstance(node, ast.With | ast.AsyncWith) for node in self.nodes)

    @cached_property
    def targets(self) -> list[str]:
        """The variables and attributes that it is sure to assign, in order."""
        sure = self.nodes[:1] if any(_body(node) for node in self.nodes) else self.nodes
        return [name for node in sure for target in _targets(node) for name in _assigned(target)]

    @cached_property
    def names(self) -> list[str]:
        """Every variable in it."""
        parts = (part for node in self.nodes for child in header(node) for part in ast.walk(child))
        return list(dict.fromkeys(part.id for part in parts if isinstance(part, ast.Name)))


class Source:
    def __init__(self, text: str) -> None:
        self.tree = ast.Module([], [])  # It stays empty if the file has been edited into something that does not parse.
        with suppress(SyntaxError, ValueError):
            self.tree = ast.parse(text)

    @cached_property
    def _statements(self) -> dict[int, Statement]:
        found: dict[int, Statement] = {}
        for node in _walk(self.tree):
            start = node.pattern if isinstance(node, ast.match_case) else node
            first = min(part.lineno for part in [start, *getattr(node, "decorator_list", ())])
            parts = (part for child in header(node) for part in ast.walk(child)) if _body(node) else [node]
            last = max([start.lineno, *(getattr(part, "end_lineno", None) or 0 for part in parts)])
            statement = found.get(first) or Statement(first, last, getattr(node, "end_lineno", last), [])
            statement.nodes.append(node)
            statement.last = max(statement.last, last)
            found.update(dict.fromkeys(range(first, last + 1), statement))
        return found

    def statement_at(self, line: int) -> Statement:
        return self._statements.get(line) or Statement(line, line, line, [])

    def loops_around(self, line: int) -> list[Statement]:
        """Outermost first."""
        loops = (each for start, each in self._statements.items() if start == each.first and each.is_loop)
        return [loop for loop in loops if loop.first <= line <= loop.end]

    def can_run(self, line: int, top_level: bool) -> bool:
        """Whether Python has instructions for this line's statement. A `def` or a docstring does not count."""
        statement = self.statement_at(line)
        if not any(map(_does_work, statement.nodes)):
            return False
        in_functions, anywhere = self._compiled_lines
        return not (anywhere if top_level else in_functions).isdisjoint(range(statement.first, statement.last + 1))

    @cached_property
    def _compiled_lines(self) -> tuple[set[int | None], set[int | None]]:
        codes = [compile(self.tree, "<source>", "exec", dont_inherit=True)]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        lines = [(bool(code.co_flags & inspect.CO_OPTIMIZED), line) for code in codes for _, _, line in code.co_lines()]
        return {line for in_function, line in lines if in_function}, {line for _, line in lines}


def _does_work(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return not (is_text or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef))


@lru_cache(maxsize=64)
def parse(text: str) -> Source:
    return Source(text)


def header(node: ast.AST) -> list[ast.AST]:
    return [child for child in ast.iter_child_nodes(node) if not isinstance(child, _BLOCKS)]


def _body(node: ast.AST) -> list[Any]:
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, _BLOCKS)]


def _walk(node: ast.AST) -> Iterator[Any]:
    for child in _body(node):
        yield child
        yield from _walk(child)


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    if isinstance(node, ast.AugAssign | ast.For) or (isinstance(node, ast.AnnAssign) and node.value):
        return [node.target]
    return [item.optional_vars for item in node.items if item.optional_vars] if isinstance(node, ast.With) else []


def _assigned(target: ast.expr) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for part in target.elts for name in _assigned(part)]
    if isinstance(target, ast.Starred | ast.Subscript):
        return _assigned(target.value)
    if isinstance(target, ast.Attribute):
        return [f"{target.value.id}.{target.attr}"] if isinstance(target.value, ast.Name) else []
    return [target.id] if isinstance(target, ast.Name) else []
