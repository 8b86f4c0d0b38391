"""Opens a screen on the program's own terminal, and keeps the program's prints from garbling it."""

import os
import subprocess
import sys
import tempfile
import threading
from typing import IO

from tdebug.agent.process.program import Program, flush_output
from tdebug.protocol import wire


class _Prompt:
    """Stands in for `sys.ps1`, so that a REPL gets its terminal back before it reads a line."""

    def __init__(self, screen: "Screen", prompt: object) -> None:
        self.screen, self.prompt = screen, prompt

    def __str__(self) -> str:
        self.screen.close()
        return str(self.prompt)


class Screen:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._process: subprocess.Popen[bytes] | None = None
        self._printed: IO[bytes] | None = None  # A file, as a full pipe would block a print for ever.
        self._saved: list[int] = []
        self._relayed = 0
        self._lock = threading.RLock()
        terminal = os.isatty(0) and os.isatty(1) and os.environ.get("TERM", "dumb") != "dumb"
        self._usable = terminal and program.server.status.rank is None
        program.server.on_tick.append(self._relay)

    def open(self) -> bool:
        """False if the program has no terminal of its own."""
        with self._lock:
            if self._process is not None or not self._usable:
                return self._usable
            command = [sys.executable, "-m", "tdebug", "attach", self._program.folder.id]
            self._program.server.expect_client()
            self._program.server.publish(output="")
            self._process = subprocess.Popen(command)
            self._printed, self._relayed = tempfile.TemporaryFile(), 0  # noqa: SIM115 - `_restore` closes it.
            self._saved = [os.dup(1), os.dup(2)]
            for stream in (1, 2):
                os.dup2(self._printed.fileno(), stream)
            if hasattr(sys, "ps1"):
                sys.ps1 = _Prompt(self, sys.ps1)
            return True

    def _relay(self) -> None:
        server = self._program.server
        with self._lock:
            if self._process is not None and self._process.poll() is not None:  # The user has detached.
                self._restore()
            elif self._printed is not None and server.has_clients:
                data = os.pread(self._printed.fileno(), 1 << 20, self._relayed)
                self._relayed += len(data)
                if data:
                    server.broadcast(wire.Output(data))

    def close(self) -> None:
        with self._lock:
            if self._process is not None:
                self._program.server.dismiss()
                try:
                    self._process.wait(5)
                except subprocess.TimeoutExpired:
                    self._process.terminate()
                self._restore()

    def _restore(self) -> None:
        assert self._printed is not None
        flush_output()
        for stream, saved in zip((1, 2), self._saved):
            os.dup2(saved, stream)
            os.close(saved)
        with self._printed as printed:
            printed.seek(0)
            try:
                while data := printed.read(1 << 16):
                    os.write(1, data)
            except OSError:  # The terminal has gone.
                pass
        if isinstance(prompt := getattr(sys, "ps1", None), _Prompt):
            sys.ps1 = prompt.prompt
        self._process = self._printed = None
