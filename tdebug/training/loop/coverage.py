"""Looks for parameters that get gradients and that no optimizer changes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import FrameType

from torch import Tensor, nn
from torch.optim import Optimizer

from tdebug.diagnosis.rules.loop import not_optimized
from tdebug.diagnosis.rules.loop.not_optimized import LeftOut
from tdebug.engine.capture.module_tree import ModuleTree
from tdebug.engine.observer import Observer
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass
from tdebug.training.loop.context import (
    LoopContext,
    OptimizerRecord,
    is_torchs_own,
    named_weights,
    owned_parameters,
    parameters_of,
    were_handed_over,
)
from tdebug.training.loop.samples import changes, take_samples
from tdebug.training.readings import gradients_of

SURVEY_PASSES = 4  # In a row, since a GAN's passes reach different models.
SURVEY_EVERY = 128
SHAPE_LIMIT = 64
GROUP_LIMIT = 16
# A model, and the optimizer that holds them but has not stepped.
Group = tuple[ModuleTree | None, OptimizerRecord | None]


@dataclass
class _Suspects:
    """Parameters are known by their ids, so that the script can still free them."""

    ids: set[int]
    samples: dict[int, Tensor]
    passes: int  # The run's counts when the samples were taken.
    updates: int
    evidence: LeftOut | None = None  # Once they have stayed the same for long enough.


class CoverageObserver(Observer):
    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._suspects: dict[Group, _Suspects] = {}
        self._never_stepped: dict[Group, LeftOut] = {}
        self._changing: set[int] = set()  # The script changes these by hand.
        self._trained: set[int] = set()  # Those that were ever in an optimizer that stepped.
        self._ids: dict[ModuleTree, set[int]] = {}  # Of each model's parameters.
        self._members: set[int] = set()  # Those that were ever seen in a model.
        self._frozen: set[int] = set()  # Those that were ever seen without `requires_grad`.
        self._shapes: set[tuple[int, ...]] = set()  # For each kind of pass: how many gradients, and which models.
        self._survey_until = SURVEY_PASSES

    def optimizer_built(self, optimizer: Optimizer) -> None:
        if len(self._context.optimizers) <= GROUP_LIMIT:
            self._survey_until = self._context.passes + SURVEY_PASSES

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        context = self._context
        is_first = context.record_of(optimizer).updates == 1
        if is_first:
            self._trained.update(map(id, parameters_of(optimizer)))
        if is_first or any(each.updates == context.updates - not_optimized.UPDATES for each in self._suspects.values()):
            self._review(not_optimized.UPDATES)
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        context = self._context
        if not context.optimizers:
            return ()
        shape = context.readings.gradient_norm(backward_pass).count, *context.engine.recorder.trees
        if shape not in self._shapes and len(self._shapes) < SHAPE_LIMIT:
            self._shapes.add(shape)
            self._survey_until = context.passes + SURVEY_PASSES - 1
        if context.passes <= self._survey_until or context.passes % SURVEY_EVERY < SURVEY_PASSES:
            if context.passes % SURVEY_EVERY == 0 or context.passes == self._survey_until:
                self._review(not_optimized.UPDATES)
            context.attempt(self._survey)
        return ()

    def script_ended(self) -> Iterable[Finding]:
        self._review(2)
        self._context.readings.read()
        for group, evidence in self._never_stepped.items():
            self._context.findings.report(not_optimized.judge_idle(evidence, ended=True), subject=group)
        return ()

    def _models(self) -> dict[ModuleTree | None, list[Tensor]]:
        """The parameters that each model has now. Those that only the loss uses are under None."""
        engine = self._context.engine
        for gone in [tree for tree in self._ids if tree.root() is None]:  # New parameters may take their ids.
            ids = self._ids.pop(gone)
            self._changing, self._frozen = self._changing - ids, self._frozen - ids
            self._suspects = {group: each for group, each in self._suspects.items() if group[0] is not gone}
        models: dict[ModuleTree | None, list[Tensor]] = {}
        seen: set[int] = set()
        for tree in sorted(engine.modules.trees(), key=lambda tree: -len(tree.parameters)):
            models[tree] = [each for _, each in named_weights(tree) if id(each) not in seen]
            if ids := set(map(id, models[tree])):
                self._ids[tree], seen = ids, seen | ids
        self._members |= seen
        leaves = engine.recorder.graph.leaves.values()
        return {**models, None: [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in seen]}

    def _holders(self) -> dict[int, OptimizerRecord]:
        """By the id of a parameter. An optimizer that has stepped comes before one that has not."""
        pairs = sorted(self._context.optimizers.items(), key=lambda pair: pair[1].updates)
        return {id(each): record for optimizer, record in pairs for each in parameters_of(optimizer)}

    def _survey(self) -> None:
        context, holders = self._context, self._holders()
        groups: dict[Group, list[Tensor]] = {}
        for model, parameters in self._models().items():
            for each in parameters:
                holder = holders.get(id(each))
                if not each.requires_grad:
                    self._frozen.add(id(each))
                is_updated = (holder and holder.updates) or id(each) in self._changing
                if not is_updated and each.requires_grad and each.is_leaf and each.grad is not None:
                    groups.setdefault((model, holder), []).append(each)
        for group, found in groups.items():
            if group not in self._suspects and len(self._suspects) < GROUP_LIMIT:
                self._suspects[group] = _Suspects(
                    set(map(id, found)), take_samples(found), context.passes, context.updates
                )

    def _review(self, updates_needed: int) -> None:
        if not self._suspects:
            return
        context, holders = self._context, self._holders()
        alive = {id(each): each for parameters in self._models().values() for each in parameters}
        for group, suspects in list(self._suspects.items()):
            present = [each for key, each in alive.items() if key in suspects.ids]
            left = [p for p in present if p.requires_grad and not (id(p) in holders and holders[id(p)].updates)]
            if not left:
                del self._suspects[group]
                if present:  # They have joined an optimizer, or been frozen.
                    self._withdraw(group)
            elif context.updates - suspects.updates >= updates_needed:
                evidence = suspects.evidence or self._evidence(left, holders.get(id(left[0])), set(alive))
                conclude = partial(self._conclude, group, suspects, evidence, context.engine.loop.step)
                if evidence:
                    evidence.passes = context.passes - suspects.passes
                    context.read(partial(changes, left, suspects.samples), conclude)

    def _withdraw(self, group: Group) -> None:
        self._never_stepped.pop(group, None)
        self._context.findings.withdraw(not_optimized.RULE.kind, group)

    def _conclude(
        self, group: Group, suspects: _Suspects, evidence: LeftOut | None, step: int, changed: list[float]
    ) -> None:
        if any(changed):
            self._changing |= suspects.ids
            self._suspects.pop(group, None)
            self._withdraw(group)
        elif changed and evidence and self._suspects.get(group) is suspects:
            suspects.evidence = evidence
            if evidence.idle:
                self._never_stepped[group] = evidence
            finding = (
                not_optimized.judge_idle(evidence, ended=False) if evidence.idle else not_optimized.judge(evidence)
            )
            self._context.findings.report(finding, step, group)

    def _evidence(self, left: list[Tensor], idle: OptimizerRecord | None, alive: set[int]) -> LeftOut | None:
        context, fresh = self._context, self._untrained(left)
        evidence = LeftOut(context.describe(fresh or left), "", context.backward_line, trained=not fresh)
        if idle:
            evidence.optimizer, evidence.built, evidence.idle = idle.name, idle.built, True
            return evidence
        for optimizer, record in list(context.optimizers.items()):
            strangers = [each for each in parameters_of(optimizer) if id(each) not in alive and each.requires_grad]
            if any(each.grad is not None and each.dtype != left[0].dtype for each in strangers):
                return None  # It steps a wider copy of the weights.
            in_loss = record.ever_reached - self._members
            unused = [each for each in strangers if isinstance(each, nn.Parameter) and id(each) not in in_loss]
            if record.updates and not evidence.replaced:
                evidence.optimizer, evidence.built, evidence.replaced = record.name, record.built, len(unused)
        thawed = [each for each in left if id(each) in self._frozen]
        if evidence.replaced or thawed:
            evidence.parameters, evidence.thawed = context.describe(left if evidence.replaced else thawed), bool(thawed)
        # The script optimizes an input, and the model only measures it.
        evidence.trained |= self._trained.isdisjoint(self._members)
        return evidence

    def _untrained(self, parameters: list[Tensor]) -> list[Tensor]:
        """Those that still have their random initial values, as far as can be told."""
        trained, wanted = self._trained | self._context.loaded, set(map(id, parameters))
        for root in (root for tree in self._context.engine.modules.trees() if (root := tree.root()) is not None):
            own = [(module, each) for module, each in owned_parameters(root) if id(each) in wanted]
            handed_over = were_handed_over(own)
            trained.update(id(each) for module, each in own if handed_over or not module.training)
        return [each for each in parameters if id(each) not in trained]


class NoGradientObserver(Observer):
    """Looks for a run whose optimizers step, though no gradient has ever reached a parameter."""

    def __init__(self, context: LoopContext) -> None:
        self._context = context
        self._graphs = 0
        self._has_gradients = False

    def root_returned(self, call: Call) -> Iterable[Finding]:
        self._graphs += call.grad_enabled
        return ()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        self._look(self._context.engine.recorder.leaves)
        return ()

    def optimizer_began(self, optimizer: Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        self._look(partial(parameters_of, optimizer), any_tensor=True)
        return ()

    def optimizer_ended(self, optimizer: Optimizer) -> Iterable[Finding]:
        context = self._context
        self._look(partial(parameters_of, optimizer), any_tensor=True)
        if not self._has_gradients and min(context.updates, self._graphs) >= not_optimized.UPDATES:
            record = context.record_of(optimizer)
            if record.updates == not_optimized.UPDATES and is_torchs_own(optimizer):  # Another may need none.
                finding = not_optimized.judge_no_gradient(record.name, record.line, context.passes)
                context.findings.report(finding, subject=NoGradientObserver)
        return ()

    def _look(self, tensors: Callable[[], list[Tensor]], any_tensor: bool = False) -> None:
        if not self._has_gradients and gradients_of(t for t in tensors() if any_tensor or isinstance(t, nn.Parameter)):
            self._has_gradients = True
            self._context.findings.withdraw(not_optimized.RULE.kind, NoGradientObserver)
