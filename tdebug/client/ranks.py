"""Where the ranks are, with those at the same place as one group, so that many stay readable."""

from collections.abc import Iterable
from typing import NamedTuple

from tdebug.client.connection import Connection
from tdebug.protocol.ranks import named_ranks
from tdebug.render import reports


class Place(NamedTuple):
    position: str
    details: tuple[str, ...] = ()
    mark: str = ""  # Its sign in the screen's top line.
    trouble: str = ""


def place_of(rank: Connection) -> Place:
    status = rank.status
    if rank.lost or rank.slow:  # What it last said may no longer be so.
        return Place("", mark=" lost" if rank.lost else " slow", trouble=rank.trouble)
    refused = " refused" if rank.trouble else ""
    stop = status.stop if status.state in ("paused", "exited") else None
    if stop is None:
        return Place(
            status.activity if status.state == "loading" else status.state, mark=refused or "…", trouble=rank.trouble
        )
    heading, finding = reports.stop_heading(stop, status.kind == "run"), stop.finding
    parts = heading.phase, heading.step, heading.history
    # The rank that made a NaN and those that received it can stop at one line. Only the first has an error.
    details = (*(part.plain for part in parts), f"{finding.severity}: {finding.kind}" if finding else "")
    mark = "!" if finding and finding.severity == "error" else "✗" if rank.ended else ""
    return Place(heading.position.plain, details, mark + refused, rank.trouble)


def by_place(ranks: Iterable[Connection]) -> dict[Place, list[Connection]]:
    groups: dict[Place, list[Connection]] = {}
    for rank in ranks:
        groups.setdefault(place_of(rank), []).append(rank)
    return groups


def named(ranks: list[Connection]) -> str:
    if ranks[1:] and all(rank.status.rank is None for rank in ranks):  # One on each machine, which started its ranks.
        return "the scripts"
    return named_ranks([rank.status.rank or 0 for rank in ranks])


def troubles(ranks: list[Connection]) -> list[str]:
    """A line for each group that is lost, slow or has refused. A program on its own says so in its replies."""
    groups: dict[str, list[Connection]] = {}
    for rank in ranks if ranks[1:] else ():
        groups.setdefault(rank.trouble, []).append(rank)
    return [f"{named(group)} {trouble}" for trouble, group in groups.items() if trouble]
