"""What a rule is, and what it is given."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from tdebug.diagnosis.analysis.dataflow import DataflowIndex
from tdebug.diagnosis.experiments.rerun import Rerun, RerunChoice, choose_reruns
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.log import Recording


class Needs(Enum):
    """What a rule reads. It is run on whatever there is, and the runner reports what was lacking."""

    FAILURE = auto()  # Only the exception, if there was one.
    RESULTS = auto()  # The results of the root calls, which a watched run keeps too.
    OPS = auto()
    RERUNS = auto()  # The ops, and calling the model again. It is not run at all if its kind is ignored.


@dataclass
class Context:
    index: DataflowIndex
    offered_reruns: Sequence[Rerun]
    export: bool
    ignore: Sequence[str]
    found: list[Finding] = field(default_factory=list)  # By the rules that come before.

    @property
    def recording(self) -> Recording:
        return self.index.recording

    @cached_property
    def reruns(self) -> RerunChoice:
        return choose_reruns(self.index, self.offered_reruns)

    def for_each_rerun(self, experiment: Callable[[Rerun], Iterable[Finding]]) -> Iterator[Finding]:
        """Raises Refusal at the end if some root could not be called again, or the experiment refused it."""
        reason = self.reruns.left_out
        for rerun in self.reruns.safe:
            try:
                yield from experiment(rerun)
            except Refusal as refusal:
                reason = reason or str(refusal)
        if reason:
            raise Refusal(reason)

    def require_backward(self) -> None:
        passes = self.index.passes
        if not passes:
            raise Refusal("no backward pass is recorded" if self.index.finished else "no backward pass has run")
        if not all(backward.done for backward in passes):
            raise Refusal("the backward pass has not finished")


def always(context: Context, cause: Finding, finding: Finding) -> bool:
    return True


def if_downstream(context: Context, cause: Finding, finding: Finding) -> bool:
    return finding.call in context.index.fed_by(cause.call)


@dataclass(frozen=True)
class Rule:
    """One kind of finding. Its precedence is its place in `rules.RULES`.

    `check` raises Refusal, with the reason, if it cannot look to the end. What it has yielded by then stands.
    """

    kind: str
    check: Callable[[Context], Iterable[Finding]]
    needs: Needs = Needs.OPS
    causes: tuple[str, ...] = ()  # The kinds that it can explain, which are then folded under it.
    follows: Callable[[Context, Finding, Finding], bool] = always  # Whether such a cause does explain this finding.
    several_per_line: bool = False  # Whether different messages about one line are different faults.
