"""The program being debugged: one process, or the ranks of one job."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

from tdebug.client.connection import Connection, Folder, reply_to
from tdebug.client.ranks import named
from tdebug.protocol import requests, wire
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Status

Reply = TypeVar("Reply")
PEER_SECONDS = 2.0  # The wait for the other ranks, which may be stuck in a collective with the one that stopped.
ANSWER_SECONDS = 5.0
EXIT_SECONDS = 5
SAVE_SECONDS = 60
_INHERITED = requests.AddBreakpoint, requests.ChangeBreakpoints, requests.Catch  # By ranks that are yet to start.
_URGENCY = ["fault", "breakpoint", "step", "end", "interrupt", "exit"]


def _urgency(rank: Connection) -> float:
    """Lower is more urgent."""
    stop = rank.status.stop
    if stop is None or rank.status.state not in ("paused", "exited"):
        return len(_URGENCY)
    return _URGENCY.index(stop.reason) + (0.5 if stop.finding and stop.finding.severity != "error" else 0)


def _replies(
    request: Request[Reply], answers: dict[Connection, futures.Future[wire.Answer]]
) -> dict[Connection, Reply | Refusal]:
    for rank, answer in answers.items():
        if not answer.done():
            rank.give_up()
    return {rank: reply_to(request, answer.result()) for rank, answer in answers.items()}


class Debuggee:
    """Any thread may call it. The callbacks run on the connections' threads."""

    def __init__(self, folders: Sequence[Folder], unreached: Sequence[str] = ()) -> None:
        self.unreached = unreached  # The reason for each host whose ranks are missing.
        self.on_change: Callable[[], None] = lambda: None
        self.on_output: Callable[[wire.Output], None] = lambda output: None
        self.processes = [self._connection(folder) for folder in folders]  # All that there have been.
        self.children: set[Connection] = set()  # Those of them that a script started.
        self.ranks = list(self.processes)  # Those that are shown and moved. Both lists are replaced, never changed.
        self.current = self.ranks[0]
        self._condition = threading.Condition()
        self._seen_serials: dict[Connection, int] = {}

    def _connection(self, folder: Folder) -> Connection:
        return Connection(folder, self._changed, lambda output: self.on_output(output))

    def open(self) -> None:
        for rank in self.processes:
            rank.open()

    @property
    def main(self) -> Connection:
        """The process that has the current rank's terminal, and gives the job its exit status."""
        current = self.current
        return next((each for each in self.processes if current.folder.id in each.status.children), current)

    @property
    def status(self) -> Status:
        return self.current.status

    @property
    def ended(self) -> bool:
        return all(rank.ended for rank in self.ranks)

    @property
    def exit_status(self) -> int | None:
        """As a shell gives it: 128 + N for signal N. It is 0 until the program ends, and None if nobody knows."""
        status = stop.status if (stop := self.main.exit_stop) else 0
        return 128 - status if status and status < 0 else status

    @property
    def address(self) -> str:
        """What to write after `tdebug attach`, to return."""
        hosts = dict.fromkeys(rank.host for rank in self.ranks if rank.host)
        return self.current.folder.id + (f" --host {','.join(hosts)}" if hosts else "")

    def select(self, rank: Connection) -> None:
        self.current = rank
        self.on_change()

    def ask(self, request: Request[Reply]) -> Reply:
        return self.current.ask(request)

    def ask_each(
        self,
        request: Request[Reply],
        seconds: float = ANSWER_SECONDS,
        ranks: list[Connection] | None = None,
        insist: bool = False,
    ) -> dict[Connection, Reply | Refusal]:
        """Ask every rank at once. One that refuses, is lost or takes longer has the reason in place of a reply."""
        answers = {rank: rank.send(request, insist) for rank in (self.ranks if ranks is None else ranks)}
        futures.wait(answers.values(), seconds)
        return _replies(request, answers)

    def ask_all(self, request: Request[Reply]) -> Reply:
        """Give every rank an order. The reply is the current rank's, or another's if that one is slow or lost."""
        current = self.current  # Another rank may stop, and become current, meanwhile.
        asked = self.processes if isinstance(request, _INHERITED) else self.ranks
        unmovable = [rank for rank in asked if rank.status.state != "paused" or rank.ended]
        answers = {rank: rank.send(request, insist=True) for rank in dict.fromkeys([current, *asked])}
        futures.wait(answers.values(), None, futures.FIRST_COMPLETED)
        futures.wait([answer for rank, answer in answers.items() if not rank.slow], PEER_SECONDS)
        replies = _replies(request, answers)
        obeyed = [rank for rank, reply in replies.items() if not isinstance(reply, Refusal)]
        for rank, reply in replies.items():
            excused = (
                rank.exited or rank.slow or rank.lost or (rank in unmovable and isinstance(request, requests.Resume))
            )
            rank.refusal = str(reply) if obeyed and rank not in obeyed and not excused else ""
        if len(replies) > 1:
            self._changed()
        reply = replies[obeyed[0] if obeyed and (current.slow or current.lost) else current]
        if isinstance(reply, Refusal):
            raise reply
        return reply

    def _changed(self) -> None:
        with self._condition:
            self._follow_children()
            self._select_most_urgent()
            self._condition.notify_all()
        self.on_change()

    def _follow_children(self) -> None:
        """A script's ranks are shown while they live. It is shown beside them only if it is a rank too, or paused."""
        known = {each.folder: each for each in self.processes}
        for parent in self.processes:
            for name in parent.status.children:
                folder = parent.folder.sibling(name)
                child = known.get(folder) or self._connection(folder)
                self.children.add(child)
                if folder not in known:
                    self.processes = [*self.processes, child]
                    child.open()
        if self.children:
            live = {child.folder.id for child in self.children if not child.exited}

            def is_shown(each: Connection) -> bool:
                status = each.status
                if each in self.children:
                    return not each.exited
                busy = status.state == "paused" and not each.ended
                return status.rank is not None or busy or live.isdisjoint(status.children)

            ranks = sorted(filter(is_shown, self.processes), key=lambda each: each.status.rank or 0)
            if ranks != self.ranks and (self.current not in ranks or self.status.state != "paused"):
                self.current = ranks[0]
            self.ranks = ranks

    def _select_most_urgent(self) -> None:
        """A rank that has just met a fault or a breakpoint becomes current, unless the current one has as well."""
        for rank in self.ranks:
            if rank.status.serial != self._seen_serials.get(rank, 0):
                self._seen_serials[rank] = rank.status.serial
                if _urgency(rank) < min(_URGENCY.index("step"), _urgency(self.current)):
                    self.current = rank

    def wait(self, serials: dict[Connection, int] | None = None, timeout: float | None = None) -> bool:
        """Wait for every rank to make a stop after `serials`. Once one has paused, the others get a short time."""

        def stopped() -> list[Connection]:
            return [
                rank
                for rank in self.ranks
                if (rank.exited and rank not in self.children)
                or (rank.status.state in ("paused", "refused") and rank.status.serial > (serials or {}).get(rank, -1))
            ]

        def all_stopped() -> bool:
            """Those in trouble are not waited for, unless there are no others."""
            done = stopped()
            return bool(done) and all(rank in done or rank.trouble for rank in self.ranks)

        def paused() -> list[Connection]:
            return [rank for rank in stopped() if not (rank.ended and rank.status.stop is rank.exit_stop)]

        with self._condition:
            if not self._condition.wait_for(lambda: all_stopped() or paused(), timeout):
                return False
            self._condition.wait_for(all_stopped, PEER_SECONDS)
            current = self.current
            if current not in stopped() and (current.status.state != "paused" or current.trouble) and paused():
                self.select(paused()[0])
        return True

    def wait_until(self, holds: Callable[[], bool], timeout: float | None = None) -> None:
        with self._condition:
            self._condition.wait_for(holds, timeout)

    def wait_until_loaded(self) -> None:
        def loaded() -> list[Connection]:
            return [rank for rank in self.ranks if rank.status.state != "loading"]

        with self._condition:
            self._condition.wait_for(loaded)
            self._condition.wait_for(lambda: len(loaded()) == len(self.ranks), PEER_SECONDS)  # They connect apart.
            if self.status.state == "loading":
                self.select(next(iter(loaded()), self.current))

    def resume(self, request: Request[None], timeout: float | None) -> bool:
        """Move every paused rank. False if they were still running when the time ran out."""
        rewound = [rank for rank in self.ranks if rank.status.stop and rank.status.stop.past]
        if (current := self.current) in rewound and isinstance(request, requests.Resume):
            self.move_alone(current, request)
            return True
        for rank in rewound if current not in rewound else ():
            self.move_alone(rank, requests.Rewind(None))
        serials = {rank: rank.status.serial for rank in self.ranks}
        self.ask_all(request)
        return self.wait(serials, timeout)

    def move_alone(self, rank: Connection, request: Request[None]) -> None:
        """For a request after which one rank shows another stop, without running."""
        serial = rank.status.serial
        rank.ask(request)
        self.wait_for_stops({rank: serial})

    def wait_for_stops(self, serials: dict[Connection, int]) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: all(rank.exited or rank.lost or rank.status.serial > last for rank, last in serials.items())
            )

    def interrupt(self) -> None:
        with suppress(Refusal):
            self.ask_all(requests.Interrupt())

    def pause_or_stuck(self) -> bool:
        """Interrupt. Says whether some rank has met no module call to pause at, after a while."""

        def paused() -> bool:
            return all(rank.status.state != "running" for rank in self.ranks)

        self.interrupt()
        with self._condition:
            return not self._condition.wait_for(paused, PEER_SECONDS)

    def end(self) -> None:
        """End the program. A script that has already ended exits by itself, so it keeps its status and output."""
        ended = [rank for rank in self.ranks if rank.ended]
        saving = [each for each in self.processes if each.status.saves]
        try:
            futures.wait([each.send(requests.Conclude()) for each in saving], SAVE_SECONDS)
        finally:  # Ctrl-C or a signal ends the wait, and must not leave the job running.
            for rank in self.processes:
                if not rank.exited and (rank in ended or not rank.tell_supervisor(wire.Terminate())):
                    rank.send(requests.Quit())
        try:
            self._wait_for_exit(ended, None)  # Python may still be closing its files. Ctrl-C ends the wait.
        finally:
            for rank in ended:
                if not rank.exited:
                    rank.tell_supervisor(wire.Terminate())
        self._wait_for_exit(self.processes, EXIT_SECONDS)
        self._require_reached()

    def detach(self) -> None:
        """Leave the program as it is. A script that has ended exits with its last client: wait for its last output."""
        for rank in self.processes:
            rank.close_agent()
        self._wait_for_exit([rank for rank in self.ranks if rank.ended and rank.supervised], EXIT_SECONDS)

    def kill(self) -> None:
        """End programs that have only just been connected to, and may be too busy to answer."""
        for force in (False, True):
            for rank in self.processes:
                if not rank.exited and not rank.tell_supervisor(wire.Terminate()):
                    rank.kill(force)
            self._wait_for_exit(self.processes, 2)
        self._require_reached()

    def _require_reached(self) -> None:
        if lost := [rank for rank in self.processes if rank.lost and not rank.ended]:
            raise Refusal(f"could not end {named(lost)}: {lost[0].lost}")

    def _wait_for_exit(self, ranks: list[Connection], seconds: float | None) -> None:
        with self._condition:
            self._condition.wait_for(lambda: all(rank.exited or rank.lost for rank in ranks), seconds)

    def close(self) -> None:
        for rank in self.processes:
            rank.close()
