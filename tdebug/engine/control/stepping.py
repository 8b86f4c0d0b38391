"""Whether an event is the end of a move, or the place of a breakpoint. Nothing here has state."""

from dataclasses import dataclass

from tdebug.protocol.requests import Move
from tdebug.protocol.views import Breakpoint
from tdebug.recording.lines import Lines, Visit
from tdebug.recording.log import Call, Event
from tdebug.recording.patterns import file_line, is_file, matches


@dataclass(frozen=True)
class Goal:
    move: Move
    depth: int = 0
    pattern: str = ""
    activations: frozenset[int] = frozenset()  # For a move by line: that of the frame, and those that called it.


def goal_from(move: Move, pattern: str, event: Event | None, call: Call | None) -> Goal:
    """What a move means from the place where the program stands."""
    if event is None or call is None:
        return Goal(move, 0, pattern)
    if event.when == "line":  # The next module is inside this one.
        return Goal(move, call.depth + (move == "next"), pattern)
    still_running = call.kind == "module" and (event.when == "before" or event.node is not None)
    return Goal(move, call.depth - (move == "finish" and not still_running), pattern)


def line_goal(move: Move, lines: Lines, visit: Visit | None) -> Goal:
    """The frames end at a trainer's, or stepping out of `training_step` would run the whole training."""
    activations = []
    for activation in map(lines.activation_of, lines.stack(visit)):
        activations.append(activation.id)
        if activation.indirect:
            break
    return Goal(move, activations=frozenset(activations))


def reached_line(goal: Goal, lines: Lines, visit: Visit) -> bool:
    """Every line ends `nextline` but those of a function that one of the goal's frames has called."""
    if goal.move not in ("nextline", "back_line"):
        return goal.move == "stepline"
    around = (each.activation for each in lines.stack(visit))
    return visit.activation in goal.activations or goal.activations.isdisjoint(around)


def reached(goal: Goal, event: Event, call: Call) -> bool:
    if call.kind != "module" or event.node is not None:
        return goal.move in ("stepi", "back_op") and event.when == "after"
    if goal.move == "backward":
        return event.phase == "backward"
    if goal.move in ("step", "back"):
        return True
    if event.when == "before":
        return False
    if goal.move in ("next", "finish"):
        return call.depth <= goal.depth
    if goal.move == "layer":
        return call.leaf
    if goal.move in ("stepi", "back_op"):  # A fused or compiled module has no ops to stop at.
        return event.phase == "forward" and not call.children
    return goal.move == "until" and call.module is not None and matches(goal.pattern, call.module)


def applies(breakpoint: Breakpoint, event: Event, call: Call) -> bool:
    """Whether this is the breakpoint's place, whatever its condition."""
    if not breakpoint.enabled or breakpoint.phase != event.phase:
        return False
    if place := file_line(breakpoint.pattern):
        when = breakpoint.when if event.phase == "forward" else "after"
        return event.starts_line and event.when == when and call.line == place[1] and is_file(place[0], call.file)
    if call.kind != "module" or event.node is not None or call.module is None:
        return False
    return breakpoint.when == event.when and matches(breakpoint.pattern, call.module)
