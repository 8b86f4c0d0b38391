"""Variables, the values beside the source, and the stack."""

import sys

import pytest
import torch
from torch import nn

import tdebug
from tdebug.protocol import requests
from tests.lines import programs
from tests.lines.programs import at, line
from tests.support import commands, replies
from tests.support import tdebug as command_line


def variables(run, command="locals"):
    return {each["name"]: each.get("shape", each.get("value")) for each in run(command)["locals"]}


def listed(run, command="list --forward"):
    return {row["line"]: row["values"] for row in run(command)["lines"]}


def frame_of_plain_run(model, x):
    """The variables of the attention as it returns, from Python itself, with their gradients."""
    found = {}

    def note(frame, event, _):
        if event == "return" and frame.f_code is programs.Attention.forward.__code__:
            found.update(frame.f_locals)

    sys.setprofile(note)
    try:
        loss = programs.loss_of(model(x))
    finally:
        sys.setprofile(None)
    wanted = {name: item for name, item in found.items() if isinstance(item, torch.Tensor) and item.requires_grad}
    return found, dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values()))))


def test_the_variables_of_a_call_that_has_returned_are_pythons_own(run, model, x):
    run("continue", "continue", "select attention")
    shown, beside = {each["name"]: each for each in run("locals")["locals"]}, listed(run)
    taken = {name: run.tensor(f"frame.{name}").detach().cpu() for name in ("q", "scores", "x", "keep")}
    assert run("info locals")["locals"] == list(shown.values()) and run.value("(scale, self.heads)") == [0.5, 3]
    run.close()
    expected, gradients = frame_of_plain_run(model, x)
    assert shown.keys() == expected.keys() and shown["length"] == {"name": "length", "value": 5}
    for name, tensor in taken.items():
        assert torch.equal(tensor, expected[name].detach().cpu()) and shown[name]["shape"] == list(tensor.shape)
    for name, gradient in gradients.items():
        assert shown[name]["grad_norm"] == pytest.approx(gradient.cpu().norm().item(), rel=1e-5)
    (mixed,) = beside[line("mix")]
    assert (mixed["name"], mixed["max"]) == ("x", expected["x"].max().item())


def test_beside_each_line_is_what_it_assigned_or_returned(run):
    run("continue", "continue", "select attention")
    rows = listed(run)
    summary = {number: [(each["name"], each.get("relation")) for each in values] for number, values in rows.items()}
    assert summary[line("qkv")] == [("q", "view"), ("k", "view"), ("v", "view")]
    assert summary[line("scores")] == [("scores", None)] and summary[line("merge")] == [("return", "copy")]
    assert summary[line("docstring")] == summary[line("continued")] == []
    assert [each["shape"] for each in rows[line("def")]] == [[2, 5, 12]]
    text = run.text("list --forward")
    assert "bool[2,3,5,5]" in text and "f32[2,3,5,5]" not in text and "grad " in text


def test_a_line_stop_has_only_what_has_been_assigned_so_far(run):
    run(f"break {at('scale')}", "continue")
    assert variables(run).keys() == {"self", "x", "batch", "length", "width", "q", "k", "v"}
    assert listed(run, "list")[line("scale")] == [] and run("info")["tensors"][-1]["name"] == "v"
    run("back --line")
    assert variables(run)["k"] == [2, 5, 12] and run("hist k") and run("map q") and run("origin q")


def test_at_the_live_stop_the_callers_variable_still_comes_first_and_says_so(run):
    reply = run("until attention", "print scale")
    assert reply["value"] == 7 and "the caller's" in reply["notes"][0] and variables(run)["scale"] == 0.5
    assert run.value("length") == 5 and run("back --line", "print scale")["value"] == 0.5


def test_a_condition_on_a_module_sees_the_variables_of_its_forward(run):
    assert run("break attention if scores.shape[-1] == 5", "continue")["stop"].get("message") is None


def test_a_cache_opens_and_is_as_it_was_then(debug, device):
    run = debug(programs.decode, torch.ones(2, 2).to(device))
    run("continue")
    assert variables(run)["cache"] == "Cache of 6 tensors" and "extra" not in variables(run)
    (layers, seen) = run("locals cache")["locals"][0]["parts"]
    assert [part["name"] for part in layers["parts"][2]["parts"]] == ["cache.layers[2].keys", "cache.layers[2].values"]
    assert seen == {"name": "cache.seen", "value": 0} and run.value("cache.layers[2].values.tolist()") == [
        [7, 7],
        [7, 7],
    ]
    assert run.value("base.tolist()") == [[2, 2], [1, 1]]
    while run("back --line")["stop"]["line"] != line("branch"):
        assert len(run.value("base.tolist()")) == 2
    assert run.value("(len(cache.layers), index, base.tolist())") == [2, 1, [[1, 1], [1, 1]]]


def test_a_line_in_a_loop_shows_the_selected_pass_and_no_other(debug):
    run = debug(programs.decode, torch.zeros(1, 1))
    run("continue")
    passes = []
    for _ in range(3):
        while run("back --line")["stop"]["line"] != line("append"):
            pass
        rows = listed(run)
        figures = [
            [each.get("max", each.get("value")) for each in rows[line(mark)]] for mark in ("for", "branch", "step")
        ]
        passes.append((figures, f"pass {3 - len(passes)} of 3" in run.text("list")))
    assert passes == [([[2], [], [3]], True), ([[1], [101], [2]], True), ([[0], [], [1]], True)]


def test_an_object_that_was_not_recorded_is_never_passed_off_as_another(debug):
    def forward(x):
        many = [x] * 500
        return many[0] + 1

    run = debug(forward, torch.ones(2))
    run("continue")
    assert variables(run)["many"] == "<list of 500>" and "TypeError" in run.error("print len(many)")


def test_no_code_of_a_variables_runs(debug):
    touched = []

    class Touchy(dict):
        def __getattribute__(self, name):
            touched.append(name)

        __len__ = __iter__ = __repr__ = __eq__ = __getitem__ = items = lambda *_: touched.append("method")

    def forward(x):
        held = Touchy(a=x)
        return x + (held is None)

    run = debug(forward, torch.ones(2))
    run("stepline", "nextline", "locals", "list", "continue", "locals held")
    assert touched == []


def test_op_rows_and_findings_use_the_variables_names(run):
    rows = run("continue", "select attention", "unfold")["calls"]
    assert [(row["label"], row["variable"]) for row in rows if row["variable"]][:3] == [
        ("chunk", "q, k, v"),
        ("transpose", "q"),
        ("transpose", "k"),
    ]


def roots(x):
    shifted = x - 5
    return shifted.sqrt() + x


def test_a_fault_marks_its_line_and_underlines_its_expression(debug):
    def mismatched(x):
        return x.sum() + (x @ x).sum()

    named = f"`shifted` (line {roots.__code__.co_firstlineno + 1})"
    assert named in str(tdebug.check(roots, torch.ones(2, requires_grad=True)))
    for function, expression in ((roots, "shifted.sqrt()"), (mismatched, "x @ x")):
        run = debug(function, torch.ones(2, 3))
        source = run.debuggee.ask(requests.ReadSource(run("continue")["stop"]["finding"]["call"]))
        (marked,) = [each for each in source.lines if each.fault]
        assert expression in marked.text and variables(run)["x"] == [2, 3]
        assert sys.version_info < (3, 11) or marked.text[slice(*marked.underline)] == expression


def test_a_watched_run_names_the_variables_behind_its_nan(train):
    class Roots(nn.Linear):
        def forward(self, x):
            return roots(super().forward(x))

    run = train(lambda: Roots(2, 2)(torch.ones(2)).sum().backward(), pause=False)
    finding = run("where")["stop"]["finding"]
    assert "`shifted` (line" in " ".join([finding["message"], *finding["details"]])
    assert run(f"select #{finding['call']}", "print bool(shifted.max() < 0)")["value"]


def test_up_down_and_expressions_reach_the_script_from_inside_a_library(train):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=3, n_head=2, n_embd=8, vocab_size=20)).eval()

    def ask(prompt):
        temperature = 0.25
        return model.generate(prompt, max_new_tokens=3, pad_token_id=0), temperature

    def script():
        mine = "outer"
        return ask(torch.tensor([[1, 2, 3]])), mine

    run = train(script)
    run("until transformer.h.2.attn", "until transformer.h.2.attn")
    assert run.value("(temperature, mine, list(prompt.shape))") == [0.25, "outer", [1, 3]]
    (cache,) = [name for name, text in variables(run).items() if "Cache of 6 tensors" in str(text)][:1]
    assert run.value(f"list(frame.{cache}.layers[0].keys.shape)") == [1, 2, 4, 4]
    where = run("where")
    assert [frame["label"].rpartition(".")[2] for frame in where["frames"]][:3] == ["_sample", "ask", "script"]
    assert run(f"up {len(where['stack']) + 1}")["call"]["label"] == "ask" and variables(run)["temperature"] == 0.25
    assert run("up")["call"]["label"] == "script" and run("down 3")["call"]["module"] == ""


def test_at_a_line_the_stack_is_of_frames(run):
    run(f"break {at('unpack')}", "continue")
    assert [frame["line"] for frame in run("where")["frames"]] == [line("unpack"), line("q"), line("attend")]
    assert [call["module"] for call in run("where")["stack"]] == ["attention", ""]
    assert run("up 2", "print scale")["value"] == 7 and "outermost" in run.error("up")
    assert run("down", "print length")["value"] == 5


def test_lines_are_kept_under_run_only_when_asked_for(train):
    def script():
        programs.train(programs.Block(), 2, [])

    run = train(script, pause=False, record=True)
    run("select attention")
    assert "--lines" in run.error("locals")
    run.close()
    run = train(script, pause=False, record=True, lines=True)
    assert run("select attention", "print scale")["value"] == 0.5


def test_a_saved_file_has_the_lines_but_no_string_of_the_scripts(train, tmp_path):
    run = train(lambda: programs.train(programs.Block(), 2, []))
    run(f"break {at('scale')}", "continue", "nextline", "delete")
    asked = "locals", "list", "where", "print list(q.shape)", "back --line", "locals", "stepline", "up 2", "print step"
    run(f"save {tmp_path}/a.tdb")
    live = [run(each) for each in asked]
    saved = replies(command_line(tmp_path / "a.tdb", *commands(*asked, "print secret")))
    for reply in (*live, *saved):
        reply.get("stop", {}).pop("reason", None)
    for then, reply in zip(live, saved):
        assert all(reply[key] == then[key] for key in then.keys() - {"text"})  # That depends on the width.
    assert "left out of the file" in saved[-1]["text"]


def in_place(x):
    h = x.clone()
    row = h[0]
    h.mul_(-3)
    for outer in range(2):
        for inner in range(2):
            if inner == 0:
                first = outer
            else:
                second = outer
    return h + row + first + second


def test_history_has_what_an_op_wrote_in_place_earlier_in_the_line(debug):
    run, start = debug(in_place, torch.ones(2, 1)), in_place.__code__.co_firstlineno
    run("continue", "back --op", "back --op", "back --op", "back --op")
    assert run.value("(float(h.max()), float(row))") == [-3, -3]
    run("back --line", "back --line", f"break test_variables.py:{start + 3} if h.max() < 0")
    assert run("continue")["stop"]["op"] == "mul_"


def test_a_loop_that_has_ended_shows_only_its_last_pass(debug):
    run, start = debug(in_place, torch.ones(2, 1)), in_place.__code__.co_firstlineno
    run("continue")
    rows = listed(run)
    assert [[each["value"] for each in rows[start + n]] for n in (4, 5, 7, 9)] == [[1], [1], [], [1]]
    assert run.text("list --forward").count("pass 2 of 2") == 2


def test_an_input_is_not_shown_as_assigned(train):
    def script():
        model, x = nn.Linear(2, 2), torch.ones(2)
        y = model(x)
        return y

    run = train(script, lines=True)
    run("nextline")
    rows = listed(run, "list")
    assert [each["name"] for each in rows[script.__code__.co_firstlineno + 2]] == ["y"]
