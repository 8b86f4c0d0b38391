"""One call in detail, and the calls behind and after a tensor."""

from contextlib import suppress
from typing import Any

from tdebug.agent.run import Run
from tdebug.agent.views.attention import LISTED_LIMIT, attention_calls, attention_of
from tdebug.agent.views.tensors import named_gradients, named_results, names_by_value, tensor_info
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Role
from tdebug.protocol.views import CallDetail, CallLink, Origin
from tdebug.recording import gradients
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import leaves
from tdebug.recording.values import Value

TENSOR_LIMIT = 100
CONSUMER_LIMIT = 20


def call_detail(run: Run, call: Call) -> CallDetail:
    module = call.module if call.kind == "module" else None
    detail = CallDetail(call=call.id, title=call.title, notes=_notes(run.recording, call))
    detail.settings = f"{module.classes[0]}({module.settings})" if module and (call.name or module.settings) else ""
    unlisted = 0
    for role, named in _parts(run, call):
        for name, part in named:
            if not isinstance(part, Value):
                detail.others.append(f"{name}={part!r}"[:80])
            elif len(detail.tensors) < TENSOR_LIMIT:
                label = part.name if call.kind != "module" and part.name else name
                detail.tensors.append(tensor_info(run, part, label, role, call))
            else:
                unlisted += 1
    if unlisted:
        detail.notes.append(f"{unlisted} more tensors are not listed; reach them with info EXPR")
    return detail


def _parts(run: Run, call: Call) -> list[tuple[Role, list[tuple[str, Any]]]]:
    recording = run.recording
    state = gradients.parameters_read(recording, call) if call.kind == "module" else {}
    groups: list[tuple[Role, list[tuple[str, Any]]]] = [("in", call.named_arguments())]
    if call.received is not None:
        groups.append(("in", list(leaves(call.received[0] if len(call.received) == 1 else call.received, "received"))))
    groups.append(("out", named_results(call) if run.has_returned(call) else []))
    if run.has_returned(call) and next(attention_calls(recording, call, own_only=True), None):
        with suppress(Refusal):  # The expression gives the reason.
            groups.append(("expr", [("attention", attention_of(run, call, LISTED_LIMIT))]))
    for name, value in state.items():
        is_parameter = value.edge or any(value.name in model.parameters for model in recording.models)
        groups.append(("param" if is_parameter else "buffer", [(name, value)]))
    groups += [("grad", list(named_gradients(recording, call, which))) for which in ("grad_out", "grad_in")]
    shares = [(f"{name}.grad", gradients.grad_in(recording, call, value)) for name, value in state.items()]
    groups.append(("grad", [(name, share) for name, share in shares if share]))
    return groups


def _notes(recording: Recording, call: Call) -> list[str]:
    notes = [*call.notes, *([f"raised {call.error}"] if call.error else [])]
    returns_input = any(
        given.edge and given.edge == result.edge for given in call.inputs() for result in call.outputs()
    )
    if call.kind == "module" and returns_input and recording.passes:
        notes.append("it returns its input, so its gradient includes other later uses of that")
    for value, names in names_by_value(call.named_arguments()).items():
        if len(names) > 1 and gradients.grad_in(recording, call, value):
            notes.append(f"{', '.join(names)} are one tensor, so its grad_in is the sum for them all")
    return notes


def link(recording: Recording, call: Call) -> CallLink:
    label = (
        f"{call.title} ({call.module.classes[0]})"
        if call.kind == "module" and call.name and call.module
        else call.title
    )
    return CallLink(
        call=call.id,
        label=label,
        module=call.path if call.module else None,
        file=call.file,
        line=call.line,
        source=recording.source(call.file, call.line),
    )


def origin(run: Run, value: Value) -> Origin:
    recording = run.recording

    def made_by(of: Value) -> CallLink:
        if maker := recording.get(of.producer):
            return link(recording, maker)
        if of.producer is not None:
            return CallLink(call=None, label="a call that is no longer in the recording")
        if of.name:
            return CallLink(call=None, label=f"the parameter or buffer {of.name}")
        entered = next(
            (c for c in map(recording.get, recording.top_level) if c and c.kind == "module" and of in c.inputs()), None
        )
        return CallLink(call=None, label=f"an input of {entered.title}" if entered else "made outside the recording")

    maker = recording.get(value.producer)
    named = [(name, part) for name, part in maker.named_arguments() if isinstance(part, Value)] if maker else []
    operands = [(tensor_info(run, part, part.name or name, "in"), made_by(part)) for name, part in named]
    consumers = []
    for call in recording.calls.values():
        if (call.kind == "op" or call.opaque) and any(value is operand for operand in call.inputs()):
            consumers.append(link(recording, call))
            if len(consumers) == CONSUMER_LIMIT:
                break
    return Origin(made_by(value), operands[:CONSUMER_LIMIT], consumers)
