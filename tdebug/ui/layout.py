"""Where each widget is, and how large."""

from rich.text import Text
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from tdebug.ui import actions
from tdebug.ui.console import ConsoleBox
from tdebug.ui.widgets import Content, Panel, hint_line
from tdebug.ui.workspace import Workspace

SHORT_SCREEN = 30  # With fewer rows, the small box and the console fold to one line.


class ScreenLayout:
    def __init__(self, workspace: Workspace, console: ConsoleBox) -> None:
        self.workspace, self.console = workspace, console
        self.header, self.footer = Panel("header", boxed=False), Panel("footer", boxed=False)
        self._left = Vertical(workspace.calls_box, workspace.source_box)
        self.zoomed = False

    def widgets(self) -> list[Widget]:
        body = Horizontal(self._left, self.workspace.detail_box, id="body")
        return [self.header, body, self.console.log, self.console.line, self.footer]

    def arrange(self, width: int, height: int) -> None:
        workspace, console = self.workspace, self.console
        self._left.display = not (workspace.fills_screen or (self.zoomed and workspace.detail_focused))
        workspace.detail_box.display = workspace.fills_screen or workspace.detail_focused or not self.zoomed
        large, small = workspace.calls_box, workspace.source_box
        share = min(72, width * 9 // 20)
        if workspace.source_is_large:
            large, small, share = small, large, min(120, width * 3 // 5)
        self._left.styles.width = width if self.zoomed else max(24, share)
        large.styles.height, small.styles.height = "1fr", 1 if height < SHORT_SCREEN else max(7, height // 4 - 1)
        least = 1 if height < SHORT_SCREEN else 2
        if console.is_open and console.mode == "console":
            least += 2
        most = height // 2 if console.is_open else height // 4
        console.log.styles.height = max(least, min(console.new_lines, most))
        console.line.display = console.is_open
        console.paint()
        self.footer.show(Content([Text.assemble(" ", hint_line(self._hints(), width - 1))]))

    def _hints(self) -> list[actions.Hint]:
        if self.console.is_open:
            return actions.hints(self.console.mode, "Console")
        mode = "live" if self.workspace.following_run else "past" if self.workspace.in_past else ""
        by_line = actions.hints("line") if self.workspace.source_is_large and mode != "live" else []
        general = actions.hints("footer")
        # Help and quit come first in any case.
        own = [] if mode == "live" else actions.hints(self.workspace.kind_of_stop)
        return actions.hints(mode) + general[:2] + by_line + own[:6] + general[2:] + own[6:]
