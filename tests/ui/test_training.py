"""The Training pane."""

import itertools
import threading

import pytest

from tdebug.protocol import wire
from tdebug.training.layers import Layer
from tdebug.training.timeline import Timeline
from tests.support import eventually
from tests.training.test_timeline import fit, network

LAYERS = [("embed", "weight"), *((f"blocks.{n}.{part}", "weight") for n in range(3) for part in ("attn", "mlp"))]


def made_up():
    """A spike at step 100, and a layer that runs away from step 240 until the loss overflows."""
    timeline = Timeline()
    table = timeline.layers
    columns = [table.column(Layer("Net", *names)) for names in LAYERS]
    for step in range(300):
        loss = {100: 9.0, 299: float("nan")}.get(step, 0.1 + 30 / (step + 10))
        seconds = {"time": 0.1, "data": 0.03, "forward": 0.02, "backward": 0.04, "optimizer": 0.01}
        figures = {("loss", ""): loss, ("gradnorm", ""): loss / 2, ("lr", ""): min(step, 60) / 6e4, ("memory", ""): 2e9}
        for key, figure in (figures | {("time", part): spent for part, spent in seconds.items()}).items():
            timeline.curve(*key).add(step, figure)
        if step % 10 == 0:
            sizes = {column: 1e-3 * (1 + column) * (5 if step == 100 else 1) for column in columns}
            sizes[columns[3]] *= 1.06 ** max(0, step - 240)
            for metric in ("update", "grad"):
                table.put(table.sample(step), metric, sizes)
    return timeline


@pytest.fixture
def paused(train):
    run = train(fit(network(), 1))
    run.session.run.timeline = made_up()
    return run


def test_golden(paused, show, golden):
    screen = show(paused).press("7", "z", "left", "left", "left", "left", "down", "down", "down")
    golden("training", screen.box("detail"))
    golden("training-small", show(paused, (80, 24)).press("7", "z", "m", "a").box("detail"))


def test_the_cursor_stands_on_a_spike_and_follows_the_run_again(paused, show):
    screen = show(paused).press("7", "z", "home")
    for _ in range(3):
        screen.press(".")
    shown = screen.press("left").press("left").box("detail")
    assert "step 100: embed.weight  0.005, 5× its usual" in shown and "↑ 100" in shown
    assert "↑ 101" in screen.press("w").press("right").box("detail")
    assert "step 299" in screen.press("end").box("detail") and screen.workspace.training.state.step is None


def test_folding_and_the_metrics(paused, show):
    screen = show(paused).press("7", "z")
    assert "▸ blocks.1 " in screen.press("-").press("-").box("detail")
    shown = screen.press("-").press("down").box("detail")
    assert "▸ blocks " in shown and "step 290: blocks.1.attn.weight  0.0737, 18× its usual" in shown
    assert "▸ blocks.2 " in screen.press("o").box("detail") and "▸ blocks.2 " not in screen.press("-").box("detail")
    assert "output RMS  no layer has a figure yet" in screen.press("M").box("detail")
    assert "loss log" in shown and "loss log" not in screen.press("l").box("detail")


def test_it_fills_the_screen_while_the_script_trains(train, show):
    counter, seen = itertools.count(), threading.Event()
    screen = show(train(fit(network(), 9, each=lambda: next(counter) == 5 and seen.wait(120))))
    screen.debuggee.on_output(wire.Output(b"epoch 1\n"))
    screen.app.call_from_thread(screen.app.controller.run_command, "continue", timeout=0)
    try:
        eventually(lambda: "1.1.weight" in screen.box("detail") and screen.workspace.detail_box.room[0] == 118)
        assert "epoch 1" in screen.box("detail")
        screen.app.call_from_thread(screen.app.simulate_key, "6")
        eventually(lambda: "1.1.weight" not in screen.box("detail"))
    finally:
        seen.set()
    eventually(lambda: "exited with status 0" in screen.box("header"))
    assert "step 8" in screen.command("timeline").box("detail")


def test_a_model_has_no_training_pane(screen):
    assert "Train" not in screen.press("7").command("timeline").box("detail")
