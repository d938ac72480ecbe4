import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.accel.cpu import numpy_rules, transcribe
from tests.accel.cpu.cases import CASES


@pytest.mark.parametrize(("function", "values"), CASES)
def test_a_transcript_computes_what_jax_does(function, values):
    transcript = transcribe(function, *values, budget=np.inf)
    for a, b in itertools.permutations(values):
        with jax.default_matmul_precision("highest"):
            expected = jax.tree.leaves(jax.device_get(jax.jit(function)(a, b)))
        for found, right in zip(jax.tree.leaves(transcript.bind(a)(b)), expected, strict=True):
            tolerance = 1e-5 * (right.dtype.kind == "f")
            np.testing.assert_allclose(found, right, tolerance, tolerance, strict=True)


def test_those_cases_use_every_rule():
    text = "".join(str(jax.make_jaxpr(function)(*values)) for function, values in CASES)
    used = set(text.replace("[", " ").split())
    assert {*numpy_rules.VIEWS, *numpy_rules.COMPUTED} - used == set()


def test_results_are_the_callers_and_arguments_are_not_kept():
    fixed = np.float32([1, 2])
    transcript = transcribe(lambda w, x: {"y": 2 * w + x, "none": None}, fixed, fixed).bind(fixed)
    fixed[:] = 100
    first, second = transcript(np.float32([10, 20])), transcript(np.float32([0, 0]))
    assert (first["y"].tolist(), second["y"].tolist(), first["none"]) == ([12, 24], [2, 4], None)


def test_a_nan_passes_in_silence_and_other_code_is_still_warned():
    x = np.float32([0, np.inf])
    transcript = transcribe(lambda w, x: (w / x, (w / x).astype(jnp.int32)), x, x)
    with warnings.catch_warnings(action="error"):
        assert np.isnan(transcript.bind(x)(x)[0]).all()
    with pytest.warns(RuntimeWarning):
        x / x


def test_only_what_a_call_needs_counts():
    small, large = np.ones((2, 2), np.float32), np.ones((300, 300), np.float32)
    assert transcribe(lambda w, x: (jnp.sort(x), w + x)[1], small, small)
    assert transcribe(lambda w, x: (w @ w)[:2, :2] + x, large, small)
    assert transcribe(lambda w, x: w @ x, large, large) is None
    assert transcribe(lambda w, x: jnp.sort(x), small, small) is None
    assert transcribe(lambda w, x: x.astype(jnp.bfloat16), small, small) is None
    assert transcribe(lambda w, x: jax.debug.print("{}", x) or x, small, small) is None
