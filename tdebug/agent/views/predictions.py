"""The likeliest classes or tokens of some logits."""

import torch
from torch import Tensor

from tdebug.agent.run import Run
from tdebug.agent.views.naming import naming_near, root_of
from tdebug.diagnosis.analysis.naming import logits_of
from tdebug.diagnosis.analysis.reading import read
from tdebug.protocol.meaning import Choice, Prediction
from tdebug.protocol.options import Refusal
from tdebug.recording.log import Call
from tdebug.recording.values import Value

CHOICE_LIMIT = 1000


def finished_root(run: Run, call: Call | None, what: str) -> Call:
    root = root_of(run.recording, call)
    if root is None or root.error or not root.done:
        raise Refusal(f"{what} needs the model to have returned; continue goes to the end of forward")
    return root


def require_logits(root: Call) -> Value:
    if (logits := logits_of(root)) is None:
        raise Refusal(f"{root.title} returns no scores; name a tensor")
    return logits


def scored_row(root: Call | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of the first sample's scores; in a sequence, of its last position that is no padding."""
    if len(shape) > 3 and shape[2:] != (1,) * (len(shape) - 2):
        raise Refusal(f"{list(shape)} has scores for every pixel; choose one, as in out[0, :, 5, 5]")
    if len(shape) > 3 or len(shape) < 2:
        return (0,) * (len(shape) > 1)
    named = dict(root.named_arguments()) if root else {}
    ids = next((v for v in named.values() if isinstance(v, Value) and not v.layout.floating and v.layout.shape), None)
    if len(shape) == 2:
        is_sequence = ids is not None and ids.layout.shape[-1] == shape[0] and ids.layout.shape[:-1] != shape[:1]
        return (shape[0] - 1 if is_sequence else 0,)
    mask = named.get("attention_mask")
    is_own = isinstance(mask, Value) and mask.layout.shape == shape[:2] and "decoder_input_ids" not in named
    real = read(mask) if isinstance(mask, Value) and is_own else None
    return 0, int(real[0].nonzero().max()) if real is not None and real[0].any() else shape[1] - 1


def predict(run: Run, call: Call | None, scores: Tensor, name: str, count: int) -> Prediction:
    if not scores.is_floating_point() or not scores.dim() or not scores.numel():
        raise Refusal(f"{name} is {scores.dtype}{list(scores.shape)}, and not a score for each class")
    at, naming = scored_row(root_of(run.recording, call), tuple(scores.shape)), naming_near(run, call)
    row, labels = scores[at].detach().flatten().cpu().double(), run.labels
    namer = naming.classes(len(row))
    if namer is None and labels.given and run.saved is None:
        raise Refusal(f"--labels has {len(labels.given):,} names, but {name} has {len(row):,} classes")
    if row.isnan().any():
        raise Refusal(f"{name} holds a NaN")
    is_probability = bool(row.min() >= 0) and abs(float(row.sum()) - 1) < 1e-3
    how = "as given" if is_probability else "sigmoid" if len(row) == 1 else "softmax"
    shares = row if is_probability else row.sigmoid() if len(row) == 1 else row.softmax(0)
    best = torch.topk(shares, max(1, min(count, len(row), CHOICE_LIMIT)))
    choices = [Choice(n, namer(n) if namer else str(n), p) for n, p in zip(best.indices.tolist(), best.values.tolist())]
    tokens = naming.tokens()
    after = tokens[at[-1]] if scores.dim() == 3 and len(tokens) == scores.shape[1] else None
    return Prediction(f"{name}{list(at)}" if at else name, how, choices, after)
