"""Traces a NaN or Inf in a result back to the op, input or weight that is to blame."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tdebug.diagnosis import arithmetic
from tdebug.diagnosis.dataflow import COPIES, PERMUTES, RESHAPES, SELECTS, SOFTMAXES, input_name, names, read, verb
from tdebug.diagnosis.elements import Index, contributors, element, first_bad, softmax_axis, softmax_row
from tdebug.diagnosis.wording import depends_on_input, finding_at, op_name, operand_lines, origin, place, profile
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value

KIND = "nonfinite-forward"
_TAKE_MASKS = names("add scaled_dot_product_attention multi_head_attention_forward baddbmm")
_CARRIERS = COPIES | RESHAPES | PERMUTES | SELECTS


@dataclass
class Link:
    """One bad value on the way back from a result."""

    value: Value
    index: Index | None
    maker: Call | None
    later: "Link | None"

    def forwards(self) -> Iterator["Link"]:
        link: Link | None = self
        while link is not None:
            yield link
            link = link.later

    @property
    def nan(self) -> bool:
        number = element(self.value, self.index)
        return self.value.has_nan() if number is None else math.isnan(number)


def trace_nonfinite(recording: Recording, value: Value) -> Finding | None:
    """Name what made a root's output or the loss non-finite. None if it is deliberate, as a mask's -inf is."""
    link, mask = find_cause(recording, value)
    return None if link is None else describe(recording, link, mask)


def find_cause(recording: Recording, value: Value) -> tuple[Link | None, Link | None]:
    """The link to blame, and the deliberate Inf that it tripped over, if it did."""
    if value.finite():
        return None, None
    mask: Link | None = None
    waiting, seen = [_link(recording, value, None, None)], {value.id}
    while waiting:
        link = waiting.pop()
        causes = _causes(recording, link)
        if not causes:
            if link.nan or not _deliberate(link):
                return link, None
            mask = mask or link
        for cause, index in reversed(causes):
            if cause.id not in seen:
                seen.add(cause.id)
                waiting.append(_link(recording, cause, index, link))
    # Every Inf behind it was meant, so the fault, if there is one, lies with the op that could not digest it.
    path = [link for link in mask.forwards() if link.maker] if mask else []
    spoilt = next((link for link in path if link.nan), None)
    if spoilt is None and value.layout.numel == 1:
        spoilt = next((link for link in path[1:] if link.value.layout.numel == 1), None)
    return spoilt, mask


def _link(recording: Recording, value: Value, index: Index | None, later: Link | None) -> Link:
    maker = recording.get(value.producer)
    if maker and (again := recording.get(maker.repeat)):
        twin = next((new for old, new in zip(maker.outputs(), again.outputs()) if _alike(old, value)), None)
        maker = (twin and not twin.finite() and recording.get(twin.producer)) or maker
    if maker and value not in maker.outputs():
        twin = next((output for output in maker.outputs() if _alike(output, value)), None)
        if twin is None and maker.in_place:  # It wrote to a view of this tensor.
            maker, twin = _last_spoiler(recording, value, maker)
        if twin is not None:
            value, index = twin, index if twin.layout.shape == value.layout.shape else None
    return Link(value, first_bad(value) if index is None else index, maker, later)


def _alike(twin: Value, value: Value) -> bool:
    return twin.layout.shape == value.layout.shape and not twin.finite()


def _last_spoiler(recording: Recording, value: Value, writer: Call) -> tuple[Call | None, Value | None]:
    for number in range(writer.id, next(iter(recording.calls)) - 1, -1):
        op = recording.get(number)
        for output in op.outputs() if op and op.kind == "op" else ():
            if output.storage == value.storage and not output.finite():
                return op, output
    return None, None


def _causes(recording: Recording, link: Link) -> list[tuple[Value, Index | None]]:
    """The operands that were already bad. A NaN explains more than an Inf."""
    op = link.maker
    found: list[tuple[Value, Index | None]]
    if op is None:
        found = [(value, None) for value in _before_untraced(recording, link)]
    elif op.kind == "module":
        found = [(value, None) for value in _read_by_sealed(recording, op)]
    elif verb(op) in SOFTMAXES:
        found = [(op.inputs()[0], _worst_score(op, link))]
    else:
        found = contributors(op, link.index)
    candidates = [Link(value, index, None, None) for value, index in found if _bad(value, index)]
    nans = [cause for cause in candidates if cause.nan]
    return [(cause.value, cause.index) for cause in (nans[:1] if nans and link.nan else candidates)]


def _bad(value: Value, index: Index | None) -> bool:
    number = element(value, index)
    return not (value.finite() if number is None else math.isfinite(number))


def _worst_score(op: Call, link: Link) -> Index | None:
    row, axis = softmax_row(op, link.index), softmax_axis(op)
    if row is None or axis is None or link.index is None or not link.nan:
        return link.index
    return (*link.index[:axis], int(row.argmax()), *link.index[axis + 1 :])  # A NaN counts as the greatest.


def _read_by_sealed(recording: Recording, call: Call) -> list[Value]:
    """A module whose ops were not traced may have read its inputs, any parameter under it, or a part's output."""
    prefix = call.path + "." if call.path else ""
    models = [model for model in recording.models if call.module and model.name == call.module.root]
    weights = [value for model in models for name, value in model.parameters.items() if name.startswith(prefix)]
    parts = [value for child in recording.children(call) for value in child.outputs()]
    return [*call.inputs(), *parts, *(call.state or {}).values(), *weights]


def _before_untraced(recording: Recording, link: Link) -> list[Value]:
    """What an untraced op between two parts of a sealed module can have made this value from."""
    reader = link.later.maker if link.later else None
    outer = recording.get(reader.parent) if reader else None
    if link.value.name or reader is None or outer is None or not outer.opaque or link.value in outer.inputs():
        return []
    earlier = [value for child in recording.children(outer) if child.id < reader.id for value in child.outputs()]
    return [*outer.inputs(), *earlier]


def _deliberate(link: Link) -> bool:
    """Whether an Inf was put here on purpose."""
    op = link.maker
    if op is None:
        stats = link.value.summary()
        if stats is None or (link.value.name and link.value.layout.requires_grad):
            return False
        if stats.min == stats.max:  # Nothing but 0 and -inf, say.
            return True
        return _is_added(link) and element(link.value, link.index) == -math.inf
    if op.kind == "module":  # Its ops are unknown. A mask gives only -inf, and an overflow seldom does.
        tensor = read(link.value)
        highest = (link.value.extremes or [math.inf])[-1] if tensor is None or tensor.is_complex() else tensor.max()
        return float(highest) < math.inf
    if verb(op) == "log":  # `mask.log()` turns a mask of 0 and 1 into one to add.
        tensor = read(op.inputs()[0])
        flags = tensor is not None and bool(((tensor == 0) | (tensor == 1)).all())
        return flags and not link.value.layout.requires_grad and _is_added(link)
    literal = verb(op) in ("tensor", "as_tensor", "new_tensor") and not op.inputs()[verb(op) == "new_tensor" :]
    return literal or _mentions_inf((op.args, tuple((op.kwargs or {}).values())))


def _is_added(link: Link) -> bool:
    users = [verb(after.maker) for after in link.forwards() if after.maker and after is not link]
    return next((user for user in users if user not in _CARRIERS), "") in _TAKE_MASKS


def _mentions_inf(item: object) -> bool:
    if isinstance(item, tuple | list):
        return any(map(_mentions_inf, item))
    return isinstance(item, float) and math.isinf(item)


def describe(recording: Recording, link: Link, mask: Link | None = None) -> Finding:
    what = "NaN" if link.nan else "Inf"
    at = f" at {list(link.index)}" if link.index else ""
    op = link.maker
    if op is None:
        return _already_there(recording, link, what, at)
    if op.kind == "module" or op.opaque:
        reason, hint = "its ops were not recorded", "Record inside it: --record under run, --eager if it is compiled."
        if op.module and "MultiheadAttention" in op.module.classes and len(op.inputs()) > 3:
            reason, hint = "probably its mask hides every key from some query", arithmetic.MASKED_ROW
    else:
        reason, hint = arithmetic.explain(op, link.value, link.index)
    message = f"{op_name(op)} made {what}{at}{_sample(recording, link, op)}{': ' * bool(reason)}{reason}."
    details = [*operand_lines(recording, op), f"{profile(link.value)}: its result"]
    if mask is not None:
        source = place(mask.maker) if mask.maker else origin(recording, mask.value, op)
        details.append(f"The Inf is a mask, from {source}.")
        if not link.nan:
            hint = "A masked position reaches the loss: leave it out, or check that no label points at it."
    details += _turned_nan(link)
    return depends_on_input(recording, finding_at(recording, op, KIND, "error", message, hint, details))


def _already_there(recording: Recording, link: Link, what: str, at: str) -> Finding:
    value = link.value
    reader = link.later.maker if link.later else None
    reader = reader or next((call for call in recording.calls.values() if value in call.outputs()), None)
    if value.name:
        hint = "Look at the checkpoint, the initialisation or the last update that wrote it."
    elif input_name(recording, value, reader):
        hint = "Mend or drop that sample where the data is loaded; torch.nan_to_num fills such gaps."
    else:
        hint = "Look at the code that made this tensor, such as the data loader or NumPy."
    subject = origin(recording, value, reader)
    sample = _sample(recording, link, reader) if reader and not value.name else ""
    when = f" when {op_name(reader)} read it" if reader and link.later else ""
    message = f"{subject if value.name else subject[0].upper() + subject[1:]} already held {what}{at}{sample}{when}."
    details = [f"{profile(value)}: {subject}", *_turned_nan(link)]
    finding = finding_at(recording, reader, KIND, "error", message, hint, details)
    return finding if value.name else depends_on_input(recording, finding)


def _turned_nan(link: Link) -> list[str]:
    maker = next((after.maker for after in link.forwards() if after.nan), None)
    return [f"It became NaN in {place(maker)}."] if maker and not link.nan else []


def _sample(recording: Recording, link: Link, call: Call) -> str:
    """Which sample it is, if the first axis is as long as the batch."""
    root = list(recording.stack(call))[-1]
    if root.kind != "module":  # In a loss.
        earlier = (recording.calls[top] for top in reversed(recording.top_level) if top < root.id)
        root = next((top for top in earlier if top.kind == "module"), root)
    batch = next((value.layout.shape[0] for value in root.inputs() if len(value.layout.shape) > 1), 1)
    if link.index and batch > 1 and link.value.layout.shape[0] == batch and root.kind == "module":
        return f" (sample {link.index[0]}, if axis 0 is the batch)"
    return ""
