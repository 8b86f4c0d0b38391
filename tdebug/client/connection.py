"""One program's sockets: its agent's, and its supervisor's if it has one."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Status, Stop
from tdebug.supervisor.registry import process_lives
from tdebug.supervisor.relay import describe_end

Reply = TypeVar("Reply")
DRAIN_SECONDS = 5
RETRY_SECONDS = 0.01
SLOW = "slow: it has not answered yet"


def reply_to(request: Request[Reply], answer: wire.Answer) -> Reply | Refusal:
    if answer.error is not None:
        return Refusal(answer.error)
    result: Reply = msgspec.msgpack.decode(answer.result, type=request.reply_type())
    return result


class Connection:
    """Any thread may call it. The callbacks run on its own threads.

    `status.serial` and `status.revision` only go up, even when the program starts a new process.
    """

    def __init__(
        self, folder: ProgramFolder, on_change: Callable[[], None], on_output: Callable[[wire.Output], None]
    ) -> None:
        self.folder, self._on_change, self._on_output = folder, on_change, on_output
        entry = folder.entry()
        self.status = Status(target=entry.target, kind=entry.kind) if entry else Status()
        self.exit_stop: Stop | None = None  # How the program ended, once it has.
        self.dismissed = False  # The program asked the screen to close.
        self._last_of_old_process = Status()
        self._agent: wire.Channel | None = None
        self._supervisor: wire.Channel | None = None
        self._waiting: dict[int, Future[wire.Answer]] = {}
        self._overdue: set[int] = set()
        self._numbers = itertools.count()
        self._drained = threading.Event()
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        self._supervisor = self._connect("supervisor", wire.Output | wire.Drain | wire.Ended)
        if self._supervisor is not None:
            threading.Thread(target=self._read_supervisor, args=(self._supervisor,), daemon=True).start()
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

    def ask(self, request: Request[Reply]) -> Reply:
        reply = Refusal(SLOW) if self.slow else reply_to(request, self.send(request).result())
        if isinstance(reply, Refusal):
            raise reply
        return reply

    def send(self, request: Request[Any]) -> Future[wire.Answer]:
        """Ask without waiting."""
        number, answer = next(self._numbers), Future[wire.Answer]()
        body = wire.encode(request)
        if len(body) > wire.REQUEST_LIMIT - 1024:
            raise Refusal("that command is over the limit of 1 MiB")
        with self._lock:
            agent = self._agent
            self._waiting[number] = answer
        if agent is None or not agent.send(wire.Ask(number, type(request).__name__, msgspec.Raw(body))):
            self._answered(wire.Answer(number, error=self._absence()))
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

    def _absence(self) -> str:
        return "the program has not started yet" if self.status.state == "loading" else "the program has ended"

    def tell_supervisor(self, message: wire.Input | wire.Resize | wire.Terminate) -> bool:
        return self._supervisor is not None and self._supervisor.send(message)

    def drain(self) -> None:
        """Return once all that the program has printed so far has been passed to the callback."""
        self._drained.clear()
        if not self.exited and self._supervisor is not None and self._supervisor.send(wire.Drain()):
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
                self.status = status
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

    def _connect(self, name: str, incoming: object) -> wire.Channel | None:
        try:
            return wire.Channel(self.folder.connect(name), incoming, wire.REPLY_LIMIT)
        except (FileNotFoundError, ConnectionRefusedError):
            return None

    def _connect_agent(self, wait: bool) -> wire.Channel | None:
        """With `wait`, keep trying while the process lives: it may not be listening yet."""
        while not (self._closed or self.exited):
            channel = self._connect("agent", wire.Update | wire.Answer | wire.Goodbye | wire.Output)
            if channel or not (wait and (self.supervised or process_lives(self.folder))):
                return channel
            time.sleep(RETRY_SECONDS)
        return None

    def _follow_agent(self) -> None:
        goodbye, wait = None, True
        while channel := self._connect_agent(wait):
            before = self.status
            goodbye = self._read_agent(channel)
            wait = self.status.reconnect
            if wait:
                goodbye, self._last_of_old_process = None, self.status
            elif goodbye or self.status is before:
                break
            # Otherwise the program may have dropped us because we did not read, as after Ctrl-Z. Try once more.
        self._agent_gone(goodbye)

    def _read_agent(self, channel: wire.Channel) -> wire.Goodbye | None:
        message = None
        if channel.send(wire.Hello(wire.VERSION)):
            self._agent = channel
            while (message := channel.receive()) is not None and not isinstance(message, wire.Goodbye):
                if isinstance(message, wire.Update):
                    self._update(message.status)
                elif isinstance(message, wire.Output):
                    self._on_output(message)
                else:
                    self._answered(message)
        channel.close()
        with self._lock:
            self._agent, unanswered = None, [*self._waiting, *self._overdue]
        for number in unanswered:
            self._answered(wire.Answer(number, error=self._absence()))
        return message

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

    def _read_supervisor(self, channel: wire.Channel) -> None:
        while (message := channel.receive()) is not None and not isinstance(message, wire.Ended):
            if isinstance(message, wire.Drain):
                self._drained.set()
            else:
                self._on_output(message)
        if message is not None:
            self._set_exited(message.status, describe_end(message))
        elif not self._closed:
            self._set_exited(None, "the program's supervisor has gone")
        self._drained.set()
