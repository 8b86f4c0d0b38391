"""Keeps a very deep graph from overflowing the stack when it is freed.

Torch frees a chain of nodes in a loop, but recursively once Python has seen them. So every so often a node is held by
an anchor that the nodes after it share, and anchors are let go of in a loop.
"""

import threading
from typing import Any

SPACING = 1024
_KEY = "tdebug anchor"


class _Freeing(threading.local):
    def __init__(self) -> None:
        self.waiting: list[Any] = []
        self.busy = False


class _Anchor:
    _freeing = _Freeing()

    def __init__(self, function: Any) -> None:
        self._function = function

    def __del__(self) -> None:
        freeing = self._freeing
        freeing.waiting.append(self._function)
        self._function = None
        if not freeing.busy:
            freeing.busy = True
            while freeing.waiting:
                freeing.waiting.pop()
            freeing.busy = False


def anchor(function: Any, parents: Any) -> None:
    """Call this for each new node, with its `next_functions`."""
    height, held, deepest = 0, None, None
    for parent, _ in parents:
        if parent is not None and (found := parent.metadata.get(_KEY)) and found[0] > height:
            (height, held), deepest = found, parent
    function.metadata[_KEY] = height + 1, _Anchor(deepest) if height and not height % SPACING else held
