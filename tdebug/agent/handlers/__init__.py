"""One function for each request, by subject. They run under `Quiet` on the paused thread, unless they are urgent."""

from tdebug.agent.handlers import (
    breakpoints,
    calls,
    editing,
    expressions,
    files,
    moving,
    overviews,
    rewinding,
    tensors,
    timeline,
)
from tdebug.agent.handlers.context import answer

__all__ = [
    "answer",
    "breakpoints",
    "calls",
    "editing",
    "expressions",
    "files",
    "moving",
    "overviews",
    "rewinding",
    "tensors",
    "timeline",
]
