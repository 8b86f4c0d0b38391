"""The lines of the lists: calls, graph and gradients."""

import math
import re
from collections.abc import Collection

from msgspec.structs import replace
from rich.text import Text

from tdebug.protocol.profile import ModuleCost
from tdebug.protocol.views import CallRow, GradientFlow, GradientRow, GraphRow, Point
from tdebug.render import plots, profile
from tdebug.render.text import (
    ACCENT,
    DIM,
    FAULT,
    GOOD,
    GRADIENT,
    QUIET,
    SEVERITY,
    SUSPECT,
    TerminalStyle,
    dimensions,
    figure,
    fit,
    printable,
    shown_label,
    wrap,
)

NUMBER = 8
_LANE_COLORS = (ACCENT, GRADIENT, GOOD, QUIET)
_STATES = {
    "ok": ("", ""),
    "zero": ("∅ zero", SUSPECT),
    "none": ("✗ no gradient", FAULT),
    "frozen": ("· frozen", DIM),
    "nonfinite": ("✗ NaN or Inf", FAULT),
    "unknown": ("not kept", DIM),
}


def _number(value: float | None, style: str = "") -> tuple[str, str]:
    text = "" if value is None else figure(value, 2)
    return f"{text:>{NUMBER}}", FAULT if value is not None and not math.isfinite(value) else style


def call_columns(width: int, listed: Collection[CallRow]) -> list[str]:
    """The figures that fit at the right of each call. The shapes come first."""
    columns = ["std", "grad"] if any(row.grad is not None for row in listed) else ["std"]
    while columns and not all(_shape_fits(row, width - 2 - NUMBER * len(columns)) for row in listed):
        del columns[0]
    return columns


def _indent(row: CallRow, room: int) -> str:
    return " " * min(row.depth, room // 4)


def _shape_fits(row: CallRow, room: int) -> bool:
    return len(_indent(row, room)) + 2 + min(len(row.label), 8) + 1 + len(dimensions(row.shape)) <= room


def _call_mark(row: CallRow) -> tuple[str, str]:
    if row.severity:
        return SEVERITY[row.severity]
    if row.nonfinite:
        return "▲", SUSPECT
    return ("✎", SUSPECT) if row.edited else (" ", "")


def call_row(row: CallRow, width: int, columns: list[str], current: bool = False) -> Text:
    line = Text.assemble(("●", FAULT) if row.breakpoint else " ", ("▶", f"bold {GOOD}") if current else _call_mark(row))
    room = width - 2 - NUMBER * len(columns)
    fold = {"open": "▾ ", "closed": "▸ ", "": "· " if row.kind != "module" else "  "}[row.fold]
    indent = _indent(row, room)
    shape = dimensions(row.shape) if _shape_fits(row, room) else ""  # Half a shape would mislead.
    left = room - len(indent) - 2 - (len(shape) + 1 if shape else 0)
    token = "" if row.token is None else " at " + shown_label(row.token)
    label = fit(row.label + token, left, tail=True).rstrip()
    spare = left - Text(label).cell_len
    line.append(indent + fold, DIM).append(label, "" if row.kind == "module" else "italic")
    kind = f"→ {row.variable}" if row.variable else row.type
    line.append(" " + fit(kind, spare - 1) if spare > 4 else " " * spare, "" if row.variable else DIM)
    line.append(" " + shape if shape else "", ACCENT)
    for column in columns:
        line.append(*_number(getattr(row, column), GRADIENT if column == "grad" else ""))
    if row.call is None:
        line.stylize(DIM, 2)
    return line


class CostColumns:
    """A profile's figures in place of the calls' shapes. A module that is called several times shows its mean."""

    def __init__(self, whole: ModuleCost, width: int, first: str, listed: Collection[CallRow]) -> None:
        self._fields, self._bar = profile.columns_that_fit(width - 4, first, profile.known_fields(whole))
        self._wholes = {field: getattr(whole, field) or 0 for field in self._fields}
        self._wholes["output_bytes"] = max((self._mean(row, "output_bytes") or 0 for row in listed), default=0)
        self._room = width - len(self._fields) * (profile.FIGURE + self._bar)
        self.heading = re.sub(" (?= )", "─", profile.heading(self._fields, self._bar).plain)[:-1]

    @staticmethod
    def _mean(row: CallRow, field: str) -> float | None:
        total: float | None = getattr(row.cost, field, None)
        return total / max(1, row.cost.calls) if row.cost and total and field != "parameters" else total

    def row(self, row: CallRow, current: bool) -> Text:
        line = call_row(replace(row, shape=None), self._room, [], current)
        for field in self._fields if row.cost else ():
            at_least = field == "flops" and bool(row.cost and row.cost.unknown_ops)
            line.append_text(profile.cell(field, self._mean(row, field), self._wholes[field], self._bar, at_least))
        return line


def graph_row(row: GraphRow, width: int, lanes: int) -> Text:
    line = Text.assemble(("▶", f"bold {GOOD}") if row.current else " ")
    for column, glyph in enumerate(row.lanes.ljust(lanes)):
        line.append(glyph, _LANE_COLORS[column // 2 % len(_LANE_COLORS)] if glyph not in "●○" else "bold")
    shape = dimensions(row.shape)
    room = width - line.cell_len - 1 - (NUMBER if row.grad is not None else 0)
    shape = " " + shape if len(shape) + 12 < room else ""
    label = re.sub(r"Backward\d*", "", printable(row.label))
    words = Text.assemble((f"▸ {label}" if row.folded else label, "bold" if row.folded else ""))
    spare = room - len(shape) - words.cell_len - 1
    if row.module and spare > 4:
        words.append(" " + fit(row.module, spare, tail=True).rstrip(), DIM)
    if row.leaves and room - len(shape) - words.cell_len > 6:
        words.append(" ← " + printable(", ".join(row.leaves)), GOOD)
    words.truncate(max(1, room - len(shape)), overflow="ellipsis", pad=True)
    line.append(" ").append_text(words).append(shape, ACCENT)
    return line.append(*_number(row.grad, GRADIENT)) if row.grad is not None else line


def gradient_plots(flow: GradientFlow, width: int, height: int, terminal: TerminalStyle) -> list[Text]:
    """`height` is for each of the two plots, with its title."""
    lines = wrap(f"backward from {flow.scalar}", width, SUSPECT if flow.guessed else DIM)
    for name, norms in (("activations", flow.activations), ("parameters", flow.parameters)):
        if norms:
            lines.append(Text.assemble((name, "bold"), ("  norm by depth, log scale", DIM)))
            lines += plots.line(norms, width, height - 1, terminal, True, ("input", "output"))
    return lines


def gradient_heading(width: int, activations: bool, sort: str) -> Text:
    name = f"{'activation' if activations else 'parameter'} (by {sort})"
    return Text(fit(name, width - 21) + f"{'norm':>9}{'grad/' + ('value' if activations else 'weight'):>12}", DIM)


def gradient_row(row: GradientRow, width: int) -> Text:
    state, style = _STATES[row.state]
    figures = f"{state:>21}" if state else f"{figure(row.norm):>9}{figure(row.ratio):>12}"
    return Text.assemble(fit(row.name, width - 22, tail=True), " ", (figures, style))


def curves(losses: list[Point], norms: list[Point], width: int, height: int, terminal: TerminalStyle) -> list[Text]:
    lines = []
    for name, points in (("loss", losses), ("gradient norm", norms)):
        if points:
            values = [v for p in points for v in ((p.low, p.high) if math.isfinite(p.last) else (p.last, p.last))]
            finite = [value for value in values if math.isfinite(value)]
            log = bool(finite) and min(finite) > 0 and max(finite) > 20 * min(finite)
            lines.append(
                Text.assemble((name, "bold"), f"  {figure(points[-1].last, 4)}", ("  log scale" if log else "", DIM))
            )
            lines += plots.line(values, width, height // 2 - 1, terminal, log, ("step 0", str(points[-1].step)))
    return lines or wrap("The loss and the gradient norm appear here after the first backward pass.", width, DIM)
