"""The real command, with no screen."""

import json
import signal
import subprocess

import pytest

from tdebug.supervisor import registry
from tests.support import TDEBUG, commands, eventually, processes, replies, tdebug, write

MODEL = """
    import sys, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 2)

        def forward(self, x):
            print("to stdout")
            print("to stderr", file=sys.stderr)
            return self.layer(x) * 2

    model = Net()
    example_inputs = torch.randn(4, 3)
"""


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.py", MODEL)


def test_json_is_alone_on_stdout(model):
    done = tdebug(model, *commands("layer", "info out", "print nope", "print (name, list(out.shape))"))
    stop, info, failed, printed = replies(done)
    assert stop["stop"] == dict(
        reason="step",
        phase="forward",
        when="after",
        module="layer",
        root="Net",
        call=1,
        step=0,
        file=str(model),
        line=12,
    )
    assert info["tensor"].items() >= dict(shape=[4, 2], dtype="float32", stride=[2, 1], offset=0, nan=0).items()
    assert failed == {"command": "print nope", "ok": False, "error": "NameError: name 'nope' is not defined"}
    assert printed["value"] == ["layer", [4, 2]]
    assert done.returncode == 1 and "to stdout" in done.stderr and "to stderr" in done.stderr
    eventually(lambda: not processes())


def test_commands_on_a_pipe_come_in_order_with_the_programs_output(model):
    done = tdebug(model, "-c", "print 'first'", stdin="layer\r\n\n# a comment\nprint 'last'\n")
    assert [line.split("  ")[0] for line in done.stdout.splitlines() if line[0] != " "] == [
        "'first'",
        "to stdout",
        "after layer",
        "'last'",
    ]
    assert (done.returncode, done.stderr) == (0, "to stderr\n")


def test_restart_picks_up_an_edit_in_the_same_process(model):
    edit = f"import pathlib; p = pathlib.Path({str(model)!r}); p.write_text(p.read_text().replace('* 2', '* 4'))"
    probe = "print __import__('os').getpid(), out.sum().item()"
    done = tdebug(model, *commands("break Net", "c", probe, edit, "restart", "c", probe, "list"))
    before, after = replies(done)[2]["value"], replies(done)[-2]["value"]
    assert after == [before[0], 2 * before[1]] and replies(done)[5]["stop"]["reason"] == "breakpoint"
    assert "* 4" in replies(done)[-1]["text"]


def test_detach_attach_ls_and_kill(model):
    name = replies(tdebug(model, *commands("layer", "break Net", "detach")))[-1]["id"]
    (entry,) = json.loads(tdebug("ls", "--json").stdout)
    assert entry == {"id": name, "pid": entry["pid"], "target": str(model), "state": "paused", "rank": None}
    done = tdebug("attach", *commands("print name", "c"))
    assert replies(done)[0]["value"] == "layer" and replies(done)[1]["stop"]["reason"] == "breakpoint"
    assert "to stdout" in done.stderr and registry.alive()
    assert tdebug("kill", name).returncode == 0 and tdebug("ls", "--json").stdout == "[]\n"
    assert "no program" in tdebug("attach").stderr
    eventually(lambda: not processes())


def test_an_abandoned_model_ends(model, monkeypatch):
    monkeypatch.setenv("TDEBUG_IDLE_SECONDS", "5")  # Long enough for the client to connect.
    assert tdebug(model, *commands("detach")).returncode == 0
    eventually(lambda: not processes())


def test_ctrl_c_pauses(tmp_path):
    source = MODEL.replace("return self.layer(x) * 2", "sys.stdout.flush()\n            while True: self.layer(x)")
    words = [*TDEBUG, write(tmp_path / "endless.py", source), *commands("c")]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("to std")
        process.send_signal(signal.SIGINT)
        assert json.loads(process.stdout.readline())["stop"]["reason"] == "interrupt"


def test_check_and_its_exit_status():
    done = tdebug("check", "sample_models/shape_mismatch.py", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["findings"][0]["kind"]) == (1, 1, "exception")
    assert tdebug("check", "sample_models/lstm.py").returncode == 0


def test_a_bad_spec_gets_one_message(model):
    done = tdebug(f"{model}:Net", "-i", "2xx3", "--batch")
    assert (done.returncode, done.stdout) == (2, "") and "2xx3" in done.stderr and "Traceback" not in done.stderr


def test_eager_opens_a_compiled_module(tmp_path):
    model = write(tmp_path / "model.py", MODEL.replace("Net()", "torch.compile(Net(), backend='eager')"))
    done = tdebug(model, "--eager", *commands("until layer"))
    assert replies(done)[0]["stop"]["module"] == "_orig_mod.layer" and "may differ" in done.stderr


def test_a_map_in_json_has_every_element_that_a_colour_terminal_shows(model):
    (reply,) = replies(tdebug(model, *commands("map torch.eye(40)")))
    assert reply["map"]["tiles"][0]["rows"] == [[row == column for column in range(40)] for row in range(40)]


def test_commands_work_after_a_script_ends_and_its_status_and_output_stay_its_own(tmp_path):
    script = """
        import atexit, sys, torch
        atexit.register(print, "at exit")
        torch.nn.Linear(4, 3)(torch.ones(2, 4)).sum().backward()
        print("trained")
        sys.exit(7)
    """
    looks = [
        "calls",
        "info",
        "values",
        "hist",
        "map",
        "layout",
        "origin",
        "graph",
        "grads",
        "findings",
        "list",
        "where",
    ]
    lines = [*looks, f"save {tmp_path}/run.tdb", "back", "continue", "continue"]
    done = tdebug("run", "--record", "--no-pause", *commands(*lines), write(tmp_path / "train.py", script))
    assert [(reply["command"], reply.get("error")) for reply in replies(done)] == [(line, None) for line in lines]
    assert replies(done)[-1]["stop"].items() >= {"reason": "exit", "status": 7}.items()
    assert (done.returncode, done.stderr) == (7, "trained\nat exit\n")
    eventually(lambda: not processes())
