"""The Tensor pane."""

from dataclasses import dataclass, replace
from typing import Literal

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Landmark, TensorInfo
from tdebug.render import meaning, plots, reports, tensors
from tdebug.render.text import DIM, SUSPECT, flow, wrap
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.lists import ListCursor
from tdebug.ui.panes.slicing import SlicePane, SliceState, TensorChoice, choose_tensor, cycled_axes

View = Literal["summary", "values", "layout", "origin"]
ROOMY_HEIGHT = 20  # In a taller box, a blank line separates the parts.
COMPLEX_CELL = 18
TOP_CLASSES = 6


@dataclass(frozen=True)
class TensorState(SliceState):
    view: View = "summary"
    log_histogram: bool = False
    axes: tuple[int | None, ...] = (None, None)  # Of the grid's rows and columns.
    scroll: tuple[int, ...] = (0, 0)  # The grid's first row and column.
    grid_rows: int = 1
    table: ListCursor = ListCursor()
    table_line: int = 0  # The line of the box on which the table's rows start.
    origin: ListCursor = ListCursor()
    origin_calls: tuple[int | None, ...] = ()

    def fitted(self, shape: tuple[int, ...]) -> "TensorState":
        """A tensor of another rank starts at its last two axes."""
        state = replace(self, position=self.position.fitted(shape))
        if len(shape) == len(self.position.shape):
            return state
        return replace(state, axes=(None, None, *range(len(shape)))[-2:], scroll=(0, 0))


Part = tuple[list[Text], TensorState]


class TensorPane(SlicePane[TensorState]):
    name = "Tensor"

    @property
    def mode(self) -> str:
        return self.state.view if self.state.view in ("values", "origin") else "tensor"

    @staticmethod
    def draw(snapshot: Snapshot[TensorState]) -> Drawing[TensorState]:
        choice, state = choose_tensor(snapshot), snapshot.state
        top = [tensors.call_title(choice.detail)]
        if state.view != "values":
            top, state = _with_table(top, snapshot, choice)
        below = replace(snapshot, state=state, height=snapshot.height - len(top))
        facts = tensors.facts(choice.shown, below.width)
        try:
            if state.view == "origin":
                lines, state = _origin(below, choice.shown)
            elif state.view == "layout":
                lines = facts + _gap(snapshot) + tensors.strides(choice.shown, below.width)
            else:
                lines, state = _contents(below, choice.shown, facts)
        except Refusal as refusal:  # Not raised, as the call's other tensors may still be readable.
            lines = facts + wrap(str(refusal), below.width, SUSPECT)
        return Drawing(top + lines, state, choice.selection)

    def action_toggle_view(self, view: View) -> None:
        self.state = replace(self.state, view="summary" if self.state.view == view else view)

    def action_toggle_log(self) -> None:
        self.state = replace(self.state, log_histogram=not self.state.log_histogram)

    def action_cycle_axis(self, role: int) -> None:
        axes = cycled_axes(self.state.axes, role, len(self.state.position.shape), optional=False)
        self.state = replace(self.state, axes=axes)

    def action_locate(self, landmark: Landmark) -> None:
        def locate(snapshot: Snapshot[TensorState]) -> tuple[TensorInfo, list[int]]:
            info = choose_tensor(snapshot).shown  # The key may have come before the pane was drawn.
            return info, snapshot.ask(requests.Locate(info.handle, landmark))

        def jump(found: tuple[TensorInfo, list[int]]) -> None:
            state = self.state.fitted(found[0].readable_shape)
            self.state = replace(state, position=replace(state.position, index=tuple(found[1])))

        self.state = replace(self.state, view="values")
        self.host.query(self, locate, jump)

    def action_move_row(self, step: int) -> None:
        state = self.state
        if state.view == "origin":
            self.state = replace(state, origin=state.origin.at(state.origin.row + step))
        else:
            self.move_along(state.axes[0], step)

    def action_move_column(self, step: int) -> None:
        if self.state.view != "origin":
            self.move_along(self.state.axes[1], step)

    def action_move_page(self, step: int) -> None:
        state = self.state
        self.action_move_row(step * (state.origin.height if state.view == "origin" else state.grid_rows))

    def action_move_to_end(self, step: int) -> None:
        if self.state.view == "origin":
            self.action_move_row(step * self.state.origin.total)
        else:
            self.action_move_column(step * max(self.state.position.shape, default=0))

    def action_open(self) -> None:
        state = self.state
        if state.view == "origin" and state.origin_calls and (call := state.origin_calls[state.origin.row]) is not None:
            self.state = replace(state, origin=state.origin.at(0))
            self.host.selection = replace(self.host.selection, preferred="")
            self.host.go_to_call(call)

    def click(self, x: int, y: int) -> None:
        number = self.state.table.top + y - self.state.table_line
        if self.state.view != "values" and number in self.state.table.visible:
            self.host.selection = self.host.selection.of_tensor(number)


def _gap(snapshot: Snapshot[TensorState]) -> list[Text]:
    return [Text()] if snapshot.height > ROOMY_HEIGHT else []


def _with_table(title: list[Text], snapshot: Snapshot[TensorState], choice: TensorChoice) -> Part:
    width, height, shown = snapshot.width, snapshot.height, choice.selection.shown
    of_frame = choice.detail.of_frame
    lines = title + tensors.call_notes(choice.detail, width)[: max(1, height // (5 if of_frame else 8))]
    heading, *rows = tensors.table(choice.tensors, width, shown)
    table = replace(snapshot.state.table, row=shown).fitted(len(rows), max(2, (height - 5) // (2 if of_frame else 3)))
    if len(table.visible) < len(rows):
        heading = Text.assemble((f"  {shown + 1}/{len(rows)}".ljust(9), DIM), heading[9:])
    state = replace(snapshot.state, table=table, table_line=len(lines) + 1)
    return [*lines, heading, *(rows[number] for number in table.visible), *_gap(snapshot)], state


def _contents(snapshot: Snapshot[TensorState], info: TensorInfo, facts: list[Text]) -> Part:
    """The statistics, then the histogram and the values, as far as there is room."""
    width, height, state = snapshot.width, snapshot.height, snapshot.state
    lines = list(facts)
    if info.missing:
        return lines, state
    if not info.layout.numel:
        return lines + wrap("It has no elements.", width, DIM), state
    if info.predicts and state.view != "values" and height - len(lines) >= 3:
        top = requests.ReadTop(info.handle, min(TOP_CLASSES, height - len(lines) - 1), info.call)
        lines += meaning.prediction_lines(snapshot.ask(top), width)
    elif state.view != "values" and height - len(lines) >= 4 and info.layout.numel > 1:
        lines += _histogram(snapshot, info, min(9, max(4, (height - len(lines)) // 2)))
    if height - len(lines) <= 1:
        return lines, state
    grid, state = _grid(replace(snapshot, height=height - len(lines)), info)
    return lines + grid, state


def _histogram(snapshot: Snapshot[TensorState], info: TensorInfo, height: int) -> list[Text]:
    try:
        counted = snapshot.ask(requests.ReadHistogram(info.handle, max(2, snapshot.width - plots.MARGIN - 1)))
    except Refusal as refusal:
        return wrap(f"No histogram: {refusal}.", snapshot.width, DIM)
    return tensors.histogram(counted, snapshot.width, height, snapshot.state.log_histogram)


def _grid(snapshot: Snapshot[TensorState], info: TensorInfo, named: tuple[bool, bool] = (False, False)) -> Part:
    state = snapshot.state.fitted(info.readable_shape)
    position = state.position.with_drawn_axes(state.axes)
    corner, scroll = list(position.index), list(state.scroll)
    margin = tensors.index_text(corner, state.axes).cell_len
    cell = COMPLEX_CELL if "complex" in info.layout.dtype else tensors.CELL
    margin = max(margin, tensors.LABEL_MARGIN * named[0])
    rows, columns = max(1, snapshot.height - 1 - named[1]), max(1, (snapshot.width - margin) // cell)
    for side, (axis, size) in enumerate(zip(state.axes, (rows, columns))):
        if axis is not None:  # Scroll just far enough to keep the cursor in view.
            start = min(max(scroll[side], corner[axis] - size + 1), corner[axis])
            scroll[side] = corner[axis] = max(0, min(start, position.shape[axis] - size))
    window = snapshot.ask(requests.ReadWindow(info.handle, corner, state.axes[0], state.axes[1], rows, columns))
    if (found := (bool(window.row_labels), bool(window.column_labels))) != named and not any(named):
        return _grid(snapshot, info, found)  # The names leave less room.
    cursor = list(position.index) if snapshot.focused or state.view == "values" else None
    lines = tensors.grid(window, snapshot.width, cursor, position.stepped_axis)
    return lines, replace(state, position=position, scroll=tuple(scroll), grid_rows=rows)


def _origin(snapshot: Snapshot[TensorState], info: TensorInfo) -> Part:
    origin = snapshot.ask(requests.ReadOrigin(info.handle))
    entries = [("made by", origin.producer)]
    entries += [(f"  {operand.name} from", maker) for operand, maker in origin.operands]
    entries += [("used by", user) for user in origin.consumers]
    cursor = snapshot.state.origin.fitted(len(entries), snapshot.height - 1)
    lines = [Text.assemble((info.name, "bold"), "  ", (origin.producer.source, DIM))]
    for row in cursor.visible:
        verb, link = entries[row]
        line = flow([Text(verb, DIM), *reports.link_items(link)], 1000, "  ")[0]
        lines.append(cursor.marked(row, line, snapshot.focused))
    return lines, replace(snapshot.state, origin=cursor, origin_calls=tuple(link.call for _, link in entries))
