"""Commands that give a verdict: on one run, or on two."""

from rich.text import Text

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments
from tdebug.protocol import requests
from tdebug.render import reports, rows

group = CommandGroup()
PLOT_LINES = 9


@group.command("findings", "What is wrong, where, why, and a likely fix.")
def findings(context: CommandContext, _: Arguments) -> CommandResult:
    diagnosis = context.ask(requests.ReadFindings())
    data = {"findings": diagnosis.findings, "checked": diagnosis.checked, "skipped": diagnosis.skipped}
    return CommandResult(reports.diagnosis_lines(diagnosis, context.width), data, pane="findings")


@group.command("compare", "Under tdebug diff: where the two runs part.")
def compare(context: CommandContext, _: Arguments) -> CommandResult:
    found = context.ask(requests.ReadComparison())
    width = min(context.width, 100)
    lines = [*rows.divergence(found, context.width), Text()]
    lines += [rows.pair_heading(width), *(rows.pair_row(pair, width) for pair in found.calls), Text()]
    lines += rows.error_plot(found, width, PLOT_LINES, context.terminal)
    data = {"first_divergence": found.first_divergence, "calls": found.calls, "notes": found.notes}
    return CommandResult(lines, data)
