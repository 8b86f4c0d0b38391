"""Copies the weights of one side into the model of the other."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tdebug.diff.relations import WeightIndex, rearrangement, same_elements
from tdebug.diff.weight_pairs import Partner
from tdebug.recording.values import Value
from tdebug.tensors.layout import is_ordinary

Partners = dict[str, Partner]  # For each weight of the model, its partner on the other side.


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint would hold, with a tied weight once. A buffer that it leaves out is part of the code."""
    saved = model.state_dict().keys()
    named = [*model.named_parameters(), *((name, buffer) for name, buffer in model.named_buffers() if name in saved)]
    return {name: tensor for name, tensor in named if is_ordinary(tensor)}


def equal_partners(sources: dict[str, Value], targets: dict[str, Tensor]) -> Partners:
    """For the weights that already equal one of the other side's, as they do after the same seed."""
    index = WeightIndex(sources)
    return {name: Partner(*found) for name, tensor in targets.items() if (found := index.find(tensor.detach()))}


def read_partner(sources: dict[str, Value], partner: Partner) -> Tensor:
    tensor = sources[partner.name].read()
    return tensor.T if partner.transposed else tensor


def reordered(partners: Partners, sources: dict[str, Value], targets: dict[str, Tensor]) -> Iterable[str]:
    """The weights that hold their partner's elements in another order. Initialisation does not do that by chance."""
    for name, target in targets.items():
        source = sources[partners[name].name] if name in partners else None
        if source is None or source.missing() or source.layout.numel != target.numel():
            continue
        theirs, ours = source.read(), target.detach().cpu()
        # The same seed gives the same elements in the same order, whatever the shape.
        if not same_elements(theirs.flatten(), ours.flatten()) and rearrangement(theirs, ours):
            yield name


@dataclass
class CopyResult:
    copied: Partners = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)  # Those that were different before.
    not_copied: dict[str, str] = field(default_factory=dict)  # With the reason.


def copy_weights(partners: Partners, sources: dict[str, Value], targets: dict[str, Tensor]) -> CopyResult:
    result = CopyResult()
    for name, target in targets.items():
        if name not in partners:
            result.not_copied[name] = "no partner"
        elif sources[partners[name].name].missing():
            result.not_copied[name] = "not in the recording"
        elif (source := read_partner(sources, partners[name])).shape != target.shape:
            result.not_copied[name] = f"its shape is {list(target.shape)}, against {list(source.shape)}"
        else:
            result.copied[name] = partners[name]
            if not same_elements(source, target.detach()):
                result.replaced.append(name)
            with torch.no_grad():
                target.copy_(source.to(target.dtype))  # A device may not have the source's dtype.
    return result
