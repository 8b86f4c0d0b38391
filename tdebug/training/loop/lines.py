"""Finds lines of the script: the one that is running, and the one that changes something."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tdebug.diagnosis.loop_rule import Line
from tdebug.tensors import internals
from tdebug.tensors.frames import is_user_file, user_frame


def user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Those of files that the user can edit, innermost first."""
    frame = frame or internals.current_frame(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def script_line(frame: FrameType | None = None) -> Line:
    """Inside a trainer library, it is the line that started the trainer."""
    start = frame or internals.current_frame(1)
    found = next(user_frames(start), None) or user_frame(start)
    return Line(found.f_code.co_filename, found.f_lineno) if found else Line()


class LineTrace:
    """Traces the user's lines on this thread until one of them raises the number that `probe` returns."""

    def __init__(self, probe: Callable[[], int]) -> None:
        self.found: Line | None = None
        self._probe, self._before, self._latest = probe, probe(), script_line()
        self._on = sys.gettrace() is None  # A debugger or coverage keeps its place.
        if self._on:
            for frame in user_frames():
                frame.f_trace = self._trace
            sys.settrace(self._trace)

    def stop(self) -> None:
        if sys.gettrace() == self._trace:
            sys.settrace(None)
        self._on = False

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if not self._on:
            self.stop()  # Another may have been in its place then, and has now put it back.
        if not (self._on and is_user_file(frame.f_code.co_filename)):
            return None
        with internals.unobserved():
            if self._probe() > self._before:
                self.found = self._latest
                self.stop()
                return None
        self._latest = script_line(frame.f_back if event == "return" else frame)
        return self._trace


internals.never_compile(LineTrace._trace)
