"""The program's end of the socket. No client, however slow or ill-formed, can block or break the program."""

import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from tdebug.protocol import requests, wire
from tdebug.protocol.folders import ProgramEntry, ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Request
from tdebug.protocol.views import Status

CLIENT_LIMIT = 16
BACKLOG_LIMIT = 256
GREETING_SECONDS = 10
ARRIVAL_SECONDS = 60
TICK_SECONDS = 0.25
# These are answered at once, on the client's thread, even while the program runs.
_URGENT = (
    requests.Interrupt,
    requests.Conclude,
    requests.Quit,
    requests.AddBreakpoint,
    requests.ChangeBreakpoints,
    requests.Catch,
    requests.ReadStacks,
    requests.ReadCurves,
    requests.ReadLayers,
    requests.ReadRecoverable,
    requests.DropUpdateLater,
)


class Client:
    def __init__(self, connection: socket.socket) -> None:
        self.channel = wire.Channel(connection, wire.Hello | wire.Ask, wire.REQUEST_LIMIT)
        self._outbox: queue.Queue[Any] = queue.Queue()
        self.greeted = False
        self.writer = threading.Thread(target=self._write, name="tdebug-writer", daemon=True)
        self.writer.start()

    def greeting(self) -> Any:
        try:
            self.channel.socket.settimeout(GREETING_SECONDS)
            hello = self.channel.receive()
            self.channel.socket.settimeout(None)
        except OSError:  # The server has hung up meanwhile.
            return None
        return hello

    def send(self, message: Any) -> None:
        """None closes the connection once all before it has gone."""
        if self._outbox.qsize() > BACKLOG_LIMIT:
            self.channel.close()
        self._outbox.put(message)

    def _write(self) -> None:
        while (message := self._outbox.get()) is not None and self.channel.send(message):
            pass
        self.channel.close()


class Job:
    def __init__(self, request: Request[Any], client: Client, number: int) -> None:
        self.request, self.client, self._number = request, client, number

    def run(self, handler: Callable[[Request[Any]], Any]) -> None:
        try:
            answer = wire.Answer(self._number, msgspec.Raw(wire.encode(handler(self.request))))
        except Refusal as refusal:
            answer = wire.Answer(self._number, error=str(refusal))
        except Exception as error:  # noqa: BLE001 - our own fault goes to the user, and must not end their program.
            answer = wire.Answer(self._number, error=f"internal error in tdebug: {describe_fault(error)}")
        self.client.send(answer)


def describe_fault(error: BaseException) -> str:
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    place = f" at {step.tb_frame.f_code.co_filename}:{step.tb_lineno}" if step else ""
    return f"{type(error).__name__}: {error}{place}"


def _forget_all() -> None:
    for server in _servers:
        server.forget()


_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_all)


def not_now(request: Request[Any]) -> None:
    raise Refusal("the program is not paused (Ctrl-C pauses it)")


class Server:
    def __init__(
        self, folder: ProgramFolder, status: Status, urgent: Callable[[Request[Any]], Any], group: str = ""
    ) -> None:
        self.folder, self.status, self.group = folder, status, group
        self._urgent = urgent
        self.on_tick: list[Callable[[], None]] = []
        self.alone_since: float | None = time.monotonic()
        self._clients: list[Client] = []
        self._jobs: queue.Queue[Job | None] = queue.Queue()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._listener = folder.listen("agent")
        self._announced: ProgramEntry | None = None
        self.publish()
        for work in (self._accept, self._tick):
            threading.Thread(target=work, name="tdebug", daemon=True).start()
        _servers.add(self)

    @property
    def has_clients(self) -> bool:
        return self.alone_since is None

    def expect_client(self) -> None:
        """One has been started, so the time alone does not count yet."""
        with self._lock:
            if self.alone_since is not None:
                self.alone_since = time.monotonic() + ARRIVAL_SECONDS

    def answer_urgent_with(self, handler: Callable[[Request[Any]], Any]) -> None:
        self._urgent = handler

    def publish(self, **changes: Any) -> None:
        with self._lock:
            status = self.status = replace(self.status, **changes)
            meeting = "" if status.rank is None else f"{os.environ.get('MASTER_PORT')}-{status.target}"
            entry = ProgramEntry(id=self.folder.id, pid=os.getpid(), target=status.target, state=status.state)
            entry = replace(entry, kind=status.kind, rank=status.rank, group=self.group, meeting=meeting)
            if entry != self._announced:
                self._announced = entry
                self.folder.announce(entry)
            self.broadcast(wire.Update(status))
            while status.state not in ("paused", "refused") and not self._jobs.empty():
                if job := self._jobs.get():
                    job.run(not_now)

    def broadcast(self, message: Any) -> None:
        for client in list(self._clients):
            if client.greeted:
                client.send(message)

    def next_job(self, timeout: float | None = None) -> Job | None:
        try:
            return self._jobs.get(timeout=timeout)
        except queue.Empty:
            return None

    def wake(self) -> None:
        """Make `next_job` return None."""
        self._jobs.put(None)

    def post(self, job: Job) -> None:
        with self._lock:
            if self.status.state in ("paused", "refused"):
                self._jobs.put(job)
            else:
                job.run(not_now)

    def dismiss(self) -> None:
        """Send what is waiting to be sent, and hang up on every client."""
        for client in list(self._clients):
            client.send(wire.Goodbye(""))
            client.send(None)
            client.writer.join(2)

    def close(self) -> None:
        self._closed.set()
        self.dismiss()
        wire.Channel(self._listener, None, 0).close()

    def forget(self) -> None:
        """In a forked child: close, without shutting down, what is still the parent's."""
        self._listener.close()
        for client in self._clients:
            client.channel.socket.close()
        self._clients, self._lock = [], threading.RLock()

    def _tick(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            for work in list(self.on_tick):
                work()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Closed, or out of descriptors for now.
                self._closed.wait(TICK_SECONDS)
                continue
            if len(self._clients) >= CLIENT_LIMIT or not wire.same_user(connection):
                connection.close()
                continue
            client = Client(connection)
            self._clients.append(client)
            threading.Thread(target=self._read, args=(client,), name="tdebug-reader", daemon=True).start()

    def _read(self, client: Client) -> None:
        hello = client.greeting()
        if hello == wire.Hello(wire.VERSION):
            with self._lock:
                client.greeted, self.alone_since = True, None
                client.send(wire.Update(self.status))
            while isinstance(ask := client.channel.receive(), wire.Ask):
                self._take(ask, client)
        elif isinstance(hello, wire.Hello):
            client.send(wire.Goodbye("that program was started by another version of tdebug; attach with the same one"))
        client.send(None)
        with self._lock:
            self._clients.remove(client)
            if self.alone_since is None and not any(other.greeted for other in self._clients):
                self.alone_since = time.monotonic()
                self.wake()

    def _take(self, ask: wire.Ask, client: Client) -> None:
        try:
            request = msgspec.msgpack.decode(ask.request, type=requests.REQUESTS[ask.name])
        except (KeyError, msgspec.DecodeError, UnicodeDecodeError):
            client.send(wire.Answer(ask.id, error=f"not a valid request: {ask.name[:40]!r}"))
            return
        job = Job(request, client, ask.id)
        if isinstance(request, _URGENT):
            job.run(self._urgent)
        else:
            self.post(job)
