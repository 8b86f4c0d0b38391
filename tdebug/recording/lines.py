"""The Python lines that ran, and what each did to its frame's variables."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from tdebug.protocol.views import Span
from tdebug.recording.values import Value

RETURNED = "<return>"  # Stands for a function's result among the variables that a line changes.


class Activation(Struct, kw_only=True, gc=False):
    """One run of a Python function, or of a script. Variables are frozen structures."""

    id: int
    function: str
    file: str
    line: int  # Where it is defined.
    call: int | None  # The module call that it ran in.
    caller: int | None  # The visit that called it.
    indirect: bool = False  # A library, such as a trainer, called it from outside the model.
    is_forward: bool = False  # Whether it is the `forward` of `call`.
    joined: bool = False  # It was already running when tracing began.
    variables: dict[str, Any] = {}  # As tracing found them.
    visits: list[int] = []
    done: bool = False


class Visit(Struct, kw_only=True, gc=False):
    """One pass over a statement. Its id is negative, so that one number can name either a call or a visit."""

    id: int
    activation: int
    line: int
    last_line: int
    position: int | None  # How many events came before it. None if the program could not have stopped at it.
    changes: dict[str, Any] = {}  # Also attributes that it assigned, such as `self.cache`.
    deleted: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()  # Those of `changes` that the statement itself names.
    calls: dict[int, Span | None] = {}  # Those that it made, each with its expression's place if Python knows that.
    op_lines: tuple[int, ...] = ()  # Those of its lines that made a tensor op.
    callees: list[int] = []
    ends_loop: bool = False  # A loop's own line is visited once more than its body.
    done: bool = False


class Lines:
    def __init__(self) -> None:
        self.activations: dict[int, Activation] = {}
        self.visits: dict[int, Visit] = {}
        self.cut_short = False  # Tracing stopped at its limit.
        self._visit_of: dict[int, Visit] = {}
        self._forward_of: dict[int, Activation] = {}
        self._names: dict[int, tuple[str, Visit]] = {}

    @property
    def why_cut_short(self) -> str:
        limit = f"only the first {len(self.visits):,} lines were followed; a breakpoint on a line follows more"
        return limit if self.cut_short else ""

    def add_activation(self, activation: Activation) -> None:
        self.activations[activation.id] = activation
        if activation.is_forward and activation.call is not None:
            self._forward_of.setdefault(activation.call, activation)

    def add_visit(self, visit: Visit) -> None:
        self.visits[visit.id] = visit
        self._visit_of.update(dict.fromkeys(visit.calls, visit))
        self.name_values(visit)

    def add_call(self, visit: Visit, call: int, span: Span | None) -> None:
        visit.calls[call], self._visit_of[call] = span, visit

    def name_values(self, visit: Visit) -> None:
        for name in visit.shown:
            if type(value := visit.changes[name]) is Value and name not in (RETURNED, "_"):
                self._names.setdefault(value.id, (name, visit))

    def name_of(self, value: Value) -> tuple[str, Visit] | None:
        """The first variable that it was assigned to, and the line that did so."""
        return self._names.get(value.id)

    def visit_of(self, call: int) -> Visit | None:
        return self._visit_of.get(call)

    def forward_of(self, call: int | None) -> Activation | None:
        return None if call is None else self._forward_of.get(call)

    def activation_of(self, visit: Visit) -> Activation:
        return self.activations[visit.activation]

    def stack(self, visit: Visit | None) -> Iterator[Visit]:
        """The visit and those that called it, innermost first."""
        while visit is not None:
            yield visit
            visit = self.visits.get(self.activation_of(visit).caller or 0)

    def variables(self, visit: Visit, ended: bool) -> dict[str, Any]:
        """As the line began, or once it had ended. Those that changed last come last."""
        activation = self.activation_of(visit)
        found = dict(activation.variables)
        for number in activation.visits[: activation.visits.index(visit.id) + ended]:
            earlier = self.visits[number]
            for name in (*earlier.deleted, *earlier.changes):
                found.pop(name, None)
            found |= {name: item for name, item in earlier.changes.items() if name.isidentifier()}
        return found
