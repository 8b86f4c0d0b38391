"""evaluating-in-train: a model in training mode makes a result that is scored, and not learned from."""

from dataclasses import dataclass, field

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.diagnosis.loop_rule import Line, LoopRule, ModeLayers
from tdebug.diagnosis.messages import count, listing, place
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.gradients import was_backpropagated
from tdebug.recording.log import Call, Recording

RULE = LoopRule("evaluating-in-train", updates=0)


@dataclass
class CallsInTrain:
    """The calls that one line made of one module."""

    line: Line
    layers: ModeLayers
    passes: int  # The run's backward passes before them.
    calls: list[Call] = field(default_factory=list)
    # The model has not been trained, is given its training batch again, or was put in this mode for the purpose.
    may_be_intended: bool = False


@dataclass
class _Fate:
    """What became of their results."""

    trains: bool = False
    score: Call | None = None
    escape: Call | None = None
    spread: bool = False  # Their variance is taken, as for Monte Carlo dropout.


def judge(recording: Recording, seen: CallsInTrain) -> Finding | None:
    first, layers, fate = seen.calls[0], seen.layers, _fate(recording, seen.calls)
    if fate.trains or not (fate.score or fate.escape) or _samples_dropout(seen.calls):
        return None
    effects = [
        f"the result is made random by {listing(layers.dropouts + layers.others)}"
        if layers.dropouts + layers.others
        else "",
        f"the statistics of this data are used and learned by {listing(layers.norms)}" if layers.norms else "",
    ]
    verb = "evaluated" if fate.score else "called outside training, but"
    message = f"{first.title} is {verb} in training mode: {'; '.join(filter(None, effects))}."
    use = f"is scored by {place(fate.score)}" if fate.score else f"leaves torch by {place(fate.escape or first)}"
    details = [f"The result of {count(len(seen.calls), 'call')} {use}, and no backward pass depends on it."]
    hint = "Call model.eval() before evaluating, and model.train() afterwards."
    severity: Severity = "warning" if fate.score and not (seen.may_be_intended or fate.spread) else "note"
    return RULE.finding(severity, seen.line, first.module, message, hint, details)


def _samples_dropout(calls: list[Call]) -> bool:
    """Monte Carlo dropout calls the model on one input many times in a row."""
    return len(calls) > 1 and calls[0].step == calls[1].step and _input_places(calls[0]) == _input_places(calls[1])


def _input_places(call: Call) -> list[tuple[int, int, tuple[int, ...]]]:
    """Equal for two calls of one recording that were given the same memory."""
    return [(value.storage, value.layout.offset, value.layout.shape) for value in call.inputs()]


def _fate(recording: Recording, calls: list[Call]) -> _Fate:
    """Follows storages, so that a result which is written into a buffer is not lost."""
    fate, own = _Fate(), {call.id for call in calls}
    derived: set[int] = set()
    differences: set[int] = set()  # Derived from a difference between a result and other data.
    for call in recording.calls.values():
        if call.id < calls[0].id:
            continue
        inputs = {value.storage for value in call.inputs() if value.storage}
        if call.id not in own and derived.isdisjoint(inputs):
            continue
        outputs = call.outputs()
        if was_backpropagated(recording, outputs) or is_op(call, Op.DIFFERENTIATION):
            return _Fate(trains=True)
        meets_data = call.id not in own and not inputs <= derived
        fate.spread |= is_op(call, Op.VARIANCE)
        is_difference = (meets_data and is_op(call, Op.SUBTRACT)) or not differences.isdisjoint(inputs)
        if _is_score(call, call.id in own, meets_data) or (is_difference and is_op(call, Op.REDUCTION)):
            fate.score = fate.score or call
        elif is_op(call, Op.ESCAPE):
            fate.escape = fate.escape or call
        made = {value.storage for value in outputs if value.storage}
        derived |= made
        if is_difference:
            differences |= made
    return fate


def _is_score(call: Call, is_own: bool, meets_data: bool) -> bool:
    if is_own:  # Given its targets, the model returns its own loss.
        is_loss = any(value.layout.shape == () and value.layout.floating for value in call.outputs())
        return is_loss and len(call.inputs()) > 1
    return meets_data and is_op(call, Op.LOSS | Op.COMPARISON)
