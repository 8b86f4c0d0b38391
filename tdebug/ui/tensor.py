"""The Tensor pane."""

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import TensorInfo
from tdebug.render import plots, reports, tensors
from tdebug.render.text import DIM, flow, wrap
from tdebug.ui.page import MOVES, SIDES, Context, Indexer, Page, Scroller

_VIEWS = {"v": "values", "L": "layout", "o": "origin"}
_JUMPS = {"m": "min", "M": "max", "N": "nan"}


class TensorPage(Page):
    name = "Tensor"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._view, self._log = "", False
        self._indexer = Indexer()
        self._axes: list[int | None] = [None, None]
        self._corner = [0, 0]
        self._table = Scroller()
        self._table_top = 0
        self._links = Scroller()
        self._targets: list[int | None] = []
        self._page = 1

    @property
    def hint(self) -> str:  # type: ignore[override]
        if self._view == "origin":
            return "tab focus  enter go there  [] tensor  o back"
        if self._view == "values":
            return "v back  R rows  C columns  a axis  +- step  m min  M max  N NaN"
        return "[] tensor  v values  L layout  o origin  l log  m min  M max  N NaN"

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        detail = self.context.detail()
        listed, chosen = self.context.tensors()
        info = listed[chosen]
        lines = [Text.assemble((detail.title, "bold"), "  ", (detail.settings, DIM))]
        if self._view != "values":
            lines += tensors.about(detail, width)[: max(1, height // 8)]
            heading, *rows = tensors.table(listed, width, chosen)
            self._table.cursor, self._table_top = chosen, len(lines) + 1
            shown = self._table.fit(len(rows), max(2, (height - 5) // 3))
            if len(shown) < len(rows):
                heading = Text.assemble((f"  {chosen + 1}/{len(rows)}".ljust(9), DIM), heading[9:])
            lines += [heading, *rows[shown.start : shown.stop], *[Text()] * (height > 20)]
        if self._view == "origin":
            return lines + self._origin(info, width, height - len(lines), focused)
        lines += tensors.facts(info, width)
        if self._view == "layout":
            return [*lines, *[Text()] * (height > 20), *tensors.strides(info, width)]
        if info.missing or not info.layout.numel:
            return lines + wrap("" if info.missing else "It has no elements.", width, DIM)
        if self._view != "values" and height - len(lines) >= 4 and info.layout.numel > 1:
            lines += self._histogram(info, width, min(9, max(4, (height - len(lines)) // 2)))
        return lines + (self._values(info, width, height - len(lines), focused) if height - len(lines) > 1 else [])

    def _histogram(self, info: TensorInfo, width: int, height: int) -> list[Text]:
        try:
            counted = self.context.ask(requests.ReadHistogram(info.handle, max(2, width - plots.MARGIN - 1)))
        except Refusal as refusal:
            return wrap(f"No histogram: {refusal}.", width, DIM)
        return tensors.histogram(counted, width, height, self._log)

    def _fit(self, info: TensorInfo) -> None:
        shape = info.readable_shape
        if self._indexer.fit(shape):
            self._axes, self._corner = [None, None, *range(len(shape))][-2:], [0, 0]

    def _values(self, info: TensorInfo, width: int, height: int, focused: bool) -> list[Text]:
        indexer = self._indexer
        self._fit(info)
        indexer.drawn(tuple(self._axes))
        margin = tensors.index_text(indexer.index, tuple(self._axes)).cell_len
        sizes = max(1, height - 1), max(1, (width - margin) // (18 if "complex" in info.layout.dtype else tensors.CELL))
        self._page, corner = sizes[0], list(indexer.index)
        for side, (axis, size) in enumerate(zip(self._axes, sizes)):
            if axis is not None:  # Scroll just far enough to keep the cursor in view.
                start = min(max(self._corner[side], corner[axis] - size + 1), corner[axis])
                self._corner[side] = corner[axis] = max(0, min(start, indexer.shape[axis] - size))
        window = self.context.ask(requests.ReadWindow(info.handle, corner, self._axes[0], self._axes[1], *sizes))
        return tensors.grid(window, width, indexer.index if focused or self._view else None, indexer.stepped)

    def _origin(self, info: TensorInfo, width: int, height: int, focused: bool) -> list[Text]:
        origin = self.context.ask(requests.ReadOrigin(info.handle))
        entries = [("made by", origin.producer)]
        entries += [(f"  {operand.name} from", maker) for operand, maker in origin.operands]
        entries += [("used by", user) for user in origin.consumers]
        self._targets = [link.call for _, link in entries]
        lines = [Text.assemble((info.name, "bold"), "  ", (origin.producer.source, DIM))]
        for row in self._links.fit(len(entries), height - 1):
            verb, link = entries[row]
            line = flow([Text(verb, DIM), *reports.link_items(link)], 1000, "  ")[0]
            lines.append(self._links.marked(row, line, focused))
        return lines

    def key(self, key: str) -> bool:
        indexer = self._indexer
        if key in ("[", "]"):
            self.context.choose(1 if key == "]" else -1, relative=True)
        elif key in _VIEWS:
            self._view = "" if self._view == _VIEWS[key] else _VIEWS[key]
        elif self._view == "origin":
            if key == "enter" and self._targets and (call := self._targets[self._links.cursor]) is not None:
                self._links.cursor, self.context.chosen = 0, ""
                self.context.jump(call)
            return self._links.key(key) or key == "enter"
        elif key == "l":
            self._log = not self._log
        elif key in _JUMPS:
            self._view = "values"
            self.context.later(lambda: self._locate(_JUMPS[key]))
        elif key in ("R", "C"):
            indexer.cycle(self._axes, key == "C", optional=False)
        elif key in MOVES or key in ("pageup", "pagedown"):
            indexer.move(self._axes[0], MOVES.get(key) or self._page * (1 if key == "pagedown" else -1))
        elif key in SIDES or key in ("home", "end"):
            indexer.move(self._axes[1], SIDES.get(key) or (1 << 62) * (1 if key == "end" else -1))
        else:
            return indexer.key(key)
        return True

    def _locate(self, what: str) -> None:
        listed, chosen = self.context.tensors()  # The key may have come before the pane was drawn.
        index = self.context.ask(requests.Locate(listed[chosen].handle, what))  # type: ignore[arg-type]
        self._fit(listed[chosen])
        self._indexer.index = index

    def click(self, x: int, y: int) -> None:
        if self._view != "values" and 0 <= y - self._table_top < min(self._table.height, self._table.total):
            self.context.choose(self._table.top + y - self._table_top, relative=False)
