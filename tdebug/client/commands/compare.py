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
    lines += [comparison.pair_heading(width), *(comparison.pair_row(pair, width) for pair in found.calls), Text()]
    lines += comparison.error_plot(found, width, PLOT_LINES, context.terminal)
    data = {"first_divergence": found.first_divergence, "calls": found.calls, "notes": found.notes}
    return CommandResult(lines, data)
