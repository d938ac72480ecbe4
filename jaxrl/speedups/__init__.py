"""Ways around the overheads of XLA, most of them on a CPU. They change results only by rounding.

The rest of jaxrl imports only the names below, and each could be replaced by plain JAX:

- `product` is a matrix product, in the form that a CPU runs fastest.
- `convolution` is a convolution that stays fast inside a loop, and for a large batch.
- `jit_small` is `jax.jit` for a cheap function that is called very often.
- `transcribe` turns a cheap function into NumPy calls, or declines.
- `unfused` calls a function so that XLA fuses nothing into or out of it.
- `keep_freed_memory` spares calls that need much working memory from mapping it anew.
- `release_freed_memory` gives the system back what the compiler has used.
- `plain_products` turns the first two into plain JAX, for a program that is to run elsewhere.
- `fusible` rewrites a cheap function so that a GPU launches fewer kernels, except `as_written`.
- `CPU_FLAGS` belong in `XLA_FLAGS` before JAX starts.

`python bench/speedups.py` measures what they gain. `unfused` is a part of the first three.
"""

from jaxrl.speedups.allocation import keep_freed_memory, release_freed_memory
from jaxrl.speedups.convolutions import convolution
from jaxrl.speedups.fusing import as_written, fusible
from jaxrl.speedups.inlining import CPU_FLAGS, jit_small
from jaxrl.speedups.products import plain_products, product, unfused
from jaxrl.speedups.transcript import Transcript, transcribe

__all__ = [
    "CPU_FLAGS",
    "Transcript",
    "as_written",
    "convolution",
    "fusible",
    "jit_small",
    "keep_freed_memory",
    "plain_products",
    "product",
    "release_freed_memory",
    "transcribe",
    "unfused",
]
