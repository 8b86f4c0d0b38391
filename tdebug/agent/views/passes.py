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
    """For each line its latest visit, or else its next one, within the selected pass of every loop around both."""
    visits = [recording.lines.visits[number] for number in activation.visits]
    visits = [each for each in visits if each is selected or not each.ends_loop]
    at = next(number for number, each in enumerate(visits) if each is selected)
    loops = recording.syntax(activation.file).loops_around(selected.line)
    chosen: dict[int, Visit] = {}
    for is_earlier, side in ((True, visits[at::-1]), (False, visits[at + 1 :])):
        left = range(0)  # The lines of the outermost loop whose pass has been left.
        for visit in side:
            loop = next((each for each in loops if each.first == visit.line and each.first not in left), None)
            if is_earlier and visit.line not in left:
                chosen.setdefault(visit.line, visit)
            if loop is not None:
                left = range(loop.first, loop.end + 1)
            if not is_earlier and visit.line not in left:
                chosen.setdefault(visit.line, visit)
    return list(chosen.values())
