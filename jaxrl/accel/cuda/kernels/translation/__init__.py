"""JAX functions as C++, so that an env's step, a loss or an optimiser is written only once.

Small arrays become scalars, which a compiler keeps in registers. Large ones become loops over
memory. Branches, scans and while loops stay what they are. `src/scalars.cuh` has what the
translated code calls.
"""

from jaxrl.accel.cuda.kernels.translation.definitions import keys, raw
from jaxrl.accel.cuda.kernels.translation.structs import (
    Translation,
    leaf_types,
    one_of,
    translate,
    word_count,
)
from jaxrl.accel.cuda.kernels.translation.tensors import C_TYPES

__all__ = [
    "C_TYPES",
    "Translation",
    "keys",
    "leaf_types",
    "one_of",
    "raw",
    "translate",
    "word_count",
]
