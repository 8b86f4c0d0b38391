"""A client against an agent that the test plays, over a real socket."""

import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import by_place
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
    assert debuggee.wait({debuggee.current: 7}, 60)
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
    assert debuggee.wait({debuggee.current: 7}, 60) and debuggee.ended and not debuggee.current.exited
    agent.send(paused(9, "in history"))
    assert debuggee.wait({debuggee.current: 8}, 60) and debuggee.ended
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


@pytest.fixture
def job():
    folders = [ProgramFolder.create() for _ in range(4)]
    for folder in folders:
        folder.announce(ProgramEntry(id=folder.id, pid=os.getpid(), target="train.py", state="loading"))
    debuggee = Debuggee(folders)
    debuggee.open()
    agents = [accept(folder) for folder in folders]
    for rank, agent in enumerate(agents):
        agent.send(paused(1, "stem", rank=rank))
    eventually(lambda: all(rank.status.state == "paused" for rank in debuggee.ranks))
    yield agents, debuggee
    for agent in agents:
        agent.close()
    debuggee.close()


def test_each_rank_gives_its_reply_or_the_reason_for_none(job):
    agents, debuggee = job
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(debuggee.ask_each, requests.HasVariable("x", None), 3)
        numbers = [agent.receive().id for agent in agents]  # All are asked before any has answered.
        agents[1].send(wire.Answer(numbers[1], msgspec.Raw(wire.encode(True))))
        agents[2].send(wire.Answer(numbers[2], error="not here"))
        agents[3].close()
        found = [str(reply) for reply in asking.result().values()]
    assert found == ["slow: it has not answered yet", "True", "not here", "the program has ended"]
    assert [rank.slow for rank in debuggee.ranks] == [True, False, False, False]
    agents[0].send(wire.Answer(numbers[0]))
    eventually(lambda: not debuggee.ranks[0].slow)


@pytest.mark.parametrize("wait", [Debuggee.wait, Debuggee.wait_until_loaded])
def test_a_rank_that_is_stuck_from_the_start_does_not_hide_the_others(wait):
    folders = [ProgramFolder.create() for _ in range(2)]
    for rank, folder in enumerate(folders):
        folder.announce(ProgramEntry(id=folder.id, pid=os.getpid(), target="train.py", state="running", rank=rank))
    debuggee = Debuggee(folders)
    debuggee.open()
    stuck, other = map(accept, folders)
    other.send(paused(1, "stem", rank=1))
    wait(debuggee)
    assert debuggee.status.rank == 1 and [place.position for place in by_place(debuggee.ranks)][0] == "connecting"
    assert str(debuggee.ask_each(requests.Stack(), 0)[debuggee.ranks[0]]).startswith("slow")
    for each in (debuggee, stuck, other):
        each.close()
