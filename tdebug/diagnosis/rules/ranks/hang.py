"""hang: a rank has waited in a collective for longer than the script's own timeout."""

from collections.abc import Mapping

from msgspec import Struct

from tdebug.diagnosis.loop_rule import Line, LoopRule
from tdebug.diagnosis.messages import listing
from tdebug.protocol.ranks import named_ranks
from tdebug.protocol.views import Finding

RULE = LoopRule("hang", updates=0)
HINT = (
    "Every rank must make the same collectives, in the same order. Look for a branch on the rank or on the data, "
    "or for ranks with different numbers of batches. stacks shows every thread."
)


class Place(Struct, frozen=True):
    """Where a rank is that has begun no collective for some time."""

    collective: str | None  # The one that it waits in.
    line: Line
    step: int
    count: int  # The collectives that it has begun in the default group.
    ended: bool = False


def judge(rank: int, places: Mapping[int, Place | None], timeout: float) -> Finding:
    groups: dict[Place | None, list[int]] = {}
    for other, place in sorted(places.items(), key=lambda item: (item[0] != rank, item[0])):
        groups.setdefault(place, []).append(other)
    said = [_describe(sorted(ranks), place) for place, ranks in groups.items()]
    own = places[rank]
    assert own is not None
    message = f"A collective has outlasted the script's timeout of {timeout:g} s: {listing(said, 6)}."
    finding = RULE.finding("error", own.line, None, message, HINT, said[5:] if len(said) > 6 else [])
    finding.step, finding.rank = own.step, rank
    return finding


def _describe(ranks: list[int], place: Place | None) -> str:
    who, several = named_ranks(ranks), len(ranks) > 1
    if place is None:
        return f"{who} did not say where {'they are' if several else 'it is'}"
    if place.ended:
        return f"{who} {'have' if several else 'has'} reached the end of the script"
    doing = (
        f"{'wait' if several else 'waits'} in {place.collective}" if place.collective else "are" if several else "is"
    )
    return f"{who} {doing} at {place.line} (step {place.step:,})"
