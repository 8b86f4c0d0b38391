"""The first step at which two runs part, or how far they are known to match."""

import numpy

from tdebug.diff.difference import Difference
from tdebug.diff.training.causes import Parting, explain, of_weights, owners
from tdebug.diff.training.overlap import DATA, WEIGHTS, Overlap, RunSteps, line_up
from tdebug.protocol.comparison import Comparison, Pair, RunComparison
from tdebug.protocol.timeline import Reading
from tdebug.recording.tdb import Scene

POINTS = 512


def compare_steps(first: Scene, second: Scene) -> Difference:
    """Both scenes have the fingerprints of some steps."""
    overlap, notes = line_up(RunSteps(first), RunSteps(second))
    a, b, start, place = overlap.a, overlap.b, overlap.start, overlap.parting()
    parting = explain(overlap, place) if place < overlap.count else _after_last_step(overlap)
    place = parting.place if parting else place
    # Equal gradients vouch for the targets and for the loss.
    doubtful = numpy.flatnonzero(overlap.unknown(*WEIGHTS, "inputs", "gradients")[:place])
    unsure = len(doubtful) or not overlap.count or (a.cut_short and b.cut_short)
    runs = RunComparison(
        verdict="diverges" if parting else "unknown" if unsure else "same",
        causes=parting.causes if parting else [],
        first=start,
        last=start + overlap.count - 1,
        offset=overlap.offset,
        unknown_steps=len(doubtful),
        first_unknown=start + int(doubtful[0]) if len(doubtful) else None,
        losses={"A": a.readings("loss").get("loss", []), "B": b.readings("loss", overlap.offset).get("loss", [])},
        agreement=_agreement(overlap, place),
    )
    if parting is None:
        return Difference(Comparison(None, [], notes + _left_out(overlap), runs=runs), [])
    pair = Pair(module=None, other=None, tensor=parting.column, verdict="diverges", note=parting.note)
    pair.phase = "backward" if parting.column == "gradients" else "forward"
    pair.step, pair.cause = start + place, None if len(doubtful) else next(iter(parting.causes), None)
    return Difference(Comparison(pair, [], notes, runs=runs), [])


def _extra_steps(overlap: Overlap) -> int:
    """How many more A has at the end."""
    return len(overlap.a.rows) - len(overlap.b.rows) - overlap.offset


def _after_last_step(overlap: Overlap) -> Parting | None:
    ours, theirs = overlap.a.final, overlap.b.final
    if not (overlap.count and ours and theirs) or _extra_steps(overlap) or ours == theirs:
        return None
    column = WEIGHTS[ours[0] == theirs[0]]
    note = f"{of_weights(overlap, overlap.count, column)} That was the last step."
    return Parting(overlap.count, column, note, ["weights"])


def _left_out(overlap: Overlap) -> list[str]:
    notes, extra = [], _extra_steps(overlap)
    if overlap.count and extra:
        notes.append(f"{'A' if extra > 0 else 'B'} goes on for {abs(extra):,} more steps, which were not compared.")
    elif overlap.count and not (overlap.a.final and overlap.b.final):
        notes.append("The weights were gone when the file was saved, so the last update was not compared.")
    for name, run in (("A", overlap.a), ("B", overlap.b)):
        if run.cut_short:
            notes.append(f"{name} may have run on after its last fingerprint.")
    if (drawn := numpy.asarray(overlap.drawn_unequal().any(0))).any():
        notes.append(f"Steps drew on the random state of {owners(drawn)}, which differs, to no effect.")
    return notes


def _agreement(overlap: Overlap, place: int) -> dict[str, list[Reading]]:
    """For each part: the worst of each run of steps, the step at `place`, and the last."""
    parts = {
        "data": DATA,
        "random state": ("random",),
        "weights": WEIGHTS,
        "loss": ("loss",),
        "gradients": ("gradients",),
    }
    states = {name: numpy.where(overlap.differs(*each), 2, overlap.unknown(*each)) for name, each in parts.items()}
    used = overlap.drawn_unequal().any(0)
    for rows in (overlap.ours, overlap.theirs):
        used |= (rows["random"][1:] != rows["random"][:-1]).any(0)
    states["random state"] = states["random state"][:, used].max(1, initial=0) | overlap.unknown("random").any(1)
    count, width, thinned = overlap.count, overlap.count // POINTS + 1, {}
    for name, state in states.items():
        places = {start + int(state[start : start + width].argmax()) for start in range(0, count, width)}
        places |= {each for each in (place, count - 1) if 0 <= each < count}
        thinned[name] = [(overlap.start + each, float(state[each])) for each in sorted(places)]
    return thinned
