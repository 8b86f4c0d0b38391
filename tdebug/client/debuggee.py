"""The program being debugged: one process, or the ranks of one job on this machine."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tdebug.client.connection import Connection
from tdebug.protocol import requests, wire
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Status

Reply = TypeVar("Reply")
PEER_SECONDS = (
    2.0  # How long to wait for the other ranks, which may be stuck in a collective with the one that stopped.
)
_URGENCY = ["fault", "breakpoint", "step", "end", "interrupt", "exit"]


class Debuggee:
    def __init__(self, folders: list[ProgramFolder]) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.on_output: Callable[[wire.Output], None] = lambda output: None
        self.ranks = [Connection(folder, self._changed, lambda output: self.on_output(output)) for folder in folders]
        self.current = self.ranks[0]
        self._condition = threading.Condition()
        self._followed = [0] * len(folders)

    def open(self) -> None:
        for rank in self.ranks:
            rank.open()

    @property
    def status(self) -> Status:
        return self.current.status

    def ask(self, request: Request[Reply]) -> Reply:
        return self.current.ask(request)

    def ask_all(self, request: Request[Reply]) -> Reply:
        """The current rank's reply. The others may be unable to answer."""
        for rank in self.ranks:
            if rank is not self.current:
                with suppress(Refusal):
                    rank.ask(request)
        return self.ask(request)

    def _changed(self) -> None:
        with self._condition:
            self._follow()
            self._condition.notify_all()
        self.on_change()

    def _follow(self) -> None:
        """When a rank stops for a better reason than the current one has, turn to it."""

        def urgency(rank: Connection) -> float:
            stop = rank.status.stop
            if stop is None or rank.status.state not in ("paused", "exited"):
                return len(_URGENCY)
            return _URGENCY.index(stop.reason) + 0.5 * bool(stop.finding and stop.finding.severity != "error")

        for number, rank in enumerate(self.ranks):
            if rank.status.serial != self._followed[number]:
                self._followed[number] = rank.status.serial
                if urgency(rank) < min(2, urgency(self.current)):
                    self.current = rank

    def wait(self, serials: list[int] | None = None, timeout: float | None = None) -> bool:
        """Wait for every rank to stop, after `serials`. If one stops while others run on, pause those."""

        def stopped() -> list[bool]:
            return [
                rank.status.state == "exited"
                or (rank.status.state in ("paused", "refused") and rank.status.serial > serial)
                for rank, serial in zip(self.ranks, serials or [-1] * len(self.ranks))
            ]

        def one_paused() -> bool:
            return all(stopped()) or any(done and r.status.state != "exited" for done, r in zip(stopped(), self.ranks))

        with self._condition:
            if not self._condition.wait_for(one_paused, timeout):
                return False
            if self._condition.wait_for(lambda: all(stopped()), PEER_SECONDS):
                return True
            if self.status.state == "running":
                self.current = next(rank for rank in self.ranks if rank.status.state == "paused")
        return True

    def wait_until_loaded(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self.status.state != "loading")

    def resume(self, request: Request[None], timeout: float | None) -> bool:
        """Move every paused rank. False if they were still running when the time ran out."""
        serials = [rank.status.serial for rank in self.ranks]
        self.ask_all(request)
        return self.wait(serials, timeout)

    def interrupt(self) -> None:
        with suppress(Refusal):
            self.ask_all(requests.Interrupt())

    def end(self) -> None:
        for rank in self.ranks:
            if rank.status.state != "exited" and not rank.tell_supervisor(wire.Terminate()):
                with suppress(Refusal):
                    rank.ask(requests.Quit())
        self._wait_for_exit(5)

    def kill(self) -> None:
        """End programs that have only just been connected to, and may be too busy to answer."""
        entries = [rank.folder.entry() for rank in self.ranks]
        for number in (signal.SIGTERM, signal.SIGKILL):
            for rank, entry in zip(self.ranks, entries):
                if entry and rank.status.state != "exited" and not rank.tell_supervisor(wire.Terminate()):
                    with suppress(ProcessLookupError):
                        os.kill(entry.pid, number)
            self._wait_for_exit(2)

    def _wait_for_exit(self, seconds: float) -> None:
        with self._condition:
            self._condition.wait_for(lambda: all(rank.status.state == "exited" for rank in self.ranks), seconds)

    def close(self) -> None:
        for rank in self.ranks:
            rank.close()
