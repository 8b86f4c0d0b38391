"""Every thread's stack, with the ranks that are at the same place shown once."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from rich.text import Text

from tdebug.protocol.ranks import named_ranks
from tdebug.protocol.stacks import StackFrame, Stacks, ThreadStack
from tdebug.render.text import ACCENT, DIM, SUSPECT, fit, location, wrap


def stack_lines(ranks: Mapping[int | None, Stacks | str], width: int, every_frame: bool = False) -> list[Text]:
    """A text stands for the reason why a rank did not answer."""
    groups: dict[object, list[int | None]] = {}
    for rank, stacks in ranks.items():
        same = stacks if isinstance(stacks, str) else (stacks.collective, *(each.frames for each in stacks.threads))
        groups.setdefault(same, []).append(rank)
    lines = []
    for members in groups.values():
        stacks, numbers = ranks[members[0]], [rank for rank in members if rank is not None]
        who = named_ranks(numbers) if numbers else "the program"
        if isinstance(stacks, str):
            lines += wrap(f"{who}: {stacks}", width, SUSPECT)
            continue
        if waited := stacks.collective:
            lines += wrap(f"{who}: waiting in {waited.name}, {location(waited.file, waited.line)}", width, "bold")
        elif numbers:
            lines += wrap(who, width, "bold")
        alike: dict[object, list[ThreadStack]] = {}
        for thread in stacks.threads:
            alike.setdefault(thread.frames, []).append(thread)
        # The main thread goes last, as a screen shows the end of a long text.
        for threads in reversed(alike.values()):
            others = f", and {len(threads) - 1} more like it" if threads[1:] else ""
            lines += [Text(fit(f"  {threads[0].name}{others}", width).rstrip(), ACCENT)]
            lines += _frame_lines(threads[0].frames, width, every_frame)
    return lines


def _frame_lines(frames: Sequence[StackFrame], width: int, every_frame: bool) -> list[Text]:
    """The outermost first, as in a traceback. Of a library's, only where it was entered and where the thread is."""
    lines = []
    runs = [list(run) for _, run in groupby(reversed(frames), lambda frame: frame.own)]
    for run in runs:
        head = len(run) if every_frame or run[0].own else int(run is not runs[0])
        tail = max(head, len(run) - (run is runs[-1]))
        lines += [_frame_line(frame, width) for frame in run[:head]]
        lines += [Text(f"    … {tail - head} more in libraries", DIM)] if tail > head else []
        lines += [_frame_line(frame, width) for frame in run[tail:]]
    return lines


def _frame_line(frame: StackFrame, width: int) -> Text:
    place = fit(location(frame.file, frame.line), width // 2, tail=True).strip()
    line = Text.assemble(
        f"    {place} in ", (frame.function, "bold" if frame.own else ""), style="" if frame.own else DIM
    )
    line.append(f"  {frame.source}" if frame.own else "", DIM)
    line.truncate(width, overflow="ellipsis")
    return line
