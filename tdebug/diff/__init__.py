"""Two recordings in, divergences out. Callers hold `Quiet`."""

from tdebug.diff.alignment import Match, align
from tdebug.diff.difference import Difference
from tdebug.diff.gaps import measure, paired

__all__ = ["Difference", "Match", "align", "measure", "paired"]
