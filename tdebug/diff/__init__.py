"""Two recordings or checkpoints in, divergences out. Callers hold `Quiet`."""

from tdebug.diff.checkpoints import compare_checkpoints
from tdebug.diff.difference import Difference
from tdebug.diff.runs import compare_runs
from tdebug.diff.side import Side
from tdebug.diff.training.verdict import compare_steps

__all__ = ["Difference", "Side", "compare_checkpoints", "compare_runs", "compare_steps"]
