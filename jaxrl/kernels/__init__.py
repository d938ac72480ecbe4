"""Fused GPU kernels for one member: an MLP's gradient, a rollout and the recurrent time loops.

On a CPU they are interpreted. Each raises `Unsupported` while it is traced if it cannot take its
arguments, so `jax.eval_shape` tells a caller whether to stay on XLA.
"""

from jaxrl.kernels.acting import rollout
from jaxrl.kernels.backend import interpreted, lower_for_cuda
from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.gradient import mlp_gradient
from jaxrl.kernels.mlp import Layer, Tower
from jaxrl.kernels.recurrent import recurrent_backward, recurrent_forward

__all__ = [
    "Layer",
    "Tower",
    "Unsupported",
    "interpreted",
    "lower_for_cuda",
    "mlp_gradient",
    "recurrent_backward",
    "recurrent_forward",
    "rollout",
]
