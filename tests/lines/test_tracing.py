"""Tracing lines leaves the program, and other tracers, alone."""

import io
import pdb
import sys
import weakref

import coverage
import pytest
import torch
from torch import nn

import tdebug
from tdebug.engine.hooks import lines as line_hooks
from tests.lines import programs
from tests.lines.programs import at, line


@pytest.mark.parametrize("record", [False, True])
def test_nothing_is_traced_before_it_is_asked_for_or_after(train, record):
    log, before = [], []

    def script():
        before.append(sys.gettrace())
        programs.train(programs.Block(), 5, log)

    run = train(script, record=record)
    run("tbreak norm if step == 3", "continue", "nextline", "nextline", "continue")
    assert [entry[2] for entry in log[1:]] == before * 4  # Step 0 had the first stop.


@pytest.mark.parametrize("moves", [["continue"], ["nextline"] * 3, ["locals", "print big.sum()", "continue"]])
def test_no_tensor_is_kept_alive(train, moves):
    alive = []

    def work():
        big, other = torch.ones(100_000), torch.ones(3)
        first, second = weakref.ref(big), weakref.ref(other)
        nn.Linear(1, 1)(torch.ones(1))
        size = len(big)
        del big
        alive.append(first() is not None)
        other = alive.append(size == 0) or None; alive.append(second() is not None)  # noqa: E702  # fmt: skip

    run = train(work)
    run("nextline", "nextline", *moves)
    run("continue")
    assert alive == [False, False, False]


def test_a_programs_own_locals_are_left_whole(train):
    seen = []

    def work():
        first = 1
        mine = locals()
        nn.Linear(1, 1)(torch.ones(1))
        second = first + 1
        seen.append((mine["first"], second))

    train(work)("nextline", "nextline", "continue")
    assert seen == [(1, 2)]


def test_the_compiled_graphs_are_the_same(train):
    def graphs_of(start):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward

        def broken(x):
            y = programs.split(x, 3).sin()
            torch._dynamo.graph_break()
            return y.cos()

        def script():
            block, function = torch.compile(programs.Block(), backend=backend), torch.compile(broken, backend=backend)
            for _ in range(2):
                hidden = block(torch.randn(2, 5, 12))
                function(hidden).sum().backward()

        torch._dynamo.reset()
        start(script)
        return graphs

    def step_through(script):
        run = train(script)
        run(f"break {at('unpack')}")
        while (stop := run("stepline")["stop"])["reason"] != "exit":
            assert stop["reason"] == "step" and stop["file"] != programs.__file__

    def untraced(script):
        train(script, pause=False).close()

    expected = graphs_of(untraced)
    assert len(expected) == 3 and graphs_of(step_through) == expected


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_coverage_sees_the_same_lines(train, monkeypatch, core):
    monkeypatch.setenv("COVERAGE_CORE", core)

    def covered(start):
        measure = coverage.Coverage(data_file=None, include=programs.__file__, branch=True, config_file=False)

        def script():
            measure.start()
            programs.train(programs.Block(), 2, [])
            programs.decode(torch.ones(2))
            measure.stop()

        start(script)
        return sorted(measure.get_data().arcs(programs.__file__))

    def step_through(script):
        run = train(script)
        assert [run("stepline")["stop"]["line"] for _ in range(3)] == [line("own scale"), line("attend"), line("sizes")]
        assert run(f"break {at('scale')}", "continue", "continue", "print length")["value"] == 5
        assert run("delete", "continue")["stop"]["reason"] == "exit"

    plain = covered(lambda script: script())
    assert (line("scale"), line("scores")) in plain and covered(step_through) == plain


def test_pdb_steps_in_a_traced_frame_and_tdebug_goes_on_after_it(train):
    shown, model = io.StringIO(), programs.Block()

    def script():
        model(torch.randn(2, 5, 12))
        pdb.Pdb(
            stdin=io.StringIO("next\nnext\np first + 1\ncontinue\n"), stdout=shown, nosigint=True, readrc=False
        ).set_trace()
        first = 41
        second = first
        model(torch.randn(2, 5, 12) * second)

    run = train(script)
    run(f"break {at('scale')}")
    assert [run("continue")["stop"]["reason"] for _ in range(3)] == ["breakpoint", "breakpoint", "exit"]
    assert "42" in shown.getvalue()


def test_check_gives_another_tracer_its_place_back():
    seen = []

    def theirs(frame, event, _):
        if frame.f_code is programs.split.__code__:
            seen.append((event, frame.f_lineno))
            return theirs

    earlier = sys.gettrace()
    sys.settrace(theirs)
    try:
        assert tdebug.check(programs.Block(), torch.randn(2, 5, 12), loss_fn=programs.loss_of).ok
        assert sys.gettrace() is theirs
    finally:
        sys.settrace(earlier)
    assert seen[1:4] == [("line", line("unpack")), ("line", line("view")), ("return", line("view"))]


def test_a_long_python_loop_ends_the_tracing_but_not_a_breakpoint(debug, monkeypatch):
    monkeypatch.setattr(line_hooks, "VISIT_LIMIT", 10)
    run = debug(programs.decode, torch.ones(2))
    run("continue")
    assert "only the first 10 lines" in run.error("locals")
    run = debug(programs.decode, torch.ones(2))
    assert run(f"break {at('with')} if index == 2", "continue", "print len(cache.layers)")["value"] == 2
