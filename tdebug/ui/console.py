"""The console's log and input line."""

import os
import textwrap
from collections.abc import Callable
from typing import Literal

from rich.text import Text
from textual.containers import Horizontal

from tdebug.client.blocks import Block
from tdebug.render.text import ACCENT, DIM, flow
from tdebug.ui import actions
from tdebug.ui.history import History
from tdebug.ui.widgets import Content, Panel, Prompt

LOG_LIMIT = 20_000
COMPLETIONS_SHOWN = 40
PromptMode = Literal["console", "filter", "input"]  # For a command, the filter on calls, or the program's stdin.
_SIGNS = {"console": ":", "filter": "/", "input": ">"}


def echoed(lines: list[str]) -> list[Text]:
    return [Text.assemble(("… " if n else ": ", ACCENT), (line.expandtabs(4), "bold")) for n, line in enumerate(lines)]


class ConsoleBox:
    def __init__(
        self,
        on_submit: Callable[[PromptMode, str], None],
        on_complete: Callable[[str], None],
        on_grown: Callable[[], None],
    ) -> None:
        self._on_submit, self._on_complete, self._on_grown = on_submit, on_complete, on_grown
        self._block = Block()
        self._pasted: list[str] = []  # Lines before the one in the prompt. They wait for Enter with it.
        self._draft: list[Text] = []  # Those and the block's, at the end of the log.
        self.log, self._sign = Panel("log", boxed=False), Panel("sign", boxed=False)
        self.prompt = Prompt(actions.keys_of("Console"), self._press, self.paste)
        self.line = Horizontal(self._sign, self.prompt, id="line")
        self.log.on_resized = self._sign.on_resized = self.paint
        self.log.on_scrolled = self._scroll
        self.mode: PromptMode = "console"
        self.is_open = False
        self.new_lines = 0  # The log grows to show these last lines. When the user moves on, they are dimmed.
        self._lines: list[Text] = []
        self._history = History()
        self._lines_back = 0

    def say(self, lines: list[Text]) -> None:
        self._lines += lines
        del self._lines[:-LOG_LIMIT]
        self.new_lines, self._lines_back = self.new_lines + len(lines), 0

    def take_back(self, lines: list[Text]) -> None:
        self.new_lines -= sum(any(line is each for each in lines) for line in self._lines[::-1][: self.new_lines])
        self._lines = [line for line in self._lines if not any(line is each for each in lines)]

    def paint(self) -> None:
        end = len(self._lines) - self._lines_back
        self._sign.show(Content([Text(f" {'…' if self._draft else _SIGNS[self.mode]}", f"bold {ACCENT}")]))
        first_new = 0 if self.is_open or self._lines_back else len(self._lines) - self.new_lines
        shown = range(max(0, end - self.log.room[1]), end)
        lines = [Text(self._lines[n].plain, DIM) if n < first_new else self._lines[n] for n in shown]
        self.log.show(Content([Text.assemble(" ", line) for line in lines]))

    def offer(self, typed: str, choices: list[str]) -> None:
        """Complete the line as far as the choices agree, and list them."""
        if not choices or self.prompt.value != typed:
            return
        common = os.path.commonprefix(choices)
        self.prompt.put(common if len(common) > len(typed) else typed)
        if len(choices) > 1:
            words = [Text(choice[typed.rfind(" ") + 1 :], DIM) for choice in choices[:COMPLETIONS_SHOWN]]
            self.say(flow([*words, "…" if len(choices) > COMPLETIONS_SHOWN else ""], self.log.room[0] - 1))

    def _press(self, key: str) -> None:
        if action := actions.find(key, "Console", mode=self.mode):
            action.perform(self, key)

    def _scroll(self, lines: int) -> None:
        self._lines_back = max(0, min(self._lines_back - lines, len(self._lines) - self.log.room[1]))
        self.paint()

    def _show_draft(self) -> None:
        self.take_back(self._draft)
        self._draft = echoed([*self._block.lines, *self._pasted])
        self.say(self._draft)
        self._on_grown()

    def paste(self, text: str) -> None:
        *whole, last = textwrap.dedent("\n".join(text.splitlines())).rstrip().split("\n")
        for line in whole:
            self.prompt.insert_text_at_cursor(line if self.mode == "console" else line + " ")
            if self.mode == "console":
                self._pasted.append(self.prompt.value)
                self.prompt.put("")
        self.prompt.insert_text_at_cursor(last)
        self._show_draft()

    def action_submit(self) -> None:
        text, pasted, was_open, self._pasted = self.prompt.value, self._pasted, bool(self._block.lines), []
        self.prompt.put("")
        if self.mode != "console" or not (text.strip() or pasted or was_open):
            return self._on_submit(self.mode, text if self.mode != "console" else "")
        entries = [entry for line in [*pasted, text] for entry in self._block.feed(line, typed=not pasted)]
        entries += self._block.flush() if pasted else []
        for line in filter(str.strip, [*pasted, text]):
            self._history.add(line)
        self.take_back(self._draft)
        self.new_lines = 0
        for entry in entries:
            self._on_submit("console", entry)
        self._show_draft()

    def action_cancel(self) -> None:
        self.prompt.put("")
        self._block, self._pasted = Block(), []
        self._show_draft()

    def action_complete(self) -> None:
        if self._block.lines and not self.prompt.value.strip():
            self.prompt.put(self.prompt.value + "    ")
        else:
            self._on_complete(self.prompt.value)

    def action_recall(self, step: int) -> None:
        self.prompt.put(self._history.recall(step))

    def action_scroll(self, step: int) -> None:
        self._scroll(step * max(1, self.log.room[1] - 1))
