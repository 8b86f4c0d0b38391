"""Which weight of one model is which weight of another."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from tdebug.recording.gradients import parameters_read
from tdebug.recording.log import Call, Recording

Shapes = Mapping[str, tuple[int, ...]]  # Of each weight, by its name.

_RIGHT_PRODUCTS = ("matmul", "__matmul__", "mm", "addmm")


class Partner(NamedTuple):
    name: str
    transposed: bool = False  # Whether the two models keep this matrix in opposite layouts.


class _Weight(NamedTuple):
    name: str
    local_name: str  # Within the module that reads it.
    shape: tuple[int, ...]
    inputs_first: bool | None = None  # Whether a matrix is [inputs, outputs]. None if its use does not tell.


def pair_by_name(source: Iterable[str], target: Iterable[str]) -> dict[str, Partner]:
    known = set(source)
    return {name: Partner(name) for name in target if name in known}


def pair_by_calls(
    calls: Iterable[tuple[Call, Call]], recordings: tuple[Recording, Recording], shapes: tuple[Shapes, Shapes]
) -> dict[str, Partner]:
    """For each weight of the second model, its partner in the first.

    They are paired within each pair of calls, by name and then by shape. The rest follow the order of first use.
    """
    partners: dict[str, Partner] = {}
    taken: set[str] = set()

    def pair(sources: list[_Weight], targets: list[_Weight]) -> None:
        for key in (_name_and_sizes, _shape, _sizes):
            groups: defaultdict[Hashable, tuple[list[_Weight], list[_Weight]]] = defaultdict(lambda: ([], []))
            for side, (weights, paired) in enumerate(((sources, taken), (targets, partners))):
                for weight in weights:
                    if weight.name not in paired:
                        groups[key(weight)][side].append(weight)
            for group in groups.values():
                for source, target in zip(*group) if len(group[0]) == len(group[1]) else ():
                    partners[target.name] = Partner(source.name, _opposite_layouts(source, target))
                    taken.add(source.name)

    for both in calls:
        pair(*map(_read_by, both, recordings, shapes))
    pair(*map(_by_first_use, recordings, shapes))
    # A weight that fits nowhere is still reported against the weight of its name.
    return pair_by_name(shapes[0].keys() - taken, shapes[1]) | partners


def _shape(weight: _Weight) -> Hashable:
    """A matrix counts as [outputs, inputs], as nn.Linear keeps it."""
    return weight.shape[::-1] if weight.inputs_first else weight.shape


def _sizes(weight: _Weight) -> Hashable:
    return tuple(sorted(weight.shape)) if len(weight.shape) == 2 else weight.shape


def _name_and_sizes(weight: _Weight) -> Hashable:
    return weight.local_name, _sizes(weight)


def _opposite_layouts(a: _Weight, b: _Weight) -> bool:
    if a.shape != b.shape:
        return True
    is_square = len(a.shape) == 2 and a.shape[0] == a.shape[1]
    return is_square and {a.inputs_first, b.inputs_first} == {True, False}


def _read_by(call: Call, recording: Recording, shapes: Shapes) -> list[_Weight]:
    layouts: dict[str, bool] = {}
    for op in recording.children(call):
        if op.kind == "op" and op.name in ("linear", *_RIGHT_PRODUCTS):
            operands = op.inputs()[1:2] if op.name == "linear" else op.inputs()[-1:]
            layouts |= {value.name: op.name != "linear" for value in operands if len(value.layout.shape) == 2}
    return [
        _Weight(value.name, local_name, shapes[value.name], layouts.get(value.name))
        for local_name, value in parameters_read(recording, call).items()
        if value.name in shapes
    ]


def first_use_order(recording: Recording, names: Mapping[str, object]) -> list[str]:
    """Those that were never read come last."""
    read = [value.name for call in recording.calls.values() for value in call.inputs() if value.name in names]
    return list(dict.fromkeys([*read, *names]))


def _by_first_use(recording: Recording, shapes: Shapes) -> list[_Weight]:
    return [_Weight(name, name, shapes[name]) for name in first_use_order(recording, shapes)]
