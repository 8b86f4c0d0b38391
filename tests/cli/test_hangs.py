"""Hangs, stacks and drifting replicas, with real ranks."""

import os
import re
import signal
import socket
import subprocess
import time

import pytest

from tdebug.protocol.ranks import named_ranks
from tdebug.supervisor import registry
from tests.support import TDEBUG, commands, eventually, replies, tdebug, write

PRELUDE = """
    import datetime, os, sys, time, torch
    from torch import distributed, nn
    from torch.nn.parallel import DistributedDataParallel

    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    rank = distributed.get_rank()
    distributed.barrier()
"""
SKIPS = """
    group = distributed.new_group(timeout=datetime.timedelta(seconds=4))
    model = DistributedDataParallel(nn.Linear(4, 1), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        model(torch.randn(3, 4)).square().mean().backward()  # backward
        optimizer.step()
        optimizer.zero_grad()
        if (step, rank) == (3, 1):
            time.sleep(float(sys.argv[1]))  # sleep
        else:
            distributed.barrier(group)  # barrier
"""


@pytest.fixture
def job(tmp_path):
    """`job(source, options, arguments)` starts two ranks, as a cluster's launcher would."""
    ranks = []

    def start(source, options, *arguments):
        script = write(tmp_path / "job.py", PRELUDE + source)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        for rank in "01":
            words, environment = [*TDEBUG, "run", *options, script, *arguments], os.environ | shared | {"RANK": rank}
            ranks.append(subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True))
        return ranks

    start.line = lambda mark: f"job.py:{(tmp_path / 'job.py').read_text().partition(f'# {mark}')[0].count(chr(10)) + 1}"
    yield start
    for rank in ranks:
        rank.kill()
        rank.communicate()


def test_an_unattended_job_fails_and_says_where_each_rank_was(job):
    for number, rank in enumerate(job(SKIPS, ["--no-pause"], "0")):
        said = rank.communicate(timeout=200)[1]
        assert re.search(rf"rank {number}, step {3 + number}, \S*{job.line(['barrier', 'backward'][number])}\)", said)
        assert rank.returncode == 1 and "error: hang" in said and "timeout of 4 s" in said, said
        assert f"rank 0 waits in barrier at {job.line('barrier')} (step 3)" in said
        assert re.search(
            rf"rank 1 (waits in all_reduce|waits in a collective|is) at {job.line('backward')} \(step 4\)", said
        )


def test_a_pause_does_not_count_and_a_hang_is_a_stop(job):
    job(SKIPS, [], "600")
    eventually(lambda: [entry.state for entry in registry.alive()] == ["paused"] * 2)
    alone = [*TDEBUG, "attach", registry.alive()[0].id, "--only", *commands("c")]
    with subprocess.Popen(alone, stdout=subprocess.DEVNULL) as client:
        eventually(lambda: registry.alive()[0].state == "running")
        time.sleep(8)  # Rank 0 waits in its first all-reduce, for twice the timeout.
        assert client.poll() is None
        both = replies(tdebug("attach", *commands("stacks", "rank 1", "c", "stacks", "findings", "print step")))
    paused = both[0]["stacks"][1]["threads"][0]["frames"]
    assert paused[-1]["source"].endswith("# backward") and "queue.py" not in str(paused)
    finding = both[2]["stop"]["finding"]
    assert (finding["kind"], finding["rank"], finding["step"], both[5]["value"]) == ("hang", 0, 3, 3)
    assert f"rank 1 is at {job.line('sleep')}" in finding["message"] == both[4]["findings"][0]["message"]
    assert [(each["collective"] or {}).get("name") for each in both[3]["stacks"]] == ["barrier", None]


SENDS = """
    group = distributed.new_group(timeout=datetime.timedelta(seconds=3))
    for _ in range(30):  # Rank 0 is nearly always waiting, but never for long.
        time.sleep(0.2 * rank)
        (distributed.send if rank else distributed.recv)(torch.zeros(1), 1 - rank, group=group)
    print("all received", file=sys.stderr, flush=True)
    time.sleep(600 * rank)
    distributed.recv(torch.zeros(1), 1, group=group)  # recv
"""


def test_many_short_waits_are_no_hang_but_a_lost_message_is(job):
    first, second = job(SENDS, ["--no-pause"])
    assert "error: hang" in second.communicate(timeout=200)[1] and second.returncode == 1
    before, _, after = first.communicate(timeout=200)[1].partition("all received")
    assert "hang" not in before and f"rank 0 waits in recv at {job.line('recv')}" in after and first.returncode == 1


DRIFTS = """
    import contextlib
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def network(seed=0):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 40), nn.BatchNorm1d(40), nn.Linear(40, 1))
        torch.manual_seed(100 + rank)
        return model

    def backward(model):
        model(torch.randn(8, 4)).square().mean().backward()

    def averaged(model):
        backward(model)
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad)

    def accumulated(model):
        with model.no_sync():
            backward(model)
        backward(model)

    def unsynced(model):
        with model.no_sync():
            backward(model)

    def updates(model, gradients, count=6, make=torch.optim.SGD):
        optimizer = make(model.parameters(), lr=1e-3)
        for update in range(count):
            optimizer.zero_grad()
            gradients(model)
            if (update, rank) == (45, 1):
                nn.utils.clip_grad_norm_(model.module[2].parameters(), 1e-3)
            yield optimizer
            distributed.barrier()

    if rank == 0:  # Its parameters then go by longer names than the other rank's, and it has one optimizer more.
        backward(probe := nn.Linear(4, 1))
        torch.optim.SGD(probe.parameters(), 0.1).step()

    for each in updates(DistributedDataParallel(network()), backward, 75): each.step()  # clipped
    for each in updates(DistributedDataParallel(network()), lambda ddp: backward(ddp.module)): each.step()  # bypassed
    for each in updates(network(rank), averaged): each.step()  # seeded
    for each in updates(DistributedDataParallel(network()), unsynced): each.step()  # local

    for each in updates(DistributedDataParallel(network(rank)), accumulated, 40): each.step()
    for each in updates(network(), averaged): each.step()
    for each in updates(network(rank), backward): each.step()
    for each in updates(network(), backward): each.step()
    zero = lambda weights, lr: ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=lr)
    for each in updates(DistributedDataParallel(network()), backward, make=zero): each.step()
    distributed.destroy_process_group()
"""


def test_replicas_that_drift_are_told_from_those_that_differ_by_design(job):
    ranks = job(DRIFTS, ["--no-pause"])
    said = [rank.communicate(timeout=200)[1] for rank in ranks]
    found = [line for line in said[1].splitlines() if "replica-drift" in line]
    assert [rank.returncode for rank in ranks] == [0, 0] and "own hooks" not in "".join(said), said
    assert len(found) == 4 and "replica-drift" not in said[0], said
    wanted = [
        ("warning", "clipped", "update of step 45.", "module.2.weight.", "clipping"),
        ("warning", "bypassed", "update of step 75.", "0.weight.", "Call the DistributedDataParallel wrapper"),
        ("warning", "seeded", "before the first update", "0.weight.", "seed alike"),
        ("note", "local", "update of step 87.", "0.weight.", "share them"),
    ]
    for line, (severity, mark, *words) in zip(found, wanted):
        assert all(part in line for part in (f"tdebug: {severity}", f"{job.line(mark)})", *words)), line


STUCK = """
    import sys, threading, time, torch

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            print("fetching", file=sys.stderr, flush=True)
            time.sleep(600)  # In the worker.

    def log():
        time.sleep(600)

    threading.Thread(target=log, name="logger", daemon=True).start()
    for batch in torch.utils.data.DataLoader(Slow(), num_workers=1):
        pass
"""


def test_ctrl_c_in_a_stuck_loader_shows_every_stack(tmp_path):
    words = [*TDEBUG, "run", "--batch", write(tmp_path / "stuck.py", STUCK)]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        assert "fetching" in run.stderr.readline()
        threads = replies(tdebug("attach", *commands("stacks")))[0]["stacks"][0]["threads"]
        run.send_signal(signal.SIGINT)
        shown = ""
        while "for batch in" not in shown:
            shown += run.stderr.readline() or pytest.fail(shown)
        run.terminate()
    own = {
        thread["name"].split()[0]: [each["function"] for each in thread["frames"] if each["own"]] for thread in threads
    }
    assert (own["MainThread"], own["logger"], own["child"]) == (["<module>"], ["log"], ["__getitem__"])
    assert "stuck.py:9 in __getitem__  time.sleep(600)" in shown and "more in libraries" in shown


def test_ranks_are_written_in_spans():
    assert [named_ranks(each) for each in ([3], [5, 0, 1, 2, 7, 8])] == ["rank 3", "ranks 0-2, 5, 7-8"]
