"""Writes one running Python frame into a recording. Every method needs `Quiet`."""

import itertools
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from tdebug.engine.capture.recorder import Recorder
from tdebug.recording.lines import RETURNED, Activation, Visit
from tdebug.recording.log import Call
from tdebug.recording.statements import Statement
from tdebug.recording.structure import SIMPLE, Opaque
from tdebug.recording.values import Value
from tdebug.recording.variables import attribute, freeze_variable, is_same, own_variables

_ids = itertools.count(1)
_UNSET: Any = object()


def variables_of(frame: FrameType) -> dict[str, Any]:
    names = frame.f_locals
    return own_variables(names, names is frame.f_globals)


class FrameRecorder:
    """It holds nothing of the program's."""

    def __init__(
        self, recorder: Recorder, frame: FrameType, call: Call | None, caller: Visit | None, joined: bool
    ) -> None:
        code, module = frame.f_code, call.module if call else None
        self._tracker, self._recording, self.lines = recorder.tracker, recorder.recording, recorder.recording.lines
        self._known = {name: self._freeze(item, copies=False) for name, item in variables_of(frame).items()}
        is_forward = bool(module and (module.file, module.line) == (code.co_filename, code.co_firstlineno))
        # Python 3.10 does not know the class of a method.
        owner = f"{module.classes[0]}." if module and is_forward and code.co_name == "forward" else ""
        self.activation = Activation(
            id=next(_ids),
            function=getattr(code, "co_qualname", owner + code.co_name).rpartition("<locals>.")[2],
            file=code.co_filename,
            line=code.co_firstlineno,
            call=call.id if call else None,
            caller=caller.id if caller else None,
            is_forward=is_forward,
            joined=joined,
            variables=dict(self._known),
        )
        self.lines.add_activation(self.activation)
        if caller is not None:
            caller.callees.append(self.activation.id)
        self._source = self._recording.syntax(code.co_filename)
        self.visit: Visit | None = None
        self.statement = Statement(0, 0, 0, [])
        self._start = 0  # The instruction at which the visit began.
        self.raised = False

    def is_new_visit(self, frame: FrameType) -> bool:
        """Python also reports each line of a long statement, and the `with` line as its block ends."""
        statement = self._source.statement_at(frame.f_lineno)
        if statement.first == self.statement.first:
            return frame.f_lasti <= self._start
        return not (statement.is_with and statement.last < self.statement.first <= statement.end)

    def begin(self, frame: FrameType, can_stop: bool) -> Visit:
        statement = self.statement = self._source.statement_at(frame.f_lineno or frame.f_code.co_firstlineno)
        visit = self.visit = Visit(
            id=-next(_ids),
            activation=self.activation.id,
            line=statement.first,
            last_line=statement.last,
            position=len(self._recording.events) if can_stop else None,
        )
        self._start, self.raised = frame.f_lasti if can_stop else -1, False
        self.activation.visits.append(visit.id)
        self.lines.add_visit(visit)
        return visit

    def end(self, frame: FrameType, returned: Any = None) -> None:
        visit, statement, known = self.visit, self.statement, self._known
        if visit is None or visit.done:
            return
        names, unchanged = variables_of(frame), set()
        body = range(statement.last + 1, statement.end + 1)
        visit.ends_loop = bool(statement.is_loop and body) and frame.f_lineno not in body
        targets = [] if self.raised or visit.ends_loop else statement.targets
        for name, item in names.items():
            old = known.get(name, _UNSET)
            # Only a line that names an object is likely to put a first tensor into it.
            is_object = type(item) not in SIMPLE and not issubclass(type(item), Tensor)
            if is_object and isinstance(old, Opaque) and name not in statement.names:
                continue
            new = self._freeze(item)
            if type(old) is type(new) is Value and not old.storage and new.storage and new.producer is None:
                unchanged.add(name)  # A call has just made it known to the recording.
            if name in targets or not is_same(old, new):
                visit.changes[name] = known[name] = new
        for owner, _, part in (target.partition(".") for target in targets):
            if part and owner in names and (item := attribute(names[owner], part, _UNSET)) is not _UNSET:
                visit.changes[f"{owner}.{part}"] = self._freeze(item)
        if returned is not None:
            visit.changes[RETURNED] = self._freeze(returned)
        visit.deleted = tuple(name for name in known if name not in names)
        for name in visit.deleted:
            del known[name]
        named = dict.fromkeys([*targets, *statement.names, RETURNED])
        unchanged -= set(targets)
        visit.shown, visit.done = tuple(name for name in named if name in visit.changes.keys() - unchanged), True
        self.lines.name_values(visit)

    def _freeze(self, item: Any, copies: bool = True) -> Any:
        return freeze_variable(item, partial(self._tracker.variable, copies=copies))
