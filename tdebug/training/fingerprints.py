"""For `run --save`: takes the fingerprints of each step, by which `diff` finds where two runs part."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.engine import WATCHED_STEP_LIMIT, Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Finding
from tdebug.recording.gradients import node_of, was_reached
from tdebug.recording.log import Call, Pass, Recording
from tdebug.recording.steps import GENERATORS, ROW, UNKNOWN
from tdebug.recording.structure import tensors_in
from tdebug.recording.tdb import schema
from tdebug.recording.values import Value
from tdebug.tensors import devices, internals
from tdebug.tensors.fingerprint import digest, fingerprint
from tdebug.tensors.generators import RngState
from tdebug.training.readings import Readings, gradients_of, unscaled_loss

STEP_LIMIT = 1 << 21
ROOT_LIMIT = 1024
Scalars = list[Tensor] | None  # None if they could not be taken.


@dataclass
class _Root:
    """A call of a model, as it began."""

    call: Call
    tree: ModuleTree
    parameters: Scalars
    buffers: Scalars
    inputs: Scalars
    random: list[int]


class Fingerprints(Observer):
    """The rows go to a nameless file, so memory does not grow. Any thread may call `as_saved`."""

    def __init__(self, engine: Engine, readings: Readings) -> None:
        self._engine, self._readings = engine, readings
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts as long as this does.
        weakref.finalize(self, self._file.close).atexit = False
        self._count = 0  # Of the rows.
        self._roots: dict[int, _Root] = {}
        self._weights: dict[object, tuple[Scalars, Scalars]] = {}  # Since the latest step or update.
        self._trees: list[ModuleTree] = []  # Those of the latest step.
        self._final: tuple[int, int] | None = None

    def root_began(self, call: Call, tree: ModuleTree) -> None:
        if not (call.grad_enabled and tree.parameters):
            return
        key = tree, call.training  # An evaluation may have swapped averaged weights in.
        if key not in self._weights:
            self._weights[key] = _weights_of(tree)
        active, snapshot = self._engine.threads.state.stack[-1], self._engine.snapshots.of(call)
        # One by one, so that it does not matter which of them are on a device.
        pairs = zip(tensors_in((active.args, active.kwargs)), call.inputs())
        given = [tensor for tensor, value in pairs if not _is_computed(self._engine.recording, value)]
        inputs = _joined(_all(partial(list, [tensor])) for tensor in given)
        random = _generators(snapshot.rng if snapshot else RngState())
        self._roots[call.id] = _Root(call, tree, *self._weights[key], inputs, random)
        if len(self._roots) > ROOT_LIMIT:
            del self._roots[next(iter(self._roots))]

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        self._weights = {}
        return ()

    def step_began(self) -> None:
        oldest, calls = self._engine.loop.step - WATCHED_STEP_LIMIT, self._engine.recording.calls
        self._roots = {key: root for key, root in self._roots.items() if key in calls and root.call.step >= oldest}
        self._weights = {}

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        engine, step = self._engine, self._engine.loop.step
        if step >= STEP_LIMIT:
            return ()
        known = [root for root in self._roots.values() if root.call.id in engine.recording.calls]
        reached = {root.call.id: root for root in known if was_reached(engine.recording, root.call, backward_pass)}
        # A call in eval mode that backward did not reach is an evaluation, which one run may have and the other not.
        roots = [root for root in known if root.call.id in reached or (root.call.step == step and root.call.training)]
        firsts = {root.tree: root for root in reversed(roots)}
        self._trees = list(dict.fromkeys(root.tree for root in roots))
        trained = [each for tree in dict.fromkeys(root.tree for root in reached.values()) for each in tree.parameters]
        leaves = trained or engine.recorder.leaves()
        columns = {
            "parameters": _joined(firsts[tree].parameters for tree in self._trees) if roots else _all(lambda: leaves),
            "buffers": _joined(firsts[tree].buffers for tree in self._trees),
            "inputs": _joined(root.inputs for root in roots) if len(self._roots) < ROOT_LIMIT else None,
            "gradients": _all(lambda: gradients_of(leaves)),
        }
        if not leaves:  # Nothing was seen, which is no proof of a match.
            columns = dict.fromkeys(columns)
        row = numpy.zeros((), ROW)
        if roots:
            row["random"] = roots[0].random
            row["drawn"] = row["random"] != _generators(RngState())
        loss, _ = unscaled_loss(engine, backward_pass)
        targets = None if loss is None else _targets(engine.recording, loss, [root.call for root in roots])
        self._send(step, row, columns, {"loss": None if loss is None else [loss], "targets": targets})
        return ()

    def _send(self, step: int, row: Any, columns: dict[str, Scalars], values: dict[str, list[Value] | None]) -> None:
        """A value that is on its way to the host is read when the scalars, which follow it, have arrived."""
        parts: dict[str, list[Scalars | devices.HostCopy]] = {name: [column] for name, column in columns.items()}
        for name, given in values.items():
            parts[name] = [None] if given is None else [value.transfer or _of_value(value) for value in given]

        def arrived(numbers: list[float]) -> None:
            remaining = iter(numbers)
            for name, pieces in parts.items():
                found = [
                    [next(remaining) for _ in each] if isinstance(each, list) else _of_copy(each) for each in pieces
                ]
                row[name] = UNKNOWN if None in found else digest([number for each in found for number in each or ()])
            with suppress(OSError):  # The disk is full, and the step stays unknown.
                os.pwrite(self._file.fileno(), row.tobytes(), step * ROW.itemsize)
                self._count = step + 1

        scalars = [one for pieces in parts.values() for each in pieces if isinstance(each, list) for one in each]
        self._readings.collect(scalars, arrived)

    def finish(self) -> None:
        """The script has ended. Take the weights that its last update left, if its models are still alive."""
        weights = [_weights_of(tree) for tree in self._trees]
        parameters, buffers = (_joined(each[place] for each in weights) for place in (0, 1))
        if weights and parameters is not None and buffers is not None:
            with suppress(Refusal):  # The device has failed.
                self._final = digest(devices.read_numbers(parameters)), digest(devices.read_numbers(buffers))

    def as_saved(self) -> schema.Fingerprints:
        rows = os.pread(self._file.fileno(), self._count * ROW.itemsize, 0)
        loop = self._engine.loop
        return schema.Fingerprints(rows, self._final, cut_short=self._count < loop.step + loop.step_finished)


def _all(tensors: Callable[[], Iterable[Tensor]]) -> Scalars:
    with suppress(Refusal), devices.errors_as_refusals():  # One cannot be read, or the device is full.
        return fingerprint(tensors())
    return None


def _of_value(value: Value) -> Scalars:
    return _all(lambda: [value.read()])


def _of_copy(copy: devices.HostCopy | None) -> list[float] | None:
    return [*map(float, fingerprint([copy.tensor]))] if copy and copy.has_arrived() else None


def _joined(parts: Iterable[Scalars]) -> Scalars:
    listed = list(parts)
    return None if None in listed else [scalar for part in listed for scalar in part or ()]


def _weights_of(tree: ModuleTree) -> tuple[Scalars, Scalars]:
    if (root := tree.root()) is None:
        return None, None
    parameters, buffers = internals.stored_tensors(root)
    return _all(lambda: parameters), _all(lambda: buffers)


def _generators(state: RngState) -> list[int]:
    checksums = state.checksums()
    return [checksums[name] or 1 for name in GENERATORS]


def _is_computed(recording: Recording, value: Value) -> bool:
    """Whether autograd says so."""
    return value.edge is not None and not ((node := node_of(recording, value)) and node.leaf)


def _targets(recording: Recording, loss: Value, models: list[Call]) -> list[Value] | None:
    """The operands that join the models' results on the way to the loss. None if some of that was not traced.

    How a target was made is left out, as one run may have traced that and the other not.
    """
    ours, ops, waiting = {call.id for call in models}, dict[int, Call](), [loss]
    first, derived = min(ours, default=0), set[int]()
    for value in waiting:
        op = recording.get(value.producer)
        top = list(recording.stack(op))[-1] if op else None
        if top and top.id in ours:
            derived.add(value.id)
        elif op and op.kind == "op" and op.opaque:  # A compiled function, whose operands were not seen.
            return None
        elif op and top and top.id >= first and (top.kind == "op" or top.grad_enabled):
            waiting += [] if op.id in ops else op.inputs()
            ops[op.id] = op
        elif _is_computed(recording, value):
            return None
    targets: dict[int, Value] = {}
    computed: set[int | None] = set()  # The ops that depend on a model or a weight.
    for number, op in sorted(ops.items()):
        given = [each for each in op.inputs() if not (each.edge or each.id in derived or each.producer in computed)]
        if len(given) < len(op.inputs()):
            computed.add(number)
            targets |= {each.id: each for each in given}
    return list(targets.values())
