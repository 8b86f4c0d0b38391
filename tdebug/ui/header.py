"""The top line: what is open, and where it stands."""

import os

from rich.text import Text

from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import by_place
from tdebug.protocol.ranks import spans
from tdebug.protocol.views import Status
from tdebug.render import reports
from tdebug.render.text import ACCENT, DIM, FAULT, SEVERITY, SUSPECT, rounded, safe

LABEL_LIMIT = 12
Part = tuple[int, Text]  # A priority, and the text. Where there is too little room, the highest numbers go first.


def header(debuggee: Debuggee, width: int, busy: str) -> Text:
    status = debuggee.status
    absent = "connection lost; trying again…" if debuggee.current.lost else "no answer yet…" * debuggee.current.slow
    left, right = (
        [*_subject(status), (0, _ranks(debuggee, width // 4))],
        [
            (0, Text(busy, SUSPECT)),
            _findings(status),
            *([(0, Text(absent, SUSPECT))] if absent else _situation(status)),
        ],
    )
    for limit in range(9, -1, -1):
        first, last = (_joined(side, limit) for side in (left, right))
        if first.cell_len + last.cell_len + 4 <= width:
            break
    return Text.assemble(" ", first, " " * max(2, width - first.cell_len - last.cell_len - 2), last)


def _joined(parts: list[Part], limit: int) -> Text:
    return safe(Text("  ").join(text for priority, text in parts if text and priority <= limit))


def _subject(status: Status) -> list[Part]:
    target = status.target if status.target.startswith("hf:") else os.path.basename(status.target.partition("(")[0])
    model = status.model
    return [
        (0, Text("tdebug", f"bold {ACCENT}")),
        (2, Text(target, "bold")),
        (6, Text(model.name)),
        (5, Text(f"{rounded(model.parameters)} params" if model.parameters else "", DIM)),
        *((9, Text(detail, DIM)) for detail in (model.mode, model.device, model.dtype)),
        (1, Text(f"guessed {' and '.join(status.guesses)}" if status.guesses else "", SUSPECT)),
        (3, Text("recording" if status.kind == "saved" else "", SUSPECT)),
    ]


def _ranks(debuggee: Debuggee, room: int) -> Text:
    if len(debuggee.ranks) == 1:
        return Text()
    labels = {}
    groups = by_place(debuggee.ranks)
    for place, ranks in groups.items():
        numbers = ",".join(spans({rank.status.rank or 0 for rank in ranks}))
        colour = FAULT if place.mark.startswith("!") else SUSPECT if place.trouble else ""
        style = ("reverse " if debuggee.current in ranks else "") + colour
        labels[place] = Text((numbers if len(numbers) <= LABEL_LIMIT else f"({len(ranks)} alike)") + place.mark, style)
    # Where room is short, the group that is looked at stays, then those that are marked, then the smallest.
    kept = sorted(groups, key=lambda place: (debuggee.current not in groups[place], not place.mark, len(groups[place])))
    while kept[1:] and sum(len(labels[place]) + 1 for place in kept) > room:
        kept.pop()
    hidden = sum(len(ranks) for place, ranks in groups.items() if place not in kept)
    line = Text(" ", DIM).join([Text("ranks"), *(labels[place] for place in groups if place in kept)])
    return line.append(f" +{hidden}" if hidden else "")


def _findings(status: Status) -> Part:
    count = sum(finding.severity != "note" for finding in status.findings)
    glyph, style = SEVERITY["warning"]
    return 3, Text(f"{glyph} {count} {'finding' if count == 1 else 'findings'}" if count else "", style)


def _situation(status: Status) -> list[Part]:
    stop = status.stop
    if status.state == "refused":
        return [(0, Text("a question", SUSPECT) if status.question else Text("cannot open it", FAULT))]
    if status.state not in ("paused", "exited") or stop is None:
        step = f"step {status.step}" if status.kind == "run" else ""
        return [(0, Text(status.activity + "…", SUSPECT)), (2, Text(step, DIM))]
    heading = reports.stop_heading(stop, with_step=status.kind == "run")
    ordinary = status.state == "paused" and stop.phase != "done" and stop.reason != "fault"
    return [
        (0, Text.assemble(("paused " if ordinary else "", DIM), heading.position)),
        (1, heading.phase),
        (4, heading.step),
        (4, heading.reason),
        (2, heading.rank),
        (1, heading.history),
        (8, Text("" if stop.call is None else f"call {stop.call}", DIM)),
    ]
