"""Dropout that stays on in eval mode."""

import re

from tdebug.diagnosis.dataflow import argument, verb
from tdebug.diagnosis.survey import Survey
from tdebug.diagnosis.wording import figure, finding_at
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call

_MEANT = " It seems to be kept on on purpose, as in Monte Carlo dropout."


def dropout_in_eval(survey: Survey) -> list[Finding]:
    recording, found = survey.recording, []
    for op in survey.ops:
        rate = _active_rate(op)
        module, root = recording.module_call(op) if rate else None, survey.root_of[op.id]
        if module is None or module.module is None or (module.training and root.training):
            continue
        message = (
            f"{op.name} drops values with p={figure(rate)} though the model is in eval mode, so outputs are random."
        )
        severity: Severity = "warning"
        if not module.training:
            attention = verb(op) == "scaled_dot_product_attention"
            hint = "Pass dropout_p=p if self.training else 0.0." if attention else "Pass training=self.training."
            if re.search(r"\btrain(ing)?\s*=\s*True", recording.source(op.file, op.line).partition("#")[0]):
                severity = "note"
        elif any(call.module and not call.module.registered for call in recording.stack(module)):
            hint = "model.eval() does not reach this module: make it an attribute in __init__."
        else:
            severity, hint = "note", f"Call eval() on {module.title} too."
        found.append(
            finding_at(recording, op, "dropout-in-eval", severity, message + _MEANT * (severity == "note"), hint)
        )
    return found


def _active_rate(op: Call) -> float:
    name, rate = verb(op), 0.0
    if name == "scaled_dot_product_attention":
        rate = argument(op, 4, "dropout_p", 0.0)
    elif "dropout" in name and argument(op, 2, "training", (op.kwargs or {}).get("train")):
        rate = argument(op, 1, "p", 0.0)
    return rate if isinstance(rate, int | float) else 0.0
