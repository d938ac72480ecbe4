"""Ways around the overheads of XLA on a CPU. They change results only by rounding.

The rest of jaxrl imports only the names below, and each could be replaced by plain JAX:

- `product` is a matrix product, in the form that a CPU runs fastest.
- `convolution` is a convolution that stays fast inside a loop, and for a large batch.
- `jit_small` is `jax.jit` for a cheap function that is called very often.
- `transcribe` turns a cheap function into NumPy calls, or declines.
- `unfused` calls a function so that XLA fuses nothing into or out of it.
- `keep_freed_memory` spares calls that need much working memory from mapping it anew.
- `release_freed_memory` gives the system back what the compiler has used.
- `plain_products` turns the first two into plain JAX, for a program that is to run elsewhere.
- `CPU_FLAGS` belong in `XLA_FLAGS` before JAX starts.

`python bench/speedups.py` measures what they gain. `unfused` is a part of the first three.
"""

from jaxrl.accel.cpu.allocation import keep_freed_memory, release_freed_memory
from jaxrl.accel.cpu.convolutions import convolution
from jaxrl.accel.cpu.inlining import CPU_FLAGS, jit_small
from jaxrl.accel.cpu.products import plain_products, product, unfused
from jaxrl.accel.cpu.transcript import Transcript, transcribe

__all__ = [
    "CPU_FLAGS",
    "Transcript",
    "convolution",
    "jit_small",
    "keep_freed_memory",
    "plain_products",
    "product",
    "release_freed_memory",
    "transcribe",
    "unfused",
]
