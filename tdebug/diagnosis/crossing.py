"""Finds the op in which samples meet: the first with an element that both one sample and the others can change."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdebug.diagnosis.dataflow import ARITHMETIC, REDUCTIONS, RESHAPES
from tdebug.diagnosis.survey import Survey
from tdebug.recording.log import Call
from tdebug.recording.structure import tensors_in
from tdebug.tensors.layout import is_ordinary

LOG_BYTES = 1 << 27


@dataclass
class Entry:
    name: str
    call: Call | None
    result: Tensor


@dataclass
class Crossing:
    name: str
    call: Call | None
    scrambles: bool = False  # A reshape that moved elements into other samples' rows.


class OpLog(TorchFunctionMode):
    """Keeps each op's first float result, and finds the recorded call that it repeats."""

    def __init__(self, survey: Survey, root: Call) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._root, self._room = root, LOG_BYTES
        self._recorded: dict[tuple[str | None, int | None, str], list[Call]] = defaultdict(list)
        self._times: Counter[tuple[str | None, int | None, str]] = Counter()
        for op in survey.ops:
            if survey.root_of[op.id] is root:
                self._recorded[op.file, op.line, op.name if op.kind == "op" else ""].append(op)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        for tensor in tensors_in(result)[:1] if self._room > 0 else ():
            call = self._find(name)
            if is_ordinary(tensor) and tensor.is_floating_point() and "empty" not in name:
                self._room -= tensor.numel() * tensor.element_size()
                self.entries.append(Entry(name.strip("_"), call, tensor.to("cpu", copy=True)))
        return result

    def _find(self, name: str) -> Call | None:
        """By its line and name, and by how often those have come up. An untraced module has no name to go by."""
        for file, line in self._lines():
            for word in (name, ""):
                if calls := self._recorded.get((file, line, word)):
                    self._times[file, line, word] += 1
                    return calls[min(self._times[file, line, word], len(calls)) - 1 if word else 0]
        return None

    def _lines(self) -> Iterator[tuple[str | None, int | None]]:
        frame = inspect.currentframe()
        while frame is not None:
            yield frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        yield self._root.file, self._root.line  # With no code of the user's above them, ops have the root's line.


def changed(before: Tensor, after: Tensor, tolerance: float = 1e-5) -> Tensor:
    """The elements that differ by more than rounding can explain."""
    share = max(tolerance, 4 * torch.finfo(before.dtype).eps)
    sizes = before.abs().float().nan_to_num(0, 0, 0)
    sizes = sizes[sizes < torch.finfo(before.dtype).max / 2]  # A mask's fill value says nothing of the scale.
    scale = float(sizes.max()) if sizes.numel() else 0.0
    return ~torch.isclose(before, after, rtol=0, atol=share * scale, equal_nan=True)


def find_crossing(logs: list[OpLog], size: int, relevant: set[int | None]) -> Crossing | None:
    """From the logs of a plain call, one with the other samples replaced, and one with the kept sample replaced."""
    scrambler: Crossing | None = None
    pooled: Crossing | None = None  # A maximum over the batch moves with only one of the two.
    for plain, others, kept in zip(*(log.entries for log in logs)):
        if not (plain.name == others.name == kept.name):
            return None  # The model took another branch.
        if not (plain.result.shape == others.result.shape == kept.result.shape):
            continue
        if plain.call and plain.call.kind == "op" and plain.call.id not in relevant:
            continue
        own = changed(plain.result, kept.result)
        theirs = changed(plain.result, others.result)
        if (own & theirs).any():
            return scrambler or (pooled if plain.name in ARITHMETIC else None) or Crossing(plain.name, plain.call)
        if plain.name in REDUCTIONS and size not in own.shape and (own.any() or theirs.any()):
            pooled = Crossing(plain.name, plain.call)
        if plain.name in RESHAPES and size in own.shape and own.any():
            rows = [own.movedim(axis, 0).reshape(size, -1).any(1) for axis, n in enumerate(own.shape) if n == size]
            if any(int(row.sum()) == 1 and row[size // 2] for row in rows):
                scrambler = None
            elif own.shape[0] == size:
                scrambler = scrambler or Crossing(plain.name, plain.call, scrambles=True)
    return scrambler
