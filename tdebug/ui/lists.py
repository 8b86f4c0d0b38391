"""The panes that are lists: Graph, Gradients, Findings and Diff."""

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Comparison, GraphRow
from tdebug.render import pictures, reports, rows, tensors
from tdebug.render.text import DIM, GOOD, fit, flow, wrap
from tdebug.ui.page import Context, Page, Scroller


class ListPage(Page):
    """Enter goes to the call behind the row."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.scroller = Scroller()
        self.calls: dict[int, int | None] = {}
        self.first_line = 0

    def key(self, key: str) -> bool:
        if key == "enter" and (call := self.calls.get(self.scroller.cursor)) is not None:
            self.context.jump(call)
        return self.scroller.key(key) or key == "enter"

    def click(self, x: int, y: int) -> None:
        row = self.scroller.top + y - self.first_line
        if row == self.scroller.cursor:
            self.key("enter")
        elif y >= self.first_line:
            self.scroller.move_to(row)


class GraphPage(ListPage):
    name = "Graph"
    hint = "enter go to call  -+ fold all  ←→ fold one"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._depth: int | None = None
        self._toggled: set[int] = set()
        self._followed: object = None
        self._rows: dict[int, GraphRow] = {}
        self._deepest = 1
        self._sought: int | None = None

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        context, scroller = self.context, self.scroller
        handle = context.pinned.handle if context.pinned else None
        place = context.debuggee.status.serial, context.at, handle, self._depth
        request = requests.ReadGraph(handle, context.at, None, 1, self._depth, sorted(self._toggled))
        if place != self._followed or self._sought is not None:
            request.at = context.at if self._sought is None else self._sought
            first = context.ask(request)
            scroller.fit(first.total, height)
            scroller.move_to(first.total if first.found is None else first.found)
            self._followed, self._sought, request.at = place, None, context.at
        request.start, request.count = scroller.fit(scroller.total, height).start, height
        listed = context.ask(request)
        if not listed.rows:
            raise Refusal("No autograd graph has been built so far.")
        scroller.fit(listed.total, height)
        self._rows, self._deepest = dict(enumerate(listed.rows, listed.start)), listed.deepest
        self.calls = {number: row.call for number, row in self._rows.items()}
        lanes = max(3, *(len(row.lanes) for row in listed.rows))
        return [
            scroller.marked(number, line, True) if focused else line
            for number, row in self._rows.items()
            for line in [rows.graph_row(row, width, lanes)]
        ]

    def key(self, key: str) -> bool:
        row = self._rows.get(self.scroller.cursor)
        if key in ("-", "+", "="):
            depth = (self._deepest + 1 if self._depth is None else self._depth) + (-1 if key == "-" else 1)
            self._depth, self._toggled = None if depth > self._deepest else max(1, depth), set()
        elif key in ("left", "right") and row:
            if (call := row.owner if key == "left" else row.call if row.folded else None) is not None:
                self._toggled ^= {call}
                self._sought = call
        else:
            return super().key(key)
        return True


class GradientsPage(ListPage):
    name = "Gradients"
    hint = "o order  a activations/parameters  enter go to call"
    _ORDERS = ("depth", "norm", "ratio", "name")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._order, self._activations = 0, False

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        sort, scroller = self._ORDERS[self._order], self.scroller
        request = requests.ReadGradients(scroller.top, height, sort, self._activations)  # type: ignore[arg-type]
        flow = self.context.ask(request)
        lines = rows.gradient_plots(flow, width, max(5, min(8, height // 4)), self.context.terminal)
        lines.append(rows.gradient_heading(width, self._activations, sort))
        self.first_line, listed = len(lines), dict(enumerate(flow.rows, flow.start))
        self.calls = {number: row.call for number, row in listed.items()}
        for number in scroller.fit(flow.total, height - len(lines)):
            line = rows.gradient_row(listed[number], width) if number in listed else Text()
            lines.append(scroller.marked(number, line, True) if focused else line)
        return lines

    def key(self, key: str) -> bool:
        if key not in ("o", "a"):
            return super().key(key)
        self._order = (self._order + (key == "o")) % len(self._ORDERS)
        self._activations ^= key == "a"
        self.scroller.move_to(0)
        return True


class FindingsPage(ListPage):
    name = "Findings"
    hint = "enter go to the line  ←→ consequences"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unfolded = False
        self._owners: list[int] = []
        self._skipped = 0

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        found, stop = self.context.ask(requests.ReadFindings()).findings, self.context.debuggee.status.stop
        if not found:
            finished = stop is not None and stop.phase == "done"
            return wrap("✓ Nothing wrong was found" + ("." if finished else " so far. Press c to run on."), width, GOOD)
        self.calls = {number: finding.call for number, finding in enumerate(found)}
        self.scroller.fit(len(found), 1)
        blocks = [[*reports.finding_lines(finding, width, self._unfolded), Text()] for finding in found]
        chosen = self.scroller.cursor
        if focused:
            blocks[chosen][0] = Text(blocks[chosen][0].plain, "reverse")
        lines = [line for block in blocks for line in block]
        start, end = (sum(map(len, blocks[:count])) for count in (chosen, chosen + 1))
        self._skipped = max(0, min(self._skipped, end - start - height))
        top = min(start, max(0, end - height)) + self._skipped
        self._owners = [number for number, block in enumerate(blocks) for _ in block][top:]
        return lines[top : top + height]

    def key(self, key: str) -> bool:
        if key in ("left", "right"):
            self._unfolded = key == "right"
        elif key in ("pageup", "pagedown"):  # Within a finding that is longer than the pane.
            self._skipped += 8 if key == "pagedown" else -8
        else:
            return super().key(key)
        return True

    def click(self, x: int, y: int) -> None:
        if 0 <= y < len(self._owners):
            self.scroller.cursor = self._owners[y]
            self.key("enter")


class DiffPage(ListPage):
    name = "Diff"
    hint = "↑↓ call  ,. channel  d first divergence"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._comparison: Comparison | None = None
        self._channel = 0

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        if self._comparison is None:
            self._comparison = self.context.ask(requests.ReadComparison())
            self.key("d")
        found, scroller = self._comparison, self.scroller
        if width >= 100:
            half = (width - 2) // 2
            plot = rows.error_plot(found, half, 8, self.context.terminal)
            lines = pictures.side_by_side([rows.divergence(found, half)[:8], plot], half)
        else:
            lines = rows.divergence(found, width)[:3] + rows.error_plot(found, width, 4, self.context.terminal)
        lines.append(rows.pair_heading(width))
        self.first_line = len(lines)
        for number in scroller.fit(len(found.calls), max(3, height // 5)):
            lines.append(scroller.marked(number, rows.pair_row(found.calls[number], width), focused))
        return lines + (self._maps(width, height - len(lines)) if found.calls else [])

    def _maps(self, width: int, height: int) -> list[Text]:
        listed, terminal = self.context.ask(requests.ReadPair(self.scroller.cursor)), self.context.terminal
        each, headed, columns = (width - 4) // 3, 1 + (height > 10), []
        for info in listed:
            facts = [Text(fit(info.name, each).rstrip(), "bold"), *tensors.summary(info)]
            try:
                request = requests.ReadPicture(info.handle, each, height - headed - 1, channel=self._channel)
                picture = self.context.ask(request)
                if picture.axes.tile is not None:
                    self._channel = picture.order[0]
                    facts.insert(1, Text(f"channel {self._channel}", DIM))
                body = [*pictures.draw(picture, terminal), *pictures.legend(picture, terminal, each)]
            except Refusal as refusal:
                body = wrap(str(refusal), each, DIM)
            columns.append([*flow(facts, each), Text()][:headed] + body)
        return pictures.side_by_side(columns, each) if columns else []

    def key(self, key: str) -> bool:
        found = self._comparison
        if key == "d" and found:
            first = found.first_divergence
            self.scroller.cursor = next((n for n, pair in enumerate(found.calls) if pair is first or pair == first), 0)
        elif key in (",", "."):
            self._channel = max(0, self._channel + (1 if key == "." else -1))
        else:
            return super().key(key)
        return True
