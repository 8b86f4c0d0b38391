"""One tensor in words and figures."""

import itertools

from rich.cells import cell_len
from rich.text import Text

from tdebug.protocol.tensors import Histogram, Layout, TensorInfo, Window
from tdebug.protocol.views import CallDetail, Evaluation
from tdebug.render import plots
from tdebug.render.text import (
    ACCENT,
    DIM,
    FAULT,
    GRADIENT,
    SUSPECT,
    figure,
    fit,
    flow,
    labelled,
    plain_label,
    signature,
    size_in_bytes,
    wrap,
)

CELL = 10
LABEL_MARGIN = 12
_FIGURES = ("min", "max", "mean", "std")
_ROLE_STYLES = {"in": "", "out": "bold", "param": DIM, "buffer": DIM, "grad": GRADIENT, "expr": ""}


def faults(info: TensorInfo) -> list[Text]:
    stats = info.stats
    counts = [(stats.nan, "NaN", FAULT), (stats.inf, "Inf", SUSPECT)] if stats else []
    return [Text(f"{count} {what}", style) for count, what, style in counts if count]


def summary(info: TensorInfo) -> list[Text]:
    """The items of a one-line summary."""
    items, stats = [Text(signature(info.layout), ACCENT)], info.stats
    if info.layout.device != "cpu":
        items.append(Text(info.layout.device))
    if stats and info.layout.numel > 1:
        items += [labelled(name, figure(getattr(stats, name))) for name in _FIGURES]
    elif stats and stats.min is not None:
        items.append(Text(str(stats.min) if isinstance(stats.min, int) else figure(stats.min, 6)))
    return [*items, *faults(info), Text(info.layout.kind, DIM), Text(info.missing, DIM)]


def evaluation_lines(result: Evaluation, width: int, named: bool = False) -> list[Text]:
    label = [Text(f"{result.expression} =", "bold")] if named else []
    if result.error:
        lines = flow([*label, Text(result.error, FAULT)], width)
    elif result.tensor:
        lines = flow([*label, *summary(result.tensor), result.text if result.tensor.layout.numel > 1 else ""], width)
    else:
        text = f"{result.expression} = {result.text}" if named else result.text
        lines = [Text(line) for line in text.split("\n")] if text else []
    return lines + [line for note in result.notes for line in wrap(note, width, SUSPECT)]


def table(tensors: list[TensorInfo], width: int, chosen: int | None = None) -> list[Text]:
    """A heading, then a row for each tensor. Narrow panes lose whole columns."""
    longest = max((len(info.name) for info in tensors), default=4)
    kinds = min(max((len(signature(info.layout)) for info in tensors), default=6), max(8, width - 3 - min(longest, 11)))
    names = min(longest, max(11, (width - kinds) // 3))
    figures = {name: [figure(getattr(info.stats, name, None)) for info in tensors] for name in _FIGURES}
    cells = {name: 1 + max([len(name), *map(len, texts)]) for name, texts in figures.items()}
    room = width - names - kinds - 3
    choices = (_FIGURES, ("min", "max", "std"), ("min", "max"), ("std",), ())
    columns = next((choice for choice in choices if sum(cells[name] for name in choice) <= room), ())
    spare = min(3, (room - sum(cells[name] for name in columns)) // max(1, len(columns)))
    lines = [Text(" " * (names + kinds + 3) + "".join(name.rjust(cells[name] + spare) for name in columns), DIM)]
    for number, info in enumerate(tensors):
        stats = info.stats
        mark = ("✗", FAULT) if stats and stats.nan else ("▲", SUSPECT) if stats and stats.inf else (" ", "")
        kind = signature(info.layout)
        line = Text.assemble(
            mark,
            " ",
            (fit(info.name, names, tail=True), _ROLE_STYLES[info.role]),
            " ",
            (fit(kind if len(kind) <= kinds else kind.partition("[")[0] + "[…]", kinds), ACCENT),
            "".join(figures[name][number].rjust(cells[name] + spare) for name in columns),
        )
        if number == chosen:
            line.stylize("reverse", 2, 2 + names)
        lines.append(line)
    return lines


def facts(info: TensorInfo, width: int) -> list[Text]:
    """Everything about one tensor's layout and figures."""
    layout, stats = info.layout, info.stats
    items: list[Text | str] = [
        Text(info.name, "bold"),
        Text(f"{layout.dtype}{list(layout.shape)}", ACCENT),
        labelled("axes, guessed", ", ".join(name or "?" for name in info.axes)) if info.axes else "",
        layout.device,
    ]
    if layout.stride is not None:
        order = "contiguous" if layout.contiguous else "channels-last" if layout.channels_last else "not contiguous"
        items += [labelled("stride", layout.stride), labelled("offset", layout.offset)]
        items += [Text(order, "" if layout.contiguous else SUSPECT), size_in_bytes(layout.numel * layout.itemsize)]
    items += [layout.kind, info.relation]
    if info.grad_fn or layout.requires_grad:
        items.append(labelled("grad_fn", info.grad_fn) if info.grad_fn else "requires grad")
    lines = flow(items, width)
    if stats:
        share = f" ({stats.zeros / layout.numel:.0%})" if stats.zeros and 0 < stats.zeros <= layout.numel else ""
        figures = [labelled(name, figure(getattr(stats, name), 4)) for name in _FIGURES]
        figures.append(labelled("zeros", f"{stats.zeros}{share}"))
        figures += [
            labelled("NaN", stats.nan, FAULT if stats.nan else ""),
            labelled("Inf", stats.inf, SUSPECT if stats.inf else ""),
        ]
        lines += flow([*figures, Text(f"({stats.note})" if stats.note else "", DIM)], width)
    return lines + [line for note in filter(None, [info.missing, *info.notes]) for line in wrap(note, width, SUSPECT)]


def call_title(detail: CallDetail) -> Text:
    return Text.assemble((detail.title, "bold"), "  ", (detail.settings, DIM))


def call_notes(detail: CallDetail, width: int) -> list[Text]:
    notes = [Text(note, SUSPECT) for note in detail.notes]
    closed = [Text.assemble(f"▸ {container}", (" (O opens)", DIM)) for container in detail.closed]
    return flow([*closed, *(Text(other, DIM) for other in detail.others), *notes], width)


def strides(info: TensorInfo, width: int) -> list[Text]:
    """How indices map to storage slots."""
    layout = info.layout
    if layout.stride is None:
        return wrap(f"A {layout.kind} tensor has no strides.", width, DIM)
    letters = [chr(ord("i") + axis) if axis < 18 else f"i{axis}" for axis in range(len(layout.shape))]
    terms = [f"+ {step}{letter}" for step, letter in zip(layout.stride, letters)]
    lines = wrap(f"[{', '.join(letters)}] is in slot {layout.offset} {' '.join(terms)}", width)
    if layout.shape and layout.numel:
        lines += _diagram(layout, letters, width)
    remarks = [
        f"Axis {axis} is expanded: its {size} entries are one slot (stride 0)."
        for axis, (size, step) in enumerate(zip(layout.shape, layout.stride))
        if step == 0 and size > 1
    ]
    if layout.channels_last:
        remarks.append("Channels-last: the channels of one pixel lie side by side.")
    elif not layout.contiguous:
        remarks.append("Not contiguous: view() may refuse it, where reshape() copies.")
    if layout.offset:
        remarks.append(f"It starts {layout.offset} slots into its storage.")
    if info.relation:
        remarks.append(f"This call's result is {info.relation}.")
    if info.shares:
        remarks.append(f"It shares its storage with: {', '.join(info.shares)}.")
    return lines + [line for remark in remarks for line in wrap(remark, width)]


def _diagram(layout: Layout, letters: list[str], width: int) -> list[Text]:
    """The slots of a corner of the last two axes, and under them the storage, with the slots in use marked."""
    assert layout.stride is not None
    rows, columns = (1, *layout.shape)[-2:]
    down, across = (0, *layout.stride)[-2:]
    last = layout.offset + sum((size - 1) * step for size, step in zip(layout.shape, layout.stride))
    cell = max(len(str(last)), 4) + 1
    shown_columns = range(min(columns, max(1, (width - 8) // cell), 8))
    lines = [Text(" " * 6 + "".join(f"{f'{letters[-1]}={column}':>{cell}}" for column in shown_columns), DIM)]
    more = " …" if columns > len(shown_columns) else ""
    for row in range(min(rows, 3)):
        slots = "".join(f"{layout.offset + row * down + column * across:>{cell}}" for column in shown_columns)
        label = f"{letters[-2]}={row}" if len(letters) > 1 else "slot"
        lines.append(Text.assemble((f"{label:>5} ", DIM), (slots, ACCENT), more))
    span = max(8, min(width - 18, 64))
    first = max(0, layout.offset - span // 4)
    steps = [(size, step) for size, step in zip(layout.shape, layout.stride) if 0 < step < span and size > 1]
    reach = {layout.offset}
    for size, step in steps:
        reach = {slot + n * step for slot, n in itertools.product(reach, range(min(size, span))) if slot < first + span}
    strip = "".join("█" if slot in reach else "·" for slot in range(first, min(first + span, last + 1)))
    more = "…" if last >= first + span else ""
    return [*lines, Text.assemble((f"storage from {first} ", DIM), (strip, ACCENT), more)]


def histogram(counted: Histogram, width: int, height: int, log: bool) -> list[Text]:
    if counted.values:
        pad = max(8, *(len(str(value)) for value in counted.values))
        room, most = max(4, width - pad - 16), max(counted.counts)
        lines = [
            Text.assemble(f"{value:>{pad}} ", (f"{count:>9} ", DIM), ("█" * max(1, round(room * count / most)), ACCENT))
            for value, count in zip(counted.values, counted.counts)
        ]
        if counted.others:
            lines.append(Text(f"{'others':>{pad}} {counted.others:>9}", DIM))
        return lines
    if len(counted.counts) == 1:
        lines = wrap(f"Every finite element is {figure(counted.low, 6)}.", width, DIM)
    else:
        lines = plots.bars(counted.counts, counted.low, counted.high, height, log)
    return lines + headroom(counted, width)


def headroom(counted: Histogram, width: int) -> list[Text]:
    """How near a narrow float is to the ends of its range."""
    if counted.limits is None or counted.smallest is None:
        return []
    tiny, huge = counted.limits
    over = huge / max(-counted.low, counted.high)
    overflow = Text(f"{figure(over)}× below overflow ({figure(huge)})", SUSPECT if over < 8 else DIM)
    if counted.subnormal:
        underflow = Text(f"{counted.subnormal} subnormal (under {figure(tiny)})", SUSPECT)
    else:
        underflow = Text(f"{figure(counted.smallest / tiny)}× above underflow ({figure(tiny)})", DIM)
    return flow([overflow, underflow], width)


def index_text(corner: list[int], free: tuple[int | None, ...], chosen: int | None = None) -> Text:
    parts = [
        Text(":" if axis in free else str(at), "underline" if axis == chosen else "") for axis, at in enumerate(corner)
    ]
    return Text.assemble("[", Text(", ").join(parts), "]")


def _right(text: str, width: int) -> str:
    text = fit(text, width).rstrip()
    return " " * (width - cell_len(text)) + text


def grid(window: Window, width: int, cursor: list[int] | None = None, stepped: int | None = None) -> list[Text]:
    top, left = (0 if axis is None else window.corner[axis] for axis in (window.row_axis, window.column_axis))
    corner = index_text(window.corner, (window.row_axis, window.column_axis), stepped)
    row_names = window.row_labels
    margin = max(corner.cell_len, len(str(top + len(window.cells))), LABEL_MARGIN * bool(row_names))
    cell = max(CELL, *(len(text) + 1 for row in window.cells for text in row))
    columns = range(min(len(window.cells[0]), max(1, (width - margin) // cell)))
    corner.pad_right(margin - corner.cell_len)
    lines = [corner.append("".join(f"{left + column:>{cell}}" for column in columns), DIM)]
    if window.column_labels:
        names = (_right(plain_label(window.column_labels[column]), cell - 1) for column in columns)
        lines.append(Text(" " * margin + "".join(" " + name for name in names)))
    for number, row in enumerate(window.cells):
        index = "" if window.row_axis is None else str(top + number)
        name = _right(plain_label(window.row_labels[number]), margin - len(index) - 1) + " " if row_names else ""
        line = Text.assemble(name, (index if name else index.rjust(margin), DIM))
        for column in columns:
            text = row[column]
            here = cursor is not None and all(
                axis is None or cursor[axis] == at
                for axis, at in ((window.row_axis, top + number), (window.column_axis, left + column))
            )
            style = FAULT if "nan" in text else SUSPECT if "inf" in text else DIM if text in ("0", "masked") else ""
            line.append(" " * (cell - len(text))).append(text, f"{style} reverse" if here else style)
        lines.append(line)
    return lines
