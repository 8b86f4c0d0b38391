"""Which page is showing, and the drawing of the three boxes."""

from collections.abc import Callable
from typing import Any

from rich.text import Text

from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render import reports
from tdebug.render.text import ACCENT, DIM, FAULT, SUSPECT, location, wrap
from tdebug.ui.calls import Calls
from tdebug.ui.lists import DiffPage, FindingsPage, GradientsPage, GraphPage
from tdebug.ui.map import MapPage
from tdebug.ui.output import OutputPage
from tdebug.ui.page import Context, Page
from tdebug.ui.tensor import TensorPage
from tdebug.ui.widgets import Content, Panel

REMEMBERED = 64
_SHORT = {"Gradients": "Grad", "Findings": "Find", "Output": "Out"}


class Panes:
    def __init__(self, context: Context, post: Callable[..., None]) -> None:
        self.context, self._post = context, post
        self.calls_box, self.source_box, self.detail_box = (Panel(name, True) for name in ("calls", "source", "detail"))
        self.calls = Calls(context)
        self.output = OutputPage(context)
        kinds = TensorPage, MapPage, GraphPage, GradientsPage, FindingsPage
        self.pages: list[Page] = [*(kind(context) for kind in kinds), self.output]
        self.chosen: Page = self.pages[0]
        self.training = False  # While a script runs, its curves and output take the chosen page's place.
        self.in_detail = False
        self.definition = False
        self.unread = False
        self._diagnosed = -1
        self._tabs: list[tuple[int, Page]] = []
        self._drawn: dict[Any, list[Text]] = {}  # What there is to show once the program has gone.

    @property
    def page(self) -> Page:
        return self.output if self.training else self.chosen

    def named(self, name: str) -> Page:
        if name == "diff" and not isinstance(self.pages[-1], DiffPage):
            self.pages.append(DiffPage(self.context))
        return next(page for page in self.pages if page.name.lower() == name)

    def tab_at(self, x: int) -> Page | None:
        return next((page for end, page in self._tabs if x - 2 < end), None)

    def paint_calls(self) -> None:
        self.calls_box.active, self.detail_box.active = not self.in_detail, self.in_detail
        self.calls_box.show(self.calls.content(*self.calls_box.room, not self.in_detail))

    def draw(self, behind: Callable[[], bool]) -> None:
        """On the drawing thread. The slower boxes wait while keys are still arriving."""
        paused = self.context.debuggee.status.state == "paused"
        try:
            if paused:
                self.calls.fetch(self.calls_box.room[1])
        except Refusal:  # It has been resumed, and there will be another stop.
            self.calls.sought = None
        self._post(self.paint_calls)
        if paused and not behind():
            self._post(self.source_box.show, self._source())
        if not (paused and behind()):
            self._post(self.detail_box.show, self._detail())
            revision = self.context.debuggee.status.revision
            if paused and isinstance(self.page, FindingsPage) and self._diagnosed != revision:  # They mark their rows.
                self._diagnosed = revision
                self.context.later(self.calls.forget)

    def _source(self) -> Content:
        try:
            source = self.context.ask(requests.ReadSource(self.context.at, self.definition))
        except Refusal as refusal:
            return Content(wrap(str(refusal), self.source_box.room[0], DIM), Text("Source", "bold"))
        if self.context.ahead:
            return self.source_box.content
        lines = reports.source_lines(source, self.source_box.room[1])
        hint = "F the call" if self.definition else "F its forward"
        return Content(lines, Text(location(source.file, source.line), "bold"), hint=hint)

    def _detail(self) -> Content:
        page, status = self.page, self.context.debuggee.status
        width, height = self.detail_box.room
        key = page.name, self.context.at
        lines = None
        if status.state == "paused" or page is self.output:
            try:
                lines = self._drawn[key] = page.draw(width, height, self.in_detail)
            except Refusal as refusal:
                still_paused = self.context.debuggee.status.state == "paused"
                lines = wrap(str(refusal), width, DIM) if still_paused else None
            while len(self._drawn) > REMEMBERED:
                del self._drawn[next(iter(self._drawn))]
        if lines is None:
            lines = self._waiting(width, key)
        self.unread &= page is not self.output
        return Content(lines, self._title(width - 3), hint=page.hint)

    def _waiting(self, width: int, key: Any) -> list[Text]:
        status = self.context.debuggee.status
        if status.question:
            return []
        if status.state == "refused":
            return [*wrap(status.activity, width, FAULT), Text(), Text("Press r to try again.", DIM)]
        if status.state == "exited" and status.stop:
            news = wrap(reports.position(status.stop), width, FAULT if status.stop.status else DIM)
            return [
                *news,
                Text(),
                *self._drawn.get(key, wrap("This had not been fetched before it ended.", width, DIM)),
            ]
        if status.state == "loading" or not self._drawn:
            return [Text(), *wrap(f"Waiting for the program: {status.activity}…", width, SUSPECT, "  ")]
        return self.detail_box.content.lines

    def _title(self, width: int) -> Text:
        """Names are shortened, and then left out, until the tabs fit."""
        for label, gap in (("{0} {1}", "  "), ("{0}{2}", " "), ("{0}", " ")):
            title, self._tabs = Text(), []
            for number, page in enumerate(self.pages, 1):
                news = page is self.output and self.unread
                style = f"bold reverse {ACCENT}" if page is self.page else SUSPECT if news else DIM
                title.append(label.format(number, page.name, _SHORT.get(page.name, page.name)) + "*" * news, style)
                self._tabs.append((title.append(gap).cell_len, page))
            title.rstrip()
            if title.cell_len <= width:
                break
        return title
