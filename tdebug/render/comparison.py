"""Two runs compared: the verdict, the pairs, and the error by depth."""

import math

from rich.text import Text

from tdebug.protocol.views import Comparison, Pair
from tdebug.render import plots
from tdebug.render.text import DIM, FAULT, GOOD, SUSPECT, TerminalStyle, figure, fit, location, wrap

_VERDICTS = {
    "same": ("✓", GOOD),
    "rounding": ("≈", GOOD),
    "inherited": ("↓", SUSPECT),
    "diverges": ("✗", FAULT),
    "unpaired": ("≠", SUSPECT),
    "unknown": ("?", DIM),
}


def pair_heading(width: int) -> Text:
    return Text(fit("  call", width - 30) + f"{'max abs':>10}{'relative':>10}{'came in':>10}", DIM)


def pair_row(pair: Pair, width: int) -> Text:
    names = dict.fromkeys(name or "(root)" for name in (pair.module, pair.other) if name is not None)
    name = ("grad " if pair.phase == "backward" else "") + " → ".join(names)
    only = f"only in {'A' if pair.other is None else 'B'}" if pair.verdict == "unpaired" else ""
    figures = "".join(f"{figure(value, 2):>10}" for value in (pair.max_abs, pair.relative, pair.inherited))
    glyph, style = _VERDICTS[pair.verdict]
    line = Text.assemble(
        (glyph + " ", style), fit(name, width - 32, tail=True), (f"{only:>30}", DIM) if only else figures
    )
    if pair.verdict == "diverges":
        line.stylize(FAULT)
    return line


def divergence(comparison: Comparison, width: int) -> list[Text]:
    first = comparison.first_divergence
    if first is None:
        worst = max((pair.relative or 0.0 for pair in comparison.calls), default=0.0)
        outcome = f"the largest relative error is {figure(worst)}" if worst else "every paired tensor is identical"
        if unknown := sum(pair.verdict == "unknown" for pair in comparison.calls):
            outcome = f"{unknown} of {len(comparison.calls)} pairs could not be judged"
        lines = wrap(f"{'?' if unknown else '✓'} No divergence: {outcome}.", width, "" if unknown else GOOD)
    else:
        name = first.module or "the root"
        other = f" (B: {first.other})" if first.other != first.module else ""
        lines = wrap(
            f"✗ First divergence: {name}{other}, in {first.phase}  {location(first.file, first.line)}", width, FAULT
        )
        if first.relative is not None:
            lines += wrap(
                f"Its {first.tensor} differs by {figure(first.relative)} (relative; at most {figure(first.max_abs)} in "
                f"one element). {figure(first.inherited)} came in with its inputs; "
                f"{figure(first.tolerance)} is allowed.",
                width,
                indent="  ",
            )
        lines += wrap(first.note, width, indent="  ") if first.note else []
    return lines + [line for note in comparison.notes for line in wrap(note, width, DIM)]


def error_plot(comparison: Comparison, width: int, height: int, terminal: TerminalStyle) -> list[Text]:
    errors = [pair.relative for pair in comparison.calls if pair.phase == "forward" and pair.relative is not None]
    size = math.ceil(len(errors) / 240) or 1
    runs = [errors[start : start + size] for start in range(0, len(errors), size)]
    worst = [max(run) if all(map(math.isfinite, run)) else math.nan for run in runs]
    title = Text.assemble(("relative error", "bold"), ("  by depth, log scale", DIM))
    return [title, *plots.line(worst, width, height - 1, terminal, True, ("input", "output"))]
