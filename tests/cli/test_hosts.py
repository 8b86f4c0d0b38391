"""Several machines in one screen. Each is an sshd on loopback, with a socket folder of its own."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import tdebug as package
from tdebug.agent.process.server import Server
from tdebug.protocol import requests
from tdebug.protocol.folders import ProgramEntry, ProgramFolder
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Status, Stop
from tdebug.supervisor import registry
from tests.cli.test_run import BAD_SAMPLE, FINGERPRINT, fingerprints
from tests.sshd import free_port, machines
from tests.support import TDEBUG, commands, eventually, replies, tdebug, write
from tests.terminal import Terminal

BOTH = ["--host", "a", "--host", "b"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, host, *words):
        environment = os.environ | {"TDEBUG_DIR": str(self.folder / host), "GLOO_SOCKET_IFNAME": "lo"}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.started.append(subprocess.Popen(list(map(str, words)), env=environment, text=True, **streams))
        return self.started[-1]

    def states(self):
        entries = [ProgramFolder(path).entry() for host in "ab" for path in (self.folder / host).iterdir()]
        return [entry.state for entry in entries if entry]

    def cut(self, terminal, host):
        """Kill the front end's one ssh to this host, which then lets nobody in until `mend`."""
        (self.folder / f"{host}.keys").rename(self.folder / "away")
        (ssh,) = (each for each in psutil.Process(terminal.process.pid).children() if host in each.cmdline())
        ssh.kill()

    def mend(self, host):
        (self.folder / "away").rename(self.folder / f"{host}.keys")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    settings = {"bare": "ForceCommand no-such-tdebug", "old": "ForceCommand echo Welcome; echo tdebug 0.0.1"}
    for host in "ab":
        (tmp_path / host).mkdir(mode=0o700)
        settings[host] = f"SetEnv TDEBUG_DIR={tmp_path / host} PYTHONPATH={Path(package.__file__).parent.parent}"
    with machines(tmp_path, **settings) as ssh:
        monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
        yield (cluster := Cluster(tmp_path))
    for process in cluster.started:
        process.terminate()
        process.communicate()


def test_a_job_on_two_nodes_is_stepped_and_diagnosed_from_one_screen(cluster, tmp_path):
    script, port = write(tmp_path / "ranks.py", FINGERPRINT + BAD_SAMPLE), free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    plain = cluster.start("a", *torchrun, "--nproc-per-node=2", script, "nan", "rollback")
    wanted = fingerprints(plain.communicate(timeout=300)[0])
    watched = ["-m", "tdebug", "run", "--keep-every", "10", script, "nan"]
    nodes = [cluster.start(host, *torchrun, "--nnodes=2", f"--node-rank={n}", *watched) for n, host in enumerate("ab")]
    eventually(lambda: cluster.states() == ["paused"] * 2, 300)
    listed = json.loads(tdebug("ls", "--json", *BOTH).stdout)
    assert [(each["host"], each["rank"]) for each in listed] == [("a", 0), ("b", 1)] and not registry.alive()
    (alone,) = replies(tdebug("attach", "--host", "a", *commands("skipstep")))
    assert "only 1 of the 2 ranks" in alone["error"]

    with Terminal("attach", listed[1]["id"], *BOTH) as terminal:
        terminal.see("paused before", "ranks 0-1").press(" ").see("after module.0")
        terminal.command("rank", "ranks 0-1  after module.0  forward  step 0  on a, b")
        cluster.cut(terminal, "b")
        terminal.see("ranks 0 1 lost", "rank 1 lost, trying again: cannot reach b")
        terminal.command("skipstep", "nothing was changed; rank 1: lost")
        terminal.command("tbreak module.2", "1 after module.2").press("c").see("paused after module.2", "1 lost")
        cluster.mend("b")
        terminal.until(lambda: "ranks 0-1" in terminal.screen.display[0] and "rank 1 lost" not in terminal.text)
        terminal.command("rank", "ranks 0-1  after module.2")  # It was given the breakpoint and the move.
        terminal.press("c").see("1!", "step 30", "already held NaN at [5, 0]")
        terminal.command(f"dump x {tmp_path}/x.pt", "on b: wrote").command("rollback 25", "step 20")
        terminal.press("c").see("ranks 0-1✗", "exited with status 0")
        assert terminal.press("q").ends() == 0
    assert len(wanted) == 2 and fingerprints("".join(node.communicate(timeout=100)[0] for node in nodes)) == wanted


class Rank:
    """A real server with no program behind it. Each move takes it to the next block."""

    def __init__(self, home, number):
        (folder := home / f"{number:06}").mkdir()
        self.number, self.awake, self.refuses = number, threading.Event(), False
        status = Status(kind="run", target="train.py", rank=number)
        self.server = Server(ProgramFolder(folder), status, self.answer, "job")
        self.awake.set()
        self.move()
        threading.Thread(target=self.serve, daemon=True).start()

    def move(self):
        serial = self.server.status.serial + 1
        stop = Stop(reason="step", phase="forward", module=f"blocks.{serial}", call=0, rank=self.number)
        self.server.publish(state="paused", serial=serial, stop=stop)

    def answer(self, request):
        self.awake.wait()
        if self.refuses or not isinstance(request, requests.Resume):
            raise Refusal("it will not")
        self.move()

    def serve(self):
        while self.server.status.state != "exited":
            if job := self.server.next_job():
                job.run(self.answer)

    def close(self):
        self.awake.set()
        self.server.publish(state="exited")
        self.server.wake()
        self.server.close()


@pytest.fixture
def many(cluster):
    ranks = [Rank(cluster.folder / "ab"[number // 32], number) for number in range(64)]
    yield ranks
    for rank in ranks:
        rank.close()


def test_sixty_four_ranks_are_grouped_and_none_holds_up_the_rest(cluster, many):
    many[0].awake.clear()
    many[40].refuses = True
    done = tdebug("attach", *BOTH, "--host", "old", "--batch", "-c", "next", "-c", "rank")
    assert done.stdout.splitlines() == [
        "after blocks.2  forward  step 0  rank 1",
        "  rank 0  slow: it has not answered yet  on a",
        "▶ ranks 1-39, 41-63  after blocks.2  forward  step 0  on a, b",
        "  rank 40  after blocks.1  refused: it will not  forward  step 0  on b",
        f"  old has tdebug 0.0.1, and this is {package.__version__}; install the same version on both",
    ]
    assert "tdebug: rank 0 slow" in done.stderr and "tdebug: rank 40 refused: it will not" in done.stderr
    many[0].awake.set()
    with Terminal("attach", *BOTH, size=(80, 24)) as terminal:
        terminal.see("ranks 0-39,41-63 40 ", "after blocks.2").press("#").see("after blocks.1")
        cluster.cut(terminal, "b")
        terminal.see("ranks 0-31 32-63 lost", "connection lost").press("q").see("end it").press("e")
        assert terminal.ends() == 2 and b"could not end ranks 32-63" in terminal.received


def test_programs_are_listed_followed_and_killed_and_a_bad_host_is_explained(cluster, tmp_path):
    script = write(tmp_path / "wait.py", "import time\nprint('begun', flush=True)\ntime.sleep(600)")
    first, second = cluster.start("a", *TDEBUG, "run", script), cluster.start("b", *TDEBUG, "run", script)
    eventually(lambda: len(cluster.states()) == 2)
    done = tdebug("ls", "--host", "a,bare,old,nowhere,b")
    heading, *rows = map(str.split, done.stdout.splitlines())
    assert [row[0] for row in (heading, *rows)] == ["HOST", "a", "b"] and done.returncode == 2
    for reason in ("bare has no tdebug", "old has tdebug 0.0.1", "cannot reach nowhere"):
        assert f"tdebug: {reason}" in done.stderr
    assert "say which program" in tdebug("attach", *BOTH).stderr
    assert tdebug("kill", rows[1][1], *BOTH).returncode == 0
    assert second.wait(60) and first.poll() is None


@pytest.mark.parametrize("name", ["-V", "-oProxyCommand=false", "a b", "a;b", "$(b)", "`b`", "u@-V", "a\n", "", "a,"])
def test_a_name_that_is_no_host_never_reaches_ssh(name, tmp_path, monkeypatch):
    write(tmp_path / "ssh", f"#!/bin/sh\n: > {tmp_path}/ran\n").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    done = tdebug("ls", f"--host={name}")
    assert done.returncode == 2 and "is not a host's name" in done.stderr and not (tmp_path / "ran").exists()


def spawned(host, *ranks):
    """A script, and the ranks that it has started."""
    script = ProgramEntry(id=host, pid=1, target="t.py", state="running", group=host, host=host)
    return [script, *(replace(script, id=f"{host}{rank}", rank=rank, meeting="29500-t.py") for rank in ranks)]


def test_the_parts_of_a_job_are_joined_and_jobs_that_only_look_alike_are_not():
    assert [entry.id for entry in registry.choose(spawned("b", 2, 3) + spawned("a", 0, 1), None) if entry.meeting] == [
        "a0",
        "a1",
        "b2",
        "b3",
    ]
    assert registry.choose(spawned("a", 0, 1) + spawned("b", 0, 1), "b0") == spawned("b", 0, 1)


def test_a_running_script_is_listed_with_its_ranks_as_soon_as_it_has_any():
    server = Server(ProgramFolder.create(), Status(state="running"), lambda request: None)
    server.group = "job"
    server.publish(children=["rank"])
    assert [entry.group for entry in registry.alive()] == ["job"]
    server.close()
