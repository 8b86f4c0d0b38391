"""A profile: the table of modules, and memory through the step."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rich.text import Text

from tdebug.protocol.profile import COLUMNS, Cost, Holder, MemoryUse, ModuleCost, Profile
from tdebug.render.text import (
    ACCENT,
    DIM,
    GOOD,
    GRADIENT,
    QUIET,
    SUSPECT,
    bar,
    fit,
    flow,
    labelled,
    location,
    rounded,
    size_in_bytes,
    wrap,
)

FIELDS = tuple(COLUMNS.values())
HEADINGS = dict(zip(FIELDS, ("params", "FLOPs", "forward", "backward", "output", "saved")))
_COLORS = dict(zip(FIELDS, (QUIET, ACCENT, GOOD, GRADIENT, QUIET, SUSPECT)))
FIGURE, NAME, AXIS = 9, 20, 9
_RISING = " ▁▂▃▄▅▆▇█"


class Row(NamedTuple):
    module: ModuleCost
    depth: int
    label: str
    fold: str  # "open", "closed" or nothing.
    is_own: bool = False  # Whether it leaves out the module's children.

    @property
    def cost(self) -> Cost:
        return self.module.own if self.is_own else self.module


def depth_of(path: str) -> int:
    return path.count(".") + bool(path)


def _value(cost: Cost, field: str) -> float:
    return getattr(cost, field) or 0


def tree(profile: Profile, depth: int, sort: str = "", toggled: Collection[str] = ()) -> list[Row]:
    """Modules at `depth` are folded, unless they are `toggled`. `sort` orders each module's children."""
    children, rows = defaultdict(list), []
    for module in profile.modules[1:]:
        children[module.module.rpartition(".")[0]].append(module)
    waiting = [Row(profile.modules[0], 0, "", "")]
    while waiting:
        row = waiting.pop()
        path, inside = row.module.module, row.depth + 1
        parts = [] if row.is_own else [Row(each, inside, each.module.rpartition(".")[2], "") for each in children[path]]
        is_open = (row.depth < depth) != (path in toggled)
        rows.append(row._replace(fold=("open" if is_open else "closed") if parts else ""))
        if parts and is_open:
            parts += [Row(row.module, inside, "(own)", "", True)] if _has_own_share(row.module) else []
            waiting += reversed(sorted(parts, key=lambda each: -_value(each.cost, sort)) if sort else parts)
    return rows


def _has_own_share(module: ModuleCost) -> bool:
    return any(_value(module.own, field) > _value(module, field) / 50 for field in FIELDS if field != "output_bytes")


def ranking(profile: Profile, sort: str) -> list[Row]:
    """Every module by its own figure."""
    rows = [Row(each, 0, each.module, "", True) for each in profile.modules if each.calls or each.own.parameters]
    return sorted(rows, key=lambda row: -_value(row.cost, sort))


def depth_that_fits(profile: Profile, lines: int) -> int:
    """Deep enough to show some branching, even if that takes more lines."""
    depth, deepest = 1, max(depth_of(each.module) for each in profile.modules)
    while depth < deepest and (len(tree(profile, depth + 1)) <= lines or len(tree(profile, depth)) < 5):
        depth += 1
    return depth


def seconds(value: float) -> str:
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("us", 1e6)
    return f"{value * scale:.{int(value * scale < 10 and unit != 'us')}f} {unit}"


def written(field: str, value: float | None) -> str:
    if not value:
        return "?" if value is None and field == "flops" else "-"
    return seconds(value) if field.endswith("_s") else size_in_bytes(value) if "bytes" in field else rounded(value)


def cell(field: str, value: float | None, whole: float, bar_width: int, at_least: bool = False) -> Text:
    """The figure, and a bar for its share. In one cell, the bar rises."""
    share = min(1.0, value / whole) if value and whole else 0.0
    drawn = bar(share, bar_width).ljust(bar_width) if bar_width > 1 else _RISING[round(8 * share)]
    text = ">" * (at_least and bool(value)) + written(field, value)
    return Text.assemble((f"{text:>{FIGURE - 1}} ", "" if value else DIM), (drawn, _COLORS[field]))


def columns_that_fit(width: int, first: str, fields: Sequence[str] = FIELDS) -> tuple[list[str], int]:
    """And the width of their bars. `first` is the last to go."""
    wanted = sorted(fields, key=lambda field: (field != first, field == "output_bytes", field == "backward_s"))
    kept = wanted[: max(1, (width - NAME) // (FIGURE + 1))]
    return [field for field in fields if field in kept], max(1, min(8, (width - NAME - 10) // len(kept) - FIGURE))


def heading(columns: list[str], bar_width: int, sort: str = "") -> Text:
    names = ((f"{HEADINGS[field]:>{FIGURE - 1}}{'↓' * (field == sort):<{bar_width + 1}}", DIM) for field in columns)
    return Text.assemble(*names)


def known_fields(whole: Cost) -> list[str]:
    return [field for field in FIELDS if field == "flops" or getattr(whole, field) is not None]


def table(profile: Profile, rows: Sequence[Row], width: int, sort: str) -> list[Text]:
    """A heading, and then a line for each row."""
    root = profile.modules[0]
    columns, bar_width = columns_that_fit(width, sort or "forward_s", known_fields(root))
    wholes = {field: _value(root, field) for field in FIELDS}
    wholes["output_bytes"] = max(each.output_bytes or 0 for each in profile.modules)
    room = width - len(columns) * (FIGURE + bar_width)
    is_ranking = bool(rows) and rows[0].is_own and not rows[0].depth
    title = Text(fit("each module's own" if is_ranking else "with its children", room), DIM)
    lines = [title + heading(columns, bar_width, sort)]
    for row in rows:
        line = _name(row, room)
        for field in columns:
            value = None if row.is_own and row.depth and field == "output_bytes" else getattr(row.cost, field)
            at_least = field == "flops" and bool(row.module.unknown_ops) and not row.is_own
            line.append_text(cell(field, value, wholes[field], bar_width, at_least))
        lines.append(line)
    return lines


def _name(row: Row, room: int) -> Text:
    module = row.module
    start = " " * min(row.depth, room // 3) + {"open": "▾ ", "closed": "▸ ", "": "  "}[row.fold]
    label = fit(row.label or module.type, room - len(start), tail=True).rstrip()
    marks = [
        f"×{module.calls}" if module.calls > 1 else "",
        "tied" if module.tied and not row.fold else "",
        "frozen" if module.frozen == module.parameters > 0 else "",
        module.type if row.label else "",
    ]
    is_remainder = row.is_own and row.depth
    line = Text.assemble((start, DIM), (label, "dim italic" if is_remainder else ""))
    spare = room - line.cell_len
    return line.append(fit("" if is_remainder or spare < 5 else " " + " ".join(filter(None, marks)), spare), DIM)


def figures(module: ModuleCost, width: int) -> list[Text]:
    """In words, with the spread of the times."""
    frozen = f" ({module.frozen:,} frozen)" if module.frozen else ""
    items = [Text(module.module or module.type, "bold"), Text(f"{module.parameters:,} parameters{frozen}")]
    if module.flops:
        items.append(Text(f"{'at least ' * bool(module.unknown_ops)}{rounded(module.flops)} FLOPs"))
    for name, value, spread in (
        ("forward", module.forward_s, module.forward_spread_s),
        ("backward", module.backward_s, module.backward_spread_s),
    ):
        if value:
            items.append(labelled(name, f"{seconds(value)} ±{(spread or 0) / value:.0%}"))
    return flow(items, width)


def notes(profile: Profile, width: int) -> list[Text]:
    unknown = profile.modules[0].unknown_ops
    said = [*profile.notes, *([f"The FLOPs of these ops are not known: {', '.join(unknown)}."] if unknown else [])]
    lines = [line for note in said for line in wrap(note, width, SUSPECT)]
    method = f"Times are medians of {profile.timed_runs} runs on {profile.device}, ± half the range of the quartiles."
    return lines + (wrap(method, width, DIM) if profile.timed_runs else [])


def memory_lines(profile: Profile, width: int, height: int) -> list[Text]:
    if (peak := profile.peak) is None:
        return []
    where = f"in {'backward' if peak.backward else 'forward'}" + (f" of {peak.module}" if peak.module else "")
    items = [Text(f"peak {size_in_bytes(peak.total)}", "bold"), Text(where)]
    if (profile.allocator_peak_bytes or 0) > 1.05 * peak.total:
        items.append(Text(f"{size_in_bytes(profile.allocator_peak_bytes or 0)} with the kernels' scratch memory", DIM))
    return [*flow(items, width), *_plot(profile, width, height), *_parts(peak, width)]


def _plot(profile: Profile, width: int, height: int) -> list[Text]:
    points, across = profile.memory, max(8, min(width - AXIS - 1, 100))
    starts = [column * len(points) // across for column in range(across + 1)]
    columns = [max(points[start : max(start + 1, end)]) for start, end in zip(starts, starts[1:])]
    top, turn = max(columns) or 1, sum(start < profile.forward_points for start in starts[:-1])
    lines = [Text(" " * (AXIS + 1 + columns.index(max(columns))) + "▾", "bold")]
    for level in reversed(range(height)):
        cells = "".join(_RISING[max(0, min(8, round(8 * (each / top * height - level))))] for each in columns)
        label = size_in_bytes(top) if level == height - 1 else "" if level else "0"
        lines.append(Text.assemble((f"{label:>{AXIS}}│", DIM), (cells[:turn], GOOD), (cells[turn:], GRADIENT)))
    names = "forward"[:turn].ljust(turn) + ("│backward" if turn < across else "")
    return [*lines, Text(" " * (AXIS + 1) + names[:across], DIM)]


def _parts(use: MemoryUse, width: int) -> list[Text]:
    def line(name: str, size: int, style: str = "") -> Text:
        room = min(46, width - 14)
        return Text(fit(name, room), style) + cell("saved_bytes", size, use.total, max(2, min(20, width - room - 9)))

    def place(holder: Holder) -> str:
        return f"{location(holder.file, holder.line)} {holder.op}" if holder.file else f"{holder.op} in {holder.module}"

    parts = {"weights": use.weights, "gradients": use.gradients, "optimizer state": use.optimizer}
    lines = [
        line(name, size) for name, size in (parts | {"inputs": use.inputs, "activations": use.activations}).items()
    ]
    room = min(46, width - 14) - 6
    lines += [line("  in  " + fit(each.module or "(root)", room, True), each.bytes, DIM) for each in use.by_module[:3]]
    return lines + [line("  at  " + fit(place(each), room, True), each.bytes, DIM) for each in use.by_line[:3]]
