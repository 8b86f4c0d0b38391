"""Finds the index or label that an op refused."""

from tdebug.diagnosis.dataflow import COPIES, PERMUTES, RESHAPES, SELECTS, argument, read, source_of, verb
from tdebug.diagnosis.shapes import Explanation
from tdebug.diagnosis.wording import origin, shape
from tdebug.recording.log import Call, Recording
from tdebug.recording.values import Value


def explain_index(recording: Recording, op: Call) -> Explanation | None:
    name, first = verb(op), op.inputs()[0]
    sizes, skipped, lowest, noun = first.layout.shape, None, 0, "Index"
    indices: Value | None
    if name in ("embedding", "embedding_bag") and isinstance(table := argument(op, 1, "weight"), Value):
        indices, size = first, table.layout.shape[0]
        holder, hint = (
            f"{table.name or 'the table'} has {size} rows",
            "Give the table at least {} rows, or mend the indices.",
        )
    elif name in ("cross_entropy", "nll_loss") and sizes:
        indices, size, noun = argument(op, 1, "target"), sizes[min(1, len(sizes) - 1)], "Label"
        skipped = (op.kwargs or {}).get("ignore_index", -100)
        holder, hint = (
            f"the scores {shape(first)} have {size} classes",
            "Number labels from 0, or give the model {} outputs.",
        )
    elif name == "one_hot":
        indices, size, noun = first, argument(op, 1, "num_classes", -1), "Label"
        holder, hint = f"num_classes is {size}", "Number labels from 0, or pass num_classes={}."
    elif name in ("gather", "scatter", "scatter_add", "index_select", "index_add", "getitem", "setitem") and sizes:
        axis, indices = argument(op, 1, "dim"), argument(op, 2, "index")
        if name.endswith("item"):
            axis, indices = _indexed_axis(op.args[1], sizes)
            lowest = -sizes[axis]
        if not isinstance(axis, int) or not -len(sizes) <= axis < len(sizes):
            return None
        size = sizes[axis]
        holder, hint = (
            f"axis {axis} of {shape(first)} has size {size}",
            "Mend the indices, or the axis that they index.",
        )
    else:
        return None
    tensor = read(indices) if isinstance(indices, Value) and not indices.layout.floating else None
    if indices is None or tensor is None or size < 1:
        return None
    wrong = (tensor < lowest) | (tensor >= size)
    wrong = wrong if skipped is None else wrong & (tensor != skipped)
    if not wrong.any():
        return None
    at = wrong.nonzero()[0].tolist()
    message = (
        f"{noun} {int(tensor[tuple(at)])} at {at} is out of range: {holder}, so the valid ones are 0 to {size - 1}."
    )
    source = source_of(recording, indices, COPIES | RESHAPES | PERMUTES | SELECTS)[0]
    details = [
        f"{int(wrong.sum()):,} of {tensor.numel():,} are out of range. They are {origin(recording, source, op)}."
    ]
    negative = int(tensor[tuple(at)]) < 0
    hint = "Replace the negative ones; a loss can skip them with ignore_index." if negative else hint
    return Explanation(message, hint.format(int(tensor.max()) + 1), details)


def _indexed_axis(index: object, sizes: tuple[int, ...]) -> tuple[int, Value | None]:
    """The first tensor of a subscript that goes beyond its axis."""
    for axis, part in enumerate(index[: len(sizes)] if isinstance(index, tuple) else (index,)):
        if part is None or part is ... or (isinstance(part, Value) and part.layout.dtype == "bool"):
            break  # The later parts no longer line up with the axes.
        stats = part.summary() if isinstance(part, Value) else None
        if stats and not -sizes[axis] <= (stats.min or 0) <= (stats.max or 0) < sizes[axis]:
            return axis, part
    return 0, None
