"""What `torch.jit.trace`, and so a traced ONNX export, would freeze."""

import ast
import inspect
from contextlib import suppress
from typing import Any

from tdebug.diagnosis.branches import SHAPE, VALUE, Branch, BranchWatch, branches_in
from tdebug.diagnosis.reruns import Rerun, quietly
from tdebug.diagnosis.survey import Survey, in_library
from tdebug.diagnosis.wording import count, finding_at, listing, move
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call
from tdebug.recording.values import Value


def export_branches(survey: Survey, rerun: Rerun, export: bool) -> list[Finding]:
    """A library's branches are many and not the user's to change, so they are listed only on request."""
    calls = [call for call in [*survey.ops, *survey.modules] if survey.root_of[call.id] is rerun.call]
    files = {call.file for call in calls if call is not rerun.call and call.file}
    files |= {call.module.file for call in calls if call.module and not call.module.builtin}
    branches = [b for file in files if export or not in_library(file) for b in branches_in(survey.recording, file)]
    if not branches:
        return []
    watch = BranchWatch(branches)
    try:
        args, kwargs = rerun.inputs()
    except Refusal:
        return []
    with quietly(rerun) as module:
        paths = {id(part): path for path, part in module.named_modules()}
        with suppress(Exception), watch.watching():  # If the user's code fails this time, what it did so far stands.
            module(*args, **kwargs)
    first_calls = {call.path: call for call in reversed(calls) if call.kind == "module"}
    ops = {(call.file, call.line): call for call in reversed(calls) if call.kind == "op"}
    found = []
    for branch in watch.seen:
        if branch.reasons:
            owner = first_calls.get(paths.get(id(branch.module), ""), rerun.call)
            call = ops.get((branch.file, branch.test.lineno), owner)
            found.append(_frozen(survey, branch, call, "warning" if export else "note"))
    return found


def _frozen(survey: Survey, branch: Branch, call: Call, severity: Severity) -> Finding:
    text = ast.unparse(branch.test)
    text = text if len(text) <= 60 else text[:57] + "..."
    subject = f"The loop over `{text}`" if branch.word == "for" else f"`{branch.word} {text}`"
    if branch.word != "if":
        went = f"It made {count(branch.entered, 'turn')} in all. " if branch.entered or branch.skipped else ""
        frozen = (
            "A trace repeats exactly those turns for every input." if went else "A trace fixes its number of turns."
        )
    else:
        went = ""
        if branch.entered and branch.skipped:
            went = f"It was true {count(branch.entered, 'time')} and false {count(branch.skipped, 'time')}. "
        elif branch.entered or branch.skipped:
            went = f"It was {'true' if branch.entered else 'false'}. "
        frozen = "A trace keeps only the way that it went."
    hint = "Export once for each setting that you need."
    if VALUE in branch.reasons or SHAPE in branch.reasons:
        hint = "Use torch.where or torch.cond, or script this part." if branch.word == "if" else "Script this part."
    message = f"{subject} depends on {listing(list(branch.reasons))}. {went}{frozen}"
    finding = finding_at(survey.recording, call, "export-branch", severity, message, hint)
    return move(survey.recording, finding, branch.file, branch.test.lineno)


def export_arguments(survey: Survey, reruns: list[Rerun], export: bool) -> list[Finding]:
    defaults = {rerun.call.id: _defaults(rerun) for rerun in reruns if export or not _is_foreign(rerun.call)}
    found = []
    for root in {id(root.module): root for root in survey.roots}.values():
        given = {name: part for name, part in root.named_arguments() if not isinstance(part, Value)}
        for name, part in (defaults.get(root.id, {}) | given).items():
            effect = "torch.jit.trace refuses it as an input, and a wrapper makes it a constant"
            effect = effect if name in given else "A trace makes this default a constant"
            message = f"The argument {name} = {part!r:.40} of forward is no tensor. {effect}."
            hint = "Pass it as a tensor if it must vary, or fix it in a wrapper module."
            finding = finding_at(
                survey.recording, root, "export-argument", "warning" if export else "note", message, hint
            )
            if root.module and not root.module.builtin:
                move(survey.recording, finding, root.module.file, root.module.line)
            found.append(finding)
    return found


def _is_foreign(root: Call) -> bool:
    return root.module is None or root.module.builtin or in_library(root.module.file)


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
