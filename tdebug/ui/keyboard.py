"""What each key and click does."""

import dataclasses
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from textual import events

from tdebug.client.console import Console
from tdebug.render.text import DIM, safe
from tdebug.ui.desk import Desk
from tdebug.ui.keys import COMMAND_KEYS
from tdebug.ui.page import MOVES, SIDES, Page

_NAVIGATION = {*MOVES, *SIDES, "pageup", "pagedown", "home", "end", "enter"}
_AT_CURSOR = {*_NAVIGATION, "b", "u"}


class Keyboard:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._waiting: deque[str] = deque()
        panes = self._panes = desk.panes
        panes.calls_box.clicked, panes.detail_box.clicked = self._click_calls, self._click_detail
        panes.calls_box.scrolled = partial(self._wheel, panes.calls.key)
        panes.detail_box.scrolled = partial(self._wheel, lambda key: panes.page.key(key))
        desk.box.log.clicked = lambda x, y: desk.open_prompt(":")

    def take(self, event: events.Key) -> bool:
        """False if the key is for Textual: the input line's, or the command palette's."""
        desk = self._desk
        if desk.typing and event.key.startswith("alt+") and event.character:  # Escape, and a key hard on its heels.
            self.take(events.Key("escape", None))
        if event.key == "ctrl+c":
            threading.Thread(target=desk.debuggee.interrupt, daemon=True).start()
            if desk.debuggee.status.state == "loading" or (
                desk.debuggee.status.state != "running" and desk.runner.idle
            ):
                desk.say("there is nothing to pause; q quits", DIM)
        elif not desk.typing and event.key != "ctrl+p":
            key = event.character if event.is_printable and event.character else event.key
            if key in _AT_CURSOR or (self._waiting and key in COMMAND_KEYS):
                self._waiting.append(key)
                self.catch_up()
            else:
                self.press(key)
        elif event.key == "escape" or (event.key == "enter" and desk.box.mode == "/"):
            desk.box.prompt.post_message(event)
            desk.close_prompt()
            if event.key == "escape" and desk.box.mode == "/":
                desk.filter("")
        else:
            return False
        return True

    def catch_up(self) -> None:
        """Keys typed ahead wait for the cursor to follow the moves before them."""
        while self._waiting and (self._waiting[0] in COMMAND_KEYS or self._desk.cursor_is_placed):
            self.press(self._waiting.popleft())

    def press(self, key: str) -> None:
        desk, panes = self._desk, self._panes
        if key in COMMAND_KEYS:
            desk.box.fresh = 0
            desk.command(COMMAND_KEYS[key])
            return
        if key in ("b", "u"):
            self._at_cursor(key)
        elif key in (":", "/", ">"):
            desk.open_prompt(key)
        elif key.isdecimal() and 0 < int(key) <= len(panes.pages):
            self._show(panes.pages[int(key) - 1])
        elif key in ("tab", "shift+tab"):
            panes.in_detail = not panes.in_detail
        elif key in _NAVIGATION and not panes.in_detail:
            panes.calls.key(key)
        elif not panes.page.key(key):
            self._screen_key(key)
        panes.paint_calls()
        desk.refresh()

    def _screen_key(self, key: str) -> None:
        desk, panes = self._desk, self._panes
        debuggee, context = desk.debuggee, desk.context
        if key in ("q", "ctrl+q", "ctrl+d"):
            desk.quit()
        elif key == "?":
            from tdebug.ui.dialogs import Help

            desk.app.push_screen(
                Help(Console(debuggee, context.terminal, min(desk.app.size.width, 100) - 3, 0).run("help").lines)
            )
        elif key == "z":
            desk.zoomed = not desk.zoomed
            panes.in_detail |= desk.zoomed and panes.page is not panes.pages[0]
        elif key == "F":
            panes.definition = not panes.definition
        elif key == "t":
            desk.console.terminal = context.terminal = dataclasses.replace(
                context.terminal, dark=not context.terminal.dark
            )
            desk.app.theme = "ansi-dark" if context.terminal.dark else "ansi-light"
        elif key == "y":
            row, lines = panes.calls.row, panes.detail_box.content.lines
            whole = panes.in_detail or row is None
            text = row.pattern if row and not whole else "\n".join(safe(line).plain.rstrip() for line in lines)
            desk.app.copy_to_clipboard(text)
            desk.say(f"copied {'the pane' if whole else text}", DIM)
        elif key == "#":
            debuggee.current = debuggee.ranks[(debuggee.ranks.index(debuggee.current) + 1) % len(debuggee.ranks)]
            desk.status_changed()
        elif key == "escape":
            desk.zoomed, desk.box.fresh, context.pinned = False, 0, None
            if panes.calls.filter:
                desk.filter("")

    def _show(self, page: Page) -> None:
        panes = self._panes
        panes.in_detail |= self._desk.zoomed or page is panes.page
        panes.chosen, panes.training = page, False

    def _at_cursor(self, key: str) -> None:
        desk, row, status = self._desk, self._panes.calls.row, self._desk.debuggee.status
        if row is None or not row.pattern:
            return
        flags = "--backward " * bool(status.stop and status.stop.phase == "backward")
        if key == "u" and row.kind == "module":
            desk.command(f"until {row.pattern}")
        elif key == "u":
            desk.command(f"tbreak {flags}{row.pattern}")
            desk.command("continue")
        elif numbers := [str(point.number) for point in status.breakpoints if point.pattern == row.pattern]:
            desk.command(f"delete {' '.join(numbers)}")
        else:
            desk.command(f"break {flags}{row.pattern}")

    def _click_calls(self, x: int, y: int) -> None:
        calls = self._panes.calls
        self._panes.in_detail = False
        self._desk.close_prompt()
        if 0 <= y < calls.scroller.height:
            again = calls.scroller.top + y == calls.scroller.cursor
            calls.move(calls.scroller.top + y)
            self.press("b" if x == 0 else "enter" if again else "")

    def _click_detail(self, x: int, y: int) -> None:
        self._desk.close_prompt()
        if y < 0 and (page := self._panes.tab_at(x)):
            self._show(page)
        else:
            self._panes.in_detail = True
            self._panes.page.click(x, y)
        self.press("")

    def _wheel(self, press: Callable[[str], bool], lines: int) -> None:
        for _ in range(abs(lines)):
            press("down" if lines > 0 else "up")
        self.press("")
