"""Kernels in CUDA C++ that take whole loops: an iteration's updates, its rollout and its values.

The fixed parts are in `src`. The agent's loss, the optimiser and the env's step are translated
from their jaxprs and put in front. NVRTC compiles the result for a GPU, and on a CPU the same
source runs in an emulator.
"""

from jaxrl.kernels.cuda.acting import rollout
from jaxrl.kernels.cuda.launch import obstacle
from jaxrl.kernels.cuda.learning import Minibatches, Spread, blocks_for, update
from jaxrl.kernels.cuda.network import MLP
from jaxrl.kernels.cuda.valuing import recurrence, values

__all__ = [
    "MLP",
    "Minibatches",
    "Spread",
    "blocks_for",
    "obstacle",
    "recurrence",
    "rollout",
    "update",
    "values",
]
