"""Compares this rank's weights with those of the first rank that should have the same.

Before each update, a few elements of each parameter are fingerprinted. The first rank posts its fingerprints, and the
others read them when they come, so no rank waits for another.
"""

import weakref
import zlib
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tdebug.diagnosis.rules.ranks import replica_drift
from tdebug.engine.capture.host_tensor import HostTensor
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Pass
from tdebug.tensors import c10d, devices
from tdebug.tensors.layout import is_ordinary
from tdebug.training.loop.context import LoopContext, parameters_of
from tdebug.training.loop.samples import evenly, sample
from tdebug.training.ranks.store import STORE
from tdebug.training.recovery import Recovery

ELEMENTS = 64
GRADIENTS = 8  # The parameters whose gradients are sampled too.
INTERVAL = 32  # The updates between two posts, after the first that many.
POST_LIMIT = 64


class _Row(Struct, array_like=True):
    """The fingerprints before one update. 0 is unknown."""

    step: int
    weights: int
    gradients: int


class _Post(Struct, array_like=True):
    update: int
    rows: list[_Row]  # Those up to that update, from the one that ended the post before.
    parameters: list[int]  # At that update.


@dataclass
class _Replica:
    """The parameters of one optimizer."""

    key: str
    leader: int
    wrapper: "weakref.ref[DistributedDataParallel] | None"
    parameters: "list[weakref.ref[Tensor]]"
    updates: int = 0
    samples: deque[tuple[int, int, list[int], HostTensor | None]] = field(default_factory=deque)
    rows: list[_Row] = field(default_factory=list)
    unread: deque[_Post] = field(default_factory=lambda: deque(maxlen=POST_LIMIT))  # This rank's own.
    shares_gradients: bool = False
    may_be_meant: bool = False
    parting: tuple[_Row | None, _Row | None] | None = None  # Each rank's last row before the weights differed.
    over: bool = False


class ReplicaWatch(Observer):
    def __init__(self, context: LoopContext, recovery: Recovery) -> None:
        self._context, self._recovery = context, recovery
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._replicas: weakref.WeakKeyDictionary[Optimizer, _Replica] = weakref.WeakKeyDictionary()
        self._alike = Counter[int]()  # How many optimizers have had each signature.

    def model_replicated(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers.add(wrapper)

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        if devices.rank_count() > 1:
            replica = self._replicas.get(optimizer) or self._replicas.setdefault(optimizer, self._begin(optimizer))
            wrapper = replica.wrapper and replica.wrapper()
            replica.over |= bool(wrapper and c10d.takes_uneven_inputs(wrapper)) or not replica.parameters
            replica.may_be_meant |= bool(wrapper and c10d.may_not_average(wrapper))
            replica.updates += 1
            if not replica.over:
                self._context.attempt(lambda: self._take_sample(replica))
        return ()

    def _begin(self, optimizer: Optimizer) -> _Replica:
        parameters = [each for each in parameters_of(optimizer) if is_ordinary(each) and sample(each) is not None]
        wrapper, leader = None, 0
        for candidate in self._wrappers:
            shared = set(map(id, c10d.replicated_parameters(candidate)))
            if inside := [each for each in parameters if id(each) in shared]:
                wrapper, parameters = weakref.ref(candidate), inside
                leader = min(torch.distributed.get_process_group_ranks(candidate.process_group))
                break
        # Ranks whose optimizers hold other parameters, as with ZeRO, have other keys and are never compared.
        # Which other models and optimizers exist differs between ranks, so it must not show in the key.
        names = self._context.describe(parameters, with_model=False).names if parameters else []
        signature = zlib.crc32(repr((wrapper is None, names, [list(each.shape) for each in parameters])).encode())
        self._alike[signature] += 1
        key = f"replica/{leader}/{signature}/{self._alike[signature]}"
        return _Replica(key, leader, wrapper, list(map(weakref.ref, parameters)))

    def _take_sample(self, replica: _Replica) -> None:
        parameters = [each for reference in replica.parameters if (each := reference()) is not None]
        gradients = [each.grad for each in evenly(parameters, GRADIENTS) if each.grad is not None]
        parts = [part for each in (*parameters, *gradients) if (part := sample(each, ELEMENTS)) is not None]
        # The ranks carry out a rollback at different moments.
        sound = len({part.device for part in parts}) == 1 and not self._recovery.ordered
        copy = HostTensor.of(torch.cat(parts)) if sound else None
        sizes = [len(part) for part in parts[: len(parameters)]]
        replica.samples.append((replica.updates - 1, self._context.engine.loop.step, sizes, copy))

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        """Here the first rank cannot have ended the job, and its store with it, as it needs this rank's gradients."""
        for optimizer, replica in self._replicas.items():
            while replica.samples and not replica.over and _has_arrived(replica.samples[0][3]):
                self._add_row(replica, *replica.samples.popleft())
            if replica.unread and (replica.updates <= INTERVAL or replica.updates % 4 == 2):
                self._compare(optimizer, replica)
        return ()

    def _add_row(self, replica: _Replica, update: int, step: int, sizes: list[int], copy: HostTensor | None) -> None:
        numbers = torch.zeros(0, device="cpu") if copy is None else copy.tensor.double()
        weights, gradients = numbers[: sum(sizes)], numbers[sum(sizes) :]
        finite = bool(numbers.isfinite().all())  # A NaN is another finding.
        replica.rows.append(
            _Row(step, *(_digest(each) if finite and each.any() else 0 for each in (weights, gradients)))
        )
        if update >= INTERVAL and update % INTERVAL:
            return
        post = _Post(update, replica.rows, [] if copy is None else list(map(_digest, weights.split(sizes))))
        replica.rows = replica.rows[-1:]
        if torch.distributed.get_rank() == replica.leader:
            STORE.post(_slot(replica, update), post)
        else:
            replica.unread.append(post)

    def _compare(self, optimizer: Optimizer, replica: _Replica) -> None:
        while replica.unread and not replica.over:
            theirs = STORE.read(_slot(replica, replica.unread[0].update), _Post)
            if theirs is None or theirs.update < replica.unread[0].update:
                replica.over = len(replica.unread) == POST_LIMIT  # The first rank has no such optimizer.
                return
            ours = replica.unread.popleft()
            if theirs.update == ours.update:
                self._judge(optimizer, replica, ours, theirs)

    def _judge(self, optimizer: Optimizer, replica: _Replica, ours: _Post, theirs: _Post) -> None:
        pairs = list(zip(ours.rows, theirs.rows))
        replica.shares_gradients |= any(one.gradients == other.gradients != 0 for one, other in pairs)
        differ = [one.weights != other.weights and bool(one.weights and other.weights) for one, other in pairs]
        if not differ[-1]:
            replica.parting = None
            return
        replica.parting = replica.parting or [(None, None), *pairs][differ.index(True)]
        wrapper = replica.wrapper and replica.wrapper()
        replica.over = replica.wrapper is not None or replica.shares_gradients or ours.update >= INTERVAL
        moved = [
            each() for each, *both in zip(replica.parameters, ours.parameters, theirs.parameters) if len({*both}) > 1
        ]
        parameters = [each for each in moved if each is not None]
        if not (parameters and (replica.wrapper or replica.shares_gradients)):
            return
        one, other = replica.parting
        drift = replica_drift.Drift(
            ranks=(replica.leader, torch.distributed.get_rank()),
            step=one.step if one else None,
            seen_at=ours.rows[-1].step,
            parameters=self._context.describe(parameters),
            total=len(replica.parameters),
            in_ddp=replica.wrapper is not None,
            same_gradients=bool(one and other and one.gradients == other.gradients),
            may_be_meant=replica.may_be_meant,
            bypassed=bool(wrapper and not c10d.was_called(wrapper)),
            line=self._context.record_of(optimizer).line,
        )
        self._context.findings.report(replica_drift.judge(drift), drift.step or 0)


def _has_arrived(copy: HostTensor | None) -> bool:
    return copy is None or copy.transfer is None or copy.transfer.has_arrived()


def _slot(replica: _Replica, update: int) -> str:
    """The keys are used again, so that the store does not grow."""
    return f"{replica.key}/{(update if update < INTERVAL else INTERVAL + update // INTERVAL) % POST_LIMIT}"


def _digest(numbers: Tensor) -> int:
    return zlib.crc32(numbers.numpy().tobytes()) or 1
