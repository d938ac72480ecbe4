import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.accel import fusing
from jaxrl.core.jaxprs import nested


def test_thin_products_and_short_reductions_go_and_the_results_stay():
    def function(x, first, head, flags):
        def loss(first, head):
            return jnp.square(jnp.tanh(x @ first) @ head).max(-1).mean()

        with fusing.as_written():
            kept = x[:3].argmax(0)
        batched = jnp.einsum("bi,bji->bj", x, x[:, None] * first.T[:2])
        columns = x.sum(0), flags.any(1), flags.all(1)
        return jax.grad(loss, (0, 1))(first, head), flags_to_nan(x, flags), kept, batched, columns

    def flags_to_nan(x, flags):
        return jnp.where(flags, jnp.nan, x.round()).argmax(1)

    random = np.random.default_rng(0)
    args = (
        *map(np.float32, map(random.standard_normal, [(20, 4), (4, 16), (16, 2)])),
        random.random((20, 4)) < 0.2,
    )
    fused = jax.jit(fusing.fusible(function))
    for ours, theirs in zip(
        *map(jax.tree.leaves, (fused(*args), jax.jit(function)(*args))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    names = [each.primitive.name for each in nested(fused.trace(*args).jaxpr.eqns)]
    # What is left is the first layer's gradient, and the argmax that was to stay as written.
    assert [names.count(name) for name in ("dot_general", "argmax", "reduce_max")] == [1, 1, 0]
