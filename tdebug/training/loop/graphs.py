"""Now and then, looks for a variable that holds the graphs of many finished steps."""

import bisect
import heapq
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from tdebug.diagnosis.rules.loop import graph_kept
from tdebug.engine.capture.graph import traced_node
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Pass
from tdebug.tensors import internals
from tdebug.training.loop.context import LoopContext, parameters_of
from tdebug.training.loop.holders import Holder, holders
from tdebug.training.loop.lines import LineTrace, script_line, user_frames

REMEMBERED_UPDATES = 512
NODES_PER_UPDATE = 48
TRACED_UPDATES = 12  # For which the line that adds to the holder is waited for.


class GraphObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._starts: deque[int] = deque(maxlen=REMEMBERED_UPDATES)  # Autograd's sequence number at each update.
        self._updates, self._next_search = 0, graph_kept.UPDATES + 2
        self._suspect: tuple[graph_kept.KeptGraphs, LineTrace, int] | None = None

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        self._updated()
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        if not self._context.optimizers:
            self._updated()
        return ()

    def script_ended(self) -> Iterable[Finding]:
        self._conclude()
        return ()

    def released(self) -> None:
        if self._suspect:
            self._suspect[1].stop()

    def _updated(self) -> None:
        number = internals.next_sequence_number()
        if self._starts and self._starts[-1] == number:  # A second optimizer, for the same graph.
            return
        self._starts.append(number)
        self._updates += 1
        if self._suspect and (self._suspect[1].found or self._updates >= self._suspect[2]):
            self._conclude()
        elif self._updates >= self._next_search and not self._suspect:
            self._next_search = self._updates + min(
                self._updates // 2 if self._updates < 64 else 3 * self._updates, 4096
            )
            self._search()

    def _search(self) -> None:
        starts = list(self._starts)
        pairs = sorted(self._context.optimizers.items(), key=lambda pair: pair[1].sequence_number)
        stepped = {id(each): record.sequence_number for optimizer, record in pairs for each in parameters_of(optimizer)}
        counted = [(_count_updates(holder, starts, stepped), holder) for holder in holders(list(user_frames()))]
        # Of several that reach the same graphs, the one with the fewest nodes of its own is the source.
        (updates, _), holder = max(counted, key=lambda pair: (pair[0][0], -pair[0][1]), default=((0, 0), None))
        # Each member of an ensemble may keep its latest loss.
        if holder and updates >= graph_kept.UPDATES + len(pairs[1:]):
            kept = graph_kept.KeptGraphs(holder.name, updates, holder.bounded, script_line())
            trace = LineTrace(lambda: max(map(internals.sequence_number, holder.nodes()), default=0))
            self._suspect, self._next_search = (kept, trace, self._updates + TRACED_UPDATES), 1 << 62

    def _conclude(self) -> None:
        if self._suspect:
            (kept, trace, _), self._suspect = self._suspect, None
            trace.stop()
            kept.line, kept.line_is_known = trace.found or kept.line, trace.found is not None
            self._context.findings.report(graph_kept.judge(kept))


def _count_updates(holder: Holder, starts: list[int], stepped: dict[int, int]) -> tuple[int, int]:
    """How many updates' graphs it holds, and how many nodes were visited. The oldest come first, along any chain.

    `stepped` has the sequence number of each parameter's latest update, by its id.
    """
    visits: Counter[int] = Counter()
    awaited, done = (
        set(),
        set(),
    )  # Updates with nodes that backward has yet to run, and with some that it has run or cannot.
    seen: dict[int, Any] = {}
    waiting: list[tuple[int, int]] = []

    def add(node: Any) -> None:
        if node is not None and type(node) is not internals.AccumulateGrad and id(node) not in seen:
            seen[id(node)] = node
            heapq.heappush(waiting, (internals.sequence_number(node), id(node)))

    for node in holder.nodes():
        add(node)
    while waiting:
        number, key = heapq.heappop(waiting)
        update, traced = bisect.bisect_right(starts, number), traced_node(seen[key])
        visits[update] += 1
        if traced and traced.flows:
            done.add(update)
        elif traced and traced.opaque:
            awaited.add(update)
        for parent, _ in seen[key].next_functions if visits[update] <= NODES_PER_UPDATE else ():
            if type(parent) is internals.AccumulateGrad and stepped.get(id(parent.variable), -1) > number:
                done.add(update)
            add(parent)
    # A graph that still awaits its backward pass, as an episode's does, is held for a reason.
    return len(visits.keys() - (awaited - done)), len(seen)
