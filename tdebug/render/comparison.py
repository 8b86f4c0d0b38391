"""Two runs or checkpoints compared: the verdict, the pairs, and the error by depth."""

import math

from rich.text import Text

from tdebug.protocol.comparison import Comparison, Pair, WeightReport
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
_NAMES_SHOWN = 4


def table(comparison: Comparison, pairs: list[Pair], width: int) -> list[Text]:
    return [pair_heading(comparison, width), *(pair_row(comparison, pair, width) for pair in pairs)]


def pair_heading(comparison: Comparison, width: int) -> Text:
    first, last = ("  key", "how") if comparison.checkpoints else ("  call", "came in")
    columns = _columns(comparison, "max abs", "relative", last)
    return Text(fit(first, width - len(columns)) + columns, DIM)


def pair_row(comparison: Comparison, pair: Pair, width: int) -> Text:
    names = dict.fromkeys(name or "(root)" for name in (pair.module, pair.other) if name is not None)
    name = ("grad " if pair.phase == "backward" else "") + " → ".join(names)
    glyph, style = _VERDICTS[pair.verdict]
    if pair.module is None or pair.other is None:
        columns = Text(_columns(comparison, "", "", f"only in {'A' if pair.other is None else 'B'}"), DIM)
    else:
        last = (pair.relation or "").replace("_", " ") if comparison.checkpoints else figure(pair.inherited, 2)
        columns = Text(_columns(comparison, figure(pair.max_abs, 2), figure(pair.relative, 2), last))
    line = Text.assemble((glyph + " ", style), fit(name, width - len(columns) - 2, tail=True), columns)
    if pair.verdict == "diverges":
        line.stylize(FAULT)
    return line


def _columns(comparison: Comparison, max_abs: str, relative: str, last: str) -> str:
    return max_abs.rjust(10) + relative.rjust(10) + last.rjust(14 if comparison.checkpoints else 10)


def divergence(comparison: Comparison, width: int) -> list[Text]:
    """The verdict, and then what explains it."""
    first = comparison.first_divergence
    if first is None:
        lines = _agreement(comparison, width)
    else:
        lines = wrap(_headline(comparison, first), width, FAULT)
        lines += [line for text in (first.note, _figures(first)) if text for line in wrap(text, width, indent="  ")]
    for text in _on_weights(comparison.weights, first) if comparison.weights else []:
        lines += wrap(text, width, indent="  ")
    return lines + [line for note in comparison.notes for line in wrap(note, width, DIM)]


def _agreement(comparison: Comparison, width: int) -> list[Text]:
    worst = max((pair.relative or 0.0 for pair in comparison.calls), default=0.0)
    outcome = f"the largest relative error is {figure(worst)}" if worst else "every paired tensor is identical"
    if unknown := sum(pair.verdict == "unknown" for pair in comparison.calls):
        outcome = f"{unknown} of {len(comparison.calls)} pairs could not be judged"
    weights = comparison.weights or WeightReport()
    doubtful = (
        unknown or (weights.loaded and weights.replaced) or any(not each.harmless for each in weights.differences)
    )
    text = f"No divergence{_whose_weights(weights)}: {outcome}."
    return wrap(f"? {text}", width, SUSPECT) if doubtful else wrap(f"✓ {text}", width, GOOD)


def _headline(comparison: Comparison, first: Pair) -> str:
    if comparison.checkpoints:
        other = f" (B: {first.other})" if first.other not in (None, first.tensor) else ""
        return f"✗ First divergence: {first.tensor}{other}"
    other = f" (B: {first.other})" if first.other != first.module else ""
    weights = _whose_weights(comparison.weights or WeightReport())
    place = location(first.file, first.line)
    return f"✗ First divergence: {first.module or 'the root'}{other}, in {first.phase}{weights}  {place}"


def _figures(first: Pair) -> str:
    if first.relative is None:
        return ""
    subject = "It" if first.tensor == first.module and first.inherited is None else f"Its {first.tensor}"
    text = f"{subject} differs by {figure(first.relative)} (relative; at most {figure(first.max_abs)} in one element)."
    if first.inherited is None:
        return text
    return f"{text} {figure(first.inherited)} came in with its inputs; {figure(first.tolerance)} is allowed."


def _whose_weights(weights: WeightReport) -> str:
    """For the verdict's own line, since a pass with shared weights says nothing about loading them."""
    others = weights.equal + len(weights.differences) + len(weights.not_compared)
    if not weights.shared:
        return ", each with its own weights" if others else ""
    donor = "A" if weights.receiver == "B" else "B"
    if not others:
        return f", with {donor}'s weights shared"
    return f", with {len(weights.shared)} of {len(weights.shared) + others} weights shared from {donor}"


def _on_weights(weights: WeightReport, first: Pair | None) -> list[str]:
    texts = []
    wrong = [each for each in weights.differences if not each.harmless]
    if wrong:
        count = f"the first of {len(wrong)} weights that differ" if len(wrong) > 1 else "the only weight that differs"
        explained = first is not None and first.relation is not None and _is_in(wrong[0].name, first)
        texts.append(f"{wrong[0].name} is {count}." + ("" if explained else f" {wrong[0].note}"))
        if weights.receiver == "B" and weights.loaded:
            texts[-1] += " To compare the code alone, add --weights-of a."
    if harmless := [each.other for each in weights.differences if each.harmless]:
        texts.append(f"These weights differ, but so does the code, and the results agree: {_some(harmless)}.")
    if weights.loaded and weights.replaced:
        texts.append(
            f"{weights.receiver} loaded {len(weights.loaded)} of its parameters. It only initialised these, which were "
            f"shared: {_some(weights.replaced)}. To run it as it is, add --weights-of each."
        )
    if weights.not_compared:
        texts.append(f"These weights of B have no partner or were not kept: {_some(weights.not_compared)}.")
    return texts


def _is_in(weight: str, pair: Pair) -> bool:
    return weight.rpartition(".")[0] == pair.module


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def error_plot(comparison: Comparison, width: int, height: int, terminal: TerminalStyle) -> list[Text]:
    errors = [pair.relative for pair in comparison.calls if pair.phase == "forward" and pair.relative is not None]
    size = math.ceil(len(errors) / 240) or 1
    groups = [errors[start : start + size] for start in range(0, len(errors), size)]
    worst = [max(group) if all(map(math.isfinite, group)) else math.nan for group in groups]
    title = Text.assemble(("relative error", "bold"), ("  by depth, log scale", DIM))
    return [title, *plots.line(worst, width, height - 1, terminal, True, ("input", "output"))]
