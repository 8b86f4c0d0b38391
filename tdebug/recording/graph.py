"""The autograd graph as rows in forward order, with a lane for each result that is still to be used."""

from dataclasses import dataclass, field

from tdebug.recording.log import Call, Node, Recording

LANE_LIMIT = 8
_WRAPPERS = {"TBackward0": "{}.T", "ToCopyBackward0": "{}.to()"}  # These read better as part of a parameter's name.


@dataclass
class Row:
    node: Node  # For a folded module, its last node.
    module: Call | None = None  # Set when the row is a folded module.
    size: int = 0
    leaves: list[str] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)  # Earlier rows.
    far: list[int] = field(default_factory=list)  # Those of `inputs` that had no lane.
    lanes: str = ""


def behind(recording: Recording, ends: list[int]) -> list[Node]:
    """These nodes and all that they depend on, in forward order."""
    found: dict[int, Node] = {}
    waiting = list(ends)
    while waiting:
        node = recording.nodes.get(waiting.pop())
        if node and node.id not in found:
            found[node.id] = node
            waiting += [edge[0] for edge in node.inputs if edge]
    return [found[number] for number in sorted(found)]


def lay_out(recording: Recording, nodes: list[Node], depth: int | None, toggled: set[int]) -> list[Row]:
    """Modules at `depth` become one row each; `toggled` calls fold or unfold against that rule."""
    rows: list[Row] = []
    row_of: dict[int, int] = {}
    names: dict[int, str] = {}
    used = {edge[0] for node in nodes for edge in node.inputs if edge}
    folds: dict[int | None, Call | None] = {None: None}

    def fold(number: int | None) -> Call | None:
        if number not in folds:
            call = recording.get(number)
            folded = (
                call and call.kind == "module" and (depth is not None and call.depth >= depth) != (number in toggled)
            )
            folds[number] = call and (fold(call.parent) or (call if folded else None))
        return folds[number]

    for node in nodes:
        sources = [edge[0] for edge in node.inputs if edge]
        if node.id in used and node.leaf and node.leaf.name:
            names[node.id] = node.leaf.name
            continue
        if node.id in used and node.name in _WRAPPERS and sources and sources[0] in names:
            names[node.id] = _WRAPPERS[node.name].format(names[sources[0]])
            continue
        module = fold(node.call)
        if not (module and rows and rows[-1].module is module):
            rows.append(Row(node, module))
        row = rows[-1]
        row.node = node
        row.size += 1
        row_of[node.id] = len(rows) - 1
        for source in sources:
            if source in names:
                row.leaves.append(names[source])
            elif row_of.get(source, len(rows)) < len(rows) - 1 and row_of[source] not in row.inputs:
                row.inputs.append(row_of[source])
    _draw_lanes(rows)
    return rows


def _draw_lanes(rows: list[Row]) -> None:
    last_use = {source: number for number, row in enumerate(rows) for source in row.inputs}
    lanes: list[int | None] = []
    for number, row in enumerate(rows):
        joined = [lane for lane, source in enumerate(lanes) if source in row.inputs]
        ending = [lane for lane in joined if last_use[lanes[lane] or 0] == number]
        row.far = [source for source in row.inputs if source not in lanes]
        if ending:
            own = ending[0]
        else:
            free = [lane for lane, source in enumerate(lanes) if source is None]
            own = free[0] if free else len(lanes)
            lanes += [None] * (own + 1 - len(lanes))
        left, right = min([own, *joined]), max([own, *joined])
        cells = []
        for lane, source in enumerate(lanes):
            if lane == own:
                glyph = "●" if row.inputs else "○"
            elif lane in joined:
                glyph = ("╰┴╯" if lane in ending else "├┼┤")[0 if lane == left else 2 if lane == right else 1]
            else:
                glyph = "│" if source is not None else "─" if left < lane < right else " "
            cells.append(glyph + ("─" if left <= lane < right else " "))
        row.lanes = "".join(cells).rstrip()
        for lane in ending:
            lanes[lane] = None
        if number in last_use:
            lanes[own] = number
        if sum(source is not None for source in lanes) >= LANE_LIMIT:  # Give up the lane that is needed longest.
            older = [
                (last_use[source], lane) for lane, source in enumerate(lanes) if source is not None and lane != own
            ]
            lanes[max(older)[1]] = None
        while lanes and lanes[-1] is None:
            lanes.pop()
