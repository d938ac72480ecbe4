"""A mistake in a user's agent, optimiser or loss is refused before training, and is named."""

import jax.numpy as jnp
import optax
import pytest

import jaxrl
from jaxrl.extend import Key, Network, ReplayAgent, Update
from jaxrl.plan.explanation import explain
from tests.extend.agents import Reinforce, variant
from tests.pages import plan_of
from tests.probes import Masked, config_for

HEADS = {"policy": 2, "value": 1}


def returning(value):
    return lambda self, *_: value


MISTAKES = {
    "no_method": ({"loss": ReplayAgent.loss}, "Mine needs a method loss"),
    "signature": ({"act": lambda self, outputs: 0}, r"Mine.act\(outputs, mask, noise, settings\)"),
    "networks": ({"networks": returning(HEADS)}, "Mine.networks must return"),
    "head": ({"networks": returning(Network({"policy": 0}))}, "Give each a size"),
    "first": ({"networks": returning(Network(HEADS, inputs=1))}, "Put the policy first"),
    "net_key": ({"networks": returning(Network(HEADS, config={"hiden": [1]}))}, "mean hidden"),
    "action": ({"act": lambda self, outputs, *_: outputs["policy"].argmax(-1)}, r"return int32\["),
    "greedy": ({"act": lambda self, o, m, noise, s: noise[..., :1].astype(int)}, "noise=None"),
    "noise": ({"noise": lambda self, key, shape: jnp.zeros(shape)}, "Mine.noise must return"),
    "targets": ({"targets": lambda self, n, batch, *_: batch.reward}, "must return a dict"),
    "target": ({"targets": lambda self, n, b, *_: {"x": b.reward[0]}}, "'x' with the shape"),
    "entry": ({"targets": lambda self, n, b, *_: {"x": b.reward}}, "no entry 'action'. It has x"),
    "network": ({"targets": lambda self, n, b, *_: n["critic"](b.obs)}, "no network 'critic'"),
    "inputs": ({"targets": lambda self, n, b, *_: n(b.obs, b.action)}, "has inputs=0"),
    "pair": ({"loss": lambda self, o, *_: o["value"][..., 0]}, "and a dict of values to log"),
    "mean": ({"loss": lambda self, o, *_: (o["value"].mean(), {})}, "jaxrl takes the mean"),
    "column": ({"loss": lambda self, o, *_: (o["value"][..., 0], {"gamma": 1})}, "as gamma"),
    "traced": ({"loss": lambda self, *_: self.config.trace}, r'Read it as settings\["trace"\]'),
    "static": ({"loss": lambda self, o, _, s: s["squared"]}, "as self.config.squared"),
    "params": ({"updates": returning([Update("critic")])}, "Name some of network"),
    "rate": ({"updates": returning([Update(learning_rate=0.1)])}, "Name a traced key"),
    "built": ({"updates": returning([Update(optimizer=optax.sgd(1))])}, "a built optimiser"),
    "key": ({"keys": {"gamma": 0.5}}, 'put "agent.gamma" in Mine.defaults'),
    "default": ({"keys": {"size": Key(0, low=1)}}, "Mine's default for size"),
    "defaults": ({"defaults": {"gamma": 0.5}}, "mean agent.gamma"),
    "singular": ({"default": {"agent.gamma": 0.5}}, "Mine.default is not read. Call it defaults"),
    "no_head": ({"loss": lambda self, o, *_: o["logits"]}, "KeyError.*network: policy and value"),
    "bounded": ({"actions": "bounded"}, "Discrete"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_an_agent_is_named(mistake):
    changes, message = MISTAKES[mistake]
    with pytest.raises(jaxrl.ConfigError, match=f"(?s)agent.name: .*{message}"):
        plan_of(config_for(variant(**changes)))


def test_an_agent_of_a_single_choice_is_refused_several():
    with pytest.raises(jaxrl.ConfigError, match="Mine makes a single choice"):
        plan_of(config_for(variant(actions="choice"), {"env": {"id": Masked}}))


def test_a_network_that_no_update_trains_is_named():
    networks = {"actor": Network(HEADS), "spare": Network({"q": 1})}
    agent = variant(networks=returning(networks), updates=returning([Update("actor")]))
    assert "No update trains spare" in explain(plan_of(config_for(agent)), short=True)


def wide(outputs, sample, settings):
    return outputs["policy"], {}


def short(outputs):
    return 0, {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra_loss": wide}, r"extra_loss: wide returned a loss of shape \(2,\)"),
        ({"extra_loss": short}, r"extra_loss: the call short\(outputs, sample, settings\)"),
        ({"extra_loss": lambda *_: (0, {"entropy": 0})}, "logs entropy, which is logged already"),
        ({"optimizer": "adamww"}, "optimizer: .*adamw"),
        ({"optimizer": "scale_by_adam"}, "has no argument learning_rate"),
        ({"optimizer": optax.adam(0.1)}, "optimizer: .*learning_rate"),
        ({"optimizer": {"id": "adamw", "kwargs": {"weight_decy": 1}}}, "mean weight_decay"),
        ({"optimizer": {"id": "adamw", "kwargs": {"learning_rate": 1}}}, "agent.learning_rate"),
        ({"optimizer": lambda learning_rate: None}, "Return an optax"),
        ({"optimizer": "lbfgs"}, "lbfgs needs the loss's value"),
        ({"optimizer": "optax.contrib:momo"}, "momo needs the loss's value"),
        ({"optimizer": "optax.contrib:schedule_free_adamw"}, "trains at other weights"),
        ({"optimizer": "sgd", "adam_epsilon": 0.1}, "adam_epsilon"),
    ],
)
def test_a_mistake_in_an_optimiser_or_an_extra_loss_is_named(changes, message):
    with pytest.raises(jaxrl.ConfigError, match=f"(?s)agent.*{message}"):
        plan_of(config_for("ppo", {"agent": changes}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trace": 2}, "agent.trace: .*1"),
        ({"trase": 0.5}, "mean (agent.)?trace"),
        ({"squared": "maybe"}, "agent.squared"),
        ({"batch_size": 8}, "agent.batch_size"),
    ],
)
def test_an_agents_own_keys_are_checked_like_built_in_ones(changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        config_for(Reinforce, {"agent": changes})
