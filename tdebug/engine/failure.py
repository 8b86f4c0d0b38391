"""Finds where in the recording an exception was raised."""

import os
import traceback
from types import FrameType

from tdebug.engine.capture.snapshot import Snapshot
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Engine
from tdebug.engine.hooks.backward import BackwardHook
from tdebug.engine.hooks.ops import OpTracer
from tdebug.recording.log import Call, Event, Failure, Recording
from tdebug.recording.structure import freeze
from tdebug.tensors import devices, internals
from tdebug.tensors.frames import is_model_code, is_tdebug_file, span_of, user_frame

_OP = OpTracer.__torch_function__.__code__
Steps = list[tuple[FrameType, int]]  # Frames and their lines, outermost first.


def describe_failure(error: BaseException, steps: Steps) -> Failure:
    """It holds nothing of the program's."""
    failure = Failure(type=type(error).__name__, message=str(error), traceback=_format_error(error, steps))
    if place := _model_step(steps):
        failure.file, failure.line = place[0].f_code.co_filename, place[1]
        step = error.__traceback__
        while step is not None and step.tb_frame is not place[0]:
            step = step.tb_next
        failure.span = span_of(place[0].f_code, step.tb_lasti) if step else None
    if devices.is_out_of_memory(error):
        failure.cause, failure.asked = "out_of_memory", devices.bytes_asked_for(failure.message)
    return failure


def locate_failure(engine: Engine, failure: Failure, steps: Steps) -> None:
    """Find the call or node that an exception came from, which has ended the program."""
    recording, inside = engine.recording, {frame.f_code for frame, _ in steps}
    failed = engine.loop.failed_node
    if failed is None and failure.cause == "out_of_memory":  # Between nodes, as the latest one's results were added up.
        failed = _latest_node(recording)
    if BackwardHook.run.__code__ in inside and (node := recording.nodes.get(failed or 0)):
        failure.node, failure.call = node.id, node.call
    elif inside & {internals.MODULE_CALL, _OP}:
        _descend(recording, failure, [recording.calls[call] for call in recording.top_level[-1:]])
        last = recording.get(failure.call)
        if last and last.kind == "op" and _OP not in inside:
            failure.call = last.parent  # That op's exception was caught, and this is another.


def _latest_node(recording: Recording) -> int | None:
    """Of the latest backward pass, if any of its nodes has run."""
    node = recording.nodes.get(next((event.node for event in reversed(recording.events) if event.node), 0))
    latest = recording.latest_pass()
    return node.id if node and latest and latest.id in node.flows else None


def note_failure(engine: Engine, failure: Failure, steps: Steps) -> StopPoint:
    """Put it into the recording, and return the place to stop at."""
    recording = engine.recording
    if recording.get(failure.call) is None:
        failure.call = failure.node = None
    if devices.any_failed():
        failure.cause, failure.exact = "device", devices.launches_block(os.environ)
    recording.failure = failure
    if failure.cause:  # The model cannot be called again, so what is known of a watched root has to do.
        with internals.Quiet():
            for snapshot in engine.snapshots.watched():
                if failure.cause == "device":
                    _record_lookups(engine, snapshot)
                if snapshot.call.id == failure.call and failure.node is None:
                    _record_open_calls(engine, snapshot, failure, [frame for frame, _ in steps])
    place = _model_step(steps)
    return StopPoint("fault", _add_event(recording, failure), frame=place[0] if place else None)


def _model_step(steps: Steps) -> tuple[FrameType, int] | None:
    return next((step for step in reversed(steps) if is_model_code(step[0].f_code)), None)


def refine_failure(recording: Recording, repeated: Call, failed_node: int | None) -> Event | None:
    """Move the failure inside a root that has been called again. None if that call did not fail too."""
    failure, node = recording.failure, recording.nodes.get(failed_node or 0)
    assert failure is not None
    if failure.node and node and recording.within(node.call, repeated):
        failure.node, failure.call = node.id, node.call
    elif repeated.error == failure.type:
        _descend(recording, failure, [repeated])
    else:
        return None
    return _add_event(recording, failure)


def _descend(recording: Recording, failure: Failure, calls: list[Call]) -> None:
    while calls and calls[-1].error == failure.type:
        failure.call = calls[-1].id
        calls = recording.children(calls[-1])


def _add_event(recording: Recording, failure: Failure) -> Event | None:
    if failure.call is None:
        return None
    recording.events.append(Event(failure.call, "backward" if failure.node else "forward", "before", failure.node))
    return recording.events[-1]


def _record_lookups(engine: Engine, snapshot: Snapshot) -> None:
    """An index out of range is the usual cause of a device-side assert."""
    recorder, root = engine.recorder, snapshot.call
    for module, indices, file, line in snapshot.lookups:
        if info := snapshot.tree.info(module):
            call = recorder.recording.begin("module", info.path, info, root, root.step, file, line)
            call.args, call.done, call.notes = (indices,), True, ("only its indices were kept",)
            recorder.read_state(call, module)
            op = recorder.recording.begin("op", "embedding", info, call, root.step, file, line)
            op.args, op.done = (indices, (call.state or {}).get("weight")), True
    recorder.recording.structure_version += 1


def _record_open_calls(engine: Engine, snapshot: Snapshot, failure: Failure, frames: list[FrameType]) -> None:
    """The traceback still has the calls that the exception passed through."""
    recorder, parent = engine.recorder, snapshot.call
    for frame in [frame for frame in frames if internals.is_module_call(frame)][1:]:
        module, args, kwargs = internals.call_arguments(frame)
        if info := snapshot.tree.info(module):
            call = recorder.begin("module", info.path, info, parent, None, module)
            if place := user_frame(frame):
                call.file, call.line = place.f_code.co_filename, place.f_lineno
            call.args, call.kwargs = freeze((args, kwargs), recorder.passing)
            call.done, call.opaque, call.error, call.notes = True, True, failure.type, snapshot.call.notes
            parent, failure.call = call, call.id


def _format_error(error: BaseException, steps: Steps) -> str:
    """The traceback that a plain run would print."""
    report = traceback.TracebackException.from_exception(error)
    callers = traceback.StackSummary.extract(iter(steps[: len(steps) - len(report.stack)]))
    frames = [frame for frame in [*callers, *report.stack] if not is_tdebug_file(frame.filename)]
    while frames and frames[0].filename.endswith(("runpy>", "runpy.py", "<string>")):
        frames.pop(0)
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format())
