"""Where each thread of a program is."""

from msgspec import Struct


class StackFrame(Struct, frozen=True):
    file: str
    line: int | None
    function: str
    source: str
    own: bool  # Whether it is the user's code, and not an installed library's or Python's.


class ThreadStack(Struct, frozen=True):
    name: str
    frames: tuple[StackFrame, ...]  # The innermost first.
    pid: int | None = None  # Set for a forked child, such as a DataLoader's worker.


class Collective(Struct, frozen=True):
    """One that a rank has begun, and that has not completed."""

    name: str
    file: str | None
    line: int | None


class Stacks(Struct, frozen=True):
    threads: tuple[ThreadStack, ...]
    collective: Collective | None = None
