"""Commands that show what the model says, and why."""

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.syntax import Arguments, Option, Syntax, number, optional_expression, unquoted
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.render import meaning

group = CommandGroup()
COUNT, LAYER = Option("-k", number, "N"), Option("--at", unquoted, "PATTERN")
DEFAULT_COUNT = 5
_EACH, _WHATIF = (
    Syntax(text, required=True, completes="modules") for text in ("PATTERN EXPR", "PATTERN NAME[INDEX] = EXPR")
)


def _pattern_and_rest(name: str, syntax: Syntax, arguments: Arguments) -> tuple[str, str]:
    pattern, _, rest = arguments.text.partition(" ")
    if not rest.strip():
        raise Refusal(f"usage: {name} {syntax.usage}")
    return unquoted(pattern), rest.strip()


@group.command(
    "topk",
    "The likeliest classes or tokens, by name; of the last position, for a sequence.",
    optional_expression(COUNT),
    yields_to_variable=True,
)
def topk(context: CommandContext, arguments: Arguments) -> CommandResult:
    handle = context.resolve(arguments.text).handle if arguments.text else None
    found = context.ask(requests.ReadTop(handle, arguments.get(COUNT) or DEFAULT_COUNT, context.at))
    return CommandResult(meaning.prediction_lines(found, context.width), {"topk": found.choices, "of": found.of})


@group.command(
    "saliency",
    "Which tokens or pixels drive a scalar, by default the top logit. With --at, Grad-CAM at that convolution.",
    optional_expression(LAYER),
    yields_to_variable=True,
)
def saliency(context: CommandContext, arguments: Arguments) -> CommandResult:
    size = context.width, max(6, context.height - 1), context.terminal.pixels
    found = context.ask(requests.ReadSaliency(arguments.text, arguments.get(LAYER) or "", context.at, *size))
    data = {"saliency": found.heat or found.scores, "method": found.method, "scalar": found.scalar}
    return CommandResult(meaning.saliency_lines(found, context.width, context.terminal), data)


@group.command("each", "One expression at every matching call of the step.", _EACH, yields_to_variable=True)
def each(context: CommandContext, arguments: Arguments) -> CommandResult:
    rows = context.ask(requests.EvaluateEach(*_pattern_and_rest("each", _EACH, arguments)))
    data = [
        {"module": r.module, "call": r.call, "value": r.value} | ({"error": r.error} if r.error else {}) for r in rows
    ]
    return CommandResult(meaning.each_lines(rows, context.width, context.terminal), {"each": data})


@group.command(
    "whatif",
    "Call the model again with that one edit, and show what changes. The run is untouched.",
    _WHATIF,
    yields_to_variable=True,
)
def whatif(context: CommandContext, arguments: Arguments) -> CommandResult:
    found = context.ask(requests.TryEdit(*_pattern_and_rest("whatif", _WHATIF, arguments)))
    return CommandResult(meaning.whatif_lines(found, context.width), {"whatif": found})
