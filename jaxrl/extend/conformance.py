"""The checks that every agent, built in or not, should pass."""

from __future__ import annotations

import contextlib
import functools
import io
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.api.train import train
from jaxrl.config.definitions import section_for
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config
from jaxrl.config.values import in_words, values_of
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.core.types import Rollout
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.extend.probe_envs import Fussy, MatchTheSign
from jaxrl.learn.build import make_actor, make_regime
from jaxrl.learn.planner import Backend
from jaxrl.plan.totals import totals
from jaxrl.results.policy import exported
from jaxrl.results.run import Run

CHECKS = ("padding", "termination", "time_limit", "learning", "resume", "export", "python_env")
_SMALL: dict[str, dict[str, Any]] = {
    "network": {"hidden": [16]},
    "collect": {"num_envs": 8, "steps_per_env": 4},
    "stop": {"env_steps": 4001},  # which ends within an iteration
    "evaluate": {"episodes": 32},
}
_BY_REGIME = {
    "epochs": {"epochs": 2, "num_minibatches": 2},
    "replay": {
        "warmup_env_steps": 0,
        "batch_size": 32,
        "replay_capacity": 512,
        "env_steps_per_update": 4,
        "target_every_env_steps": 32,
        "target_tau": 1,
    },
}
_LEARNING_RATE = 0.01
_GOOD_RETURN = 0.7  # of 1


def check_agent(
    agent: Any, overrides: Mapping[str, Any] | None = None, *, skip: Iterable[str] = ()
) -> list[str]:
    """Run the conformance suite that jaxrl's own agents pass. It takes a minute or two.

    The checks are:

    - `padding`: steps that are marked invalid change no weight.
    - `termination`: nothing is learnt from the observation that follows a termination.
    - `time_limit`: the observation that follows a time limit is bootstrapped from.
    - `learning`: two seeds learn a one-step task, with the counts that `explain` states.
    - `resume`: a run that is stopped and resumed ends with exactly the same weights.
    - `export`: the exported policy acts as the trained one does.
    - `python_env`: it trains with a recurrent core on a Python env with Dict observations, and
      keeps to the env's action mask or bounds. An action has two elements there, unless the
      agent's `actions` is "choice".

    Args:
        agent: The agent's class, or its name as `agent.name` takes it.
        overrides: Dotted keys to change in the suite's small configs, such as the agent's options.
        skip: The checks that do not apply, such as `time_limit` for a Monte Carlo method.

    Returns:
        The names of the checks that passed.

    Raises:
        JaxrlError: Some checks failed. The message says which, and what to look at.
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - set(CHECKS):
        raise ConfigError(f"skip: there is no check {min(unknown)}. They are {in_words(CHECKS)}.")
    section = load_config(_base(agent, {}), overrides).agent
    kinds = {"discrete": [False], "choice": [False], "any": [False, True]}.get(
        section.actions, [True]
    )
    suites = [_Suite(agent, overrides or {}, continuous) for continuous in kinds]
    wanted, failures = [name for name in CHECKS if name not in skipped], []
    for name in wanted:
        # What follows learning is the same for both kinds of action.
        for suite in suites[-1:] if name in ("resume", "export") else suites:
            if problem := getattr(suite, name)():
                kind = "continuous" if suite.continuous else "discrete"
                failures.append(f"\n  {name}, with {kind} actions: {problem}")
    if failures:
        raise JaxrlError(
            f"{section.definition.__name__} fails these checks:{''.join(failures)}\nIf one does "
            "not apply to this agent, name it in skip."
        )
    return wanted


def _base(agent: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {**_SMALL, "env": {"id": MatchTheSign}, "agent": {"name": agent, **keys}}


def _train(*arguments: Any, **options: Any) -> Run:
    """Train without the warnings that a run as short as the suite's gets."""
    with contextlib.redirect_stderr(io.StringIO()):
        return train(*arguments, **options, progress=False)


class _Suite:
    """The checks for one kind of action. Each returns what is wrong, or None."""

    def __init__(self, agent: Any, overrides: Mapping[str, Any], continuous: bool) -> None:
        self.continuous = continuous
        section = section_for({"name": agent})
        rates = [name for name in section.traced() if name.endswith("learning_rate")]
        keys = _BY_REGIME[section.regime] | dict.fromkeys(rates, _LEARNING_RATE)
        data = _base(agent, keys) | {"env.kwargs.continuous": continuous, "num_seeds": 2}
        self.config: Config = load_config(data, overrides)

    def padding(self) -> str | None:
        valid = self._rollout.valid

        def spoilt(x: np.ndarray) -> np.ndarray:
            return np.where(valid.reshape(*valid.shape, *[1] * (x.ndim - 2)), x, 5 - x)

        changes = {k: spoilt(getattr(self._rollout, k)) for k in ("obs", "reward", "next_obs")}
        if self._changes_weights(**changes):
            return (
                "padding changed the weights. A mean, a sum or a scan over a batch must leave out "
                "the steps where batch.valid is false, and a loss must treat each sample alone."
            )
        return None

    def termination(self) -> str | None:
        if self._successors_matter(self._rollout.terminated):
            return (
                "the observation after a termination changed the weights. Multiply the value of "
                "batch.next_obs by batch.discount, which is 0 there."
            )
        return None

    def time_limit(self) -> str | None:
        if not self._successors_matter(self._rollout.truncated):
            return (
                "the observation after a time limit did not change the weights, so the limit is "
                "taken for the end of all reward. Use batch.discount, not batch.done, in targets."
            )
        return None

    def learning(self) -> str | None:
        planned = totals(self.config)
        for member in self._run.summary:
            if member["stopped_by"] != "env_steps":
                return f"seed {member['seed']} stopped as {member['stopped_by']}."
            if planned.exact and member["gradient_steps"] != planned.gradient_steps:
                return f"it made {member['gradient_steps']} steps, not {planned.gradient_steps}."
            if member["eval_return"] < _GOOD_RETURN:
                return (
                    f"seed {member['seed']} reached a return of {member['eval_return']:.2f} of 1 "
                    "on a one-step task. Check the signs in the losses, or pass other settings."
                )
        return None

    def resume(self) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            _train(self.config, out=folder, callbacks=[lambda _: True])
            resumed = _train(self.config, out=folder, resume=True).policy(1).params
        if not jax.tree.all(jax.tree.map(np.array_equal, resumed, self._run.policy(1).params)):
            return (
                "the resumed run ended with other weights. The agent's methods must be pure: draw "
                "random numbers only from the key that they are given, and keep no state in self."
            )
        return None

    def export(self) -> str | None:
        policy, obs = self._run.policy(), np.array([[-1], [1], [0.5]], np.float32)
        expected, carry = policy(obs)
        found, _ = jax.export.deserialize(bytearray(exported(policy))).call(obs, 0 * carry)
        if not np.allclose(found, expected, atol=1e-4):
            return "one observation gives another action than a batch. In act, index from the end."
        return None

    def python_env(self) -> str | None:
        core = {"network.core": "gru", "network.core_size": 4, "agent.sequence_length": 2}
        changes = {"env.id": Fussy, **core}
        changes |= {"env.kwargs.single": self.config.agent.actions == "choice"}
        try:
            run = _train(self.config, {**changes, "stop.env_steps": 101})
        except ConfigError as error:
            fix = ' If it can make only a single choice, set its actions to "choice".'
            return (
                "it cannot take a recurrent core, a Dict observation or an action of two elements."
                f"{fix * (not self.continuous)}\n{error}"
            )
        except JaxrlError as error:
            return f"{str(error).splitlines()[-1]}. In act, keep to the mask."
        stops = {member["stopped_by"] for member in run.summary}
        return None if stops == {"env_steps"} else "its loss was not finite."

    @functools.cached_property
    def _run(self) -> Run:
        return _train(self.config)

    @functools.cached_property
    def _rollout(self) -> Rollout:
        """Made-up experience with terminations, time limits, and padding in the last step."""
        random, shape = np.random.default_rng(0), (4, 8)
        obs, ends = random.normal(size=(5, 8, 1)).astype(np.float32), random.integers(3, size=shape)
        action: Any
        if self.continuous:
            action = random.uniform(-1, 1, (*shape, 1)).astype(np.float32)
        else:
            action = random.integers(2, size=(*shape, 1), dtype=np.int32)
        carry = np.zeros((*shape, self._regime.actor.carry_size), np.float32)
        reward, valid = random.normal(size=shape).astype(np.float32), np.arange(32) < 28
        first, flags = np.roll(ends > 0, 1, 0), (ends == 1, ends == 2)
        steps: Any = (obs[:-1], first, carry, action, reward, *flags, obs[1:], valid.reshape(shape))
        return Rollout(*steps)

    def _successors_matter(self, steps: Any) -> bool:
        return self._changes_weights(next_obs=self._rollout.next_obs + 3 * steps[..., None])

    def _changes_weights(self, **changes: Any) -> bool:
        changed = jax.tree.map(jnp.asarray, self._rollout._replace(**changes))
        return not np.array_equal(self._learn(self._rollout), self._learn(changed))

    @functools.cached_property
    def _regime(self) -> Any:
        action = Box((1,)) if self.continuous else Discrete((2,), (0,))
        actor = make_actor(self.config, EnvSpec(Box((1,)), action))
        return make_regime(self.config, actor, Backend())

    @functools.cached_property
    def _learn(self) -> Any:
        """The weights after learning from one rollout."""
        regime, key = self._regime, jax.random.key(0)
        settings = {
            name: np.float32(np.inf if value is None else values_of(value)[0])
            for name, value in self.config.settings.items()
        }

        def learn(rollout: Rollout) -> jax.Array:
            start = regime.init(key, None, settings), regime.init_memory(rollout)
            return regime.learn(key, *start, rollout, settings)[0].weights.flat

        return jax.jit(learn)
