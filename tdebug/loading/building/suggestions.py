"""Chooses the values that a form suggests, by trying them on the constructor."""

import ast
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tdebug.loading.building.neighbours import SuggestedValue
from tdebug.loading.errors import root_cause
from tdebug.loading.memory import isolated, requested_bytes

Values = dict[str, SuggestedValue]  # by the name that -a takes

_MAX_BYTES = 2**31
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
_LISTS = ("[32, 32]", "[2, 2, 2, 2]")
# Small values that suit each other: the widths divide by the heads, and the image by the patch. The first match counts.
_GUESS_BY_NAME = {
    r"^(use|is|has|with|do)_|bias$|bidirectional|batch_first|pretrained": ("False",),
    r"^device$": ("cpu",),
    r"drop": ("0.1",),
    r"(^|_)eps": ("1e-5",),
    r"(pad|bos|eos|sos|unk).*(idx|id|index|token)$|^padding$": ("0",),
    r"heads?$": ("2", *_LISTS),
    r"layers?$|depths?$|blocks$|levels$|experts$": ("2", *_LISTS),
    r"(kernel|filter)_?sizes?$|^kernel$": ("3", "(3, 3)"),
    r"stride|groups$|dilation": ("1",),
    r"patch": ("4",),
    r"shape$": ("(3, 32, 32)", "(32,)"),
    r"vocab|tokens?$|words$": ("100",),
    r"class(es)?($|_)|labels$": ("10",),
    r"^(in|input|img|image|n|num)?_?(channels?|chans?|ch|nc)$|bands$": ("3", *_LISTS),
    r"(dims|sizes|widths)$": (*_LISTS, "32"),
    r"dim|size|^n[_a-z]?$|^n_|num|feat|len(gth)?$|hid|width|height|chan|emb|units|^d_|(^|_)(in|out)(puts?)?$": (
        "32",
        *_LISTS,
    ),
    r"resolution|actions$|states$": ("32",),
    r"^(max|min)_|scale|alpha|beta|rate|ratio|factor|temperature": ("1.0", "2"),
}
_GUESS_BY_TYPE = {"bool": ("False",), "int": ("32", "2"), "float": ("1.0",)}
# What a value may be, for each word in an annotation.
_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (int, float),
    "bool": (bool,),
    "str": (str,),
    "none": (type(None),),
    "optional": (type(None),),
    "union": (),
    **dict.fromkeys(("list", "tuple", "sequence", "iterable"), (list, tuple)),
}


def candidate_values(name: str, annotation: str, seen: list[SuggestedValue]) -> list[SuggestedValue]:
    """The values seen in nearby files, then guesses, without those that the annotation rules out."""
    last = name.rpartition(".")[2].lower()
    by_name = next((texts for pattern, texts in _GUESS_BY_NAME.items() if re.search(pattern, last)), ())
    guesses = map(SuggestedValue, (*by_name, *_GUESS_BY_TYPE.get(annotation, ())))
    distinct: dict[str, SuggestedValue] = {}
    for value in [*seen, *guesses]:
        if _suits(value.text, annotation):
            distinct.setdefault(value.text, value)
    # None is most often what a variable holds before it gets its real value.
    return sorted(distinct.values(), key=lambda value: value.text == "None")


def _suits(text: str, annotation: str) -> bool:
    try:
        kind = type(ast.literal_eval(text))
    except (ValueError, SyntaxError):  # a bare word, or arithmetic
        if not text.isidentifier():
            return True
        kind = str
    outer = re.sub(r"(list|tuple|sequence|iterable)\[.*\]", r"\1", annotation.lower())
    words = re.findall(r"\w+", outer)
    if kind is type(None):
        return "none" in words or "optional" in words
    return not words or any(word not in _TYPES or kind in _TYPES[word] for word in words)


@dataclass
class BuildAttempt:
    values: Values
    error: BaseException | None = None
    progress: int = 0  # tensor operations that succeeded

    @property
    def rules_out_values(self) -> bool:
        """False also if the constructor stopped for a reason that no value changes."""
        return self.error is not None and not isinstance(self.error, ImportError | NameError | _TooLarge)


def search_values(
    candidates: dict[str, list[SuggestedValue]], build: Callable[[Values], object], deadline: float
) -> BuildAttempt:
    """Values that the constructor accepts, or else the attempt that got furthest.

    It changes one value at a time, and keeps the change if the constructor then runs further.
    """
    best = _attempt({name: values[0] for name, values in candidates.items()}, build)
    start = None
    while best is not start:
        start = best
        for name, values in candidates.items():
            for value in values:
                if not best.rules_out_values or time.monotonic() > deadline:
                    return best
                if value != best.values[name]:
                    attempt = _attempt(best.values | {name: value}, build)
                    if not attempt.rules_out_values or attempt.progress > best.progress:
                        best = attempt
    return best


def _attempt(values: Values, build: Callable[[Values], object]) -> BuildAttempt:
    attempt = BuildAttempt(values)
    with isolated(), warnings.catch_warnings(), _CheapBuild(attempt):
        warnings.simplefilter("ignore")
        try:
            build(values)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the failure is the attempt's result
            attempt.error = root_cause(error)
    return attempt


class _TooLarge(Exception):
    """The model is too large to build only for a suggestion."""


class _CheapBuild(TorchFunctionMode):
    """Leaves weights unfilled, so that they take no time and no memory. On `meta`, `.item()` would fail."""

    def __init__(self, attempt: BuildAttempt) -> None:
        super().__init__()
        self._attempt = attempt
        self._bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._bytes += requested_bytes(func, args, kwargs)
        if self._bytes > _MAX_BYTES:
            raise _TooLarge
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            return args[0] if args else kwargs["tensor"]
        result = func(*args, **kwargs)
        self._attempt.progress += isinstance(result, torch.Tensor)
        return result
