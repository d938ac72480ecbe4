"""Learning from 84 x 84 frames, beside plain Flax and Stable-Baselines3.

    python bench/atari.py gradient     # DQN's gradient step on the Nature network, beside Flax
    python bench/atari.py ppo dqn      # the Pong presets; needs the atari and sb3 extras

The two sides are processes that take turns. Compiling is not counted.
"""

import argparse
import statistics

import common
import gymnasium
import numpy as np
import turns

BATCH, GRADIENT_STEPS = 32, 16  # in a block
# The preset, changes to it, and the env steps in a block. DQN starts as it is late in training.
PONG = {
    "ppo": ("ppo_pong", {"agent": {"learning_rate": 2.5e-4, "clip_value": False}}, 1024),
    "dqn": (
        "dqn_pong",
        {
            "agent": {"warmup_env_steps": 0, "epsilon": 0.01, "replay_capacity": 10_000},
            "agent.loss": "huber",
            "agent.max_grad_norm": 10,
        },
        128,
    ),
}


class Frames(gymnasium.Env):
    """Gives the same stack of frames at every step, at no cost."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8)
        return self.frames, {}

    def step(self, action):
        return self.frames, 0.0, False, False, {}


FRAMES_DQN = {
    "env.id": Frames,
    "agent": {
        "name": "dqn",
        "batch_size": BATCH,
        "replay_capacity": 1000,
        "warmup_env_steps": 0,
        "env_steps_per_update": 4,
    },
    "network": {"torso": "cnn", "hidden": [512]},
    "collect.steps_per_env": 4,
}


def jaxrl_gradient_steps():
    """Whole iterations, so that acting, replay and the target network's update count too."""
    each_step = {"agent.env_steps_per_update": 1, "collect.steps_per_env": 1}
    return turns.training(FRAMES_DQN, {**each_step, "collect.num_envs": 8}, GRADIENT_STEPS)


def flax_gradient_steps():
    """One compiled call for each step, on a batch that is already on the device."""
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import optax

    class Nature(nn.Module):
        @nn.compact
        def __call__(self, frames):
            x = frames.transpose(0, 2, 3, 1) / 255
            for channels, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
                x = nn.relu(nn.Conv(channels, (size, size), stride, "VALID")(x))
            return nn.Dense(6)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))

    random, network, adam = np.random.default_rng(0), Nature(), optax.adam(1e-4)
    batch = [jnp.asarray(x) for x in random.integers(256, size=(2, BATCH, 4, 84, 84), dtype="u1")]
    target = network.init(jax.random.key(0), batch[0])
    learner = jax.tree.map(jnp.copy, target), adam.init(target)

    def step(learner, target, obs, next_obs):
        goal = 0.99 * network.apply(target, next_obs).max(-1)
        gradient = jax.grad(lambda p: jnp.square(network.apply(p, obs)[:, 0] - goal).mean())
        changes, state = adam.update(gradient(learner[0]), learner[1])
        return optax.apply_updates(learner[0], changes), state

    step = jax.jit(step, donate_argnums=0)

    def block():
        nonlocal learner
        for _ in range(GRADIENT_STEPS):
            learner = step(learner, target, *batch)
        jax.block_until_ready(learner)

    return block


def sb3_pong(preset, changes, steps):
    """Stable-Baselines3 with the same settings, on its own Atari wrappers."""
    import ale_py
    import sb3
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    from jaxrl.config.loading import load_config

    gymnasium.register_envs(ale_py)
    config = load_config(preset, changes)
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", config.collect.num_envs, seed=0), 4)
    agent = config.agent
    own = (
        {"clip_range": agent.clip_range}
        if agent.name == "ppo"
        else {f"exploration_{end}_eps": agent.epsilon for end in ("initial", "final")}
    )
    model = sb3.peer_on(env, config, "CnnPolicy", **own)
    return lambda: model.learn(steps, reset_num_timesteps=False)


def work(side, case):
    if case == "gradient":
        return jaxrl_gradient_steps() if side == "jaxrl" else flax_gradient_steps()
    return (turns.training if side == "jaxrl" else sb3_pong)(*PONG[case])


def compare(case, rounds):
    """A row for each clock: each side's steps a second, and the ratio's median and range."""
    steps = PONG[case][2] if case in PONG else GRADIENT_STEPS
    sides = turns.measure([[__file__, "--worker", x, case] for x in ("jaxrl", "peer")], rounds)
    for clock, ours, theirs in zip(("CPU", "wall"), *sides, strict=True):
        ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
        speeds = [f"{steps / statistics.median(x):,.1f}" for x in (ours, theirs)]
        spread = common.ratio_range(zip(theirs, ours, strict=True))
        yield [case, clock, *speeds, f"{ratio:.2f}", spread]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cases = ["gradient", *PONG]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return turns.serve(work(*args.worker))
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}. Choose from {', '.join(cases)}.")
    peers = ["ale-py", "stable-baselines3", "torch"] * (args.cases != ["gradient"])
    print(f"{common.hardware()}; {common.versions('jax', 'flax', *peers)}")
    common.print_table(
        ["case", "clock", "jaxrl steps/s", "peer's steps/s", "ratio", "by round"],
        (row for case in args.cases or cases for row in compare(case, args.rounds)),
    )


if __name__ == "__main__":
    main()
