"""The timeline as the front end wants it. It touches no tensor, so any thread may ask while the program runs."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import numpy

from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadLayers
from tdebug.protocol.timeline import Curves, LayerInfo, LayerMap, LayerRow
from tdebug.recording.patterns import matches_names
from tdebug.training import layers
from tdebug.training.layers import MISSING, Layer
from tdebug.training.timeline import Timeline


def curves(timeline: Timeline) -> Curves:
    found = Curves({}, notes=list(timeline.notes), asynchronous=timeline.asynchronous)
    found.kept, found.marks = timeline.kept, timeline.marks
    for (metric, name), curve in list(timeline.curves.items()):
        if readings := list(curve.readings):
            found.series.setdefault(metric, {})[name] = readings
            found.thinned_until = max(found.thinned_until, curve.thinned_until)
    return found


class _Entry(NamedTuple):
    column: int
    parts: tuple[str, ...]  # The prefixes of its name, from the outermost module's to its own.


class _Group(NamedTuple):
    path: str
    fold: Literal["", "open", "closed"]
    columns: list[int]


def layer_map(timeline: Timeline, request: ReadLayers) -> LayerMap:
    table = timeline.layers
    samples, matrix = table.matrix(request.metric)
    names = _names(table.layers[: matrix.shape[1]])
    present = numpy.flatnonzero((matrix != MISSING).any(0)).tolist()
    columns = [column for column in present if _matches(request.pattern, table.layers[column], names[column])]
    if present and not columns:
        raise Refusal(f"no layer that has a figure for {request.metric} matches {request.pattern}")
    entries = [_Entry(column, _prefixes(names[column])) for column in columns]
    deepest = max((len(entry.parts) for entry in entries), default=0)
    depth = deepest if request.depth is None else min(request.depth, deepest)
    if request.depth is None and request.fit:
        depth = max(n for n in range(deepest + 1) if n <= 1 or len({e.parts[:n] for e in entries}) <= request.fit)
    groups = list(_grouped(entries, 0, depth, set(request.toggled)))
    usuals, shown = layers.usual(matrix), matrix[:, columns]
    positive = shown[(shown > 0) & numpy.isfinite(shown)]
    low, high = numpy.quantile(positive, [0.02, 0.98]).tolist() if positive.size else (0.0, 0.0)
    ranks = (
        layers.multiples(matrix, usuals) if request.relative else numpy.where(numpy.isnan(matrix), numpy.inf, matrix)
    )
    steps, losses = [sample.step for sample in samples], timeline.curve("loss").readings
    found = LayerMap(
        metric=request.metric,
        steps=steps,
        start=request.start,
        total=len(groups),
        depth=depth,
        deepest=deepest,
        low=low,
        high=high,
        sampled=bool(steps) and len(steps) <= max(steps[-1], losses[-1][0] if losses else 0),
        notes=list(timeline.notes),
    )
    for group in groups[request.start : request.start + request.count]:
        members = numpy.array(group.columns)[ranks[:, group.columns].argmax(1)]
        figures = [None if each == MISSING else each for each in matrix[numpy.arange(len(steps)), members].tolist()]
        row = LayerRow(path=group.path, fold=group.fold, figures=figures, members=members.tolist())
        found.rows.append(row)
        for column in set(row.members):
            estimated = request.metric == "update" and column in table.estimated
            found.layers[column] = LayerInfo(
                names[column], float(usuals[column]) if usuals[column] > 0 else None, estimated
            )
    return found


def _names(known: list[Layer]) -> list[str]:
    """As in a breakpoint's pattern, the root's name comes first where there are several."""
    if len({layer.root for layer in known}) > 1:
        return [f"{layer.root}/{layer.path}" for layer in known]
    return [layer.path or layer.root for layer in known]


def _matches(pattern: str, layer: Layer, name: str) -> bool:
    """A pattern names a parameter, or a module with all that is in it."""
    if not pattern or pattern == name or fnmatchcase(name, pattern):
        return True
    outer = (matches_names(pattern, layer.root, path, ()) for path in _prefixes(layer.path))
    return matches_names(pattern, layer.root, layer.module, layer.classes) or any(outer)


def _prefixes(name: str) -> tuple[str, ...]:
    ends = [place + (letter == "/") for place, letter in enumerate(name) if letter in "./"]
    return tuple(name[:end] for end in dict.fromkeys([*ends, len(name)]))


def _grouped(entries: list[_Entry], level: int, depth: int, toggled: set[str]) -> Iterator[_Group]:
    """Modules above `depth` are open, and have a row only if they have a figure of their own."""
    by_prefix: dict[str, list[_Entry]] = {}
    for entry in entries:
        by_prefix.setdefault(entry.parts[level], []).append(entry)
    for path, members in by_prefix.items():
        inner = [entry for entry in members if len(entry.parts) > level + 1]
        own = [entry.column for entry in members if len(entry.parts) == level + 1]
        if inner and (level + 1 < depth) == (path in toggled):
            yield _Group(path, "closed", [entry.column for entry in members])
            continue
        if own:
            yield _Group(path, "open" if inner else "", own)
        yield from _grouped(inner, level + 1, depth, toggled)
