"""Ctrl-C for an evaluation. A real SIGINT would also reach the program's own handler and its workers."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_WAKE = signal.SIGURG  # Ignored by default, so one that arrives late does no harm.


class Interruption:
    def __init__(self) -> None:
        self._thread: int | None = None

    @contextmanager
    def allowed(self) -> Iterator[None]:
        def wake(number: int, frame: FrameType | None) -> None:
            if self._thread is not None:
                raise KeyboardInterrupt

        main = threading.current_thread() is threading.main_thread()
        previous = signal.signal(_WAKE, wake) if main else None
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None
            if main:
                signal.signal(_WAKE, previous or signal.SIG_DFL)

    def request(self) -> None:
        """From any thread: end the evaluation in progress."""
        thread = self._thread
        if thread is not None and thread == threading.main_thread().ident:
            signal.pthread_kill(thread, _WAKE)
        elif thread is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))
