"""`tdebug diff a.pt b.pt`: reads two checkpoints, and pairs their keys."""

import argparse
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tdebug.diff import Difference, compare_checkpoints
from tdebug.diff.renames import Renames
from tdebug.diff.tolerances import UserTolerance
from tdebug.loading.tensor_files import TENSOR_SUFFIXES, archive_kind, read_tensors
from tdebug.loading.weights.checkpoint import match_keys, state_dicts
from tdebug.protocol.launch import DiffOptions
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.tensors.internals import Quiet

DEPTH_LIMIT = 32  # A pickle can hold a list that contains itself.


def are_checkpoints(a: str, b: str) -> bool:
    """Two TorchScript or exported archives are models, whatever their names."""
    paths = [Path(name).expanduser() for name in (a, b)]
    return all(path.suffix.lower() in TENSOR_SUFFIXES for path in paths) and not all(map(archive_kind, paths))


def compare_files(options: LoadOptions, diff: DiffOptions, report: Callable[[str], None]) -> Difference:
    names = options.target, diff.other.target
    if diff.weights_of == "a" or any(each != LoadOptions(target=each.target) for each in (options, diff.other)):
        raise Refusal("two checkpoints are compared as they are: only --map, --rtol and --atol apply")
    contents = []
    for name in names:
        report(f"reading {name}")
        contents.append(read_tensors(name))
    a, b, notes = _parts_to_compare(*contents)
    for name, entries in zip(names, (a, b)):
        if not any(isinstance(value, Tensor) for value in entries.values()):
            raise Refusal(f"{name} holds no tensors")
    if names[0].lower().endswith(".safetensors"):  # It does not keep the model's order, and puts layer 10 before 2.
        a = {key: a[key] for key in sorted(a, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key))}
    keys = _pair_keys(a, b, diff.renames)
    if not any(isinstance(a[key], Tensor) for key in keys):
        notes.append("The two have no key in common. --map OLD=NEW pairs keys by name.")
    elif renamed := sum(key != other for key, other in keys.items()):
        notes.append(f"Paired under other names: {renamed:,} keys.")
    report("comparing the two checkpoints")
    with Quiet():
        return compare_checkpoints(a, b, keys, UserTolerance.of(diff.rtol, diff.atol), notes)


def _entries(item: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value, under the keys that lead to it, joined by dots."""
    if depth > DEPTH_LIMIT:
        raise Refusal(f"a checkpoint is nested more than {DEPTH_LIMIT} levels deep")
    if isinstance(item, argparse.Namespace):
        item = vars(item)
    if isinstance(item, Mapping | list | tuple):
        for name, part in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _entries(part, f"{key}.{name}" if key else str(name), depth + 1)
    else:
        yield key or "tensor", item


def _parts_to_compare(a: Any, b: Any) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Both whole, unless they keep the weights in different places, as a training checkpoint and its export do."""
    whole_a, whole_b = dict(_entries(a)), dict(_entries(b))
    common = sum(isinstance(whole_a[key], Tensor) for key in match_keys(whole_b, whole_a))
    places_a, places_b = state_dicts(a), state_dicts(b)
    same_places = [place for place in places_a if place in places_b and match_keys(places_b[place], places_a[place])]
    if same_places or not (places_a and places_b):
        return whole_a, whole_b, []
    # The usual places come first, and so win a tie.
    place_a, place_b = max(
        itertools.product(places_a, places_b), key=lambda both: len(match_keys(places_b[both[1]], places_a[both[0]]))
    )
    part_a, part_b = dict(_entries(places_a[place_a])), dict(_entries(places_b[place_b]))
    if len(match_keys(part_b, part_a)) < common:
        return whole_a, whole_b, []
    notes = [
        f"Only {place} of {side} is compared. Entries outside it: {len(whole) - len(part):,}."
        for side, place, whole, part in (("A", place_a, whole_a, part_a), ("B", place_b, whole_b, part_b))
        if len(part) < len(whole)
    ]
    return part_a, part_b, notes


def _pair_keys(a: dict[str, Any], b: dict[str, Any], renames: list[tuple[str, str]]) -> dict[str, str]:
    """For each key of A that has one, the key of B."""
    rename = Renames(renames, a, b)
    new_names = {rename(key) if renames else key: key for key in a}
    return {new_names[name]: other for name, other in match_keys(b, new_names).items()}
