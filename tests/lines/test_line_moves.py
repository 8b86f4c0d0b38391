"""Moves by line, and breakpoints on lines."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.lines import programs
from tests.lines.programs import at, line


def stops(run, *commands):
    found = (run(command)["stop"] for command in commands)
    return [
        stop["line"] if stop["when"] == "line" else stop.get("op") or (stop["when"], stop["module"]) for stop in found
    ]


def lines(marks):
    return [line(mark) for mark in marks.split(",")]


def test_nextline_stays_in_the_frame_and_then_goes_to_its_caller_and_the_loss(run):
    run(f"break {at('sizes')}", "continue", "delete")
    inside = lines("qkv,q,kv,scale,scores,long,mask,mix,merge,add")
    assert stops(run, *["nextline"] * 14) == [*inside, ("after", ""), *lines("squares,mean"), ("after", "")]


def test_stepline_goes_into_helpers_and_forwards_and_never_stops_on_return(run):
    expected = lines("own scale,attend,sizes,qkv,q,unpack,view,kv,unpack,view")
    assert stops(run, *["stepline"] * 10, "nextline") == [*expected, line("scale")]


def test_line_moves_mix_with_module_and_op_moves(run):
    moves = "stepline", "nextline", "next", "step", "stepline", "stepi", "nextline", "finish", "nextline"
    assert stops(run, *moves) == [
        *lines("own scale,attend"),
        ("after", "norm"),
        ("before", "attention"),
        line("sizes"),
        "linear",
        line("q"),
        ("after", "attention"),
        line("add"),
    ]


def test_going_back_by_line_and_op_and_forward_again_to_the_live_stop(run):
    run(f"break {at('scale')}", "continue", "delete")
    assert stops(run, "back --line", "back --line", "back --op", "back --line", "back") == [
        *lines("kv,q"),
        "chunk",
        line("qkv"),
        ("before", "attention"),
    ]
    assert stops(run, "stepline", "nextline", "nextline", "stepline") == lines("sizes,qkv,q,unpack")
    assert "NameError" in run.error("print width")
    assert stops(run, "nextline", "nextline") == lines("view,kv")
    assert "history" not in run("nextline")["stop"] and stops(run, "nextline") == lines("scores")


@pytest.mark.parametrize(
    ("mark", "op"),
    [
        ("sizes", None),
        ("qkv", "linear"),
        ("q", None),
        ("scale", None),
        ("scores", "mT"),
        ("mask", "gt"),
        ("squares", "square"),
    ],
)
def test_a_breakpoint_stops_once_at_the_first_op_of_its_line_or_else_before_it(run, mark, op):
    def passed():
        found = []
        while (stop := run("continue")["stop"])["phase"] != "done":
            found += [(stop["line"], stop.get("op"), stop.get("message"))] * (stop["reason"] == "breakpoint")
        return found

    run(f"break {at(mark)}")
    assert passed() == [(line(mark), op, None)]
    while run.attempt("back").ok:
        pass
    assert passed() == [(line(mark), op, None)]


def test_a_breakpoint_inside_a_long_statement_stops_at_the_statement(run):
    run(f"break {at('continued')}")
    assert stops(run, "continue", "continue") == [line("long"), ("after", "")]


def test_where_the_syntax_misleads_the_stop_is_still_made_once(debug):
    run = debug(programs.guessing, torch.ones(2), {"size": lambda: 3}, torch.Tensor.neg)
    run(f"break {at('hidden op')}", f"break {at('no op after all')}")
    assert run("continue")["stop"]["line"] == line("hidden op")
    stop = run("continue")["stop"]
    assert (stop["line"], run.value("size")) == (line("no op after all"), 4) and "already run" in stop["message"]
    assert run("continue")["stop"]["reason"] == "end"


def test_a_condition_sees_the_frames_variables_before_the_debuggers_names(debug):
    run = debug(programs.decode, torch.zeros(2))
    run(f"break {at('with')} if x.sum() == 4", "continue")
    assert run.value("index") == 2 and run("continue")["stop"]["reason"] == "end"
    assert run("breaks")["breakpoints"][0]["hits"] == 1


@pytest.mark.parametrize(
    ("place", "reason"),
    [
        (line("docstring"), f"no code to run; the next that has is line {line('sizes')}"),
        (line("def"), "no code to run"),
        (line("def") - 1, "no code to run"),
        (9999, "does not exist"),
        (3, "only while the file is loaded"),
    ],
)
def test_a_line_that_cannot_run_is_refused(debug, place, reason):
    run = debug(programs.Block(), torch.randn(2, 5, 12))
    assert reason in run.error(f"break programs.py:{place}") and run("breaks")["breakpoints"] == []


def test_set_at_a_line_changes_a_parameter_and_refuses_the_rest(run):
    run(f"break {at('scale')}", "continue")
    assert "only parameters" in run.error("set x = x * 2")
    assert run("set self.qkv.bias[:] = 0", "print bool(self.qkv.bias.any())")["value"] is False


def trained(device, steps=3):
    torch.manual_seed(0)
    model, log = programs.Block().to(device), []
    model.register_forward_pre_hook(lambda module, args: args[0].to(device))
    return lambda: programs.train(model, steps, log), log


def test_the_training_loop_by_line(train, device):
    plain, expected = trained(device)
    plain()
    script, log = trained(device)
    run = train(script)
    run(f"break {at('batch')} if step == 11", "continue", "delete")
    assert len(log) == 1 and run.value("step") == 11
    assert stops(run, *["nextline"] * 7) == lines("loss,zero,backward,update,log,loop,batch")
    assert stops(run, "back --line", "back --line") == lines("loop,log") and run.value("step") == 11
    assert run("continue")["stop"]["reason"] == "exit"
    assert [entry[:2] for entry in log] == [entry[:2] for entry in expected]


@pytest.mark.parametrize("mark", ["batch", "loss", "zero", "backward", "update", "log", "loop"])
def test_a_breakpoint_on_any_line_of_the_loop_stops_once_a_step(train, mark):
    run = train(trained("cpu", 4)[0])
    run("until attention", f"break {at(mark)} if 10 < frame.step < 13")
    found = []
    while (stop := run("continue")["stop"])["reason"] != "exit":
        found.append((stop["line"], run.value("frame.step"), stop.get("message")))
    assert found == [(line(mark), 11, None), (line(mark), 12, None)]


def test_from_a_stop_in_backward_nextline_returns_to_the_script(train, device):
    run = train(trained(device)[0])
    run("break --backward attention", "continue", "delete")
    assert stops(run, "nextline", "nextline") == lines("update,log")


def test_nextline_out_of_a_function_that_a_library_called_stops_in_its_next_call(train, tmp_path):
    library = tmp_path / "site-packages" / "trainer.py"
    names = {}
    exec(compile("def fit(step):\n    for _ in range(3):\n        step()\n", str(library), "exec"), names)
    model = programs.Block()

    def step():
        model(torch.randn(2, 5, 12)).sum().backward()

    run = train(lambda: names["fit"](step))
    assert [run("nextline")["stop"]["step"] for _ in range(2)] == [0, 1]
    assert [frame["label"] for frame in run("where")["frames"]][:2] == ["step", "<lambda>"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_stops_once(debug, reentrant):
    attention = programs.Attention()
    run = debug(lambda x: checkpoint(attention, x, use_reentrant=reentrant), torch.randn(2, 5, 12).requires_grad_())
    run(f"break {at('scale')}")
    assert [run("continue")["stop"]["reason"] for _ in range(3)] == ["breakpoint", "end", "end"]
