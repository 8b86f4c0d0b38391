"""The one widget that every pane is drawn with, and the console's input line."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.color import Color
from textual.filter import LineFilter
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input

from tdebug.render.text import ACCENT, DIM, safe, to_ascii
from tdebug.ui.actions import Hint


@dataclass
class Content:
    lines: list[Text] = field(default_factory=list)
    title: Text = field(default_factory=Text)
    right: str = ""  # At the other end of the title.
    hints: list[Hint] = field(default_factory=list)  # In the bottom border.


class Panel(Widget):
    """Repaints only the cells that changed, since Textual sends a dirty region whole."""

    ALLOW_SELECT = False

    def __init__(self, id: str, boxed: bool) -> None:
        super().__init__(id=id)
        self.boxed, self.active = boxed, False
        self.content = Content()
        self.on_clicked: Callable[[int, int], None] = lambda x, y: None
        self.on_scrolled: Callable[[int], None] = lambda lines: None
        self.on_resized: Callable[[], None] = lambda: None
        self._texts: list[Text] = []
        self._strips: list[Strip] = []

    @property
    def room(self) -> tuple[int, int]:
        margin = 2 if self._framed else 0
        return max(1, self.size.width - margin), max(1, self.size.height - margin)

    @property
    def _framed(self) -> bool:
        return self.boxed and self.size.height > 2

    def show(self, content: Content | None = None) -> None:
        self.content = content or self.content
        texts, width = self._boxed_lines(), self.size.width
        strips = []
        for y, text in enumerate(texts):
            known = y < len(self._texts) and self._strips[y].cell_length == width
            if known and self._texts[y] == text and self._texts[y].style == text.style:
                strips.append(self._strips[y])
                continue
            segments = (Segment(part.text, part.style or Style()) for part in safe(text).render(self.app.console))
            strips.append(Strip(segments).apply_style(self.app.console.get_style(text.style or "none")))
            strips[-1] = strips[-1].adjust_cell_length(width, Style()).simplify()
            self.refresh(_changed_region(self._strips[y] if known else None, strips[-1], y))
        self._texts, self._strips = texts, strips

    def _boxed_lines(self) -> list[Text]:
        (width, height), content = self.room, self.content
        lines = []
        for line in [*content.lines[:height], *[Text()] * (height - len(content.lines))]:
            lines.append(Text.assemble(safe(line)))
            lines[-1].truncate(width, overflow="ellipsis", pad=True)
        if not self._framed:
            return lines
        style = ACCENT if self.active else DIM
        hint = hint_line(content.hints, width - 4)
        top = _edge("╭", content.title, content.right, "╮", width, style)
        return [
            top,
            *(Text.assemble(("│", style), line, ("│", style)) for line in lines),
            _edge("╰", hint, "", "╯", width, style),
        ]

    def render_line(self, y: int) -> Strip:
        return self._strips[y] if y < len(self._strips) else Strip.blank(self.size.width, Style())

    def on_resize(self) -> None:
        self.show()
        self.on_resized()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self.on_clicked(event.x - self._framed, event.y - self._framed)

    def on_mouse_scroll_down(self) -> None:
        self.on_scrolled(3)

    def on_mouse_scroll_up(self) -> None:
        self.on_scrolled(-3)


def hint_line(hints: list[Hint], width: int) -> Text:
    """As many of the hints as fit."""
    line = Text()
    for key, label in hints:
        longer = Text.assemble(line, (f"  {key}" if line else key, "bold"), (f" {label}", DIM))
        if longer.cell_len > width:
            break
        line = longer
    return line


def _edge(first: str, title: Text, right: str, last: str, width: int, style: str) -> Text:
    label = Text.assemble(" ", safe(title), " ") if title else Text()
    label.truncate(max(0, width - 1), overflow="ellipsis")
    right = right if label.cell_len + len(right) + 1 <= width else ""
    return Text.assemble(
        (first + "─", style),
        label,
        ("─" * (width - 1 - label.cell_len - len(right)), style),
        (right, DIM),
        (last, style),
    )


def _changed_region(old: Strip | None, new: Strip, y: int) -> Region:
    """The span between the segments that the two lines share at either end."""
    start, end = 0, new.cell_length
    if old is not None:
        for before, after in zip(old, new):
            if before != after:
                break
            start += after.cell_length
        for before, after in zip(reversed(old), reversed(new)):
            if before != after:
                break
            end -= after.cell_length
    return Region(min(start, end), y, max(1, abs(end - start)), 1)


class AsciiOnly(LineFilter):
    """Catches what Textual itself draws, too."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            part if part.text.isascii() else Segment(to_ascii(part.text), part.style, part.control) for part in segments
        ]


class Prompt(Input):
    """Passes on the special keys, in order with the keys that edit the line."""

    def __init__(
        self, special_keys: Collection[str], on_special: Callable[[str], None], on_paste: Callable[[str], None]
    ) -> None:
        super().__init__(id="prompt", compact=True, select_on_focus=False)
        self.cursor_blink = False
        self._special_keys, self._on_special, self._on_pasted = special_keys, on_special, on_paste

    def _on_paste(self, event: events.Paste) -> None:
        """Textual's own keeps only the first line."""
        event.stop()
        event.prevent_default()
        self._on_pasted(event.text)

    def on_key(self, event: events.Key) -> None:
        if event.key in self._special_keys:
            self._on_special(event.key)
        elif event.key == "backspace":  # Its binding would act after the letters that were typed next.
            self.action_delete_left()
        else:
            return
        event.stop()
        event.prevent_default()

    def put(self, text: str) -> None:
        self.value = text
        self.cursor_position = len(text)
