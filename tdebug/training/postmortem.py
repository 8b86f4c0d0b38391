"""Explains an exception."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from tdebug.diagnosis import explain_failure, met_freed_graph
from tdebug.diagnosis.experiments.rerun import holds_object
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Engine
from tdebug.engine.failure import Steps, describe_failure, locate_failure, note_failure, refine_failure
from tdebug.engine.replay.rerun import Rerun, repeat, unwrapped
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Failure, Recording
from tdebug.tensors.internals import Quiet
from tdebug.training.reducer import unreduced_parameters

REPEAT_LIMIT = 4


def post_mortem(
    engine: Engine,
    error: BaseException,
    optimizers: Sequence[Optimizer] = (),
    loss_of: Callable[[Any], Any] = lambda output: None,
) -> StopPoint:
    """For one that nothing caught."""
    engine.threads.state.record()
    engine.loop.rest()
    steps = list(traceback.walk_tb(error.__traceback__))
    failure = describe_failure(error, steps)
    failure.unreduced = unreduced_parameters(error)
    locate_failure(engine, failure, steps)
    stop = examine(engine, failure, steps)
    if failure.cause == "out_of_memory":
        with Quiet(), suppress(Refusal):  # A model that needs its data cannot be sized.
            _size_up(engine, failure, optimizers, loss_of)
            stop.finding = explain_failure(engine.recording)
    return stop


def _size_up(engine: Engine, failure: Failure, optimizers: Sequence[Optimizer], loss_of: Callable[[Any], Any]) -> None:
    """Only once the program has ended: a cache of its own could be left with a tensor that has no data."""
    from tdebug.profiling.shortage import size_up  # Not at the top, where it would delay every start.
    from tdebug.profiling.step import Step

    recording = engine.recording
    call = recording.module_call(recording.get(failure.call))
    root = [None, *recording.stack(call)][-1]
    snapshot = engine.snapshots.of_model(root)
    if snapshot is None or snapshot.module is None or holds_object((snapshot.call.args, snapshot.call.kwargs)):
        return
    module = unwrapped(snapshot.module)
    names = {id(snapshot.tree.info(part)): path for path, part in module.named_modules()}
    path = names.get(id(call.module), "") if call and snapshot.call is root else None
    step = Step(Rerun(engine, snapshot), loss_of, hollow=True)
    failure.shortage = size_up(step, module, optimizers, failure, path, _earlier_runs(recording, failure))


def _earlier_runs(recording: Recording, failure: Failure) -> int:
    """Of the op that failed in forward, on its line and in its root call. 0 if those were not recorded."""
    if (op := recording.get(failure.call)) is None or op.kind != "op" or failure.node:
        return 0
    before = filter(None, map(recording.get, range(list(recording.stack(op))[-1].id, op.id)))
    return sum((each.name, each.path, each.line) == (op.name, op.path, op.line) for each in before)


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
        failure.own_bytes = engine.recording.store.on_devices + sum(each.own_device_bytes for each in engine.snapshots)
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
