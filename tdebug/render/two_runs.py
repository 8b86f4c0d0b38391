"""Two training runs compared: the verdict, both loss curves, and what agreed at each step."""

import math
from dataclasses import replace

from rich.text import Text

from tdebug.protocol.comparison import Comparison, RunComparison
from tdebug.protocol.timeline import Reading
from tdebug.render import steps
from tdebug.render.steps import FIGURE_WIDTH, Scale, StepAxis
from tdebug.render.text import ACCENT, DIM, FAULT, GOOD, GRADIENT, SUSPECT, TerminalStyle, figure, wrap

LABEL_WIDTH = 14
_CAUSES = {"data": "the data", "random": "the random state", "weights": "the weights", "computation": "the computation"}
_VOUCHED = ("data", "weights", "loss", "gradients")  # A match names those that are known at every step.
_STATES = (("·", GOOD, "same"), ("?", SUSPECT, "unknown"), ("✗", FAULT, "differs"))


def verdict(comparison: Comparison, runs: RunComparison, width: int) -> list[Text]:
    first, span = comparison.first_divergence, f"steps {runs.first:,} to {runs.last:,}"
    unknown = f"{runs.unknown_steps:,} steps, from step {runs.first_unknown or 0:,}, could not be fingerprinted in full"
    if first is not None and first.step is not None:
        where = f"step {first.step:,}" + (f" (B: step {first.step - runs.offset:,})" if runs.offset else "")
        *others, last = [_CAUSES[each] for each in runs.causes] or ["it is not known what"]
        cause = f"{', '.join(others)} and {last} differ there" if others else f"{last} differed first"
        if runs.unknown_steps:
            where, cause = f"{where} or before", unknown
        lines = wrap(f"✗ The runs part at {where}: {cause}.", width, FAULT) + wrap(first.note, width, indent="  ")
    elif runs.verdict == "same":
        *others, last = (name for name in _VOUCHED if not any(state for _, state in runs.agreement[name]))
        lines = wrap(f"✓ The runs match at {span}: the same {', '.join(others)} and {last}.", width, GOOD)
    elif runs.last < runs.first:
        lines = wrap("? The runs have no step in common: one begins where the other ends.", width, SUSPECT)
    else:
        reason = unknown if runs.unknown_steps else "the later steps have no fingerprints"
        lines = wrap(f"? No difference was seen at {span}, but {reason}.", width, SUSPECT)
    return lines + [line for note in comparison.notes for line in wrap(note, width, DIM)]


def curves(comparison: Comparison, runs: RunComparison, width: int, height: int, terminal: TerminalStyle) -> list[Text]:
    """The figures at the right are of the step at which the runs part, or else of the last that they share."""
    ends = [runs.first, *(each[end][0] for each in runs.losses.values() if each for end in (0, -1))]
    axis = StepAxis(min(ends), max(*ends, runs.last), LABEL_WIDTH, max(8, width - LABEL_WIDTH - FIGURE_WIDTH), terminal)
    parting = comparison.first_divergence.step if comparison.first_divergence else None
    step = runs.last if parting is None else min(parting, runs.last)
    axis = replace(axis, cursor=None if parting is None else step)
    theirs = dict(runs.losses["B"])
    gaps = [(at, abs(theirs[at] - loss)) for at, loss in runs.losses["A"] if at in theirs]
    tall = max(1, min(8, (height - len(runs.agreement) - 1) * 2 // 5))
    short = max(1, min(4, height - len(runs.agreement) - 1 - 2 * tall))
    scale = Scale.of([each[1] for losses in runs.losses.values() for each in steps.peaks(losses, axis) if each], True)
    lines = []
    for name, style in (("A", ACCENT), ("B", GRADIENT)):
        lines += _curve(f"loss {name}", runs.losses[name], axis, step, scale, tall, style)
    if any(gap for _, gap in gaps):
        scale = Scale.of([each[1] for each in steps.peaks(gaps, axis) if each], True)
        lines += _curve("|B - A|", gaps, axis, step, scale, short, SUSPECT)
    return [*lines, *(_strip(name, states, axis, step) for name, states in runs.agreement.items()), axis.ruler()]


def _curve(
    title: str, readings: list[Reading], axis: StepAxis, step: int, scale: Scale, height: int, style: str
) -> list[Text]:
    figures = steps.bridged(steps.peaks(readings, axis), readings, axis)
    rows = steps.bars([None if each == 0 and scale.log else each for each in figures], scale, height, style)
    labels = [Text.assemble((title, "bold"), (" log" if scale.log else "", DIM)), *[Text()] * (height - 1)]
    if height > 2:
        labels[1], labels[-1] = (
            Text(end.rjust(LABEL_WIDTH - 1), DIM) for end in (f"↑ {figure(scale.high)}", f"↓ {figure(scale.low)}")
        )
    known = dict(readings).get(step)
    shown = [
        None if known is None else Text(figure(known), "" if math.isfinite(known) else FAULT),
        *[None] * (height - 1),
    ]
    return [axis.line(label, cells, each, _cursor(axis)) for label, cells, each in zip(labels, rows, shown)]


def _strip(name: str, states: list[Reading], axis: StepAxis, step: int) -> Text:
    columns = steps.bridged(steps.peaks(states, axis), states, axis)
    cells = [(" ", "") if state is None else _STATES[int(state)][:2] for state in columns]
    known = dict(states).get(step)
    shown = None if known is None else Text(_STATES[int(known)][2], _STATES[int(known)][1])
    return axis.line(Text(name), cells, shown, _cursor(axis))


def _cursor(axis: StepAxis) -> int | None:
    return None if axis.cursor is None else axis.column_of(axis.cursor)
