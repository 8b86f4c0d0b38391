"""One side of a diff, the donor, gives its inputs, weights and random state to the other, the receiver."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tdebug.agent.session import Session
from tdebug.agent.targets.diff.provenance import Provenance
from tdebug.agent.targets.diff.weight_sharing import (
    CopyResult,
    Partners,
    copy_weights,
    equal_partners,
    read_partner,
    reordered,
    weights_of,
)
from tdebug.agent.targets.model import as_module, run_model
from tdebug.diff import Side
from tdebug.diff.alignment import align
from tdebug.diff.deviation import measure, pair_tensors
from tdebug.diff.relations import same_elements
from tdebug.diff.weight_pairs import pair_by_calls, pair_by_name
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.loading import Loaded, float_dtype, load, run_setup, some, user_code
from tdebug.protocol.comparison import WeightReport
from tdebug.protocol.options import LoadOptions
from tdebug.recording import tdb
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import rebuild, tensors_in, values_in
from tdebug.recording.values import Value
from tdebug.tensors.generators import RngState
from tdebug.tensors.internals import Quiet
from tdebug.tensors.layout import is_ordinary

SideName = Literal["A", "B"]


def starting_tensors(loaded: Loaded) -> dict[str, Tensor]:
    """The extras of a side's file. They are taken before the run, which may overwrite them."""
    tensors = {f"input/{key}": tensor.detach().clone() for key, tensor in _inputs(loaded).items()}
    for name, tensor in weights_of(as_module(loaded.model)).items():
        tensors[f"weight/{name}"] = tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
    return tensors | RngState().as_tensors()


def extras(saved: tdb.Saved, prefix: str) -> dict[str, Value]:
    return {name.removeprefix(prefix): value for name, value in saved.extras.items() if name.startswith(prefix)}


class Receiver:
    def __init__(self, session: Session, name: SideName, donor: tdb.Saved) -> None:
        launch = session.launch
        assert launch.diff is not None and launch.options is not None
        self._session, self._options_of_a, self._diff = session, launch.options, launch.diff
        self._name, self._donor_name = name, "A" if name == "B" else "B"
        self._donor, self._sources = donor, Side(donor.recording, extras(donor, "weight/")).weights
        self._shared: Partners = {}
        self.weights = WeightReport(receiver=name)
        self.notes: list[str] = []

    def load(self, options: LoadOptions, report: Callable[[str], None]) -> Loaded:
        """`--setup` that only this side has runs after the weights are copied, which would otherwise undo it."""
        shares_weights = self._diff.weights_of != "each"
        common = len(self._options_of_a.setup if shares_weights else options.setup)
        provenance = self._new_provenance()
        loaded = load(replace(options, setup=options.setup[:common]), report, provenance)
        report(f"taking the inputs and weights of {self._donor_name}")
        loaded = self._take_inputs(loaded)
        if shares_weights:
            self._take_weights(loaded, provenance)
        if options.setup[common:]:
            report("running its --setup")
            self._run_own_setup(loaded, replace(options, setup=options.setup[common:]))
        self.weights.shared = list(self._shared)
        self.weights.replaced = [name for name in self.weights.replaced if name in self._shared]
        if self._diff.other.seed != self._options_of_a.seed:
            self.notes.append("Each side has its own seed, as --against asks.")
        elif not self._restore_generators():
            self.notes.append(
                f"{self._donor_name} has no usable state of the random generators, so dropout may differ."
            )
        return loaded

    def _new_provenance(self) -> Provenance | None:
        return None if self._diff.weights_of else Provenance()

    def _restore_generators(self) -> bool:
        states = {f"random/{name}": value.read() for name, value in extras(self._donor, "random/").items()}
        if state := RngState.from_tensors(states):
            state.restore()
        return state is not None

    def _take_inputs(self, loaded: Loaded) -> Loaded:
        if self._diff.own_inputs:
            self.notes.append("Each side has its own inputs, as --against asks.")
            return loaded
        root, targets = _root_call(self._donor.recording), _inputs(loaded)
        sources = extras(self._donor, "input/") or (_by_position(root.args, root.kwargs, values_in) if root else {})
        if len(sources) == len(targets) and sources.keys() != targets.keys():  # They are passed in another way.
            sources = dict(zip(targets, sources.values()))
        copies, problems = {}, []
        for number, (key, tensor) in enumerate(targets.items(), 1):
            if why := _why_unfit(tensor, sources.get(key), self._donor_name):
                problems.append(f"input {number} ({why})")
            else:
                copy = torch.empty_like(tensor, requires_grad=False).copy_(sources[key].read().to(tensor.dtype))
                copies[id(tensor)] = copy.requires_grad_(tensor.requires_grad)
        if problems:
            self.notes.append(f"{self._name} keeps its own {some(problems)}.")
        else:
            self.notes.append(f"Both have the inputs of {self._donor_name}.")
        args, kwargs = rebuild((loaded.args, loaded.kwargs), lambda tensor: copies.get(id(tensor), tensor))
        return dataclasses.replace(loaded, args=args, kwargs=kwargs)

    def _take_weights(self, loaded: Loaded, provenance: Provenance | None) -> None:
        model = as_module(loaded.model)
        weights = weights_of(model)
        targets = self._merely_initialised(model, weights, provenance)
        if not targets:
            return
        partners = self._pair_weights(loaded, weights, targets)
        if provenance:
            for name in list(reordered(partners, self._sources, targets)):
                if isinstance(targets.pop(name), nn.Parameter):
                    self.weights.loaded.append(name)
        self._note_copy(copy_weights(partners, self._sources, targets), targets)

    def _merely_initialised(
        self, model: nn.Module, weights: dict[str, Tensor], provenance: Provenance | None
    ) -> dict[str, Tensor]:
        """With no provenance, every weight counts as such."""
        if provenance is None:
            return weights
        loaded = provenance.loaded_weights(model, weights)
        self.weights.loaded += [name for name, t in weights.items() if name in loaded and isinstance(t, nn.Parameter)]
        return {name: t for name, t in weights.items() if name not in loaded and not provenance.is_computed_buffer(t)}

    def _note_copy(self, result: CopyResult, targets: dict[str, Tensor]) -> None:
        self._shared |= result.copied
        self.weights.replaced += result.replaced
        if result.copied:
            renamed = sum(partner.name != name for name, partner in result.copied.items())
            guess = f", {renamed} of them matched under other names" if renamed else ""
            why = "as --weights-of asks" if self._diff.weights_of else "in place of those that it had only initialised"
            self.notes.append(f"{self._name} has {len(result.copied)} weights of {self._donor_name}{guess}, {why}.")
        if buffers := [name for name in result.replaced if not isinstance(targets[name], nn.Parameter)]:
            self.notes.append(f"That replaced buffers that differed in {self._name}: {some(buffers)}.")
        if reasons := [f"{name} ({why})" for name, why in result.not_copied.items()]:
            self.notes.append(f"{self._name} keeps its own {some(reasons)}.")

    def _pair_weights(self, loaded: Loaded, weights: dict[str, Tensor], targets: dict[str, Tensor]) -> Partners:
        """By name if every name and shape fits. Otherwise the model is run, to pair its calls with the donor's."""
        source_shapes = {name: value.layout.shape for name, value in self._sources.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        by_name = pair_by_name(self._sources, weights)
        if shapes.items() <= source_shapes.items() and not self._diff.renames:
            return by_name
        donor, trial = self._donor.recording, self._run_forward(loaded)
        if trial.failure:
            return by_name
        with Quiet():
            if self._name == "B":
                calls = align(donor, trial, self._diff.renames, by_weights=False).call_pairs()
            else:
                calls = [(b, a) for a, b in align(trial, donor, self._diff.renames, by_weights=False).call_pairs()]
            by_calls = pair_by_calls(calls, (donor, trial), (source_shapes, shapes))
            by_elements = by_calls | equal_partners(self._sources, targets)
        if by_elements == by_calls or self._diff.renames:
            return by_calls
        # Some weights equal the donor's already, but not those that the calls suggest. The output tells which is right.
        return min(by_elements, by_calls, key=lambda partners: self._output_error(loaded, partners, targets))

    def _output_error(self, loaded: Loaded, partners: Partners, targets: dict[str, Tensor]) -> float:
        """The model's own weights are put back afterwards."""
        before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in targets.items()}
        copy_weights(partners, self._sources, targets)
        roots = _root_call(self._donor.recording), _root_call(self._run_forward(loaded))
        theirs, ours = ([(str(n), value) for n, value in enumerate(root.outputs() if root else [])] for root in roots)
        with Quiet():
            error = max((measure(a, b).relative for _, a, b in pair_tensors(theirs, ours)), default=0.0)
            for name, tensor in before.items():
                targets[name].copy_(tensor)
        return error

    def _run_forward(self, loaded: Loaded) -> Recording:
        """It leaves no change in the model or its inputs."""
        guard = ModuleStateGuard()
        guard.cover(as_module(loaded.model))
        args, kwargs = rebuild((loaded.args, loaded.kwargs), torch.clone)
        self._restore_generators()
        try:
            run_model(self._session, dataclasses.replace(loaded, args=args, kwargs=kwargs), backward=False)
            return self._session.recording
        finally:
            self._session.run.release()
            guard.restore()

    def _run_own_setup(self, loaded: Loaded, options: LoadOptions) -> None:
        """Modules that it makes get the donor's weights by name."""
        old_modules, provenance = set(as_module(loaded.model).modules()), self._new_provenance()
        with provenance or nullcontext():
            loaded.model = run_setup(options.setup, loaded.model, loaded.namespace)
            model = as_module(loaded.model)
            with user_code("Applying --device and --dtype"):
                model.to(options.device, float_dtype("--dtype", options.dtype))
        self.notes.append(f"The --setup of {self._name} alone ran after that.")
        weights = weights_of(model)
        self._shared = {
            name: partner
            for name, partner in self._shared.items()
            if name in weights and same_elements(read_partner(self._sources, partner), weights[name].detach())
        }
        new_paths = {path for path, module in model.named_modules() if module not in old_modules}
        new_weights = {name: tensor for name, tensor in weights.items() if name.rpartition(".")[0] in new_paths}
        targets = self._merely_initialised(model, new_weights, provenance)
        self._note_copy(copy_weights(pair_by_name(self._sources, targets), self._sources, targets), targets)


def _inputs(loaded: Loaded) -> dict[str, Tensor]:
    return _by_position(loaded.args, loaded.kwargs, tensors_in)


def _by_position(args: Any, kwargs: Any, find: Callable[[Any], list[Any]]) -> dict[str, Any]:
    """Each key is an argument's number or name, and then the tensor's number within that argument."""
    parts = [*enumerate(args), *(kwargs or {}).items()]
    return {f"{key}.{number}": found for key, part in parts for number, found in enumerate(find(part))}


def _root_call(recording: Recording) -> Call | None:
    return next((call for call in map(recording.get, recording.top_level) if call and call.kind == "module"), None)


def _why_unfit(tensor: Tensor, source: Value | None, donor: str) -> str:
    if source is None:
        return f"{donor} has none like it"
    if not is_ordinary(tensor) or source.layout.kind:
        return "not a plain tensor"
    if source.layout.shape != tensor.shape:
        return f"its shape is {list(tensor.shape)}, against {list(source.layout.shape)}"
    if source.layout.floating != (tensor.is_floating_point() or tensor.is_complex()):
        return f"it is {source.layout.dtype} in {donor}"
    return f"in {donor}, {why}" if (why := source.missing()) else ""
