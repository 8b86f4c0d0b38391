"""Searches for inputs that a model accepts."""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterator

from tdebug.loading.errors import shape_text
from tdebug.loading.inputs.candidates import BATCH
from tdebug.loading.inputs.dry_run import DryRun
from tdebug.loading.inputs.specs import parse_shape

Guess = tuple[str, ...]  # one input spec for each unknown parameter

_SECONDS = 10
_MAX_ELEMENTS = 2**22
_MAX_COMBINATIONS = 250
_USUAL_SIDES = (28, 32, 64, 84, 96, 128, 224)
# A wrong size that torch's error explains.
_WRONG_WIDTH = re.compile(r"cannot be multiplied \(\d+x(\d+) and (\d+)x\d+\)")
_WRONG_VIEW = re.compile(rf"shape '\[(?:-1|{BATCH}), (\d+)\]' is invalid for input of size (\d+)")
_WRONG_CHANNELS = re.compile(r"to have (\d+) channels, but got (\d+) channels")
_WRONG_SPLIT = re.compile(r"sum exactly to (\d+) .* split_sizes=\[([\d, ]+)\]")


class InputSearch:
    def __init__(self, choices: list[list[str]], try_guess: Callable[[Guess], DryRun]) -> None:
        """`choices` has the specs worth trying for each input, the likeliest first."""
        # A layer deep in the model may suggest a huge input, which would use up the time.
        self._choices = [
            [first, *(spec for spec in rest if math.prod(_shape(spec)) <= _MAX_ELEMENTS)] for first, *rest in choices
        ]
        self._try_guess = try_guess
        self._runs: dict[Guess, DryRun] = {}
        self._deadline = time.monotonic() + _SECONDS

    def find(self) -> tuple[Guess, DryRun]:
        """A guess that works or, failing that, the one that got furthest."""
        for guess in self._guesses():
            if isinstance(self._run(guess).error, ImportError | NameError):  # no input will help
                return guess, self._run(guess)
            if self._works(guess) or time.monotonic() > self._deadline:
                break
        guess = self._best()
        if self._run(guess).error is None:
            guess = self._enlarged(self._simplified(guess))
        return guess, self._run(guess)

    def _run(self, guess: Guess) -> DryRun:
        if guess not in self._runs:
            self._runs[guess] = self._try_guess(guess)
        return self._runs[guess]

    def _works(self, guess: Guess) -> bool:
        run = self._run(guess)
        # `x.view(-1, 320)` accepts some wrong sizes, by making the batch bigger.
        shape = run.output_shape or ()
        regrouped = len(shape) == 2 and BATCH not in shape and any(len(_shape(spec)) > 3 for spec in guess)
        return run.error is None and not regrouped

    def _score(self, guess: Guess) -> tuple[int, int]:
        run = self._run(guess)
        if run.error:
            return 0, run.progress
        return (2, 0) if self._works(guess) else (1, -(run.output_shape or (0,))[0])

    def _best(self) -> Guess:
        return max(self._runs, key=self._score)

    def _guesses(self) -> Iterator[Guess]:
        first = tuple(specs[0] for specs in self._choices)
        yield from self._with_corrections(first)
        alike = _same_spec(first, 0)  # such as a query and a key, which must change together
        for spec in self._choices[0][:4]:
            yield from self._with_corrections(_replaced(first, alike, spec))
        yield from self._single_changes()
        # A wrong input can get further than the right one while another is wrong too. Then two must change at once.
        width = max(2, round(_MAX_COMBINATIONS ** (1 / len(first))))
        ranks = itertools.product(*(range(min(width, len(specs))) for specs in self._choices))
        for rank in sorted(itertools.islice(ranks, 2 * _MAX_COMBINATIONS), key=sum):
            yield from self._with_corrections(tuple(specs[n] for specs, n in zip(self._choices, rank)))
        yield from self._single_changes()

    def _single_changes(self) -> Iterator[Guess]:
        """Change one input at a time, and keep the change if the model then runs further."""
        start = None
        while start != self._best():
            start = self._best()
            for index, specs in enumerate(self._choices):
                for spec in specs:
                    yield from self._with_corrections(_replaced(self._best(), {index}, spec))

    def _with_corrections(self, guess: Guess) -> Iterator[Guess]:
        """The guess, then the other sizes that its error points to."""
        yield guess
        yield from self._other_channels(guess)
        for index in range(len(guess)):
            yield from self._other_widths(guess, index)
            yield from self._other_sides(guess, index)
            yield from self._sizes_in_message(guess, index)

    def _other_channels(self, guess: Guess) -> Iterator[Guess]:
        """For an image that is joined to another input, or to a state, before the first convolution."""
        found = _WRONG_CHANNELS.search(str(self._run(guess).error))
        shapes = {index: shape for index, shape in enumerate(map(_shape, guess)) if len(shape) > 1}
        if not found or not shapes:
            return
        wanted, given = int(found[1]), int(found[2])
        if len(shapes) == 2 and given == sum(shape[1] for shape in shapes.values()):
            for first in (3, 1, wanted // 2):
                if 0 < first < wanted:
                    for (index, shape), channels in zip(shapes.items(), (first, wanted - first)):
                        guess = _reshaped(guess, {index}, (shape[0], channels, *shape[2:]))
                    yield guess
            return
        for index, shape in shapes.items():
            if len(shape) > 3 and 0 < (channels := shape[-3] - given + wanted) < shape[-3]:
                yield _reshaped(guess, {index}, (*shape[:-3], channels, *shape[-2:]))

    def _other_widths(self, guess: Guess, index: int) -> Iterator[Guess]:
        """For features that are joined or split before the first layer."""
        shape, excess = _shape(guess[index]), _excess(self._run(guess))
        if self._run(guess).error and excess and len(shape) in (2, 3) and ":i64" not in guess[index]:
            for indices in (_same_spec(guess, index), {index}):
                change, remainder = divmod(excess, len(indices))
                resized = (*shape[:-1], shape[-1] - change)
                if not remainder and 0 < math.prod(resized) <= _MAX_ELEMENTS:
                    yield _reshaped(guess, indices, resized)

    def _other_sides(self, guess: Guess, index: int) -> Iterator[Guess]:
        """If a flattened feature map missed a Linear layer's width, bisect on the side of the image or signal."""
        shape = _shape(guess[index])
        first_excess = _excess(self._run(guess))
        if len(shape) < 3 or 0 in shape or first_excess is None:
            return
        indices, axes = _same_spec(guess, index), len(shape) - 2
        # The usual sizes first: several fit, and these are what the author is likely to have meant.
        usual = _USUAL_SIDES if axes == 2 else ()
        size, low, high = shape[-1], 0, int((_MAX_ELEMENTS / math.prod(shape[:2])) ** (1 / axes))
        while True:
            run = self._run(guess)
            too_large = run.out_of_memory or (_excess(run) or -1) > 0
            low, high = (low, size) if too_large else (size, high)
            has_no_effect = _excess(run) == first_excess and max(size / shape[-1], shape[-1] / size) >= 8
            if high - low <= 1 or has_no_effect:
                return
            size = next((side for side in usual if low < side < high), min(2 * size, (low + high) // 2))
            guess = _reshaped(guess, indices, (*shape[:2], *[size] * axes))
            yield guess

    def _sizes_in_message(self, guess: Guess, index: int) -> Iterator[Guess]:
        """A model that checks its input usually says which size it wants."""
        shape, error = _shape(guess[index]), self._run(guess).error
        if len(shape) > 2 and isinstance(error, ValueError | AssertionError):
            for size in map(int, re.findall(r"\d+", str(error))[:4]):
                resized = (*shape[:2], *[size] * len(shape[2:]))
                if 0 < math.prod(resized) <= _MAX_ELEMENTS:
                    yield _reshaped(guess, {index}, resized)

    def _simplified(self, guess: Guess) -> Guess:
        """An input may have been changed because another was wrong. Give each its first choice back, if that works."""
        for index, specs in enumerate(self._choices):
            simpler = _replaced(guess, {index}, specs[0])
            if self._score(simpler) >= self._score(guess):
                guess = simpler
        return guess

    def _enlarged(self, guess: Guess) -> Guess:
        """Double the images while strides shrink them to a few positions, over which a norm is meaningless."""
        while self._run(guess).map_shortfall and time.monotonic() < self._deadline:
            rank = max(len(_shape(spec)) for spec in guess)
            larger = guess
            for index, shape in enumerate(map(_shape, guess)):
                doubled = (*shape[:2], *(2 * side for side in shape[2:]))
                if len(shape) == rank > 2 and math.prod(doubled) <= _MAX_ELEMENTS:
                    larger = _reshaped(larger, {index}, doubled)
            if not self._works(larger) or self._run(larger).map_shortfall >= self._run(guess).map_shortfall:
                break
            guess = larger
        return guess


def _shape(spec: str) -> tuple[int, ...]:
    """Empty if the spec is not that of a generated tensor."""
    return parse_shape(spec.partition(":")[0]) or ()


def _same_spec(guess: Guess, index: int) -> set[int]:
    return {other for other, spec in enumerate(guess) if spec == guess[index]}


def _replaced(guess: Guess, indices: set[int], spec: str) -> Guess:
    return tuple(spec if index in indices else old for index, old in enumerate(guess))


def _reshaped(guess: Guess, indices: set[int], shape: tuple[int, ...]) -> Guess:
    _, colon, rest = guess[min(indices)].partition(":")
    return _replaced(guess, indices, shape_text(shape) + colon + rest)


def _excess(run: DryRun) -> int | None:
    """How many features too many (or too few) reached the operation that refused them."""
    message = str(run.error)
    if width := _WRONG_WIDTH.search(message):
        return int(width[1]) - int(width[2])
    if view := _WRONG_VIEW.search(message):
        return int(view[2]) // BATCH - int(view[1])
    if split := _WRONG_SPLIT.search(message):
        return int(split[1]) - sum(map(int, split[2].split(",")))
    return 1 if run.error is None else None  # with no error, a view made the batch bigger
