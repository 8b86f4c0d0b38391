"""The Textual application: the widget tree, and the way in for events."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.filter import LineFilter
from textual.screen import Screen
from textual.widgets import Input

from tdebug.client.debuggee import Debuggee
from tdebug.render.text import TerminalStyle
from tdebug.ui import jobcontrol
from tdebug.ui.controller import MainController
from tdebug.ui.follower import ExitReason
from tdebug.ui.global_actions import GlobalActions, theme_of
from tdebug.ui.keyboard import Keyboard
from tdebug.ui.palette import palette_entries
from tdebug.ui.widgets import AsciiOnly

TICK_SECONDS = 0.25


class DebuggerApp(App[ExitReason]):
    CSS_PATH = "screen.tcss"
    AUTO_FOCUS = None

    def __init__(self, debuggee: Debuggee, terminal: TerminalStyle, commands: list[str], can_relaunch: bool) -> None:
        super().__init__(ansi_color=True)
        self.theme = theme_of(terminal)
        self.animation_level = "none"
        self._ascii_filters = [AsciiOnly()] if terminal.ascii else []
        self._first_commands = commands
        self.controller = MainController(self, debuggee, terminal, self._run_on_loop, can_relaunch)
        self.global_actions = GlobalActions(self, debuggee, self.controller)
        self.keyboard = Keyboard(self, self.controller, self.global_actions)

    @property
    def settled(self) -> bool:
        """Whether every key so far has had its whole effect."""
        return self.keyboard.idle and self.controller.settled

    def compose(self) -> ComposeResult:
        yield from self.controller.layout.widgets()

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii_filters]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        return palette_entries(self.controller, self.keyboard)

    def on_mount(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        if not self.is_headless:
            jobcontrol.install(self)
        self.controller.start(self._first_commands)
        self.set_interval(TICK_SECONDS, self.controller.tick)

    def on_unmount(self) -> None:
        self.controller.close()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Paste) and len(self.screen_stack) == 1 and not self.controller.console.is_open:
            self.controller.paste(event.text)
        elif not (isinstance(event, events.Key) and not event.is_forwarded and self.keyboard.take(event)):
            await super().on_event(event)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.controller.console.mode == "filter" and self.controller.console.is_open:
            self.controller.set_filter(event.value)

    async def action_quit(self) -> None:
        """Textual's own Ctrl-Q, which works in a prompt or the palette."""
        self.controller.quit()

    def _run_on_loop(self, work: Callable[[], object]) -> None:
        """Any thread may call this."""

        def run() -> None:
            work()
            self.keyboard.catch_up()

        with suppress(RuntimeError):  # The loop has closed.
            self._event_loop.call_soon_threadsafe(self.call_next, run)
