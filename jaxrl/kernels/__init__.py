"""GPU kernels for one member. Those of `cuda` take whole loops. The ones here are in Triton: an
MLP's gradient and a rollout for wider networks, and the recurrent time loops.

On a CPU they are emulated or interpreted. Each raises `Unsupported` while it is traced if it cannot
take its arguments, so tracing tells a caller whether to stay on XLA.
"""

from jaxrl.kernels.acting import rollout
from jaxrl.kernels.backend import interpreted, lower_for_cuda
from jaxrl.kernels.devices import Target
from jaxrl.kernels.errors import KernelError, Unsupported
from jaxrl.kernels.gradient import mlp_gradient
from jaxrl.kernels.mlp import Layer, Tower
from jaxrl.kernels.recurrent import recurrent_backward, recurrent_forward

__all__ = [
    "KernelError",
    "Layer",
    "Target",
    "Tower",
    "Unsupported",
    "interpreted",
    "lower_for_cuda",
    "mlp_gradient",
    "recurrent_backward",
    "recurrent_forward",
    "rollout",
]
