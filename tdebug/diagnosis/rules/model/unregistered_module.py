"""unregistered-module: trainable layers and tensors that the optimizer will not see."""

from collections import defaultdict
from enum import Enum, auto

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.messages import finding_at, listing, op_name, shape
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording

KIND = "unregistered-module"
_MISSING = "missing from parameters() and state_dict(), so never trained, saved or moved by .to()"


class _Mistake(Enum):
    BUILT_EACH_CALL = auto()
    BUILT_LATE = auto()
    KEPT_OUTSIDE = auto()


def check(context: Context) -> list[Finding]:
    index, recording = context.index, context.recording
    known = {value.name for model in recording.models for value in model.parameters.values()}
    listed = {id(info) for model in recording.models for info in model.modules}
    with_parameters = {model.name for model in recording.models if model.parameters}
    groups: dict[tuple[str, _Mistake], dict[str, Call]] = defaultdict(dict)
    for call in index.modules:
        own = [value for value in (call.state or {}).values() if index.is_leaf(value) and value.name not in known]
        if not own or not call.grad_enabled or call.module is None or id(call.module) in listed:
            continue
        outer = [around for around in recording.stack(call) if id(around.module) not in listed][-1]
        holder = recording.get(outer.parent)
        if holder is None or outer.module is None or index.root_of[call.id].opaque:
            continue
        if any(value.producer is not None for value in own):  # Its initialisation was recorded.
            how = _Mistake.BUILT_LATE if outer.module.registered else _Mistake.BUILT_EACH_CALL
            groups[holder.path, how].setdefault(outer.name, outer)
        elif outer.name.endswith("]") or (not outer.module.registered and outer.module.root in with_parameters):
            groups[holder.path, _Mistake.KEPT_OUTSIDE].setdefault(outer.name, outer)
    found = [_unregistered(recording, how, list(calls.values())) for (_, how), calls in groups.items()]
    return found + _loose_tensors(index, with_parameters)


RULE = Rule(KIND, check)


def _unregistered(recording: Recording, how: _Mistake, calls: list[Call]) -> Finding:
    subject, many = listing([call.name for call in calls]), len(calls) > 1
    hint = "Build it once, in __init__, as an attribute."
    if how is _Mistake.BUILT_EACH_CALL:
        message = f"{subject} {'are' if many else 'is'} built inside forward, with new random weights for every call."
    elif how is _Mistake.BUILT_LATE:
        message = (
            f"{subject} {'are' if many else 'is'} first built inside forward, too late for an optimizer made before."
        )
    else:
        plain = calls[0].name.endswith("]")
        held = "in a plain Python container" if plain else "outside the model"
        message = f"{subject} {'are' if many else 'is'} kept {held}: {_MISSING}."
        hint = "Use nn.ModuleList or nn.ModuleDict." if plain else "Assign it to an attribute in __init__."
    finding = finding_at(recording, calls[0], KIND, "warning", message, hint)
    holder = recording.calls[calls[0].parent or 0]
    finding.module, finding.classes = holder.path, holder.module.classes if holder.module else ()
    return finding


def _loose_tensors(index: DataflowIndex, with_parameters: set[str]) -> list[Finding]:
    """Such as an nn.Parameter in a plain list. Of a script's tensors, too little is known."""
    passed = {value.id for call in index.modules for value in call.inputs()} if index.finished else set()
    found = []
    for node in index.recording.nodes.values() if index.finished else ():
        value = node.leaf
        if value and not value.name and value.producer is None and value.id not in passed:
            op = next(iter(index.users.get(value.id, ())), None)
            if op and op.module and op.module.root in with_parameters and op.grad_enabled and not op.opaque:
                message = f"{op_name(op)} reads a tensor {shape(value)} that requires grad but is {_MISSING}."
                hint = "Make it an nn.Parameter attribute, or keep it in an nn.ParameterList."
                found.append(finding_at(index.recording, op, KIND, "warning", message, hint))
    return found
