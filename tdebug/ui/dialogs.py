"""Help, the loader's questions, and the choice on quitting a training run."""

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from tdebug.protocol.options import LoadOptions, Question, command_line
from tdebug.render.text import DIM, SUSPECT, safe, wrap
from tdebug.ui.keys import KEYS
from tdebug.ui.page import MOVES
from tdebug.ui.widgets import Content, KeyDialog, Panel

_LISTS = {"-a": "arguments", "-i": "inputs", "--define": "defines"}


def _plain(text: str, style: str = "") -> Text:
    return Text("\n").join(safe(Text(line, style)) for line in text.split("\n"))


class Help(KeyDialog):
    def __init__(self, commands: list[Text]) -> None:
        super().__init__()
        self._commands, self._top = commands, 0
        self._panel = Panel("help", boxed=True)
        self._panel.active = True
        self._panel.resized = lambda: self._scroll(0)
        self._panel.scrolled = self._scroll

    def compose(self) -> ComposeResult:
        yield self._panel

    def _scroll(self, step: int) -> None:
        (width, height), lines = self._panel.room, []
        for group, keys in KEYS.items():
            lines.append(Text(group, "bold underline"))
            for key, meaning in keys:
                first, *rest = wrap(meaning, width, indent=" " * 17)
                lines += [Text.assemble((f"  {key:15}", "bold"), first[17:]), *rest]
        lines += [Text(), Text("Commands", "bold underline"), *self._commands]
        self._top = max(0, min(self._top + step, len(lines) - height))
        self._panel.show(Content(lines[self._top :], Text("Help", "bold"), hint="↑↓ scroll  space page  esc close"))

    def press(self, key: str) -> None:
        page = self._panel.room[1] - 1
        if step := MOVES.get(key) or {"pagedown": page, "space": page, "pageup": -page}.get(key):
            self._scroll(step)
        else:
            self.dismiss()


class Leaving(KeyDialog):
    def compose(self) -> ComposeResult:
        choices = [("e", "end it"), ("l", "leave it running, and return later with tdebug attach"), ("esc", "stay")]
        lines = [Text.assemble((f"{key:>5}", "bold"), f"  {meaning}") for key, meaning in choices]
        yield Static(Text("\n").join([Text("The program is still alive.\n"), *lines]), classes="dialog")

    def press(self, key: str) -> None:
        if (choice := {"e": "end", "l": "leave", "escape": ""}.get(key)) is not None:
            self.dismiss(choice)


class Asking(ModalScreen[LoadOptions | None]):
    """A picker or a form. The result is the options with the answers added."""

    BINDINGS = [("escape", "dismiss"), ("ctrl+c", "dismiss"), ("down", "app.focus_next"), ("up", "app.focus_previous")]
    AUTO_FOCUS = "Input, OptionList"

    def __init__(self, question: Question, options: LoadOptions) -> None:
        super().__init__()
        self._question, self._options = question, options

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog", can_focus=False):
            yield Static(_plain(self._question.prompt + "\n", "bold"))
            if self._question.targets:
                yield OptionList(*map(_plain, self._question.targets), compact=True)
            width = max((len(blank.flag + blank.name) for blank in self._question.blanks), default=0) + 1
            for blank in self._question.blanks:
                with Horizontal():
                    yield Static(_plain(f"{blank.flag} {blank.name}".rjust(width) + " = "), classes="name")
                    field = Input(blank.suggestion, compact=True)
                    field.cursor_blink = False
                    yield field
                if blank.hint:
                    yield Static(_plain(" " * (width + 3) + blank.hint, DIM))
            yield Static(id="equivalent")
            yield Static(Text("enter open  tab next  esc quit", DIM))

    def _answered(self) -> LoadOptions:
        options = self._options
        for blank, field in zip(self._question.blanks, self.query(Input)):
            if answer := field.value.strip():
                name = _LISTS[blank.flag]
                given = [item for item in getattr(options, name) if not item.startswith(f"{blank.name}=")]
                options = replace(options, **{name: [*given, f"{blank.name}={answer}"]})
        return options

    def _preview(self, options: LoadOptions) -> None:
        self.query_one("#equivalent", Static).update(_plain(f"\n{command_line(options)}\n", SUSPECT))

    def on_input_changed(self) -> None:
        self._preview(self._answered())

    def on_input_submitted(self, event: Input.Submitted) -> None:
        fields = list(self.query(Input))
        if empty := [field for field in fields[fields.index(event.input) + 1 :] if not field.value.strip()]:
            empty[0].focus()
        else:
            self.dismiss(self._answered())

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        self._preview(replace(self._options, target=self._question.targets[event.option_index]))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(replace(self._options, target=self._question.targets[event.option_index]))
