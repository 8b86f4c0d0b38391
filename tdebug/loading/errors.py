"""Turns errors into messages that are clear without a traceback."""

import contextlib
import difflib
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from typing import Any

from tdebug.loading.missing_names import failed_import_behind
from tdebug.protocol.options import Refusal
from tdebug.tensors.frames import is_user_file

_INSTALL_ADVICE = f"The interpreter is {sys.executable}: install the package there, or run tdebug where it is."


class Unavailable(ImportError):
    """A name was used whose definition had failed. The message says how and where it failed."""


class MissingArguments(Exception):
    def __init__(self, builder: Callable[..., Any], parameters: dict[str, Parameter]) -> None:
        super().__init__(some(parameters))
        self.builder = builder
        self.parameters = parameters  # by the name that -a takes, such as `config.depth`


def short_path(file: str | os.PathLike[str]) -> str:
    relative = os.path.relpath(file)
    return os.fspath(file) if relative.startswith("..") else relative


def root_cause(error: BaseException) -> BaseException:
    """The error itself or, for a NameError that a missing package explains, an error that names the package."""
    failed = failed_import_behind(error) if isinstance(error, NameError) else None
    if failed is None or not isinstance(error, NameError):
        return error
    comes = "probably comes" if failed.is_star else "comes"
    place = _place(failed.file, failed.line, linecache.getline(failed.file, failed.line))
    message = f"No module named {failed.package!r}, which {error.name} {comes} from{place}\n{_INSTALL_ADVICE}"
    return Unavailable(message).with_traceback(error.__traceback__)


def headline(error: BaseException) -> str:
    error = root_cause(error)
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, Unavailable):
        return first_line
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def describe(error: BaseException) -> str:
    """Type, message, and the innermost line of the user's code."""
    error = root_cause(error)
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
        text += f"\n{_INSTALL_ADVICE}"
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


def shape_text(shape: tuple[int, ...]) -> str:
    """As `-i` takes it."""
    return "x".join(map(str, shape)) or "()"
