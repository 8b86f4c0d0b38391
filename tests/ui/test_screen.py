"""The real program in a real pty."""

import base64
import os
import re
import shlex
import shutil
import signal
import sys

import psutil
import pytest

from tdebug.supervisor import registry
from tests.support import ROOT, TDEBUG, eventually, processes, require, write
from tests.terminal import Terminal

NOISY = """
    import os, time, torch
    from torch import nn

    class Noisy(nn.Module):
        def forward(self, x):
            print("\\x1b[2J\\x1b]0;owned\\x07noise [bold]x[i][/b]")
            os.write(1, b"raw noise\\n")
            return x

    class Slow(nn.Module):
        def __init__(self):
            super().__init__()
            self.tick = nn.Identity()

        def forward(self, x):
            while not os.path.exists("go"):
                time.sleep(0.01)
                self.tick(x)
            return x

    class Crash(nn.Module):
        def forward(self, x):
            import ctypes
            ctypes.string_at(0)

    model = nn.Sequential(nn.Linear(3, 3), Noisy())
    model.add_module("[red]x[/b]\\x1b[31m", nn.ReLU())
    model.add_module("slow", Slow())
    model.add_module("crash", Crash())
    example_inputs = torch.ones(2, 3)
"""


def test_keyboard_mouse_clipboard_and_resizing():
    with Terminal("demo", "cnn") as terminal:
        terminal.see("paused before ShapeNet", "head Linear").press(" ", "2").see("after stem", "8 tiles", "▀")
        terminal.press("c", "c").see("backward is done").click("3 Graph").see("Addmm head", "●─╯")
        terminal.press("1").see("v values").click("conv2").see("blocks.0.conv2  Conv2d", "weight.grad").press("y").see(
            "copied"
        )
        assert base64.b64encode(b"blocks.0.conv2") in terminal.received
        terminal.press("ctrl+p").see("Search for commands").press("restart").see("Load the file again").press("enter")
        terminal.see("paused before ShapeNet").resize(80, 24)
        terminal.see("2Map").press("2", "z").until(lambda: "Calls" not in terminal.text).see("as RGB")
        assert terminal.press("q").ends() == 0 and terminal.restored
    eventually(lambda: not processes())


@pytest.mark.parametrize("by_key", [True, False])
def test_ctrl_z_gives_the_shell_its_terminal_and_fg_returns(by_key):
    shell = ["bash", "--norc", "--noprofile", "--noediting", "-i"]
    with Terminal(program=shell, PS1="ready> ", HISTFILE=os.devnull) as terminal:
        terminal.see("ready>").press(shlex.join([*TDEBUG, "demo", "lstm"]), "enter").see("paused before")
        (screen,) = psutil.Process(terminal.process.pid).children()
        for stop in ("after smooth", "backward is done"):
            terminal.press("ctrl+z") if by_key else screen.send_signal(signal.SIGTSTP)
            terminal.until(lambda: screen.status() == psutil.STATUS_STOPPED and terminal.restored)
            terminal.press("clear; echo $((6 * 707))\n").until(lambda: terminal.text.startswith("4242"))
            terminal.press("fg\n").see("Calls", "? help").press(" " if stop == "after smooth" else "cc").see(stop)
        terminal.press("q").until(lambda: not screen.is_running() and terminal.restored)
        assert terminal.press("exit\n").ends() == 0


def test_keys_that_arrive_together_keep_their_order():
    with Terminal("demo", "lstm") as terminal:
        terminal.see("paused before").press("?jq?q ").see("after smooth")
        terminal.press("?q\x10").see("Search for commands").press("escape").until(lambda: "Search" not in terminal.text)
        assert terminal.press("?qq").ends() == 0 and b"Traceback" not in terminal.received


def test_a_jump_reaches_the_maximum_of_a_sparse_tensor_too_large_to_make_dense(tmp_path):
    source = """
        import torch
        model = torch.nn.Identity()
        at = torch.arange(700)
        example_inputs = (torch.sparse_coo_tensor(torch.stack([at, at]), 1000.0 + at, (100_000, 100_000)),)
    """
    with Terminal(write(tmp_path / "sparse.py", source)) as terminal:
        terminal.see("max 1699").press("M").see("v back", "1698")
        assert terminal.press("q").ends() == 0


def test_prints_interrupts_and_a_segfault(tmp_path):
    with Terminal(write(tmp_path / "noisy.py", NOISY), cwd=tmp_path) as terminal:
        terminal.see("paused before").press("c").see("running").press("ctrl+c").see("interrupted")
        assert "noise" not in terminal.text
        terminal.press("6").see("noise [bold]x[i][/b]", "raw noise").press("1", "home").see("[red]x[/b]")
        assert b"owned" not in terminal.received and b"]\x1b[31m" not in terminal.received
        terminal.press(":", "while True: pass", "enter").see("working").press("ctrl+c").see("KeyboardInterrupt")
        (tmp_path / "go").touch()
        killed = "tdebug  the program was killed by SIGSEGV"  # In the header. A pane can say so before it does.
        terminal.leave_prompt().press("c").see(killed, "noisy.py:24", "Noisy")
        terminal.press("r").see("paused before Sequential").press("c").see(killed)
        assert terminal.press("q").ends() == 128 + signal.SIGSEGV and terminal.restored


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_screen_but_not_the_program(number):
    with Terminal("demo", "lstm") as terminal:
        terminal.see("paused before").press(" ").see("after smooth").process.send_signal(number)
        assert terminal.ends() == 128 + number and terminal.restored
    with Terminal("attach") as terminal:
        terminal.see("after smooth")
        os.kill(registry.alive()[0].pid, signal.SIGKILL)
        terminal.see("SIGKILL", "smooth").press("q").ends()
    eventually(lambda: not processes())


@pytest.mark.parametrize(("flags", "environment"), [(["--ascii"], {}), ([], {"LANG": "C", "NO_COLOR": "1"})])
def test_nothing_but_ascii(flags, environment):
    with Terminal("demo", "gpt", *flags, "-c", "c", "-c", "c", size=(80, 24), **environment) as terminal:
        terminal.see("backward is done", "stride")
        for key, text in (("2", "across"), ("3", "LogSoftmax"), ("4", "log scale"), ("?", "General"), ("q", "Calls")):
            terminal.press(key).see(text)
        terminal.press("ctrl+p").see("Search for")
        assert terminal.received.isascii()
        assert not environment or not re.search(rb"\x1b\[[\d;]*[34]8;[25];", terminal.received)


def test_sixteen_colours_inside_tmux(tmp_path):
    require(shutil.which("tmux"), "tmux is not installed")
    tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(tmp_path / "tmux")]
    with Terminal("new-session", "env", "TERM=screen", *TDEBUG, "demo", "cnn", program=tmux, COLORTERM="") as terminal:
        terminal.see("paused before").press(" ", "2").see("8 tiles", "▒")
        assert terminal.press("q").ends() == 0


def test_it_asks_once_for_what_it_cannot_know(tmp_path):
    source = """
        from torch import nn

        class Forger(nn.Linear):
            def __init__(self): super().__init__(3, 2)

        class Critic(nn.Linear):
            def __init__(self, width): super().__init__(width, 1)
    """
    with Terminal(write(tmp_path / "two.py", source).name, cwd=tmp_path) as terminal:
        terminal.see("two.py:Forger", "two.py:Critic").press("down").see("tdebug two.py:Critic", "-a width =")
        terminal.press("tab", "7").see("tdebug two.py:Critic -a width=7").press("enter")
        terminal.see("paused before Critic", "guessed inputs", "f32[2,7]")


def test_a_saved_run_is_stepped_and_compared(tmp_path):
    with Terminal("demo", "cnn", "-c", "c", "-c", "c", cwd=tmp_path) as terminal:
        terminal.see("backward is done").command("save run.tdb", "wrote").press("q").ends()
    with Terminal("run.tdb", cwd=tmp_path) as terminal:
        terminal.see("recording", "backward is done").press("r").see("paused before")
        terminal.press(" ", "2").see("after stem", "8 tiles").command("model", "live program").press("q").ends()
    change = "--against=--setup 'model.blocks[0].norm2.eps = 0.01'"
    with Terminal("diff", "run.tdb", ROOT / "sample_models/cnn.py", change, cwd=tmp_path) as terminal:
        terminal.see("First divergence: blocks.0.norm2", "relative error", "B - A  channel 0")
        terminal.press(".").see("B - A  channel 1").press("q").ends()
    eventually(lambda: not processes())


def test_a_bad_file_gets_one_message(tmp_path):
    with Terminal("absent.py", cwd=tmp_path) as terminal:
        assert terminal.ends() == 2 and terminal.restored
        assert terminal.received.rpartition(b"\x1b[?1049l")[2].count(b"tdebug: ") == 1
    eventually(lambda: not processes())


def test_a_dumb_terminal_gets_a_prompt():
    with Terminal("demo", "lstm", TERM="dumb") as terminal:
        terminal.see("(tdebug)").press("layer\n").see("after smooth").press("quit\n")
        assert terminal.ends() == 0 and b"\x1b" not in terminal.received


def test_a_training_run_is_plotted_paused_typed_at_and_left(tmp_path):
    script = """
        import torch
        from tqdm import tqdm
        print("hello", input("name? "))
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in tqdm(range(10**8)):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    with Terminal("run", write(tmp_path / "train.py", script)) as terminal:
        terminal.see("name?").press(">", "Ada", "enter").see("paused before Linear").leave_prompt()
        terminal.press("c").see("gradient norm", "it/s", "hello Ada").press("ctrl+c").see("interrupted")
        assert terminal.press("q").see("still alive").press("l").ends() == 0
    eventually(lambda: [entry.state for entry in registry.alive()] == ["running"])
    with Terminal("attach") as terminal:
        terminal.see("gradient norm", "hello Ada").press("q").see("still alive").press("e").ends()
    eventually(lambda: not processes())


def test_an_ended_script_stays_open_and_then_exits_as_it_would_alone(tmp_path):
    script = """
        import os, sys, time, torch

        class Upload:
            def __del__(self, access=os.access, sleep=time.sleep, write=os.write):
                while not access("go", 0):
                    sleep(0.01)
                write(1, b"uploaded\\n")

        sys.upload = Upload()  # Python deletes it as it shuts down.
        torch.nn.Sequential(torch.nn.Linear(4, 3))(torch.ones(2, 4)).sum().backward()
        sys.exit(3)
    """
    with Terminal("run", "--record", "--no-pause", write(tmp_path / "train.py", script), cwd=tmp_path) as terminal:
        terminal.see("exited with status 3", "stays open").press("1").see("f32[2,3]", "grad_out")
        terminal.press("q").see("waiting for the program to exit")
        (tmp_path / "go").touch()
        assert terminal.ends() == 3 and terminal.restored and "uploaded" in terminal.text
    eventually(lambda: not processes())


def test_the_screen_follows_a_restart_after_the_device_has_failed(tmp_path, sim):
    source = """
        import os, torch
        from tests import simdevice
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 2)).to("sim")
        example_inputs = torch.tensor([1, 2 if os.path.exists("fixed") else 9]).to("sim")
    """
    with Terminal(write(tmp_path / "lookup.py", source), cwd=tmp_path, PYTHONPATH=str(ROOT)) as terminal:
        terminal.see("paused before").command("break 1", "● 1").press("c").see("exception in", "device-side assert")
        (tmp_path / "fixed").touch()
        terminal.press("r").see("paused before").press("c", "1").see("after 1", "breakpoint 1", "[:, :]")
        assert terminal.press("q").ends() == 0
    eventually(lambda: not processes())


def test_from_python_in_a_repl():
    with Terminal("-q", program=[sys.executable], cwd=ROOT, PYTHONBREAKPOINT="tdebug.breakpoint") as terminal:
        terminal.see(">>>").press("import tdebug, torch; net = torch.nn.Linear(3, 2); secret = 4242\n")
        terminal.press("tdebug.debug(net, torch.ones(1, 3)); print('back', net.weight.grad)\n").see(
            "paused before Linear"
        )
        terminal.press("c", "c").see("backward is done").press("q").see("back None")
        terminal.press("breakpoint(); print('went', 'on')\n").see("paused at").command(
            "print(secret + 1) or secret", "4242"
        )
        terminal.press("c").see("went on", "4243").press("exit()\n")
        assert terminal.ends() == 0 and terminal.restored


@pytest.mark.parametrize(
    ("name", "build", "first", "last"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "transformer.wte", "lm_head"),
        (
            "microsoft/resnet-50",
            "AutoModelForImageClassification",
            "resnet.embedder.embedder.convolution",
            "classifier.1",
        ),
    ],
)
def test_pretrained_models_step_on_the_screen_with_the_same_bits(tmp_path, name, build, first, last):
    import runpy

    import transformers

    from tests.support import pretrained

    pretrained(transformers.AutoConfig, name)
    source = f"""
        import hashlib, torch, transformers
        model = transformers.{build}.from_pretrained({name!r}).train()
        torch.manual_seed(0)
        x = torch.randint(50000, (1, 16)) if "gpt" in {name!r} else torch.randn(2, 3, 64, 64)
        example_inputs = (x,)

        def loss_fn(out):
            return out.logits.square().mean()

        def fingerprint(out):
            digest = hashlib.sha256()
            for tensor in [out.logits, *(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]:
                digest.update(tensor.detach().contiguous().numpy())
            return digest.hexdigest()[:24]
    """
    file = runpy.run_path(str(write(tmp_path / "pretrained.py", source)))
    output = file["model"](file["x"])
    file["loss_fn"](output).backward()
    expected = file["fingerprint"](output)
    with Terminal(tmp_path / "pretrained.py", size=(140, 40)) as terminal:
        terminal.see("paused before").press(" ").see(f"after {first}", "stride").press("2").see("across")
        terminal.press(" ", " ", "n", "i", "B").see("  backward").press(" ").see(f"after {last}  backward")
        terminal.press("1").see("grad_in").press(" ", "3").see("enter go to call").press("c").see("backward is done")
        terminal.press("4").see("grad/weight").command("fingerprint(out)", expected)
        assert "failed in one of its own hooks" not in terminal.press("6").see("type to the program").text
