"""Searches for inputs that a model accepts."""

import math
import re
import time
from collections.abc import Callable, Iterator

import torch

from tdebug.loading.inputs.candidates import BATCH
from tdebug.loading.inputs.dry_run import DryRun
from tdebug.loading.inputs.specs import parse_shape, shape_text

Guess = tuple[str, ...]  # one input spec for each unknown parameter
_SECONDS = 10
_MAX_ELEMENTS = 2**22
_WRONG_WIDTH = re.compile(r"cannot be multiplied \(\d+x(\d+) and (\d+)x\d+\)")
_WRONG_VIEW = re.compile(r"shape '\[(?:-1|2), (\d+)\]' is invalid for input of size (\d+)")


def probe(choices: list[list[str]], attempt: Callable[[Guess], DryRun]) -> tuple[Guess, DryRun]:
    """A guess that works or, failing that, the one that got furthest.

    It changes one input at a time, and keeps the change if the model then runs further.
    """
    tried: dict[Guess, DryRun] = {}
    deadline = time.monotonic() + _SECONDS

    def best() -> Guess:
        return max(tried, key=lambda guess: _score(guess, tried[guess]))

    def guesses() -> Iterator[Guess]:
        yield tuple(specs[0] for specs in choices)
        yield from ((spec,) * len(choices) for spec in choices[0][:4] if all(spec in specs for specs in choices))
        start = None
        while start != best():
            start = best()
            for index, specs in enumerate(choices):
                for spec in specs:
                    guess = _with(best(), {index}, spec)
                    yield guess
                    yield from _resized(guess, index, tried)
                    yield from _as_told(guess, index, tried[guess])

    for guess in guesses():
        if guess in tried:
            continue
        run = tried[guess] = attempt(guess)
        if isinstance(run.error, ImportError | NameError):  # no input will cure these
            return guess, run
        if _score(guess, run)[0] == 2 or time.monotonic() > deadline:
            break
    guess = best()
    # An input may have been changed on account of another's fault: give each its first choice back, if that works.
    for index, specs in enumerate(choices):
        plainer = _with(guess, {index}, specs[0])
        if tried[guess].error is None and plainer not in tried:
            tried[plainer] = attempt(plainer)
            guess = plainer if _score(plainer, tried[plainer]) >= _score(guess, tried[guess]) else guess
    return guess, tried[guess]


def _score(guess: Guess, run: DryRun) -> tuple[int, int]:
    if run.error:
        return 0, run.progress
    # `x.view(-1, 320)` accepts some wrong sizes, by making the batch bigger.
    output = run.output[0] if isinstance(run.output, tuple | list) and run.output else run.output
    regrouped = isinstance(output, torch.Tensor) and output.dim() == 2 and BATCH not in output.shape
    has_picture = any(len(parse_shape(spec.partition(":")[0]) or ()) > 3 for spec in guess)
    return (1, -output.shape[0]) if regrouped and has_picture else (2, 0)


def _with(guess: Guess, indices: set[int], spec: str) -> Guess:
    return tuple(spec if index in indices else old for index, old in enumerate(guess))


def _resized(guess: Guess, index: int, tried: dict[Guess, DryRun]) -> Iterator[Guess]:
    """If a flattened feature map missed a Linear layer's width, bisect on the picture's side or the signal's length."""
    sizes, colon, dtype = guess[index].partition(":")
    shape = parse_shape(sizes)
    if shape is None or len(shape) < 3 or _excess(tried[guess]) is None:
        return
    twins = {position for position, spec in enumerate(guess) if spec == guess[index]}
    axes = len(shape) - 2
    # The usual sizes first: several fit, and these are what the author is likely to have meant.
    usual = [28, 32, 64, 84, 96, 128, 224] if axes == 2 else []
    size, low, high = shape[-1], 0, int((_MAX_ELEMENTS / math.prod(shape[:2])) ** (1 / axes))
    while True:
        low, high = (low, size) if (_excess(tried[guess]) or -1) > 0 else (size, high)
        if high - low <= 1:
            return
        size = next((side for side in usual if low < side < high), min(2 * size, (low + high) // 2))
        guess = _with(guess, twins, shape_text((*shape[:2], *[size] * axes)) + colon + dtype)
        yield guess


def _as_told(guess: Guess, index: int, run: DryRun) -> Iterator[Guess]:
    """A model that checks its input usually says which size it wants."""
    sizes, colon, dtype = guess[index].partition(":")
    shape = parse_shape(sizes)
    if shape and len(shape) > 2 and isinstance(run.error, ValueError | AssertionError):
        for size in map(int, re.findall(r"\d+", str(run.error))[:4]):
            told = (*shape[:2], *[size] * len(shape[2:]))
            if 0 < math.prod(told) <= _MAX_ELEMENTS:
                yield _with(guess, {index}, shape_text(told) + colon + dtype)


def _excess(run: DryRun) -> int | None:
    """How many features too many (or too few) reached the layer that refused them."""
    if width := _WRONG_WIDTH.search(str(run.error)):
        return int(width[1]) - int(width[2])
    if view := _WRONG_VIEW.search(str(run.error)):
        return int(view[2]) // BATCH - int(view[1])
    return 1 if run.error is None else None
