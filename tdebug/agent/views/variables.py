"""A frame's variables, and what a line assigned."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tdebug.agent.run import Run
from tdebug.agent.views.frames import Moment, recorded_variables
from tdebug.agent.views.tensors import tensor_info
from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import is_op
from tdebug.engine.capture.variables import variables_of
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import CallDetail, Sharing, Variable, Variables
from tdebug.recording.gradients import gradient_of
from tdebug.recording.lines import RETURNED, Visit
from tdebug.recording.log import Call
from tdebug.recording.structure import Fields, Opaque, values_in
from tdebug.recording.values import Value, loose_value
from tdebug.recording.variables import Attributes, freeze_variable

TEXT_LIMIT = 200
TENSOR_LIMIT = 300
ALWAYS_OPEN = 4  # A container of this many parts, if none of them is another.


def require(run: Run, moment: Moment | None, call: Call | None) -> Moment:
    if moment is not None:
        return moment
    lines = run.recording.lines
    if lines.cut_short:
        raise Refusal(lines.why_cut_short)
    if run.saved and not lines.visits:
        raise Refusal("this recording holds no lines (see --lines)")
    if call and run.engine.settings.script and not run.engine.settings.lines:
        raise Refusal(f"the lines around {call.title} were not followed: step through it, break in it, or use --lines")
    raise Refusal("no line of your own code is running here; stepline goes to the next one")


def frozen_variables(run: Run, moment: Moment) -> dict[str, Any]:
    key = "variables", moment.visit.id, moment.ended, moment.calls_before
    if key not in run.cache:
        found = recorded_variables(run.recording, moment)
        if moment.frame is not None:

            def value_of(tensor: Tensor) -> Value:
                known = run.engine.recorder.tracker.current(tensor)
                return known if known and not known.missing() else loose_value(tensor)

            now = variables_of(moment.frame)
            found = {name: freeze_variable(now[name], value_of) for name in found | now if name in now}
        run.cache[key] = found
    variables: dict[str, Any] = run.cache[key]
    return variables


def _parts(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    for key, part in item.items() if isinstance(item, dict) else enumerate(item):
        yield f"{name}.{key}" if isinstance(item, Fields) else f"{name}[{key!r}]", part


def _plain(item: Any) -> Any:
    """Raises ValueError unless it is JSON data."""
    if item is None or type(item) in (bool, float) or (type(item) is int and abs(item) < 1 << 63):
        return item
    if type(item) is str:
        return item[:TEXT_LIMIT]
    if isinstance(item, tuple | list):
        return list(map(_plain, item))
    if isinstance(item, dict) and all(type(key) is str for key in item):
        return {key: _plain(part) for key, part in item.items()}
    raise ValueError


def _text(item: Any) -> str:
    if type(item) is float:
        return f"{item:.6g}" + (".0" if item.is_integer() and abs(item) < 1e6 else "")
    text = repr(item[: TEXT_LIMIT + 1] if isinstance(item, str) and not isinstance(item, Opaque) else item)
    return text if len(text) <= TEXT_LIMIT else text[:TEXT_LIMIT] + "..."


def describe_variable(run: Run, name: str, item: Any, opened: bool = False) -> Variable:
    if isinstance(item, Value):
        gradient = gradient_of(run.recording, item)
        figures = gradient.summary() if gradient else None
        norm = None if figures is None else figures.norm if figures.finite else float("nan" if figures.nan else "inf")
        return Variable(name=name, tensor=tensor_info(run, item, name, "expr"), gradient_norm=norm)
    if not (count := len(values_in(item))):
        try:
            return Variable(name=name, text=_text(item), value=_plain(item))
        except ValueError:
            return Variable(name=name, text=_text(item), value=_text(item))
    kind = (
        item.class_name if isinstance(item, Attributes) else "object" if type(item) is Fields else type(item).__name__
    )
    text = f"{kind} of {count} tensor{'s' * (count > 1)}"
    parts = list(_parts(name, item))
    is_small = len(parts) <= ALWAYS_OPEN and sum(isinstance(part, Value) for _, part in parts) == count
    listed = [describe_variable(run, *part, opened) for part in parts] if opened or is_small else []
    return Variable(name=name, text=text, value=text, tensor_count=count, parts=listed)


def frame_variables(run: Run, moment: Moment, opened: str) -> Variables:
    activation, found = run.recording.lines.activation_of(moment.visit), frozen_variables(run, moment)
    if opened and opened not in found:
        raise Refusal(f"{activation.function} has no variable {opened} here")
    listed = [describe_variable(run, name, found[name], bool(opened)) for name in ([opened] if opened else found)]
    return Variables(activation.function, activation.file, moment.visit.line, _when(moment), listed)


def _when(moment: Moment) -> str:
    return f"{'after' if moment.ended else 'at'} line {moment.visit.line}"


def _leaves(variable: Variable) -> Iterator[Variable]:
    if variable.parts:
        yield from (leaf for part in variable.parts for leaf in _leaves(part))
    else:
        yield variable


def frame_detail(run: Run, moment: Moment, opened: bool) -> CallDetail:
    """The variables in the place of a call's tensors, so that every pane can show them."""
    activation = run.recording.lines.activation_of(moment.visit)
    call = run.recording.get(activation.call)
    detail = CallDetail(call=call.id if call else -1, title=activation.function, of_frame=True)
    detail.settings = "  ".join(filter(None, [call.path if call else "", _when(moment)]))
    for name, item in frozen_variables(run, moment).items():
        if len(detail.tensors) >= TENSOR_LIMIT and values_in(item):
            detail.notes.append(f"{name} is not listed; reach it with info {name}")
            continue
        variable = describe_variable(run, name, item, opened)
        if variable.tensor_count and not variable.parts:
            detail.closed.append(f"{name}: {variable.text}")
        elif variable.tensor or variable.parts:
            detail.tensors += [leaf.tensor for leaf in _leaves(variable) if leaf.tensor]
        elif not isinstance(item, Opaque):
            detail.others.insert(0, f"{name}={variable.text}"[:40])
    detail.newest = detail.tensors[-1].name if detail.tensors else ""
    return detail


def assigned_by(run: Run, visit: Visit) -> list[Variable]:
    recording, found = run.recording, []
    read = (value for call in map(recording.get, visit.calls) if call for value in call.inputs())
    first_read = next((value for value in read if not _made_during(run, value, visit)), None)
    for name in visit.shown:
        item = visit.changes[name]
        variable = describe_variable(run, "return" if name == RETURNED else name, item)
        for leaf, value in zip((leaf for leaf in _leaves(variable) if leaf.tensor), values_in(item)):
            maker = recording.get(value.producer)
            source = first_read or (None if visit.calls or maker is None else next(iter(maker.inputs()), None))
            leaf.new_dtype = source is None or source.layout.dtype != value.layout.dtype
            # Inside a module that the line calls, a view is of some tensor that the line never sees.
            is_own = maker and (maker.in_place or maker.parent == recording.lines.activation_of(visit).call)
            if maker and is_own and _made_during(run, value, visit):
                leaf.relation = _relation(maker, value)
        found.append(variable)
    return found


def _made_during(run: Run, value: Value, visit: Visit) -> bool:
    lines = run.recording.lines
    return value.producer is not None and any(outer is visit for outer in lines.stack(lines.visit_of(value.producer)))


def _relation(maker: Call, value: Value) -> Sharing:
    """A tensor of new numbers gets no word. One that might have been a view is a copy."""
    if maker.in_place:
        return "in place"
    if maker.kind != "op" or not value.storage:
        return ""
    if any(operand.storage == value.storage for operand in maker.inputs()):
        return "view"
    return "copy" if is_op(maker, Op.COPY | Op.RESHAPE | Op.PERMUTE | Op.SELECT) else ""
