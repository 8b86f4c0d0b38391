"""What Tensor and Map share: choosing one of a call's tensors, and a slice of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from tdebug.client.connection import Connection
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import TensorInfo
from tdebug.protocol.views import CallDetail
from tdebug.ui.panes.base import Pane, Selection, Snapshot


class TensorChoice(NamedTuple):
    detail: CallDetail
    tensors: list[TensorInfo]  # The call's, and the pinned one.
    selection: Selection

    @property
    def shown(self) -> TensorInfo:
        return self.tensors[self.selection.shown]


@lru_cache(1)
def _describe(connection: Connection, revision: int, call: int | None, variables: bool, opened: bool) -> CallDetail:
    """The revision is only there as part of the cache's key."""
    return connection.ask(requests.Describe(call, variables, opened))


def choose_tensor(snapshot: Snapshot[Any]) -> TensorChoice:
    """On the worker: the selected call's tensors, and which of them to show."""
    selection, pinned, stop = snapshot.selection, snapshot.selection.pinned, snapshot.status.stop
    if selection.unreached:
        raise Refusal(f"{selection.unreached} has not been reached. Press u to run to it, or b to set a breakpoint.")
    try:
        detail = _describe(
            snapshot.connection, snapshot.status.revision, selection.call, selection.variables, selection.opened
        )
    except Refusal:
        if pinned is None:
            raise
        detail = CallDetail(call=-1, title="")
    tensors = list(detail.tensors)
    if pinned and not any(each.name == pinned.name for each in tensors):
        tensors.append(pinned)
    if not tensors:
        others = "  ".join([*detail.closed, *detail.others])
        raise Refusal(
            f"{detail.title} has no tensors here\n{others}" if detail.of_frame else "this call has no tensors"
        )
    names = tuple(each.name for each in tensors)
    wanted = [pinned.name if pinned else selection.preferred]
    if stop is not None and stop.phase == "backward" and stop.call == selection.call:
        wanted.append("grad_out")
    wanted.append(detail.newest)
    first_output = next((number for number, each in enumerate(tensors) if each.role == "out"), 0)
    shown = next((names.index(name) for name in wanted if name in names), first_output)
    return TensorChoice(detail, tensors, replace(selection, names=names, shown=shown))


@dataclass(frozen=True)
class Position:
    """An index into a tensor, and which of the axes that are not drawn the keys step along."""

    shape: tuple[int, ...] = ()
    index: tuple[int, ...] = ()
    hidden_axes: tuple[int, ...] = ()
    turn: int = 0

    @property
    def stepped_axis(self) -> int | None:
        return self.hidden_axes[self.turn % len(self.hidden_axes)] if self.hidden_axes else None

    def fitted(self, shape: tuple[int, ...]) -> "Position":
        """The index carries over to a tensor of the same rank."""
        index = self.index if len(shape) == len(self.shape) else (0,) * len(shape)
        return replace(self, shape=shape, index=tuple(max(0, min(at, size - 1)) for at, size in zip(index, shape)))

    def with_drawn_axes(self, axes: Sequence[int | None]) -> "Position":
        hidden = tuple(axis for axis, size in enumerate(self.shape) if axis not in axes and size > 1)
        return replace(self, hidden_axes=hidden)

    def moved(self, axis: int | None, step: int) -> "Position":
        index = tuple(at + step if each == axis else at for each, at in enumerate(self.index))
        return replace(self, index=index).fitted(self.shape)


def cycled_axes(axes: Sequence[int | None], role: int, rank: int, optional: bool) -> tuple[int | None, ...]:
    """Give one role (tiles, rows or columns) the next axis. A role that had that axis takes this one's old axis."""
    result, old = list(axes), axes[role]
    choices = [*range(rank), None] if optional else [*range(rank)]
    if old in choices:
        following = choices[choices.index(old) + 1 :] + choices
        new = next(axis for axis in following if old is not None or axis is None or axis != axes[-1])  # Keep columns.
        if new is not None and new in axes:
            result[axes.index(new)] = old
        result[role] = new
    return tuple(result)


@dataclass(frozen=True)
class SliceState:
    position: Position = Position()


State = TypeVar("State", bound=SliceState)


class SlicePane(Pane[State]):
    def action_step_tensor(self, step: int) -> None:
        self.host.selection = self.host.selection.of_tensor(self.host.selection.shown + step)

    def action_toggle_variables(self) -> None:
        self.host.selection = replace(self.host.selection, variables=not self.host.selection.variables)

    def action_toggle_containers(self) -> None:
        self.host.selection = replace(self.host.selection, opened=not self.host.selection.opened)

    def action_next_axis(self) -> None:
        position = self.state.position
        self.state = replace(self.state, position=replace(position, turn=position.turn + 1))

    def action_step_axis(self, step: int) -> None:
        self.move_along(self.state.position.stepped_axis, step)

    def move_along(self, axis: int | None, step: int) -> None:
        self.state = replace(self.state, position=self.state.position.moved(axis, step))
