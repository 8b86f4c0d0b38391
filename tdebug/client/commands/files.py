"""Commands that write files."""

import re

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments, Syntax
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal

group = CommandGroup()


@group.command(
    "dump", "Write one tensor to .npy, .pt or .safetensors.", Syntax("EXPR FILE", required=True, completes="python")
)
def dump(context: CommandContext, arguments: Arguments) -> CommandResult:
    parts = re.fullmatch(r"""(.+?)\s+("[^"]+"|'[^']+'|\S+)""", arguments.text)
    if parts is None:
        raise Refusal("usage: dump EXPR FILE")
    return context.write_file(requests.Dump(parts[1], context.path(parts[2]), context.at))


@group.command(
    "save", "Write the whole recording, to open anywhere with tdebug FILE.tdb.", Syntax("FILE.tdb", required=True)
)
def save(context: CommandContext, arguments: Arguments) -> CommandResult:
    return context.write_file(requests.Save(context.path(arguments.text)))
