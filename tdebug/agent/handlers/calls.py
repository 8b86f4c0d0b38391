"""Requests about calls: the tree, the stack, one call's tensors and its source."""

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views import frames, lookup
from tdebug.agent.views.calls import call_detail, link
from tdebug.agent.views.naming import labels_of
from tdebug.agent.views.source import source_text
from tdebug.agent.views.variables import frame_detail, frame_variables
from tdebug.diagnosis.analysis.naming import Naming
from tdebug.diagnosis.analysis.roles import AxisRoles
from tdebug.engine.replay.aten import unfold_aten
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import CallDetail, CallLink, CallRows, CallStack, SourceText, Variables


@handles
def stack(request: requests.Stack, context: Context) -> CallStack:
    return frames.stack(context.run, context.call(request.at), context.visit(request.at))


@handles
def select(request: requests.Select, context: Context) -> CallLink:
    run, at = context.run, request.at
    if request.pattern:
        chosen = link(run.recording, lookup.find_call(run, request.pattern))
    else:
        chosen = frames.along_stack(frames.stack(run, context.call(at), context.visit(at)), request.up)
    context.view.selected = chosen.visit or chosen.call
    return chosen


@handles
def list_calls(request: requests.ListCalls, context: Context) -> CallRows:
    run, tree = context.run, context.tree()
    findings = run.diagnosed.findings if run.diagnosed else list(filter(None, [run.live.finding]))
    tree.filter(request.filter)
    find = request.find
    if find is not None and find < 0:
        visit = run.recording.lines.visits.get(find)
        find = run.recording.lines.activation_of(visit).call if visit else None
    listed = tree.rows(request.start, request.count, find, run.controller.breakpoints, findings, run.costs)
    listed.whole = run.profile.modules[0] if run.profile else None
    for row in listed.rows if labels_of(run).has_tokens else ():
        call = run.recording.get(row.call)
        if call and call.parent is None and call.kind == "module":
            row.token = next(reversed(Naming(run.recording, AxisRoles(0), call).tokens()), None)
    return listed


@handles
def fold(request: requests.Fold, context: Context) -> None:
    call = context.call(request.call)
    if call is None:
        raise Refusal("there is no call here")
    if request.open and call.done and not call.children and call.kind != "aten" and (call.kind == "op" or call.opaque):
        context.run.require_program("showing ATen calls")
        unfold_aten(context.run.engine, call)
    context.tree().fold(call, request.open)


@handles
def describe(request: requests.Describe, context: Context) -> CallDetail:
    run, call = context.run, context.call(request.at)
    if call is None and not frames.running(run):
        raise Refusal("no module or op has been recorded here; name a tensor, as in: info frame.x")
    if call is None or request.variables or context.visit(request.at):
        return frame_detail(run, context.moment(request.at), request.opened)
    return call_detail(run, call)


@handles
def read_variables(request: requests.ReadVariables, context: Context) -> Variables:
    return frame_variables(context.run, context.moment(request.at), request.opened)


@handles
def read_source(request: requests.ReadSource, context: Context) -> SourceText:
    return source_text(context.run, context.call(request.at), context.visit(request.at), context.status.stop, request)
