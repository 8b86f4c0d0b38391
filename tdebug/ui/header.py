"""The top line: what is open, and where it stands."""

import os

from msgspec.structs import astuple
from rich.text import Text

from tdebug.client.debuggee import Debuggee
from tdebug.render import reports
from tdebug.render.text import ACCENT, DIM, FAULT, SUSPECT

_RANK_MARKS = {"paused": "", "running": "…", "exited": "✗"}


def header(debuggee: Debuggee, width: int, busy: str) -> Text:
    """Where there is too little room, the least important parts go first."""
    status = debuggee.status
    target = os.path.basename(status.target.partition("(")[0]) if not status.target.startswith("hf:") else status.target
    left = [(0, Text("tdebug", f"bold {ACCENT}")), (2, Text(target, "bold"))]
    left += [
        (9 if number else 6, Text(part, DIM if number else "")) for number, part in enumerate(astuple(status.model))
    ]
    left.append((1, Text(f"guessed {' and '.join(status.guesses)}" if status.guesses else "", SUSPECT)))
    left.append((3, Text("recording" * (status.kind == "saved"), SUSPECT)))
    if len(debuggee.ranks) > 1:
        ranks = Text("ranks", DIM)
        for rank in debuggee.ranks:
            stop = rank.status.stop
            faulty = rank.status.state == "paused" and stop and stop.finding and stop.finding.severity == "error"
            label = f"{rank.status.rank}{'!' if faulty else _RANK_MARKS.get(rank.status.state, '')}"
            ranks.append(" ").append(
                label, ("reverse " if rank is debuggee.current else "") + (FAULT if faulty else "")
            )
        left.append((1, ranks))
    right = [(0, Text(busy, SUSPECT))]
    if status.state in ("paused", "exited") and status.stop:
        where, *extras = reports.stop_heading(status.stop, status.kind == "run")
        calm = status.state == "paused" and status.stop.phase != "done" and status.stop.reason != "fault"
        right += [(0, Text.assemble(("paused " * calm, DIM), where))]
        right += [(1 if extra.plain in ("history", status.stop.phase) else 4, extra) for extra in extras]
        right.append((8, Text("" if status.stop.call is None else f"call {status.stop.call}", DIM)))
    elif status.state == "refused":
        right.append((0, Text("a question", SUSPECT) if status.question else Text("cannot open it", FAULT)))
    else:
        right += [
            (0, Text(status.activity + "…", SUSPECT)),
            (2, Text(f"step {status.step}" * (status.kind == "run"), DIM)),
        ]
    for limit in range(9, -1, -1):
        first, last = (Text("  ").join(part for rank, part in side if part and rank <= limit) for side in (left, right))
        if first.cell_len + last.cell_len + 4 <= width:
            break
    return Text.assemble(" ", first, " " * max(2, width - first.cell_len - last.cell_len - 2), last)
