"""Sees each batch that a DataLoader hands over, and the indices that its sampler drew for it.

It takes no lock and tells no observer, as a script may load its data on another thread.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy
from torch import Tensor

from tdebug.engine.engine import Engine
from tdebug.engine.state import SUSPENDED
from tdebug.tensors import internals


@dataclass
class Delivery:
    batch: Any
    indices: list[int] | None  # None if they are not whole numbers, as with an IterableDataset.
    dataset: Any
    collate: Any  # None if the dataset itself made the batch.


class LoaderHooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.on_delivery: Callable[[Delivery], None] = lambda delivery: None
        # For each iterator, the indices of the batches that it has asked for and not yet handed over, by task.
        self._drawn: weakref.WeakKeyDictionary[Any, dict[int, list[int] | None]] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        for name, note in ((internals.LOADER_DRAW, self._note_draw), ("__next__", self._note_delivery)):
            self._follow(undo, name, note)

    def _follow(self, undo: ExitStack, name: str, note: Callable[[Any, Any], None]) -> None:
        engine, original = self._engine, getattr(internals.LoaderIterator, name)

        @wraps(original)
        def followed(iterator: Any) -> Any:
            result = original(iterator)
            if engine.settings.watch and type(iterator) in internals.LOADER_ITERATORS:
                try:
                    with internals.unobserved():
                        note(iterator, result)
                except Exception as error:  # noqa: BLE001 - our own fault must not end the user's run.
                    engine.report(error)
            return result

        internals.never_compile(followed)
        setattr(internals.LoaderIterator, name, followed)
        undo.callback(setattr, internals.LoaderIterator, name, original)

    def _note_draw(self, iterator: Any, index: Any) -> None:
        self._drawn.setdefault(iterator, {})[internals.next_loader_task(iterator)] = _whole_numbers(index)

    def _note_delivery(self, iterator: Any, batch: Any) -> None:
        drawn, waiting = self._drawn.get(iterator, {}), internals.waiting_loader_tasks(iterator)
        done = [drawn.pop(task) for task in list(drawn) if task not in waiting]
        if self._engine.threads.state.capture is not SUSPENDED:
            # Several are done if one has raised.
            self.on_delivery(Delivery(batch, done[0] if len(done) == 1 else None, *internals.loader_parts(iterator)))


def _whole_numbers(index: Any) -> list[int] | None:
    """An object of the user's is not iterated, as that may use it up."""
    if type(index) is numpy.ndarray or (type(index) is Tensor and index.is_cpu):
        index = index.tolist()
    parts = list(index) if type(index) in (list, range) else [index]
    if {int}.issuperset(map(type, parts)):
        return parts
    parts = [part.tolist() if type(part) is Tensor and part.is_cpu else part for part in parts]
    whole = all(type(part) is int or isinstance(part, numpy.integer) for part in parts)
    return [int(part) for part in parts] if whole else None
