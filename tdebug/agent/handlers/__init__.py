"""One function for each request, by subject. They run under `Quiet` on the paused thread, unless they are urgent."""

from tdebug.agent.handlers import (
    breakpoints,
    calls,
    editing,
    expressions,
    files,
    meaning,
    moving,
    overviews,
    profile,
    rewinding,
    saliency,
    tensors,
    timeline,
    whatif,
)
from tdebug.agent.handlers.context import answer

__all__ = [
    "answer",
    "breakpoints",
    "calls",
    "editing",
    "expressions",
    "files",
    "meaning",
    "moving",
    "saliency",
    "whatif",
    "overviews",
    "profile",
    "rewinding",
    "tensors",
    "timeline",
]
