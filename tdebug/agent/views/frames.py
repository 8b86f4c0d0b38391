"""Which Python frame, at which moment, goes with a call or a line; and the stack of them."""

from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from tdebug.agent.run import Run
from tdebug.agent.views.calls import link
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import CallLink, CallStack
from tdebug.recording.lines import Visit
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value


@dataclass(frozen=True)
class Moment:
    visit: Visit
    ended: bool = False  # Whether the line has run.
    frame: FrameType | None = None  # Set if the program is still there.
    calls_before: int = 0  # Of the line's calls, those below this number have run.


def recorded_variables(recording: Recording, moment: Moment) -> dict[str, Any]:
    """Part of the way through a line, they are those of its start, but for what its ops have written in place."""
    visit, found = moment.visit, recording.lines.variables(moment.visit, moment.ended)
    calls = map(recording.get, range(min(visit.calls, default=0), moment.calls_before if visit.calls else 0))
    for op in (call for call in calls if call and call.in_place and call.inputs() and call.outputs()):
        old, new = op.inputs()[0], op.outputs()[0]
        for name, item in found.items():
            later = visit.changes.get(name)
            if item is old:
                found[name] = new
            elif type(item) is Value and type(later) is Value and item.storage == new.storage != 0:
                found[name] = later
    return found


def at_call(run: Run, visit: Visit, call: Call, returned: bool) -> Moment:
    last = call
    while returned and last.children:
        last = run.recording.calls[last.children[-1]]
    return replace(at_line(run, visit), calls_before=last.id + returned)


def visit_named(run: Run, number: int) -> Visit:
    if number not in run.recording.lines.visits:
        raise Refusal("that line is no longer in the recording")
    return run.recording.lines.visits[number]


def at_line(run: Run, visit: Visit) -> Moment:
    return Moment(visit, run.here.visit == visit.id and run.here.line_ended, run.here.frames.get(visit.id))


def running(run: Run) -> list[Visit]:
    """The lines that are running where the user stands, innermost first."""
    lines, here = run.recording.lines, run.here
    if live := [lines.visits[number] for number in here.frames if number in lines.visits]:
        return live
    is_forward = here.event is not None and here.event.phase == "forward"
    first = lines.visits.get(here.visit or 0) or (
        lines.visit_of(here.event.call) if here.event and is_forward else None
    )
    return list(lines.stack(first))


def of_caller(run: Run, call: Call | None) -> Moment | None:
    """The line that made the call."""
    lines, stack = run.recording.lines, running(run)
    if stack and call is run.current_call() and (call is None or run.here.frame is not None):
        return at_line(run, stack[0])
    if call is None:
        return None
    visit = lines.visit_of(call.id)
    if visit is None and any(call is outer for outer in run.recording.stack(run.current_call())):
        in_file = (each for each in stack if lines.activation_of(each).file == call.file)
        visit = next((each for each in in_file if each.line <= (call.line or 0) <= each.last_line), None)
    return at_call(run, visit, call, run.has_returned(call)) if visit else None


def of_forward(run: Run, call: Call | None) -> Moment | None:
    """A module's own `forward`: where it is running, or else as it ended."""
    lines = run.recording.lines
    forward = lines.forward_of(call.repeat or call.id) if call else None
    if forward is None or call is None:
        return None
    if visit := next((each for each in running(run) if each.activation == forward.id), None):
        return at_line(run, visit)
    has_ended = forward.done and forward.visits and (call.error or run.has_returned(call))
    return Moment(lines.visits[forward.visits[-1]], ended=True) if has_ended else None


def moment_of(run: Run, call: Call | None, visit: Visit | None) -> Moment | None:
    """For a module that has returned, its own `forward`. For any other call, its caller."""
    if visit is not None:
        return at_line(run, visit)
    stands_elsewhere = call is run.current_call() and run.here.frame is not None
    if call and not stands_elsewhere and (call.error or run.has_returned(call)):
        return of_forward(run, call) or of_caller(run, call)
    return of_caller(run, call) or of_forward(run, call)


def frame_link(recording: Recording, visit: Visit) -> CallLink:
    activation = recording.lines.activation_of(visit)
    call = recording.get(activation.call)
    return CallLink(
        call=activation.call,
        label=activation.function,
        module=call.path if call else None,
        file=activation.file,
        line=visit.line,
        source=recording.source(activation.file, visit.line),
        visit=visit.id,
    )


def stack(run: Run, call: Call | None, visit: Visit | None) -> CallStack:
    """The stop's stack, or that of the chosen call or line if it lies elsewhere."""
    recording, lines = run.recording, run.recording.lines
    calls, visits, by_line = list(recording.stack(run.current_call())), running(run), run.here.visit is not None
    if visit is not None and not any(visit is each for each in visits):
        calls, visits, by_line = list(recording.stack(call)), list(lines.stack(visit)), True
    elif visit is None and call is not None and not any(call is each for each in calls):
        calls, visits, by_line = list(recording.stack(call)), list(lines.stack(lines.visit_of(call.id))), False
    elif visit is None:
        by_line = False
    if calls and not by_line:
        visits = [each for each in visits if lines.activation_of(each).call is None]
    found = CallStack(
        [link(recording, each) for each in calls], [frame_link(recording, each) for each in visits], by_line
    )
    for entry in found.calls:
        entry.current = call is not None and entry.call == call.id and (by_line or visit is None)
    for entry in found.frames:
        entry.current = entry.visit == visit.id if visit else not calls and entry is found.frames[0]
    return found


def along_stack(whole: CallStack, up: int) -> CallLink:
    entries = whole.frames if whole.at_line else [*whole.calls, *whole.frames]
    place = next((number for number, entry in enumerate(entries) if entry.current), 0)
    target = max(0, min(place + up, len(entries) - 1))
    if not entries or (up and target == place):
        raise Refusal(f"this is the {'outermost' if up > 0 else 'innermost'} call")
    entries[target].current = False
    return entries[target]
