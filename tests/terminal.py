"""A real pty, and a terminal emulator to read it."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time

import pyte

from tests.support import TDEBUG

KEYS = {
    "enter": "\r",
    "escape": "\x1b",
    "up": "\x1b[A",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
    "backspace": "\x7f",
    "tab": "\t",
    "ctrl+c": "\x03",
    "ctrl+p": "\x10",
    "end": "\x1b[F",
    "home": "\x1b[H",
    "ctrl+z": "\x1a",
}


class Terminal:
    def __init__(self, *words, size=(120, 36), program=TDEBUG, cwd=None, **environment):
        self.screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self.screen)
        self.received = bytearray()
        self.master, self._slave = os.openpty()
        self.resize(*size)
        self.modes = termios.tcgetattr(self._slave)
        plain = {
            name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "LC_ALL", "COLUMNS", "LINES")
        }
        self.process = subprocess.Popen(
            [*program, *map(str, words)],
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            cwd=cwd,
            env=plain | {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "C.UTF-8"} | environment,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            os.close(self._slave)
        self.master = None

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    @property
    def text(self):
        return "\n".join(self.screen.display)

    @property
    def restored(self):
        left_screen = self.received.rfind(b"\x1b[?1049l") > self.received.rfind(b"\x1b[?1049h")
        cursor_shown = self.received.rfind(b"\x1b[?25h") > self.received.rfind(b"\x1b[?25l")
        return left_screen and cursor_shown and termios.tcgetattr(self._slave) == self.modes

    def read(self, seconds):
        data = os.read(self.master, 1 << 16) if select.select([self.master], [], [], seconds)[0] else b""
        self.received += data
        self._stream.feed(data)
        return len(data)

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            while not self.read(0.05) and not condition():
                assert time.monotonic() < deadline, f"gave up waiting; the screen shows:\n{self.text}"
        return self

    def see(self, *texts):
        return self.until(lambda: all(text in self.text for text in texts))

    def press(self, *keys):
        for key in keys:
            os.write(self.master, KEYS.get(key, key).encode())
        return self

    def command(self, line, *expected):
        """Type a line in the console, wait for these texts, and leave the console."""
        return self.press(":", line, "enter").see(*expected).leave_prompt()

    def leave_prompt(self):
        """The footer must change first and change back, or the next key could join Escape as one sequence."""
        return self.see("esc leave").press("escape").see("? help")

    def click(self, text):
        row = next(number for number, line in enumerate(self.screen.display) if text in line)
        column = self.screen.display[row].index(text)
        return self.press(f"\x1b[<0;{column + 1};{row + 1}M\x1b[<0;{column + 1};{row + 1}m")

    def ends(self):
        self.until(lambda: self.process.poll() is not None)
        while self.read(0):
            pass
        return self.process.returncode
