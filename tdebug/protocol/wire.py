"""Messages on a Unix socket: a four-byte length, then msgpack."""

import os
import socket
import struct
import sys
import threading
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tdebug.protocol.views import Finding, Status

VERSION = 1
REQUEST_LIMIT = 1 << 20
REPLY_LIMIT = 1 << 28


class Hello(Struct, tag=True):
    version: int


class Join(Struct, tag=True):
    """From a new rank to the script that started it. The reply is its `Launch`."""

    id: str
    rank: int


class Leave(Struct, tag=True):
    """From that rank at its end, as the script outlives it."""

    findings: list[Finding]


class Ask(Struct, tag=True):
    id: int
    name: str
    request: Raw


class Answer(Struct, tag=True):
    id: int
    result: Raw = Raw(b"\xc0")
    error: str | None = None


class Update(Struct, tag=True):
    status: Status


class Goodbye(Struct, tag=True):
    reason: str


class Output(Struct, tag=True):
    data: bytes
    stderr: bool = False


class Input(Struct, tag=True):
    data: bytes


class Resize(Struct, tag=True):
    columns: int
    rows: int


class Drain(Struct, tag=True):
    """Echoed by the supervisor once it has passed on all that the program has written."""


class Terminate(Struct, tag=True):
    pass


class Ended(Struct, tag=True):
    status: int  # Negative for a signal.
    where: str = ""


def _scrub(item: Any) -> Any:
    if isinstance(item, str):
        return item.encode("utf-8", "backslashreplace").decode()
    if isinstance(item, dict):
        return {_scrub(key): _scrub(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_scrub(value) for value in item]
    return item


def encode(message: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(message)
    except UnicodeEncodeError:  # A user's text may hold lone surrogates.
        return msgspec.msgpack.encode(_scrub(msgspec.to_builtins(message, builtin_types=(bytes,))))


def same_user(connection: socket.socket) -> bool:
    try:
        if sys.platform == "linux":
            _, uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        else:
            _, uid = struct.unpack("2I", connection.getsockopt(0, 1, 76)[:8])  # LOCAL_PEERCRED on macOS and BSD.
    except OSError:  # macOS cannot tell once the peer has closed, which `tdebug ls` does at once.
        return False
    return bool(uid == os.geteuid())


class Channel:
    """Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket, incoming: Any, limit: int) -> None:
        self.socket = connection
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._limit = limit
        self._sending = threading.Lock()

    def send(self, message: Struct | Raw) -> bool:
        """False once the peer has gone."""
        body = encode(message)
        try:
            with self._sending:
                self.socket.sendall(struct.pack("!I", len(body)) + body, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            return False
        return True

    def receive(self) -> Any:
        """The next message, or None once the peer has gone or has sent something that is no message."""
        try:
            (size,) = struct.unpack("!I", self._read(4))
            return self._decoder.decode(self._read(size)) if size <= self._limit else None
        except (OSError, EOFError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            part = self.socket.recv(min(size - len(data), 1 << 20))
            if not part:
                raise EOFError
            data += part
        return data

    def close(self) -> None:
        try:
            self.socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is blocked on it.
        except OSError:
            pass
        finally:
            self.socket.close()
