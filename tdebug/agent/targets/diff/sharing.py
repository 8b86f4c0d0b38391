"""Gives one side of a diff the inputs, weights and random state of the other, and says what it could not."""

from collections.abc import Callable
from dataclasses import replace as changed
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tdebug.agent.session import Session
from tdebug.agent.targets.diff import weights
from tdebug.agent.targets.model import as_module, run_model
from tdebug.diff import align, measure, paired
from tdebug.engine.capture.state_guard import ModuleStateGuard
from tdebug.loading import Loaded, float_dtype, load, some, user_code
from tdebug.protocol.options import LoadOptions
from tdebug.recording import tdb
from tdebug.recording.log import Call, Recording
from tdebug.recording.structure import rebuild, tensors_in, values_in
from tdebug.recording.values import Value
from tdebug.tensors.devices import RngState
from tdebug.tensors.internals import Quiet
from tdebug.tensors.layout import is_ordinary


def starting_point(loaded: Loaded) -> dict[str, Tensor]:
    """What the other side needs, taken now, as the run may overwrite it and the recording evict it."""
    start = {f"input/{name}": tensor.detach().clone() for name, tensor in _inputs(loaded).items()}
    for name, tensor in weights.own_tensors(as_module(loaded.model)).items():
        start[f"weight/{name}"] = tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
    return start


def _inputs(loaded: Loaded) -> dict[str, Tensor]:
    return _by_place(loaded.args, loaded.kwargs, tensors_in)


def _by_place(args: Any, kwargs: Any, find: Callable[[Any], list[Any]]) -> dict[str, Any]:
    parts = [*enumerate(args), *(kwargs or {}).items()]
    return {f"{key}.{number}": found for key, part in parts for number, found in enumerate(find(part))}


def _root(recording: Recording) -> Call | None:
    return next((call for call in map(recording.get, recording.top_level) if call and call.kind == "module"), None)


class Follower:
    def __init__(self, session: Session, name: str, lead: tdb.Saved) -> None:
        assert session.launch.diff is not None
        self._session, self._diff, self._lead = session, session.launch.diff, lead
        self._name, self._other = name, "A" if name == "B" else "B"
        self.notes: list[str] = []

    def load(self, options: LoadOptions, report: Callable[[str], None]) -> Loaded:
        """`--setup` that only this side has runs after the weights are copied, which would otherwise undo it."""
        assert self._session.launch.options is not None
        common = len(options.setup if self._diff.own_weights else self._session.launch.options.setup)
        loaded = load(replace(options, setup=options.setup[:common]), report)
        report(f"taking the inputs and weights of {self._other}")
        loaded = self._take_inputs(loaded)
        if self._diff.own_weights:
            self.notes.append("Each side has its own weights, as --against asks.")
        else:
            self._take_weights(loaded)
        if options.setup[common:]:
            report("running its --setup")
            self._set_up(loaded, options, options.setup[common:])
        assert self._session.launch.options is not None
        if self._diff.other.seed != self._session.launch.options.seed:
            self.notes.append("Each side has its own seed, as --against asks.")
        elif not self._restore_generators():
            self.notes.append(f"{self._other} has no usable state of the random generators, so dropout may differ.")
        return loaded

    def _restore_generators(self) -> bool:
        states = {name: value.read() for name, value in self._lead.extras.items() if name.startswith("random/")}
        if state := RngState.from_tensors(states):
            state.restore()
        return state is not None

    def _extras(self, prefix: str) -> dict[str, Value]:
        return {name.removeprefix(prefix): v for name, v in self._lead.extras.items() if name.startswith(prefix)}

    def _take_inputs(self, loaded: Loaded) -> Loaded:
        if self._diff.own_inputs:
            self.notes.append("Each side has its own inputs, as --against asks.")
            return loaded
        root, ours = _root(self._lead.recording), _inputs(loaded)
        theirs = self._extras("input/") or (_by_place(root.args, root.kwargs, values_in) if root else {})
        sources = (
            theirs if theirs.keys() >= ours.keys() or len(theirs) != len(ours) else dict(zip(ours, theirs.values()))
        )
        taken, problems = {}, []
        for number, (key, tensor) in enumerate(ours.items(), 1):
            if why := _unfit(tensor, sources.get(key), self._other):
                problems.append(f"input {number} ({why})")
            else:
                copy = torch.empty_like(tensor, requires_grad=False).copy_(sources[key].read())
                taken[id(tensor)] = copy.requires_grad_(tensor.requires_grad)
        self.notes.append(
            f"{self._name} keeps its own {some(problems)}." if problems else f"Both have the inputs of {self._other}."
        )
        args, kwargs = rebuild((loaded.args, loaded.kwargs), lambda tensor: taken.get(id(tensor), tensor))
        return changed(loaded, args=args, kwargs=kwargs)

    def _sources(self) -> dict[str, Value]:
        return self._extras("weight/") or weights.recorded_tensors(self._lead.recording)

    def _take_weights(self, loaded: Loaded) -> None:
        sources, targets = self._sources(), weights.own_tensors(as_module(loaded.model))
        if not targets:
            return
        plan = {name: weights.Source(name) for name in targets if name in sources}
        same_names = sources.keys() >= targets.keys() and not self._diff.renames
        if not same_names or any(sources[name].layout.shape != targets[name].shape for name in plan):
            plan = self._plan_by_calls(loaded, sources, targets) or plan
        self.notes += weights.copy(plan, sources, targets, self._name, self._other)

    def _plan_by_calls(self, loaded: Loaded, sources: dict[str, Value], targets: dict[str, Tensor]) -> weights.Plan:
        """Run the model once to pair its calls with the lead's, and so its weights."""
        lead, trial = self._lead.recording, self._try(loaded)
        if trial.failure:
            return {}
        with Quiet():
            if self._name == "B":
                top = align(lead, trial, self._diff.renames, by_weights=False)
                calls = [(match.a, match.b) for match in top.walk() if match.a and match.b]
            else:
                top = align(trial, lead, self._diff.renames, by_weights=False)
                calls = [(match.b, match.a) for match in top.walk() if match.a and match.b]
            plan = weights.plan_by_calls(calls, lead, trial, sources, targets)
            kept = plan | weights.already_equal(sources, targets)
        if kept == plan or self._diff.renames:
            return plan
        # Some weights are the lead's already, but not those that the order suggests. The output tells which is right.
        original = {
            name: tensor.detach().clone() for name, tensor in targets.items() if kept.get(name) != plan.get(name)
        }
        errors = []
        for candidate in (kept, plan):
            weights.copy(candidate, sources, targets, self._name, self._other)
            errors.append(self._output_error(self._try(loaded)))
            with torch.no_grad():
                for name, tensor in original.items():
                    targets[name].copy_(tensor)
        return kept if errors[0] <= errors[1] else plan

    def _try(self, loaded: Loaded) -> Recording:
        """Forward alone, leaving no mark on the model or its inputs."""
        guard = ModuleStateGuard()
        guard.cover(as_module(loaded.model))
        args, kwargs = rebuild((loaded.args, loaded.kwargs), torch.clone)
        self._restore_generators()
        try:
            run_model(self._session, changed(loaded, args=args, kwargs=kwargs), backward=False)
            return self._session.recording
        finally:
            self._session.run.release()
            guard.restore()

    def _output_error(self, trial: Recording) -> float:
        roots = _root(self._lead.recording), _root(trial)
        theirs, ours = ([(str(n), v) for n, v in enumerate(root.outputs() if root else [])] for root in roots)
        with Quiet():
            return max((measure(a, b).relative for _, a, b in paired(theirs, ours)), default=0.0)

    def _set_up(self, loaded: Loaded, options: LoadOptions, lines: list[str]) -> None:
        before = set(as_module(loaded.model).modules())
        names = loaded.namespace
        names.setdefault("torch", torch)
        for code in lines:
            names["model"] = loaded.model
            with user_code(f"--setup {code}"):
                exec(compile(code, "<setup>", "exec"), names)
            loaded.model = names["model"]
        model, sources = as_module(loaded.model), self._sources()
        with user_code("Applying --device and --dtype"):
            model.to(options.device, float_dtype("--dtype", options.dtype))
        fresh = {path for path, module in model.named_modules() if module not in before}
        targets = {name: t for name, t in weights.own_tensors(model).items() if name.rpartition(".")[0] in fresh}
        self.notes.append(f"The --setup of {self._name} alone ran after that.")
        if targets:
            plan = {name: weights.Source(name) for name in targets if name in sources}
            notes = weights.copy(plan, sources, targets, self._name, self._other)
            self.notes += [f"In the modules that it made: {note}" for note in notes]


def _unfit(tensor: Tensor, source: Value | None, other: str) -> str:
    if source is None:
        return f"{other} has none like it"
    if not is_ordinary(tensor) or source.layout.kind:
        return "not a plain tensor"
    if source.layout.shape != tensor.shape:
        return f"its shape is {list(tensor.shape)}, against {list(source.layout.shape)}"
    if source.layout.floating != (tensor.is_floating_point() or tensor.is_complex()):
        return f"it is {source.layout.dtype} in {other}"
    return f"in {other}, {why}" if (why := source.missing()) else ""
