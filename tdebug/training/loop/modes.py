"""Compares the mode in which each model is called with what its result is used for."""

import inspect
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from tdebug.diagnosis.loop_rule import Line, ModeLayers
from tdebug.diagnosis.rules.loop import evaluating_in_train, training_in_eval
from tdebug.diagnosis.rules.loop.evaluating_in_train import CallsInTrain
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.engine import WATCHED_STEP_LIMIT
from tdebug.engine.observer import Observer
from tdebug.engine.state import ActiveCall
from tdebug.protocol.views import Finding
from tdebug.recording.gradients import was_backpropagated
from tdebug.recording.log import Call, ModuleInfo, Pass, Recording
from tdebug.tensors.frames import is_torch_file
from tdebug.tensors.generators import RngState
from tdebug.tensors.layout import is_ordinary
from tdebug.training.loop.context import LoopContext, owned_parameters, parameters_of, were_handed_over
from tdebug.training.loop.lines import script_line

LOOKS = 3  # How often the results of one line's calls are followed.
SITE_LIMIT = 256
CALL_LIMIT = 128  # In one look.
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def mode_layers(root: nn.Module, training: bool) -> ModeLayers:
    """The layers that are in this mode, and to which it matters."""
    layers = ModeLayers()
    for path, module in root.named_modules():
        settings, kind = vars(module), type(module).__name__
        name = f"{kind} {path}" if path.isdigit() else path or kind
        if settings.get("training") != training:
            continue
        if isinstance(module, (*_DROPOUTS, nn.MultiheadAttention, nn.RNNBase)):
            if settings.get("p", settings.get("dropout")) and settings.get("num_layers") != 1:
                layers.dropouts.append(name)
        elif settings.get("track_running_stats"):
            layers.norms.append(name)
        elif _reads_mode(module):
            layers.others.append(name)
    return layers


def _reads_mode(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None)
    return code is not None and "training" in code.co_names and not is_torch_file(code.co_filename)


@dataclass(eq=False)
class _Model:
    """A module that the script calls itself."""

    info: ModuleInfo
    module: "weakref.ref[nn.Module]"
    depends_on_mode: bool
    from_scratch: bool  # Its weights were not loaded.
    in_eval: bool = False
    switched: Line | None = None
    evaluation: Line | None = None
    training_line: Line | None = None  # Of a call in eval mode with gradients, since its last update.
    called_in_train: bool = False  # The same in training mode.
    trained_in_train: bool = False
    streak: int = 0
    train_call: Line | None = None  # Of the latest `train()`.
    train_calls: set[Line] = field(default_factory=set)  # Those that training has followed.
    batch: object = None  # Stands for the inputs of its latest call with gradients.


class Models:
    """One record for each module that is called from outside any other, in a model that has parameters."""

    def __init__(self, context: LoopContext) -> None:
        self._engine, self._loaded = context.engine, context.loaded
        self._by_tree: weakref.WeakKeyDictionary[ModuleTree, dict[str, _Model]] = weakref.WeakKeyDictionary()
        self._latest: tuple[int, _Model | None] = -1, None

    def all(self) -> list[tuple[ModuleTree, _Model]]:
        return [(tree, model) for tree, models in self._by_tree.items() for model in models.values()]

    def of(self, call: Call) -> _Model | None:
        """For the root call that is returning. None if its mode makes no difference."""
        if self._latest[0] != call.id:
            self._latest = call.id, self._find(call)
        return self._latest[1]

    def _find(self, call: Call) -> _Model | None:
        root = self._engine.returning
        if root is None or root.tree is None or not root.tree.parameters or call.module is None:
            return None
        module, tree = root.module, root.tree
        models = self._by_tree.setdefault(tree, {})
        if (model := models.get(call.name)) is None:
            matters = bool(mode_layers(module, True) or mode_layers(module, False))
            owned = owned_parameters(module) if matters else []
            loaded = were_handed_over(owned) or any(id(each) in self._loaded for _, each in owned)
            model = models[call.name] = _Model(call.module, weakref.ref(module), matters, not loaded)
        return model if model.depends_on_mode else None


class TrainingModeObserver(Observer):
    def __init__(self, context: LoopContext, models: Models) -> None:
        self._context, self._models = context, models
        self._latest_switch: tuple[weakref.ref[nn.Module], Line] | None = None
        # Until it is known what each of those calls was for.
        self._first_in_eval: weakref.WeakKeyDictionary[_Model, tuple[Call, Line]] = weakref.WeakKeyDictionary()

    def mode_set(self, module: nn.Module) -> None:
        line = script_line()
        self._latest_switch = weakref.ref(module), line
        for tree, model in self._models.all():
            if module is tree.root() or module is model.module():
                model.in_eval = False
                model.switched, model.train_call = (None, line) if module.training else (line, None)

    def root_returned(self, call: Call) -> Iterable[Finding]:
        if (model := self._models.of(call)) is None:
            return ()
        if call.training:
            model.in_eval, model.switched = False, None
            model.called_in_train |= call.grad_enabled
            return ()
        if not model.in_eval:
            if self._latest_switch and self._latest_switch[0]() is model.module():
                model.switched = self._latest_switch[1]
            model.in_eval, model.evaluation, self._first_in_eval[model] = True, None, (call, script_line())
        if call.grad_enabled and model.streak < training_in_eval.UPDATES:
            model.training_line = script_line()
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        recording = self._context.engine.recording
        while self._first_in_eval:
            model, (call, line) = self._first_in_eval.popitem()
            trained = recording.get(call.id) and was_backpropagated(recording, call.outputs())
            model.evaluation = None if trained else line
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        for tree, model in self._models.all():
            module = model.module()
            if module is None or not (model.training_line or model.called_in_train):
                continue
            if model.training_line or model.streak or not model.trained_in_train:
                updated = {id(each) for each in parameters_of(optimizer) if each.grad is not None}
                # A dropout layer is called on its own where the script calls a method other than `forward`.
                if updated.isdisjoint(map(id, [*module.parameters()] or tree.parameters)):
                    continue
            line, model.training_line = None if model.called_in_train else model.training_line, None
            model.trained_in_train |= model.called_in_train
            if model.train_call:
                model.train_calls.add(model.train_call)
            model.called_in_train, model.streak = False, model.streak + 1 if line else 0
            if line and model.streak == training_in_eval.UPDATES:
                self._judge(tree, model, module, line)
        return ()

    def _judge(self, tree: ModuleTree, model: _Model, module: nn.Module, line: Line) -> None:
        layers, root, step = mode_layers(module, False), tree.root(), self._context.engine.loop.step
        if not layers or mode_layers(module, True):  # The script has chosen a mode for each layer.
            return
        whole = root is not None and not root.training
        seen = training_in_eval.TrainingInEval(
            model.info,
            line,
            layers,
            model.switched,
            model.evaluation,
            whole,
            model.trained_in_train,
            model.from_scratch,
        )
        self._context.findings.report(training_in_eval.judge(seen), step, (model.info.root, model.info.path))


class _Site(NamedTuple):
    """Where and how a model is called."""

    model: _Model
    file: str | None
    line: int | None
    has_gradients: bool
    is_trained: bool


@dataclass
class _Look:
    """Calls whose results are being followed through one recording."""

    recording: Recording
    step: int
    sites: dict[_Site, CallsInTrain] = field(default_factory=dict)


class EvaluationModeObserver(Observer):
    def __init__(self, context: LoopContext, models: Models) -> None:
        self._context, self._models = context, models
        self._look: _Look | None = None
        self._looks: Counter[_Site] = Counter()
        self._calls_to_trace = 0

    def root_returned(self, call: Call) -> Iterable[Finding]:
        self.step_began()
        if call.training and (model := self._models.of(call)):
            self._consider(call, model)
        if self._calls_to_trace and not call.grad_enabled:
            self._calls_to_trace -= 1
            self._context.engine.trace_until_next_root()
        return ()

    def _consider(self, call: Call, model: _Model) -> None:
        context, engine, module = self._context, self._context.engine, model.module()
        is_trained = model.trained_in_train or (context.passes > 0 and not context.optimizers)
        site = _Site(model, call.file, call.line, call.grad_enabled, is_trained)
        seen = self._look.sites.get(site) if self._look else None
        if seen is None and module is not None and self._looks[site] < LOOKS and len(self._looks) < SITE_LIMIT:
            self._looks[site] += 1
            layers = mode_layers(module, True)
            if layers.others and (layers.dropouts or not self._drew_numbers(call)):
                layers.others = []
            if layers:
                self._look = self._look or _Look(engine.recording, engine.loop.step)
                seen = self._look.sites[site] = CallsInTrain(script_line(), layers, context.passes)
                asked_for = model.train_call is not None and model.train_call not in model.train_calls
                seen.may_be_intended = not is_trained or asked_for or model.batch == _batch(engine.returning)
                if not call.grad_enabled:
                    self._calls_to_trace = CALL_LIMIT
        if seen and len(seen.calls) < CALL_LIMIT:
            seen.calls.append(call)
        if call.grad_enabled:
            model.batch = _batch(engine.returning)

    def _drew_numbers(self, call: Call) -> bool:
        snapshot = self._context.engine.snapshots.of(call)
        return snapshot is not None and snapshot.rng.digests() != RngState().digests()

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        self._calls_to_trace = 0
        return ()

    def step_began(self) -> None:
        engine, look = self._context.engine, self._look
        if look and (look.recording is not engine.recording or engine.loop.step - look.step >= WATCHED_STEP_LIMIT):
            self._judge(look, ended=False)

    def script_ended(self) -> Iterable[Finding]:
        if self._look:
            self._judge(self._look, ended=True)
        return ()

    def _judge(self, look: _Look, ended: bool) -> None:
        context, self._look = self._context, None
        for site, seen in look.sites.items():
            is_last = ended and seen.passes == context.passes
            if site.has_gradients:
                # Such a call is an evaluation only if its line never trains, and `autograd.grad` leaves no sign.
                if any(was_backpropagated(look.recording, call.outputs()) for call in seen.calls):
                    self._looks[site] = self._looks[site._replace(is_trained=True)] = LOOKS
                    continue
                if not (site.is_trained and context.passes and (is_last or self._looks[site] > 1)):
                    continue
            elif is_last and not (context.passes or context.optimizers or site.model.from_scratch):
                seen.may_be_intended = site.model.train_call is not None  # The whole script is an evaluation.
            context.findings.report(evaluating_in_train.judge(look.recording, seen), seen.calls[0].step)


def _batch(active: ActiveCall | None) -> object:
    """Equal for two calls whose first tensors are the same memory. It keeps none of it alive."""
    for each in (*active.args, *active.kwargs.values()) if active else ():
        if type(each) is Tensor and is_ordinary(each):
            return weakref.ref(each.untyped_storage()), each.storage_offset(), each.shape
    return object()
