"""Owns the program's terminal, so that the program outlives the screen and the screen outlives the program."""

import fcntl
import os
import queue
import re
import select
import signal
import socket
import struct
import subprocess
import termios
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramFolder

OUTPUT_LIMIT = 32 << 20
BACKLOG_LIMIT = 20_000
FIRST_CLIENT_SECONDS = 60
GRACE_SECONDS = 1.0
_DROPPED = wire.Output(b"\ntdebug: some output was dropped here, because it was not read in time\n", stderr=True)


class Supervisor:
    def __init__(
        self, folder: ProgramFolder, listener: socket.socket, command: list[str], pty: bool, keep_stdin: bool
    ) -> None:
        self._folder, self._listener = folder, listener
        self._output: deque[wire.Output] = deque()
        self._kept = 0
        self._outboxes: list[queue.SimpleQueue[Any]] = []
        self._writers: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._had_client = threading.Event()
        self._ended: wire.Ended | None = None
        self._terminated = False
        self._terminal: int | None = None
        null = os.open(os.devnull, os.O_RDWR)
        if pty:
            self._terminal, theirs = os.openpty()
            self._resize(wire.Resize(80, 24))
            self._streams, ends = {self._terminal: False}, [theirs] * 3
        else:
            (out, their_out), (error, their_error) = os.pipe(), os.pipe()
            self._streams, ends = {out: False, error: True}, [os.dup(0 if keep_stdin else null), their_out, their_error]
        self._program = subprocess.Popen(
            command,
            stdin=ends[0],
            stdout=ends[1],
            stderr=ends[2],
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if pty else None,
        )
        self.pid = self._program.pid
        for end in set(ends):
            os.close(end)
        for standard in range(3):  # Whoever reads the front end's output must see it end.
            os.dup2(null, standard)
        for stream in self._streams:
            os.set_blocking(stream, False)
        signal.signal(signal.SIGTERM, lambda *_: self._terminate())

    def run(self) -> None:
        threading.Thread(target=self._accept, daemon=True).start()
        while self._program.poll() is None:
            select.select(list(self._streams), [], [], 0.05)
            self._drain()
        self._drain()
        if self._terminated or self._program.returncode < 0:  # End what it started, such as DataLoader workers.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._had_client.wait(0 if self._terminated else FIRST_CLIENT_SECONDS)
        ended = wire.Ended(self._program.returncode, self._crash_location() if self._program.returncode < 0 else "")
        with self._lock:
            if not self._outboxes and not self._terminated:
                with suppress(OSError):
                    last = f"\ntdebug: {describe_end(ended)}\n".encode()
                    self._folder.log.write_bytes(b"".join(piece.data for piece in self._output) + last)
            self._folder.remove()
            self._ended = ended
            for outbox in self._outboxes:
                outbox.put(ended)
                outbox.put(None)
        for writer in self._writers:
            writer.join(10 if self._terminated else None)  # A front end may be suspended for a long time.

    def _drain(self) -> None:
        with self._lock:
            for stream, is_error in list(self._streams.items()):
                for _ in range(64):  # Bounded, as a program may print without pause.
                    try:
                        data = os.read(stream, 1 << 16)
                    except BlockingIOError:
                        break
                    except OSError:  # On Linux, a pty reports its end as EIO.
                        data = b""
                    if not data:
                        del self._streams[stream]
                        break
                    self._keep(wire.Output(data, is_error))

    def _keep(self, piece: wire.Output) -> None:
        for outbox in self._outboxes:
            waiting = outbox.qsize()
            if waiting <= BACKLOG_LIMIT:  # A front end that has stopped reading misses the rest.
                outbox.put(piece if waiting < BACKLOG_LIMIT else _DROPPED)
        last = self._output[-1] if self._output else None
        if last and last.stderr == piece.stderr and len(last.data) < 1 << 14:
            self._output[-1] = wire.Output(last.data + piece.data, piece.stderr)
        else:
            self._output.append(piece)
        self._kept += len(piece.data)
        while self._kept > OUTPUT_LIMIT:
            self._kept -= len(self._output.popleft().data)

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            if wire.same_user(connection):
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        incoming = wire.Input | wire.Resize | wire.Drain | wire.Terminate
        channel = wire.Channel(connection, incoming, wire.REQUEST_LIMIT)
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def write() -> None:
            while (message := outbox.get()) is not None and channel.send(message):
                pass
            channel.close()

        writer = threading.Thread(target=write, daemon=True)
        with self._lock:
            for piece in [*self._output, *([self._ended, None] if self._ended else [])]:
                outbox.put(piece)
            self._outboxes.append(outbox)
            writer.start()
            self._writers = [*filter(threading.Thread.is_alive, self._writers), writer]
        self._had_client.set()
        while (message := channel.receive()) is not None:
            if isinstance(message, wire.Terminate):
                self._terminate()
            elif isinstance(message, wire.Drain):
                self._drain()
                outbox.put(message)
            elif isinstance(message, wire.Resize):
                self._resize(message)
            elif self._terminal is not None:
                with suppress(OSError):  # The program is not reading.
                    os.write(self._terminal, message.data)
        with self._lock:
            self._outboxes.remove(outbox)
        outbox.put(None)

    def _resize(self, size: wire.Resize) -> None:
        if self._terminal is not None:
            rows, columns = (max(1, min(side, 9999)) for side in (size.rows, size.columns))
            with suppress(OSError):  # macOS refuses once the program has closed its end.
                fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _terminate(self) -> None:
        def escalate() -> None:
            for number in (signal.SIGTERM, signal.SIGKILL):
                if self._program.returncode is None:
                    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
                        os.killpg(self.pid, number)
                    time.sleep(GRACE_SECONDS)

        self._terminated = True
        threading.Thread(target=escalate, daemon=True).start()

    def _crash_location(self) -> str:
        try:
            stack = self._folder.crash.read_text(errors="replace")
            position = self._folder.position.read_bytes().partition(b"\0")[0].decode(errors="replace")
        except OSError:
            return ""
        for file, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', stack):
            if _is_worth_naming(file):
                return f"at {file}:{line} in {function}; {position}"
        return position


def _is_worth_naming(file: str) -> bool:
    """Whether a frame of a crash's stack is outside tdebug, torch and the standard library."""
    ours = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
    standard = file.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages" not in file
    return not (standard or file.startswith((ours, "<")) or "/torch/" in file)


def describe_end(ended: wire.Ended) -> str:
    if ended.status >= 0:
        return f"the program exited with status {ended.status}"
    number = -ended.status
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    cause = "perhaps it ran out of memory" if number == signal.SIGKILL else signal.strsignal(number)
    return f"the program was killed by {name} ({cause}) {ended.where}".strip()
