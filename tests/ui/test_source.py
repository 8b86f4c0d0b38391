"""Stepping by line on the screen, and blocks in the console."""

import pytest
import torch
from textual import events

from tests.lines import programs
from tests.lines.programs import line


def test_the_source_grows_at_a_line_and_the_tensor_pane_has_the_variables(screen, golden):
    screen.press("x").press("x").press("x")
    golden("source-by-line", screen.box("source") + screen.box("detail"))
    assert "maps" in screen.press("[").press("2").box("detail")
    assert screen.press("n").workspace.focused is screen.workspace.calls


def test_a_past_calls_variables_are_a_key_away(screen):
    shown = screen.press("c").press("V").box("detail")
    assert "Tiny.forward" in shown and "pooled" in shown and "pooled" not in screen.press("V").box("detail")


@pytest.mark.parametrize("size", [(120, 36), (80, 24)])
def test_the_source_scrolls_sets_breakpoints_and_goes_to_ops(debug, show, size):
    screen = show(debug(programs.Block(), torch.randn(2, 5, 12)), size).press("X")
    screen.press(*["up"] * (line("own scale") - line("merge"))).press("b")
    assert f"● {line('merge')}" in screen.box("source").replace("  ", " ")
    assert "has no code" in screen.press("down").press("u").box("log")
    screen.press("c")
    rows = "".join(row.strip("│ ") for row in screen.box("source").splitlines()).replace(" ", "")
    assert "returnx.transpose(1,2).reshape(batch,length,width)#merge" in rows
    screen.press("up").press("enter")
    assert screen.workspace.calls.row.label == "mul" and "→ x" in screen.box("calls")
    assert '1 """Models to step' in screen.press("0").press("home").box("source")


def test_the_arrow_keys_choose_a_pass_and_a_key_opens_a_cache(debug, show):
    screen = show(debug(programs.decode, torch.zeros(1, 1))).press("c")
    assert "cache: Cache of 6 tensors" in screen.press("p").box("detail")
    assert "layers[2].keys" not in screen.box("detail") and "[2].keys" in screen.press("O").box("detail")
    screen.press(*["up"] * (line("result") - line("step"))).press("left")
    assert "pass 2 of 3" in screen.box("source") and "index=1" in screen.box("detail")


def test_the_console_takes_a_block_and_a_paste(screen):
    def typed(*lines):
        for text in lines:
            screen.press(*text, "enter")
        return screen.box("log")

    screen.press(":")
    assert "… " in typed("for n in (1, 2):", " total = n * 21") and "42" in typed("", "total")
    screen.press("escape")
    pasted = "    def f(n):\r\n        m = n + 1\r\n\r\n        return m * 111\r\n    f(2)\r\n"
    screen.app.call_from_thread(screen.app.post_message, events.Paste(pasted))
    assert "333" not in screen.press().box("log") and "333" in typed("")
    screen.app.call_from_thread(screen.app.post_message, events.Paste("layer\nprint name"))
    assert "'features.0'" in screen.press().press("enter").box("log")
