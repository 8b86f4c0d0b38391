"""The dialogs that are answered with single keys: help, and the questions before work is lost."""

from collections.abc import Callable, Mapping

from rich.text import Text
from textual.app import ComposeResult
from textual.screen import ModalScreen
from textual.widgets import Static

from tdebug.render.text import definition
from tdebug.ui import actions
from tdebug.ui.widgets import Content, Panel

MEANING_COLUMN, TASK_COLUMN = 19, 21


class KeyDialog(ModalScreen[None]):
    def press(self, key: str) -> None:
        raise NotImplementedError


class HelpDialog(KeyDialog):
    def __init__(self, command_lines: Callable[[int], list[Text]]) -> None:
        super().__init__()
        self._command_lines, self._top = command_lines, 0
        self._panel = Panel("help", boxed=True)
        self._panel.active = True
        self._panel.on_resized = lambda: self._scroll(0)
        self._panel.on_scrolled = self._scroll

    def compose(self) -> ComposeResult:
        yield self._panel

    def press(self, key: str) -> None:
        page = self._panel.room[1] - 1
        steps = {"up": -1, "down": 1, "pageup": -page, "pagedown": page, "space": page}
        if step := steps.get(actions.ALIASES.get(key, key)):
            self._scroll(step)
        else:
            self.dismiss()

    def _scroll(self, step: int) -> None:
        (width, height), lines = self._panel.room, [Text("What to press", "bold underline")]
        for task, steps in actions.TASKS.items():
            lines += definition(Text.assemble(("  " + task, "bold")), steps, TASK_COLUMN, width)
        for group in actions.ACTIONS:
            lines.append(Text(group, "bold underline"))
            for keys, meaning in actions.help_rows(group):
                lines += definition(Text.assemble(("  " + " ".join(keys), "bold")), meaning, MEANING_COLUMN, width)
        lines += [Text(), Text("Commands", "bold underline"), *self._command_lines(width - 1)]
        self._top = max(0, min(self._top + step, len(lines) - height))
        hints = [("↑↓", "scroll"), ("space", "page"), ("esc", "close")]
        self._panel.show(Content(lines[self._top :], Text("Help", "bold"), hints=hints))


class ChoiceDialog(KeyDialog):
    """Each choice is a key, with what it means and what it does. Escape does nothing but close the dialog."""

    def __init__(self, question: str, choices: Mapping[str, tuple[str, Callable[[], object]]]) -> None:
        super().__init__()
        self._question, self._choices = question, choices

    def compose(self) -> ComposeResult:
        meanings = {key: meaning for key, (meaning, _) in self._choices.items()} | {"esc": "stay"}
        lines = [Text.assemble((f"{key:>5}", "bold"), f"  {meaning}") for key, meaning in meanings.items()]
        yield Static(Text("\n").join([Text(self._question), Text(), *lines]), classes="dialog")

    def press(self, key: str) -> None:
        if key in self._choices:
            self.dismiss()
            self._choices[key][1]()
        elif key in ("escape", "n"):
            self.dismiss()
