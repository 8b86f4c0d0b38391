"""Takes each key and click to the action that it stands for."""

from collections import deque
from functools import partial
from typing import Any

from textual import events
from textual.app import App

from tdebug.ui import actions
from tdebug.ui.controller import MainController
from tdebug.ui.dialogs import KeyDialog
from tdebug.ui.global_actions import GlobalActions
from tdebug.ui.panes.base import Pane

_MOVING_KEYS = actions.keys_of("Moving")


class Keyboard:
    """Textual's bindings are not used: with them, a key can arrive before the dialog that the last key opened."""

    def __init__(self, app: App[Any], controller: MainController, global_actions: GlobalActions) -> None:
        self._app, self._controller, self._global_actions = app, controller, global_actions
        self._waiting: deque[str] = deque()
        workspace = self._workspace = controller.workspace
        workspace.calls_box.on_clicked, workspace.detail_box.on_clicked = self._click_calls, self._click_detail
        workspace.calls_box.on_scrolled = partial(self._wheel, workspace.calls)
        workspace.source_box.on_clicked = self._click_source
        workspace.source_box.on_scrolled = partial(self._wheel, workspace.source)
        workspace.detail_box.on_scrolled = lambda lines: self._wheel(workspace.detail, lines)
        controller.console.log.on_clicked = lambda x, y: controller.open_prompt("console")

    @property
    def idle(self) -> bool:
        return not self._waiting

    def take(self, event: events.Key) -> bool:
        """False if the key is for one of Textual's widgets: the input line, a form or the palette."""
        screen, action = self._app.screen, actions.find(event.key, *actions.GLOBAL)
        if action and action.name == "suspend":
            self.press(event.key)
        elif isinstance(screen, KeyDialog):
            screen.press(event.key)
        elif screen is not self._app.screen_stack[0]:
            return False
        elif self._controller.console.is_open:
            return self._take_in_prompt(event)
        else:
            key = event.character if event.is_printable and event.character and event.key != "space" else event.key
            self._press_in_turn(actions.ALIASES.get(key, key))
        return True

    def _take_in_prompt(self, event: events.Key) -> bool:
        controller, console = self._controller, self._controller.console
        if event.key.startswith("alt+") and event.character:  # The terminal joined Escape and the key after it.
            self._take_in_prompt(events.Key("escape", None))
            return self.take(event)
        if self._timing(event.key) == "in_prompt":
            self.press(event.key)
        elif event.key == "escape" or (event.key == "enter" and console.mode == "filter"):
            console.prompt.post_message(event)  # It may still have earlier keys to handle, but later ones are ours.
            controller.close_prompt()
            if event.key == "escape" and console.mode == "filter":
                controller.set_filter("")
        else:
            return False
        return True

    def _timing(self, key: str) -> actions.Timing:
        if key in _MOVING_KEYS:
            return "at_cursor"
        action = actions.find(key, *actions.GLOBAL, self._workspace.detail.name)
        return action.timing if action else "now"

    def _press_in_turn(self, key: str) -> None:
        if self._timing(key) in ("in_order", "at_cursor", "when_drawn"):
            self._waiting.append(key)
            self.catch_up()
        else:
            self.press(key)

    def catch_up(self) -> None:
        """Keys typed ahead wait for the cursor to follow the moves before them."""
        while self._waiting and self._is_ready(self._timing(self._waiting[0])):
            self.press(self._waiting.popleft())

    def _is_ready(self, timing: actions.Timing) -> bool:
        if timing == "when_drawn" and not self._workspace.worker.idle:
            return False
        return timing in ("now", "in_order") or self._controller.cursor_is_placed

    def press(self, key: str) -> None:
        """Arrow keys go to the pane with the focus, and letters to the pane that is showing, if it wants them."""
        pane = self._workspace.focused if key in _MOVING_KEYS else self._workspace.detail
        if action := actions.find(key, pane.name, "Moving", mode=pane.mode):
            action.perform(pane, key)
        elif action := actions.find(key, *actions.GLOBAL):
            action.perform(self._global_actions, key)
        if action and action.name != "command":  # A command's result brings its own refresh.
            self._repaint()

    def _repaint(self) -> None:
        self._workspace.paint_calls()
        self._controller.refresh()

    def _click_calls(self, x: int, y: int) -> None:
        calls, cursor = self._workspace.calls, self._workspace.calls.state.cursor
        self._workspace.detail_focused = self._workspace.source_is_large = False
        self._controller.close_prompt()
        if 0 <= y < cursor.height:
            calls.move_to(cursor.top + y)
            if x == 0:  # The column of breakpoints.
                self._global_actions.action_toggle_breakpoint()
            elif cursor.top + y == cursor.row:
                calls.action_open()
        self._repaint()

    def _click_source(self, x: int, y: int) -> None:
        self._workspace.detail_focused, self._workspace.source_is_large = False, True
        self._controller.close_prompt()
        self._workspace.source.click(x, y)
        if x == 0 and y >= 0:
            self._global_actions.action_toggle_breakpoint()
        self._repaint()

    def _click_detail(self, x: int, y: int) -> None:
        self._controller.close_prompt()
        if y < 0 and (tab := self._workspace.tab_at(x)):
            self._global_actions.show(tab)
        else:
            self._workspace.detail_focused = True
            self._workspace.detail.click(x, y)
        self._repaint()

    def _wheel(self, pane: Pane[Any], lines: int) -> None:
        pane.action_move_row(lines)
        self._repaint()
