"""Learning from 84 x 84 frames: the gradient step beside plain Flax.

    python bench/atari.py gradient     # DQN's gradient step on the Nature network

The two sides are processes that take turns. Compiling is not counted.
"""

import argparse
import statistics

import common
import gymnasium
import numpy as np
import turns

BATCH, GRADIENT_STEPS = 32, 16  # in a block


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


def ratios(tops, bottoms):
    """The median of the rounds' ratios, and their range."""
    each = [a / b for a, b in zip(tops, bottoms, strict=True)]
    return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


def gradient(rounds):
    sides = turns.measure(
        [[__file__, "--worker", x, "gradient"] for x in ("jaxrl", "flax")], rounds
    )
    rows = [
        [
            clock,
            *(f"{1e3 * statistics.median(x) / GRADIENT_STEPS:.0f}" for x in both),
            ratios(*both),
        ]
        for clock, *both in zip(("CPU", "wall"), *sides, strict=True)
    ]
    common.print_table(["clock", "jaxrl ms a step", "Flax ms a step", "ratio, at most 1.1"], rows)


def work(side, what):
    return jaxrl_gradient_steps() if side == "jaxrl" else flax_gradient_steps()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", nargs="?", choices=["gradient"], default="gradient")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return turns.serve(work(*args.worker))
    print(f"{common.hardware()}; {common.versions('jax', 'flax')}")
    gradient(args.rounds)


if __name__ == "__main__":
    main()
