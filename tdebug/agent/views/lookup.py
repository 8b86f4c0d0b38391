"""Finding modules and calls by name or place."""

import difflib

from tdebug.agent.run import Run
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call, ModuleInfo
from tdebug.recording.patterns import file_line, is_file, matches


def known_modules(run: Run) -> list[ModuleInfo]:
    """Any thread may call it."""
    recorded = [module for model in list(run.recording.models) for module in model.modules]
    listed = set(map(id, recorded))
    trees = list(run.engine.recorder.trees.values())
    return recorded + [module for tree in trees for module in tree.infos if id(module) not in listed]


def check_pattern(run: Run, pattern: str, strict: bool) -> str:
    """A warning if nothing known matches. It may yet: a module can be made in `forward`, or belong to another root."""
    modules = known_modules(run)
    if place := file_line(pattern):
        if strict:
            raise Refusal("until takes a module; for a line, use tbreak FILE:LINE and continue")
        return _check_line(run, modules, *place)
    matching = [module for module in modules if matches(pattern, module)]
    if any(module.callable for module in matching):
        return ""
    names = [name for module in modules for name in (module.path, module.classes[0])]
    near = difflib.get_close_matches(pattern, names[:5000], 1)
    if matching:
        warning = f"{pattern} is a {matching[0].classes[0]}, which is never called; try '{pattern}.*'"
    else:
        warning = f"no module matches {pattern}" + (f"; did you mean {near[0]}?" if near else "")
    if strict and not run.engine.settings.script and (matching or near):
        raise Refusal(warning)
    return warning


def _check_line(run: Run, modules: list[ModuleInfo], named: str, line: int) -> str:
    files = {module.file for module in modules} | set(run.recording.sources)
    file = next((file for file in files if is_file(named, file)), named)
    if not run.recording.source_lines(file):
        return f"no file {named} is known yet"
    text = run.recording.source(file, line)
    return "" if text and not text.startswith("#") else f"line {line} of {named} has no code"


def find_call(run: Run, pattern: str) -> Call:
    """The latest that matches."""
    recording = run.recording
    for call in reversed(recording.calls.values()):
        if pattern == f"#{call.id}" or (call.kind == "module" and call.module and matches(pattern, call.module)):
            return call
    if pattern.isdecimal() and int(pattern) in recording.calls:
        return recording.calls[int(pattern)]
    raise Refusal(check_pattern(run, pattern, strict=False) or _why_unrecorded(run, pattern))


def _why_unrecorded(run: Run, pattern: str) -> str:
    recording = run.recording
    for module in (module for module in known_modules(run) if matches(pattern, module)):
        for call in reversed(recording.calls.values()):
            around = call.kind == "module" and call.module and call.module.root == module.root
            if around and call.incomplete and (not call.path or module.path.startswith(call.path + ".")):
                return f"no call of {pattern} was recorded: {call.title} was only watched (see --record, or break)"
    if recording.dropped or min(recording.calls, default=0):
        return f"{pattern} has not been called since the recording began"
    return f"{pattern} has not been called yet"


def stack(run: Run, chosen: Call | None) -> list[Call]:
    """The stop's stack, or that of the chosen call if it lies elsewhere."""
    calls = list(run.recording.stack(run.current_call()))
    return calls if any(call is chosen for call in calls) else list(run.recording.stack(chosen))


def along_stack(run: Run, chosen: Call | None, up: int) -> Call:
    calls = stack(run, chosen)
    place = next((number for number, call in enumerate(calls) if call is chosen), 0)
    target = max(0, min(place + up, len(calls) - 1))
    if not calls or (up and target == place):
        raise Refusal(f"this is the {'outermost' if up > 0 else 'innermost'} call")
    return calls[target]
