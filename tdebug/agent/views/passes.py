"""Which pass over each line of a file goes with the line that the user is at."""

from tdebug.recording.lines import Activation, Visit
from tdebug.recording.log import Recording

FRAME_LIMIT = 2000  # How many of the frames that a line called are searched for other functions of the file.


def passes_shown(recording: Recording, selected: Visit, file: str) -> dict[int, Visit]:
    """By line: for its own function, those that called it, and those that any of them called."""
    lines, shown = recording.lines, dict[int, Visit]()
    functions: set[tuple[str, int]] = set()
    waiting = list(lines.stack(selected))
    for visit in waiting:
        activation = lines.activation_of(visit)
        if (activation.file, activation.line) in functions or len(waiting) > FRAME_LIMIT:
            continue
        functions.add((activation.file, activation.line))
        own = _same_pass(recording, activation, visit)
        if activation.file == file:
            shown = {each.line: each for each in own} | shown
        called = (lines.activations[number] for each in own for number in reversed(each.callees))
        waiting += [lines.visits[each.visits[-1]] for each in called if each.visits]
    return shown


def _same_pass(recording: Recording, activation: Activation, selected: Visit) -> list[Visit]:
    """One pass of every loop: the selected one, or else the last of an earlier loop and the first of a later one."""
    source, visits = recording.syntax(activation.file), _passes(recording, activation, selected)
    at = next(number for number, each in enumerate(visits) if each is selected)
    chosen: dict[int, Visit] = {}
    for is_earlier, side in ((True, visits[at::-1]), (False, visits[at + 1 :])):
        left: set[int] = set()  # The lines of the loops whose pass is over.
        for visit in (each for each in side if each.line not in left):
            statement = source.statement_at(visit.line)
            is_around = statement.first <= selected.line <= statement.end
            if statement.is_loop and (is_earlier or is_around or visit.line in chosen):
                left.update(range(statement.first, statement.end + 1))
            if is_earlier or visit.line not in left:
                chosen.setdefault(visit.line, visit)
    return list(chosen.values())


def _passes(recording: Recording, activation: Activation, kept: Visit) -> list[Visit]:
    visits = (recording.lines.visits[number] for number in activation.visits)
    return [each for each in visits if each is kept or not each.ends_loop]


def neighbours(recording: Recording, visit: Visit) -> tuple[int | None, int | None]:
    """The visits to the same line before and after it."""
    visits = _passes(recording, recording.lines.activation_of(visit), visit)
    same = [None, *(each.id for each in visits if each.line == visit.line), None]
    return same[same.index(visit.id) - 1], same[same.index(visit.id) + 1]


def pass_number(recording: Recording, visit: Visit) -> tuple[int, int] | None:
    """Which pass of its innermost loop it is in, from 1, and how many that run of the loop has had."""
    activation = recording.lines.activation_of(visit)
    loops = recording.syntax(activation.file).loops_around(visit.line)
    if not loops or activation.joined or visit.ends_loop:
        return None
    own, total, loop = 0, 0, loops[-1]
    for each in _passes(recording, activation, visit):
        if not loop.first <= each.line <= loop.end:
            if own:
                break
            total = 0
        total += each.line == loop.first
        own = total if each is visit else own
    return (own, total) if total > 1 else None
