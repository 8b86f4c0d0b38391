"""The Source pane's data."""

from tdebug.agent.run import Run
from tdebug.agent.views import frames
from tdebug.agent.views.passes import neighbours, pass_number, passes_shown
from tdebug.agent.views.variables import assigned_by, describe_variable
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadSource
from tdebug.protocol.views import SourceLine, SourceText, Span, Stop
from tdebug.recording.lines import Visit
from tdebug.recording.log import Call
from tdebug.recording.patterns import file_line, is_file
from tdebug.recording.structure import values_in
from tdebug.tensors.frames import is_model_file

LINE_LIMIT = 2000
FUNCTION_LIMIT = 200


def source_text(run: Run, call: Call | None, visit: Visit | None, stop: Stop | None, request: ReadSource) -> SourceText:
    recording, end = run.recording, 0
    if request.definition and call and call.module and call.module.file:
        file, line = call.module.file, call.module.line
        moment = frames.of_forward(run, recording.module_call(call))
        end = min(recording.syntax(file).statement_at(line).end, line + FUNCTION_LIMIT)
    elif visit is not None:
        file, line, moment = recording.lines.activation_of(visit).file, visit.line, frames.at_line(run, visit)
    else:
        file, line = _line_of(call, stop, asked_by_id=request.at is not None)
        moment = frames.of_caller(run, call) or frames.of_forward(run, call)
    if not file or not line:
        raise Refusal("no line of your own code is behind this call")
    texts = recording.source_lines(file)
    if not texts:
        raise Refusal(f"the source of {file} is not available" + ("" if is_model_file(file) else " here"))
    centre = request.centre or line
    # Starting in the middle of a long string would spoil the colours.
    first = recording.syntax(file).statement_at(max(1, min(centre, len(texts)) - request.around)).first
    last = min(len(texts), max(centre + request.around, 0 if request.centre else end))
    rows = {number: SourceLine(number=number, text=texts[number - 1][:LINE_LIMIT]) for number in range(first, last + 1)}
    function = ""
    if moment is not None:
        _add_values(run, rows, passes_shown(recording, moment.visit, file))
        activation = recording.lines.activation_of(moment.visit)
        function = activation.function if activation.file == file and (end or moment.visit.line <= line) else ""
    _add_breakpoints(run, rows, file)
    _add_faults(run, rows, file)
    return SourceText(file=file, line=line, total=len(texts), lines=list(rows.values()), function=function, end=end)


def _line_of(call: Call | None, stop: Stop | None, asked_by_id: bool) -> tuple[str, int]:
    """A call's line is its caller's, unless the program stands, or a fault lies, at a line inside it."""
    finding = stop.finding if stop else None
    if call and finding and finding.call == call.id and finding.file and asked_by_id:
        return finding.file, finding.line or 0
    if stop and stop.file and stop.visit is None and (call is None or call.id == stop.call):
        return stop.file, stop.line or 0
    return (call.file or "", call.line or 0) if call else ("", 0)


def _add_values(run: Run, rows: dict[int, SourceLine], shown: dict[int, Visit]) -> None:
    lines = run.recording.lines
    for number, visit in shown.items():
        if row := rows.get(number):
            row.visit, row.values = visit.id, assigned_by(run, visit)
            row.first_call = next((call for call in visit.calls if call in run.recording.calls), None)
            row.neighbours, row.passes = neighbours(run.recording, visit), pass_number(run.recording, visit)
    for activation in {each.activation: lines.activation_of(each) for each in shown.values()}.values():
        definition = run.recording.syntax(activation.file).statement_at(activation.line)
        if (row := rows.get(definition.last)) and not (activation.joined or row.visit) and definition.end > row.number:
            held = {name: item for name, item in activation.variables.items() if values_in(item)}
            row.values = [describe_variable(run, name, item) for name, item in held.items()]
            for variable in row.values:
                variable.new_dtype = True


def _add_breakpoints(run: Run, rows: dict[int, SourceLine], file: str) -> None:
    for point in run.controller.breakpoints:
        if (place := file_line(point.pattern)) and place[1] in rows and is_file(place[0], file):
            rows[place[1]].breakpoints.append(point.number)


def _add_faults(run: Run, rows: dict[int, SourceLine], file: str) -> None:
    recording, failure = run.recording, run.recording.failure
    findings = run.diagnosed.findings if run.diagnosed else list(filter(None, [run.live.finding]))
    for finding in reversed(findings):
        if finding.file != file or finding.line not in rows or finding.severity == "note":
            continue
        rows[finding.line].fault = finding.severity
        visit = recording.lines.visit_of(-1 if finding.call is None else finding.call)
        span = visit.calls.get(finding.call or 0) if visit else None
        if finding.kind == "exception" and failure and (failure.file, failure.line) == (file, finding.line):
            span = failure.span
        if span and span[0] <= finding.line <= span[1]:
            _underline(rows, span)


def _underline(rows: dict[int, SourceLine], span: Span) -> None:
    first, last, start, end = span
    for row in (rows[number] for number in range(first, last + 1) if number in rows):
        text, indent = row.text.encode(errors="replace"), len(row.text) - len(row.text.lstrip())
        ends = start if row.number == first else indent, end if row.number == last else len(text)
        row.underline = len(text[: ends[0]].decode(errors="replace")), len(text[: ends[1]].decode(errors="replace"))
