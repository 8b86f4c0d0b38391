"""Joins lines into entries for the console: a command, or a Python statement of one line or of several."""

import ast
import codeop
import re
from collections.abc import Iterable, Iterator

from tdebug.client.commands.table import COMMANDS
from tdebug.client.console import split_command

_CONTINUES = re.compile(r"[\s#]|(else|elif|except|finally)\b")


def _lacks_lines(text: str) -> bool:
    try:
        return codeop.compile_command(text, "<console>", "exec") is None
    except (SyntaxError, ValueError, OverflowError):  # Running it will say so.
        return False


def _has_body(text: str) -> bool:
    try:
        return any(hasattr(node, "body") or hasattr(node, "cases") for node in ast.parse(text).body)
    except (SyntaxError, ValueError):
        return False


class Block:
    """An indented block ends at a line that is not indented. One that is being typed also ends at an empty line."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    @property
    def _python(self) -> str:
        return split_command("\n".join(self.lines))[1]

    def feed(self, line: str, typed: bool) -> list[str]:
        """Returns the entries that this line completes."""
        ends = not _CONTINUES.match(line) if line.strip() else typed
        if self.lines and ends and not _lacks_lines(self._python):
            return [*self.flush(), *self.feed(line, typed)]
        if not self.lines:
            line = line.strip().lstrip("\ufeff")
            if not line or line.startswith("#"):
                return []
            command, rest = split_command(line)
            if command is not COMMANDS["print"] or not _lacks_lines(rest):
                return [line]
        self.lines.append(line)
        return [] if _lacks_lines(self._python) or _has_body(self._python) else self.flush()

    def flush(self) -> list[str]:
        lines, self.lines = self.lines, []
        return ["\n".join(lines).rstrip()] if lines else []


def entries(lines: Iterable[str]) -> Iterator[str]:
    block = Block()
    for line in lines:
        yield from block.feed(line, typed=False)
    yield from block.flush()
