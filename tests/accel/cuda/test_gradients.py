"""The gradient kernels against autodiff, on inputs of every size that a float32 can have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.accel.cuda import kernels
from tests.accel.cuda.reference import apply_mlp, error, exactly, launches, normal, random_mlp

SAMPLES, INPUTS = 150, 5


def loss(outputs, target, _=None):
    squares = jnp.square(outputs["y"] - target).sum(-1)
    return squares, [squares, outputs["y"][..., 0]]


def by_kernel(network, weights, x, target):
    samples = kernels.SampleTable(lambda obs: obs, x, target, jnp.ones(len(x), bool))
    return kernels.gradient(network, kernels.TargetGPU(processors=1), weights, samples, loss)


def by_autodiff(network, weights, x, target):
    def total(weights):
        losses, terms = loss(apply_mlp(network, weights, x), target)
        return losses.sum(), jnp.stack(terms, -1)

    return jax.grad(total, has_aux=True)(weights)


@pytest.mark.parametrize(
    ("widths", "activation", "name"),
    [
        ((24, 9), "relu", "gradient"),
        ((70, 9), "relu", "wide_gradient"),
        ((8, 9, 10, 11), "tanh", "wide_gradient"),
    ],
)
def test_the_gradient_keeps_the_range_of_float32_and_shows_a_nan(widths, activation, name):
    rng = np.random.default_rng(0)
    network, weights = random_mlp(rng, INPUTS, widths, 3, activation)
    x, target = normal(rng, SAMPLES, INPUTS), normal(rng, SAMPLES, 3)
    kernel, reference = (functools.partial(f, network) for f in (by_kernel, by_autodiff))
    traced = jax.jit(kernel).trace(weights, x, target)
    assert name in {launch.name for launch in launches(traced)}
    kernel = traced.lower().compile()
    large = 1e6 if activation == "relu" else 3  # a saturated tanh has no slope to compare
    for of_x, of_target in ((1, 1), (large, 1), (1e-9, 1e9), (0, 1e-9)):
        arguments = weights, x * np.float32(of_x), target * np.float32(of_target)
        assert error(kernel(*arguments), exactly(reference, *arguments)) < 1e-2
    x[17, 2] = np.nan
    gradient, terms = kernel(weights, x, target)
    assert np.isnan(gradient).any()
    assert np.isnan(terms[17]).all()


def test_features_of_the_wrong_size_are_an_error():
    network, weights = random_mlp(np.random.default_rng(0), INPUTS, (8,), 3)
    with pytest.raises(ValueError, match="takes 5 features, and was given 4"):
        by_kernel(network, weights, np.ones((2, 4), np.float32), np.ones((2, 3), np.float32))
