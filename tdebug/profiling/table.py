"""Adds up the figures of a step by module."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median, quantiles
from typing import Any

from torch import nn

from tdebug.profiling.census import Census
from tdebug.profiling.step import Stack
from tdebug.profiling.timing import Seconds
from tdebug.protocol.profile import Cost, ModuleCost


def ancestors(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition(".")[0]
        yield path


class Totals:
    """A figure belongs to each open call, and to the containers around those, which are never called themselves."""

    def __init__(self, census: Census) -> None:
        self.calls: Counter[str] = Counter()
        for stack, count in census.calls.items():
            self.calls[stack[-1]] += count
        self._holders: dict[Stack, set[str]] = {}

    def holders(self, stack: Stack) -> set[str]:
        if stack not in self._holders:
            containers = (outer for path in stack for outer in ancestors(path) if outer not in self.calls)
            self._holders[stack] = {*stack, *containers}
        return self._holders[stack]

    def of(self, figures: Mapping[Stack, Any]) -> tuple[Counter[str], Counter[str]]:
        """Each module's total, and its own part."""
        totals, own = Counter[str](), Counter[str]()
        for stack, figure in figures.items():
            for path in self.holders(stack):
                totals[path] += figure
            if stack:
                own[stack[-1]] += figure
        return totals, own


def _times(runs: Sequence[tuple[Counter[str], Counter[str]]], path: str) -> tuple[float | None, ...]:
    """The median total, its spread, and the median of its own part."""
    if not runs:
        return None, None, None
    low, middle, high = quantiles([totals[path] for totals, _ in runs], method="inclusive")
    return middle, (high - low) / 2, median(own[path] for _, own in runs)


def _sizes(module: nn.Module) -> dict[int, tuple[int, bool]]:
    return {id(each): (each.numel(), each.requires_grad) for each in module.parameters()}


def parameter_costs(root: nn.Module) -> list[ModuleCost]:
    holders: defaultdict[int, list[str]] = defaultdict(list)
    for path, module in root.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append(path)
    rows = []
    for path, module in root.named_modules():
        sizes, inside = _sizes(module), f"{path}." if path else ""
        shared = [key for key in sizes if any(not f"{other}.".startswith(inside) for other in holders[key])]
        row = ModuleCost(
            module=path,
            type=getattr(module, "original_name", type(module).__name__),
            calls=0,
            parameters=sum(size for size, _ in sizes.values()),
            frozen=sum(size for size, trains in sizes.values() if not trains),
            tied=sum(sizes[key][0] for key in shared),
            own=Cost(parameters=sum(size for key, (size, _) in sizes.items() if holders[key][0] == path)),
        )
        rows.append(row)
    return rows


def fill(rows: list[ModuleCost], census: Census, forward: list[Seconds], backward: list[Seconds]) -> None:
    totals = Totals(census)
    (flops, own_flops), (saved, own_saved) = totals.of(census.flops), totals.of(census.saved)
    forward_runs, backward_runs = list(map(totals.of, forward)), list(map(totals.of, backward * census.ran_backward))
    unknown: defaultdict[str, set[str]] = defaultdict(set)
    for stack, names in census.unknown_ops.items():
        for path in totals.holders(stack):
            unknown[path] |= names
    has_own_unknown = {stack[-1] for stack in census.unknown_ops if stack}
    for row in rows:
        path, own = row.module, row.own
        row.calls, row.unknown_ops, row.output_bytes = totals.calls[path], sorted(unknown[path]), census.outputs[path]
        row.flops = flops[path] or (None if row.unknown_ops else 0)
        own.flops = own_flops[path] or (None if path in has_own_unknown else 0)
        row.saved_bytes, own.saved_bytes = (saved[path], own_saved[path]) if census.sees_saved else (None, None)
        row.forward_s, row.forward_spread_s, own.forward_s = _times(forward_runs, path)
        row.backward_s, row.backward_spread_s, own.backward_s = _times(backward_runs, path)
        own.output_bytes = row.output_bytes
