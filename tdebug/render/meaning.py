"""Predictions, saliency, one expression at many calls, and what an edit changes."""

import math
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from tdebug.protocol.meaning import EachRow, Prediction, Saliency, Score, WhatIf
from tdebug.render import pictures
from tdebug.render.text import (
    ACCENT,
    DIM,
    FAULT,
    SUSPECT,
    TerminalStyle,
    bar,
    figure,
    fit,
    flow,
    printable,
    shown_label,
    wrap,
)

BAR_LIMIT = 30
LABEL_LIMIT = 28


def _column(texts: Sequence[str], limit: int) -> int:
    return min(limit, max(map(cell_len, texts), default=0))


def prediction_lines(prediction: Prediction, width: int, title: str = "") -> list[Text]:
    labels = [shown_label(choice.label) for choice in prediction.choices]
    names = _column(labels, min(LABEL_LIMIT, width // 2))
    after = "" if prediction.token is None else f"at {shown_label(prediction.token)}"
    heading = [Text(title or prediction.of, "bold"), Text(after), Text("" if title else prediction.how, DIM)]
    lines = flow(heading, width)
    for label, choice in zip(labels, prediction.choices):
        share = "<0.01%" if choice.probability < 1e-4 else f"{choice.probability:.{1 + (choice.probability < 0.01)}%}"
        filled = bar(choice.probability, min(BAR_LIMIT, width - names - 10))
        lines.append(Text.assemble("  ", fit(label, names), f" {share:>6} ", (filled, ACCENT)))
    return lines


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _bars(labels: list[str], values: list[float], width: int) -> list[Text]:
    names = _column(labels, width // 2)
    peak = max((abs(value) for value in values if math.isfinite(value)), default=0) or 1
    lines, is_signed = [], any(value < 0 for value in values)  # Then the colours are a map's.
    for label, value in zip(labels, values):
        filled = bar(abs(value) / peak, min(BAR_LIMIT, width - names - 14)) if math.isfinite(value) else ""
        number = (f" {figure(value, 4):>10} ", "" if math.isfinite(value) else FAULT)
        colour = SUSPECT if is_signed and value > 0 else ACCENT
        lines.append(Text.assemble("  ", fit(label, names, tail=True), number, (filled, colour)))
    return lines


def each_lines(rows: list[EachRow], width: int, terminal: TerminalStyle) -> list[Text]:
    """Numbers are bars, vectors of one length are a map, and anything else is a table."""
    labels, values = [row.module or "(root)" for row in rows], [row.value for row in rows]
    if len(set(labels)) < len(labels):
        labels = [f"{label} #{row.call}" for label, row in zip(labels, rows)]
    if all(map(_is_number, values)):
        return _bars(labels, values, width)
    names = _column(labels, width // 2)
    are_vectors = all(isinstance(each, list) and each and all(map(_is_number, each)) for each in values)
    if are_vectors and len({len(each) for each in values}) == 1 and len(values[0]) > 4:
        strips, legend = pictures.strips(values, width - names - 3, terminal)
        return [Text.assemble("  ", fit(n, names, tail=True), " ", s) for n, s in zip(labels, strips)] + legend
    cells = [Text(row.error, FAULT) if row.error else Text(row.text) for row in rows]
    return [Text.assemble("  ", fit(label, names, tail=True), "  ", cell) for label, cell in zip(labels, cells)]


def _sentence(scores: list[Score], width: int, terminal: TerminalStyle) -> list[Text]:
    peak, lines = max(abs(each.score) for each in scores) or 1, [Text("  ")]
    spaced = any(each.label.startswith(" ") for each in scores) or all(len(each.label) == 1 for each in scores)
    for each in scores:
        word = printable(each.label.replace("\n", "↵")) + ("" if spaced else " ")
        if lines[-1].cell_len + cell_len(word) > width:
            lines.append(Text("  "))
        lines[-1].append(word, pictures.highlight(each.score / peak, terminal))
    return lines


def saliency_lines(found: Saliency, width: int, terminal: TerminalStyle) -> list[Text]:
    lines = flow([Text(f"What drives {found.scalar}", "bold"), Text(found.method, DIM)], width)
    if found.picture is not None:
        return lines + pictures.overlay(found.picture, found.heat, terminal, width)
    lines += _sentence(found.scores, width, terminal) if found.are_tokens else []
    strongest = sorted(found.scores, key=lambda each: -abs(each.score))[:6]
    return lines + _bars([shown_label(each.label) for each in strongest], [each.score for each in strongest], width)


def whatif_lines(found: WhatIf, width: int) -> list[Text]:
    """The prediction is last, where a small console keeps it in view."""
    lines = wrap(found.edit, width, "bold")
    if found.spread:
        lines += wrap("The change in each output, over its norm" + ", in a sample" * found.sampled + ":", width, DIM)
        lines += _bars([each.module for each in found.spread], [each.change for each in found.spread], width)
    if found.before and found.after:
        half = min(48, (width - 2) // 2)
        sides = prediction_lines(found.before, half, "before"), prediction_lines(found.after, half, "after")
        lines += pictures.side_by_side(list(sides), half)
    items = [Text(f"loss {figure(found.loss[0], 4)} → {figure(found.loss[1], 4)}", "bold")] if found.loss else []
    if found.output_change is not None:
        items.append(Text(f"the output moves by {figure(found.output_change)} of its norm"))
    return lines + flow([*items, Text("The run is untouched; altered is the new output.", DIM)], width)
