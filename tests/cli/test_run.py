"""`tdebug run`, with real processes."""

import importlib.util
import os
import re
import socket
import subprocess
import sys

import pytest
import torch

from tdebug.supervisor import registry
from tests.support import TDEBUG, commands, eventually, processes, replies, require, tdebug, write

FINGERPRINT = """
    def fingerprint(model):
        import hashlib
        tensors = [t.to_local() if hasattr(t, "to_local") else t for t in model.state_dict().values()]
        digest = hashlib.sha256(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest()
        print(f"fingerprint {digest}", flush=True)  # One string, or two ranks' words could interleave.
"""


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


def fingerprints(text):
    return sorted(re.findall(r"fingerprint (\w{64})", text))


def test_it_behaves_like_python(tmp_path):
    write(tmp_path / "helper.py", "SIZE = 4")
    script = """
        import atexit, os, pickle, sys
        assert "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch, helper

        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, n): return torch.nn.Tanh()(torch.full((helper.SIZE,), float(n)))

        if __name__ == "__main__":
            print(sys.argv, __file__, sys.path[:2], input(), torch.get_num_threads(), sorted(globals()))
            atexit.register(lambda: print(len(pickle.dumps(Rows()))))
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 1)
            for method in ("fork", "spawn"):
                for rows in torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context=method):
                    model(rows).sum().backward()
            print(model.weight.grad.tolist())
            sys.exit(7)
    """
    write(tmp_path / "train.py", script)
    plain = python("train.py", "-c", "x", input="typed\n", cwd=tmp_path)
    done = tdebug("run", "--no-pause", "train.py", "-c", "x", stdin="typed\n", cwd=tmp_path)
    assert (done.stdout, done.returncode) == (plain.stdout, 7) and "tdebug attach" in done.stderr
    assert not registry.alive()


def test_a_module_and_a_script_without_torch(tmp_path):
    write(tmp_path / "job.py", "import sys\nprint(__name__, __spec__.name, sys.argv[1:])\nraise ValueError('mine')")
    done = tdebug("run", "--batch", "-m", "job", "--fast", cwd=tmp_path)
    assert (done.stdout, done.returncode) == ("__main__ job ['--fast']\n", 1) and "ValueError: mine" in done.stderr


FAULTY = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        optimizer.zero_grad()
        (model(torch.ones(3, 2)).abs() * (step != 6)).log().mean().backward()
        optimizer.step()
    print("finished")
"""


def test_an_unattended_run_waits_at_a_fault(tmp_path):
    words = [*TDEBUG, "run", "--no-pause", write(tmp_path / "train.py", FAULTY)]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        name = next(line for line in job.stderr if "waiting for" in line).split()[-1]
        done = tdebug(
            "attach", name, *commands("where", "model.weight.isfinite().all().item()", "catch nonfinite off", "c")
        )
        where, weights, _, end = replies(done)
        assert (where["stop"]["step"], where["stop"]["finding"]["line"], weights["value"]) == (6, 7, True)
        assert end["stop"]["reason"] == "exit" and job.stdout.read() == "finished\n" and job.wait() == 0


def test_restart_and_the_output_of_a_run_that_ends_while_detached(tmp_path):
    script = write(tmp_path / "train.py", FAULTY.replace("6)", "99)"))
    done = tdebug("run", *commands("break Linear if step == 3", "c", "restart", "c", "delete", "c"), script)
    stops = [(reply["stop"]["reason"], reply["stop"]["step"]) for reply in replies(done) if "stop" in reply]
    assert stops[:3] == [("breakpoint", 3), ("step", 0), ("breakpoint", 3)] and stops[3][0] == "exit"
    script = write(tmp_path / "late.py", "import os, time, torch, tdebug\ntdebug.breakpoint()\nprint('late news')")
    name = replies(tdebug("run", *commands("detach"), script))[0]["id"]
    os.kill(registry.alive()[0].pid, 9)
    eventually(lambda: not processes())
    assert "SIGKILL" in tdebug("attach", name).stdout


def test_breakpoint_with_no_terminal_prints_how_to_attach(tmp_path):
    script = """
        import tdebug, torch
        class Net(torch.nn.Linear):
            def forward(self, x):
                hidden = x * 21
                tdebug.breakpoint()
                return super().forward(hidden)
        Net(1, 1)(torch.ones(1))
        print(torch.nn.modules.module._global_forward_hooks or "clean")
    """
    words = [sys.executable, write(tmp_path / "job.py", script)]
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        name = next(line for line in job.stderr if "waiting for" in line).split()[-1]
        assert replies(tdebug("attach", name, *commands("hidden.item() * 2", "c")))[0]["value"] == 42
        assert job.stdout.read() == "clean\n" and job.wait() == 0


LIGHTNING = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        def training_step(self, batch, index): return self.net(batch).square().mean()
        def validation_step(self, batch, index): self.log("loss", self.net(batch).mean())
        def configure_optimizers(self): return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0)
    model, data = Model(), torch.utils.data.DataLoader(torch.randn(32, 4), 4, shuffle=True)
    options = dict(logger=False, enable_checkpointing=False, accumulate_grad_batches=2, accelerator="cpu")
    lightning.Trainer(max_epochs=2, **options).fit(model, data, data)
    fingerprint(model)
"""
TRAINER = """
    import torch, transformers
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]
    options = dict(num_train_epochs=2, gradient_accumulation_steps=2, save_strategy="no", report_to=[], use_cpu=True)
    transformers.Trainer(model, transformers.TrainingArguments("out", **options), train_dataset=data).train()
    fingerprint(model)
"""


@pytest.mark.parametrize(
    ("package", "script", "pattern"),
    [("lightning", LIGHTNING, "net.2"), ("accelerate", TRAINER, "lm_head")],
    ids=["lightning", "trainer"],
)
def test_a_framework_ends_with_the_same_weights(tmp_path, package, script, pattern):
    require(importlib.util.find_spec(package), f"{package} is not installed")
    write(tmp_path / "train.py", FINGERPRINT + script)
    plain = fingerprints(python("train.py", cwd=tmp_path).stdout)
    steps = commands(f"break {pattern} if step == 3", "c", "info", "backward", "layer", "info grad_in", "delete", "c")
    done = tdebug("run", *steps, "train.py", cwd=tmp_path)
    assert all(reply["ok"] for reply in replies(done)) and replies(done)[1]["stop"]["step"] == 3
    assert len(plain) == 1 and fingerprints(done.stderr) == plain and "own hooks" not in done.stderr


RANKS = """
    import datetime, sys, torch
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard

    class Root(nn.Module):
        def forward(self, x):
            return x.square().sqrt()

    distributed.init_process_group("gloo")
    group = distributed.new_group(timeout=datetime.timedelta(seconds=float(sys.argv[2])))
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Root(), nn.Linear(4, 2))
    if sys.argv[1] == "fsdp":
        mesh = distributed.device_mesh.DeviceMesh.from_group(group, "cpu")
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    for step in range(6):
        optimizer.zero_grad()
        model(torch.randn(3, 4) * ([str(step), str(rank)] != sys.argv[3:])).square().mean().backward()
        optimizer.step()
    fingerprint(model)
    distributed.destroy_process_group()
"""

TOO_OLD = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU in this version of torch")
PARALLEL = ["ddp", pytest.param("fsdp", marks=TOO_OLD)]


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    jobs = []

    def start(before, *after, source=RANKS):
        script = write(tmp_path / "ranks.py", FINGERPRINT + source)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        words = [sys.executable, *launcher, *before, script, *after]
        jobs.append(subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return jobs[-1]

    yield start
    for job in jobs:
        job.terminate()
        job.communicate()


def both_paused():
    return [(entry.rank, entry.state) for entry in registry.alive()] == [(0, "paused"), (1, "paused")]


@pytest.mark.parametrize("kind", PARALLEL)
def test_ranks_step_together_with_the_same_bits(torchrun, kind):
    plain = fingerprints(torchrun([], kind, "60").communicate(timeout=200)[0])
    job = torchrun(["-m", "tdebug", "run"], kind, "8")
    eventually(both_paused)
    looks = [
        "layer",
        "info",
        "info model.get_parameter(next(iter(model.state_dict())))",
        "rank 1",
        "print name",
        "backward",
    ]
    found = replies(tdebug("attach", *commands(*looks, "layer", "info", "grads", "findings", "rank", "c")))
    assert all(reply["ok"] for reply in found), found
    assert ("local shard" in found[2]["tensor"].get("kind", "")) == (kind == "fsdp") and found[4]["value"].endswith("0")
    assert [rank["stop"]["phase"] for rank in found[-2]["ranks"]] == ["backward"] * 2
    output = job.communicate(timeout=200)[0]
    assert len(plain) == 2 and fingerprints(output) == plain and "own hooks" not in output


@pytest.mark.parametrize("kind", PARALLEL)
def test_the_rank_that_made_the_nan_is_named(torchrun, kind):
    torchrun(["-m", "tdebug", "run", "--no-pause"], kind, "60", "4", "1")
    eventually(both_paused)
    where, ranks = replies(tdebug("attach", *commands("where", "rank")))
    finding = where["stop"]["finding"]
    assert (finding["rank"], finding["step"], finding["op"]) == (1, 4, "sqrt")
    assert "another rank" in ranks["ranks"][0]["stop"]["finding"]["message"]


# Rank 1 has a bad sample in step 30. With a third argument, the script itself does what the command should.
BAD_SAMPLE = """
    import copy, sys, torch
    from torch import distributed, nn

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    for step in range(36):
        if step == 20:
            kept = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        optimizer.zero_grad()
        x = torch.randn(64, 4)
        x[5] *= float(sys.argv[1]) if (step, rank) == (30, 1) else 1
        model(x).square().mean().backward()
        if step != 30 or not sys.argv[2:]:
            optimizer.step()
        elif sys.argv[2].startswith("rollback"):
            model.load_state_dict(kept[0])
            optimizer.load_state_dict(kept[1])
    fingerprint(model)
    distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("factor", "command"), [("1e3", "skipstep"), ("1e3", "rollback 25"), ("nan", "rollback 25")])
def test_every_rank_drops_the_update(torchrun, factor, command):
    wanted = fingerprints(torchrun([], factor, command, source=BAD_SAMPLE).communicate(timeout=200)[0])
    options = ["--no-pause", "--catch", "loss-spike", "--keep-every", "10"]
    job = torchrun(["-m", "tdebug", "run", *options], factor, source=BAD_SAMPLE)
    eventually(lambda: any((entry.rank, entry.state) == (1, "paused") for entry in registry.alive()))
    found = replies(tdebug("attach", *commands("rank 1", "where", "rewind 10", "rewind now", command, "c")))
    assert all(reply["ok"] for reply in found), found
    assert (found[1]["stop"]["finding"]["sample"], found[1]["stop"]["step"]) == (5, 30)
    assert "matches the run" in found[2]["stop"]["message"]
    output = job.communicate(timeout=100)[0]
    assert len(wanted) == 2 and fingerprints(output) == wanted and "own hooks" not in output
