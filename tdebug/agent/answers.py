"""One function for each request. They run under `Quiet`, on the paused thread, but for the server's urgent ones."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

from tdebug.agent import changes, describe, lookup, overviews
from tdebug.engine.again import unfold_aten
from tdebug.engine.control import Hit
from tdebug.engine.stepping import Goal
from tdebug.protocol import requests as ask
from tdebug.protocol import tensors, views
from tdebug.protocol.options import Refusal
from tdebug.recording.export import export
from tdebug.tensors import histogram, picture, statistics, window

if TYPE_CHECKING:
    from tdebug.agent.session import Session

_HANDLERS: dict[type, Callable[[Any, "Session"], Any]] = {}
Handler = TypeVar("Handler", bound=Callable[..., Any])


def handles(handler: Handler) -> Handler:
    _HANDLERS[get_type_hints(handler, localns={"Session": Any})["request"]] = handler
    return handler


def answer(request: ask.Request[Any], session: "Session") -> Any:
    try:
        return _HANDLERS[type(request)](request, session)
    except OSError as error:
        raise Refusal(f"{error.strerror or error}: {getattr(request, 'path', error.filename)}") from None


def _go(session: "Session", hit: Hit | None) -> None:
    """Stand at a place in the recording, or with none let the program run."""
    controller = session.controller
    at_live = controller.events is session.recording.events and controller.index == len(controller.events) - 1
    if hit is not None and at_live:
        controller.index = None
        hit = session.live if session.live.finding else Hit(hit.reason, hit.event, session.live.live, hit.breakpoint)
    if hit is None and session.launch.kind in ("saved", "diff"):
        hit = Hit("end", session.live.event, message="this is the end of the recording")

    def go() -> bool:
        if hit is not None:
            session.show(hit)
        return hit is None

    if hit is None:
        session.server.publish(state="running", activity="running")
    session.afterwards = go


@handles
def resume(request: ask.Resume, session: "Session") -> None:
    if request.move == "until":
        lookup.check_pattern(session, request.pattern, strict=True)
    _go(session, session.controller.move(request.move, request.pattern, session.recording, session.here))


@handles
def backward_from(request: ask.BackwardFrom, session: "Session") -> None:
    _go(session, changes.backward_from(session, request.expression, request.at))


@handles
def restart(request: ask.Restart, session: "Session") -> None:
    events = session.recording.events
    if session.launch.kind == "saved" and events:
        session.controller.events, session.controller.index = events, 0
        _go(session, Hit("step", events[0]))
        return
    if session.server.status.rank is not None or (session.launch.script and not session.launch.script.argv):
        raise Refusal("this program was not started by tdebug alone, so tdebug cannot start it again")
    session.launch.options = request.options or session.launch.options
    session.controller.goal = Goal("continue")
    session.server.publish(state="loading", activity="starting again")
    session.afterwards = session.unwind


@handles
def add_breakpoint(request: ask.AddBreakpoint, session: "Session") -> views.Breakpoint:
    request.breakpoint.note = lookup.check_pattern(session, request.breakpoint.pattern, strict=False)
    added = session.controller.add(request.breakpoint)
    session.changed()
    return added


@handles
def change_breakpoints(request: ask.ChangeBreakpoints, session: "Session") -> None:
    session.controller.change(request)
    session.changed()


@handles
def catch(request: ask.Catch, session: "Session") -> bool:
    if request.on is not None:
        session.watcher.catching = request.on
        session.engine.settings.watch |= request.on
    return session.watcher.catching and session.engine.settings.watch


@handles
def evaluate(request: ask.Evaluate, session: "Session") -> views.Evaluation:
    return session.scope.shown(request.source, request.at)


@handles
def resolve(request: ask.Resolve, session: "Session") -> tensors.TensorInfo:
    call, name = session.call(request.at), request.expression
    if not name:
        name = "out" if call and session.scope.has_returned(call) and call.outputs() else "x"
    info = describe.tensor_info(session, session.scope.tensor_value(name, request.at), name, "expr", call)
    info.notes += session.scope.notes
    return info


@handles
def gradient_of(request: ask.GradientOf, session: "Session") -> views.Evaluation:
    return session.scope.gradient(request.expression, request.at)


@handles
def display(request: ask.Display, session: "Session") -> list[views.Evaluation]:
    watched = session.scope.watched
    if request.add:
        watched.append(request.add)
    elif request.remove == "":
        watched.clear()
    elif request.remove in watched:
        watched.remove(request.remove)
    elif request.remove is not None:
        if not (request.remove.isdecimal() and 0 < int(request.remove) <= len(watched)):
            raise Refusal(f"there is no display {request.remove}")
        del watched[int(request.remove) - 1]
    return session.scope.displays()


@handles
def assign(request: ask.Assign, session: "Session") -> views.Evaluation:
    return changes.assign(session, request.statement, request.at)


@handles
def dump(request: ask.Dump, session: "Session") -> str:
    return changes.dump(session, request.expression, Path(request.path), request.at)


@handles
def save(request: ask.Save, session: "Session") -> str:
    from tdebug.agent.saved import save_session

    return save_session(session, Path(request.path))


def save_and_exit(session: "Session", path: str) -> None:
    rank, finding = session.server.status.rank, session.live.finding
    target = Path(path) if rank is None else Path(path).with_suffix(f".rank{rank}.tdb")
    try:
        outcome = session.serve(ask.Save(os.fspath(target)))
    except Refusal as refusal:
        outcome = f"could not save the recording: {refusal}"
    where = f"step {finding.step}, {finding.file}:{finding.line}: {finding.message}" if finding else "a fault"
    print(f"tdebug: {where}\ntdebug: {outcome}", file=sys.stderr)
    session.program.end(1)


@handles
def stack(request: ask.Stack, session: "Session") -> list[views.CallLink]:
    return lookup.stack(session, request.at)


@handles
def select(request: ask.Select, session: "Session") -> views.CallLink:
    call = lookup.find_call(session, request.pattern) if request.pattern else lookup.along_stack(session, request.up)
    session.focus = call.id
    return describe.link(session.recording, call)


@handles
def list_calls(request: ask.ListCalls, session: "Session") -> views.CallRows:
    findings = session.cache.get("findings") or list(filter(None, [session.live.finding]))
    session.tree.filter(request.filter)
    return session.tree.rows(request.start, request.count, request.find, session.controller.breakpoints, findings)


@handles
def fold(request: ask.Fold, session: "Session") -> None:
    call = session.call(request.call)
    if call is None:
        raise Refusal("there is no call here")
    if request.open and call.done and not call.children and call.kind != "aten" and (call.kind == "op" or call.opaque):
        changes.need_live(session, "showing ATen calls")
        unfold_aten(session.engine, call)
    session.tree.fold(call, request.open)


@handles
def describe_call(request: ask.Describe, session: "Session") -> views.CallDetail:
    call = session.call(request.at)
    if call is None:
        raise Refusal("no module or op has been recorded here; name a tensor, as in: info frame.x")
    return describe.call_detail(session, call)


@handles
def read_source(request: ask.ReadSource, session: "Session") -> views.SourceText:
    return lookup.source(session, request)


def _with_stats(session: "Session", handle: int) -> tuple[Any, tensors.Stats]:
    value, _ = session.handles[handle]
    return value.read(), value.summary() or tensors.Stats()


@handles
def read_histogram(request: ask.ReadHistogram, session: "Session") -> tensors.Histogram:
    key = "histogram", request.handle, request.bins
    if key not in session.cache:
        session.cache[key] = histogram.histogram(*_with_stats(session, request.handle), request.bins)
    found: tensors.Histogram = session.cache[key]
    return found


@handles
def locate(request: ask.Locate, session: "Session") -> list[int]:
    return statistics.locate(*_with_stats(session, request.handle), request.what)


@handles
def read_window(request: ask.ReadWindow, session: "Session") -> tensors.Window:
    tensor = session.handles[request.handle][0].read()
    return window.window(tensor, request.corner, request.row_axis, request.column_axis, request.rows, request.columns)


@handles
def read_picture(request: ask.ReadPicture, session: "Session") -> tensors.Picture:
    value, info = session.handles[request.handle]
    return picture.picture(value.read(), info.hint, request)


@handles
def read_graph(request: ask.ReadGraph, session: "Session") -> views.GraphRows:
    return overviews.graph_rows(session, request)


@handles
def export_graph(request: ask.ExportGraph, session: "Session") -> str:
    return export(overviews.graph_nodes(session, request.handle, None), Path(request.path))


@handles
def read_gradients(request: ask.ReadGradients, session: "Session") -> views.GradientFlow:
    return overviews.gradient_flow(session, request)


@handles
def read_origin(request: ask.ReadOrigin, session: "Session") -> views.Origin:
    return describe.origin(session, session.handles[request.handle][0])


@handles
def read_findings(request: ask.ReadFindings, session: "Session") -> views.Diagnosis:
    return views.Diagnosis(session.findings())


@handles
def complete(request: ask.Complete, session: "Session") -> list[str]:
    return lookup.complete(session, request)


@handles
def read_comparison(request: ask.ReadComparison, session: "Session") -> views.Comparison:
    if session.diff is None:
        raise Refusal("there is only one run here; start tdebug diff to compare two")
    return session.diff.comparison


@handles
def read_pair(request: ask.ReadPair, session: "Session") -> list[tensors.TensorInfo]:
    read_comparison(ask.ReadComparison(), session)
    assert session.diff is not None
    return [describe.tensor_info(session, value, name, "expr") for name, value in session.diff.tensors(request.index)]
