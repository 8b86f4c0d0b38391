"""Which collectives this rank is waiting in. Any thread may ask.

Torch's flight recorder knows those that have been begun. A thread's stack shows the rest: sends, receives, and the
making of a group.
"""

import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import FrameType

from tdebug.protocol.stacks import Collective
from tdebug.tensors import c10d
from tdebug.tensors.frames import is_model_file, is_user_file
from tdebug.tensors.threads import current_frames, main_frame

Lines = list[tuple[str, int]]  # A stack's, the innermost first.


@dataclass
class Wait:
    mark: Hashable
    collective: Collective
    timeout: float  # The script's own, in seconds.
    certain: bool = True  # Or else it is only standing still, and waits if another rank has begun fewer collectives.


def marks() -> set[Hashable]:
    """It is cheap. A mark that stays the same may be a wait."""
    groups = c10d.group_progress()
    behind = {(group, done) for group, (begun, done) in groups.items() if begun != done}
    return {*behind, *(mark for mark, _, _ in _standing(recorded=bool(groups)))}


def waits() -> list[Wait]:
    """Those with the script's own name for the collective come first."""
    groups, named, unnamed = c10d.group_progress(), list[Wait](), list[Wait]()
    for mark, lines, calls in _standing(recorded=bool(groups)):
        name = calls[-1].f_code.co_name if calls else "wait"
        collective = Collective("a collective" if name == "wait" else name, *own_line(lines))
        (unnamed if name == "wait" else named).append(Wait(mark, collective, c10d.timeout_of(calls), bool(calls)))
    for each in c10d.unfinished_collectives():
        line = own_line(each.lines + lines_of(main_frame()))
        named.append(Wait((each.group, groups.get(each.group, (0, 0))[1]), Collective(each.name, *line), each.timeout))
    return named + unnamed


def current() -> Collective | None:
    return next((wait.collective for wait in waits() if wait.certain), None) if c10d.script_timeouts() else None


def _standing(recorded: bool) -> Iterator[tuple[Hashable, Lines, list[FrameType]]]:
    """A mark holds no frame, and so no tensor."""
    count = c10d.collective_count()
    for ident, frame in current_frames().items():
        calls = c10d.calls_under_way(frame)
        if calls or (not recorded and ident == threading.main_thread().ident):
            lines = lines_of(frame)
            yield (ident, count, c10d.waits_begun(ident), frame.f_lasti, *lines), lines, calls


def lines_of(frame: FrameType | None) -> Lines:
    lines = []
    while frame is not None:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


def own_line(lines: Lines) -> tuple[str | None, int | None]:
    """A library's will do if there is none of the user's."""
    ranked = [each for is_wanted in (is_user_file, is_model_file) for each in lines if is_wanted(each[0])]
    return ranked[0] if ranked else (None, None)
