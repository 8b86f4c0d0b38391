"""The Source pane's data."""

from tdebug.agent.run import Run
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ReadSource
from tdebug.protocol.views import SourceText, Stop
from tdebug.recording.log import Call
from tdebug.tensors.frames import is_model_file

LINE_LIMIT = 500


def source_text(run: Run, call: Call | None, stop: Stop | None, request: ReadSource) -> SourceText:
    file, line = _line_of(run, call, stop, asked_by_id=request.at is not None)
    if request.definition and call and call.module and call.module.file:
        file, line = call.module.file, call.module.line
    if not file or not line:
        raise Refusal("no line of your own code is behind this call")
    lines = run.recording.source_lines(file)
    if not lines:
        raise Refusal(f"the source of {file} is not available" + ("" if is_model_file(file) else " here"))
    first = max(1, line - request.around)
    return SourceText(file, line, first, [text[:LINE_LIMIT] for text in lines[first - 1 : line + request.around]])


def _line_of(run: Run, call: Call | None, stop: Stop | None, asked_by_id: bool) -> tuple[str | None, int | None]:
    """A call's line is its caller's, unless the program stands, or a fault lies, at a line inside it."""
    finding = stop.finding if stop else None
    if call and finding and finding.call == call.id and finding.file and asked_by_id:
        return finding.file, finding.line
    if stop and stop.file and (call is None or call.id == stop.call):
        return stop.file, stop.line
    return (call.file, call.line) if call else (None, None)
