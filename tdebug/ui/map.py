"""The Map pane."""

from msgspec.structs import astuple, replace
from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Axes, Picture, TensorInfo
from tdebug.render import pictures
from tdebug.render.text import DIM, SUSPECT, figure
from tdebug.ui.page import MOVES, SIDES, Context, Indexer, Page


class MapPage(Page):
    name = "Map"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._indexer = Indexer()
        self._axes: Axes | None = None
        self._page = self._tile = 0
        self._channel: int | None = None
        self._cursor = [0, 0]
        self._by_energy = self._gradient = False
        self._picture: Picture | None = None
        self._top = 1

    @property
    def hint(self) -> str:  # type: ignore[override]
        zoom = "w zoom  ,. page  e energy" if self._channel is None else "w all  ,. channel"
        return f"[] tensor  {zoom}  g gradient  a axis  +- step  TRC axes"

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        listed, chosen = self.context.tensors()
        info, indexer = listed[chosen], self._indexer
        if info.missing:
            raise Refusal(f"{info.name}: {info.missing}")
        if indexer.fit(info.layout.shape):
            self._axes, self._channel, self._page = None, None, 0
        beside = self._gradient and info.gradient is not None
        each = (width - 2) // 2 if beside else width
        request = requests.ReadPicture(
            info.handle, each, height - (3 if each >= 60 else 5), self._axes, indexer.index, self._page,
            self._by_energy, self._channel, rgb=not beside,
        )  # fmt: skip
        picture = self._picture = self.context.ask(request)
        self._page, self._tile = picture.page, min(self._tile, len(picture.tiles) - 1)
        indexer.drawn(astuple(picture.axes))
        columns = [self._column(info.name, picture, each, focused)]
        if beside and info.gradient is not None:
            gradient = self.context.ask(replace(request, handle=info.gradient, axes=picture.axes, only=picture.order))
            columns.append(self._column("grad", gradient, each, focused))
        self._top = max(len(heading) for heading, _ in columns)
        lines = pictures.side_by_side(
            [[*head, *[Text()] * (self._top - len(head)), *body] for head, body in columns], each
        )
        return lines + self._footnote(info)

    def _footnote(self, info: TensorInfo) -> list[Text]:
        if self._gradient and info.gradient is None:
            return [Text("It has no gradient yet.", SUSPECT)]
        return [Text(f"({info.stats.note})", DIM)] if info.stats and info.stats.note else []

    def _column(self, name: str, picture: Picture, width: int, focused: bool) -> tuple[list[Text], list[Text]]:
        terminal, tile = self.context.terminal, picture.tiles[0]
        cursor, readout = None, []
        if tile.sources and (focused or self._channel is not None):
            row, column = (
                max(0, min(at, size - 1)) for at, size in zip(self._cursor, (len(tile.rows), len(tile.rows[0])))
            )
            self._cursor, cursor, index = [row, column], (row, column), list(picture.index)
            axes = picture.axes
            places = picture.order[0], *divmod(tile.sources[row][column], picture.shape[axes.column or 0])
            for axis, at in zip(astuple(axes), places):
                if axis is not None:
                    index[axis] = at
            readout = [Text.assemble(f"{index} = ", (figure(tile.rows[row][column], 6), "bold"))]
        body = pictures.draw(picture, terminal, self._tile if focused else None, cursor)
        heading = pictures.heading(name, picture, width, self._indexer.stepped)
        return heading, [*body, *readout, *pictures.legend(picture, terminal, width)]

    def key(self, key: str) -> bool:
        picture = self._picture
        if key in ("[", "]"):
            self.context.choose(1 if key == "]" else -1, relative=True)
        elif picture is None:
            return False
        elif key in ("w", "enter") or (key == "escape" and self._channel is not None):
            self._channel = picture.order[min(self._tile, len(picture.order) - 1)] if self._channel is None else None
        elif key in (",", ".", "pageup", "pagedown"):
            step = 1 if key in (".", "pagedown") else -1
            if self._channel is None:
                self._page = (self._page + step) % picture.pages
            elif picture.axes.tile is not None:
                self._channel = (self._channel + step) % picture.shape[picture.axes.tile]
        elif key == "e":
            self._by_energy, self._page = not self._by_energy, 0
        elif key == "g":
            self._gradient = not self._gradient
        elif key in ("T", "R", "C"):
            axes = list(astuple(self._axes or picture.axes))
            self._indexer.cycle(axes, "TRC".index(key), optional=key != "C")
            self._axes = Axes(*axes)
        elif key in MOVES or key in SIDES:
            if len(picture.tiles) == 1:
                self._cursor[key in SIDES] += MOVES.get(key) or SIDES[key]
            else:
                self._tile = (self._tile + (SIDES.get(key) or MOVES[key] * picture.across)) % len(picture.tiles)
        else:
            return self._indexer.key(key)
        return True

    def click(self, x: int, y: int) -> None:
        picture, y = self._picture, y - self._top
        if picture is None or picture.style == "rgb" or y < 0:
            return
        width, height = picture.size
        if len(picture.tiles) == 1:
            rows = picture.tiles[0].rows
            self._cursor = [2 * y * len(rows) // height, x * len(rows[0]) // width]
        else:
            tile = y // ((height + 1) // 2 + 1) * picture.across + min(x // (max(width, 4) + 1), picture.across - 1)
            if tile == self._tile:
                self.key("w")
            self._tile = min(tile, len(picture.tiles) - 1)
