"""The command that says what is wrong."""

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments
from tdebug.protocol import requests
from tdebug.render import reports

group = CommandGroup()


@group.command("findings", "What is wrong, where, why, and a likely fix.")
def findings(context: CommandContext, _: Arguments) -> CommandResult:
    diagnosis = context.ask(requests.ReadFindings())
    data = {"findings": diagnosis.findings, "checked": diagnosis.checked, "skipped": diagnosis.skipped}
    return CommandResult(reports.diagnosis_lines(diagnosis, context.width), data, pane="findings")
