"""Finds the op in which samples meet: the first with an element that both one sample and the others can change."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import facts, facts_named
from tdebug.diagnosis.analysis.reading import blocks, widened
from tdebug.recording.log import Call
from tdebug.recording.structure import tensors_in
from tdebug.tensors.layout import is_ordinary

LOG_ELEMENTS = 1 << 24  # For one log, shared out among the ops.
ENTRY_ELEMENTS = 1 << 20


@dataclass
class Entry:
    kinds: Op
    call: Call | None
    shape: tuple[int, ...]
    sample: Tensor  # The result, or evenly spaced elements of it.


@dataclass
class Crossing:
    kinds: Op  # Known even if the op is inside a module whose ops were not recorded.
    call: Call | None
    scrambles: bool = False  # A reshape that moved elements into other samples' rows.


class RepeatedOps(TorchFunctionMode):
    """For a call that is made again: finds the recorded call that each op repeats."""

    def __init__(self, index: DataflowIndex, root: Call) -> None:
        super().__init__()
        self._root = root
        self._recorded: dict[tuple[str | None, int | None, str], list[Call]] = defaultdict(list)
        self._times: Counter[tuple[str | None, int | None, str]] = Counter()
        for op in index.ops:
            if index.root_of[op.id] is root:
                self._recorded[op.file, op.line, op.name if op.kind == "op" else ""].append(op)
        self.share = min(ENTRY_ELEMENTS, LOG_ELEMENTS // (1 + sum(map(len, self._recorded.values()))))

    def find(self, name: str) -> Call | None:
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


class OpLog(RepeatedOps):
    """Keeps each op's first float result."""

    def __init__(self, index: DataflowIndex, root: Call, batch_size: int) -> None:
        super().__init__(index, root)
        self.entries: list[Entry] = []
        self._batch_size, self._room = batch_size, LOG_ELEMENTS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        for tensor in tensors_in(result)[:1] if self._room > 0 else ():
            call = self.find(name)
            kinds = (facts(call) if call and call.kind == "op" else facts_named(name)).kinds
            if is_ordinary(tensor) and tensor.is_floating_point() and not kinds & Op.UNINITIALISED:
                sample = thinned(tensor, self.share, self._batch_size)
                self._room -= sample.numel()
                self.entries.append(Entry(kinds, call, tuple(tensor.shape), sample.to("cpu", copy=True)))
        return result


def thinned(tensor: Tensor, limit: int, whole: int = 0) -> Tensor:
    """The last axes are thinned first, and one of the size `whole` is left as it is."""
    for axis, size in reversed(list(enumerate(tensor.shape))):
        if tensor.numel() > limit and size != whole:
            step = min(math.ceil(tensor.numel() / limit), max(1, size // 4))
            tensor = tensor[(*[slice(None)] * axis, slice(None, None, step))]
    return tensor


def _noise(before: Tensor, tolerance: float) -> float:
    """The largest change that rounding can explain."""
    limits = torch.finfo(before.dtype)
    sizes = (widened(block).abs() for block in blocks(before))
    # A mask's fill value says nothing of the scale.
    scale = max((float(size.where(size < limits.max / 2, 0).max()) for size in sizes), default=0.0)
    return max(tolerance, min(4 * limits.eps, 0.25)) * scale


def _changed(before: Tensor, after: Tensor) -> Tensor:
    return ~torch.isclose(widened(before), widened(after), rtol=0, atol=_noise(before, 1e-5), equal_nan=True)


def largest_change(before: Tensor, after: Tensor) -> float:
    """0 if rounding can explain every difference."""
    largest = 0.0
    for old, new in zip(blocks(before), blocks(after)):
        change = (widened(old) - widened(new.to(old.device))).abs_()
        largest = max(largest, float(change.nan_to_num_(math.inf, math.inf).max()))
    return largest if largest > _noise(before, 1e-4) else 0.0


def find_crossing(logs: list[OpLog], size: int, row: int, relevant: set[int | None]) -> Crossing | None:
    """From the logs of a plain call, one with the other samples replaced, and one with the kept sample replaced."""
    scrambler: Crossing | None = None
    pooled: Crossing | None = None  # A maximum over the batch moves with only one of the two.
    for plain, others, kept in zip(*(log.entries for log in logs)):
        if not (plain.kinds == others.kinds == kept.kinds):
            return None  # The model took another branch.
        is_relevant = plain.call is None or plain.call.kind != "op" or plain.call.id in relevant
        if not (is_relevant and plain.shape == others.shape == kept.shape):
            continue
        own, theirs = _changed(plain.sample, kept.sample), _changed(plain.sample, others.sample)
        if (own & theirs).any():
            return scrambler or (pooled if plain.kinds & Op.ARITHMETIC else None) or Crossing(plain.kinds, plain.call)
        if plain.kinds & Op.REDUCTION and size not in plain.shape and (own.any() or theirs.any()):
            pooled = Crossing(plain.kinds, plain.call)
        if plain.kinds & Op.RESHAPE and size in plain.shape and own.any():
            rows = [own.movedim(axis, 0).reshape(size, -1).any(1) for axis, n in enumerate(plain.shape) if n == size]
            if any(int(moved.sum()) == 1 and moved[row] for moved in rows):
                scrambler = None
            elif plain.shape[0] == size:
                scrambler = scrambler or Crossing(plain.kinds, plain.call, scrambles=True)
    return scrambler
