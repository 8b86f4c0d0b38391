"""`whatif`: the model is called twice more, as it was and with one edit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tdebug.agent.evaluate.place import Place
from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.handlers.editing import split_assignment
from tdebug.agent.handlers.meaning import rerun_of
from tdebug.agent.run import Run
from tdebug.agent.views.lookup import find_call
from tdebug.agent.views.predictions import finished_root, predict
from tdebug.diagnosis.analysis.naming import logits_of
from tdebug.diagnosis.experiments.crossing import thinned
from tdebug.diagnosis.experiments.rerun import call_module, quietly
from tdebug.engine.control.edit import edited_copy
from tdebug.engine.replay.rerun import Rerun
from tdebug.engine.replay.taps import replacing, tapped
from tdebug.protocol import requests
from tdebug.protocol.meaning import Prediction, Spread, WhatIf
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value
from tdebug.tensors.layout import is_ordinary

SAMPLE_LIMIT = 1 << 17  # Elements of one module's output that are compared.
SPREAD_LIMIT = 24
CHOICES = 5
Edit = Callable[[], AbstractContextManager[list[bool]]]


@handles
def what_if(request: requests.TryEdit, context: Context) -> WhatIf:
    run = context.run
    run.require_program("whatif")
    call = find_call(run, request.pattern)
    root = finished_root(run, call, "whatif")
    if not run.recording.within(call.id, root):
        raise Refusal(f"{call.title} is outside the model")
    rerun, edit = rerun_of(run, root), _edit(context, call, request.statement)
    watched = _watched(run, root, call)
    plain, old, old_loss = _call(run, rerun, watched, lambda: nullcontext([True]))
    altered, new, new_loss = _call(run, rerun, watched, edit)
    run.altered = altered
    result = logits_of(root)
    position = None if result is None else root.outputs().index(result)
    scores = [] if position is None else [tensors_in(each)[position] for each in (plain, altered)]
    before, after = [_prediction(run, root, each) for each in scores] or (None, None)
    spread = [
        Spread(each.title, _change(old[each.id], new[each.id])) for each in watched if each.id in old.keys() & new
    ]
    return WhatIf(
        edit=f"{call.title}: {request.statement}",
        before=before,
        after=after,
        loss=None if old_loss is None or new_loss is None else (old_loss, new_loss),
        spread=spread,
        output_change=_change(*scores) if scores else None,
        sampled=any(each.outputs()[0].layout.numel > SAMPLE_LIMIT for each in watched),
    )


def _edit(context: Context, call: Call, statement: str) -> Edit:
    run, scope = context.run, context.scope
    place = Place.of(run, call, None)
    name, old, index, source = split_assignment(scope, statement, place, "whatif PATTERN")
    new = edited_copy(old, index, scope.evaluate(source, place))
    if isinstance(old, nn.Parameter):
        return partial(_swapped, old, new)
    value = scope.tensors.known_value(old)
    is_input = value in call.inputs() and (value not in call.outputs() or not name.startswith("out"))
    values = call.inputs() if is_input else call.outputs()
    if value not in values:
        raise Refusal(f"{name} is not an input, an output or a parameter of {call.title}")
    change = replacing(values.index(value), lambda tensor: new.to(tensor.device).clone())
    return partial(tapped, run.engine, call, change, before=is_input)


@contextmanager
def _swapped(parameter: nn.Parameter, new: Tensor) -> Iterator[list[bool]]:
    """Through `.data`, so that a backward pass that is still to come notices nothing."""
    old, parameter.data = parameter.data, new.detach()
    try:
        torch.clear_autocast_cache()
        yield [True]
    finally:
        parameter.data = old
        torch.clear_autocast_cache()


def _watched(run: Run, root: Call, edited: Call) -> list[Call]:
    """The module calls from the edit on, at the deepest level that has few enough."""
    recording, chosen = run.recording, list[Call]()
    level = [root]
    while True:
        deeper = [
            part for each in level for part in [c for c in recording.children(each) if c.kind == "module"] or [each]
        ]
        later = [
            each for each in deeper if each.outputs() and (each.id >= edited.id or recording.within(edited.id, each))
        ]
        if len(deeper) == len(level) and deeper[0] is level[0] or (chosen and len(later) > SPREAD_LIMIT):
            return chosen[:: max(1, len(chosen) // (2 * SPREAD_LIMIT))]
        level, chosen = deeper, later


def _call(run: Run, rerun: Rerun, watched: list[Call], edit: Edit) -> tuple[Any, dict[int, Tensor], float | None]:
    samples: dict[int, Tensor] = {}

    def keep(number: int, output: Any) -> None:
        for tensor in tensors_in(output)[:1]:
            if is_ordinary(tensor) and tensor.is_floating_point():
                samples[number] = thinned(tensor.detach(), SAMPLE_LIMIT).to("cpu", copy=True)

    with quietly(rerun) as module, torch.no_grad():
        with ExitStack() as hooks:
            reached = hooks.enter_context(edit())
            for call in watched:
                with suppress(Refusal):
                    hooks.enter_context(tapped(run.engine, call, partial(keep, call.id)))
            output = call_module(module, rerun.inputs(), nullcontext())
        if not reached:
            raise Refusal("the model took another path when it was called again, and never made that call")
        return rebuild(output, lambda tensor: tensor.detach().cpu()), samples, _loss(run, rerun.call, output)


def _loss(run: Run, root: Call, output: Any) -> float | None:
    """By an opened model's own loss, or else by making the recorded ops of the script's again."""
    if run.opened:
        loss = run.opened.loss_of(output)
        return float(loss) if isinstance(loss, Tensor) and loss.numel() == 1 else None
    recording, made = run.recording, dict(zip(root.outputs(), tensors_in(output)))

    def operand(value: Value) -> Tensor:
        return made[value] if value in made else value.read().to(value.layout.device, copy=True)

    target = next((each.loss for each in recording.passes if each.step == root.step and not each.adhoc), None)
    for op in (call for call in recording.calls.values() if call.id > root.id and not recording.within(call.id, root)):
        if target is None or target in made or not made.keys() & op.inputs() or (op.kind != "op" and not op.opaque):
            continue
        if op.kind != "op" or any(value.missing() for value in op.inputs() if value not in made):
            return None
        args, kwargs = rebuild((op.args, op.kwargs or {}), operand)
        made |= zip(op.outputs(), tensors_in(run.engine.recorder.callable_of(op)(*args, **kwargs)))
    return float(made[target]) if target is not None and target in made else None


def _prediction(run: Run, root: Call, scores: Tensor) -> Prediction | None:
    try:
        return predict(run, root, scores, "out", CHOICES)
    except Refusal:  # They are no scores of classes.
        return None


def _change(old: Tensor, new: Tensor) -> float:
    if old.shape != new.shape:
        return float("nan")
    old, new = old.float(), new.float()
    moved = (new - old).where(new != old, 0)  # A mask's -inf has not moved.
    return float(moved.norm() / old.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))
