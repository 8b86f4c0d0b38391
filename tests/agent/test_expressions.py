import threading

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.engine.scenarios import Custom
from tests.models import Net, image
from tests.support import eventually


def test_python_commands_and_variables(debug):
    run = debug(Net(), image())
    run("until blocks.0.conv", "n = 3", "import math")
    assert run("next(model.parameters()).dim()")["value"] == 4 and run("!n")["value"] == 3
    assert run.value("[math.floor(n * k) for k in (1.5, 2)]") == [4, 6]
    assert run.value("{'a': (float('nan'), -math.inf, None)}") == {"a": ["nan", "-inf", None]}
    assert "value" not in run("print module") and run.text("module").startswith("Conv2d(4, 4")
    assert run.error("print nope") == "NameError: name 'nope' is not defined"
    assert "SyntaxError" in run.error("1 +") and "SystemExit" in run.error("exit(3)")
    assert run.value("'\\udc80'") == "\\udc80" and "has not returned" in [run("step"), run.error("out")][1]


def test_values_reads_a_sparse_tensor_too_large_to_make_dense(debug):
    at = torch.arange(700)
    run = debug(nn.Identity(), torch.sparse_coo_tensor(torch.stack([at, at]), 1000.0 + at, (100_000, 100_000)))
    assert "1001" in run.text("values x") and "1699" in run.text("values x --at max")


def test_a_hidden_variable_is_pointed_out(debug):
    run = debug(Net(), image())
    assert "frame.x" in [run("until blocks.0.norm"), run.text("x")][1]
    assert run.value("frame.x is not x and frame.x.shape == x.shape")


def test_an_endless_evaluation_can_be_interrupted(debug):
    run, errors = debug(Net(), image()), []
    endless = threading.Thread(target=lambda: errors.append(run.error("while True: pass")))
    endless.start()
    eventually(lambda: run.debuggee.interrupt() or errors)
    assert "KeyboardInterrupt" in errors[0] and run.place("layer")[2] == "stem"


def test_a_repr_that_raises(debug):
    assert "ZeroDivisionError" in debug(Net(), image()).error("type('Odd', (), {'__repr__': lambda self: 1 / 0})()")


def test_displays(debug):
    run = debug(Net(), image())
    shown = run("display name", "display out.dim()", "step")["stop"]["displays"]
    assert shown[0]["value"] == "stem" and "has not returned" in shown[1]["error"]
    assert [each["value"] for each in run("undisplay 1", "step")["stop"]["displays"]] == [4]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("a b.npy", lambda path: torch.from_numpy(numpy.load(path))),
        ("a.pt", torch.load),
        ("a.safetensors", lambda path: load_file(path)["out"]),
    ],
)
def test_dump(debug, tmp_path, name, load):
    run = debug(Net(), image())
    run("until crop", f"dump out '{tmp_path / name}'")
    assert torch.equal(load(tmp_path / name), run.tensor("out"))
    assert "No such file" in run.error(f"dump out {tmp_path}/absent/{name[-3:]}.pt")


def test_an_exception_keeps_the_tensors_and_the_frame(debug):
    def body(self, x):
        hidden = self.first(x)
        return self.second(hidden.T)

    run = debug(Custom(body, first=nn.Linear(3, 4), second=nn.Linear(4, 1)), torch.ones(2, 3))
    stop = run("continue")["stop"]
    assert (stop["reason"], stop["module"], stop["line"]) == ("fault", "second", body.__code__.co_firstlineno + 2)
    assert run.value("list(hidden.shape), list(x.shape)") == [[2, 4], [4, 2]]
    assert run("select first", "info out")["tensor"]["shape"] == [2, 4]
    assert run("continue")["stop"]["reason"] == "fault"


def test_completion(debug):
    run = debug(Net(), image())
    complete = run.console.complete
    assert complete("break blocks.1.") == [f"break blocks.1.{name}" for name in ("act", "conv", "norm")]
    assert "until" in complete("unt") and complete("p model.stem.wei") == ["p model.stem.weight"]


@pytest.mark.parametrize(
    "line",
    [
        "until",
        "step 2",
        "map --axes 9,9",
        "map --at x",
        "hist --loud",
        "rank 5",
        "delete x",
        "graph export a.xyz",
        "values --axes 1,1",
        "help nope",
    ],
)
def test_a_bad_command_is_refused(debug, line):
    assert debug(Net(), image()).error(line)
