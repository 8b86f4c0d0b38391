"""The program's own output, as plain lines."""

import codecs
import re
import threading

LINE_LIMIT = 200_000
WIDTH_LIMIT = 10_000
_PIECES = re.compile(r"(\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]|[\r\n\b])")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,32})?\Z")


class Transcript:
    """It obeys what progress bars need, and drops every other escape sequence. Any thread may call it."""

    def __init__(self) -> None:
        self._lines = [""]
        self._row = self._column = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._lock = threading.Lock()
        self.byte_count = 0

    @property
    def line_count(self) -> int:
        return len(self._lines)

    def feed(self, data: bytes) -> None:
        with self._lock:
            self.byte_count += len(data)
            text = self._held + self._decoder.decode(data)
            unfinished = _UNFINISHED.search(text[-40:])
            self._held = unfinished[0] if unfinished else ""
            for piece in filter(None, _PIECES.split(text.removesuffix(self._held))):
                self._take(piece)
            if len(self._lines) > LINE_LIMIT * 1.1:
                cut = len(self._lines) - LINE_LIMIT
                self._lines[: cut + 1] = ["(earlier lines were dropped)"]
                self._row = max(0, self._row - cut)

    def _take(self, piece: str) -> None:
        line = self._lines[self._row]
        if piece == "\n":
            self._row, self._column = self._row + 1, 0
            self._lines += [""] * (self._row + 1 - len(self._lines))
        elif piece in ("\r", "\b"):
            self._column = 0 if piece == "\r" else max(0, self._column - 1)
        elif up := re.fullmatch(r"\x1b\[(\d{0,4})A", piece):
            self._row = max(0, self._row - int(up[1] or 1))
        elif piece in ("\x1b[K", "\x1b[0K", "\x1b[2K"):
            self._lines[self._row] = "" if piece == "\x1b[2K" else line[: self._column]
        elif piece[0] != "\x1b" and self._column < WIDTH_LIMIT:
            piece = piece[:WIDTH_LIMIT].expandtabs()
            self._lines[self._row] = (
                line[: self._column].ljust(self._column) + piece + line[self._column + len(piece) :]
            )
            self._column += len(piece)

    def tail(self, width: int, height: int, back: int) -> list[str]:
        """The last `height` rows, wrapped to `width`, after going `back` so many lines."""
        with self._lock:
            lines = self._lines[-(height + back + 1) :]
        lines = lines[:-1] if not lines[-1] else lines
        lines = lines[: max(min(height, len(lines)), len(lines) - back)]
        rows = [line[at : at + width] for line in map(str.rstrip, lines) for at in range(0, len(line) or 1, width)]
        return rows[-height:]
