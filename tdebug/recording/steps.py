"""The row of fingerprints that each step of a saved run leaves. It is part of the file's format."""

import numpy
from numpy.typing import NDArray

GENERATORS = ("torch", "device", "numpy", "python")
UNKNOWN = 0
# Each fingerprint is UNKNOWN if it could not be taken.
ROW = numpy.dtype(
    [
        ("parameters", "<u4"),  # These four are as the step's models were called.
        ("buffers", "<u4"),
        ("inputs", "<u4"),
        ("random", "<u4", len(GENERATORS)),
        ("targets", "<u4"),  # The tensors from outside the model that the loss read.
        ("loss", "<u4"),
        ("gradients", "<u4"),
        ("drawn", "?", len(GENERATORS)),  # Whether each generator moved between the call and the end of backward.
    ]
)
Rows = NDArray[numpy.void]
