"""A client against an agent that the test plays, over a real socket."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tdebug.client.debuggee import Debuggee
from tdebug.protocol import requests, wire
from tdebug.protocol.folders import ProgramEntry, ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Status, Stop
from tests.support import eventually

EXIT = Stop(reason="exit", phase="done", status=3)


def paused(serial, module="", stop=None, **fields):
    stop = stop or Stop(reason="step", phase="forward", module=module)
    return wire.Update(Status(state="paused", kind="run", serial=serial, revision=serial, stop=stop, **fields))


def accept(folder):
    (folder.path / "agent").unlink(missing_ok=True)
    with folder.listen("agent") as listener:
        listener.settimeout(60)
        agent = wire.Channel(listener.accept()[0], wire.Hello | wire.Ask, wire.REQUEST_LIMIT)
    assert agent.receive() == wire.Hello(wire.VERSION)
    return agent


@pytest.fixture
def program():
    folder = ProgramFolder.create()
    folder.announce(ProgramEntry(id=folder.id, pid=os.getpid(), target="train.py", state="loading"))
    debuggee = Debuggee([folder])
    debuggee.open()
    agent = accept(folder)
    agent.send(paused(7, "old"))
    assert debuggee.wait(timeout=60)
    yield folder, agent, debuggee
    agent.close()
    debuggee.close()


@pytest.mark.parametrize("last_stop", [None, EXIT])
def test_a_restart_in_a_new_process_is_followed(program, last_stop):
    folder, old, debuggee = program
    old.send(paused(8, "old", last_stop))
    assert debuggee.wait([7], 60)
    with ThreadPoolExecutor() as pool:
        restarted = pool.submit(debuggee.resume, requests.Restart(), 60)
        old.send(wire.Answer(old.receive().id))
        old.send(paused(8, "old", last_stop, reconnect=True))
        old.close()
        new = accept(folder)
        assert debuggee.status.state == "loading" and not restarted.done()
        new.send(paused(1, "new"))
        assert restarted.result()
    status = debuggee.status
    assert (status.stop.module, status.serial, status.revision, debuggee.ended) == ("new", 9, 9, False)
    new.close()


def test_an_ended_script_stays_open_and_keeps_its_status(program):
    _, agent, debuggee = program
    agent.send(paused(8, stop=EXIT))
    assert debuggee.wait([7], 60) and debuggee.ended and not debuggee.current.exited
    agent.send(paused(9, "in history"))
    assert debuggee.wait([8], 60) and debuggee.ended
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(debuggee.end)
        assert agent.receive().name == "Quit"
        agent.close()
        ending.result()
    assert debuggee.current.exited and debuggee.exit_status == 3


def test_a_program_that_vanishes_has_no_known_status(program):
    _, agent, debuggee = program
    agent.close()
    eventually(lambda: debuggee.current.exited)
    assert debuggee.exit_status is None
    with pytest.raises(Refusal, match="has ended"):
        debuggee.ask(requests.Stack())
