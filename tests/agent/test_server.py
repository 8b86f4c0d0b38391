"""Who can connect, and what a client cannot do to the program."""

import os
import random
import socket
import stat
import struct
import subprocess
import sys

import msgspec
import pytest

from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests, wire
from tdebug.protocol.folders import home
from tdebug.protocol.options import Refusal
from tests.models import Net, image
from tests.support import require


def framed(message):
    body = message if isinstance(message, bytes) else wire.encode(message)
    return struct.pack("!I", len(body)) + body


def test_bad_messages_and_second_clients_do_no_harm(debug):
    run, hello = debug(Net(), image()), framed(wire.Hello(wire.VERSION))
    nonsense = [
        b"GET / HTTP/1.1\r\n\r\n",
        hello + struct.pack("!I", 1 << 31),
        hello + framed(b"\xc1\xff"),
        hello[:-2],
        hello + framed(wire.Ask(1, "Absent", msgspec.Raw(b"\xc0"))),
        hello + framed(wire.Ask(1, "Resume", msgspec.Raw(b"\x01"))),
        hello + framed(random.Random(0).randbytes(999)),
        hello + framed(b"\x91" * 100_000),
    ]
    idle = [run.session.program.folder.connect("agent") for _ in nonsense]
    for connection, data in zip(idle, nonsense):
        connection.sendall(data)
    second = Debuggee([run.session.program.folder])
    second.open()
    second.wait()
    second.resume(requests.Resume("layer"), 60)
    second.close()
    assert run.value("name") == "stem" and run.finish()["phase"] == "done"
    for connection in idle:
        connection.close()


def test_another_version_is_told_so(debug):
    channel = wire.Channel(debug(Net(), image()).session.program.folder.connect("agent"), wire.Goodbye, 1 << 20)
    channel.send(wire.Hello(wire.VERSION + 1))
    assert "another version" in channel.receive().reason
    channel.close()


def test_the_folder_must_be_private():
    assert stat.S_IMODE(home().stat().st_mode) == 0o700
    home().chmod(0o755)
    with pytest.raises(Refusal, match="only you can enter"):
        home()


def test_another_user_is_refused(debug):
    require(os.geteuid() == 0, "only root can become another user")
    place = debug(Net(), image()).session.program.folder
    stranger = f"""
import os, socket
connection = socket.socket(socket.AF_UNIX)
os.seteuid(int(input()))
try:
    connection.connect({str(place.path / "agent")!r})
    connection.sendall({framed(wire.Hello(wire.VERSION))!r})
    print("answered" if connection.recv(99) else "hung up")
except PermissionError:
    print("shut out")
except ConnectionError:
    print("hung up")
"""

    def attempt(uid):
        return subprocess.run([sys.executable, "-c", stranger], input=str(uid), capture_output=True, text=True).stdout

    assert attempt(65534) == "shut out\n"
    for path in (place.path.parent, place.path, place.path / "agent"):
        path.chmod(0o777)
    assert (attempt(65534), attempt(0)) == ("hung up\n", "answered\n")
    assert place.connect("agent").family == socket.AF_UNIX
