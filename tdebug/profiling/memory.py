"""Memory through a step, from its census."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from torch import Tensor, nn, optim

from tdebug.profiling.census import Allocation, Census
from tdebug.protocol.profile import Holder, MemoryUse
from tdebug.recording.structure import tensors_in
from tdebug.tensors import internals

HOLDERS = 5
LOSS = "(loss)"
_MOMENTS = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta, optim.Rprop), 2),
    **dict.fromkeys((optim.RMSprop, optim.Adagrad, optim.ASGD), 1),
}


def optimizer_bytes(optimizers: Iterable[optim.Optimizer], module: nn.Module) -> tuple[int, int]:
    """The state that they hold beside the module's parameters; and what torch's own will add at their first step."""
    own, held, coming = set(map(id, module.parameters())), 0, 0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            extras = sum(bool(group.get(name)) for name in ("momentum", "amsgrad", "centered"))
            for parameter in (each for each in group["params"] if id(each) in own):
                state: list[Tensor] = tensors_in(optimizer.state.get(parameter))
                held += sum(internals.dense_bytes(each) for each in state if each.device == parameter.device)
                if parameter.requires_grad and not state:
                    coming += (_MOMENTS.get(type(optimizer), 0) + extras) * internals.dense_bytes(parameter)
    return held, coming


def in_use(census: Census, counts: Callable[[Allocation], bool] = lambda each: True) -> list[int]:
    """The bytes that the step's own tensors take, just after each allocation."""
    changes = [0] * (len(census.allocations) + 1)
    for number, each in enumerate(census.allocations):
        if counts(each):
            changes[number] += each.bytes
            changes[-1 if each.freed is None else each.freed] -= each.bytes
    return list(itertools.accumulate(changes[:-1]))


def peak_of(census: Census, optimizer: int) -> MemoryUse:
    used = in_use(census)
    return use_at(census, used.index(max(used)) if used else -1, optimizer)


def use_at(census: Census, moment: int, optimizer: int, made: bool = True) -> MemoryUse:
    """At one allocation. `made` says whether it counts."""
    live = [each for each in census.allocations[: moment + made] if each.freed is None or each.freed > moment]
    activations = [each for each in live if each.kind == "activation"]
    latest = census.allocations[moment] if census.allocations else None
    return MemoryUse(
        backward=bool(latest and latest.backward),
        module=_module(latest) if latest else "",
        weights=census.weights,
        gradients=sum(each.bytes for each in live if each.kind == "gradient"),
        optimizer=optimizer,
        inputs=census.inputs,
        activations=sum(each.bytes for each in activations),
        by_module=_largest(activations, _module),
        by_line=_largest(activations, lambda each: (each.file, each.line) if each.file else (_module(each), each.op)),
    )


def _module(allocation: Allocation) -> str:
    return allocation.stack[-1] if allocation.stack else LOSS


def _largest(allocations: list[Allocation], key: Callable[[Allocation], Hashable]) -> list[Holder]:
    """Each group is named after its largest member."""
    groups = defaultdict(list)
    for each in allocations:
        groups[key(each)].append(each)
    totals = Counter({name: sum(each.bytes for each in group) for name, group in groups.items()})
    chosen = ((max(groups[name], key=lambda each: each.bytes), size) for name, size in totals.most_common(HOLDERS))
    return [Holder(_module(each), each.op, each.file, each.line, size) for each, size in chosen if size]
