"""The screen's state: how it is laid out, the commands that it runs, and what it does at a stop."""

import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from rich.text import Text
from textual.app import App
from textual.containers import Vertical

from tdebug.client.console import Console, Result
from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests, wire
from tdebug.protocol.options import LoadOptions, Refusal, command_line
from tdebug.protocol.views import Status, Stop
from tdebug.render import reports
from tdebug.render.text import ACCENT, DIM, FAULT, SUSPECT, TerminalStyle, wrap
from tdebug.ui.console import ConsoleBox
from tdebug.ui.header import header
from tdebug.ui.page import Context
from tdebug.ui.panes import Panes
from tdebug.ui.widgets import Content, Panel, hint_line
from tdebug.ui.worker import Worker

PATIENCE = 0.6  # Seconds after which something counts as slow, and says so.
RUN_SECONDS = 3  # After this long a move is a run, and later keys no longer queue up behind it.
_HINTS = "? help  q quit  space layer  s step  n next  c continue  B backward  b break  : console  tab pane  z zoom"
_TYPING_HINTS = {
    ":": "enter run  tab complete  ↑↓ history  pageup scroll  esc leave",
    "/": "enter keep  esc clear",
    ">": "enter send to the program  esc leave",
}


class Desk:
    def __init__(self, app: App[str], debuggee: Debuggee, terminal: TerminalStyle, post: Callable[..., None]) -> None:
        self.app, self.debuggee, self._post = app, debuggee, post
        self.context = Context(debuggee, terminal)
        self.context.later = lambda work: self.drawer.put(partial(self._attempt, work))
        self.context.jump = self.jump
        self.panes = Panes(self.context, post)
        self.box = ConsoleBox(self._entered, self._complete)
        self.console = Console(debuggee, terminal, 80, 20)
        self.header, self.footer = Panel("header", boxed=False), Panel("footer", boxed=False)
        self.left = Vertical(self.panes.calls_box, self.panes.source_box)
        self.drawer: Worker = Worker(self._crashed, lambda: self.panes.draw(lambda: self.drawer.behind))
        self.runner = Worker(self._crashed)
        self.zoomed = self.typing = self.can_relaunch = self._opened = False
        self._stop_seen: object = None
        self._moves = 0  # Commands given by key that have yet to finish.
        self._notes_seen: set[str] = set()
        self._running_since: float | None = None
        self._terminal_size: wire.Resize | None = None

    def start(self, commands: list[str]) -> None:
        for box in (self.panes.calls_box, self.panes.source_box, self.panes.detail_box, self.footer):
            box.resized = self.refresh
        self.debuggee.on_change, self.debuggee.on_output = partial(self._post, self.status_changed), self._printed
        self.debuggee.open()
        self.runner.put(self.debuggee.wait_until_loaded)  # Keys pressed meanwhile take effect then.
        for line in commands:
            self.runner.put(self.debuggee.wait)
            self.command(line, echo=True, patience=None)
        self.arrange()

    @property
    def cursor_is_placed(self) -> bool:
        if self.debuggee.status.state != "paused":
            return not self._moves
        return not self._moves and self._followed and self.panes.calls.up_to_date

    @property
    def _followed(self) -> bool:
        return self._stop_seen == (id(self.debuggee.current), self.debuggee.status.serial)

    def refresh(self) -> None:
        self.arrange()
        self.drawer.put()

    def say(self, text: str, style: str) -> None:
        self.box.say(wrap(text, self.console.width, style))
        self.arrange()

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Refusal as refusal:
            self._post(self.say, str(refusal), FAULT)

    def _crashed(self, error: Exception) -> None:
        self._post(self.say, f"internal error in tdebug: {error!r}", FAULT)

    def _printed(self, output: wire.Output) -> None:
        self.panes.output.transcript.feed(output.data)
        self.panes.unread = True

    def tick(self) -> None:
        panes, since = self.panes, self._running_since
        if self.debuggee.status.kind == "run" and since is not None and time.monotonic() - since > PATIENCE:
            panes.training = True
            self.refresh()
        elif panes.unread and (panes.page is panes.output or "*" not in panes.detail_box.content.title.plain):
            self.drawer.put()
        self._paint_header()

    def _paint_header(self) -> None:
        paused = self.debuggee.status.state == "paused" and self._opened
        seconds = max(self.drawer.busy_seconds, self.runner.busy_seconds) if paused else 0
        busy = f"working… {seconds:.0f} s" if seconds > PATIENCE else ""
        self.header.show(Content([header(self.debuggee, self.app.size.width, busy)]))

    def arrange(self) -> None:
        (width, height), panes, box = self.app.size, self.panes, self.box
        self.left.display = not (self.zoomed and panes.in_detail)
        panes.detail_box.display = panes.in_detail or not self.zoomed
        self.left.styles.width = width if self.zoomed else max(24, min(72, width * 9 // 20))
        panes.source_box.styles.height = 1 if height < 30 else max(7, height // 4 - 1)
        least = (1 if height < 30 else 2) + 2 * (self.typing and box.mode == ":")
        box.log.styles.height = max(least, min(box.fresh, height // (2 if self.typing else 4)))
        box.line.display = self.typing
        self.console.width, self.console.height = max(40, width - 2), max(6, height // 2 - 3)
        hint = _TYPING_HINTS[box.mode] if self.typing else "ctrl+c pause  D detach  " * panes.training + _HINTS
        self.footer.show(Content([hint_line(hint, width)]))
        box.paint()
        self._paint_header()
        size = wire.Resize(max(40, panes.detail_box.room[0]), height)
        if size != self._terminal_size and self.debuggee.current.tell_supervisor(size):
            self._terminal_size = size

    def status_changed(self) -> None:
        debuggee, status = self.debuggee, self.debuggee.status
        self._running_since = (self._running_since or time.monotonic()) if status.state == "running" else None
        for note in status.notes:
            if note not in self._notes_seen:
                self._notes_seen.add(note)
                self.say(note, SUSPECT)
        if not self._followed and status.state not in ("loading", "running"):
            self._stop_seen = id(debuggee.current), status.serial
            self.panes.training = False
            if status.state == "refused":
                self._refused(status)
            elif debuggee.current.dismissed:
                self.app.exit("detach")
            elif status.stop:
                self._stopped(status, status.stop)
        self.refresh()

    def _stopped(self, status: Status, stop: Stop) -> None:
        panes, context = self.panes, self.context
        if status.kind == "diff" and not self._opened:
            panes.chosen, panes.in_detail, self.zoomed = panes.named("diff"), True, True
        self._opened = True
        if stop.reason == "exit":
            self.say(reports.position(stop), FAULT if stop.status else DIM)
            if status.kind == "run" and (stop.status or 0) >= 0:
                panes.chosen = panes.output
            return
        context.pinned, context.at, context.ahead = None, stop.call, ""
        panes.calls.sought = stop.finding.call if stop.finding and stop.finding.call is not None else stop.call
        if stop.finding and status.kind != "diff":
            panes.chosen = panes.named("findings")
            panes.chosen.key("home")
        self.box.say(reports.stop_news(replace(stop, finding=None), self.console.width))

    def _refused(self, status: Status) -> None:
        from tdebug.ui.dialogs import Asking

        def answered(options: LoadOptions | None) -> None:
            if options is None:
                self.app.exit("refused")
            else:
                self.say(f"Next time: {command_line(options)}", DIM)
                self.runner.put(partial(self._attempt, partial(self.debuggee.resume, requests.Restart(options), None)))

        if status.question and status.options:
            self.app.push_screen(Asking(status.question, status.options), answered)
        elif not self._opened:
            self.app.exit("refused")

    def command(self, line: str, echo: bool = False, patience: float | None = RUN_SECONDS) -> None:
        def run() -> None:
            # Right after a move the cursor has yet to follow, and then the stop is what the user means.
            self.console.at, self.console.move_timeout = self.context.at if self._followed else None, patience
            self._post(self._finished, self.console.run(line), not echo)

        if line == "restart" and self.can_relaunch and self.debuggee.status.state == "exited":
            self.app.exit("again")
            return
        if echo:
            self.box.say([Text.assemble((": ", ACCENT), (line, "bold"))])
            self.arrange()
        self._moves += not echo
        self.runner.put(run)

    def _finished(self, result: Result, by_key: bool) -> None:
        panes = self.panes
        self._moves -= by_key
        if result.leave:
            self.app.exit("detach") if result.leave == "detach" else self.quit()
            return
        if result.pane:
            panes.chosen, self.context.pinned = panes.named(result.pane), result.tensor
        if result.call is not None:
            self.jump(result.call)
        if not (result.moved or (result.pane and len(result.lines) > 4)):
            self.box.say(result.lines)
        if not result.moved:
            panes.calls.forget()
            self.refresh()

    def quit(self) -> None:
        from tdebug.ui.dialogs import Leaving

        def chosen(choice: str | None) -> None:
            if choice:
                self.app.exit("quit" if choice == "end" else "leave")

        status = self.debuggee.status
        if status.kind == "run" and status.state != "exited":
            self.app.push_screen(Leaving(), chosen)
        else:
            self.app.exit("quit")

    def jump(self, call: int) -> None:
        self.panes.calls.sought, self.context.at, self.context.pinned = call, call, None
        self.drawer.put()

    def open_prompt(self, mode: str, text: str = "") -> None:
        self.box.mode, self.typing = mode, True
        if text:
            self.box.prompt.put(text)
        self.arrange()
        self.app.screen_stack[0].set_focus(self.box.prompt)

    def close_prompt(self) -> None:
        self.typing = False
        self.app.screen_stack[0].set_focus(None)
        self.arrange()

    def _entered(self, mode: str, text: str) -> None:
        if mode == ">":
            self.debuggee.current.tell_supervisor(wire.Input(text.encode(errors="replace") + b"\n"))
        elif mode == "/":
            self.filter(text)
        elif text:
            self.box.fresh = 0
            self.command(text, echo=True)
        else:
            self.close_prompt()

    def _complete(self, typed: str) -> None:
        def ask() -> None:
            self._post(self.box.offer, typed, self.console.complete(typed))
            self._post(self.arrange)

        self.runner.put(ask)

    def filter(self, text: str) -> None:
        def apply() -> None:
            calls.filter, calls.sought = text, None if text else self.context.at
            if text:
                calls.restart()

        calls = self.panes.calls
        self.context.later(apply)
