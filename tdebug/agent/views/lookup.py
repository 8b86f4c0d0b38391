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
    near = [name for name in names if name.endswith(f".{pattern}")] or difflib.get_close_matches(
        pattern, names[:5000], 1
    )
    if matching:
        warning = f"{pattern} is a {matching[0].classes[0]}, which is never called; try '{pattern}.*'"
    else:
        warning = f"no module matches {pattern}" + (f"; did you mean {near[0]}?" if near else "")
    if strict and not run.engine.settings.script and (matching or near):
        raise Refusal(warning)
    return warning


def _check_line(run: Run, modules: list[ModuleInfo], named: str, line: int) -> str:
    """Refuses a line that cannot run in any known file of that name."""
    known = {module.file for module in modules} | set(run.recording.sources)
    files = [file for file in sorted(known) if is_file(named, file)] or [named]
    problems = [_why_never_run(run, file, line) for file in files if run.recording.source_lines(file)]
    if problems and all(problems):
        raise Refusal(f"line {line} of {named} {problems[0]}")
    return "" if problems else f"no file {named} is known yet"


def _why_never_run(run: Run, file: str, line: int) -> str:
    source, total = run.recording.syntax(file), len(run.recording.source_lines(file))
    if not 0 < line <= total:
        return f"does not exist: the file has {total} lines"
    if not source.tree.body:
        return ""
    statement = source.statement_at(line)
    if source.can_run(line, top_level=run.engine.settings.script or run.saved is not None):
        return ""
    runnable = (
        number for number in range(statement.last + 1, min(total, line + 30) + 1) if source.can_run(number, True)
    )
    near = next(runnable, None)
    if not source.can_run(line, top_level=True):
        return "has no code to run" + (f"; the next that has is line {near}" if near else "")
    return "runs only while the file is loaded; to stop there, use tdebug run"


def matching_calls(run: Run, pattern: str) -> list[Call]:
    """A root that was called again, to record inside it, counts once."""
    modules = (call for call in run.recording.calls.values() if call.kind == "module" and not call.repeat)
    return [call for call in modules if call.module and matches(pattern, call.module)]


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
