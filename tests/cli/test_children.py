"""Ranks that the script itself starts, in real processes."""

import importlib.util
import json
import subprocess

import pytest

from tdebug.supervisor import registry
from tests.cli.test_run import FINGERPRINT, fingerprints, python
from tests.support import TDEBUG, commands, eventually, processes, replies, require, tdebug, write
from tests.terminal import Terminal

# The first process is rank 1, and nothing in the environment says so.
RANKS = """
    import os, subprocess, sys, torch
    from torch import distributed, multiprocessing, nn

    class Root(nn.Module):
        def forward(self, x):
            return x.square().sqrt()

    def train(index, store, fault):
        rank = 1 - index
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), Root(), nn.Dropout(0.1), nn.Linear(4, 2))
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        batches = torch.utils.data.DataLoader(torch.randn(18, 4), 3, num_workers=1, multiprocessing_context="fork")
        try:
            for step, x in enumerate(batches):
                if fault != "stale":
                    optimizer.zero_grad()
                if (rank, step) == (1, 4):
                    x = {"nan": x * 0, "shape": x[:, :3]}.get(fault, x)
                    if fault == "exit":
                        os._exit(3)
                model(x).square().mean().backward()
                optimizer.step()
        finally:
            distributed.destroy_process_group()
        fingerprint(model)

    if __name__ == "__main__":
        how, fault = sys.argv[1:3]
        store = os.path.abspath(f"store{os.getpid()}")
        if how == "child":
            train(int(sys.argv[3]), sys.argv[4], fault)
        elif how == "subprocess":
            command = [sys.executable, "-u", __file__, "child", fault]
            started = [subprocess.Popen([*command, str(index), store]) for index in range(2)]
            sys.exit(max(each.wait() for each in started))
        elif how == "process":
            context = multiprocessing.get_context("spawn")
            started = [context.Process(target=train, args=(index, store, fault)) for index in range(2)]
            for act in ("start", "join"):
                for each in started:
                    getattr(each, act)()
        else:
            if "late" in sys.argv:  # As on a busy machine, a rank listens only after the front end has heard of it.
                from tdebug.protocol.folders import ProgramFolder
                listen = ProgramFolder.listen
                ProgramFolder.listen = lambda *given: __import__("time").sleep(1) or listen(*given)
            if fault == "pause":
                __import__("tdebug").breakpoint()
            multiprocessing.start_processes(train, (store, fault), 2, start_method=how)
        print("the script goes on")
"""
UNWATCHED = """
    import os, subprocess, sys, torch

    subprocess.run("exit 0", shell=True, env=os.environ | {"RANK": "1"}, check=True)
    subprocess.run([sys.executable, "helper.py", "word"], check=True)
    if os.fork() == 0:
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        os._exit(0)
    os.wait()
"""
HELPER = """
    import sys
    print(sys.argv, __name__, __file__, sys.path, "torch" in sys.modules)
"""
LIGHTNING = """
    import sys, lightning, torch

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, batch):
            return self.layer(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
        def on_train_end(self):
            fingerprint(self)

    if __name__ == "__main__":
        lightning.seed_everything(0)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, **quiet)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(32, 4), 4))
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "ranks.py", FINGERPRINT + RANKS)


def places(reply):
    return [(each["rank"], each["stop"]["module"], each["stop"]["step"]) for each in reply["ranks"]]


def saved(tmp_path):
    return sorted(path.name for path in tmp_path.glob("*.rank*.tdb"))


def check(*words):
    done = tdebug("run", "--check", "--json", *words)
    eventually(lambda: not processes())
    return done, json.loads(done.stdout)


def test_spawned_ranks_take_earlier_breakpoints_step_together_and_keep_their_bits(tmp_path):
    plain = fingerprints(python("ranks.py", "fork", "none").stdout)
    lines = commands("break Root if step == 2", "c", "rank", "next", "rank", "delete", "c")
    done = tdebug("run", "--save", "run.tdb", *lines, "ranks.py", "spawn", "pause")
    found = replies(done)
    assert done.returncode == 0 and all(reply["ok"] for reply in found), done
    assert places(found[2]) == [(0, "module.1", 2), (1, "module.1", 2)]
    assert places(found[4]) == [(0, "module.2", 2), (1, "module.2", 2)]
    assert len(plain) == 2 and fingerprints(done.stderr) == plain and "the script goes on" in done.stderr
    assert found[-1]["stop"]["reason"] == "exit" and saved(tmp_path) == ["run.rank0.tdb", "run.rank1.tdb"]


@pytest.mark.parametrize(
    ("how", "fault", "kind"),
    [
        ("fork", "nan", "nonfinite-backward"),
        ("fork", "shape", "exception"),
        ("subprocess", "nan", "nonfinite-backward"),
    ],
)
def test_check_puts_first_the_rank_that_made_the_fault(tmp_path, how, fault, kind):
    done, report = check("--save", "run.tdb", "ranks.py", how, fault)
    first = report["findings"][0]
    assert (done.returncode, first["kind"], first["rank"], first["step"]) == (1, kind, 1, 4), done
    assert saved(tmp_path) == ["run.rank0.tdb", "run.rank1.tdb"] and "ProcessExited" not in done.stderr


def test_check_says_once_what_every_rank_found():
    done, report = check("ranks.py", "process", "stale")
    (finding,) = report["findings"]
    assert (finding["kind"], finding["rank"], finding["details"][-1]) == ("stale-gradient", 0, "Also on rank 1.")
    assert done.returncode == 1 and "the script goes on" in done.stderr


def test_check_ends_healthy_ranks_early_and_does_not_pass_one_that_vanishes():
    done, report = check("--steps", 3, "ranks.py", "fork", "nan", "late")
    assert (done.returncode, report["findings"]) == (0, []) and "no-gradient" in report["checked"], done
    done, report = check("ranks.py", "fork", "exit")
    assert (done.returncode, report["checked"]) == (1, []) and "has gone" in report["skipped"][0]["reason"], done


def test_save_on_fault_keeps_the_rank_that_made_it():
    done = tdebug("run", "--save-on-fault", "fault.tdb", "ranks.py", "fork", "nan")
    (reply,) = replies(tdebug("fault.rank1.tdb", *commands("findings")))
    assert done.returncode == 1 and reply["findings"][0]["op"] == "sqrt" and not processes()


def test_the_screen_attaches_to_the_ranks_and_says_where_their_output_went(tmp_path):
    with (tmp_path / "job.log").open("w") as log:
        job = subprocess.Popen([*TDEBUG, "run", "--no-pause", "ranks.py", "fork", "nan"], stdout=log, stderr=log)
    eventually(lambda: [each.rank for each in registry.alive() if each.state == "paused"] == [0, 1])
    with Terminal("attach", size=(200, 40)) as terminal:
        terminal.see("ranks 0 1!", "nonfinite-backward").click("Output").see("Rank 1's output", "job.log")
        terminal.press("q").see("still alive").press("e").ends()
    assert job.wait(60) != 0
    eventually(lambda: not processes())


def test_the_screen_follows_the_ranks_to_the_end_of_the_script():
    with Terminal("run", "ranks.py", "fork", "stale") as terminal:
        terminal.see("ranks 0-1", "paused").press("c").see("the script goes on", "exited with status 0")
        terminal.press("5").see("▲ stale-gradient")
        assert terminal.press("q").ends() == 0
    assert terminal.received.rpartition(b"\x1b[?1049l")[2].count(b"fingerprint") == 2


def test_a_rank_that_cannot_be_watched_is_named_and_a_helper_runs_as_ever(tmp_path):
    write(tmp_path / "helper.py", HELPER)
    done, _ = check(write(tmp_path / "start.py", UNWATCHED))
    assert "rank 1 is not watched" in done.stderr and "rank 0 is not watched" in done.stderr
    assert python("helper.py", "word").stdout in done.stderr


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(tmp_path, strategy):
    require(importlib.util.find_spec("lightning"), "it needs lightning")
    write(tmp_path / "fit.py", FINGERPRINT + LIGHTNING)
    plain = fingerprints(python("fit.py", "ddp_fork").stdout)
    done = tdebug("run", "--save", "run.tdb", *commands("rank", "c"), "fit.py", strategy)
    assert places(replies(done)[0]) == [(0, "", 0), (1, "", 0)], done
    assert done.returncode == 0 and len(plain) == 2 and fingerprints(done.stderr) == plain
    assert saved(tmp_path) == ["run.rank0.tdb", "run.rank1.tdb"]
