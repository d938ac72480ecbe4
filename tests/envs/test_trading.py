from pathlib import Path

import numpy as np
import pytest

from jaxrl.config.names import resolve
from tests.envs.driving import make, play

EXAMPLE = Path(__file__).parents[2] / "examples" / "trading.py"


def test_both_versions_give_the_same_rollout():
    actions = np.random.default_rng(0).integers(3, size=96)
    host, device = (
        play(make(f"{EXAMPLE}:{name}", log_info=["profit"]), actions)
        for name in ("TradingEnv", "TradingGymnax")
    )
    np.testing.assert_equal(host, device)
    assert np.flatnonzero(host[2].terminated).tolist() == [23, 47, 71, 95]
    assert not host[2].truncated.any()


def test_the_optimum_is_two_full_cycles():
    actions = np.zeros(48, int)
    actions[[2, 3, 12, 13]], actions[[7, 8, 18, 19]] = 1, 2
    _, _, outcome = play(make(f"{EXAMPLE}:TradingEnv", log_info=["profit"]), actions)
    assert outcome.info["profit"][[23, 47]] == pytest.approx([3.35, 0])
    assert resolve(f"{EXAMPLE}:optimum", "env.id")() == pytest.approx(3.35)
