"""The actions that no pane owns."""

from dataclasses import replace
from functools import partial
from typing import Any

from textual.app import App

from tdebug.client.commands.table import help_lines
from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import by_place
from tdebug.render.text import DIM, TerminalStyle, safe
from tdebug.ui import jobcontrol
from tdebug.ui.console import PromptMode
from tdebug.ui.controller import MainController
from tdebug.ui.dialogs import ChoiceDialog, HelpDialog
from tdebug.ui.follower import ExitReason
from tdebug.ui.panes.base import Pane

FEW_RANKS = 8  # With more, the key for the next rank goes to one at another place.


class GlobalActions:
    def __init__(self, app: App[ExitReason], debuggee: Debuggee, controller: MainController) -> None:
        self._app, self._debuggee, self._controller = app, debuggee, controller
        self._workspace, self._layout = controller.workspace, controller.layout

    # On the program

    def action_command(self, line: str) -> None:
        self._controller.run_key_command(line)

    def action_prompt(self, mode: PromptMode) -> None:
        self._controller.open_prompt(mode)

    def action_pause(self) -> None:
        self._controller.pause()

    def action_quit(self) -> None:
        self._controller.quit()

    def action_restart(self) -> None:
        restart = partial(self.action_command, "restart")
        if self._controller.is_training:
            question = "Restart the script? What it has done so far will be lost."
            self._app.push_screen(ChoiceDialog(question, {"y": ("restart it", restart)}))
        else:
            restart()

    def action_rollback(self) -> None:
        workspace, stop = self._workspace, self._debuggee.status.stop
        step = stop.step if stop and stop.past else stop.remedies.rollback if stop and stop.remedies else None
        if workspace.detail is workspace.training and (step is None or workspace.training.state.step is not None):
            step = workspace.training.kept_step
        if step is None:
            self._controller.say("choose a kept step in the Training pane first, or type :rollback STEP", DIM)
            return
        question = f"Roll back to step {step:,}? What the model has learned since will be lost."
        self._app.push_screen(
            ChoiceDialog(question, {"y": ("roll back", partial(self.action_command, f"rollback {step}"))})
        )

    def action_toggle_breakpoint(self) -> None:
        if pattern := self._under_cursor:
            line = self._workspace.source.line if self._workspace.focused is self._workspace.source else None
            same = [point.number for point in self._debuggee.status.breakpoints if point.pattern == pattern]
            numbers = " ".join(map(str, {*same, *(line.breakpoints if line else ())}))
            self._controller.run_command(
                f"delete {numbers}" if numbers else f"break {self._phase_option}{pattern}", by_key=True
            )

    def action_run_to_cursor(self) -> None:
        row, pattern = self._workspace.calls.row, self._under_cursor
        if row and pattern == row.pattern and row.kind == "module":
            self._controller.run_command(f"until {pattern}", by_key=True)
        elif pattern:
            self._controller.continue_after(f"tbreak {self._phase_option}{pattern}")

    @property
    def _under_cursor(self) -> str:
        """As a breakpoint's pattern."""
        row, source = self._workspace.calls.row, self._workspace.source.state
        if self._workspace.focused is self._workspace.source:
            return source.file and f"{source.file}:{source.cursor}"
        return row.pattern if row else ""

    @property
    def _phase_option(self) -> str:
        stop = self._debuggee.status.stop
        return "--backward " if stop and stop.phase == "backward" else ""

    def action_next_rank(self) -> None:
        ranks, current = self._debuggee.ranks, self._debuggee.current
        groups = list(by_place(ranks).values())
        if len(ranks) <= FEW_RANKS or len(groups) == 1:
            groups = [[rank] for rank in ranks]
        at = next((number for number, group in enumerate(groups) if current in group), -1)
        self._debuggee.select(groups[(at + 1) % len(groups)][0])

    # On the screen

    def action_help(self) -> None:
        self._app.push_screen(HelpDialog(help_lines))

    def action_palette(self) -> None:
        self._app.action_command_palette()

    def action_suspend(self) -> None:
        jobcontrol.suspend(self._app, whole_job=True)

    def action_show_pane(self, number: int) -> None:
        if number < len(self._workspace.tabs):
            self.show(self._workspace.tabs[number])

    def show(self, pane: Pane[Any]) -> None:
        workspace = self._workspace
        workspace.detail_focused |= self._layout.zoomed or pane in (workspace.detail, workspace.training)
        self._controller.follower.choose(pane)

    def action_switch_focus(self) -> None:
        self._workspace.detail_focused = not self._workspace.detail_focused

    def action_zoom(self) -> None:
        workspace = self._workspace
        self._layout.zoomed = not self._layout.zoomed
        workspace.detail_focused |= self._layout.zoomed and workspace.detail is not workspace.tabs[0]

    def action_swap_source(self) -> None:
        workspace = self._workspace
        workspace.source_grew = False
        workspace.source_is_large, workspace.detail_focused = not workspace.source_is_large, False

    def action_toggle_source(self) -> None:
        self._workspace.source.toggle_forward()

    def action_toggle_theme(self) -> None:
        terminal = self._workspace.terminal = replace(self._workspace.terminal, dark=not self._workspace.terminal.dark)
        self._app.theme = theme_of(terminal)

    def action_copy(self) -> None:
        workspace = self._workspace
        row = workspace.calls.row if workspace.focused is workspace.calls else None
        lines = (workspace.source_box if workspace.focused is workspace.source else workspace.detail_box).content.lines
        self._app.copy_to_clipboard(row.pattern if row else "\n".join(safe(line).plain.rstrip() for line in lines))
        self._controller.say(f"copied {row.pattern if row else 'the pane'}", DIM)

    def action_reset_view(self) -> None:
        self._layout.zoomed, self._controller.console.new_lines = False, 0
        self._workspace.selection = replace(self._workspace.selection, pinned=None, cost="")
        if self._workspace.calls.state.filter:
            self._controller.set_filter("")


def theme_of(terminal: TerminalStyle) -> str:
    return "ansi-dark" if terminal.dark else "ansi-light"
