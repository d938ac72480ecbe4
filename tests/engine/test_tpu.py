"""Each agent's programs, lowered for a TPU. Without its compiler, that is as far as they can go."""

import re
import types

import jax
import pytest

from jaxrl.config.definitions import BUILT_IN
from jaxrl.config.sweeps import members
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.engine.population import Population
from jaxrl.plan.acceleration import choose
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from jaxrl.plan.setups import make_setup
from tests.probes import config_for

# What every back end's compiler takes. Any other call, such as LAPACK's or a kernel, is not.
PORTABLE = {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"}
PORTABLE |= {"Qr", "ProductOfElementaryHouseholderReflectors"}
MORE = {
    "ppo": {"network.core": "gru", "agent.normalize_observations": True},
    "pqn": {"env": {"id": "Breakout-MinAtar", "params": None}, "network.torso": "cnn"},
    "dqn": {"agent": {"distribution": "quantile", "prioritized": True}},
}


def foreign_pieces(monkeypatch, name, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    config = config_for(name, {"num_seeds": 2, **MORE.get(name, {})})
    (group,) = make_groups(members(config), EnvCache())
    choice = choose(group, types.SimpleNamespace(platform=platform, device_kind="?"), 2)
    assert not any(path.language for path in choice.paths.values())
    population = Population.plan(2, jax.devices()[:1], 1, together=True)
    program, hparams = JaxProgram(lambda: make_setup(group, platform), population), group.hparams()
    programs = program.jitted_init.trace(hparams, None, None), program.trace_chunk(hparams)
    text = "".join(traced.lower(lowering_platforms=(platform,)).as_text() for traced in programs)
    calls = set(re.findall(r"custom_call @(\w+)", text)) - PORTABLE
    return calls | set(re.findall(r"frontend_attributes = \{(\w+)", text))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_program_for_a_tpu_has_no_piece_that_is_only_for_a_cpu_or_a_gpu(monkeypatch, name):
    assert foreign_pieces(monkeypatch, name, "tpu") == set()


def test_the_search_finds_the_pieces_of_a_cpus_program(monkeypatch):
    found = foreign_pieces(monkeypatch, "ppo", "cpu")
    assert "inlineable" in found and any(name.startswith("lapack") for name in found)
