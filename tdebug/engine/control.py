"""The breakpoints, the move in progress, and the place in the recording where the user stands."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tdebug.engine.names import Family
from tdebug.engine.stepping import Goal, applies, file_line, goal_from, reached
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ChangeBreakpoints, Move
from tdebug.protocol.views import Breakpoint, Finding, Reason
from tdebug.recording.log import Call, Event, Recording


class Live:
    """A call in progress, with the program's own objects."""

    def __init__(self, call: Call, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: Any) -> None:
        self.call, self.module, self.args, self.kwargs, self.frame = call, module, args, kwargs, frame
        self.output: Any = None
        self.family: Family | None = None
        self.first_node = 0
        self.traced = False  # Whether the ops inside it are.
        self.returning = False
        self.unhook: Callable[[], None] | None = None


@dataclass
class Hit:
    """A reason to stop, and the place."""

    reason: Reason
    event: Event | None
    live: Live | None = None
    breakpoint: int | None = None
    finding: Finding | None = None
    message: str = ""
    frame: Any = None  # The user's frame, when the stop is at no call's hook.


class Controller:
    def __init__(self, pause: Callable[[Hit], None], holds: Callable[[str, Event, Call, Live | None], bool]) -> None:
        self.pause = pause
        self._holds = holds  # Raises Refusal if the condition does.
        self.breakpoints: list[Breakpoint] = []
        self.goal = Goal("continue")
        self.interrupted = False
        self.awaits_parameters = False  # Stop at the first call of a module that has some.
        self.last_root: int | None = None  # An opened model also stops after this call.
        self.events: list[Event] = []  # What the user is moving through, while in history.
        self.index: int | None = None
        self._numbered = 0

    @property
    def stepping(self) -> bool:
        return self.goal.move != "continue"

    def add(self, breakpoint: Breakpoint) -> Breakpoint:
        if breakpoint.condition:
            try:
                ast.parse(breakpoint.condition, mode="eval")
            except (SyntaxError, ValueError) as error:
                raise Refusal(f"the condition is not a Python expression: {error}") from None
        self._numbered += 1
        breakpoint.number = self._numbered
        self.breakpoints = [*self.breakpoints, breakpoint]  # Never changed in place: the program may be reading it.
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

    def plan(self, family: Family, step: int) -> set[int] | None:
        """The modules to check while a root runs unrecorded, or None if it should be recorded because it may stop."""
        if self.stepping or self.interrupted or (self.awaits_parameters and family.parameters):
            return None
        watched: set[int] = set()
        for breakpoint in self.breakpoints:
            by_step = _by_step(breakpoint.condition, step)
            if not breakpoint.enabled or by_step is False:
                continue
            if file_line(breakpoint.pattern):
                return None
            matching = family.matching(breakpoint.pattern)
            if matching and (by_step or breakpoint.phase == "backward"):
                return None
            watched |= matching
        return watched

    def would_stop(self, event: Event, call: Call, live: Live) -> bool:
        """Whether some breakpoint's condition holds here, or raises."""
        try:
            return any(
                applies(breakpoint, event, call) and self._holds(breakpoint.condition or "True", event, call, live)
                for breakpoint in self.breakpoints
            )
        except Refusal:
            return True

    def judge(self, event: Event, call: Call, live: Live | None) -> Hit | None:
        hook = call.kind == "module" and event.node is None
        if self.breakpoints and self.goal.move != "backward" and (hit := self._break(event, call, live)):
            return hit
        if event.phase == "done":
            return Hit("end", event, live)
        if self.stepping and reached(self.goal, event, call):
            return Hit("step", event, live)
        if not hook:  # A script pauses at a module; an opened function may have none.
            return Hit("interrupt", event, live) if self.interrupted and self.last_root is not None else None
        if call.id == self.last_root and (event.phase, event.when) == ("forward", "after"):
            return None if self.goal.move == "backward" else Hit("end", event, live)
        if self.awaits_parameters and live and next(live.module.parameters(), None) is not None:
            return Hit("step", event, live)
        return Hit("interrupt", event, live) if self.interrupted else None

    def _break(self, event: Event, call: Call, live: Live | None) -> Hit | None:
        hit = None
        for breakpoint in self.breakpoints:
            if not applies(breakpoint, event, call):
                continue
            try:
                if breakpoint.condition and not self._holds(breakpoint.condition, event, call, live):
                    continue
            except Refusal as error:
                message = f"the condition of breakpoint {breakpoint.number} raised {error}"
                return Hit("breakpoint", event, live, breakpoint.number, message=message)
            breakpoint.hits += 1
            if breakpoint.ignore:
                breakpoint.ignore -= 1
                continue
            if breakpoint.temporary:
                self.breakpoints = [other for other in self.breakpoints if other is not breakpoint]
            hit = hit or Hit("breakpoint", event, live, breakpoint.number)
        return hit

    def move(self, move: Move, pattern: str, recording: Recording, here: Hit) -> Hit | None:
        """Move through the recording if the stop lies in it. None means that the program must run."""
        if move == "back":
            return self._back(recording)
        event = here.event
        self.goal = goal_from(move, pattern, event, recording.get(event.call) if event else None)
        if self.goal.depth < 0:
            raise Refusal("no module is running: use continue or backward")
        if self.index is not None and not (move == "backward" and recording.adhoc_pass):
            for index in range(self.index + 1, len(self.events)):
                event = self.events[index]
                if hit := self.judge(event, recording.calls[event.call], None):
                    self.index = index
                    return hit
        self.index, recording.adhoc_pass = None, None
        return None

    def _back(self, recording: Recording) -> Hit:
        if self.index is None:
            self.events = recording.events
        for index in range((len(self.events) - 1 if self.index is None else self.index) - 1, -1, -1):
            event = self.events[index]
            if event.node is None and recording.calls[event.call].kind == "module":
                self.index = index
                return Hit("step", event)
        raise Refusal("this is the start of the recording")


def _by_step(condition: str, step: int) -> bool | None:
    """Whether a condition holds in this step, if the step alone decides that."""
    if not condition:
        return True
    test = ast.parse(condition, mode="eval").body
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    by_step = [part for part in parts if {n.id for n in ast.walk(part) if isinstance(n, ast.Name)} <= {"step"}]
    try:
        holds = all(eval(compile(ast.Expression(part), "<console>", "eval"), {"step": step}) for part in by_step)
    except Exception:  # noqa: BLE001 - it will raise again at the breakpoint, which shows the error.
        return True
    return None if holds and len(by_step) < len(parts) else holds
