"""The messages between a front end and another machine. One ssh process carries a stream for each socket there."""

from typing import Literal

from msgspec import Raw, Struct

from tdebug.protocol.folders import ProgramEntry

FLAG = "--stdio"  # Makes tdebug the far end.
BEAT_SECONDS = 2


class Listing(Struct, tag=True):
    """The far end's first message."""

    entries: list[ProgramEntry]
    supervised: list[str]  # Their ids.


class Open(Struct, tag=True):
    """Connect to a socket, as soon as the program listens. The stream is closed if it never will."""

    stream: int
    program: str
    name: Literal["agent", "supervisor"]


class Packet(Struct, tag=True):
    stream: int
    message: Raw


class Close(Struct, tag=True):
    stream: int


class Kill(Struct, tag=True):
    program: str
    force: bool


class Beat(Struct, tag=True):
    """Echoed, so that each end can tell a dead network from a quiet program."""
