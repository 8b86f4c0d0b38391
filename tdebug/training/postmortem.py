"""Explains an exception that nothing caught."""

from tdebug.diagnosis import explain_failure
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Engine
from tdebug.engine.failure import note_failure, refine_failure
from tdebug.engine.replay.rerun import repeat
from tdebug.protocol.options import Refusal
from tdebug.tensors.internals import Quiet


def post_mortem(engine: Engine, error: BaseException) -> StopPoint:
    """The place to stop at. If the exception left a root that was only watched, that root is called again."""
    stop, recording = note_failure(engine, error), engine.recording
    failure = recording.failure
    assert failure is not None
    with Quiet():
        snapshot = next((each for each in engine.snapshots.watched() if each.call.id == failure.call), None)
        if snapshot and not failure.cause:
            try:
                again = repeat(engine, snapshot, recording.latest_pass() if failure.node else None)
                stop.event = refine_failure(recording, again.call, again.failed_node) or stop.event
            except Refusal as refusal:
                snapshot.call.note(f"it could not be called again: {refusal}")
        stop.finding = explain_failure(recording)
    return stop
