"""The command that compares two runs."""

from rich.text import Text

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments
from tdebug.protocol import requests
from tdebug.render import comparison, two_runs

group = CommandGroup()
PLOT_LINES = 9
CURVE_LINES = 18


@group.command("compare", "Under tdebug diff: where the two runs part.")
def compare(context: CommandContext, _: Arguments) -> CommandResult:
    found = context.ask(requests.ReadComparison())
    width = min(context.width, 100)
    data = {name: getattr(found, name) for name in ("first_divergence", "weights", "calls", "notes")}
    if runs := found.runs:
        drawn = two_runs.curves(found, runs, width, CURVE_LINES, context.terminal)
        return CommandResult([*two_runs.verdict(found, runs, context.width), Text(), *drawn], data | {"runs": runs})
    lines = [*comparison.divergence(found, context.width), Text()]
    if not found.checkpoints:
        lines += [*comparison.table(found, found.calls, width), Text()]
        lines += comparison.error_plot(found, width, PLOT_LINES, context.terminal)
    elif differing := [pair for pair in found.calls if pair.verdict != "same"]:
        lines += comparison.table(found, differing, width)
    return CommandResult(lines, data)
