"""What the program tells the front end about one tensor. Every record is small enough for a screen."""

import math
from typing import Literal

from msgspec import Struct

Number = int | float
Landmark = Literal["min", "max", "nan"]  # An element that can be searched for.
LANDMARKS: tuple[Landmark, ...] = ("min", "max", "nan")
DENSE_LIMIT = 1 << 24  # The most elements that a sparse tensor is expanded to.


class Layout(Struct, gc=False, array_like=True):
    """Where a tensor's elements lie. `stride` is None for sparse, nested and other unstrided tensors."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    stride: tuple[int, ...] | None
    offset: int
    itemsize: int
    requires_grad: bool
    kind: str = ""  # Empty for an ordinary tensor; else "sparse_coo", "nested", "local shard of ..." and so on.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def read_as_row(self) -> bool:
        """Whether its elements are read as one row: a nested tensor's, or a large sparse one's stored values."""
        return self.kind == "nested" or (self.kind.startswith("sparse") and self.numel > DENSE_LIMIT)

    @property
    def contiguous(self) -> bool:
        return self.packed(range(len(self.shape) - 1, -1, -1))

    @property
    def channels_last(self) -> bool:
        rank = len(self.shape)
        return rank in (4, 5) and not self.contiguous and self.packed([1, *range(rank - 1, 1, -1), 0])

    def packed(self, fastest_first: range | list[int]) -> bool:
        """Whether the elements fill their span, with the axes nested in this order."""
        if self.stride is None:
            return False
        expected = 1
        for axis in fastest_first:
            if self.shape[axis] != 1 and self.stride[axis] != expected:
                return self.numel == 0
            expected *= self.shape[axis]
        return True


class Stats(Struct, gc=False):
    """`min`, `max`, `mean`, `std` (sample) and `norm` are over the finite elements, and None if there are too few."""

    min: Number | None = None
    max: Number | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    note: str = ""  # What the figures are of, when it is not simply the elements.

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)


Role = Literal["in", "out", "param", "buffer", "grad", "expr"]


class TensorInfo(Struct, kw_only=True):
    handle: int
    name: str
    role: Role
    layout: Layout
    stats: Stats | None
    missing: str = ""  # Why the elements cannot be read, if they cannot.
    grad_fn: str = ""
    relation: str = ""  # For an output: a view of its input, a new tensor, or written in place.
    shares: list[str] = []
    notes: list[str] = []
    gradient: int | None = None  # The handle of its gradient.
    hint: str = ""  # What its axes probably mean: "image", "kernel" or "signal".
    axes: list[str] = []  # What each one probably is, such as "batch" or "head". Empty for one that is unknown.
    call: int | None = None  # A call of the root whose tokens and classes name its places.
    predicts: bool = False  # Whether it is that root's scores for its classes.

    @property
    def readable_shape(self) -> tuple[int, ...]:
        """A nested or large sparse tensor is read as one row, whose length only the program knows."""
        return (1 << 62,) if self.layout.read_as_row else self.layout.shape


class Histogram(Struct):
    """Bins of equal width over the finite elements, or, with `values`, a count for each commonest value."""

    low: float
    high: float
    counts: list[int]
    values: list[int] = []
    others: int = 0
    subnormal: int = 0  # Nonzero elements below the dtype's smallest normal number.
    smallest: float | None = None  # The least nonzero magnitude.
    limits: tuple[float, float] | None = None  # The dtype's smallest normal and largest number, if it is narrow.


class Window(Struct):
    """A rectangle of elements, already written out, whose first one is at `corner`."""

    corner: list[int]
    row_axis: int | None
    column_axis: int | None
    cells: list[list[str]]
    row_labels: list[str] = []  # If they are tokens or classes.
    column_labels: list[str] = []


class Tile(Struct):
    """One panel of a picture. A line has two rows, its lows and highs; an RGB picture has three tiles."""

    channel: int | None
    rows: list[list[float]]
    dead: bool = False
    sources: list[list[int]] = []  # When zoomed: which element of the plane each pixel shows, counted row by row.
    ends: tuple[float, float] | None = None  # With a scale of its own: its least and greatest finite element.
    spikes: list[tuple[int, int]] = []  # Pixels whose mean would hide an element far beyond the rest.
    hidden: list[tuple[int, int]] = []  # Pixels of attention that a mask hides.
    label: str = ""


class Axes(Struct, frozen=True):
    tile: int | None = None
    row: int | None = None
    column: int | None = None


def tile_footprint(size: tuple[int, int], own_scale: bool) -> tuple[int, int]:
    """The columns and lines that a tile takes, with the label above it, any range below, and the gap beside it."""
    return max(size[0], 7 if own_scale else 4) + 1, math.ceil(size[1] / 2) + 1 + own_scale


class Picture(Struct, kw_only=True):
    style: Literal["heat", "line", "rgb"]
    axes: Axes
    index: list[int]
    shape: tuple[int, ...]
    tiles: list[Tile]
    across: int  # Tiles in a row.
    size: tuple[int, int]  # A tile's width and height in pixels, as it should be drawn.
    low: float
    high: float
    order: list[int] = []  # The channels on this page.
    page: int = 0
    pages: int = 1
    dead: int = 0
    reduced: bool = False
    block: tuple[int, int] = (1, 1)  # The rows and columns of elements that one value of a tile stands for.
    own_scales: bool = False
    margin: tuple[int, int] = (0, 0)  # The columns left of a lone tile, and the lines under it, for its ticks.
    row_labels: list[str] = []  # For the first element of each block, if they are tokens or classes.
    column_labels: list[str] = []
