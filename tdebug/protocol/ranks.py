"""How a set of ranks is written."""

from collections.abc import Collection, Iterable
from itertools import groupby


def spans(ranks: Iterable[int]) -> list[str]:
    """Such as 0-30 and 32."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])]
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]


def named_ranks(ranks: Collection[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(spans(ranks))}"
