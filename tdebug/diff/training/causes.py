"""Says what differed first, at the step where two runs part."""

from dataclasses import dataclass, field

import numpy

from tdebug.diff.training.overlap import DATA, RESULTS, WEIGHTS, Flags, Overlap, first_set
from tdebug.protocol.comparison import Cause
from tdebug.recording.steps import GENERATORS

_OWNERS = {"torch": "torch on the CPU", "device": "torch on the device", "numpy": "NumPy", "python": "Python"}
_SUBJECTS = {
    "inputs": "The model's inputs differ",
    "targets": "The loss's targets differ",
    "loss": "The loss differs",
    "gradients": "The gradients differ",
}


@dataclass
class Parting:
    place: int
    column: str
    note: str
    causes: list[Cause] = field(default_factory=list)  # Several if they came about together; none if it is not known.


def explain(overlap: Overlap, place: int) -> Parting:
    """`place` is the first with a difference that matters."""
    column = next(name for name in (*WEIGHTS, *DATA, *RESULTS) if overlap.differs(name)[place])
    unequal, drawn = overlap.differs("random")[: place + 1], overlap.drawn_unequal()[: place + 1]
    # A generator that was never alike may merely be unseeded, and used for something else or for nothing.
    drifted = unequal[place] & ~unequal.all(0)
    if column in WEIGHTS:
        parting = Parting(place, column, of_weights(overlap, place, column), ["weights"])
        parting.causes += ["data"] if overlap.differs(*DATA)[place] else []
        return _with_random(parting, drawn[place] | (unequal[place] & _is_torch() & (place == 0)))
    suspects = drifted if column in DATA else drifted & drawn[place]
    if suspects.any():
        began = min(place + 1 - first_set(~unequal[::-1, each]) for each in numpy.flatnonzero(suspects))
        when = f" at step {overlap.start + place:,}" if began < place else ""
        note = f"The random state of {owners(suspects)} differs. {_SUBJECTS[column]}{when}, with the same weights."
        return Parting(began, "random", note, ["random", "data"] if column in DATA and began == place else ["random"])
    if column in DATA:
        return _of_data(overlap, place, column)
    if drawn[place].any():
        note = f"{_SUBJECTS[column]}. The step drew on the random state of {owners(drawn[place])}, never yet alike."
        if (drawn[place] & ~drawn[:place].any(0)).any():
            return Parting(place, "random", note, ["random"])
        return Parting(place, column, f"{note} So did earlier steps, to no effect, so it may be the computation.")
    return _of_results(overlap, place, column)


def owners(generators: Flags) -> str:
    return " and ".join(_OWNERS[name] for name, chosen in zip(GENERATORS, generators) if chosen)


def _is_torch() -> Flags:
    return numpy.array([name == "torch" for name in GENERATORS])


def _with_random(parting: Parting, generators: Flags) -> Parting:
    if generators.any():
        parting.note += f" The random state of {owners(generators)} differs too."
        parting.causes.append("random")
    return parting


def of_weights(overlap: Overlap, place: int, column: str) -> str:
    if place == 0 and column == "buffers":
        return "The parameters are the same at the start, but not the buffers, such as BatchNorm's statistics."
    if place == 0:
        return "The parameters differ from the start, and neither run begins with any that the other had."
    step = overlap.start + place - 1
    note = f"The {column} differ after step {step:,}, in which no difference was seen."
    if column == "buffers":
        return f"{note} Look for a call in train mode between the steps, or code that writes to them."
    theirs = overlap.b.readings("lr", overlap.offset)
    for name, readings in overlap.a.readings("lr").items():
        rates = dict(readings).get(step), dict(theirs.get(name, [])).get(step)
        if None not in rates and rates[0] != rates[1]:
            return f"{note} Its learning rate was {rates[0]:.8g} in A and {rates[1]:.8g} in B."
    if overlap.offset:
        return f"{note} Check that the optimizer's state was restored."
    return f"{note} Look at the optimizer's settings and state, the clipping, and any code that writes to them."


def _of_data(overlap: Overlap, place: int, column: str) -> Parting:
    parting = Parting(place, column, f"{_SUBJECTS[column]}, with the same weights.", ["data"])
    unequal = overlap.differs("random")[place]
    if place == 0:  # What was drawn before the first step is not known.
        if (unequal & ~_is_torch()).any():
            parting.note += f" If it is drawn with {owners(unequal & ~_is_torch())}, seed that alike."
        return _with_random(parting, unequal & _is_torch() | overlap.drawn_unequal()[place])
    moved = [(rows["random"][place] != rows["random"][place - 1]) for rows in (overlap.ours, overlap.theirs)]
    return _with_random(parting, unequal & (moved[0] | moved[1]))


def _of_results(overlap: Overlap, place: int, column: str) -> Parting:
    subject = _SUBJECTS[column]
    unseen = [name for name in (*WEIGHTS, *DATA) if overlap.unknown(name)[place]]
    unseen += ["random state"] if overlap.unknown("random")[place].any() else []
    if unseen:
        return Parting(place, column, f"{subject}. There is no fingerprint of the {' or the '.join(unseen)}.")
    note = f"{subject}, with the same weights, data and random numbers."
    if column == "gradients":
        note += " They include what was not cleared, a scaler's scale and other ranks' shares."
    note += " Look for other code or settings, other hardware or threads, or a kernel that is not deterministic."
    return Parting(place, column, note, ["computation"])
