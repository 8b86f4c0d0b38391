"""The loader's questions: which model to open, and with what arguments."""

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from tdebug.protocol.options import LoadOptions, Question, command_line
from tdebug.render.text import DIM, SUSPECT, safe

_LISTS = {"-a": "arguments", "-i": "inputs", "--define": "defines"}


def _plain(text: str, style: str = "") -> Text:
    return Text("\n").join(safe(Text(line, style)) for line in text.split("\n"))


class QuestionDialog(ModalScreen[LoadOptions | None]):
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
