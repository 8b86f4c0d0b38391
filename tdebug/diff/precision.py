"""How much error rounding can explain."""

from collections.abc import Iterable
from typing import NamedTuple


class Precision(NamedTuple):
    epsilon: float  # The relative spacing of the format's numbers.
    allowance: float  # The relative error that one call may make by rounding.


FLOAT64 = Precision(2.0**-52, 1e-11)
FLOAT32 = Precision(2.0**-23, 2e-5)
FLOAT16 = Precision(2.0**-10, 1e-2)
TF32 = FLOAT16  # It has as many digits.
FLOAT8 = Precision(2.0**-2, 0.25)
FLOAT16_SMALLEST = 2.0**-24

_OF_DTYPE = {
    "float64": FLOAT64,
    "complex128": FLOAT64,
    "float32": FLOAT32,
    "complex64": FLOAT32,
    "float16": FLOAT16,
    "complex32": FLOAT16,
    "bfloat16": Precision(2.0**-7, 5e-2),
}


def lowest_precision(dtypes: Iterable[str]) -> Precision:
    """Integers do not count."""
    floats = (dtype for dtype in dtypes if "float" in dtype or "complex" in dtype)
    return max((_OF_DTYPE.get(dtype, FLOAT8) for dtype in floats), default=FLOAT32)
