"""The Map pane."""

from dataclasses import dataclass, replace

from msgspec import structs
from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Axes, Picture, TensorInfo, tile_footprint
from tdebug.render import pictures
from tdebug.render.text import DIM, SUSPECT, figure, shown_label, wrap
from tdebug.ui.panes.base import Drawing, Snapshot
from tdebug.ui.panes.slicing import SlicePane, SliceState, choose_tensor, cycled_axes


@dataclass(frozen=True)
class MapState(SliceState):
    axes: Axes | None = None  # None leaves the choice to the program.
    page: int = 0
    tile: int = 0  # The cursor among the tiles of the page.
    channel: int | None = None  # The channel that it is zoomed to.
    pixel: tuple[int, int] = (0, 0)  # The cursor's row and column in a lone tile.
    by_energy: bool = False
    with_gradient: bool = False
    shared: bool = False  # Whether the tiles share one scale, and show extremes.
    picture: Picture | None = None  # As last drawn.
    first_line: int = 1  # The line of the box on which the picture starts.


class MapPane(SlicePane[MapState]):
    name = "Map"

    @property
    def mode(self) -> str:
        return "map" if self.state.channel is None else "zoomed"

    @staticmethod
    def draw(snapshot: Snapshot[MapState]) -> Drawing[MapState]:
        choice, state = choose_tensor(snapshot), snapshot.state
        info = choice.shown
        if info.missing:
            return Drawing(wrap(f"{info.name}: {info.missing}", snapshot.width, DIM), state, choice.selection)
        if len(info.layout.shape) != len(state.position.shape):
            state = replace(state, axes=None, channel=None, page=0)
        state = replace(state, position=state.position.fitted(info.layout.shape))
        try:
            lines, state = _pictures(replace(snapshot, state=state), info)
        except Refusal as refusal:  # Not raised, as the keys still need the list of tensors to get past this one.
            lines = wrap(str(refusal), snapshot.width, DIM)
        return Drawing(lines, state, choice.selection)

    def action_open(self) -> None:
        state = self.state
        if state.picture is not None:
            under_cursor = state.picture.order[min(state.tile, len(state.picture.order) - 1)]
            self.state = replace(state, channel=under_cursor if state.channel is None else None)

    def action_move_page(self, step: int) -> None:
        state, picture = self.state, self.state.picture
        if picture is None:
            return
        if state.channel is None:
            self.state = replace(state, page=(state.page + step) % picture.pages)
        elif picture.axes.tile is not None:
            self.state = replace(state, channel=(state.channel + step) % picture.shape[picture.axes.tile])

    def action_toggle_energy(self) -> None:
        self.state = replace(self.state, by_energy=not self.state.by_energy, page=0)

    def action_toggle_scale(self) -> None:
        self.state = replace(self.state, shared=not self.state.shared, page=0)

    def action_toggle_gradient(self) -> None:
        self.state = replace(self.state, with_gradient=not self.state.with_gradient)

    def action_cycle_axis(self, role: int) -> None:
        state = self.state
        if state.picture is not None:
            axes = structs.astuple(state.axes or state.picture.axes)
            is_columns = role == len(axes) - 1
            self.state = replace(state, axes=Axes(*cycled_axes(axes, role, len(state.position.shape), not is_columns)))

    def action_move_row(self, step: int) -> None:
        self._move(step, 0)

    def action_move_column(self, step: int) -> None:
        self._move(0, step)

    def _move(self, down: int, right: int) -> None:
        state, picture = self.state, self.state.picture
        if picture is None:
            return
        if len(picture.tiles) == 1:
            self.state = replace(state, pixel=(state.pixel[0] + down, state.pixel[1] + right))
        else:
            self.state = replace(state, tile=(state.tile + down * picture.across + right) % len(picture.tiles))

    def click(self, x: int, y: int) -> None:
        picture, y = self.state.picture, y - self.state.first_line
        if picture is None or picture.style == "rgb" or y < 0:
            return
        width, height = picture.size
        if len(picture.tiles) == 1:
            rows = picture.tiles[0].rows
            self.state = replace(
                self.state, pixel=(2 * y * len(rows) // height, (x - picture.margin[0]) * len(rows[0]) // width)
            )
            return
        cells_across, cells_down = tile_footprint(picture.size, picture.own_scales)
        tile = y // cells_down * picture.across + min(x // cells_across, picture.across - 1)
        if tile == self.state.tile:
            self.action_open()
        self.state = replace(self.state, tile=min(tile, len(picture.tiles) - 1))


def _pictures(snapshot: Snapshot[MapState], info: TensorInfo) -> tuple[list[Text], MapState]:
    """The tensor's picture, and its gradient's beside it if that was asked for."""
    state = snapshot.state
    gradient = info.gradient if state.with_gradient else None
    width = snapshot.width if gradient is None else (snapshot.width - 2) // 2
    request = requests.ReadPicture(
        info.handle,
        width,
        snapshot.height
        - len(_footnote(state, info))
        - (3 if width >= 60 else 5),  # The heading and the legend wrap in a narrow column.
        axes=state.axes,
        index=list(state.position.index),
        page=state.page,
        by_energy=state.by_energy,
        channel=state.channel,
        rgb=gradient is None,
        half_blocks=snapshot.terminal.pixels,
        shared=state.shared,
        ticks=True,
    )
    picture = snapshot.ask(request)
    named = [(info.name, picture)]
    if gradient is not None:
        matching = structs.replace(request, handle=gradient, axes=picture.axes, only=picture.order)
        named.append(("grad", snapshot.ask(matching)))
    pixels = picture.tiles[0].rows
    state = replace(
        state,
        picture=picture,
        page=picture.page,
        tile=min(state.tile, len(picture.tiles) - 1),
        pixel=(max(0, min(state.pixel[0], len(pixels) - 1)), max(0, min(state.pixel[1], len(pixels[0]) - 1))),
        position=state.position.with_drawn_axes(structs.astuple(picture.axes)),
    )
    headings = [pictures.heading(name, each, width, state.position.stepped_axis) for name, each in named]
    top = max(map(len, headings))
    columns = [
        [*heading, *[Text()] * (top - len(heading)), *_body(replace(snapshot, state=state, width=width), info, each)]
        for heading, (_, each) in zip(headings, named)
    ]
    return pictures.side_by_side(columns, width) + _footnote(state, info), replace(state, first_line=top)


def _body(snapshot: Snapshot[MapState], info: TensorInfo, picture: Picture) -> list[Text]:
    state, terminal = snapshot.state, snapshot.terminal
    has_cursor = picture.tiles[0].sources and (snapshot.focused or state.channel is not None)
    lines = pictures.draw(
        picture, terminal, state.tile if snapshot.focused else None, state.pixel if has_cursor else None
    )
    if has_cursor:
        lines.append(_readout(snapshot, info, picture))
    return lines + pictures.legend(picture, terminal, snapshot.width)


def _readout(snapshot: Snapshot[MapState], info: TensorInfo, picture: Picture) -> Text:
    """The index, the value and the names of the element that the cursor's pixel shows."""
    tile, index, (row, column) = picture.tiles[0], list(picture.index), snapshot.state.pixel
    along = picture.order[0], *divmod(tile.sources[row][column], picture.shape[picture.axes.column or 0])
    for axis, at in zip(structs.astuple(picture.axes), along):
        if axis is not None:
            index[axis] = at
    cell = snapshot.ask(requests.ReadWindow(info.handle, index, picture.axes.row, picture.axes.column, 1, 1))
    names = " → ".join(map(shown_label, cell.row_labels + cell.column_labels))
    value = "masked" if (row, column) in tile.hidden else figure(tile.rows[row][column], 6)
    return Text.assemble(f"{index} = ", (value, "bold"), f"  {names}".rstrip())


def _footnote(state: MapState, info: TensorInfo) -> list[Text]:
    if state.with_gradient and info.gradient is None:
        return [Text("It has no gradient yet.", SUSPECT)]
    notes = [info.stats.note if info.stats else "", *(info.notes[:1] if info.role == "expr" else ())]
    return [Text(f"({note})", DIM) for note in notes if note]
