"""Runs in a DataLoader's worker, and tells the main process which generators its first batch drew from."""

import hashlib
import itertools
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tdebug.diagnosis.rules.loop.repeated_randomness import Draw, FirstFetch
from tdebug.engine.capture.state_guard import GENERATORS
from tdebug.recording.structure import tensors_in
from tdebug.tensors import internals
from tdebug.tensors.frames import is_user_file
from tdebug.tensors.layout import is_ordinary
from tdebug.training.loop.holders import attributes_of, has_attributes, item_name

GENERATOR_LIMIT = 12  # So that a message stays within one atomic write to the pipe.
OBJECT_LIMIT = 2000
ITEM_LIMIT = 32


def run_worker(pipe: Connection, epoch: int, *args: Any, **kwargs: Any) -> None:
    """Stands for torch's worker loop."""

    def first_fetch(fetch: Callable[[], Any], dataset: Any, collate: Any) -> Any:
        generators = {"torch's generator": torch.default_generator, "NumPy's generator": numpy.random, "random": random}
        generators |= itertools.islice(_generators_in(dataset, collate), GENERATOR_LIMIT)
        before = {name: _state(generator) for name, generator in generators.items()}
        batch = fetch()
        after = {name: _state(generator) for name, generator in generators.items()}
        draws = {
            name[-80:]: Draw(state, after[name][0], seed != after[name][1])
            for name, (state, seed) in before.items()
            if state != after[name][0]
        }
        info, iterable = get_worker_info(), isinstance(dataset, IterableDataset)
        report = FirstFetch(info.id if info else 0, draws, _batch_digest(batch) if iterable else "", iterable)
        with suppress(OSError):  # The main process has gone.
            pipe.send((epoch, report))
        return batch

    internals.run_loader_worker(first_fetch, *args, **kwargs)


def digest(data: Any) -> str:
    return hashlib.blake2b(data if isinstance(data, bytes) else pickle.dumps(data), digest_size=8).hexdigest()


def _state(generator: Any) -> tuple[str, str]:
    """Digests of its state, and of a part that seeding changes but a few draws do not."""
    if isinstance(generator, torch.Generator):
        return digest(generator.get_state().tolist()), str(generator.initial_seed())
    if generator is random or isinstance(generator, random.Random):
        words = generator.getstate()[1]
        return digest(words), _twister_digest(words[:-1], words[-1])
    is_new = isinstance(generator, numpy.random.Generator)
    state = (generator.bit_generator.state if is_new else generator.get_state(legacy=False))["state"]
    plain = {name: numpy.asarray(part).tolist() for name, part in state.items()}
    if "pos" in plain:
        return digest(plain), _twister_digest(tuple(plain["key"]), plain["pos"])
    return digest(plain), digest(plain.get("inc", plain.get("key", plain)))


def _twister_digest(words: tuple[int, ...], position: int) -> str:
    """A Mersenne twister renews its words at the first draw after seeding, and then every 624 draws."""
    if position == len(words):
        twister = random.Random()
        twister.setstate((random.Random.VERSION, (*words, position), None))
        twister.getrandbits(32)
        words = twister.getstate()[1][:-1]
    return digest(words)


def _batch_digest(batch: Any) -> str:
    """Empty for a batch that may well be the same in each worker, such as one of zeros."""
    tensors = [each.detach().flatten()[:4096] for each in tensors_in(batch) if is_ordinary(each) and each.is_cpu]
    numbers = [each.tolist() for each in tensors]
    return digest(numbers) if any(len(set(each)) > 1 for each in numbers) else ""


def _generators_in(dataset: Any, collate: Any) -> Iterator[tuple[str, Any]]:
    """Through attributes, containers, and the globals of the user's functions and classes."""
    waiting: list[tuple[str, Any]] = [("dataset", dataset), ("collate_fn", collate)]
    seen = {id(torch.default_generator)}
    for name, held in waiting:
        if id(held) in seen or len(seen) > OBJECT_LIMIT:
            continue
        seen.add(id(held))
        if type(held) in GENERATORS:
            yield name, held
        elif type(held) in (list, tuple, dict):
            items = held.items() if type(held) is dict else enumerate(held)
            waiting += [(item_name(name, key), item) for key, item in itertools.islice(items, ITEM_LIMIT)]
        elif type(held) is FunctionType:
            used = held.__code__.co_names if is_user_file(held.__code__.co_filename) else ()
            waiting += [*((key, held.__globals__.get(key)) for key in used), *attributes_of(held).items()]
        elif has_attributes(held):
            attributes = {**attributes_of(type(held)), **attributes_of(held)}
            waiting += [(f"{name}.{key}", item) for key, item in attributes.items()]
