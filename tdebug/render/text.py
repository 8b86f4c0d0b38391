"""What the terminal can show, how numbers are written, and the one boundary that all text passes through."""

import locale
import math
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from tdebug.protocol.tensors import Layout

# Text is in the terminal's own colours, and these are of middle lightness, so light and dark themes both work.
FAULT, SUSPECT, GOOD, ACCENT, DIM = "bold color(196)", "color(172)", "color(35)", "color(32)", "dim"
GRADIENT, QUIET = "color(134)", "color(37)"
SEVERITY = {"error": ("✗", FAULT), "warning": ("▲", SUSPECT), "note": ("·", DIM)}

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_ASCII = re.compile("[^\x00-\x7f]")
_GLYPHS_BY_ASCII = {
    "-": "─━",
    "|": "│┃▏▕",
    "+": "±╭╮╰╯┌┐└┘├┤┬┴┼",
    "*": "●•◆",
    "o": "○",
    ">": "▶▸→›",
    "<": "←‹◀",
    "v": "▾↓",
    "^": "↑",
    "x": "×",
    "~": "…≈",
    ".": "·",
    "X": "✗",
    "!": "▲",
    "=": "✓",
    "e": "✎",
    "#": "█▇▆▅▀≠▉▊▋▌",
    ":": "▍▎",
    "$": "↵",
    "_": "▄▃▂▁␣",
    "0": "∅",
    " ": "\xa0",
}
_ASCII = {glyph: plain for plain, glyphs in _GLYPHS_BY_ASCII.items() for glyph in glyphs}
_DTYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


@dataclass(frozen=True)
class TerminalStyle:
    colors: int = 0  # 0, 16, 256 or 2**24.
    ascii: bool = False
    dark: bool = True

    @classmethod
    def of_terminal(cls, is_terminal: bool, ascii: bool, theme: str | None = None) -> "TerminalStyle":
        term, environment = os.environ.get("TERM", ""), os.environ
        if not is_terminal or environment.get("NO_COLOR") or term == "dumb":
            colors = 0
        elif environment.get("COLORTERM", "").lower() in ("truecolor", "24bit") or term.endswith("direct"):
            colors = 1 << 24
        else:
            colors = 256 if "256" in term or "kitty" in term or "ghostty" in term or "alacritty" in term else 16
        light = environment.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
        return cls(colors, ascii or not _is_utf8(), theme == "dark" if theme else not light)

    @property
    def pixels(self) -> bool:
        """Whether pictures are drawn in colour, two pixels to a cell, or else as a ramp of glyphs."""
        return self.colors >= 256 and not self.ascii


def _is_utf8() -> bool:
    # Python turns the C locale into UTF-8 by itself, and leaves LC_CTYPE=C.UTF-8 behind, so ask LANG first.
    environment = os.environ
    coerced = environment.get("LC_CTYPE") == "C.UTF-8"
    name = environment.get("LC_ALL") or ("" if coerced else environment.get("LC_CTYPE")) or environment.get("LANG")
    return "utf" in (name or locale.getpreferredencoding()).lower()


def to_ascii(text: str) -> str:
    """Keeps the width of every character."""
    return _NOT_ASCII.sub(lambda found: _ASCII.get(found[0]) or "?" * cell_len(found[0]), text)


def printable(text: str) -> str:
    """One visible cell for each control character. Call it before measuring, since those measure as no cells."""
    return _CONTROL.sub(lambda found: " " if found[0] in "\t\n" else "\ufffd", text)


def safe(line: Text) -> Text:
    """The same line with no control character, so that no name or repr can command the terminal."""
    if _CONTROL.search(line.plain):
        line = line.copy()
        line.plain = printable(line.plain)
    return line


def figure(number: float | None, digits: int = 3) -> str:
    """At most nine characters with three digits."""
    if number is None:
        return "-"
    if isinstance(number, int) and abs(number) < 10**8:
        return str(number)
    if math.isnan(number):
        return "NaN"
    if 10**digits - 0.5 <= abs(number) < 1e6:
        return f"{number:.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{number + 0.0:.{digits}g}")


def size_in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if count >= 10 or unit == "B" else f"{count:.1f} {unit}"


def rounded(count: float) -> str:
    """Such as 124M or 8.18G."""
    for unit in ("", "K", "M", "G", "T", "P"):
        if count < 999.5 or unit == "P":
            break
        count /= 1000
    return f"{count:.3g}{unit}"


def dimensions(shape: Sequence[int] | None) -> str:
    return "" if shape is None else "×".join(map(str, shape)) or "scalar"


def signature(layout: Layout) -> str:
    dtype = re.sub(r"^[a-z]+(?=\d)", lambda found: _DTYPES.get(found[0], found[0]), layout.dtype)
    return f"{dtype}[{','.join(map(str, layout.shape))}]"


def location(file: str | None, line: int | None) -> str:
    if not file:
        return ""
    inside = file.startswith(os.getcwd() + os.sep) and "-packages" not in file
    return printable(f"{os.path.relpath(file) if inside else os.path.basename(file)}:{line}")


def fit(text: str, width: int, tail: bool = False) -> str:
    """Exactly `width` cells: padded, or cut with an ellipsis. With `tail` the end is the part kept."""
    text = printable(text)
    if cell_len(text) > width:
        text = text[-width:] if tail else text[:width]
        while text and cell_len(text) >= width:
            text = text[1:] if tail else text[:-1]
        text = ("…" + text if tail else text + "…") if width > 0 else ""
    return text + " " * (width - cell_len(text))


def wrap(text: str, width: int, style: str = "", indent: str = "") -> list[Text]:
    parts = [
        part
        for line in text.expandtabs(4).split("\n")
        for part in textwrap.wrap(printable(line), max(8, width - len(indent)), break_on_hyphens=False) or [""]
    ]
    return [Text(indent + part, style) for part in parts]


def flow(items: Sequence[Text | str], width: int, indent: str = "") -> list[Text]:
    """Items side by side, on as many lines as keep each one whole."""
    lines: list[Text] = []
    for item in items:
        original = Text(item) if isinstance(item, str) else item
        if not (part := safe(original)):
            continue
        if lines and lines[-1].cell_len + 2 + part.cell_len <= width:
            lines[-1].append("  ").append_text(part)
        elif len(indent) + part.cell_len <= width:
            lines.append(Text(indent).append_text(part))
        else:
            lines += wrap(original.plain, width, str(part.style), indent)
    return lines


def definition(term: Text, meaning: str, column: int, width: int) -> list[Text]:
    """A term, and its meaning from `column` on: beside the term if there is room, or else under it."""
    first, *rest = wrap(meaning, width, indent=" " * column)
    if term.cell_len >= column:
        return [term, first, *rest]
    return [Text.assemble(term, first[term.cell_len :]), *rest]


def plain_label(label: str) -> str:
    """A token or class, where there is no room for quotes."""
    return printable(label.replace("\n", "↵").strip()) or "␣"


def shown_label(label: str) -> str:
    """In quotes if spaces at its ends, or control characters, would go unseen."""
    return label if label and label == label.strip() and label.isprintable() else repr(label)


def bar(share: float, width: int) -> str:
    eighths = round(max(0.0, min(share, 1.0)) * max(0, width) * 8)
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()


def labelled(label: str, value: object, style: str = "") -> Text:
    return Text.assemble((label + " ", DIM), (str(value), style))
