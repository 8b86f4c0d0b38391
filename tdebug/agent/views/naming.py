"""The roles of a tensor's axes, and the names along them."""

import sys
from weakref import WeakKeyDictionary

from tdebug.agent.run import Run
from tdebug.diagnosis.analysis.naming import Naming
from tdebug.diagnosis.analysis.roles import AxisRoles
from tdebug.recording.labels import Labels
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value
from tdebug.tensors.frames import is_user_file

FOLLOW_LIMIT = 10_000  # Calls.
_followed: "WeakKeyDictionary[Recording, tuple[int, AxisRoles]]" = WeakKeyDictionary()


def roles_near(run: Run, call: Call | None) -> AxisRoles:
    """They are followed through one step at a time, and only as far as has not been done."""
    recording = run.recording
    if call is None:
        return AxisRoles(0)
    step, roles = _followed.get(recording, (None, None))
    if roles is None or step != call.step:
        first = min((each for each in recording.top_level if recording.calls[each].step == call.step), default=call.id)
        roles = AxisRoles(first)
        _followed[recording] = call.step, roles
    return roles.follow(recording, FOLLOW_LIMIT)


def call_near(run: Run, value: Value, call: Call | None) -> Call | None:
    return call or run.recording.get(value.producer) or run.current_call()


def labels_of(run: Run) -> Labels:
    """A script may make its tokenizer at any time, so each stop looks for one."""
    if run.saved is None and "labels" not in run.cache:
        run.cache["labels"] = True
        variables = dict(run.opened.namespace if run.opened else vars(sys.modules["__main__"]))
        for frame in reversed(run.present.frames.values()):
            variables |= {**frame.f_globals, **frame.f_locals} if is_user_file(frame.f_code.co_filename) else {}
        run.labels.learn(run.model, variables)
    run.recording.labels = run.labels
    return run.labels


def root_of(recording: Recording, call: Call | None) -> Call | None:
    """For an op of the loss, the model before it."""
    outermost = [None, *recording.stack(call)][-1]
    if outermost is not None and outermost.kind == "module" and not _is_loss(recording, outermost):
        return outermost
    calls = (recording.calls[each] for each in reversed(recording.top_level) if not outermost or each <= outermost.id)
    return next((each for each in calls if each.kind == "module" and not _is_loss(recording, each)), outermost)


def _is_loss(recording: Recording, root: Call) -> bool:
    return root.done and root.id != recording.top_level[0] and all(not each.layout.shape for each in root.outputs())


def naming_near(run: Run, call: Call | None) -> Naming:
    labels_of(run)
    return Naming(run.recording, roles_near(run, call), root_of(run.recording, call))
