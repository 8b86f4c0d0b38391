"""The phrases that findings are made of."""

import math
import os
import re
from collections.abc import Sequence

from tdebug.diagnosis.dataflow import input_name
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

GUESSED = "On a guessed input, so this may be no fault of the model: "


def finding_at(
    recording: Recording, call: Call | None, kind: str, severity: Severity, message: str, hint: str,
    details: Sequence[str] = (),
) -> Finding:  # fmt: skip
    finding = Finding(
        kind=kind, severity=severity, module=None, file=None, line=None, message=message, hint=hint,
        details=list(details),
    )  # fmt: skip
    if call is not None:
        finding.module, finding.root = call.path, call.module.root if call.module else None
        finding.call, finding.op, finding.step = call.id, None if call.kind == "module" else call.name, call.step
        finding.classes = call.module.classes if call.module else ()
        move(recording, finding, call.file, call.line)
    return finding


def move(recording: Recording, finding: Finding, file: str | None, line: int | None) -> Finding:
    finding.file, finding.line, finding.source = file, line, recording.source(file, line)
    return finding


def depends_on_input(recording: Recording, finding: Finding) -> Finding:
    """What follows from an input that tdebug made up is not the user's bug."""
    if recording.guessed_inputs and not finding.message.startswith(GUESSED):
        finding.severity, finding.message = "note", GUESSED + finding.message
        finding.hint = "Give real inputs with -i, such as -i 2x3x224x224 or -i batch.pt."
    return finding


def figure(number: complex | None) -> str:
    if number is None:
        return "-"
    if isinstance(number, int | complex):
        return str(number)
    if math.isnan(number):
        return "NaN"
    if math.isinf(number):
        return "inf" if number > 0 else "-inf"
    if 1e3 <= abs(number) < 1e6:
        return f"{number:.0f}"
    text = f"{number + 0.0:.4g}"
    if abs(float(text)) == 1 != abs(number):  # Just outside the domain of acos must not read as its edge.
        text = f"{number:.9g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text)


def shape(value: Value) -> str:
    return str(list(value.layout.shape))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listing(items: Sequence[str], limit: int = 4) -> str:
    if len(items) > limit:
        return f"{', '.join(items[: limit - 1])} and {len(items) - limit + 1} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def place(call: Call) -> str:
    """Such as `softmax in attn (net.py:19)`."""
    inside = f" in {call.path}" if call.path and call.kind != "module" else ""
    line = f" ({os.path.basename(call.file)}:{call.line})" if call.file else ""
    return f"{op_name(call)}{inside}{line}"


def op_name(call: Call) -> str:
    spelled = {"__getitem__": "indexing", "__setitem__": "item assignment", "__rdiv__": "div", "__rsub__": "sub"}
    return spelled.get(call.name, call.title)


def origin(recording: Recording, value: Value, reader: Call | None) -> str:
    """What a tensor is to the user: a parameter, an input, or the result of a line."""
    if value.name:
        return value.name
    if name := input_name(recording, value, reader):
        return f"the input {name}"
    maker = recording.get(value.producer)
    return f"the result of {place(maker)}" if maker else "a tensor made outside the recorded ops"


def profile(value: Value) -> str:
    """Such as `float32 [2, 3], -1.2 to 4, 1 NaN`."""
    parts, stats = [f"{value.layout.dtype} {shape(value)}"], value.summary()
    if stats is not None:
        if stats.min is not None:
            span = figure(stats.min) if stats.min == stats.max else f"{figure(stats.min)} to {figure(stats.max)}"
            parts.append(span)
        parts += [f"{number:,} {what}" for number, what in ((stats.nan, "NaN"), (stats.inf, "Inf")) if number]
    return ", ".join(parts)


def operand_lines(recording: Recording, call: Call, limit: int = 4) -> list[str]:
    return [f"{profile(value)}: {origin(recording, value, call)}" for value in call.inputs()[:limit]]
