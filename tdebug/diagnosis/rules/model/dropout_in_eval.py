"""dropout-in-eval: dropout that stays on in eval mode."""

import ast
from collections.abc import Iterator

from tdebug.diagnosis.analysis.op_table import Op
from tdebug.diagnosis.analysis.ops import argument, is_op
from tdebug.diagnosis.analysis.syntax import spans, syntax
from tdebug.diagnosis.messages import figure, finding_at
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call, Recording

KIND = "dropout-in-eval"


def check(context: Context) -> Iterator[Finding]:
    for op in context.index.ops:
        rate = _active_rate(op)
        module = context.recording.module_call(op) if rate else None
        if module and not (module.training and context.index.root_of[op.id].training):
            yield _describe(context.recording, op, module, rate)


RULE = Rule(KIND, check)


def _active_rate(op: Call) -> float:
    if not is_op(op, Op.DROPOUT | Op.ATTENTION) or not argument(op, "training", True):
        return 0.0
    rate = argument(op, "p" if is_op(op, Op.DROPOUT) else "dropout_p")
    return rate if isinstance(rate, int | float) else 0.0


def _describe(recording: Recording, op: Call, module: Call, rate: float) -> Finding:
    message = f"{op.name} drops values with p={figure(rate)} though the model is in eval mode, so outputs are random."
    severity: Severity = "warning"
    if not module.training:
        has_switch = argument(op, "training") is not None
        hint = "Pass training=self.training." if has_switch else "Pass dropout_p=p if self.training else 0.0."
        severity = "note" if _is_forced_on(recording, op) else "warning"
    elif any(call.module and not call.module.registered for call in recording.stack(module)):
        hint = "model.eval() does not reach this module: make it an attribute in __init__."
    else:
        severity, hint = "note", f"Call eval() on {module.title} too."
    if severity == "note":
        message += " It seems to be kept on deliberately, as in Monte Carlo dropout."
    return finding_at(recording, op, KIND, severity, message, hint)


def _is_forced_on(recording: Recording, op: Call) -> bool:
    """Whether the source passes `training=True`. The recorded arguments cannot tell that from the default."""
    for node in ast.walk(syntax(recording, op.file)):
        if isinstance(node, ast.Call) and spans(node, op.line or 0):
            given = [keyword.value for keyword in node.keywords if keyword.arg in ("training", "train")]
            given += node.args[2:3] if is_op(op, Op.DROPOUT) else []
            if any(isinstance(part, ast.Constant) and part.value is True for part in given):
                return True
    return False
