"""Python that was typed on the command line: `NAME=VALUE` pairs and expressions."""

import ast
import re
from collections.abc import Iterable
from typing import Any

import torch

from tdebug.loading.errors import user_code
from tdebug.loading.source import syntax
from tdebug.protocol.options import Refusal

_NAMED = re.compile(r"\s*([^\W\d][\w.]*)\s*=(?!=)\s*(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf"), "-inf": float("-inf")}


def split_name(text: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(text)
    return (named[1], named[2].strip()) if named else (None, text.strip())


def pairs(flag: str, texts: Iterable[str]) -> dict[str, str]:
    """The last value given for each name."""
    found = {}
    for text in texts:
        name, value = split_name(text)
        if name is None or not value:
            raise Refusal(f"{flag} {text}: expected NAME=VALUE.")
        found[name] = value
    return found


def parse_code(text: str) -> list[ast.stmt]:
    """For finding the names that typed text reads. Text that is not Python reads none."""
    try:
        return ast.parse(text.strip()).body
    except SyntaxError:
        return []


def with_torch(namespace: dict[str, Any], **extra: Any) -> dict[str, Any]:
    return {"torch": torch, "nn": torch.nn, **namespace, **extra}


def evaluate(text: str, namespace: dict[str, Any], *, wants_text: bool = False) -> Any:
    """A Python expression, or a string that lost its quotes to the shell (`LSTM`, `gpt-nano`)."""
    names = with_torch(namespace)
    if text.lower() in _WORDS and not (wants_text and text.islower()):
        return _WORDS[text.lower()]
    if re.fullmatch(r"[\w./~-]+", text):
        code = parse_code(text)
        read = syntax.reads(code[0]) if code else set()
        if not code or read - names.keys() or (read and wants_text):
            return text
    with user_code(f"Evaluating {text}"):
        return eval(text.removeprefix("py:").strip(), names)


def set_field(owner: Any, path: str, value: Any) -> None:
    """`owner.a.b = value`, through dicts too."""
    first, _, rest = path.partition(".")
    if rest:
        set_field(owner[first] if isinstance(owner, dict) else getattr(owner, first), rest, value)
    elif isinstance(owner, dict):
        owner[first] = value
    else:
        setattr(owner, first, value)
