"""Where this process's threads are, for another thread. It needs no torch."""

import gc
import sys
import threading
from operator import methodcaller
from types import FrameType
from typing import cast


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    Python 3.11 can collect garbage while it holds the lock on its threads, and the whole process then hangs:
    https://github.com/python/cpython/issues/106883
    """
    read = sys._current_frames  # noqa: TID251
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return read()
    # No bytecode runs between the three calls, so no other thread or forked child finds the collector off.
    # The result includes this frame. In a variable it would be a cycle, and keep every thread's tensors alive.
    return cast(dict[int, FrameType], list(map(methodcaller("__call__"), (gc.disable, read, gc.enable)))[1])


def main_frame() -> FrameType | None:
    return current_frames().get(threading.main_thread().ident or 0)
