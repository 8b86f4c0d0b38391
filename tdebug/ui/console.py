"""The console's transcript and input line."""

import os
from collections.abc import Callable

from rich.text import Text
from textual.containers import Horizontal

from tdebug.render.text import ACCENT, DIM, flow
from tdebug.ui.history import History
from tdebug.ui.widgets import Content, Panel, Prompt

TRANSCRIPT_LIMIT = 20_000
COMPLETIONS_SHOWN = 40


class ConsoleBox:
    """The prompt is ":" for commands, "/" for the filter, or ">" for the program's own input."""

    def __init__(self, entered: Callable[[str, str], None], complete: Callable[[str], None]) -> None:
        self._entered, self._complete = entered, complete
        self.log, self.sign = Panel("log", boxed=False), Panel("sign", boxed=False)
        self.prompt = Prompt(self._special)
        self.line = Horizontal(self.sign, self.prompt, id="line")
        self.log.resized = self.paint
        self.log.scrolled = self._scroll
        self.sign.resized = self.paint
        self.mode = ":"
        self.fresh = 0  # How many of the last lines the user has yet to move on from.
        self._lines: list[Text] = []
        self._history = History()
        self._back = 0

    def say(self, lines: list[Text]) -> None:
        self._lines += lines
        del self._lines[:-TRANSCRIPT_LIMIT]
        self.fresh, self._back = self.fresh + len(lines), 0

    def paint(self) -> None:
        end = len(self._lines) - self._back
        self.sign.show(Content([Text(f" {self.mode}", f"bold {ACCENT}")]))
        self.log.show(Content([Text.assemble(" ", line) for line in self._lines[max(0, end - self.log.room[1]) : end]]))

    def _scroll(self, step: int) -> None:
        self._back = max(0, min(self._back - step, len(self._lines) - self.log.room[1]))
        self.paint()

    def _special(self, key: str) -> None:
        text = self.prompt.value
        if key == "enter":
            self.prompt.put("")
            if self.mode == ":" and (text := text.strip().removeprefix(":").strip()):
                self._history.add(text)
            self._entered(self.mode, text)
        elif key == "escape":
            self.prompt.put("")
        elif key in ("pageup", "pagedown"):
            self._scroll((self.log.room[1] - 1 or 1) * (1 if key == "pagedown" else -1))
        elif self.mode == ":":
            self._complete(text) if key == "tab" else self.prompt.put(self._history.recall(1 if key == "down" else -1))

    def offer(self, typed: str, choices: list[str]) -> None:
        if choices and self.prompt.value == typed:
            common = os.path.commonprefix(choices)
            self.prompt.put(common if len(common) > len(typed) else typed)
            if len(choices) > 1:
                words = [Text(choice[typed.rfind(" ") + 1 :], DIM) for choice in choices[:COMPLETIONS_SHOWN]]
                self.say(flow([*words, "…" * (len(choices) > COMPLETIONS_SHOWN)], self.log.room[0] - 1))
