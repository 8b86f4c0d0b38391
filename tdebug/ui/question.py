"""The loader's questions: which model to open, and with what arguments."""

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalGroup, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from tdebug.protocol.options import FormField, LoadOptions, Question, answered, command_line
from tdebug.render.text import DIM, SUSPECT, printable


def _plain(text: str, style: str = "") -> Text:
    return Text("\n".join(map(printable, text.split("\n"))), style)


class _Form(VerticalGroup):
    """The fields that one target needs."""

    def __init__(self, options: LoadOptions, fields: list[FormField]) -> None:
        super().__init__(classes="form" if fields else "")
        self._options, self._fields = options, fields
        self.inputs: list[Input] = []

    def compose(self) -> ComposeResult:
        labels = [f"{field.flag} {field.name} = " for field in self._fields]
        width = max(map(len, labels), default=0)
        for field, label in zip(self._fields, labels):
            self.inputs.append(Input(field.suggestion, compact=True))
            self.inputs[-1].cursor_blink = False
            yield Horizontal(Static(_plain(label.rjust(width)), classes="name"), self.inputs[-1])
            if field.hint:
                hint = Static(_plain(field.hint, DIM))
                hint.styles.padding = 0, 0, 0, width
                yield hint

    @property
    def answer(self) -> LoadOptions:
        return answered(self._options, self._fields, [each.value for each in self.inputs])


class QuestionDialog(ModalScreen[LoadOptions | None]):
    """A form, or a picker with the form of the highlighted target. The result is the options with the answers added."""

    BINDINGS = [
        Binding("escape,ctrl+c", "dismiss"),
        Binding("down", "app.focus_next"),
        Binding("up", "app.focus_previous"),
        Binding("tab", "app.focus_next", priority=True),  # Or the next key could still go to the last widget.
    ]
    AUTO_FOCUS = "Input, OptionList"

    def __init__(self, question: Question, options: LoadOptions) -> None:
        super().__init__()
        self._question = question
        forms = [_Form(replace(options, target=each), question.fields.get(each, [])) for each in question.targets]
        self._forms = forms or [_Form(options, question.blanks)]
        self._form = self._forms[0]

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog", can_focus=False):
            yield Static(_plain(self._question.prompt, "bold"))
            if self._question.targets:
                yield OptionList(*map(_plain, self._question.targets), compact=True)
            yield from self._forms
            yield Static(id="equivalent")
            yield Static(Text("enter open  tab next  esc quit", DIM))

    def on_mount(self) -> None:
        self._choose(0)

    def _choose(self, number: int) -> None:
        self._form = self._forms[number]
        for form in self._forms:
            form.display = form is self._form
        self._preview()

    def _preview(self) -> None:
        self.query_one("#equivalent", Static).update(_plain(f"\n{command_line(self._form.answer)}\n", SUSPECT))

    def _go_on(self, start: int) -> None:
        """To the next empty field, or else open the model."""
        if empty := [each for each in self._form.inputs[start:] if not each.value.strip()]:
            empty[0].focus()
        else:
            self.dismiss(self._form.answer)

    def on_input_changed(self) -> None:
        self._preview()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._go_on(self._form.inputs.index(event.input) + 1)

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        self._choose(event.option_index)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._choose(event.option_index)
        self._go_on(0)
