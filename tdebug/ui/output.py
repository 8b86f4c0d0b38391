"""The program's own output, under the training curves."""

import codecs
import re
import threading

from rich.text import Text

from tdebug.render import rows
from tdebug.render.text import DIM
from tdebug.ui.page import MOVES, Context, Page

LINE_LIMIT = 200_000
WIDTH_LIMIT = 10_000
_PIECES = re.compile(r"(\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]|[\r\n\b])")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,32})?\Z")


class Transcript:
    """Output as plain lines. It obeys what progress bars need, and drops every other escape sequence."""

    def __init__(self) -> None:
        self.lines = [""]
        self._row = self._column = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.lock = threading.Lock()

    def feed(self, data: bytes) -> None:
        with self.lock:
            text = self._held + self._decoder.decode(data)
            unfinished = _UNFINISHED.search(text[-40:])
            self._held = unfinished[0] if unfinished else ""
            for piece in filter(None, _PIECES.split(text.removesuffix(self._held))):
                self._take(piece)
            if len(self.lines) > LINE_LIMIT * 1.1:
                cut = len(self.lines) - LINE_LIMIT
                self.lines[: cut + 1] = ["(earlier lines were dropped)"]
                self._row = max(0, self._row - cut)

    def _take(self, piece: str) -> None:
        line = self.lines[self._row]
        if piece == "\n":
            self._row, self._column = self._row + 1, 0
            self.lines += [""] * (self._row + 1 - len(self.lines))
        elif piece in ("\r", "\b"):
            self._column = 0 if piece == "\r" else max(0, self._column - 1)
        elif up := re.fullmatch(r"\x1b\[(\d{0,4})A", piece):
            self._row = max(0, self._row - int(up[1] or 1))
        elif piece in ("\x1b[K", "\x1b[0K", "\x1b[2K"):
            self.lines[self._row] = "" if piece == "\x1b[2K" else line[: self._column]
        elif piece[0] != "\x1b" and self._column < WIDTH_LIMIT:
            piece = piece[:WIDTH_LIMIT].expandtabs()
            self.lines[self._row] = line[: self._column].ljust(self._column) + piece + line[self._column + len(piece) :]
            self._column += len(piece)

    def tail(self, width: int, height: int, back: int) -> list[str]:
        with self.lock:
            lines = self.lines[-(height + back + 1) :]
        lines = lines[:-1] if not lines[-1] else lines
        lines = lines[: max(min(height, len(lines)), len(lines) - back)]
        return [line[at : at + width] for line in map(str.rstrip, lines) for at in range(0, len(line) or 1, width)][
            -height:
        ]


class OutputPage(Page):
    name = "Output"
    hint = "↑↓ scroll  > type to the program"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.transcript = Transcript()
        self._back = 0
        self._height = 1

    def draw(self, width: int, height: int, focused: bool) -> list[Text]:
        status, lines = self.context.debuggee.status, []
        if status.kind == "run" and status.losses and not self._back:
            room = max(8, height * 2 // 3)
            lines = [
                *rows.curves(status.losses, status.gradient_norms, width, room, self.context.terminal),
                Text("─" * width, DIM),
            ]
        self._height = max(1, height - len(lines))
        printed = self.transcript.tail(width, self._height, self._back)
        return lines + ([*map(Text, printed)] or [Text("The program has printed nothing.", DIM)])

    def key(self, key: str) -> bool:
        total = len(self.transcript.lines)
        step = MOVES.get(key) or {"pageup": -self._height, "pagedown": self._height, "home": -total, "end": total}.get(
            key
        )
        if step is not None:
            self._back = max(0, min(self._back - step, total - self._height))
        return step is not None
