from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tdebug.recording.log import ModuleInfo
from tdebug.recording.patterns import matches
from tests.models import Net, image


def test_each_move_stops_where_it_says(debug):
    run = debug(Net(), image())
    moves = ["step", "step", "step", "step", "next", "layer", "finish", "next", "until head", "step"]
    assert [run.place(move)[1:] for move in moves] == [
        ("before", "stem"),
        ("after", "stem"),
        ("before", "blocks"),
        ("before", "blocks.0"),
        ("after", "blocks.0"),
        ("after", "blocks.1.conv"),
        ("after", "blocks.1"),
        ("after", "blocks"),
        ("after", "head"),
        ("after", ""),
    ]
    assert "no module is running" in run.error("finish")


def test_backward_mirrors_forward(debug):
    run = debug(Net().eval(), image())
    stops = [("forward", "before", "")]
    while stops[-1][0] != "done":
        stops.append(run.place("step"))
    forward = [(when, module) for phase, when, module in stops if phase == "forward"]
    backward = [
        ("before" if when == "after" else "after", module) for phase, when, module in stops if phase == "backward"
    ]
    assert backward == forward[::-1]


def test_continue_stops_at_both_ends(debug):
    run = debug(Net(), image())
    stops = [run("continue")["stop"] for _ in range(3)]
    assert [(stop["reason"], stop["phase"]) for stop in stops] == [("end", "forward"), ("end", "done"), ("end", "done")]
    assert run.value("(name, out.requires_grad, list(out.shape))") == ["", True, [2, 6, 4, 5]]


def test_backward_passes_forward_breakpoints(debug):
    assert debug(Net(), image()).place("break ReLU", "backward") == ("backward", "before", "")


@pytest.mark.parametrize(
    ("breakpoint", "stops"),
    [
        ("blocks.0.act", ["blocks.0.act"] * 2),
        ("blocks.*.conv", ["blocks.0.conv", "blocks.1.conv"]),
        ("Block", ["blocks.0", "blocks.1"]),
        ("Net/crop", ["crop"]),
        ("Other/crop", []),
        ("Conv2d if x.shape[1] == 3", ["stem"]),
        ("--backward Block", ["blocks.1", "blocks.0"]),
        ("--before --backward Conv2d if grad_out.numel() and name != 'stem'", ["blocks.1.conv", "blocks.0.conv"]),
    ],
)
def test_breakpoints(debug, breakpoint, stops):
    run = debug(Net(), image())
    run(f"break {breakpoint}")
    seen = []
    while (stop := run("continue")["stop"])["phase"] != "done":
        seen += [stop["module"]] * (stop["reason"] == "breakpoint")
    assert seen == stops


def test_ignore_disable_and_tbreak(debug):
    run = debug(Net(), image())
    assert run.place("break ReLU", "ignore 1 2", "continue")[2] == "blocks.1.act"
    assert run.place("disable 1", "tbreak --before Linear", "continue") == ("forward", "before", "head")
    assert [(point["number"], point["hits"]) for point in run("info breakpoints")["breakpoints"]] == [(1, 3)]
    assert "no breakpoint 7" in run.error("delete 7")


def test_a_condition_that_raises_stops_and_says_so(debug):
    stop = debug(Net(), image())("break crop if 1 / 0", "continue")["stop"]
    assert stop["module"] == "crop" and "ZeroDivisionError" in stop["message"]


def test_a_typo_gets_a_suggestion(debug):
    run = debug(Net(), image())
    assert "did you mean blocks.0.conv" in run.text("break blocks.0.cnv")
    assert "did you mean head" in run.error("until haed")
    assert "did you mean blocks.0?" in run.error("until 0")
    assert "not a Python expression" in run.error("break head if (")


def looping(x):
    for _ in range(3):
        x = x.sin() + x.cos()
    return x.sum()


def test_a_line_breakpoint_stops_at_the_first_op_of_each_visit(debug):
    run = debug(looping, torch.ones(2, requires_grad=True))
    run(f"break test_stepping.py:{looping.__code__.co_firstlineno + 2}")
    assert [run("continue")["stop"].get("op") for _ in range(4)] == ["sin", "sin", "sin", None]


def test_stepi_goes_by_op_then_by_node(debug):
    run = debug(looping, torch.ones(2, requires_grad=True))
    stops = [run("stepi")["stop"] for _ in range(13)]
    assert [stop.get("op") for stop in stops] == [
        *["sin", "cos", "add"] * 3,
        "sum",
        None,
        "SumBackward0",
        "AddBackward0",
    ]
    assert stops[-1]["line"] == stops[0]["line"] == looping.__code__.co_firstlineno + 2


def test_back_shows_what_was_overwritten_and_rejoins(debug):
    run = debug(Net(), image())
    before = run("until blocks.0.norm", "info out")["tensor"]
    assert run.place("until blocks.0.act", "back", "back") == ("forward", "after", "blocks.0.norm")
    assert run("info out")["tensor"] == before and before["min"] < 0
    assert "history" in run.error("set out = 0")
    assert run("step")["stop"]["history"] and "history" not in run("step")["stop"]
    assert run.place("layer")[2] == "blocks.0.act"


@dataclass
class Scores:
    logits: torch.Tensor
    extra: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward(self, batch, *, mask=None, scale=1.0):
        return Scores(self.head(batch["rows"][0] * mask) * scale, {"mask": mask, "nothing": None})


def test_nested_values_go_by_their_real_names(debug):
    run = debug(Structured(), {"rows": [torch.ones(4, 3)]}, kwargs={"mask": torch.ones(4, 1), "scale": 2.0})
    info = run("continue", "info")
    assert [tensor["name"] for tensor in info["tensors"]] == [
        "batch['rows'][0]",
        "mask",
        "out.logits",
        "out.extra['mask']",
    ]
    assert "scale=2.0" in info["others"]
    assert run.value("(list(out.logits.shape), kwargs['scale'])") == [[4, 2], 2.0]


def test_up_and_down_change_the_frame(debug):
    run = debug(Net(), image())
    run("until blocks.1.conv")
    assert [link["module"] for link in run("where")["stack"]] == ["blocks.1.conv", "blocks.1", "blocks", ""]
    assert run.value("type(self).__name__") == "Block"
    run("up")
    assert run.value("(name, type(self).__name__)") == ["blocks.1", "Net"]
    assert "outermost" in [run("up 9"), run.error("up")][1]


@pytest.mark.parametrize("path", ["module.layers.0", "_orig_mod.layers.0", "module._orig_mod.layers.0"])
def test_a_pattern_may_leave_out_wrappers(path):
    module = ModuleInfo(path=path, root="Wrapper", classes=("Linear",))
    assert matches("layers.0", module) and matches(path, module) and not matches("layers", module)
