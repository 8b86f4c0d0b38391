"""Finding things by name or place: modules, calls, source lines and completions."""

import builtins
import difflib
import inspect
from typing import TYPE_CHECKING

from torch import nn

from tdebug.agent.describe import link
from tdebug.agent.scope import NAMES
from tdebug.engine.stepping import file_line, is_file, matches
from tdebug.protocol.options import Refusal
from tdebug.protocol.requests import Complete, ReadSource
from tdebug.protocol.views import CallLink, SourceText
from tdebug.recording.log import Call, ModuleInfo
from tdebug.tensors.frames import is_model_file

if TYPE_CHECKING:
    from tdebug.agent.session import Session

COMPLETION_LIMIT = 200


def _modules(session: "Session") -> list[ModuleInfo]:
    known = [module for model in list(session.recording.models) for module in model.modules]
    return known or [module for family in list(session.engine.recorder.families.values()) for module in family.infos]


def check_pattern(session: "Session", pattern: str, strict: bool) -> str:
    """A warning if nothing known matches. It may yet: a module can be made in `forward`, or belong to another root."""
    modules = _modules(session)
    if place := file_line(pattern):
        if strict:
            raise Refusal("until takes a module; for a line, use tbreak FILE:LINE and continue")
        files = {module.file for module in modules} | set(session.recording.sources)
        file = next((file for file in files if is_file(place[0], file)), place[0])
        text = session.recording.source(file, place[1])
        if not session.recording.source_lines(file):
            return f"no file {place[0]} is known yet"
        return "" if text and not text.startswith("#") else f"line {place[1]} of {place[0]} has no code"
    matching = [module for module in modules if matches(pattern, module)]
    if any(module.callable for module in matching):
        return ""
    if matching:
        warning = f"{pattern} is a {matching[0].classes[0]}, which is never called; try '{pattern}.*'"
    else:
        names = [name for module in modules for name in (module.path, module.classes[0])]
        near = difflib.get_close_matches(pattern, names[:5000], 1)
        warning = f"no module matches {pattern}" + (f"; did you mean {near[0]}?" if near else "")
    if strict and session.launch.kind != "run" and (matching or near):
        raise Refusal(warning)
    return warning


def find_call(session: "Session", pattern: str) -> Call:
    recording = session.recording
    for call in reversed(recording.calls.values()):
        if pattern == f"#{call.id}" or (call.kind == "module" and call.module and matches(pattern, call.module)):
            return call
    if pattern.isdecimal() and int(pattern) in recording.calls:
        return recording.calls[int(pattern)]
    raise Refusal(check_pattern(session, pattern, strict=False) or f"{pattern} has not been called yet")


def _stack(session: "Session", at: int | None) -> list[Call]:
    """The stop's stack, or that of the chosen call if it lies elsewhere."""
    recording, event, chosen = session.recording, session.here.event, session.call(at)
    calls = list(recording.stack(recording.get(event.call if event else None)))
    return calls if any(call is chosen for call in calls) else list(recording.stack(chosen))


def stack(session: "Session", at: int | None) -> list[CallLink]:
    links = [link(session.recording, call) for call in _stack(session, at)]
    for entry in links:
        entry.current = session.recording.get(entry.call) is session.call(at)
    return links


def along_stack(session: "Session", up: int) -> Call:
    calls = _stack(session, None)
    place = next((number for number, call in enumerate(calls) if call is session.call(None)), 0)
    target = max(0, min(place + up, len(calls) - 1))
    if not calls or (up and target == place):
        raise Refusal(f"this is the {'outermost' if up > 0 else 'innermost'} call")
    return calls[target]


def source(session: "Session", request: ReadSource) -> SourceText:
    call, stop = session.call(request.at), session.server.status.stop
    file, line = (call.file, call.line) if call else (None, None)
    if stop and (call is None or call.id == stop.call) and not (stop.finding and request.at == stop.finding.call):
        file, line = stop.file, stop.line
    if request.definition and call and call.module and call.module.file:
        file, line = call.module.file, call.module.line
    if not file or not line:
        raise Refusal("no line of your own code is behind this call")
    lines = session.recording.source_lines(file)
    if not lines:
        raise Refusal(f"the source of {file} is not available" + ("" if is_model_file(file) else " here"))
    first = max(1, line - request.around)
    return SourceText(file, line, first, [text[:500] for text in lines[first - 1 : line + request.around]])


def complete(session: "Session", request: Complete) -> list[str]:
    scope, prefix = session.scope, request.prefix
    place = scope.place(request.at)
    if request.modules:
        names = {name for module in _modules(session) if module.callable for name in (module.path, module.classes[0])}
    elif "." in prefix:
        owner, _, _ = prefix.rpartition(".")
        first, *rest = owner.split(".")
        thing = scope.evaluate(first, place) if first.isidentifier() else None
        for name in rest:  # Statically, as reading a property may run the user's code.
            children = dict(thing.named_children()) | thing._parameters if isinstance(thing, nn.Module) else {}
            thing = children.get(name, inspect.getattr_static(thing, name, None))
        fields = [key for key in thing if isinstance(key, str)] if isinstance(thing, dict) else []
        names = {f"{owner}.{name}" for name in [*dir(thing), *fields] if name[:1] != "_" or "._" in prefix}
    else:
        names = {*NAMES, *scope.variables, *scope.user_names(place), *dir(builtins)}
    return sorted(name for name in names if name and name.startswith(prefix))[:COMPLETION_LIMIT]
