import asyncio
from pathlib import Path

import pytest
from textual.app import App

from tdebug import ui
from tdebug.protocol.options import FormField, LoadOptions, Question, command_line
from tdebug.ui.question import QuestionDialog

CLASSES, WIDTH = FormField("-a", "classes", "10", "a guess"), FormField("-a", "width")
PICKER = Question(
    "Which one?", ["m.py:Net", "m.py:Wide", "m.py:plain"], fields={"m.py:Net": [CLASSES], "m.py:Wide": [CLASSES, WIDTH]}
)
FORM = Question("It needs these.", blanks=[WIDTH, FormField("-i", "x", "2x3")])


def answers(question, keys):
    app, results = App(css_path=Path(ui.__file__).with_name("screen.tcss")), []

    async def ask():
        async with app.run_test() as pilot:
            await app.push_screen(QuestionDialog(question, LoadOptions(target="m.py", seed=3)), results.append)
            await pilot.press(*keys.split())
            await pilot.pause()

    asyncio.run(ask())
    return [result and command_line(result) for result in results]


@pytest.mark.parametrize(
    ("question", "keys", "opened"),
    [
        (PICKER, "enter", "m.py:Net -a classes=10"),
        (PICKER, "tab 5 enter", "m.py:Net -a classes=5"),
        (PICKER, "down enter 7 enter", "m.py:Wide -a classes=10 -a width=7"),
        (PICKER, "tab 5 up down down enter", "m.py:plain"),
        (FORM, "7 enter", "m.py -a width=7 -i x=2x3"),
    ],
)
def test_one_dialog_gives_the_target_and_its_arguments(question, keys, opened):
    assert answers(question, keys) == [f"tdebug {opened} --seed 3"]


def test_a_choice_waits_for_a_field_with_no_suggestion():
    assert answers(PICKER, "down enter") == []


def test_escape_gives_no_answer():
    assert answers(PICKER, "escape") == [None]
