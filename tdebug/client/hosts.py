"""Programs on other machines. All of a machine's share one ssh process, which is started again if it is cut."""

import itertools
import os
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tdebug.client import ssh
from tdebug.protocol import tunnel, wire
from tdebug.protocol.folders import ProgramEntry
from tdebug.protocol.options import Refusal

LONGEST_PAUSE = 15  # Between tries to reach a host again.


class Stream:
    """Stands for a `wire.Channel` to a socket on the host."""

    def __init__(self, link: wire.Channel, number: int, incoming: Any) -> None:
        self._link, self._number, self._decoder = link, number, msgspec.msgpack.Decoder(incoming)
        self.inbox = queue.SimpleQueue[msgspec.Raw | None]()
        self.cut = ""  # Why, if it was the way to the host that ended it.

    def send(self, message: msgspec.Struct) -> bool:
        return self._link.send(tunnel.Packet(self._number, msgspec.Raw(wire.encode(message))))

    def receive(self) -> Any:
        try:
            return None if (message := self.inbox.get()) is None else self._decoder.decode(message)
        except msgspec.DecodeError:
            return None

    def close(self) -> None:
        self._link.send(tunnel.Close(self._number))
        self.inbox.put(None)


class Host:
    """Any thread may call it. It lasts as long as the front end, whose exit closes the stdin of ssh."""

    def __init__(self, name: str, prompt: bool = False) -> None:
        self.name, self._link = name, ssh.Link(name, prompt)
        self.entries = {entry.id: replace(entry, host=name) for entry in self._link.listing.entries}
        self.supervised = self._link.listing.supervised
        self._streams: dict[int, Stream] = {}
        self._numbers = itertools.count()
        self._cut = ""
        self._lock = threading.Lock()
        for work in (self._follow, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: msgspec.Struct) -> None:
        self._link.channel.send(message)

    def open(self, program: str, name: Literal["agent", "supervisor"], incoming: Any) -> Stream:
        """It does not wait for the host. While that is lost, the stream is cut from the start."""
        with self._lock:
            number, channel = next(self._numbers), self._link.channel
            stream = Stream(channel, number, incoming)
            if self._cut:
                stream.cut = self._cut
                stream.inbox.put(None)
                return stream
            self._streams[number] = stream
        channel.send(tunnel.Open(number, program, name))
        return stream

    def _beat(self) -> None:
        while True:
            time.sleep(tunnel.BEAT_SECONDS)
            self.send(tunnel.Beat())

    def _follow(self) -> None:
        while True:
            while (message := self._link.channel.receive()) is not None:
                if isinstance(message, tunnel.Packet) and (stream := self._streams.get(message.stream)):
                    stream.inbox.put(message.message)
                elif isinstance(message, tunnel.Close) and (stream := self._streams.pop(message.stream, None)):
                    stream.inbox.put(None)
            with self._lock:
                streams, self._streams, self._cut = self._streams, {}, f"the connection to {self.name} was cut"
            self._link.close()
            for stream in streams.values():
                stream.cut = self._cut
                stream.inbox.put(None)
            self._reach_again()

    def _reach_again(self) -> None:
        pause = 0.5
        while True:
            time.sleep(pause)
            try:
                link = ssh.Link(self.name)
            except Refusal as refusal:
                self._cut, pause = str(refusal), min(2 * pause, LONGEST_PAUSE)
            else:
                with self._lock:
                    self._link, self._cut = link, ""
                return


@dataclass(frozen=True)
class RemoteProgram:
    """Stands for a `ProgramFolder` on the host."""

    host: Host
    id: str

    def entry(self) -> ProgramEntry:
        """As it was when the host was first reached."""
        unlisted = ProgramEntry(id=self.id, pid=0, target="", state="loading", host=self.host.name)
        return self.host.entries.get(self.id, unlisted)

    def sibling(self, name: str) -> "RemoteProgram":
        return RemoteProgram(self.host, name)

    def open(self, name: Literal["agent", "supervisor"], incoming: Any) -> Stream | None:
        listens = name == "agent" or self.id in self.host.supervised
        return self.host.open(self.id, name, incoming) if listens else None

    def kill(self, force: bool) -> None:
        self.host.send(tunnel.Kill(self.id, force))


def reach(names: list[str]) -> tuple[list[RemoteProgram], list[str]]:
    """The programs of these hosts, and the reason for each host that could not be reached."""
    names = list(dict.fromkeys(names))
    for name in names:
        ssh.check_name(name)
    programs: dict[tuple[str, int], RemoteProgram] = {}
    reasons = []
    for host in _hosts(names):
        if isinstance(host, Refusal):
            reasons.append(str(host))
            continue
        for entry in host.entries.values():
            programs.setdefault((entry.id, entry.pid), RemoteProgram(host, entry.id))  # Two names may mean one machine.
    return list(programs.values()), reasons


def _hosts(names: list[str]) -> Iterator[Host | Refusal]:
    """All are tried at once. Those that need the keyboard then take turns."""

    def attempt(name: str, prompt: bool = False) -> Host | Refusal:
        try:
            return Host(name, prompt)
        except Refusal as refusal:
            return refusal

    for name, host in zip(names, ThreadPoolExecutor(len(names)).map(attempt, names)):
        yield attempt(name, prompt=True) if isinstance(host, ssh.NeedsPrompt) and os.isatty(0) else host
