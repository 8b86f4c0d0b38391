"""Requests about what the model says: its likeliest classes, and one expression at many calls."""

from torch import Tensor

from tdebug.agent.evaluate.place import Place
from tdebug.agent.evaluate.scope import Interrupted
from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.run import Run
from tdebug.agent.views.lookup import find_call, matching_calls
from tdebug.agent.views.predictions import finished_root, predict, require_logits
from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.experiments.rerun import why_unsafe
from tdebug.engine.replay.rerun import Rerun
from tdebug.protocol import requests
from tdebug.protocol.meaning import EachRow, Prediction
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call

CALL_LIMIT = 2000
VECTOR_LIMIT = 4096


def rerun_of(run: Run, root: Call) -> Rerun:
    """Refuses a call that could not be made again as it was, or not without a mark on the run."""
    snapshot = run.engine.snapshots.behind(root)
    if snapshot is None or root.id < run.engine.last_update:
        raise Refusal(f"{root.title} can no longer be called as it was then; rewind goes back to a kept step")
    if reason := why_unsafe(DataflowIndex(run.recording), root):
        raise Refusal(reason)
    return Rerun(run.engine, snapshot)


@handles
def read_top(request: requests.ReadTop, context: Context) -> Prediction:
    run, call = context.run, context.call(request.at)
    if request.handle is not None:
        value, info = run.handles[request.handle]
        return predict(run, call, value.read(), info.name, request.count)
    root = finished_root(run, call, "topk with no expression")
    name = "out.logits" if isinstance(root.result, dict) and "logits" in root.result else "out"
    return predict(run, root, require_logits(root).read(), name, request.count)


@handles
def evaluate_each(request: requests.EvaluateEach, context: Context) -> list[EachRow]:
    run, latest = context.run, find_call(context.run, request.pattern)
    calls = [call for call in matching_calls(run, request.pattern) if call.step == latest.step]
    if len(calls) > CALL_LIMIT:
        raise Refusal(f"{request.pattern} matches {len(calls):,} calls, and the limit is {CALL_LIMIT:,}")
    rows = [_row(context, call, request.source) for call in calls or [latest]]
    if all(row.error for row in rows):
        raise Refusal(rows[0].error)
    return rows


def _row(context: Context, call: Call, source: str) -> EachRow:
    def as_data(result: object) -> object:
        is_small = isinstance(result, Tensor) and result.numel() <= VECTOR_LIMIT and not result.is_complex()
        return result.tolist() if isinstance(result, Tensor) and is_small else result

    try:
        shown = context.scope.shown(source, Place.of(context.run, call, None), as_data)
    except Interrupted:
        raise
    except Refusal as refusal:
        return EachRow(call.path, call.id, error=str(refusal))
    text = f"{shown.tensor.layout.dtype}{list(shown.tensor.layout.shape)}" if shown.tensor else shown.text[:200]
    return EachRow(call.path, call.id, shown.value if shown.plain else text, text)
