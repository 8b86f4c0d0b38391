"""Which module call of one run is which of the other: by path where that can be trusted, else by order and shape."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tdebug.diff.renames import Renames
from tdebug.recording.log import Call, Recording

WINDOW = 32  # Calls that are weighed against each other at once, which keeps the whole near linear.
_PASSIVE = ("Dropout", "Identity")


@dataclass(eq=False)
class Match:
    """A call and its partner. The outermost has neither: it stands for what lies around the roots, as the loss does."""

    a: Call | None
    b: Call | None
    children: list["Match"] = field(default_factory=list)  # In A's order, with the unpaired.

    @property
    def paired(self) -> bool:
        return self.a is not None and self.b is not None

    def walk(self) -> Iterator["Match"]:
        for child in self.children:
            yield from child.walk()
            yield child


class _Unit:
    """A module call, with what can be said of it without its name."""

    def __init__(self, recording: Recording, call: Call) -> None:
        assert call.module is not None
        self.call, self.kind, self.builtin = call, call.module.classes[0], call.module.builtin
        self.children = _units(recording, call.children or [])
        self.name = call.path.rpartition(".")[2]
        self.shapes = tuple(values[0].layout.shape if values else None for values in (call.inputs(), call.outputs()))
        self.elements = next((value.layout.numel for value in call.outputs()), None)
        self.own = [value for value in (call.state or {}).values() if value.edge or call.leaf and self.builtin]
        own_size = sum(value.layout.numel for value in self.own if value.edge or len(value.layout.shape) > 1)
        self.size: int = own_size + sum(child.size for child in self.children)
        self.last: int = self.children[-1].last if self.children else call.id  # The last module call inside it.
        self.signature = self.kind, self.shapes, self.size

    @cached_property
    def weights(self) -> Hashable | None:
        """Tells weights apart, transposed or not. Constant ones, as a new norm has, say nothing."""
        largest = max(self.own, key=lambda value: value.layout.numel, default=None)
        stats = largest.summary() if largest else None
        return (stats.min, stats.max, self.size) if stats and stats.min != stats.max else None


def _units(recording: Recording, numbers: list[int]) -> list[_Unit]:
    calls = (recording.calls[number] for number in numbers)
    return [_Unit(recording, call) for call in calls if call.kind == "module" and call.module and call.repeat is None]


def module_paths(recording: Recording) -> set[str]:
    return {call.path for call in recording.calls.values() if call.kind == "module"}


def align(a: Recording, b: Recording, renames: Sequence[tuple[str, str]] = (), by_weights: bool = True) -> Match:
    """`by_weights` takes equal weights as a sign that two modules are partners."""
    paths, others = module_paths(a), module_paths(b)
    rename = Renames(renames, paths, others)
    wanted = {path: rename(path) for path in paths if path and rename(path) != path and rename(path) in others}
    return Match(None, None, _Aligner(wanted, by_weights).level(_units(a, a.top_level), _units(b, b.top_level)))


class _Aligner:
    def __init__(self, wanted: dict[str, str], by_weights: bool) -> None:
        self._wanted, self._spoken_for, self._by_weights = wanted, set(wanted.values()), by_weights

    def level(self, left: list[_Unit], right: list[_Unit]) -> list[Match]:
        """A container with no partner is opened, so that a flat port pairs with a nested original."""
        opened: tuple[list[_Unit], list[_Unit]] = [], []
        while True:
            partners = self._partners(left, right)
            taken = set(partners.values())
            lone = [unit for unit in left if unit not in partners], [unit for unit in right if unit not in taken]
            containers = [unit for side in lone for unit in side if unit.children]
            if not containers:
                break
            both = min(max((unit.size for unit in side), default=0) for side in lone)
            chosen = {unit for unit in containers if unit.size > both} or set(containers)
            for gone, side in zip(opened, (left, right)):
                gone += [unit for unit in side if unit in chosen]
            left, right = (
                [part for u in side for part in (u.children if u in chosen else [u])] for side in (left, right)
            )
        return [
            Match(a.call if a else None, b.call if b else None, self.level(a.children, b.children) if a and b else [])
            for a, b in _in_order(left + opened[0], right + opened[1], partners)
        ]

    def _partners(self, left: list[_Unit], right: list[_Unit]) -> dict[_Unit, _Unit]:
        found: dict[_Unit, _Unit] = {}
        _pair_by(found, left, right, lambda unit: self._wanted.get(unit.call.path), lambda unit: unit.call.path, True)
        left = [unit for unit in left if unit.call.path not in self._wanted]
        right = [unit for unit in right if unit.call.path not in self._spoken_for]
        if [unit.call.path for unit in left] == [unit.call.path for unit in right]:
            return found | dict(zip(left, right))
        _pair_by(found, left, right, _path, _path, True)
        if self._by_weights:
            _pair_by(found, left, right, lambda unit: unit.weights, lambda unit: unit.weights, False)
        _pair_by(found, left, right, _name_and_shapes, _name_and_shapes, False)
        taken = set(found.values())
        return found | _by_order([u for u in left if u not in found], [u for u in right if u not in taken])


def _path(unit: _Unit) -> str | None:
    """A number in a Sequential shifts when a layer is added, so it is no name."""
    return None if unit.name.isdecimal() else unit.call.path


def _name_and_shapes(unit: _Unit) -> Hashable | None:
    return None if unit.name.isdecimal() else (unit.name, unit.shapes, unit.size)


Key = Callable[[_Unit], Hashable | None]


def _pair_by(
    found: dict[_Unit, _Unit], left: list[_Unit], right: list[_Unit], ours: Key, theirs: Key, uneven: bool
) -> None:
    """Pair the nth call that has a key with the nth on the other side; unless `uneven`, only if they are as many."""
    taken = set(found.values())
    groups: defaultdict[Hashable, tuple[list[_Unit], list[_Unit]]] = defaultdict(lambda: ([], []))
    for side, (units, key) in enumerate(((left, ours), (right, theirs))):
        for unit in units:
            if unit not in found and unit not in taken and (name := key(unit)) is not None:
                groups[name][side].append(unit)
    for firsts, seconds in groups.values():
        if uneven or len(firsts) == len(seconds):
            found.update(zip(firsts, seconds))


def _likeness(a: _Unit, b: _Unit) -> int:
    """Zero for calls that cannot be the same."""
    alike = a.kind == b.kind
    if a.elements != b.elements and not (alike and a.call.path == b.call.path):
        return 0
    if not alike and a.builtin and b.builtin and a.kind.startswith(_PASSIVE) != b.kind.startswith(_PASSIVE):
        return 0
    if abs(a.size - b.size) > max(a.size, b.size) / (8 if a.children or b.children else 2):
        return int(alike and a.call.path == b.call.path)
    return 1 + 4 * alike + 2 * (a.size == b.size) + 2 * (a.shapes == b.shapes) + (a.name == b.name)


def _by_order(left: list[_Unit], right: list[_Unit]) -> dict[_Unit, _Unit]:
    found: dict[_Unit, _Unit] = {}
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i].signature == right[j].signature:
            steps = [(0, 0)]
        else:
            steps = _best_pairs(left[i : i + WINDOW], right[j : j + WINDOW])
            if max(len(left) - i, len(right) - j) > WINDOW:  # The end of a window is judged again with what follows.
                steps = steps[: len(steps) // 2 + 1]
        found |= {left[i + di]: right[j + dj] for di, dj in steps}
        if steps:
            i, j = i + steps[-1][0] + 1, j + steps[-1][1] + 1
        elif len(left) - i > len(right) - j:
            i += WINDOW // 2
        else:
            j += WINDOW // 2
    return found


def _best_pairs(left: list[_Unit], right: list[_Unit]) -> list[tuple[int, int]]:
    """The pairs, in order on both sides, with the greatest total likeness."""
    best = [[0] * (len(right) + 1) for _ in range(len(left) + 1)]
    for i in reversed(range(len(left))):
        for j in reversed(range(len(right))):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + _likeness(left[i], right[j]))
    pairs, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if (score := _likeness(left[i], right[j])) and best[i][j] == best[i + 1][j + 1] + score:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return pairs


def _in_order(
    left: list[_Unit], right: list[_Unit], partners: dict[_Unit, _Unit]
) -> Iterator[tuple[_Unit | None, _Unit | None]]:
    """A's order of completion. A call that only B has follows the partner of the one before it."""
    left, right = (sorted(side, key=lambda unit: (unit.last, -unit.call.id)) for side in (left, right))
    taken = set(partners.values())
    following: defaultdict[_Unit | None, list[_Unit]] = defaultdict(list)
    latest = None
    for unit in right:
        if unit in taken:
            latest = unit
        else:
            following[latest].append(unit)
    yield from ((None, lone) for lone in following[None])
    for unit in left:
        yield unit, partners.get(unit)
        if unit in partners:
            yield from ((None, lone) for lone in following[partners[unit]])
