"""The Calls pane. It moves and repaints from the rows that it has, so it answers while the program is busy."""

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.views import CallRow
from tdebug.render import rows
from tdebug.render.text import DIM, SUSPECT
from tdebug.ui.page import Context, Scroller
from tdebug.ui.widgets import Content


class Calls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.scroller = Scroller()
        self.filter = ""
        self.sought: int | None = None  # A call to put the cursor on.
        self._rows: dict[int, CallRow] = {}
        self._version: object = None
        self._dropped = 0
        self._moved = False

    @property
    def row(self) -> CallRow | None:
        return self._rows.get(self.scroller.cursor)

    @property
    def up_to_date(self) -> bool:
        return self.sought is None and not self._moved

    def forget(self) -> None:
        self._version = None

    def restart(self) -> None:
        """Go to the first of a new set of rows."""
        self._rows, self._version, self._moved = {}, None, True
        self.scroller.move_to(0)

    def fetch(self, height: int) -> None:
        context, scroller, sought = self._context, self.scroller, self.sought
        version = id(context.debuggee.current), context.debuggee.status.revision, self.filter
        in_view = scroller.fit(scroller.total, height)
        if version != self._version or sought is not None or not all(row in self._rows for row in in_view):
            listed = context.ask(
                requests.ListCalls(max(0, scroller.top - height // 2), 2 * height + 1, sought, self.filter)
            )
            kept = self._rows if version == self._version else {}
            self._rows, self._version = kept | dict(enumerate(listed.rows, listed.start)), version
            self._dropped = listed.dropped
            scroller.fit(listed.total, height)
            if sought is not None and self.sought == sought:
                self.sought, self._moved = None, False
                context.at, context.ahead = sought, ""
                scroller.move_to(scroller.cursor if listed.found is None else listed.found)
        self._point()
        self._moved &= scroller.total > 0

    def _point(self) -> None:
        if self._moved and (row := self.row):
            context = self._context
            context.at, context.ahead, context.pinned = row.call, row.pattern if row.call is None else "", None
            self._moved = False

    def move(self, to: int) -> None:
        self.scroller.move_to(to)
        self.sought, self._moved = None, True
        self._point()

    def key(self, key: str) -> bool:
        row = self.row
        if self.scroller.key(key):
            self.move(self.scroller.cursor)
        elif key not in ("left", "right", "enter") or row is None or row.call is None:
            return False
        elif key == "left" and row.fold != "open":
            above = range(self.scroller.cursor - 1, -1, -1)
            self.move(next((n for n in above if n not in self._rows or self._rows[n].depth < row.depth), 0))
        else:
            request = requests.Fold(row.call, key == "right" or (key == "enter" and row.fold != "open"))
            self._context.later(lambda: self._fold(request))
        return True

    def _fold(self, request: requests.Fold) -> None:
        self._context.ask(request)
        self.forget()

    def content(self, width: int, height: int, focused: bool) -> Content:
        scroller, known, stop = self.scroller, self._rows, self._context.debuggee.status.stop
        columns = rows.call_columns(width, known.values())
        lines = []
        for number in scroller.fit(scroller.total, height):
            row = known.get(number)
            current = bool(row and stop and row.call is not None and row.call == stop.call)
            line = rows.call_row(row, width, columns, current) if row else Text("  …", DIM)
            lines.append(scroller.marked(number, line, focused))
        title = Text.assemble(("Calls", "bold"), (f" /{self.filter}" if self.filter else "", SUSPECT))
        if self._dropped:
            title.append(f" ({self._dropped} dropped)", SUSPECT)
        right = "".join(f" {name}".rjust(rows.NUMBER, "─") for name in columns)
        return Content(
            lines or [Text("  no match" * bool(self.filter), DIM)], title, right, "→ ops  ← fold  u run to  / filter"
        )
