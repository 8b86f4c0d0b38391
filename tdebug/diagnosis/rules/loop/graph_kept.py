"""graph-kept: a variable holds the autograd graphs of many finished steps."""

from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.protocol.views import Finding

UPDATES = 12  # Whose graphs it must hold.
RULE = LoopRule("graph-kept", updates=UPDATES + 3)


@dataclass
class KeptGraphs:
    holder: str
    updates: int
    bounded: bool  # It is a deque with a greatest length.
    line: Line
    line_is_known: bool = False  # Or else `line` is where the search was made.


def judge(kept: KeptGraphs) -> Finding:
    outcome = "" if kept.bounded else ", and memory grows with each one"
    message = f"{kept.holder} keeps the autograd graphs of at least {kept.updates:,} finished steps alive{outcome}."
    details = [] if kept.line_is_known else ["The line that adds to it was not seen. It is reached from this one."]
    hint = "Keep only the value: use .item() or .detach() on what you store or add."
    return RULE.finding("note" if kept.bounded else "warning", kept.line, None, message, hint, details)
