"""`saliency`: the model is called again, and one scalar is differentiated at its input or at a convolution."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tdebug.agent.evaluate.place import Place
from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.handlers.meaning import rerun_of
from tdebug.agent.views.lookup import find_call
from tdebug.agent.views.naming import naming_near
from tdebug.agent.views.predictions import finished_root, predict, require_logits, scored_row
from tdebug.diagnosis.analysis.naming import token_inputs
from tdebug.diagnosis.experiments.rerun import call_module, quietly
from tdebug.diagnosis.messages import at_line
from tdebug.engine.replay.taps import replacing, tapped
from tdebug.protocol import requests
from tdebug.protocol.meaning import Saliency, Score
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.structure import tensors_in
from tdebug.recording.values import Value
from tdebug.tensors import internals
from tdebug.tensors.frames import user_frame
from tdebug.tensors.picture import picture

SCORE_LIMIT = 4096


class _Start(TorchFunctionMode):
    """Makes the leaf to differentiate at, and notes each op that gives a result with no gradient from one with."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Tensor] = []
        self.ids: Tensor | None = None  # If set, the leaf is their embedding.
        self.cut = ""

    def leaf(self, tensor: Tensor) -> Tensor:
        self.leaves.append(tensor.detach().requires_grad_())
        with torch.enable_grad():
            return self.leaves[-1].clone()  # The model may write to it.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        if name == "embedding" and self.ids is not None and not self.leaves and given[0].numel() == self.ids.numel():
            return self.leaf(result) if torch.equal(given[0].flatten(), self.ids.flatten().to(given[0])) else result
        is_cut = self.leaves and made and not any(each.requires_grad for each in made)
        if is_cut and any(each.grad_fn for each in given) and not name.endswith("_like"):
            frame = user_frame(internals.current_frame(1))
            how = name.strip("_") if torch.is_grad_enabled() else "no_grad"
            self.cut = f"{how}{at_line(frame.f_code.co_filename, frame.f_lineno) if frame else ''}"
        return result


@handles
def read_saliency(request: requests.ReadSaliency, context: Context) -> Saliency:
    run = context.run
    run.require_program("saliency")
    layer = find_call(run, request.layer) if request.layer else None
    root = finished_root(run, layer or context.call(request.at), "saliency")
    ids = next(iter(token_inputs(root)), None)
    floats = (
        value for value in root.inputs() if value.layout.floating and value.layout.shape and not value.layout.kind
    )
    source = (None if layer else ids if len(ids.layout.shape) == 2 else None) if ids else None
    source = source or next(floats, ids)
    if source is None:
        raise Refusal(f"{root.title} has no input of floats or of tokens")
    if layer and not (len(source.layout.shape) == 4 and [len(v.layout.shape) for v in layer.outputs()[:1]] == [4]):
        raise Refusal(f"Grad-CAM needs a picture, and a module whose output is a map of it; {layer.title}'s is not")
    name, leaf, gradient = _differentiate(context, root, source, layer, request.expression)
    if layer is not None:
        heat = (gradient[0].mean((1, 2), keepdim=True) * leaf[0]).sum(0).relu()
        return _over_picture(source, heat, request, f"Grad-CAM at {layer.title}", name)
    product = gradient * leaf
    if source is ids:
        numbers = source.read().reshape(-1, source.layout.shape[-1])[0].tolist()
        words = naming_near(run, root).tokens() or list(map(str, numbers))
        scores = product.reshape(-1, len(words), product.shape[-1])[0].sum(-1).tolist()
        method = "gradient × input, at the embeddings"
        return Saliency(method=method, scalar=name, scores=list(map(Score, words, scores)), are_tokens=True)
    if product.dim() == 4:
        return _over_picture(source, product[0].abs().sum(0), request, "|gradient × input|", name)
    row = product[0] if product.dim() > 1 else product
    scores = row.reshape(len(row), -1).sum(1)[:SCORE_LIMIT].tolist()
    return Saliency(method="gradient × input", scalar=name, scores=[Score(str(n), s) for n, s in enumerate(scores)])


def _differentiate(
    context: Context, root: Call, source: Value, layer: Call | None, expression: str
) -> tuple[str, Tensor, Tensor]:
    run, start = context.run, _Start()
    rerun, position = rerun_of(run, root), root.inputs().index(source)
    inputs = rerun.inputs()
    tap: AbstractContextManager[Any] = tapped(run.engine, layer, replacing(0, start.leaf)) if layer else nullcontext()
    with quietly(rerun, saved="host") as module, torch.enable_grad():
        if not source.layout.floating:
            start.ids = tensors_in(inputs)[position]
        elif layer is None:
            inputs = replacing(position, start.leaf)(inputs)
        with tap:
            output = call_module(module, inputs, start)
        if not start.leaves:
            raise Refusal("there is no gradient: the integer input goes into no embedding")
        name, scalar = _scalar(context, root, output, expression)
        try:
            (gradient,) = (
                torch.autograd.grad(scalar, start.leaves[:1], allow_unused=True) if scalar.requires_grad else [None]
            )
        except RuntimeError as error:
            raise Refusal(f"cannot back-propagate it: {error}") from None
    if gradient is None:
        is_own = expression and not scalar.requires_grad and any(each.requires_grad for each in tensors_in(output))
        reason = f"{start.cut} cuts the graph" if start.cut else f"{name} does not depend on the input"
        raise Refusal("there is no gradient: " + (f"{name} is not differentiable in the output" if is_own else reason))
    return name, start.leaves[0].detach().float().cpu(), gradient.float().cpu()


def _scalar(context: Context, root: Call, output: Any, expression: str) -> tuple[str, Tensor]:
    run = context.run
    if expression:
        given = {"out": output, "loss": run.opened.loss_of(output) if run.opened and "loss" in expression else None}
        scalar = context.scope.evaluate(expression, Place.of(run, root, None), graph="live", given=given)
        if not isinstance(scalar, Tensor) or scalar.numel() != 1:
            found = f"has shape {list(scalar.shape)}" if isinstance(scalar, Tensor) else f"is {type(scalar).__name__}"
            raise Refusal(f"saliency needs a tensor with one element, but {expression} {found}")
        return expression, scalar
    logits = tensors_in(output)[root.outputs().index(require_logits(root))]
    best = predict(run, root, logits, "out", 1).choices[0]
    return f"the logit of {best.label!r}", logits[scored_row(root, tuple(logits.shape))].flatten()[best.index]


def _over_picture(image: Value, heat: Tensor, request: requests.ReadSaliency, method: str, name: str) -> Saliency:
    pixels = image.read()[:1].float().cpu()
    asked = requests.ReadPicture(0, request.width, request.height, half_blocks=request.half_blocks)
    shown = picture(pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1), "image", asked)
    rows = shown.tiles[0].rows
    whole = functional.interpolate(heat[None, None], pixels.shape[-2:], mode="bilinear")
    small = functional.adaptive_avg_pool2d(whole, (len(rows), len(rows[0])))[0, 0]
    return Saliency(method=method, scalar=name, picture=shown, heat=small.tolist())
