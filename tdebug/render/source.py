"""Source lines with what they assigned beside them, and lists of variables."""

from collections.abc import Iterator
from functools import lru_cache

from rich.cells import cell_len
from rich.text import Text

from tdebug.protocol.views import SourceLine, SourceText, Variable, Variables
from tdebug.render import tensors
from tdebug.render.text import (
    ACCENT,
    DIM,
    FAULT,
    GOOD,
    GRADIENT,
    QUIET,
    SEVERITY,
    SUSPECT,
    figure,
    flow,
    location,
    printable,
    safe,
    signature,
)

VALUE_LIMIT = 40  # Of a value that is no tensor, beside its line.
_TOKEN_STYLES = {
    "Keyword": GRADIENT,
    "String": GOOD,
    "Number": QUIET,
    "Comment": DIM,
    "Function": ACCENT,
    "Class": ACCENT,
    "Builtin": QUIET,
    "Decorator": DIM,
    "Word": GRADIENT,
}


@lru_cache(32)
def highlight(source: str) -> list[Text]:
    from pygments.lexers.python import PythonLexer

    text = Text()
    for _, token, part in PythonLexer().get_tokens_unprocessed(source.expandtabs(4) + "\n"):
        text.append(part, next((_TOKEN_STYLES[kind] for kind in token if kind in _TOKEN_STYLES), ""))
    return list(text.split("\n", allow_blank=True))


def _tensor_words(variable: Variable) -> list[Text]:
    assert variable.tensor is not None
    layout, stats = variable.tensor.layout, variable.tensor.stats
    shape = signature(layout)
    words = [Text(shape if variable.new_dtype else shape[shape.index("[") :], ACCENT), Text(variable.relation, QUIET)]
    if stats and stats.min is not None:
        ends = figure(stats.min, 4) if stats.min == stats.max else f"{figure(stats.min, 2)}…{figure(stats.max, 2)}"
        words.append(Text(ends, DIM))
    words += tensors.faults(variable.tensor)
    if variable.gradient_norm is not None:
        words.append(Text(f"grad {figure(variable.gradient_norm, 2)}", GRADIENT))
    return [word for word in words if word]


def _annotations(values: list[Variable], named: bool = False) -> Iterator[Text]:
    """One item for each value. Its name is left out where the line says it."""
    for variable in values:
        name = [Text(variable.name, "italic")] if named or len(values) > 1 else []
        if variable.tensor:
            yield Text(" ").join([*name, *_tensor_words(variable)])
        elif variable.parts:
            yield from _annotations([part for part in variable.parts if part.tensor], named=True)
        else:
            text = Text(printable(variable.text), QUIET)
            text.truncate(VALUE_LIMIT, overflow="ellipsis")
            yield Text(" ").join([*name, text])


def _folded(code: Text, width: int) -> list[Text]:
    """It breaks between words where it can, and goes on further in."""
    indent = " " * min(len(code.plain) - len(code.plain.lstrip()) + 2, width // 3)
    rows = []
    while code.cell_len > width:
        end = next(end for end in range(min(len(code), width), 0, -1) if cell_len(code.plain[:end]) <= width)
        places = (code.plain.rfind(mark, max(len(indent) + 1, end // 2), end + (mark == " ")) for mark in " .([")
        end = next((place for place in places if place > 0), end)
        rows.append(code[:end])
        code = Text(indent).append_text(code[end + (code.plain[end] == " ") :])
    return [*rows, code]


def _marks(line: SourceLine, is_current: bool) -> Text:
    fault = SEVERITY[line.fault] if line.fault else None
    first = ("●", FAULT) if line.breakpoints else fault if fault and is_current else " "
    return Text.assemble(first, ("▶", f"bold {GOOD}") if is_current else fault or " ")


def source_rows(source: SourceText, width: int, shown: range, cursor: int | None = None) -> dict[int, list[Text]]:
    """The rows of each of these lines, without the indentation that they share. Nothing is cut."""
    colored = highlight("\n".join(line.text for line in source.lines))
    lines = [(line, safe(code)) for line, code in zip(source.lines, colored) if line.number in shown]
    margin = min((len(code) - len(code.plain.lstrip()) for _, code in lines if code.plain.strip()), default=0)
    digits = len(str(min(shown.stop - 1, source.total)))
    room = max(12, width - digits - 3)
    notes = {line.number: _notes(line, line.number == source.line) for line, _ in lines}
    beside = {number: Text("  ").join(items) for number, items in notes.items() if items}
    ends = {line.number: code.cell_len - margin + 2 for line, code in lines if line.number in beside}
    column = max((end for number, end in ends.items() if end + beside[number].cell_len <= room), default=0)
    rows = {}
    for line, code in lines:
        code, number = code.copy(), line.number
        if line.underline:
            code.stylize(f"underline {FAULT}", *(len(line.text[:at].expandtabs(4)) for at in line.underline))
        own = _folded(code[margin:], room)
        if number in beside and own[-1].cell_len + 2 + beside[number].cell_len <= room:
            start = max(own[-1].cell_len + 2, min(column, room - beside[number].cell_len))
            own[-1] = Text.assemble(own[-1], " " * (start - own[-1].cell_len), beside[number])
        elif number in beside:
            indent = min(len(own[0]) - len(own[0].plain.lstrip()) + 2, room // 4)
            own += [Text.assemble(" " * indent, ("└ ", DIM), row) for row in _flowed(notes[number], room - indent - 2)]
        is_current = number == source.line
        style = "bold reverse" if number == cursor else "bold" if is_current else DIM
        gutter = Text.assemble(_marks(line, is_current), (f"{number:>{digits}}", style), " ")
        rows[number] = [Text.assemble(" " * len(gutter) if n else gutter, row) for n, row in enumerate(own)]
    return rows


def _notes(line: SourceLine, is_current: bool) -> list[Text]:
    is_header = line.text.lstrip().startswith(("for ", "while "))
    counted = [Text("pass {} of {}".format(*line.passes), SUSPECT)] if line.passes and (is_current or is_header) else []
    return [*_annotations(line.values), *counted]


def _flowed(items: list[Text], width: int) -> list[Text]:
    """An item that is too long breaks between its words, and keeps their colours."""
    return flow([part for item in items for part in _folded(item, width)], width)


def listing(source: SourceText, width: int, shown: range) -> list[Text]:
    return [row for rows in source_rows(source, width, shown).values() for row in rows]


def variable_lines(found: Variables, width: int) -> list[Text]:
    heading = [Text(found.function, "bold"), Text(location(found.file, found.line), ACCENT), Text(found.when, DIM)]
    lines = [line for variable in found.variables for line in _variable_lines(variable, width, "  ")]
    return flow(heading, width) + (lines or [Text("  no variables", DIM)])


def _variable_lines(variable: Variable, width: int, indent: str) -> Iterator[Text]:
    name = Text(variable.name, "bold")
    if variable.tensor:
        norm = "" if variable.gradient_norm is None else f"grad {figure(variable.gradient_norm)}"
        yield from flow([name, *tensors.summary(variable.tensor), Text(norm, GRADIENT)], width, indent)
        return
    hint = f"locals {variable.name} opens it" if variable.tensor_count and not variable.parts else ""
    yield from flow([name, Text(variable.text), Text(hint, DIM)], width, indent)
    for part in variable.parts:
        yield from _variable_lines(part, width, indent + "  ")
