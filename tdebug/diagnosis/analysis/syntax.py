"""The user's source as syntax trees."""

import ast
from functools import lru_cache

from tdebug.recording.log import Recording


def syntax(recording: Recording, file: str | None) -> ast.Module:
    """Empty if the file cannot be read, or has been edited into something that does not parse."""
    return _parse("\n".join(recording.source_lines(file)))


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
