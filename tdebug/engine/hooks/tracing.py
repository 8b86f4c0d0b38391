"""Python's trace function, shared with whoever else wants it, such as coverage or pdb."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tdebug.tensors import internals

TraceFunction = Callable[[FrameType, str, Any], Any]


class SharedTrace(threading.local):
    """One thread's. Whichever function it displaces still gets every event."""

    def __init__(self, function: TraceFunction) -> None:
        self._function = function
        self.displaced: Any = None

    @property
    def is_installed(self) -> bool:
        return sys.gettrace() is self._function

    def install(self) -> None:
        if not self.is_installed:
            self.displaced = sys.gettrace()
            sys.settrace(self._function)

    def remove(self) -> None:
        if sys.gettrace() in (self._function, None):  # Python removes one that raises, as ours does for a restart.
            sys.settrace(self.displaced)
        self.displaced = None

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Nobody traces the block, and then only the displaced function does. It would see returns without calls."""
        displaced, self.displaced = self.displaced, None
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(displaced)
            self.displaced = displaced

    def forward(self, theirs: TraceFunction, frame: FrameType, event: str, argument: Any) -> Any:
        """Coverage installs itself again when it is called, and pdb removes itself, so ours is put back."""
        was_installed = self.is_installed
        result = theirs(frame, event, argument)
        if was_installed:
            self.install()
        return result


def drop_snapshot(frame: FrameType) -> None:
    """Before Python 3.13, reading `f_locals` leaves a copy on the frame, which would keep deleted tensors alive.

    Never call this inside the frame's trace function: Python then writes the copy back, and would delete the variables.
    """
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        names = frame.f_locals
        if sys.getrefcount(names) <= 3:  # Or the program has it from `locals()`.
            names.clear()


class AfterTraceFunction:
    """A trace function puts this in its frame's `f_trace`. Python replaces it on return, and then it runs `then`."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def __del__(self) -> None:
        self._then()


internals.never_compile(SharedTrace.forward, AfterTraceFunction.__del__)
