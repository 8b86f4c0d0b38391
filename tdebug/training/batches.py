"""Knows which item of its dataset each row of a model's input is.

A script may fetch ahead, split a batch or sort it, so the latest batch need not be the one in use. A few columns of
each recent batch are kept, and a row is found by its contents.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.engine import Engine
from tdebug.engine.hooks.loaders import Delivery
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.structure import tensors_in
from tdebug.tensors import devices
from tdebug.tensors.layout import is_ordinary
from tdebug.tensors.statistics import all_finite

COLUMNS = 64
TENSOR_LIMIT = 8  # Of one batch.
BATCH_LIMIT = 256
HELD_BYTES = 2 << 20
EVIDENCE = 48  # The pairs of elements that must be in the same order, for a rescaled tensor to be a batch's.
LISTED = 16
_KEEP_ORDER = {
    f"transformers.data.data_collator.{name}"
    for name in (
        "default_data_collator",
        "DefaultDataCollator",
        "DataCollatorWithPadding",
        "DataCollatorForLanguageModeling",
        "DataCollatorForSeq2Seq",
        "DataCollatorForTokenClassification",
    )
}


class Sketch(NamedTuple):
    width: int  # How many elements a row has.
    rows: Tensor  # Evenly spaced columns of them.


@dataclass(frozen=True)
class Item:
    """`indices` has several if only the batch is known."""

    indices: tuple[int, ...]
    subset: Callable[[], Any] | None  # The dataset, if it is a Subset.
    likely: int | None = None  # Of several, the one in this row's place.

    @property
    def index(self) -> int | None:
        return self.indices[0] if len(self.indices) == 1 else None

    def describe(self, row: int) -> str:
        if self.index is None:
            listed = ", ".join(map(str, self.indices[:LISTED])) + (", …" if len(self.indices) > LISTED else "")
            guess = f" It is {self.likely}, if collate_fn keeps their order." if self.likely is not None else ""
            return f"Sample {row} is one of dataset indices {listed}.{guess}"
        said, index = f"Sample {row} of the batch is dataset index {self.index}", self.index
        if (dataset := self.subset() if self.subset else None) is None:
            return f"{said}."
        while _is_plain_subset(dataset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        return f"{said} of a Subset: {index} in its {type(dataset).__name__}."


@dataclass
class _Batch:
    indices: list[int]
    subset: Callable[[], Any] | None
    ordered: bool
    sketches: list[Sketch]
    nbytes: int

    def item(self, sketch: Sketch, row: int) -> Item:
        index = self.indices[row] if len(sketch.rows) == len(self.indices) else None
        if self.ordered and index is not None:
            return Item((index,), self.subset)
        return Item(tuple(self.indices), self.subset, index)


class Batches:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held: deque[_Batch] = deque()
        self._nbytes = 0

    def add(self, delivery: Delivery) -> None:
        if not delivery.indices:
            return
        with suppress(Refusal), devices.errors_as_refusals():
            sketches = [_sketch(each) for each in tensors_in(delivery.batch)[:TENSOR_LIMIT] if _has_rows(each)]
            nbytes = sum(sketch.rows.nbytes for sketch in sketches) + 32 * len(delivery.indices)
            ordered = _keeps_order(delivery.collate)
            subset = weakref.ref(delivery.dataset) if _is_plain_subset(delivery.dataset) else None
            self._held.append(_Batch(delivery.indices, subset, ordered, sketches, nbytes))
            self._nbytes += nbytes
        while len(self._held) > BATCH_LIMIT or (self._nbytes > HELD_BYTES and len(self._held) > 2):
            self._nbytes -= self._held.popleft().nbytes

    def mark(self, finding: Finding, snapshots: Iterable[Snapshot] | None = None) -> None:
        """Give a finding that has a `sample` its `dataset_index`, if that is certain. It waits for the device.

        The sample is a row of the inputs of `snapshots`, which by default are the root calls behind the finding's call.
        """
        if finding.sample is None or not self._held:
            return
        items: set[Item] = set()
        with suppress(Refusal), devices.errors_as_refusals():
            for snapshot in self._behind(finding) if snapshots is None else snapshots:
                items |= self.items(tensors_in(snapshot.inputs(torch.device("cpu"))), finding.sample)
            if len(items) == 1 and (said := (item := items.pop()).describe(finding.sample)) not in finding.details:
                finding.dataset_index, finding.details = item.index, [said, *finding.details]

    def _behind(self, finding: Finding) -> list[Snapshot]:
        recording, snapshots = self._engine.recording, self._engine.snapshots
        tops = [call.id for call in recording.stack(recording.get(finding.call))][-1:]
        around = [each for each in snapshots if each.call.id in tops or each.call.repeat in tops]
        return around or [each for each in snapshots if each.call.step == finding.step and each.call.grad_enabled]

    def items(self, inputs: list[Tensor], row: int) -> set[Item]:
        """What this row of a model's inputs may be. Only one of them is certain."""
        held = [(batch, sketch) for batch in list(self._held) for sketch in batch.sketches]
        found = []
        for tensor in filter(_has_rows, inputs):
            given = _sketch(tensor)
            alike = [(batch, sketch) for batch, sketch in held if sketch.width == given.width]
            items = _equal(given.rows.cpu(), row, alike) if row < len(tensor) else set()
            # Mixing in a trace of another sample changes no rank, yet brings its NaN along.
            if not items and row < len(tensor) and sum(not all_finite([each]) for each in tensor) < 2:
                items = {
                    batch.item(each, row) for batch, each in alike if _is_rescaled(each.rows.cpu(), given.rows.cpu())
                }
            found += [items] if items else []
        return set.intersection(*found) if found else set()


def _equal(rows: Tensor, row: int, held: list[tuple[_Batch, Sketch]]) -> set[Item]:
    """The items that equal this row, provided that every row equals some item."""
    wanted, places = _keys(rows), dict[bytes, set[Item]]()
    whole = set()
    for batch, sketch in held:
        keys = _keys(sketch.rows.cpu().to(rows.dtype))
        for place, key in enumerate(keys):
            places.setdefault(key, set()).add(batch.item(sketch, place))
        if keys == wanted and 2 * len(set(keys)) > len(keys):  # A mask's rows are too alike to tell their order.
            whole |= {batch.item(sketch, place) for place, key in enumerate(keys) if key == wanted[row]}
    return whole or places[wanted[row]] if all(key in places for key in wanted) else set()


def _keys(rows: Tensor) -> list[bytes]:
    numbers = rows.double()
    return [row.tobytes() for row in numbers.where(~numbers.isnan(), math.nan).numpy()]


def _is_rescaled(before: Tensor, after: Tensor) -> bool:
    """Whether each column's rows rank as they did. Scaling and normalising keep that; moving a row does not."""
    if before.shape != after.shape:
        return False
    before, order = before.double().sort(0)
    after = after.double().gather(0, order)
    rose, rises = before.diff(dim=0), after.diff(dim=0)
    contradicted = (rises < 0) & (rose >= 0) | (rises > 0) & (rose == 0) | before.isnan()[1:] & ~after.isnan()[1:]
    return not contradicted.any() and int((rises > 0).sum()) >= EVIDENCE


def _has_rows(tensor: Tensor) -> bool:
    return bool(is_ordinary(tensor) and tensor.dim() and tensor.numel() and not tensor.is_complex())


def _sketch(tensor: Tensor) -> Sketch:
    rows = tensor.detach().reshape(tensor.shape[0], -1)
    width = rows.shape[1]
    # An odd stride does not keep to one column of a picture.
    return Sketch(width, (rows if width <= COLUMNS else rows[:, :: width // COLUMNS | 1]).clone())


def _is_plain_subset(dataset: Any) -> bool:
    return type(dataset) is Subset and type(dataset.indices) in (list, tuple, range, Tensor)


def _keeps_order(collate: Any) -> bool:
    if collate is default_collate:
        return True
    owner = collate if type(collate) is type(_keeps_order) else type(collate)
    name = f"{owner.__module__}.{owner.__qualname__}"
    if name == "transformers.trainer_utils.RemoveColumnsCollator":
        return _keeps_order(collate.data_collator)
    return name in _KEEP_ORDER
