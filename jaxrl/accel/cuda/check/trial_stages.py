"""What each stage's trial computes for one member, with a kernel and with XLA.

Where a kernel plays, XLA follows it: XLA's env takes the kernel's actions, and XLA's network reads
the kernel's observations. So every step is compared, and one flipped action spoils no later one.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel.cuda.check.agreement import Findings
from jaxrl.accel.cuda.kernels import TargetGPU
from jaxrl.accel.cuda.kernels.translation import raw
from jaxrl.accel.cuda.stages import block
from jaxrl.core.control import select
from jaxrl.core.rows import merge_axes
from jaxrl.core.types import Learner, Rollout, Weights
from jaxrl.engine import loop
from jaxrl.engine.collector import Info, IterationInputs, Played
from jaxrl.engine.jax_collector import RandomDraws, RunnerState, step_env
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import EnvStates, HParams, State
from jaxrl.envs.protocol import JaxEnv, env_params
from jaxrl.learn.replay.regime import Clocks, ReplayRegime, TargetState

_FEWEST_STEPS = 32  # a shorter rollout is played for several rounds
_NEAR_THE_LIMIT = 6  # steps
_SHAKE = 2.0**-17  # of an env's state at each step, which is 64 times float32's rounding


def _told(env: JaxEnv) -> Any:
    """Return a player that takes its outputs as its action."""
    return types.SimpleNamespace(choose=lambda action, *_: action, action_space=env.spec.action)


class Case(NamedTuple):
    """One member's made-up inputs. Members with odd seeds get a short iteration."""

    gpu: TargetGPU
    time_limit: int | None
    hparams: HParams
    values: Array  # [S] its settings
    weights: Weights
    rollout: Rollout

    @property
    def is_short(self) -> Array:
        return self.hparams.seed % 2 == 1


class Stage(NamedTuple):
    """`run(setup, case)` gives the findings, and a record of what was played.

    `follow(setup, case, record, shake)` gives XLA's findings for that record. It shakes the envs in
    a direction that is drawn from `abs(shake)` and has its sign, so 0 leaves them alone. A stage
    that does not play has no `follow`, and XLA just runs it too.
    """

    run: Callable[[TrainingSetup, Case], tuple[Findings, Any]]
    follow: Callable[[TrainingSetup, Case, Any, Array], Findings] | None = None


def _values(setup: TrainingSetup, case: Case) -> tuple[Findings, None]:
    regime: Any = setup.regime
    rollout = case.rollout
    outputs, value, next_value = regime.valuation.values(regime.actor, case.weights, rollout)
    decay = jnp.where(rollout.done, 0.0, 0.9)
    sums = [regime.valuation.recurrence(decay, rollout.reward, reverse=x) for x in (False, True)]
    found = {"outputs": outputs, "value": value, "discounted sum": sums}
    found["next value"] = jnp.where(rollout.terminated, 0, next_value)
    return Findings({}, merge_axes(_where_valid(rollout.valid, found)), {}, {}), None


def _learning(setup: TrainingSetup, case: Case) -> tuple[Findings, None]:
    key, regime, settings = (
        jax.random.key(case.hparams.seed),
        setup.regime,
        setup.named(case.values),
    )
    start = _warmed(regime.init(key, case.weights, settings))
    memory = regime.init_memory(case.rollout)
    _, share = setup.collector.quota(setup.collector.shards.sum(case.rollout.valid.sum()))
    end, _, report = regime.learn(key, start, memory, case.rollout, settings, share=share)
    means = {name: total / jnp.maximum(n, 1) for name, (total, n) in report.metrics.items()}
    counts = {"gradient steps": report.gradient_steps, "samples trained": report.samples_trained}
    return Findings(_learned(setup, start, end) | counts | {"metrics": means}, {}, {}, {}), None


def _warmed(learner: Learner) -> Learner:
    """A new optimiser's step follows only the gradient's sign, which rounding can flip."""
    warm = jax.tree.map(lambda x: x + (100 if x.dtype.kind == "i" else 1e-5), learner.optimizer)
    return learner._replace(optimizer=warm)


def _learned(setup: TrainingSetup, start: Learner, end: Learner) -> dict[str, Any]:
    actor = setup.regime.actor
    arrays = jax.tree.leaves_with_path(end.optimizer)
    return {f"optimiser{jax.tree_util.keystr(path)}": x for path, x in arrays} | {
        "change of the weights": actor.params(end.weights.flat - start.weights.flat)
    }


def _start(setup: TrainingSetup, case: Case) -> State:
    """A member's first state, in which every other env is a few steps from its time limit."""
    state, env = loop.init(setup, case.hparams, case.weights), setup.collector.env
    if case.time_limit is None:
        return state
    assert isinstance(env, JaxEnv)
    first, key = jax.tree.map(lambda x: x[0], state.envs), jax.random.key(0)
    settings, action = setup.named(case.values), setup.collector.rollout_shapes.action
    runner = RunnerState(first.obs, first.state, first.first, jnp.int32(1))
    draw = RandomDraws(None, key, tuple(env.reset(key, env_params(settings))))
    blank: Any = jnp.zeros(action.shape[2:], action.dtype)
    after, _ = step_env(env, _told(env), False, runner, blank, draw, settings)
    number = jnp.arange(setup.collector.num_envs) + jnp.int32(case.hparams.seed // 2)
    age = jnp.maximum(case.time_limit - 1 - number // 2 % _NEAR_THE_LIMIT, 0) * (number % 2 == 0)

    def aged(x: Array, stepped: Array) -> Array:
        """A clock is an integer that starts at 0, and that a step raises."""
        if stepped.ndim or not jnp.issubdtype(x.dtype, jnp.integer):
            return x
        return jnp.where((x[0] == 0) & (stepped > 0), (age * stepped).astype(x.dtype), x)

    envs = state.envs._replace(state=jax.tree.map(aged, state.envs.state, after.state))
    return state._replace(envs=envs)


def _rollouts(setup: TrainingSetup, case: Case) -> tuple[Findings, Any]:
    state, collector, settings = _start(setup, case), setup.collector, setup.named(case.values)

    def one_round(envs: EnvStates, number: Array) -> tuple[EnvStates, Any]:
        then = state._replace(iteration=number)
        one = dataclasses.replace(setup, block_length=1)
        inputs = jax.tree.map(
            lambda x: x[0], loop.begin(one, then, case.hparams, jnp.ones(1, bool))
        )
        # Many get a few steps only, after which even a chaotic env's final state can be compared.
        fewer = (inputs.quota + 2.0) ** jax.random.uniform(inputs.keys[3], inputs.quota.shape) - 1
        quota = jnp.where(case.is_short, jnp.minimum(jnp.int32(fewer), inputs.quota), inputs.quota)
        inputs = inputs._replace(values=case.values, quota=quota)
        draws = collector.draws(envs, inputs, settings)
        after, rollout, info = collector.step_envs(case.weights, envs, quota, draws, settings)
        return after, ((envs, inputs, draws, rollout), (after, rollout, info))

    rounds = jnp.arange(-(-_FEWEST_STEPS // setup.collector.steps))
    _, (record, (after, rollout, info)) = lax.scan(one_round, state.envs, rounds)
    return _of_play(setup, after, rollout, info, rollout.valid), record


def _follow_rollouts(setup: TrainingSetup, case: Case, record: Any, shake: Array) -> Findings:
    envs, rollout, info = jax.vmap(functools.partial(_follow, setup, case.weights, shake))(*record)
    return _of_play(setup, envs, rollout, info, record[-1].valid)


def _follow(
    setup: TrainingSetup,
    weights: Weights,
    shake: Array,
    envs: EnvStates,
    inputs: IterationInputs,
    draws: RandomDraws,
    played: Rollout,
) -> tuple[EnvStates, Rollout, Info]:
    """What XLA's network and env give at each step of a rollout that a kernel has `played`."""
    env, actor, settings = setup.collector.env, setup.regime.actor, setup.named(inputs.values)
    assert isinstance(env, JaxEnv)
    forward = actor.bind(weights)
    take = functools.partial(
        step_env, env, _told(env), bool(setup.collector.episodes_per_env), settings=settings
    )

    def step(before: tuple[RunnerState, Array], given: tuple[RandomDraws, Any]) -> Any:
        (runners, carry), (draw, own) = before, given
        outputs, after = forward(own.obs, own.first, own.carry)
        action = jax.vmap(actor.choose, (0, 0, 0, None))(outputs, own.obs, draw.noise, settings)
        runners = runners._replace(state=_shaken(runners.state, draw.key[0], shake))
        runners, (record, info) = jax.vmap(take)(runners, own.action, draw)
        record = record._replace(action=action, carry=carry)
        return (runners, select(own.valid, after, own.carry)), (record, info)

    start = RunnerState(envs.obs, envs.state, envs.first, inputs.quota), envs.carry
    (last, carry), (rollout, info) = lax.scan(step, start, (draws, played))
    return (
        envs._replace(obs=last.obs, state=last.state, first=last.first, carry=carry),
        rollout,
        info,
    )


def _shaken(state: Any, key: Array, shake: Array) -> Any:
    """Numbers such as 0.5 or 3 have not been rounded, and an env may test them for equality."""
    leaves, tree = jax.tree.flatten(state)
    floats = [i for i, x in enumerate(leaves) if x.dtype == jnp.float32]
    sizes = [leaves[i].size for i in floats]
    noise = jax.random.uniform(jax.random.fold_in(key, abs(shake)), (sum(sizes),), minval=-1)
    for number, i in enumerate(floats):
        x, start = leaves[i], sum(sizes[:number])
        rounded = (lax.bitcast_convert_type(x, jnp.uint32) & 0xFF) != 0
        change = _SHAKE * jnp.sign(shake) * noise[start : start + x.size].reshape(x.shape)
        leaves[i] = jnp.where(rounded, x * (1 + change), x)
    return jax.tree.unflatten(tree, leaves)


def _of_play(
    setup: TrainingSetup, envs: EnvStates, rollout: Rollout, info: Info, acted: Array
) -> Findings:
    """From the envs `[rounds, N, ...]` after each round, and its record `[rounds, T, N, ...]`.

    `acted` marks the steps that the kernel took.
    """
    after = jnp.concatenate([rollout.carry[:, 1:], envs.carry[:, None]], 1)
    chosen = _where_valid(acted, {"action": rollout.action, "carry": rollout.carry})
    chosen["next carry"] = after
    if not setup.collector.episodes_per_env:  # then no env has a say in it
        chosen["valid"] = rollout.valid
    rows = jax.tree.map(lambda x: x.reshape(acted.size, *x.shape[3:]), chosen)
    steps = rollout._asdict() | {"action": None, "carry": None, "info": _comparable(info)}
    final = envs._asdict() | {"state": _comparable(envs.state), "carry": None}
    return Findings({}, rows, _where_valid(rollout.valid, steps), {"final": final})


def _where_valid(valid: Array, tree: Any) -> Any:
    return select(valid, tree, jax.tree.map(jnp.zeros_like, tree))


def _comparable(tree: Any) -> Any:
    """An env's info and state may hold NaN and infinities, which must then be the same ones."""

    def parts(x: Array) -> Any:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return raw(x)
        kind = jnp.isnan(x) + 2 * jnp.isposinf(x) + 3 * jnp.isneginf(x)
        return {"value": jnp.where(kind, 0, x), "not finite": kind}

    return jax.tree.map(parts, tree)


def _block(setup: TrainingSetup, case: Case) -> tuple[Findings, Any]:
    """A whole block, with a gradient step at its start and a target update halfway."""
    state, length = _start(setup, case), setup.block_length
    count = jnp.where(case.is_short, length - length // 4, length)
    halfway = max(1, length * case.rollout.valid.size // 2)
    regime = setup.regime
    assert isinstance(regime, ReplayRegime)
    update, target = regime.config.update_period.numerator, regime.config.target_every_env_steps
    clocks = Clocks(*map(jnp.int32, (0, update - 1, -halfway % target)))
    extra = TargetState(0.5 * state.learner.weights.flat, clocks)
    ring, _ = regime.replay(case.rollout).write(state.memory.ring, case.rollout)
    learner, memory = _warmed(state.learner)._replace(extra=extra), state.memory._replace(ring=ring)
    state = state._replace(learner=learner, memory=memory)
    inputs = loop.begin(setup, state, case.hparams, jnp.arange(length) < count)
    planned = loop.plan(setup, state, inputs)
    values = jnp.broadcast_to(case.values, planned.inputs.values.shape)
    planned = planned._replace(inputs=planned.inputs._replace(values=values))
    end = block.launcher(case.gpu, setup, state, planned)(count)
    rollouts, info, played = block.by_iteration(setup, planned, end.records)
    findings = _of_block(
        setup, state, planned, end.learner, end.envs, rollouts, info, played, end.sums
    )
    return findings, (state, planned, rollouts)


def _follow_block(setup: TrainingSetup, case: Case, record: Any, shake: Array) -> Findings:
    """XLA learns from the steps that the kernel has played, so an env's chaos is left out."""
    regime: Any = setup.regime
    state, planned, rollouts = record
    learner = state.learner._replace(weights=case.weights)  # which may have been shaken
    state = state._replace(learner=learner)

    def iterate(before: tuple[Learner, Any, EnvStates], given: Any) -> Any:
        (learner, memory, envs), ((inputs, draws, _, due), own) = before, given
        envs, rollout, info = _follow(setup, learner.weights, shake, envs, inputs, draws, own)
        envs, played = setup.collector.follow(learner.weights, envs, rollout, info)
        settings = setup.named(inputs.values)
        after, memory, sums, _ = regime.train(
            due, inputs.active, learner, memory, own, settings, 1.0
        )
        return (select(inputs.active, after, learner), memory, envs), (rollout, info, played, sums)

    start = learner, state.memory, state.envs
    (learner, _, envs), results = lax.scan(iterate, start, (planned, rollouts))
    return _of_block(setup, state, planned, learner, envs, *results)


def _of_block(
    setup: TrainingSetup,
    start: State,
    planned: loop.BlockPlan,
    end: Learner,
    envs: EnvStates,
    rollouts: Rollout,
    info: Info,
    played: Played,
    sums: Any,
) -> Findings:
    """Make findings of the records `[K, ...]` of a block, which counts as one round."""
    learned, target = _learned(setup, start.learner, end), end.extra.target
    learned["change of the target network"] = target - start.learner.extra.target
    learned["lag of the target network"] = target - end.weights.flat
    learned["loss terms"] = list(_where_valid(planned.inputs.active, sums.terms).T)
    episodes = {"returns": played.returns, "lengths": played.lengths}
    totals = jax.tree.map(lambda x: x.sum(0), _where_valid(planned.inputs.active, episodes))
    one_round = envs, *merge_axes((rollouts, info)), totals
    envs, rollout, info, totals = jax.tree.map(lambda x: x[None], one_round)
    findings = _of_play(setup, envs, rollout, info, rollout.valid)
    return findings._replace(learned=learned, final=findings.final | totals)


VALUES, LEARNING = Stage(_values), Stage(_learning)
ROLLOUT, BLOCK = Stage(_rollouts, _follow_rollouts), Stage(_block, _follow_block)
