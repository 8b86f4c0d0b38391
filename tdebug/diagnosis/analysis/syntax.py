"""The user's source as syntax trees."""

import ast

from tdebug.recording.log import Recording


def syntax(recording: Recording, file: str | None) -> ast.Module:
    """Empty if the file cannot be read, or has been edited into something that does not parse."""
    return recording.syntax(file).tree


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
