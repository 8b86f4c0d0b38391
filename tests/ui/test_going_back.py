"""Rewinding, dropping an update and rolling back, by keyboard."""

import pytest

from tdebug.ui.dialogs import ChoiceDialog
from tests.support import eventually
from tests.training.trainers import Trainer, assert_same_bits, plainly


@pytest.fixture
def at_nan(train, show):
    trainer = Trainer(poison=9)
    return trainer, show(train(trainer, keep_every=4, pause=False))


def test_enter_rewinds_and_the_header_says_so(at_nan):
    screen = at_nan[1]
    assert "U rolls back to step 8" in screen.box("log")
    header = screen.press("7").press("7").press("[").press("[").press("enter").box("header")
    assert "step 4" in header and "the past (now: step 9)" in header
    assert "matches the run" in screen.box("log") and "step 8" not in screen.box("log")
    assert "the past" not in screen.press("P").box("header") and "U rolls back to step 8" in screen.box("log")


@pytest.mark.parametrize(("key", "rollback"), [("s", None), ("u", 8)])
def test_continue_asks_before_it_applies_a_nan(at_nan, key, rollback):
    trainer, screen = at_nan
    assert isinstance(screen.press("c").app.screen, ChoiceDialog)
    assert "step 9" in screen.press("escape").box("header")
    screen.press("c").press(key)
    eventually(lambda: "exited with status 0" in screen.box("header"))
    assert_same_bits(trainer.end, plainly(poison=9, at=9, rollback=rollback).end)


def test_rollback_asks_and_goes_to_the_step_that_is_shown(at_nan):
    trainer, screen = at_nan
    assert isinstance(screen.command("rewind 5").press("U").app.screen, ChoiceDialog)
    screen.press("y").press("c")
    eventually(lambda: "exited with status 0" in screen.box("header"))
    assert_same_bits(trainer.end, plainly(poison=9, at=9, rollback=4).end)
