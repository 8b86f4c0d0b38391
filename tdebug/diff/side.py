"""One of the two runs that are compared."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from tdebug.recording.log import Recording
from tdebug.recording.values import Value
from tdebug.tensors import devices


class Side:
    def __init__(
        self, recording: Recording, weights: dict[str, Value] | None = None, tf32: Collection[str] = devices.ALL_TF32
    ) -> None:
        """`weights` are those before the run, by name. `tf32` is from `devices.allowed_tf32`, if that is known."""
        self.recording, self.tf32 = recording, tf32
        self.weights = weights or _recorded_weights(recording)

    @cached_property
    def node_names(self) -> dict[int | None, list[str]]:
        """The names of the autograd nodes, by the call that made them."""
        names = defaultdict(list)
        for node in self.recording.nodes.values():
            names[node.call].append(node.name)
        return dict(names)

    @cached_property
    def parameter_names(self) -> set[str]:
        return {name for model in self.recording.models for name in model.parameters}

    @cached_property
    def module_classes(self) -> dict[str, str]:
        """By path, for the modules that were never called too."""
        return {module.path: module.classes[0] for model in self.recording.models for module in model.modules}


def _recorded_weights(recording: Recording) -> dict[str, Value]:
    """The parameters and buffers as the run first found them."""
    found: dict[str, Value] = {}
    for call in recording.calls.values():
        for value in (call.state or {}).values():
            found.setdefault(value.name, value)
    return {name: value for model in recording.models for name, value in model.parameters.items()} | found
