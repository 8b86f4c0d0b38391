"""The table of actions, and the keys that belong to no pane."""

import pytest
import torch

from tdebug.ui import actions
from tdebug.ui.dialogs import ChoiceDialog
from tests.ui import sample


def training_loop():
    model = sample.Tiny()
    for _ in range(2):
        sample.loss(model(sample.pattern(2, 1, 6, 6))).backward()


def test_every_action_has_its_method_and_an_argument_for_each_key(screen):
    controller, workspace = screen.app.controller, screen.workspace
    panes = [workspace.calls, workspace.source, *workspace.tabs, workspace.diff, workspace.training]
    panes.append(workspace.profile)
    owners = {pane.name: [pane] for pane in panes} | {"Moving": panes, "Console": [controller.console]}
    for group, listed in actions.ACTIONS.items():
        for action in listed:
            for owner in [screen.app.global_actions] if group in actions.GLOBAL else owners[group]:
                assert callable(getattr(owner, f"action_{action.name}"))
            assert len(action.arguments) in (0, len(action.keys.split()))


def test_no_key_hides_another():
    general = [key for action in actions.in_groups(*actions.GLOBAL) for key in action.keys.split()]
    for group in actions.ACTIONS.keys() - {*actions.GLOBAL, "Console"}:
        keys = general + [key for action in actions.ACTIONS[group] if not action.only_in for key in action.keys.split()]
        assert len(keys) == len(set(keys)), group


@pytest.mark.parametrize("number", "123456")
def test_every_key_of_a_pane_works_with_any_tensor(debug, show, number):
    screen = show(debug(torch.nn.Identity(), torch.tensor(2.0, requires_grad=True)), (80, 24)).press(number, "tab")
    keys = [key for action in actions.in_groups(screen.workspace.detail.name, "Moving") for key in action.keys.split()]
    for key in ["c", *keys]:
        assert "internal error" not in screen.press(key).box("detail") + screen.box("log"), key


def test_help_and_the_palette_come_from_the_table(screen):
    shown = screen.press("?").box("help")
    assert all(action.help in shown for action in actions.ACTIONS["General"])
    screen.press("q", "2")
    titles = {entry.title for entry in screen.app.get_system_commands(screen.app.screen)}
    assert {"restart", "show Graph", "sort the channels by energy"} <= titles and "change the order" not in titles


def test_keys_typed_ahead_act_where_the_moves_before_them_end(tiny, screen):
    screen.app.call_from_thread(lambda: [screen.app.simulate_key(key) for key in ("space", "space", "b", "end", "u")])
    screen.press()
    assert [point["pattern"] for point in tiny("breaks")["breakpoints"]] == ["features.1"]
    assert "after head" in screen.box("header")
    assert "history" in screen.press("backspace").box("header")


def test_the_console_completes_and_remembers(screen):
    prompt = screen.app.controller.console.prompt
    assert screen.press(":", *"until he", "tab") and prompt.value == "until head"
    assert "after head" in screen.press("enter").box("header")
    assert "4242" in screen.press(*"6*707", "enter").box("log")
    assert screen.press("up", "up") and prompt.value == "until head"


def test_a_command_opens_its_pane_on_its_tensor(screen):
    assert "out.sum(1)[0, :, :]" in screen.press("space").command("map out.sum(1)").box("detail")
    assert "4 tiles" in screen.press("escape").box("detail")


@pytest.mark.parametrize(("answer", "commands"), [("escape", []), ("n", []), ("r", []), ("y", ["restart"])])
def test_r_asks_before_it_restarts_a_training_run(train, show, monkeypatch, answer, commands):
    screen, given = show(train(training_loop)), []
    monkeypatch.setattr(screen.app.controller, "run_command", lambda line, **_: given.append(line))
    assert isinstance(screen.press("r").app.screen, ChoiceDialog) and given == []
    assert screen.press(answer) and given == commands


def test_q_asks_in_a_training_run_until_its_script_has_ended(train, show):
    screen = show(train(training_loop))
    assert isinstance(screen.press("q").app.screen, ChoiceDialog)
    screen.press("escape")
    while not screen.debuggee.ended:
        screen.command("continue")
    assert screen.leave_with("q") == "quit"


def test_q_and_r_ask_nothing_about_a_model(screen, monkeypatch):
    given = []
    monkeypatch.setattr(screen.app.controller, "run_command", lambda line, **_: given.append(line))
    assert screen.press("r") and given == ["restart"]
    assert screen.leave_with("q") == "quit"


def test_the_profile_key_opens_the_pane_and_the_calls_show_its_figures(screen):
    screen.press("$")
    assert "with its children" in screen.box("detail") and "forward" in screen.box("calls")
    assert "peak" in screen.press("m").box("detail")
    assert "forward" not in screen.press("escape").box("calls")


def test_a_pane_without_the_focus_says_to_press_tab_before_its_arrow_keys(screen):
    assert "tab enter go to call" in screen.command("continue").press("3").box("detail")
    focused = screen.press("tab").box("detail")
    assert "enter go to call" in focused and "tab enter" not in focused


def test_on_a_small_screen_a_fault_shows_its_fix_and_a_restart_clears_it(debug, show, monkeypatch):
    screen = show(debug(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(9, 2)), torch.ones(4, 2, 5)), (80, 24))
    assert "Fix: Build 1 for 10 features" in screen.command("continue").box("detail")
    assert screen.command("print 6 * 7").box("log").split()[-1] == "42"
    monkeypatch.setattr(screen.debuggee, "resume", lambda *_: None)  # A program in this process would end.
    assert screen.press("r").box("log").split()[-2:] == [":", "restart"]


def test_the_findings_of_a_watched_run_say_how_to_check_its_model(train, show):
    screen = show(train(training_loop, pause=False), (80, 24)).press("5")
    assert "5 Findings" in screen.box("detail")
    assert "tdebug run --check" in " ".join(screen.box("detail").replace("│", " ").split())
