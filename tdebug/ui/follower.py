"""Keeps the screen in step with the program: at each stop it moves the cursor, chooses a pane, and says why."""

import time
from collections.abc import Callable
from typing import Any, Literal

from msgspec import structs
from rich.text import Text
from textual.app import App

from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import troubles
from tdebug.protocol import requests
from tdebug.protocol.options import LoadOptions, command_line
from tdebug.protocol.views import Status, Stop
from tdebug.render import reports
from tdebug.render.text import DIM, FAULT, SUSPECT, wrap
from tdebug.ui.layout import ScreenLayout
from tdebug.ui.panes.base import Pane
from tdebug.ui.worker import Post

# Why the screen closed. With "leave_running" the program is resumed first; with "relaunch" it is started again.
ExitReason = Literal["quit", "detach", "leave_running", "relaunch", "refused"]


def text_width(app: App[Any]) -> int:
    return max(40, app.size.width - 2)


class Follower:
    def __init__(
        self,
        app: App[ExitReason],
        debuggee: Debuggee,
        layout: ScreenLayout,
        post: Post,
        refresh: Callable[[], None],
        in_background: Callable[[Callable[[Debuggee], object]], None],
    ) -> None:
        self._app, self._debuggee, self._layout = app, debuggee, layout
        self._workspace, self._console = layout.workspace, layout.console
        self._post, self._refresh, self._in_background = post, refresh, in_background
        self.has_stopped = False
        self._status_seen: Status | None = None
        self._stop_seen: object = None
        self._change_announced = False
        self._end_shown = False  # Moves through the history of an ended script come back to its end.
        self._notes_said: set[str] = set()
        self._running_since: float | None = None
        self._step_at_stop = 0
        self._rewound_to: int | None = None
        self._offer: list[Text] = []  # The remedies of this stop. At another, their keys do something else.
        self._chosen_while_running: Pane[Any] | None = None
        self._troubles: list[tuple[str, list[Text]]] = []  # Of lost, slow or refusing ranks, while that lasts.

    @property
    def is_up_to_date(self) -> bool:
        return self._status_seen is self._debuggee.status

    @property
    def at_latest_stop(self) -> bool:
        return self._stop_seen == (self._debuggee.current, self._debuggee.status.serial)

    @property
    def running_seconds(self) -> float:
        return 0.0 if self._running_since is None else time.monotonic() - self._running_since

    def pane_for_run(self) -> Pane[Any]:
        """Until a step has passed, the script may be loading its data, or asking a question."""
        has_stepped = self._debuggee.status.step > self._step_at_stop
        return self._chosen_while_running or (self._workspace.training if has_stepped else self._workspace.output)

    def choose(self, pane: Pane[Any]) -> None:
        """The user's choice. During a run it holds only if that pane can be drawn meanwhile."""
        workspace = self._workspace
        workspace.chosen = pane
        if self._running_since is not None and (pane.live or pane is workspace.findings):
            self._chosen_while_running = pane
            workspace.following_run = workspace.following_run and pane

    def _say(self, text: str, style: str) -> None:
        self._console.say(wrap(text, text_width(self._app), style))

    def announce_change(self) -> None:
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
                self._console.say(reports.finding_notice(finding, text_width(self._app)))
        if (now := troubles(self._debuggee.ranks)) != [line for line, _ in self._troubles]:
            self._console.take_back([row for _, rows in self._troubles for row in rows])
            self._troubles = [(line, wrap(line, text_width(self._app), SUSPECT)) for line in now]
            self._console.say([row for _, rows in self._troubles for row in rows])
        last_seen = self._stop_seen
        if last_seen != (connection, status.serial) and status.state not in ("loading", "running"):
            self._stop_seen = connection, status.serial
            self._console.take_back(self._offer)
            self._workspace.following_run, self._chosen_while_running, self._step_at_stop = None, None, status.step
            if status.state == "refused":
                self._refused(status)
            elif connection.dismissed:
                self._app.exit("detach")
            elif status.stop and status.stop.reason == "exit":
                self._ended(status, status.stop)
            elif status.stop:
                self._stopped(status, status.stop)
        self._refresh()

    def _stopped(self, status: Status, stop: Stop) -> None:
        workspace, finding = self._workspace, stop.finding
        if status.kind == "diff" and not self.has_stopped:
            workspace.chosen, workspace.detail_focused, self._layout.zoomed = workspace.diff, True, True
        elif status.kind == "saved" and stop.call is None and status.losses and not self.has_stopped:
            workspace.chosen, workspace.detail_focused, self._layout.zoomed = workspace.training, True, True
        self.has_stopped, self._end_shown = True, self._debuggee.current.ended
        rewound_to, self._rewound_to = self._rewound_to, stop.step if stop.past else None
        if stop.past and rewound_to != stop.step and workspace.chosen is workspace.training:
            workspace.chosen, workspace.detail_focused, self._layout.zoomed = workspace.tabs[0], False, False
        workspace.go_to_call(finding.call if finding and finding.call is not None else stop.visit or stop.call)
        if stop.visit:
            workspace.source.show_current_line()
            workspace.source_grew |= not workspace.source_is_large
            workspace.source_is_large = True
        elif workspace.source_grew and stop.reason == "step" and not stop.op:
            workspace.source_is_large = workspace.source_grew = False
        if finding and status.kind != "diff":
            workspace.chosen = workspace.findings
            workspace.findings.move_to(0)
        self._console.say(reports.stop_details(structs.replace(stop, finding=None), text_width(self._app)))
        self._offer = reports.remedy_lines(stop.remedies, text_width(self._app), keys=True) if stop.remedies else []
        self._console.say(self._offer)

    def _ended(self, status: Status, stop: Stop) -> None:
        workspace, still_open = self._workspace, status.state == "paused"
        if (
            status.kind == "run"
            and (stop.status or 0) >= 0
            and not self._end_shown
            and workspace.chosen is not workspace.training
        ):
            workspace.chosen = workspace.output
        self.has_stopped = self._end_shown = True
        remark = "; its recording stays open, and 5 checks it" if still_open else ""
        self._say(reports.position(stop) + remark, FAULT if stop.status else DIM)
        if still_open:
            workspace.go_to_call(stop.call)
            self._console.say(reports.stop_details(stop, text_width(self._app)))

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
        elif not self.has_stopped:
            self._app.exit("refused")
