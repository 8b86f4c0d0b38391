"""The breakpoints, the move in progress, and the place in the recording where the user stands."""

import ast
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.control.stepping import Goal, applies, goal_from, line_goal, reached, reached_line
from tdebug.engine.state import ActiveCall
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ChangeBreakpoints, Move
from tdebug.protocol.views import Breakpoint, Finding, Reason
from tdebug.recording.lines import Lines, Visit
from tdebug.recording.log import Call, Event, Recording
from tdebug.recording.patterns import file_line, is_file

DEFERRED_LIMIT = 10_000


class LossPending(Refusal):
    """A condition names `loss`, and this step has none yet."""


@dataclass
class StopPoint:
    """A reason to stop, and the place."""

    reason: Reason
    event: Event | None
    active: ActiveCall | None = None
    breakpoint: int | None = None
    finding: Finding | None = None
    message: str = ""
    frame: Any = None  # The user's frame, when the stop is at no call's hook.
    status: int | None = None  # The script's exit status, with reason "exit".
    visit: int | None = None  # At a line. The event is then that of the module around it, if there is one.
    line_ended: bool = False
    # What the paused thread was in, filled by the engine.
    frames: dict[int, Any] = field(default_factory=dict)  # By their visits, innermost first.
    stack: list[ActiveCall] = field(default_factory=list)
    autocast: dict[str, torch.dtype] = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        """A note, such as a loss spike, can stop the program too."""
        return self.reason == "fault" and not (self.finding and self.finding.severity == "note")


Condition = Callable[[str, StopPoint, Call | None], bool]  # Raises Refusal if the expression raises.
BACK_MOVES = ("back", "back_op", "back_line")
_LINE_MOVES = ("nextline", "stepline", "back_line")


def line_stop(lines: Lines, visit: Visit, ended: bool = False) -> StopPoint:
    call = lines.activation_of(visit).call
    return StopPoint("step", None if call is None else Event(call, "forward", "line"), visit=visit.id, line_ended=ended)


class Controller:
    """It outlives a restart. Breakpoints and `interrupt` may come from any thread."""

    def __init__(self, holds: Condition) -> None:
        self._holds = holds
        self.breakpoints: list[Breakpoint] = []
        self._numbered = 0
        self.start("continue")

    def start(self, move: Move, awaits_first_stop: bool = False, last_root: int | None = None) -> None:
        """A run begins."""
        self._goal = Goal(move)
        self.interrupted = False
        self.awaits_first_stop = awaits_first_stop  # Stop at the first call of a module that has parameters.
        self.last_root = last_root  # An opened model also stops after this call.
        self._history: Sequence[Event | Visit] = []  # What the user is moving through, while `_index` is set.
        self._live: Event | Visit | None = None  # The one of those at which the program stands.
        self._index: int | None = None
        self._deferred: deque[tuple[Breakpoint, Event]] = deque(maxlen=DEFERRED_LIMIT)
        self._update()

    def _update(self) -> None:
        """The hooks read these at every event, so they are kept as plain attributes."""
        self.stepping = self._goal.move != "continue"
        waiting = self.interrupted or self.awaits_first_stop or self.last_root is not None
        self.may_stop = self.stepping or waiting or bool(self.breakpoints)
        in_backward = any(each.phase == "backward" for each in self.breakpoints)
        self.may_stop_in_backward = self.stepping or self.interrupted or self.awaits_first_stop or in_backward

    @property
    def in_history(self) -> bool:
        return self._index is not None

    @property
    def needs_lines(self) -> bool:
        """Whether the program may stop at a line."""
        return self._goal.move in _LINE_MOVES or bool(self.breakpoints and self._line_breakpoints())

    @property
    def break_files(self) -> frozenset[str]:
        return frozenset(file for _, file, _ in self._line_breakpoints())

    def _line_breakpoints(self) -> list[tuple[Breakpoint, str, int]]:
        forward = (each for each in self.breakpoints if each.enabled and each.phase == "forward")
        return [(each, *place) for each in forward if (place := file_line(each.pattern))]

    def interrupt(self) -> None:
        self.interrupted = self.may_stop = self.may_stop_in_backward = True

    def stopped(self) -> None:
        self.interrupted = self.awaits_first_stop = False
        self._update()

    # Breakpoints

    def add(self, breakpoint: Breakpoint) -> Breakpoint:
        if breakpoint.condition:
            try:
                ast.parse(breakpoint.condition, mode="eval")
            except (SyntaxError, ValueError) as error:
                raise Refusal(f"the condition is not a Python expression: {error}") from None
        breakpoint.number = self._numbered = max(self._numbered + 1, breakpoint.number)
        self.breakpoints = [*self.breakpoints, breakpoint]  # Never changed in place: the program may be reading it.
        self.may_stop = True
        self.may_stop_in_backward |= breakpoint.phase == "backward"
        return breakpoint

    def change(self, request: ChangeBreakpoints) -> None:
        known = {breakpoint.number: breakpoint for breakpoint in self.breakpoints}
        if unknown := [number for number in request.numbers if number not in known]:
            raise Refusal(f"there is no breakpoint {unknown[0]}")
        for number in request.numbers or list(known):
            if request.action == "delete":
                del known[number]
            elif request.action == "ignore":
                known[number].ignore = request.count
            else:
                known[number].enabled = request.action == "enable"
        self.breakpoints = list(known.values())

    def plan(self, tree: ModuleTree, step: int) -> set[int] | None:
        """The modules to check while a root runs unrecorded, or None if it should be recorded because it may stop."""
        if self.stepping or self.interrupted or (self.awaits_first_stop and tree.parameters):
            return None
        watched: set[int] = set()
        for breakpoint in self.breakpoints:
            by_step = _by_step(breakpoint.condition, step)
            if not breakpoint.enabled or by_step is False:
                continue
            if file_line(breakpoint.pattern):
                return None
            matching = tree.matching(breakpoint.pattern)
            if matching and (by_step or breakpoint.phase == "backward"):
                return None
            watched |= matching
        return watched

    def would_stop(self, event: Event, call: Call, active: ActiveCall) -> bool:
        """Whether some breakpoint's condition holds here, raises, or cannot be decided yet."""
        try:
            return any(
                applies(breakpoint, event, call)
                and self._holds(breakpoint.condition or "True", StopPoint("breakpoint", event, active), call)
                for breakpoint in self.breakpoints
            )
        except Refusal:
            return True

    def judge(self, event: Event, call: Call, active: ActiveCall | None) -> StopPoint | None:
        if self.breakpoints and self._goal.move != "backward":
            applying = [each for each in self.breakpoints if applies(each, event, call)]
            stops = [self._hit(each, StopPoint("breakpoint", event, active), call) for each in applying]
            if stop := next(filter(None, stops), None):
                return stop
        reason = self._reason(event, call, active)
        return StopPoint(reason, event, active) if reason else None

    def break_lines(self, lines: Lines, visit: Visit) -> set[int]:
        """Those of a statement's lines that have a breakpoint."""
        return {line for _, line in self._breakpoints_in(lines, visit)}

    def _breakpoints_in(self, lines: Lines, visit: Visit) -> list[tuple[Breakpoint, int]]:
        file = lines.activation_of(visit).file
        points = self._line_breakpoints() if self._goal.move != "backward" else []
        return [(each, n) for each, named, n in points if visit.line <= n <= visit.last_line and is_file(named, file)]

    def ends_move(self, lines: Lines, visit: Visit) -> bool:
        return reached_line(self._goal, lines, visit)

    def judge_line(self, recording: Recording, place: StopPoint, numbers: set[int]) -> StopPoint | None:
        """It is the turn of the breakpoints on these lines of the statement."""
        lines, call = recording.lines, recording.get(place.event.call if place.event else None)
        visit = lines.visits[place.visit or 0]
        applying = [each for each, line in self._breakpoints_in(lines, visit) if line in numbers] if numbers else []
        stops = [self._hit(each, place, call) for each in applying]
        if stop := next(filter(None, stops), None):
            return stop
        return place if not place.line_ended and self.ends_move(lines, visit) else None

    def _reason(self, event: Event, call: Call, active: ActiveCall | None) -> Reason | None:
        if event.phase == "done":
            return "end"
        if self.stepping and reached(self._goal, event, call):
            return "step"
        if call.kind != "module" or event.node is not None:  # A script pauses at a module; a function may have none.
            return "interrupt" if self.interrupted and self.last_root is not None else None
        if call.id == self.last_root and (event.phase, event.when) == ("forward", "after"):
            return None if self._goal.move == "backward" else "end"
        if self.awaits_first_stop and active and next(active.module.parameters(), None) is not None:
            return "step"
        return "interrupt" if self.interrupted else None

    def _hit(self, breakpoint: Breakpoint, place: StopPoint, call: Call | None) -> StopPoint | None:
        stop = replace(place, reason="breakpoint", breakpoint=breakpoint.number)
        try:
            if breakpoint.condition and not self._holds(breakpoint.condition, place, call):
                return None
        except Refusal as error:
            if isinstance(error, LossPending) and place.event and place.visit is None:
                self._deferred.append((breakpoint, place.event))
                return None
            return replace(stop, message=f"the condition of breakpoint {breakpoint.number} raised {error}")
        breakpoint.hits += 1
        if breakpoint.ignore:
            breakpoint.ignore -= 1
            return None
        if breakpoint.temporary:
            self.breakpoints = [other for other in self.breakpoints if other is not breakpoint]
        return stop

    def loss_known(self, recording: Recording, frame: Any) -> StopPoint | None:
        """Backward is about to begin: decide the conditions that were waiting for this step's loss."""
        deferred, self._deferred = self._deferred, deque(maxlen=DEFERRED_LIMIT)
        for breakpoint, event in deferred:
            call = recording.get(event.call)
            still_set = breakpoint.enabled and any(other is breakpoint for other in self.breakpoints)
            if call and still_set and (stop := self._hit(breakpoint, StopPoint("breakpoint", event), call)):
                stop.frame = frame
                stop.message = stop.message or "its condition needed the loss, so the program is at backward()"
                return stop
        return None

    # Moves

    def enter_history(self, recording: Recording, live: StopPoint) -> StopPoint:
        """Stand at the recording's first event."""
        self._history, self._live = recording.places(), _place_of(recording, live)
        self._index = next(index for index, place in enumerate(self._history) if isinstance(place, Event))
        return StopPoint("step", recording.events[0])

    def enter_pass(self, events: list[Event]) -> None:
        """Stand at the first event of a backward pass that is no part of the run."""
        self._history, self._live, self._index = events, None, 0

    def leave_history(self) -> None:
        self._history, self._live, self._index = [], None, None

    def leave_history_if_live(self) -> bool:
        """Whether the user has come back to the place where the program stands."""
        arrived = self._index is not None and self._history[self._index] is self._live
        if arrived:
            self.leave_history()
        return arrived

    def move(self, move: Move, pattern: str, recording: Recording, here: StopPoint) -> StopPoint | None:
        """Move through the recording if the stop lies in it. None means that the program must run."""
        if move in _LINE_MOVES:
            goal = line_goal(move, recording.lines, _visit_at(recording, here, inside=move == "back_line"))
        else:
            goal = goal_from(move, pattern, here.event, recording.get(here.event.call) if here.event else None)
        if move in BACK_MOVES:
            return self._back(goal, recording, here)
        if goal.depth < 0:
            raise Refusal("no module is running: use continue or backward")
        self._goal = goal
        self._update()
        if self._index is not None and not (move == "backward" and recording.adhoc_pass):
            for index in range(self._index + 1, len(self._history)):
                if stop := self._judge_past(recording, self._history[index]):
                    self._index = index
                    return stop
        self.leave_history()
        recording.adhoc_pass = None
        return None

    def _judge_past(self, recording: Recording, place: Event | Visit) -> StopPoint | None:
        if isinstance(place, Event):
            return self.judge(place, recording.calls[place.call], None)
        lines = self.break_lines(recording.lines, place)
        if not self.ends_move(recording.lines, place):
            lines -= set(place.op_lines)
        return self.judge_line(recording, line_stop(recording.lines, place), lines)

    def _back(self, goal: Goal, recording: Recording, here: StopPoint) -> StopPoint:
        if self._index is None:
            self._history, self._live = recording.places(), _place_of(recording, here)
        for index in reversed(range(len(self._history) if self._index is None else self._index)):
            place = self._history[index]
            if place is self._live:
                continue
            if isinstance(place, Event):
                stop = StopPoint("step", place) if reached(goal, place, recording.calls[place.call]) else None
            else:
                stop = line_stop(recording.lines, place) if reached_line(goal, recording.lines, place) else None
            if stop:
                self._index = index
                return stop
        if goal.move == "back_line":
            raise Refusal("no earlier line is in the recording")
        raise Refusal("this is the start of the recording")


def _place_of(recording: Recording, live: StopPoint) -> Event | Visit | None:
    if live.visit is not None:
        return None if live.line_ended else recording.lines.visits.get(live.visit)
    return recording.events[-1] if recording.events else None


def _visit_at(recording: Recording, stop: StopPoint, inside: bool) -> Visit | None:
    """The line that is running. With `inside`, after a module, it is the last line of that module's `forward`."""
    lines, event = recording.lines, stop.event
    forward = lines.forward_of(event.call) if inside and event and event.when == "after" else None
    if forward and forward.visits:
        return lines.visits[forward.visits[-1]]
    running = lines.visits.get(stop.visit or next(iter(stop.frames), 0))
    return running or (lines.visit_of(event.call) if event else None)


@lru_cache(256)
def _parts_about_step(condition: str) -> tuple[list[CodeType], bool]:
    """Of those that `and` joins, and whether there are others."""
    test = ast.parse(condition, mode="eval").body
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    by_step = [part for part in parts if {n.id for n in ast.walk(part) if isinstance(n, ast.Name)} <= {"step"}]
    return [compile(ast.Expression(part), "<console>", "eval") for part in by_step], len(by_step) < len(parts)


def _by_step(condition: str, step: int) -> bool | None:
    """Whether a condition holds in this step, if the step alone decides that."""
    if not condition:
        return True
    try:
        by_step, has_others = _parts_about_step(condition)
        holds = all(eval(part, {"step": step}) for part in by_step)
    except Exception:  # noqa: BLE001 - it will raise again at the breakpoint, which shows the error.
        return True
    return None if holds and has_others else holds
