"""The entries of the command palette: the commands, the panes, and the actions that apply now."""

from collections.abc import Iterator
from functools import partial

from textual.app import SystemCommand

from tdebug.client.commands.table import ALL_COMMANDS, COMMANDS
from tdebug.ui import actions
from tdebug.ui.controller import MainController
from tdebug.ui.keyboard import Keyboard


def palette_entries(controller: MainController, keyboard: Keyboard) -> Iterator[SystemCommand]:
    general = list(actions.in_groups(*actions.GLOBAL))
    # An action that is named for a command takes its place, so that the palette asks first wherever the key does.
    key_of = {action.name: action.keys for action in general if action.name in COMMANDS}
    for command in ALL_COMMANDS:
        if command.syntax.usage:
            run = partial(controller.open_prompt, "console", f"{command.name} ")
        elif command.name in key_of:
            run = partial(keyboard.press, key_of[command.name])
        else:
            run = partial(controller.run_command, command.name)
        yield SystemCommand(command.name, command.summary, run)
    for number, pane in enumerate(controller.workspace.tabs, 1):
        yield SystemCommand(f"show {pane.name}", f"Key: {number}", partial(keyboard.press, str(number)))
    pane = controller.workspace.detail
    for action in [*actions.in_groups(pane.name), *general]:
        listed = action.name in ("command", "palette", *key_of)
        one_plain_key = len(action.keys.split()) == 1 and action.keys not in actions.keys_of("Moving")
        if one_plain_key and not listed and action.only_in in ("", pane.mode):
            yield SystemCommand(action.help, f"Key: {action.keys}", partial(keyboard.press, action.keys))
