"""Requests about calls: the tree, the stack, one call's tensors and its source."""

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views import lookup
from tdebug.agent.views.calls import call_detail, link
from tdebug.agent.views.source import source_text
from tdebug.engine.replay.aten import unfold_aten
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import CallDetail, CallLink, CallRows, SourceText


@handles
def stack(request: requests.Stack, context: Context) -> list[CallLink]:
    chosen = context.call(request.at)
    links = [link(context.run.recording, call) for call in lookup.stack(context.run, chosen)]
    for entry in links:
        entry.current = chosen is not None and entry.call == chosen.id
    return links


@handles
def select(request: requests.Select, context: Context) -> CallLink:
    run = context.run
    if request.pattern:
        call = lookup.find_call(run, request.pattern)
    else:
        call = lookup.along_stack(run, context.call(None), request.up)
    context.view.selected = call.id
    return link(run.recording, call)


@handles
def list_calls(request: requests.ListCalls, context: Context) -> CallRows:
    run, tree = context.run, context.tree()
    findings = run.diagnosed.findings if run.diagnosed else list(filter(None, [run.live.finding]))
    tree.filter(request.filter)
    return tree.rows(request.start, request.count, request.find, run.controller.breakpoints, findings)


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
    call = context.call(request.at)
    if call is None:
        raise Refusal("no module or op has been recorded here; name a tensor, as in: info frame.x")
    return call_detail(context.run, call)


@handles
def read_source(request: requests.ReadSource, context: Context) -> SourceText:
    return source_text(context.run, context.call(request.at), context.status.stop, request)
