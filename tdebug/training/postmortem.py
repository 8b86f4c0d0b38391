"""Explains an exception."""

import traceback

from tdebug.diagnosis import explain_failure, met_freed_graph
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Engine
from tdebug.engine.failure import Steps, describe_failure, locate_failure, note_failure, refine_failure
from tdebug.engine.replay.rerun import repeat
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Failure
from tdebug.tensors.internals import Quiet
from tdebug.training.reducer import unreduced_parameters

REPEAT_LIMIT = 4


def post_mortem(engine: Engine, error: BaseException) -> StopPoint:
    """For one that nothing caught."""
    engine.threads.state.record()
    engine.loop.rest()
    steps = list(traceback.walk_tb(error.__traceback__))
    failure = describe_failure(error, steps)
    failure.unreduced = unreduced_parameters(error)
    locate_failure(engine, failure, steps)
    return examine(engine, failure, steps)


def examine(engine: Engine, failure: Failure, steps: Steps) -> StopPoint:
    """The place to stop at. If the exception left a root that was only watched, that root is called again."""
    stop, recording = note_failure(engine, failure, steps), engine.recording
    with Quiet():
        snapshot = next((each for each in engine.snapshots.watched() if each.call.id == failure.call), None)
        if met_freed_graph(failure):
            _record_this_step(engine)
        elif snapshot and not (failure.cause or failure.unreduced):
            try:
                again = repeat(engine, snapshot, recording.latest_pass() if failure.node else None)
                stop.event = refine_failure(recording, again.call, again.failed_node) or stop.event
            except Refusal as refusal:
                snapshot.call.note(f"it could not be called again: {refusal}")
        stop.finding = explain_failure(recording)
    return stop


def _record_this_step(engine: Engine) -> None:
    """Its first roots, one of which may keep the state that it carries over in an attribute."""
    roots = [
        each for each in engine.snapshots.watched() if each.call.step == engine.loop.step and each.call.grad_enabled
    ]
    for snapshot in roots[:REPEAT_LIMIT]:
        try:
            repeat(engine, snapshot, None)
        except Refusal as refusal:
            snapshot.call.note(f"it could not be called again: {refusal}")
