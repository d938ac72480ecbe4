"""Every agent passes `check_agent`, and each of its checks can fail."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.config.definitions import BUILT_IN
from jaxrl.extend import check_agent
from jaxrl.extend.conformance import CHECKS
from tests.extend.agents import Reinforce, variant


@pytest.mark.parametrize("agent", BUILT_IN)
@pytest.mark.thorough
def test_an_agent_conforms(agent):
    assert check_agent(agent) == list(CHECKS)


def with_discount(discount):
    def targets(self, networks, batch, key, settings):
        target = batch.reward + discount(batch) * networks(batch.next_obs)["value"][..., 0]
        return {"action": batch.action, "target": target, "advantage": target}

    return {"targets": targets}


def centred(self, networks, batch, key, settings):
    batch = dataclasses.replace(batch, reward=batch.reward - batch.reward.mean())
    return Reinforce.targets(self, networks, batch, key, settings)


def uphill(self, outputs, sample, settings):
    return -Reinforce.loss(self, outputs, sample, settings)[0], {}


def impure(self, outputs, sample, settings):
    return np.random.default_rng().uniform() * Reinforce.loss(self, outputs, sample, settings)[
        0
    ], {}


def without_mask(self, outputs, mask, noise, settings):
    return Reinforce.act(self, outputs, None, noise, settings)


FAULTS = {
    "padding": {"targets": centred},
    "termination": with_discount(lambda batch: 0.9),
    "time_limit": with_discount(lambda batch: jnp.where(batch.done, 0, 0.9)),
    "learning": {"loss": uphill},
    "resume": {"loss": impure},
    "python_env": {"act": without_mask},
}


@pytest.mark.parametrize("check", FAULTS)
def test_a_check_finds_the_fault_that_it_is_for(check):
    with pytest.raises(jaxrl.JaxrlError, match=f"Mine fails these checks:\n  {check}, with"):
        check_agent(variant(**FAULTS[check]), skip=set(CHECKS) - {check})


def one_choice(self, outputs, mask, noise, settings):
    logits = outputs["policy"] + (0 if noise is None else noise)
    return jnp.where(mask, logits, -jnp.inf).argmax(-1, keepdims=True)


def test_an_agent_of_a_single_choice_is_told_to_say_so_and_then_passes(capsys):
    skip = set(CHECKS) - {"python_env"}
    with pytest.raises(jaxrl.JaxrlError, match=r'python_env, .*set its actions to "choice"'):
        check_agent(variant(act=one_choice, actions="discrete"), skip=skip)
    assert check_agent(variant(act=one_choice, actions="choice"), skip=skip) == ["python_env"]
    assert "Warning" not in capsys.readouterr().err
