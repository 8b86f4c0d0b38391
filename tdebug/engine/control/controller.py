"""The breakpoints, the move in progress, and the place in the recording where the user stands."""

import ast
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.control.stepping import Goal, applies, goal_from, reached
from tdebug.engine.state import ActiveCall
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import ChangeBreakpoints, Move
from tdebug.protocol.views import Breakpoint, Finding, Reason
from tdebug.recording.log import Call, Event, Recording
from tdebug.recording.patterns import file_line

DEFERRED_LIMIT = 10_000


class LossPending(Refusal):
    """A condition names `loss`, and this step has none yet."""


Condition = Callable[[str, Event, Call, ActiveCall | None], bool]  # Raises Refusal if the expression raises.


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
    # What the paused thread was in, filled by the engine.
    stack: list[ActiveCall] = field(default_factory=list)
    autocast: dict[str, torch.dtype] = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        """A note, such as a loss spike, can stop the program too."""
        return self.reason == "fault" and not (self.finding and self.finding.severity == "note")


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
        self._history: list[Event] = []  # What the user is moving through, while `_index` is set.
        self._index: int | None = None
        self._deferred: deque[tuple[Breakpoint, Event]] = deque(maxlen=DEFERRED_LIMIT)
        self._update()

    def _update(self) -> None:
        """The hooks read these at every event, so they are kept as plain attributes."""
        self.stepping = self._goal.move != "continue"
        waiting = self.interrupted or self.awaits_first_stop or self.last_root is not None
        self.may_stop = self.stepping or waiting or bool(self.breakpoints)

    @property
    def in_history(self) -> bool:
        return self._index is not None

    def interrupt(self) -> None:
        self.interrupted = self.may_stop = True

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
                applies(breakpoint, event, call) and self._holds(breakpoint.condition or "True", event, call, active)
                for breakpoint in self.breakpoints
            )
        except Refusal:
            return True

    def judge(self, event: Event, call: Call, active: ActiveCall | None) -> StopPoint | None:
        if self.breakpoints and self._goal.move != "backward":
            stops = [self._hit(each, event, call, active) for each in self.breakpoints if applies(each, event, call)]
            if stop := next(filter(None, stops), None):
                return stop
        reason = self._reason(event, call, active)
        return StopPoint(reason, event, active) if reason else None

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

    def _hit(self, breakpoint: Breakpoint, event: Event, call: Call, active: ActiveCall | None) -> StopPoint | None:
        try:
            if breakpoint.condition and not self._holds(breakpoint.condition, event, call, active):
                return None
        except LossPending:
            self._deferred.append((breakpoint, event))
            return None
        except Refusal as error:
            message = f"the condition of breakpoint {breakpoint.number} raised {error}"
            return StopPoint("breakpoint", event, active, breakpoint.number, message=message)
        breakpoint.hits += 1
        if breakpoint.ignore:
            breakpoint.ignore -= 1
            return None
        if breakpoint.temporary:
            self.breakpoints = [other for other in self.breakpoints if other is not breakpoint]
        return StopPoint("breakpoint", event, active, breakpoint.number)

    def loss_known(self, recording: Recording, frame: Any) -> StopPoint | None:
        """Backward is about to begin: decide the conditions that were waiting for this step's loss."""
        deferred, self._deferred = self._deferred, deque(maxlen=DEFERRED_LIMIT)
        for breakpoint, event in deferred:
            call = recording.get(event.call)
            still_set = breakpoint.enabled and any(other is breakpoint for other in self.breakpoints)
            if call and still_set and (stop := self._hit(breakpoint, event, call, None)):
                stop.frame = frame
                stop.message = stop.message or "its condition needed the loss, so the program is at backward()"
                return stop
        return None

    # Moves

    def enter_history(self, events: list[Event]) -> None:
        """Stand at the first of these."""
        self._history, self._index = events, 0

    def leave_history(self) -> None:
        self._history, self._index = [], None

    def leave_history_if_at(self, events: list[Event]) -> bool:
        """Whether the user has come back to the last of the run's own events, which is the live stop."""
        arrived = self._history is events and self._index == len(events) - 1
        if arrived:
            self._index = None
        return arrived

    def move(self, move: Move, pattern: str, recording: Recording, here: StopPoint) -> StopPoint | None:
        """Move through the recording if the stop lies in it. None means that the program must run."""
        if move == "back":
            return self._back(recording)
        goal = goal_from(move, pattern, here.event, recording.get(here.event.call) if here.event else None)
        if goal.depth < 0:
            raise Refusal("no module is running: use continue or backward")
        self._goal = goal
        self._update()
        if self._index is not None and not (move == "backward" and recording.adhoc_pass):
            for index in range(self._index + 1, len(self._history)):
                event = self._history[index]
                if stop := self.judge(event, recording.calls[event.call], None):
                    self._index = index
                    return stop
        self._index, recording.adhoc_pass = None, None
        return None

    def _back(self, recording: Recording) -> StopPoint:
        if self._index is None:
            self._history = recording.events
        for index in range((len(self._history) - 1 if self._index is None else self._index) - 1, -1, -1):
            event = self._history[index]
            if event.node is None and recording.calls[event.call].kind == "module":
                self._index = index
                return StopPoint("step", event)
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
