"""One pass over a recording, which every check shares."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch

from tdebug.diagnosis.dataflow import read
from tdebug.recording.gradients import gradient_of
from tdebug.recording.log import Call, Pass, Recording
from tdebug.recording.values import Value


@dataclass
class Weight:
    """A trainable parameter that a recorded call read."""

    root: str
    value: Value
    reader: Call  # The first.
    gradient: Value | None = None

    @cached_property
    def norm(self) -> float | None:
        """Of its gradient."""
        return norm_of(self.gradient)


class Survey:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.ops: list[Call] = []  # With the modules whose ops were not traced.
        self.modules: list[Call] = []
        self.root_of: dict[int, Call] = {}
        self.users: dict[int, list[Call]] = defaultdict(list)  # By the id of a value.
        self.reads: dict[int, list[Value]] = {}
        for call in recording.calls.values():
            self.root_of[call.id] = call if call.parent is None else self.root_of.get(call.parent, call)
            if call.kind == "module":
                self.modules.append(call)
            if call.kind == "op" or (call.kind == "module" and call.opaque):
                self.ops.append(call)
                self.reads[call.id] = [*call.inputs(), *(call.state or {}).values()]
                for value in self.reads[call.id]:
                    self.users[value.id].append(call)
        self.roots = [call for call in self.modules if call.parent is None]
        self.passes = [this for this in recording.passes if not this.adhoc]
        # Only an opened model has an end. Of a script, more is always to come.
        self.finished = any(event.phase == "done" for event in recording.events[-1:])
        self.losses = [
            loss for loss in (*(this.loss for this in self.passes if not this.guessed), recording.loss) if loss
        ]

    def scaled(self, this: Pass) -> bool:
        """Whether GradScaler multiplied the loss, in which case gradients are meant to be huge, and may overflow."""
        maker = self.recording.get(this.loss.producer) if this.loss else None
        return maker is not None and maker.scales_loss

    @cached_property
    def weights(self) -> dict[tuple[str, str], Weight]:
        """By root and name, in the order of their first use, each with its latest gradient."""
        found: dict[tuple[str, str], Weight] = {}
        seen: set[int] = set()
        for op in self.ops:
            for value in self.reads[op.id]:
                if value.name and value.id not in seen and op.module and self.is_leaf(value):
                    seen.add(value.id)
                    weight = found.setdefault((op.module.root, value.name), Weight(op.module.root, value, op))
                    weight.gradient = self.gradient(value) or weight.gradient
        return found

    def is_leaf(self, value: Value) -> bool:
        node = self.recording.nodes.get(value.edge[0]) if value.edge else None
        return node is not None and node.leaf is not None

    def weight(self, op: Call, value: Value) -> Weight | None:
        return self.weights.get((op.module.root, value.name)) if value.name and op.module else None

    def gradient(self, value: Value) -> Value | None:
        """From the run's own passes, even while `backward EXPR` shows another."""
        aside, self.recording.adhoc_pass = self.recording.adhoc_pass, None
        try:
            return gradient_of(self.recording, value)
        finally:
            self.recording.adhoc_pass = aside


def norm_of(value: Value | None) -> float | None:
    """None if it is unknown or not finite."""
    if value is None:
        return None
    if value.stats is None and value.layout.dtype == "float32" and (tensor := read(value)) is not None:
        quick = float(torch.linalg.vector_norm(tensor))
        if 1e-15 < quick < math.inf:  # Outside this range its squares leave float32.
            return quick
    stats = value.summary()
    return stats.norm if stats and stats.finite else None


def in_library(file: str | None) -> bool:
    """Installed code, where an oddity is seldom the user's to mend."""
    return file is not None and "-packages" in file and "sample_models" not in file
