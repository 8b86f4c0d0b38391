"""export-branch: an `if` or loop that `torch.jit.trace`, and so a traced ONNX export, would freeze."""

import ast
from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.experiments.branches import Branch, BranchTracer, OnTensor, branches_in
from tdebug.diagnosis.experiments.rerun import Rerun, call_module, quietly
from tdebug.diagnosis.messages import count, finding_at, listing, move
from tdebug.diagnosis.rule import Context, Needs, Rule
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import Call

KIND = "export-branch"


def check(context: Context) -> Iterator[Finding]:
    return context.for_each_rerun(lambda rerun: _frozen_branches(context.index, rerun, context.export))


RULE = Rule(KIND, check, needs=Needs.RERUNS, several_per_line=True)


def _frozen_branches(index: DataflowIndex, rerun: Rerun, export: bool) -> list[Finding]:
    """A library's branches are many and not the user's to change, so they are listed only on request."""
    calls = [call for call in [*index.ops, *index.modules] if index.root_of[call.id] is rerun.call]
    files = {call.file for call in calls if call is not rerun.call and call.file}
    files |= {call.module.file for call in calls if call.module and not call.module.builtin}
    branches = [b for file in files if export or not in_library(file) for b in branches_in(index.recording, file)]
    if not branches:
        return []
    tracer, inputs = BranchTracer(branches), rerun.inputs()
    with quietly(rerun) as module:
        paths = {id(part): path for path, part in module.named_modules()}
        call_module(module, inputs, tracer.tracing())
    first_calls = {call.path: call for call in reversed(calls) if call.kind == "module"}
    ops = {(call.file, call.line): call for call in reversed(calls) if call.kind == "op"}
    found = []
    for branch in tracer.seen:
        if branch.reasons:
            owner = first_calls.get(paths.get(id(branch.module), ""), rerun.call)
            call = ops.get((branch.file, branch.test.lineno), owner)
            found.append(_describe(index, branch, call, "warning" if export else "note"))
    return found


def _describe(index: DataflowIndex, branch: Branch, call: Call, severity: Severity) -> Finding:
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
    if any(isinstance(reason, OnTensor) for reason in branch.reasons):
        hint = "Use torch.where or torch.cond, or script this part." if branch.word == "if" else "Script this part."
    reasons = [reason.value if isinstance(reason, OnTensor) else reason for reason in branch.reasons]
    message = f"{subject} depends on {listing(reasons)}. {went}{frozen}"
    finding = finding_at(index.recording, call, KIND, severity, message, hint)
    return move(index.recording, finding, branch.file, branch.test.lineno)
