"""Two recordings in, divergences out. Callers hold `Quiet`."""

from tdebug.compare.alignment import Match, align
from tdebug.compare.difference import Difference
from tdebug.compare.gaps import measure, paired

__all__ = ["Difference", "Match", "align", "measure", "paired"]
