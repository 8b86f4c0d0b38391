"""The Textual application: the widget tree, and the way in for events."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.containers import Horizontal
from textual.filter import LineFilter
from textual.screen import Screen
from textual.widgets import Input

from tdebug.client.console import COMMANDS
from tdebug.client.debuggee import Debuggee
from tdebug.render.text import TerminalStyle
from tdebug.ui.desk import Desk
from tdebug.ui.keyboard import Keyboard
from tdebug.ui.widgets import AsciiOnly, KeyDialog


class Debugger(App[str]):
    """Its result is "quit", "detach", "leave" (running), "again" or "refused"."""

    CSS_PATH = "screen.tcss"
    AUTO_FOCUS = None

    def __init__(self, debuggee: Debuggee, terminal: TerminalStyle, commands: list[str]) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark" if terminal.dark else "ansi-light"
        self.animation_level = "none"
        self._ascii = [AsciiOnly()] if terminal.ascii else []
        self._first_commands = commands
        self.desk = Desk(self, debuggee, terminal, self.post)
        self.keyboard = Keyboard(self.desk)

    def compose(self) -> ComposeResult:
        desk = self.desk
        yield desk.header
        yield Horizontal(desk.left, desk.panes.detail_box, id="body")
        yield from (desk.box.log, desk.box.line, desk.footer)

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii]

    def on_mount(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self.desk.start(self._first_commands)
        self.set_interval(0.25, self.desk.tick)

    def post(self, work: Callable[..., object], *args: Any) -> None:
        """From any thread: run this on the event loop."""

        def run() -> None:
            work(*args)
            self.keyboard.catch_up()

        with suppress(RuntimeError):  # The loop has closed.
            self._event_loop.call_soon_threadsafe(self.call_next, run)

    async def on_event(self, event: events.Event) -> None:
        """Keys are taken here, not by bindings, so that each reaches what the one before it opened or uncovered."""
        if isinstance(event, events.Key) and not event.is_forwarded:
            if isinstance(self.screen, KeyDialog):
                self.screen.press(event.key)
                return
            if len(self.screen_stack) == 1 and self.keyboard.take(event):
                return
        await super().on_event(event)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.desk.box.mode == "/" and self.desk.typing:
            self.desk.filter(event.value)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        desk = self.desk
        for command in dict.fromkeys(COMMANDS.values()):
            name = command.names[0]
            run = partial(desk.open_prompt, ":", f"{name} ") if command.usage else partial(desk.command, name, True)
            yield SystemCommand(name, command.summary, run)
        for number, page in enumerate(desk.panes.pages, 1):
            yield SystemCommand(f"show {page.name}", "", partial(self.keyboard.press, str(number)))
