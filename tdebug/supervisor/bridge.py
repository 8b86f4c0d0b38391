"""The far end of `--host`: it joins this machine's sockets to its own stdin and stdout, which ssh carries."""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw

from tdebug.protocol import tunnel, wire
from tdebug.protocol.folders import ProgramFolder, home
from tdebug.supervisor import registry

SILENCE_SECONDS = 60  # Then it leaves, or the programs would wait for a client that has gone.
RETRY_SECONDS = 0.05


def serve() -> int:
    entries = registry.alive()
    folders = {entry.id: ProgramFolder(home() / entry.id) for entry in entries}
    supervised = [name for name, folder in folders.items() if (folder.path / "supervisor").exists()]
    link = wire.Channel(
        _stdio(), tunnel.Open | tunnel.Packet | tunnel.Close | tunnel.Kill | tunnel.Beat, wire.REPLY_LIMIT
    )
    link.send(tunnel.Listing(entries, supervised))
    inboxes: dict[int, queue.SimpleQueue[Raw | None]] = {}  # So that a stopped program holds up no other.
    while (message := link.receive()) is not None:
        if isinstance(message, tunnel.Beat):
            link.send(message)
        elif isinstance(message, tunnel.Open):
            inboxes[message.stream] = queue.SimpleQueue()
            _start(_carry, link, message, inboxes[message.stream])
        elif isinstance(message, tunnel.Kill):
            registry.kill(ProgramFolder(home() / message.program), message.force)
        elif inbox := inboxes.get(message.stream):
            inbox.put(message.message if isinstance(message, tunnel.Packet) else None)
    return 0


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _stdio() -> socket.socket:
    """A channel needs a socket, and sshd may give pipes."""

    def copy(source: int, sink: int) -> None:
        with suppress(OSError), open(sink, "wb", closefd=False) as file:
            while data := os.read(source, 1 << 16):
                file.write(data)
                file.flush()
        ours.shutdown(socket.SHUT_RD)

    ours, other = socket.socketpair()
    ours.settimeout(SILENCE_SECONDS)
    end = other.detach()
    _start(copy, 0, end)
    _start(copy, end, 1)
    return ours


def _connect(wanted: tunnel.Open) -> wire.Channel | None:
    folder = ProgramFolder(home() / wanted.program)
    while True:
        with suppress(OSError):
            return wire.Channel(folder.connect(wanted.name), Raw, wire.REPLY_LIMIT)
        if not registry.process_lives(folder):
            return None
        time.sleep(RETRY_SECONDS)


def _carry(link: wire.Channel, wanted: tunnel.Open, inbox: "queue.SimpleQueue[Raw | None]") -> None:
    def write(channel: wire.Channel) -> None:
        while (message := inbox.get()) is not None:
            channel.send(message)
        channel.close()

    if channel := _connect(wanted):
        _start(write, channel)
        while (message := channel.receive()) is not None:
            link.send(tunnel.Packet(wanted.stream, message))
        inbox.put(None)
    link.send(tunnel.Close(wanted.stream))
