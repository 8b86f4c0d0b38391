"""The screen's controller: it follows the program's stops, runs commands, and has the actions that no pane owns."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from msgspec import structs
from rich.text import Text
from textual.app import App

from tdebug.client.command import CommandResult
from tdebug.client.commands.table import help_lines
from tdebug.client.console import Console, split_command
from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import by_place, troubles
from tdebug.protocol import requests, wire
from tdebug.protocol.options import LoadOptions, command_line
from tdebug.protocol.views import Remedies, Status, Stop
from tdebug.render import reports
from tdebug.render.text import DIM, FAULT, SUSPECT, TerminalStyle, safe, wrap
from tdebug.ui import jobcontrol
from tdebug.ui.console import ConsoleBox, PromptMode, echoed
from tdebug.ui.dialogs import ChoiceDialog, HelpDialog
from tdebug.ui.header import header
from tdebug.ui.layout import ScreenLayout
from tdebug.ui.panes.base import Pane
from tdebug.ui.widgets import Content
from tdebug.ui.worker import Post, Worker
from tdebug.ui.workspace import Workspace

# Why the screen closed. With "leave_running" the program is resumed first; with "relaunch" it is started again.
ExitReason = Literal["quit", "detach", "leave_running", "relaunch", "refused"]
SLOW_SECONDS = 0.6  # Work that takes longer says so.
MOVE_SECONDS = 3  # A move that takes longer is a run, and later keys no longer wait for it.
FEW_RANKS = 8  # With more, the key for the next rank goes to one at another place.
SHORT_RESULT = 4  # A command's result of this many lines is printed, even if a pane shows it too.


class MainController:
    """Call it only on the event loop."""

    def __init__(
        self, app: App[ExitReason], debuggee: Debuggee, terminal: TerminalStyle, post: Post, can_relaunch: bool
    ) -> None:
        self._app, self._debuggee, self._post, self._can_relaunch = app, debuggee, post, can_relaunch
        self.workspace = Workspace(debuggee, terminal, post, self._complain)
        self.workspace.run_command = self.action_command
        self.console = ConsoleBox(self._submitted, self._complete, self.arrange)
        self.layout = ScreenLayout(self.workspace, self.console)
        self._runner = Worker(post)  # For commands, so that a long one does not hold up drawing.
        self._key_commands = 0  # How many commands that were given by key have yet to finish.
        self._status_seen: Status | None = None
        self._stop_seen: object = None
        self._change_announced = False
        self._has_stopped = False
        self._end_shown = False  # Moves through the history of an ended script come back to its end.
        self._notes_said: set[str] = set()
        self._running_since: float | None = None
        self._step_at_stop = 0
        self._source_grew = False  # By itself, at a line. It then shrinks again at a module.
        self._rewound_to: int | None = None
        self._offer: list[Text] = []  # The remedies of this stop. At another, their keys do something else.
        self._chosen_while_running: Pane[Any] | None = None
        self._troubles: list[tuple[str, list[Text]]] = []  # Of lost, slow or refusing ranks, while that lasts.
        self._size_sent: wire.Resize | None = None

    def start(self, commands: list[str]) -> None:
        workspace, debuggee = self.workspace, self._debuggee
        for box in (workspace.calls_box, workspace.source_box, workspace.detail_box, self.layout.footer):
            box.on_resized = self.refresh
        transcript = workspace.output.state.transcript
        debuggee.on_output = lambda output: transcript.feed(output.data)
        debuggee.on_change = self._announce_change
        debuggee.open()
        for reason in debuggee.unreached:
            self._say(reason, SUSPECT)
        self._in_background(Debuggee.wait_until_loaded)  # Keys pressed meanwhile take effect after it.
        for line in commands:
            self._in_background(Debuggee.wait)
            self.run_command(line, timeout=None, asks=False)
        self.arrange()

    def close(self) -> None:
        self._runner.close()
        self.workspace.worker.close()

    @property
    def cursor_is_placed(self) -> bool:
        """Whether the cursor has followed every move so far."""
        if self._debuggee.status.state != "paused":
            return not self._key_commands
        return not self._key_commands and self._at_latest_stop and self.workspace.cursor_is_placed

    @property
    def settled(self) -> bool:
        """Whether the screen shows the program's latest status, with no command or drawing under way."""
        return self._runner.idle and self.workspace.worker.idle and self._status_seen is self._debuggee.status

    @property
    def _at_latest_stop(self) -> bool:
        return self._stop_seen == (self._debuggee.current, self._debuggee.status.serial)

    @property
    def _training(self) -> bool:
        """Whether ending the program would lose a script's work."""
        return self._debuggee.status.kind == "run" and not self._debuggee.ended

    # Painting

    def refresh(self) -> None:
        self.arrange()
        self.workspace.refresh()

    def arrange(self) -> None:
        width, height = self._app.size
        self.layout.arrange(width, height)
        self._paint_header()
        size = wire.Resize(max(40, self.workspace.detail_box.room[0]), height)
        if size != self._size_sent and self._debuggee.main.tell_supervisor(size):
            self._size_sent = size

    def tick(self) -> None:
        since = self._running_since
        if self._debuggee.status.kind == "run" and since is not None and time.monotonic() - since > SLOW_SECONDS:
            self.workspace.following_run = self._chosen_while_running or self._pane_for_run()
            self.refresh()
        else:
            self.workspace.notice_output()
            self._paint_header()

    def _pane_for_run(self) -> Pane[Any]:
        """Until a step has passed, the script may be loading its data, or asking a question."""
        workspace = self.workspace
        return workspace.training if self._debuggee.status.step > self._step_at_stop else workspace.output

    def _paint_header(self) -> None:
        paused = self._debuggee.status.state == "paused" and self._has_stopped
        seconds = max(self.workspace.worker.busy_seconds, self._runner.busy_seconds) if paused else 0
        busy = f"{self._debuggee.status.activity or 'working'}… {seconds:.0f} s" if seconds > SLOW_SECONDS else ""
        self.layout.header.show(Content([header(self._debuggee, self._app.size.width, busy)]))

    @property
    def _text_width(self) -> int:
        return max(40, self._app.size.width - 2)

    def _say(self, text: str, style: str) -> None:
        self.console.say(wrap(text, self._text_width, style))
        self.arrange()

    def _complain(self, text: str) -> None:
        self._say(text, FAULT)

    # Following the program

    def _announce_change(self) -> None:
        """From any thread. Many ranks change more often than the screen can be drawn."""
        if not self._change_announced:
            self._change_announced = True
            self._post(self._status_changed)

    def _status_changed(self) -> None:
        self._change_announced = False
        connection = self._debuggee.current
        status = self._status_seen = connection.status
        self._running_since = (self._running_since or time.monotonic()) if status.state == "running" else None
        for note in status.notes:
            if note not in self._notes_said:
                self._notes_said.add(note)
                self._say(note, SUSPECT)
        for finding in status.findings:
            if finding.one_line() not in self._notes_said:
                self._notes_said.add(finding.one_line())
                self.console.say(reports.finding_notice(finding, self._text_width))
        if (now := troubles(self._debuggee.ranks)) != [line for line, _ in self._troubles]:
            self.console.take_back([row for _, rows in self._troubles for row in rows])
            self._troubles = [(line, wrap(line, self._text_width, SUSPECT)) for line in now]
            self.console.say([row for _, rows in self._troubles for row in rows])
        last_seen = self._stop_seen
        if last_seen != (connection, status.serial) and status.state not in ("loading", "running"):
            self._stop_seen = connection, status.serial
            self.console.take_back(self._offer)
            self.workspace.following_run, self._chosen_while_running, self._step_at_stop = None, None, status.step
            if status.state == "refused":
                self._refused(status)
            elif connection.dismissed:
                self._app.exit("detach")
            elif status.stop and status.stop.reason == "exit":
                self._ended(status, status.stop)
            elif status.stop:
                self._stopped(status, status.stop)
        self.refresh()

    def _stopped(self, status: Status, stop: Stop) -> None:
        workspace, finding = self.workspace, stop.finding
        if status.kind == "diff" and not self._has_stopped:
            workspace.chosen, workspace.detail_focused, self.layout.zoomed = workspace.diff, True, True
        elif status.kind == "saved" and stop.call is None and status.losses and not self._has_stopped:
            workspace.chosen, workspace.detail_focused, self.layout.zoomed = workspace.training, True, True
        self._has_stopped, self._end_shown = True, self._debuggee.current.ended
        rewound_to, self._rewound_to = self._rewound_to, stop.step if stop.past else None
        if stop.past and rewound_to != stop.step and workspace.chosen is workspace.training:
            workspace.chosen, workspace.detail_focused, self.layout.zoomed = workspace.tabs[0], False, False
        workspace.go_to_call(finding.call if finding and finding.call is not None else stop.visit or stop.call)
        if stop.visit:
            workspace.source.show_current_line()
            self._source_grew |= not workspace.source_is_large
            workspace.source_is_large = True
        elif self._source_grew and stop.reason == "step" and not stop.op:
            workspace.source_is_large = self._source_grew = False
        if finding and status.kind != "diff":
            workspace.chosen = workspace.findings
            workspace.findings.move_to(0)
        self.console.say(reports.stop_details(structs.replace(stop, finding=None), self._text_width))
        self._offer = reports.remedy_lines(stop.remedies, self._text_width, keys=True) if stop.remedies else []
        self.console.say(self._offer)

    def _ended(self, status: Status, stop: Stop) -> None:
        workspace, still_open = self.workspace, status.state == "paused"
        if (
            status.kind == "run"
            and (stop.status or 0) >= 0
            and not self._end_shown
            and workspace.chosen is not workspace.training
        ):
            workspace.chosen = workspace.output
        self._has_stopped = self._end_shown = True
        remark = "; its recording stays open until you quit" if still_open else ""
        self._say(reports.position(stop) + remark, FAULT if stop.status else DIM)
        if still_open:
            workspace.go_to_call(stop.call)
            self.console.say(reports.stop_details(stop, self._text_width))

    def _refused(self, status: Status) -> None:
        from tdebug.ui.question import QuestionDialog  # Its widgets are slow to import, and seldom needed.

        def answered(options: LoadOptions | None) -> None:
            if options is None:
                self._app.exit("refused")
            else:
                self._say(f"Next time: {command_line(options)}", DIM)
                self._in_background(lambda debuggee: debuggee.resume(requests.Restart(options), None))

        if status.question and status.options:
            self._app.push_screen(QuestionDialog(status.question, status.options), answered)
        elif not self._has_stopped:
            self._app.exit("refused")

    # Commands

    def _in_background(self, work: Callable[[Debuggee], object]) -> None:
        self._runner.submit(lambda: self._debuggee, work, lambda _: None, self._complain)

    def _new_console(self, timeout: float | None = None) -> Console:
        # Right after a move the cursor has yet to follow, and then the user means the new stop.
        at = self.workspace.selection.call if self._at_latest_stop else None
        height = max(6, self._app.size.height // 2 - 3)
        return Console(self._debuggee, self.workspace.terminal, self._text_width, height, at, timeout)

    def run_command(
        self, line: str, by_key: bool = False, timeout: float | None = MOVE_SECONDS, asks: bool = True
    ) -> None:
        command, rest = split_command(line)
        if command.name == "restart" and not rest and self._can_relaunch and self._debuggee.ended:
            self._app.exit("relaunch")
            return
        stop = self._debuggee.status.stop if self._debuggee.status.state == "paused" else None
        if command.name == "continue" and asks and stop and stop.remedies and stop.remedies.urgent:
            self._ask_before_nan(stop.remedies)
            return
        if not by_key:
            self.console.say(echoed(line.split("\n")))
            self.arrange()
        self._submit(lambda console: console.run(line), by_key, timeout)

    def _submit(self, work: Callable[[Console], CommandResult], by_key: bool, timeout: float | None) -> None:
        def done(result: CommandResult) -> None:
            self._key_commands -= by_key
            self._show_result(result)

        def failed(message: str) -> None:
            done(CommandResult(wrap(message, self._text_width, FAULT), ok=False))

        self._key_commands += by_key
        self._runner.submit(partial(self._new_console, timeout), work, done, failed)

    def _show_result(self, result: CommandResult) -> None:
        workspace = self.workspace
        if result.leave == "detach":
            self._app.exit("detach")
        elif result.leave == "quit":
            self.action_quit()
        elif not result.moved:
            if result.pane == "profile":
                workspace.is_profiled = workspace.detail_focused = True
                workspace.selection = replace(workspace.selection, cost=workspace.profile.state.sort or "forward_s")
            if result.pane:
                self._choose(workspace.tab_named(result.pane))
                workspace.selection = replace(workspace.selection, pinned=result.tensor)
            if result.call is not None:
                workspace.go_to_call(result.call)
            if not result.pane or len(result.lines) <= SHORT_RESULT:
                self.console.say(result.lines)
            workspace.reload_calls()
            self.refresh()

    # The prompt

    def action_prompt(self, mode: PromptMode, text: str = "") -> None:
        self.console.mode, self.console.is_open = mode, True
        self.workspace.source_is_large &= mode != "filter"
        if text:
            self.console.prompt.put(text)
        self.arrange()
        self._app.screen_stack[0].set_focus(self.console.prompt)

    def paste(self, text: str) -> None:
        self.action_prompt("console")
        self.console.paste(text)

    def close_prompt(self) -> None:
        self.console.is_open = False
        self._app.screen_stack[0].set_focus(None)
        self.arrange()

    def set_filter(self, text: str) -> None:
        self.workspace.calls.set_filter(text)
        self.workspace.refresh()

    def _submitted(self, mode: PromptMode, text: str) -> None:
        if mode == "input":
            self._debuggee.main.tell_supervisor(wire.Input(text.encode(errors="replace") + b"\n"))
        elif mode == "filter":
            self.set_filter(text)
        elif text:
            self.run_command(text)
        else:
            self.close_prompt()

    def _complete(self, typed: str) -> None:
        def offer(choices: list[str]) -> None:
            self.console.offer(typed, choices)
            self.arrange()

        self._runner.submit(self._new_console, lambda console: console.complete(typed), offer, self._complain)

    # Actions on the program

    def action_command(self, line: str) -> None:
        self.console.new_lines = 0
        self.run_command(line, by_key=True)

    def action_pause(self) -> None:
        def pause(console: Console) -> None:
            if self._debuggee.pause_or_stuck():
                self._post(partial(self._show_result, console.run("stacks")))

        threading.Thread(target=pause, args=[self._new_console()], daemon=True).start()  # The runner may be stuck.
        state = self._debuggee.status.state
        if state == "loading" or (state != "running" and self._runner.idle):
            self._say("there is nothing to pause; q quits", DIM)

    def action_restart(self) -> None:
        restart = partial(self.action_command, "restart")
        if self._training:
            question = "Restart the script? What it has done so far will be lost."
            self._app.push_screen(ChoiceDialog(question, {"y": ("restart it", restart)}))
        else:
            restart()

    def _continue_after(self, line: str) -> None:
        """But not if that command is refused."""

        def work(console: Console) -> CommandResult:
            result = console.run(line)
            return console.run("continue") if result.ok else result

        self._submit(work, by_key=True, timeout=MOVE_SECONDS)

    def _ask_before_nan(self, remedies: Remedies) -> None:
        choices = (
            {"s": ("drop this update, and continue", partial(self._continue_after, "skipstep"))}
            if remedies.skip
            else {}
        )
        if (step := remedies.rollback) is not None:
            choices["u"] = (
                f"roll back to step {step:,}, and continue",
                partial(self._continue_after, f"rollback {step}"),
            )
        choices["y"] = "continue as it is", partial(self.run_command, "continue", by_key=True, asks=False)
        self._app.push_screen(ChoiceDialog("If the run goes on, a NaN or Inf may spoil its weights.", choices))

    def action_rollback(self) -> None:
        workspace, stop = self.workspace, self._debuggee.status.stop
        step = stop.step if stop and stop.past else stop.remedies.rollback if stop and stop.remedies else None
        if workspace.detail is workspace.training and (step is None or workspace.training.state.step is not None):
            step = workspace.training.kept_step
        if step is None:
            self._say("choose a kept step in the Training pane first, or type :rollback STEP", DIM)
            return
        question = f"Roll back to step {step:,}? What the model has learned since will be lost."
        self._app.push_screen(
            ChoiceDialog(question, {"y": ("roll back", partial(self.action_command, f"rollback {step}"))})
        )

    def action_quit(self) -> None:
        if not self._training:
            self._app.exit("quit")
            return
        leave = "leave it running, and return later with tdebug attach"
        choices = {
            "e": ("end it", partial(self._app.exit, "quit")),
            "l": (leave, partial(self._app.exit, "leave_running")),
        }
        self._app.push_screen(ChoiceDialog("The program is still alive.", choices))

    def action_toggle_breakpoint(self) -> None:
        if pattern := self._under_cursor:
            line = self.workspace.source.line if self.workspace.focused is self.workspace.source else None
            same = [point.number for point in self._debuggee.status.breakpoints if point.pattern == pattern]
            numbers = " ".join(map(str, {*same, *(line.breakpoints if line else ())}))
            self.run_command(f"delete {numbers}" if numbers else f"break {self._phase_option}{pattern}", by_key=True)

    def action_run_to_cursor(self) -> None:
        row, pattern = self.workspace.calls.row, self._under_cursor
        if row and pattern == row.pattern and row.kind == "module":
            self.run_command(f"until {pattern}", by_key=True)
        elif pattern:
            self._continue_after(f"tbreak {self._phase_option}{pattern}")

    @property
    def _under_cursor(self) -> str:
        """As a breakpoint's pattern."""
        row, source = self.workspace.calls.row, self.workspace.source.state
        if self.workspace.focused is self.workspace.source:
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

    # Actions on the screen

    def action_help(self) -> None:
        self._app.push_screen(HelpDialog(help_lines))

    def action_palette(self) -> None:
        self._app.action_command_palette()

    def action_suspend(self) -> None:
        jobcontrol.suspend(self._app, whole_job=True)

    def action_show_pane(self, number: int) -> None:
        if number < len(self.workspace.tabs):
            self.show(self.workspace.tabs[number])

    def show(self, pane: Pane[Any]) -> None:
        workspace = self.workspace
        workspace.detail_focused |= self.layout.zoomed or pane is workspace.detail
        self._choose(pane)

    def _choose(self, pane: Pane[Any]) -> None:
        workspace = self.workspace
        workspace.chosen = pane
        if self._running_since is not None and (pane.live or pane is workspace.findings):
            self._chosen_while_running = pane
            workspace.following_run = workspace.following_run and pane

    def action_switch_focus(self) -> None:
        self.workspace.detail_focused = not self.workspace.detail_focused

    def action_zoom(self) -> None:
        workspace = self.workspace
        self.layout.zoomed = not self.layout.zoomed
        workspace.detail_focused |= self.layout.zoomed and workspace.detail is not workspace.tabs[0]

    def action_swap_source(self) -> None:
        workspace, self._source_grew = self.workspace, False
        workspace.source_is_large, workspace.detail_focused = not workspace.source_is_large, False

    def action_toggle_source(self) -> None:
        self.workspace.source.toggle_forward()

    def action_toggle_theme(self) -> None:
        terminal = self.workspace.terminal = replace(self.workspace.terminal, dark=not self.workspace.terminal.dark)
        self._app.theme = theme_of(terminal)

    def action_copy(self) -> None:
        workspace = self.workspace
        row = workspace.calls.row if workspace.focused is workspace.calls else None
        lines = (workspace.source_box if workspace.focused is workspace.source else workspace.detail_box).content.lines
        self._app.copy_to_clipboard(row.pattern if row else "\n".join(safe(line).plain.rstrip() for line in lines))
        self._say(f"copied {row.pattern if row else 'the pane'}", DIM)

    def action_reset_view(self) -> None:
        self.layout.zoomed, self.console.new_lines = False, 0
        self.workspace.selection = replace(self.workspace.selection, pinned=None, cost="")
        if self.workspace.calls.state.filter:
            self.set_filter("")


def theme_of(terminal: TerminalStyle) -> str:
    return "ansi-dark" if terminal.dark else "ansi-light"
