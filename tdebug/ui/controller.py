"""The screen's controller: it paints the parts, runs commands, and shows their results."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from textual.app import App

from tdebug.client.command import CommandResult
from tdebug.client.console import Console, split_command
from tdebug.client.debuggee import Debuggee
from tdebug.protocol import wire
from tdebug.protocol.views import Remedies
from tdebug.render.text import DIM, FAULT, SUSPECT, TerminalStyle, wrap
from tdebug.ui.console import ConsoleBox, PromptMode, echoed
from tdebug.ui.dialogs import ChoiceDialog
from tdebug.ui.follower import ExitReason, Follower, text_width
from tdebug.ui.header import header
from tdebug.ui.layout import ScreenLayout
from tdebug.ui.widgets import Content
from tdebug.ui.worker import Post, Worker
from tdebug.ui.workspace import Workspace

SLOW_SECONDS = 0.6  # Work that takes longer says so.
MOVE_SECONDS = 3  # A move that takes longer is a run, and later keys no longer wait for it.
SHORT_RESULT = 4  # A command's result of this many lines is printed, even if a pane shows it too.


class MainController:
    """Call it only on the event loop."""

    def __init__(
        self, app: App[ExitReason], debuggee: Debuggee, terminal: TerminalStyle, post: Post, can_relaunch: bool
    ) -> None:
        self._app, self._debuggee, self._post, self._can_relaunch = app, debuggee, post, can_relaunch
        self.workspace = Workspace(debuggee, terminal, post, self._complain)
        self.workspace.run_command = self.run_key_command
        self.console = ConsoleBox(self._submitted, self._complete, self.arrange)
        self.layout = ScreenLayout(self.workspace, self.console)
        self._runner = Worker(post)  # For commands, so that a long one does not hold up drawing.
        self._key_commands = 0  # How many commands that were given by key have yet to finish.
        self.follower = Follower(app, debuggee, self.layout, post, self.refresh, self._in_background)
        self._size_sent: wire.Resize | None = None

    def start(self, commands: list[str]) -> None:
        workspace, debuggee = self.workspace, self._debuggee
        for box in (workspace.calls_box, workspace.source_box, workspace.detail_box, self.layout.footer):
            box.on_resized = self.refresh
        transcript = workspace.output.state.transcript
        debuggee.on_output = lambda output: transcript.feed(output.data)
        debuggee.on_change = self.follower.announce_change
        debuggee.open()
        for reason in debuggee.unreached:
            self.say(reason, SUSPECT)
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
        return not self._key_commands and self.follower.at_latest_stop and self.workspace.cursor_is_placed

    @property
    def settled(self) -> bool:
        """Whether the screen shows the program's latest status, with no command or drawing under way."""
        return self._runner.idle and self.workspace.worker.idle and self.follower.is_up_to_date

    @property
    def is_training(self) -> bool:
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
        if self._debuggee.status.kind == "run" and self.follower.running_seconds > SLOW_SECONDS:
            self.workspace.following_run = self.follower.pane_for_run()
            self.refresh()
        else:
            self.workspace.notice_output()
            self._paint_header()

    def _paint_header(self) -> None:
        paused = self._debuggee.status.state == "paused" and self.follower.has_stopped
        seconds = max(self.workspace.worker.busy_seconds, self._runner.busy_seconds) if paused else 0
        busy = f"{self._debuggee.status.activity or 'working'}… {seconds:.0f} s" if seconds > SLOW_SECONDS else ""
        self.layout.header.show(Content([header(self._debuggee, self._app.size.width, busy)]))

    def say(self, text: str, style: str) -> None:
        self.console.say(wrap(text, text_width(self._app), style))
        self.arrange()

    def _complain(self, text: str) -> None:
        self.say(text, FAULT)

    # Commands

    def _in_background(self, work: Callable[[Debuggee], object]) -> None:
        self._runner.submit(lambda: self._debuggee, work, lambda _: None, self._complain)

    def _new_console(self, timeout: float | None = None) -> Console:
        # Right after a move the cursor has yet to follow, and then the user means the new stop.
        at = self.workspace.selection.call if self.follower.at_latest_stop else None
        height = max(6, self._app.size.height // 2 - 3)
        return Console(self._debuggee, self.workspace.terminal, text_width(self._app), height, at, timeout)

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
        if not by_key or command.name == "restart":  # The last run's fault must not look like this one's.
            self.console.say(echoed(line.split("\n")))
            self.arrange()
        self._submit(lambda console: console.run(line), by_key, timeout)

    def _submit(self, work: Callable[[Console], CommandResult], by_key: bool, timeout: float | None) -> None:
        def done(result: CommandResult) -> None:
            self._key_commands -= by_key
            self._show_result(result)

        def failed(message: str) -> None:
            done(CommandResult(wrap(message, text_width(self._app), FAULT), ok=False))

        self._key_commands += by_key
        self._runner.submit(partial(self._new_console, timeout), work, done, failed)

    def _show_result(self, result: CommandResult) -> None:
        workspace = self.workspace
        if result.leave == "detach":
            self._app.exit("detach")
        elif result.leave == "quit":
            self.quit()
        elif not result.moved:
            if result.pane == "profile":
                workspace.is_profiled = workspace.detail_focused = True
                workspace.selection = replace(workspace.selection, cost=workspace.profile.state.sort or "forward_s")
            if result.pane:
                self.follower.choose(workspace.tab_named(result.pane))
                workspace.selection = replace(workspace.selection, pinned=result.tensor)
            if result.call is not None:
                workspace.go_to_call(result.call)
            if not result.pane or len(result.lines) <= SHORT_RESULT:
                self.console.say(result.lines)
            workspace.reload_calls()
            self.refresh()

    def run_key_command(self, line: str) -> None:
        self.console.new_lines = 0
        self.run_command(line, by_key=True)

    def continue_after(self, line: str) -> None:
        """But not if that command is refused."""

        def work(console: Console) -> CommandResult:
            result = console.run(line)
            return console.run("continue") if result.ok else result

        self._submit(work, by_key=True, timeout=MOVE_SECONDS)

    def _ask_before_nan(self, remedies: Remedies) -> None:
        choices = (
            {"s": ("drop this update, and continue", partial(self.continue_after, "skipstep"))} if remedies.skip else {}
        )
        if (step := remedies.rollback) is not None:
            choices["u"] = (
                f"roll back to step {step:,}, and continue",
                partial(self.continue_after, f"rollback {step}"),
            )
        choices["y"] = "continue as it is", partial(self.run_command, "continue", by_key=True, asks=False)
        self._app.push_screen(ChoiceDialog("If the run goes on, a NaN or Inf may spoil its weights.", choices))

    def pause(self) -> None:
        def pause(console: Console) -> None:
            if self._debuggee.pause_or_stuck():
                self._post(partial(self._show_result, console.run("stacks")))

        threading.Thread(target=pause, args=[self._new_console()], daemon=True).start()  # The runner may be stuck.
        state = self._debuggee.status.state
        if state == "loading" or (state != "running" and self._runner.idle):
            self.say("there is nothing to pause; q quits", DIM)

    def quit(self) -> None:
        if not self.is_training:
            self._app.exit("quit")
            return
        leave = "leave it running, and return later with tdebug attach"
        choices = {
            "e": ("end it", partial(self._app.exit, "quit")),
            "l": (leave, partial(self._app.exit, "leave_running")),
        }
        self._app.push_screen(ChoiceDialog("The program is still alive.", choices))

    # The prompt

    def open_prompt(self, mode: PromptMode, text: str = "") -> None:
        self.console.mode, self.console.is_open = mode, True
        self.workspace.source_is_large &= mode != "filter"
        if text:
            self.console.prompt.put(text)
        self.arrange()
        self._app.screen_stack[0].set_focus(self.console.prompt)

    def paste(self, text: str) -> None:
        self.open_prompt("console")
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
