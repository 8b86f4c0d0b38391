"""`run --save`: keeps a file of the run up to date, and completes it when the run ends."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from tdebug.agent.saving import save_ended_run, save_timeline
from tdebug.agent.session import Session
from tdebug.protocol.options import Refusal
from tdebug.tensors.internals import Quiet

REFRESH_SECONDS = 10.0
REFRESH_SHARE = 0.005  # Of the run's time, at most.


class RunFile:
    """Only a program that has stopped can be saved whole. Its timeline can be at any moment, from any thread."""

    def __init__(self, session: Session, name: Callable[[], Path]) -> None:
        self._session, self._name, self._path = session, name, name()
        self._lock = threading.RLock()
        self._due, self._step = 0.0, -1
        self._complete = False
        self._pid = os.getpid()
        session.server.on_tick.append(self._refresh)
        session.server.publish(saves=True)
        self._exit: Callable[[int], NoReturn] = os._exit
        os._exit = self._save_and_exit
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminated)
            os.register_at_fork(after_in_child=self._forget_signal)

    def begin(self) -> None:
        """The script is about to run, perhaps again."""
        self._complete, self._step = False, -1

    def complete(self) -> None:
        """The run is over, and the program has stopped."""
        with self._lock:
            if not self._complete:
                self._complete = True
                self._say(
                    self._attempt(lambda: save_ended_run(self._session.run, self._session.server.status, self._path))
                )

    def _refresh(self) -> None:
        """So that a crash or SIGKILL leaves most of the run, and never an earlier run's file."""
        with self._lock:
            start, step = time.monotonic(), self._session.run.engine.loop.step
            if not self._complete and start >= self._due and step != self._step:
                self._attempt(self._save_timeline)
                self._step, self._due = step, start + max(REFRESH_SECONDS, (time.monotonic() - start) / REFRESH_SHARE)

    def _save_timeline(self) -> str:
        return save_timeline(self._session.run, self._session.server.status, self._path)

    def cut_off(self) -> None:
        """The process is about to end, wherever the program is."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._complete:
                said = self._attempt(self._save_timeline)  # It may be killed before a whole file is written.
                if self._session.run.is_stopped and not self._session.run.engine.in_past:
                    self.complete()
                else:
                    self._complete = True
                    self._say(said)

    def _save_and_exit(self, status: int) -> NoReturn:
        try:
            self.cut_off()
        finally:
            self._exit(status)

    def _terminated(self, number: int, frame: FrameType | None) -> None:
        if signal.getsignal(number) == self._terminated:  # Or else the script's own handler has passed it on.
            try:
                self.cut_off()
            finally:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

    def _forget_signal(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._terminated:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _attempt(self, save: Callable[[], str]) -> str:
        try:
            if (path := self._name()) != self._path:  # The process has learnt its rank.
                if self._step >= 0:
                    self._path.unlink(missing_ok=True)
                self._path = path
            with Quiet():
                return save()
        except Refusal as refusal:
            return f"could not save the run: {refusal}"
        except OSError as error:
            return f"could not save the run: cannot write {self._path}: {error.strerror}"

    def _say(self, outcome: str) -> None:
        with suppress(OSError, RuntimeError, ValueError):  # The stream is closed, or a signal has interrupted a print.
            print(f"tdebug: {outcome}", file=sys.stderr, flush=True)
