"""export-argument: an argument of `forward` that is no tensor, which a trace refuses or makes a constant."""

import inspect
from collections.abc import Iterator
from typing import Any

from tdebug.diagnosis.analysis.dataflow import in_library
from tdebug.diagnosis.experiments.rerun import Rerun
from tdebug.diagnosis.messages import finding_at, move
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call
from tdebug.recording.values import Value

KIND = "export-argument"


def check(context: Context) -> Iterator[Finding]:
    recording = context.recording
    severity: Severity = "warning" if context.export else "note"
    reruns = {rerun.call.id: rerun for rerun in context.reruns.safe if context.export or _is_users(rerun.call)}
    for root in {id(root.module): root for root in context.index.roots}.values():
        given = {name: part for name, part in root.named_arguments() if not isinstance(part, Value)}
        defaults = _defaults(reruns[root.id]) if root.id in reruns else {}
        for name, part in (defaults | given).items():
            effect = "torch.jit.trace refuses it as an input, and a wrapper makes it a constant"
            effect = effect if name in given else "A trace makes this default a constant"
            message = f"The argument {name} = {part!r:.40} of forward is no tensor. {effect}."
            hint = "Pass it as a tensor if it must vary, or fix it in a wrapper module."
            finding = finding_at(recording, root, KIND, severity, message, hint)
            if root.module and not root.module.builtin:
                move(recording, finding, root.module.file, root.module.line)
            yield finding


RULE = Rule(KIND, check, needs=Needs.RESULTS, several_per_line=True)


def _is_users(root: Call) -> bool:
    return root.module is not None and not root.module.builtin and not in_library(root.module.file)


def _defaults(rerun: Rerun) -> dict[str, Any]:
    """The plain defaults that the call left alone."""
    with rerun.module() as module:
        try:
            signature = inspect.signature(module.forward)
            bound = signature.bind_partial(*rerun.call.args, **(rerun.call.kwargs or {}))
        except (TypeError, ValueError):  # It has no signature, or a pre-hook changed the arguments.
            return {}
    return {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if name not in bound.arguments and isinstance(parameter.default, bool | int | float | str)
    }
