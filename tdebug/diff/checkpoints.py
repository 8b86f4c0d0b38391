"""Compares two checkpoints, key by key."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tdebug.diff.deviation import measure
from tdebug.diff.difference import Difference
from tdebug.diff.relations import WeightIndex, explain, same_elements
from tdebug.diff.tolerances import UserTolerance
from tdebug.protocol.comparison import Comparison, Pair
from tdebug.recording.values import Value, loose_value
from tdebug.tensors.layout import is_ordinary

LISTED = 8


def compare_checkpoints(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    keys: Mapping[str, str],
    tolerance: UserTolerance | None = None,
    notes: Sequence[str] = (),
) -> Difference:
    """Each maps keys to tensors and plain values. `keys` gives B's key for each key of A that has one."""
    ours, theirs = ({key: loose_value(t) for key, t in side.items() if isinstance(t, Tensor)} for side in (a, b))
    paired = {key: keys[key] for key in ours if keys.get(key) in theirs}
    index = WeightIndex(ours)
    tied_in_a, tied_in_b = _tied_keys(a, set(paired)), _tied_keys(b, set(paired.values()))
    rows: list[tuple[Pair, Value | None, Value | None]] = []
    for key, value in ours.items():
        if key in paired:
            pair = Pair(module=key, other=paired[key], tensor=key)
            rows.append((_judged(pair, value, theirs[paired[key]], index, tolerance), value, theirs[paired[key]]))
        else:
            rows.append((_unpaired(key, None, tied_in_a.get(key)), value, None))
    taken = set(paired.values())
    rows += [(_unpaired(None, key, tied_in_b.get(key)), None, v) for key, v in theirs.items() if key not in taken]
    pairs = [pair for pair, _, _ in rows]
    first = next((pair for pair in pairs if pair.verdict == "diverges"), None)
    notes = [_counts(pairs), *notes, *_plain_differences(a, b, keys)]
    return Difference(Comparison(first, pairs, notes, checkpoints=True), [row[1:] for row in rows])


def _judged(pair: Pair, a: Value, b: Value, index: WeightIndex, tolerance: UserTolerance | None) -> Pair:
    if why := a.missing() or b.missing():
        pair.verdict, pair.note = "unknown", f"It cannot be read: {why}."
        return pair
    dtypes = "" if a.layout.dtype == b.layout.dtype else f"It is {a.layout.dtype} in A and {b.layout.dtype} in B."
    equal = a.layout.shape == b.layout.shape and same_elements(a.read(), b.read())
    if equal and not dtypes:
        pair.max_abs = pair.relative = 0.0
        return pair
    deviation = measure(a, b)
    if deviation.relative or equal:  # Otherwise only masks or huge integers differ, which the figures cannot show.
        pair.max_abs, pair.relative = deviation.figures
    if tolerance and pair.relative is not None:
        allowed = tolerance.allows(deviation)
    else:
        allowed = equal and not deviation.nonfinite  # A cast may overflow.
    if allowed:
        pair.verdict, pair.note = "rounding", dtypes
        return pair
    found = None if equal else explain(a.read(), b.read(), index)
    pair.verdict = "diverges"
    pair.relation = found.relation if found else "values" if a.layout.shape == b.layout.shape else "shape"
    pair.note = " ".join(filter(None, [f"In B it {found.text}." if found else "", deviation.mismatch, dtypes]))
    return pair


def _tied_keys(contents: Mapping[str, Any], paired: set[str]) -> dict[str, str]:
    """For each key whose tensor is also under a paired key, that key. A safetensors file keeps only one of them."""
    places = {
        key: (tensor.data_ptr(), tensor.shape, tensor.stride())
        for key, tensor in contents.items()
        if isinstance(tensor, Tensor) and is_ordinary(tensor) and tensor.numel()
    }
    known = {place: key for key, place in places.items() if key in paired}
    return {key: known[place] for key, place in places.items() if place in known}


def _unpaired(key: str | None, other: str | None, tied_to: str | None) -> Pair:
    pair = Pair(module=key, other=other, tensor=key or other or "")
    has, lacks = ("B", "A") if key is None else ("A", "B")
    if tied_to:
        pair.verdict, pair.note = "unpaired", f"Only {has} has it, but there it is the same tensor as {tied_to}."
    else:
        pair.verdict, pair.relation, pair.note = "diverges", "missing", f"It is missing from {lacks}."
    return pair


def _counts(pairs: list[Pair]) -> str:
    both = [pair.verdict for pair in pairs if pair.module is not None and pair.other is not None]
    counts = {
        "identical": both.count("same"),
        "equal but for rounding": both.count("rounding"),
        "different": both.count("diverges"),
        "unreadable": both.count("unknown"),
        "only in A": sum(pair.other is None for pair in pairs),
        "only in B": sum(pair.module is None for pair in pairs),
    }
    return "Tensors: " + ", ".join(f"{count:,} {what}" for what, count in counts.items() if count) + "."


def _plain_differences(a: Mapping[str, Any], b: Mapping[str, Any], keys: Mapping[str, str]) -> list[str]:
    """Of values such as the epoch or the learning rate."""
    changes = [
        f"{key} ({reprlib.repr(a[key])} in A, {reprlib.repr(b[other])} in B)"
        for key, other in keys.items()
        if not (isinstance(a[key], Tensor) or isinstance(b[other], Tensor)) and repr(a[key]) != repr(b[other])
    ]
    rest = f" and {len(changes) - LISTED} more" if len(changes) > LISTED else ""
    return (
        [f"Values that are not tensors do not count, but these differ: {', '.join(changes[:LISTED])}{rest}."]
        if changes
        else []
    )
