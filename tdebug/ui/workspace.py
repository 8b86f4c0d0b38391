"""The three boxes: which pane each one shows, and when it is drawn."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rich.text import Text

from tdebug.client.commands.timeline import has_timeline
from tdebug.client.debuggee import Debuggee
from tdebug.render import reports
from tdebug.render.text import ACCENT, DIM, FAULT, SUSPECT, TerminalStyle, wrap
from tdebug.ui import actions
from tdebug.ui.panes.base import Drawing, Pane, Selection, Snapshot
from tdebug.ui.panes.calls import CallsPane, CallsState
from tdebug.ui.panes.diff import DiffPane, DiffState
from tdebug.ui.panes.findings import FindingsPane, FindingsState
from tdebug.ui.panes.gradients import GradientsPane, GradientsState
from tdebug.ui.panes.graph import GraphPane, GraphState
from tdebug.ui.panes.map import MapPane, MapState
from tdebug.ui.panes.output import OutputPane, OutputState
from tdebug.ui.panes.profile import ProfilePane, ProfileState
from tdebug.ui.panes.source import SourcePane, SourceState
from tdebug.ui.panes.tensor import TensorPane, TensorState
from tdebug.ui.panes.training import TrainingPane, TrainingState
from tdebug.ui.widgets import Content, Panel
from tdebug.ui.worker import Post, Worker

Reply = TypeVar("Reply")
REMEMBERED_DRAWINGS = 64
# From the longest: the label of the tab that is showing, that of the others, and the gap between tabs.
_TAB_LABELS = (
    ("{number} {name}", "{number} {name}", "  "),
    ("{number} {short}", "{number} {short}", "  "),
    ("{number}{short}", "{number}{short}", " "),
    ("{number} {name}", "{number}", " "),
    ("{number}", "{number}", " "),
)


class Workspace:
    """It is the panes' host. Call it only on the event loop."""

    def __init__(
        self, debuggee: Debuggee, terminal: TerminalStyle, post: Post, complain: Callable[[str], None]
    ) -> None:
        self._debuggee, self.terminal, self._complain = debuggee, terminal, complain
        self.selection = Selection()
        self.run_command: Callable[[str], None] = lambda line: None  # The controller sets it.
        self.calls_box, self.source_box, self.detail_box = (Panel(name, True) for name in ("calls", "source", "detail"))
        self.calls, self.source = CallsPane(self, CallsState()), SourcePane(self, SourceState())
        self.findings, self.output = FindingsPane(self, FindingsState()), OutputPane(self, OutputState())
        self.diff, self.profile = DiffPane(self, DiffState()), ProfilePane(self, ProfileState())
        self.is_profiled = False
        self.training = TrainingPane(self, TrainingState(transcript=self.output.state.transcript))
        self._common_tabs: list[Pane[Any]] = [
            TensorPane(self, TensorState()),
            MapPane(self, MapState()),
            GraphPane(self, GraphState()),
            GradientsPane(self, GradientsState()),
            self.findings,
            self.output,
        ]
        self.chosen = self._common_tabs[0]
        self.following_run: Pane[Any] | None = None  # While a script runs, this takes the chosen pane's place.
        self.detail_focused = False
        self.source_is_large = False  # It then has the room of the calls, and their arrow keys.
        self.source_grew = False  # By itself, at a line. It then shrinks again at a module.
        self.worker = Worker(post, on_idle=self._draw_next)
        self._stale: list[Panel] = []
        self._unread_is_marked = False
        self._tab_ends: list[tuple[int, Pane[Any]]] = []
        self._remembered: dict[object, list[Text]] = {}  # What there is to show once the program has gone.

    @property
    def tabs(self) -> list[Pane[Any]]:
        status = self._debuggee.status
        own: list[Pane[Any]] = [self.diff] if status.kind == "diff" else [self.training] if has_timeline(status) else []
        return [*self._common_tabs, *own, *[self.profile] * self.is_profiled]

    @property
    def detail(self) -> Pane[Any]:
        return self.following_run or self.chosen

    @property
    def fills_screen(self) -> bool:
        """While a script trains there are no calls to list, so the timeline takes their room too."""
        return self.following_run is self.training

    @property
    def in_past(self) -> bool:
        stop = self._debuggee.status.stop
        return bool(stop and stop.past)

    @property
    def kind_of_stop(self) -> str:
        """Chooses the footer's hints."""
        status = self._debuggee.status
        if (stop := status.stop) is None or status.state == "running":
            return "in_forward"
        if stop.reason == "fault":
            return "failed" if stop.finding and stop.finding.kind == "exception" else "fault"
        return "finished" if stop.phase == "done" else f"in_{stop.phase}"

    @property
    def focused(self) -> Pane[Any]:
        if self.detail_focused or self.fills_screen:
            return self.detail
        return self.source if self.source_is_large else self.calls

    @property
    def cursor_is_placed(self) -> bool:
        """Whether the cursor has followed the selection."""
        if self.focused is not self.source or self.selection.unreached:
            return self.calls.cursor_is_placed
        return self.source.state.drawn_for == SourcePane.subject(self._snapshot(self.source, self.source_box))

    def tab_named(self, name: str) -> Pane[Any]:
        return next(pane for pane in self.tabs if pane.name.lower() == name)

    def tab_at(self, x: int) -> Pane[Any] | None:
        return next((pane for end, pane in self._tab_ends if x - 2 < end), None)

    def go_to_call(self, call: int | None) -> None:
        self.selection = self.selection.of_call(call)
        self.calls.seek(call)

    def reload_calls(self) -> None:
        self.calls.reload()
        if self.calls_box not in self._stale:
            self._stale.insert(0, self.calls_box)

    def query(self, pane: Pane[Any], work: Callable[[Snapshot[Any]], Reply], done: Callable[[Reply], object]) -> None:
        self.worker.submit(partial(self._snapshot, pane, self.detail_box), work, done, self._complain)
        self.refresh()

    def refresh(self) -> None:
        """Draw every box again. The cheap ones go first, so the slow one waits while keys are still arriving."""
        self._stale = [self.calls_box, self.source_box, self.detail_box]
        self._draw_next()

    def notice_output(self) -> None:
        if self.output.unread and (self.detail is self.output or not self._unread_is_marked):
            self.refresh()

    def paint_calls(self) -> None:
        self.calls_box.active, self.source_box.active = self.focused is self.calls, self.focused is self.source
        self.detail_box.active = self.focused is self.detail
        stop = self._debuggee.status.stop
        self.calls_box.show(self.calls.content(*self.calls_box.room, self.calls_box.active, stop))

    def _snapshot(self, pane: Pane[Any], box: Panel) -> Snapshot[Any]:
        connection, (width, height) = self._debuggee.current, box.room
        focused = pane is self.focused
        return Snapshot(
            pane.state, self.selection, connection, connection.status, self.terminal, width, height, focused
        )

    def _draw_next(self) -> None:
        while self._stale and self.worker.idle:
            box = self._stale.pop(0)
            pane = self.calls if box is self.calls_box else self.source if box is self.source_box else self.detail
            if pane is self.source and self.selection.unreached:  # It has no line yet, so the last one stays.
                continue
            self._draw(self._snapshot(pane, box), pane)

    def _draw(self, snapshot: Snapshot[Any], pane: Pane[Any]) -> None:
        training = (snapshot.status.kind, snapshot.status.state) == ("run", "running")
        answers = not (snapshot.connection.lost or snapshot.connection.slow)
        if pane.live or (answers and (snapshot.status.state == "paused" or (training and pane is self.findings))):
            drawn, failed = partial(self._drawn, pane, snapshot), partial(self._failed, pane, snapshot)
            self.worker.submit(lambda: snapshot, pane.draw, drawn, failed)
        else:
            self._show_waiting(pane)

    def _drawn(self, pane: Pane[Any], snapshot: Snapshot[Any], drawing: Drawing[Any]) -> None:
        pane.accept(snapshot, drawing)
        if pane is self.calls:
            self.paint_calls()
        elif pane is self.source:
            hints = actions.hints("source", pane.name) if self.source_is_large else actions.hints(pane.mode)
            self.source_box.show(Content(drawing.lines, drawing.state.title, hints=hints))
        else:
            self._remembered[pane.name, snapshot.selection.call] = drawing.lines
            if len(self._remembered) > REMEMBERED_DRAWINGS:
                del self._remembered[next(iter(self._remembered))]
            self._show_detail(pane, drawing.lines)

    def _failed(self, pane: Pane[Any], snapshot: Snapshot[Any], message: str) -> None:
        now, lines = snapshot.connection.status, wrap(message, snapshot.width, DIM)
        absent = snapshot.connection.lost or snapshot.connection.slow
        if absent or (now.state, now.serial) != (snapshot.status.state, snapshot.status.serial):  # Another will follow.
            self._show_waiting(pane)
        elif pane is self.calls:
            self.calls.seek(None)
            self._complain(message)
        elif pane is self.source:
            blank = SourceState(forward=snapshot.state.forward, drawn_for=SourcePane.subject(snapshot))
            pane.accept(snapshot, Drawing([], blank))
            self.source_box.show(Content(lines, Text(pane.name, "bold")))
        else:
            self._show_detail(pane, lines)

    def _show_waiting(self, pane: Pane[Any]) -> None:
        """For a pane that cannot be drawn, because the program is not paused."""
        if pane is self.calls:
            self.paint_calls()
        elif pane is not self.source:
            self._show_detail(pane, self._waiting_lines(pane))

    def _waiting_lines(self, pane: Pane[Any]) -> list[Text]:
        status, width = self._debuggee.status, self.detail_box.room[0]
        if status.question:
            return []
        if (rank := self._debuggee.current).lost or rank.slow:
            return [Text(), *wrap(rank.trouble, width, SUSPECT, "  ")]
        if status.state == "refused":
            return [*wrap(status.activity, width, FAULT), Text(), Text("Press r to try again.", DIM)]
        if status.state == "exited" and status.stop:
            ending = wrap(reports.position(status.stop), width, FAULT if status.stop.status else DIM)
            missing = wrap("This had not been fetched before it ended.", width, DIM)
            return [*ending, Text(), *self._remembered.get((pane.name, self.selection.call), missing)]
        if status.state == "loading" or not self._remembered:
            return [Text(), *wrap(f"Waiting for the program: {status.activity}…", width, SUSPECT, "  ")]
        return self.detail_box.content.lines

    def _show_detail(self, pane: Pane[Any], lines: list[Text]) -> None:
        self._unread_is_marked = self.output.unread and pane is not self.output
        title = self._tab_bar(pane, self.detail_box.room[0] - 3)
        hints = actions.hints(pane.mode, pane.name, focused=pane is self.focused)
        self.detail_box.show(Content(lines, title, hints=hints))

    def _tab_bar(self, showing: Pane[Any], width: int) -> Text:
        """Names are shortened, and then left out, until the tabs fit."""
        for own, others, gap in _TAB_LABELS:
            title, self._tab_ends = Text(), []
            for number, pane in enumerate(self.tabs, 1):
                label = own if pane is showing else others
                text = label.format(number=number, name=pane.name, short=pane.short_name or pane.name)
                if pane is self.output and self._unread_is_marked:
                    title.append(text + "*", SUSPECT)
                else:
                    title.append(text, f"bold reverse {ACCENT}" if pane is showing else DIM)
                self._tab_ends.append((title.append(gap).cell_len, pane))
            title.rstrip()
            if title.cell_len <= width:
                break
        return title
