"""Turns what went wrong into messages that stand without a traceback."""

import contextlib
import difflib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from typing import Any

from tdebug.loading.user_modules import is_user_file
from tdebug.protocol.options import Refusal


class Unavailable(ImportError):
    """A name was used whose definition had failed. The message says how and where it failed."""


class MissingArguments(Exception):
    def __init__(self, builder: Callable[..., Any], missing: dict[str, Parameter]) -> None:
        super().__init__(some(missing))
        self.builder = builder
        self.missing = missing  # by the name that -a takes, such as `config.depth`


def short_path(file: str | os.PathLike[str]) -> str:
    relative = os.path.relpath(file)
    return os.fspath(file) if relative.startswith("..") else relative


def headline(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def describe(error: BaseException) -> str:
    """Type, message, and the innermost line of the user's code."""
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename and is_user_file(error.filename):
        return f"{type(error).__name__}: {error.msg}" + _place(error.filename, error.lineno, error.text)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    place = _place(frames[-1].filename, frames[-1].lineno, frames[-1].line) if frames else ""
    if isinstance(error, Unavailable):
        return str(error) + (f"\nIt is needed:{place}" if place else "")
    text = f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ") + place
    if isinstance(error, ModuleNotFoundError):
        text += f"\nThe interpreter is {sys.executable}: install the package there, or run tdebug where it is."
    return text


def _place(file: str, line: int | None, source: str | None) -> str:
    return f"\n  {short_path(file)}:{line or 1}" + (f"\n    {source.strip()}" if source else "")


@contextlib.contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Report whatever the block raises as a Refusal, with the error as its cause."""
    try:
        yield
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        raise Refusal(f"{doing} failed: {describe(error)}") from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def existing_file(name: str) -> str:
    """The absolute path of a file that the user named."""
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        raise Refusal(f"{name} is a folder. Name a file in it.")
    folder, base = os.path.split(path)
    neighbours = os.listdir(folder) if os.path.isdir(folder) else []
    raise Refusal(f"No such file: {name}.{did_you_mean(base, neighbours)}")


def some(items: Iterable[object], limit: int = 8) -> str:
    """A list for a one-line message."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")
