"""The command that compares two runs."""

from rich.text import Text

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments
from tdebug.protocol import requests
from tdebug.render import comparison

group = CommandGroup()
PLOT_LINES = 9


@group.command("compare", "Under tdebug diff: where the two runs part.")
def compare(context: CommandContext, _: Arguments) -> CommandResult:
    found = context.ask(requests.ReadComparison())
    width = min(context.width, 100)
    lines = [*comparison.divergence(found, context.width), Text()]
    if not found.checkpoints:
        lines += [*comparison.table(found, found.calls, width), Text()]
        lines += comparison.error_plot(found, width, PLOT_LINES, context.terminal)
    elif differing := [pair for pair in found.calls if pair.verdict != "same"]:
        lines += comparison.table(found, differing, width)
    data = {name: getattr(found, name) for name in ("first_divergence", "weights", "calls", "notes")}
    return CommandResult(lines, data)
