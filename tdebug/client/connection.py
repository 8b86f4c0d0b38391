"""One program's sockets: its agent's, and its supervisor's if it has one."""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tdebug.protocol import wire
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Status, Stop
from tdebug.supervisor.relay import describe_end

Reply = TypeVar("Reply")


class Connection:
    """The callbacks run on this object's own threads."""

    def __init__(
        self, folder: ProgramFolder, changed: Callable[[], None], output: Callable[[wire.Output], None]
    ) -> None:
        self.folder, self._changed, self._output = folder, changed, output
        entry = folder.entry()
        self.status = Status(target=entry.target, kind=entry.kind) if entry else Status()
        self.dismissed = False  # The program asked the screen to close.
        self._agent: wire.Channel | None = None
        self._supervisor: wire.Channel | None = None
        self._waiting: dict[int, queue.SimpleQueue[wire.Answer | None]] = {}
        self._numbers = itertools.count()
        self._drained = threading.Event()
        self._lock = threading.Lock()
        self._closed = False

    def open(self) -> None:
        try:
            incoming = wire.Output | wire.Drain | wire.Ended
            self._supervisor = wire.Channel(self.folder.connect("supervisor"), incoming, wire.REPLY_LIMIT)
            threading.Thread(target=self._read_supervisor, args=(self._supervisor,), daemon=True).start()
        except (FileNotFoundError, ConnectionRefusedError):
            self._supervisor = None
        threading.Thread(target=self._read_agent, daemon=True).start()

    @property
    def supervised(self) -> bool:
        return self._supervisor is not None

    def ask(self, request: Request[Reply]) -> Reply:
        number, reply = next(self._numbers), queue.SimpleQueue[wire.Answer | None]()
        body = wire.encode(request)
        if len(body) > wire.REQUEST_LIMIT - 1024:
            raise Refusal("that command is over the limit of 1 MiB")
        with self._lock:
            agent = self._agent
            self._waiting[number] = reply
        sent = agent is not None and agent.send(wire.Ask(number, type(request).__name__, msgspec.Raw(body)))
        answer = reply.get() if sent else None
        del self._waiting[number]
        if answer is None:
            raise Refusal(
                "the program has not started yet" if self.status.state == "loading" else "the program has ended"
            )
        if answer.error is not None:
            raise Refusal(answer.error)
        result: Reply = msgspec.msgpack.decode(answer.result, type=request.reply_type())
        return result

    def tell_supervisor(self, message: wire.Input | wire.Resize | wire.Terminate) -> bool:
        return self._supervisor is not None and self._supervisor.send(message)

    def drain(self) -> None:
        """Return once all that the program has printed so far has been passed to the callback."""
        self._drained.clear()
        if self.status.state != "exited" and self._supervisor is not None and self._supervisor.send(wire.Drain()):
            self._drained.wait(5)

    def close(self) -> None:
        self._closed = True
        for channel in (self._agent, self._supervisor):
            if channel is not None:
                channel.close()

    def _set(self, status: Status) -> None:
        with self._lock:
            if self.status.state != "exited":
                self.status = status
        self._changed()

    def _exited(self, status: int | None, message: str) -> None:
        now = self.status
        stop = Stop(reason="exit", phase="done", step=now.step, status=status, message=message, rank=now.rank)
        self._set(replace(now, state="exited", serial=now.serial + 1, stop=stop))

    def _connect(self) -> wire.Channel | None:
        while not self._closed and self.status.state != "exited":
            try:
                incoming = wire.Update | wire.Answer | wire.Goodbye | wire.Output
                return wire.Channel(self.folder.connect("agent"), incoming, wire.REPLY_LIMIT)
            except (FileNotFoundError, ConnectionRefusedError):  # It has yet to listen.
                if not (self.supervised or os.path.exists(self.folder.path)):
                    break
                time.sleep(0.01)
        return None

    def _read_agent(self) -> None:
        channel = self._agent = self._connect()
        message: Any = None
        if channel is not None and channel.send(wire.Hello(wire.VERSION)):
            while (message := channel.receive()) is not None and not isinstance(message, wire.Goodbye):
                if isinstance(message, wire.Update):
                    self._set(message.status)
                elif isinstance(message, wire.Output):
                    self._output(message)
                elif reply := self._waiting.get(message.id):
                    reply.put(message)
        with self._lock:
            self._agent = None
            for reply in list(self._waiting.values()):
                reply.put(None)
        if isinstance(message, wire.Goodbye) and message.reason:
            self._set(replace(self.status, state="refused", activity=message.reason, serial=self.status.serial + 1))
        elif not self.supervised and not self._closed:
            self.dismissed = message is not None and self.status.state != "exited"
            self._exited(
                0 if self.dismissed else None, "the program goes on" if self.dismissed else "the program has gone"
            )

    def _read_supervisor(self, channel: wire.Channel) -> None:
        while (message := channel.receive()) is not None and not isinstance(message, wire.Ended):
            if isinstance(message, wire.Drain):
                self._drained.set()
            else:
                self._output(message)
        if message is not None:
            self._exited(message.status, describe_end(message))
        elif not self._closed:
            self._exited(None, "the program's supervisor has gone")
        self._drained.set()
