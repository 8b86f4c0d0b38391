"""One sample's output depending on another's.

The model is called again in eval mode, which stills BatchNorm and dropout, with every other sample replaced. Only
if the remaining sample's output moves is it called a few more times, to find the op.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tdebug.diagnosis.crossing import Crossing, OpLog, changed, find_crossing
from tdebug.diagnosis.dataflow import (
    ELEMENTWISE,
    PERMUTES,
    PRODUCTS,
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
    argument,
    names,
    source_of,
    uses_batch_statistics,
    verb,
)
from tdebug.diagnosis.reruns import Rerun, quietly
from tdebug.diagnosis.survey import Survey
from tdebug.diagnosis.wording import depends_on_input, figure, finding_at, op_name, shape
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call
from tdebug.recording.structure import rebuild, tensors_in
from tdebug.recording.values import Value

_SEQUENTIAL = names("lstm gru rnn_tanh rnn_relu multi_head_attention_forward")
_RESHAPED = ELEMENTWISE | REDUCTIONS | RESHAPES | names("expand repeat")


@dataclass
class Trial:
    """A guess at which axes of the first input and first output hold the samples."""

    rerun: Rerun
    input: int  # Positions among the root's tensors.
    output: int
    input_axis: int
    output_axis: int
    size: int

    @property
    def kept(self) -> int:
        return self.size // 2  # It has samples on both sides, for a recurrence in either direction.

    def others_replaced(self, batch: Tensor) -> Tensor:
        return batch.copy_(batch.narrow(self.input_axis, self.kept, 1).clone())

    def kept_replaced(self, batch: Tensor) -> Tensor:
        batch.select(self.input_axis, self.kept).copy_(batch.select(self.input_axis, 0))
        return batch

    def run(self, edit: Callable[[Tensor], Tensor] | None = None, log: OpLog | None = None) -> Tensor | None:
        """The kept sample's output, or None if the model does not take this input."""
        watching: AbstractContextManager[Any] = log or nullcontext()
        try:
            inputs = self.rerun.inputs()
            batch = tensors_in(inputs)[self.input]
            args, kwargs = rebuild(inputs, lambda tensor: edit(tensor) if edit and tensor is batch else tensor)
            with quietly(self.rerun) as module, torch.no_grad():
                for part in module.modules():  # Not `eval()`, whose overrides may merge weights.
                    if not isinstance(part, torch.jit.ScriptModule):
                        part.training = False
                with watching:
                    result = module(*args, **kwargs)
            output = tensors_in(result)[self.output]
            return output.select(self.output_axis, self.kept) if output.shape[self.output_axis] == self.size else None
        except Exception:  # noqa: BLE001 - the user's code may refuse an altered batch, which proves nothing.
            return None


def batch_mixing(survey: Survey, rerun: Rerun) -> list[Finding]:
    trials = _trials(rerun)
    baselines: list[tuple[Trial, Tensor, float]] = []
    for trial in trials:
        before, after = trial.run(), trial.run(trial.others_replaced)
        if before is None or after is None or before.shape != after.shape or not changed(before, after, 1e-4).any():
            return []  # Along this axis the samples are apart, so it is the batch.
        baselines.append((trial, before, float((before - after).abs().max())))
    if not baselines:
        return []
    trial, before, moved = baselines[0]
    logs = [OpLog(survey, rerun.call) for _ in range(3)]
    again = trial.run(None, logs[0])
    if again is None or again.shape != before.shape or changed(before, again, 1e-4).any():
        return []  # It gives another result each time.
    trial.run(trial.others_replaced, logs[1])
    trial.run(trial.kept_replaced, logs[2])
    finding = _describe(survey, trial, find_crossing(logs, trial.size, _behind(survey, trial)), moved)
    return [depends_on_input(survey.recording, finding)] if finding else []


def _behind(survey: Survey, trial: Trial) -> set[int | None]:
    """The ops that the output was made by. A statistic for a log or an auxiliary loss is none of them."""
    found = {trial.rerun.call.outputs()[trial.output].producer}
    for op in reversed(survey.ops):
        if op.id in found:
            found.update(value.producer for value in survey.reads[op.id])
    return found


def _trials(rerun: Rerun) -> list[Trial]:
    """Every way to read the shapes as a batch. Sequence-first models have theirs on axis 1."""
    inputs, outputs = rerun.call.inputs(), rerun.call.outputs()
    first = next((n for n, value in enumerate(inputs) if len(value.layout.shape) > 1), None)
    last = next((n for n, value in enumerate(outputs) if value.layout.floating and value.layout.shape), None)
    if first is None or last is None or inputs[first].layout.kind or not outputs[last].finite():
        return []
    given, made = inputs[first].layout.shape, outputs[last].layout.shape
    if given[0] < 2 or given[0] != made[0]:
        return []
    trials = [Trial(rerun, first, last, 0, 0, given[0])]
    if len(given) > 2 or not inputs[first].layout.floating:
        axes = [axis for axis in (1, 0) if made[axis : axis + 1] == given[1:2]]
        if axes and given[1] == 1 and (len(given) <= 3 or len(made) > 2):
            return []  # It may be a sequence with a batch of one.
        trials += [Trial(rerun, first, last, 1, axis, given[1]) for axis in axes if given[1] > 1]
    return trials


def _describe(survey: Survey, trial: Trial, crossing: Crossing | None, moved: float) -> Finding | None:
    root = trial.rerun.call
    call = (crossing and crossing.call) or root
    if verb(call) == "batch_norm" and uses_batch_statistics(call):
        return None
    batch = root.inputs()[trial.input]
    hint = _mistake(survey, crossing, call, batch) if crossing else ""
    message = (
        f"The output for sample {trial.kept} of {shape(batch)} moves by up to {figure(moved)} when only the other "
        "samples change."
    )
    if crossing and call is not root:
        what = "deals their elements into the wrong rows" if crossing.scrambles else "is where they first meet"
        message += f" {op_name(call)}{f' of {shape(call.inputs()[0])}' if call.inputs() else ''} {what}."
    if not hint:
        message += " That is normal for all-pairs scores, batch statistics, and the nodes of a graph or set."
    return finding_at(
        survey.recording, call, "batch-mixing", "warning" if hint else "note", message,
        hint or "If axis 0 holds independent samples, look at the axes that this op works on.",
        ["Axis 0 is taken to be the batch, as the output has as many rows."],
    )  # fmt: skip


def _mistake(survey: Survey, crossing: Crossing, call: Call, batch: Value) -> str:
    """The fix, if the samples meet in a way that is seldom meant."""
    classes = [name for outer in survey.recording.stack(call) if outer.module for name in outer.module.classes[:1]]
    if any("batch" in name.lower() for name in classes[:2]):  # A hand-written BatchNorm or minibatch statistic.
        return ""
    if crossing.scrambles:
        return "view and reshape keep the order of the elements: permute the batch axis to the front first."
    layer = survey.recording.module_call(call)
    if crossing.name in _SEQUENTIAL and layer and any(len(value.layout.shape) > 2 for value in layer.inputs()[:1]):
        return "It takes (sequence, batch, features): pass batch_first=True, or transpose the input."
    if crossing.name in SOFTMAXES and not _scores_pairs(survey, call):
        return "This softmax runs over the batch: choose the axis of the classes or keys, usually dim=-1."
    pools_a_set = crossing.name in ("max", "amax") and argument(call, 1, "dim") == 0 and len(batch.layout.shape) == 2
    if crossing.name in REDUCTIONS and not (pools_a_set or _is_meant(survey, call, batch.layout.shape[0])):
        return "This reduces over the batch: give dim= the feature axes only, with keepdim=True."
    if crossing.name in ("normalize", "layer_norm"):
        return "This normalises over the batch: leave axis 0 out."
    return ""


def _is_meant(survey: Survey, reduction: Call, size: int) -> bool:
    """Whether it pools groups of samples, or its result is detached, kept in a buffer or appended as a feature."""
    given = reduction.inputs()[0].layout.shape if reduction.inputs() else ()
    if len(given) > 2 and 1 < given[0] < size == given[0] * given[1]:
        return True
    statistics = reduction.outputs()[:1]
    for value in statistics:  # It grows, for as long as nothing but the statistic goes in.
        for user in survey.users[value.id]:
            if verb(user) in ("detach", "data", "cat"):
                return True
            if verb(user) in _RESHAPED and all(read in statistics for read in survey.reads[user.id][:2]):
                statistics += [made for made in user.outputs() if made not in statistics]
            elif any(_from_a_buffer(survey, read) for read in survey.reads[user.id]) and verb(user) in ("add", "lerp"):
                return True
    return False


def _from_a_buffer(survey: Survey, value: Value) -> bool:
    origin = source_of(survey.recording, value, ELEMENTWISE)[0]
    return bool(origin.name) and not origin.layout.requires_grad


def _scores_pairs(survey: Survey, softmax: Call) -> bool:
    """Whether it takes a table that compares two sets of embeddings, which may be normalised either way."""
    scores, maker = source_of(survey.recording, softmax.inputs()[0], ELEMENTWISE)
    if maker is None or verb(maker) not in PRODUCTS | {"cdist"} or len(scores.layout.shape) != 2:
        return False
    return not any(source_of(survey.recording, value, PERMUTES)[0].name for value in maker.inputs())
