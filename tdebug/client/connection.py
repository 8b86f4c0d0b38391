"""One program's sockets: its agent's, and its supervisor's if it has one."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from tdebug.client.hosts import RemoteProgram, Stream
from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request, Resume
from tdebug.protocol.views import Status, Stop
from tdebug.supervisor import registry
from tdebug.supervisor.relay import describe_end

Reply = TypeVar("Reply")
Folder = ProgramFolder | RemoteProgram
Channel = wire.Channel | Stream
DRAIN_SECONDS = 5
RETRY_SECONDS = 0.01
LOST_RETRY_SECONDS = 0.2
SLOW = "slow: it has not answered yet"
_FROM_SUPERVISOR = wire.Output | wire.Drain | wire.Ended
_REPEATED = wire.Output(b"\ntdebug: connected again; the output follows from its start\n", stderr=True)


def reply_to(request: Request[Reply], answer: wire.Answer) -> Reply | Refusal:
    if answer.error is not None:
        return Refusal(answer.error)
    result: Reply = msgspec.msgpack.decode(answer.result, type=request.reply_type())
    return result


def _cut(channel: Channel) -> str:
    return channel.cut if isinstance(channel, Stream) else ""


def _stamp(status: Status) -> tuple[str, int, int]:
    return status.state, status.serial, status.revision


class Connection:
    """Any thread may call it. The callbacks run on its own threads.

    `status.serial` and `status.revision` only go up, even when the program starts a new process.
    """

    def __init__(self, folder: Folder, on_change: Callable[[], None], on_output: Callable[[wire.Output], None]) -> None:
        self.folder, self._on_change, self._on_output = folder, on_change, on_output
        entry = folder.entry()
        self.status = Status(target=entry.target, kind=entry.kind, rank=entry.rank) if entry else Status()
        if entry and entry.state != "loading":
            self.status.activity = "connecting"
        self.host = entry.host if entry else ""
        self.exit_stop: Stop | None = None  # How the program ended, once it has.
        self.dismissed = False  # The program asked the screen to close.
        self.lost = ""  # Why its host cannot be reached, while that is being tried again.
        self.refusal = ""  # Why it did not carry out the latest order that other ranks did.
        self._last_of_old_process = Status()
        self._agent: Channel | None = None
        self._supervisor: Channel | None = None
        # What `send` insists on and has no answer to. Each has the status at the time, unless it never left.
        self._orders: dict[int, tuple[Request[Any], Status | None]] = {}
        self._waiting: dict[int, Future[wire.Answer]] = {}
        self._overdue: set[int] = set()
        self._numbers = itertools.count()
        self._drained = threading.Event()
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        self._supervisor = self._connect("supervisor", _FROM_SUPERVISOR)
        if self._supervisor is not None:
            threading.Thread(target=self._follow_supervisor, daemon=True).start()
        threading.Thread(target=self._follow_agent, daemon=True).start()

    @property
    def supervised(self) -> bool:
        return self._supervisor is not None

    @property
    def ended(self) -> bool:
        """Whether the user's code has ended. A script's process then stays, to serve its recording."""
        return self.exit_stop is not None

    @property
    def exited(self) -> bool:
        """Whether the process has gone."""
        return self.status.state == "exited"

    @property
    def slow(self) -> bool:
        """Whether it still owes an answer that was given up on."""
        return bool(self._overdue)

    @property
    def trouble(self) -> str:
        if self.lost:
            return f"lost, trying again: {self.lost}"
        return SLOW if self.slow else self.refusal and f"refused: {self.refusal}"

    def ask(self, request: Request[Reply]) -> Reply:
        reply = Refusal(SLOW) if self.slow else reply_to(request, self.send(request).result())
        if isinstance(reply, Refusal):
            raise reply
        return reply

    def send(self, request: Request[Any], insist: bool = False) -> Future[wire.Answer]:
        """Ask without waiting. With `insist`, what a lost rank misses is sent once it is back."""
        number, answer = next(self._numbers), Future[wire.Answer]()
        body = wire.encode(request)
        if len(body) > wire.REQUEST_LIMIT - 1024:
            raise Refusal("that command is over the limit of 1 MiB")
        with self._lock:
            agent = self._agent
            self._waiting[number] = answer
            if insist and (agent or self.lost):
                self._orders[number] = request, self.status if agent else None
        if agent is None:
            self._fail(number)
        else:  # If this fails, the reader is about to find out why.
            agent.send(wire.Ask(number, type(request).__name__, msgspec.Raw(body)))
        return answer

    def give_up(self) -> None:
        """Release all who wait for an answer. The program still has their requests, and may yet carry them out."""
        with self._lock:
            waiting, self._waiting = self._waiting, {}
            self._overdue.update(waiting)
        for number, answer in waiting.items():
            answer.set_result(wire.Answer(number, error=SLOW))
        self._on_change()

    def _answered(self, answer: wire.Answer) -> None:
        with self._lock:
            waiting = self._waiting.pop(answer.id, None)
            self._overdue.discard(answer.id)
        if waiting:
            waiting.set_result(answer)
        else:
            self._on_change()

    def _fail(self, number: int) -> None:
        absence = "the program has not started yet" if self.status.state == "loading" else "the program has ended"
        later = "; it gets this command once it is back" * (number in self._orders)
        self._answered(wire.Answer(number, error=self.trouble + later if self.lost else absence))

    def tell_supervisor(self, message: wire.Input | wire.Resize | wire.Terminate) -> bool:
        return self._supervisor is not None and self._supervisor.send(message)

    def kill(self, force: bool) -> None:
        if isinstance(self.folder, RemoteProgram):
            self.folder.kill(force)
        else:
            registry.kill(self.folder, force)

    def drain(self) -> None:
        """Return once all that the program has printed so far has been passed to the callback."""
        self._drained.clear()
        if not (self.exited or self.lost) and self._supervisor is not None and self._supervisor.send(wire.Drain()):
            self._drained.wait(DRAIN_SECONDS)

    def close_agent(self) -> None:
        """Stop being a client. The supervisor still reports the program's output and its end."""
        self._closed = True
        if (agent := self._agent) is not None:
            agent.close()

    def close(self) -> None:
        self.close_agent()
        if self._supervisor is not None:
            self._supervisor.close()

    def _set(self, status: Status) -> None:
        with self._lock:
            if not self.exited:
                if status.state in ("loading", "refused"):
                    self.exit_stop = None
                elif status.state != "running" and status.stop and status.stop.reason == "exit":
                    self.exit_stop = status.stop
                if status.serial != self.status.serial or status.state == "exited":
                    self.refusal = ""
                self.status = status
            if self.exited:
                self.lost = ""
        self._on_change()

    def _update(self, status: Status) -> None:
        old, stop = self._last_of_old_process, status.stop
        if stop and stop.reason == "exit" and stop.status is not None and not stop.message:
            stop = replace(stop, message=describe_end(wire.Ended(stop.status)))
        serial, revision = old.serial + status.serial, old.revision + status.revision
        state = "loading" if status.reconnect else status.state
        self._set(replace(status, state=state, serial=serial, revision=revision, stop=stop))

    def _set_exited(self, status: int | None, message: str) -> None:
        now = self.status
        stop = Stop(reason="exit", phase="done", step=now.step, status=status, message=message, rank=now.rank)
        self._set(replace(now, state="exited", serial=now.serial + 1, stop=stop))

    def _connect(self, name: Literal["agent", "supervisor"], incoming: object) -> Channel | None:
        if isinstance(self.folder, RemoteProgram):
            return self.folder.open(name, incoming)
        try:
            return wire.Channel(self.folder.connect(name), incoming, wire.REPLY_LIMIT)
        except (FileNotFoundError, ConnectionRefusedError):
            return None

    def _connect_agent(self, wait: bool) -> Channel | None:
        """With `wait`, keep trying while the process lives: it may not be listening yet. A host does so itself."""
        while not (self._closed or self.exited):
            channel = self._connect("agent", wire.Update | wire.Answer | wire.Goodbye | wire.Output)
            if channel or isinstance(self.folder, RemoteProgram):
                return channel
            if not (wait and (self.supervised or registry.process_lives(self.folder))):
                return None
            time.sleep(RETRY_SECONDS)
        return None

    def _follow_agent(self) -> None:
        goodbye, wait = None, True
        while channel := self._connect_agent(wait):
            before = self.status
            goodbye = self._read_agent(channel)
            wait = self.status.reconnect and self.status is not before
            if wait:
                goodbye, self._last_of_old_process = None, self.status
            elif self.lost:
                time.sleep(LOST_RETRY_SECONDS)
            elif goodbye or self.status is before:
                break
            # Otherwise the program may have dropped us because we did not read, as after Ctrl-Z. Try once more.
        self._agent_gone(goodbye)

    def _read_agent(self, channel: Channel) -> wire.Goodbye | None:
        channel.send(wire.Hello(wire.VERSION))
        if not self.lost:
            self._agent = channel
        if self._closed:
            channel.close()
        while (message := channel.receive()) is not None and not isinstance(message, wire.Goodbye):
            if isinstance(message, wire.Update):
                if self.lost:
                    self._regained(channel, message.status)
                self._update(message.status)
            elif isinstance(message, wire.Output):
                self._on_output(message)
            else:
                self._orders.pop(message.id, None)
                self._answered(message)
        channel.close()
        lost = "" if message or self.exited else _cut(channel)
        with self._lock:
            self._agent, unanswered = None, [*self._waiting, *self._overdue]
            changed, self.lost = lost != self.lost, lost
            if not lost:
                self._orders.clear()
        for number in unanswered:
            self._fail(number)
        if changed:
            self._on_change()
        return message

    def _regained(self, channel: Channel, now: Status) -> None:
        """Send what it missed while it was lost. An order that was on its way did not arrive if nothing has changed."""
        with self._lock:
            orders, self._orders, self._agent, self.lost = self._orders, {}, channel, ""
        missed = [request for request, then in orders.values() if then is None or _stamp(then) == _stamp(now)]
        moves = [request for request in missed if isinstance(request, Resume)]
        for request in missed:
            if not isinstance(request, Resume) or request is moves[-1]:  # A program takes one move at a time.
                self.send(request, insist=True)

    def _agent_gone(self, goodbye: wire.Goodbye | None) -> None:
        if goodbye and goodbye.reason:
            self._set(replace(self.status, state="refused", activity=goodbye.reason, serial=self.status.serial + 1))
        elif self.supervised or self._closed:
            return  # The supervisor will say how it ended, or nobody needs to know.
        elif self.exit_stop is not None:
            self._set_exited(self.exit_stop.status, self.exit_stop.message)
        elif goodbye:
            self.dismissed = True
            self._set_exited(0, "the program goes on")
        else:
            self._set_exited(None, "the program has gone")

    def _follow_supervisor(self) -> None:
        message, repeats = None, False
        while channel := self._supervisor:
            while (message := channel.receive()) is not None and not isinstance(message, wire.Ended):
                if isinstance(message, wire.Drain):
                    self._drained.set()
                    continue
                if repeats:
                    repeats = False
                    self._on_output(_REPEATED)
                self._on_output(message)
            if message or self._closed or not _cut(channel):
                break
            time.sleep(LOST_RETRY_SECONDS)
            self._supervisor, repeats = self._connect("supervisor", _FROM_SUPERVISOR), True
        if message is not None:
            self._set_exited(message.status, describe_end(message))
        elif not self._closed:
            self._set_exited(None, "the program's supervisor has gone")
        self._drained.set()
