"""Looks for random numbers that repeat: in a DataLoader's workers and epochs, and after a seed is set again."""

import multiprocessing
import random
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from tdebug.diagnosis.loop_rule import Line
from tdebug.diagnosis.rules.loop import repeated_randomness
from tdebug.diagnosis.rules.loop.repeated_randomness import Epoch
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.tensors import internals
from tdebug.tensors.generators import RngState, numpy_digest, python_digest, torch_digest
from tdebug.training.loop.context import LoopContext, OptimizerRecord, parameters_of
from tdebug.training.loop.holders import attributes_of
from tdebug.training.loop.lines import script_line
from tdebug.training.loop.workers import digest, run_worker

EPOCH_LIMIT = 3  # Of each loader.
LOADER_LIMIT = 16
WORKER_LIMIT = 32  # With more, their messages might fill the pipe.
SEEDING_LIMIT = 256


@dataclass
class _Iteration:
    line: Line  # Where its loader was made.
    epoch: Epoch
    earlier: "_Iteration | None"
    iterator: Any = None  # A weak reference.
    batches: int = 0
    passes: int = 0  # How many backward passes came after a new batch. Those of an evaluation are followed by one.
    optimizers: set[OptimizerRecord] = field(default_factory=set)


class LoaderObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._lines: weakref.WeakKeyDictionary[DataLoader[Any], Line] = weakref.WeakKeyDictionary()
        self._iterations: list[_Iteration] = []
        self._by_loader: dict[tuple[Line, int], list[_Iteration]] = {}  # A script may make one for each epoch.
        self._open: list[_Iteration] = []
        self._starting: _Iteration | None = None
        self._pipe: tuple[Connection, Connection] | None = None
        self._restore = internals.nothing

    def loader_built(self, loader: DataLoader[Any]) -> None:
        self._lines[loader] = script_line()

    def loader_starting(self, loader: DataLoader[Any]) -> None:
        self.released()
        self._receive()
        key = self._lines.get(loader) or script_line(), id(loader.dataset)
        known = self._by_loader.get(key, [])
        if len(known) >= EPOCH_LIMIT or (not known and len(self._by_loader) >= LOADER_LIMIT):
            return
        self._starting = _Iteration(key[0], Epoch(_order_of(loader)), known[-1] if known else None)
        self._by_loader[key] = [*known, self._starting]
        self._iterations.append(self._starting)
        if 0 < loader.num_workers <= WORKER_LIMIT:
            self._pipe = self._pipe or multiprocessing.Pipe(duplex=False)
            self._restore = internals.replace_loader_worker(
                partial(run_worker, self._pipe[1], len(self._iterations) - 1)
            )

    def loader_started(self, iterator: Any) -> None:
        if self._starting and internals.batches_yielded(iterator) is not None:
            self._starting.iterator = weakref.ref(iterator)
            self._open = [each for each in self._open if each.iterator() not in (None, iterator)] + [self._starting]
        self.released()

    def released(self) -> None:
        self._restore()
        self._restore, self._starting = internals.nothing, None

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        for each in self._open:
            if (batches := internals.batches_yielded(each.iterator())) and batches != each.batches:
                each.batches, each.passes = batches, each.passes + 1
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        for each in self._open:
            if each.passes > 1:
                each.optimizers.add(self._context.record_of(optimizer))
                self._judge(each)
        if self._open:
            self._open = [each for each in self._open if each.iterator() is not None and each.passes < 2 * WORKER_LIMIT]
        return ()

    def _receive(self) -> None:
        while self._pipe and self._pipe[0].poll():
            number, fetch = self._pipe[0].recv()
            self._iterations[number].epoch.fetches.append(fetch)

    def _judge(self, iteration: _Iteration) -> None:
        self._receive()
        line, earlier = iteration.line, iteration.earlier
        finding = repeated_randomness.judge_workers(line, iteration.epoch)
        # A new optimizer means another run, which may well be given the same numbers.
        if finding is None and earlier and earlier.optimizers & iteration.optimizers:
            finding = repeated_randomness.judge_epochs(line, earlier.epoch, iteration.epoch)
        self._context.findings.report(finding)


def _order_of(loader: DataLoader[Any]) -> tuple[str, str] | None:
    sampler = attributes_of(loader.batch_sampler).get("sampler", loader.sampler)
    if type(sampler) is DistributedSampler and sampler.shuffle:
        return "its DistributedSampler", str(sampler.seed + sampler.epoch)
    if type(sampler) is RandomSampler and sampler.generator is not None:
        return "its generator", digest(sampler.generator.get_state().tolist())
    return None


@dataclass
class _Seeding:
    """One call that set a seed. The states are digests, by the name of the generator."""

    seed: object
    update: int
    before: dict[str, int]
    undrawn: dict[str, int]  # The states that training would leave if it drew nothing.
    at_backward: dict[str, int] | None = None
    drawn: set[str] = field(default_factory=set)
    optimizers: set[OptimizerRecord] = field(default_factory=set)
    earlier: "_Seeding | None" = None


class SeedObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._latest: dict[tuple[str, Line], _Seeding | None] = {}  # None once a line has used different seeds.
        self._open: dict[str, tuple[Line, _Seeding]] = {}
        self._count = 0

    def seeding(self, library: str, seed: object) -> None:
        self._count += 1
        self._open.pop(library, None)
        if self._count > SEEDING_LIMIT or type(seed) is not int or not 0 <= seed < 1 << 32:
            return
        line = script_line()
        earlier = self._latest.get((library, line))
        if (library, line) in self._latest and (earlier is None or earlier.seed != seed):
            self._latest[library, line] = None
            return
        before = {name: state for name, state in RngState().digests().items() if _library_of(name) == library}
        seeding = _Seeding(seed, self._context.updates, before, before | _seeded_state(library, seed))
        if earlier:
            seeding.earlier, earlier.earlier = earlier if earlier.optimizers else earlier.earlier, None
        self._latest[library, line], self._open[library] = seeding, (line, seeding)

    def weights_loaded(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        """Weights that are put back begin another run, which may well be given the same numbers."""
        own = set(map(id, module.parameters())) if self._latest else set()
        for optimizer, record in self._context.optimizers.items() if own else ():
            if not own.isdisjoint(map(id, parameters_of(optimizer))):
                for seeding in filter(None, self._latest.values()):
                    seeding.earlier = None
                    seeding.optimizers.discard(record)

    def root_returned(self, call: Call) -> Iterable[Finding]:
        if not call.grad_enabled:
            self._evaluated()
        return ()

    def root_skimmed(self, began: float) -> None:
        self._evaluated()

    def _evaluated(self) -> None:
        """What an evaluation draws after its seed does not count."""
        for _, seeding in self._open.values() if self._context.updates else ():
            if seeding.at_backward is None:
                seeding.undrawn = RngState().digests()

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        now = RngState().digests() if self._open else {}
        for library, (_, seeding) in self._open.items():
            own = {name: state for name, state in now.items() if _library_of(name) == library}
            main, first = "cpu" if library == "torch" else library, seeding.earlier or seeding
            if seeding.at_backward is None:
                seeding.at_backward = own
                # The script may have put the old state back, as `fork_rng` does.
                if first.drawn or own[main] != seeding.before[main]:
                    seeding.drawn = {name for name in own if own[name] != seeding.undrawn.get(name, own[name])}
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        record = self._context.record_of(optimizer)
        for library, (line, seeding) in list(self._open.items()):
            if seeding.at_backward is None:
                continue
            seeding.optimizers.add(record)
            del self._open[library]
            earlier = seeding.earlier
            if earlier and earlier.at_backward and record in earlier.optimizers:
                repeated = [
                    name for name in seeding.drawn if seeding.at_backward[name] == earlier.at_backward.get(name)
                ]
                if repeated:
                    updates = seeding.update - earlier.update
                    name = {"torch": "torch", "numpy": "NumPy", "python": "random"}[library]
                    self._context.findings.report(repeated_randomness.judge_seeding(line, name, seeding.seed, updates))
        return ()


def _library_of(generator: str) -> str:
    return generator if generator in ("python", "numpy") else "torch"


def _seeded_state(library: str, seed: int) -> dict[str, int]:
    """The devices' generators have been seeded by the time of the event, and the others are about to be."""
    if library == "python":
        return {library: python_digest(random.Random(seed).getstate())}
    if library == "numpy":
        return {library: numpy_digest(numpy.random.RandomState(seed).get_state(legacy=False))}
    return {"cpu": torch_digest(torch.Generator().manual_seed(seed).get_state())}
