"""Where an expression is evaluated, and which of the user's variables it sees there."""

import sys
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from tdebug.agent.evaluate.tensors import TensorProvider
from tdebug.agent.run import Run
from tdebug.agent.views.frames import Moment, at_call, moment_of, recorded_variables
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.state import ActiveCall
from tdebug.recording.lines import Visit
from tdebug.recording.log import Call
from tdebug.recording.variables import own_variables, thaw
from tdebug.tensors import devices
from tdebug.tensors.frames import is_user_file


@dataclass
class Recorded:
    """A variable of the past. Its tensors are copied only if an expression names it."""

    frozen: Any


def usable(variable: Any, tensors: TensorProvider) -> Any:
    return thaw(variable.frozen, tensors.tensor_of) if type(variable) is Recorded else variable


@dataclass
class Place:
    call: Call | None
    active: ActiveCall | None  # If the call still has the program's own objects.
    frame: FrameType | None
    returned: bool
    step: int
    autocast: dict[str, torch.dtype]
    is_condition: bool = False
    moment: Moment | None = None
    at_line: bool = False  # The frame's variables then come before the debugger's names.
    is_live: bool = True  # Whether the program is at this call, or inside it.

    @classmethod
    def of(cls, run: Run, call: Call | None, visit: Visit | None) -> "Place":
        live = run.live
        actives = [live.active, *live.stack, run.opened.root if run.opened else None]
        active = next((each for each in actives if each and each.call is call), None)
        frame = live.frame or (live.active.frame if live.active else None)
        is_live = not run.controller.in_history and (call is None or bool(live.event and live.event.call == call.id))
        if run.controller.in_history:
            frame = active.frame if active else None
        elif call and not is_live:  # An outer call's frame is further up.
            outer = frame
            while outer and (outer.f_code.co_filename, outer.f_lineno) != (call.file, call.line):
                outer = outer.f_back
            frame = outer or (active.frame if active else live.frame)
        returned = call is not None and run.has_returned(call) and not call.error
        step = run.engine.loop.step if is_live or call is None else call.step
        in_progress = call is None or (is_live and live.event is not None and live.event.phase == "forward")
        autocast = live.autocast if in_progress and not run.recording.failure else _autocast_of(run, call)
        moment = moment_of(run, call, visit)
        is_live |= not run.controller.in_history and any(each.call is call for each in live.stack)
        return cls(call, active, frame, returned, step, autocast, False, moment, visit is not None, is_live)

    @classmethod
    def of_condition(cls, run: Run, stop: StopPoint, call: Call | None) -> "Place":
        """The program, or the user in history, is passing this place, and has not stopped."""
        event, active, lines, in_history = stop.event, stop.active, run.recording.lines, run.controller.in_history
        visit = lines.visits.get(stop.visit or 0)
        returned = visit is None and event is not None and (event.phase, event.when) != ("forward", "before")
        step = call.step if call and in_history else run.engine.loop.step
        frame = stop.frame or (active.frame if active else None)
        place = cls(call, active, frame, returned, step, devices.autocast_state(), True, None, visit is not None)
        forward = lines.forward_of(call.id) if call and returned else None
        if visit is not None:
            place.moment = Moment(visit, stop.line_ended, stop.frame)
        elif forward and forward.done and forward.visits:
            place.moment = Moment(lines.visits[forward.visits[-1]], ended=True)
        elif call and in_history and (visit := lines.visit_of(call.id)):
            place.moment = replace(at_call(run, visit, call, returned), frame=None)
        place.is_live = not in_history
        return place

    def own_variables(self, run: Run) -> dict[str, Any]:
        """Those of the frame that `locals` shows."""
        moment = self.moment
        if moment is None or moment.frame is not None:
            return dict(moment.frame.f_locals) if moment and moment.frame else {}
        recorded = recorded_variables(run.recording, moment)
        return {name: Recorded(item) for name, item in recorded.items()}

    def variables(self, run: Run) -> dict[str, Any]:
        """All the user's own. The frames further out come last, and at a live call the caller's come first."""
        outer: dict[str, Any] = {}
        for frame in reversed(run.here.frames.values()) if run.saved is None else ():
            if is_user_file(frame.f_code.co_filename):
                outer |= {**frame.f_globals, **frame.f_locals}
        own = self._globals(run) | self.own_variables(run)
        if self.at_line:
            return outer | own
        if self.frame is not None:
            callers = {**self.frame.f_globals, **self.frame.f_locals}
        else:
            callers = run.opened.namespace if run.opened else {} if run.saved else vars(sys.modules["__main__"])
        return outer | own | callers if self.is_live else outer | callers | own

    def _globals(self, run: Run) -> dict[str, Any]:
        if self.moment is None:
            return {}
        activation = run.recording.lines.activation_of(self.moment.visit)
        names = run.engine.recorder.namespaces.get(activation.file, {})
        recorded = own_variables(names, True) if activation.function == "<module>" else {}  # As they were then.
        return {name: item for name, item in names.items() if name not in recorded}


def _autocast_of(run: Run, call: Call | None) -> dict[str, torch.dtype]:
    """The state in which the call's root began."""
    stack = {outer.id for outer in run.recording.stack(call)}
    return next((each.autocast for each in run.engine.snapshots if stack & {each.call.id, each.call.repeat}), {})
