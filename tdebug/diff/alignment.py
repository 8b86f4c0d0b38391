"""Pairs the module calls of two runs: by path where that can be trusted, and otherwise by order and shape."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tdebug.diff.renames import Renames
from tdebug.recording.log import Call, Recording

WINDOW = 32  # How many calls of each side are scored against each other at once. This keeps the time near linear.
_PASS_THROUGH = ("Dropout", "Identity")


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

    def call_pairs(self) -> list[tuple[Call, Call]]:
        return [(match.a, match.b) for match in self.walk() if match.a and match.b]


class _ModuleCall:
    """A module call, with what can be said of it without its name."""

    def __init__(self, recording: Recording, call: Call) -> None:
        assert call.module is not None
        self.call, self.class_name, self.builtin = call, call.module.classes[0], call.module.builtin
        self.children = _module_calls(recording, call.children or [])
        self.name = call.path.rpartition(".")[2]
        self.shapes = tuple(values[0].layout.shape if values else None for values in (call.inputs(), call.outputs()))
        self.output_size = next((value.layout.numel for value in call.outputs()), None)
        self.weights = [value for value in (call.state or {}).values() if value.edge or (call.leaf and self.builtin)]
        own_size = sum(value.layout.numel for value in self.weights if value.edge or len(value.layout.shape) > 1)
        self.size: int = own_size + sum(child.size for child in self.children)  # The elements of all its weights.
        self.last_call: int = self.children[-1].last_call if self.children else call.id
        self.signature = self.class_name, self.shapes, self.size

    @cached_property
    def fingerprint(self) -> Hashable | None:
        """Equal for equal weights, even if one is transposed. None for constant ones, as a new norm layer has."""
        largest = max(self.weights, key=lambda value: value.layout.numel, default=None)
        stats = largest.summary() if largest else None
        return (stats.min, stats.max, self.size) if stats and stats.min != stats.max else None


def _module_calls(recording: Recording, numbers: list[int]) -> list[_ModuleCall]:
    calls = (recording.calls[number] for number in numbers)
    return [
        _ModuleCall(recording, call) for call in calls if call.kind == "module" and call.module and call.repeat is None
    ]


def module_paths(recording: Recording) -> set[str]:
    return {call.path for call in recording.calls.values() if call.kind == "module"}


def align(a: Recording, b: Recording, renames: Sequence[tuple[str, str]] = (), by_weights: bool = True) -> Match:
    """`by_weights` takes equal weights as a sign that two modules are partners."""
    paths, others = module_paths(a), module_paths(b)
    rename = Renames(renames, paths, others)
    renamed = {path: rename(path) for path in paths if path and rename(path) != path and rename(path) in others}
    return Match(
        None, None, _Aligner(renamed, by_weights).match(_module_calls(a, a.top_level), _module_calls(b, b.top_level))
    )


class _Aligner:
    def __init__(self, renamed: dict[str, str], by_weights: bool) -> None:
        self._renamed, self._new_paths, self._by_weights = renamed, set(renamed.values()), by_weights

    def match(self, left: list[_ModuleCall], right: list[_ModuleCall]) -> list[Match]:
        """A container with no partner is opened, so that a flat port pairs with a nested original."""
        opened: tuple[list[_ModuleCall], list[_ModuleCall]] = [], []
        while True:
            partners = self._partners(left, right)
            taken = set(partners.values())
            unpaired = [each for each in left if each not in partners], [each for each in right if each not in taken]
            containers = [each for side in unpaired for each in side if each.children]
            if not containers:
                break
            # Open those first that are too large to have a partner among the other side's calls.
            largest = min(max((each.size for each in side), default=0) for side in unpaired)
            chosen = {each for each in containers if each.size > largest} or set(containers)
            for already_opened, side in zip(opened, (left, right)):
                already_opened += [each for each in side if each in chosen]
            left, right = (
                [part for each in side for part in (each.children if each in chosen else [each])]
                for side in (left, right)
            )
        return [
            Match(a.call if a else None, b.call if b else None, self.match(a.children, b.children) if a and b else [])
            for a, b in _in_order(left + opened[0], right + opened[1], partners)
        ]

    def _partners(self, left: list[_ModuleCall], right: list[_ModuleCall]) -> dict[_ModuleCall, _ModuleCall]:
        found: dict[_ModuleCall, _ModuleCall] = {}
        _pair_by(found, left, right, lambda each: self._renamed.get(each.call.path), lambda each: each.call.path, True)
        left = [each for each in left if each.call.path not in self._renamed]
        right = [each for each in right if each.call.path not in self._new_paths]
        if [each.call.path for each in left] == [each.call.path for each in right]:
            return found | dict(zip(left, right))
        _pair_by(found, left, right, _path, _path, True)
        if self._by_weights:
            _pair_by(found, left, right, lambda each: each.fingerprint, lambda each: each.fingerprint, False)
        _pair_by(found, left, right, _name_and_shapes, _name_and_shapes, False)
        taken = set(found.values())
        return found | _by_order(
            [each for each in left if each not in found], [each for each in right if each not in taken]
        )


def _path(each: _ModuleCall) -> str | None:
    """A layer's number in a Sequential changes when another is added, so it is not trusted."""
    return None if each.name.isdecimal() else each.call.path


def _name_and_shapes(each: _ModuleCall) -> Hashable | None:
    return None if each.name.isdecimal() else (each.name, each.shapes, each.size)


Key = Callable[[_ModuleCall], Hashable | None]


def _pair_by(
    found: dict[_ModuleCall, _ModuleCall],
    left: list[_ModuleCall],
    right: list[_ModuleCall],
    ours: Key,
    theirs: Key,
    uneven: bool,
) -> None:
    """Pair the nth call that has a key with the nth on the other side. Unless `uneven`, both must have as many."""
    taken = set(found.values())
    groups: defaultdict[Hashable, tuple[list[_ModuleCall], list[_ModuleCall]]] = defaultdict(lambda: ([], []))
    for side, (calls, key) in enumerate(((left, ours), (right, theirs))):
        for each in calls:
            if each not in found and each not in taken and (name := key(each)) is not None:
                groups[name][side].append(each)
    for firsts, seconds in groups.values():
        if uneven or len(firsts) == len(seconds):
            found.update(zip(firsts, seconds))


def _similarity(a: _ModuleCall, b: _ModuleCall) -> int:
    """Zero for calls that cannot be the same."""
    same_class = a.class_name == b.class_name
    if a.output_size != b.output_size and not (same_class and a.call.path == b.call.path):
        return 0
    if (
        not same_class
        and a.builtin
        and b.builtin
        and a.class_name.startswith(_PASS_THROUGH) != b.class_name.startswith(_PASS_THROUGH)
    ):
        return 0
    if abs(a.size - b.size) > max(a.size, b.size) / (8 if a.children or b.children else 2):
        return int(same_class and a.call.path == b.call.path)
    return 1 + 4 * same_class + 2 * (a.size == b.size) + 2 * (a.shapes == b.shapes) + (a.name == b.name)


def _by_order(left: list[_ModuleCall], right: list[_ModuleCall]) -> dict[_ModuleCall, _ModuleCall]:
    found: dict[_ModuleCall, _ModuleCall] = {}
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


def _best_pairs(left: list[_ModuleCall], right: list[_ModuleCall]) -> list[tuple[int, int]]:
    """The pairs, in order on both sides, with the greatest total similarity."""
    best = [[0] * (len(right) + 1) for _ in range(len(left) + 1)]
    for i in reversed(range(len(left))):
        for j in reversed(range(len(right))):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + _similarity(left[i], right[j]))
    pairs, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if (score := _similarity(left[i], right[j])) and best[i][j] == best[i + 1][j + 1] + score:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return pairs


def _in_order(
    left: list[_ModuleCall], right: list[_ModuleCall], partners: dict[_ModuleCall, _ModuleCall]
) -> Iterator[tuple[_ModuleCall | None, _ModuleCall | None]]:
    """A's order of completion. A call that only B has follows the partner of the one before it."""
    left, right = (sorted(side, key=lambda each: (each.last_call, -each.call.id)) for side in (left, right))
    taken = set(partners.values())
    following: defaultdict[_ModuleCall | None, list[_ModuleCall]] = defaultdict(list)
    latest = None
    for each in right:
        if each in taken:
            latest = each
        else:
            following[latest].append(each)
    yield from ((None, unpaired) for unpaired in following[None])
    for each in left:
        yield each, partners.get(each)
        if each in partners:
            yield from ((None, unpaired) for unpaired in following[partners[each]])
