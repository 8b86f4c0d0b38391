"""Reads every thread's Python stack, here and in forked children, while they run. It needs no torch."""

import faulthandler
import linecache
import os
import re
import signal
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType

from tdebug.protocol.stacks import StackFrame, ThreadStack
from tdebug.tensors.threads import current_frames

CHILD_LIMIT = 32
CHILD_SECONDS = 1.0  # For all of them together.
FRAME_LIMIT = 200
_SIGNAL = signal.SIGURG  # A process that has not asked for it ignores it.
_OURS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), package, "")
    for package in ("agent", "engine", "profiling", "tensors", "training")
)
_DUMPED = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def read_stacks(cut_at: CodeType | None = None) -> tuple[ThreadStack, ...]:
    return *_thread_stacks(cut_at), *forked_stacks().read()


def _thread_stacks(cut_at: CodeType | None) -> list[ThreadStack]:
    """The main thread first. What runs inside a frame of `cut_at` is left out."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = []
    for ident, innermost in sorted(current_frames().items(), key=lambda pair: names.get(pair[0]) != "MainThread"):
        frames: list[StackFrame] = []
        frame: FrameType | None = innermost
        while frame is not None:
            code = frame.f_code
            frames += _described(code.co_filename, frame.f_lineno, code.co_name)
            frames, frame = [] if code is cut_at else frames, frame.f_back
        if frames and not (name := names.get(ident, f"thread {ident}")).startswith("tdebug"):
            stacks.append(ThreadStack(name, tuple(frames[:FRAME_LIMIT])))
    return stacks


def _described(file: str, line: int | None, function: str) -> list[StackFrame]:
    if file.startswith(_OURS) or file == "<string>":
        return []
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    own = not (installed or file.startswith((sysconfig.get_path("stdlib"), "<")))
    return [StackFrame(file, line, function, linecache.getline(file, line or 0).strip(), own)]


class ForkedStacks:
    """At a signal, faulthandler writes a child's stack to a file that it shares with this process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - it lasts as long as the process.
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._listen)

    def _listen(self) -> None:
        forked_stacks.cache_clear()  # A forked rank needs a file of its own, for its children.
        if signal.getsignal(_SIGNAL) == signal.SIG_DFL:
            faulthandler.register(_SIGNAL, self._file, all_threads=False)

    def read(self) -> list[ThreadStack]:
        import psutil  # Not at the top, where it would delay the start of every program.

        stacks, own = [], psutil.Process()
        with self._lock:
            deadline = time.monotonic() + CHILD_SECONDS
            for child in own.children()[:CHILD_LIMIT]:
                with suppress(psutil.Error):  # It has just ended.
                    forked = child.cmdline() == own.cmdline() and time.monotonic() < deadline
                    if forked and (frames := self._ask(child.pid, deadline)):
                        stacks.append(ThreadStack(f"child process {child.pid}", frames, child.pid))
        return stacks

    def _ask(self, pid: int, deadline: float) -> tuple[StackFrame, ...]:
        self._file.truncate(0)
        with suppress(ProcessLookupError):
            os.kill(pid, _SIGNAL)
        text, before = b"", None
        while (not text or text != before) and time.monotonic() < deadline:
            time.sleep(0.01)
            before, text = text, os.pread(self._file.fileno(), 1 << 16, 0)
        frames: list[StackFrame] = []
        for file, line, function in _DUMPED.findall(text.decode("unicode_escape", "replace")):
            if function == "_bootstrap":  # The rest is the parent's, at the fork.
                break
            frames += _described(file, int(line), function)
        return tuple(frames)


@cache
def forked_stacks() -> ForkedStacks:
    """Children that are forked after the first call can be read."""
    return ForkedStacks()
